//! Verifies the attributes and timestamps that `stat` returns.

use super::PosixModel;
use super::node::{ExpectedTime, NodeId};
use super::verifier::Verifier;
use crate::call::{FileKind, FileRef};
use crate::call_result::{CallOutput, FileStat, kind_name};
use crate::clock::{MAX_CLOCK_SKEW_NS, clock_ns};

const SECOND: i128 = 1_000_000_000;
/// The start of 1980 in any time zone, which is the earliest time that FAT can store.
const FAT_EPOCH: std::ops::Range<i128> = 315_446_400 * SECOND..315_619_200 * SECOND;
const TIMES: [&str; 3] = ["atime", "mtime", "ctime"];

fn format_time(time: i128) -> String {
    format!("{}.{:09}", time.div_euclid(SECOND), time.rem_euclid(SECOND))
}

/// The field, expected value and actual value of a mismatch, or `None` if the field is correct.
type FieldMismatch = Option<(&'static str, String, String)>;

fn mismatch_unless(
    holds: bool,
    field: &'static str,
    describe: impl FnOnce() -> (String, String),
) -> FieldMismatch {
    (!holds).then(describe).map(|(expected, got)| (field, expected, got))
}

impl PosixModel {
    pub(super) fn stat(&mut self, verify: &mut Verifier<'_>, target: &FileRef) -> Option<()> {
        let id = verify.ok_or_failed(self.find(target))?;
        let CallOutput::Stat(actual) = verify.succeeded()? else { return None };
        let (node, mode) = (&self[id], actual.mode & 0o7777);
        if FileKind::from_mode(actual.mode) != Some(node.kind) {
            return verify.fatal("type", node.kind.name(), kind_name(actual.mode));
        }
        let size = match node.kind {
            FileKind::File => node.content.size,
            FileKind::Symlink => node.target.len() as u64,
            _ => actual.size,
        };
        let subdirectories =
            node.entries.values().filter(|&&child| self[child].is_dir()).count() as u64;
        // A link count of 1 means that the filesystem does not count subdirectories.
        let links = match node.is_dir() {
            true if actual.links == 1 => 1,
            true if node.links > 0 => 2 + subdirectories,
            _ => node.links,
        };
        // The inode number of a removed file may be reused.
        let has_same_ino = |other: &super::node::ModelInode| {
            other.ino == Some(actual.ino) && other.links > 0 && !std::ptr::eq(other, node)
        };
        let mismatches = [
            mismatch_unless((mode ^ node.mode) & !node.unspecified_bits == 0, "mode", || {
                (format!("{:04o}", node.mode), format!("{mode:04o}"))
            }),
            mismatch_unless(actual.uid == node.uid, "owner", || {
                (node.uid.to_string(), actual.uid.to_string())
            }),
            mismatch_unless(
                actual.gid == node.gid || Some(actual.gid) == node.alternative_gid,
                "group",
                || (node.gid.to_string(), actual.gid.to_string()),
            ),
            mismatch_unless(actual.links == links, "link count", || {
                (links.to_string(), actual.links.to_string())
            }),
            mismatch_unless(actual.size == size, "size", || {
                (size.to_string(), actual.size.to_string())
            }),
            mismatch_unless(
                !node.kind.is_device() || actual.device == node.device,
                "device",
                || (format!("{:?}", node.device), format!("{:?}", actual.device)),
            ),
            mismatch_unless(node.ino.is_none_or(|ino| ino == actual.ino), "inode number", || {
                ("the same number as before".to_owned(), "a different number".to_owned())
            }),
            mismatch_unless(
                node.ino.is_some() || !self.nodes.iter().any(has_same_ino),
                "inode number",
                || ("a unique number".to_owned(), "the number of another file".to_owned()),
            ),
        ];
        let (times, epoch) = (self.time_mismatches(id, actual), self.epoch);
        let node = &mut self[id];
        for (field, expected, got) in mismatches.into_iter().chain(times).flatten() {
            if !node.reported_fields.contains(&field) {
                node.reported_fields.push(field);
                verify.nonfatal(field, expected, got);
            }
        }
        // Adopt the mode and owner even if they are wrong, because they decide later permission
        // checks.
        (node.mode, node.unspecified_bits, node.uid, node.gid, node.alternative_gid) =
            (mode, 0, actual.uid, actual.gid, None);
        (node.ino, node.last_times, node.next_times) = (
            node.ino.or(Some(actual.ino)),
            Some((actual.times, epoch)),
            [ExpectedTime::Unchanged; 3],
        );
        Some(())
    }

    fn time_mismatches(&self, id: NodeId, actual: &FileStat) -> [FieldMismatch; 3] {
        let (node, params) = (&self[id], self.params);
        let steps =
            [params.atime_step_ns, params.time_step_ns, params.time_step_ns].map(i128::from);
        std::array::from_fn(|which| {
            let (field, got) = (TIMES[which], actual.times[which]);
            let (seen, epoch) = node.last_times.filter(|_| self.checks_times)?;
            match node.next_times[which] {
                // The atime may always change: mount options decide that, and observations read the
                // file.
                ExpectedTime::Unchanged if which > 0 => {
                    mismatch_unless(got == seen[which], field, || {
                        (format!("{} (unchanged)", format_time(seen[which])), format_time(got))
                    })
                }
                ExpectedTime::Later
                    if got > clock_ns() + i128::from(params.clock_skew_ns) + MAX_CLOCK_SKEW_NS =>
                {
                    Some((
                        field,
                        "the time of the call".to_owned(),
                        format!("{}, which is in the future", format_time(got)),
                    ))
                }
                // Cases wait only for one step of the ctime, so allow for a coarser atime.
                ExpectedTime::Later if epoch < self.epoch => {
                    mismatch_unless(got + steps[which] - steps[2] > seen[2], field, || {
                        (format!("a time after {}", format_time(seen[2])), format_time(got))
                    })
                }
                ExpectedTime::Set(set) => {
                    let is_clamped = (i128::from(i32::MAX) * SECOND..=set).contains(&got)
                        || (set < 0 && (set..=0).contains(&got));
                    let is_beyond = !(0..=i128::from(i32::MAX) * SECOND).contains(&set);
                    mismatch_unless(
                        (0..steps[which]).contains(&(set - got))
                            || (is_beyond && is_clamped)
                            || (set < got && FAT_EPOCH.contains(&got)),
                        field,
                        || (format_time(set), format_time(got)),
                    )
                }
                _ => None,
            }
        })
    }

    /// The time that this machine's clock must pass before a new timestamp is certain to be later
    /// than every timestamp seen so far.
    pub(crate) fn next_tick(&self) -> i128 {
        let latest =
            self.nodes.iter().filter_map(|node| Some(node.last_times?.0[2])).max().unwrap_or(0);
        // The filesystem's clock may tick more coarsely than the timestamps that it can store.
        let step = [SECOND, SECOND / 100, SECOND / 1000]
            .into_iter()
            .find(|step| latest % step == 0)
            .unwrap_or(1);
        latest + step.max(self.params.time_step_ns.into())
            - 1
            - i128::from(self.params.clock_skew_ns)
    }
}
