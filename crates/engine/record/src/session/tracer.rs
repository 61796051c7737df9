//! The ptrace event loop. It resumes tracees, and runs only one exclusive system call at a time.
//! A tracee stays stopped for as long as the [`Scheduler`] pauses it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::time::Duration;

use brownout_sys::ProcessExit;
use brownout_sys::ptrace::{self, PendingCall, Registers, Syscall, Tid, TraceeStop};

use super::collectors::{InterruptedCollector, SyncSubmission};
use super::scheduler::{PausedAt, Scheduler};
use super::tasks::SharedTraceeTable;
use crate::error::Result;
use crate::schedule::{PauseGrant, PauseKind};
use crate::tracee::{MOUNT_RULES, Tracee, if_exists};

/// How long to poll for the next stop before sleeping. It is longer than a cached write and the
/// work between two writes, and shorter than a real sync.
const SPIN_TIME: Duration = Duration::from_micros(50);

/// What becomes of a system call that a task is entering.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallRoute {
    /// The call goes to [`SyscallHandler::on_entry`].
    Handle,
    /// The call runs, and the handler does not see it.
    Ignore,
    /// The call was cancelled, and the task will make it again.
    Repeat,
}

/// An asynchronous sync whose completion waits for [`SyscallHandler::release_sync`].
pub(crate) struct HeldSync {
    pub(crate) id: u64,
    /// The task that requested the sync.
    pub(crate) tid: Tid,
    /// A hash of the request's call site.
    pub(crate) site: u64,
}

/// Receives the system calls at which a session's tracees stop.
pub(crate) trait SyscallHandler {
    /// What the handler remembers about a call between its entry and its exit.
    type CallState;
    /// The handler's result for the whole session.
    type Output: Send + 'static;

    /// Handles a system call entry. No exclusive call is running. To see the call return, the
    /// handler resumes it with [`Tid::resume_until_return`] and returns `Some`.
    fn on_entry(&mut self, tid: Tid, call: Syscall) -> Result<Option<Self::CallState>>;

    /// Handles the return of a call for which [`Self::on_entry`] returned `Some`.
    fn on_exit(&mut self, tid: Tid, call: Self::CallState, registers: Registers) -> Result<()>;

    /// Called once every tracee has exited.
    fn finish(self) -> Result<Self::Output>;

    /// Whether other intercepted calls must wait until `call` returns.
    fn is_exclusive(_call: &Self::CallState) -> bool {
        false
    }

    /// Whether the handler needs only the result of `call`, so that its task can resume at once.
    fn needs_only_result(_call: &Self::CallState) -> bool {
        false
    }

    /// Why a schedule might pause `call` before it starts, whichever file it acts on.
    fn pause_kind(_call: &Syscall) -> Option<PauseKind> {
        None
    }

    /// A hash of the call site of `call`, if it may be paused before it starts.
    fn site_at_entry(&mut self, _tid: Tid, _call: &Syscall) -> io::Result<Option<u64>> {
        Ok(None)
    }

    /// Whether `call` is a sync that may be held before it returns.
    fn can_hold(&self, _call: &Self::CallState) -> bool {
        false
    }

    /// A hash of the call site of `call`, for which [`Self::can_hold`] is true.
    fn site_at_exit(&mut self, _tid: Tid, _call: &Self::CallState) -> io::Result<Option<u64>> {
        Ok(None)
    }

    /// Called when the sync `call` has succeeded and is held. [`Self::on_exit`] follows later.
    fn on_held(&mut self, _tid: Tid, _call: &mut Self::CallState, _: Registers) -> Result<()> {
        Ok(())
    }

    /// Describes `call`, if it is an `io_submit` that may be held before it starts. No exclusive
    /// call is running.
    fn sync_submission(&mut self, _tid: Tid, _call: &Syscall) -> Result<Option<SyncSubmission>> {
        Ok(None)
    }

    /// Called when `submission` is held. [`Self::on_entry`] follows later.
    fn on_submission_held(&mut self, _tid: Tid, _submission: &SyncSubmission) -> Result<()> {
        Ok(())
    }

    /// Returns each asynchronous sync once, so that the schedule can decide how long to hold it.
    fn take_held_sync(&mut self) -> Option<HeldSync> {
        None
    }

    /// Lets the [`HeldSync`] with this id complete.
    fn release_sync(&mut self, _id: u64) {}

    /// Called before [`Self::on_entry`]. The handler may run system calls of its own in the task.
    fn route_call(&mut self, _tid: Tid, _call: &Syscall) -> Result<CallRoute> {
        Ok(CallRoute::Handle)
    }

    /// Whether `tid` must stop for [`Self::before_return`] when its running call returns.
    fn awaits_return(&mut self, _tid: Tid) -> Result<bool> {
        Ok(false)
    }

    /// Called last when a call returns. The handler may run system calls of its own in the task.
    fn before_return(&mut self, _tid: Tid, _registers: Registers) -> Result<()> {
        Ok(())
    }

    /// Called when a task is new or was continued, before it runs.
    fn before_start(&mut self, _tid: Tid) -> Result<()> {
        Ok(())
    }

    /// Handles a SIGSEGV or a SIGTRAP, and returns whether to discard it. No exclusive call is
    /// running.
    fn on_fault(&mut self, _tid: Tid, _signal: i32) -> Result<bool> {
        Ok(false)
    }

    /// Called for each program's first process, before it executes the program.
    fn on_program_spawned(&mut self, _pid: Tid) -> io::Result<()> {
        Ok(())
    }

    /// Called for each new task.
    fn on_task_started(&mut self, _tid: Tid) {}

    /// Called after [`Self::forget_task`] when a task has executed a program, before that runs.
    fn on_exec(&mut self, _tid: Tid) {}

    /// Called when `parent` is stopped in the call that has created `task`.
    fn on_spawned(&mut self, _parent: Tid, _task: Tid) -> io::Result<()> {
        Ok(())
    }

    /// Called when a task is about to exit, while its memory can still be read.
    fn on_task_exiting(&mut self) -> Result<()> {
        Ok(())
    }

    /// Called before [`Self::forget_task`] if a signal has ended the task.
    fn on_task_killed(&mut self, _tid: Tid) {}

    /// Called when a task has `exited`, or else has executed another program.
    fn forget_task(&mut self, _tid: Tid, _exited: bool) {}
}

struct TracerLoop<'a, H: SyscallHandler> {
    handler: H,
    tasks: &'a SharedTraceeTable,
    /// The first process of each program that has not exited.
    programs: HashSet<Tid>,
    /// The first processes that are still running our launcher, because `exec` has not succeeded.
    launchers: HashSet<Tid>,
    known_tasks: HashSet<Tid>,
    /// New tasks that stopped before their parent reported creating them.
    unannounced: HashSet<Tid>,
    running_calls: HashMap<Tid, (H::CallState, PendingCall)>,
    /// The task whose exclusive call is running. The tasks in `waiting` are stopped until it
    /// returns.
    exclusive: Option<Tid>,
    waiting: VecDeque<Tid>,
    scheduler: Scheduler<'a>,
    /// The tasks that are stopped for a SIGSEGV or a SIGTRAP. They too wait for the exclusive call.
    faulted: VecDeque<(Tid, i32)>,
    /// Each `io_submit` that was held and has not started yet, with the time that its hold got.
    submissions: HashMap<Tid, (SyncSubmission, PauseGrant)>,
    collectors: Vec<InterruptedCollector>,
}

/// Traces `pids` and their descendants until all have exited. After an error it kills them.
pub(super) fn run<H: SyscallHandler>(
    pids: &[Tid],
    mut handler: H,
    tasks: &SharedTraceeTable,
) -> Result<H::Output> {
    for &pid in pids {
        handler.on_task_started(pid);
        handler.on_program_spawned(pid)?;
    }
    let mut tracer = TracerLoop {
        handler,
        tasks,
        programs: pids.iter().copied().collect(),
        launchers: pids.iter().copied().collect(),
        known_tasks: pids.iter().copied().collect(),
        unannounced: HashSet::new(),
        running_calls: HashMap::new(),
        exclusive: None,
        waiting: VecDeque::new(),
        scheduler: Scheduler::new(tasks, pids),
        faulted: VecDeque::new(),
        submissions: HashMap::new(),
        collectors: Vec::new(),
    };
    let mut failed = false;
    loop {
        let timeout = tracer.scheduler.time_to_next_sample().filter(|_| !failed);
        let event = ptrace::wait(SPIN_TIME, timeout)?;
        match event {
            Some((tid, stop)) => tracer.track_tasks(tid, stop),
            None if timeout.is_none() => break,
            None => {}
        }
        if !failed && let Err(error) = tracer.advance(event) {
            tasks.fail(error);
            failed = true;
        }
        if failed && let Some((tid, _)) = event {
            // Even a killed task stops once more, as it exits.
            resume(tid)?;
        }
    }
    tracer.handler.finish()
}

impl<H: SyscallHandler> TracerLoop<'_, H> {
    /// Updates the set of live tasks for the event `stop`.
    fn track_tasks(&mut self, tid: Tid, stop: TraceeStop) {
        if !self.known_tasks.contains(&tid) {
            self.unannounced.insert(tid);
            self.add_task(tid);
        }
        self.scheduler.on_stop(tid, stop);
        match stop {
            TraceeStop::Exited(exit) => {
                if matches!(exit, ProcessExit::Signalled(_)) {
                    self.handler.on_task_killed(tid);
                }
                self.launchers.remove(&tid);
                let exit = self.programs.remove(&tid).then_some(exit);
                self.remove_task(tid, exit);
            }
            TraceeStop::Exec => {
                if self.launchers.remove(&tid) {
                    self.tasks.table().executed.insert(tid);
                }
                // A thread that calls `exec` takes its leader's id, and its own never exits.
                if let Ok(former) = tid.event_tid()
                    && former != tid
                {
                    self.remove_task(former, None);
                }
            }
            // A daemon must be added before its parent is seen to exit, or the session looks idle.
            TraceeStop::Spawned => {
                if let Ok(new) = tid.event_tid()
                    && !self.unannounced.remove(&new)
                {
                    self.add_task(new);
                }
            }
            _ => {}
        }
    }

    fn remove_task(&mut self, tid: Tid, exit: Option<ProcessExit>) {
        self.known_tasks.remove(&tid);
        self.tasks.remove(tid, exit);
        self.handler.forget_task(tid, true);
    }

    fn add_task(&mut self, tid: Tid) {
        self.known_tasks.insert(tid);
        self.tasks.add(tid);
        self.handler.on_task_started(tid);
    }

    /// Handles `event`, ends a pause whose time has come, and starts the calls that were waiting.
    fn advance(&mut self, event: Option<(Tid, TraceeStop)>) -> Result<()> {
        if let Some((tid, stop)) = event
            && !self.pause_collector(tid, stop)?
        {
            self.handle(tid, stop)?;
        }
        match self.scheduler.next_to_continue()? {
            Some((tid, PausedAt::Entry)) => self.waiting.push_back(tid),
            Some((tid, PausedAt::Exit)) => self.exit_call(tid, true)?,
            Some((tid, PausedAt::Submission)) => self.interrupt_collectors(tid)?,
            Some((tid, PausedAt::Interrupt)) => resume(tid)?,
            Some((_, PausedAt::Completion(id))) => self.handler.release_sync(id),
            None => {}
        }
        while self.exclusive.is_none()
            && let Some(next) = self.waiting.pop_front()
        {
            self.enter_call(next)?;
        }
        while let Some(HeldSync { id, tid, site }) = self.handler.take_held_sync() {
            let at = PausedAt::Completion(id);
            let is_held = self.scheduler.may_pause(PauseKind::Hold, at)
                && self.scheduler.has_company(tid)?
                && self.scheduler.pause(tid, PauseKind::Hold, at, site);
            if !is_held {
                self.handler.release_sync(id);
            }
        }
        Ok(())
    }

    fn handle(&mut self, tid: Tid, stop: TraceeStop) -> Result<()> {
        // A task that waits with a fault stops again only if it is killed.
        self.faulted.retain(|&(other, _)| other != tid);
        match stop {
            TraceeStop::SyscallEntry if self.launchers.contains(&tid) => resume(tid)?,
            TraceeStop::SyscallEntry if self.pause_at_entry(tid)? => {}
            TraceeStop::SyscallEntry => self.waiting.push_back(tid),
            TraceeStop::SyscallExit if self.pause_at_exit(tid)? => {}
            TraceeStop::SyscallExit => self.exit_call(tid, true)?,
            TraceeStop::Exiting => {
                self.waiting.retain(|&other| other != tid);
                self.exit_call(tid, false)?;
                self.handler.on_task_exiting()?;
                resume(tid)?;
            }
            TraceeStop::Exited(_) | TraceeStop::Exec => {
                self.waiting.retain(|&other| other != tid);
                self.running_calls.remove(&tid);
                self.submissions.remove(&tid);
                self.exclusive.take_if(|holder| *holder == tid);
                self.handler.forget_task(tid, false);
                if matches!(stop, TraceeStop::Exec) {
                    self.handler.on_exec(tid);
                }
                resume(tid)?;
            }
            TraceeStop::Signal(signal @ (libc::SIGSEGV | libc::SIGTRAP)) => {
                self.faulted.push_back((tid, signal))
            }
            TraceeStop::Signal(signal) => drop(if_exists(tid.resume(signal))?),
            TraceeStop::GroupStop => drop(if_exists(tid.listen())?),
            TraceeStop::Spawned => {
                if let Some(task) = if_exists(tid.event_tid())? {
                    self.handler.on_spawned(tid, task)?;
                }
                resume(tid)?;
            }
            TraceeStop::Other => {
                self.handler.before_start(tid)?;
                resume(tid)?;
            }
        }
        while self.exclusive.is_none()
            && let Some((next, signal)) = self.faulted.pop_front()
        {
            let signal = if self.handler.on_fault(next, signal)? { 0 } else { signal };
            if_exists(next.resume(signal))?;
        }
        Ok(())
    }

    /// Pauses `tid` before the call that it is entering, if the schedule says so. Returns whether
    /// it did.
    fn pause_at_entry(&mut self, tid: Tid) -> Result<bool> {
        let may_pause = |kind: &PauseKind| self.scheduler.may_pause(*kind, PausedAt::Entry);
        if self.known_tasks.len() == 1 || ![PauseKind::Delay, PauseKind::Hold].iter().any(may_pause)
        {
            return Ok(false);
        }
        if let Some(call) = if_exists(tid.syscall())?
            && let Some(kind) = H::pause_kind(&call).filter(may_pause)
            && self.scheduler.has_company(tid)?
            && let Some(site) = self.handler.site_at_entry(tid, &call)?
        {
            return Ok(self.scheduler.pause(tid, kind, PausedAt::Entry, site));
        }
        Ok(false)
    }

    /// Holds `tid` in the sync that it is returning from, if the schedule says so. Returns whether
    /// it did.
    fn pause_at_exit(&mut self, tid: Tid) -> Result<bool> {
        if self.known_tasks.len() == 1 {
            return Ok(false);
        }
        let Some((call, _)) = self.running_calls.get_mut(&tid) else { return Ok(false) };
        self.scheduler.detect_concurrency(tid)?;
        if self.scheduler.may_pause(PauseKind::Hold, PausedAt::Exit)
            && self.handler.can_hold(call)
            && self.scheduler.has_company(tid)?
            && let Some(registers) = if_exists(tid.registers())?.filter(|all| all.result >= 0)
            && let Some(site) = self.handler.site_at_exit(tid, call)?
            && self.scheduler.pause(tid, PauseKind::Hold, PausedAt::Exit, site)
        {
            self.handler.on_held(tid, call, registers)?;
            self.exclusive.take_if(|holder| *holder == tid);
            return Ok(true);
        }
        Ok(false)
    }

    /// Holds `tid` before `call`, if that submits a sync and the schedule says so. Returns whether
    /// it did.
    fn hold_submission(&mut self, tid: Tid, call: &Syscall) -> Result<bool> {
        let at = PausedAt::Submission;
        if call.number == Some(libc::SYS_io_submit)
            && self.submissions.remove(&tid).is_none()
            && self.scheduler.may_pause(PauseKind::Hold, at)
            && let Some(submission) = self.handler.sync_submission(tid, call)?
            && self.scheduler.has_company(tid)?
            && let Some(grant) = self.scheduler.try_pause(tid, PauseKind::Hold, at, submission.site)
        {
            self.handler.on_submission_held(tid, &submission)?;
            self.submissions.insert(tid, (submission, grant));
            return Ok(true);
        }
        Ok(false)
    }

    /// Interrupts the threads that wait for the completions of the call that `submitter` was held
    /// before. The call starts when they have all stopped.
    fn interrupt_collectors(&mut self, submitter: Tid) -> Result<()> {
        if let Some((submission, _)) = self.submissions.get(&submitter) {
            for &tid in &self.known_tasks {
                if self.collectors.iter().all(|collector| collector.tid != tid) {
                    self.collectors
                        .extend(InterruptedCollector::interrupt(tid, submitter, submission)?);
                }
            }
        }
        self.submit_if_ready(submitter);
        Ok(())
    }

    fn submit_if_ready(&mut self, submitter: Tid) {
        if self.submissions.contains_key(&submitter)
            && self.collectors.iter().all(|collector| collector.submitter != submitter)
        {
            self.waiting.push_back(submitter);
        }
    }

    /// Pauses `tid`, if `stop` is its interruption as a collector. Returns whether it did.
    fn pause_collector(&mut self, tid: Tid, stop: TraceeStop) -> Result<bool> {
        let Some(index) = self.collectors.iter().position(|collector| collector.tid == tid) else {
            return Ok(false);
        };
        let collector = self.collectors.swap_remove(index);
        self.submit_if_ready(collector.submitter);
        if stop != TraceeStop::Other {
            return Ok(false);
        }
        collector.restart_call()?;
        let Some((submission, grant)) = self.submissions.get(&collector.submitter) else {
            return Ok(false);
        };
        self.scheduler.pause_with(tid, PausedAt::Interrupt, submission.site, *grant);
        Ok(true)
    }

    fn enter_call(&mut self, tid: Tid) -> Result<()> {
        let Some(syscall) = if_exists(tid.syscall())? else { return Ok(()) };
        if MOUNT_RULES.iter().any(|rule| Some(rule.number()) == syscall.number) {
            self.tasks.table().has_mounts = true;
            Tracee(tid).note_mount()?;
            return resume(tid);
        }
        if self.hold_submission(tid, &syscall)? {
            return Ok(());
        }
        match self.handler.route_call(tid, &syscall)? {
            CallRoute::Handle => {}
            CallRoute::Ignore => return self.resume_unhandled(tid),
            CallRoute::Repeat => return resume(tid),
        }
        let Some(marker) = if_exists(tid.mark_pending(&syscall))? else { return Ok(()) };
        let Some(state) = self.handler.on_entry(tid, syscall)? else {
            return self.resume_unhandled(tid);
        };
        self.exclusive = H::is_exclusive(&state).then_some(tid);
        self.running_calls.insert(tid, (state, marker));
        Ok(())
    }

    /// Lets `tid` make a call whose result the handler does not need.
    fn resume_unhandled(&mut self, tid: Tid) -> Result<()> {
        if !self.handler.awaits_return(tid)? {
            return resume(tid);
        }
        if_exists(tid.resume_until_return())?;
        Ok(())
    }

    /// Passes the running call of `tid`, if any, to the handler. Resumes the task if `resumes` is
    /// set.
    fn exit_call(&mut self, tid: Tid, resumes: bool) -> Result<()> {
        // If the task was just killed, its result is read at its exit stop instead.
        let Some(registers) = if_exists(tid.registers())? else { return Ok(()) };
        self.exclusive.take_if(|holder| *holder == tid);
        let call = self.running_calls.remove(&tid);
        let at_once = resumes
            && call.as_ref().is_none_or(|(call, _)| H::needs_only_result(call))
            && !self.handler.awaits_return(tid)?;
        if at_once {
            resume(tid)?;
        }
        if let Some((call, marker)) = call {
            let registers = if resumes { registers } else { marker.final_registers(registers) };
            self.handler.on_exit(tid, call, registers)?;
        }
        if resumes && !at_once {
            self.handler.before_return(tid, registers)?;
            resume(tid)?;
        }
        Ok(())
    }
}

/// Resumes `tid`, unless it has just been killed.
fn resume(tid: Tid) -> Result<()> {
    if_exists(tid.resume(0))?;
    Ok(())
}
