//! Decides, for each file that a trace destroys, whether something replaces it and what.

use std::collections::HashMap;

use brownout_model::{Change, Inode, OpId, Point, Timeline, TreePath};

use super::lifetimes::{End, File, FileId, Lifetimes};

/// With more files than this that may replace one, the trace cannot tell which does.
const MAX_CANDIDATES: usize = 64;
/// The search for those files looks at this many writes, which bounds its time.
const MAX_WRITES_SEARCHED: usize = 10_000;
/// Files that are this many times smaller than another may not be all that replaces it.
const STATUS_FILE_RATIO: u64 = 16;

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
        /// Whether the first candidate takes the file's name.
        takes_name: bool,
        doubt: Option<Doubt>,
    },
}

/// Why the candidates may not be a file's replacement after all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Doubt {
    ReadsUnknown,
    /// There are more than were listed.
    TooManyCandidates,
    AcknowledgedBetween,
    RemovedTogether,
}

impl Doubt {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::ReadsUnknown => "this recording does not say whether the workload read it",
            Self::TooManyCandidates => "many files were written after it was read",
            Self::AcknowledgedBetween => {
                "the workload printed a line between removing it and writing its replacement"
            }
            Self::RemovedTogether => "the workload removes both from the same place in its code",
        }
    }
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
        let mut files = match taker {
            Some(taker) => self.taker_or_archives(id, at, taker),
            None => self.outputs(id, at),
        };
        // A test suite makes and removes one temporary tree after another, and none replaces the last.
        if let Some(removal) = self.removal_of_own_dir(file, at) {
            files.retain(|&other| self.lifetimes.files[other].born <= removal.before());
        }
        let takes_name = taker.is_some() && files.first() == taker.as_ref();
        let mut candidates: Vec<Version> = Vec::new();
        for &other in &files {
            let Some(first) = self.handover(other, at, Some(other) == taker) else { continue };
            candidates.push(first);
            candidates.extend(self.continuation(other, at).filter(|&last| last > first));
        }
        let begins_later = |&(other, _): &Version| {
            let first_write = self.lifetimes.files[other].writes.first();
            first_write.is_some_and(|&write| self.is_acknowledged(at, write))
        };
        let doubt = if !takes_name && self.first_reads.is_none() {
            Some(Doubt::ReadsUnknown)
        } else if files.len() > MAX_CANDIDATES {
            Some(Doubt::TooManyCandidates)
        } else if candidates.iter().all(begins_later) {
            Some(Doubt::AcknowledgedBetween)
        } else if !takes_name && files.iter().all(|&other| self.is_removed_with(at, other)) {
            Some(Doubt::RemovedTogether)
        } else {
            None
        };
        match candidates.is_empty() {
            true if file.end.is_none() => Fate::Kept,
            true => Fate::Deleted(at),
            false => Fate::Replaced { at, candidates, takes_name, doubt },
        }
    }

    /// The files that may replace `id`, which ends at `end` and whose name goes to `taker`.
    ///
    /// That is usually the taker alone. But when a log is rotated, the taker starts afresh and the
    /// contents go to an archive.
    fn taker_or_archives(&self, id: FileId, end: OpId, taker: FileId) -> Vec<FileId> {
        let files = &self.lifetimes.files;
        let (file, new) = (&files[id], &files[taker]);
        let Some((read, (_, how))) = self.read_at(file).zip(file.end) else { return vec![taker] };
        let is_small = new.size().saturating_mul(2) < file.size();
        let is_read_as_backup =
            how != End::RenamedOver && file.name_taken_at.is_some_and(|op| op.before() < read);
        let begins_later = new.writes.first().is_some_and(|&write| write > end);
        let mut rivals = self.written_between(id, read, end);
        rivals.retain(|&other| {
            let rival = &files[other];
            let is_backup = how == End::RenamedOver && rival.digest() == file.digest();
            let may_hold_contents = is_read_as_backup
                || (is_small && rival.size() > new.size())
                || (begins_later && rival.is_named_after(file));
            other != taker && may_hold_contents && !is_backup
        });
        let is_archive = |other: &FileId| files[*other].is_named_after(file);
        let archives: Vec<FileId> = rivals.iter().copied().filter(is_archive).collect();
        if how != End::RenamedOver && (is_small || is_read_as_backup) && !archives.is_empty() {
            return archives;
        }
        [vec![taker], rivals].concat()
    }

    /// The files that may replace `id`, which ends at `end` and whose name nothing takes.
    fn outputs(&self, id: FileId, end: OpId) -> Vec<FileId> {
        let files = &self.lifetimes.files;
        let Some(read) = self.read_at(&files[id]) else { return Vec::new() };
        let mut outputs = self.written_between(id, read, end);
        let size: u64 = outputs.iter().map(|&other| files[other].size()).sum();
        // What was written so far may be a mere status file, with the contents still to come.
        if size.saturating_mul(STATUS_FILE_RATIO) < files[id].size()
            && !outputs.iter().any(|&other| files[other].is_named_after(&files[id]))
        {
            let mut later = self.written_after(id, read.max(end.before()), end);
            later.retain(|other| files[*other].size() > size && !outputs.contains(other));
            outputs.extend(later);
        }
        outputs
    }

    /// Whether the workload read `file`.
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
        // A file that has lost its names can still be read through a descriptor.
        let truncation = file.end.filter(|&(_, end)| end == End::Truncated);
        let end = truncation.map_or(Point::NEVER, |(op, _)| op.before());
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

    /// The files that can replace `id` and were written between `read` and `end`, newest first.
    fn written_between(&self, id: FileId, read: Point, end: OpId) -> Vec<FileId> {
        let writes = &self.lifetimes.writes[self.first_write_from(read)..];
        self.writers(id, end, writes[..writes.partition_point(|&(op, _)| op < end)].iter().rev())
    }

    /// The files that can replace `id` and were written after `point`, oldest first.
    fn written_after(&self, id: FileId, point: Point, end: OpId) -> Vec<FileId> {
        self.writers(id, end, self.lifetimes.writes[self.first_write_from(point)..].iter())
    }

    fn first_write_from(&self, point: Point) -> usize {
        self.lifetimes.writes.partition_point(|(op, _)| op.before() < point)
    }

    /// The distinct files of `writes` that can replace `id`, which ends at `end`.
    fn writers<'w>(
        &self,
        id: FileId,
        end: OpId,
        writes: impl Iterator<Item = &'w (OpId, FileId)>,
    ) -> Vec<FileId> {
        let can_replace = |other: FileId| {
            let file = &self.lifetimes.files[other];
            other != id
                && file.end.is_none_or(|(op, _)| op > end)
                && (self.is_judged)(file)
                && file.names.iter().any(|(path, _)| self.is_final_name(file, path))
        };
        let mut found: Vec<FileId> = Vec::new();
        for &(_, other) in writes.take(MAX_WRITES_SEARCHED) {
            if !found.contains(&other) && can_replace(other) {
                found.push(other);
            }
            if found.len() > MAX_CANDIDATES {
                break;
            }
        }
        found
    }

    /// The version of `id` with what is added to it between `at` and the next acknowledgement, if it
    /// was begun before `at`. That may be its end, which a buffer held back, or unrelated new data.
    fn continuation(&self, id: FileId, at: OpId) -> Option<Version> {
        let file = &self.lifetimes.files[id];
        let count = file.writes.partition_point(|&write| !self.is_acknowledged(at, write));
        let (first, last) = file.writes.first().zip(file.writes[..count].last())?;
        let index = file.snapshots.partition_point(|snapshot| snapshot.at < last.after());
        (*first < at && at < *last && index < file.snapshots.len()).then_some((id, index))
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
