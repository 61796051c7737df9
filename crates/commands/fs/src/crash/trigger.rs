//! Recognises known patterns of operations and writes behind a finding, for its `trigger` note.
//!
//! One kernel defect shows up under many ids, because an id lists the workload's operations. The
//! trigger text stays the same, so an expectation's `observed` can match that defect and nothing
//! broader. Never reword it: the files in `crates/platform/block/known-defects`, and users' copies
//! of them, match the exact text.

use brownout_block::WriteLogEntry;
use brownout_model::TreePath;

use super::finding::FailedState;
use super::op::{FsOp, FsOpKind};
use super::workload::WorkloadTree;

const REPLACED_BY_RENAME: &str =
    "a rename replaced the missing file, and then only other files were synced";
const RENAME_UNDONE: &str =
    "the extra file was renamed without a sync, and its new name was then replaced";

/// The lines of the `trigger` note for `failure`.
pub(super) fn triggers(failure: &FailedState) -> Vec<String> {
    let Some(completed) = failure.violation.completed else { return Vec::new() };
    // The operation that was running may have affected the state too.
    let begun = &failure.workload.0[..failure.workload.0.len().min(completed + 1)];
    let rename = rename_pattern(begun, &failure.violation.detail).map(str::to_owned);
    sync_without_flush(failure, completed).into_iter().chain(rename).collect()
}

/// Describes a sync, among the first `completed` operations, that sent no flush and had a write
/// lost in the crash.
fn sync_without_flush(failure: &FailedState, completed: usize) -> Option<String> {
    let (trace, crash) = failure.crashes.first()?;
    trace.in_flight(crash).into_iter().find_map(|(entry, arrived)| {
        let index = failure.op_ends.partition_point(|&end| end <= entry);
        let op =
            failure.workload.0.get(index).filter(|op| index < completed && op.kind.is_sync())?;
        let start = index.checked_sub(1).map_or(0, |previous| failure.op_ends[previous]);
        let issued = trace.log.entries.get(start..*failure.op_ends.get(index)?)?;
        let is_lost = arrived < trace.log.entries[entry].span()?.len();
        (is_lost && !issued.contains(&WriteLogEntry::Flush))
            .then(|| format!("`{}` wrote to the disk and sent no flush", op.kind.name()))
    })
}

/// The trigger text for an unsynced rename in `ops` that explains the wrong file. `detail` is the
/// model's message, which starts with that file's path.
fn rename_pattern(ops: &[FsOp], detail: &str) -> Option<&'static str> {
    let (wrong, symptom) = detail.split_once(' ')?;
    let wrong = TreePath::new(wrong.as_bytes());
    let mut model = WorkloadTree::generic();
    let mut pattern = None;
    for (index, op) in ops.iter().enumerate() {
        let later = &ops[index + 1..];
        if let (FsOpKind::Rename, [from, to]) = (op.kind, &op.paths[..])
            && !later.iter().any(|op| op.syncs_name(&wrong))
        {
            let replaces = model.tree.lookup(to.as_bytes()).is_some();
            let is_replaced_later = later.iter().any(|op| op.new_name() == Some(to));
            pattern = pattern.or(match symptom {
                "is missing" if *to == wrong && replaces => Some(REPLACED_BY_RENAME),
                "should not exist" if *from == wrong && is_replaced_later => Some(RENAME_UNDONE),
                _ => None,
            });
        }
        op.apply(&mut model, 0)?;
    }
    pattern
}

#[cfg(test)]
mod tests {
    use brownout_block::FsSpec;

    use super::*;
    use crate::FsWorkload;

    fn pattern(workload: &str, detail: &str) -> Option<&'static str> {
        rename_pattern(&FsWorkload::try_from(workload.replace(';', "\n")).unwrap().0, detail)
    }

    #[test]
    fn a_rename_pattern_needs_the_right_symptom_on_an_unsynced_file() {
        assert_eq!(pattern("rename f a/f;fsync b", "a/f is missing"), Some(REPLACED_BY_RENAME));
        assert_eq!(pattern("rename f a/f;fsync a", "a/f is missing"), None);
        assert_eq!(pattern("rename f a/f;sync", "a/f is missing"), None);
        assert_eq!(pattern("rename f a/f;fsync b", "b is missing"), None);
        assert_eq!(pattern("rename f a/f;fsync b", "a/f has 0 bytes"), None);
        assert_eq!(pattern("rename f g;create f;fsync f", "g is missing"), None);
        assert_eq!(
            pattern("rename f g;rename a/f g;fsync b", "f should not exist"),
            Some(RENAME_UNDONE)
        );
    }

    #[test]
    fn the_known_defects_of_btrfs_use_this_wording() {
        let known = FsSpec::find("btrfs").unwrap().description().unwrap().known_defects().unwrap();
        assert!([REPLACED_BY_RENAME, RENAME_UNDONE].iter().all(|pattern| known.contains(pattern)));
    }
}
