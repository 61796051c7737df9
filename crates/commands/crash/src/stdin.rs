//! The workload's stdin, which must be the same each time that it runs.

use std::io::{self, IsTerminal, Read, Seek, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;

use crate::Error;

const MOST_BYTES: usize = 64 << 20;

/// What has been passed on from our stdin.
#[derive(Default)]
pub(crate) struct Tee(Arc<Mutex<Vec<u8>>>);

impl Tee {
    /// Our stdin, unless that is a terminal. It is copied on its way if it is to be `kept`.
    pub(crate) fn open(&self, kept: bool) -> Result<Stdio, Error> {
        if io::stdin().is_terminal() {
            return Ok(Stdio::null());
        } else if !kept {
            return Ok(Stdio::inherit());
        }
        let ((reader, mut writer), copy) = (io::pipe().map_err(Error::Stdin)?, Arc::clone(&self.0));
        // It is never joined, since a stdin that nobody closes would keep it waiting for ever.
        let pass_on = move || -> io::Result<()> {
            let mut buffer = vec![0; 1 << 16];
            while let len @ 1.. = io::stdin().read(&mut buffer)? {
                let mut copy = copy.lock().unwrap_or_else(PoisonError::into_inner);
                if copy.len() <= MOST_BYTES {
                    copy.extend_from_slice(&buffer[..len]);
                }
                drop(copy);
                writer.write_all(&buffer[..len])?;
            }
            Ok(())
        };
        std::thread::Builder::new().spawn(pass_on).map_err(Error::Stdin)?;
        Ok(reader.into())
    }

    pub(crate) fn into_bytes(self) -> Result<Bytes, Error> {
        let copy = std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        if copy.len() > MOST_BYTES {
            Err(Error::Stdin(io::Error::other("it is over 64 MiB")))
        } else {
            Ok(copy.into())
        }
    }
}

/// A stdin that gives `bytes`, from a file in `dir`.
pub(crate) fn replaying(bytes: &[u8], dir: &std::path::Path) -> Result<Stdio, Error> {
    if bytes.is_empty() {
        return Ok(Stdio::null());
    }
    let mut file = tempfile::tempfile_in(dir).map_err(Error::Stdin)?;
    file.write_all(bytes).and_then(|()| file.rewind()).map_err(Error::Stdin)?;
    Ok(file.into())
}
