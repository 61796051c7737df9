//! Reads from `/proc` whether a task is running, and what can wake it if it sleeps.

use std::io;
use std::path::Path;
use std::time::Duration;

use brownout_sys::ptrace::Tid;

use crate::numbers::*;
use crate::tracee::Tracee;

/// The fields of `/proc/TID/status` that show whether a task is making progress.
#[derive(Clone, Copy)]
pub(crate) struct TaskStatus {
    /// Whether the task is running, or waits only for a processor, the disk or the tracer.
    pub(crate) is_busy: bool,
    /// How often the task has gone to sleep. If this stays the same, the task has not woken.
    pub(super) sleeps: u64,
}

/// What ends the sleep of a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wakeup {
    /// A change in the state of a child process.
    Child,
    /// A signal, which may come from a child, another task or a timer.
    Signal,
    /// Only an action of another task.
    OtherTask,
    /// A completion of io_uring, which may be that of a timer.
    Completion,
    /// Possibly a timer. This includes every call that is not known to have none.
    Timer,
}

/// The system call that a task sleeps in.
pub(super) struct SleepingCall {
    pub(super) number: i64,
    pub(super) arguments: [u64; 6],
    /// The address of the instruction that the call returns to.
    pub(super) instruction: u64,
}

impl SleepingCall {
    /// Parses `/proc/TID/syscall`, which has fewer fields if the task is in no call.
    fn parse(text: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(text).ok()?.split_ascii_whitespace();
        let number = words.next()?.parse().ok().filter(|&number| number != ABSENT)?;
        let mut values = [0; 8];
        for value in &mut values {
            *value = u64::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok()?;
        }
        let [arguments @ .., _stack, instruction] = values;
        Some(Self { number, arguments, instruction })
    }
}

impl Tracee {
    pub(super) fn sleeping_call(self) -> io::Result<Option<SleepingCall>> {
        Ok(SleepingCall::parse(&self.read_proc("syscall")?))
    }

    pub(crate) fn status(self) -> io::Result<TaskStatus> {
        let text = self.read_proc("status")?;
        let text = String::from_utf8_lossy(&text);
        let field = |label| text.split_once(label).and_then(|(_, rest)| rest.lines().next());
        let sleeps = field("\nvoluntary_ctxt_switches:\t").and_then(|count| count.parse().ok());
        // A thread group leader stays a zombie for as long as its other threads run.
        let is_busy = !field("\nState:\t").is_some_and(|state| state.starts_with(['S', 'T', 'Z']));
        Ok(TaskStatus { is_busy, sleeps: sleeps.unwrap_or(0) })
    }

    /// The processor time that the task has used, or zero if the kernel does not count it.
    pub(crate) fn cpu_time(self) -> io::Result<Duration> {
        let text = self.read_proc("schedstat")?;
        let nanos = String::from_utf8_lossy(&text).split(' ').next().and_then(|n| n.parse().ok());
        Ok(Duration::from_nanos(nanos.unwrap_or(0)))
    }

    /// What can wake the task, from the system call that it sleeps in. `None` if it is running.
    #[allow(non_upper_case_globals, reason = "these are the C library's names")]
    pub(super) fn wakeup(self) -> io::Result<Option<Wakeup>> {
        let text = self.read_proc("syscall")?;
        if text.starts_with(b"running") {
            return Ok(None);
        }
        let call = SleepingCall::parse(&text);
        let argument = |index: usize| call.as_ref().map(|call| call.arguments[index]);
        Ok(Some(match call.as_ref().map(|call| call.number) {
            Some(SYS_wait4 | SYS_waitid) => Wakeup::Child,
            Some(SYS_rt_sigsuspend | SYS_pause) => Wakeup::Signal,
            Some(libc::SYS_io_uring_enter) => Wakeup::Completion,
            // The fourth argument of a waiting `futex` is its timeout.
            Some(SYS_futex) if argument(3) == Some(0) => Wakeup::OtherTask,
            Some(SYS_read | SYS_readv) => {
                let target = self.fd_target(argument(0).unwrap_or(0) as i32)?;
                let is_timer = target.as_deref() == Some(Path::new("anon_inode:[timerfd]"));
                if is_timer { Wakeup::Timer } else { Wakeup::OtherTask }
            }
            Some(
                SYS_recvfrom | SYS_recvmsg | SYS_accept | SYS_accept4 | SYS_write | SYS_flock
                | SYS_fcntl | SYS_semop | SYS_msgrcv,
            ) => Wakeup::OtherTask,
            // `poll` and `epoll_wait` may be watching a timerfd, even if they have no timeout.
            _ => Wakeup::Timer,
        }))
    }
}

/// Whether `task` and `other` are threads of one process.
pub(super) fn share_a_process(task: Tid, other: Tid) -> io::Result<bool> {
    Ok(Tracee(task).leader()? == Tracee(other).leader()?)
}
