//! Indexes a trace: what each operation changed, and which changes must reach the disk in order.
//!
//! The index is the same under every persistence model, so it is built only once.

mod builder;
mod names;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use crate::crash::{Loss, LostPart};
use crate::devices::{InodeDevices, TraceDevice};
use crate::name::TreePath;
use crate::shift::ExtentShift;
use crate::similarity::SimilarityHash;
use crate::trace::{Atomicity, Change, Dentry, Op, OpOrigin, Trace};
use crate::tree::{Attrs, FileTree, InvalidChange};
use crate::units::{ByteSpan, CrashPoint, Inode, OpId, PAGE_BYTES, SECTOR_BYTES};

/// An operation of a trace is impossible, given the operations before it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("operation {op} is inconsistent with the operations before it: {cause}")]
pub struct TraceError {
    op: OpId,
    cause: InvalidChange,
}

/// A change to a name, a size or an attribute, which is the unit of ordering for metadata.
///
/// An operation has at most two atoms: its main change, and the removal of the old name when a file
/// moves to another directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MetadataAtom(u32);

impl MetadataAtom {
    pub(crate) fn main(op: OpId) -> Self {
        Self(op.0 * 2)
    }

    pub(crate) fn old_name(op: OpId) -> Self {
        Self(op.0 * 2 + 1)
    }

    pub(crate) fn both(op: OpId) -> [Self; 2] {
        [Self::main(op), Self::old_name(op)]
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

/// A change to one directory entry: the inode that it referred to before and after.
#[derive(Clone, Debug)]
pub(crate) struct DentryUpdate {
    pub(crate) atom: MetadataAtom,
    pub(crate) dentry: Dentry,
    pub(crate) before: Option<Inode>,
    pub(crate) after: Option<Inode>,
}

/// A change to a file's bytes or size.
#[derive(Clone, Debug)]
pub struct DataEffect {
    /// The file that changed.
    pub inode: Inode,
    /// The range that was written. `None` if only the size or the layout changed.
    pub written: Option<ByteSpan>,
    /// The old fragments that were overwritten, truncated or collapsed away, with their offsets.
    pub(crate) old_fragments: Box<[(u64, Bytes)]>,
    /// The size before the operation.
    pub old_size: u64,
    /// The size after the operation.
    pub new_size: u64,
    /// The ranges in which the filesystem had to allocate, free or move blocks.
    pub(crate) remapped: Box<[ByteSpan]>,
    /// How the blocks moved, if the operation is a collapse or an insertion.
    pub(crate) shift: Option<ExtentShift>,
    pub(crate) atomicity: Atomicity,
    /// The part of a truncated range that the file later grows over. Old bytes can reappear there.
    pub(crate) regrown: Option<ByteSpan>,
    /// Whether the file later grows by a hole.
    pub(crate) precedes_hole: bool,
}

impl DataEffect {
    /// Whether the operation changed the file's size.
    pub fn resizes(&self) -> bool {
        self.old_size != self.new_size
    }

    /// Whether the operation made the file shorter.
    pub fn shrinks(&self) -> bool {
        self.new_size < self.old_size
    }

    /// Whether reading `span` back after a crash depends on metadata that this operation changed.
    pub(crate) fn changes_metadata_in(&self, span: ByteSpan) -> bool {
        let (old, new) = (self.old_size, self.new_size);
        let resized = ByteSpan { start: old.min(new), end: old.max(new) };
        self.remapped.iter().chain([&resized]).any(|changed| changed.overlap(span).is_some())
    }

    /// Whether the operation is a write that persists entirely or not at all (`RWF_ATOMIC`).
    pub(crate) fn is_untorn(&self) -> bool {
        self.written.is_some() && self.atomicity == Atomicity::Untorn
    }

    /// The step by which the file grows, if a crash can stop its growth partway.
    pub(crate) fn growth_unit(&self) -> Option<u64> {
        match (self.written, self.atomicity) {
            _ if self.new_size <= self.old_size || self.is_untorn() => None,
            (Some(_), _) => Some(SECTOR_BYTES),
            (None, Atomicity::Stepwise) if self.shift.is_none() => Some(PAGE_BYTES),
            (None, _) => None,
        }
    }

    /// For a growing `fallocate`, the smallest and largest sizes at which a crash can stop it.
    pub(crate) fn interrupted_sizes(&self) -> impl Iterator<Item = u64> {
        let unit = self.growth_unit().filter(|_| self.written.is_none());
        let sizes = unit.map(|unit| {
            [(self.old_size + 1).next_multiple_of(unit), (self.new_size - 1) / unit * unit]
        });
        sizes.into_iter().flatten().filter(|&size| self.old_size < size && size < self.new_size)
    }

    /// The range that the operation cuts off, if it is a truncation.
    pub(crate) fn truncated(&self) -> Option<ByteSpan> {
        Some(ByteSpan { start: self.new_size, end: self.old_size })
            .filter(|span| !span.is_empty() && self.shift.is_none())
    }

    /// The range of bytes that can be lost independently of the file's size.
    pub(crate) fn losable_bytes(&self) -> Option<ByteSpan> {
        self.written.or(self.regrown)
    }

    /// The range that a truncation zeroes in the file's new last block. The zeros are written like
    /// data, and can reach the disk before the new size.
    pub(crate) fn zeroed_tail(&self) -> Option<ByteSpan> {
        self.truncated()?.overlap(ByteSpan::at(0, self.new_size.next_multiple_of(PAGE_BYTES)))
    }
}

/// What an operation changed, with everything that is needed to undo it.
#[derive(Clone, Debug)]
pub(crate) enum OpEffect {
    None,
    Dentries(Box<[DentryUpdate]>),
    Attrs {
        inode: Inode,
        before: Arc<Attrs>,
    },
    Data(DataEffect),
    /// For a sync: the changes that created the paths to its inode, which Btrfs also persists.
    SyncedPaths(Box<[MetadataAtom]>),
}

/// The facts that a [`Timeline`] derives about one operation.
#[derive(Clone, Debug)]
pub(crate) struct OpInfo {
    pub(crate) effect: OpEffect,
    /// The inode that the operation acts on.
    pub(crate) subject: Option<Inode>,
    /// That inode's path when the operation began, or the name that the operation gave it.
    pub(crate) path: TreePath,
    /// The destination of a rename or an exchange.
    pub(crate) new_path: Option<TreePath>,
    /// How many bytes had been acknowledged when the operation finished.
    pub(crate) acked: usize,
    /// Equal for operations that probably come from the same line of the program.
    pub(crate) line_key: SimilarityHash,
    /// Equal for operations that have the same `line_key` and also the same callers.
    pub(crate) stack_key: SimilarityHash,
}

/// A validated trace, indexed for building crash states.
#[derive(Debug)]
pub struct Timeline {
    trace: Trace,
    infos: Vec<OpInfo>,
    /// The tree at every `stride`th point.
    checkpoints: Vec<FileTree>,
    stride: usize,
    /// Sorted `(earlier, later)` pairs: `later` never reaches the disk without `earlier`.
    order: Vec<(MetadataAtom, MetadataAtom)>,
    /// The same pairs as `(later, earlier)`, sorted.
    reverse_order: Vec<(MetadataAtom, MetadataAtom)>,
    /// For each inode, the operations that change its bytes or size.
    data_ops: Vec<Vec<OpId>>,
    /// For each inode, the last path that it had.
    last_paths: Vec<TreePath>,
    /// For each inode, whether it has no name at the end of the trace.
    unlinked: Vec<bool>,
    /// The points at which a new epoch starts, in order. See [`Self::with_epochs`].
    epochs: Vec<CrashPoint>,
    /// The collapses and insertions of each file that has any.
    shifts: BTreeMap<Inode, Vec<OpId>>,
    devices: InodeDevices,
}

impl Timeline {
    /// Validates and indexes `trace`.
    pub fn new(trace: Trace) -> Result<Self, TraceError> {
        builder::build(trace)
    }

    /// Divides the trace into *epochs*, each of which ends with a sync or with the deletion of
    /// data. Equal trees in different epochs then count as different states.
    ///
    /// A check command sees only the tree and the acknowledgements, so it needs no epochs. The
    /// built-in rule also depends on which data was durable and not yet deleted at the crash.
    #[must_use]
    pub fn with_epochs(mut self) -> Self {
        let ends_epoch = |&op: &OpId| match self.change(op) {
            Change::Sync { .. } | Change::SyncAll | Change::Unlink { .. } => true,
            Change::Rename { .. } => self.replacing_inode(op).is_some(),
            _ => self.data(op).is_some_and(DataEffect::shrinks),
        };
        self.epochs = self.ops().filter(ends_epoch).map(OpId::after).collect();
        self
    }

    /// Gives this timeline the epochs that `killed` had up to `kill`. The recovery that follows a
    /// kill promises nothing, so it stays in the last of them.
    #[must_use]
    pub fn with_epochs_of(mut self, killed: &Self, kill: CrashPoint) -> Self {
        self.epochs = killed.epochs.iter().copied().filter(|&first| first <= kill).collect();
        self
    }

    /// The timeline of `trace`, which differs from this one's only in the order of adjacent writes.
    pub(crate) fn with_reordered_writes(&self, trace: Trace) -> Option<Self> {
        Some(Self { epochs: self.epochs.clone(), ..Self::new(trace).ok()? })
    }

    /// The first point of the epoch that contains `point`.
    pub fn epoch_at(&self, point: CrashPoint) -> CrashPoint {
        let earlier = &self.epochs[..self.epochs.partition_point(|&first| first <= point)];
        earlier.last().copied().unwrap_or(CrashPoint(0))
    }

    /// The underlying trace.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The point after the last operation.
    pub fn end(&self) -> CrashPoint {
        self.trace.end()
    }

    /// The tree that the program saw at `point`.
    pub fn tree_at(&self, point: CrashPoint) -> FileTree {
        let point = point.min(self.end()).index();
        let mut tree = self.checkpoints[point / self.stride].clone();
        for op in &self.trace.ops[point - point % self.stride..point] {
            let applied = tree.apply(&op.change);
            debug_assert!(applied.is_ok(), "`new` applied every operation");
        }
        tree
    }

    /// How many bytes had been acknowledged at `point`.
    pub fn acked_at(&self, point: CrashPoint) -> usize {
        point.min(self.end()).last_op().map_or(0, |op| self.info(op).acked)
    }

    /// The path that `op` acted on, as of that operation.
    pub fn path(&self, op: OpId) -> &TreePath {
        &self.info(op).path
    }

    /// The destination of `op`, if it is a rename or an exchange.
    pub fn new_path(&self, op: OpId) -> Option<&TreePath> {
        self.info(op).new_path.as_ref()
    }

    /// The path that `op` acted on, and then its destination if it has one.
    pub fn paths(&self, op: OpId) -> impl Iterator<Item = &TreePath> {
        [self.path(op)].into_iter().chain(self.new_path(op))
    }

    /// The inode that `op` acted on.
    pub fn subject(&self, op: OpId) -> Option<Inode> {
        self.info(op).subject
    }

    /// The path of `inode` right after `op`, which changed the inode or one of its entries.
    pub fn path_after(&self, op: OpId, inode: Inode) -> TreePath {
        let path = self.path(op);
        match self.dentry_updates(op) {
            [] => path.clone(),
            [first, ..] if first.dentry.dir == inode => self.new_path(op).unwrap_or(path).parent(),
            _ => path.parent(),
        }
    }

    /// The tree that the program left at the end of the trace.
    pub fn final_tree(&self) -> FileTree {
        self.tree_at(self.end())
    }

    /// Whether any operation changed the tree.
    pub fn has_changes(&self) -> bool {
        self.ops().any(|op| self.changes_tree(op))
    }

    /// Whether `op` changed a name, an attribute, a size or a byte.
    pub fn changes_tree(&self, op: OpId) -> bool {
        self.is_logged(op) || self.data(op).is_some()
    }

    /// Every operation, in order.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = OpId> + use<> {
        (0..self.end().0).map(OpId)
    }

    /// What `op` did.
    pub fn change(&self, op: OpId) -> &Change {
        &self.trace.ops[op.index()].change
    }

    /// Whether `op` is a sync that began before the last operation before `point`, and that has not
    /// returned by `point`.
    pub fn is_running_sync(&self, op: OpId, point: CrashPoint) -> bool {
        self.is_sync(op) && self.trace.ops[op.index()].began < point && point <= op.before()
    }

    /// The first operation that is an injected fault.
    pub fn first_fault(&self) -> Option<OpId> {
        self.ops().find(|&op| matches!(self.change(op), Change::Fault { .. }))
    }

    /// A hash of the set of call sites in the trace. It ignores how often each was used.
    pub fn call_sites_hash(&self) -> u64 {
        self.call_sites_hash_from(OpId(0))
    }

    /// Like [`Self::call_sites_hash`], for only the operations from `first` on.
    pub fn call_sites_hash_from(&self, first: OpId) -> u64 {
        let sites: BTreeSet<SimilarityHash> =
            self.infos.iter().skip(first.index()).map(|info| info.stack_key).collect();
        sites.into_iter().fold(SimilarityHash::default(), SimilarityHash::combine).0
    }

    /// The last path that `inode` had. For a temporary file, this is its final name.
    pub fn last_path(&self, inode: Inode) -> &TreePath {
        &self.last_paths[inode.index()]
    }

    /// The process and stack that made `op`.
    pub fn origin(&self, op: OpId) -> &OpOrigin {
        &self.trace.origins[self.trace.ops[op.index()].origin.0 as usize]
    }

    pub(crate) fn info(&self, op: OpId) -> &OpInfo {
        &self.infos[op.index()]
    }

    /// How `op` changed a file's bytes or size, if it did.
    pub fn data(&self, op: OpId) -> Option<&DataEffect> {
        if let OpEffect::Data(data) = &self.info(op).effect { Some(data) } else { None }
    }

    /// The [range that `op` zeroes](DataEffect::zeroed_tail), if it is a truncation.
    pub(crate) fn zeroed_tail(&self, op: OpId) -> Option<ByteSpan> {
        self.data(op)?.zeroed_tail()
    }

    /// The size that `loss` leaves its file with, if it is the loss of a size change.
    pub(crate) fn size_after_loss(&self, loss: Loss) -> Option<u64> {
        match loss.part {
            LostPart::Size(size) => Some(size),
            LostPart::SizeAfterZeroing(_) => self.data(loss.op).map(|data| data.old_size),
            _ => None,
        }
    }

    /// The inode that `op` moved, if `op` is a rename that replaced another inode.
    pub(crate) fn replacing_inode(&self, op: OpId) -> Option<Inode> {
        match (self.change(op), self.dentry_updates(op)) {
            (Change::Rename { .. }, [to, ..]) if to.before.is_some() => to.after,
            _ => None,
        }
    }

    pub(crate) fn dentry_updates(&self, op: OpId) -> &[DentryUpdate] {
        if let OpEffect::Dentries(updates) = &self.info(op).effect { updates } else { &[] }
    }

    /// Whether `op` is an acknowledgement.
    pub fn is_ack(&self, op: OpId) -> bool {
        matches!(self.change(op), Change::Ack { .. })
    }

    /// Whether `op` is one instruction's store to a mapping.
    pub fn is_store(&self, op: OpId) -> bool {
        self.trace.ops.get(op.index()).is_some_and(|op| op.atomicity == Atomicity::Store)
    }

    /// Whether the operations on both sides of `point` are stores.
    pub(crate) fn is_between_stores(&self, point: CrashPoint) -> bool {
        point.last_op().is_some_and(|op| self.is_store(op)) && self.is_store(OpId(point.0))
    }

    /// The point at which the unbroken series of writes that starts with `first` ends.
    pub(crate) fn end_of_writes(&self, first: OpId) -> CrashPoint {
        let is_write = |op: &&Op| matches!(op.change, Change::Write { .. });
        CrashPoint(
            first.0 + self.trace.ops[first.index()..].iter().take_while(is_write).count() as u32,
        )
    }

    /// Whether `op` is a successful sync.
    pub(crate) fn is_sync(&self, op: OpId) -> bool {
        matches!(self.change(op), Change::Sync { .. } | Change::SyncAll)
    }

    /// Whether `inode` is a directory.
    pub fn is_dir(&self, inode: Inode) -> bool {
        // The last checkpoint is the final tree, which has every inode.
        self.checkpoints.last().is_some_and(|tree| tree.is_dir(inode))
    }

    /// Whether `op` changed a name or an attribute, which a journaling filesystem logs in order.
    pub(crate) fn is_logged(&self, op: OpId) -> bool {
        matches!(self.info(op).effect, OpEffect::Dentries(_) | OpEffect::Attrs { .. })
    }

    /// The device that `inode` is on.
    pub fn device(&self, inode: Inode) -> TraceDevice {
        self.devices.of(inode)
    }

    /// The device whose log has `op`, if a journaling filesystem logs it.
    pub(crate) fn log_of(&self, op: OpId) -> Option<TraceDevice> {
        Some(self.device(self.subject(op).filter(|_| self.is_logged(op))?))
    }

    pub(crate) fn atoms(&self, op: OpId) -> impl Iterator<Item = MetadataAtom> + use<> {
        let main = self.is_logged(op) || self.data(op).is_some_and(DataEffect::resizes);
        let old_name = self.dentry_updates(op).iter().any(|update| update.atom.is_old_name());
        let main = main.then_some(MetadataAtom::main(op));
        main.into_iter().chain(old_name.then_some(MetadataAtom::old_name(op)))
    }

    /// The sorted `(earlier, later)` ordering constraints whose `earlier` is `atom` or after it.
    pub(crate) fn order_from(&self, atom: MetadataAtom) -> &[(MetadataAtom, MetadataAtom)] {
        &self.order[self.order.partition_point(|pair| pair.0 < atom)..]
    }

    /// The atoms that must be on disk if `atom` is.
    pub(crate) fn prerequisites(&self, atom: MetadataAtom) -> impl Iterator<Item = MetadataAtom> {
        let first = self.reverse_order.partition_point(|pair| pair.0 < atom);
        self.reverse_order[first..].iter().take_while(move |pair| pair.0 == atom).map(|pair| pair.1)
    }

    pub(crate) fn data_ops(&self, inode: Inode) -> &[OpId] {
        &self.data_ops[inode.index()]
    }

    /// The operations before `point` that change the bytes or size of `inode`.
    pub(crate) fn data_ops_before(&self, inode: Inode, point: CrashPoint) -> &[OpId] {
        let ops = self.data_ops(inode);
        &ops[..ops.partition_point(|op| op.after() <= point)]
    }

    /// Whether any operation moves the blocks of `inode`. If so, equal offsets in two operations
    /// may be different blocks, and a write past the crashed size may still be visible.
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
