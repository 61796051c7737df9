//! Describes the pattern of operations and writes behind a finding, if it is a recognised one.
//!
//! One kernel defect shows up under many ids, since an id lists the workload's operations. These
//! lines stay the same, so an expectation's `observed` can name the defect and nothing broader.
//! The files in `crates/platform/block/known-defects` depend on their wording.

use brownout_block::Entry;
use brownout_model::TreePath;

use super::step::{Step, Verb};
use super::trial::Failure;
use super::workload::{Ground, Steps, apply};

const REPLACED: &str = "a rename replaced the missing file, and then only other files were synced";
const UNDONE: &str =
    "the extra file was renamed without a sync, and its new name was then replaced";

/// The lines of the `trigger` note of `found`, which `steps` gave.
pub(super) fn triggers(steps: &Steps, found: &Failure) -> Vec<String> {
    let Some(ended) = found.flaw.after else { return Vec::new() };
    // The step that was running may have shaped the state too.
    let begun = &steps.0[..steps.0.len().min(ended + 1)];
    let rename = rename_pattern(begun, &found.flaw.said).map(str::to_owned);
    sync_without_flush(steps, found, ended).into_iter().chain(rename).collect()
}

/// Names a sync, among the first `ended` steps, that sent no flush and lost a write in the crash.
fn sync_without_flush(steps: &Steps, found: &Failure, ended: usize) -> Option<String> {
    let (tape, cut) = found.cuts.first()?;
    tape.in_flight(cut).into_iter().find_map(|(entry, arrived)| {
        let index = found.stamps.partition_point(|&stamp| stamp <= entry);
        let step = steps.0.get(index).filter(|step| index < ended && step.verb.is_sync())?;
        let start = index.checked_sub(1).map_or(0, |previous| found.stamps[previous]);
        let issued = tape.log.entries.get(start..*found.stamps.get(index)?)?;
        let is_lost = arrived < tape.log.entries[entry].span()?.len();
        (is_lost && !issued.contains(&Entry::Flush))
            .then(|| format!("`{}` wrote to the disk and sent no flush", step.verb.name()))
    })
}

/// How an unsynced rename among `steps` bears on the file that the judge `said` is wrong.
fn rename_pattern(steps: &[Step], said: &str) -> Option<&'static str> {
    let (wrong, symptom) = said.split_once(' ')?;
    let (wrong, Ground { start: mut tree, defaults }) =
        (TreePath::new(wrong.as_bytes()), Ground::imagined());
    let mut pattern = None;
    for (index, step) in steps.iter().enumerate() {
        let later = &steps[index + 1..];
        if let (Verb::Rename, [from, to]) = (step.verb, &step.paths[..])
            && !later.iter().any(|step| step.syncs_name(&wrong))
        {
            let replaces = tree.lookup(to.as_bytes()).is_some();
            let is_replaced_later = later.iter().any(|step| step.new_name() == Some(to));
            pattern = pattern.or(match symptom {
                "is missing" if *to == wrong && replaces => Some(REPLACED),
                "should not exist" if *from == wrong && is_replaced_later => Some(UNDONE),
                _ => None,
            });
        }
        apply(step, &mut tree, &defaults, 0)?;
    }
    pattern
}

#[cfg(test)]
mod tests {
    use brownout_block::Filesystem;

    use super::*;

    fn pattern(workload: &str, said: &str) -> Option<&'static str> {
        rename_pattern(&Steps::try_from(workload.replace(';', "\n")).unwrap().0, said)
    }

    #[test]
    fn a_pattern_needs_its_symptom_its_file_and_no_sync_of_that() {
        assert_eq!(pattern("rename f a/f;fsync b", "a/f is missing"), Some(REPLACED));
        assert_eq!(pattern("rename f a/f;fsync a", "a/f is missing"), None);
        assert_eq!(pattern("rename f a/f;sync", "a/f is missing"), None);
        assert_eq!(pattern("rename f a/f;fsync b", "b is missing"), None);
        assert_eq!(pattern("rename f a/f;fsync b", "a/f has 0 bytes"), None);
        assert_eq!(pattern("rename f g;create f;fsync f", "g is missing"), None);
        assert_eq!(pattern("rename f g;rename a/f g;fsync b", "f should not exist"), Some(UNDONE));
    }

    #[test]
    fn the_known_defects_of_btrfs_use_this_wording() {
        let known = Filesystem::find("btrfs").unwrap().describe().unwrap().known_defects().unwrap();
        assert!([REPLACED, UNDONE].iter().all(|pattern| known.contains(pattern)));
    }
}
