//! The built-in rule, which judges the states of a run that has no `--check`.
//!
//! It fails only a loss that the trace proves: a crash destroys durable data while the data's
//! replacement is not yet on the disk.
//!
//! - A file's contents are *durable* once no crash can lose its bytes or every path to it.
//! - A file is *destroyed* when its last name is removed or renamed over, or it is truncated to zero.
//! - Its *replacement* is the file that takes its name. If none does and the file was read, it is a
//!   file that was written after that read. With no replacement it was deleted, which is no loss.
//! - A state must hold all durable contents, or their replacement, or the replacement of that.
//!
//! Where only the program knows whether a state is recoverable, the rule has a *doubt* and the run
//! is could-not-run. [`lifetimes`] follows the files, and [`replacements`] pairs them up.

mod lifetimes;
mod plan;
mod replacements;

use std::collections::HashMap;

use brownout_model::{Content, OpId, Point, Tree, TreePath};

use self::replacements::Doubt;

/// The built-in rule for the states of one trace.
#[derive(Clone)]
pub(crate) struct Rule {
    versions: Vec<Version>,
    /// The versions that a state must hold, each with the point from which it is durable.
    durable: Vec<(usize, Point)>,
    /// The versions whose bytes are synced from some point, and whose name is never durable.
    unnamed: Vec<(usize, Point)>,
    /// The versions that may be a journal, each with the operations that sync it and end it.
    journals: Vec<(usize, OpId, Option<OpId>)>,
    /// The digests of the files at the start.
    start: HashMap<TreePath, u128>,
    /// Whether a recovery runs before a state is judged.
    recovers: bool,
    /// Why the rule cannot give this trace a pass, if it cannot.
    pub(crate) obstacle: Option<String>,
}

/// The contents that a file had at one moment.
#[derive(Clone)]
struct Version {
    size: u64,
    digest: u128,
    /// Whether the file was appended to later, so that it may be longer in a state.
    may_grow: bool,
    /// The path that messages use for it.
    path: TreePath,
    /// The paths at which it counts as present.
    paths: Vec<TreePath>,
    fate: Fate,
}

/// What becomes of a version. The numbers are indexes into [`Rule::versions`].
#[derive(Clone)]
enum Fate {
    Kept,
    Deleted(OpId),
    Replaced { at: OpId, by: Vec<usize>, takes_name: bool, doubt: Option<Doubt> },
}

/// Whether a state holds a version or its replacement.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Presence {
    Lost,
    /// It holds some of the files that may be the replacement, and not all.
    Partial,
    Held,
}

/// What the rule says of one state.
pub(crate) enum Verdict {
    Intact,
    /// The trace cannot tell whether the program recovers from the state, for this reason.
    Doubt(String),
    /// The state has lost durable data, as this describes.
    Loss(String),
}

impl Version {
    fn is_in(&self, content: &Content) -> bool {
        if !self.may_grow || content.size() <= self.size {
            return content.digest() == self.digest;
        }
        let mut prefix = content.clone();
        prefix.set_size(self.size);
        prefix.digest() == self.digest
    }

    fn is_present(&self, tree: &Tree) -> bool {
        self.paths.iter().any(|path| content_at(tree, path).is_some_and(|found| self.is_in(found)))
    }

    /// How `tree` differs from it, as a clause that begins with its path.
    fn damage(&self, tree: &Tree, otherwise: &str) -> String {
        match content_at(tree, &self.path).map(Content::size) {
            None => format!("{} is missing", self.path),
            Some(0) => format!("{} is empty", self.path),
            Some(_) => format!("{} {otherwise}", self.path),
        }
    }
}

fn content_at<'a>(tree: &'a Tree, path: &TreePath) -> Option<&'a Content> {
    tree.content(tree.lookup(path.as_bytes())?)
}

impl Rule {
    /// A point at which the rule requires something, if there is one.
    pub(crate) fn first_demand(&self) -> Option<Point> {
        self.durable.iter().map(|&(_, from)| from).min()
    }

    /// The rule for a run with a fault. That run has other crash points, so the rule requires only
    /// what is durable at the start and never deleted.
    pub(crate) fn for_rerun(&self) -> Self {
        let excused = self.presence(|version| matches!(version.fate, Fate::Deleted(_)));
        let mut rule = self.clone();
        rule.durable.retain(|&(index, from)| from == Point(0) && excused[index] == Presence::Lost);
        rule.unnamed.clear();
        rule
    }

    /// Judges `tree`, which a crash in the epoch that begins at `epoch` has left.
    pub(crate) fn judge(&self, tree: &Tree, epoch: Point) -> Verdict {
        let presence = self.presence(|version| {
            matches!(version.fate, Fate::Deleted(op) if op.after() <= epoch)
                || version.is_present(tree)
        });
        let mut verdict = Verdict::Intact;
        for &(index, _) in self.durable.iter().filter(|(_, from)| *from <= epoch) {
            let doubt = match presence[index] {
                Presence::Held => continue,
                _ if self.is_rolled_back(index, tree) => continue,
                Presence::Partial => Some(self.partial_reason(index).to_owned()),
                Presence::Lost => self.doubt(index, tree),
            };
            let loss = self.describe(index, tree);
            match doubt {
                Some(doubt) => verdict = Verdict::Doubt(format!("{loss}, but {doubt}")),
                None => return Verdict::Loss(loss),
            }
        }
        // A crash may lose such a file whole, so nothing proves a loss. But damage to it is no pass.
        for &(index, _) in self.unnamed.iter().filter(|(_, from)| *from <= epoch) {
            let path = &self.versions[index].path;
            if presence[index] == Presence::Lost
                && content_at(tree, path).is_some_and(|found| !self.has_held(path, found))
            {
                let damage = self.describe(index, tree);
                return Verdict::Doubt(format!("{damage}, but its name was never durable"));
            }
        }
        verdict
    }

    /// Whether `found` is what `path` holds at some point of the trace.
    fn has_held(&self, path: &TreePath, found: &Content) -> bool {
        self.start.get(path) == Some(&found.digest())
            || self.versions.iter().any(|other| other.path == *path && other.is_in(found))
    }

    /// Whether a recovery may have undone the change that made a version. Only a check can tell
    /// whether that change had been promised.
    fn is_rolled_back(&self, index: usize, tree: &Tree) -> bool {
        let Version { path, fate, .. } = &self.versions[index];
        self.recovers
            && match content_at(tree, path) {
                Some(found) => {
                    self.has_held(path, found) && !self.is_replacement_in(fate, path, found)
                }
                None => matches!(fate, Fate::Kept) && !self.start.contains_key(path),
            }
    }

    /// Whether `found` at `path` is among the versions that `fate` names as the replacement.
    fn is_replacement_in(&self, fate: &Fate, path: &TreePath, found: &Content) -> bool {
        let Fate::Replaced { by, .. } = fate else { return false };
        let mut replacements = by.iter().map(|&other| &self.versions[other]);
        replacements.any(|other| other.path == *path && other.is_in(found))
    }

    /// Whether the versions `by` are all of one file.
    fn is_one_file(&self, by: &[usize]) -> bool {
        by.windows(2).all(|pair| self.versions[pair[0]].path == self.versions[pair[1]].path)
    }

    /// Why a state that holds part of a version's replacement may or may not have lost data.
    fn partial_reason(&self, index: usize) -> &'static str {
        match &self.versions[index].fate {
            Fate::Replaced { doubt: Some(Doubt::TooManyCandidates), .. } => {
                Doubt::TooManyCandidates.describe()
            }
            Fate::Replaced { by, .. } if by.len() > 1 && self.is_one_file(by) => {
                "what it lacks was written after the old contents had gone, and may be new data \
                 or the end of a buffer that was not flushed"
            }
            _ => "only some of the files that may replace it are whole",
        }
    }

    /// For each version, whether it or its replacement `is_held`.
    fn presence(&self, is_held: impl Fn(&Version) -> bool) -> Vec<Presence> {
        let own =
            |version: &Version| if is_held(version) { Presence::Held } else { Presence::Lost };
        let mut presence: Vec<Presence> = self.versions.iter().map(own).collect();
        // A replacement nearly always has the higher index, so this ends after two passes.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for (index, version) in self.versions.iter().enumerate().rev() {
                let Fate::Replaced { by, doubt, .. } = &version.fate else { continue };
                let all_are = |wanted: Presence| by.iter().all(|&other| presence[other] == wanted);
                let inherited = [Presence::Held, Presence::Lost].into_iter().find(|&p| all_are(p));
                let mut inherited = inherited.unwrap_or(Presence::Partial);
                if *doubt == Some(Doubt::TooManyCandidates) {
                    inherited = inherited.min(Presence::Partial);
                }
                if inherited > presence[index] {
                    (presence[index], has_changed) = (inherited, true);
                }
            }
        }
        presence
    }

    /// Why the program may recover a version that `tree` has lost, if there is a reason.
    fn doubt(&self, index: usize, tree: &Tree) -> Option<String> {
        let version = &self.versions[index];
        let Fate::Replaced { at, by, doubt, .. } = &version.fate else { return None };
        if let Some(doubt) = doubt {
            return Some(doubt.describe().to_owned());
        }
        let wanted = || by.iter().map(|&other| &self.versions[other]).chain([version]);
        for (path, _, inode) in tree.paths() {
            let Some(content) = tree.content(inode) else { continue };
            // A file that always had the same contents, or has its own version, is no copy.
            let is_own = |other: &Version| other.path == path && other.digest == content.digest();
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

    fn describe(&self, index: usize, tree: &Tree) -> String {
        let version = &self.versions[index];
        match &version.fate {
            Fate::Replaced { takes_name: true, by, .. } if self.is_one_file(by) => {
                version.damage(tree, "matches neither its old nor its new contents")
            }
            Fate::Replaced { by, .. } => {
                let lacking = by.iter().map(|&other| &self.versions[other]);
                let lacking = lacking.filter(|other| !other.is_present(tree));
                let states: Vec<String> =
                    lacking.take(1).map(|other| other.damage(tree, "is incomplete")).collect();
                let own = version.damage(tree, "is damaged");
                match states.first() {
                    Some(state) => format!("{own}, and its replacement {state}"),
                    None => own,
                }
            }
            Fate::Kept | Fate::Deleted(_) => version.damage(tree, "has lost durable contents"),
        }
    }
}
