//! Verifies the attributes and timestamps that `stat` returns.

use super::PosixModel;
use super::node::{ExpectedTime, ModelInode, NodeId};
use super::verifier::Verifier;
use crate::call::{FileKind, FileRef};
use crate::call_result::{CallOutput, FileStat, kind_name};
use crate::clock::{MAX_CLOCK_SKEW_NS, SECOND, clock_ns};
use crate::mismatch::{Mismatch, ResultField};

/// The start of 1980 in any time zone, which is the earliest time that FAT can store.
const FAT_EPOCH: std::ops::Range<i128> = 315_446_400 * SECOND..315_619_200 * SECOND;
const TIMES: [&str; 3] = ["atime", "mtime", "ctime"];

fn format_time(time: i128) -> String {
    format!("{}.{:09}", time.div_euclid(SECOND), time.rem_euclid(SECOND))
}

/// Whether a filesystem with a granularity of `step` may store the time `set` as `got`.
fn may_store_as(set: i128, got: i128, step: i128) -> bool {
    let max_32_bit = i128::from(i32::MAX) * SECOND;
    let is_clamped = (max_32_bit..=set).contains(&got) || (set < 0 && (set..=0).contains(&got));
    let is_beyond = !(0..=max_32_bit).contains(&set);
    (0..step).contains(&(set - got))
        || (is_beyond && is_clamped)
        || (set < got && FAT_EPOCH.contains(&got))
}

impl Verifier<'_> {
    pub(super) fn stat(&mut self, target: &FileRef) -> Option<()> {
        let id = self.require_file(target)?;
        let CallOutput::Stat(actual) = self.succeeded()? else { return None };
        let kind = self[id].kind;
        if FileKind::from_mode(actual.mode) != Some(kind) {
            return self.fatal(ResultField::Type, kind.name(), kind_name(actual.mode));
        }
        let mut mismatches = self.attribute_mismatches(id, actual);
        for (which, &time) in actual.times.iter().enumerate() {
            mismatches.extend(self.time_mismatch(id, which, time));
        }
        for mismatch in mismatches {
            self.report_once(id, mismatch);
        }
        let epoch = self.epoch;
        let node = &mut self[id];
        // Adopt the mode and owner even if they are wrong, because they decide later permission
        // checks.
        node.mode = actual.mode & 0o7777;
        node.unspecified_bits = 0;
        (node.uid, node.gid) = (actual.uid, actual.gid);
        node.alternative_gid = None;
        node.ino.get_or_insert(actual.ino);
        node.last_times = Some((actual.times, epoch));
        node.next_times = [ExpectedTime::Unchanged; 3];
        Some(())
    }
}

impl PosixModel {
    fn attribute_mismatches(&self, id: NodeId, actual: &FileStat) -> Vec<Mismatch> {
        let node = &self[id];
        let mode = actual.mode & 0o7777;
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
        let has_same_ino = |other: &ModelInode| {
            other.ino == Some(actual.ino) && other.links > 0 && !std::ptr::eq(other, node)
        };
        let mut found = Vec::new();
        if (mode ^ node.mode) & !node.unspecified_bits != 0 {
            let [expected, got] = [node.mode, mode].map(|mode| format!("{mode:04o}"));
            found.push(Mismatch::new(ResultField::Mode, expected, got));
        }
        if actual.uid != node.uid {
            found.push(Mismatch::new(ResultField::Owner, node.uid, actual.uid));
        }
        if actual.gid != node.gid && Some(actual.gid) != node.alternative_gid {
            found.push(Mismatch::new(ResultField::Group, node.gid, actual.gid));
        }
        if actual.links != links {
            found.push(Mismatch::new(ResultField::LinkCount, links, actual.links));
        }
        if actual.size != size {
            found.push(Mismatch::new(ResultField::Size, size, actual.size));
        }
        if node.kind.is_device() && actual.device != node.device {
            let [expected, got] = [node.device, actual.device].map(|device| format!("{device:?}"));
            found.push(Mismatch::new("device", expected, got));
        }
        let (expected, got) = match node.ino {
            Some(ino) if ino != actual.ino => ("the same number as before", "a different number"),
            None if self.nodes.iter().any(has_same_ino) => {
                ("a unique number", "the number of another file")
            }
            _ => return found,
        };
        found.push(Mismatch::new("inode number", expected, got));
        found
    }

    /// Verifies `got`, which is the timestamp `TIMES[which]` of `id`.
    fn time_mismatch(&self, id: NodeId, which: usize, got: i128) -> Option<Mismatch> {
        let (node, params) = (&self[id], self.params);
        let steps =
            [params.atime_step_ns, params.time_step_ns, params.time_step_ns].map(i128::from);
        let (seen, epoch) = node.last_times.filter(|_| self.checks_times)?;
        let latest = || clock_ns() + i128::from(params.clock_skew_ns) + MAX_CLOCK_SKEW_NS;
        let expected = match node.next_times[which] {
            // The atime may always change: mount options decide that, and observations read the
            // file.
            ExpectedTime::Unchanged if which > 0 && got != seen[which] => {
                format!("{} (unchanged)", format_time(seen[which]))
            }
            ExpectedTime::Later if got > latest() => {
                let got = format!("{}, which is in the future", format_time(got));
                return Some(Mismatch::new(TIMES[which], "the time of the call", got));
            }
            // Cases wait only for one step of the ctime, so allow for a coarser atime.
            ExpectedTime::Later
                if epoch < self.epoch && got + steps[which] - steps[2] <= seen[2] =>
            {
                format!("a time after {}", format_time(seen[2]))
            }
            ExpectedTime::Set(set) if !may_store_as(set, got, steps[which]) => format_time(set),
            _ => return None,
        };
        Some(Mismatch::new(TIMES[which], expected, format_time(got)))
    }

    /// The time that this machine's clock must pass before a new timestamp is certain to be later
    /// than every timestamp seen so far.
    pub(crate) fn next_tick(&self) -> i128 {
        let latest =
            self.nodes.iter().filter_map(|node| Some(node.last_times?.0[2])).max().unwrap_or(0);
        // The filesystem's clock may tick more coarsely than the timestamps that it can store.
        let mut ticks = [SECOND, SECOND / 100, SECOND / 1000].into_iter();
        let tick = ticks.find(|tick| latest % tick == 0).unwrap_or(1);
        let step = tick.max(self.params.time_step_ns.into());
        latest + step - 1 - i128::from(self.params.clock_skew_ns)
    }
}
