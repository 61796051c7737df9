//! When each change stops being at risk, under one filesystem's rules.
//!
//! `docs/models.md` states the rules; [`syncs`] applies them.

mod syncs;

use std::collections::HashMap;
use std::fmt;

use rangemap::RangeSet;

use crate::crash::{Loss, Part};
use crate::timeline::{Atom, Timeline};
use crate::units::{Inode, OpId, Point, Span};

/// Which states a power loss may leave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Model {
    /// What a portable program may rely on. It allows every state that the others do.
    #[default]
    Posix,
    /// ext4 with `data=ordered`.
    Ext4,
    /// XFS.
    Xfs,
    /// Btrfs.
    Btrfs,
}

impl Model {
    /// Every model, the loosest first.
    pub const ALL: [Self; 4] = [Self::Posix, Self::Ext4, Self::Xfs, Self::Btrfs];

    /// The name that users give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Posix => "posix",
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::Btrfs => "btrfs",
        }
    }

    /// Whether names and attributes persist as a prefix of one log.
    pub(crate) fn has_log(self) -> bool {
        matches!(self, Self::Ext4 | Self::Xfs)
    }
}

impl fmt::Display for Model {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

/// A model and its options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// The filesystem.
    pub model: Model,
    /// Whether appended sectors that never arrived hold garbage instead of zeros.
    pub stale_garbage: bool,
}

impl From<Model> for Rules {
    fn from(model: Model) -> Self {
        Self { model, stale_garbage: false }
    }
}

/// An `fsync` that the program did not make, imagined right after an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AddedSync {
    pub(crate) after: OpId,
    pub(crate) inode: Inode,
}

/// Operations are skipped in blocks of this many when all of a block is durable.
const BLOCK: usize = 64;

/// For each change of a timeline, the first point at which no crash can lose it.
#[derive(Clone, Debug)]
pub struct Durability<'a> {
    timeline: &'a Timeline,
    rules: Rules,
    /// By atom.
    atoms: Vec<Point>,
    /// By operation, for all of the bytes that it wrote.
    bytes: Vec<Point>,
    /// Parts of a write that are durable before the rest.
    early_bytes: HashMap<OpId, Vec<(Point, Span)>>,
    /// How much of an append's size is durable before the rest.
    early_sizes: HashMap<OpId, Vec<(Point, u64)>>,
    /// By block of operations, the point at which all of them are durable.
    blocks: Vec<Point>,
    added: Vec<AddedSync>,
    /// The syncs that found nothing at risk.
    pub(crate) idle_syncs: Vec<OpId>,
}

impl<'a> Durability<'a> {
    /// Applies `rules` to `timeline`.
    pub fn new(timeline: &'a Timeline, rules: Rules) -> Self {
        Self::with_syncs(timeline, rules, Vec::new())
    }

    /// As if the program had also made the `added` syncs. Operations keep their numbers.
    pub(crate) fn with_syncs(
        timeline: &'a Timeline,
        rules: Rules,
        mut added: Vec<AddedSync>,
    ) -> Self {
        added.sort_unstable();
        added.dedup();
        let count = timeline.end().index();
        let mut this = Self {
            timeline,
            rules,
            atoms: vec![Point(0); count * 2],
            bytes: vec![Point(0); count],
            early_bytes: HashMap::new(),
            early_sizes: HashMap::new(),
            blocks: vec![Point(0); count.div_ceil(BLOCK)],
            added,
            idle_syncs: Vec::new(),
        };
        syncs::apply(&mut this);
        for op in timeline.ops() {
            this.blocks[op.index() / BLOCK] =
                this.blocks[op.index() / BLOCK].max(this.durable_from(op));
        }
        this
    }

    /// The timeline.
    pub fn timeline(&self) -> &'a Timeline {
        self.timeline
    }

    /// The rules.
    pub fn rules(&self) -> Rules {
        self.rules
    }

    /// Everything that a crash at `point` could lose, in order.
    pub fn pending(&self, point: Point) -> Vec<Loss> {
        let point = point.min(self.timeline.end());
        let mut losses = Vec::new();
        let blocks = self.blocks[..point.index().div_ceil(BLOCK)].iter().enumerate();
        for (block, _) in blocks.filter(|(_, durable)| **durable > point) {
            for index in block * BLOCK..((block + 1) * BLOCK).min(point.index()) {
                self.pending_of(OpId(index as u32), point, &mut losses);
            }
        }
        losses
    }

    /// Appends what a crash at `point` could lose of `op`.
    pub(crate) fn pending_of(&self, op: OpId, point: Point, losses: &mut Vec<Loss>) {
        if self.durable_from(op) <= point {
            return;
        }
        self.pending_bytes(op, Span::ALL, point, losses);
        losses.extend(
            [Atom::main(op), Atom::old_name(op)]
                .into_iter()
                .filter_map(|atom| self.loss_of(atom, point)),
        );
    }

    /// Appends the parts of `span` that `op` wrote and that are not durable at `point`.
    pub(crate) fn pending_bytes(&self, op: OpId, span: Span, point: Point, losses: &mut Vec<Loss>) {
        let Some(data) = self.timeline.data(op) else { return };
        let Some(at_risk) = data.at_risk().filter(|_| self.bytes[op.index()] > point) else {
            return;
        };
        let Some(asked) = at_risk.overlap(span) else { return };
        let written = if data.is_untorn() { at_risk } else { asked };
        let loss = |span: Span| Loss { op, part: Part::Bytes(span) };
        let Some(early) = self.early_bytes.get(&op) else { return losses.push(loss(written)) };
        let durable: RangeSet<u64> =
            early.iter().filter(|(from, _)| *from <= point).map(|(_, span)| span.range()).collect();
        losses.extend(durable.gaps(&written.range()).map(|gap| loss(gap.into())));
    }

    /// The loss of as much of `atom` as is not durable at `point`.
    pub(crate) fn loss_of(&self, atom: Atom, point: Point) -> Option<Loss> {
        let op = atom.op();
        if op.after() > point || self.atoms[atom.index()] <= point {
            return None;
        }
        let part = match self.timeline.data(op) {
            Some(data) => {
                let floors = self
                    .early_sizes
                    .get(&op)
                    .into_iter()
                    .flatten()
                    .filter(|(from, _)| *from <= point);
                Part::Size(floors.map(|(_, size)| *size).max().unwrap_or(data.old_size))
            }
            None if atom.is_old_name() => Part::OldName,
            None => Part::Whole,
        };
        Some(Loss { op, part })
    }

    /// The first point at which none of `op` can be lost.
    pub fn durable_from(&self, op: OpId) -> Point {
        self.bytes[op.index()]
            .max(self.atoms[Atom::main(op).index()])
            .max(self.atoms[Atom::old_name(op).index()])
    }

    /// Whether a later point cannot show every state that `point` can: what comes next is a sync,
    /// an acknowledgement or the end.
    pub(crate) fn is_peak(&self, point: Point) -> bool {
        let synced = |op: OpId| self.added.binary_search_by_key(&op, |sync| sync.after).is_ok();
        let next = OpId(point.0);
        point == self.timeline.end()
            || self.durable_from(next) <= next.after()
            || point.last_op().is_some_and(synced)
    }
}
