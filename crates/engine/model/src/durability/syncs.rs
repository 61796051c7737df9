//! What each sync makes durable: one pass over the timeline, with the changes still at risk.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use super::{Durability, Model};
use crate::timeline::{Atom, DataEffect, Effect, Timeline};
use crate::trace::{Change, SyncScope};
use crate::units::{Inode, OpId, PAGE_BYTES, Point, SECTOR_BYTES, Span};

/// What is at risk in one inode.
#[derive(Clone, Default)]
struct Dirty {
    bytes: Vec<(OpId, Span)>,
    /// Bytes that a failed sync marked clean. No later sync writes them unless their page is
    /// written again.
    dropped: Vec<(OpId, Span)>,
    /// What truncations have left to be cleared when the file grows over it.
    uncleared: Vec<(OpId, Span)>,
    /// Bytes whose blocks have since moved to other offsets. The kernel writes them out before it
    /// moves them, so any sync of the file covers them.
    moved: Vec<(OpId, Span)>,
    sizes: Vec<Atom>,
    attrs: Vec<Atom>,
    entries: Vec<Atom>,
    /// Each change to the inode, and whether reading it back depends on that change's metadata.
    changes: Vec<(OpId, bool)>,
}

/// A sync, as far as timing goes.
#[derive(Clone, Copy)]
struct Barrier {
    /// It covers the operations that had ended by now.
    began: Point,
    /// They are durable from now.
    done: Point,
}

struct Pass<'a, 'b> {
    out: &'b mut Durability<'a>,
    timeline: &'a Timeline,
    dirty: Vec<Dirty>,
    /// The inodes that have changed since the last sync of everything.
    touched: Vec<Inode>,
    /// For a write that is durable in part, how many bytes are not.
    left: HashMap<OpId, u64>,
    /// How much of the log is durable.
    forced: Point,
    /// Whether the operation in hand has made anything durable.
    useful: bool,
}

pub(super) fn apply(out: &mut Durability<'_>) {
    let timeline = out.timeline;
    let mut added = out.added.clone().into_iter().peekable();
    let dirty = vec![Dirty::default(); timeline.inode_count()];
    let mut pass = Pass {
        out,
        timeline,
        dirty,
        touched: Vec::new(),
        left: HashMap::new(),
        forced: Point(0),
        useful: false,
    };
    for op in timeline.ops() {
        pass.note_change(op);
        pass.useful = false;
        let barrier = Barrier { began: timeline.trace().ops[op.index()].began, done: op.after() };
        match timeline.change(op) {
            Change::Sync { scope: SyncScope::Flagged, .. }
                if matches!(pass.out.rules.model, Model::Xfs | Model::Btrfs) => {}
            Change::Sync { inode, scope } => {
                pass.sync(*inode, *scope, barrier);
                if let (Model::Btrfs, Effect::LedToBy(atoms)) =
                    (pass.out.rules.model, &timeline.step(op).effect)
                {
                    pass.settle(atoms.to_vec(), barrier);
                }
            }
            Change::SyncAll => pass.sync_all(barrier),
            Change::FailedSync { inode, span } => pass.drop_pages(*inode, *span, barrier),
            _ => {}
        }
        if !pass.useful && matches!(timeline.change(op), Change::Sync { .. } | Change::SyncAll) {
            pass.out.idle_syncs.push(op);
        }
        while let Some(sync) = added.next_if(|sync| sync.after == op) {
            // The power can still fail between the operation and its sync, so the next point is
            // the first that is safe.
            pass.sync(
                sync.inode,
                SyncScope::Full,
                Barrier { began: op.after(), done: Point(op.0 + 2) },
            );
        }
    }
    pass.pull_prerequisites();
    pass.forget_the_unreachable();
}

impl Pass<'_, '_> {
    fn covers(&self, barrier: Barrier, op: OpId) -> bool {
        self.timeline.trace().ops[op.index()].ended <= barrier.began
    }

    fn changed(&mut self, inode: Inode, op: OpId, needed_to_read: bool) -> &mut Dirty {
        if self.touched.last() != Some(&inode) {
            self.touched.push(inode);
        }
        let dirty = &mut self.dirty[inode.index()];
        dirty.changes.push((op, needed_to_read));
        dirty
    }

    fn note_change(&mut self, op: OpId) {
        let timeline = self.timeline;
        for atom in timeline.atoms(op) {
            self.out.atoms[atom.index()] = Point::NEVER;
        }
        match &timeline.step(op).effect {
            Effect::Names(cells) => {
                let creates = matches!(timeline.change(op), Change::Create { .. });
                for cell in cells {
                    self.changed(cell.place.dir, op, true).entries.push(cell.atom);
                    for inode in cell.before.into_iter().chain(cell.after) {
                        self.changed(inode, op, creates);
                    }
                }
            }
            Effect::Attrs { inode, .. } => {
                self.changed(*inode, op, false).attrs.push(Atom::main(op))
            }
            Effect::Data(data) => {
                let dirty = self.changed(data.inode, op, data.changes_metadata_in(Span::ALL));
                dirty.sizes.extend(data.resizes().then_some(Atom::main(op)));
                dirty
                    .bytes
                    .extend(dirty.uncleared.extract_if(.., |(_, span)| span.start < data.new_size));
                if let Some(shift) = data.shift {
                    let (moved, rest) = split(take(&mut dirty.bytes), shift.affected(), |_| true);
                    dirty.bytes = rest;
                    dirty.moved.extend(moved);
                    dirty.moved.append(&mut dirty.uncleared);
                    // Their pages leave the cache, so writing there again does not bring them back.
                    dirty.dropped = split(take(&mut dirty.dropped), shift.affected(), |_| true).1;
                } else if let Some(span) = data.regrown {
                    self.note_regrowth(op, data, span);
                } else if let Some(span) = data.written {
                    let (again, dropped) =
                        split(take(&mut dirty.dropped), span.widened(PAGE_BYTES), |_| true);
                    dirty.dropped = dropped;
                    dirty.bytes.extend(again);
                    dirty.bytes.push((op, span));
                    self.out.bytes[op.index()] = Point::NEVER;
                }
            }
            Effect::None | Effect::LedToBy(_) => {}
        }
    }

    /// The file later grows over `span`, which the truncation `op` has cut off.
    fn note_regrowth(&mut self, op: OpId, data: &DataEffect, span: Span) {
        let model = self.out.rules.model;
        let in_block = data.cleared().and_then(|cleared| cleared.overlap(span));
        let beyond = Some(Span { start: in_block.map_or(span.start, |part| part.end), ..span })
            .filter(|part| !part.is_empty());
        if model == Model::Ext4 || (model == Model::Xfs && in_block.is_none()) {
            return;
        }
        self.out.bytes[op.index()] = Point::NEVER;
        let dirty = &mut self.dirty[data.inode.index()];
        // Btrfs clears the last block when the file grows. That shows only if it grows by a hole.
        let is_late = model != Model::Xfs && data.precedes_hole;
        if is_late { &mut dirty.uncleared } else { &mut dirty.bytes }
            .extend(in_block.map(|part| (op, part)));
        match beyond {
            Some(part) if model == Model::Xfs => self.settle_bytes(op, part, Point(0)),
            part => dirty.bytes.extend(part.map(|part| (op, part))),
        }
    }

    fn sync(&mut self, inode: Inode, scope: SyncScope, barrier: Barrier) {
        let mut dirty = take(&mut self.dirty[inode.index()]);
        let span = if let SyncScope::Range(span) = scope { span } else { Span::ALL };
        if scope != SyncScope::Flagged {
            dirty.bytes = self.flush(dirty.bytes, span.widened(SECTOR_BYTES), barrier);
            dirty.moved = self.flush(dirty.moved, Span::ALL, barrier);
        }
        dirty.sizes = if let SyncScope::Range(span) = scope {
            let sizes = self.settle_shifts_for(span, dirty.sizes, barrier);
            self.settle_size_for(span, sizes, barrier)
        } else {
            self.settle(dirty.sizes, barrier)
        };
        dirty.entries = self.settle(dirty.entries, barrier);
        if scope == SyncScope::Full {
            dirty.attrs = self.settle(dirty.attrs, barrier);
        }
        let model = if scope == SyncScope::Already { Model::Posix } else { self.out.rules.model };
        if model == Model::Ext4 && self.timeline.is_dir(inode) {
            self.force_log(barrier.began, barrier.done);
        } else if model.has_log() {
            // A change outside a synced range may still be a delayed allocation, which is in no
            // transaction yet and so cannot force the log.
            let in_range =
                |op: OpId| self.timeline.data(op).is_none_or(|data| data.changes_metadata_in(span));
            let matters = |&(op, to_read): &(OpId, bool)| {
                (scope == SyncScope::Full || (to_read && in_range(op))) && self.covers(barrier, op)
            };
            if let Some(last) = dirty.changes.iter().rposition(matters) {
                self.force_log(dirty.changes[last].0.after(), barrier.done);
                dirty.changes.drain(..=last);
            }
            // Of the changes that only `fsync` waits for, the newest stands for the others.
            let newest = dirty.changes.iter().rfind(|(op, _)| self.covers(barrier, *op)).copied();
            if let Some((newest, _)) = newest {
                dirty.changes.retain(|&(op, to_read)| to_read || op >= newest);
            }
        }
        self.dirty[inode.index()] = dirty;
    }

    fn sync_all(&mut self, barrier: Barrier) {
        let mut touched = take(&mut self.touched);
        touched.sort_unstable();
        touched.dedup();
        for inode in touched {
            self.sync(inode, SyncScope::Full, barrier);
            let Dirty { bytes, moved, sizes, attrs, entries, .. } = &self.dirty[inode.index()];
            if bytes.len() + moved.len() + sizes.len() + attrs.len() + entries.len() > 0 {
                self.touched.push(inode);
            }
        }
    }

    fn drop_pages(&mut self, inode: Inode, span: Span, barrier: Barrier) {
        let bytes = take(&mut self.dirty[inode.index()].bytes);
        let (dropped, rest) =
            split(bytes, span.widened(PAGE_BYTES), |op| op.after() <= barrier.done);
        let dirty = &mut self.dirty[inode.index()];
        dirty.bytes = rest;
        dirty.dropped.extend(dropped);
    }

    /// Makes durable those of `atoms` that `barrier` covers, and returns the rest.
    fn settle(&mut self, mut atoms: Vec<Atom>, barrier: Barrier) -> Vec<Atom> {
        atoms.retain(|atom| {
            let covered = self.covers(barrier, atom.op());
            if covered {
                self.useful = true;
                lower(&mut self.out.atoms[atom.index()], barrier.done);
            }
            !covered
        });
        atoms
    }

    /// Makes durable the parts of `writes` in `span` that `barrier` covers, and returns the rest.
    fn flush(&mut self, writes: Writes, span: Span, barrier: Barrier) -> Writes {
        let (mut flushed, mut rest) = split(writes, span, |op| self.covers(barrier, op));
        let is_untorn = |op: &OpId| self.timeline.data(*op).is_some_and(DataEffect::is_untorn);
        let untorn: HashSet<OpId> = flushed.iter().map(|(op, _)| *op).filter(is_untorn).collect();
        flushed.extend(rest.extract_if(.., |(op, _)| untorn.contains(op)));
        for (op, span) in flushed {
            self.settle_bytes(op, span, barrier.done);
        }
        rest
    }

    fn settle_bytes(&mut self, op: OpId, span: Span, done: Point) {
        self.useful = true;
        let whole = self.timeline.data(op).and_then(|data| data.at_risk()).map_or(0, Span::len);
        let left = self.left.remove(&op).unwrap_or(whole) - span.len();
        if left == 0 {
            self.out.bytes[op.index()] = done;
        } else {
            self.left.insert(op, left);
            self.out.early_bytes.entry(op).or_default().push((done, span));
        }
    }

    /// Makes durable as many of `sizes` as it takes to find the blocks of `span` at their present
    /// offsets, and returns the rest.
    fn settle_shifts_for(
        &mut self,
        span: Span,
        mut sizes: Vec<Atom>,
        barrier: Barrier,
    ) -> Vec<Atom> {
        let moves_span = |atom: &Atom| {
            let shift = self.timeline.data(atom.op()).and_then(|data| data.shift);
            shift.is_some_and(|shift| shift.affected().overlap(span).is_some())
                && self.covers(barrier, atom.op())
        };
        let Some(last) = sizes.iter().rposition(moves_span) else { return sizes };
        let rest = sizes.split_off(last + 1);
        [self.settle(sizes, barrier), rest].concat()
    }

    /// Makes durable as many of `sizes` as it takes to read `span`, and returns the rest.
    fn settle_size_for(&mut self, span: Span, mut sizes: Vec<Atom>, barrier: Barrier) -> Vec<Atom> {
        let timeline = self.timeline;
        let covered =
            sizes.iter().enumerate().rev().filter(|(_, atom)| self.covers(barrier, atom.op()));
        let mut changes = covered
            .filter_map(|(index, atom)| Some((index, atom.op(), timeline.data(atom.op())?)))
            .peekable();
        let Some(needed) = changes.peek().map(|(_, _, newest)| newest.new_size.min(span.end))
        else {
            return sizes;
        };
        let Some((index, op, data)) =
            changes.find(|(_, _, data)| data.old_size < needed && span.start < needed)
        else {
            return sizes;
        };
        let in_part = data.written.is_some() && !data.is_untorn() && needed < data.new_size;
        if in_part {
            self.out.early_sizes.entry(op).or_default().push((barrier.done, needed));
        }
        let rest = sizes.split_off(index + usize::from(!in_part));
        [self.settle(sizes, barrier), rest].concat()
    }

    /// Makes the log durable as far as `upto`.
    fn force_log(&mut self, upto: Point, done: Point) {
        let timeline = self.timeline;
        for atom in (self.forced.0..upto.0)
            .map(OpId)
            .filter(|&op| timeline.is_logged(op))
            .flat_map(|op| timeline.atoms(op))
        {
            lower(&mut self.out.atoms[atom.index()], done);
        }
        self.forced = self.forced.max(upto);
    }

    /// What is durable takes along all that must reach the disk before it.
    fn pull_prerequisites(&mut self) {
        for op in self.timeline.ops().rev() {
            for atom in [Atom::old_name(op), Atom::main(op)] {
                let durable = self.out.atoms[atom.index()];
                for earlier in self.timeline.prerequisites(atom) {
                    lower(&mut self.out.atoms[earlier.index()], durable);
                }
            }
        }
    }

    /// Once no crash can bring a file's name back, what became of its bytes makes no difference.
    /// Saying that they are durable keeps a deleted journal out of every later state's choices.
    fn forget_the_unreachable(&mut self) {
        let timeline = self.timeline;
        let mut gone = vec![Point(0); timeline.inode_count()];
        for cell in timeline.ops().flat_map(|op| timeline.cells(op)) {
            if let Some(inode) = cell.before {
                gone[inode.index()] = gone[inode.index()].max(self.out.atoms[cell.atom.index()]);
            }
        }
        for inode in
            (0..gone.len() as u32).map(Inode).filter(|&inode| timeline.ends_unlinked(inode))
        {
            for &op in timeline.data_ops(inode) {
                lower(&mut self.out.bytes[op.index()], gone[inode.index()]);
                lower(&mut self.out.atoms[Atom::main(op).index()], gone[inode.index()]);
            }
        }
    }
}

fn lower(point: &mut Point, to: Point) {
    *point = (*point).min(to);
}

type Writes = Vec<(OpId, Span)>;

/// Parts `writes` into what is inside `span` and `chosen`, and all the rest.
fn split(writes: Writes, span: Span, chosen: impl Fn(OpId) -> bool) -> (Writes, Writes) {
    let (mut inside, mut outside) = (Vec::new(), Vec::new());
    for (op, written) in writes {
        match written.overlap(span).filter(|_| chosen(op)) {
            Some(part) => {
                inside.push((op, part));
                outside.extend(written.without(part).map(|rest| (op, rest)));
            }
            None => outside.push((op, written)),
        }
    }
    (inside, outside)
}
