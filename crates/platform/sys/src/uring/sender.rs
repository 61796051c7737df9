//! Posts completions to the io_uring of another process, and probes the kernel's io_uring.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::squeue::{Entry, Flags};
use io_uring::types::Fd;
use io_uring::{IoUring, Probe, opcode};

/// A ring of our own, through which `IORING_OP_MSG_RING` posts completions to other rings.
pub struct CompletionSender(IoUring);

impl CompletionSender {
    /// Creates the ring. Sending needs Linux 5.18.
    pub fn new() -> io::Result<Self> {
        IoUring::new(2).map(Self)
    }

    /// Posts a completion to `ring`. An error may belong to an earlier completion, because some
    /// kernels post one only when the ring's owner next runs.
    pub fn send(&mut self, ring: BorrowedFd<'_>, user_data: u64, result: i32) -> io::Result<()> {
        let message = opcode::MsgRingData::new(Fd(ring.as_raw_fd()), result, user_data, None);
        self.submit(&[message.build().flags(Flags::SKIP_SUCCESS)], 0)?;
        match self.0.completion().next() {
            Some(failure) => Err(io::Error::from_raw_os_error(-failure.result())),
            None => Ok(()),
        }
    }

    /// Submits `entries`, none of which may refer to memory, and waits for `wanted` completions.
    fn submit(&mut self, entries: &[Entry], wanted: usize) -> io::Result<()> {
        // SAFETY: the callers in this file build requests that refer to no memory.
        unsafe { self.0.submission().push_multiple(entries) }.map_err(io::Error::other)?;
        loop {
            match self.0.submit_and_wait(wanted) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
                Ok(_) if self.0.completion().len() < wanted => {}
                Ok(_) => return Ok(()),
            }
        }
    }
}

/// The ways in which io_uring differs between kernels.
#[derive(Clone, Copy, Debug, Default)]
pub struct UringSupport {
    /// The number of opcodes that the kernel knows.
    pub opcodes: u8,
    /// Whether a sync or a change of name that fails cancels the requests linked after it. The
    /// manual says that it does, but in recent kernels it does not.
    pub every_error_breaks_links: bool,
}

impl UringSupport {
    /// Asks the running kernel.
    pub fn probe() -> io::Result<Self> {
        let (mut ring, mut probe) = (CompletionSender::new()?, Probe::new());
        ring.0.submitter().register_probe(&mut probe)?;
        let last = (0..u8::MAX).rfind(|&opcode| probe.is_supported(opcode));
        // A pipe cannot be synced.
        let (pipe, _writer) = io::pipe()?;
        let sync = opcode::Fsync::new(Fd(pipe.as_raw_fd())).build().flags(Flags::IO_LINK);
        ring.submit(&[sync, opcode::Nop::new().build()], 2)?;
        let every_error_breaks_links =
            ring.0.completion().any(|completion| completion.result() == -libc::ECANCELED);
        Ok(Self { opcodes: last.map_or(0, |last| last + 1), every_error_breaks_links })
    }
}
