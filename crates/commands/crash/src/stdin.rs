//! Saves and replays the workload's stdin, which must be the same every time the workload runs.

use std::io::{self, IsTerminal, Read, Seek, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;

use crate::Error;

const MAX_STDIN_BYTES: usize = 64 << 20;

/// Keeps a copy of the bytes that pass from brownout's stdin to the workload.
#[derive(Default)]
pub(crate) struct StdinRecorder(Arc<Mutex<Vec<u8>>>);

impl StdinRecorder {
    /// Returns the workload's stdin: brownout's own, or `/dev/null` if that is a terminal. With
    /// `save`, the input is also copied.
    pub(crate) fn open(&self, save: bool) -> Result<Stdio, Error> {
        if io::stdin().is_terminal() {
            return Ok(Stdio::null());
        } else if !save {
            return Ok(Stdio::inherit());
        }
        let ((reader, mut writer), copy) = (io::pipe().map_err(Error::Stdin)?, Arc::clone(&self.0));
        // The thread is never joined, because stdin may never be closed.
        let forward = move || -> io::Result<()> {
            let mut buffer = vec![0; 1 << 16];
            while let len @ 1.. = io::stdin().read(&mut buffer)? {
                let mut copy = copy.lock().unwrap_or_else(PoisonError::into_inner);
                if copy.len() <= MAX_STDIN_BYTES {
                    copy.extend_from_slice(&buffer[..len]);
                }
                drop(copy);
                writer.write_all(&buffer[..len])?;
            }
            Ok(())
        };
        std::thread::Builder::new().spawn(forward).map_err(Error::Stdin)?;
        Ok(reader.into())
    }

    pub(crate) fn into_bytes(self) -> Result<Bytes, Error> {
        let copy = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        if copy.len() > MAX_STDIN_BYTES {
            Err(Error::Stdin(io::Error::other("the input is larger than 64 MiB")))
        } else {
            Ok(copy.into())
        }
    }
}

/// Returns a stdin that yields `bytes`, backed by a temporary file in `dir`.
pub(crate) fn from_bytes(bytes: &[u8], dir: &std::path::Path) -> Result<Stdio, Error> {
    if bytes.is_empty() {
        return Ok(Stdio::null());
    }
    let mut file = tempfile::tempfile_in(dir).map_err(Error::Stdin)?;
    file.write_all(bytes).and_then(|()| file.rewind()).map_err(Error::Stdin)?;
    Ok(file.into())
}
