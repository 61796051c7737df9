//! The loop that keeps a traced family going, and lets one change through at a time.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use brownout_sys::Ending;
use brownout_sys::ptrace::{self, Stop, Tid};

use crate::RecordError;
use crate::attendant::Family;
use crate::calls::{Entry, TABLE};
use crate::observer::{Intent, Observer};
use crate::tracee::found;

/// Longer than a cached write and the work between two of them, and shorter than a real sync.
const SPIN: Duration = Duration::from_micros(50);

/// What became of the family.
pub(crate) struct Followed {
    /// How the first process ended.
    pub(crate) ending: Option<Ending>,
    /// Whether it got as far as running the program.
    pub(crate) executed: bool,
}

struct Tracer<'a> {
    observer: &'a mut Observer,
    family: &'a Family,
    table: HashMap<i64, &'static Entry>,
    seen: HashSet<Tid>,
    under_way: HashMap<Tid, (&'static str, Intent)>,
    /// The thread whose call all others wait for, and those that do.
    exclusive: Option<Tid>,
    waiting: VecDeque<Tid>,
}

/// Follows `first` and its descendants until all have gone. After an error it kills them.
pub(crate) fn follow(
    first: Tid,
    observer: &mut Observer,
    family: &Family,
) -> Result<Followed, RecordError> {
    let table = TABLE.iter().map(|entry| (entry.number(), entry)).collect();
    let mut tracer = Tracer {
        observer,
        family,
        table,
        seen: HashSet::new(),
        under_way: HashMap::new(),
        exclusive: None,
        waiting: VecDeque::new(),
    };
    let mut followed = Followed { ending: None, executed: false };
    let mut failure = None;
    while let Some((tid, stop)) = ptrace::wait(SPIN)? {
        match stop {
            Stop::Gone(ending) if tid == first && followed.ending.is_none() => {
                followed.ending = Some(ending);
                family.first_has_ended();
            }
            Stop::Executed => followed.executed = true,
            _ => {}
        }
        tracer.keep_count(tid, stop);
        if failure.is_none() {
            failure = tracer.handle(tid, stop).err().inspect(|_| family.kill());
        }
        if failure.is_some() {
            // Even a killed thread stops once more, as it exits.
            found(tid.resume(0))?;
        }
    }
    failure.map_or(Ok(followed), Err)
}

impl Tracer<'_> {
    fn keep_count(&mut self, tid: Tid, stop: Stop) {
        let gone = match stop {
            Stop::Gone(_) => Some(tid),
            // A thread that executes a program takes its leader's id, and its own goes unreported.
            Stop::Executed => tid.former_id().ok().filter(|&former| former != tid),
            _ => None,
        };
        if let Some(gone) = gone {
            self.seen.remove(&gone);
            self.family.remove(gone);
            self.observer.forget(gone, true);
        }
        if gone != Some(tid) && self.seen.insert(tid) {
            self.family.add(tid);
            self.observer.thread_started(tid);
        }
    }

    fn handle(&mut self, tid: Tid, stop: Stop) -> Result<(), RecordError> {
        match stop {
            Stop::Entering => self.waiting.push_back(tid),
            Stop::Returning => self.leave(tid, true)?,
            Stop::Exiting => {
                self.waiting.retain(|&other| other != tid);
                self.leave(tid, false)?;
                self.observer.thread_exiting()?;
                found(tid.resume(0))?;
            }
            Stop::Gone(_) | Stop::Executed => {
                self.waiting.retain(|&other| other != tid);
                self.under_way.remove(&tid);
                self.exclusive.take_if(|holder| *holder == tid);
                self.observer.forget(tid, false);
                found(tid.resume(0))?;
            }
            Stop::Signal(signal) => drop(found(tid.resume(signal))?),
            Stop::Suspended => drop(found(tid.listen())?),
            Stop::Other => drop(found(tid.resume(0))?),
        }
        while let Some(next) = self.exclusive.is_none().then(|| self.waiting.pop_front()).flatten()
        {
            self.enter(next)?;
        }
        Ok(())
    }

    fn enter(&mut self, tid: Tid) -> Result<(), RecordError> {
        let Some(syscall) = found(tid.syscall())? else { return Ok(()) };
        // A filter of the program's own can stop it at other calls too.
        let entry = self.table.get(&syscall.number.ok_or(RecordError::Foreign)?);
        let intent = entry
            .map(|entry| self.observer.enter(tid, (entry.decode)(&syscall.arguments)))
            .transpose()?
            .flatten();
        let Some((entry, mut intent)) = entry.zip(intent) else {
            return Ok(found(tid.resume(0)).map(drop)?);
        };
        self.exclusive = intent.is_exclusive().then_some(tid);
        found(self.observer.proceed(tid, entry.name, &mut intent))?;
        self.under_way.insert(tid, (entry.name, intent));
        Ok(())
    }

    /// Logs the call that `tid` has under way, if any, and lets the thread go on if `resume`.
    fn leave(&mut self, tid: Tid, resume: bool) -> Result<(), RecordError> {
        // If it was killed just now, its result is read when it stops to exit.
        let Some(registers) = found(tid.registers())? else { return Ok(()) };
        self.exclusive.take_if(|holder| *holder == tid);
        let call = self.under_way.remove(&tid);
        let at_once = resume && call.as_ref().is_none_or(|(_, intent)| intent.is_complete());
        if at_once {
            found(tid.resume(0))?;
        }
        if let Some((call, intent)) = call {
            self.observer.leave(tid, call, intent, registers)?;
        }
        if resume && !at_once {
            found(tid.resume(0))?;
        }
        Ok(())
    }
}
