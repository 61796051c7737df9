//! One power loss: when it struck, what it took, and the state that it left.

use std::collections::BTreeMap;

use brownout_base::{Random, Seed};
use bytes::Bytes;
use rangemap::RangeSet;

use crate::content::Content;
use crate::durability::{Durability, Model};
use crate::shift::Shift;
use crate::timeline::{Atom, DataEffect, Effect};
use crate::tree::Tree;
use crate::units::{Inode, MAX_FILE_BYTES, OpId, Point, SECTOR_BYTES, Span};

/// The part of an operation that did not reach the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// These bytes of a write.
    Bytes(Span),
    /// The new size. The file has this one instead.
    Size(u64),
    /// A truncation's new size, though it has cleared the rest of its last block, which ends here.
    SizeAlone(u64),
    /// A change to a name or an attribute.
    Whole,
    /// The removal of the old name, when a file moved to another directory.
    OldName,
}

/// Something that did not reach the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Loss {
    /// The operation.
    pub op: OpId,
    /// How much of it.
    pub part: Part,
}

impl Loss {
    pub(crate) fn atom(self) -> Option<Atom> {
        match self.part {
            Part::Bytes(_) => None,
            Part::Size(_) | Part::SizeAlone(_) | Part::Whole => Some(Atom::main(self.op)),
            Part::OldName => Some(Atom::old_name(self.op)),
        }
    }
}

/// A power loss.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Crash {
    /// When it struck.
    pub point: Point,
    /// What it took, in order.
    pub lost: Vec<Loss>,
}

/// What a check is shown: the files after a crash, and how much had been acknowledged before it.
#[derive(Clone, Debug)]
pub struct State {
    /// The files.
    pub tree: Tree,
    /// A length of [`Trace::acks`](crate::Trace::acks).
    pub acked: usize,
    /// The [epoch](crate::Timeline::with_epochs) in which the power failed.
    pub epoch: Point,
}

/// Equal for states that no check can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StateKey {
    /// The tree's digest.
    pub tree: u128,
    /// As [`State::acked`].
    pub acked: usize,
    /// As [`State::epoch`].
    pub epoch: Point,
}

impl State {
    /// This state's identity.
    pub fn key(&self) -> StateKey {
        StateKey { tree: self.tree.digest(), acked: self.acked, epoch: self.epoch }
    }
}

impl Durability<'_> {
    /// The crash at `point` that loses those of `wanted` that can be lost there, and all that
    /// cannot reach the disk without them.
    pub fn crash(&self, point: Point, wanted: &[Loss]) -> Crash {
        let timeline = self.timeline();
        let point = point.min(timeline.end());
        let mut lost = Vec::with_capacity(wanted.len());
        let mut atoms = Vec::new();
        for &loss in wanted.iter().filter(|loss| loss.op < OpId(point.0)) {
            match loss.part {
                Part::Bytes(span) => {
                    self.pending_bytes(loss.op, span.widened(SECTOR_BYTES), point, &mut lost)
                }
                _ => atoms.push(loss),
            }
        }
        atoms.sort_unstable();
        self.close(&atoms, point, &mut lost);
        // It is two sorted runs as a rule, which this sort merges in one pass.
        lost.sort();
        lost.dedup_by(|next, last| match (&mut last.part, next.part) {
            (Part::Bytes(span), Part::Bytes(more))
                if last.op == next.op && more.start <= span.end =>
            {
                span.end = span.end.max(more.end);
                true
            }
            _ => false,
        });
        Crash { point, lost }
    }

    /// Appends those of the sorted `wanted` that can be lost, and every atom that follows from them.
    fn close(&self, wanted: &[Loss], point: Point, lost: &mut Vec<Loss>) {
        let timeline = self.timeline();
        let Some(first) = wanted.first().map(|loss| Atom::main(loss.op)) else { return };
        // An atom only ever follows an earlier one, so one sweep finds them all.
        let mut implied = vec![false; point.index() * 2 - first.index()];
        let (mut wanted, mut order) =
            (wanted.iter().peekable(), timeline.order_from(first).iter().peekable());
        let (mut last_implied, mut log_is_cut) = (first, false);
        for op in (first.op().0..point.0).map(OpId) {
            if wanted.peek().is_none() && last_implied.op() < op && !log_is_cut {
                break;
            }
            let asked: [Option<Loss>; 2] =
                std::iter::from_fn(|| wanted.next_if(|loss| loss.op == op)).fold(
                    [None; 2],
                    |[main, old], &loss| {
                        if loss.part == Part::OldName {
                            [main, Some(loss)]
                        } else {
                            [main.or(Some(loss)), old]
                        }
                    },
                );
            let logged = self.rules().model.has_log() && timeline.is_logged(op);
            log_is_cut |= logged
                && asked
                    .iter()
                    .flatten()
                    .filter_map(|loss| self.loss_of(loss.atom()?, point))
                    .count()
                    > 0;
            for (atom, asked) in [Atom::main(op), Atom::old_name(op)].into_iter().zip(asked) {
                let forced = implied[atom.index() - first.index()] || (logged && log_is_cut);
                let Some(most) =
                    (forced || asked.is_some()).then(|| self.loss_of(atom, point)).flatten()
                else {
                    continue;
                };
                let stands = |asked: &Loss| match asked.part {
                    Part::SizeAlone(end) => timeline
                        .data(op)
                        .and_then(DataEffect::cleared)
                        .is_some_and(|span| span.start < end && end <= span.end),
                    _ => !forced && self.is_partial(*asked, most),
                };
                lost.push(asked.filter(stands).unwrap_or(most));
                while let Some(&(earlier, later)) = order.next_if(|(earlier, _)| *earlier <= atom) {
                    if let Some(slot) =
                        implied.get_mut(later.index() - first.index()).filter(|_| earlier == atom)
                    {
                        (*slot, last_implied) = (true, last_implied.max(later));
                    }
                }
            }
        }
    }

    /// Whether `asked` stops a file's growth short of its end, and not as short as `most` does.
    pub(crate) fn is_partial(&self, asked: Loss, most: Loss) -> bool {
        // XFS sets the size once, when `fallocate` has allocated every block.
        let is_gradual = |data: &&DataEffect| {
            data.growth_unit().is_some()
                && (data.written.is_some() || self.rules().model != Model::Xfs)
        };
        let appends_to =
            self.timeline().data(asked.op).filter(is_gradual).map_or(0, |data| data.new_size);
        matches!((asked.part, most.part), (Part::Size(size), Part::Size(least)) if least < size && size < appends_to)
    }

    /// `pending` without `kept` and all that must reach the disk before it.
    pub(crate) fn all_but(&self, kept: OpId, pending: &[Loss], point: Point) -> Vec<Loss> {
        let timeline = self.timeline();
        let oldest = Atom::main(pending.first().map_or(kept, |loss| loss.op.min(kept))).index();
        let mut needed = vec![false; Atom::main(kept).index() + 2 - oldest];
        let mut queue: Vec<Atom> = timeline.atoms(kept).collect();
        while let Some(atom) = queue.pop() {
            let at_risk = timeline
                .prerequisites(atom)
                .filter(|&earlier| self.loss_of(earlier, point).is_some());
            let slots =
                at_risk.filter_map(|earlier| Some((earlier, earlier.index().checked_sub(oldest)?)));
            queue.extend(
                slots
                    .filter(|&(_, slot)| !std::mem::replace(&mut needed[slot], true))
                    .map(|(earlier, _)| earlier),
            );
        }
        let in_log = self.rules().model.has_log() && timeline.is_logged(kept);
        let stays = |loss: &Loss| {
            loss.op == kept
                || loss.atom().is_some_and(|atom| needed.get(atom.index() - oldest) == Some(&true))
                || (in_log && loss.op < kept && timeline.is_logged(loss.op))
        };
        pending.iter().filter(|loss| !stays(loss)).copied().collect()
    }

    /// The state that `crash` leaves. It must come from [`Self::crash`].
    pub fn state(&self, crash: &Crash) -> State {
        self.state_from(self.timeline().tree_at(crash.point), crash)
    }

    /// As [`Self::state`], given the tree that the program saw at the crash.
    pub(crate) fn state_from(&self, mut tree: Tree, crash: &Crash) -> State {
        let timeline = self.timeline();
        let mut files: BTreeMap<Inode, Vec<Loss>> = BTreeMap::new();
        for &loss in crash.lost.iter().rev() {
            match &timeline.step(loss.op).effect {
                Effect::Names(cells) => {
                    let undone = cells.iter().filter(|cell| Some(cell.atom) == loss.atom());
                    undone.for_each(|cell| tree.set_entry(&cell.place, cell.before));
                }
                Effect::Attrs { inode, before } => tree.set_attrs(*inode, before.clone()),
                Effect::Data(data) => files.entry(data.inode).or_default().push(loss),
                Effect::None | Effect::LedToBy(_) => {}
            }
        }
        for (inode, losses) in files {
            if let Some(content) = tree.content(inode) {
                let content = self.undo_data(content.clone(), inode, &losses, crash.point);
                tree.set_content(inode, content);
            }
        }
        State { tree, acked: timeline.acked_at(crash.point), epoch: timeline.epoch_at(crash.point) }
    }

    /// Takes `losses`, newest first, out of a file.
    ///
    /// A sector reaches the disk whole, with every earlier write to it. So going back in time, a
    /// write that arrived settles its sectors, and no older loss may touch them.
    ///
    /// Each operation's offsets are those of its own time. So going back also undoes every
    /// [`Shift`], and those that arrived are applied again at the end.
    pub(crate) fn undo_data(
        &self,
        mut content: Content,
        inode: Inode,
        mut losses: &[Loss],
        point: Point,
    ) -> Content {
        let timeline = self.timeline();
        let ops = timeline.data_ops(inode);
        let size = losses.iter().rev().find_map(|loss| timeline.size_without(*loss));
        let size = size.unwrap_or(content.size());
        content.set_size(size.max(content.size()));
        let mut settled: RangeSet<u64> = RangeSet::new();
        // Lost appends come in long runs, and each run is zeroed at once.
        let mut hole = Span::at(0, 0);
        // Nothing past the end can show, and nothing outside what was lost needs settling.
        let is_shifted = timeline.is_shifted(inode);
        let visible = if is_shifted { Span::ALL } else { Span::at(0, size) };
        let shown = |span: Span| span.overlap(visible);
        let undone = |loss: &Loss| match (loss.part, timeline.data(loss.op)?) {
            (Part::Bytes(span), _) => shown(span),
            (Part::SizeAlone(start), data) => shown(Span { start, end: data.old_size }),
            (_, data) => shown(data.truncated()?),
        };
        let hull = losses
            .iter()
            .filter_map(undone)
            .reduce(|a, b| Span { start: a.start.min(b.start), end: a.end.max(b.end) });
        let Some(hull) = is_shifted.then_some(Span::ALL).or(hull) else {
            content.set_size(size);
            return content;
        };
        let mut arrived_shifts = Vec::new();
        for &op in ops[..ops.partition_point(|op| op.after() <= point)].iter().rev() {
            let Some(data) = timeline.data(op).filter(|_| !losses.is_empty()) else { break };
            let (own, older) =
                losses.split_at(losses.iter().take_while(|loss| loss.op == op).count());
            losses = older;
            if let Some(shift) = data.shift {
                content.zero(std::mem::replace(&mut hole, Span::at(0, 0)));
                let inserted = undo_shift(&mut content, &mut settled, shift, &data.before);
                arrived_shifts.extend(own.is_empty().then_some((shift, inserted)));
                continue;
            }
            for gap in own
                .iter()
                .filter_map(undone)
                .flat_map(|span| settled.gaps(&span.range()).map(Span::from).collect::<Vec<Span>>())
            {
                let plain = data.before.is_empty() && !self.rules().stale_garbage;
                if plain && gap.end == hole.start {
                    hole.start = gap.start;
                    continue;
                }
                content
                    .zero(std::mem::replace(&mut hole, if plain { gap } else { Span::at(0, 0) }));
                if !plain {
                    self.restore(&mut content, data, gap);
                }
            }
            // What arrived is what lies before, between and after the lost runs, which are newest first.
            let has_cut =
                data.new_size < data.old_size && own.iter().all(|loss| loss.atom().is_none());
            let cut = has_cut.then_some(Span { start: data.new_size, end: MAX_FILE_BYTES });
            if let Some(mut rest) = data.written.or(cut) {
                let lost_runs = own.iter().filter_map(|loss| {
                    if let Part::Bytes(span) = loss.part { Some(span) } else { None }
                });
                for run in lost_runs.chain([Span::at(rest.start, 0)]) {
                    let arrived = Some(Span { start: run.end, end: rest.end })
                        .filter(|span| !span.is_empty());
                    let unit = if has_cut { 1 } else { SECTOR_BYTES };
                    settled.extend(
                        arrived.and_then(|span| span.widened(unit).overlap(hull)).map(Span::range),
                    );
                    rest.end = run.start;
                }
            }
            if let Some(&Loss { part: Part::SizeAlone(end), .. }) = own.first() {
                settled.insert(data.new_size..end);
            }
        }
        // A hole at the end is cut off with the rest, so that its page is hashed once.
        if hole.end == size && !is_shifted {
            content.set_size(hole.start)
        } else {
            content.zero(hole)
        }
        for (shift, inserted) in arrived_shifts.into_iter().rev() {
            content.shift(shift);
            inserted.iter().for_each(|(offset, piece)| content.write(*offset, piece));
        }
        content.set_size(size);
        content
    }

    /// Puts back what `span` held before `data`.
    fn restore(&self, content: &mut Content, data: &DataEffect, span: Span) {
        content.zero(span);
        let first = data
            .before
            .partition_point(|(offset, piece)| offset + piece.len() as u64 <= span.start);
        for (offset, piece) in &data.before[first..] {
            let Some(part) = Span::at(*offset, piece.len() as u64).overlap(span) else { break };
            content.write(
                part.start,
                &piece.slice((part.start - offset) as usize..(part.end - offset) as usize),
            );
        }
        // A sector that this write was the first to touch holds whatever the disk held.
        let fresh =
            Span { start: data.old_size.next_multiple_of(SECTOR_BYTES), end: MAX_FILE_BYTES };
        if let Some(fresh) = fresh.overlap(span).filter(|_| self.rules().stale_garbage) {
            for sector in fresh.sectors().iter().map(|sector| sector.span()) {
                let garbage =
                    Random::new(Seed(sector.start), "stale garbage").bytes(SECTOR_BYTES as usize);
                content.write(sector.start, &Bytes::from(garbage));
            }
        }
    }
}

/// Moves `content` and its `settled` ranges back to the offsets that they had before `shift`, and
/// puts back what a collapse `removed`. Returns what had been written in an inserted range.
fn undo_shift(
    content: &mut Content,
    settled: &mut RangeSet<u64>,
    shift: Shift,
    removed: &[(u64, Bytes)],
) -> Vec<(u64, Bytes)> {
    let inserted = match shift {
        Shift::Insert(span) => content.pieces(span),
        Shift::Collapse(_) => Vec::new(),
    };
    content.shift(shift.inverse());
    removed.iter().for_each(|(offset, piece)| content.write(*offset, piece));
    let relocated = settled.iter().flat_map(|range| shift.inverse().relocate(range.clone().into()));
    *settled = relocated.map(Span::range).collect();
    inserted
}
