//! Decides which system calls would go wrong while a process's mappings are write-protected.

use std::io;

use brownout_model::ByteSpan;
use brownout_sys::ptrace::{SeccompRule, Syscall};

use super::process::WatchedProcess;
use crate::numbers::*;
use crate::syscalls::{Call, UserBuffer, decode_read_iocb};
use crate::tracee::{Tracee, if_exists};

/// Why nothing may be protected while a call runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallEffect {
    /// The call may write to a watched mapping, change it, or copy it to a child.
    UsesMapping,
    /// A `vfork`. The child runs in the caller's memory until the call returns.
    LendsMemory,
    /// The call changes the action for SIGSEGV.
    SetsSegvAction,
    /// The call has effects that outlast it, so nothing may ever be protected again.
    EndsWatch,
}

/// The calls that take an array of `iovec` in argument 1, and write to its buffers.
const VECTOR_READS: [i64; 4] = [SYS_readv, SYS_preadv, SYS_preadv2, SYS_vmsplice];
/// The calls that act on the range of addresses in their first two arguments.
const RANGE_CALLS: [i64; 5] =
    [SYS_munmap, SYS_mprotect, SYS_pkey_mprotect, SYS_madvise, SYS_remap_file_pages];
/// The calls that never write to memory, or that end the address space.
#[rustfmt::skip]
const HARMLESS_CALLS: [i64; 27] = [
    SYS_write, SYS_pwrite64, SYS_writev, SYS_pwritev, SYS_pwritev2, SYS_sendto, SYS_sendmsg,
    SYS_msync, SYS_fsync, SYS_fdatasync, SYS_sync_file_range, SYS_ftruncate, SYS_fallocate,
    SYS_openat, SYS_close, SYS_lseek, SYS_flock, SYS_mlock, SYS_munlock, SYS_getpid,
    SYS_sched_yield, SYS_rt_sigreturn, SYS_restart_syscall, SYS_execve, SYS_execveat, SYS_exit,
    SYS_exit_group,
];
/// The number of arguments of some common or blocking calls. The other argument registers often
/// still hold an address that the program stored to.
#[rustfmt::skip]
const ARGUMENT_COUNTS: [(i64, usize); 10] = [
    (SYS_nanosleep, 2), (SYS_clock_nanosleep, 4), (SYS_wait4, 4), (SYS_poll, 3),
    (SYS_epoll_wait, 4), (SYS_accept, 3), (SYS_accept4, 4), (SYS_fcntl, 3), (SYS_ioctl, 3),
    (SYS_rt_sigprocmask, 4),
];
/// The operations of `futex` that only read the futex word.
const FUTEX_READS: [i32; 6] = [
    FUTEX_WAIT,
    FUTEX_WAKE,
    FUTEX_REQUEUE,
    FUTEX_CMP_REQUEUE,
    FUTEX_WAIT_BITSET,
    FUTEX_WAKE_BITSET,
];
const MMSGHDR_BYTES: u64 = 64;

/// The rules for the calls that [`effect`] must see although no argument is a watched address.
pub(super) fn seccomp_rules() -> Vec<SeccompRule> {
    #[rustfmt::skip]
    let others = [
        SYS_process_vm_readv, SYS_recvmsg, SYS_recvmmsg, SYS_io_submit, SYS_io_uring_enter,
        SYS_io_uring_register, SYS_mremap, SYS_fork, SYS_vfork, SYS_clone, SYS_clone3, SYS_seccomp,
    ];
    let numbers = VECTOR_READS.into_iter().chain(others).filter(|&number| number != ABSENT);
    let with_first =
        |number, value: i32| SeccompRule::Equal { number, argument: 0, value: value as u32 };
    let chosen = [with_first(SYS_rt_sigaction, SIGSEGV), with_first(SYS_prctl, PR_SET_SECCOMP)];
    numbers.map(SeccompRule::Always).chain(chosen).collect()
}

/// Why nothing may be protected in `process` while `tracee` makes `syscall`, if that is so.
pub(super) fn effect(
    tracee: Tracee,
    syscall: &Syscall,
    process: &WatchedProcess,
) -> io::Result<Option<CallEffect>> {
    let (Some(number), a) = (syscall.number, syscall.arguments) else { return Ok(None) };
    if process.is_abandoned && !process.is_protected() {
        return Ok(None);
    }
    let memory = WatchedMemory { tracee, process };
    let effect = if number == SYS_rt_sigaction && a[0] as i32 == SIGSEGV && a[1] != 0 {
        CallEffect::SetsSegvAction
    } else if [SYS_io_uring_enter, SYS_io_uring_register, SYS_seccomp].contains(&number)
        || (number == SYS_prctl && a[0] as i32 == PR_SET_SECCOMP)
        || (number == SYS_io_submit && memory.has_aio_read(a[2], a[1])?)
    {
        CallEffect::EndsWatch
    } else if let Some(flags) = clone_flags(tracee, number, a[0])? {
        match [CLONE_THREAD, CLONE_VFORK, CLONE_VM].map(|flag| flags & flag != 0) {
            [true, ..] => return Ok(None),
            [_, true, true] => CallEffect::LendsMemory,
            [_, false, true] => CallEffect::EndsWatch,
            [_, _, false] => CallEffect::UsesMapping,
        }
    } else if memory.is_used_by(number, a)? {
        CallEffect::UsesMapping
    } else {
        return Ok(None);
    };
    Ok(Some(effect))
}

/// The `CLONE_` flags of the call `number`, if it creates a task.
fn clone_flags(tracee: Tracee, number: i64, first_argument: u64) -> io::Result<Option<i32>> {
    let flags =
        [(SYS_fork, 0), (SYS_vfork, CLONE_VFORK | CLONE_VM), (SYS_clone, first_argument as i32)];
    if number == SYS_clone3 {
        return Ok(tracee.read_word(first_argument)?.map(|flags| flags as i32));
    }
    Ok(flags.into_iter().find(|(known, _)| *known == number).map(|(_, flags)| flags))
}

/// Answers whether the memory that a call refers to lies in a watched mapping.
#[derive(Clone, Copy)]
struct WatchedMemory<'a> {
    tracee: Tracee,
    process: &'a WatchedProcess,
}

impl WatchedMemory<'_> {
    fn has(self, address: u64, len: u64) -> bool {
        self.process.overlaps(ByteSpan::at(address, len))
    }

    fn has_iovec(self, pointer: u64, count: u64) -> io::Result<bool> {
        let segments = if_exists(self.tracee.segments(UserBuffer::Iovec { pointer, count }))?;
        Ok(segments.unwrap_or_default().into_iter().any(|[address, len]| self.has(address, len)))
    }

    /// Whether the `struct msghdr` at `address`, or one of its buffers, is watched.
    fn has_message(self, address: u64) -> io::Result<bool> {
        let Some([name, _, iovec, count, control, control_len]) =
            if_exists(self.tracee.read_words(address))?
        else {
            return Ok(false);
        };
        Ok(self.has(address, MMSGHDR_BYTES)
            || self.has(name, 1)
            || self.has(control, control_len)
            || self.has_iovec(iovec, count)?)
    }

    /// Whether one of the `count` requests at `list` reads into a watched mapping.
    fn has_aio_read(self, list: u64, count: u64) -> io::Result<bool> {
        for (iocb, fields) in self.tracee.iocbs(list, count)? {
            let reads_into_mapping = match decode_read_iocb(fields) {
                Some(Call::Read { into: UserBuffer::Contiguous { pointer, len }, .. }) => {
                    self.has(pointer, len)
                }
                Some(Call::Read { into: UserBuffer::Iovec { pointer, count }, .. }) => {
                    self.has_iovec(pointer, count)?
                }
                _ => false,
            };
            // The kernel also writes a key into the `iocb` itself.
            if self.has(iocb, 64) || reads_into_mapping {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the call `number` may write to a watched mapping, or change one.
    fn is_used_by(self, number: i64, a: [u64; 6]) -> io::Result<bool> {
        let is = |numbers: &[i64]| numbers.contains(&number);
        Ok(
            if is(&HARMLESS_CALLS)
                || (is(&[SYS_futex]) && FUTEX_READS.contains(&(a[1] as i32 & FUTEX_CMD_MASK)))
            {
                false
            } else if is(&RANGE_CALLS) {
                self.has(a[0], a[1])
            } else if is(&[SYS_mmap]) {
                a[3] as i32 & MAP_FIXED != 0 && self.has(a[0], a[1])
            } else if is(&[SYS_mremap]) {
                self.has(a[0], a[1].max(1))
                    || (a[3] as i32 & MREMAP_FIXED != 0 && self.has(a[4], a[2]))
            } else if is(&[SYS_read, SYS_pread64]) {
                self.has(a[1], a[2])
            } else if is(&VECTOR_READS) || is(&[SYS_process_vm_readv]) {
                self.has_iovec(a[1], a[2])?
            } else if is(&[SYS_recvmsg]) {
                self.has_message(a[1])?
            } else if is(&[SYS_recvmmsg]) {
                let mut is_used = false;
                for index in 0..(a[2] as u32).min(UIO_MAXIOV as u32) {
                    let message = a[1].wrapping_add(MMSGHDR_BYTES * u64::from(index));
                    is_used = is_used || self.has_message(message)?;
                }
                is_used
            } else {
                let known = ARGUMENT_COUNTS.iter().find(|(known, _)| *known == number);
                let arguments = &a[..known.map_or(a.len(), |(_, count)| *count)];
                arguments.iter().any(|&address| self.has(address, 1))
            },
        )
    }
}
