//! Resumes the watch at the end of a loop whose call site has had its share of the budget.
//!
//! The pages that such a loop stores to are left writable, which would also hide the stores that
//! follow the loop. So hardware breakpoints go where the loop may end. If one is reached and the
//! loop turns out to go on, the next breakpoints go further out.

use std::collections::HashMap;

use brownout_sys::ptrace::{MAX_BREAKPOINTS, Tid};

use super::control;
use crate::error::Result;
use crate::recorder::SyscallRecorder;
use crate::tracee::{Tracee, if_exists};

/// How many frames, and how many loops in each, are candidates for the end of a busy loop.
const MAX_FRAMES: usize = 5;
const MAX_LOOPS_PER_FRAME: usize = 2;

/// The busy loop that one thread is in.
struct BusyLoop {
    site: u64,
    /// The addresses at which the loop may end, innermost first.
    ends: Vec<u64>,
    has_breakpoints: bool,
}

/// The busy loop of each thread that has made no watched store since.
#[derive(Default)]
pub(super) struct BusyLoops(HashMap<Tid, BusyLoop>);

impl BusyLoops {
    /// Sets breakpoints at the end of the loop in which `tid` faulted at the call site `site`.
    /// `frames` has the address at which each frame of its stack continues, innermost first.
    pub(super) fn await_end(&mut self, tid: Tid, site: u64, frames: &[u64]) -> Result<()> {
        if self.0.get(&tid).is_none_or(|known| known.site != site) {
            let mut ends = Vec::new();
            for (depth, &address) in frames.iter().enumerate().take(MAX_FRAMES) {
                if depth > 0 {
                    ends.push(address);
                }
                let loop_ends = if_exists(tid.loop_ends(address))?.unwrap_or_default();
                ends.extend(loop_ends.into_iter().take(MAX_LOOPS_PER_FRAME));
            }
            self.0.insert(tid, BusyLoop { site, ends, has_breakpoints: false });
        }
        if let Some(busy) = self.0.get_mut(&tid).filter(|busy| !busy.has_breakpoints) {
            busy.has_breakpoints = tid.set_breakpoints(&busy.ends)?;
        }
        Ok(())
    }

    /// Removes the breakpoints of the stopped thread `tid`, which has left its loop.
    pub(super) fn leave(&mut self, tid: Tid) -> Result<()> {
        if self.0.remove(&tid).is_some_and(|busy| busy.has_breakpoints) {
            tid.set_breakpoints(&[])?;
        }
        Ok(())
    }

    /// Forgets a task whose breakpoints the kernel has removed.
    pub(super) fn forget_task(&mut self, tid: Tid) {
        self.0.remove(&tid);
    }
}

impl SyscallRecorder {
    /// Handles a SIGTRAP of `tid`, and returns whether one of our breakpoints caused it.
    pub(in crate::recorder) fn handle_trap(&mut self, tid: Tid) -> Result<bool> {
        let Some(busy) = self.watch.busy_loops.0.get_mut(&tid) else { return Ok(false) };
        let Some(address) = if_exists(tid.breakpoint_address())?.flatten() else {
            return Ok(false);
        };
        if_exists(tid.set_breakpoints(&[]))?;
        busy.has_breakpoints = false;
        let reached = busy.ends.iter().position(|&end| end == address).unwrap_or(MAX_BREAKPOINTS);
        busy.ends.drain(..busy.ends.len().min(reached + 1));

        self.watch.budget.charge(1);
        let wants_stores = self.wants_stores();
        let Some(process) = self.watch.process(tid)? else { return Ok(true) };
        control(tid, process.syscall_at, |remote| {
            // The kernel unblocks SIGTRAP to raise it, as it does SIGSEGV.
            if remote.is_blocked(libc::SIGBUS) {
                remote.block(libc::SIGTRAP);
            }
            if wants_stores && !process.is_map_stale {
                process.read_handler(Tracee(tid), remote)?;
                process.protect_all(remote)?;
            }
            Ok(())
        })?;
        Ok(true)
    }
}
