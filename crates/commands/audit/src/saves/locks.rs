//! Tells a data file called `NAME.lock` from a lock that is renewed by rename.
//!
//! The program removes a lock when it releases it, so the saves of such a file count only at the
//! end of the run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::findings::Findings;

const MAX_PATHS: usize = 10_000;

/// The paths called `NAME.lock` at which a draft has replaced data.
#[derive(Default)]
pub(super) struct ReplacedLocks(HashMap<PathBuf, ReplacedLock>);

#[derive(Default)]
struct ReplacedLock {
    findings: Findings,
    is_released: bool,
}

impl ReplacedLocks {
    pub(super) fn note_replaced(&mut self, path: &Path) {
        if self.0.len() < MAX_PATHS {
            self.0.entry(path.to_owned()).or_default();
        }
    }

    /// Notes that the program has removed `path`.
    pub(super) fn note_removed(&mut self, path: &Path) {
        if let Some(lock) = self.0.get_mut(path) {
            lock.is_released = true;
        }
    }

    /// Where the unsafe saves of `path` wait, if it may be a lock.
    pub(super) fn findings_of(&mut self, path: &Path) -> Option<&mut Findings> {
        Some(&mut self.0.get_mut(path)?.findings)
    }

    /// Adds the unsafe saves of the files that were never released to `findings`.
    pub(super) fn finish(&mut self, findings: &mut Findings) {
        for (_, lock) in self.0.drain().filter(|(_, lock)| !lock.is_released) {
            for (save, count) in lock.findings.0.into_values().flat_map(|all| all.into_values()) {
                findings.add(save, count);
            }
        }
    }
}
