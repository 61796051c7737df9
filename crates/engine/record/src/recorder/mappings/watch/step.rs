//! Handles a fault on a write-protected page: runs the store on its own, and logs what it changed.

use std::os::unix::fs::FileExt;

use brownout_model::{Atomicity, ByteSpan, Inode};
use brownout_sys::page_bytes;
use brownout_sys::ptrace::{Registers, RemoteThread, StoreInstruction, StringStore, Tid};

use super::budget::StoreAllowance;
use super::control;
use super::process::{WatchedMapping, WatchedProcess, has_action};
use crate::error::Result;
use crate::op_log::CallOrigin;
use crate::recorder::SyscallRecorder;
use crate::tracee::{Tracee, if_exists};

/// The size of the widest ordinary store.
const MAX_STORE_BYTES: u64 = 64;
/// The most that a string instruction stores for each fault.
const MAX_STRING_BYTES: u64 = 1 << 20;
/// The length of the longest instruction.
const MAX_INSTRUCTION_BYTES: u64 = 15;
/// A busy call site gets one page for each fault at first, and one more for every so many faults.
const FAULTS_PER_EXTRA_PAGE: u32 = 4;
/// Comparing this many bytes of a file takes about as long as handling a fault.
const COMPARED_BYTES_PER_FAULT: u64 = 1 << 20;
/// How often a range is read before we conclude that another process keeps changing it.
const MAX_READS: u32 = 4;
/// The offset of `list_op_pending` in `struct robust_list_head`.
const PENDING_MUTEX_OFFSET: u64 = 16;

/// A store that has faulted on a protected page.
#[derive(Clone, Copy)]
struct FaultedStore {
    tracee: Tracee,
    registers: Registers,
    address: u64,
    mapping: WatchedMapping,
}

impl FaultedStore {
    /// The whole pages of the mapping that hold `addresses`, and the faulting page.
    fn pages(self, addresses: ByteSpan) -> ByteSpan {
        let (page, all) = (page_bytes(), self.mapping.addresses);
        let start = addresses.start.clamp(all.start, self.address);
        let end = addresses.end.clamp(self.address + 1, all.end);
        ByteSpan { start: start - start % page, end: end.next_multiple_of(page) }
    }

    /// The addresses that an ordinary store can have changed.
    fn reach(self) -> ByteSpan {
        let start =
            self.address.saturating_sub(MAX_STORE_BYTES - 1).max(self.mapping.addresses.start);
        ByteSpan { start, end: self.address + MAX_STORE_BYTES }
    }

    /// Whether the thread is locking or unlocking a robust mutex.
    fn is_in_robust_mutex(self) -> Result<bool> {
        let head = match self.tracee.0.robust_list() {
            // A container may forbid the call. The thread then has no robust list either.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => 0,
            head => head?,
        };
        Ok(head != 0 && self.tracee.read_word(head + PENDING_MUTEX_OFFSET)?.unwrap_or(0) != 0)
    }
}

impl SyscallRecorder {
    /// Handles a SIGSEGV of `tid`, and returns whether the protection caused it.
    pub(in crate::recorder) fn handle_segv(&mut self, tid: Tid) -> Result<bool> {
        if self.watch.process(tid)?.is_none() {
            return Ok(false);
        }
        let leader = self.watch.leader(tid)?;
        let Some(mut process) = self.watch.processes.remove(&leader) else { return Ok(false) };
        let is_ours = self.handle_fault(Tracee(tid), &mut process);
        if matches!(is_ours, Ok(false)) {
            process.deliver_segv();
        }
        self.log.trace.has_unordered_stores |= process.is_abandoned;
        self.watch.processes.insert(leader, process);
        is_ours
    }

    fn handle_fault(&mut self, tracee: Tracee, process: &mut WatchedProcess) -> Result<bool> {
        let address = if_exists(tracee.0.forbidden_address())?.flatten();
        let Some(address) = address.filter(|address| process.filtered.contains(address)) else {
            return Ok(false);
        };
        let Some(registers) = if_exists(tracee.0.registers())? else { return Ok(false) };
        // The program has jumped into the mapping, which is not executable.
        if ByteSpan::at(registers.instruction, MAX_INSTRUCTION_BYTES).contains(address) {
            return Ok(false);
        }
        let mapping = process.mapping_at(address).filter(|_| process.protected.contains(&address));
        // The protection may have been removed while the thread waited for us. It then tries again.
        if mapping.is_none() && !tracee.mapping_at(address)?.is_some_and(|now| now.writable) {
            return Ok(false);
        }
        control(tracee.0, process.syscall_at, |remote| {
            process.restore_handler(tracee, remote)?;
            let Some(mapping) = mapping else { return Ok(()) };
            self.handle_store(FaultedStore { tracee, registers, address, mapping }, process, remote)
        })?;
        Ok(true)
    }

    /// Runs and logs `store`, or else unprotects its page so that it succeeds when resumed.
    fn handle_store(
        &mut self,
        store: FaultedStore,
        process: &mut WatchedProcess,
        remote: &mut RemoteThread,
    ) -> Result<()> {
        let stack = self.origins.native_stack(store.tracee, store.registers)?;
        // Compiled code that is in no file has no stack.
        let site = if stack.is_empty() { store.registers.instruction } else { stack.hash() };
        let allowance = match self.is_stopped() || process.is_abandoned {
            true => StoreAllowance::IntervalSpent,
            false => self.watch.budget.charge_fault(site),
        };
        let mut page_count = 1;
        match allowance {
            StoreAllowance::IntervalSpent => {
                self.log.trace.has_unordered_stores = true;
                return process.unprotect_all(remote);
            }
            _ if store.is_in_robust_mutex()? => {
                process.lock_pages.insert(store.pages(ByteSpan::at(store.address, 1)).range());
            }
            StoreAllowance::SiteSpent(faults) => {
                page_count += faults / FAULTS_PER_EXTRA_PAGE;
                // A breakpoint would remove the program's handler for a blocked SIGTRAP.
                if !remote.is_blocked(libc::SIGTRAP) || !has_action(store.tracee, libc::SIGTRAP)? {
                    let mut frames = vec![store.registers.instruction];
                    frames.extend(self.origins.return_addresses(store.tracee, &stack)?);
                    self.watch.busy_loops.await_end(store.tracee.0, site, &frames)?;
                }
            }
            StoreAllowance::Watch => {
                self.watch.busy_loops.leave(store.tracee.0)?;
                self.writer_tasks.insert(store.tracee.0);
                let stack =
                    self.origins.with_runtime_frames(store.tracee, store.registers, stack)?;
                let origin = self.origins.intern(store.tracee, "store", stack)?;
                if self.run_store(store, origin, process, remote)? {
                    return Ok(());
                }
            }
        }
        self.log.trace.has_unordered_stores = true;
        process.is_logged = false;
        let len = u64::from(page_count - 1) * page_bytes() + 1;
        process.unprotect(remote, store.pages(ByteSpan::at(store.address, len)))
    }

    /// Runs `store` on its own, and logs it. Returns false if the instruction cannot be run so.
    fn run_store(
        &mut self,
        store: FaultedStore,
        origin: CallOrigin,
        process: &mut WatchedProcess,
        remote: &mut RemoteThread,
    ) -> Result<bool> {
        let inode = store.mapping.inode;
        let Some(mapped) = self.mapped.files.get(&inode) else { return Ok(false) };
        let unknown_origin = mapped.origin;
        let string = match if_exists(remote.store_instruction())? {
            None | Some(StoreInstruction::Exclusive) => return Ok(false),
            Some(StoreInstruction::String(string)) => {
                Some(string).filter(|string| store.mapping.addresses.contains(string.start))
            }
            Some(StoreInstruction::Single) => None,
        };
        let reach = match string {
            Some(StringStore { start, len, .. }) => ByteSpan::at(start, len.min(MAX_STRING_BYTES)),
            None => store.reach(),
        };
        let pages = store.pages(reach);
        let span = store.mapping.file_span(pages);

        // Whatever was stored unwatched came before this store, so it must be logged first.
        process.protect_all(remote)?;
        if !process.is_logged {
            let compared = self.log_stores_to(|_| true)?;
            self.watch.budget.charge((compared / COMPARED_BYTES_PER_FAULT) as u32);
            process.is_logged = true;
        }
        if let Some((offset, bytes)) = self.changed_bytes(inode, span)? {
            self.log.trace.has_unordered_stores = true;
            self.log.write(inode, offset, &bytes, unknown_origin)?;
        }

        process.unprotect(remote, pages)?;
        let has_run = match string {
            Some(string) => {
                remote.run_string(string, pages.end - string.start)? || remote.step()?
            }
            None => remote.step()?,
        };
        if !has_run {
            return Ok(false);
        }
        // The other threads are running. Once the pages are protected, they cannot change them.
        process.protect_all(remote)?;
        let Some((offset, bytes)) = self.changed_bytes(inode, span)? else { return Ok(true) };
        let changed = ByteSpan::at(offset, bytes.len() as u64);
        if store.mapping.file_span(reach).overlap(changed) != Some(changed) {
            // Another thread stored to the pages while they were writable.
            self.log.trace.has_unordered_stores = true;
            self.log.write(inode, offset, &bytes, unknown_origin)?;
            return Ok(true);
        }
        // A string instruction can be interrupted anywhere. Its first element is logged apart, so
        // that some state shows it begun and unfinished.
        let first_len = string.map_or(bytes.len(), |string| string.element_len as usize);
        let (first, rest) = bytes.split_at(first_len.min(bytes.len()));
        self.log.write(inode, offset, first, origin)?.atomicity = Atomicity::Store;
        if !rest.is_empty() {
            self.log.trace.has_unordered_stores |= rest.len() > first_len;
            self.log.write(inode, offset + first.len() as u64, rest, origin)?.atomicity =
                Atomicity::Store;
        }
        Ok(true)
    }

    /// The offset and the bytes, from the first to the last in `span` of a mapped file that differ
    /// from the log.
    fn changed_bytes(&mut self, inode: Inode, span: ByteSpan) -> Result<Option<(u64, Vec<u8>)>> {
        let (Some(mapped), Some(content)) =
            (self.mapped.files.get(&inode), self.log.tree.content(inode))
        else {
            return Ok(None);
        };
        let Some(span) = span.overlap(ByteSpan::at(0, content.size())) else { return Ok(None) };
        let logged = content.read(span);
        let mut previous = logged.clone();
        // A read that races with a store can give a mixture that the file never held. So bytes
        // count only once two reads agree.
        for _ in 0..MAX_READS {
            let mut bytes = vec![0; logged.len()];
            let len = mapped.file.read_at(&mut bytes, span.start)?;
            bytes[len..].copy_from_slice(&logged[len..]);
            if bytes == logged {
                return Ok(None);
            }
            if bytes == previous {
                let differs = |(new, old): (&u8, &u8)| new != old;
                let first = bytes.iter().zip(&logged).position(differs).unwrap_or(0);
                let last = bytes.iter().zip(&logged).rposition(differs).unwrap_or(first);
                return Ok(Some((span.start + first as u64, bytes[first..=last].to_vec())));
            }
            previous = bytes;
        }
        self.log.trace.has_unordered_stores = true;
        Ok(None)
    }
}
