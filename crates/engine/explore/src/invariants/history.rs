//! Verifies file roles and generations, by comparing recovered files with what the workload wrote.
//!
//! The comparison uses *checkpoints*: the files as they were at the start of the workload, at each
//! acknowledgement, and at the end.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use brownout_base::abbreviated_list;
use brownout_model::{Change, CrashPoint, FileTree, Timeline, TreePath, path_shape};
use bytes::Bytes;

use super::versions::CompleteVersions;
use super::walk::FileWalk;
use super::{FileDigests, RoleMap, empty_digest, file_digests};
use crate::FileRole;
use crate::globs::GlobList;

/// The contents that the files with roles or generations had at each checkpoint of the workload.
#[derive(Clone, Default)]
pub(super) struct ContentHistory {
    roles: Arc<RoleMap>,
    /// The complete versions of each file in the first run, including those between checkpoints.
    complete: Arc<CompleteVersions>,
    /// The files at each checkpoint at which they had changed, with the length of `acks` by then.
    checkpoints: Vec<(usize, FileDigests)>,
    acks: Bytes,
    /// For each file that exists at the end, the length of `acks` from which it always exists.
    required: BTreeMap<TreePath, usize>,
    versions: HashSet<(TreePath, u128)>,
    /// The default contents that the recovery creates for missing authority files.
    pub(super) defaults: HashSet<(TreePath, u128)>,
    /// How many of the checkpoints come from the first run, which had no fault.
    first_run_checkpoints: usize,
    /// For a rerun with a fault, the path shapes of the files whose contents differ between runs.
    varying_shapes: BTreeSet<String>,
    /// For a rerun with a fault, the new contents that it left under any name. The recovery may
    /// finish moving one of them into place.
    drafts: HashSet<u128>,
}

fn checkpoints(timeline: &Timeline, role_map: &RoleMap) -> Vec<(usize, FileDigests)> {
    let mut walk = FileWalk::new(timeline);
    let guarded_files = |tree: &FileTree| file_digests(tree, |path| role_map.is_guarded(path));
    let (mut checkpoints, mut has_changed) = (vec![(0, guarded_files(&walk.tree))], false);
    for op in timeline.ops() {
        let moves = walk.apply(op) != [None, None];
        has_changed |= moves || role_map.is_guarded(timeline.path(op));
        if timeline.is_ack(op) && std::mem::take(&mut has_changed) {
            checkpoints.push((timeline.acked_at(op.after()), guarded_files(&walk.tree)));
        }
    }
    checkpoints.push((usize::MAX, guarded_files(&walk.tree)));
    checkpoints.dedup_by(|later, earlier| later.1 == earlier.1);
    checkpoints
}

/// The shapes of the paths whose contents differ between two sets of files.
pub(crate) fn changed_shapes(before: &FileDigests, after: &FileDigests) -> BTreeSet<String> {
    changed_paths(before, after).map(path_shape).collect()
}

fn changed_paths<'a>(
    before: &'a FileDigests,
    after: &'a FileDigests,
) -> impl Iterator<Item = &'a TreePath> {
    before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path))
}

/// If the fault interrupted a write, the digests of the incomplete file: at the fault, and after
/// the short write that may follow it.
fn incomplete_digests(timeline: &Timeline) -> Vec<u128> {
    let is_write = |op: &_| {
        matches!(timeline.origin(*op).call.as_str(), "write" | "copy" | "sendfile" | "splice")
    };
    let Some(fault) = timeline.first_fault().filter(is_write) else { return Vec::new() };
    let Change::Fault { path: Some(path), .. } = timeline.change(fault) else { return Vec::new() };
    let digest = |point| Some(timeline.tree_at(point).content_at(path)?.digest());
    [fault.after(), CrashPoint(fault.0 + 2)].into_iter().filter_map(digest).collect()
}

/// How many bytes of the `first` run's acknowledgements correspond to the lines of `acks`. Words
/// that contain digits, such as times, may differ. Separators count, so that an error such as
/// `wrote -1` is not taken for `wrote 5`.
fn acked_bytes(first: &[u8], acks: &[u8]) -> usize {
    fn fixed_words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
        let words = line.split(|byte| !byte.is_ascii_alphanumeric());
        words.filter(|word| !word.iter().any(u8::is_ascii_digit))
    }
    if first.starts_with(acks) {
        return acks.len();
    }
    let [ours, theirs] = [first, acks].map(|text| text.split_inclusive(|&byte| byte == b'\n'));
    ours.zip(theirs)
        .take_while(|(ours, theirs)| fixed_words(ours).eq(fixed_words(theirs)))
        .map(|(ours, _)| ours.len())
        .sum()
}

impl ContentHistory {
    pub(super) fn new(timeline: &Timeline, role_map: &Arc<RoleMap>) -> Self {
        if role_map.is_empty() {
            return Self::default();
        }
        let first_run = checkpoints(timeline, role_map);
        let mut required: BTreeMap<TreePath, usize> = BTreeMap::new();
        for (acked, files) in &first_run {
            let since = |path: &TreePath| (path.clone(), *required.get(path).unwrap_or(acked));
            required = files.keys().map(since).collect();
        }
        let versions = first_run.iter().flat_map(|(_, files)| files.clone()).collect();
        Self {
            roles: Arc::clone(role_map),
            complete: Arc::new(CompleteVersions::new(timeline)),
            first_run_checkpoints: first_run.len(),
            checkpoints: first_run,
            acks: timeline.trace().acks.clone(),
            required,
            versions,
            ..Self::default()
        }
    }

    /// This history, extended with the checkpoints of a rerun with a fault. The rerun's versions of
    /// `varying` files count as complete unless the fault cut them short. One of its checkpoints is
    /// a valid generation if it changes the same files as a step of the first run.
    pub(super) fn with_rerun(&self, timeline: &Timeline, varying: &BTreeSet<String>) -> Self {
        let (mut extended, incomplete) = (self.clone(), incomplete_digests(timeline));
        let Some((_, start)) = self.checkpoints.first() else { return extended };
        let pairs = self.checkpoints.windows(2);
        let steps: HashSet<_> = pairs.map(|pair| changed_shapes(&pair[0].1, &pair[1].1)).collect();
        let is_complete = |digest: &u128| *digest != empty_digest() && !incomplete.contains(digest);
        let left = file_digests(&timeline.final_tree(), |_| !varying.is_empty()).into_values();
        let known: HashSet<u128> = self.versions.iter().map(|(_, digest)| *digest).collect();
        extended.drafts =
            left.filter(|digest| is_complete(digest) && !known.contains(digest)).collect();
        extended.varying_shapes = varying.clone();
        let mut last = start.clone();
        for (acked, files) in checkpoints(timeline, &self.roles) {
            let mut is_trusted = true;
            for (path, digest) in &files {
                let version = (path.clone(), *digest);
                if is_complete(digest) && varying.contains(&path_shape(path)) {
                    extended.versions.insert(version);
                } else if !extended.versions.contains(&version) {
                    // The rerun may have skipped a commit, and so written new contents. But its
                    // final checkpoint cannot be trusted, since a failed run may stop anywhere.
                    is_trusted &= is_complete(digest) && acked != usize::MAX;
                }
            }
            if is_trusted && steps.contains(&changed_shapes(&last, &files)) {
                last = files.clone();
                extended.checkpoints.push((acked, files));
            }
        }
        extended
    }

    /// The first file that violates its role or generation, with an explanation. `crashed` has the
    /// files before recovery, and `recovered` has them after it.
    pub(super) fn find_violation(
        &self,
        crashed: &FileDigests,
        recovered: &FileDigests,
        acks: &[u8],
    ) -> Option<(TreePath, String)> {
        // A run with a fault may have printed other lines, which promise nothing.
        let acked = acked_bytes(&self.acks, acks);
        for (path, _) in self.required.iter().filter(|(_, from)| **from <= acked) {
            let Some(role) = self.roles.role(path) else { continue };
            let is_in = |set: &HashSet<_>, digest: u128| set.contains(&(path.clone(), digest));
            let is_version = |digest: u128| {
                is_in(&self.versions, digest)
                    || self.complete.contains(path, digest)
                    || self.is_draft(path, digest)
            };
            let was = crashed.get(path).copied();
            let was_lost = was.is_none_or(|was| was == empty_digest() && !is_version(was));
            let is_reset = |now: u128| {
                is_in(&self.defaults, now) && was != Some(now) && (was_lost || !is_version(now))
            };
            let problem = match recovered.get(path).copied() {
                None => "is missing",
                Some(now) if now == empty_digest() && !is_in(&self.versions, now) => "is empty",
                _ if role == FileRole::SourceOfTruth => continue,
                Some(now) if is_reset(now) => "was reset to the default that the recovery creates",
                Some(now) if is_version(now) => continue,
                _ if was_lost => "was lost, and now holds data that the workload never wrote",
                _ if role == FileRole::SecretAuthority => {
                    "holds data that the workload never wrote"
                }
                _ => continue,
            };
            let role = role.name().replace('-', " ");
            return Some((path.clone(), format!("{path} is a {role}, and {problem}")));
        }
        let mut generations = self.roles.generations.iter();
        generations.find_map(|(name, globs)| self.find_mixed_generation(name, globs, recovered))
    }

    fn is_draft(&self, path: &TreePath, digest: u128) -> bool {
        self.drafts.contains(&digest) && self.varying_shapes.contains(&path_shape(path))
    }

    /// Verifies that the files of the generation `name` all match one checkpoint. If not, returns a
    /// file that does not match, with an explanation.
    fn find_mixed_generation(
        &self,
        name: &str,
        globs: &GlobList,
        found: &FileDigests,
    ) -> Option<(TreePath, String)> {
        let members = |files: &FileDigests| -> FileDigests {
            files.clone().into_iter().filter(|(path, _)| globs.matches_path(path)).collect()
        };
        let found = members(found);
        let known: Vec<FileDigests> =
            self.checkpoints.iter().map(|(_, files)| members(files)).collect();
        // Also accept files that are one step past a checkpoint, with contents that only this rerun
        // wrote.
        let is_one_step_after = |files: &FileDigests| {
            let is_explained = |(path, digest): (_, &u128)| {
                files.get(path) == Some(digest) || self.is_draft(path, *digest)
            };
            let step = changed_shapes(files, &found);
            let mut first_run = known[..self.first_run_checkpoints].windows(2);
            found.iter().all(is_explained)
                && first_run.any(|pair| changed_shapes(&pair[0], &pair[1]) == step)
        };
        if !self.drafts.is_empty() && known.iter().any(is_one_step_after) {
            return None;
        }
        let mismatches = known.iter().map(|files| changed_paths(files, &found).cloned().collect());
        let nearest: BTreeSet<TreePath> = mismatches.min_by_key(BTreeSet::len)?;
        let reason = format!(
            "the generation {name} is neither all old nor all new: {} does not match the other \
             files",
            abbreviated_list(&nearest)
        );
        Some((nearest.first()?.clone(), reason))
    }
}

#[cfg(test)]
mod tests {
    use super::acked_bytes;

    #[test]
    fn a_line_matches_with_other_numbers_but_not_with_a_negative_one() {
        assert_eq!(acked_bytes(b"wrote 5\nwrote 6\n", b"wrote 71\n"), 8);
        assert_eq!(acked_bytes(b"wrote 5\nwrote 6\n", b"wrote -1\n"), 0);
    }
}
