//! Builds the built-in rule from a trace: which file versions a crash state must contain, and from
//! which point.

use std::collections::{HashMap, HashSet};

use brownout_model::{CrashPoint, DurabilityPoints, TreePath};

use super::lifetimes::Destruction::{Removed, RenamedOver, Truncated};
use super::lifetimes::{FileId, FileLifetime, FileLifetimes, FileSnapshot};
use super::replacements::Disposition::{self, Deleted, Kept, Replaced};
use super::replacements::{ReplacementFinder, SnapshotId};
use super::{BuiltInRule, FileVersion, RuleSettings};
use crate::invariants::file_digests;

/// Under which of a file's names a version counts as present in a crash state.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum AcceptedNames {
    /// Data that was durable is intact under any name that it has had, as in a backup.
    Any,
    /// A replacement counts only once it has left its temporary name.
    Final,
}

/// Collects the file versions that the built-in rule refers to, and gives each an index.
struct RuleBuilder<'a> {
    lifetimes: &'a FileLifetimes,
    matcher: &'a ReplacementFinder<'a>,
    dispositions: &'a [Disposition<SnapshotId>],
    /// For each file that may replace another: its first snapshot that does, and whether it takes
    /// over the other file's name.
    replacements: HashMap<FileId, (usize, bool)>,
    indexes: HashMap<(SnapshotId, AcceptedNames), usize>,
    /// The snapshot and the name policy for each index.
    sources: Vec<(SnapshotId, AcceptedNames)>,
}

impl BuiltInRule {
    /// Builds the rule for the trace of `durability`. It requires nothing of `expendable` paths.
    pub(crate) fn new(
        durability: &DurabilityPoints<'_>,
        settings: RuleSettings,
        expendable: impl Fn(&TreePath) -> bool,
    ) -> Self {
        let timeline = durability.timeline();
        let lifetimes = FileLifetimes::new(durability);
        let is_relevant = |file: &FileLifetime| {
            !file.snapshots.is_empty() && file.last_path().is_some_and(|path| !expendable(path))
        };
        let matcher = ReplacementFinder::new(&lifetimes, timeline, &is_relevant);
        let ids = 0..lifetimes.files.len();
        let relevant: Vec<_> =
            ids.clone().filter(|&id| is_relevant(&lifetimes.files[id])).collect();
        let dispositions: Vec<_> = ids.map(|id| matcher.disposition(id)).collect();
        let mut builder = RuleBuilder {
            lifetimes: &lifetimes,
            matcher: &matcher,
            dispositions: &dispositions,
            replacements: replacements(&lifetimes.files, &dispositions),
            indexes: HashMap::new(),
            sources: Vec::new(),
        };
        let in_place: HashSet<FileId> =
            relevant.iter().copied().filter(|&id| builder.is_overwritten(id)).collect();
        let undecidable = builder.undecidable_reason(&relevant, &in_place, settings);

        let (mut durable, mut never_named, mut journals) = (Vec::new(), Vec::new(), Vec::new());
        for &id in relevant.iter().filter(|id| !in_place.contains(id)) {
            let file = &lifetimes.files[id];
            let is_required = match &dispositions[id] {
                // A program with its own recovery also removes and truncates files by its own
                // rules.
                Replaced { by, .. } => {
                    by.iter().all(|(other, _)| !in_place.contains(other))
                        && (undecidable.is_none() || file.ends_by(RenamedOver))
                }
                // A recovery may finish the deletion.
                Deleted(_) => undecidable.is_none() && !settings.has_recovery,
                Kept => undecidable.is_none(),
            };
            if let Some((snapshot, from)) = builder.last_durable(file).filter(|_| is_required) {
                durable.push((builder.index((id, snapshot), AcceptedNames::Any), from));
            } else if let Replaced { at, takes_name: true, .. } = dispositions[id]
                && is_required
            {
                let is_synced = |snapshot: &FileSnapshot| snapshot.durable_from <= at.before();
                if let Some(snapshot) = file.snapshots.iter().rposition(is_synced) {
                    let FileSnapshot { at, durable_from, .. } = file.snapshots[snapshot];
                    let index = builder.index((id, snapshot), AcceptedNames::Any);
                    never_named.push((index, durable_from.max(at)));
                }
            }
            if let Some(&synced) = file.syncs.first().filter(|_| builder.may_be_journal(id)) {
                let snapshot =
                    file.first_snapshot_from(synced.after()).min(file.snapshots.len() - 1);
                let index = builder.index((id, snapshot), AcceptedNames::Any);
                journals.push((index, synced, file.end.map(|(op, _)| op)));
            }
        }
        let start = file_digests(&timeline.trace().start, |_| true).into_iter().collect();
        let versions = builder.into_versions();
        Self { versions, durable, never_named, journals, start, settings, undecidable }
    }
}

/// Computes [`RuleBuilder::replacements`] from the disposition of each of `files`.
fn replacements(
    files: &[FileLifetime],
    dispositions: &[Disposition<SnapshotId>],
) -> HashMap<FileId, (usize, bool)> {
    let mut found: HashMap<FileId, (usize, bool)> = HashMap::new();
    for (file, disposition) in files.iter().zip(dispositions) {
        let Replaced { by, takes_name, .. } = disposition else { continue };
        for &(id, snapshot) in by.iter().filter(|_| !file.snapshots.is_empty()) {
            let entry = found.entry(id).or_insert((snapshot, false));
            *entry = (entry.0.min(snapshot), entry.1 || (*takes_name && id == by[0].0));
        }
    }
    found
}

impl RuleBuilder<'_> {
    /// The index of the last snapshot of `file` that is durable by `point`, and the point from
    /// which it is durable.
    fn durable_by(&self, file: &FileLifetime, point: CrashPoint) -> Option<(usize, CrashPoint)> {
        let named = self.lifetimes.name_durable_from[file.inode.0 as usize];
        let since = |snapshot: &FileSnapshot| snapshot.durable_from.max(snapshot.at).max(named);
        let durable = file.snapshots.partition_point(|snapshot| since(snapshot) <= point);
        durable.checked_sub(1).map(|index| (index, since(&file.snapshots[index])))
    }

    fn last_durable(&self, file: &FileLifetime) -> Option<(usize, CrashPoint)> {
        let end = file.end.map_or(CrashPoint(CrashPoint::NEVER.0 - 1), |(op, _)| op.before());
        self.durable_by(file, end)
    }

    /// Whether the file `id` is overwritten in place while its bytes are durable or are another
    /// file's replacement.
    fn is_overwritten(&self, id: FileId) -> bool {
        let file = &self.lifetimes.files[id];
        file.overwrites.iter().any(|&(op, offset)| {
            let durable = self.durable_by(file, op.before()).map(|(index, _)| index);
            let replacing = self.replacements.get(&id).map(|&(index, _)| index);
            let mut needed = durable.into_iter().chain(replacing).map(|at| &file.snapshots[at]);
            needed.any(|snapshot| snapshot.at <= op.before() && offset < snapshot.size)
        })
    }

    /// Whether the synced file `id` is used like a journal: appended to, or removed after use.
    fn may_be_journal(&self, id: FileId) -> bool {
        let file = &self.lifetimes.files[id];
        let is_transient = (file.ends_by(Removed) || file.ends_by(Truncated))
            && !self.lifetimes.dir_is_removed(file);
        let takes_name = self.replacements.get(&id).is_some_and(|&(_, takes_name)| takes_name);
        !takes_name && (is_transient || file.created_at == CrashPoint(0) || file.syncs.len() > 1)
    }

    /// Why the trace alone cannot show that the program loses nothing. `None` if it can.
    fn undecidable_reason(
        &self,
        relevant: &[FileId],
        in_place: &HashSet<FileId>,
        settings: RuleSettings,
    ) -> Option<String> {
        let (files, replacements) = (&self.lifetimes.files, &self.replacements);
        let find = |wanted: &dyn Fn(FileId) -> bool| {
            let id = relevant.iter().copied().find(|&id| wanted(id))?;
            files[id].last_path()
        };
        if let Some(path) = find(&|id| in_place.contains(&id)) {
            return Some(format!("the workload overwrites {path} in place"));
        }
        // A large file may be synced as it is written. It is then renamed, or replaces another.
        let is_log = |id: FileId| {
            let file = &files[id];
            let later_syncs = replacements.get(&id).map_or(file.syncs.len(), |&(at, _)| {
                file.syncs.iter().filter(|sync| sync.before() >= file.snapshots[at].at).count()
            });
            later_syncs > 1 && (file.names.len() == 1 || replacements.contains_key(&id))
        };
        if let Some(path) = find(&is_log) {
            return Some(format!(
                "the workload keeps a journal: it appends to {path} and syncs it repeatedly"
            ));
        }
        let may_move_outside = |id: FileId| {
            settings.writes_outside
                && matches!(self.dispositions[id], Deleted(_))
                && self.matcher.first_read(&files[id]).is_some()
                && self.last_durable(&files[id]).is_some()
        };
        find(&may_move_outside).map(|path| {
            format!("the workload reads and removes {path}, and writes outside the data directory")
        })
    }

    /// The index of `version` in the rule, which is assigned on first use.
    fn index(&mut self, version: SnapshotId, names: AcceptedNames) -> usize {
        let next = self.sources.len();
        let index = *self.indexes.entry((version, names)).or_insert(next);
        if index == next {
            self.sources.push((version, names));
        }
        index
    }

    /// The versions that have been given an index, followed by all their replacements.
    fn into_versions(mut self) -> Vec<FileVersion> {
        let mut versions = Vec::new();
        while let Some(&((id, snapshot), names)) = self.sources.get(versions.len()) {
            let (file, matcher) = (&self.lifetimes.files[id], self.matcher);
            let disposition = match self.dispositions[id] {
                Kept => Kept,
                Deleted(op) => Deleted(op),
                Replaced { at, ref by, takes_name, doubt } => {
                    let by = by.iter().map(|&other| self.index(other, AcceptedNames::Final));
                    Replaced { at, by: by.collect(), takes_name, doubt }
                }
            };
            let all_paths = || file.names.iter().map(|(path, _)| path);
            let is_final = |path: &&TreePath| matcher.is_final_name(file, path);
            let path = all_paths().find(is_final).or(file.last_path());
            let paths = all_paths().filter(|path| names == AcceptedNames::Any || is_final(path));
            versions.push(FileVersion {
                size: file.snapshots[snapshot].size,
                digest: file.snapshots[snapshot].digest,
                may_grow: snapshot + 1 < file.snapshots.len(),
                path: path.cloned().unwrap_or_default(),
                paths: paths.cloned().collect(),
                disposition,
            });
        }
        versions
    }
}
