//! Lists the changes that a crash can still undo after the workload has exited.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use brownout_model::{Change, Durability, Loss, Part, TreePath};

/// The most paths that are tried for the list of what is not durable.
const MOST_LISTED: usize = 50;

/// A line for each path whose last change a crash after the workload's end could still undo.
pub(crate) fn not_durable_at_exit(
    durability: &Durability<'_>,
    judged: impl Fn(&TreePath) -> bool,
) -> Vec<String> {
    let timeline = durability.timeline();
    let last = timeline.tree_at(timeline.end());
    let lasting: HashSet<TreePath> = timeline
        .trace()
        .start
        .paths()
        .into_iter()
        .chain(last.paths())
        .map(|(path, ..)| path)
        .collect();
    let mut risks: BTreeMap<&TreePath, (BTreeSet<&str>, Vec<Loss>)> = BTreeMap::new();
    for loss in durability.pending(timeline.end()) {
        let (path, what) = match timeline.change(loss.op) {
            Change::Write { inode, .. }
            | Change::Zero { inode, .. }
            | Change::Shift { inode, .. }
            | Change::Resize { inode, .. } => (timeline.last_path(*inode), "contents"),
            Change::Attr { inode, .. } => (timeline.last_path(*inode), "attributes"),
            Change::Unlink { .. } => (timeline.path(loss.op), "removal"),
            _ if loss.part == Part::OldName => (timeline.path(loss.op), "removal"),
            _ => (timeline.new_path(loss.op).unwrap_or(timeline.path(loss.op)), "name"),
        };
        if (lasting.contains(path) || what == "removal") && judged(path) {
            let (kinds, losses) = risks.entry(path).or_default();
            kinds.insert(what);
            losses.push(loss);
        }
    }
    let digest = last.digest();
    let shows = |losses: &[Loss]| {
        durability.state(&durability.crash(timeline.end(), losses)).tree.digest() != digest
    };
    let listed = risks.iter().take(MOST_LISTED).filter(|(_, (_, losses))| shows(losses));
    let lines = listed.map(|(path, (kinds, _))| {
        format!("{path}: {}", kinds.iter().copied().collect::<Vec<&str>>().join(", "))
    });
    lines
        .chain(
            (risks.len() > MOST_LISTED)
                .then(|| format!("and up to {} more paths", risks.len() - MOST_LISTED)),
        )
        .collect()
}
