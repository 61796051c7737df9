//! A trace, a crash and the trees on either side of it, for the HTML page.

use std::collections::{BTreeMap, BTreeSet};

use brownout_base::{Cell, Drawing, Figure, Status, Step, StepKind, counted, printable};
use brownout_explore::{Witness, Wreck, some_of};
use brownout_model::{Body, Change, Loss, Node, OpId, Timeline, Tree, TreePath, row, who};

const MOST_STEPS: usize = 1000;
const MOST_PATHS: usize = 300;
/// A crash is shown with so many operations before it, after it, and of those that it loses.
const BEFORE: u32 = 60;
const AFTER: u32 = 6;
const MOST_LOST: usize = 60;

fn kind(change: &Change) -> StepKind {
    match change {
        Change::Create { .. }
        | Change::Link { .. }
        | Change::Unlink { .. }
        | Change::Rename { .. }
        | Change::Exchange { .. } => StepKind::Name,
        Change::Sync { .. } | Change::SyncAll => StepKind::Sync,
        Change::Ack { .. } => StepKind::Acknowledgement,
        Change::Fault { .. } | Change::FailedSync { .. } => StepKind::Fault,
        // A hint promises nothing, so it must not look like a sync.
        Change::Write { .. }
        | Change::Zero { .. }
        | Change::Resize { .. }
        | Change::Shift { .. }
        | Change::Attr { .. }
        | Change::Hint { .. } => StepKind::Data,
    }
}

/// `lost` is what a crash takes of `op`.
fn step(timeline: &Timeline, op: OpId, lost: &[Loss]) -> Step {
    let ([call, object, fate], kind) = (row(timeline, op, lost), kind(timeline.change(op)));
    let lane = match kind {
        StepKind::Acknowledgement => "(stdout)".to_owned(),
        _ => match timeline.new_path(op).unwrap_or(timeline.path(op)) {
            path if path.name().is_none() => "(data directory)".to_owned(),
            path => path.to_string(),
        },
    };
    let fate = Some(fate).filter(|fate| !fate.is_empty());
    Step { number: op.after().0, kind, lane, call, object, who: who(timeline, op), fate }
}

fn node<'a>(tree: &'a Tree, path: &TreePath) -> Option<&'a Node> {
    tree.node(tree.lookup(path.as_bytes())?)
}

/// It shows no file's bytes, since a page is shared more freely than evidence.
fn describe(node: Option<&Node>) -> String {
    let Some(Node { body, attrs, .. }) = node else { return "absent".to_owned() };
    match body {
        Body::File(content) => {
            format!("{}, mode {:o}", counted(content.size(), "byte"), attrs.mode)
        }
        Body::Dir(_) => "directory".to_owned(),
        Body::Symlink(target) => format!("link to {}", printable(target)),
        Body::Fifo => "pipe".to_owned(),
        Body::Socket => "socket".to_owned(),
    }
}

fn table(title: &str, heading: &[&str], mut rows: Vec<Vec<Cell>>, all: usize) -> Figure {
    let caption =
        if all > rows.len() { format!("{} of {all} paths.", rows.len()) } else { String::new() };
    rows.insert(0, heading.iter().copied().map(Cell::from).collect());
    Figure::new(title, Drawing::Table(rows)).captioned(caption)
}

/// The operations of a run, and the paths that they touch. Each title starts with `prefix`.
pub(crate) fn of_trace(timeline: &Timeline, prefix: &str) -> [Figure; 2] {
    let steps = timeline.ops().take(MOST_STEPS).map(|op| step(timeline, op, &[])).collect();
    let (all, mut paths) = (timeline.end().index(), BTreeMap::<&TreePath, [u64; 3]>::new());
    for op in timeline.ops() {
        let kinds = [StepKind::Data, StepKind::Name, StepKind::Sync];
        let Some(column) = kinds.iter().position(|known| *known == kind(timeline.change(op)))
        else {
            continue;
        };
        for path in [timeline.path(op)].into_iter().chain(timeline.new_path(op)) {
            paths.entry(path).or_default()[column] += 1;
        }
    }
    let trees = [timeline.trace().start.clone(), timeline.tree_at(timeline.end())];
    let rows = paths.iter().take(MOST_PATHS).map(|(path, counts)| {
        let states = trees.iter().map(|tree| describe(node(tree, path)));
        [path.to_string()]
            .into_iter()
            .chain(states)
            .chain(counts.map(|count| count.to_string()))
            .map(Cell::from)
            .collect()
    });
    let caption = if all > MOST_STEPS {
        format!("The first {MOST_STEPS} of {all} operations. The evidence has all in trace.txt.")
    } else {
        String::new()
    };
    let heading =
        ["Path", "At the start", "At the end", "Changes of data", "Changes of name", "Syncs"];
    [
        Figure::new(format!("{prefix}The trace"), Drawing::Timeline { steps, crash: None })
            .captioned(caption),
        table(&format!("{prefix}The paths that it touches"), &heading, rows.collect(), paths.len()),
    ]
}

fn crash(wreck: &Wreck) -> Figure {
    let (timeline, point) = (&wreck.episode.timeline, wreck.crash.point.0);
    let lost: BTreeMap<OpId, &[Loss]> =
        wreck.crash.lost.chunk_by(|a, b| a.op == b.op).map(|parts| (parts[0].op, parts)).collect();
    let near =
        (point.saturating_sub(BEFORE)..timeline.end().0.min(point.saturating_add(AFTER))).map(OpId);
    let shown: BTreeSet<OpId> =
        near.chain(lost.keys().copied().take(MOST_LOST)).chain(timeline.fault()).collect();
    let steps =
        shown.iter().map(|op| step(timeline, *op, lost.get(op).copied().unwrap_or_default()));
    let run = if wreck.episode.after.is_some() { "recovery" } else { "workload" };
    let figure = Figure::new(
        format!("The crash of the {run}"),
        Drawing::Timeline { steps: steps.collect(), crash: Some(point) },
    );
    let all = timeline.end().index();
    if shown.len() == all {
        figure
    } else {
        figure.captioned(format!("{} of its {all} operations.", shown.len()))
    }
}

fn difference(before: Option<&Node>, after: Option<&Node>) -> String {
    match (before, after) {
        (Some(_), None) => "gone".to_owned(),
        (None, Some(_)) => "back".to_owned(),
        (Some(Node { body: Body::File(old), .. }), Some(Node { body: Body::File(new), .. }))
            if old.digest() != new.digest() =>
        {
            match &old.differences(new)[..] {
                [] => "another size".to_owned(),
                spans => format!(
                    "other bytes within {}",
                    some_of(spans.iter().map(|span| format!(
                        "{}..{}",
                        span.start,
                        span.end.min(old.size().max(new.size()))
                    )))
                ),
            }
        }
        _ if describe(before) != describe(after) => "changed".to_owned(),
        (Some(old), Some(new)) if old.attrs != new.attrs => "other attributes".to_owned(),
        _ => String::new(),
    }
}

fn trees(wreck: &Wreck) -> Figure {
    let trees = [&wreck.episode.timeline.tree_at(wreck.crash.point), &wreck.exhibit.tree];
    let paths: BTreeSet<TreePath> =
        trees.iter().flat_map(|tree| tree.paths()).map(|(path, ..)| path).collect();
    let compare = |path| {
        let [before, after] = trees.map(|tree| node(tree, path));
        (path, before, after, difference(before, after))
    };
    let mut compared: Vec<_> = paths.iter().map(compare).collect();
    compared.sort_by_key(|(.., difference)| difference.is_empty());
    let rows = compared.into_iter().take(MOST_PATHS).map(|(path, before, after, difference)| {
        vec![
            path.to_string().into(),
            describe(before).into(),
            describe(after).into(),
            Cell::toned(difference, Status::Fail),
        ]
    });
    let heading =
        ["Path", "Before: as the program saw it", "After: as the disk has it", "Difference"];
    table("The tree before and after the crash", &heading, rows.collect(), paths.len())
}

/// Each crash that leads to a finding, and what the last one leaves.
pub(crate) fn of_finding(witness: &Witness) -> Vec<Figure> {
    let (Witness::Crash(wreck) | Witness::Bereft(wreck) | Witness::Recovery(wreck, _)) = witness
    else {
        return Vec::new();
    };
    wreck.lineage().into_iter().map(crash).chain([trees(wreck)]).collect()
}
