//! Turns the system calls of tracees into the operations of a trace.
//!
//! Each call is handled in two steps. At system call entry, its descriptors and paths are resolved.
//! Most calls do not affect the data directory, and need nothing more. The others produce a
//! [`PendingChange`], which is logged as operations when the call returns successfully.

mod aio;
mod attrs;
mod data;
mod evictions;
mod fault_sites;
mod file_reads;
mod holds;
mod inject;

mod mappings;
mod names;
mod reads;
mod syncs;
mod uring;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use brownout_dirtree::FileIdentity;
use brownout_model::{
    Change, CrashPoint, FileRead, FileTree, Inode, RecordedRun, RecorderFaultMode,
};
use brownout_sys::ptrace::{Registers, Syscall, Tid};

use self::data::PendingData;
use self::inject::{CallInjection, ExitAction, InjectorState};
use crate::data_dirs::TraceeDirs;
use crate::error::Result;
use crate::op_log::{CallOrigin, OpLog};
use crate::outside::OutsideChangeTracker;
use crate::schedule::PauseKind;
use crate::session::{CallRoute, HeldSync, SyncSubmission, SyscallHandler};
use crate::stacks::{CallStackInterner, RawStack};
use crate::syscalls::{self, Call, UserBuffer};
use crate::tracee::{FdInfo, Tracee, if_exists};
use crate::{RecordError, RecordingDetails};

/// The maximum number of `/proc/TID/fdinfo` files that are kept open.
const MAX_FDINFO_FILES: usize = 128;
/// A write up to this size is copied while the call runs. A larger write may well be short, so it
/// is copied once its real length is known.
const MAX_PREFETCH_BYTES: u64 = 1 << 20;

/// The change that a running system call will have made if it succeeds.
pub(crate) enum PendingChange {
    Name(names::PendingName),
    Data(PendingData),
    Attr(attrs::PendingAttr),
    Sync(syncs::PendingSync),
    Map(mappings::PendingMap),
    Aio(aio::PendingAio),
    Uring(uring::PendingUring),
    /// The call changes nothing, but must run exclusively so that this stays true.
    NoChange,
}

/// A system call that has been entered and has not yet returned.
pub(crate) struct RunningCall {
    call: &'static str,
    decoded: Call,
    change: Option<PendingChange>,
    /// What an injected fault must do when the call returns.
    exit_action: Option<ExitAction>,
}

/// Flags through which the session's thread controls the recorder on the tracer thread.
#[derive(Default)]
pub(crate) struct RecorderStopSignals {
    /// Set to stop injecting faults.
    pub(crate) disarmed: AtomicBool,
    /// Set to stop recording calls.
    pub(crate) stopped: AtomicBool,
    /// Set if the session's schedule holds syncs.
    pub(crate) holds_syncs: AtomicBool,
}

/// A system call that has returned: its tracee, its name and the registers that hold its result.
#[derive(Clone, Copy)]
struct CallExit {
    tracee: Tracee,
    call: &'static str,
    registers: Registers,
}

impl CallExit {
    /// The same call, under the name that the trace gives to one of its effects.
    fn named(self, call: &'static str) -> Self {
        Self { call, ..self }
    }

    fn with_result(self, result: i64) -> Self {
        Self { registers: Registers { result, ..self.registers }, ..self }
    }

    fn value(self) -> u64 {
        self.registers.result as u64
    }

    fn has_failed(self) -> bool {
        (-4095..0).contains(&self.registers.result)
    }
}

/// Everything that the recorder collected, before the trace is verified.
pub(crate) struct RecorderOutput {
    /// The run, whose trace does not contain the acknowledged text yet.
    pub(crate) run: RecordedRun,
    pub(crate) details: RecordingDetails,
    pub(crate) tree: FileTree,
    pub(crate) acked: usize,
    pub(crate) site_labels: HashMap<u64, String>,
}

/// The [`SyscallHandler`] that records a trace. Each submodule handles one family of calls.
pub(crate) struct SyscallRecorder {
    log: OpLog,
    origins: CallStackInterner,
    outside: OutsideChangeTracker,
    mapped: mappings::MappedFiles,
    watch: mappings::StoreWatch,
    /// The AIO contexts that have requests in flight.
    rings: HashMap<aio::RingId, aio::AioRing>,
    uring: uring::UringState,
    mode: RecorderFaultMode,
    flags: Arc<RecorderStopSignals>,
    injector: InjectorState,
    details: RecordingDetails,
    /// When each file of the data directory was first read.
    first_reads: BTreeMap<Inode, CrashPoint>,
    /// The reads so far, in [`RecorderFaultMode::ListReads`].
    file_reads: Vec<FileRead>,
    dropped: evictions::DroppedFiles,
    dirs: TraceeDirs,
    /// The terminal or file whose writes are acknowledgements.
    stdout: Option<FileIdentity>,
    /// The name of those writes in the trace.
    ack_call: &'static str,
    /// The files that the session gave its programs as stdin.
    stdins: Vec<FileIdentity>,
    acked: usize,
    tasks: HashSet<Tid>,
    /// The tasks that have changed the data directory.
    writer_tasks: HashSet<Tid>,
    fdinfo_files: HashMap<(Tid, i32), File>,
    held_writes: Vec<holds::HeldWrite>,
    /// The syncs of each task that is held before its `io_submit`.
    begun_syncs: HashMap<Tid, aio::BegunSyncs>,
    /// The file and the program of each call site that a schedule may pause, by its hash.
    site_labels: HashMap<u64, String>,
}

impl SyscallRecorder {
    pub(crate) fn new(
        log: OpLog,
        dirs: TraceeDirs,
        stdout: Option<FileIdentity>,
        mode: RecorderFaultMode,
        flags: Arc<RecorderStopSignals>,
    ) -> Self {
        Self {
            log,
            origins: CallStackInterner::default(),
            outside: OutsideChangeTracker::default(),
            mapped: mappings::MappedFiles::default(),
            watch: mappings::StoreWatch::new(&mode),
            rings: HashMap::new(),
            uring: uring::UringState::default(),
            dropped: evictions::DroppedFiles::new(&mode),
            mode,
            flags,
            injector: InjectorState::default(),
            details: RecordingDetails::default(),
            first_reads: BTreeMap::new(),
            file_reads: Vec::new(),
            dirs,
            stdout,
            ack_call: "stdout",
            stdins: Vec::new(),
            acked: 0,
            tasks: HashSet::new(),
            writer_tasks: HashSet::new(),
            fdinfo_files: HashMap::new(),
            held_writes: Vec::new(),
            begun_syncs: HashMap::new(),
            site_labels: HashMap::new(),
        }
    }

    /// Takes the writes to `file` as the acknowledgements, if a file is given.
    pub(crate) fn with_ack_file(self, file: Option<FileIdentity>) -> Self {
        if file.is_some() { Self { stdout: file, ack_call: "ack", ..self } } else { self }
    }

    /// Whether this run has a fault to inject, and has not reached it yet.
    fn awaits_fault(&self) -> bool {
        matches!(self.mode, RecorderFaultMode::Inject(_)) && self.injector.trigger.hit.is_none()
    }

    fn is_stopped(&self) -> bool {
        self.flags.stopped.load(Ordering::SeqCst)
    }

    /// The change that `call` will have made to the data directory if it succeeds.
    fn pending_change(&mut self, tracee: Tracee, call: Call) -> Result<Option<PendingChange>> {
        use Call::*;
        self.origins.on_call(tracee, call)?;
        self.poll_aio()?;
        self.poll_uring()?;
        Ok(match call {
            // These would run exclusively, and so stop the daemon that must answer them.
            Resize { target, .. } | Attr(target, _) | Link { from: target, .. }
                if tracee.needs_traced_daemon(target)? =>
            {
                None
            }
            Open { .. }
            | Openat2 { .. }
            | MakeNode(_)
            | Bind { .. }
            | Link { .. }
            | Unlink(_)
            | Rename { .. } => self.enter_name(tracee, call)?.map(PendingChange::Name),
            Write { .. } | Copy { .. } | Reflink(..) | Fallocate { .. } => {
                self.enter_data(tracee, call)?.map(PendingChange::Data)
            }
            Resize { .. } => {
                let pending = self.enter_data(tracee, call)?;
                Some(pending.map_or(PendingChange::NoChange, PendingChange::Data))
            }
            Attr(target, kind) => {
                let pending = self.enter_attr(tracee, target, kind)?;
                Some(pending.map_or(PendingChange::NoChange, PendingChange::Attr))
            }
            Sync { .. } | SyncAll | Syncfs(_) | SyncFileRange { .. } | Msync(_) => {
                self.enter_sync(tracee, call)?.map(PendingChange::Sync)
            }
            MapShared { fd, writable } => {
                self.enter_map(tracee, fd, writable)?.map(PendingChange::Map)
            }
            Mprotect(addresses) => {
                self.make_writable(tracee, addresses)?;
                None
            }
            IoSubmit { context, count, list } => {
                self.enter_submit(tracee, context, count, list)?.map(PendingChange::Aio)
            }
            IoDestroy(context) => self.enter_destroy(tracee, context)?.map(PendingChange::Aio),
            Read { .. }
            | MapPrivate(_)
            | Inspect(_)
            | ListDir(_)
            | Close(_)
            | Fadvise { .. }
            | Madvise { .. }
            | GetIpcObject
            | Brk(_)
            | MapMemory
            | IoUringSetup { .. }
            | IoUringEnter(_)
            | IoUringRegister(_) => None,
        })
    }

    /// Resumes the tracee so that it stops again when `call` returns.
    fn resume_call(
        &mut self,
        tid: Tid,
        call: &'static str,
        change: Option<&mut PendingChange>,
    ) -> io::Result<()> {
        let Some(PendingChange::Data(PendingData::Write { source, prefetched, .. })) = change
        else {
            return tid.resume_until_return();
        };
        // Writes make up most of a trace. Their stack and buffer do not change during the call, so
        // we read both while it runs, and the tracee need not wait for that when it returns.
        let (tracee, registers) = (Tracee(tid), tid.registers()?);
        tid.resume_until_return()?;
        if let UserBuffer::Contiguous { len: len @ ..=MAX_PREFETCH_BYTES, .. } = *source {
            let origin = self.origin(CallExit { tracee, call, registers })?;
            *prefetched = Some((origin, tracee.read_buffer(*source, len)?));
        }
        Ok(())
    }

    /// Completes the injected fault of a call that has returned, and logs the call's change.
    fn finish_call(
        &mut self,
        exit: CallExit,
        action: Option<ExitAction>,
        change: Option<PendingChange>,
    ) -> Result<()> {
        if let Some(action) = action {
            if_exists(action.apply(exit))?;
        }
        match change {
            Some(change) => self.log_change(exit, change),
            None => Ok(()),
        }
    }

    /// Logs what a call did, now that it has returned.
    fn log_change(&mut self, exit: CallExit, change: PendingChange) -> Result<()> {
        match change {
            PendingChange::Sync(change) => self.exit_sync(exit, change, Self::unblamed_origin),
            PendingChange::Aio(change) => self.exit_aio(exit, change),
            PendingChange::Uring(change) => self.exit_uring(exit, change),
            PendingChange::Data(change) if exit.has_failed() => {
                self.exit_failed_data(exit, &change)
            }
            _ if exit.has_failed() => Ok(()),
            PendingChange::NoChange => Ok(()),
            PendingChange::Name(change) => self.exit_name(exit, change),
            PendingChange::Data(change) => self.exit_data(exit, change),
            PendingChange::Attr(change) => self.exit_attr(exit, change),
            PendingChange::Map(change) => self.exit_map(exit, change),
        }
    }

    /// The origin of a change, including its stack, which a finding may need to show.
    fn origin(&mut self, exit: CallExit) -> io::Result<CallOrigin> {
        self.writer_tasks.insert(exit.tracee.0);
        let stack = self.origins.stack(exit.tracee, exit.registers)?;
        self.origins.intern(exit.tracee, exit.call, stack)
    }

    /// The origin of a sync whose tracee may be running again, and so cannot be unwound.
    fn origin_without_stack(&mut self, exit: CallExit) -> io::Result<CallOrigin> {
        self.origins.intern(exit.tracee, exit.call, RawStack::default())
    }

    /// The origin of an operation that findings never blame, so it may have no stack.
    fn unblamed_origin(&mut self, exit: CallExit) -> io::Result<CallOrigin> {
        let stack = self.origins.optional_stack(exit.tracee, exit.registers)?;
        self.origins.intern(exit.tracee, exit.call, stack)
    }

    /// Logs `change` as an effect of the call `exit`.
    fn log_call(&mut self, exit: CallExit, change: Change) -> Result<()> {
        let origin = self.origin(exit)?;
        self.log.push(change, origin).map(drop)
    }

    /// Like [`Tracee::fd_info`], but keeps the `fdinfo` file open for the next call.
    fn fd_info(&mut self, tracee: Tracee, fd: i32) -> io::Result<Option<FdInfo>> {
        if let Some(file) = self.fdinfo_files.get(&(tracee.0, fd)) {
            return if_exists(FdInfo::read(file));
        }
        let Some(file) = if_exists(tracee.open_fd_info(fd))? else { return Ok(None) };
        if self.fdinfo_files.len() == MAX_FDINFO_FILES {
            self.fdinfo_files.clear();
        }
        if_exists(FdInfo::read(self.fdinfo_files.entry((tracee.0, fd)).or_insert(file)))
    }

    /// The metadata of the file that `fd` refers to, if it is a regular file of the data directory.
    fn data_file(&self, tracee: Tracee, fd: i32) -> io::Result<Option<Metadata>> {
        Ok(tracee.stat_fd(fd)?.filter(|file| file.is_file() && self.log.inode(file).is_some()))
    }
}

impl SyscallHandler for SyscallRecorder {
    type CallState = RunningCall;
    type Output = RecorderOutput;

    fn on_entry(&mut self, tid: Tid, syscall: Syscall) -> Result<Option<RunningCall>> {
        syscall.number.ok_or(RecordError::Not64Bit)?;
        let Some((name, call)) = syscalls::decode(&syscall) else { return Ok(None) };
        let tracee = Tracee(tid);
        // A ring depends on the recorder even after the recording has stopped.
        if let Call::IoUringSetup { .. } | Call::IoUringEnter(_) | Call::IoUringRegister(_) = call {
            return self.enter_uring(tracee, syscall, name, call);
        } else if self.is_stopped() {
            return Ok(None);
        }
        self.end_writes_blocking(tracee, call)?;
        self.follow_evictions(tracee, call)?;
        let mut change = self.pending_change(tracee, call)?;
        if let Some(PendingChange::Sync(sync)) = &change {
            self.start_sync(tracee, sync)?;
        }
        let mut injection = None;
        match self.mode {
            RecorderFaultMode::Plain | RecorderFaultMode::FollowEvictions(_) => {}
            RecorderFaultMode::Baseline => self.count_read(tracee, call, change.as_ref())?,
            RecorderFaultMode::ListReads => {
                self.list_reads(tracee, call, Some(syscall.arguments))?
            }
            _ => injection = self.inject(tracee, name, call, syscall.arguments)?,
        }
        let exit_action = match injection {
            Some(CallInjection::Altered(exit_action)) => Some(exit_action),
            Some(CallInjection::Skipped(exit)) => {
                // A failed sync drops dirty pages, which must be logged. A lying sync does nothing.
                if let Some(change) = change.filter(|_| exit.has_failed()) {
                    self.log_change(exit, change)?;
                }
                return Ok(None);
            }
            None if change.is_none() => return Ok(None),
            // A skipped sync can still be held, if the tracee stops when it returns.
            None if self.may_hold_syncs() && self.can_skip_sync(tracee, call)? => {
                if_exists(tid.skip_call(0))?;
                None
            }
            None if self.can_skip_sync(tracee, call)? => {
                if let Some(change) = change
                    && let Some(registers) = if_exists(tid.registers())?
                    && if_exists(tid.skip_call(0))?.is_some()
                {
                    let entry = CallExit { tracee, call: name, registers };
                    self.log_change(entry.with_result(0), change)?;
                }
                return Ok(None);
            }
            None => None,
        };
        if_exists(self.resume_call(tid, name, change.as_mut()))?;
        Ok(Some(RunningCall { call: name, decoded: call, change, exit_action }))
    }

    fn on_exit(&mut self, tid: Tid, running: RunningCall, registers: Registers) -> Result<()> {
        let exit = CallExit { tracee: Tracee(tid), call: running.call, registers };
        self.end_held_write(tid)?;
        self.finish_call(exit, running.exit_action, running.change)
    }

    fn finish(mut self) -> Result<RecorderOutput> {
        if !self.is_stopped() {
            self.log_stores(None)?;
        }
        let OpLog { mut trace, tree, clock_values, .. } = self.log;
        self.details.stack_limitations = self.origins.limitations();
        trace.origins = self.origins.symbolize(&self.dirs.seen.root);
        if matches!(self.mode, RecorderFaultMode::Baseline) {
            trace.first_reads = Some(self.first_reads.into_iter().collect());
        }
        let InjectorState { fault_sites, trigger, .. } = self.injector;
        let run =
            RecordedRun { trace, fault_sites, file_reads: self.file_reads, fault_hit: trigger.hit };
        let details =
            RecordingDetails { clock_values, outside: self.outside.finish(), ..self.details };
        Ok(RecorderOutput { run, details, tree, acked: self.acked, site_labels: self.site_labels })
    }

    /// Syncs run concurrently, as they would untraced. So does any call that may block on another
    /// process.
    fn is_exclusive(call: &RunningCall) -> bool {
        match &call.change {
            None | Some(PendingChange::Sync(_)) => false,
            Some(PendingChange::Data(change)) => !change.may_block(),
            Some(PendingChange::Aio(change)) => change.affects_data_dir(),
            Some(PendingChange::Uring(change)) => change.is_exclusive(),
            Some(_) => true,
        }
    }

    fn needs_only_result(call: &RunningCall) -> bool {
        let Some(PendingChange::Data(data)) = &call.change else { return false };
        call.exit_action.is_none() && matches!(data, PendingData::Write { prefetched: Some(_), .. })
    }

    fn pause_kind(call: &Syscall) -> Option<PauseKind> {
        holds::pause_kind(call)
    }

    fn site_at_entry(&mut self, tid: Tid, call: &Syscall) -> io::Result<Option<u64>> {
        match syscalls::decode(call) {
            Some((_, call)) => self.pause_site(tid, call),
            None => Ok(None),
        }
    }

    fn can_hold(&self, call: &RunningCall) -> bool {
        call.change.as_ref().is_some_and(|change| self.is_holdable(change))
    }

    fn site_at_exit(&mut self, tid: Tid, call: &RunningCall) -> io::Result<Option<u64>> {
        match call.change {
            Some(PendingChange::Uring(uring::PendingUring::Hold { site })) => Ok(Some(site)),
            _ => self.pause_site(tid, call.decoded),
        }
    }

    fn on_held(&mut self, tid: Tid, call: &mut RunningCall, registers: Registers) -> Result<()> {
        self.log_held_call(tid, call, registers)
    }

    fn sync_submission(&mut self, tid: Tid, call: &Syscall) -> Result<Option<SyncSubmission>> {
        self.decode_sync_submission(tid, call)
    }

    fn on_submission_held(&mut self, tid: Tid, submission: &SyncSubmission) -> Result<()> {
        self.begin_submission(tid, submission)
    }

    fn take_held_sync(&mut self) -> Option<HeldSync> {
        self.uring.take_held_sync()
    }

    fn release_sync(&mut self, id: u64) {
        self.uring.release_sync(id);
    }

    fn route_call(&mut self, tid: Tid, call: &Syscall) -> Result<CallRoute> {
        self.prepare_call(tid, call)
    }

    fn awaits_return(&mut self, tid: Tid) -> Result<bool> {
        self.watch_awaits_return(tid)
    }

    fn before_return(&mut self, tid: Tid, registers: Registers) -> Result<()> {
        self.watch_after_call(tid, registers)
    }

    fn before_start(&mut self, tid: Tid) -> Result<()> {
        self.watch_new_task(tid)
    }

    fn on_fault(&mut self, tid: Tid, signal: i32) -> Result<bool> {
        if signal == libc::SIGTRAP { self.handle_trap(tid) } else { self.handle_segv(tid) }
    }

    fn on_program_spawned(&mut self, pid: Tid) -> io::Result<()> {
        self.stdins.extend(Tracee(pid).stat_fd(0)?.as_ref().map(FileIdentity::from));
        Ok(())
    }

    fn on_task_started(&mut self, tid: Tid) {
        self.tasks.insert(tid);
        self.watch.add_task(tid);
    }

    fn on_exec(&mut self, tid: Tid) {
        self.origins.on_exec(Tracee(tid));
    }

    fn on_task_exiting(&mut self) -> Result<()> {
        self.poll_aio()?;
        self.poll_uring()
    }

    fn forget_task(&mut self, tid: Tid, exited: bool) {
        self.fdinfo_files.retain(|(owner, _), _| *owner != tid);
        self.origins.forget(tid);
        self.begun_syncs.remove(&tid);
        self.watch.forget_task(tid);
        // The kernel waits for a process's AIO requests before it exits or executes a program.
        self.end_rings(|(leader, _)| leader == tid);
        if exited {
            self.tasks.remove(&tid);
            self.writer_tasks.remove(&tid);
        }
        self.forget_uring_task(tid);
    }
}
