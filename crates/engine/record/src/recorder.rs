//! Turns the system calls of tracees into the operations of a trace.
//!
//! Each call is handled in two steps. At system call entry, its descriptors and paths are resolved.
//! Most calls do not affect the data directory, and need nothing more. The others produce a
//! [`PendingChange`], which is logged as operations when the call returns successfully.

mod aio;
mod attrs;
mod data;
mod fault_sites;
mod inject;
mod inode_flags;
mod mappings;
mod names;
mod reads;
mod syncs;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use brownout_dirtree::FileIdentity;
use brownout_model::{CrashPoint, FileTree, Inode, ReadCounts, RecordMode};
use brownout_sys::ptrace::{Registers, Syscall, Tid};

use self::inject::{ExitAction, InjectedCall, InjectorState};
use crate::op_log::{CallOrigin, OpLog};
use crate::outside::OutsideTracker;
use crate::session::SyscallHandler;
use crate::stacks::{OriginTable, RawStack};
use crate::syscalls::{self, DecodedCall, UserBuffer};
use crate::tracee::{FdInfo, Tracee, if_exists};
use crate::{RecordError, Recording};

/// The maximum number of `/proc/TID/fdinfo` files that are kept open.
const MAX_FDINFO_FILES: usize = 128;
/// A write up to this size is copied while the call runs. A larger write may well be short, so it
/// is copied once its real length is known.
const MAX_PREFETCH_BYTES: u64 = 1 << 20;

/// The change that a running system call will have made if it succeeds.
pub(crate) enum PendingChange {
    Name(names::PendingName),
    Data(data::PendingData),
    Attr(attrs::PendingAttr),
    Sync(syncs::PendingSync),
    Map(mappings::PendingMap),
    Aio(aio::PendingAio),
    /// The call changes nothing, but must run exclusively so that this stays true.
    NoChange,
}

/// A system call that has been entered and has not yet returned.
pub(crate) struct RunningCall {
    call: &'static str,
    change: Option<PendingChange>,
    /// What an injected fault must do when the call returns.
    exit_action: Option<ExitAction>,
}

/// Flags through which the session's thread controls the recorder on the tracer thread.
#[derive(Default)]
pub(crate) struct RecorderFlags {
    /// Set to stop injecting faults.
    pub(crate) disarmed: AtomicBool,
    /// Set to stop recording calls.
    pub(crate) stopped: AtomicBool,
}

/// A system call that has returned: its tracee, its name and the registers that hold its result.
#[derive(Clone, Copy)]
struct SyscallReturn {
    tracee: Tracee,
    call: &'static str,
    registers: Registers,
}

impl SyscallReturn {
    fn value(self) -> u64 {
        self.registers.result as u64
    }

    fn has_failed(self) -> bool {
        (-4095..0).contains(&self.registers.result)
    }
}

/// Everything that the recorder collected, before the trace is verified.
pub(crate) struct RecorderOutput {
    /// The recording, whose trace does not contain the acknowledged text yet.
    pub(crate) recording: Recording,
    pub(crate) tree: FileTree,
    pub(crate) acked: usize,
}

/// The [`SyscallHandler`] that records a trace. Each submodule handles one family of calls.
pub(crate) struct SyscallRecorder {
    log: OpLog,
    origins: OriginTable,
    outside: OutsideTracker,
    mapped_files: mappings::MappedFiles,
    rings: aio::AioRings,
    mode: RecordMode,
    flags: Arc<RecorderFlags>,
    injector: InjectorState,
    read_counts: ReadCounts,
    /// When each file of the data directory was first read.
    first_reads: BTreeMap<Inode, CrashPoint>,
    /// The data directory's path, as the tracees see it.
    dir: PathBuf,
    /// The device that the data directory is on.
    device: u64,
    stdout: Option<FileIdentity>,
    /// The files that the session gave its programs as stdin.
    stdins: Vec<FileIdentity>,
    acked: usize,
    refused_io_uring: bool,
    /// Whether an acknowledgement came from a process that seems only to relay another's output.
    acks_relayed: bool,
    tasks: HashSet<Tid>,
    /// The tasks that have changed the data directory.
    writer_tasks: HashSet<Tid>,
    fdinfo_files: HashMap<(Tid, i32), File>,
}

impl SyscallRecorder {
    pub(crate) fn new(
        log: OpLog,
        dir: PathBuf,
        device: u64,
        stdout: Option<FileIdentity>,
        mode: RecordMode,
        flags: Arc<RecorderFlags>,
    ) -> Self {
        Self {
            log,
            origins: OriginTable::default(),
            outside: OutsideTracker::default(),
            mapped_files: mappings::MappedFiles::default(),
            rings: aio::AioRings::default(),
            mode,
            flags,
            injector: InjectorState::default(),
            read_counts: ReadCounts::default(),
            first_reads: BTreeMap::new(),
            dir,
            device,
            stdout,
            stdins: Vec::new(),
            acked: 0,
            refused_io_uring: false,
            acks_relayed: false,
            tasks: HashSet::new(),
            writer_tasks: HashSet::new(),
            fdinfo_files: HashMap::new(),
        }
    }

    fn is_stopped(&self) -> bool {
        self.flags.stopped.load(Ordering::SeqCst)
    }

    /// The change that `call` will have made to the data directory if it succeeds.
    fn pending_change(
        &mut self,
        tid: Tid,
        call: DecodedCall,
    ) -> Result<Option<PendingChange>, RecordError> {
        let tracee = Tracee(tid);
        self.poll_aio()?;
        Ok(match call {
            DecodedCall::Open { .. }
            | DecodedCall::Openat2 { .. }
            | DecodedCall::MakeNode(_)
            | DecodedCall::Bind { .. }
            | DecodedCall::Link { .. }
            | DecodedCall::Unlink(_)
            | DecodedCall::Rename { .. } => self.enter_name(tracee, call)?.map(PendingChange::Name),
            DecodedCall::Write { .. }
            | DecodedCall::Copy { .. }
            | DecodedCall::Reflink(_)
            | DecodedCall::Fallocate { .. } => {
                self.enter_data(tracee, call)?.map(PendingChange::Data)
            }
            DecodedCall::Resize { .. } => Some(
                self.enter_data(tracee, call)?.map_or(PendingChange::NoChange, PendingChange::Data),
            ),
            DecodedCall::Attr { target, sets_time } => Some(
                self.enter_attr(tracee, target, sets_time)?
                    .map_or(PendingChange::NoChange, PendingChange::Attr),
            ),
            DecodedCall::Sync { .. }
            | DecodedCall::SyncAll
            | DecodedCall::Syncfs(_)
            | DecodedCall::SyncFileRange { .. }
            | DecodedCall::Msync(_) => self.enter_sync(tracee, call)?.map(PendingChange::Sync),
            DecodedCall::MapShared { fd, writable } => {
                self.enter_map(tracee, fd, writable)?.map(PendingChange::Map)
            }
            DecodedCall::Mprotect(addresses) => {
                self.make_writable(tracee, addresses)?;
                None
            }
            DecodedCall::IoSubmit { context, count, list } => {
                self.enter_submit(tracee, context, count, list)?.map(PendingChange::Aio)
            }
            DecodedCall::IoDestroy(context) => {
                self.enter_destroy(tracee, context)?.map(PendingChange::Aio)
            }
            DecodedCall::Read { .. }
            | DecodedCall::MapPrivate(_)
            | DecodedCall::Inspect(_)
            | DecodedCall::Close(_)
            | DecodedCall::AllocateMemory { .. } => None,
            DecodedCall::IoUringSetup => {
                // io_uring operations are invisible to ptrace. ENOSYS makes programs use a
                // fallback.
                self.refused_io_uring = true;
                if_exists(tid.skip_call(-i64::from(libc::ENOSYS)))?;
                None
            }
        })
    }

    /// Resumes the tracee so that it stops again when `call` returns.
    fn resume_call(
        &mut self,
        tid: Tid,
        call: &'static str,
        change: Option<&mut PendingChange>,
    ) -> io::Result<()> {
        let Some(PendingChange::Data(data::PendingData::Write { source, prefetched, .. })) = change
        else {
            return tid.resume_until_return();
        };
        // Writes make up most of a trace. Their stack and buffer do not change during the call, so
        // we read both while it runs, and the tracee need not wait for that when it returns.
        let (tracee, registers) = (Tracee(tid), tid.registers()?);
        tid.resume_until_return()?;
        if let UserBuffer::Contiguous { len: len @ ..=MAX_PREFETCH_BYTES, .. } = *source {
            *prefetched = Some((
                self.origin(SyscallReturn { tracee, call, registers }, call)?,
                tracee.read_buffer(*source, len)?,
            ));
        }
        Ok(())
    }

    /// Logs what a call did, now that it has returned.
    fn log_change(
        &mut self,
        exit: SyscallReturn,
        change: PendingChange,
    ) -> Result<(), RecordError> {
        match change {
            PendingChange::Sync(change) => self.exit_sync(exit, change),
            PendingChange::Aio(change) => self.exit_aio(exit, change),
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
    fn origin(&mut self, exit: SyscallReturn, call: &'static str) -> io::Result<CallOrigin> {
        self.writer_tasks.insert(exit.tracee.0);
        let stack = self.origins.stack(exit.tracee, exit.registers)?;
        Ok(CallOrigin { call, origin: self.origins.intern(exit.tracee, call, stack)? })
    }

    /// The origin of an operation that findings never blame, so its stack is not unwound.
    fn origin_without_stack(
        &mut self,
        tracee: Tracee,
        call: &'static str,
    ) -> io::Result<CallOrigin> {
        Ok(CallOrigin { call, origin: self.origins.intern(tracee, call, RawStack::default())? })
    }

    fn fd_info(&mut self, tracee: Tracee, fd: i32) -> io::Result<Option<FdInfo>> {
        if let Some(info) = self.fdinfo_files.get(&(tracee.0, fd)) {
            return if_exists(Tracee::read_fd_info(info));
        }
        let Some(info) = if_exists(File::open(tracee.proc_path(format_args!("fdinfo/{fd}"))))?
        else {
            return Ok(None);
        };
        if self.fdinfo_files.len() == MAX_FDINFO_FILES {
            self.fdinfo_files.clear();
        }
        if_exists(Tracee::read_fd_info(self.fdinfo_files.entry((tracee.0, fd)).or_insert(info)))
    }
}

impl SyscallHandler for SyscallRecorder {
    type CallState = RunningCall;
    type Output = RecorderOutput;

    fn on_entry(&mut self, tid: Tid, syscall: Syscall) -> Result<Option<RunningCall>, RecordError> {
        let spec =
            syscalls::lookup(syscall.number.ok_or(RecordError::Not64Bit)?, &syscall.arguments);
        let Some(spec) = spec.filter(|_| !self.is_stopped()) else { return Ok(None) };
        let (tracee, call) = (Tracee(tid), (spec.decode)(&syscall.arguments));
        let mut change = self.pending_change(tid, call)?;
        let injection = match self.mode {
            RecordMode::Plain => None,
            RecordMode::Baseline => {
                self.count_read(tracee, call, syscall.arguments, change.as_ref()).map(|()| None)?
            }
            RecordMode::ListFaultSites | RecordMode::Inject(_) => {
                self.inject(tracee, spec.name, call, syscall.arguments)?
            }
        };
        let exit_action = match injection {
            Some(InjectedCall::Skipped(exit)) => {
                // A failed sync drops dirty pages, which must be logged. A lying sync does nothing.
                let failed = change.filter(|_| exit.registers.result < 0);
                return failed
                    .map_or(Ok(()), |change| self.log_change(exit, change))
                    .map(|()| None);
            }
            Some(InjectedCall::Altered(exit_action)) => Some(exit_action),
            None if change.is_none() => return Ok(None),
            None if self.can_skip_sync(tracee, call)? => {
                let Some((change, registers)) = change.zip(if_exists(
                    tid.registers().and_then(|now| tid.skip_call(0).map(|()| now)),
                )?) else {
                    return Ok(None);
                };
                let exit = SyscallReturn {
                    tracee,
                    call: spec.name,
                    registers: Registers { result: 0, ..registers },
                };
                return self.log_change(exit, change).map(|()| None);
            }
            None => None,
        };
        if_exists(self.resume_call(tid, spec.name, change.as_mut()))?;
        Ok(Some(RunningCall { call: spec.name, change, exit_action }))
    }

    fn on_exit(
        &mut self,
        tid: Tid,
        RunningCall { call, change, exit_action }: RunningCall,
        registers: Registers,
    ) -> Result<(), RecordError> {
        let exit = SyscallReturn { tracee: Tracee(tid), call, registers };
        if_exists(exit_action.map_or(Ok(()), |exit_action| exit_action.apply(exit)))?;
        change.map_or(Ok(()), |change| self.log_change(exit, change))
    }

    fn finish(mut self) -> Result<RecorderOutput, RecordError> {
        if !self.is_stopped() {
            self.log_stores(None)?;
        }
        let clock_values = std::mem::take(&mut self.log.clock_values);
        let (mut trace, tree) = self.log.into_parts();
        trace.origins = self.origins.symbolize();
        if matches!(self.mode, RecordMode::Baseline) {
            trace.first_reads = Some(self.first_reads.into_iter().collect());
        }
        let recording = Recording {
            trace,
            clock_values,
            outside: self.outside.finish(),
            refused_io_uring: self.refused_io_uring,
            acks_relayed: self.acks_relayed,
            read_counts: self.read_counts,
            fault_sites: self.injector.fault_sites,
            fault_hit: self.injector.fault_hit,
        };
        Ok(RecorderOutput { recording, tree, acked: self.acked })
    }

    /// Syncs run concurrently, as they would untraced. So does any call that may block on another
    /// process.
    fn is_exclusive(call: &RunningCall) -> bool {
        match &call.change {
            None | Some(PendingChange::Sync(_)) => false,
            Some(PendingChange::Data(change)) => !change.may_block(),
            Some(PendingChange::Aio(change)) => change.affects_data_dir(),
            Some(_) => true,
        }
    }

    fn needs_only_result(call: &RunningCall) -> bool {
        call.exit_action.is_none()
            && matches!(
                call.change,
                Some(PendingChange::Data(data::PendingData::Write { prefetched: Some(_), .. }))
            )
    }

    fn on_program_spawned(&mut self, pid: Tid) -> io::Result<()> {
        self.stdins.extend(Tracee(pid).stat_fd(0)?.as_ref().map(FileIdentity::from));
        Ok(())
    }

    fn on_task_started(&mut self, tid: Tid) {
        self.tasks.insert(tid);
    }

    fn on_task_exiting(&mut self) -> Result<(), RecordError> {
        self.poll_aio()
    }

    fn forget_task(&mut self, tid: Tid, gone: bool) {
        self.fdinfo_files.retain(|(owner, _), _| *owner != tid);
        self.origins.forget(tid);
        self.end_requests_of(tid);
        if gone {
            self.tasks.remove(&tid);
            self.writer_tasks.remove(&tid);
        }
    }
}
