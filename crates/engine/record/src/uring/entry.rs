//! Decodes a submission queue entry (`struct io_uring_sqe`), assuming a little-endian machine.

mod failures;

use std::ops::Range;

use brownout_model::{ByteSpan, SyncScope};
use brownout_sys::ptrace::Syscall;

use crate::syscalls::{self, Call, CopySource, UserBuffer};

const NOP: u8 = 0;
const READV: u8 = 1;
const WRITEV: u8 = 2;
const FSYNC: u8 = 3;
const READ_FIXED: u8 = 4;
const WRITE_FIXED: u8 = 5;
const SYNC_FILE_RANGE: u8 = 8;
const SENDMSG: u8 = 9;
const RECVMSG: u8 = 10;
const TIMEOUT: u8 = 11;
const ACCEPT: u8 = 13;
const ASYNC_CANCEL: u8 = 14;
const LINK_TIMEOUT: u8 = 15;
const FALLOCATE: u8 = 17;
const OPENAT: u8 = 18;
const CLOSE: u8 = 19;
const FILES_UPDATE: u8 = 20;
const STATX: u8 = 21;
const READ: u8 = 22;
const WRITE: u8 = 23;
const FADVISE: u8 = 24;
const MADVISE: u8 = 25;
const SEND: u8 = 26;
const RECV: u8 = 27;
const OPENAT2: u8 = 28;
const SPLICE: u8 = 30;
const TEE: u8 = 33;
const SHUTDOWN: u8 = 34;
const RENAMEAT: u8 = 35;
const UNLINKAT: u8 = 36;
const MKDIRAT: u8 = 37;
const SYMLINKAT: u8 = 38;
const LINKAT: u8 = 39;
const MSG_RING: u8 = 40;
const FSETXATTR: u8 = 41;
const SETXATTR: u8 = 42;
const FGETXATTR: u8 = 43;
const GETXATTR: u8 = 44;
const SOCKET: u8 = 45;
const URING_CMD: u8 = 46;
const SEND_ZC: u8 = 47;
const SENDMSG_ZC: u8 = 48;
const FTRUNCATE: u8 = 55;
const BIND: u8 = 56;
const READV_FIXED: u8 = 60;
const WRITEV_FIXED: u8 = 61;
const PIPE: u8 = 62;
/// `IORING_OP_NOP128`, the newest opcode that is known to change no file.
const NEWEST_OPCODE: u8 = 63;

const FIXED_FILE: u8 = 1;
const IO_DRAIN: u8 = 1 << 1;
const IO_LINK: u8 = 1 << 2;
const IO_HARDLINK: u8 = 1 << 3;
const ASYNC: u8 = 1 << 4;
const BUFFER_SELECT: u8 = 1 << 5;
const CQE_SKIP_SUCCESS: u8 = 1 << 6;
const UNKNOWN_FLAG: u8 = 1 << 7;

const FSYNC_DATASYNC: u32 = 1;
const SPLICE_FD_IN_FIXED: u32 = 1 << 31;
const MSG_SEND_FD: u64 = 1;
/// The `file_index` or offset that asks the kernel to choose a free slot.
const INDEX_ALLOC: u32 = u32::MAX;

/// What an entry asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SqeOperation {
    Nop,
    /// A timeout for the request that it is linked to.
    LinkTimeout,
    /// I/O on the open file [`Sqe::fd`].
    File(FileOperation),
    /// A request that is exactly this system call, such as a rename.
    Syscall(Syscall),
    /// Empties this slot of the fixed files.
    CloseFixed(u32),
    /// Puts `count` descriptors at the address `fds` into the fixed files, from slot `first`. With
    /// no `first`, the kernel chooses the slots and stores them at `fds`.
    UpdateFiles {
        first: Option<u32>,
        fds: u64,
        count: u32,
    },
    /// Sends the fixed file in the slot `from` to the ring [`Sqe::fd`]. With no slot `to`, the
    /// kernel chooses a free one.
    SendFile {
        from: u32,
        to: Option<u32>,
    },
    /// A command for the driver or filesystem of [`Sqe::fd`].
    Command,
    Cancel,
    /// A request that changes no file, or that the kernel will refuse.
    Other,
    Unknown,
}

/// The kinds of I/O on an open file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileOperation {
    Read,
    Write,
    Sync,
    SyncRange,
    Fallocate,
    Truncate,
    SetXattr,
    Splice,
    /// `POSIX_FADV_DONTNEED`.
    Evict,
}

/// The first 64 bytes of an entry. The rest of a 128-byte entry matters only to driver commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sqe(pub(super) [u64; 8]);

impl Sqe {
    pub(crate) fn opcode(self) -> u8 {
        self.0[0] as u8
    }

    fn flags(self) -> u8 {
        (self.0[0] >> 8) as u8
    }

    fn priority(self) -> u16 {
        (self.0[0] >> 16) as u16
    }

    /// The request's descriptor, or its slot if it [uses a fixed file](Self::has_fixed_file).
    pub(crate) fn fd(self) -> i32 {
        (self.0[0] >> 32) as i32
    }

    pub(crate) fn offset(self) -> u64 {
        self.0[1]
    }

    pub(crate) fn address(self) -> u64 {
        self.0[2]
    }

    pub(crate) fn length(self) -> u32 {
        self.0[3] as u32
    }

    /// The flags that belong to the opcode, such as those of `pwritev2` or `open`.
    pub(crate) fn op_flags(self) -> u32 {
        (self.0[3] >> 32) as u32
    }

    pub(crate) fn user_data(self) -> u64 {
        self.0[4]
    }

    fn buffer_index(self) -> u16 {
        self.0[5] as u16
    }

    /// The feature that the entry uses and that no equivalent system call has, if any.
    pub(crate) fn unsupported_feature(self) -> Option<&'static str> {
        let is_transfer = matches!(
            self.operation(),
            SqeOperation::File(FileOperation::Read | FileOperation::Write)
        );
        let [.., indices, _, attribute_mask] = self.0;
        if (indices >> 16) as u16 != 0 {
            Some("a registered personality")
        } else if self.flags() & UNKNOWN_FLAG != 0 {
            Some("the unknown IOSQE flag 0x80")
        } else if is_transfer && attribute_mask != 0 {
            Some("attributes in attr_type_mask")
        } else if self.opcode() == FSYNC && self.offset().cast_signed() < 0 {
            Some("a negative offset in an fsync, which only newer kernels refuse")
        } else {
            None
        }
    }

    fn file_index(self) -> u32 {
        (self.0[5] >> 32) as u32
    }

    pub(crate) fn has_fixed_file(self) -> bool {
        self.flags() & FIXED_FILE != 0
    }

    pub(crate) fn drains(self) -> bool {
        self.flags() & IO_DRAIN != 0
    }

    /// Whether the next entry waits for this one.
    pub(crate) fn links(self) -> bool {
        self.flags() & (IO_LINK | IO_HARDLINK) != 0
    }

    /// Whether the next entry runs even if this one fails.
    pub(crate) fn hard_links(self) -> bool {
        self.flags() & IO_HARDLINK != 0
    }

    pub(crate) fn selects_buffer(self) -> bool {
        self.flags() & BUFFER_SELECT != 0
    }

    /// Whether the request has a completion only if it fails.
    pub(crate) fn skips_success(self) -> bool {
        self.flags() & CQE_SKIP_SUCCESS != 0
    }

    /// The index of the registered buffer that a read or a write uses.
    pub(crate) fn fixed_buffer(self) -> Option<u32> {
        matches!(self.opcode(), READ_FIXED | WRITE_FIXED | READV_FIXED | WRITEV_FIXED)
            .then_some(self.buffer_index().into())
    }

    /// Whether the request opens a file or a socket as a fixed file, and not as a descriptor.
    pub(crate) fn opens_fixed_file(self) -> bool {
        matches!(self.opcode(), OPENAT | OPENAT2 | ACCEPT | SOCKET) && self.file_index() != 0
    }

    /// The slot that `file_index` names, unless it names none or lets the kernel choose.
    fn chosen_slot(self) -> Option<u32> {
        self.file_index().checked_sub(1).filter(|_| self.file_index() != INDEX_ALLOC)
    }

    /// The slots whose files the request replaces with ones that it opens.
    pub(crate) fn opened_slots(self) -> Range<u32> {
        match self.chosen_slot() {
            Some(slot) if self.opens_fixed_file() => slot..slot + 1,
            Some(slot) if self.opcode() == PIPE => slot..slot + 2,
            _ => 0..0,
        }
    }

    /// The input of a splice, and whether it is a fixed file.
    pub(crate) fn splice_input(self) -> (i32, bool) {
        (self.file_index() as i32, self.op_flags() & SPLICE_FD_IN_FIXED != 0)
    }

    fn with_flags(mut self, flags: u8) -> Self {
        self.0[0] = self.0[0] & !0xff00 | u64::from(flags) << 8;
        self
    }

    pub(crate) fn without_link(self) -> Self {
        self.with_flags(self.flags() & !(IO_LINK | IO_HARDLINK))
    }

    pub(crate) fn without_drain(self) -> Self {
        self.with_flags(self.flags() & !IO_DRAIN)
    }

    /// The same request, run at once and alone, with a completion only if it fails.
    pub(crate) fn silent(self) -> Self {
        let order = IO_LINK | IO_HARDLINK | IO_DRAIN | ASYNC;
        self.with_flags(self.flags() & !order | CQE_SKIP_SUCCESS)
    }

    /// A request that does nothing and has no completion.
    pub(crate) fn silent_nop(self) -> Self {
        Self([NOP.into(), 0, 0, 0, self.user_data(), 0, 0, 0]).silent()
    }

    /// A request that puts the descriptor at `address` where this open would put its file.
    pub(crate) fn installing(self, address: u64) -> Self {
        let slot = self.chosen_slot().unwrap_or(INDEX_ALLOC);
        Self([FILES_UPDATE.into(), slot.into(), address, 1, self.user_data(), 0, 0, 0])
    }

    pub(crate) fn operation(self) -> SqeOperation {
        let [_, offset, address, .., address3, _] = self.0;
        let (fd, len, flags) = (self.fd() as u64, self.length().into(), self.op_flags().into());
        let call = |number: i64, [a, b, c, d, e]: [u64; 5]| {
            let arguments = [a, b, c, d, e, 0];
            SqeOperation::Syscall(Syscall { number: Some(number), arguments, instruction: 0 })
        };
        match self.opcode() {
            opcode if opcode > NEWEST_OPCODE => SqeOperation::Unknown,
            _ if self.is_invalid() => SqeOperation::Other,
            READ | READV | READ_FIXED | READV_FIXED => SqeOperation::File(FileOperation::Read),
            WRITE | WRITEV | WRITE_FIXED | WRITEV_FIXED => SqeOperation::File(FileOperation::Write),
            URING_CMD => SqeOperation::Command,
            NOP if flags == 0 => SqeOperation::Nop,
            LINK_TIMEOUT => SqeOperation::LinkTimeout,
            ASYNC_CANCEL => SqeOperation::Cancel,
            FSYNC => SqeOperation::File(FileOperation::Sync),
            SYNC_FILE_RANGE => SqeOperation::File(FileOperation::SyncRange),
            FALLOCATE => SqeOperation::File(FileOperation::Fallocate),
            FTRUNCATE => SqeOperation::File(FileOperation::Truncate),
            FADVISE if flags as i32 == libc::POSIX_FADV_DONTNEED => {
                SqeOperation::File(FileOperation::Evict)
            }
            MADVISE if self.op_flags() == syscalls::MADV_PAGEOUT => {
                // Newer kernels take a 64-bit length from the offset field.
                let len = if offset == 0 { len } else { offset };
                call(libc::SYS_madvise, [address, len, flags, 0, 0])
            }
            FSETXATTR => SqeOperation::File(FileOperation::SetXattr),
            SPLICE => SqeOperation::File(FileOperation::Splice),
            MSG_RING if address == MSG_SEND_FD => {
                SqeOperation::SendFile { from: address3 as u32, to: self.chosen_slot() }
            }
            // A fixed socket has no descriptor to bind. If it creates a file in the data directory,
            // the trace fails its verification.
            _ if self.has_fixed_file() => SqeOperation::Other,
            FILES_UPDATE => {
                let first = Some(offset as u32).filter(|&first| first != INDEX_ALLOC);
                SqeOperation::UpdateFiles { first, fds: address, count: self.length() }
            }
            CLOSE if self.file_index() == 0 => call(libc::SYS_close, [fd, 0, 0, 0, 0]),
            CLOSE => SqeOperation::CloseFixed(self.file_index() - 1),
            OPENAT => call(libc::SYS_openat, [fd, address, flags, len, 0]),
            OPENAT2 => call(libc::SYS_openat2, [fd, address, offset, len, 0]),
            STATX => call(libc::SYS_statx, [fd, address, flags, len, offset]),
            RENAMEAT => call(libc::SYS_renameat2, [fd, address, len, offset, flags]),
            UNLINKAT => call(libc::SYS_unlinkat, [fd, address, flags, 0, 0]),
            MKDIRAT => call(libc::SYS_mkdirat, [fd, address, len, 0, 0]),
            SYMLINKAT => call(libc::SYS_symlinkat, [address, fd, offset, 0, 0]),
            LINKAT => call(libc::SYS_linkat, [fd, address, len, offset, flags]),
            SETXATTR => call(libc::SYS_setxattr, [address3, address, offset, len, flags]),
            BIND => call(libc::SYS_bind, [fd, address, offset, 0, 0]),
            _ => SqeOperation::Other,
        }
    }

    /// The memory that a read or a write transfers.
    pub(crate) fn buffer(self) -> UserBuffer {
        let (pointer, len) = (self.address(), self.length().into());
        match self.opcode() {
            READV | WRITEV | READV_FIXED | WRITEV_FIXED => {
                UserBuffer::Iovec { pointer, count: len }
            }
            _ => UserBuffer::Contiguous { pointer, len },
        }
    }

    /// The name and arguments of the system call that does what this `request` does, to the
    /// descriptor `fd`. The caller fills in the input and the offsets of a splice.
    pub(crate) fn file_call(self, request: FileOperation, fd: i32) -> Option<(&'static str, Call)> {
        let (offset, len, flags) = (self.offset(), u64::from(self.length()), self.op_flags());
        let position = syscalls::optional_offset(offset);
        let decode = |number: i64, [a, b, c]: [u64; 3]| {
            let arguments = [fd as u64, a, b, c, 0, 0];
            syscalls::decode(&Syscall { number: Some(number), arguments, instruction: 0 })
        };
        match request {
            FileOperation::Read => {
                Some(("read", Call::Read { fd, into: self.buffer(), offset: position }))
            }
            FileOperation::Write => {
                let (source, flags) = (self.buffer(), flags as i32);
                Some(("write", Call::Write { fd, source, offset: position, flags }))
            }
            FileOperation::Sync => {
                let (name, whole) = match flags {
                    FSYNC_DATASYNC => ("fdatasync", SyncScope::Data),
                    _ => ("fsync", SyncScope::Full),
                };
                // A length of 0 means "to the end" only at offset 0.
                let scope = match (offset, len) {
                    (0, 0) => whole,
                    _ => SyncScope::Range(ByteSpan::at(offset, len.max(1))),
                };
                Some((name, Call::Sync { fd, scope }))
            }
            FileOperation::SyncRange => {
                decode(libc::SYS_sync_file_range, [offset, len, flags.into()])
            }
            FileOperation::Fallocate => decode(libc::SYS_fallocate, [len, offset, self.address()]),
            FileOperation::Truncate => decode(libc::SYS_ftruncate, [offset, 0, 0]),
            FileOperation::Evict => {
                // Newer kernels take a 64-bit length from the address field.
                let len = if self.address() == 0 { len } else { self.address() };
                decode(libc::SYS_fadvise64, [offset, len, flags.into()])
            }
            FileOperation::SetXattr => decode(libc::SYS_fsetxattr, [0; 3]),
            FileOperation::Splice => {
                let from = CopySource { fd: -1, pointer: 0, len, len_argument: 4 };
                Some(("splice", Call::Copy { fd, pointer: 0, may_block: true, from }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(opcode: u8, flags: u8, offset: u64, len: u32, op_flags: u32) -> Sqe {
        let len_and_flags = u64::from(len) | u64::from(op_flags) << 32;
        Sqe([7 << 32 | u64::from(opcode), offset, 0, len_and_flags, 99, 0, 0, 0]).with_flags(flags)
    }

    #[test]
    fn a_sync_has_the_scope_of_its_flag_and_its_range() {
        let scope = |offset, len, flags| match entry(FSYNC, 0, offset, len, flags)
            .file_call(FileOperation::Sync, 7)
        {
            Some((_, Call::Sync { scope, .. })) => scope,
            other => panic!("{other:?}"),
        };
        assert_eq!(scope(0, 0, 0), SyncScope::Full);
        assert_eq!(scope(0, 0, FSYNC_DATASYNC), SyncScope::Data);
        assert_eq!(scope(512, 9, 0), SyncScope::Range(ByteSpan::at(512, 9)));
        assert_eq!(scope(512, 0, 0), SyncScope::Range(ByteSpan::at(512, 1)));
    }

    #[test]
    fn a_request_that_the_kernel_refuses_is_not_a_sync() {
        assert!(matches!(entry(FSYNC, 0, 0, 0, 2).operation(), SqeOperation::Other));
        assert!(matches!(entry(FSYNC, BUFFER_SELECT, 0, 0, 0).operation(), SqeOperation::Other));
        assert!(matches!(entry(200, 0, 0, 0, 0).operation(), SqeOperation::Unknown));
    }

    #[test]
    fn unknown_flags_and_a_sync_at_a_negative_offset_are_not_ignored() {
        assert!(entry(WRITE, UNKNOWN_FLAG, 0, 1, 0).unsupported_feature().is_some());
        assert!(entry(FSYNC, 0, u64::MAX, 0, 0).unsupported_feature().is_some());
        assert!(entry(WRITE, ASYNC, u64::MAX, 1, 0).unsupported_feature().is_none());
    }

    #[test]
    fn a_direct_pipe_replaces_two_fixed_files() {
        let slots = |opcode, file_index: u32| {
            let mut sqe = entry(opcode, 0, 0, 0, 0);
            sqe.0[5] = u64::from(file_index) << 32;
            sqe.opened_slots()
        };
        assert_eq!([slots(PIPE, 4), slots(SOCKET, 4)], [3..5, 3..4]);
        assert_eq!(slots(PIPE, INDEX_ALLOC - 1).end, u32::MAX);
        assert!(slots(PIPE, INDEX_ALLOC).is_empty() && slots(SPLICE, 4).is_empty());
    }
}
