//! Lists the calls into which a fault could be injected, or injects a fault into one of them.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use brownout_model::{
    Change, FaultAction, FaultForm, FaultKind, FaultSite, FaultTrigger, RecorderFaultMode,
    TreePath, path_shape,
};

use super::{CallExit, SyscallRecorder};
use crate::RecordError;
use crate::error::Result;
use crate::syscalls::{Call, UserBuffer};
use crate::tracee::{Tracee, if_exists};

const MAX_FAULT_SITES: usize = 2_000_000;

/// The fault sites listed so far, or the progress towards the call that gets the fault.
#[derive(Default)]
pub(super) struct InjectorState {
    pub(super) fault_sites: Vec<FaultSite>,
    pub(super) trigger: FaultTrigger,
    shapes: HashMap<TreePath, Arc<str>>,
}

impl InjectorState {
    /// `path` and its shape. Both are shared with the earlier fault sites of that path.
    fn with_shape(&mut self, path: &TreePath) -> (TreePath, Arc<str>) {
        let known = self.shapes.entry(path.clone());
        (known.key().clone(), Arc::clone(known.or_insert_with_key(|path| path_shape(path).into())))
    }
}

/// How a fault was injected into a call at its entry.
pub(super) enum CallInjection {
    /// The call is skipped, and returns this result.
    Skipped(CallExit),
    /// The call runs, and needs this action when it returns.
    Altered(ExitAction),
}

/// What must be done to complete an injected fault when its call returns.
pub(super) enum ExitAction {
    /// Restore the argument at `index`, and the `(address, length)` of a shortened `iovec`.
    Restore { index: usize, argument: u64, iovec_len: Option<(u64, u64)> },
    /// Flip one bit of the data that was read into this buffer.
    Corrupt(UserBuffer, FaultForm),
    /// Replace the call's return value.
    SetResult(i64),
}

/// The fault that a call must have.
pub(super) struct SelectedFault {
    pub(super) kind: FaultKind,
    pub(super) form: FaultForm,
    /// How many bytes the call transfers, if the fault makes it short.
    pub(super) short_len: u64,
}

impl SyscallRecorder {
    /// Lists `call` as a fault site, or injects the fault if this is the selected call.
    pub(super) fn inject(
        &mut self,
        tracee: Tracee,
        name: &'static str,
        call: Call,
        arguments: [u64; 6],
    ) -> Result<Option<CallInjection>> {
        let Some(fault) = self.select_fault(tracee, name, call)? else {
            return Ok(None);
        };
        let Some(registers) = if_exists(tracee.0.registers())? else { return Ok(None) };
        let entering = CallExit { tracee, call: name, registers };
        Ok(if_exists(alter_call(entering, fault, call, arguments))?)
    }

    /// Lists `call` as a fault site, or logs and returns its fault if this is the selected call.
    pub(super) fn select_fault(
        &mut self,
        tracee: Tracee,
        name: &'static str,
        call: Call,
    ) -> Result<Option<SelectedFault>> {
        let is_allocation = matches!(call, Call::Brk(_) | Call::MapMemory);
        // An anonymous `mmap` shares its entry in the table with the mapping of a file.
        let name = if is_allocation { "allocate" } else { name };
        if let RecorderFaultMode::Inject(fault) = &self.mode {
            let is_disk_full = self.injector.trigger.is_disk_full(fault);
            if fault.selector.call != name && !is_allocation && !is_disk_full {
                return Ok(None);
            }
        }
        if self.flags.disarmed.load(Ordering::SeqCst) {
            return Ok(None);
        }
        let Some(candidate) = self.fault_candidate(tracee, call)? else { return Ok(None) };
        let Some(registers) = if_exists(tracee.0.registers())? else { return Ok(None) };
        // Skip allocations by a shell or the loader. They say nothing about the user's program, and
        // a shell that is out of memory can loop forever.
        if is_allocation && self.origins.is_launching(tracee, registers.instruction)? {
            return Ok(None);
        }
        let path = candidate.path.as_ref().map(|path| self.injector.with_shape(path));
        let (process, point) = (self.origins.process_name(tracee)?, self.log.now());
        let (kinds, transfer) = (candidate.kinds, candidate.transfer);
        let site = FaultSite { process, call: name, path, kinds, transfer, callers: 0, point };
        let RecorderFaultMode::Inject(fault) = &self.mode else {
            if self.injector.fault_sites.len() == MAX_FAULT_SITES {
                return Err(RecordError::Limit("2,000,000 calls that can fail"));
            }
            // The line at which an interpreter runs out of memory differs from run to run.
            let callers = match is_allocation {
                true => self.origins.stack(tracee, registers)?.hash(),
                false => self.origins.site_hash(tracee, registers)?,
            };
            self.injector.fault_sites.push(FaultSite { callers, ..site });
            return Ok(None);
        };
        let Some(action) = self.injector.trigger.action(fault, &site) else { return Ok(None) };
        let (kind, short_len) = match action {
            FaultAction::Apply => (fault.kind, candidate.short_len),
            FaultAction::CutWrite(len) => (FaultKind::ShortWrite, len),
        };
        let (form, effect) = (fault.form, action.effect(fault));
        let entering = CallExit { tracee, call: name, registers };
        if self.injector.trigger.should_log(fault) {
            tracing::debug!(fault = kind.name(), call = name, path = ?candidate.path, "injecting");
            self.log_call(entering, Change::Fault { path: candidate.path, effect })?;
        }
        Ok(Some(SelectedFault { kind, form, short_len }))
    }
}

/// The error number that `kind` makes a call return, or 0 if it is not an error.
pub(super) fn errno(kind: FaultKind) -> i32 {
    match kind {
        FaultKind::Eio => libc::EIO,
        FaultKind::Enospc => libc::ENOSPC,
        FaultKind::Edquot => libc::EDQUOT,
        FaultKind::Eacces => libc::EACCES,
        FaultKind::Eintr => libc::EINTR,
        FaultKind::Enomem => libc::ENOMEM,
        _ => 0,
    }
}

/// Alters the call that the tracee is entering, so that it has the selected fault.
fn alter_call(
    entering: CallExit,
    SelectedFault { kind, form, short_len }: SelectedFault,
    call: Call,
    arguments: [u64; 6],
) -> io::Result<CallInjection> {
    let (tracee, result) = (entering.tracee, -i64::from(errno(kind)));
    let mut iovec_len = None;
    let (index, changed) = match (kind, call) {
        // Linux closes the descriptor even when `close` reports an error.
        (_, Call::Close(_)) => {
            return Ok(CallInjection::Altered(ExitAction::SetResult(result)));
        }
        (FaultKind::CorruptRead, Call::Read { into, .. }) => {
            return Ok(CallInjection::Altered(ExitAction::Corrupt(into, form)));
        }
        // `brk` fails by returning the old break, which is also its answer for the address 0.
        (_, Call::Brk(_)) => (0, 0),
        (FaultKind::ShortRead | FaultKind::ShortWrite, Call::Copy { from, .. }) => {
            (from.len_argument, short_len)
        }
        (
            FaultKind::ShortRead | FaultKind::ShortWrite,
            Call::Read { into: source, .. } | Call::Write { source, .. },
        ) => {
            if let UserBuffer::Iovec { pointer, .. } = source {
                let (index, [_, len], before) = iovec_at(tracee, source, short_len - 1)?;
                let length_field = pointer + 16 * index + 8;
                tracee.0.write_word(length_field, short_len - before)?;
                iovec_len = Some((length_field, len));
                (2, index + 1)
            } else {
                (2, short_len)
            }
        }
        _ => {
            tracee.0.skip_call(result)?;
            return Ok(CallInjection::Skipped(entering.with_result(result)));
        }
    };
    tracee.0.set_argument(index, changed)?;
    let restore = ExitAction::Restore { index, argument: arguments[index], iovec_len };
    Ok(CallInjection::Altered(restore))
}

/// The `iovec` of `source` that holds byte `at`: its index, its value, and the bytes before it.
fn iovec_at(tracee: Tracee, source: UserBuffer, at: u64) -> io::Result<(u64, [u64; 2], u64)> {
    let mut before = 0;
    for (index, [address, len]) in (0..).zip(tracee.segments(source)?) {
        if at - before < len {
            return Ok((index, [address, len], before));
        }
        before += len;
    }
    Err(io::Error::from_raw_os_error(libc::EFAULT))
}

impl ExitAction {
    pub(super) fn apply(self, exit: CallExit) -> io::Result<()> {
        let tid = exit.tracee.0;
        match self {
            Self::Restore { index, argument, iovec_len } => {
                if let Some((address, len)) = iovec_len {
                    tid.write_word(address, len)?;
                }
                tid.restore_argument(index, argument)
            }
            Self::SetResult(result) => tid.set_result(result),
            Self::Corrupt(..) if exit.registers.result <= 0 => Ok(()),
            Self::Corrupt(source, form) => {
                let bit = form.flipped_bit(&exit.tracee.read_buffer(source, exit.value())?);
                let (_, [address, _], before) = iovec_at(exit.tracee, source, bit.offset)?;
                let address = address + bit.offset - before;
                let [word] = exit.tracee.read_words(address & !7)?;
                tid.write_word(address & !7, word ^ u64::from(bit.mask()) << (8 * (address & 7)))
            }
        }
    }
}
