//! Writes the finding for a schedule whose result is rejected with no crash.

use std::collections::BTreeSet;

use brownout_base::{Check, Status};
use brownout_model::{Change, OpId, Timeline, TreePath};

use super::history::describe_rejection;
use crate::Rejection;
use crate::explain::{op_row, order_excerpt};
use crate::invariants::file_digests;

/// The number of operations that the finding shows of each schedule.
const SHOWN_OPS: usize = 8;
/// How many of those come before the first difference.
const COMMON_OPS: usize = 2;

/// The check for the schedule `rejected`, which shows where its order of calls departs from that of
/// the `first` schedule. `setting` names the number of schedules.
pub(crate) fn uncrashed_schedule_check(
    first: &Timeline,
    rejected: &Timeline,
    rejection: &Rejection,
    setting: &str,
) -> Check {
    let message = format!(
        "with no crash, {} when the workload's threads or processes run in another order",
        describe_rejection(rejection)
    );
    let mut check = Check::new("schedules/uncrashed", Status::Fail, message);
    let [ours, theirs] = differing_ops(rejected, first);
    for (title, timeline, ops) in [("rejected", rejected, ours), ("accepted", first, theirs)] {
        check.detail.excerpt.push(format!("       ---- the {title} order ----"));
        check.detail.excerpt.extend(order_excerpt(timeline, &ops));
    }
    let or = format!(
        "if the result depends on the workload's earlier runs, make it independent of them, or set \
         {setting} to 1"
    );
    (rejection.truncated().annotate(check))
        .note("fix", "make the threads or processes wait for each other where the order matters")
        .note("or", or)
}

/// The operations of `one` and of `other` around the first difference in their calls. Harmless
/// differences are common, so this prefers the calls on files that end with different contents.
fn differing_ops(one: &Timeline, other: &Timeline) -> [Vec<OpId>; 2] {
    let [ours, theirs] = [one, other].map(|run| file_digests(&run.final_tree(), |_| true));
    let mut paths: BTreeSet<&TreePath> = ours.keys().chain(theirs.keys()).collect();
    paths.retain(|path| ours.get(*path) != theirs.get(*path));
    let mut lists = [one, other].map(|run| {
        let is_relevant = |&op: &OpId| {
            run.paths(op).any(|path| paths.contains(path))
                || run.subject(op).is_some_and(|inode| paths.contains(run.last_path(inode)))
        };
        run.ops().filter(is_relevant).collect::<Vec<OpId>>()
    });
    if lists.iter().any(Vec::is_empty) {
        lists = [one, other].map(|run| run.ops().collect());
    }
    let is_same = |&(&ours, &theirs): &(&OpId, &OpId)| {
        op_row(one, ours, &[]) == op_row(other, theirs, &[])
            && one.origin(ours).stack == other.origin(theirs).stack
    };
    let has_same_data =
        |&(&ours, &theirs): &(&OpId, &OpId)| match (one.change(ours), other.change(theirs)) {
            (Change::Write { data: ours, .. }, Change::Write { data: theirs, .. }) => {
                ours == theirs
            }
            _ => true,
        };
    let pairs = || lists[0].iter().zip(&lists[1]);
    let mut common = pairs().take_while(is_same).count();
    // The data decides only between equal calls, because it may hold a time or a random number.
    if lists.iter().all(|ops| ops.len() == common) {
        common = pairs().take_while(has_same_data).count();
    }
    let skipped = common.saturating_sub(COMMON_OPS);
    lists.map(|ops| ops.into_iter().skip(skipped).take(SHOWN_OPS).collect())
}
