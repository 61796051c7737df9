//! Reads the resident memory of all the descendants of one process from `/proc`.

use std::collections::BTreeMap;
use std::{fs, io};

use brownout_process::{parent_of, process_ids};
use rustix::io::Errno;

use crate::host::value_of;

/// Memory in bytes, summed over several processes. A shared page counts once for each process.
#[derive(Clone, Copy, Default)]
pub(super) struct RssTotals {
    pub(super) current: u64,
    /// The sum of each process's own peak, which is never below the peak of their total.
    pub(super) peak: u64,
    /// The highest peak of any single process.
    pub(super) largest: u64,
    pub(super) swapped: u64,
}

/// Tracks which processes descend from a root process.
pub(super) struct DescendantTracker {
    root: u32,
    /// For each process seen so far, whether it descends from `root`.
    known: BTreeMap<u32, bool>,
}

impl DescendantTracker {
    /// Tracks the descendants of `root`, which must be a subreaper. `root` itself is not included.
    pub(super) fn of(root: u32) -> Self {
        Self { root, known: BTreeMap::new() }
    }

    fn is_descendant(&mut self, pid: u32) -> bool {
        if let Some(&known) = self.known.get(&pid) {
            return known;
        }
        let Some((parent, _)) = parent_of(pid) else { return false };
        self.known.insert(pid, false);
        let is_descendant = parent == self.root || self.is_descendant(parent);
        self.known.insert(pid, is_descendant);
        is_descendant
    }

    fn list(&mut self) -> io::Result<Vec<u32>> {
        let mut all = process_ids()?;
        all.sort_unstable();
        self.known.retain(|pid, _| all.binary_search(pid).is_ok());
        all.retain(|&pid| self.is_descendant(pid));
        Ok(all)
    }

    /// Resets the peak RSS of each descendant to its current RSS.
    pub(super) fn reset_peaks(&mut self) -> io::Result<()> {
        for pid in self.list()? {
            match fs::write(format!("/proc/{pid}/clear_refs"), "5") {
                Err(_) if parent_of(pid).is_none_or(|(_, is_alive)| !is_alive) => {}
                reset => reset?,
            }
        }
        Ok(())
    }

    pub(super) fn read(&mut self) -> io::Result<RssTotals> {
        let mut sum = RssTotals::default();
        // A reaped process has no status file, and a zombie's file has no memory lines.
        for pid in self.list()? {
            let status = match fs::read(format!("/proc/{pid}/status")) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => continue,
                read => brownout_sys::if_present(read)?.unwrap_or_default(),
            };
            let status = String::from_utf8_lossy(&status);
            let bytes = |key: &str| {
                let kib =
                    value_of(&status, key).and_then(|text| text.strip_suffix(" kB")?.parse().ok());
                kib.unwrap_or(0_u64) * 1024
            };
            sum.current += bytes("VmRSS");
            sum.peak += bytes("VmHWM");
            sum.largest = sum.largest.max(bytes("VmHWM"));
            sum.swapped += bytes("VmSwap");
        }
        Ok(sum)
    }
}
