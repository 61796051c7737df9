//! Builds the built-in rule from a trace: which versions a state must hold, and from when.

use std::collections::{HashMap, HashSet};

use brownout_model::{Durability, Point, TreePath};

use super::lifetimes::{End, File, FileId, Lifetimes, Snapshot};
use super::replacements::{self, Matcher};
use super::{Fate, Rule, Version};
use crate::Terms;
use crate::standard::files_of;

/// Where a version is looked for in a state.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Names {
    /// Data that was durable is intact under any name that it has had, as in a backup.
    Any,
    /// A replacement counts only once it has left its temporary name.
    Final,
}

struct Planner<'a> {
    lifetimes: &'a Lifetimes,
    matcher: &'a Matcher<'a>,
    fates: &'a [replacements::Fate],
    indexes: HashMap<(replacements::Version, Names), usize>,
    /// What each index stands for.
    sources: Vec<(replacements::Version, Names)>,
}

impl Rule {
    /// The rule for the crashes of `durability`. It requires nothing of the paths that are `expendable`.
    pub(crate) fn new(
        durability: &Durability<'_>,
        terms: &Terms<'_>,
        expendable: impl Fn(&TreePath) -> bool,
    ) -> Self {
        let timeline = durability.timeline();
        let lifetimes = Lifetimes::new(durability);
        let is_judged = |file: &File| {
            !file.snapshots.is_empty()
                && file.names.last().is_some_and(|(path, _)| !expendable(path))
        };
        let matcher = Matcher::new(&lifetimes, timeline, &is_judged);
        let judged: Vec<FileId> =
            (0..lifetimes.files.len()).filter(|&id| is_judged(&lifetimes.files[id])).collect();
        let fates: Vec<replacements::Fate> =
            (0..lifetimes.files.len()).map(|id| matcher.fate(id)).collect();
        let mut plan = Planner {
            lifetimes: &lifetimes,
            matcher: &matcher,
            fates: &fates,
            indexes: HashMap::new(),
            sources: Vec::new(),
        };
        let replacements = plan.replacements();
        let in_place: HashSet<FileId> =
            judged.iter().copied().filter(|&id| plan.is_overwritten(id, &replacements)).collect();
        let obstacle = plan.obstacle(&judged, &in_place, &replacements, terms);

        let (mut durable, mut unnamed, mut journals) = (Vec::new(), Vec::new(), Vec::new());
        for &id in judged.iter().filter(|id| !in_place.contains(id)) {
            let file = &lifetimes.files[id];
            let is_required = match &fates[id] {
                // A program with its own recovery also removes and truncates files by its own rules.
                replacements::Fate::Replaced { candidates, .. } => {
                    candidates.iter().all(|(other, _)| !in_place.contains(other))
                        && (obstacle.is_none()
                            || file.end.is_some_and(|(_, end)| end == End::RenamedOver))
                }
                // A recovery may finish the deletion.
                replacements::Fate::Deleted(_) => obstacle.is_none() && !terms.recovers,
                replacements::Fate::Kept => obstacle.is_none(),
            };
            if let Some((snapshot, from)) = plan.last_durable(file).filter(|_| is_required) {
                durable.push((plan.index((id, snapshot), Names::Any), from));
            } else if let replacements::Fate::Replaced { at, takes_name: true, .. } = fates[id]
                && is_required
            {
                let is_synced = |snapshot: &Snapshot| snapshot.durable_from <= at.before();
                if let Some(snapshot) = file.snapshots.iter().rposition(is_synced) {
                    let Snapshot { at, durable_from, .. } = file.snapshots[snapshot];
                    unnamed.push((plan.index((id, snapshot), Names::Any), durable_from.max(at)));
                }
            }
            if let Some(&synced) =
                file.syncs.first().filter(|_| plan.may_be_journal(id, &replacements))
            {
                let snapshot =
                    file.snapshots.partition_point(|snapshot| snapshot.at < synced.after());
                let index = plan.index((id, snapshot.min(file.snapshots.len() - 1)), Names::Any);
                journals.push((index, synced, file.end.map(|(op, _)| op)));
            }
        }
        let start = files_of(&timeline.trace().start, |_| true).into_iter().collect();
        let (versions, recovers) = (plan.into_versions(), terms.recovers);
        Self { versions, durable, unnamed, journals, start, recovers, obstacle }
    }
}

impl Planner<'_> {
    /// For each file that may replace another: the first version that does, and whether it takes a name.
    fn replacements(&self) -> HashMap<FileId, (usize, bool)> {
        let mut found: HashMap<FileId, (usize, bool)> = HashMap::new();
        for (file, fate) in self.lifetimes.files.iter().zip(self.fates) {
            let replacements::Fate::Replaced { candidates, takes_name, .. } = fate else {
                continue;
            };
            for &(id, snapshot) in candidates.iter().filter(|_| !file.snapshots.is_empty()) {
                let entry = found.entry(id).or_insert((snapshot, false));
                *entry = (entry.0.min(snapshot), entry.1 || (*takes_name && id == candidates[0].0));
            }
        }
        found
    }

    /// The index of the last snapshot of `file` that is durable by `point`, and since when it is.
    fn durable_by(&self, file: &File, point: Point) -> Option<(usize, Point)> {
        let named = self.lifetimes.name_durable_from[file.inode.0 as usize];
        let since = |index: usize| {
            let snapshot = &file.snapshots[index];
            snapshot.durable_from.max(snapshot.at).max(named)
        };
        let durable = file
            .snapshots
            .partition_point(|snapshot| snapshot.durable_from.max(snapshot.at).max(named) <= point);
        durable.checked_sub(1).map(|index| (index, since(index)))
    }

    fn last_durable(&self, file: &File) -> Option<(usize, Point)> {
        let end = file.end.map_or(Point(Point::NEVER.0 - 1), |(op, _)| op.before());
        self.durable_by(file, end)
    }

    /// Whether bytes of a file are changed in place while they are durable or stand in for others.
    fn is_overwritten(&self, id: FileId, replacements: &HashMap<FileId, (usize, bool)>) -> bool {
        let file = &self.lifetimes.files[id];
        file.overwrites.iter().any(|&(op, offset)| {
            let durable = self.durable_by(file, op.before()).map(|(index, _)| index);
            let handed_over = replacements.get(&id).map(|&(index, _)| index);
            let mut needed = durable.into_iter().chain(handed_over).map(|at| &file.snapshots[at]);
            needed.any(|snapshot| snapshot.at <= op.before() && offset < snapshot.size)
        })
    }

    /// Whether a synced file is used as a journal is: it is appended to, or removed once it has served.
    fn may_be_journal(&self, id: FileId, replacements: &HashMap<FileId, (usize, bool)>) -> bool {
        let file = &self.lifetimes.files[id];
        let goes_with_dir = (file.names.last())
            .is_some_and(|(path, _)| self.lifetimes.removed_dirs.contains_key(&path.parent()));
        let is_transient = !goes_with_dir
            && file.end.is_some_and(|(_, end)| matches!(end, End::Removed | End::Truncated));
        let takes_name = replacements.get(&id).is_some_and(|&(_, takes_name)| takes_name);
        !takes_name && (is_transient || file.born == Point(0) || file.syncs.len() > 1)
    }

    /// Why the trace cannot show that the program loses nothing, if it cannot.
    fn obstacle(
        &self,
        judged: &[FileId],
        in_place: &HashSet<FileId>,
        replacements: &HashMap<FileId, (usize, bool)>,
        terms: &Terms<'_>,
    ) -> Option<String> {
        let files = &self.lifetimes.files;
        let find = |wanted: &dyn Fn(FileId) -> bool| {
            let id = judged.iter().copied().find(|&id| wanted(id))?;
            files[id].names.last().map(|(path, _)| path)
        };
        if let Some(path) = find(&|id| in_place.contains(&id)) {
            return Some(format!("the workload overwrites {path} in place"));
        }
        // A large file may be synced as it is written. It is then renamed, or replaces another.
        let is_log = |id: FileId| {
            let file = &files[id];
            let syncs_after_handover =
                replacements.get(&id).map_or(file.syncs.len(), |&(at, _)| {
                    file.syncs.iter().filter(|sync| sync.before() >= file.snapshots[at].at).count()
                });
            syncs_after_handover > 1 && (file.names.len() == 1 || replacements.contains_key(&id))
        };
        if let Some(path) = find(&is_log) {
            return Some(format!(
                "the workload keeps a journal: it appends to {path} and syncs it repeatedly"
            ));
        }
        let leaves = |id: FileId| {
            terms.writes_outside
                && matches!(self.fates[id], replacements::Fate::Deleted(_))
                && self.matcher.was_read(&files[id])
                && self.last_durable(&files[id]).is_some()
        };
        find(&leaves).map(|path| {
            format!("the workload reads and removes {path}, and writes outside the data directory")
        })
    }

    /// The index that `version` has in the rule.
    fn index(&mut self, version: replacements::Version, names: Names) -> usize {
        let next = self.sources.len();
        let index = *self.indexes.entry((version, names)).or_insert(next);
        if index == next {
            self.sources.push((version, names));
        }
        index
    }

    /// The versions that have an index, and all that replace them.
    fn into_versions(mut self) -> Vec<Version> {
        let mut versions = Vec::new();
        while let Some(&((id, snapshot), names)) = self.sources.get(versions.len()) {
            let (file, matcher) = (&self.lifetimes.files[id], self.matcher);
            let fate = match &self.fates[id] {
                replacements::Fate::Kept => Fate::Kept,
                replacements::Fate::Deleted(op) => Fate::Deleted(*op),
                replacements::Fate::Replaced { at, candidates, takes_name, doubt } => {
                    let by = candidates.iter().map(|&other| self.index(other, Names::Final));
                    Fate::Replaced {
                        at: *at,
                        by: by.collect(),
                        takes_name: *takes_name,
                        doubt: *doubt,
                    }
                }
            };
            let all_paths = || file.names.iter().map(|(path, _)| path);
            let is_final = |path: &&TreePath| matcher.is_final_name(file, path);
            let path = all_paths().find(is_final).or(all_paths().next_back());
            let paths = all_paths().filter(|path| names == Names::Any || is_final(path));
            versions.push(Version {
                size: file.snapshots[snapshot].size,
                digest: file.snapshots[snapshot].digest,
                may_grow: snapshot + 1 < file.snapshots.len(),
                path: path.cloned().unwrap_or_default(),
                paths: paths.cloned().collect(),
                fate,
            });
        }
        versions
    }
}
