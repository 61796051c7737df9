//! Measures the parameters that vary between filesystems. A failed measurement falls back to a
//! default, and the cases then report the underlying defect.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, StatxFlags, Timespec, Timestamps, fallocate, futimens,
};

use super::PosixWorker;
use crate::call::MIN_PAGE;
use crate::clock::{MAX_CLOCK_SKEW_NS, clock_ns, nanoseconds};
use crate::identity::SHARED_GID;
use crate::model::MeasuredFsParams;

/// The largest block size that cases use to compute offsets and lengths.
const MAX_BLOCK_BYTES: u64 = 128 << 10;

/// Measures the granularity of the atime and the mtime, by setting both on `file`.
fn time_steps_ns(file: &File) -> [i64; 2] {
    // The last nanosecond of a day, which every granularity rounds down by one step less 1 ns.
    let set = Timespec { tv_sec: 1_000_079_999, tv_nsec: 999_999_999 };
    let times = Timestamps { last_access: set, last_modification: set };
    // If either call fails, the cases will report that.
    let (Ok(()), Ok(stored)) = (futimens(file, &times), file.metadata()) else { return [1; 2] };
    let step = |seconds: i64, nanos: i64, longest: i64| {
        let lost = nanoseconds(set.tv_sec, set.tv_nsec.cast_unsigned())
            - nanoseconds(seconds, nanos.cast_unsigned());
        // Any other difference is not caused by rounding.
        let mut steps = (0..=9).map(|power| 10_i64.pow(power)).chain([2_000_000_000, longest]);
        steps.find(|&step| lost == (step - 1).into()).unwrap_or(1)
    };
    let atime_step = step(stored.atime(), stored.atime_nsec(), 86_400_000_000_000);
    [atime_step, step(stored.mtime(), stored.mtime_nsec(), 1)]
}

/// How far the ctime of `file`, which has just been written, is ahead of this machine's clock.
fn clock_skew_ns(file: &File) -> i64 {
    // brownout: allow(error-as-fact) the cases report a stat that fails
    let skew = file.metadata().map_or(0, |stat| {
        nanoseconds(stat.ctime(), stat.ctime_nsec().cast_unsigned()) - clock_ns()
    });
    i64::try_from(skew).ok().filter(|_| skew.abs() > MAX_CLOCK_SKEW_NS).unwrap_or(0)
}

/// Whether a new directory inherits its parent's group even without the set-group-ID bit.
fn has_bsd_groups(work_dir: &Path) -> io::Result<bool> {
    let (outer, inner) = (work_dir.join("group"), work_dir.join("group/new"));
    fs::create_dir(&outer)?;
    std::os::unix::fs::chown(&outer, None, Some(SHARED_GID))?;
    fs::create_dir(&inner)?;
    Ok(fs::metadata(inner)?.gid() == SHARED_GID)
}

/// Finds the cluster size of ext4 with `bigalloc`, which shows only in the ranges that
/// `FALLOC_FL_COLLAPSE_RANGE` accepts.
fn cluster_bytes(file: &File, block: u64) -> Option<u64> {
    let mut sizes = (0..).map(|shift| block << shift).take_while(|size| *size <= MAX_BLOCK_BYTES);
    sizes.find(|&size| fallocate(file, FallocateFlags::COLLAPSE_RANGE, size, size).is_ok())
}

/// The filesystem's type according to the mount table, such as `ext4` or `fuse.sshfs`.
pub(super) fn fs_type(dir: &Path) -> io::Result<String> {
    let mount = rustix::fs::statx(CWD, dir, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
    Ok(brownout_sys::find_mount(mount)?.map_or("an unknown type".to_owned(), |mount| mount.fs_type))
}

impl PosixWorker {
    /// Measures the filesystem. A few MiB have just been written to `file`, in `work_dir`.
    pub(super) fn measure(&self, work_dir: &Path, file: &File, fs_type: &str) -> MeasuredFsParams {
        self.page.begin_call("futimens");
        // Update the timestamps, because the write may have been slow and stamped when it started.
        // brownout: allow(error-as-fact) the cases report a stat that fails
        let _ = file.set_len(file.metadata().map_or(0, |stat| stat.len() + 1));
        let clock_skew_ns = clock_skew_ns(file);
        let [atime_step_ns, time_step_ns] = time_steps_ns(file);
        self.page.begin_call("statfs");
        let (block, name_max) = rustix::fs::statfs(work_dir)
            .map_or((0, 0), |stat| (stat.f_bsize.cast_unsigned(), stat.f_namelen as usize));
        let block = block.clamp(MIN_PAGE, MAX_BLOCK_BYTES).next_power_of_two();
        let cluster = if fs_type == "ext4" { cluster_bytes(file, block) } else { None };
        self.page.begin_call("chown of a directory");
        MeasuredFsParams {
            block_bytes: cluster.unwrap_or(block),
            name_max: if name_max < 14 { 255 } else { name_max.min(1024) },
            time_step_ns,
            atime_step_ns,
            clock_skew_ns,
            has_bsd_groups: self.invoker.is_privileged
                && has_bsd_groups(work_dir).is_ok_and(|has| has),
        }
    }
}
