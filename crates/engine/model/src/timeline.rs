//! What each operation of a trace changed, and which changes must reach the disk in order.
//!
//! All of this is the same under every model. It is worked out once, in one pass.

mod builder;
mod names;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use crate::crash::{Loss, Part};
use crate::name::TreePath;
use crate::shift::Shift;
use crate::signature::Signature;
use crate::trace::{Atomicity, Change, Origin, Place, Trace};
use crate::tree::{Attrs, InvalidChange, Tree};
use crate::units::{Inode, OpId, PAGE_BYTES, Point, SECTOR_BYTES, Span};

/// Why a trace cannot have happened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("operation {op} does not fit those before it: {cause}")]
pub struct TraceError {
    op: OpId,
    cause: InvalidChange,
}

/// A change to a name, a size or an attribute, which reaches the disk whole or not at all.
///
/// An operation has at most two: its main one, and the old name of a file that changes directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Atom(u32);

impl Atom {
    pub(crate) fn main(op: OpId) -> Self {
        Self(op.0 * 2)
    }

    pub(crate) fn old_name(op: OpId) -> Self {
        Self(op.0 * 2 + 1)
    }

    pub(crate) fn op(self) -> OpId {
        OpId(self.0 / 2)
    }

    pub(crate) fn is_old_name(self) -> bool {
        self.0 % 2 == 1
    }

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A directory entry that an atom changed, and what it held before.
#[derive(Clone, Debug)]
pub(crate) struct Cell {
    pub(crate) atom: Atom,
    pub(crate) place: Place,
    pub(crate) before: Option<Inode>,
    pub(crate) after: Option<Inode>,
}

/// A change to a file's bytes or size.
#[derive(Clone, Debug)]
pub(crate) struct DataEffect {
    pub(crate) inode: Inode,
    /// The bytes that were written. There are none when only the size was set.
    pub(crate) written: Option<Span>,
    /// The stored runs that were overwritten, cut off or collapsed.
    pub(crate) before: Box<[(u64, Bytes)]>,
    pub(crate) old_size: u64,
    pub(crate) new_size: u64,
    /// The ranges in which the filesystem had to allocate, free or move blocks.
    pub(crate) remapped: Box<[Span]>,
    /// How the blocks moved, if the operation is a collapse or an insertion.
    pub(crate) shift: Option<Shift>,
    pub(crate) atomicity: Atomicity,
    /// As much of what a truncation cuts off as the file later grows over. The old bytes can show there.
    pub(crate) regrown: Option<Span>,
    /// Whether the file later grows by a hole.
    pub(crate) precedes_hole: bool,
}

impl DataEffect {
    pub(crate) fn resizes(&self) -> bool {
        self.old_size != self.new_size
    }

    /// Whether reading `span` back after a crash depends on metadata that this operation changed.
    pub(crate) fn changes_metadata_in(&self, span: Span) -> bool {
        let resized =
            Span { start: self.old_size.min(self.new_size), end: self.old_size.max(self.new_size) };
        self.remapped.iter().chain([&resized]).any(|changed| changed.overlap(span).is_some())
    }

    /// Whether the operation is a write that arrives whole or not at all.
    pub(crate) fn is_untorn(&self) -> bool {
        self.written.is_some() && self.atomicity == Atomicity::Untorn
    }

    /// If a crash can stop the file's growth part of the way, the unit in which it grows.
    pub(crate) fn growth_unit(&self) -> Option<u64> {
        match (self.written, self.atomicity) {
            _ if self.new_size <= self.old_size || self.is_untorn() => None,
            (Some(_), _) => Some(SECTOR_BYTES),
            (None, Atomicity::Stepwise) if self.shift.is_none() => Some(PAGE_BYTES),
            (None, _) => None,
        }
    }

    /// For a growing `fallocate`, the first and the last size at which a crash can stop it.
    pub(crate) fn interrupted_sizes(&self) -> impl Iterator<Item = u64> {
        let unit = self.growth_unit().filter(|_| self.written.is_none());
        let sizes = unit.map(|unit| {
            [(self.old_size + 1).next_multiple_of(unit), (self.new_size - 1) / unit * unit]
        });
        sizes.into_iter().flatten().filter(|&size| self.old_size < size && size < self.new_size)
    }

    /// What a truncation cuts off.
    pub(crate) fn truncated(&self) -> Option<Span> {
        Some(Span { start: self.new_size, end: self.old_size })
            .filter(|span| !span.is_empty() && self.shift.is_none())
    }

    /// The bytes that can be lost apart from the size.
    pub(crate) fn at_risk(&self) -> Option<Span> {
        self.written.or(self.regrown)
    }

    /// What a truncation zeroes in the block in which the file now ends. That is written like data, and can arrive first.
    pub(crate) fn cleared(&self) -> Option<Span> {
        self.truncated()?.overlap(Span::at(0, self.new_size.next_multiple_of(PAGE_BYTES)))
    }
}

/// What an operation changed, with all that is needed to undo it.
#[derive(Clone, Debug)]
pub(crate) enum Effect {
    None,
    Names(Box<[Cell]>),
    Attrs {
        inode: Inode,
        before: Arc<Attrs>,
    },
    Data(DataEffect),
    /// For a sync: the atoms that made the names which lead to its inode.
    LedToBy(Box<[Atom]>),
}

/// All that is known of one operation.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) effect: Effect,
    /// The inode that it is about.
    pub(crate) subject: Option<Inode>,
    /// That inode's path when the operation began, or the name that the operation gave it.
    pub(crate) path: TreePath,
    /// Where a rename or exchange led.
    pub(crate) new_path: Option<TreePath>,
    /// How many bytes had been acknowledged once it was done.
    pub(crate) acked: usize,
    /// Equal for operations that the same line of the program probably made.
    pub(crate) pattern: Signature,
    /// As `pattern`, and the callers are the same too.
    pub(crate) site: Signature,
}

/// A trace that is known to be consistent, indexed for building crash states.
#[derive(Debug)]
pub struct Timeline {
    trace: Trace,
    steps: Vec<Step>,
    /// The tree at every `stride`th point.
    checkpoints: Vec<Tree>,
    stride: usize,
    /// `(earlier, later)`, sorted: `later` never reaches the disk without `earlier`.
    forward: Vec<(Atom, Atom)>,
    /// The same pairs as `(later, earlier)`, sorted.
    backward: Vec<(Atom, Atom)>,
    /// By inode, the operations on its bytes and size.
    data_ops: Vec<Vec<OpId>>,
    /// By inode, the last path that it had.
    last_paths: Vec<TreePath>,
    /// By inode, whether it ends with no name.
    unlinked: Vec<bool>,
    /// The first point of each epoch but the first, in order. See [`Self::with_epochs`].
    epochs: Vec<Point>,
    /// For each file that has any, the operations that move its blocks.
    shifts: BTreeMap<Inode, Vec<OpId>>,
}

impl Timeline {
    /// Checks and indexes `trace`.
    pub fn new(trace: Trace) -> Result<Self, TraceError> {
        builder::build(trace)
    }

    /// Divides the trace into epochs, each of which ends with a sync or a removal. Equal trees in
    /// different epochs are then different states.
    ///
    /// A user's check sees only the tree and the acknowledgements, and needs no epochs. The built-in
    /// rule also depends on which data was durable and not yet deleted when the power failed.
    #[must_use]
    pub fn with_epochs(mut self) -> Self {
        let ends_epoch = |&op: &OpId| match self.change(op) {
            Change::Sync { .. } | Change::SyncAll | Change::Unlink { .. } => true,
            Change::Rename { .. } => self.cells(op).first().is_some_and(|to| to.before.is_some()),
            _ => self.data(op).is_some_and(|data| data.new_size < data.old_size),
        };
        self.epochs = self.ops().filter(ends_epoch).map(OpId::after).collect();
        self
    }

    /// The first point of the epoch that holds `point`.
    pub fn epoch_at(&self, point: Point) -> Point {
        let earlier = &self.epochs[..self.epochs.partition_point(|&first| first <= point)];
        earlier.last().copied().unwrap_or(Point(0))
    }

    /// The trace.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The point after the last operation.
    pub fn end(&self) -> Point {
        self.trace.end()
    }

    /// The tree that the program saw at `point`.
    pub fn tree_at(&self, point: Point) -> Tree {
        let point = point.min(self.end()).index();
        let mut tree = self.checkpoints[point / self.stride].clone();
        for op in &self.trace.ops[point - point % self.stride..point] {
            let applied = tree.apply(&op.change);
            debug_assert!(applied.is_ok(), "`new` applied every operation");
        }
        tree
    }

    /// How many bytes had been acknowledged at `point`.
    pub fn acked_at(&self, point: Point) -> usize {
        point.min(self.end()).last_op().map_or(0, |op| self.step(op).acked)
    }

    /// The path that `op` acted on, as it was then.
    pub fn path(&self, op: OpId) -> &TreePath {
        &self.step(op).path
    }

    /// Where `op` led, if it is a rename or an exchange.
    pub fn new_path(&self, op: OpId) -> Option<&TreePath> {
        self.step(op).new_path.as_ref()
    }

    /// Whether `op` changed a name, an attribute, a size or a byte.
    pub fn changes_tree(&self, op: OpId) -> bool {
        matches!(self.step(op).effect, Effect::Names(_) | Effect::Attrs { .. } | Effect::Data(_))
    }

    /// Every operation, in order.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = OpId> + use<> {
        (0..self.end().0).map(OpId)
    }

    /// What `op` did.
    pub fn change(&self, op: OpId) -> &Change {
        &self.trace.ops[op.index()].change
    }

    /// The first injected fault.
    pub fn fault(&self) -> Option<OpId> {
        self.ops().find(|&op| matches!(self.change(op), Change::Fault { .. }))
    }

    /// Equal for timelines whose operations come from the same places in a program, however often.
    pub fn behaviour(&self) -> u64 {
        let sites: BTreeSet<Signature> = self.steps.iter().map(|step| step.site).collect();
        sites.into_iter().fold(Signature::default(), Signature::and).0
    }

    /// The last path that `inode` had: for a temporary file, where it was put in the end.
    pub fn last_path(&self, inode: Inode) -> &TreePath {
        &self.last_paths[inode.index()]
    }

    /// Who did `op`.
    pub fn origin(&self, op: OpId) -> &Origin {
        &self.trace.origins[self.trace.ops[op.index()].origin.0 as usize]
    }

    pub(crate) fn step(&self, op: OpId) -> &Step {
        &self.steps[op.index()]
    }

    pub(crate) fn data(&self, op: OpId) -> Option<&DataEffect> {
        match &self.step(op).effect {
            Effect::Data(data) => Some(data),
            _ => None,
        }
    }

    /// The size that `loss` leaves its file, if it is the loss of one.
    pub(crate) fn size_without(&self, loss: Loss) -> Option<u64> {
        match loss.part {
            Part::Size(size) => Some(size),
            Part::SizeAlone(_) => self.data(loss.op).map(|data| data.old_size),
            _ => None,
        }
    }

    pub(crate) fn cells(&self, op: OpId) -> &[Cell] {
        match &self.step(op).effect {
            Effect::Names(cells) => cells,
            _ => &[],
        }
    }

    pub(crate) fn is_ack(&self, op: OpId) -> bool {
        matches!(self.change(op), Change::Ack { .. })
    }

    pub(crate) fn is_dir(&self, inode: Inode) -> bool {
        // The last checkpoint is the final tree, which has every inode.
        self.checkpoints.last().is_some_and(|tree| tree.is_dir(inode))
    }

    /// Whether `op` changed a name or an attribute, which a journaling filesystem logs in order.
    pub(crate) fn is_logged(&self, op: OpId) -> bool {
        matches!(self.step(op).effect, Effect::Names(_) | Effect::Attrs { .. })
    }

    pub(crate) fn atoms(&self, op: OpId) -> impl Iterator<Item = Atom> + use<> {
        let main = self.is_logged(op) || self.data(op).is_some_and(DataEffect::resizes);
        let old_name = self.cells(op).iter().any(|cell| cell.atom.is_old_name());
        main.then_some(Atom::main(op)).into_iter().chain(old_name.then_some(Atom::old_name(op)))
    }

    /// The `(earlier, later)` pairs from `atom` on, sorted: `later` is never on disk without `earlier`.
    pub(crate) fn order_from(&self, atom: Atom) -> &[(Atom, Atom)] {
        &self.forward[self.forward.partition_point(|pair| pair.0 < atom)..]
    }

    /// The atoms that must be on disk if `atom` is.
    pub(crate) fn prerequisites(&self, atom: Atom) -> impl Iterator<Item = Atom> {
        let first = self.backward.partition_point(|pair| pair.0 < atom);
        self.backward[first..].iter().take_while(move |pair| pair.0 == atom).map(|pair| pair.1)
    }

    pub(crate) fn data_ops(&self, inode: Inode) -> &[OpId] {
        &self.data_ops[inode.index()]
    }

    /// Whether some operation moves the blocks of `inode`. If so, equal offsets in two operations
    /// need not mean the same block, and a write past the size that a crash leaves can still show.
    pub(crate) fn is_shifted(&self, inode: Inode) -> bool {
        self.shifts.contains_key(&inode)
    }

    /// The operations that move the blocks of `inode`, in order.
    pub(crate) fn shifts(&self, inode: Inode) -> &[OpId] {
        self.shifts.get(&inode).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn inode_count(&self) -> usize {
        self.data_ops.len()
    }

    pub(crate) fn ends_unlinked(&self, inode: Inode) -> bool {
        self.unlinked[inode.index()]
    }
}
