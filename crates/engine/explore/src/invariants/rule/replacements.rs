//! Decides, for each file that a trace destroys, whether the file was deleted or replaced, and by
//! which other files.

use std::collections::HashMap;

use brownout_model::{CrashPoint, Inode, OpId, Timeline, TreePath};

use super::lifetimes::Destruction::{Removed, RenamedOver, Truncated};
use super::lifetimes::{FileId, FileLifetime, FileLifetimes};

/// If more files than this may be the replacement of one file, the rule is undecidable.
const MAX_CANDIDATES: usize = 64;
/// The search for a file's replacement examines at most this many writes, to bound its time.
const MAX_WRITES_SEARCHED: usize = 10_000;
/// Outputs this many times smaller than the destroyed file may be only status files, so later
/// outputs are considered too.
const STATUS_FILE_RATIO: u64 = 16;

/// One snapshot of a file: the file's id, and an index into its snapshots.
pub(super) type SnapshotId = (FileId, usize);

/// Whether a file is kept, deleted or replaced by the end of the trace. `T` identifies a version.
#[derive(Clone)]
pub(super) enum Disposition<T> {
    /// The file still exists at the end of the trace.
    Kept,
    /// This operation deletes the file, and nothing replaces it.
    Deleted(OpId),
    /// The operation `at` destroys the file, and one or more of the candidates in `by` replace it.
    Replaced {
        at: OpId,
        by: Vec<T>,
        /// Whether the first candidate takes the file's name.
        takes_name: bool,
        doubt: Option<ReplacementDoubt>,
    },
}

impl<T> Disposition<T> {
    pub(super) fn replacements(&self) -> &[T] {
        if let Self::Replaced { by, .. } = self { by } else { &[] }
    }
}

/// Why the trace cannot prove that the candidate files replace a destroyed file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReplacementDoubt {
    /// The recording does not say which files the workload read.
    ReadsUnknown,
    /// There are more than [`MAX_CANDIDATES`] candidates.
    TooManyCandidates,
    /// An acknowledgement comes between the file's destruction and the candidates' first writes.
    AcknowledgedBetween,
    /// The same code removes the file and the candidates, as `rm -r` does.
    RemovedTogether,
}

impl ReplacementDoubt {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::ReadsUnknown => "this recording does not say whether the workload read it",
            Self::TooManyCandidates => "many files were written after it was read",
            Self::AcknowledgedBetween => {
                "the workload printed a line between removing it and writing its replacement"
            }
            Self::RemovedTogether => {
                "the same code in the workload removes both it and its replacement"
            }
        }
    }
}

/// Matches each destroyed file of a trace with the files that may replace it.
pub(super) struct ReplacementFinder<'a> {
    lifetimes: &'a FileLifetimes,
    timeline: &'a Timeline,
    /// When each inode was first read. `None` if reads were not recorded.
    first_reads: Option<HashMap<Inode, CrashPoint>>,
    acks: Vec<OpId>,
    is_relevant: &'a dyn Fn(&FileLifetime) -> bool,
}

impl<'a> ReplacementFinder<'a> {
    pub(super) fn new(
        lifetimes: &'a FileLifetimes,
        timeline: &'a Timeline,
        is_relevant: &'a dyn Fn(&FileLifetime) -> bool,
    ) -> Self {
        let reads = timeline.trace().first_reads.as_ref();
        Self {
            lifetimes,
            timeline,
            first_reads: reads.map(|reads| reads.iter().copied().collect()),
            acks: timeline.ops().filter(|&op| timeline.is_ack(op)).collect(),
            is_relevant,
        }
    }

    pub(super) fn disposition(&self, id: FileId) -> Disposition<SnapshotId> {
        let file = &self.lifetimes.files[id];
        let successor = self.name_successor(file);
        // A file that survives as a backup still counts as replaced once another file takes its
        // name.
        let Some(at) = file.end.map(|(op, _)| op).or(successor.and(file.name_taken_at)) else {
            return Disposition::Kept;
        };
        let mut files = match successor {
            Some(successor) => self.successor_or_archives(id, at, successor),
            None => self.outputs(id, at),
        };
        // A test suite creates and removes temporary trees in turn. A file that is created after
        // one tree has been removed does not replace a file in that tree.
        if let Some(removal) = self.removal_of_own_dir(file, at) {
            files.retain(|&other| self.lifetimes.files[other].created_at <= removal.before());
        }
        let takes_name = successor.is_some() && files.first() == successor.as_ref();
        let mut candidates: Vec<SnapshotId> = Vec::new();
        for &other in &files {
            let Some(first) = self.replacing_version(other, at, Some(other) == successor) else {
                continue;
            };
            candidates.push(first);
            candidates.extend(self.extended_version(other, at).filter(|&last| last > first));
        }
        let begins_later = |&(other, _): &SnapshotId| {
            let first_write = self.lifetimes.files[other].writes.first();
            first_write.is_some_and(|&write| self.has_ack_between(at, write))
        };
        let doubt = if !takes_name && self.first_reads.is_none() {
            Some(ReplacementDoubt::ReadsUnknown)
        } else if files.len() > MAX_CANDIDATES {
            Some(ReplacementDoubt::TooManyCandidates)
        } else if candidates.iter().all(begins_later) {
            Some(ReplacementDoubt::AcknowledgedBetween)
        } else if !takes_name && files.iter().all(|&other| self.is_removed_with(at, other)) {
            Some(ReplacementDoubt::RemovedTogether)
        } else {
            None
        };
        match candidates.is_empty() {
            true if file.end.is_none() => Disposition::Kept,
            true => Disposition::Deleted(at),
            false => Disposition::Replaced { at, by: candidates, takes_name, doubt },
        }
    }

    /// The files that may replace the file `id`, which is destroyed at `end` and whose name passes
    /// to `successor`.
    ///
    /// That is usually the successor alone. But when a log is rotated, the successor starts empty
    /// and the old contents go to an archive.
    fn successor_or_archives(&self, id: FileId, end: OpId, successor: FileId) -> Vec<FileId> {
        let files = &self.lifetimes.files;
        let (file, new) = (&files[id], &files[successor]);
        let Some((read, _)) = self.first_read(file).zip(file.end) else {
            return vec![successor];
        };
        let is_overwritten = file.ends_by(RenamedOver);
        let is_small = new.size().saturating_mul(2) < file.size();
        let is_read_as_backup =
            !is_overwritten && file.name_taken_at.is_some_and(|op| op.before() < read);
        let begins_later = new.writes.first().is_some_and(|&write| write > end);
        let mut others = self.written_between(id, read, end);
        others.retain(|&other| {
            let candidate = &files[other];
            let is_backup = is_overwritten && candidate.digest() == file.digest();
            let may_hold_contents = is_read_as_backup
                || (is_small && candidate.size() > new.size())
                || (begins_later && candidate.is_named_after(file));
            other != successor && may_hold_contents && !is_backup
        });
        let is_archive = |other: &FileId| files[*other].is_named_after(file);
        let archives: Vec<FileId> = others.iter().copied().filter(is_archive).collect();
        if !is_overwritten && (is_small || is_read_as_backup) && !archives.is_empty() {
            return archives;
        }
        [vec![successor], others].concat()
    }

    /// The files that may replace the file `id`, which is destroyed at `end` and whose name no
    /// other file takes.
    fn outputs(&self, id: FileId, end: OpId) -> Vec<FileId> {
        let files = &self.lifetimes.files;
        let Some(read) = self.first_read(&files[id]) else { return Vec::new() };
        let mut outputs = self.written_between(id, read, end);
        let size: u64 = outputs.iter().map(|&other| files[other].size()).sum();
        // The output so far may be only a status file, with the real contents written later.
        if size.saturating_mul(STATUS_FILE_RATIO) < files[id].size()
            && !outputs.iter().any(|&other| files[other].is_named_after(&files[id]))
        {
            let writes = self.writes_from(read.max(end.before()));
            let mut later = self.candidates_in(id, end, writes.iter());
            later.retain(|other| files[*other].size() > size && !outputs.contains(other));
            outputs.extend(later);
        }
        outputs
    }

    /// Whether `path` is a permanent name of `file`, rather than a temporary one. In a directory
    /// that is later removed no name is permanent, so the file's last name counts instead.
    pub(super) fn is_final_name(&self, file: &FileLifetime, path: &TreePath) -> bool {
        self.lifetimes.permanent_paths.contains(path)
            || (file.last_path() == Some(path) && self.lifetimes.dir_is_removed(file))
    }

    /// The operation, at or after `end`, that removes the directory in which the workload created
    /// `file`.
    fn removal_of_own_dir(&self, file: &FileLifetime, end: OpId) -> Option<OpId> {
        let path = file.last_path().filter(|_| file.created_at > CrashPoint(0))?;
        let removals = self.lifetimes.removed_dirs.get(&path.parent())?;
        removals.get(removals.partition_point(|&removal| removal < end)).copied()
    }

    /// Whether the file `other` is removed by the same process and call site as `removal`.
    fn is_removed_with(&self, removal: OpId, other: FileId) -> bool {
        let origin = |op: OpId| self.timeline.trace().ops[op.index()].origin;
        let end = self.lifetimes.files[other].end;
        end.is_some_and(|(op, end)| end == Removed && origin(op) == origin(removal))
    }

    fn has_ack_between(&self, after: OpId, before: OpId) -> bool {
        let next = self.acks.get(self.acks.partition_point(|&ack| ack < after));
        next.is_some_and(|&ack| ack < before)
    }

    /// When the workload first read `file`, if it did.
    pub(super) fn first_read(&self, file: &FileLifetime) -> Option<CrashPoint> {
        let Some(reads) = &self.first_reads else { return Some(file.created_at) };
        // A file that has lost its names can still be read through a descriptor.
        let truncation = file.end.filter(|&(_, end)| end == Truncated);
        let end = truncation.map_or(CrashPoint::NEVER, |(op, _)| op.before());
        reads.get(&file.inode).copied().filter(|read| (file.created_at..=end).contains(read))
    }

    /// The first non-empty file that takes over one of the names of `file`.
    fn name_successor(&self, file: &FileLifetime) -> Option<FileId> {
        let files = &self.lifetimes.files;
        let next = |file: &FileLifetime| {
            let mut names = file.names.iter().rev();
            names.find_map(|(path, successor)| {
                successor.filter(|_| file.ends_by(RenamedOver) || self.is_final_name(file, path))
            })
        };
        let successors = std::iter::successors(next(file), |&successor| next(&files[successor]));
        successors.take(MAX_CANDIDATES).find(|&successor| !files[successor].snapshots.is_empty())
    }

    /// The files that can replace the file `id` and were written between `read` and `end`, newest
    /// first.
    fn written_between(&self, id: FileId, read: CrashPoint, end: OpId) -> Vec<FileId> {
        let writes = self.writes_from(read);
        let writes = &writes[..writes.partition_point(|&(op, _)| op < end)];
        self.candidates_in(id, end, writes.iter().rev())
    }

    fn writes_from(&self, point: CrashPoint) -> &[(OpId, FileId)] {
        let writes = &self.lifetimes.writes;
        &writes[writes.partition_point(|(op, _)| op.before() < point)..]
    }

    /// The distinct files in `writes` that can replace the file `id`, which is destroyed at `end`.
    fn candidates_in<'w>(
        &self,
        id: FileId,
        end: OpId,
        writes: impl Iterator<Item = &'w (OpId, FileId)>,
    ) -> Vec<FileId> {
        let can_replace = |other: FileId| {
            let file = &self.lifetimes.files[other];
            other != id
                && file.end.is_none_or(|(op, _)| op > end)
                && (self.is_relevant)(file)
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

    /// The version of the file `id` that includes its writes between `at` and the next
    /// acknowledgement, if writing began before `at`. Those writes may be the buffered tail of the
    /// replacement, or unrelated new data.
    fn extended_version(&self, id: FileId, at: OpId) -> Option<SnapshotId> {
        let file = &self.lifetimes.files[id];
        let count = file.writes.partition_point(|&write| !self.has_ack_between(at, write));
        let (first, last) = file.writes.first().zip(file.writes[..count].last())?;
        let index = file.first_snapshot_from(last.after());
        (*first < at && at < *last && index < file.snapshots.len()).then_some((id, index))
    }

    /// The version of the file `id` that replaces a file which is destroyed at `at`.
    ///
    /// This is the first snapshot that has every write made before `at`. If there was no such
    /// write, it is the first snapshot of a file that takes the name, and the snapshot after the
    /// first write of any other file.
    fn replacing_version(&self, id: FileId, at: OpId, takes_name: bool) -> Option<SnapshotId> {
        let file = &self.lifetimes.files[id];
        let earlier = &file.writes[..file.writes.partition_point(|&write| write < at)];
        let write = earlier.last().or(file.writes.first().filter(|_| !takes_name));
        let index = file.first_snapshot_from(write.map_or(CrashPoint(0), |write| write.after()));
        (index < file.snapshots.len()).then_some((id, index))
    }
}
