//! The ptrace event loop. It resumes tracees, and runs only one exclusive system call at a time.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::time::Duration;

use brownout_sys::ptrace::{self, PendingCall, Registers, Syscall, Tid, TraceeStop};

use super::tasks::SharedTasks;
use crate::RecordError;
use crate::tracee::if_exists;

/// How long to poll for the next stop before sleeping. It is longer than a cached write and the
/// work between two writes, and shorter than a real sync.
const SPIN_TIME: Duration = Duration::from_micros(50);

/// Receives the system calls at which a session's tracees stop.
pub(crate) trait SyscallHandler {
    /// What the handler remembers about a call between its entry and its exit.
    type CallState;
    /// The handler's result for the whole session.
    type Output: Send + 'static;

    /// Handles a system call entry. No exclusive call is running. To see the call return, the
    /// handler resumes it with [`Tid::resume_until_return`] and returns `Some`.
    fn on_entry(&mut self, tid: Tid, call: Syscall)
    -> Result<Option<Self::CallState>, RecordError>;

    /// Handles the return of a call for which [`Self::on_entry`] returned `Some`.
    fn on_exit(
        &mut self,
        tid: Tid,
        call: Self::CallState,
        registers: Registers,
    ) -> Result<(), RecordError>;

    /// Called once every tracee has exited.
    fn finish(self) -> Result<Self::Output, RecordError>;

    /// Whether other intercepted calls must wait until `call` returns.
    fn is_exclusive(_call: &Self::CallState) -> bool {
        false
    }

    /// Whether the handler needs only the result of `call`, so that its task can resume at once.
    fn needs_only_result(_call: &Self::CallState) -> bool {
        false
    }

    /// Called for each program's first process, before it executes the program.
    fn on_program_spawned(&mut self, _pid: Tid) -> io::Result<()> {
        Ok(())
    }

    /// Called for each new task.
    fn on_task_started(&mut self, _tid: Tid) {}

    /// Called when a task is about to exit, while its memory can still be read.
    fn on_task_exiting(&mut self) -> Result<(), RecordError> {
        Ok(())
    }

    /// Called when a task has `exited`, or else has executed another program.
    fn forget_task(&mut self, _tid: Tid, _exited: bool) {}
}

struct TracerLoop<'a, W: SyscallHandler> {
    handler: W,
    tasks: &'a SharedTasks,
    /// Each program's first process, and whether its `exec` has succeeded.
    programs: HashMap<Tid, bool>,
    known_tasks: HashSet<Tid>,
    /// New tasks that stopped before their parent reported creating them.
    unannounced: HashSet<Tid>,
    running_calls: HashMap<Tid, (W::CallState, PendingCall)>,
    /// The task whose exclusive call is running. The tasks in `waiting` are stopped until it
    /// returns.
    exclusive: Option<Tid>,
    waiting: VecDeque<Tid>,
}

/// Traces `pids` and their descendants until all have exited. After an error it kills them.
pub(super) fn run<W: SyscallHandler>(
    pids: &[Tid],
    mut handler: W,
    tasks: &SharedTasks,
) -> Result<W::Output, RecordError> {
    for &pid in pids {
        handler.on_task_started(pid);
        handler.on_program_spawned(pid)?;
    }
    let mut tracer = TracerLoop {
        handler,
        tasks,
        programs: pids.iter().map(|&pid| (pid, false)).collect(),
        known_tasks: pids.iter().copied().collect(),
        unannounced: HashSet::new(),
        running_calls: HashMap::new(),
        exclusive: None,
        waiting: VecDeque::new(),
    };
    let mut failed = false;
    while let Some((tid, stop)) = ptrace::wait(SPIN_TIME)? {
        tracer.track_tasks(tid, stop);
        failed = failed || tracer.handle(tid, stop).map_err(|error| tasks.fail(error)).is_err();
        if failed {
            // Even a killed task stops once more, as it exits.
            if_exists(tid.resume(0))?;
        }
    }
    tracer.handler.finish()
}

impl<W: SyscallHandler> TracerLoop<'_, W> {
    /// Updates the set of live tasks for the event `stop`.
    fn track_tasks(&mut self, tid: Tid, stop: TraceeStop) {
        if !self.known_tasks.contains(&tid) {
            self.unannounced.insert(tid);
            self.add_task(tid);
        }
        let (exited, status) = match stop {
            TraceeStop::Exited(exit) => {
                (Some(tid), self.programs.remove(&tid).map(|executed| (exit, executed)))
            }
            TraceeStop::Exec => {
                self.programs.entry(tid).and_modify(|executed| *executed = true);
                // A thread that calls `exec` takes its leader's id. Its own id never reports an
                // exit.
                (tid.event_tid().ok().filter(|&former| former != tid), None)
            }
            // A daemon must be added before its parent is seen to exit, or the session looks idle.
            TraceeStop::Spawned => {
                let new = tid.event_tid().ok().filter(|new| !self.unannounced.remove(new));
                new.inspect(|&new| self.add_task(new));
                (None, None)
            }
            _ => (None, None),
        };
        if let Some(exited) = exited {
            self.known_tasks.remove(&exited);
            self.tasks.remove(exited, status);
            self.handler.forget_task(exited, true);
        }
    }

    fn add_task(&mut self, tid: Tid) {
        self.known_tasks.insert(tid);
        self.tasks.add(tid);
        self.handler.on_task_started(tid);
    }

    fn handle(&mut self, tid: Tid, stop: TraceeStop) -> Result<(), RecordError> {
        match stop {
            // Until its `exec`, the process is still running our own launcher.
            TraceeStop::SyscallEntry if self.programs.get(&tid) == Some(&false) => {
                if_exists(tid.resume(0))?;
            }
            TraceeStop::SyscallEntry => self.waiting.push_back(tid),
            TraceeStop::SyscallExit => self.exit_call(tid, true)?,
            TraceeStop::Exiting => {
                self.waiting.retain(|&other| other != tid);
                self.exit_call(tid, false)?;
                self.handler.on_task_exiting()?;
                if_exists(tid.resume(0))?;
            }
            TraceeStop::Exited(_) | TraceeStop::Exec => {
                self.waiting.retain(|&other| other != tid);
                self.running_calls.remove(&tid);
                self.exclusive.take_if(|holder| *holder == tid);
                self.handler.forget_task(tid, false);
                if_exists(tid.resume(0))?;
            }
            TraceeStop::Signal(signal) => drop(if_exists(tid.resume(signal))?),
            TraceeStop::GroupStop => drop(if_exists(tid.listen())?),
            TraceeStop::Spawned | TraceeStop::Other => drop(if_exists(tid.resume(0))?),
        }
        while let Some(next) = self.exclusive.is_none().then(|| self.waiting.pop_front()).flatten()
        {
            self.enter_call(next)?;
        }
        Ok(())
    }

    fn enter_call(&mut self, tid: Tid) -> Result<(), RecordError> {
        let Some(syscall) = if_exists(tid.syscall())? else { return Ok(()) };
        let Some(marker) = if_exists(tid.mark_pending(&syscall))? else { return Ok(()) };
        let Some(state) = self.handler.on_entry(tid, syscall)? else {
            return Ok(if_exists(tid.resume(0)).map(drop)?);
        };
        self.exclusive = W::is_exclusive(&state).then_some(tid);
        self.running_calls.insert(tid, (state, marker));
        Ok(())
    }

    /// Passes the running call of `tid`, if any, to the handler. Resumes the task if `resume` is
    /// set.
    fn exit_call(&mut self, tid: Tid, resume: bool) -> Result<(), RecordError> {
        // If the task was just killed, its result is read at its exit stop instead.
        let Some(registers) = if_exists(tid.registers())? else { return Ok(()) };
        self.exclusive.take_if(|holder| *holder == tid);
        let call = self.running_calls.remove(&tid);
        let at_once = resume && call.as_ref().is_none_or(|(call, _)| W::needs_only_result(call));
        if at_once {
            if_exists(tid.resume(0))?;
        }
        if let Some((call, marker)) = call {
            let registers = if resume { registers } else { marker.final_registers(registers) };
            self.handler.on_exit(tid, call, registers)?;
        }
        if resume && !at_once {
            if_exists(tid.resume(0))?;
        }
        Ok(())
    }
}
