//! Lists the changes that a crash can still undo after the workload has exited.

use std::collections::{BTreeMap, BTreeSet};

use brownout_model::{Change, DurabilityPoints, Loss, LostPart, TreePath};

use super::{RoleMap, permanent_paths};

/// The maximum number of paths that are tested for the list of changes that are not durable.
const MAX_LISTED_PATHS: usize = 50;

/// Describes each path, other than a cache or a log, that a crash after the workload's exit could
/// still change.
pub(crate) fn not_durable_at_exit(durability: &DurabilityPoints, roles: &RoleMap) -> Vec<String> {
    let timeline = durability.timeline();
    let permanent = permanent_paths(timeline);
    let mut at_risk: BTreeMap<&TreePath, (BTreeSet<&str>, Vec<Loss>)> = BTreeMap::new();
    for loss in durability.pending(timeline.end()) {
        let change = timeline.change(loss.op);
        let is_removal = matches!(change, Change::Unlink { .. }) || loss.part == LostPart::OldName;
        let (path, kind) = match (change, change.written_inode()) {
            (_, Some(inode)) => (timeline.last_path(inode), "contents"),
            (Change::Attr { inode, .. }, _) => (timeline.last_path(*inode), "attributes"),
            _ if is_removal => (timeline.path(loss.op), "removal"),
            _ => (timeline.new_path(loss.op).unwrap_or(timeline.path(loss.op)), "name"),
        };
        if (permanent.contains(path) || is_removal) && !roles.is_expendable(path) {
            let (kinds, losses) = at_risk.entry(path).or_default();
            kinds.insert(kind);
            losses.push(loss);
        }
    }
    let digest = timeline.final_tree().digest();
    let mut lines = Vec::new();
    for (path, (kinds, losses)) in at_risk.iter().take(MAX_LISTED_PATHS) {
        if durability.state(&durability.crash(timeline.end(), losses)).tree.digest() != digest {
            lines.push(format!("{path}: {}", Vec::from_iter(kinds.iter().copied()).join(", ")));
        }
    }
    if at_risk.len() > MAX_LISTED_PATHS {
        lines.push(format!("and up to {} more paths", at_risk.len() - MAX_LISTED_PATHS));
    }
    lines
}
