//! How a compound failure came about, in words.

use brownout_model::{Crash, Durability, OpId, Timeline, mention};

use super::faults;
use crate::Error;
use crate::checking::{Case, Checker};
use crate::episode::{Episode, Wreck};
use crate::outcome::Rejection;
use crate::voice::some_of;

pub(super) const BEFORE_RECOVERY: &str =
    "as the last crash left it: a recovery that nothing disturbs passes";

/// A line for each run that led to `wreck`, with its fault and its crash.
pub(crate) fn history(wreck: &Wreck) -> Vec<String> {
    let line = |wreck: &Wreck| {
        let (episode, crash) = (&wreck.episode, &wreck.crash);
        let fired = episode
            .fault
            .as_ref()
            .filter(|_| episode.timeline.fault().is_some_and(|op| op.after() <= crash.point));
        let fault = fired.map_or(String::new(), |fault| {
            faults::sentence(fault, Some(&episode.timeline)) + ", then "
        });
        fault + &power_cut(&episode.timeline, crash)
    };
    wreck.lineage().into_iter().map(line).collect()
}

fn power_cut(timeline: &Timeline, crash: &Crash) -> String {
    let Some(last) = crash.point.last_op() else {
        return "the power fails before the first operation".to_owned();
    };
    let mut lost: Vec<OpId> = crash.lost.iter().map(|loss| loss.op).collect();
    lost.dedup();
    let lost = if lost.is_empty() {
        "nothing".to_owned()
    } else {
        format!("all or part of {}", some_of(lost.into_iter().map(|op| mention(timeline, op))))
    };
    format!("the power fails after {} and loses {lost}", mention(timeline, last))
}

pub(super) fn verdict(rejection: &Rejection) -> String {
    match rejection.step {
        step if rejection.is_hang() => format!("the {step} hangs"),
        "check" => "the check rejects the result".to_owned(),
        "rule" => "the built-in rule rejects the result".to_owned(),
        "roles" => "the result breaks the files' roles".to_owned(),
        "outcome" => "the outcome is not one that is allowed".to_owned(),
        step => format!("the {step} fails"),
    }
}

/// The last point of `episode`, up to `crash`, at which a power cut is seen to do no harm.
///
/// It is empty if the run stops during the search, so that the finding is still reported. The next
/// step meets the same error.
pub(crate) fn last_intact(checker: &mut Checker<'_>, episode: &Episode, crash: &Crash) -> String {
    search_last_intact(checker, episode, crash).unwrap_or_default()
}

fn search_last_intact(
    checker: &mut Checker<'_>,
    episode: &Episode,
    crash: &Crash,
) -> Result<String, Error> {
    let (timeline, run) =
        (&episode.timeline, if episode.after.is_some() { "recovery" } else { "workload" });
    let durability = Durability::new(timeline, checker.terms.rules);
    let Some(point) =
        brownout_model::last_intact(&durability, crash, &mut Case { checker, episode })?
    else {
        return Ok("never in this run".to_owned());
    };
    if point == timeline.end() {
        return Ok(
            "to the end: the files are still good, and a recovery that nothing disturbs passes"
                .to_owned(),
        );
    }
    let harm = mention(timeline, OpId(point.0));
    Ok(match point.last_op() {
        Some(op) => {
            format!("after {} of the {run}, until {harm}", mention(timeline, op))
        }
        None if episode.after.is_some() => BEFORE_RECOVERY.to_owned(),
        None => format!("at the start of the workload, until {harm}"),
    })
}
