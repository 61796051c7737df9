//! Decides who runs a request, and runs one as the equivalent system call, with any injected fault.
//!
//! I/O on an open file is done by the tracer, because a fixed file has no descriptor in the tracee.
//! A request that looks up a path needs the tracee's credentials and namespaces, so the tracee
//! makes that system call in place of its `io_uring_enter`.

use std::io;

use brownout_model::{CrashPoint, FaultKind, RecorderFaultMode};
use brownout_sys::ptrace::Syscall;

use super::RecordedRing;
use super::file_io::{self, TransferBuffer, result_of};
use super::fixed::{FileRole, SharedFile};
use super::in_flight::RequestId;
use crate::error::Result;
use crate::recorder::data::PendingData;
use crate::recorder::inject::{self, ExitAction, SelectedFault};
use crate::recorder::{CallExit, PendingChange, SyscallRecorder};
use crate::syscalls::{self, Call, CopySource, FileArg, UserBuffer, optional_offset};
use crate::tracee::{Tracee, if_exists};
use crate::uring::{FileOperation, RingArg, Sqe, SqeOperation, UringLimit};

/// The first opcode of Linux 5.18, which can post a completion to another ring.
const MSG_RING_OPCODE: u8 = 40;

/// Who runs a request.
pub(super) enum RequestExecutor {
    /// The request cannot affect the trace, so the kernel gets it as it is.
    Kernel,
    /// The tracer does this I/O on `file`. Only a splice has an `input`.
    Tracer { request: FileOperation, file: SharedFile, input: Option<SharedFile> },
    /// The tracee makes this system call.
    Tracee(Syscall),
    /// The kernel changes the fixed files, and the recorder must follow it.
    FixedFiles,
    /// The request does nothing, and has this result.
    Nobody(i32),
}

/// How a request ended.
#[derive(Clone, Copy)]
pub(super) struct RequestResult {
    pub(super) result: i32,
    /// Whether the request failed, in the sense that breaks a link.
    pub(super) has_failed: bool,
}

impl RequestResult {
    pub(super) fn of(result: i32) -> Self {
        Self { result, has_failed: result < 0 }
    }
}

/// A request that is about to run, or that the tracee is running.
pub(crate) struct RunningRequest {
    pub(super) id: RequestId,
    name: &'static str,
    call: Call,
    change: Option<PendingChange>,
    fault: Option<SelectedFault>,
    /// When a sync was requested, if that was before it ran.
    began: Option<CrashPoint>,
}

impl RunningRequest {
    pub(super) fn is_exclusive(&self) -> bool {
        self.change.is_some()
    }

    /// The result of the request, if its fault keeps it from running.
    pub(super) fn injected_result(&self) -> Option<i32> {
        let kind = self.fault.as_ref()?.kind;
        // Linux closes the descriptor even when `close` reports an error.
        let is_skipped = kind.is_error() && !matches!(self.call, Call::Close(_));
        (is_skipped || kind.is_lying_sync()).then(|| -inject::errno(kind))
    }

    /// How many bytes the request may transfer.
    fn limit(&self) -> u64 {
        match &self.fault {
            Some(SelectedFault {
                kind: FaultKind::ShortRead | FaultKind::ShortWrite,
                short_len,
                ..
            }) => *short_len,
            _ => u64::MAX,
        }
    }
}

impl SyscallRecorder {
    /// Who must run `sqe`. Fails if nobody can, and the request may affect the trace.
    pub(super) fn executor(
        &mut self,
        tracee: Tracee,
        ring: &RecordedRing,
        sqe: Sqe,
    ) -> Result<RequestExecutor> {
        let is_stored =
            |file: Option<&SharedFile>| file.is_some_and(|file| file.role == FileRole::Stored);
        let executor = match sqe.operation() {
            SqeOperation::File(request) => self.file_executor(tracee, ring, sqe, request)?,
            SqeOperation::Syscall(_) | SqeOperation::CloseFixed(_)
                if ring.ring.has_polled_completions() =>
            {
                RequestExecutor::Kernel
            }
            SqeOperation::Syscall(call) if self.tracee_can_run(tracee, sqe, &call)? => {
                RequestExecutor::Tracee(call)
            }
            SqeOperation::CloseFixed(slot)
                if ring.state.borrow().fixed.files.contains_key(&slot) =>
            {
                RequestExecutor::FixedFiles
            }
            SqeOperation::UpdateFiles { fds, count, .. } => {
                let mut matters = !ring.state.borrow().fixed.files.is_empty();
                for fd in if_exists(crate::uring::read_fds(tracee, fds, count))?.unwrap_or_default()
                {
                    matters |= self.share_file(tracee, fd, true)?.is_some();
                }
                if matters { RequestExecutor::FixedFiles } else { RequestExecutor::Kernel }
            }
            SqeOperation::SendFile { from, to } => {
                let role = ring.state.borrow().fixed.files.get(&from).map(|file| file.role);
                if matches!(role, Some(FileRole::Stored | FileRole::Stdout)) {
                    return UringLimit::Feature("a fixed file that it sent to another ring").fail();
                }
                if let Some(slot) = to
                    && let Some(target) = self.uring.rings.find(tracee, RingArg::Fd(sqe.fd()))?
                {
                    target.state.borrow_mut().fixed.set_file(slot, None);
                }
                RequestExecutor::Kernel
            }
            SqeOperation::Command => {
                let fd = (sqe.fd(), sqe.has_fixed_file());
                if is_stored(self.request_file(tracee, ring, fd, false)?.as_ref()) {
                    return UringLimit::Opcode(sqe.opcode()).fail();
                }
                RequestExecutor::Kernel
            }
            SqeOperation::Unknown if sqe.opcode() < self.uring.support()?.opcodes => {
                return UringLimit::Opcode(sqe.opcode()).fail();
            }
            _ => RequestExecutor::Kernel,
        };
        if matches!(executor, RequestExecutor::Kernel) {
            return Ok(executor);
        }
        let opcodes = self.uring.support()?.opcodes;
        if sqe.opcode() >= opcodes {
            Ok(RequestExecutor::Kernel)
        } else if opcodes <= MSG_RING_OPCODE {
            UringLimit::OldKernel.fail()
        } else if let Some(feature) = sqe.unsupported_feature() {
            UringLimit::Feature(feature).fail()
        } else if ring.state.borrow().is_restricted {
            UringLimit::Feature("IORING_REGISTER_RESTRICTIONS or a BPF filter").fail()
        } else if ring.ring.file.is_none() {
            UringLimit::Feature("IORING_SETUP_REGISTERED_FD_ONLY").fail()
        } else {
            Ok(executor)
        }
    }

    fn file_executor(
        &mut self,
        tracee: Tracee,
        ring: &RecordedRing,
        sqe: Sqe,
        request: FileOperation,
    ) -> Result<RequestExecutor> {
        use FileRole::{Pipe, Stdout, Stored};
        if request == FileOperation::Evict && self.dropped.is_empty() {
            return Ok(RequestExecutor::Kernel);
        }
        let may_write =
            !matches!(request, FileOperation::Read | FileOperation::Sync | FileOperation::Evict);
        let fd = (sqe.fd(), sqe.has_fixed_file());
        let file = self.request_file(tracee, ring, fd, may_write)?;
        let mut input = None;
        if request == FileOperation::Splice {
            input = self.request_file(tracee, ring, sqe.splice_input(), false)?;
            // We have no duplicate of a pipe that the kernel itself put in a slot.
            let is_hidden = match (&input, &file) {
                (None, Some(output)) => sqe.splice_input().1 && output.role != Pipe,
                (Some(input), None) => sqe.has_fixed_file() && input.role == Stored,
                _ => false,
            };
            if is_hidden {
                return UringLimit::Feature("a splice whose pipe never had a descriptor").fail();
            }
        }
        let Some(file) = file else { return Ok(RequestExecutor::Kernel) };
        let matters = match (request, input.as_ref().map(|input| input.role), file.role) {
            (FileOperation::Splice, input, output) => {
                matches!((input, output), (Some(Pipe), Stored | Stdout) | (Some(Stored), Pipe))
            }
            (FileOperation::Write, _, Stdout) => true,
            (_, _, role) => role == Stored,
        };
        let is_refused = ring.ring.has_polled_completions() && {
            let is_direct = rustix::fs::fcntl_getfl(&*file.file).map_err(io::Error::from)?;
            !matches!(request, FileOperation::Read | FileOperation::Write)
                || !is_direct.contains(rustix::fs::OFlags::DIRECT)
        };
        if !matters || is_refused {
            return Ok(RequestExecutor::Kernel);
        }
        if sqe.selects_buffer() {
            // Only the kernel can take a provided buffer, so this read can be counted, but not failed.
            let into = UserBuffer::Contiguous { pointer: 0, len: sqe.length().into() };
            let read = Call::Read { fd: file.fd, into, offset: optional_offset(sqe.offset()) };
            self.follow_evictions(tracee, read)?;
            match self.mode {
                RecorderFaultMode::Baseline => self.count_read(tracee, read, None)?,
                RecorderFaultMode::ListReads => self.list_reads(tracee, read, None)?,
                RecorderFaultMode::ListFaultSites if self.data_file(tracee, file.fd)?.is_some() => {
                    return UringLimit::Feature("provided buffers, which cannot have faults")
                        .fail();
                }
                _ => {}
            }
            return Ok(RequestExecutor::Kernel);
        }
        Ok(RequestExecutor::Tracer { request, file, input })
    }

    /// Whether `syscall` may affect the trace, and cannot block on another request.
    fn tracee_can_run(&mut self, tracee: Tracee, sqe: Sqe, syscall: &Syscall) -> io::Result<bool> {
        let call = syscalls::decode(syscall);
        let open_flags = match call {
            Some((_, Call::Open { flags, .. })) => flags,
            Some((_, Call::Openat2 { how, .. })) => tracee.read_word(how)?.unwrap_or(0) as i32,
            _ => 0,
        };
        // A direct open treats these flags differently from `openat`, and then changes no file.
        if sqe.opens_fixed_file() && open_flags & (libc::O_CLOEXEC | libc::O_PATH) != 0 {
            return Ok(false);
        }
        Ok(match call {
            Some((_, Call::Close(fd))) => self
                .share_file(tracee, fd, false)?
                .is_some_and(|file| file.role == FileRole::Stored),
            Some((_, Call::Open { at, .. } | Call::Openat2 { at, .. })) => {
                let file = tracee.stat_file(FileArg { at, follow: true })?;
                file.is_none_or(|file| {
                    file.is_file() || file.is_dir() || Some((&file).into()) == self.stdout
                })
            }
            Some((_, Call::Bind { pointer, .. })) => {
                tracee.read_word(pointer)?.is_some_and(|word| word as u16 == libc::AF_UNIX as u16)
            }
            Some((_, Call::Madvise { .. })) => !self.dropped.is_empty(),
            call => call.is_some(),
        })
    }

    /// Does for a request what the recorder does at the entry of the system call `call`.
    pub(super) fn begin_request(
        &mut self,
        tracee: Tracee,
        id: RequestId,
        (name, call): (&'static str, Call),
        began: Option<CrashPoint>,
    ) -> Result<RunningRequest> {
        let mut request = RunningRequest { id, name, call, change: None, fault: None, began };
        if !self.is_stopped() {
            self.follow_evictions(tracee, call)?;
            request.change = self.pending_change(tracee, call)?;
            match self.mode {
                RecorderFaultMode::Plain | RecorderFaultMode::FollowEvictions(_) => {}
                RecorderFaultMode::Baseline => {
                    self.count_read(tracee, call, request.change.as_ref())?
                }
                RecorderFaultMode::ListReads => self.list_reads(tracee, call, None)?,
                _ => request.fault = self.select_fault(tracee, name, call)?,
            }
        }
        Ok(request)
    }

    /// Logs `request`, which `sqe` asked for and whose system call had the result in `exit`.
    pub(super) fn finish_request(
        &mut self,
        exit: CallExit,
        sqe: Sqe,
        request: RunningRequest,
    ) -> Result<RequestResult> {
        let RunningRequest { id, name, call, change, fault, began } = request;
        let (kind, form) = fault.map(|fault| (fault.kind, fault.form)).unzip();
        let mut exit = exit.named(name);
        match (kind, call) {
            (Some(kind), Call::Close(_)) => exit = exit.with_result((-inject::errno(kind)).into()),
            (Some(FaultKind::CorruptRead), Call::Read { into, .. }) => {
                ExitAction::Corrupt(into, form.unwrap_or_default()).apply(exit)?
            }
            _ => {}
        }
        if let Some(change) = change.filter(|_| !kind.is_some_and(FaultKind::is_lying_sync)) {
            let may_hold = !exit.has_failed() && self.is_holdable(&change);
            self.log_request(id, exit, change, began)?;
            if may_hold
                && let Some(site) = self.pause_site(exit.tracee.0, call)?
                && let Some(request) = self.uring.in_flight.get_mut(&id)
            {
                request.hold_site = Some(site);
            }
        }
        let result = exit.registers.result as i32;
        // An injected error breaks a link only if a real one does in the running kernel.
        let breaks_links = self.uring.support()?.every_error_breaks_links;
        let has_failed = sqe.has_failed(exit.tracee, result, breaks_links)?;
        Ok(RequestResult { result, has_failed })
    }

    /// The system call that is equivalent to `sqe`. `scratch` is free memory of the tracee.
    pub(super) fn file_call(
        tracee: Tracee,
        sqe: Sqe,
        (request, file, input): (FileOperation, &SharedFile, Option<&SharedFile>),
        scratch: u64,
    ) -> io::Result<Option<(&'static str, Call)>> {
        let decoded = sqe.file_call(request, file.fd);
        let (Some((name, Call::Copy { fd, may_block, from, .. })), Some(input)) = (decoded, input)
        else {
            return Ok(decoded);
        };
        // `splice` takes the addresses of its offsets.
        let store = |offset: u64, address: u64| match optional_offset(offset) {
            Some(offset) => tracee.0.write_memory(address, &offset.to_ne_bytes()).map(|()| address),
            None => Ok(0),
        };
        let from = CopySource { fd: input.fd, pointer: store(sqe.address(), scratch)?, ..from };
        let pointer = store(sqe.offset(), scratch + 8)?;
        Ok(Some((name, Call::Copy { fd, pointer, may_block, from })))
    }

    /// Does the I/O of `running`, which `sqe` asked for on `ring`, and returns its result. `entry`
    /// is the tracee's `io_uring_enter`.
    pub(super) fn run_file_request(
        &mut self,
        entry: CallExit,
        (ring, sqe): (&RecordedRing, Sqe),
        (request, file, input): (FileOperation, &SharedFile, Option<&SharedFile>),
        running: &mut RunningRequest,
    ) -> Result<i32> {
        if let Some(result) = running.injected_result() {
            return Ok(result);
        }
        let (tracee, limit) = (entry.tracee, running.limit());
        let outcome = match (request, input) {
            (FileOperation::Read | FileOperation::Write, _) => {
                // `pwritev2` ignores this flag where io_uring refuses it.
                if sqe.op_flags() as i32 & libc::RWF_HIPRI != 0
                    && !ring.ring.has_polled_completions()
                {
                    return Ok(-libc::EINVAL);
                }
                let is_registered = |segments: &Vec<[u64; 2]>| {
                    let fixed = &ring.state.borrow().fixed;
                    sqe.fixed_buffer().is_none_or(|index| fixed.buffer_contains(index, segments))
                };
                if matches!(sqe.buffer(), UserBuffer::Iovec { count, .. } if count > libc::UIO_MAXIOV as u64)
                {
                    return Ok(-libc::EINVAL);
                }
                let segments = if_exists(tracee.segments(sqe.buffer()))?;
                let Some(segments) = segments.filter(is_registered) else {
                    return Ok(-libc::EFAULT);
                };
                let mut buffer = TransferBuffer::new(segments, limit);
                if request == FileOperation::Read {
                    return Ok(result_of(buffer.read(tracee, file, sqe)));
                }
                let written = buffer.write(tracee, file, sqe);
                if let Some(PendingChange::Data(PendingData::Write { prefetched, .. })) =
                    &mut running.change
                {
                    *prefetched =
                        Some((self.origin(entry.named(running.name))?, buffer.into_bytes()));
                }
                written
            }
            (FileOperation::Sync, _) if self.can_skip_sync(tracee, running.call)? => Ok(0),
            (FileOperation::Sync, _) => file_io::sync(file, sqe),
            (FileOperation::SyncRange, _) => file_io::sync_range(file, sqe),
            (FileOperation::Fallocate, _) => file_io::fallocate(file, sqe),
            (FileOperation::Truncate, _) => file_io::truncate(file, sqe),
            // Only the simulated page cache matters, and `begin_request` has updated that.
            (FileOperation::Evict, _) => Ok(0),
            (FileOperation::SetXattr, _) => file_io::set_xattr(tracee, file, sqe),
            (FileOperation::Splice, Some(input)) => file_io::splice(input, file, sqe, limit),
            (FileOperation::Splice, None) => return Ok(-libc::EBADF),
        };
        Ok(result_of(outcome))
    }
}
