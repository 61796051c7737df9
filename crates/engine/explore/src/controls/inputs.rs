//! A control on what the check reads. It stops a run whose check depends on data outside the crash
//! state, or on acknowledgements that the workload did not deliver.
//!
//! This control runs before any state is explored, because a false FAIL would outrank its
//! could-not-run.

use brownout_base::{Status, abbreviated_list, printable};
use brownout_model::{CrashPoint, FileTree};

use super::ControlRunner;
use super::damage::{emptied, garbled};
use crate::acks::{AckLine, lines};
use crate::{CheckInput, CheckKind, ObservedReads, Result, RunnerSpecificMessage};

/// How much of each line of the workload's output a message shows.
const MAX_SHOWN_BYTES: usize = 60;

impl ControlRunner<'_, '_> {
    /// Reports an `--ack` pattern that matches no line. Returns whether the run can go on.
    pub(super) fn filter_matches(&self) -> bool {
        let filter = self.checker.config.ack_filter;
        if filter.is_none() || !AckLine::all(self.timeline, filter).is_empty() {
            return true;
        }
        let quoted = |line: &[u8]| {
            format!("\"{}\"", printable(line[..line.len().min(MAX_SHOWN_BYTES)].trim_ascii()))
        };
        let message = format!(
            "--ack matches no line of the workload's output, so no data loss could be detected. \
             Make it match the line that follows each commit. The workload printed [{}] to stdout",
            abbreviated_list(lines(&self.timeline.trace().acks).map(quoted))
        );
        self.checker.reporter.simple_check(
            "control/acknowledgements",
            Status::CouldNotRun,
            message,
        );
        false
    }

    /// Observes what the recovery and the check read. Returns whether their results can be trusted.
    pub(crate) fn verify_inputs(&mut self) -> Result<bool> {
        let (config, timeline) = (self.checker.config, self.timeline);
        // A banner that is printed before the first change acknowledges nothing.
        let mut after_change = timeline.ops().skip_while(|&op| !timeline.changes_tree(op));
        let has_acks = match config.ack_filter {
            None => after_change.any(|op| timeline.is_ack(op)),
            filter => after_change.next().is_some_and(|first| {
                AckLine::all(timeline, filter).last().is_some_and(|line| line.op > first)
            }),
        };
        // The read command has controls of its own for the acknowledgements.
        let may_read_acks = config.has_check() && !matches!(config.kind, CheckKind::Read(_));
        let lacks_acks = !has_acks && may_read_acks && !config.integrity_only;
        let has_late_acks = config.acks_are_buffered && may_read_acks;
        let may_read_outside =
            config.changes_outside && (config.has_check() || config.has_recovery);
        if !(lacks_acks || has_late_acks || may_read_outside) {
            return Ok(true);
        }
        // Try several states: a check often reads more only if the data is old or needs recovery.
        let middle = timeline.tree_at(CrashPoint(timeline.end().0 / 2));
        // A recovery may read other files after a reboot, so both kinds of start are observed.
        let mut observed = vec![self.observe_reads(self.last.clone(), 0)?];
        for tree in [self.last.clone(), timeline.trace().start.clone(), middle] {
            observed.push(self.observe_reads(tree, 1)?);
        }
        if may_read_outside {
            for tree in [garbled(&self.last), emptied(&self.last)] {
                // Ignore a check that fails on damage: it may read a log only to print it.
                let reads = self.observe_reads(tree, 1)?;
                if reads.accepted {
                    observed.push(reads);
                }
            }
        }
        let reads_acks = observed.iter().any(|reads| reads.reads_acks);
        let outside_files: std::collections::BTreeSet<String> =
            observed.into_iter().flat_map(|reads| reads.outside_files).collect();
        let (id, message) = if !outside_files.is_empty() {
            let message = format!(
                "the workload changes {} outside the data directory, and the recovery or the \
                 check reads it. Crashes are not simulated there, so the results would be wrong. \
                 {}",
                abbreviated_list(&outside_files),
                self.checker.runners[0].outside_remedy(&outside_files)
            );
            ("control/outside-data", message)
        } else if reads_acks && lacks_acks {
            ("control/acknowledgements", self.checker.advise(RunnerSpecificMessage::MissingAcks))
        } else if reads_acks && has_late_acks {
            let message = "the check reads the acknowledgements, but the workload buffered them \
                           until its work was done, so no loss could be detected. Have the \
                           workload print directly, and flush after each commit";
            ("control/acknowledgements", message.to_owned())
        } else {
            return Ok(true);
        };
        self.checker.reporter.simple_check(id, Status::CouldNotRun, message);
        Ok(false)
    }

    fn observe_reads(&mut self, tree: FileTree, reboots: u32) -> Result<ObservedReads> {
        let input = CheckInput { reboots, is_new_boot: reboots > 0, ..self.input(tree) };
        let timeout = self.checker.step_timeout.saturating_mul(2);
        self.checker.runner()?.observe_reads(&input, timeout)
    }
}
