//! Puts the user's closures at the service of an examination.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use brownout_explore::{
    Class, Error, Exhibit, Files, Globs, Inputs, Judgement, Performance, Procedure, Recording,
    Trial, Worker, fault_clause, files_of,
};
use brownout_model::{Fault, Mode, Reading, Tree};
use bytes::Bytes;

use super::step::{Setback, attempt};
use super::watchdog::Pulse;
use super::{Outcome, StepResult};
use crate::SimFs;
use crate::sim::{Purpose, Settings};

/// How long threads may outlast the workload.
const GRACE: Duration = Duration::from_secs(1);

type Step<'a, R> = Box<dyn Fn(&SimFs) -> StepResult<R> + Sync + 'a>;
type Check<'a, T> = Box<dyn Fn(T, &SimFs) -> StepResult<Outcome> + Sync + 'a>;

pub(super) struct Steps<'a, T> {
    pub(super) setup: Option<Step<'a, ()>>,
    pub(super) workload: Step<'a, ()>,
    pub(super) recover: Step<'a, T>,
    pub(super) check: Check<'a, T>,
}

/// What the steps have been seen to do.
#[derive(Default)]
pub(super) struct Habits {
    pub(super) reads_acks: AtomicBool,
    /// Whether the workload's filesystem is held for good, so that there is no use in waiting.
    pub(super) lingers: AtomicBool,
}

pub(super) struct Rig<'a, T> {
    pub(super) steps: &'a Steps<'a, T>,
    pub(super) settings: Settings,
    /// The types of refusal that are accepted.
    pub(super) refusals: &'a Globs,
    pub(super) habits: &'a Habits,
    pub(super) pulse: &'a Pulse,
    /// When its last run began.
    pub(super) started: Instant,
}

fn faulted(step: &str, mode: &Mode) -> Option<String> {
    let Mode::Inject(fault) = mode else { return None };
    Some(format!("the {step} in which {}", fault_clause(fault, None)))
}

/// Drops what a recovery returned. That is the user's code too, and what it does now is not judged.
fn discard<T>(recovered: Result<T, Box<Setback>>, fs: &SimFs) -> Option<Box<Setback>> {
    let close = |recovered: T| {
        drop(recovered);
        Ok(())
    };
    recovered.map(|recovered| attempt("recovery", fs, || close(recovered))).err()
}

impl<T> Rig<'_, T> {
    fn begin(
        &mut self,
        state: (&Tree, &Bytes),
        purpose: Purpose,
        mode: Mode,
        limit: Duration,
    ) -> SimFs {
        self.started = Instant::now();
        SimFs::for_run(state, self.settings, purpose, mode, (self.started, limit))
    }

    /// What the set-up makes of `empty`.
    pub(super) fn set_up(&mut self, empty: Tree, limit: Duration) -> Result<Tree, Box<Setback>> {
        let Some(setup) = &self.steps.setup else { return Ok(empty) };
        let fs = self.begin((&empty, &Bytes::new()), Purpose::Setup, Mode::Plain, limit);
        self.pulse.during(None, || attempt("set-up", &fs, || setup(&fs))).map(|()| fs.tree())
    }

    pub(super) fn perform(
        &mut self,
        start: &Tree,
        mode: Mode,
        limit: Duration,
    ) -> (Performance, Reading) {
        let (faulted, fs) = (
            faulted("workload", &mode),
            self.begin((start, &Bytes::new()), Purpose::Workload, mode, limit),
        );
        let result =
            self.pulse.during(faulted, || attempt("workload", &fs, || (self.steps.workload)(&fs)));
        let ended = Instant::now();
        while fs.is_shared()
            && !self.habits.lingers.load(Ordering::Relaxed)
            && ended.elapsed() < GRACE
        {
            std::thread::sleep(Duration::from_micros(200));
        }
        let (failure, elapsed) =
            (result.err().map(|setback| setback.rejection), self.started.elapsed());
        (
            Performance { recording: fs.recording(), failure, lingered: fs.is_shared(), elapsed },
            fs.reading(),
        )
    }

    fn recovering(&mut self, exhibit: &Exhibit, mode: Mode, limit: Duration) -> SimFs {
        self.begin((&exhibit.tree, &exhibit.acks), Purpose::Recovery, mode, limit)
    }

    fn recover(&self, fs: &SimFs) -> Result<T, Box<Setback>> {
        attempt("recovery", fs, || (self.steps.recover)(fs))
    }

    fn judgement_of(&self, setback: Setback) -> Judgement {
        match setback.refusal {
            Some(kind) => {
                let forbidden =
                    (!self.refusals.match_text(kind.as_bytes())).then_some("`allow_refusals`");
                Judgement::classified(Some(Class::Refused(kind)), forbidden)
            }
            None => setback.rejection.into(),
        }
    }

    /// Judges what a recovery has made of `exhibit` on `fs`.
    fn judge(
        &self,
        recovered: Result<T, Box<Setback>>,
        fs: &SimFs,
        exhibit: &Exhibit,
        procedure: Procedure,
    ) -> Judgement {
        let recovered = match recovered {
            Ok(recovered) => recovered,
            Err(setback) if procedure == Procedure::Full => return self.judgement_of(*setback),
            Err(_) => return Judgement::default(),
        };
        // A check may change what it likes, so the files are judged before it.
        let standard = &exhibit.standard;
        let by_roles = (procedure == Procedure::Full && standard.has_roles()).then(|| {
            let [crashed, now] = [&exhibit.tree, &fs.tree()]
                .map(|tree| files_of(tree, |path| standard.concerns(path)));
            standard.objection(&crashed, &now, &exhibit.acks)
        });
        let outcome = attempt("check", fs, || (self.steps.check)(recovered, fs));
        if !self.habits.reads_acks.load(Ordering::Relaxed) && fs.acks_were_read() {
            self.habits.reads_acks.store(true, Ordering::Relaxed);
        }
        let class = match outcome {
            Ok(Outcome::Committed) => Some(Class::Committed),
            Ok(Outcome::RolledBack) => Some(Class::RolledBack),
            Ok(Outcome::Accepted) => None,
            Err(setback) => return self.judgement_of(*setback),
        };
        Judgement { class, rejection: by_roles.flatten(), doubt: None }
    }
}

impl<T> Worker for Rig<'_, T> {
    fn examine(
        &mut self,
        exhibit: &Exhibit,
        procedure: Procedure,
        limit: Duration,
    ) -> Result<Judgement, Error> {
        let fs = self.recovering(exhibit, Mode::Plain, limit);
        Ok(self.pulse.during(None, || self.judge(self.recover(&fs), &fs, exhibit, procedure)))
    }

    fn watch_inputs(&mut self, exhibit: &Exhibit, limit: Duration) -> Result<Inputs, Error> {
        self.examine(exhibit, Procedure::CheckDecides, limit)?;
        Ok(Inputs {
            reads_acks: self.habits.reads_acks.load(Ordering::Relaxed),
            ..Inputs::default()
        })
    }

    fn slowest_step(&self) -> Duration {
        self.started.elapsed()
    }

    fn recovered_files(&mut self, exhibit: &Exhibit, limit: Duration) -> Result<Files, Error> {
        let fs = self.recovering(exhibit, Mode::Plain, limit);
        Ok(self.pulse.during(None, || {
            let (recovered, tree) = (self.recover(&fs), fs.tree());
            discard(recovered, &fs);
            files_of(&tree, |path| exhibit.standard.concerns(path))
        }))
    }

    fn rerun(&mut self, start: &Tree, mode: Mode, limit: Duration) -> Result<Performance, Error> {
        Ok(self.perform(start, mode, limit).0)
    }

    fn record_recovery(
        &mut self,
        exhibit: &Exhibit,
        mode: Mode,
        limit: Duration,
    ) -> Result<Recording, Error> {
        let fs = self.recovering(exhibit, mode, limit.saturating_mul(2));
        let (recording, setback) = self.pulse.during(None, || {
            let recovered = self.recover(&fs);
            (fs.recording(), discard(recovered, &fs))
        });
        let remedy = "It had recovered from the same state before. Make it depend only on the filesystem that it is given.";
        setback
            .filter(|setback| setback.refusal.is_none())
            .map_or(Ok(recording), |setback| Err(setback.rejection.into_error(remedy)))
    }

    fn recover_with_fault(
        &mut self,
        exhibit: &Exhibit,
        fault: &Fault,
        limit: Duration,
    ) -> Result<Trial, Error> {
        let mode = Mode::Inject(fault.clone());
        let (faulted, mut fs) = (faulted("recovery", &mode), self.recovering(exhibit, mode, limit));
        Ok(self.pulse.during(faulted, || {
            let mut recovered = self.recover(&fs);
            let mut recording = fs.recording();
            let reported = recovered.as_ref().is_err_and(|setback| !setback.rejection.is_hang());
            if reported {
                fs = fs.restarted(limit);
                recovered = self.recover(&fs);
                recording.trace = fs.recording().trace;
            }
            Trial {
                recording,
                reported,
                judgement: self.judge(recovered, &fs, exhibit, Procedure::Full),
            }
        }))
    }
}
