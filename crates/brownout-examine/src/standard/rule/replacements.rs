//! Decides, for each file that a trace destroys, whether something replaces it and what.

use std::collections::HashMap;

use brownout_model::{Change, Inode, OpId, Point, Timeline, TreePath};

use super::lifetimes::{End, File, FileId, Lifetimes};

/// With more files than this that may replace one, the trace cannot tell which does.
const MAX_CANDIDATES: usize = 16;
/// The search for those files looks at this many writes, which bounds its time.
const MAX_WRITES_SEARCHED: usize = 10_000;

/// A file at one of its snapshots, by the snapshot's index.
pub(super) type Version = (FileId, usize);

/// What becomes of a file's contents.
#[derive(Clone)]
pub(super) enum Fate {
    /// The file lasts to the end of the trace.
    Kept,
    /// This operation deletes it, and nothing replaces it.
    Deleted(OpId),
    /// This operation destroys it, and one or more of `candidates` replace it.
    Replaced {
        at: OpId,
        candidates: Vec<Version>,
        /// Whether the one candidate takes the file's name.
        takes_name: bool,
        /// Why it may be a plain deletion after all.
        doubt: Option<&'static str>,
    },
}

/// Finds the fate of each file.
pub(super) struct Matcher<'a> {
    lifetimes: &'a Lifetimes,
    timeline: &'a Timeline,
    /// None if reads were not recorded.
    first_reads: Option<HashMap<Inode, Point>>,
    acks: Vec<OpId>,
    is_judged: &'a dyn Fn(&File) -> bool,
}

impl<'a> Matcher<'a> {
    pub(super) fn new(
        lifetimes: &'a Lifetimes,
        timeline: &'a Timeline,
        is_judged: &'a dyn Fn(&File) -> bool,
    ) -> Self {
        let reads = timeline.trace().first_reads.as_ref();
        let is_ack = |op: &OpId| matches!(timeline.change(*op), Change::Ack { .. });
        Self {
            lifetimes,
            timeline,
            first_reads: reads.map(|reads| reads.iter().copied().collect()),
            acks: timeline.ops().filter(is_ack).collect(),
            is_judged,
        }
    }

    pub(super) fn fate(&self, id: FileId) -> Fate {
        let file = &self.lifetimes.files[id];
        let taker = self.name_taker(file);
        // A file that lasts as a backup is replaced when another takes its name.
        let Some(at) = file.end.map(|(op, _)| op).or(taker.and(file.name_taken_at)) else {
            return Fate::Kept;
        };
        let takes_name = taker.is_some();
        let mut candidates = taker.map_or_else(|| self.written_after_read(id, at), |id| vec![id]);
        // A test suite makes and removes one temporary tree after another, and none replaces the last.
        if let Some(removal) = self.removal_of_own_dir(file, at) {
            candidates.retain(|&other| self.lifetimes.files[other].born <= removal.before());
        }
        let versions: Vec<Version> =
            candidates.iter().filter_map(|&other| self.handover(other, at, takes_name)).collect();
        let begins_later = |&(other, _): &Version| {
            let first_write = self.lifetimes.files[other].writes.first();
            first_write.is_some_and(|&write| self.is_acknowledged(at, write))
        };
        let doubt = if !takes_name && self.first_reads.is_none() {
            Some("this recording does not say whether the workload read it")
        } else if candidates.len() > MAX_CANDIDATES {
            Some("many files were written after it was read")
        } else if versions.iter().all(begins_later) {
            Some("the workload printed a line between removing it and writing its replacement")
        } else if !takes_name && candidates.iter().all(|&other| self.is_removed_with(at, other)) {
            Some("the workload removes both from the same place in its code")
        } else {
            None
        };
        match versions.is_empty() {
            true if file.end.is_none() => Fate::Kept,
            true => Fate::Deleted(at),
            false => Fate::Replaced { at, candidates: versions, takes_name, doubt },
        }
    }

    /// Whether `file` was read before it ended.
    pub(super) fn was_read(&self, file: &File) -> bool {
        self.read_at(file).is_some()
    }

    /// Whether `path` is meant to last. In a directory that is later removed, no name does, so
    /// there each file's last name counts.
    pub(super) fn is_final_name(&self, file: &File, path: &TreePath) -> bool {
        self.lifetimes.permanent_paths.contains(path)
            || (file.names.last().is_some_and(|(last, _)| last == path)
                && self.lifetimes.removed_dirs.contains_key(&path.parent()))
    }

    /// The removal, after `end`, of the directory in which the workload made `file`.
    fn removal_of_own_dir(&self, file: &File, end: OpId) -> Option<OpId> {
        let (path, _) = file.names.last().filter(|_| file.born > Point(0))?;
        let removals = self.lifetimes.removed_dirs.get(&path.parent())?;
        removals.get(removals.partition_point(|&removal| removal < end)).copied()
    }

    /// Whether the file `other` is removed by the same process and call as made `removal`.
    fn is_removed_with(&self, removal: OpId, other: FileId) -> bool {
        let origin = |op: OpId| self.timeline.trace().ops[op.index()].origin;
        let end = self.lifetimes.files[other].end;
        end.is_some_and(|(op, end)| end == End::Removed && origin(op) == origin(removal))
    }

    fn is_acknowledged(&self, after: OpId, before: OpId) -> bool {
        let next = self.acks.get(self.acks.partition_point(|&ack| ack < after));
        next.is_some_and(|&ack| ack < before)
    }

    fn read_at(&self, file: &File) -> Option<Point> {
        let Some(reads) = &self.first_reads else { return Some(file.born) };
        let end = file.end.map_or(Point::NEVER, |(op, _)| op.before());
        reads.get(&file.inode).copied().filter(|read| (file.born..=end).contains(read))
    }

    /// The first file with any contents to take one of the names of `file`.
    fn name_taker(&self, file: &File) -> Option<FileId> {
        let files = &self.lifetimes.files;
        let next = |file: &File| {
            let is_overwritten = file.end.is_some_and(|(_, end)| end == End::RenamedOver);
            let mut names = file.names.iter().rev();
            names.find_map(|(path, taker)| {
                taker.filter(|_| is_overwritten || self.is_final_name(file, path))
            })
        };
        let takers = std::iter::successors(next(file), |&taker| next(&files[taker]));
        takers.take(MAX_CANDIDATES).find(|&taker| !files[taker].snapshots.is_empty())
    }

    /// The files that were written between the first read of a file and its end at `end`. If there
    /// are none, those that were written after its end.
    fn written_after_read(&self, id: FileId, end: OpId) -> Vec<FileId> {
        let Lifetimes { files, writes, .. } = self.lifetimes;
        let Some(read) = self.read_at(&files[id]) else { return Vec::new() };
        let [first, last] =
            [read, end.before()].map(|point| writes.partition_point(|(op, _)| op.before() < point));
        let can_replace = |other: FileId| {
            let file = &files[other];
            other != id
                && file.end.is_none_or(|(op, _)| op > end)
                && (self.is_judged)(file)
                && file.names.iter().any(|(path, _)| self.is_final_name(file, path))
        };
        let distinct = |writes: &mut dyn Iterator<Item = &(OpId, FileId)>| {
            let mut found: Vec<FileId> = Vec::new();
            for &(_, other) in writes.take(MAX_WRITES_SEARCHED) {
                if found.len() <= MAX_CANDIDATES && !found.contains(&other) && can_replace(other) {
                    found.push(other);
                }
            }
            found
        };
        let before_end = distinct(&mut writes[first..last].iter().rev());
        if before_end.is_empty() { distinct(&mut writes[last..].iter()) } else { before_end }
    }

    /// The version of `id` that stands in for a file which is destroyed at `at`.
    ///
    /// It is the first version with all that was written by then. If nothing was, a file that takes
    /// the name stands in as it is, and any other file once it has been written.
    fn handover(&self, id: FileId, at: OpId, takes_name: bool) -> Option<Version> {
        let file = &self.lifetimes.files[id];
        let earlier = &file.writes[..file.writes.partition_point(|&write| write < at)];
        let write = earlier.last().or(file.writes.first().filter(|_| !takes_name));
        let complete_at = write.map_or(Point(0), |write| write.after());
        let index = file.snapshots.partition_point(|snapshot| snapshot.at < complete_at);
        (index < file.snapshots.len()).then_some((id, index))
    }
}
