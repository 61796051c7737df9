//! The `doctor` checks for `brownout fs`: makes, mounts and records a volume of each common
//! filesystem.

use std::path::Path;
use std::time::Duration;

use brownout_base::Status;
use brownout_process::ReaperError;
use brownout_report::Run;

use crate::{Error, FsSpec, MountSandbox, RecordingVolume};

/// Reports a check for each of ext4, XFS and Btrfs. A filesystem that does not work is only
/// skipped, because the other commands do not need it.
///
/// # Errors
/// Fails only if the user interrupts the run.
pub fn doctor(scratch: Option<&Path>, run: &Run) -> Result<(), Error> {
    let parent = scratch.map_or_else(std::env::temp_dir, Path::to_owned);
    let attempt = |sandbox: &MountSandbox, name: &str| -> Result<(), Error> {
        let filesystem = FsSpec::find(name)?;
        let size = filesystem.size_for(&filesystem.description()?, 0);
        RecordingVolume::create(sandbox, &filesystem, size, Duration::ZERO)?.unmount().map(drop)
    };
    let report_skip = |id: &str, what: &str, error: Error| {
        if brownout_sys::interrupt::is_requested() {
            return Err(ReaperError::Interrupted.into());
        }
        let message = format!("{what} cannot run on this machine's kernel: {error}");
        run.simple_check(format!("doctor/{id}"), Status::Skipped, message);
        Ok(())
    };
    let result = crate::create_scratch(&parent).and_then(|scratch| {
        let sandbox = MountSandbox::enter(scratch.path(), |_| {})?;
        for name in ["ext4", "xfs", "btrfs"] {
            match attempt(&sandbox, name) {
                Ok(()) => {
                    let message = format!("{name} volumes can be created, mounted and recorded");
                    run.simple_check(format!("doctor/{name}"), Status::Pass, message);
                }
                Err(error) => report_skip(name, &format!("`fs` on {name}"), error)?,
            }
        }
        Ok(())
    });
    result.or_else(|error| report_skip("volumes", "`fs` and --on", error))
}
