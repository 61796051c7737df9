//! Decodes `/proc/PID/syscall`: the system call that a thread is blocked in, and its arguments.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const MAX_PATH_BYTES: usize = 512;

/// What a blocked system call waits for.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum WaitTarget {
    /// The file, pipe or socket that this descriptor refers to.
    Descriptor(u64),
    /// A lock on the file that this descriptor refers to.
    Lock(u64),
    /// The path that is stored at this address in the process.
    Path(u64),
    Child,
    /// Something that these words describe, after the call's name.
    Described(&'static str),
    Unknown,
}

/// A system call in which a thread is blocked.
pub(super) struct BlockedCall {
    pub(super) name: String,
    pub(super) target: WaitTarget,
}

impl BlockedCall {
    /// Parses the call's number and its arguments in hex. `None` if the thread is in no call.
    pub(super) fn parse(text: &str) -> Option<Self> {
        use WaitTarget::{Child, Described, Descriptor, Lock};
        const SLEEP: WaitTarget = Described("for a timer");
        const EVENTS: WaitTarget = Described("for a descriptor to be ready");
        const SIGNAL: WaitTarget = Described("for a signal");
        let mut words = text.split_ascii_whitespace();
        let number = words.next()?.parse().ok().filter(|&number: &i64| number >= 0)?;
        let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        let (first, second) = (argument()?, argument()?);
        let (name, target) = match number {
            libc::SYS_read => ("read", Descriptor(first)),
            libc::SYS_readv => ("readv", Descriptor(first)),
            libc::SYS_pread64 => ("pread", Descriptor(first)),
            libc::SYS_write => ("write", Descriptor(first)),
            libc::SYS_writev => ("writev", Descriptor(first)),
            libc::SYS_pwrite64 => ("pwrite", Descriptor(first)),
            libc::SYS_fsync => ("fsync", Descriptor(first)),
            libc::SYS_fdatasync => ("fdatasync", Descriptor(first)),
            libc::SYS_ioctl => ("ioctl", Descriptor(first)),
            libc::SYS_getdents64 => ("getdents", Descriptor(first)),
            libc::SYS_accept | libc::SYS_accept4 => ("accept", Descriptor(first)),
            libc::SYS_connect => ("connect", Descriptor(first)),
            libc::SYS_recvfrom | libc::SYS_recvmsg => ("recv", Descriptor(first)),
            libc::SYS_sendto | libc::SYS_sendmsg => ("send", Descriptor(first)),
            libc::SYS_flock => ("flock", Lock(first)),
            // The only commands of `fcntl` that block are those that wait for a lock.
            libc::SYS_fcntl => ("fcntl", Lock(first)),
            libc::SYS_openat | libc::SYS_openat2 => ("open", WaitTarget::Path(second)),
            libc::SYS_newfstatat | libc::SYS_statx => ("stat", WaitTarget::Path(second)),
            libc::SYS_wait4 | libc::SYS_waitid => ("wait", Child),
            libc::SYS_futex => ("futex", Described("for a mutex or a condition variable")),
            libc::SYS_semop | libc::SYS_semtimedop => ("semop", Described("for a semaphore")),
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep => ("nanosleep", SLEEP),
            libc::SYS_pselect6 if first == 0 => ("select", SLEEP),
            libc::SYS_pselect6 => ("select", EVENTS),
            libc::SYS_ppoll => ("poll", EVENTS),
            libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => ("epoll_wait", EVENTS),
            libc::SYS_rt_sigsuspend => ("sigsuspend", SIGNAL),
            libc::SYS_rt_sigtimedwait => ("sigwait", SIGNAL),
            libc::SYS_io_uring_enter => ("io_uring_enter", Described("for a completion")),
            libc::SYS_io_getevents => ("io_getevents", Described("for a completion")),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => ("open", WaitTarget::Path(first)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => ("select", if first == 0 { SLEEP } else { EVENTS }),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => ("poll", EVENTS),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => ("epoll_wait", EVENTS),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_pause => ("pause", SIGNAL),
            _ => {
                let name = format!("system call {number}");
                return Some(Self { name, target: WaitTarget::Unknown });
            }
        };
        Some(Self { name: name.to_owned(), target })
    }
}

/// Reads the path at `address` in the thread whose directory in `/proc` is `dir`. It reads no further
/// than the kernel did for the blocked call, so no page has to be fetched from a file.
pub(super) fn read_path(dir: &Path, address: u64) -> Option<PathBuf> {
    // brownout: allow(error-as-fact) the path only adds detail to a reported hang
    let memory = File::open(dir.join("mem")).ok()?;
    let (mut path, mut byte) = (Vec::new(), [0]);
    while path.len() < MAX_PATH_BYTES {
        let Ok(1) = memory.read_at(&mut byte, address.checked_add(path.len() as u64)?) else {
            return None;
        };
        match byte {
            [0] => break,
            [byte] => path.push(byte),
        }
    }
    Some(OsStr::from_bytes(&path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_decoded_only_if_the_thread_is_in_one() {
        let target = |text: &str| BlockedCall::parse(text).map(|call| call.target);
        let flock = format!("{} 0x1f 0x2 0x0 0x0 0x0 0x0 0x7ffd 0x7f11\n", libc::SYS_flock);
        assert_eq!(target(&flock), Some(WaitTarget::Lock(31)));
        assert_eq!(target("9999 0x0 0x0"), Some(WaitTarget::Unknown));
        assert_eq!(["running\n", "-1 0x7ffd 0x7f11\n", ""].map(target), [None, None, None]);
    }
}
