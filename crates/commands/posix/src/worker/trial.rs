//! Runs an item in a new directory, and says how that went.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use super::yard::is_for_want_of_room;
use super::{CASES, Worker};
use crate::call::Call;
use crate::cases::control;
use crate::defect::Defect;
use crate::identity::Who;
use crate::model::Model;
use crate::protocol::{Ground, Item, Leave, Sickness, Trial};
use crate::random::Mix;
use crate::session::{Finding, Flow, Session, Step, Stop, Terms, Watch};

/// The most that one run reports which did not end it.
const MOST_SLIGHT: usize = 6;

/// What is needed to look at a trial's files again.
pub(super) struct Kept {
    model: Model,
    steps: Vec<Step>,
}

/// Makes `steps` as far as they still make sense.
fn follow(session: &mut Session<'_>, steps: &[Step]) -> Flow {
    session.begin();
    session.keeps_last_answer = true;
    for Step { call, is_observation, .. } in steps {
        match call {
            Call::Tick { .. } => session.tick(),
            _ if *is_observation => session.look_at(vec![call.clone()]),
            _ if session.model.admits(call) => session.call(call.clone()).map(drop),
            _ => Ok(()),
        }?;
    }
    Ok(())
}

fn play(session: &mut Session<'_>, item: &Item) -> Flow {
    match item {
        Item::Case(index) => (CASES[*index].body)(session),
        Item::Sequence(sequence) => sequence.run(session),
        Item::Control(index) => control::run(session, *index),
        Item::Steps(steps) => follow(session, steps),
    }?;
    if session.watch == Watch::AtEnd { session.observe() } else { Ok(()) }
}

/// Looking after every call finds what is wrong at once, and not looking finds what a look would have put right.
fn watches(item: &Item) -> &'static [Watch] {
    match item {
        Item::Case(index) if CASES[*index].is_run_twice => &[Watch::Always, Watch::AtEnd],
        Item::Sequence(sequence) if sequence.mix == Mix::Names => &[Watch::Always, Watch::AtEnd],
        Item::Case(_) | Item::Sequence(_) => &[Watch::Always],
        Item::Control(_) | Item::Steps(_) => &[Watch::Never],
    }
}

impl Trial {
    /// Adds what `session` has found, which `ended` so.
    fn take_in(&mut self, session: &mut Session<'_>, ended: Flow, ground: &Ground) {
        let mut symptoms: HashSet<String> =
            self.defects.iter().map(|defect| defect.symptom(&ground.me)).collect();
        self.stop = ended.err();
        for Finding { mismatch, steps, is_in_setup, is_by_model, began } in
            std::mem::take(&mut session.findings)
        {
            // A read that is short because the size is wrong is no second defect.
            let is_short_read = mismatch.field == "data" && mismatch.position.is_none();
            let is_echo =
                is_short_read && self.defects.iter().any(|defect| defect.mismatch.field == "size");
            if is_echo || (!mismatch.is_fatal && self.defects.len() >= MOST_SLIGHT) {
                continue;
            }
            let defect = Defect {
                mismatch,
                steps: session.steps[..steps].to_vec(),
                is_in_setup,
                is_by_model,
                began,
            };
            if is_for_want_of_room(defect.last().and_then(|step| step.errno), ground.yard.as_ref())
            {
                self.stop = Some(Stop::Full);
            } else if symptoms.insert(defect.symptom(&ground.me)) || defect.mismatch.is_fatal {
                self.defects.push(defect);
            }
        }
        self.calls += session.steps.len() as u64;
        self.needs.append(&mut session.needs);
        self.last_answer = session.last_answer.take();
    }
}

impl Worker {
    fn terms<'a>(&'a self, ground: &'a Ground) -> Terms<'a> {
        Terms { facts: ground.facts, features: &ground.features, me: &self.me, pulse: &self.pulse }
    }

    pub(super) fn attempt(&mut self, ground: &Ground, item: &Item, leave: Leave) -> Trial {
        let (mut trial, watches) = (Trial::default(), watches(item));
        for (turn, watch) in watches.iter().enumerate() {
            let leave = Leave { passed: leave.passed && turn + 1 == watches.len(), ..leave };
            trial.sickness = self.run_once(ground, item, *watch, leave, &mut trial).err();
            if trial.sickness.is_some() || trial.stop.is_some() {
                break;
            }
        }
        trial.sickness = trial.sickness.or_else(|| self.examine(ground));
        trial
    }

    pub(super) fn run_once(
        &mut self,
        ground: &Ground,
        item: &Item,
        watch: Watch,
        leave: Leave,
        trial: &mut Trial,
    ) -> Result<(), Sickness> {
        let (dir, before) = (self.enter(ground)?, trial.defects.len());
        let unseen = |errno: i32| {
            self.sickness(ground, "stat of a new directory", &io::Error::from_raw_os_error(errno))
        };
        let mut session = Session::new(self.terms(ground), watch).map_err(unseen)?;
        let ended = play(&mut session, item);
        // The model does not follow what these make.
        let is_known =
            !session.steps.iter().any(|step| matches!(step.call, Call::Race(_) | Call::Install(_)));
        let is_kept =
            leave.passed && ended.is_ok() && is_known && session.ok(Call::As(Who::Me)).is_ok();
        trial.take_in(&mut session, ended, ground);
        self.pulse.announce("the closing of its files");
        let (model, steps) = session.end();
        if is_kept {
            self.kept.insert(dir.clone().into(), Kept { model, steps });
        }
        self.dispose(&dir, is_kept || (leave.failed && trial.defects.len() > before), trial);
        Ok(())
    }

    fn dispose(&self, dir: &Path, stays: bool, trial: &mut Trial) {
        if stays {
            trial.left = Some(dir.into());
        } else {
            // What cannot be removed now is reported when the sandbox cannot.
            let _ = self.remove(dir);
        }
    }

    pub(super) fn recheck(&mut self, ground: &Ground, dir: OsString, leave: Leave) -> Trial {
        let mut trial = Trial::default();
        let Some(Kept { model, steps }) = self.kept.remove(&dir) else { return trial };
        let earlier = steps.len() as u64;
        self.pulse.announce("chdir, after the remount");
        let entered = std::env::set_current_dir(&dir)
            .map_err(|error| error.raw_os_error().unwrap_or(libc::EIO));
        let mut session = Session::resume(self.terms(ground), model, steps);
        let ended = session.ok(Call::Remount).and_then(|_| match entered {
            Ok(()) => session.observe(),
            Err(errno) => session.require(
                false,
                "directory",
                "the case's own to be there still",
                crate::answer::errno_name(errno),
            ),
        });
        trial.take_in(&mut session, ended, ground);
        drop(session);
        trial.calls -= earlier;
        self.dispose(dir.as_ref(), leave.failed && !trial.defects.is_empty(), &mut trial);
        trial.sickness = self.examine(ground);
        trial
    }
}
