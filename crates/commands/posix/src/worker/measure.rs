//! What a filesystem may choose for itself. Where a measurement fails, a case will say so.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FallocateFlags, StatxFlags, Timespec, Timestamps};

use super::Worker;
use crate::call::PAGE;
use crate::clock::{CLOCK_SLACK_NS, clock_ns, nanoseconds};
use crate::identity::Who;
use crate::model::Facts;

/// The largest that the cases' sizes are reckoned in.
const LARGEST_BLOCK: u64 = 128 << 10;

/// The steps of the times of access and of modification that `file` can be given.
fn ticks_ns(file: &File) -> [i64; 2] {
    // The last moment of a day.
    let set = Timespec { tv_sec: 1_000_079_999, tv_nsec: 999_999_999 };
    let kept = rustix::fs::futimens(file, &Timestamps { last_access: set, last_modification: set })
        .ok()
        // brownout: allow(error-as-fact) the cases report a stat that fails
        .and_then(|()| file.metadata().ok());
    let times =
        kept.map(|kept| [(kept.atime(), kept.atime_nsec()), (kept.mtime(), kept.mtime_nsec())]);
    let step = |(seconds, rest): (i64, i64), longest: i64| {
        let lost = nanoseconds(set.tv_sec, set.tv_nsec.cast_unsigned())
            - nanoseconds(seconds, rest.cast_unsigned());
        // Any other loss is no rounding.
        let mut steps = (0..=9).map(|power| 10_i64.pow(power)).chain([2_000_000_000, longest]);
        steps.find(|&step| lost == (step - 1).into()).unwrap_or(1)
    };
    times.map_or([1; 2], |[access, change]| [step(access, 86_400_000_000_000), step(change, 1)])
}

/// How far the time of `file`, which has just been written, is ahead of the clock.
fn lead_ns(file: &File) -> i64 {
    // brownout: allow(error-as-fact) the cases report a stat that fails
    let lead = file.metadata().map_or(0, |found| {
        nanoseconds(found.ctime(), found.ctime_nsec().cast_unsigned()) - clock_ns()
    });
    i64::try_from(lead).ok().filter(|_| lead.abs() > CLOCK_SLACK_NS).unwrap_or(0)
}

/// Whether a new directory in `yard` takes its group, with no set-group-ID bit to ask for that.
fn has_bsd_groups(yard: &Path) -> io::Result<bool> {
    let (outer, inner) = (yard.join("group"), yard.join("group/new"));
    fs::create_dir(&outer)?;
    std::os::unix::fs::chown(&outer, None, Some(Who::TEAM))?;
    fs::create_dir(&inner)?;
    Ok(fs::metadata(inner)?.gid() == Who::TEAM)
}

/// With `bigalloc`, ext4 moves ranges only by whole clusters, and says their size in no other way.
fn cluster(file: &File, block: u64) -> Option<u64> {
    std::iter::successors(Some(block), |size| Some(size * 2))
        .take_while(|size| *size <= LARGEST_BLOCK)
        .find(|&size| {
            rustix::fs::fallocate(file, FallocateFlags::COLLAPSE_RANGE, size, size).is_ok()
        })
}

impl Worker {
    /// The type that the table of mounts gives, such as `ext4` or `fuse.sshfs`.
    pub(super) fn kind_of(&self, dir: &Path) -> io::Result<String> {
        let mount = rustix::fs::statx(CWD, dir, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
        let (table, start) = (fs::read("/proc/self/mountinfo")?, format!("{mount} "));
        let table = String::from_utf8_lossy(&table);
        let kind = table
            .lines()
            .find(|line| line.starts_with(&start))
            .and_then(|line| line.split(" - ").nth(1)?.split(' ').next());
        Ok(kind.unwrap_or("an unknown type").to_owned())
    }

    /// `file` is in `yard`, and has just had some megabytes written to it.
    pub(super) fn measure(&self, yard: &Path, file: &File, kind: &str) -> Facts {
        self.pulse.announce("futimens");
        // The write may have been slow, and its times may be those of its start.
        // brownout: allow(error-as-fact) the cases report a stat that fails
        let _ = file.set_len(file.metadata().map_or(0, |found| found.len() + 1));
        let (lead_ns, [access_tick_ns, tick_ns]) = (lead_ns(file), ticks_ns(file));
        self.pulse.announce("statfs");
        let (block, name_max) = rustix::fs::statfs(yard)
            .map_or((0, 0), |found| (found.f_bsize.cast_unsigned(), found.f_namelen as usize));
        let block = block.clamp(PAGE, LARGEST_BLOCK).next_power_of_two();
        self.pulse.announce("chown of a directory");
        Facts {
            block_bytes: (kind == "ext4").then(|| cluster(file, block)).flatten().unwrap_or(block),
            name_max: if name_max < 14 { 255 } else { name_max.min(1024) },
            tick_ns,
            access_tick_ns,
            lead_ns,
            has_bsd_groups: self.me.is_privileged && has_bsd_groups(yard).is_ok_and(|has| has),
        }
    }
}
