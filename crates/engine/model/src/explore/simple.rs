//! The simple losses: ways to choose, with no randomness, what a crash loses of the changes at risk.

use super::every::alters;
use crate::crash::{Loss, Part};
use crate::durability::Durability;
use crate::timeline::{Atom, Timeline};
use crate::units::{Inode, OpId, PAGE_BYTES, Point, SECTOR_BYTES, Span};

/// The search for the sectors that a write changed looks at this many from each end of the write.
const MAX_SECTORS_SEARCHED: usize = 2048;

/// One way to choose the losses of a crash. It applies at any crash point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SimpleLoss {
    Nothing,
    Everything,
    /// Every unsynced byte and file size is lost, and every name arrives.
    Data,
    /// Every unsynced byte is lost, and sizes and names arrive.
    Bytes,
    /// Every unsynced name and attribute is lost, and the data arrives.
    Names,
    /// Only this operation is lost.
    Only(OpId),
    /// Everything is lost but this operation and what must reach the disk before it.
    AllBut(OpId),
    /// All data is lost but that of this operation, and every name arrives.
    AllDataBut(OpId),
    /// Every write that can be torn is torn.
    AllTorn(Tear),
    /// This write is torn, and the data of some other files is lost.
    Torn(OpId, Tear, OtherFiles),
}

/// Which part of a torn write is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tear {
    /// The first sector that it changed.
    Head,
    /// All that follows that sector. Of a one-sector append, the bytes but not the new size.
    /// Of an operation that is no write, its second step.
    Tail,
    /// The second of three or more sectors that it changed, so that a header and a footer agree
    /// about a damaged body. A larger gap would more often be noticed.
    Middle,
    /// The last sector that it changed. An append then ends at the sector boundary before it.
    End,
}

/// The files that lose their unsynced data while a write to another file is torn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OtherFiles {
    None,
    One(Inode),
    All,
}

impl SimpleLoss {
    /// What it loses of `pending`, which is all that is at risk at `point`.
    pub(super) fn losses(
        self,
        durability: &Durability<'_>,
        point: Point,
        pending: &[Loss],
    ) -> Vec<Loss> {
        let timeline = durability.timeline();
        let select = |wanted: &dyn Fn(&Loss) -> bool| -> Vec<Loss> {
            pending.iter().filter(|loss| wanted(loss)).copied().collect()
        };
        let file = |op: OpId| timeline.data(op).map(|data| data.inode);
        let is_data = |loss: &Loss| file(loss.op).is_some();
        match self {
            Self::Nothing => Vec::new(),
            Self::Everything => pending.to_vec(),
            Self::Data => select(&is_data),
            Self::Bytes => select(&|loss| matches!(loss.part, Part::Bytes(_))),
            Self::Names => select(&|loss| !is_data(loss)),
            Self::Only(op) => select(&|loss| loss.op == op),
            Self::AllBut(op) => durability.all_but(op, pending, point),
            Self::AllDataBut(op) => durability.all_but(op, &select(&is_data), point),
            Self::AllTorn(tear) => (pending.chunk_by(|a, b| a.op == b.op))
                .filter_map(|parts| tear.loss(timeline, parts[0].op))
                .collect(),
            Self::Torn(op, tear, others) => {
                let mut losses = select(&|loss| match others {
                    OtherFiles::None => false,
                    OtherFiles::One(inode) => file(loss.op) == Some(inode),
                    OtherFiles::All => is_data(loss) && file(loss.op) != file(op),
                });
                losses.extend(tear.loss(timeline, op));
                losses
            }
        }
    }
}

impl Tear {
    /// What is lost of `op`, if it can be torn in this way.
    ///
    /// Databases rewrite a whole page to change a few bytes. A tear shows only if it separates two
    /// sectors that changed, so the cut is placed by those.
    pub(super) fn loss(self, timeline: &Timeline, op: OpId) -> Option<Loss> {
        let Some((data, written)) = timeline.data(op).and_then(|data| Some((data, data.written?)))
        else {
            return unfinished(timeline, op).filter(|_| self == Self::Tail);
        };
        if data.is_untorn() {
            return None;
        }
        let sectors = written.sectors();
        let changed = |index: &u64| alters(timeline, op, sectors.nth(*index));
        let first = (0..sectors.count).take(MAX_SECTORS_SEARCHED).find(changed).unwrap_or(0);
        let last = (first..sectors.count).rev().take(MAX_SECTORS_SEARCHED).find(changed);
        let last = last.unwrap_or(sectors.count.saturating_sub(1));
        let second = (first + 1..last).take(MAX_SECTORS_SEARCHED).find(changed);
        let [first, last] = [first, last].map(|index| sectors.nth(index).span());
        let part = match self {
            Self::Tail if first == last && data.resizes() => Part::Bytes(written),
            _ if first == last => return None,
            Self::Head => Part::Bytes(first),
            Self::Tail => Part::Bytes(Span { start: first.end, end: written.end }),
            Self::Middle => Part::Bytes(sectors.nth(second?).span()),
            Self::End if data.resizes() && data.old_size < last.start => Part::Size(last.start),
            Self::End => Part::Bytes(last),
        };
        Some(Loss { op, part })
    }
}

/// The loss that leaves `op` half done, if it is no write and has two steps: a `fallocate` that
/// has grown the file part of the way, a truncation that has only cleared its last block, or a move
/// to another directory that has left the old name.
fn unfinished(timeline: &Timeline, op: OpId) -> Option<Loss> {
    let part = match timeline.data(op) {
        Some(data) => (data.interrupted_sizes().last().map(Part::Size))
            .or(data.cleared().map(|span| Part::SizeAlone(span.end)))?,
        None => timeline.atoms(op).any(Atom::is_old_name).then_some(Part::OldName)?,
    };
    Some(Loss { op, part })
}

/// More ways to lose some of one operation's `parts` and not all, at fixed positions.
pub(super) fn partial_losses(timeline: &Timeline, parts: &[Loss]) -> Vec<Vec<Loss>> {
    let op = parts[0].op;
    let mut forms: Vec<Vec<Loss>> =
        parts.iter().filter(|_| parts.len() > 1).map(|&part| vec![part]).collect();
    forms.extend(
        timeline
            .data(op)
            .and_then(|data| data.cleared())
            .map(|span| vec![Loss { op, part: Part::SizeAlone(span.end) }]),
    );
    let sizes = timeline.data(op).into_iter().flat_map(|data| data.interrupted_sizes());
    forms.extend(sizes.map(|size| vec![Loss { op, part: Part::Size(size) }]));
    let Some((data, written)) = timeline.data(op).and_then(|data| Some((data, data.written?)))
    else {
        return forms;
    };
    let sectors = written.sectors();
    if sectors.count < 2 {
        return forms;
    }
    let bytes = |span: Span| vec![Loss { op, part: Part::Bytes(span) }];
    let middle = sectors.nth(sectors.count / 2).span();
    let page = (written.start + 1).next_multiple_of(PAGE_BYTES);
    let mut cuts = vec![
        sectors.nth(1).span().start,
        sectors.nth(sectors.count - 1).span().start,
        middle.start,
        page,
    ];
    cuts.retain(|&cut| cut < written.end);
    for cut in cuts {
        forms.push(bytes(Span { start: cut, end: written.end }));
        forms.push(bytes(Span { start: written.start, end: cut }));
        if data.old_size < cut && data.resizes() {
            forms.push(vec![Loss { op, part: Part::Size(cut) }]);
        }
    }
    forms.push(bytes(Span::at(middle.start, SECTOR_BYTES)));
    forms
}
