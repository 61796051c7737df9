//! `posix --on`: runs the cases on a new volume, which brownout formats from a filesystem
//! description.

use brownout_base::{Check, Status};
use brownout_block::kernel::begin_case;
use brownout_block::{FsSpec, ImageDisk, KernelLogWatch, MountSandbox, Volume};
use brownout_report::Run;

use crate::suite::run_suite;
use crate::{Error, FsLocation, PosixOptions};

const DEFAULT_VOLUME_BYTES: u64 = 1 << 30;

/// The volume under test, and whether a failed remount has left it unmounted.
pub(crate) struct TestVolume {
    volume: Volume,
    is_mounted: bool,
}

impl TestVolume {
    /// Unmounts the volume and mounts it again, so that everything is read from its disk.
    pub(crate) fn remount(&mut self) -> Result<(), Error> {
        let remounted = self.volume.remount();
        self.is_mounted = remounted.is_ok();
        Ok(remounted?)
    }

    fn unmount_and_check(&mut self) -> Result<(), brownout_block::Error> {
        if self.is_mounted {
            self.volume.unmount()?;
        }
        self.volume.run_checker()
    }
}

/// Runs `brownout posix` on a new volume of `filesystem`. Afterwards the volume must unmount and
/// pass the filesystem's checker.
pub fn posix_on(filesystem: &FsSpec, options: &PosixOptions, run: &Run) -> Result<(), Error> {
    let mut log = KernelLogWatch::follow();
    let tested = test_volume(filesystem, options, &mut log, run);
    log.report(run);
    tested
}

fn test_volume(
    filesystem: &FsSpec,
    options: &PosixOptions,
    log: &mut KernelLogWatch,
    run: &Run,
) -> Result<(), Error> {
    let size = filesystem.size_for(&filesystem.description()?, DEFAULT_VOLUME_BYTES);
    let scratch = brownout_block::create_scratch(&std::env::temp_dir())?;
    let sandbox = MountSandbox::enter(scratch.path(), |_| {})?;
    let mut volume = Volume::new(
        &sandbox,
        filesystem,
        vec![ImageDisk::create(&sandbox, &sandbox.unique_path("image"), size)?],
    )?;
    begin_case("volume/before");
    volume.format()?;
    volume.verify_checker(&sandbox)?.into_iter().for_each(|warning| run.check(warning));
    volume.mount()?;
    begin_case("");
    let location = FsLocation { dir: volume.dir.clone(), ..options.location.clone() };
    let checked =
        if volume.description.has_checker() { ", and passes the filesystem's checker" } else { "" };
    let mut tested = TestVolume { volume, is_mounted: true };
    run_suite(&PosixOptions { location, ..options.clone() }, Some(&mut tested), log, run)?;
    begin_case("volume/afterwards");
    run.check(match tested.unmount_and_check() {
        Ok(()) if !tested.is_mounted => Check::new(
            "volume/afterwards",
            Status::Skipped,
            "the volume was already unmounted, because mount/remount failed",
        ),
        Ok(()) => {
            Check::new("volume/afterwards", Status::Pass, format!("the volume unmounts{checked}"))
        }
        Err(error @ brownout_block::Error::StepFailed { .. }) => {
            Check::new("volume/afterwards", Status::Fail, error)
        }
        Err(error) => return Err(error.into()),
    });
    Ok(())
}
