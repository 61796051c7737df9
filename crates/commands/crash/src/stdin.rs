//! Saves and replays the workload's stdin, which must be the same every time the workload runs.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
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
pub(crate) struct StdinRecorder {
    copy: Arc<Mutex<Vec<u8>>>,
    /// A regular file that the workload reads directly, and its position before the workload ran.
    file: Option<(File, u64)>,
}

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
    pub(crate) fn open(&mut self, save: bool, run: &Run) -> Result<Stdio> {
        let mut input = users_stdin(run).map_err(Error::Stdin)?;
        if input.is_terminal() {
            return Ok(Stdio::null());
        } else if !save {
            if input.metadata().map_err(Error::Stdin)?.is_file() {
                let position = input.stream_position().map_err(Error::Stdin)?;
                self.file = Some((input.try_clone().map_err(Error::Stdin)?, position));
            }
            return Ok(input.into());
        }
        let (reader, mut writer) = io::pipe().map_err(Error::Stdin)?;
        let copy = Arc::clone(&self.copy);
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

    /// Copies the input after the workload has run, if it is a regular file that the workload read
    /// and that is within the limit.
    pub(crate) fn save_file(&mut self) -> Result<()> {
        let Some((mut file, start)) = self.file.take() else { return Ok(()) };
        let len = file.metadata().map_err(Error::Stdin)?.len().saturating_sub(start);
        if file.stream_position().map_err(Error::Stdin)? != start && len <= MAX_STDIN_BYTES as u64 {
            let mut copy = self.copy.lock();
            copy.resize(len as usize, 0);
            file.read_exact_at(&mut copy, start).map_err(Error::Stdin)?;
        }
        Ok(())
    }

    pub(crate) fn into_bytes(self) -> Result<Bytes> {
        let copy = std::mem::take(&mut *self.copy.lock());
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
