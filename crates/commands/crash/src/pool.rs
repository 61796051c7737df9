//! Connects the user's commands to the explorer: creates the pool of runners, and implements the
//! explorer's `Runner` and `UserAdvice` traits.

use std::num::NonZeroUsize;
use std::time::Duration;

use brownout_explore::{
    self as examine, CheckConfig, CheckInput, CheckMode, CheckResult, FaultedRecovery, FileDigests,
    ObservedReads, Rejection, UserAdvice, WorkerPool, WorkloadRun,
};
use brownout_model::{Fault, FileTree, RecordMode, Timeline};
use brownout_process::ReaperError;
use brownout_record::Recording;
use brownout_report::Run;

use crate::Error;
use crate::command::CheckCommands;
use crate::recording::RecordingCaveat;
use crate::runner::CommandRunner;
use crate::scenario::Scenario;
use crate::workspace::CrashWorkspace;

/// Creates `jobs` runners, or a single one if runners cannot be isolated from each other. `records`
/// says whether any runner will have to record a workload or a recovery.
pub(crate) fn spawn_runners<'a>(
    workspace: &'a CrashWorkspace,
    scenario: &'a Scenario,
    timeline: &Timeline,
    jobs: NonZeroUsize,
    records: bool,
    run: &Run,
) -> Result<WorkerPool<'a>, Error> {
    let has_absolute_links = scenario.has_absolute_links(timeline);
    let single_runner = |reason: Option<String>| {
        reason.filter(|_| jobs.get() > 1).inspect(|reason| {
            run.note("serial", format!("{reason}, so states are checked one at a time"))
        });
        CommandRunner::in_place(workspace, scenario).map(|(runner, _)| vec![runner])
    };
    let mut runners =
        if scenario.commands.check.is_none() && !scenario.commands.has_recovery() && !records {
            single_runner(None)?
        } else if has_absolute_links && records {
            single_runner(Some(
                "a symbolic link contains the data directory's absolute path".to_owned(),
            ))?
        } else {
            match (0..jobs.get())
                .map(|number| CommandRunner::isolated(workspace, scenario, number))
                .collect()
            {
                Err(Error::Reaper(ReaperError::RequestFailed(cause))) => {
                    single_runner(Some(format!("namespaces are not permitted here ({cause})")))?
                }
                runners => runners?,
            }
        };
    runners
        .iter_mut()
        .for_each(|runner| runner.monitors_writes = (!has_absolute_links).then_some(false));
    Ok(runners.into_iter().map(|runner| Box::new(runner) as Box<dyn examine::Runner>).collect())
}

/// Builds the explorer's settings for checking the states of `scenario`. `timeout` limits each
/// command.
pub(crate) fn check_config(scenario: &Scenario, timeout: Option<Duration>) -> CheckConfig<'_> {
    let commands = &scenario.commands;
    CheckConfig {
        rules: scenario.rules,
        roles: &scenario.roles,
        read_counts: scenario.read_counts,
        has_check: commands.check.is_some(),
        has_recovery: commands.has_recovery(),
        // A check command that needs a server would fail on every state if it ran without one.
        check_runs_alone: commands.recover.is_some() && commands.server.is_none(),
        check_needs_recovery: false,
        allowed_refusals: &commands.allowed_refusals,
        integrity_only: false,
        acks_are_buffered: scenario.caveats.iter().any(RecordingCaveat::is_buffering),
        writes_outside: scenario.caveats.iter().any(RecordingCaveat::is_outside_write),
        changes_outside: !scenario.outside_files.is_empty(),
        timeout,
        advice: commands,
    }
}

/// Keeps the parts of `recording` that the explorer needs.
pub(crate) fn to_recorded_run(
    Recording { trace, fault_sites: sightings, fault_hit: firing, .. }: Recording,
) -> examine::RecordedRun {
    examine::RecordedRun { trace, fault_sites: sightings, fault_hit: firing }
}

impl examine::Runner for CommandRunner<'_> {
    fn check(
        &mut self,
        input: &CheckInput,
        mode: CheckMode,
        timeout: Duration,
    ) -> Result<CheckResult, examine::Error> {
        Ok(self.check_state(input, mode, timeout)?)
    }

    /// Checks without the write monitor, because some programs, such as sanitizers, fail under
    /// ptrace.
    fn check_unmonitored(
        &mut self,
        input: &CheckInput,
        timeout: Duration,
    ) -> Result<CheckResult, examine::Error> {
        let monitors = self.monitors_writes.take();
        let result = self.check(input, CheckMode::Full, timeout);
        self.monitors_writes = monitors;
        result
    }

    fn stop_monitoring(&mut self) -> bool {
        self.monitors_writes.take_if(|monitors| *monitors).is_some()
    }

    fn observe_reads(
        &mut self,
        input: &CheckInput,
        timeout: Duration,
    ) -> Result<ObservedReads, examine::Error> {
        Ok(self.trace_reads(input, timeout)?)
    }

    fn slowest_step(&self) -> Duration {
        self.slowest_step
    }

    fn recovered_files(
        &mut self,
        input: &CheckInput,
        timeout: Duration,
    ) -> Result<FileDigests, examine::Error> {
        self.check(input, CheckMode::IgnoreRecoveryFailure, timeout)?;
        Ok(self.file_digests(input)?)
    }

    fn rerun_workload(
        &mut self,
        start: &FileTree,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<WorkloadRun, examine::Error> {
        let WorkloadRun { recording, failure, left_processes: lingered, elapsed } =
            self.record_workload_from(start, mode, timeout)?;
        Ok(WorkloadRun {
            recording: to_recorded_run(recording),
            failure,
            left_processes: lingered,
            elapsed,
        })
    }

    fn record_recovery(
        &mut self,
        input: &CheckInput,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<examine::RecordedRun, examine::Error> {
        Ok(to_recorded_run(self.recorded_recovery(input, mode, timeout)?))
    }

    fn recover_with_fault(
        &mut self,
        input: &CheckInput,
        fault: &Fault,
        timeout: Duration,
    ) -> Result<FaultedRecovery, examine::Error> {
        Ok(self.faulted_recovery(input, fault, timeout)?)
    }
}

impl UserAdvice for CheckCommands {
    fn setting_name(&self, name: &str) -> String {
        format!("--{name}")
    }

    fn uncrashed_failure(&self, rejection: &Rejection) -> String {
        let command = match rejection.step {
            "server" => {
                return "The server must be able to restart on the data that it left, and keep running until brownout stops it."
                    .to_owned();
            }
            "recovery" => self.recover.as_ref(),
            "check" => self.check.as_ref(),
            _ => None,
        };
        match command {
            None => "The built-in rule cannot evaluate the changes that your recovery makes. Add a --check command."
                .to_owned(),
            Some(command) => format!(
                "The command runs in the data directory, with the workload's output in the file $BROWNOUT_ACKS, and must exit 0 on correct data.{}",
                command.path_hint()
            ),
        }
    }

    fn check_cannot_fail(&self) -> &'static str {
        "Make the check read the data, compare it with $BROWNOUT_ACKS, and exit non-zero when the data is wrong"
    }

    fn missing_acks(&self) -> &'static str {
        "the check reads $BROWNOUT_ACKS, and the workload printed nothing after its first change, \
         so no data loss could be detected. Make the workload print a line to stdout, not to stderr, after each commit. If it promises \
         nothing, remove $BROWNOUT_ACKS from the check"
    }

    fn flaky_step(&self) -> &'static str {
        "Make the command depend only on the data directory and $BROWNOUT_ACKS. If parallel copies interfere with each other, use --jobs 1"
    }

    fn unrepeatable_workload(&self) -> &'static str {
        "If the workload reads stdin, record it with --inject so that its input is saved"
    }
}
