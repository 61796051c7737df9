//! The kernel's io_uring interface, as a tracer sees it: the rings of the tracees, the entries of
//! their submission queues, and what they register. [`crate::recorder`] builds on this.

mod entry;
mod registration;
mod ring;
mod table;

pub(crate) use self::entry::{FileOperation, Sqe, SqeOperation};
pub(crate) use self::registration::{FILES_SKIP, RegisterCall, RingRegistration, read_fds};
pub(crate) use self::ring::{Ring, SetupCall};
pub(crate) use self::table::{FollowedRing, RingTable};
use crate::RecordError;

/// The flag of `io_uring_enter` that waits for completions.
const ENTER_GETEVENTS: u64 = 1;
/// The flag of `io_uring_enter` by which its last two arguments describe a timeout.
const ENTER_EXT_ARG: u64 = 1 << 3;
const ENTER_REGISTERED_RING: u64 = 1 << 4;

/// How a system call names a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RingArg {
    Fd(i32),
    /// An index into the calling thread's registered rings.
    Registered(u32),
}

impl RingArg {
    fn new(argument: u64, is_registered: bool) -> Self {
        if is_registered { Self::Registered(argument as u32) } else { Self::Fd(argument as i32) }
    }
}

/// The arguments of an `io_uring_enter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EnterCall(pub(crate) [u64; 6]);

impl EnterCall {
    pub(crate) fn ring(self) -> RingArg {
        RingArg::new(self.0[0], self.0[3] & ENTER_REGISTERED_RING != 0)
    }

    pub(crate) fn submit_count(self) -> u32 {
        self.0[1] as u32
    }

    /// How many completions the call waits for, if it asks for completions at all.
    pub(crate) fn wait_count(self) -> Option<u32> {
        (self.0[3] & ENTER_GETEVENTS != 0).then_some(self.0[2] as u32)
    }

    /// The same call, with other numbers of entries to submit and of completions to wait for.
    pub(crate) fn with_counts(self, submit: u32, wait: u32) -> [u64; 6] {
        let [ring, _, _, flags, extra, extra_len] = self.0;
        [ring, submit.into(), wait.into(), flags, extra, extra_len]
    }

    /// A call on the same ring that only waits for `count` completions. `timeout` is the address
    /// of a `struct io_uring_getevents_arg`.
    pub(crate) fn timed_wait(self, count: u32, timeout: u64) -> [u64; 6] {
        let flags = self.0[3] & ENTER_REGISTERED_RING | ENTER_GETEVENTS | ENTER_EXT_ARG;
        [self.0[0], 0, count.into(), flags, timeout, 24]
    }
}

/// A use of io_uring that cannot be recorded. Each message completes "the workload ...".
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum UringLimit {
    #[error("created a ring that brownout cannot open ({0}). That needs Linux 5.6 and pidfd_getfd")]
    Inaccessible(std::io::Error),
    #[error("submitted file I/O on a kernel older than Linux 5.18. Use a newer kernel")]
    OldKernel,
    #[error("created a ring with the unknown setup flags {0:#x}. Leave those flags out")]
    SetupFlags(u32),
    #[error("uses a ring that it did not create. Start the ring's creator inside the workload")]
    UnknownRing,
    #[error("submitted a request with opcode {0}, whose effect on files is unknown. Avoid it")]
    Opcode(u8),
    #[error("called io_uring_register with opcode {0}, whose effect on files is unknown. Avoid it")]
    RegisterOpcode(u32),
    #[error(
        "opened files with fcntl locks as fixed files more than {0} times in one process. Keep such \
         a file open, or open it as a descriptor and register that"
    )]
    LockedOpens(u32),
    #[error(
        "linked file I/O after a request whose user_data another request of its submission has too. \
         Give each its own user_data"
    )]
    AmbiguousLink,
    #[error("submitted file I/O with {0}. Turn that feature off for the test")]
    Feature(&'static str),
    #[error(
        "made file I/O wait, by a link, a drain or a pipe, for a request that did not complete \
         within 5 s. Submit the file I/O after that request has completed"
    )]
    Stalled,
    #[error("submitted entries that the kernel refused as a batch ({0}). Fix that error")]
    Refused(std::io::Error),
    #[error("has a ring to which brownout cannot post a completion ({0}). Please report a bug")]
    Undeliverable(std::io::Error),
}

impl UringLimit {
    pub(crate) fn fail<T>(self) -> Result<T, RecordError> {
        Err(self.into())
    }
}
