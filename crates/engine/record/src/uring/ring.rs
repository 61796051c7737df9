//! Reads and writes the queues of one ring, which a tracee shares with the kernel.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use brownout_sys::FileMapping;

use super::{Sqe, UringLimit};
use crate::error::Result;
use crate::tracee::{Tracee, if_exists};

const SETUP_IOPOLL: u32 = 1;
const SETUP_SQPOLL: u32 = 1 << 1;
const SETUP_SQ_AFF: u32 = 1 << 2;
const SETUP_SUBMIT_ALL: u32 = 1 << 7;
/// `COOP_TASKRUN`, `TASKRUN_FLAG` and `DEFER_TASKRUN`, which the kernel refuses with `SQPOLL`.
const SETUP_TASKRUN: u32 = 1 << 8 | 1 << 9 | 1 << 13;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_CQE32: u32 = 1 << 11;
const SETUP_SINGLE_ISSUER: u32 = 1 << 12;
const SETUP_NO_MMAP: u32 = 1 << 14;
const SETUP_REGISTERED_FD_ONLY: u32 = 1 << 15;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
/// The flags up to `IORING_SETUP_HYBRID_IOPOLL`. Later ones change the layout of the queues.
const KNOWN_SETUP_FLAGS: u32 = (1 << 18) - 1;
const SQ_NEED_WAKEUP: u32 = 1;
const SQES_MMAP_OFFSET: u64 = 0x1000_0000;

/// A `struct io_uring_params`, as 32-bit fields.
#[derive(Clone, Copy)]
struct UringParams([u32; 30]);

/// The fields of [`UringParams`]. Those after `Flags` hold the offsets of the queues' own fields.
#[derive(Clone, Copy)]
enum ParamsField {
    SqEntries = 0,
    CqEntries = 1,
    Flags = 2,
    SqHead = 10,
    SqTail = 11,
    SqFlags = 14,
    SqArray = 16,
    SqesAddress = 18,
    CqHead = 20,
    CqTail = 21,
    Cqes = 25,
    RingsAddress = 28,
}

impl UringParams {
    fn read(tracee: Tracee, address: u64) -> io::Result<Self> {
        let mut fields = [[0; 4]; 30];
        tracee.read(address, fields.as_flattened_mut())?;
        Ok(Self(fields.map(u32::from_ne_bytes)))
    }

    fn get(&self, field: ParamsField) -> u32 {
        self.0[field as usize]
    }

    fn size(&self, field: ParamsField) -> usize {
        self.get(field) as usize
    }

    fn address(&self, field: ParamsField) -> u64 {
        u64::from(self.get(field)) | u64::from(self.0[field as usize + 1]) << 32
    }

    fn has(&self, flag: u32) -> bool {
        self.get(ParamsField::Flags) & flag != 0
    }

    fn sqe_bytes(&self) -> usize {
        if self.has(SETUP_SQE128) { 128 } else { 64 }
    }

    fn cqe_bytes(&self) -> usize {
        if self.has(SETUP_CQE32) { 32 } else { 16 }
    }
}

/// A running `io_uring_setup`.
pub(crate) struct SetupCall {
    params: u64,
    flags: u32,
    /// Whether the kernel was given flags without `SQPOLL`.
    hides_polling: bool,
}

impl SetupCall {
    /// Prepares the call that `tracee` is entering. It is `None` if the call will fail.
    pub(crate) fn enter(tracee: Tracee, params: u64) -> io::Result<Option<Self>> {
        let Some(given) = if_exists(UringParams::read(tracee, params))? else { return Ok(None) };
        Ok(Some(Self { params, flags: given.get(ParamsField::Flags), hides_polling: false }))
    }

    /// Has an `SQPOLL` ring created without the kernel thread that takes requests with no system
    /// call. The ring always says that its thread is asleep, so the program calls `io_uring_enter`
    /// after each submission, as it must to wake a real thread. The caller then submits for it.
    pub(crate) fn without_polling_thread(mut self, tracee: Tracee) -> io::Result<Self> {
        self.hides_polling = self.flags & (SETUP_SQPOLL | SETUP_TASKRUN) == SETUP_SQPOLL;
        if self.hides_polling {
            // The single issuer would have been the kernel thread, whichever thread woke it.
            let hidden = SETUP_SQPOLL | SETUP_SQ_AFF | SETUP_SINGLE_ISSUER;
            self.set_flags(tracee, self.flags & !hidden)?;
        }
        Ok(self)
    }

    fn set_flags(&self, tracee: Tracee, flags: u32) -> io::Result<()> {
        let address = self.params + 4 * ParamsField::Flags as u64;
        if_exists(tracee.0.write_memory(address, &flags.to_ne_bytes())).map(drop)
    }

    /// Opens the ring that the call has returned as `result`, unless it failed.
    pub(super) fn exit(self, tracee: Tracee, result: i64) -> Result<Option<Ring>> {
        if self.hides_polling {
            self.set_flags(tracee, self.flags)?;
        }
        if result < 0 {
            return Ok(None);
        } else if self.flags & !KNOWN_SETUP_FLAGS != 0 {
            return UringLimit::SetupFlags(self.flags & !KNOWN_SETUP_FLAGS).fail();
        }
        if self.flags & SETUP_SQPOLL != 0 && self.flags & SETUP_TASKRUN != 0 {
            return UringLimit::SetupFlags(self.flags & SETUP_TASKRUN).fail();
        }
        let open = || {
            let file = match self.flags & SETUP_REGISTERED_FD_ONLY {
                0 => Some(Arc::new(tracee.descriptors()?.duplicate(result as i32)?)),
                _ => None,
            };
            let queues =
                RingQueues::open(UringParams::read(tracee, self.params)?, file.as_deref())?;
            let ring = Ring { file, queues: RefCell::new(queues), flags: self.flags };
            if self.hides_polling {
                ring.ask_for_wakeups(tracee)?;
            }
            Ok(ring)
        };
        Ok(if_exists(open()).map_err(UringLimit::Inaccessible)?)
    }
}

/// Memory that a ring shares with the kernel.
enum RingMemory {
    /// Our own mapping. Older kernels do not let us read the tracee's.
    Mapped(FileMapping),
    /// The address of memory that the tracee supplied, with `IORING_SETUP_NO_MMAP`.
    InTracee(u64),
}

impl RingMemory {
    fn read<const N: usize>(&self, tracee: Tracee, offset: usize) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        match self {
            Self::Mapped(mapping) => mapping.load_into(offset, &mut bytes)?,
            Self::InTracee(start) => tracee.read(start + offset as u64, &mut bytes)?,
        }
        Ok(bytes)
    }

    fn write(&mut self, tracee: Tracee, offset: usize, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Mapped(mapping) => mapping.store(offset, bytes),
            Self::InTracee(start) => tracee.0.write_memory(*start + offset as u64, bytes),
        }
    }
}

struct RingQueues {
    params: UringParams,
    /// The heads and tails of both queues, the completions, and the indices of submitted entries.
    rings: RingMemory,
    entries: RingMemory,
}

impl RingQueues {
    fn open(params: UringParams, file: Option<&OwnedFd>) -> io::Result<Self> {
        let Some(file) = file.filter(|_| !params.has(SETUP_NO_MMAP)) else {
            let [rings, entries] = [ParamsField::RingsAddress, ParamsField::SqesAddress]
                .map(|field| RingMemory::InTracee(params.address(field)));
            return Ok(Self { params, rings, entries });
        };
        let map = |offset: u64, len: usize| {
            FileMapping::new(file.as_fd(), offset, len, true, true).map(RingMemory::Mapped)
        };
        let count = params.size(ParamsField::SqEntries);
        let mut len = params.size(ParamsField::Cqes)
            + params.size(ParamsField::CqEntries) * params.cqe_bytes();
        if !params.has(SETUP_NO_SQARRAY) {
            len = len.max(params.size(ParamsField::SqArray) + 4 * count);
        }
        let entries = map(SQES_MMAP_OFFSET, count * params.sqe_bytes())?;
        Ok(Self { params, rings: map(0, len)?, entries })
    }

    fn word(&self, tracee: Tracee, offset: usize) -> io::Result<u32> {
        self.rings.read(tracee, offset).map(u32::from_ne_bytes)
    }
}

/// One io_uring of a tracee. Positions in its queues count up from 0, and wrap at 2^32.
pub(crate) struct Ring {
    /// Our duplicate of the ring's descriptor, unless it was created without one.
    pub(crate) file: Option<Arc<OwnedFd>>,
    queues: RefCell<RingQueues>,
    /// The setup flags that the program gave.
    flags: u32,
}

impl Ring {
    /// Whether the program expects a kernel thread to take its requests.
    pub(crate) fn has_polled_submissions(&self) -> bool {
        self.flags & SETUP_SQPOLL != 0
    }

    /// Whether the ring accepts no file I/O but direct reads and writes.
    pub(crate) fn has_polled_completions(&self) -> bool {
        self.flags & SETUP_IOPOLL != 0
    }

    /// Whether the kernel takes further entries after one that it refuses.
    pub(crate) fn submits_past_errors(&self) -> bool {
        self.flags & (SETUP_SUBMIT_ALL | SETUP_SQPOLL) != 0
    }

    fn ask_for_wakeups(&self, tracee: Tracee) -> io::Result<()> {
        let flags = self.field(tracee, ParamsField::SqFlags)? | SQ_NEED_WAKEUP;
        let queues = &mut *self.queues.borrow_mut();
        queues.rings.write(tracee, queues.params.size(ParamsField::SqFlags), &flags.to_ne_bytes())
    }

    /// Opens the new queues of a ring that was resized with the parameters at `params`.
    pub(super) fn reopen(&self, tracee: Tracee, params: u64) -> io::Result<()> {
        let mut params = UringParams::read(tracee, params)?;
        params.0[ParamsField::Flags as usize] = self.flags;
        self.queues.replace(RingQueues::open(params, self.file.as_deref())?);
        Ok(())
    }

    fn field(&self, tracee: Tracee, field: ParamsField) -> io::Result<u32> {
        let queues = self.queues.borrow();
        queues.word(tracee, queues.params.size(field))
    }

    /// The position of the next entry that the kernel will take.
    pub(crate) fn submission_head(&self, tracee: Tracee) -> io::Result<u32> {
        self.field(tracee, ParamsField::SqHead)
    }

    /// The first `limit` entries that the kernel has not taken, each with its index.
    pub(crate) fn queued_entries(&self, tracee: Tracee, limit: u32) -> io::Result<Vec<(u32, Sqe)>> {
        let (head, tail) =
            (self.submission_head(tracee)?, self.field(tracee, ParamsField::SqTail)?);
        let params = self.queues.borrow().params;
        let size = params.get(ParamsField::SqEntries);
        let mut entries = Vec::new();
        for nth in 0..tail.wrapping_sub(head).min(size).min(limit) {
            let mut index = head.wrapping_add(nth) % size;
            if !params.has(SETUP_NO_SQARRAY) {
                let offset = params.size(ParamsField::SqArray) + 4 * index as usize;
                index = self.queues.borrow().word(tracee, offset)?;
            }
            // The kernel also stops at an invalid index.
            if index >= size {
                break;
            }
            entries.push((index, self.entry(tracee, index)?));
        }
        Ok(entries)
    }

    pub(crate) fn entry(&self, tracee: Tracee, index: u32) -> io::Result<Sqe> {
        let queues = self.queues.borrow();
        let bytes: [u8; 64] =
            queues.entries.read(tracee, index as usize * queues.params.sqe_bytes())?;
        let (words, _) = bytes.as_chunks::<8>();
        Ok(Sqe(std::array::from_fn(|nth| u64::from_ne_bytes(words[nth]))))
    }

    pub(crate) fn set_entry(&self, tracee: Tracee, index: u32, entry: Sqe) -> io::Result<()> {
        let queues = &mut *self.queues.borrow_mut();
        let offset = index as usize * queues.params.sqe_bytes();
        queues.entries.write(tracee, offset, entry.0.map(u64::to_ne_bytes).as_flattened())
    }

    /// The position after the last completion that was posted.
    pub(crate) fn completion_tail(&self, tracee: Tracee) -> io::Result<u32> {
        self.field(tracee, ParamsField::CqTail)
    }

    /// How many completions are posted and not yet consumed.
    pub(crate) fn ready_completions(&self, tracee: Tracee) -> io::Result<u32> {
        let head = self.field(tracee, ParamsField::CqHead)?;
        Ok(self.completion_tail(tracee)?.wrapping_sub(head))
    }

    /// The result of the first completion with `user_data` that was posted from position `first`.
    pub(crate) fn result_since(
        &self,
        tracee: Tracee,
        first: u32,
        user_data: u64,
    ) -> io::Result<Option<i32>> {
        let count = self.completion_tail(tracee)?.wrapping_sub(first);
        let RingQueues { params, rings, .. } = &*self.queues.borrow();
        let size = params.get(ParamsField::CqEntries);
        for nth in 0..count.min(size) {
            let index = (first.wrapping_add(nth) % size) as usize;
            let offset = params.size(ParamsField::Cqes) + index * params.cqe_bytes();
            if u64::from_ne_bytes(rings.read(tracee, offset)?) == user_data {
                return Ok(Some(i32::from_ne_bytes(rings.read(tracee, offset + 8)?)));
            }
        }
        Ok(None)
    }
}
