//! Applies each sync of a timeline to the changes that are pending, in one pass.
//!
//! Under every model:
//!
//! - `fsync` of a file makes its bytes, size and attributes durable, but not its name.
//! - `fdatasync` of a file makes its bytes and size durable.
//! - A range sync (`msync`, or a write with `O_SYNC` or `O_DSYNC`) makes that range durable, along
//!   with the size changes and block moves that are needed to read it.
//! - A sync of a directory makes its entries durable, but not their contents or its own name.
//! - `sync` makes everything durable, and `syncfs` everything on one device. `sync_file_range`
//!   makes nothing durable.
//! - A failed sync marks its pages clean. Later syncs skip them until they are written again. Once
//!   they are evicted, their writes are lost in every state, and so are no longer pending.
//!
//! The filesystem models add these rules:
//!
//! - ext4 and XFS keep changes to names and attributes in one log for each device. `fsync` commits
//!   the log up to the inode's last change. `fdatasync` commits it up to the last change that is
//!   needed to read the data, and a range sync counts only such changes inside its range.
//! - On ext4, a sync of a directory commits the whole log.
//! - On Btrfs, a sync also persists the inode's names, and the names of new directories above them.
//! - XFS and Btrfs ignore the syncs that inode flags request for directory entries and truncations.
//! - If a truncated file grows again, the old bytes can reappear until a sync. ext4 never shows
//!   them, and XFS shows only those in the last block. Under `posix` and Btrfs, the old bytes in
//!   the last block can survive a sync as well, if the file then grows by a hole.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use super::{DurabilityPoints, PersistenceModel};
use crate::devices::TraceDevice;
use crate::timeline::{DataEffect, MetadataAtom, OpEffect, Timeline};
use crate::trace::{Change, SyncScope};
use crate::units::{ByteSpan, CrashPoint, Inode, OpId, PAGE_BYTES, SECTOR_BYTES};

/// The changes to one inode that are not yet durable.
#[derive(Clone, Default)]
struct DirtyInode {
    bytes: Vec<(OpId, ByteSpan)>,
    /// Bytes that a failed sync marked clean. Later syncs skip them until their page is rewritten.
    dropped: Vec<(OpId, ByteSpan)>,
    /// Truncated bytes in the last block, which are not zeroed until the file grows over them.
    unzeroed: Vec<(OpId, ByteSpan)>,
    /// Bytes whose blocks have since moved to other offsets. The kernel writes them back before it
    /// moves them, so any sync of the file covers them.
    moved: Vec<(OpId, ByteSpan)>,
    sizes: Vec<MetadataAtom>,
    attrs: Vec<MetadataAtom>,
    entries: Vec<MetadataAtom>,
    /// Each change to the inode, and whether its metadata is needed to read the file's data.
    changes: Vec<(OpId, bool)>,
}

/// When a sync began and when it completed.
#[derive(Clone, Copy)]
struct SyncWindow {
    /// The sync covers the operations that had ended by this point.
    began: CrashPoint,
    /// The covered operations are durable from this point.
    done: CrashPoint,
    /// Whether the program first waits for the asynchronous operations that it has started.
    waits: bool,
}

/// Walks a timeline in order, and records in `durability` when each change becomes durable.
struct SyncPass<'a, 'b> {
    durability: &'b mut DurabilityPoints<'a>,
    timeline: &'a Timeline,
    dirty: Vec<DirtyInode>,
    /// The inodes that have changed since the last `sync` or `syncfs`.
    touched: Vec<Inode>,
    /// For each partly durable write, how many of its bytes are still pending.
    pending_len: HashMap<OpId, u64>,
    /// Each device's log is committed up to this point.
    log_committed: [CrashPoint; TraceDevice::COUNT],
    /// Whether the current operation has made anything durable.
    made_durable: bool,
}

/// Fills in the point at which each change of the timeline becomes durable.
pub(super) fn apply(durability: &mut DurabilityPoints<'_>) {
    let end = durability.timeline.end();
    let mut pass = walk(durability, end);
    pass.persist_prerequisites();
    pass.ignore_deleted_files();
}

/// The writes whose pages are dropped at `point`, if the sync `failing` then fails too. This
/// overwrites the results in `scratch`.
pub(super) fn dropped_writes(
    mut scratch: DurabilityPoints<'_>,
    point: CrashPoint,
    failing: Option<Change>,
) -> PendingWrites {
    let mut pass = walk(&mut scratch, point);
    if let Some(Change::FailedSync { inode, span }) = failing {
        pass.drop_pages(inode, span, SyncWindow { began: point, done: point, waits: false });
    }
    pass.dirty.into_iter().flat_map(|dirty| dirty.dropped).collect()
}

/// Applies the operations before `end`.
fn walk<'a, 'b>(durability: &'b mut DurabilityPoints<'a>, end: CrashPoint) -> SyncPass<'a, 'b> {
    let timeline = durability.timeline;
    let model = durability.rules.model;
    let mut added = durability.added_syncs.clone().into_iter().peekable();
    let dirty = vec![DirtyInode::default(); timeline.inode_count()];
    let mut pass = SyncPass {
        durability,
        timeline,
        dirty,
        touched: Vec::new(),
        pending_len: HashMap::new(),
        log_committed: [CrashPoint(0); TraceDevice::COUNT],
        made_durable: false,
    };
    for op in timeline.ops().take(end.index()) {
        pass.mark_pending(op);
        pass.made_durable = false;
        let began = timeline.trace().ops[op.index()].began;
        let sync = SyncWindow { began, done: op.after(), waits: false };
        match timeline.change(op) {
            Change::Sync { scope: SyncScope::InodeFlag, .. }
                if matches!(model, PersistenceModel::Xfs | PersistenceModel::Btrfs) => {}
            Change::Sync { inode, scope: SyncScope::Filesystem } => {
                pass.sync_all(Some(timeline.device(*inode)), sync)
            }
            Change::Sync { inode, scope } => {
                pass.sync_inode(*inode, *scope, sync);
                if let OpEffect::SyncedPaths(atoms) = &timeline.info(op).effect
                    && model == PersistenceModel::Btrfs
                {
                    pass.persist_atoms(&mut atoms.to_vec(), sync);
                }
            }
            Change::SyncAll => pass.sync_all(None, sync),
            Change::FailedSync { inode, span } => pass.drop_pages(*inode, *span, sync),
            _ => {}
        }
        if !pass.made_durable && timeline.is_sync(op) {
            pass.durability.redundant_syncs.push(op);
        }
        while let Some(sync) = added.next_if(|sync| sync.after == op) {
            if timeline.is_restart(op) {
                let DirtyInode { bytes, dropped, .. } = &mut pass.dirty[sync.inode.index()];
                bytes.append(dropped);
            }
            // The power can still fail between the operation and the added sync, so the first safe
            // point is one later.
            let window = SyncWindow { began: op.after(), done: CrashPoint(op.0 + 2), waits: true };
            pass.sync_inode(sync.inode, SyncScope::Full, window);
        }
    }
    pass
}

impl SyncPass<'_, '_> {
    fn covers(&self, sync: SyncWindow, op: OpId) -> bool {
        let ended =
            if sync.waits { op.after() } else { self.timeline.trace().ops[op.index()].ended };
        ended <= sync.began
    }

    /// Records that `op` changed `inode`, and returns the inode's pending changes.
    fn mark_changed(&mut self, inode: Inode, op: OpId, needed_to_read: bool) -> &mut DirtyInode {
        if self.touched.last() != Some(&inode) {
            self.touched.push(inode);
        }
        let dirty = &mut self.dirty[inode.index()];
        dirty.changes.push((op, needed_to_read));
        dirty
    }

    /// Marks everything that `op` changed as pending.
    fn mark_pending(&mut self, op: OpId) {
        let timeline = self.timeline;
        for atom in timeline.atoms(op) {
            self.durability.atom_durable[atom.index()] = CrashPoint::NEVER;
        }
        match &timeline.info(op).effect {
            OpEffect::Dentries(updates) => {
                let creates = matches!(timeline.change(op), Change::Create { .. });
                for update in updates {
                    self.mark_changed(update.dentry.dir, op, true).entries.push(update.atom);
                    for inode in update.before.into_iter().chain(update.after) {
                        self.mark_changed(inode, op, creates);
                    }
                }
            }
            OpEffect::Attrs { inode, .. } => {
                self.mark_changed(*inode, op, false).attrs.push(MetadataAtom::main(op))
            }
            OpEffect::Data(DataEffect { inode, written: Some(span), .. })
                if timeline.is_eviction(op) =>
            {
                let dropped = &mut self.dirty[inode.index()].dropped;
                for (write, part) in extract_writes(dropped, *span, |_| true) {
                    self.persist_bytes(write, part, op.after());
                }
            }
            OpEffect::Data(data) => {
                let dirty =
                    self.mark_changed(data.inode, op, data.changes_metadata_in(ByteSpan::ALL));
                if data.resizes() {
                    dirty.sizes.push(MetadataAtom::main(op));
                }
                let grown_over =
                    dirty.unzeroed.extract_if(.., |(_, span)| span.start < data.new_size);
                dirty.bytes.extend(grown_over);
                if let Some(shift) = data.shift {
                    let moved = extract_writes(&mut dirty.bytes, shift.affected(), |_| true);
                    dirty.moved.extend(moved);
                    dirty.moved.append(&mut dirty.unzeroed);
                    // The moved pages leave the page cache, so a rewrite cannot dirty them again.
                    extract_writes(&mut dirty.dropped, shift.affected(), |_| true);
                } else if let Some(span) = data.regrown {
                    self.mark_regrowth_pending(op, data, span);
                } else if let Some(span) = data.written {
                    let pages = span.widened(PAGE_BYTES);
                    dirty.bytes.extend(extract_writes(&mut dirty.dropped, pages, |_| true));
                    dirty.bytes.push((op, span));
                    self.durability.bytes_durable[op.index()] = CrashPoint::NEVER;
                }
            }
            OpEffect::None | OpEffect::SyncedPaths(_) => {}
        }
    }

    /// Marks as pending the zeroing of `span`, which the truncation `op` cut off and which the file
    /// later grows over.
    fn mark_regrowth_pending(&mut self, op: OpId, data: &DataEffect, span: ByteSpan) {
        let model = self.durability.rules.model;
        let in_block = data.zeroed_tail().and_then(|cleared| cleared.overlap(span));
        let beyond = Some(ByteSpan { start: in_block.map_or(span.start, |part| part.end), ..span })
            .filter(|part| !part.is_empty());
        if model == PersistenceModel::Ext4 || (model == PersistenceModel::Xfs && in_block.is_none())
        {
            return;
        }
        self.durability.bytes_durable[op.index()] = CrashPoint::NEVER;
        let dirty = &mut self.dirty[data.inode.index()];
        // Btrfs zeroes the last block only when the file grows. The delay is visible only if it
        // grows by a hole.
        let is_late = model != PersistenceModel::Xfs && data.precedes_hole;
        match in_block {
            Some(part) if is_late => dirty.unzeroed.push((op, part)),
            Some(part) => dirty.bytes.push((op, part)),
            None => {}
        }
        match beyond {
            Some(part) if model == PersistenceModel::Xfs => {
                self.persist_bytes(op, part, CrashPoint(0))
            }
            Some(part) => dirty.bytes.push((op, part)),
            None => {}
        }
    }

    /// Applies one successful sync of `inode`.
    fn sync_inode(&mut self, inode: Inode, scope: SyncScope, sync: SyncWindow) {
        let mut dirty = take(&mut self.dirty[inode.index()]);
        let span = if let SyncScope::Range(span) = scope { span } else { ByteSpan::ALL };
        if scope != SyncScope::InodeFlag {
            self.persist_writes(&mut dirty.bytes, span.widened(SECTOR_BYTES), sync);
            self.persist_writes(&mut dirty.moved, ByteSpan::ALL, sync);
        }
        if let SyncScope::Range(span) = scope {
            self.persist_shifts_for(span, &mut dirty.sizes, sync);
            self.persist_size_for(span, &mut dirty.sizes, sync);
        } else {
            self.persist_atoms(&mut dirty.sizes, sync);
        }
        self.persist_atoms(&mut dirty.entries, sync);
        if scope == SyncScope::Full {
            self.persist_atoms(&mut dirty.attrs, sync);
        }
        // Contents that were already durable commit no log.
        let model = self.durability.rules.model;
        let device = self.timeline.device(inode);
        let commits_log = model.has_log() && scope != SyncScope::AlreadyDurable;
        if commits_log && model == PersistenceModel::Ext4 && self.timeline.is_dir(inode) {
            self.commit_log(device, sync.began, sync.done);
        } else if commits_log {
            // A change outside the synced range may still be a delayed allocation. That is in no
            // transaction yet, so it cannot force a log commit.
            let in_range =
                |op: OpId| self.timeline.data(op).is_none_or(|data| data.changes_metadata_in(span));
            let matters = |&(op, needed_to_read): &(OpId, bool)| {
                (scope == SyncScope::Full || (needed_to_read && in_range(op)))
                    && self.covers(sync, op)
            };
            if let Some(last) = dirty.changes.iter().rposition(matters) {
                self.commit_log(device, dirty.changes[last].0.after(), sync.done);
                dirty.changes.drain(..=last);
            }
            // Of the changes that only `fsync` commits, only the newest matters.
            let newest = dirty.changes.iter().rfind(|(op, _)| self.covers(sync, *op)).copied();
            if let Some((newest, _)) = newest {
                dirty.changes.retain(|&(op, needed_to_read)| needed_to_read || op >= newest);
            }
        }
        self.dirty[inode.index()] = dirty;
    }

    /// Applies a sync of every inode on the device `only`, or on all devices.
    fn sync_all(&mut self, only: Option<TraceDevice>, sync: SyncWindow) {
        let mut touched = take(&mut self.touched);
        touched.sort_unstable();
        touched.dedup();
        for inode in touched {
            if only.is_none_or(|only| only == self.timeline.device(inode)) {
                self.sync_inode(inode, SyncScope::Full, sync);
            }
            let DirtyInode { bytes, moved, sizes, attrs, entries, .. } = &self.dirty[inode.index()];
            if bytes.len() + moved.len() + sizes.len() + attrs.len() + entries.len() > 0 {
                self.touched.push(inode);
            }
        }
    }

    /// Applies a failed sync: the dirty pages in `span` become clean without being written.
    fn drop_pages(&mut self, inode: Inode, span: ByteSpan, sync: SyncWindow) {
        let DirtyInode { bytes, dropped, .. } = &mut self.dirty[inode.index()];
        let pages = span.widened(PAGE_BYTES);
        dropped.extend(extract_writes(bytes, pages, |op| op.after() <= sync.done));
    }

    /// Makes the `atoms` that `sync` covers durable, and removes them from the list.
    fn persist_atoms(&mut self, atoms: &mut MetadataAtoms, sync: SyncWindow) {
        self.persist_first(atoms.len(), atoms, sync);
    }

    /// Like [`Self::persist_atoms`], for only the first `count` of `atoms`.
    fn persist_first(&mut self, count: usize, atoms: &mut MetadataAtoms, sync: SyncWindow) {
        let covered: MetadataAtoms =
            atoms.extract_if(..count, |atom| self.covers(sync, atom.op())).collect();
        for atom in covered {
            self.made_durable = true;
            move_earlier(&mut self.durability.atom_durable[atom.index()], sync.done);
        }
    }

    /// Makes the parts of `writes` that `sync` covers in `span` durable, and removes them.
    fn persist_writes(&mut self, writes: &mut PendingWrites, span: ByteSpan, sync: SyncWindow) {
        let mut flushed = extract_writes(writes, span, |op| self.covers(sync, op));
        let is_untorn = |op: &OpId| self.timeline.data(*op).is_some_and(DataEffect::is_untorn);
        let untorn: HashSet<OpId> = flushed.iter().map(|(op, _)| *op).filter(is_untorn).collect();
        flushed.extend(writes.extract_if(.., |(op, _)| untorn.contains(op)));
        for (op, span) in flushed {
            self.persist_bytes(op, span, sync.done);
        }
    }

    fn persist_bytes(&mut self, op: OpId, span: ByteSpan, done: CrashPoint) {
        self.made_durable = true;
        let whole =
            self.timeline.data(op).and_then(|data| data.losable_bytes()).map_or(0, ByteSpan::len);
        let pending_len = self.pending_len.remove(&op).unwrap_or(whole) - span.len();
        if pending_len == 0 {
            self.durability.bytes_durable[op.index()] = done;
        } else {
            self.pending_len.insert(op, pending_len);
            self.durability.partial_bytes.entry(op).or_default().push((done, span));
        }
    }

    /// Makes `sizes` durable up to the last shift that moved the blocks of `span`.
    fn persist_shifts_for(&mut self, span: ByteSpan, sizes: &mut MetadataAtoms, sync: SyncWindow) {
        let moves_span = |atom: &MetadataAtom| {
            let shift = self.timeline.data(atom.op()).and_then(|data| data.shift);
            shift.is_some_and(|shift| shift.affected().overlap(span).is_some())
                && self.covers(sync, atom.op())
        };
        if let Some(last) = sizes.iter().rposition(moves_span) {
            self.persist_first(last + 1, sizes, sync);
        }
    }

    /// Makes `sizes` durable as far as is needed to read `span`.
    fn persist_size_for(&mut self, span: ByteSpan, sizes: &mut MetadataAtoms, sync: SyncWindow) {
        let timeline = self.timeline;
        let covered =
            sizes.iter().enumerate().rev().filter(|(_, atom)| self.covers(sync, atom.op()));
        let mut changes = covered
            .filter_map(|(index, atom)| Some((index, atom.op(), timeline.data(atom.op())?)))
            .peekable();
        let Some(&(_, _, newest)) = changes.peek() else { return };
        let needed = newest.new_size.min(span.end);
        let last_growth =
            changes.find(|(_, _, data)| data.old_size < needed && span.start < needed);
        let Some((index, op, data)) = last_growth else { return };
        let is_partial = data.written.is_some() && !data.is_untorn() && needed < data.new_size;
        if is_partial {
            self.durability.partial_sizes.entry(op).or_default().push((sync.done, needed));
        }
        self.persist_first(index + usize::from(!is_partial), sizes, sync);
    }

    /// Commits the log of `device` up to `upto`. The logged changes are durable from `done`.
    fn commit_log(&mut self, device: TraceDevice, upto: CrashPoint, done: CrashPoint) {
        let timeline = self.timeline;
        let committed = &mut self.log_committed[device.index()];
        let logged =
            (committed.0..upto.0).map(OpId).filter(|&op| timeline.log_of(op) == Some(device));
        for atom in logged.flat_map(|op| timeline.atoms(op)) {
            move_earlier(&mut self.durability.atom_durable[atom.index()], done);
        }
        *committed = upto.max(*committed);
    }

    /// Makes each change durable no later than the changes that depend on it.
    fn persist_prerequisites(&mut self) {
        for op in self.timeline.ops().rev() {
            for atom in [MetadataAtom::old_name(op), MetadataAtom::main(op)] {
                let durable = self.durability.atom_durable[atom.index()];
                for earlier in self.timeline.prerequisites(atom) {
                    move_earlier(&mut self.durability.atom_durable[earlier.index()], durable);
                }
            }
        }
    }

    /// Treats a deleted file's data as durable once no crash can bring back its name. The data can
    /// no longer be seen, and this keeps a deleted journal from multiplying the later states.
    fn ignore_deleted_files(&mut self) {
        let timeline = self.timeline;
        let mut unlinked_from = vec![CrashPoint(0); timeline.inode_count()];
        for update in timeline.ops().flat_map(|op| timeline.dentry_updates(op)) {
            if let Some(inode) = update.before {
                let unlinked = &mut unlinked_from[inode.index()];
                *unlinked = self.durability.atom_durable[update.atom.index()].max(*unlinked);
            }
        }
        let DurabilityPoints { bytes_durable, atom_durable, .. } = &mut *self.durability;
        for (inode, unlinked) in (0..).map(Inode).zip(unlinked_from) {
            if timeline.ends_unlinked(inode) {
                for &op in timeline.data_ops(inode) {
                    move_earlier(&mut bytes_durable[op.index()], unlinked);
                    move_earlier(&mut atom_durable[MetadataAtom::main(op).index()], unlinked);
                }
            }
        }
    }
}

/// Moves `point` back to `to`, if that is earlier.
fn move_earlier(point: &mut CrashPoint, to: CrashPoint) {
    *point = (*point).min(to);
}

type MetadataAtoms = Vec<MetadataAtom>;
pub(super) type PendingWrites = Vec<(OpId, ByteSpan)>;

/// Removes from `writes`, and returns, the parts of the `chosen` operations that are inside `span`.
fn extract_writes(
    writes: &mut PendingWrites,
    span: ByteSpan,
    chosen: impl Fn(OpId) -> bool,
) -> PendingWrites {
    let mut extracted = Vec::new();
    for (op, written) in take(writes) {
        match written.overlap(span).filter(|_| chosen(op)) {
            Some(part) => {
                extracted.push((op, part));
                writes.extend(written.without(part).map(|rest| (op, rest)));
            }
            None => writes.push((op, written)),
        }
    }
    extracted
}
