//! Findings as checks.

mod faults;
mod story;

use brownout_model::{Diagnosis, Fault, Finding, Timeline, aftermath, callers, explain};

pub use self::faults::clause as fault_clause;
pub(crate) use self::faults::{fault_call, fault_id};
pub(crate) use self::story::{history, last_intact};
use crate::episode::Wreck;
use crate::outcome::Rejection;
use crate::{Error, Remark, Status, WarningKind};

/// The id of a finding in a crashed recovery, from the one that it would have in the workload.
pub(crate) fn later_id(id: &str, lied_to: bool) -> String {
    format!("recovery/{}{id}", if lied_to { "after-a-lie/" } else { "" })
}

/// One for a single crash of the workload, of which so many `states` were checked here.
pub(crate) fn of_crash(
    timeline: &Timeline,
    finding: &Finding<Rejection>,
    diagnosis: &Diagnosis<Rejection, Error>,
    states: u64,
) -> Remark {
    let explanation = explain(timeline, finding, &diagnosis.findings);
    let mut check = finding.rejection.abridged().annotate(Remark::new(
        &finding.id,
        Status::Fail,
        explanation.headline,
    ));
    check.excerpt = explanation.excerpt;
    // An interrupted search may not have counted them.
    let seen =
        (finding.states > 0).then(|| format!("{} of {states} states", finding.states.min(states)));
    check
        .note("called from", explanation.callers.join("\n"))
        .note("fix", explanation.fix)
        .note("possible on", explanation.possible_on)
        .note("seen in", seen.unwrap_or_default())
}

/// Adds what keeps a compound finding apart: what befell each run, the verdict, and when all was last well.
fn compound(
    check: Remark,
    history: &[String],
    verdict: &str,
    rejection: &Rejection,
    intact: &str,
) -> Remark {
    let (first, later) =
        history.split_first().map_or(("", &[][..]), |(first, later)| (first, later));
    let check = check
        .note("first fault", first)
        .note("recovery fault", later.join("\n"))
        .note("verdict", verdict);
    rejection.abridged().annotate(check).note("last intact", intact)
}

/// One for a crash of a recovery.
pub(crate) fn of_later_crash(
    id: String,
    wreck: &Wreck,
    finding: &Finding<Rejection>,
    diagnosis: &Diagnosis<Rejection, Error>,
    intact: &str,
) -> Remark {
    let explanation = explain(&wreck.episode.timeline, finding, &diagnosis.findings);
    let mut check = Remark::new(id, Status::Fail, format!("in recovery, {}", explanation.headline));
    check.excerpt = explanation.excerpt;
    compound(
        check,
        &history(wreck),
        &story::verdict(&finding.rejection),
        &finding.rejection,
        intact,
    )
    .note("called from", explanation.callers.join("\n"))
    .note("fix", explanation.fix)
    .note("possible on", explanation.possible_on)
}

/// One for a crash of a run that had `fault`.
pub(crate) fn of_fault(
    id: String,
    fault: &Fault,
    wreck: &Wreck,
    finding: &Finding<Rejection>,
    intact: &str,
) -> Remark {
    let (episode, timeline) = (&wreck.episode, &wreck.episode.timeline);
    let (explanation, run) = (
        explain(timeline, finding, &[]),
        if episode.after.is_some() { " in recovery" } else { "" },
    );
    let message =
        format!("when {}{run}, {}", faults::clause(fault, Some(timeline)), explanation.headline);
    let mut check = Remark::new(id, Status::Fail, message);
    check.excerpt = explanation.excerpt;
    let check = compound(
        check,
        &history(wreck),
        &story::verdict(&finding.rejection),
        &finding.rejection,
        intact,
    );
    advised(check, fault, Some(timeline)).note("possible on", explanation.possible_on)
}

fn advised(check: Remark, fault: &Fault, timeline: Option<&Timeline>) -> Remark {
    let callers = timeline.and_then(|timeline| Some(callers(timeline, timeline.fault()?)));
    check
        .note("called from", callers.unwrap_or_default().join("\n"))
        .note("fix", faults::remedy(fault))
}

/// One for a workload that does not end under `fault`.
pub(crate) fn of_hang(id: String, fault: &Fault, hang: &Rejection, setting: &str) -> Remark {
    let message = format!("when {}, the {} hangs", faults::clause(fault, None), hang.step);
    let check = compound(
        Remark::new(id, Status::Fail, message),
        &[faults::sentence(fault, None)],
        "it does not end",
        hang,
        "",
    );
    check.note("fix", format!("give up after a bounded number of tries, and report the error. If it does in the end, raise {setting}"))
}

/// A warning that under `fault` the workload leaves processes that have to be killed.
pub(crate) fn of_lingering(id: String, fault: &Fault) -> Remark {
    Remark::new(
        id,
        Status::Warn(WarningKind::AllowedBehaviour),
        format!(
            "when {}, its server or a process in the background does not stop",
            faults::clause(fault, None)
        ),
    )
}

/// A recovery that was given a fault.
#[derive(Clone, Copy)]
pub(crate) struct Trouble<'a> {
    pub(crate) wreck: &'a Wreck,
    pub(crate) fault: &'a Fault,
    /// What it did, unless that was too much to keep.
    pub(crate) timeline: Option<&'a Timeline>,
    /// Whether it reported the fault, and so was run again without.
    pub(crate) reported: bool,
}

/// One for a recovery that goes wrong under a fault, with no further crash.
pub(crate) fn of_recovery(
    id: String,
    trouble: Trouble<'_>,
    rejection: &Rejection,
    intact: Option<String>,
) -> Remark {
    let Trouble { wreck, fault, timeline, reported } = trouble;
    let (outcome, verdict) = match reported {
        _ if timeline.is_none()
            || (rejection.is_hang() && rejection.step != "check" && !reported) =>
        {
            ("hangs", "it does not end".to_owned())
        }
        true => (
            "fails and leaves damage",
            format!(
                "it reports the error and is run again with no fault, and {}",
                story::verdict(rejection)
            ),
        ),
        false => (
            "reports success on bad data",
            format!("it reports success, and {}", story::verdict(rejection)),
        ),
    };
    let message = format!("when {}, the recovery {outcome}", faults::clause(fault, timeline));
    let mut check = Remark::new(id, Status::Fail, message);
    check.excerpt = timeline.map(aftermath).unwrap_or_default();
    let history = [history(wreck), vec![faults::sentence(fault, timeline)]].concat();
    advised(
        compound(
            check,
            &history,
            &verdict,
            rejection,
            &intact.unwrap_or(story::BEFORE_RECOVERY.to_owned()),
        ),
        fault,
        timeline,
    )
}
