//! Creates and reads memory cgroups, in both cgroup v1 and v2.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use brownout_report::ByteSize;
use brownout_sys::{AtPath, MountEntry, mount_table};
use procfs::{FromBufRead, ProcessCGroups};

use crate::Error;
use crate::host::value_of;

const PREFIX: &str = "brownout-";
/// The kernel charges memory in batches, so a freshly reset peak may exceed the usage by this much.
const SLACK_BYTES: u64 = 1 << 20;

/// Where a counter is found in cgroup v1 and in v2: a file name, and the key of its line. The key
/// is empty if the file holds a single number.
pub(super) type CounterLocation = [(&'static str, &'static str); 2];

const STAT: &str = "memory.stat";
pub(super) const DOMAINS: [(&str, CounterLocation); 8] = [
    ("anon", [(STAT, "total_rss "), (STAT, "anon ")]),
    ("file", [(STAT, "total_cache "), (STAT, "file ")]),
    ("dirty", [(STAT, "total_dirty "), (STAT, "file_dirty ")]),
    ("writeback", [(STAT, "total_writeback "), (STAT, "file_writeback ")]),
    ("shmem", [(STAT, "total_shmem "), (STAT, "shmem ")]),
    ("kernel", [("memory.kmem.usage_in_bytes", ""), (STAT, "kernel ")]),
    ("slab", [(STAT, "slab "), (STAT, "slab ")]),
    ("socket", [("memory.kmem.tcp.usage_in_bytes", ""), (STAT, "sock ")]),
];
pub(super) const USAGE: CounterLocation = [("memory.usage_in_bytes", ""), ("memory.current", "")];
pub(super) const PEAK: CounterLocation = [("memory.max_usage_in_bytes", ""), ("memory.peak", "")];
pub(super) const SWAP: CounterLocation = [(STAT, "total_swap "), ("memory.swap.current", "")];
pub(super) const OOM_KILLS: CounterLocation =
    [("memory.oom_control", "oom_kill "), ("memory.events", "oom_kill ")];

const TOTAL_METRICS: [&str; 6] = [
    "cgroup_baseline_bytes",
    "cgroup_phase_peak_bytes",
    "cgroup_incremental_peak_bytes",
    "cgroup_lifetime_peak_bytes",
    "cgroup_swap_bytes",
    "cgroup_oom_kills_count",
];

pub(super) fn metric_names() -> impl Iterator<Item = String> {
    let domains = DOMAINS.map(|(domain, _)| format!("cgroup_{domain}_sampled_peak_bytes"));
    TOTAL_METRICS.into_iter().map(str::to_owned).chain(domains)
}

/// A memory cgroup that brownout created for one sample, or that the user named with `--cgroup`.
pub(crate) struct MemoryCgroup {
    dir: PathBuf,
    /// The index into a `CounterLocation`: 0 for cgroup v1, and 1 for v2.
    version: usize,
    /// Whether brownout created the cgroup, and so must remove it.
    is_ours: bool,
}

/// Finds the directory of a process's memory cgroup, given its cgroups and its mounts.
fn own_cgroup_dir(cgroups: &ProcessCGroups, mounts: &[MountEntry]) -> Option<PathBuf> {
    let v1 = cgroups.0.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory"));
    let cgroup = v1.or_else(|| cgroups.0.iter().find(|cgroup| cgroup.hierarchy == 0))?;
    let mut candidates = mounts.iter().filter(|mount| match v1 {
        Some(_) => {
            mount.fs_type == "cgroup" && mount.options.split(',').any(|name| name == "memory")
        }
        None => mount.fs_type == "cgroup2",
    });
    let path = Path::new(&cgroup.pathname);
    candidates.find_map(|mount| Some(mount.dir.join(path.strip_prefix(&mount.root).ok()?)))
}

/// Reads this process's cgroups, whose paths may not be UTF-8.
fn own_cgroups() -> io::Result<ProcessCGroups> {
    let bytes = fs::read("/proc/self/cgroup")?;
    ProcessCGroups::from_buf_read(String::from_utf8_lossy(&bytes).as_bytes())
        .map_err(io::Error::other)
}

impl MemoryCgroup {
    pub(crate) fn open(dir: &Path) -> Result<Self, Error> {
        let mut this = Self { dir: dir.to_owned(), version: 0, is_ours: false };
        this.find_version().map(|()| this)
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::Cgroup { path: self.dir.clone(), cause }
    }

    fn find_version(&mut self) -> Result<(), Error> {
        for (version, (file, _)) in USAGE.iter().enumerate() {
            if self.dir.join(file).try_exists().map_err(|cause| self.error(cause))? {
                self.version = version;
                return Ok(());
            }
        }
        Err(self.error(io::Error::other("it has no memory controller")))
    }

    /// Creates a cgroup inside `parent`, or inside brownout's own, and moves the process `pid` into
    /// it. Dropping the result removes the cgroup, provided that the process has exited.
    pub(crate) fn create(
        parent: Option<&Path>,
        pid: u32,
        limit: Option<ByteSize>,
    ) -> Result<Self, Error> {
        let parent = match parent {
            Some(parent) => parent.to_owned(),
            None => own_cgroup_dir(
                &own_cgroups().at("/proc/self/cgroup".as_ref())?,
                &mount_table().at("/proc/self/mountinfo".as_ref())?,
            )
            .ok_or_else(|| Error::Cgroup {
                path: "/sys/fs/cgroup".into(),
                cause: io::Error::other("brownout's own memory cgroup is not mounted"),
            })?,
        };
        // brownout: allow(dropped-entries) a later run removes any stale cgroup that is missed
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            let owner =
                entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse().ok());
            if owner.is_some_and(|owner| brownout_process::parent_of(owner).is_none()) {
                // A killed run left this cgroup behind. The kernel refuses to remove one in use.
                let _ = fs::remove_dir(entry.path());
            }
        }
        let dir = parent.join(format!("{PREFIX}{pid}"));
        fs::create_dir(&dir).map_err(|cause| Error::Cgroup { path: parent, cause })?;
        let mut this = Self { dir, version: 0, is_ours: true };
        this.find_version()?;
        let limit =
            limit.map(|limit| (["memory.limit_in_bytes", "memory.max"][this.version], limit.0));
        for (file, value) in limit.into_iter().chain([("cgroup.procs", pid.into())]) {
            fs::write(this.dir.join(file), value.to_string()).map_err(|cause| this.error(cause))?;
        }
        Ok(this)
    }

    pub(super) fn read(&self, counter: CounterLocation) -> Result<u64, String> {
        let (file, key) = counter[self.version];
        let text = fs::read_to_string(self.dir.join(file))
            .map_err(|cause| format!("{file} cannot be read: {cause}"))?;
        value_of(&text, key)
            .and_then(|value| value.parse().ok())
            .ok_or_else(|| format!("this kernel's {file} does not have the counter"))
    }

    /// Resets the cgroup's peak usage. In cgroup v2 the reset applies only to the open file that
    /// was written, so the peak must be read through the returned handle.
    pub(super) fn reset_peak(&self) -> Result<PeakCounter, String> {
        let before = self.read(USAGE)?;
        let open = File::options().read(true).write(true).open(self.dir.join(PEAK[self.version].0));
        let file = open.and_then(|file| file.write_all_at(b"0", 0).map(|()| file));
        let peak = PeakCounter(
            file.map_err(|cause| format!("the cgroup's peak cannot be reset: {cause}"))?,
        );
        if peak.read()? > before.max(self.read(USAGE)?) + SLACK_BYTES {
            return Err("the cgroup's peak did not fall when it was reset".to_owned());
        }
        Ok(peak)
    }
}

/// The open file through which a cgroup's peak usage was reset.
pub(super) struct PeakCounter(File);

impl PeakCounter {
    pub(super) fn read(&self) -> Result<u64, String> {
        let mut text = [0; 32];
        let len = self.0.read_at(&mut text, 0).map_err(|cause| cause.to_string())?;
        let text = String::from_utf8_lossy(&text[..len]);
        text.trim().parse().map_err(|_| "the cgroup's peak is not a number".to_owned())
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        if self.is_ours {
            // If the cgroup is still busy, the next run removes it.
            let _ = fs::remove_dir(&self.dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_cgroup_is_found_in_v1_in_v2_and_in_a_container() {
        let mount = |root: &str, dir: &str, fs_type: &str, options: &str| MountEntry {
            device: 0,
            id: 0,
            root: root.into(),
            dir: dir.into(),
            fs_type: fs_type.into(),
            options: options.into(),
        };
        let mounts = [
            mount("/docker/a", "/c/memory", "cgroup", "rw,memory"),
            mount("/", "/c/unified", "cgroup2", "rw"),
        ];
        let dir = |cgroups: &str| {
            own_cgroup_dir(&ProcessCGroups::from_buf_read(cgroups.as_bytes()).unwrap(), &mounts)
        };
        assert_eq!(dir("4:memory:/docker/a/b\n0::/x\n"), Some("/c/memory/b".into()));
        assert_eq!(dir("1:cpu:/\n0::/user.slice/x\n"), Some("/c/unified/user.slice/x".into()));
        assert_eq!(dir("4:memory:/elsewhere\n"), None);
    }
}
