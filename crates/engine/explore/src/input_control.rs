//! A control on what the check reads. It stops a run whose check depends on data outside the crash
//! state, or on acknowledgements that the workload did not deliver.
//!
//! It runs before any state is explored, because a false FAIL would outrank its could-not-run.

use std::sync::Arc;

use brownout_model::{Change, CrashPoint, Timeline};

use crate::checker::Checker;
use crate::damage::{emptied, garbled};
use crate::{CheckInput, Error, Invariants, ObservedReads, ReporterRef, Status, abbreviated_list};

/// Observes what the recovery and the check read. Returns whether their results can be trusted.
pub(crate) fn check_inputs(
    timeline: &Timeline,
    invariants: &Arc<Invariants>,
    checker: &mut Checker<'_>,
    reporter: ReporterRef<'_>,
) -> Result<bool, Error> {
    let (config, trace) = (checker.config, timeline.trace());
    // A banner that is printed before the first change acknowledges nothing.
    let mut after_change = timeline.ops().skip_while(|&op| !timeline.changes_tree(op));
    let has_acks = after_change.any(|op| matches!(timeline.change(op), Change::Ack { .. }));
    let lacks_acks = !has_acks && config.has_check && !config.integrity_only;
    let has_late_acks = config.acks_are_buffered && config.has_check;
    let may_read_outside = config.changes_outside && (config.has_check || config.has_recovery);
    if !(lacks_acks || has_late_acks || may_read_outside) {
        return Ok(true);
    }
    // Try several states: a check often reads more only if the data is old or needs recovery.
    let (last, middle) = (timeline.tree_at(timeline.end()), CrashPoint(timeline.end().0 / 2));
    let damaged = if may_read_outside { vec![garbled(&last), emptied(&last)] } else { Vec::new() };
    let intact = [last, trace.start.clone(), timeline.tree_at(middle)].map(|tree| (tree, false));
    let mut reads = ObservedReads::default();
    for (tree, is_damaged) in intact.into_iter().chain(damaged.into_iter().map(|tree| (tree, true)))
    {
        let (acks, epoch) = (trace.acks.clone(), timeline.epoch_at(timeline.end()));
        let input = CheckInput { tree, acks, epoch, invariants: Arc::clone(invariants) };
        let timeout = checker.step_timeout;
        let observed = checker.runner()?.observe_reads(&input, timeout.saturating_mul(2))?;
        // Ignore a check that fails on damage: it may read the workload's log only to print it.
        if is_damaged && !observed.accepted {
            continue;
        }
        reads.reads_acks |= observed.reads_acks;
        reads.outside_files.extend(observed.outside_files);
    }
    let (id, message) = if !reads.outside_files.is_empty() {
        let message = format!(
            "the workload changes {} outside the data directory, and the recovery or the check \
             reads it. Crashes are not simulated there, so the results would be wrong. Move it \
             into the data directory",
            abbreviated_list(&reads.outside_files)
        );
        ("control/outside-data", message)
    } else if reads.reads_acks && lacks_acks {
        ("control/acknowledgements", config.advice.missing_acks().to_owned())
    } else if reads.reads_acks && has_late_acks {
        let message = "the check reads the acknowledgements, but the workload buffered them until \
                       its work was done, so no loss could be detected. Have the workload print \
                       directly, and flush after each commit";
        ("control/acknowledgements", message.to_owned())
    } else {
        return Ok(true);
    };
    reporter.report(id, Status::CouldNotRun, message);
    Ok(false)
}
