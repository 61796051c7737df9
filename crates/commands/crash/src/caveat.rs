//! The limitations that a recording can have, and how each is detected and reported.

use std::collections::BTreeSet;

use brownout_base::{Check, Reporter, Status, WarningKind};
use brownout_model::{OpId, Timeline};
use serde::{Deserialize, Serialize};

/// A way in which a recording can fall short of showing all that the workload does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CaveatKind {
    LeftRunning,
    ServerIgnoresSigterm,
    ReadyTooSoon,
    /// The workload left files outside the data directory.
    OutsideWrites,
    /// The workload created or removed outside files that are gone when it ends.
    TransientOutsideFiles,
    /// The workload used System V objects or message queues, which no recovery finds.
    IpcObjects,
    /// The stacks of a language runtime could not be read.
    NoSourceLines,
    LateAcks,
    BufferedAcks,
    /// Schedules are missing, because the workload cannot or must not run twice.
    FewerSchedules,
    /// A recording under a later schedule failed, and that prevents a pass.
    Unrepeatable,
    /// Some call sites of syncs had no useful hold in any recording.
    UnheldSyncs,
    /// The same, although the default number of recordings was made to hold them. That prevents a
    /// pass.
    TooManySyncSites,
}

impl CaveatKind {
    /// The name in the stored trace, which is also the check's id or the note's label.
    fn name(self) -> &'static str {
        match self {
            Self::LeftRunning => "left-running",
            Self::ServerIgnoresSigterm => "server",
            Self::ReadyTooSoon => "ready-too-soon",
            Self::OutsideWrites => "outside-writes",
            Self::TransientOutsideFiles => "outside",
            Self::IpcObjects => "ipc",
            Self::NoSourceLines => "source lines",
            Self::LateAcks => "late-acknowledgements",
            Self::BufferedAcks => "buffered",
            Self::FewerSchedules => "schedules",
            Self::Unrepeatable => "unrepeatable",
            Self::UnheldSyncs => "unheld",
            Self::TooManySyncSites => "unheld-syncs",
        }
    }
}

/// A limitation of a recording, such as writes outside the data directory. It is stored with the
/// trace, and reported again whenever the trace is explored.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct RecordingCaveat {
    name: String,
    /// Whether the caveat is reported as a check. If not, it is only a note.
    warns: bool,
    text: String,
}

impl RecordingCaveat {
    pub(crate) fn new(kind: CaveatKind, text: &str) -> Self {
        use CaveatKind::{
            LateAcks, LeftRunning, OutsideWrites, ReadyTooSoon, TooManySyncSites, Unrepeatable,
        };
        let warns = matches!(
            kind,
            LeftRunning | ReadyTooSoon | OutsideWrites | LateAcks | Unrepeatable | TooManySyncSites
        );
        Self { name: kind.name().to_owned(), warns, text: text.to_owned() }
    }

    pub(crate) fn is(&self, kind: CaveatKind) -> bool {
        self.name == kind.name()
    }

    pub(crate) fn report(&self, reporter: &Reporter) {
        let id = format!("recording/{}", self.name);
        if !self.warns {
            reporter.note(&self.name, &self.text);
        } else if self.is(CaveatKind::OutsideWrites) || self.is(CaveatKind::LateAcks) {
            // These only warn: a control later tests whether the check command depends on them.
            reporter.check(Check::warning(id, WarningKind::AllowedBehaviour, &self.text));
        } else {
            reporter.simple_check(id, Status::CouldNotRun, &self.text);
        }
    }
}

/// Whether the workload printed everything after its last change, which suggests buffering. A
/// single line that was not relayed through a pipe does not count: one save normally ends so.
pub(crate) fn acks_come_late(timeline: &Timeline, relayed: bool) -> bool {
    let last_change = timeline.ops().rev().find(|&op| timeline.changes_tree(op));
    let lines = timeline.trace().acks.trim_ascii().split(|&byte| byte == b'\n').count();
    (lines > 1 || relayed) && last_change.is_some_and(|op| timeline.acked_at(op.after()) == 0)
}

/// Whether the acknowledgements of several commits arrived in one write or through a pipe. Such
/// lines are recognised by differing only in their digits.
pub(crate) fn acks_are_batched(timeline: &Timeline, relayed: bool) -> bool {
    let acks = &timeline.trace().acks;
    let has_repeats = |text: &[u8]| {
        let mut patterns = BTreeSet::new();
        let mut lines =
            text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        lines.any(|line| {
            !patterns.insert(line.iter().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>())
        })
    };
    let written = |op: OpId| &acks[timeline.acked_at(op.before())..timeline.acked_at(op.after())];
    (relayed && has_repeats(acks)) || timeline.ops().any(|op| has_repeats(written(op)))
}
