//! Sees the stores to shared mappings one by one, by write-protecting the mappings.
//!
//! A store then faults. The tracer discards the SIGSEGV, unprotects the page, runs that one
//! instruction, protects the page again, and logs the bytes that changed ([`step`]). That is slow,
//! so a [`StoreBudget`] limits it. Any other store is found later, by comparing the file.
//!
//! The program must not notice the protection:
//!
//! - The kernel could not write to a protected page either. So each process gets a further seccomp
//!   filter, which stops it at the [`calls`] that may use or change a watched mapping. Nothing is
//!   protected while such a call runs.
//! - That includes `fork`, so a child starts unprotected, and is watched from its first stop.
//! - The kernel writes to a robust mutex when its owner is killed, which is no call. So a page is
//!   never protected again once such a mutex is locked in it.
//! - A fault while SIGSEGV is blocked makes the kernel unblock it and remove its handler. Both are
//!   put back.

mod budget;
mod calls;
mod loops;
mod process;
mod step;

use std::collections::{HashMap, HashSet};

use brownout_model::{ByteSpan, RecorderFaultMode};
use brownout_sys::ptrace::{Registers, RemoteThread, SeccompRule, Syscall, Tid};
use rangemap::RangeSet;

use self::budget::StoreBudget;
use self::calls::CallEffect;
use self::loops::BusyLoops;
use self::process::WatchedProcess;
use crate::error::Result;
use crate::recorder::SyscallRecorder;
use crate::session::CallRoute;
use crate::tracee::{Tracee, if_exists};
use crate::{RecordError, syscalls};

/// The results with which the kernel marks a call that it may restart. Running another call in the
/// thread at that point would disturb the restart.
const RESTART_RESULTS: std::ops::RangeInclusive<i64> = -516..=-512;

/// The processes whose stores are watched, and the budget that they share.
pub(in crate::recorder) struct StoreWatch {
    budget: StoreBudget,
    busy_loops: BusyLoops,
    /// The processes that have mapped a file of the data directory for writing, by leader.
    processes: HashMap<Tid, WatchedProcess>,
    leaders: HashMap<Tid, Tid>,
    /// The tasks that were created while some process was watched, and have not stopped yet.
    new_tasks: HashSet<Tid>,
    /// Every address at which some process has mapped a file of the data directory.
    mapped: RangeSet<u64>,
    /// How many seccomp filters have been added, in all processes.
    filter_count: u64,
    /// The rules of the session's own filter. Empty until a process is watched.
    session_rules: Vec<SeccompRule>,
}

impl StoreWatch {
    pub(in crate::recorder) fn new(mode: &RecorderFaultMode) -> Self {
        Self {
            budget: StoreBudget::new(mode),
            busy_loops: BusyLoops::default(),
            processes: HashMap::new(),
            leaders: HashMap::new(),
            new_tasks: HashSet::new(),
            mapped: RangeSet::new(),
            filter_count: 0,
            session_rules: Vec::new(),
        }
    }

    /// Marks a sync or an acknowledgement, which renews a part of the budget.
    pub(in crate::recorder) fn end_interval(&mut self) {
        if !self.processes.is_empty() {
            self.budget.end_interval();
        }
    }

    /// Notes that a process has mapped a file of the data directory at `addresses`.
    pub(super) fn add_mapped(&mut self, addresses: ByteSpan) {
        self.mapped.insert(addresses.range());
    }

    /// Whether a file of the data directory may be mapped at `addresses`.
    pub(super) fn may_cover(&self, addresses: ByteSpan) -> bool {
        let range = addresses.range();
        self.mapped.overlaps(&range)
            || self.processes.values().any(|process| process.filtered.overlaps(&range))
    }

    pub(in crate::recorder) fn add_task(&mut self, tid: Tid) {
        if !self.processes.is_empty() {
            self.new_tasks.insert(tid);
        }
    }

    /// Forgets a task that has exited or executed another program.
    pub(in crate::recorder) fn forget_task(&mut self, tid: Tid) {
        self.new_tasks.remove(&tid);
        self.busy_loops.forget_task(tid);
        self.processes.remove(&tid);
        let leader = self.leaders.remove(&tid);
        if let Some(process) = leader.and_then(|leader| self.processes.get_mut(&leader)) {
            process.running_calls.remove(&tid);
        }
    }

    fn leader(&mut self, tid: Tid) -> Result<Tid> {
        if let Some(&leader) = self.leaders.get(&tid) {
            return Ok(leader);
        }
        let leader = Tracee(tid).leader()?;
        self.leaders.insert(tid, leader);
        Ok(leader)
    }

    /// The process of `tid`, if it is watched.
    fn process(&mut self, tid: Tid) -> Result<Option<&mut WatchedProcess>> {
        if self.processes.is_empty() {
            return Ok(None);
        }
        let leader = self.leader(tid)?;
        Ok(self.processes.get_mut(&leader))
    }

    /// Whether the session records some calls with the number of `syscall`, but not this one. An
    /// `msync` without `MS_SYNC`, for example, stops only because it refers to a watched mapping.
    fn is_unrecorded(&self, syscall: &Syscall) -> bool {
        let mut rules = self.session_rules.iter();
        rules.clone().any(|rule| Some(rule.number()) == syscall.number)
            && !rules.any(|rule| rule.matches(syscall))
    }
}

/// Runs `task` on the stopped thread `tid`, and restores the thread. A killed thread is no error.
fn control(
    tid: Tid,
    syscall_at: u64,
    task: impl FnOnce(&mut RemoteThread) -> Result<()>,
) -> Result<()> {
    let Some(mut remote) = if_exists(RemoteThread::new(tid, syscall_at))? else { return Ok(()) };
    match task(&mut remote) {
        Err(RecordError::Tracing(error)) if error.raw_os_error() == Some(libc::ESRCH) => {
            return Ok(());
        }
        result => result?,
    }
    if_exists(remote.release())?;
    Ok(())
}

impl SyscallRecorder {
    /// Notes that the running call of `tracee` may give it a writable mapping of a data file.
    pub(super) fn watch_new_mapping(&mut self, tracee: Tracee) -> Result<()> {
        if self.watch.session_rules.is_empty() {
            self.watch.session_rules = syscalls::seccomp_rules(&self.mode);
        }
        let leader = self.watch.leader(tracee.0)?;
        let process = self.watch.processes.entry(leader).or_default();
        process.running_calls.entry(tracee.0).or_insert(CallEffect::UsesMapping);
        Ok(())
    }

    /// Whether stores should be watched now. A run with a fault repeats the first recording until
    /// the fault, so it keeps its budget for what follows.
    fn wants_stores(&self) -> bool {
        self.watch.budget.is_available() && !self.awaits_fault() && !self.is_stopped()
    }

    /// Removes the protection from the mappings of `tid` if its `syscall` needs that.
    pub(in crate::recorder) fn prepare_call(
        &mut self,
        tid: Tid,
        syscall: &Syscall,
    ) -> Result<CallRoute> {
        if self.watch.filter_count == 0 {
            return Ok(CallRoute::Handle);
        }
        if let Some(process) = self.watch.process(tid)?
            && let Some(effect) = calls::effect(Tracee(tid), syscall, process)?
        {
            process.running_calls.insert(tid, effect);
            process.is_abandoned |= effect == CallEffect::EndsWatch;
            if process.is_protected() {
                control(tid, process.syscall_at, |remote| {
                    remote.repeat_call();
                    process.unprotect_all(remote)
                })?;
                self.watch.budget.charge(1);
                return Ok(CallRoute::Repeat);
            }
        }
        Ok(if self.watch.is_unrecorded(syscall) { CallRoute::Ignore } else { CallRoute::Handle })
    }

    /// Whether [`Self::watch_after_call`] has work to do when the running call of `tid` returns.
    pub(in crate::recorder) fn watch_awaits_return(&mut self, tid: Tid) -> Result<bool> {
        if self.watch.processes.is_empty() {
            return Ok(false);
        }
        let wants_stores = self.wants_stores();
        Ok(self.watch.process(tid)?.is_some_and(|process| {
            process.running_calls.contains_key(&tid) || (wants_stores && process.can_protect_more())
        }))
    }

    /// Brings the protection up to date in the process of `tid`, whose call has returned.
    pub(in crate::recorder) fn watch_after_call(
        &mut self,
        tid: Tid,
        registers: Registers,
    ) -> Result<()> {
        let Some(process) = self.watch.process(tid)? else { return Ok(()) };
        if let Some(effect) = process.running_calls.remove(&tid) {
            process.is_map_stale = true;
            process.is_handler_stale |= effect == CallEffect::SetsSegvAction;
        }
        let is_interrupted = RESTART_RESULTS.contains(&registers.result)
            || registers.result == -i64::from(libc::EINTR);
        if !is_interrupted
            && let Some(Some(at)) =
                if_exists(tid.syscall_instruction_before(registers.instruction))?
        {
            process.syscall_at = at;
            self.update_protection(tid)?;
        }
        Ok(())
    }

    /// Starts watching a child that has inherited watched mappings, at its first stop.
    pub(in crate::recorder) fn watch_new_task(&mut self, tid: Tid) -> Result<()> {
        if !self.watch.new_tasks.remove(&tid) || self.watch.leader(tid)? != tid {
            return Ok(());
        }
        let parent = Tracee(tid).parent()?.and_then(|parent| self.watch.processes.get(&parent));
        if let Some(child) = parent.and_then(WatchedProcess::forked) {
            self.watch.processes.insert(tid, child);
            self.update_protection(tid)?;
        }
        Ok(())
    }

    /// Finds the writable mappings of the stopped task `tid`, and protects them if it is time to.
    fn update_protection(&mut self, tid: Tid) -> Result<()> {
        let (leader, wants_stores) = (self.watch.leader(tid)?, self.wants_stores());
        let StoreWatch { budget, processes, filter_count, .. } = &mut self.watch;
        let Some(process) = processes.get_mut(&leader) else { return Ok(()) };
        if budget.is_spent() || process.is_abandoned {
            self.log.trace.has_unordered_stores = true;
            return Ok(());
        }
        // A mapping needs its filter before the program can pass its address to another thread.
        if process.is_map_stale {
            process.scan(Tracee(tid), &self.mapped.inodes)?;
            budget.charge(1);
        }
        let protects = wants_stores && process.can_protect_more();
        if protects || process.lacks_filter() {
            control(tid, process.syscall_at, |remote| {
                process.add_filters(Tracee(tid), remote, filter_count)?;
                if protects {
                    process.read_handler(Tracee(tid), remote)?;
                    process.protect_all(remote)?;
                }
                Ok(())
            })?;
        }
        self.log.trace.has_unordered_stores |= process.is_abandoned;
        Ok(())
    }
}
