//! Describes the sequence of faults and crashes that led to a failure.

use brownout_model::{Crash, DurabilityPoints, OpId, Timeline, last_safe_point, losses_by_op};

use super::faults::describe_fault;
use super::restarts::describe_kill;
use crate::checker::CheckerOracle;
use crate::explain::describe_op;
use crate::{Checker, CrashKind, CrashState, CrashTestStep, RecordedExecution, Rejection};

pub(crate) const INTACT_BEFORE_RECOVERY: &str =
    "before this recovery began: with no fault or crash, the recovery passes";

/// One line for each run that led to `state`, describing that run's fault and crash.
pub(crate) fn describe_history(state: &CrashState) -> Vec<String> {
    let chain = state.crash_chain();
    let line = |index: usize| {
        let CrashState { execution, kind, crash, .. } = chain[index];
        let next_run = chain.get(index + 1).map(|next| &*next.execution.timeline);
        let timeline = &*execution.timeline;
        let end = match kind {
            CrashKind::PowerCut => describe_crash(timeline, crash),
            CrashKind::Kill => describe_kill(timeline, crash, next_run),
        };
        match (&execution.fault, timeline.first_fault()) {
            (Some(fault), Some(op)) if op.after() <= crash.point => {
                format!("{}, then {end}", describe_fault(fault, Some(timeline)))
            }
            _ => end,
        }
    };
    (0..chain.len()).map(line).collect()
}

pub(super) fn describe_crash(timeline: &Timeline, crash: &Crash) -> String {
    let Some(last) = crash.point.last_op() else {
        return "the power fails before the first operation".to_owned();
    };
    let ops: Vec<OpId> = losses_by_op(&crash.lost).map(|losses| losses[0].op).collect();
    let describe = |op: OpId| describe_op(timeline, op);
    let lost = match ops[..] {
        [] => String::new(),
        [only] => describe(only),
        [first, second] => format!("{} and {}", describe(first), describe(second)),
        [first, .., last] => {
            format!("{} operations, from {} to operation {last}", ops.len(), describe(first))
        }
    };
    let amount = if lost.is_empty() { "nothing" } else { "all or part of " };
    format!("the power fails after {} and loses {amount}{lost}", describe_op(timeline, last))
}

pub(super) fn describe_rejection(rejection: &Rejection) -> String {
    match rejection.step {
        step if rejection.is_hang() => format!("the {step} hangs"),
        CrashTestStep::Check => "the check rejects the result".to_owned(),
        _ if rejection.difference.is_some() => "the read command prints the wrong data".to_owned(),
        CrashTestStep::Rule => "the built-in rule rejects the result".to_owned(),
        CrashTestStep::Roles => "the result violates the file roles".to_owned(),
        CrashTestStep::Outcome => "the outcome is not allowed".to_owned(),
        step => format!("the {step} fails"),
    }
}

/// Describes the last point of `execution`, up to `crash`, at which a power cut does no harm.
///
/// Returns an empty string if an error stops the search, so that the finding is still reported. The
/// next step that runs will meet the same error.
pub(crate) fn describe_last_intact(
    checker: &mut Checker<'_>,
    execution: &RecordedExecution,
    crash: &Crash,
) -> String {
    let timeline = &execution.timeline;
    let durability = DurabilityPoints::new(timeline, checker.config.rules);
    let mut oracle = CheckerOracle { checker, execution };
    let point = match last_safe_point(&durability, crash, &mut oracle) {
        Ok(Some(point)) => point,
        Ok(None) => return "never in this run".to_owned(),
        Err(_) => return String::new(),
    };
    if point == timeline.end() {
        return "at the end: the files are still good, and a recovery with no fault or crash passes"
            .to_owned();
    }
    let harm = describe_op(timeline, OpId(point.0));
    let is_recovery =
        execution.recovers_from.is_some() || timeline.restart_between(OpId(0), point).is_some();
    let run = if is_recovery { "recovery" } else { "workload" };
    match point.last_op() {
        Some(op) if timeline.is_restart(op) => INTACT_BEFORE_RECOVERY.to_owned(),
        Some(op) => format!("after {} of the {run}, until {harm}", describe_op(timeline, op)),
        None if is_recovery => INTACT_BEFORE_RECOVERY.to_owned(),
        None => format!("at the start of the workload, until {harm}"),
    }
}
