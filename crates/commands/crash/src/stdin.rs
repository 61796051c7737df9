//! Saves and replays the workload's stdin, which must be the same every time the workload runs.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::process::Stdio;
use std::sync::Arc;

use brownout_report::Run;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::makedev;
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{PIPE_BUF, SpliceFlags, fcntl_setpipe_size, tee};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getppid, pidfd_getfd, pidfd_open};

use crate::{Error, Result};

const MAX_STDIN_BYTES: usize = 64 << 20;
const BUFFER_BYTES: usize = 1 << 16;

/// Whether the workload will run again, and so need its input again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StdinNeed {
    Never,
    /// The workload runs again if its first recording shows that it is concurrent.
    Possible,
    Certain,
}

/// Where to find the workload's input after it has run.
#[derive(Default)]
enum StdinSource {
    /// The recorder's copy has all of it.
    #[default]
    Copied,
    /// The copy has it, unless the workload left all of it in this pipe.
    Stream(PipeReader),
    /// A regular file that the workload reads directly, and its position before the workload ran.
    File(File, u64),
    /// A device that the workload reads directly. Its input is lost.
    Device,
}

/// Keeps a copy of the bytes that pass from brownout's stdin to the workload.
#[derive(Default)]
pub(crate) struct StdinRecorder {
    copy: Arc<Mutex<Vec<u8>>>,
    source: StdinSource,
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
    /// Returns the workload's stdin: brownout's own, or `/dev/null` if that is a terminal.
    pub(crate) fn open(&mut self, need: StdinNeed, run: &Run) -> Result<Stdio> {
        users_stdin(run).and_then(|input| self.attach(input, need)).map_err(Error::Stdin)
    }

    fn attach(&mut self, mut input: File, need: StdinNeed) -> io::Result<Stdio> {
        if input.is_terminal() {
            return Ok(Stdio::null());
        } else if need == StdinNeed::Never {
            return Ok(input.into());
        }
        let metadata = input.metadata()?;
        let is_stream = metadata.file_type().is_fifo() || metadata.file_type().is_socket();
        if need == StdinNeed::Possible && !is_stream {
            if metadata.is_file() {
                self.source = StdinSource::File(input.try_clone()?, input.stream_position()?);
            } else if metadata.rdev() != makedev(1, 3) {
                // Only `/dev/null` is known to give the same input again.
                self.source = StdinSource::Device;
            }
            return Ok(input.into());
        }
        let (reader, mut writer) = io::pipe()?;
        if need == StdinNeed::Possible {
            self.source = StdinSource::Stream(reader.try_clone()?);
        }
        let copy = Arc::clone(&self.copy);
        // The thread is never joined, because stdin may never be closed.
        let forward = move || -> io::Result<()> {
            if need == StdinNeed::Possible {
                offer_first_bytes(&mut input, &mut writer, &copy)?;
            }
            let mut buffer = vec![0; BUFFER_BYTES];
            loop {
                // The input may be non-blocking.
                wait_for(&input, PollFlags::IN)?;
                let len @ 1.. = input.read(&mut buffer)? else { return Ok(()) };
                let mut copy = copy.lock();
                if copy.len() <= MAX_STDIN_BYTES {
                    copy.extend_from_slice(&buffer[..len]);
                }
                drop(copy);
                writer.write_all(&buffer[..len])?;
            }
        };
        std::thread::Builder::new().spawn(forward)?;
        Ok(reader.into())
    }

    /// Returns the input of the workload, which has run. If that cannot be saved, the result is
    /// `None`, or an error if the `need` is certain.
    pub(crate) fn into_bytes(self, need: StdinNeed) -> Result<Option<Bytes>> {
        match self.saved_input().map_err(Error::Stdin)? {
            None if need == StdinNeed::Certain => {
                Err(Error::Stdin(io::Error::other("the input is larger than 64 MiB")))
            }
            input => Ok(input.map(Bytes::from)),
        }
    }

    fn saved_input(self) -> io::Result<Option<Vec<u8>>> {
        let mut copy = std::mem::take(&mut *self.copy.lock());
        match self.source {
            StdinSource::Copied => {}
            StdinSource::Device => return Ok(None),
            StdinSource::Stream(pipe) => {
                // Input that the workload never read is not its own, and must not reach evidence.
                if ioctl_fionread(&pipe)? == copy.len() as u64 {
                    copy.clear();
                }
            }
            StdinSource::File(mut file, start) => {
                if file.stream_position()? != start {
                    let len = file.metadata()?.len().saturating_sub(start);
                    if len > MAX_STDIN_BYTES as u64 {
                        return Ok(None);
                    }
                    copy.resize(len as usize, 0);
                    file.read_exact_at(&mut copy, start)?;
                }
            }
        }
        Ok((copy.len() <= MAX_STDIN_BYTES).then_some(copy))
    }
}

/// Gives the workload the first bytes of the pipe or socket `input`, and removes them from `input`
/// only once it has read them. So a workload that ignores its stdin leaves that input for the next
/// command, such as the `read` of a shell loop.
fn offer_first_bytes(
    input: &mut File,
    writer: &mut PipeWriter,
    copy: &Mutex<Vec<u8>>,
) -> io::Result<()> {
    // A pipe of one page is writable only while it is empty.
    fcntl_setpipe_size(&*writer, PIPE_BUF)?;
    wait_for(input, PollFlags::IN)?;
    let mut bytes = vec![0; PIPE_BUF];
    let len = if input.metadata()?.file_type().is_socket() {
        recv(&*input, &mut bytes[..], RecvFlags::PEEK)?.0
    } else {
        let (mut peeked, sink) = io::pipe()?;
        tee(&*input, &sink, PIPE_BUF, SpliceFlags::empty())?;
        drop(sink);
        peeked.read(&mut bytes)?
    };
    bytes.truncate(len);
    copy.lock().extend_from_slice(&bytes);
    writer.write_all(&bytes)?;
    if wait_for(writer, PollFlags::OUT)?.contains(PollFlags::ERR) && ioctl_fionread(&*writer)? > 0 {
        return Err(io::ErrorKind::BrokenPipe.into());
    }
    input.read_exact(&mut bytes)?;
    match fcntl_setpipe_size(&*writer, BUFFER_BYTES) {
        // At the user's limit on pipe buffers, the small pipe still works.
        Ok(_) | Err(Errno::PERM) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Waits until `file` is ready for `event`, or its other end is closed. Returns the events seen.
fn wait_for(file: &impl AsFd, event: PollFlags) -> io::Result<PollFlags> {
    let mut files = [PollFd::new(file, event)];
    retry_on_intr(|| poll(&mut files, None))?;
    Ok(files[0].revents())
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
