//! What files with roles have been, and so what they may be after a crash.
//!
//! A file is known by what it was at the settled moments: the start, each acknowledgement and the end.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use brownout_model::{Change, Point, Timeline, Tree, TreePath, shape};
use bytes::Bytes;

use super::versions::Versions;
use super::{Casting, Files, empty_digest, files_of};
use crate::Role;
use crate::globs::Globs;
use crate::voice::some_of;

/// What the guarded files have been.
#[derive(Clone, Default)]
pub(super) struct History {
    /// The files at each settled moment at which they were new, after how many bytes of `acks`.
    moments: Vec<(usize, Files)>,
    acks: Bytes,
    /// For the files that are there at the end, after how many bytes of `acks` they are for good.
    required: BTreeMap<TreePath, usize>,
    versions: HashSet<(TreePath, u128)>,
    pub(super) defaults: HashSet<(TreePath, u128)>,
    /// How many of the moments are those of the first run.
    first_moments: usize,
    /// For a later run, the shapes of the files that differ from run to run, and the new contents that
    /// it left under any name. Recovery may finish putting one of those in place.
    varying: BTreeSet<String>,
    drafts: HashSet<u128>,
}

fn moments(timeline: &Timeline, casting: &Casting) -> Vec<(usize, Files)> {
    let mut tree = timeline.trace().start.clone();
    let look = |tree: &Tree| files_of(tree, |path| casting.is_guarded(path));
    let (mut moments, mut stirred) = (vec![(0, look(&tree))], false);
    for op in timeline.ops() {
        let change = timeline.change(op);
        let moves = matches!(
            change,
            Change::Rename { .. } | Change::Exchange { .. } | Change::Unlink { .. }
        );
        stirred |= tree.apply(change).is_ok() && (moves || casting.is_guarded(timeline.path(op)));
        if matches!(change, Change::Ack { .. }) && std::mem::take(&mut stirred) {
            moments.push((timeline.acked_at(op.after()), look(&tree)));
        }
    }
    moments.push((usize::MAX, look(&tree)));
    moments.dedup_by(|later, earlier| later.1 == earlier.1);
    moments
}

/// The shapes of the paths at which two moments differ.
pub(crate) fn changed(before: &Files, after: &Files) -> BTreeSet<String> {
    before
        .keys()
        .chain(after.keys())
        .filter(|path| before.get(*path) != after.get(*path))
        .map(shape)
        .collect()
}

/// The digests of the file that the fault struck, if that was in writing it: right then, and after a short write.
fn cut_off(timeline: &Timeline) -> Vec<u128> {
    let Some(fault) = timeline
        .fault()
        .filter(|&op| matches!(timeline.origin(op).call.as_str(), "write" | "copy"))
    else {
        return Vec::new();
    };
    let Change::Fault { path: Some(path), .. } = timeline.change(fault) else { return Vec::new() };
    let digest = |point: Point| {
        let tree = timeline.tree_at(point.min(timeline.end()));
        Some(tree.content(tree.lookup(path.as_bytes())?)?.digest())
    };
    [fault.after(), Point(fault.0 + 2)].into_iter().filter_map(digest).collect()
}

/// How many bytes of `first` the lines of `acks` stand for. Words with digits, as a time has, may differ.
fn acked(first: &[u8], acks: &[u8]) -> usize {
    let words = |line: &[u8]| -> Vec<Vec<u8>> {
        let words = line.split(|byte| !byte.is_ascii_alphanumeric());
        words.filter(|word| !word.iter().any(u8::is_ascii_digit)).map(<[u8]>::to_vec).collect()
    };
    if first.starts_with(acks) {
        return acks.len();
    }
    let [ours, theirs] = [first, acks].map(|text| text.split_inclusive(|&byte| byte == b'\n'));
    ours.zip(theirs)
        .take_while(|(ours, theirs)| words(ours) == words(theirs))
        .map(|(ours, _)| ours.len())
        .sum()
}

impl History {
    pub(super) fn new(timeline: &Timeline, casting: &Casting) -> Self {
        if casting.is_empty() {
            return Self::default();
        }
        let moments = moments(timeline, casting);
        let mut required: BTreeMap<TreePath, usize> = BTreeMap::new();
        for (acked, files) in &moments {
            required = files
                .keys()
                .map(|path| (path.clone(), *required.get(path).unwrap_or(acked)))
                .collect();
        }
        let versions = moments.iter().flat_map(|(_, files)| files.clone()).collect();
        Self {
            first_moments: moments.len(),
            moments,
            acks: timeline.trace().acks.clone(),
            required,
            versions,
            ..Self::default()
        }
    }

    /// Takes in what a run with a fault settled. Its versions of files whose shapes are `varying` are
    /// whole unless the fault cut them off. A moment of it is a generation if it changes the files
    /// that some moment of the first run does.
    pub(super) fn with_rerun(
        &self,
        timeline: &Timeline,
        casting: &Casting,
        varying: &BTreeSet<String>,
    ) -> Self {
        let (mut wider, cut_off) = (self.clone(), cut_off(timeline));
        let Some((_, start)) = self.moments.first() else { return wider };
        let steps: HashSet<BTreeSet<String>> =
            self.moments.windows(2).map(|pair| changed(&pair[0].1, &pair[1].1)).collect();
        let left =
            files_of(&timeline.tree_at(timeline.end()), |_| !varying.is_empty()).into_values();
        let known: HashSet<u128> = self.versions.iter().map(|(_, digest)| *digest).collect();
        wider.drafts = left
            .filter(|digest| {
                *digest != empty_digest() && !cut_off.contains(digest) && !known.contains(digest)
            })
            .collect();
        wider.varying = varying.clone();
        let mut last = start.clone();
        for (acked, files) in moments(timeline, casting) {
            let unknown: Vec<(TreePath, u128)> =
                files.clone().into_iter().filter(|file| !wider.versions.contains(file)).collect();
            let is_whole = |(_, digest): &(TreePath, u128)| {
                *digest != empty_digest() && !cut_off.contains(digest)
            };
            let varies = |(path, _): &(TreePath, u128)| varying.contains(&shape(path));
            // It may have passed over a commit, and so made new bytes. But a run that failed may have ended anywhere.
            let is_sound =
                unknown.iter().all(|file| is_whole(file) && (varies(file) || acked != usize::MAX));
            wider
                .versions
                .extend(unknown.into_iter().filter(|file| is_whole(file) && varies(file)));
            if is_sound && steps.contains(&changed(&last, &files)) {
                last = files.clone();
                wider.moments.push((acked, files));
            }
        }
        wider
    }

    pub(super) fn objection(
        &self,
        casting: &Casting,
        versions: &Versions,
        crashed: &Files,
        recovered: &Files,
        acks: &[u8],
    ) -> Option<(TreePath, String)> {
        // A run under a fault may have printed other things, which promise nothing.
        let acked = acked(&self.acks, acks);
        let is_version = |path: &TreePath, digest: u128| {
            self.versions.contains(&(path.clone(), digest))
                || versions.knows(path, digest)
                || self.is_draft(path, digest)
        };
        let by_role =
            self.required.iter().filter(|(_, from)| **from <= acked).find_map(|(path, _)| {
                let (role, was) = (casting.role(path)?, crashed.get(path).copied());
                let was_lost =
                    was.is_none_or(|was| was == empty_digest() && !is_version(path, was));
                let wrong = match (role, recovered.get(path).copied()) {
                    (_, None) => "has gone",
                    (_, Some(now))
                        if now == empty_digest()
                            && !self.versions.contains(&(path.clone(), now)) =>
                    {
                        "is empty"
                    }
                    (Role::SourceOfTruth, _) => return None,
                    (_, Some(now))
                        if self.defaults.contains(&(path.clone(), now))
                            && was != Some(now)
                            && (was_lost || !is_version(path, now)) =>
                    {
                        "has become the default that recovery makes from nothing"
                    }
                    (_, Some(now)) if is_version(path, now) => return None,
                    _ if was_lost => "was lost, and now holds what the workload never wrote",
                    (Role::SecretAuthority, _) => "holds what the workload never wrote",
                    _ => return None,
                };
                Some((
                    path.clone(),
                    format!("{path} is a {}, and {wrong}", role.name().replace('-', " ")),
                ))
            });
        by_role.or_else(|| {
            casting
                .generations
                .iter()
                .find_map(|(name, globs)| self.mixture(name, globs, recovered))
        })
    }

    fn is_draft(&self, path: &TreePath, digest: u128) -> bool {
        self.drafts.contains(&digest) && self.varying.contains(&shape(path))
    }

    /// How the generation `name` is none that the workload made, if it is not.
    fn mixture(&self, name: &str, globs: &Globs, found: &Files) -> Option<(TreePath, String)> {
        let members = |files: &Files| -> Files {
            files.clone().into_iter().filter(|(path, _)| globs.cover(path)).collect()
        };
        let found = members(found);
        let strays = |(_, files): &(usize, Files)| -> BTreeSet<TreePath> {
            let known = members(files);
            known
                .keys()
                .chain(found.keys())
                .filter(|path| known.get(path) != found.get(path))
                .cloned()
                .collect()
        };
        // It may be one step on from a known moment, in bytes that only this run had.
        let first: Vec<Files> = self
            .moments
            .iter()
            .take(if self.drafts.is_empty() { 0 } else { self.first_moments })
            .map(|(_, files)| members(files))
            .collect();
        let is_next = |(_, files): &(usize, Files)| {
            let known = members(files);
            found.iter().all(|(path, digest)| {
                known.get(path) == Some(digest) || self.is_draft(path, *digest)
            }) && first
                .windows(2)
                .any(|pair| changed(&pair[0], &pair[1]) == changed(&known, &found))
        };
        if !self.drafts.is_empty() && self.moments.iter().any(is_next) {
            return None;
        }
        let nearest = self.moments.iter().map(strays).min_by_key(BTreeSet::len)?;
        let said = format!(
            "the generation {name} is neither all old nor all new: {} does not go with the rest",
            some_of(&nearest)
        );
        Some((nearest.first()?.clone(), said))
    }
}
