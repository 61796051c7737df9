//! Says which entries the kernel refuses, and which results cancel the rest of a chain.

use std::io;

use super::*;
use crate::tracee::{Tracee, if_exists};

const TIMEOUT_ETIME_SUCCESS: u32 = 1 << 5;
/// The four `SPLICE_F_` flags of `splice`, and the one that only io_uring has.
const SPLICE_FLAGS: u32 = 0xf | SPLICE_FD_IN_FIXED;

impl Sqe {
    /// Whether the kernel refuses the entry before it starts its chain, because of a field that
    /// the opcode does not take. It then runs no request of that chain.
    ///
    /// This is known only for the opcodes that the recorder may run itself.
    pub(crate) fn is_invalid(self) -> bool {
        let [_, offset, address, .., address3, _] = self.0;
        let (len, flags) = (u64::from(self.length()), u64::from(self.op_flags()));
        let (buffer_index, file_index): (u64, u64) =
            (self.buffer_index().into(), self.file_index().into());
        let (indices, fixed) = (buffer_index | file_index, u64::from(self.has_fixed_file()));
        let unused_fields = match self.opcode() {
            WRITE | WRITEV | WRITE_FIXED | WRITEV_FIXED => return self.selects_buffer(),
            NOP | LINK_TIMEOUT | FSETXATTR => 0,
            FSYNC => indices | address | flags & !u64::from(FSYNC_DATASYNC),
            SYNC_FILE_RANGE => indices | address,
            FALLOCATE => indices | flags,
            FTRUNCATE => indices | flags | address | len | address3,
            SPLICE => flags & !u64::from(SPLICE_FLAGS),
            BIND => indices | flags | len,
            FILES_UPDATE => fixed | flags | file_index | u64::from(len == 0),
            CLOSE if file_index != 0 && self.fd() != 0 => return true,
            CLOSE => fixed | buffer_index | flags | offset | address | len,
            OPENAT if file_index != 0 && flags as i32 & libc::O_CLOEXEC != 0 => return true,
            OPENAT | OPENAT2 => fixed | buffer_index,
            STATX | RENAMEAT | LINKAT => fixed | indices,
            UNLINKAT => fixed | indices | offset | len | flags & !(libc::AT_REMOVEDIR as u64),
            MKDIRAT => fixed | indices | offset | flags,
            SYMLINKAT => fixed | indices | len | flags,
            SETXATTR => fixed,
            _ => return false,
        };
        unused_fields != 0 || self.priority() != 0 || self.selects_buffer()
    }

    /// Whether the kernel treats this `result` of the request as a failure, which breaks a link.
    /// `every_error_breaks_links` describes the running kernel.
    pub(crate) fn has_failed(
        self,
        tracee: Tracee,
        result: i32,
        every_error_breaks_links: bool,
    ) -> io::Result<bool> {
        if let Ok(count) = u64::try_from(result) {
            return Ok(self.required_count(tracee)?.is_some_and(|required| count < required));
        }
        Ok(match self.opcode() {
            TIMEOUT => result != -libc::ETIME || self.op_flags() & TIMEOUT_ETIME_SUCCESS == 0,
            FSYNC | SYNC_FILE_RANGE | FALLOCATE | FTRUNCATE | STATX | MADVISE => {
                every_error_breaks_links
            }
            SHUTDOWN | RENAMEAT..=LINKAT => every_error_breaks_links,
            FSETXATTR | SETXATTR | FGETXATTR | GETXATTR => every_error_breaks_links,
            _ => true,
        })
    }

    /// How many bytes the request must transfer, if a short count is a failure.
    fn required_count(self, tracee: Tracee) -> io::Result<Option<u64>> {
        let waits_for_all = self.op_flags() as i32 & libc::MSG_WAITALL != 0;
        let buffer = match self.opcode() {
            READ | READV | READ_FIXED | READV_FIXED | SPLICE | TEE => self.buffer(),
            WRITE | WRITEV | WRITE_FIXED | WRITEV_FIXED => self.buffer(),
            SEND | SEND_ZC | RECV if waits_for_all => self.buffer(),
            SENDMSG | SENDMSG_ZC | RECVMSG if waits_for_all => {
                // The first fields of a `struct msghdr`.
                let header = if_exists(tracee.read_words(self.address()))?;
                let Some([_, _, pointer, count]) = header else { return Ok(None) };
                UserBuffer::Iovec { pointer, count }
            }
            _ => return Ok(None),
        };
        tracee.length(buffer).map(Some)
    }
}
