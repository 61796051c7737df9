//! Rewrites a workload so that a name which a file holds only briefly imposes no ordering.
//!
//! The persistence models keep all changes to one name in order. A filesystem that logs the current
//! names of a synced file, as Btrfs does, need not: after `unlink f; create f; rename f g; fsync g`
//! it can recover both the old `f` and the new `g`. That breaks no promise and loses no data. The
//! models allow it once the new file has a unique name instead of `f`.

use brownout_model::TreePath;

use super::op::FsOp;
use super::op::FsOpKind::{Link, Rename, Rmdir, Unlink};
use super::workload::WorkloadTree;

/// Returns `ops` with each transient name replaced by a unique name, or `None` if there is no
/// transient name. A name is transient if it was unused when it was created, and is removed again
/// before any sync could make it durable.
pub(super) fn with_unique_transient_names(ops: &[FsOp]) -> Option<Vec<FsOp>> {
    let mut model = WorkloadTree::generic();
    let mut rewritten = ops.to_vec();
    for index in 0..ops.len() {
        if let Some(name) = rewritten[index].new_name().cloned()
            && model.tree.lookup(name.as_bytes()).is_none()
            && let Some(last) = removal_index(&rewritten, index, &name)
        {
            // A workload's own paths cannot contain `~`, so this name is unique.
            let unique = format!("{name}~{index}");
            for path in rewritten[index..=last].iter_mut().flat_map(|op| &mut op.paths) {
                if is_within(path, &name) {
                    let rest = &path.as_bytes()[name.as_bytes().len()..];
                    *path = TreePath::new(&[unique.as_bytes(), rest].concat());
                }
            }
        }
        rewritten[index].apply(&mut model, 0)?;
    }
    (rewritten != ops).then_some(rewritten)
}

/// Whether `path` is `ancestor` or lies beneath it.
fn is_within(path: &TreePath, ancestor: &TreePath) -> bool {
    let rest = path.as_bytes().strip_prefix(ancestor.as_bytes());
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

/// The index of the operation that removes the `name` which operation `first` created. Returns
/// `None` if the name is never removed, or may first be synced, replaced or moved with its
/// directory.
fn removal_index(ops: &[FsOp], first: usize, name: &TreePath) -> Option<usize> {
    // A sync through another link can make this name durable too.
    let mut may_have_links = ops[..=first].iter().any(|op| op.kind == Link);
    for (index, op) in ops.iter().enumerate().skip(first + 1) {
        may_have_links |= op.kind == Link;
        let is_beneath = op.paths.iter().any(|path| is_within(path, name));
        match op.kind {
            Rename | Unlink | Rmdir if op.paths.first() == Some(name) => return Some(index),
            Rename if op.paths.iter().any(|path| is_within(name, path)) => return None,
            kind if kind.is_sync() && (may_have_links || is_beneath || op.syncs_name(name)) => {
                return None;
            }
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::workload::FsWorkload;
    use super::*;

    fn rewritten(workload: &str) -> Option<String> {
        let ops = FsWorkload::try_from(workload.replace(';', "\n")).unwrap();
        let ops = FsWorkload(with_unique_transient_names(&ops.0)?);
        Some(ops.to_string().trim_end().replace('\n', ";"))
    }

    #[test]
    fn only_a_name_that_was_free_and_was_never_synced_is_replaced() {
        assert_eq!(
            rewritten("unlink f;create f;rename f g;fsync g").unwrap(),
            "unlink f;create f~1;rename f~1 g;fsync g"
        );
        assert_eq!(
            rewritten("mkdir c;create c/f;rename c d").unwrap(),
            "mkdir c~0;create c~0/f;rename c~0 d"
        );
        for kept in [
            "rename f g;create f;fsync f",
            "create g;fsync g;rename g h",
            "create g;fsync .;unlink g",
            "rename f a/f;rename a/f g",
            "create g;rename f g;unlink g",
            "create a/g;rename a c;unlink c/g",
        ] {
            assert_eq!(rewritten(kept), None, "{kept}");
        }
    }
}
