//! What `brownout fs` needs of a machine, tried for real on a new volume of each usual filesystem.

use std::path::Path;
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_process::KeeperError;
use brownout_report::Run;

use crate::{Dock, Error, Filesystem, Studio};

/// Reports each. One that does not work is a skip, since the other commands do without it.
///
/// # Errors
/// It was interrupted, which says nothing of the machine.
pub fn doctor(scratch: Option<&Path>, run: &Run) -> Result<(), Error> {
    let parent = scratch.map_or_else(std::env::temp_dir, Path::to_owned);
    let attempt = |dock: &Dock, name: &str| -> Result<(), Error> {
        let filesystem = Filesystem::find(name)?;
        let size = filesystem.size_for(&filesystem.describe()?, 0);
        Studio::open(dock, &filesystem, size, Duration::ZERO)?.close().map(drop)
    };
    let skipped = |id: &str, what: &str, error: Error| {
        if brownout_sys::interrupt::requested() {
            return Err(KeeperError::Interrupted.into());
        }
        let message = format!("{what} cannot run on this machine's kernel: {error}");
        run.check(Check::new(format!("doctor/{id}"), Status::Skipped, message));
        Ok(())
    };
    let tried = crate::scratch(&parent).and_then(|scratch| {
        let dock = Dock::enter(scratch.path(), |_| {})?;
        for name in ["ext4", "xfs", "btrfs"] {
            match attempt(&dock, name) {
                Ok(()) => {
                    let message = format!("a volume of {name} can be made, mounted and recorded");
                    run.check(Check::new(format!("doctor/{name}"), Status::Pass, message));
                }
                Err(error) => skipped(name, &format!("`fs` on {name}"), error)?,
            }
        }
        Ok(())
    });
    tried.or_else(|error| skipped("volumes", "`fs` and --on", error))
}
