//! Tells the tracer which calls a [schedule](crate::Schedule) may pause, and logs a synchronous
//! write whose sync is held.
//!
//! A sync is held after the kernel has run it, and is logged when it is allowed to return. It keeps
//! the point at which it began, so the trace shows it running during the other tasks' operations.

use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::atomic::Ordering;

use brownout_model::{ByteSpan, Change, CrashPoint, Inode, SyncScope, path_shape};
use brownout_sys::ptrace::{Registers, Syscall, Tid};

use super::data::PendingData;
use super::uring::PendingUring;
use super::{CallExit, PendingChange, RunningCall, SyscallRecorder};
use crate::error::Result;
use crate::op_log::CallOrigin;
use crate::schedule::PauseKind;
use crate::syscalls::{self, Call, MODIFYING_OPEN_FLAGS};
use crate::tracee::{Tracee, if_exists};

/// A synchronous write whose bytes are logged, and whose sync is not yet.
pub(super) struct HeldWrite {
    tid: Tid,
    inode: Inode,
    span: ByteSpan,
    began: CrashPoint,
    origin: CallOrigin,
    /// Whether the write is at its descriptor's position, rather than at a given offset.
    uses_position: bool,
}

/// Why `syscall` might be paused before it starts, whichever file it acts on.
pub(super) fn pause_kind(syscall: &Syscall) -> Option<PauseKind> {
    use Call::*;
    match syscalls::decode(syscall)?.1 {
        Sync { .. } | SyncAll | Syncfs(_) | Msync(_) => Some(PauseKind::Hold),
        Open { flags, .. } if flags & MODIFYING_OPEN_FLAGS != 0 => Some(PauseKind::Delay),
        Write { .. } | Copy { .. } | Resize { .. } | Fallocate { .. } => Some(PauseKind::Delay),
        MakeNode(_) | Link { .. } | Unlink(_) | Rename { .. } => Some(PauseKind::Delay),
        _ => None,
    }
}

impl SyscallRecorder {
    /// Whether a sync may be held now. Up to its fault, a rerun only repeats the first recording.
    pub(super) fn may_hold_syncs(&self) -> bool {
        self.tasks.len() > 1
            && self.flags.holds_syncs.load(Ordering::SeqCst)
            && !self.awaits_fault()
            && !self.is_stopped()
    }

    /// Whether `change` makes something in the data directory durable, and may be held.
    pub(super) fn is_holdable(&self, change: &PendingChange) -> bool {
        let syncs = match change {
            PendingChange::Sync(sync) => sync.makes_data_durable(),
            PendingChange::Data(PendingData::Write { to, .. }) => to.synced,
            PendingChange::Aio(aio) => aio.writes_and_syncs(),
            PendingChange::Uring(PendingUring::Hold { .. }) => true,
            _ => false,
        };
        syncs && self.may_hold_syncs()
    }

    /// A hash of the place in the program that makes `call`, if it acts on the data directory.
    ///
    /// The first acknowledgement makes every site new again, because a program often sets up its
    /// files with the same code that later commits.
    pub(super) fn pause_site(&mut self, tid: Tid, call: Call) -> io::Result<Option<u64>> {
        let path = self.fault_candidate(Tracee(tid), call)?.and_then(|candidate| candidate.path);
        let needs_path = !matches!(call, Call::SyncAll | Call::Syncfs(_) | Call::IoSubmit { .. });
        if self.is_stopped() || (path.is_none() && needs_path) {
            return Ok(None);
        }
        let Some(registers) = if_exists(tid.registers())? else { return Ok(None) };
        self.origins.on_call(Tracee(tid), call)?;
        let callers = self.origins.stack(Tracee(tid), registers)?.hash();
        let mut hasher = DefaultHasher::new();
        let shape = path.as_ref().map(path_shape);
        (callers, &shape, self.acked > 0).hash(&mut hasher);
        let site = hasher.finish();
        if let Entry::Vacant(slot) = self.site_labels.entry(site) {
            let process = self.origins.process_name(Tracee(tid))?;
            slot.insert(match shape {
                Some(shape) => format!("{shape} in {process}"),
                None => process.to_string(),
            });
        }
        Ok(Some(site))
    }

    /// Logs the bytes of `running`, if it is a synchronous write or an `io_submit`. Other tasks can
    /// read them while the sync is held.
    pub(super) fn log_held_call(
        &mut self,
        tid: Tid,
        running: &mut RunningCall,
        registers: Registers,
    ) -> Result<()> {
        let exit = CallExit { tracee: Tracee(tid), call: running.call, registers };
        if matches!(running.change, Some(PendingChange::Aio(_))) {
            // Its syncs are logged when the program collects their completions.
            return self.finish_call(exit, running.exit_action.take(), running.change.take());
        }
        let Some(PendingChange::Data(PendingData::Write { to, .. })) = &mut running.change else {
            return Ok(());
        };
        to.synced = false;
        let (inode, span) = (to.inode, ByteSpan::at(to.offset, exit.value()));
        self.finish_call(exit, running.exit_action.take(), running.change.take())?;
        if !span.is_empty() {
            let origin = self.origin_without_stack(exit.named("O_SYNC"))?;
            let uses_position = matches!(running.decoded, Call::Write { offset: None, .. });
            let began = self.log.now();
            self.held_writes.push(HeldWrite { tid, inode, span, began, origin, uses_position });
        }
        Ok(())
    }

    /// Logs the sync of the write that `tid` was held in, if any.
    pub(super) fn end_held_write(&mut self, tid: Tid) -> Result<()> {
        self.end_held_writes(|held| held.tid == tid)
    }

    /// Logs the syncs of the held writes that `call` may have had to wait for. The kernel locks a
    /// descriptor's position until a write at that position returns, which includes its sync.
    pub(super) fn end_writes_blocking(&mut self, tracee: Tracee, call: Call) -> Result<()> {
        let Call::Write { fd, offset: None, .. } = call else { return Ok(()) };
        if self.held_writes.is_empty() {
            return Ok(());
        }
        let inode = tracee.stat_fd(fd)?.and_then(|file| self.log.inode(&file));
        self.end_held_writes(|held| held.uses_position && Some(held.inode) == inode)
    }

    fn end_held_writes(&mut self, is_chosen: impl Fn(&HeldWrite) -> bool) -> Result<()> {
        while let Some(index) = self.held_writes.iter().position(&is_chosen) {
            let HeldWrite { inode, span, began, origin, .. } = self.held_writes.remove(index);
            self.log_sync(Change::Sync { inode, scope: SyncScope::Range(span) }, began, 0, origin)?;
        }
        Ok(())
    }
}
