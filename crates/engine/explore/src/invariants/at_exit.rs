//! Lists the changes that a crash can still undo after the workload has exited.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use brownout_model::{Change, Durability, Loss, LostPart, TreePath};

/// The maximum number of paths that are tested for the list of changes that are not durable.
const MAX_LISTED_PATHS: usize = 50;

/// Describes each included path that a crash after the workload's exit could still change.
pub(crate) fn not_durable_at_exit(
    durability: &Durability<'_>,
    is_included: impl Fn(&TreePath) -> bool,
) -> Vec<String> {
    let timeline = durability.timeline();
    let last = timeline.tree_at(timeline.end());
    let permanent: HashSet<TreePath> = timeline
        .trace()
        .start
        .paths()
        .into_iter()
        .chain(last.paths())
        .map(|(path, ..)| path)
        .collect();
    let mut at_risk: BTreeMap<&TreePath, (BTreeSet<&str>, Vec<Loss>)> = BTreeMap::new();
    for loss in durability.pending(timeline.end()) {
        let (path, kind) = match timeline.change(loss.op) {
            Change::Write { inode, .. }
            | Change::Zero { inode, .. }
            | Change::Shift { inode, .. }
            | Change::Resize { inode, .. } => (timeline.last_path(*inode), "contents"),
            Change::Attr { inode, .. } => (timeline.last_path(*inode), "attributes"),
            Change::Unlink { .. } => (timeline.path(loss.op), "removal"),
            _ if loss.part == LostPart::OldName => (timeline.path(loss.op), "removal"),
            _ => (timeline.new_path(loss.op).unwrap_or(timeline.path(loss.op)), "name"),
        };
        if (permanent.contains(path) || kind == "removal") && is_included(path) {
            let (kinds, losses) = at_risk.entry(path).or_default();
            kinds.insert(kind);
            losses.push(loss);
        }
    }
    let digest = last.digest();
    let changes_tree = |losses: &[Loss]| {
        durability.state(&durability.crash(timeline.end(), losses)).tree.digest() != digest
    };
    let listed =
        at_risk.iter().take(MAX_LISTED_PATHS).filter(|(_, (_, losses))| changes_tree(losses));
    let lines = listed.map(|(path, (kinds, _))| {
        format!("{path}: {}", kinds.iter().copied().collect::<Vec<&str>>().join(", "))
    });
    lines
        .chain(
            (at_risk.len() > MAX_LISTED_PATHS)
                .then(|| format!("and up to {} more paths", at_risk.len() - MAX_LISTED_PATHS)),
        )
        .collect()
}
