//! Builds a timeline from a trace in one pass, and validates each operation.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::names::NameTracker;
use super::{DataEffect, DentryUpdate, MetadataAtom, OpEffect, OpInfo, Timeline, TraceError};
use crate::devices::InodeDevices;
use crate::name::TreePath;
use crate::shift::ExtentShift;
use crate::similarity;
use crate::trace::{Change, Dentry, Op, Trace};
use crate::tree::{FileTree, InvalidChange, require};
use crate::units::{ByteSpan, Inode, OpId, PAGE_BYTES};

/// More checkpoints make states faster to build, but each keeps its version of the pages alive.
const MAX_CHECKPOINTS: usize = 2048;

struct TimelineBuilder {
    tree: FileTree,
    names: NameTracker,
    order: Vec<(MetadataAtom, MetadataAtom)>,
    data_ops: Vec<Vec<OpId>>,
    shifts: BTreeMap<Inode, Vec<OpId>>,
    last_size: HashMap<Inode, MetadataAtom>,
    last_attr: HashMap<Inode, MetadataAtom>,
    /// Interned paths, so that a million writes to one file share one copy of its path.
    paths: HashSet<TreePath>,
    acked: usize,
}

pub(super) fn build(trace: Trace) -> Result<Timeline, TraceError> {
    let stride = trace.ops.len().div_ceil(MAX_CHECKPOINTS).max(1);
    let mut builder = TimelineBuilder {
        tree: trace.start.clone(),
        names: NameTracker::new(&trace.start),
        order: Vec::new(),
        data_ops: vec![Vec::new(); trace.start.next_inode().index()],
        shifts: BTreeMap::new(),
        last_size: HashMap::new(),
        last_attr: HashMap::new(),
        paths: HashSet::new(),
        acked: 0,
    };
    let mut checkpoints = Vec::new();
    let mut infos = Vec::with_capacity(trace.ops.len());
    for index in 0..trace.ops.len() {
        if index % stride == 0 {
            checkpoints.push(builder.tree.clone());
        }
        let op = OpId(index as u32);
        infos.push(builder.add_op(&trace, op).map_err(|cause| TraceError { op, cause })?);
    }
    for ops in &builder.data_ops {
        mark_regrowth(ops, &mut infos);
    }
    let inodes = || (0..builder.tree.next_inode().0).map(Inode);
    let last_paths: Vec<TreePath> = inodes().map(|inode| builder.names.path(inode)).collect();
    let unlinked = inodes().map(|inode| builder.names.is_unlinked(inode)).collect();
    similarity::assign_keys(&trace, &last_paths, &mut infos);
    checkpoints.push(builder.tree);
    let mut order = builder.order;
    order.sort_unstable();
    order.dedup();
    // Building a crash finds every implied loss in one forward sweep, which relies on this.
    debug_assert!(order.iter().all(|(earlier, later)| earlier < later), "a backward constraint");
    let mut reverse_order: Vec<(MetadataAtom, MetadataAtom)> =
        order.iter().map(|&(earlier, later)| (later, earlier)).collect();
    reverse_order.sort_unstable();
    Ok(Timeline {
        devices: InodeDevices::new(&trace),
        trace,
        infos,
        checkpoints,
        stride,
        order,
        reverse_order,
        data_ops: builder.data_ops,
        last_paths,
        epochs: Vec::new(),
        unlinked,
        shifts: builder.shifts,
    })
}

/// Sets `regrown` and `precedes_hole` for `ops`, which are all the data operations on one file.
fn mark_regrowth(ops: &[OpId], infos: &mut [OpInfo]) {
    let (mut longest, mut has_hole) = (0, false);
    for op in ops.iter().rev() {
        if let OpEffect::Data(data) = &mut infos[op.index()].effect {
            data.regrown = data.truncated().and_then(|cut| cut.overlap(ByteSpan::at(0, longest)));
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

impl TimelineBuilder {
    /// Validates the operation `id`, applies it to the tree, and records its ordering constraints.
    fn add_op(&mut self, trace: &Trace, id: OpId) -> Result<OpInfo, InvalidChange> {
        let op = &trace.ops[id.index()];
        let has_origin = (op.origin.0 as usize) < trace.origins.len();
        require(has_origin, "its origin is not in the trace's list of origins")?;
        let is_timely = op.began <= id.before() && id.after() <= op.ended;
        require(is_timely, "it took effect before it began or after it ended")?;
        let subject = self.subject(&op.change);
        let effect = self.effect(id, op).unwrap_or(OpEffect::None);
        self.tree.apply(&op.change)?;
        let mut new_path = None;
        let path = match &op.change {
            Change::Create { dentry, .. } => {
                self.names.add_inode();
                self.data_ops.push(Vec::new());
                dentry.as_ref().map_or_else(TreePath::nameless, |dentry| self.names.path_of(dentry))
            }
            Change::Link { dentry, .. } | Change::Unlink { dentry } => self.names.path_of(dentry),
            Change::Rename { from, to } | Change::Exchange { from, to } => {
                new_path = Some(self.names.path_of(to));
                self.names.path_of(from)
            }
            Change::Ack { upto } => {
                let exists = (self.acked..=trace.acks.len()).contains(upto);
                require(exists, "it acknowledges output that does not exist")?;
                self.acked = *upto;
                TreePath::default()
            }
            _ => self.names.path(subject.unwrap_or(Inode::ROOT)),
        };
        let atom = MetadataAtom::main(id);
        match &effect {
            OpEffect::Dentries(updates) => {
                self.names.apply(updates, &self.tree, &mut self.order)?
            }
            OpEffect::Attrs { inode, .. } => {
                if let Some(earlier) = self.last_attr.insert(*inode, atom) {
                    self.order.push((earlier, atom));
                }
            }
            OpEffect::Data(data) => {
                self.data_ops[data.inode.index()].push(id);
                if data.shift.is_some() {
                    self.shifts.entry(data.inode).or_default().push(id);
                }
                if data.resizes()
                    && let Some(earlier) = self.last_size.insert(data.inode, atom)
                {
                    self.order.push((earlier, atom));
                }
            }
            OpEffect::None | OpEffect::SyncedPaths(_) => {}
        }
        let path = self.paths.get(&path).cloned().unwrap_or(path);
        self.paths.insert(path.clone());
        let (line_key, stack_key) = Default::default();
        Ok(OpInfo { effect, subject, path, new_path, acked: self.acked, line_key, stack_key })
    }

    /// The inode that `change` is about to act on.
    fn subject(&self, change: &Change) -> Option<Inode> {
        change.inode().or_else(|| self.tree.entry(change.dentries().first()?))
    }

    /// What `op` is about to change, if anything. `op` is not yet validated.
    fn effect(&self, id: OpId, op: &Op) -> Option<OpEffect> {
        let inode = self.subject(&op.change)?;
        let update = |atom: MetadataAtom, dentry: &Dentry, after: Option<Inode>| DentryUpdate {
            atom,
            dentry: dentry.clone(),
            before: self.tree.entry(dentry),
            after,
        };
        let main = MetadataAtom::main(id);
        let updates = match &op.change {
            Change::Create { dentry: Some(dentry), .. } | Change::Link { dentry, .. } => {
                vec![update(main, dentry, Some(inode))]
            }
            Change::Unlink { dentry } => vec![update(main, dentry, None)],
            Change::Rename { from, to } => {
                let is_atomic = from.dir == to.dir || self.tree.is_dir(inode);
                let leaving = if is_atomic { main } else { MetadataAtom::old_name(id) };
                vec![update(main, to, Some(inode)), update(leaving, from, None)]
            }
            Change::Exchange { from, to } => {
                vec![update(main, to, Some(inode)), update(main, from, self.tree.entry(to))]
            }
            Change::Attr { .. } => {
                let before = self.tree.node(inode)?.attrs.clone();
                return Some(OpEffect::Attrs { inode, before });
            }
            Change::Sync { .. } if self.tree.node(inode).is_some() => {
                return Some(OpEffect::SyncedPaths(self.names.path_atoms(inode)));
            }
            _ => return self.data_effect(inode, op).map(OpEffect::Data),
        };
        Some(OpEffect::Dentries(updates.into()))
    }

    fn data_effect(&self, inode: Inode, op: &Op) -> Option<DataEffect> {
        let content = self.tree.content(inode)?;
        let old_size = content.size();
        let (written, new_size, remapped) = match &op.change {
            Change::Write { offset, data, .. } if !data.is_empty() => {
                let span = ByteSpan::at(*offset, data.len() as u64);
                (Some(span), old_size.max(span.end), content.holes(span))
            }
            Change::Evict { offset, data, .. } if !data.is_empty() => {
                (Some(ByteSpan::at(*offset, data.len() as u64)), old_size, Vec::new())
            }
            Change::Zero { span, .. } => {
                // Only whole blocks are freed. A partial block is zeroed like a write.
                let whole = ByteSpan {
                    start: span.start.min(old_size).next_multiple_of(PAGE_BYTES),
                    end: span.end / PAGE_BYTES * PAGE_BYTES,
                };
                let stored = content.fragments(whole).into_iter();
                let freed = stored.map(|(offset, _)| ByteSpan::at(offset, 1).widened(PAGE_BYTES));
                (Some(span.overlap(ByteSpan::at(0, old_size))?), old_size, freed.collect())
            }
            Change::Resize { size, .. } if *size != old_size => (None, *size, Vec::new()),
            Change::Shift { shift, .. } => (None, shift.new_size(old_size), vec![shift.affected()]),
            _ => return None,
        };
        let shift = if let Change::Shift { shift, .. } = op.change { Some(shift) } else { None };
        let replaced = match shift {
            Some(ExtentShift::Collapse(removed)) => removed,
            _ => written.unwrap_or(ByteSpan { start: new_size, end: old_size }),
        };

        Some(DataEffect {
            inode,
            written,
            old_fragments: content.fragments(replaced).into(),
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
