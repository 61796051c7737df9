//! `posix --on`: the suite, on a new volume of a described filesystem.

use brownout_base::{Check, Status};
use brownout_block::{Disk, Dock, Filesystem, KernelLog, Volume};
use brownout_report::Run;

use crate::suite::run_suite;
use crate::{Error, Place, PosixOptions};

const USUAL_BYTES: u64 = 1 << 30;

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
        self.volume.check()
    }
}

/// Does what `options` ask on a new volume of `filesystem`, which must then unmount and satisfy its checker.
///
/// # Errors
/// Why the run came to no verdict.
pub fn posix_on(filesystem: &Filesystem, options: &PosixOptions, run: &Run) -> Result<(), Error> {
    let mut log = KernelLog::follow();
    let tested = test_volume(filesystem, options, &mut log, run);
    log.report(run);
    tested
}

fn test_volume(
    filesystem: &Filesystem,
    options: &PosixOptions,
    log: &mut KernelLog,
    run: &Run,
) -> Result<(), Error> {
    let size = filesystem.size_for(&filesystem.describe()?, USUAL_BYTES);
    let scratch = brownout_block::scratch(&std::env::temp_dir())?;
    let dock = Dock::enter(scratch.path(), |_| {})?;
    let mut volume =
        Volume::new(&dock, filesystem, vec![Disk::create(&dock, &dock.path("image"), size)?])?;
    run.begin_case("volume/before");
    volume.format()?;
    volume.try_checker(&dock)?.into_iter().for_each(|warning| run.check(warning));
    volume.mount()?;
    run.begin_case("");
    let place = Place { dir: volume.dir.clone(), ..options.place.clone() };
    let checked = if volume.description.has_checker() { ", and checks clean" } else { "" };
    let mut tested = TestVolume { volume, is_mounted: true };
    run_suite(&PosixOptions { place, ..options.clone() }, Some(&mut tested), log, run)?;
    run.begin_case("volume/afterwards");
    run.check(match tested.unmount_and_check() {
        Ok(()) if !tested.is_mounted => Check::new(
            "volume/afterwards",
            Status::Skipped,
            "the volume was left unmounted when mount/remount failed",
        ),
        Ok(()) => {
            Check::new("volume/afterwards", Status::Pass, format!("the volume unmounts{checked}"))
        }
        Err(error @ brownout_block::Error::Step { .. }) => {
            Check::new("volume/afterwards", Status::Fail, error)
        }
        Err(error) => return Err(error.into()),
    });
    Ok(())
}
