//! Describes the sequence of faults and crashes that led to a failure.

use brownout_model::{Crash, Durability, OpId, Timeline};

use super::faults;
use crate::Error;
use crate::check_result::Rejection;
use crate::checker::{Checker, ExecutionOracle};
use crate::execution::{CrashState, Execution};
use crate::explain::describe_op;
use crate::reporter::abbreviated_list;

pub(super) const INTACT_BEFORE_RECOVERY: &str =
    "before this recovery began: with no fault or crash, the recovery passes";

/// One line for each run that led to `state`, describing that run's fault and crash.
pub(crate) fn describe_history(state: &CrashState) -> Vec<String> {
    let line = |state: &CrashState| {
        let (execution, crash) = (&state.execution, &state.crash);
        let fired = execution.fault.as_ref().filter(|_| {
            execution.timeline.first_fault().is_some_and(|op| op.after() <= crash.point)
        });
        let fault = fired.map_or(String::new(), |fault| {
            faults::describe_fault(fault, Some(&execution.timeline)) + ", then "
        });
        fault + &describe_crash(&execution.timeline, crash)
    };
    state.crash_chain().into_iter().map(line).collect()
}

fn describe_crash(timeline: &Timeline, crash: &Crash) -> String {
    let Some(last) = crash.point.last_op() else {
        return "the power fails before the first operation".to_owned();
    };
    let mut lost: Vec<OpId> = crash.lost.iter().map(|loss| loss.op).collect();
    lost.dedup();
    let lost = if lost.is_empty() {
        "nothing".to_owned()
    } else {
        format!(
            "all or part of {}",
            abbreviated_list(lost.into_iter().map(|op| describe_op(timeline, op)))
        )
    };
    format!("the power fails after {} and loses {lost}", describe_op(timeline, last))
}

pub(super) fn describe_rejection(rejection: &Rejection) -> String {
    match rejection.step {
        step if rejection.is_hang() => format!("the {step} hangs"),
        "check" => "the check rejects the result".to_owned(),
        "rule" => "the built-in rule rejects the result".to_owned(),
        "roles" => "the result violates the file roles".to_owned(),
        "outcome" => "the outcome is not allowed".to_owned(),
        step => format!("the {step} fails"),
    }
}

/// Describes the last point of `execution`, up to `crash`, at which a power cut does no harm.
///
/// Returns an empty string if an error stops the search, so that the finding is still reported. The
/// next step that runs will meet the same error.
pub(crate) fn describe_last_intact(
    checker: &mut Checker<'_>,
    execution: &Execution,
    crash: &Crash,
) -> String {
    search_last_intact(checker, execution, crash).unwrap_or_default()
}

fn search_last_intact(
    checker: &mut Checker<'_>,
    execution: &Execution,
    crash: &Crash,
) -> Result<String, Error> {
    let (timeline, run) = (
        &execution.timeline,
        if execution.recovers_from.is_some() { "recovery" } else { "workload" },
    );
    let durability = Durability::new(timeline, checker.config.rules);
    let Some(point) = brownout_model::last_safe_point(
        &durability,
        crash,
        &mut ExecutionOracle { checker, execution },
    )?
    else {
        return Ok("never in this run".to_owned());
    };
    if point == timeline.end() {
        return Ok(
            "at the end: the files are still good, and a recovery with no fault or crash passes"
                .to_owned(),
        );
    }
    let harm = describe_op(timeline, OpId(point.0));
    Ok(match point.last_op() {
        Some(op) => {
            format!("after {} of the {run}, until {harm}", describe_op(timeline, op))
        }
        None if execution.recovers_from.is_some() => INTACT_BEFORE_RECOVERY.to_owned(),
        None => format!("at the start of the workload, until {harm}"),
    })
}
