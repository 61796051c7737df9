//! The built-in rule, which decides whether a crash state is acceptable when there is no `--check`.
//!
//! The rule fails only a loss that the trace proves: a crash destroys durable data while the data's
//! replacement is not yet on the disk.
//!
//! - A file's contents are *durable* once no crash can lose its bytes or every path to it.
//! - A file is *destroyed* when its last name is removed or renamed over, or it is truncated to
//!   zero.
//! - Its *replacement* is the file that takes its name. If no file does, and the workload read the
//!   destroyed file, the replacement is a file that was written after that read. A file with no
//!   replacement was deleted, which is not a loss.
//! - A state must hold all durable contents, or their replacement, or the replacement of that.
//!
//! Where only the program knows whether a state is recoverable, the state is *undecidable* and the
//! run is could-not-run. [`lifetimes`] follows each file through the trace, [`replacements`]
//! matches destroyed files with their replacements, and [`builder`] turns both into a rule.

mod builder;
mod lifetimes;
mod replacements;

use std::collections::HashMap;

use brownout_model::{CrashPoint, CrashRules, FileContent, FileTree, OpId, TreePath};

use self::replacements::Disposition::{self, Deleted, Kept, Replaced};
use self::replacements::ReplacementDoubt;

/// What the built-in rule depends on, other than the trace.
#[derive(Clone, Copy)]
pub(crate) struct RuleSettings {
    pub(crate) rules: CrashRules,
    /// Whether a recovery runs before the rule is applied to a state.
    pub(crate) has_recovery: bool,
    /// Whether the workload left files outside the data directory.
    pub(crate) writes_outside: bool,
}

/// The built-in rule for one trace: the file versions that every crash state must contain.
#[derive(Clone)]
pub(crate) struct BuiltInRule {
    versions: Vec<FileVersion>,
    /// The versions that a state must hold, each with the point from which it is durable.
    durable: Vec<(usize, CrashPoint)>,
    /// The versions whose data is synced but whose name is never durable, each with the point from
    /// which the data is durable.
    never_named: Vec<(usize, CrashPoint)>,
    /// The versions that may be journals, each with the operations that sync and destroy it.
    journals: Vec<(usize, OpId, Option<OpId>)>,
    /// The digests of the files at the start.
    start: HashMap<TreePath, u128>,
    pub(crate) settings: RuleSettings,
    /// Set if the rule cannot pass this trace whatever its states, with the reason.
    pub(crate) undecidable: Option<String>,
}

/// The contents that a file had at one moment.
#[derive(Clone)]
struct FileVersion {
    size: u64,
    digest: u128,
    /// Whether the file was appended to later, so that a crash state may hold a longer file.
    may_grow: bool,
    /// The path by which messages name this version.
    path: TreePath,
    /// The paths at which this version counts as present.
    paths: Vec<TreePath>,
    /// What became of this version. Its replacements index [`BuiltInRule::versions`].
    disposition: Disposition<usize>,
}

/// Whether a crash state contains a file version or its replacement.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Presence {
    Lost,
    /// The state contains some, but not all, of the files that may be the replacement.
    Partial,
    Present,
}

/// The built-in rule's result for one crash state.
pub(crate) enum RuleResult {
    Intact,
    /// The trace cannot tell whether the program recovers from the state, for this reason.
    Undecidable(String),
    /// The state has lost durable data, as this describes.
    Loss(String),
}

impl FileVersion {
    fn matches(&self, content: &FileContent) -> bool {
        if !self.may_grow || content.size() <= self.size {
            return content.digest() == self.digest;
        }
        let mut prefix = content.clone();
        prefix.set_size(self.size);
        prefix.digest() == self.digest
    }

    fn is_present(&self, tree: &FileTree) -> bool {
        self.paths.iter().filter_map(|path| tree.content_at(path)).any(|found| self.matches(found))
    }

    /// Describes how this version is damaged in `tree`, such as "f is missing". `otherwise` is the
    /// text for a file that exists and is not empty.
    fn describe_damage(&self, tree: &FileTree, otherwise: &str) -> String {
        match tree.content_at(&self.path).map(FileContent::size) {
            None => format!("{} is missing", self.path),
            Some(0) => format!("{} is empty", self.path),
            Some(_) => format!("{} {otherwise}", self.path),
        }
    }
}

impl BuiltInRule {
    /// The earliest point at which the rule requires any data. `None` if it never does.
    pub(crate) fn first_required_point(&self) -> Option<CrashPoint> {
        self.durable.iter().map(|&(_, from)| from).min()
    }

    /// The rule for a rerun with a fault. That run has different crash points, so the rule requires
    /// only the data that is durable at the start and is never deleted.
    pub(crate) fn for_rerun(&self) -> Self {
        let excused = self.presence(|version| matches!(version.disposition, Deleted(_)));
        let mut rule = self.clone();
        let is_required = |index: usize| excused[index] == Presence::Lost;
        rule.durable.retain(|&(index, from)| from == CrashPoint(0) && is_required(index));
        rule.never_named.clear();
        rule
    }

    /// Applies the rule to `tree`, which a crash in the epoch that begins at `epoch` has left.
    pub(crate) fn evaluate(&self, tree: &FileTree, epoch: CrashPoint) -> RuleResult {
        let presence = self.presence(|version| {
            matches!(version.disposition, Deleted(op) if op.after() <= epoch)
                || version.is_present(tree)
        });
        let mut result = RuleResult::Intact;
        for &(index, _) in self.durable.iter().filter(|(_, from)| *from <= epoch) {
            let doubt = match presence[index] {
                Presence::Present => continue,
                _ if self.is_rolled_back(index, tree) => continue,
                Presence::Partial => Some(self.partial_reason(index).to_owned()),
                Presence::Lost => self.recovery_hint(index, tree),
            };
            let loss = self.describe_loss(index, tree);
            match doubt {
                Some(doubt) => result = RuleResult::Undecidable(format!("{loss}, but {doubt}")),
                None => return RuleResult::Loss(loss),
            }
        }
        // A crash may lose a whole file whose name was never durable, so no loss can be proved. But
        // a damaged copy of such a file cannot pass either.
        for &(index, _) in self.never_named.iter().filter(|(_, from)| *from <= epoch) {
            let path = &self.versions[index].path;
            if presence[index] == Presence::Lost
                && tree.content_at(path).is_some_and(|found| !self.ever_held(path, found))
            {
                let reason = self.describe_loss(index, tree) + ", but its name was never durable";
                return RuleResult::Undecidable(reason);
            }
        }
        result
    }

    /// Whether `path` holds the contents `found` at some point of the trace.
    fn ever_held(&self, path: &TreePath, found: &FileContent) -> bool {
        self.start.get(path) == Some(&found.digest())
            || self.versions.iter().any(|other| other.path == *path && other.matches(found))
    }

    /// Whether the recovery may have rolled back the change that made the version at `index`. Only
    /// a check can tell whether that change had been promised.
    fn is_rolled_back(&self, index: usize, tree: &FileTree) -> bool {
        let FileVersion { path, disposition, .. } = &self.versions[index];
        if !self.settings.has_recovery {
            return false;
        }
        let Some(found) = tree.content_at(path) else {
            return matches!(disposition, Kept) && !self.start.contains_key(path);
        };
        let is_found = |other: &FileVersion| other.path == *path && other.matches(found);
        self.ever_held(path, found) && !self.replacements(index).any(is_found)
    }

    /// The versions that replace the version at `index`.
    fn replacements(&self, index: usize) -> impl Iterator<Item = &FileVersion> {
        self.versions[index].disposition.replacements().iter().map(|&other| &self.versions[other])
    }

    /// Whether the versions at the indexes `by` all belong to one file.
    fn is_one_file(&self, by: &[usize]) -> bool {
        by.windows(2).all(|pair| self.versions[pair[0]].path == self.versions[pair[1]].path)
    }

    /// Why a state that holds part of a version's replacement may or may not have lost data.
    fn partial_reason(&self, index: usize) -> &'static str {
        match &self.versions[index].disposition {
            Replaced { doubt: Some(doubt @ ReplacementDoubt::TooManyCandidates), .. } => {
                doubt.describe()
            }
            Replaced { by, .. } if by.len() > 1 && self.is_one_file(by) => {
                "the missing part was written after the old contents were destroyed, and may be \
                 new data or the end of a buffer that was not flushed"
            }
            _ => "only some of the files that may replace it are complete",
        }
    }

    /// For each version, whether `is_present` is true of that version or of its replacements.
    fn presence(&self, is_present: impl Fn(&FileVersion) -> bool) -> Vec<Presence> {
        let own = |version| if is_present(version) { Presence::Present } else { Presence::Lost };
        let mut presence: Vec<Presence> = self.versions.iter().map(own).collect();
        // A replacement nearly always has the higher index, so this ends after two passes.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (index, version) in self.versions.iter().enumerate().rev() {
                let Replaced { by, doubt, .. } = &version.disposition else {
                    continue;
                };
                let all_are =
                    |&wanted: &Presence| by.iter().all(|&other| presence[other] == wanted);
                let shared = [Presence::Present, Presence::Lost].into_iter().find(all_are);
                let mut inherited = shared.unwrap_or(Presence::Partial);
                if *doubt == Some(ReplacementDoubt::TooManyCandidates) {
                    inherited = inherited.min(Presence::Partial);
                }
                if inherited > presence[index] {
                    (presence[index], has_changed) = (inherited, true);
                }
            }
        }
        presence
    }

    /// Why the program might still recover the version at `index`, which `tree` has lost. `None` if
    /// the loss is certain.
    fn recovery_hint(&self, index: usize, tree: &FileTree) -> Option<String> {
        let version = &self.versions[index];
        let Replaced { at, doubt, .. } = &version.disposition else { return None };
        if let Some(doubt) = doubt {
            return Some(doubt.describe().to_owned());
        }
        let wanted = || self.replacements(index).chain([version]);
        for (path, _, content) in tree.files() {
            // A file is not a copy if it had these contents from the start, or as a version of its
            // own.
            let is_own =
                |other: &FileVersion| other.path == path && other.digest == content.digest();
            if wanted().any(|version| version.digest == content.digest())
                && self.start.get(&path) != Some(&content.digest())
                && !self.versions.iter().any(is_own)
            {
                return Some(format!("{path} has its old or its new contents"));
            }
        }
        let mut journals = self.journals.iter().filter(|&&(journal, synced, end)| {
            journal != index && synced < *at && end.is_none_or(|end| end > *at)
        });
        let (journal, ..) = journals.find(|(other, ..)| self.versions[*other].is_present(tree))?;
        Some(format!("{} may be a journal that restores it", self.versions[*journal].path))
    }

    fn describe_loss(&self, index: usize, tree: &FileTree) -> String {
        let version = &self.versions[index];
        match &version.disposition {
            Replaced { takes_name: true, by, .. } if self.is_one_file(by) => {
                version.describe_damage(tree, "matches neither its old nor its new contents")
            }
            Replaced { .. } => {
                let mut text = version.describe_damage(tree, "is damaged");
                if let Some(other) = self.replacements(index).find(|other| !other.is_present(tree))
                {
                    text += ", and its replacement ";
                    text += &other.describe_damage(tree, "is incomplete");
                }
                text
            }
            Kept | Deleted(_) => version.describe_damage(tree, "has lost durable contents"),
        }
    }
}
