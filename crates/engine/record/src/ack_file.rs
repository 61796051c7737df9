//! The file to which a recovery appends its acknowledgements, as a workload prints them to stdout.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use brownout_dirtree::FileIdentity;

use crate::RecordError;
use crate::error::Result;
use crate::tracee::if_exists;

/// The most that a run may acknowledge.
pub const MAX_ACK_BYTES: usize = 64 << 20;

/// An acknowledgement file, which is empty when the recording starts.
pub(crate) struct AckFile {
    file: File,
    path: PathBuf,
    pub(crate) identity: FileIdentity,
}

impl AckFile {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let identity = FileIdentity::from(&file.metadata()?);
        Ok(Self { file, path: path.to_owned(), identity })
    }

    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        let mut acks = Vec::new();
        (&self.file).take(MAX_ACK_BYTES as u64 + 1).read_to_end(&mut acks)?;
        if acks.len() > MAX_ACK_BYTES {
            return Err(RecordError::Limit("64 MiB in $BROWNOUT_RECOVERY_ACKS"));
        }
        Ok(acks)
    }

    /// Whether the path no longer names the file, so that later writes were not seen.
    pub(crate) fn is_replaced(&self) -> io::Result<bool> {
        let now = if_exists(fs::symlink_metadata(&self.path))?;
        Ok(now.is_none_or(|now| FileIdentity::from(&now) != self.identity))
    }
}
