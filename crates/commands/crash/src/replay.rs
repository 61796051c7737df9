//! `brownout replay` for the findings of `brownout crash`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use brownout_base::{Check, Status};
use brownout_dirtree::DirMirror;
use brownout_explore::{
    CheckInput, CheckMode, Checker, CrashState, DEFAULT_WORKLOAD_TIMEOUT, Invariants,
    MAX_FAULT_RETRIES, RecoveryOutcome, Rejection, Remark, Reproducer, WarningKind, hang_timeout,
    run_controls, run_recovery_with_fault, run_workload_with_fault,
};
use brownout_model::{FileTree, RecordMode, Timeline};
use brownout_report::{Evidence, Run, command_line};

use crate::reporter::{ScenarioReporter, check_of, id_prefix};
use crate::stored::{self, StoredReproducer};
use crate::{Error, ReplayOptions, pool};

/// The labels of notes that describe how a finding arose. A replay copies these unchanged.
const COPIED_NOTES: [&str; 2] = ["first fault", "recovery fault"];

/// Rebuilds the state of each stored finding, and runs the recovery and check commands on it.
pub fn replay(evidence: &Evidence, options: &ReplayOptions, run: &Run) -> Result<(), Error> {
    let mut keep_in = options.keep_in.as_deref();
    evidence.with_findings(options.finding, |evidence, chosen| {
        let chosen: Vec<(&Check, StoredReproducer)> = (chosen.iter())
            .map(|&check| Ok((check, StoredReproducer::read(check, evidence)?)))
            .collect::<Result<_, Error>>()?;
        chosen
            .chunk_by(|a, b| a.1.scenario == b.1.scenario)
            .try_for_each(|chosen| replay_scenario(evidence, chosen, options, keep_in.take(), run))
    })
}

fn replay_scenario(
    evidence: &Evidence,
    chosen: &[(&Check, StoredReproducer)],
    options: &ReplayOptions,
    keep_in: Option<&Path>,
    run: &Run,
) -> Result<(), Error> {
    let (first, name) = (&chosen[0], chosen[0].1.scenario.as_deref());
    let (timeline, mut scenario) = stored::load(evidence, name)?;
    let has_check = options.checking.check.is_some() || scenario.commands.check.is_some();
    let timeline = Arc::new(if has_check { timeline } else { timeline.with_epochs() });
    let rebuild = |stored: &StoredReproducer, invariants: &Arc<Invariants>, rules| {
        stored.rebuild(evidence, &timeline, invariants, rules)
    };
    if let Some(dir) = keep_in {
        let invariants = Arc::new(Invariants::new(&timeline, &scenario.roles)?);
        let input = starting_state(&rebuild(&first.1, &invariants, scenario.rules)?);
        let (tree, acks) = input
            .as_ref()
            .map_or((&timeline.trace().start, &[][..]), |input| (&input.tree, &input.acks));
        let dir = write_state(dir, tree, acks)
            .map_err(|cause| Error::KeepIn { path: dir.to_owned(), cause })?;
        let [data, acks] =
            ["data", "acks"].map(|name| command_line([&*dir.join(name).to_string_lossy()]));
        let number = first.0.finding.unwrap_or(1);
        run.note(
            "kept",
            format!(
                "finding {number}, in its crashed state: cd {data} && export BROWNOUT_ACKS={acks}"
            ),
        );
    }
    let workspace = scenario.recreate_workspace(&timeline, options.checking.scratch.as_deref())?;
    scenario.commands = scenario.commands.with_overrides(
        &options.checking,
        None,
        &timeline.tree_at(timeline.end()),
    );
    if scenario.commands.server.is_some() {
        scenario.allocate_port()?;
    }
    let records = chosen.iter().any(|(_, stored)| stored.injects());
    let runners =
        pool::spawn_runners(&workspace, &scenario, &timeline, NonZeroUsize::MIN, records, run)?;
    let reporter =
        brownout_explore::ReporterRef(&ScenarioReporter { run, prefix: &id_prefix(name) });
    let mut checker =
        Checker::new(runners, pool::check_config(&scenario, options.checking.timeout), reporter);
    // Run the controls first: a broken check command would appear to reproduce every finding.
    let Some(invariants) = run_controls(&timeline, &mut checker, reporter)? else {
        return Ok(());
    };
    for (check, stored) in chosen {
        let reproducer = rebuild(stored, &invariants, scenario.rules)?;
        run.check(match replay_finding(&reproducer, &timeline, &mut checker)? {
            ReplayResult::Fails(rejection) => {
                let notes = check.detail.notes.iter().filter(|(label, _)| COPIED_NOTES.contains(&label.as_str())).cloned().collect();
                let repeated = Remark::new(&check.id, replay_status(check), &check.message);
                check_of(rejection.annotate(Remark { excerpt: check.detail.excerpt.clone(), notes, ..repeated }))
            }
            ReplayResult::Passes => Check::new(&check.id, Status::Pass, format!("this state now passes. The finding was: {}", check.message)),
            ReplayResult::FaultNotHit => {
                let message = format!("the fault never fired, because the program no longer makes that call. Run `crash` again. The finding was: {}", check.message);
                Check::new(&check.id, Status::CouldNotRun, message)
            }
        });
        run.count("states_checked_count", 1);
    }
    Ok(())
}

/// The status to report when the finding `check` fails again. A finding that was only a warning or
/// could-not-run keeps that status.
fn replay_status(check: &Check) -> brownout_explore::Status {
    match check.excused.unwrap_or(check.status) {
        Status::Warn => brownout_explore::Status::Warn(WarningKind::AllowedBehaviour),
        Status::CouldNotRun => brownout_explore::Status::CouldNotRun,
        _ => brownout_explore::Status::Fail,
    }
}

/// The crash state that `reproducer` starts from, or `None` if it involves no crash.
fn starting_state(reproducer: &Reproducer) -> Option<CheckInput> {
    match reproducer {
        Reproducer::Crash(state) | Reproducer::RecoveryFault(state, _) => Some(state.input.clone()),
        Reproducer::CachesRemoved(state) => Some(state.without_caches().0),
        Reproducer::WorkloadHang(_) => None,
    }
}

/// What happened when a finding was replayed.
enum ReplayResult {
    Fails(Rejection),
    Passes,
    FaultNotHit,
}

/// Runs the commands that `reproducer` needs, injecting its fault if it has one.
fn replay_finding(
    reproducer: &Reproducer,
    timeline: &Timeline,
    checker: &mut Checker<'_>,
) -> Result<ReplayResult, Error> {
    let mut outcome_of = |state: Option<&CrashState>| -> Result<Option<RecoveryOutcome>, Error> {
        Ok(state
            .map(|state| checker.check_once(&state.input, CheckMode::Full))
            .transpose()?
            .and_then(|result| result.outcome))
    };
    let (rejection, fired) = match reproducer {
        Reproducer::Crash(state) => {
            let outcome = outcome_of(state.execution.recovers_from.as_deref())?;
            (
                checker
                    .check_once(&state.input, CheckMode::Full)?
                    .rejection_against(outcome.as_ref()),
                true,
            )
        }
        Reproducer::CachesRemoved(state) => {
            let outcome = outcome_of(Some(state))?;
            (
                checker
                    .check_once(&state.without_caches().0, CheckMode::Full)?
                    .strict_rejection_against(outcome.as_ref()),
                true,
            )
        }
        Reproducer::RecoveryFault(state, fault) => {
            let (outcome, timeout) = (outcome_of(Some(state))?, checker.step_timeout);
            let (mut rejection, mut fired) = (None, false);
            for _ in 0..MAX_FAULT_RETRIES {
                if rejection.is_none() {
                    let recovery =
                        run_recovery_with_fault(checker.runner()?, state, fault, timeout)?;
                    fired |= recovery
                        .as_ref()
                        .is_ok_and(|recovery| recovery.recording.fault_hit.is_some());
                    rejection = recovery.map_or_else(Some, |recovery| {
                        recovery.result.rejection_against(outcome.as_ref())
                    });
                }
            }
            (rejection, fired)
        }
        Reproducer::WorkloadHang(fault) => {
            let start = &timeline.trace().start;
            let normal_time = checker
                .runner()?
                .rerun_workload(start, RecordMode::Plain, DEFAULT_WORKLOAD_TIMEOUT)?
                .elapsed;
            let timeout = hang_timeout(normal_time).max(checker.step_timeout);
            match run_workload_with_fault(checker.runner()?, start, fault, timeout, None)? {
                Ok(done) => {
                    (done.failure.filter(Rejection::is_hang), done.recording.fault_hit.is_some())
                }
                Err(over_limit) => (Some(over_limit), true),
            }
        }
    };
    Ok(rejection.map_or(
        if fired { ReplayResult::Passes } else { ReplayResult::FaultNotHit },
        ReplayResult::Fails,
    ))
}

/// Writes a crash state and its acknowledgements to `dir` for `--keep-in`. `dir` must be empty.
fn write_state(dir: &Path, tree: &FileTree, acks: &[u8]) -> io::Result<PathBuf> {
    fs::create_dir_all(dir)?;
    if fs::read_dir(dir)?.next().is_some() {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    let dir = std::path::absolute(dir)?;
    fs::create_dir(dir.join("data"))?;
    DirMirror::new(&dir.join("data")).materialize(tree)?;
    fs::write(dir.join("acks"), acks).map(|()| dir)
}
