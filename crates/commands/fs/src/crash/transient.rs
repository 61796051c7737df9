//! Rewrites a workload so that a name which a file holds only briefly orders nothing.
//!
//! The models keep all changes to one name in order. A filesystem that logs the current names of a
//! synced file, as Btrfs does, need not: after `unlink f; create f; rename f g; fsync g` it can
//! recover both the old `f` and the new `g`. That breaks no promise and loses no data. The models
//! allow it once the new file has a name of its own in place of `f`.

use brownout_model::TreePath;

use super::step::{Step, Verb};
use super::workload::{Ground, apply};

/// `steps`, with a unique name in place of each that is given while it is free and is taken away
/// again before a sync could make it durable. None if they have no such name.
pub(super) fn with_unique_transient_names(steps: &[Step]) -> Option<Vec<Step>> {
    let Ground { start: mut tree, defaults } = Ground::imagined();
    let mut rewritten = steps.to_vec();
    for index in 0..steps.len() {
        if let Some(name) = rewritten[index].new_name().cloned()
            && tree.lookup(name.as_bytes()).is_none()
            && let Some(last) = end_of_name(&rewritten, index, &name)
        {
            // No path of a workload has a `~`.
            let unique = format!("{name}~{index}");
            for path in rewritten[index..=last].iter_mut().flat_map(|step| &mut step.paths) {
                if is_within(path, &name) {
                    let rest = &path.as_bytes()[name.as_bytes().len()..];
                    *path = TreePath::new(&[unique.as_bytes(), rest].concat());
                }
            }
        }
        apply(&rewritten[index], &mut tree, &defaults, 0)?;
    }
    (rewritten != steps).then_some(rewritten)
}

/// Whether `path` is `ancestor` or lies beneath it.
fn is_within(path: &TreePath, ancestor: &TreePath) -> bool {
    let rest = path.as_bytes().strip_prefix(ancestor.as_bytes());
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

/// The index of the step that takes away the `name` which step `first` gave. None if the name
/// stays, or if it may be synced, be replaced or move with its directory before then.
fn end_of_name(steps: &[Step], first: usize, name: &TreePath) -> Option<usize> {
    // A sync through another link can make this name durable too.
    let mut may_have_links = steps[..=first].iter().any(|step| step.verb == Verb::Link);
    for (index, step) in steps.iter().enumerate().skip(first + 1) {
        may_have_links |= step.verb == Verb::Link;
        let is_beneath = step.paths.iter().any(|path| is_within(path, name));
        match step.verb {
            Verb::Rename | Verb::Unlink | Verb::Rmdir if step.paths.first() == Some(name) => {
                return Some(index);
            }
            Verb::Rename if step.paths.iter().any(|path| is_within(name, path)) => return None,
            verb if verb.is_sync() && (may_have_links || is_beneath || step.syncs_name(name)) => {
                return None;
            }
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::workload::Steps;
    use super::*;

    fn rewritten(workload: &str) -> Option<String> {
        let steps = Steps::try_from(workload.replace(';', "\n")).unwrap();
        let steps = Steps(with_unique_transient_names(&steps.0)?);
        Some(steps.to_string().trim_end().replace('\n', ";"))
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
