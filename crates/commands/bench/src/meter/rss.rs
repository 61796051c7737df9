//! The resident memory of all that descends from one process.

use std::collections::BTreeMap;
use std::{fs, io};

use brownout_process::parent_of;

use crate::host::field;

/// Sums over processes, so a page that two share counts twice.
#[derive(Clone, Copy, Default)]
pub(super) struct Resident {
    pub(super) now: u64,
    /// The sum of each one's own peak, which is never below the peak of their sum.
    pub(super) peak: u64,
    /// The peak of the largest.
    pub(super) largest: u64,
    pub(super) swapped: u64,
}

pub(super) struct Descendants {
    root: u32,
    /// Each process of the machine, and whether it is one.
    known: BTreeMap<u32, bool>,
}

impl Descendants {
    /// `root` adopts orphans, and is not one of them.
    pub(super) fn of(root: u32) -> Self {
        Self { root, known: BTreeMap::new() }
    }

    fn is_one(&mut self, pid: u32) -> bool {
        if let Some(&known) = self.known.get(&pid) {
            return known;
        }
        let Some((parent, _)) = parent_of(pid) else { return false };
        self.known.insert(pid, false);
        let is_one = parent == self.root || self.is_one(parent);
        self.known.insert(pid, is_one);
        is_one
    }

    fn list(&mut self) -> io::Result<Vec<u32>> {
        let mut all: Vec<u32> = Vec::new();
        for entry in fs::read_dir("/proc")? {
            all.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok()));
        }
        all.sort_unstable();
        self.known.retain(|pid, _| all.binary_search(pid).is_ok());
        all.retain(|&pid| self.is_one(pid));
        Ok(all)
    }

    /// Makes each one's peak its present size.
    pub(super) fn reset_peaks(&mut self) -> io::Result<()> {
        self.list()?.into_iter().try_for_each(|pid| {
            match fs::write(format!("/proc/{pid}/clear_refs"), "5") {
                Err(_) if parent_of(pid).is_none_or(|(_, is_alive)| !is_alive) => Ok(()),
                reset => reset,
            }
        })
    }

    pub(super) fn read(&mut self) -> io::Result<Resident> {
        let mut sum = Resident::default();
        // A process that has gone has no file, and one that has exited has no memory in it.
        for pid in self.list()? {
            let status = match fs::read(format!("/proc/{pid}/status")) {
                Err(error)
                    if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) =>
                {
                    continue;
                }
                read => brownout_sys::if_present(read)?.unwrap_or_default(),
            };
            let status = String::from_utf8_lossy(&status);
            let bytes = |key: &str| {
                field(&status, key)
                    .and_then(|text| text.strip_suffix(" kB")?.parse().ok())
                    .unwrap_or(0_u64)
                    * 1024
            };
            sum.now += bytes("VmRSS");
            sum.peak += bytes("VmHWM");
            sum.largest = sum.largest.max(bytes("VmHWM"));
            sum.swapped += bytes("VmSwap");
        }
        Ok(sum)
    }
}
