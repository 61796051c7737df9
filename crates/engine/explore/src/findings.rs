//! Turns diagnosed failures into the findings that the report shows.

mod faults;
mod history;

use brownout_model::{Diagnosis, Fault, Finding, Timeline};

pub use self::faults::fault_clause;
pub(crate) use self::faults::{describe_target, fault_id};
pub(crate) use self::history::{describe_history, describe_last_intact};
use crate::check_result::Rejection;
use crate::execution::CrashState;
use crate::explain::{callers, explain, fault_excerpt};
use crate::{Error, Remark, Status, WarningKind};

/// The id of a finding in a recovery, given the `id` that it would have in the workload.
pub(crate) fn recovery_id(id: &str, after_lying_sync: bool) -> String {
    format!("recovery/{}{id}", if after_lying_sync { "after-a-lie/" } else { "" })
}

/// The finding for a single crash of the workload. `states` is the number of states checked.
pub(crate) fn crash_finding(
    timeline: &Timeline,
    finding: &Finding<Rejection>,
    diagnosis: &Diagnosis<Rejection, Error>,
    states: u64,
) -> Remark {
    let explanation = explain(timeline, finding, &diagnosis.findings);
    let mut check = finding.rejection.truncated().annotate(Remark::new(
        &finding.id,
        Status::Fail,
        explanation.headline,
    ));
    check.excerpt = explanation.excerpt;
    // An interrupted search may not have counted the failing states.
    let seen =
        (finding.states > 0).then(|| format!("{} of {states} states", finding.states.min(states)));
    check
        .note("called from", explanation.callers.join("\n"))
        .note("fix", explanation.fix_text)
        .note("possible on", explanation.possible_on)
        .note("seen in", seen.unwrap_or_default())
}

/// Adds the notes of a finding with several causes: what happened to each run, what then failed,
/// and the last point at which the data was intact.
fn add_history(
    check: Remark,
    history: &[String],
    consequence: &str,
    rejection: &Rejection,
    intact: &str,
) -> Remark {
    let (first, later) =
        history.split_first().map_or(("", &[][..]), |(first, later)| (first, later));
    let check = check
        .note("first fault", first)
        .note("recovery fault", later.join("\n"))
        .note("verdict", consequence);
    rejection.truncated().annotate(check).note("last intact", intact)
}

/// The finding for a crash during a recovery.
pub(crate) fn recovery_crash_finding(
    id: String,
    state: &CrashState,
    finding: &Finding<Rejection>,
    diagnosis: &Diagnosis<Rejection, Error>,
    intact: &str,
) -> Remark {
    let explanation = explain(&state.execution.timeline, finding, &diagnosis.findings);
    let mut check = Remark::new(id, Status::Fail, format!("in recovery, {}", explanation.headline));
    check.excerpt = explanation.excerpt;
    add_history(
        check,
        &describe_history(state),
        &history::describe_rejection(&finding.rejection),
        &finding.rejection,
        intact,
    )
    .note("called from", explanation.callers.join("\n"))
    .note("fix", explanation.fix_text)
    .note("possible on", explanation.possible_on)
}

/// The finding for a crash of a run into which `fault` was injected.
pub(crate) fn fault_finding(
    id: String,
    fault: &Fault,
    state: &CrashState,
    finding: &Finding<Rejection>,
    intact: &str,
) -> Remark {
    let (execution, timeline) = (&state.execution, &state.execution.timeline);
    let (explanation, run) = (
        explain(timeline, finding, &[]),
        if execution.recovers_from.is_some() { " in recovery" } else { "" },
    );
    let message = format!(
        "when {}{run}, {}",
        faults::fault_clause(fault, Some(timeline)),
        explanation.headline
    );
    let mut check = Remark::new(id, Status::Fail, message);
    check.excerpt = explanation.excerpt;
    let check = add_history(
        check,
        &describe_history(state),
        &history::describe_rejection(&finding.rejection),
        &finding.rejection,
        intact,
    );
    add_fault_advice(check, fault, Some(timeline)).note("possible on", explanation.possible_on)
}

fn add_fault_advice(check: Remark, fault: &Fault, timeline: Option<&Timeline>) -> Remark {
    let callers = timeline.and_then(|timeline| Some(callers(timeline, timeline.first_fault()?)));
    check
        .note("called from", callers.unwrap_or_default().join("\n"))
        .note("fix", faults::fault_remedy(fault))
}

/// The finding for a workload that hangs under `fault`. `setting` names the workload's timeout.
pub(crate) fn hang_finding(id: String, fault: &Fault, hang: &Rejection, setting: &str) -> Remark {
    let message = format!("when {}, the {} hangs", faults::fault_clause(fault, None), hang.step);
    let check = add_history(
        Remark::new(id, Status::Fail, message),
        &[faults::describe_fault(fault, None)],
        "it never finishes",
        hang,
        "",
    );
    let fix = format!(
        "give up after a bounded number of retries, and report the error. If the program is only \
         slow, raise {setting}"
    );
    check.note("fix", fix)
}

/// A warning that under `fault` the workload leaves processes that have to be killed.
pub(crate) fn leftover_process_warning(id: String, fault: &Fault) -> Remark {
    Remark::new(
        id,
        Status::Warn(WarningKind::AllowedBehaviour),
        format!(
            "when {}, the workload's server or a background process does not stop",
            faults::fault_clause(fault, None)
        ),
    )
}

/// What a finding needs to know about a recovery into which a fault was injected.
#[derive(Clone, Copy)]
pub(crate) struct RecoveryFaultInfo<'a> {
    pub(crate) state: &'a CrashState,
    pub(crate) fault: &'a Fault,
    /// The recovery's operations. `None` if it exceeded the recorder's limits.
    pub(crate) timeline: Option<&'a Timeline>,
    /// Whether the recovery reported the fault, and so was run again with no fault.
    pub(crate) reported: bool,
}

/// The finding for a recovery that goes wrong under a fault, with no further crash.
pub(crate) fn recovery_fault_finding(
    id: String,
    info: RecoveryFaultInfo<'_>,
    rejection: &Rejection,
    intact: Option<String>,
) -> Remark {
    let RecoveryFaultInfo { state, fault, timeline, reported } = info;
    let (summary, consequence) = match reported {
        _ if timeline.is_none()
            || (rejection.is_hang() && rejection.step != "check" && !reported) =>
        {
            ("hangs", "it never finishes".to_owned())
        }
        true => (
            "fails and leaves damage",
            format!(
                "it reports the error and is run again with no fault, and {}",
                history::describe_rejection(rejection)
            ),
        ),
        false => (
            "reports success on bad data",
            format!("it reports success, and {}", history::describe_rejection(rejection)),
        ),
    };
    let message = format!("when {}, the recovery {summary}", faults::fault_clause(fault, timeline));
    let mut check = Remark::new(id, Status::Fail, message);
    check.excerpt = timeline.map(fault_excerpt).unwrap_or_default();
    let history = [describe_history(state), vec![faults::describe_fault(fault, timeline)]].concat();
    add_fault_advice(
        add_history(
            check,
            &history,
            &consequence,
            rejection,
            &intact.unwrap_or(history::INTACT_BEFORE_RECOVERY.to_owned()),
        ),
        fault,
        timeline,
    )
}
