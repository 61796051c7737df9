//! Reads and writes of one file through io_uring. The ring owns their memory while the kernel may use it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};

/// A request's id is a count above its tag, so that a late cancellation cannot hit the tag's next user.
const TAG_BITS: u32 = 16;
const CANCELLATION: u64 = u64::MAX;

/// What a ring can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingOp {
    /// As `pread`.
    Read,
    /// As `pwrite`.
    Write,
    /// As `pwritev2` with `RWF_DSYNC`.
    WriteDurably,
    /// As `fdatasync`.
    SyncData,
}

/// A request that has ended.
#[derive(Debug)]
pub struct Reaped {
    /// As it was pushed.
    pub tag: usize,
    /// As it was pushed.
    pub memory: Vec<u8>,
    /// As it was pushed.
    pub part: Range<usize>,
    /// How many bytes were moved.
    pub result: io::Result<usize>,
}

struct Held {
    id: u64,
    memory: Vec<u8>,
    part: Range<usize>,
}

/// A queue of requests.
pub struct Ring {
    ring: IoUring,
    file: Arc<File>,
    held: Vec<Option<Held>>,
    in_flight: usize,
    pushed: u64,
}

impl Ring {
    /// One for tags below `depth`. It fails where io_uring is switched off, or older than Linux 5.6.
    pub fn new(file: Arc<File>, depth: usize) -> io::Result<Self> {
        let entries = u16::try_from(depth * 2).map_err(io::Error::other)?;
        let (ring, mut probe) = (IoUring::new(entries.into())?, Probe::new());
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self { ring, file, held: (0..depth).map(|_| None).collect(), in_flight: 0, pushed: 0 })
    }

    /// Queues `op` on `part` of `memory`. The kernel hears of it at the next `reap` that has to wait.
    pub fn push(
        &mut self,
        tag: usize,
        op: RingOp,
        offset: u64,
        mut memory: Vec<u8>,
        part: Range<usize>,
    ) -> io::Result<()> {
        let (Some(slot @ None), Some(bytes)) =
            (self.held.get_mut(tag), memory.get_mut(part.clone()))
        else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let (fd, start, len) = (
            Fd(self.file.as_raw_fd()),
            bytes.as_mut_ptr(),
            bytes.len().min(u32::MAX as usize) as u32,
        );
        let write = opcode::Write::new(fd, start, len).offset(offset);
        let entry: squeue::Entry = match op {
            RingOp::Read => opcode::Read::new(fd, start, len).offset(offset).build(),
            RingOp::Write => write.build(),
            RingOp::WriteDurably => write.rw_flags(libc::RWF_DSYNC).build(),
            RingOp::SyncData => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
        };
        self.pushed += 1;
        let id = self.pushed << TAG_BITS | tag as u64;
        // SAFETY: the ring keeps the file open. The bytes are on the heap, so moving their vector does not
        // move them, and nothing touches or frees them until the request is reaped: `drop` leaks them.
        unsafe { self.ring.submission().push(&entry.user_data(id)) }.map_err(io::Error::other)?;
        *slot = Some(Held { id, memory, part });
        self.in_flight += 1;
        Ok(())
    }

    /// Asks for the request with `tag` to be cancelled, and says whether there was room to ask.
    pub fn cancel(&mut self, tag: usize) -> bool {
        let Some(Some(held)) = self.held.get(tag) else { return false };
        let entry = opcode::AsyncCancel::new(held.id).build().user_data(CANCELLATION);
        // SAFETY: a cancellation refers to no memory and no file.
        unsafe { self.ring.submission().push(&entry) }.is_ok()
    }

    /// Waits for a request to end, if any is in flight.
    pub fn reap(&mut self) -> io::Result<Option<Reaped>> {
        while self.in_flight > 0 {
            let Some(entry) = self.ring.completion().next() else {
                match self.ring.submit_and_wait(1) {
                    Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                    _ => continue,
                }
            };
            let tag = (entry.user_data() % (1 << TAG_BITS)) as usize;
            if let Some(held) = self
                .held
                .get_mut(tag)
                .and_then(|slot| slot.take_if(|held| held.id == entry.user_data()))
            {
                self.in_flight -= 1;
                let result = usize::try_from(entry.result())
                    .map_err(|_| io::Error::from_raw_os_error(-entry.result()));
                return Ok(Some(Reaped { tag, memory: held.memory, part: held.part, result }));
            }
        }
        Ok(None)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.held.drain(..).flatten().for_each(|held| std::mem::forget(held.memory));
    }
}
