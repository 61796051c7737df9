//! Puts the user's commands at the service of an examination.

use std::num::NonZeroUsize;
use std::time::Duration;

use brownout_explore::{
    self as examine, Crew, Exhibit, Files, Inputs, Judgement, Performance, Procedure, Rejection,
    Terms, Trial, Wording,
};
use brownout_model::{Fault, Mode, Timeline, Tree};
use brownout_process::KeeperError;
use brownout_record::Recording;
use brownout_report::Run;

use crate::Error;
use crate::capture::Caveat;
use crate::command::Steps;
use crate::scenario::Scenario;
use crate::site::Site;
use crate::worker::Worker;

/// As many as `jobs` workers, or one if they could not be kept apart. Some `records` a run.
pub(crate) fn hire<'a>(
    site: &'a Site,
    scenario: &'a Scenario,
    timeline: &Timeline,
    jobs: NonZeroUsize,
    records: bool,
    run: &Run,
) -> Result<Crew<'a>, Error> {
    let links_home = scenario.has_links_home(timeline);
    let alone = |why: Option<String>| {
        why.filter(|_| jobs.get() > 1).inspect(|why| {
            run.note("serial", format!("{why}, so states are checked one at a time"))
        });
        Worker::in_place(site, scenario).map(|(worker, _)| vec![worker])
    };
    let mut workers = if scenario.steps.check.is_none() && !scenario.steps.recovers() && !records {
        alone(None)?
    } else if links_home && records {
        alone(Some("a symbolic link holds the data directory's absolute path".to_owned()))?
    } else {
        match (0..jobs.get()).map(|number| Worker::isolated(site, scenario, number)).collect() {
            Err(Error::Keeper(KeeperError::Refused(cause))) => {
                alone(Some(format!("namespaces are refused here ({cause})")))?
            }
            workers => workers?,
        }
    };
    workers.iter_mut().for_each(|worker| worker.notes_writes = (!links_home).then_some(false));
    Ok(workers.into_iter().map(|worker| Box::new(worker) as Box<dyn examine::Worker>).collect())
}

/// How the states of `scenario` are judged, if each step may take as long as `timeout`.
pub(crate) fn terms(scenario: &Scenario, timeout: Option<Duration>) -> Terms<'_> {
    let steps = &scenario.steps;
    Terms {
        rules: scenario.rules,
        roles: &scenario.roles,
        reading: scenario.reading,
        has_check: steps.check.is_some(),
        recovers: steps.recovers(),
        // A check with no server to talk to would fail whatever the state.
        check_runs_alone: steps.recover.is_some() && steps.server.is_none(),
        check_needs_recovery: false,
        refusals: &steps.refusals,
        integrity_only: false,
        acks_are_buffered: scenario.caveats.iter().any(Caveat::is_buffering),
        writes_outside: scenario.caveats.iter().any(Caveat::is_outside_write),
        changes_outside: !scenario.outside_files.is_empty(),
        timeout,
        wording: steps,
    }
}

/// What an examination needs of `recording`.
pub(crate) fn essence(Recording { trace, sightings, firing, .. }: Recording) -> examine::Recording {
    examine::Recording { trace, sightings, firing }
}

impl examine::Worker for Worker<'_> {
    fn examine(
        &mut self,
        exhibit: &Exhibit,
        procedure: Procedure,
        limit: Duration,
    ) -> Result<Judgement, examine::Error> {
        Ok(self.try_state(exhibit, procedure, limit)?)
    }

    /// A sanitizer, for one, fails under a tracer.
    fn examine_plainly(
        &mut self,
        exhibit: &Exhibit,
        limit: Duration,
    ) -> Result<Judgement, examine::Error> {
        let noted = self.notes_writes.take();
        let judgement = self.examine(exhibit, Procedure::Full, limit);
        self.notes_writes = noted;
        judgement
    }

    fn stop_watching(&mut self) -> bool {
        self.notes_writes.take_if(|noted| *noted).is_some()
    }

    fn watch_inputs(
        &mut self,
        exhibit: &Exhibit,
        limit: Duration,
    ) -> Result<Inputs, examine::Error> {
        Ok(self.watched_inputs(exhibit, limit)?)
    }

    fn slowest_step(&self) -> Duration {
        self.slowest_step
    }

    fn recovered_files(
        &mut self,
        exhibit: &Exhibit,
        limit: Duration,
    ) -> Result<Files, examine::Error> {
        self.examine(exhibit, Procedure::CheckDecides, limit)?;
        Ok(self.files(exhibit)?)
    }

    fn rerun(
        &mut self,
        start: &Tree,
        mode: Mode,
        limit: Duration,
    ) -> Result<Performance, examine::Error> {
        let Performance { recording, failure, lingered, elapsed } =
            self.perform_again(start, mode, limit)?;
        Ok(Performance { recording: essence(recording), failure, lingered, elapsed })
    }

    fn record_recovery(
        &mut self,
        exhibit: &Exhibit,
        mode: Mode,
        limit: Duration,
    ) -> Result<examine::Recording, examine::Error> {
        Ok(essence(self.recorded_recovery(exhibit, mode, limit)?))
    }

    fn recover_with_fault(
        &mut self,
        exhibit: &Exhibit,
        fault: &Fault,
        limit: Duration,
    ) -> Result<Trial, examine::Error> {
        Ok(self.faulted_recovery(exhibit, fault, limit)?)
    }
}

impl Wording for Steps {
    fn setting(&self, name: &str) -> String {
        format!("--{name}")
    }

    fn for_uncrashed(&self, rejection: &Rejection) -> String {
        let command = match rejection.step {
            "server" => {
                return "It must start again on the data that it left, and run until it is stopped."
                    .to_owned();
            }
            "recovery" => self.recover.as_ref(),
            "check" => self.check.as_ref(),
            _ => None,
        };
        match command {
            None => "The built-in rule cannot judge what your recovery changes: give a --check."
                .to_owned(),
            Some(command) => format!(
                "It runs in the data directory, finds the workload's output in $BROWNOUT_ACKS, and must exit 0 when all is well.{}",
                command.path_hint()
            ),
        }
    }

    fn for_blind(&self) -> &'static str {
        "Make it read the data, compare that with $BROWNOUT_ACKS, and exit non-zero when it is wrong"
    }

    fn for_missing_acks(&self) -> &'static str {
        "the check reads $BROWNOUT_ACKS, and the workload printed nothing after its first change, \
         so no loss could be seen. Have it print a line to stdout, and not to stderr, after each commit. If it promises \
         nothing, take $BROWNOUT_ACKS out of the check"
    }

    fn for_flaky(&self) -> &'static str {
        "Make it depend only on the data directory and $BROWNOUT_ACKS; if copies of it disturb each other, use --jobs 1"
    }

    fn for_spent(&self) -> &'static str {
        "If it reads stdin, record it with --inject"
    }
}
