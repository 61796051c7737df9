//! The loop that keeps a traced family going, and lets one change through at a time.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::time::Duration;

use brownout_sys::ptrace::{self, Registers, Stop, Syscall, Tid, Unmade};

use super::family::Family;
use crate::RecordError;
use crate::tracee::found;

/// Longer than a cached write and the work between two of them, and shorter than a real sync.
const SPIN: Duration = Duration::from_micros(50);

/// What looks at the calls that a family is stopped at.
pub(crate) trait Watcher {
    /// What it remembers of a call that is under way.
    type Pending;
    /// What it makes of them all.
    type Learned: Send + 'static;

    /// Looks at a call that is about to be made, while no exclusive one is under way. If it wants
    /// to see the call return, it lets it go ahead with [`Tid::finish_call`].
    fn enter(&mut self, tid: Tid, call: Syscall) -> Result<Option<Self::Pending>, RecordError>;

    /// Looks at a call that has returned.
    fn leave(
        &mut self,
        tid: Tid,
        call: Self::Pending,
        registers: Registers,
    ) -> Result<(), RecordError>;

    /// All have gone.
    fn finish(self) -> Result<Self::Learned, RecordError>;

    /// Whether other calls must wait for `call`.
    fn is_exclusive(_call: &Self::Pending) -> bool {
        false
    }

    /// Whether the result of `call` is all that is still needed of its thread.
    fn is_complete(_call: &Self::Pending) -> bool {
        false
    }

    /// A program's first process is about to run the program.
    fn program_held(&mut self, _first: Tid) -> io::Result<()> {
        Ok(())
    }

    /// A thread is new.
    fn thread_started(&mut self, _tid: Tid) {}

    /// The last look at a thread while it has its memory.
    fn thread_exiting(&mut self) -> Result<(), RecordError> {
        Ok(())
    }

    /// A thread has `gone`, or else runs another program.
    fn forget(&mut self, _tid: Tid, _gone: bool) {}
}

struct Tracer<'a, W: Watcher> {
    watcher: W,
    family: &'a Family,
    /// Each program's first process, and whether it has got as far as running the program.
    firsts: HashMap<Tid, bool>,
    seen: HashSet<Tid>,
    /// Threads that have stopped before the one that made them has said so.
    unannounced: HashSet<Tid>,
    under_way: HashMap<Tid, (W::Pending, Unmade)>,
    /// The thread whose call all others wait for, and those that do.
    exclusive: Option<Tid>,
    waiting: VecDeque<Tid>,
}

/// Follows `firsts` and their descendants until all have gone. After an error it kills them.
pub(super) fn follow<W: Watcher>(
    firsts: &[Tid],
    mut watcher: W,
    family: &Family,
) -> Result<W::Learned, RecordError> {
    for &first in firsts {
        watcher.thread_started(first);
        watcher.program_held(first)?;
    }
    let mut tracer = Tracer {
        watcher,
        family,
        firsts: firsts.iter().map(|&first| (first, false)).collect(),
        seen: firsts.iter().copied().collect(),
        unannounced: HashSet::new(),
        under_way: HashMap::new(),
        exclusive: None,
        waiting: VecDeque::new(),
    };
    let mut failed = false;
    while let Some((tid, stop)) = ptrace::wait(SPIN)? {
        tracer.keep_count(tid, stop);
        failed = failed || tracer.handle(tid, stop).map_err(|error| family.fail(error)).is_err();
        if failed {
            // Even a killed thread stops once more, as it exits.
            found(tid.resume(0))?;
        }
    }
    tracer.watcher.finish()
}

impl<W: Watcher> Tracer<'_, W> {
    fn keep_count(&mut self, tid: Tid, stop: Stop) {
        if !self.seen.contains(&tid) {
            self.unannounced.insert(tid);
            self.admit(tid);
        }
        let (gone, fate) = match stop {
            Stop::Gone(ending) => {
                (Some(tid), self.firsts.remove(&tid).map(|executed| (ending, executed)))
            }
            Stop::Executed => {
                self.firsts.entry(tid).and_modify(|executed| *executed = true);
                // A thread that executes a program takes its leader's id, and its own goes unreported.
                (tid.other_id().ok().filter(|&former| former != tid), None)
            }
            // A daemon must be counted before the parent that leaves it behind is seen to end.
            Stop::Spawned => {
                let new = tid.other_id().ok().filter(|new| !self.unannounced.remove(new));
                new.inspect(|&new| self.admit(new));
                (None, None)
            }
            _ => (None, None),
        };
        if let Some(gone) = gone {
            self.seen.remove(&gone);
            self.family.remove(gone, fate);
            self.watcher.forget(gone, true);
        }
    }

    fn admit(&mut self, tid: Tid) {
        self.seen.insert(tid);
        self.family.add(tid);
        self.watcher.thread_started(tid);
    }

    fn handle(&mut self, tid: Tid, stop: Stop) -> Result<(), RecordError> {
        match stop {
            // Until it runs the program, it is our own helper.
            Stop::Entering if self.firsts.get(&tid) == Some(&false) => drop(found(tid.resume(0))?),
            Stop::Entering => self.waiting.push_back(tid),
            Stop::Returning => self.leave(tid, true)?,
            Stop::Exiting => {
                self.waiting.retain(|&other| other != tid);
                self.leave(tid, false)?;
                self.watcher.thread_exiting()?;
                found(tid.resume(0))?;
            }
            Stop::Gone(_) | Stop::Executed => {
                self.waiting.retain(|&other| other != tid);
                self.under_way.remove(&tid);
                self.exclusive.take_if(|holder| *holder == tid);
                self.watcher.forget(tid, false);
                found(tid.resume(0))?;
            }
            Stop::Signal(signal) => drop(found(tid.resume(signal))?),
            Stop::Suspended => drop(found(tid.listen())?),
            Stop::Spawned | Stop::Other => drop(found(tid.resume(0))?),
        }
        while let Some(next) = self.exclusive.is_none().then(|| self.waiting.pop_front()).flatten()
        {
            self.enter(next)?;
        }
        Ok(())
    }

    fn enter(&mut self, tid: Tid) -> Result<(), RecordError> {
        let Some(syscall) = found(tid.syscall())? else { return Ok(()) };
        let Some(unmade) = found(tid.mark_unmade(&syscall))? else { return Ok(()) };
        let Some(pending) = self.watcher.enter(tid, syscall)? else {
            return Ok(found(tid.resume(0)).map(drop)?);
        };
        self.exclusive = W::is_exclusive(&pending).then_some(tid);
        self.under_way.insert(tid, (pending, unmade));
        Ok(())
    }

    /// Passes on the call that `tid` has under way, if any, and lets the thread go on if `resume`.
    fn leave(&mut self, tid: Tid, resume: bool) -> Result<(), RecordError> {
        // If it was killed just now, its result is read when it stops to exit.
        let Some(registers) = found(tid.registers())? else { return Ok(()) };
        self.exclusive.take_if(|holder| *holder == tid);
        let call = self.under_way.remove(&tid);
        let at_once = resume && call.as_ref().is_none_or(|(call, _)| W::is_complete(call));
        if at_once {
            found(tid.resume(0))?;
        }
        if let Some((call, unmade)) = call {
            let registers = if resume { registers } else { unmade.settle(registers) };
            self.watcher.leave(tid, call, registers)?;
        }
        if resume && !at_once {
            found(tid.resume(0))?;
        }
        Ok(())
    }
}
