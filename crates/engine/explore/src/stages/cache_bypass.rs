//! Finds out whether a failure needs the recovery to read pages that it would not really see.
//!
//! A restarted recovery is given the pages that a failed sync dropped, as the page cache would give
//! them. A recovery that bypasses the cache really reads the disk, which is not simulated.

use brownout_base::{Check, Status};
use brownout_model::{Crash, Inode};

use super::Explorer;
use crate::RecordedExecution;

impl Explorer<'_> {
    /// The could-not-run check that replaces the finding `id`, if its `crash` of `execution` loses
    /// dropped pages of a file that a restarted recovery reads from the disk.
    pub(super) fn cache_bypass_check(
        &mut self,
        id: &str,
        execution: &RecordedExecution,
        crash: &Crash,
    ) -> Option<Check> {
        let path = execution.timeline.last_path(self.bypassed_file(execution, crash)?);
        let message = format!(
            "after a failed sync and a restart, the recovery reads {path} with O_DIRECT or after \
             POSIX_FADV_DONTNEED, so it would not see the pages that the sync dropped. brownout \
             cannot hide them from it, so the failure that follows may not be real. Test failed \
             syncs with {} 1, and greater depths in a run with no eio, enospc or edquot",
            self.checker.setting_name("depth")
        );
        Some(Check::new(id, Status::CouldNotRun, message))
    }

    fn bypassed_file(&mut self, execution: &RecordedExecution, crash: &Crash) -> Option<Inode> {
        let (timeline, timeout) = (&execution.timeline, self.checker.step_timeout);
        let mut run = execution;
        while let Some(killed) = &run.killed {
            let restart = run.timeline.last_restart()?;
            let mut dropped = Vec::new();
            for loss in &crash.lost {
                if let Some(data) = timeline.data(loss.op)
                    && loss.op < restart
                    && timeline.has_dropped_pages(data.inode, restart)
                {
                    dropped.push(data.inode);
                }
            }
            if !dropped.is_empty() {
                // If the recovery cannot run again, as after an interrupt, the finding stands.
                let listed = self.checker.runners[0].list_reads(&killed.input, timeout).ok()?;
                for read in listed.file_reads {
                    if read.bypasses_cache && dropped.contains(&read.inode) {
                        return Some(read.inode);
                    }
                }
            }
            run = &killed.execution;
        }
        None
    }
}
