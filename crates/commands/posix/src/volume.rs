//! `posix --on`: runs the cases on a new volume, which brownout formats from a filesystem
//! description.

use brownout_base::Status;
use brownout_block::kernel::begin_case;
use brownout_block::{FsSpec, ImageDisk, KernelLogWatch, MountSandbox, Volume};
use brownout_report::Run;

use crate::suite::run_suite;
use crate::{Error, FsLocation, PosixOptions};

const DEFAULT_VOLUME_BYTES: u64 = 1 << 30;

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
    let disk = ImageDisk::create(&sandbox, &sandbox.unique_path("image"), size)?;
    let mut volume = Volume::new(&sandbox, filesystem, vec![disk])?;
    begin_case("volume/before");
    volume.format()?;
    if let Some(check) = volume.verify_checker(&sandbox)? {
        run.check(check);
    }
    volume.mount()?;
    begin_case("");
    let location = FsLocation { dir: volume.dir.clone(), ..options.location.clone() };
    let checked =
        if volume.description.has_checker() { ", and passes the filesystem's checker" } else { "" };

    run_suite(&PosixOptions { location, ..options.clone() }, Some(&mut volume), log, run)?;
    begin_case("volume/afterwards");
    let was_mounted = volume.is_mounted();
    let unmounted = if was_mounted { volume.unmount() } else { Ok(()) };
    let (status, message) = match unmounted.and_then(|()| volume.run_checker()) {
        Ok(()) if was_mounted => (Status::Pass, format!("the volume unmounts{checked}")),
        Ok(()) => (Status::Skipped, "mount/remount failed, and left the volume unmounted".into()),
        Err(error @ brownout_block::Error::StepFailed { .. }) => (Status::Fail, error.to_string()),
        Err(error) => return Err(error.into()),
    };
    run.simple_check("volume/afterwards", status, message);
    Ok(())
}
