//! Manages `$BROWNOUT_RECOVERY_ACKS`, the file to which a recovery appends its acknowledgements.
//!
//! Each recovery finds the file empty, so it cannot learn from it what a crash has lost. The check
//! finds the lines of the crashed recoveries, followed by those of the last one.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use brownout_explore::CheckInput;
use brownout_record::MAX_ACK_BYTES;

use super::CommandRunner;
use crate::Result;

/// The file's name in the runner's directory.
pub(super) const RECOVERY_ACKS_FILE: &str = "recovery-acks";

impl CommandRunner<'_> {
    /// Empties the file for the recovery from `input`.
    pub(super) fn clear_recovery_acks(&mut self, input: &CheckInput) -> Result<()> {
        self.earlier_recovery_acks.clone_from(&input.recovery_acks);
        match fs::symlink_metadata(self.dir.join(RECOVERY_ACKS_FILE)) {
            Ok(file) if file.is_file() && file.len() == 0 => Ok(()),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(self.workspace.scratch_error(cause))
            }
            Ok(_) | Err(_) => self.recreate_file(RECOVERY_ACKS_FILE, b""),
        }
    }

    /// Puts the lines of the crashed recoveries at the start of the file, once, for the check.
    pub(super) fn add_earlier_recovery_acks(&mut self) -> Result<()> {
        let mut acks = Vec::from(std::mem::take(&mut self.earlier_recovery_acks));
        if acks.is_empty() {
            return Ok(());
        }
        let (path, flags) =
            (self.dir.join(RECOVERY_ACKS_FILE), libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = File::options().read(true).custom_flags(flags).open(path);
        match file.and_then(|file| file.take(MAX_ACK_BYTES as u64).read_to_end(&mut acks)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(self.workspace.scratch_error(cause))
            }
            Ok(_) | Err(_) => self.recreate_file(RECOVERY_ACKS_FILE, &acks),
        }
    }
}
