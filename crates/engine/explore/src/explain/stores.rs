//! Writes the report text for a finding whose cause is the order of stores to a mapping.

use brownout_base::pluralize;
use brownout_model::{FixResult, OpId, StoreMove, Timeline};

use super::lines::lines_around;
use super::table::describe_op;
use super::{noun_phrase, tell_apart, test_result};

/// The headline for a state that is rejected from the store `first` until the operation `last`.
pub(super) fn headline(timeline: &Timeline, first: OpId, last: OpId) -> String {
    let [first_phrase, last_phrase] =
        [first, last].map(|op| match timeline.data(op).and_then(|data| data.written) {
            Some(span) => format!("{} [{:?}]", noun_phrase(timeline, op), span.range()),
            None => noun_phrase(timeline, op),
        });
    let [first, last] = tell_apart([(first_phrase, first), (last_phrase, last)]);
    format!("unsafe order of stores: a crash between {first} and {last} leaves a bad state")
}

/// The proposal to move `store`, and the `result` of testing it. `None` if the move failed the test.
pub(super) fn fix_text(
    timeline: &Timeline,
    store: OpId,
    proposal: StoreMove,
    result: FixResult,
) -> Option<String> {
    let StoreMove { after, repeats, needs_sync } = proposal;
    let mut change = match lines_around(timeline, store, after) {
        Some((from, Some(to))) => {
            format!("move {} at {from} after {to}", noun_phrase(timeline, store))
        }
        _ => format!("move {} after operation {after}", describe_op(timeline, store)),
    };
    if needs_sync {
        change += ", with an msync between them";
    }
    if repeats > 0 {
        change += &format!(", and likewise {}", pluralize(repeats, "similar store"));
    }
    Some(format!("{change} ({})", test_result(timeline, result, "with that")?))
}
