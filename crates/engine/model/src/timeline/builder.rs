//! The pass that turns a trace into a timeline.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::names::Names;
use super::{Atom, Cell, DataEffect, Effect, Step, Timeline, TraceError};
use crate::name::TreePath;
use crate::shift::Shift;
use crate::signature::{self, Signature};
use crate::trace::{Change, Op, Place, Trace};
use crate::tree::{InvalidChange, Tree};
use crate::units::{Inode, OpId, PAGE_BYTES, Span};

/// More checkpoints make states quicker to build, and each keeps the pages of its moment alive.
const MOST_CHECKPOINTS: usize = 2048;

struct Pass {
    tree: Tree,
    names: Names,
    order: Vec<(Atom, Atom)>,
    data_ops: Vec<Vec<OpId>>,
    shifts: BTreeMap<Inode, Vec<OpId>>,
    last_size: HashMap<Inode, Atom>,
    last_attr: HashMap<Inode, Atom>,
    /// So that a million writes to one file share one copy of its path.
    paths: HashSet<TreePath>,
    acked: usize,
}

pub(super) fn build(trace: Trace) -> Result<Timeline, TraceError> {
    let stride = trace.ops.len().div_ceil(MOST_CHECKPOINTS).max(1);
    let mut pass = Pass {
        tree: trace.start.clone(),
        names: Names::new(&trace.start),
        order: Vec::new(),
        data_ops: vec![Vec::new(); trace.start.next_inode().index()],
        shifts: BTreeMap::new(),
        last_size: HashMap::new(),
        last_attr: HashMap::new(),
        paths: HashSet::new(),
        acked: 0,
    };
    let mut checkpoints = Vec::new();
    let mut steps = Vec::with_capacity(trace.ops.len());
    for index in 0..trace.ops.len() {
        if index % stride == 0 {
            checkpoints.push(pass.tree.clone());
        }
        let op = OpId(index as u32);
        steps.push(pass.take(&trace, op).map_err(|cause| TraceError { op, cause })?);
    }
    pass.data_ops.iter().for_each(|ops| mark_regrowth(ops, &mut steps));
    let inodes = || (0..pass.tree.next_inode().0).map(Inode);
    let last_paths: Vec<TreePath> = inodes().map(|inode| pass.names.path(inode)).collect();
    let unlinked = inodes().map(|inode| pass.names.is_unlinked(inode)).collect();
    signature::assign(&trace, &last_paths, &mut steps);
    checkpoints.push(pass.tree);
    let mut forward = pass.order;
    forward.sort_unstable();
    forward.dedup();
    let mut backward: Vec<(Atom, Atom)> =
        forward.iter().map(|&(earlier, later)| (later, earlier)).collect();
    backward.sort_unstable();
    Ok(Timeline {
        trace,
        steps,
        checkpoints,
        stride,
        forward,
        backward,
        data_ops: pass.data_ops,
        last_paths,
        epochs: Vec::new(),
        unlinked,
        shifts: pass.shifts,
    })
}

/// `ops` are those on one file's bytes and size.
fn mark_regrowth(ops: &[OpId], steps: &mut [Step]) {
    let (mut longest, mut has_hole) = (0, false);
    for op in ops.iter().rev() {
        if let Effect::Data(data) = &mut steps[op.index()].effect {
            data.regrown = data.truncated().and_then(|cut| cut.overlap(Span::at(0, longest)));
            data.precedes_hole = has_hole;
            longest = data.new_size.max(longest);
            if let Some(shift) = data.shift {
                longest = shift.inverse().new_size(longest);
                continue;
            }
            has_hole |= data.written.map_or(data.new_size, |span| span.start) > data.old_size;
        }
    }
}

impl Pass {
    fn take(&mut self, trace: &Trace, id: OpId) -> Result<Step, InvalidChange> {
        let op = &trace.ops[id.index()];
        if op.origin.0 as usize >= trace.origins.len() {
            return Err(InvalidChange("its origin is not listed"));
        }
        if op.began > id.before() || op.ended < id.after() {
            return Err(InvalidChange("it took effect before it began or after it ended"));
        }
        let (effect, subject) = self.effect(id, op);
        self.tree.apply(&op.change)?;
        let mut new_path = None;
        let path = match &op.change {
            Change::Create { place, .. } => {
                self.names.add_inode();
                self.data_ops.push(Vec::new());
                place.as_ref().map_or_else(TreePath::nameless, |place| self.names.path_of(place))
            }
            Change::Link { place, .. } | Change::Unlink { place } => self.names.path_of(place),
            Change::Rename { from, to } | Change::Exchange { from, to } => {
                new_path = Some(self.names.path_of(to));
                self.names.path_of(from)
            }
            Change::Ack { upto } if *upto < self.acked || *upto > trace.acks.len() => {
                return Err(InvalidChange("it acknowledges output that does not exist"));
            }
            Change::Ack { upto } => {
                self.acked = *upto;
                TreePath::default()
            }
            _ => self.names.path(subject.unwrap_or(Inode::ROOT)),
        };
        let atom = Atom::main(id);
        match &effect {
            Effect::Names(cells) => self.names.change(cells, &self.tree, &mut self.order)?,
            Effect::Attrs { inode, .. } => {
                self.order
                    .extend(self.last_attr.insert(*inode, atom).map(|earlier| (earlier, atom)));
            }
            Effect::Data(data) => {
                self.data_ops[data.inode.index()].push(id);
                if data.shift.is_some() {
                    self.shifts.entry(data.inode).or_default().push(id);
                }
                if data.resizes() {
                    self.order.extend(
                        self.last_size.insert(data.inode, atom).map(|earlier| (earlier, atom)),
                    );
                }
            }
            Effect::None | Effect::LedToBy(_) => {}
        }
        let path = self.paths.get(&path).cloned().unwrap_or(path);
        self.paths.insert(path.clone());
        let unset = Signature::default();
        Ok(Step { effect, subject, path, new_path, acked: self.acked, pattern: unset, site: unset })
    }

    /// What `op` is about to do, and to which inode. It has not been validated yet.
    fn effect(&self, id: OpId, op: &Op) -> (Effect, Option<Inode>) {
        let cell = |atom: Atom, place: &Place, after: Option<Inode>| Cell {
            atom,
            place: place.clone(),
            before: self.tree.entry(place),
            after,
        };
        let main = Atom::main(id);
        match &op.change {
            Change::Create { inode, place: None, .. }
            | Change::FailedSync { inode, .. }
            | Change::Hint { inode } => (Effect::None, Some(*inode)),
            Change::Create { inode, place: Some(place), .. } | Change::Link { inode, place } => {
                (Effect::Names([cell(main, place, Some(*inode))].into()), Some(*inode))
            }
            Change::Unlink { place } => {
                (Effect::Names([cell(main, place, None)].into()), self.tree.entry(place))
            }
            Change::Rename { from, to } => {
                let moved = self.tree.entry(from);
                let whole =
                    from.dir == to.dir || moved.is_some_and(|inode| self.tree.is_dir(inode));
                let leaving = if whole { main } else { Atom::old_name(id) };
                (Effect::Names([cell(main, to, moved), cell(leaving, from, None)].into()), moved)
            }
            Change::Exchange { from, to } => {
                let (moved, other) = (self.tree.entry(from), self.tree.entry(to));
                (Effect::Names([cell(main, to, moved), cell(main, from, other)].into()), moved)
            }
            Change::Write { inode, .. }
            | Change::Zero { inode, .. }
            | Change::Resize { inode, .. }
            | Change::Shift { inode, .. } => {
                (self.data_effect(*inode, op).map_or(Effect::None, Effect::Data), Some(*inode))
            }
            Change::Attr { inode, .. } => {
                let before = self.tree.node(*inode).map(|node| node.attrs.clone());
                (
                    before.map_or(Effect::None, |before| Effect::Attrs { inode: *inode, before }),
                    Some(*inode),
                )
            }
            Change::Sync { inode, .. } => {
                let known = self.tree.node(*inode);
                (
                    known.map_or(Effect::None, |_| Effect::LedToBy(self.names.leading_to(*inode))),
                    Some(*inode),
                )
            }
            Change::SyncAll | Change::Ack { .. } | Change::Fault { .. } => (Effect::None, None),
        }
    }

    fn data_effect(&self, inode: Inode, op: &Op) -> Option<DataEffect> {
        let content = self.tree.content(inode)?;
        let old_size = content.size();
        let (written, new_size, remapped) = match &op.change {
            Change::Write { offset, data, .. } if !data.is_empty() => {
                let span = Span::at(*offset, data.len() as u64);
                (Some(span), old_size.max(span.end), content.holes(span))
            }
            Change::Zero { span, .. } => {
                // It frees only whole blocks. Parts of one are written like data.
                let whole = Span {
                    start: span.start.min(old_size).next_multiple_of(PAGE_BYTES),
                    end: span.end / PAGE_BYTES * PAGE_BYTES,
                };
                let stored = content.pieces(whole).into_iter();
                let freed = stored.map(|(offset, _)| Span::at(offset, 1).widened(PAGE_BYTES));
                (Some(span.overlap(Span::at(0, old_size))?), old_size, freed.collect())
            }
            Change::Resize { size, .. } if *size != old_size => (None, *size, Vec::new()),
            Change::Shift { shift, .. } => (None, shift.new_size(old_size), vec![shift.affected()]),
            _ => return None,
        };
        let shift = if let Change::Shift { shift, .. } = op.change { Some(shift) } else { None };
        let replaced = match shift {
            Some(Shift::Collapse(removed)) => removed,
            _ => written.unwrap_or(Span { start: new_size, end: old_size }),
        };
        let before = content.pieces(replaced).into();
        Some(DataEffect {
            inode,
            written,
            before,
            old_size,
            new_size,
            remapped: remapped.into(),
            shift,
            atomicity: op.atomicity,
            regrown: None,
            precedes_hole: false,
        })
    }
}
