//! Judges one state: lays it out, recovers it, checks it.

use std::time::Duration;

use brownout_base::printable;
use brownout_dirtree::{Ownership, snapshot};
use brownout_explore::{
    Class, Exhibit, Files, Globs, Inputs, Judgement, Manner, Procedure, Rejection, files_of,
};
use brownout_record::{InputWatch, Program, Session, Supervisor};

use super::Worker;
use super::serving::death;
use crate::Error;
use crate::command::{Command, Steps};

/// Writes are noted once finding them takes this long, and longer than the commands do.
const SLOW_SEARCH: Duration = Duration::from_millis(4);

/// How long a server may take to exit after it has dropped the check's connection.
const LAST_BREATH: Duration = Duration::from_millis(20);

/// The commands that are programs of a session, by their positions in it.
#[derive(Clone, Copy, Default)]
pub(super) struct Cast {
    recover: Option<usize>,
    server: Option<usize>,
    check: Option<usize>,
}

fn enlist(programs: &mut Vec<Program>, command: Option<&Command>) -> Option<usize> {
    programs.push(Program::new(&command?.0));
    Some(programs.len() - 1)
}

impl Cast {
    /// Adds the recovery and the server to `programs`.
    pub(super) fn recovery(steps: &Steps, programs: &mut Vec<Program>) -> Self {
        let server = steps.server.as_ref().map(|server| &server.serve);
        Self {
            recover: enlist(programs, steps.recover.as_ref()),
            server: enlist(programs, server),
            check: None,
        }
    }
}

impl Worker<'_> {
    pub(crate) fn try_state(
        &mut self,
        exhibit: &Exhibit,
        procedure: Procedure,
        limit: Duration,
    ) -> Result<Judgement, Error> {
        let steps = &self.scenario.steps;
        if steps.check.is_none() && (!steps.recovers() || procedure == Procedure::CheckAlone) {
            let standard = &exhibit.standard;
            let files = || files_of(&exhibit.tree, |path| standard.concerns(path));
            let files = if standard.has_roles() { files() } else { Files::new() };
            return Ok(match standard.objection(&files, &files, &exhibit.acks) {
                Some(rejection) => rejection.into(),
                None => standard.apply_rule(&exhibit.tree, exhibit.epoch),
            });
        }
        let last_step = self.slowest_step;
        self.stage(exhibit)?;
        let slow = self.mirror.search_time > SLOW_SEARCH.max(last_step);
        self.notes_writes = self.notes_writes.map(|noted| noted || slow);
        let noted = self.notes_writes == Some(true) && procedure == Procedure::Full;
        if procedure == Procedure::CheckAlone || (steps.server.is_none() && !noted) {
            return self.judge(exhibit, None, Cast::default(), procedure, limit);
        }
        let (mut programs, env) = (Vec::new(), self.judging_env());
        let mut cast = Cast::recovery(steps, &mut programs);
        cast.check = enlist(&mut programs, steps.check.as_ref().filter(|_| noted));
        let supervisor = Supervisor::start(self.surroundings(&env), programs, noted)?;
        let judgement = self.judge(exhibit, Some(&supervisor.session), cast, procedure, limit)?;
        if let Some(written) = supervisor.finish()? {
            self.mirror.note_written(written);
        }
        Ok(judgement)
    }

    /// Runs the recovery and the check on `exhibit` under a tracer, to see what they read.
    pub(crate) fn watched_inputs(
        &mut self,
        exhibit: &Exhibit,
        limit: Duration,
    ) -> Result<Inputs, Error> {
        self.stage(exhibit)?;
        let (steps, env, mut programs) = (&self.scenario.steps, self.judging_env(), Vec::new());
        let mut cast = Cast::recovery(steps, &mut programs);
        cast.check = enlist(&mut programs, steps.check.as_ref());
        let acks =
            self.room.join("acks").canonicalize().map_err(|cause| self.site.unusable(cause))?;
        let watched = self.scenario.outside_files.iter().cloned().chain([acks.clone()]);
        let watch = InputWatch::start(self.surroundings(&env), programs, watched)?;
        let judgement =
            self.judge(exhibit, Some(&watch.session), cast, Procedure::CheckDecides, limit)?;
        let mut read = watch.finish()?;
        Ok(Inputs {
            reads_acks: read.remove(&acks),
            accepts: !judgement.objects(),
            outside_files: read
                .iter()
                .map(|path| printable(path.as_os_str().as_encoded_bytes()))
                .collect(),
        })
    }

    pub(crate) fn files(&self, exhibit: &Exhibit) -> Result<Files, Error> {
        Ok(brownout_dirtree::digests(self.mirror.root(), |path| exhibit.standard.concerns(path))?)
    }

    fn judge(
        &mut self,
        exhibit: &Exhibit,
        session: Option<&Session>,
        cast: Cast,
        procedure: Procedure,
        limit: Duration,
    ) -> Result<Judgement, Error> {
        let setback = if procedure == Procedure::CheckAlone {
            None
        } else {
            self.recover(session, cast, limit)?
        };
        match setback.filter(|_| procedure == Procedure::Full) {
            Some(judgement) => self.wind_up(session).map(|()| judgement),
            None => self.check(exhibit, session, cast, procedure, limit),
        }
    }

    /// Ends all that a recovery left running, when no check will follow.
    fn wind_up(&mut self, session: Option<&Session>) -> Result<(), Error> {
        match session {
            Some(session) => self.dismiss(session),
            None => Ok(self.keeper.clear()?),
        }
    }

    /// Runs the recovery and starts the server. If that fails or refuses, so is the state judged.
    pub(super) fn recover(
        &mut self,
        session: Option<&Session>,
        cast: Cast,
        limit: Duration,
    ) -> Result<Option<Judgement>, Error> {
        let steps = &self.scenario.steps;
        let mut failure = None;
        if let Some(recover) = &steps.recover {
            failure = self.step("recovery", recover, session.zip(cast.recover), limit)?;
        }
        let refused =
            steps.recover.is_some() && self.outcome()?.is_some_and(|class| class.is_refusal());
        if let Some((server, part)) = steps
            .server
            .as_ref()
            .zip(session.zip(cast.server))
            .filter(|_| failure.is_none() && !refused)
        {
            failure = self.serve(part, &server.ready, &self.judging_env(), limit)?;
        }
        // A refusal is an orderly exit, with any status, that names its error.
        let orderly = failure.as_ref().is_none_or(|failure| {
            matches!(failure.manner(), Some(Manner::Objected | Manner::Exited))
        });
        let class = if refused || failure.is_some() { self.outcome()? } else { None };
        Ok(match class.filter(|class| class.is_refusal() && orderly) {
            Some(refusal) => Some(self.classified(Some(refusal))?),
            None => failure.map(Into::into),
        })
    }

    fn classified(&self, class: Option<Class>) -> Result<Judgement, Error> {
        let is_allowed = match &class {
            Some(Class::Refused(kind)) => {
                Globs::new(&self.scenario.steps.refusals)?.match_text(kind.as_bytes())
            }
            _ => true,
        };
        Ok(Judgement::classified(class, (!is_allowed).then_some("--allow-refusals")))
    }

    /// Judges a state that has been recovered, and stops its server.
    pub(super) fn check(
        &mut self,
        exhibit: &Exhibit,
        session: Option<&Session>,
        cast: Cast,
        procedure: Procedure,
        limit: Duration,
    ) -> Result<Judgement, Error> {
        let (steps, standard) = (&self.scenario.steps, &exhibit.standard);
        let applies =
            standard.has_roles() && (procedure == Procedure::Full || steps.check.is_none());
        let crashed = if applies {
            files_of(&exhibit.tree, |path| standard.concerns(path))
        } else {
            Files::new()
        };
        let objection = |recovered: &Files| standard.objection(&crashed, recovered, &exhibit.acks);
        // A check may change what it likes, so the files are judged before it if they are at rest.
        let at_rest = steps.recover.is_some() && steps.server.is_none();
        let before = if applies && at_rest { objection(&self.files(exhibit)?) } else { None };
        let mut failure = steps
            .check
            .as_ref()
            .map(|check| self.step("check", check, session.zip(cast.check), limit))
            .transpose()?
            .flatten();
        // A check that fails because the server has died is no more than the messenger.
        if let Some((session, server)) =
            session.zip(cast.server).filter(|_| failure.is_some() && procedure == Procedure::Full)
        {
            let died = death(session, server, LAST_BREATH)?;
            failure = died
                .map(|ending| self.failure("server", ending, session.output(server)))
                .transpose()?
                .or(failure);
            // One that runs as a daemon has no status to be seen.
            if died.is_none() && session.falls_idle(Duration::ZERO)? {
                failure = failure.map(|failure| {
                    Rejection::by(
                        "server",
                        format!("[it had stopped, and the check failed] {}", failure.said),
                    )
                });
            }
        }
        session.map(|session| self.dismiss(session)).transpose()?;
        if let Some(failure) = failure {
            return Ok(failure.into());
        }
        let class = self.outcome()?;
        let mut judgement = self.classified(class)?;
        if applies && !judgement.objects() {
            judgement.rejection = match (at_rest, steps.server.is_some()) {
                (true, _) => before,
                (_, true) => objection(&self.files(exhibit)?),
                // With no recovery, opening the data in the check may be what mends it.
                _ if objection(&crashed).is_some() => objection(&self.files(exhibit)?),
                _ => None,
            };
        }
        if steps.check.is_none() && !judgement.objects() {
            let recovered = snapshot(self.mirror.root(), Ownership::Ours, &mut self.site.spool())?;
            let by_rule = standard.apply_rule(&recovered.tree, exhibit.epoch);
            judgement = Judgement { class: judgement.class, ..by_rule };
        }
        Ok(judgement)
    }
}
