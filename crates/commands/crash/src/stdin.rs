//! Saves and replays the workload's stdin, which must be the same every time the workload runs.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::Arc;

use brownout_report::Run;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getppid, pidfd_getfd, pidfd_open};

use crate::{Error, Result};

const MAX_STDIN_BYTES: usize = 64 << 20;

/// Keeps a copy of the bytes that pass from brownout's stdin to the workload.
#[derive(Default)]
pub(crate) struct StdinRecorder(Arc<Mutex<Vec<u8>>>);

/// Opens the stdin that the user gave to brownout. A child run must take it from its parent.
fn users_stdin(run: &Run) -> io::Result<File> {
    if !run.is_child() {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    let parent = getppid().unwrap_or(Pid::INIT);
    let pidfd = pidfd_open(parent, PidfdFlags::empty());
    match pidfd.and_then(|pidfd| pidfd_getfd(pidfd, 0, PidfdGetfdFlags::empty())) {
        Ok(stdin) => Ok(stdin.into()),
        // `pidfd_getfd` needs Linux 5.6, and a container may forbid it.
        Err(_) => File::open(format!("/proc/{}/fd/0", parent.as_raw_nonzero())),
    }
}

impl StdinRecorder {
    /// Returns the workload's stdin: brownout's own, or `/dev/null` if that is a terminal. With
    /// `save`, the input is also copied.
    pub(crate) fn open(&self, save: bool, run: &Run) -> Result<Stdio> {
        let mut input = users_stdin(run).map_err(Error::Stdin)?;
        if input.is_terminal() {
            return Ok(Stdio::null());
        } else if !save {
            return Ok(input.into());
        }
        let (reader, mut writer) = io::pipe().map_err(Error::Stdin)?;
        let copy = Arc::clone(&self.0);
        // The thread is never joined, because stdin may never be closed.
        let forward = move || -> io::Result<()> {
            let mut buffer = vec![0; 1 << 16];
            while let len @ 1.. = input.read(&mut buffer)? {
                let mut copy = copy.lock();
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

    pub(crate) fn into_bytes(self) -> Result<Bytes> {
        let copy = std::mem::take(&mut *self.0.lock());
        if copy.len() > MAX_STDIN_BYTES {
            Err(Error::Stdin(io::Error::other("the input is larger than 64 MiB")))
        } else {
            Ok(copy.into())
        }
    }
}

/// Returns a stdin that yields `bytes`, backed by a temporary file in `dir`.
pub(crate) fn from_bytes(bytes: &[u8], dir: &std::path::Path) -> Result<Stdio> {
    if bytes.is_empty() {
        return Ok(Stdio::null());
    }
    let mut file = tempfile::tempfile_in(dir).map_err(Error::Stdin)?;
    file.write_all(bytes).and_then(|()| file.rewind()).map_err(Error::Stdin)?;
    Ok(file.into())
}
