//! The watched mappings of one process, and which of their pages are write-protected.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use brownout_model::{ByteSpan, Inode};
use brownout_sys::ptrace::{RemoteThread, SignalAction, Tid};
use rangemap::RangeSet;

use super::calls::{self, CallEffect};
use crate::RecordError;
use crate::error::Result;
use crate::tracee::Tracee;

/// Each filter slows every system call of the process a little, and none can be removed.
const MAX_FILTERS: u32 = 64;

/// A writable shared mapping of a file of the data directory.
#[derive(Clone, Copy)]
pub(super) struct WatchedMapping {
    pub(super) addresses: ByteSpan,
    pub(super) inode: Inode,
    /// The file offset of the first address.
    pub(super) offset: u64,
}

impl WatchedMapping {
    /// The range of the file that is mapped at `addresses`, which lie within the mapping.
    pub(super) fn file_span(self, addresses: ByteSpan) -> ByteSpan {
        ByteSpan::at(self.offset + addresses.start - self.addresses.start, addresses.len())
    }
}

/// The state of the watch in one address space.
#[derive(Clone, Default)]
pub(super) struct WatchedProcess {
    mappings: Vec<WatchedMapping>,
    /// The addresses that a seccomp filter of the process covers.
    pub(super) filtered: RangeSet<u64>,
    filter_count: u32,
    pub(super) protected: RangeSet<u64>,
    /// The pages that hold a robust mutex, and so are never protected.
    pub(super) lock_pages: RangeSet<u64>,
    /// The calls during which nothing may be protected, by task.
    pub(super) running_calls: HashMap<Tid, CallEffect>,
    /// The address of a system call instruction.
    pub(super) syscall_at: u64,
    /// The program's action for SIGSEGV, unless it is the default.
    segv_action: Option<SignalAction>,
    has_read_handler: bool,
    pub(super) is_handler_stale: bool,
    pub(super) is_map_stale: bool,
    /// Whether the log is known to have all the earlier stores of the process.
    pub(super) is_logged: bool,
    /// Whether the process does something that protection could break, or cannot be protected.
    pub(super) is_abandoned: bool,
}

/// Whether the process of `tracee` handles or ignores `signal`.
pub(super) fn has_action(tracee: Tracee, signal: i32) -> io::Result<bool> {
    let masks = tracee.status_numbers([b"SigCgt:\t", b"SigIgn:\t"], 16)?;
    Ok(masks.iter().flatten().any(|mask| mask & 1 << (signal - 1) != 0))
}

/// Whether `tracee` has more seccomp filters than ours, the session's and the `added` ones. A
/// filter of its own might kill it for the calls that we make in it.
fn has_own_filter(tracee: Tracee, added: u64) -> io::Result<bool> {
    let count = |tracee: Tracee| tracee.status_numbers([b"Seccomp_filters:\t"], 10);
    let ([ours], [its]) = (count(Tracee(Tid(std::process::id().cast_signed())))?, count(tracee)?);
    Ok(ours.zip(its).is_some_and(|(ours, its)| its > ours + 1 + added))
}

impl WatchedProcess {
    /// The state of a child that the process has just forked, unless the two share their memory.
    pub(super) fn forked(&self) -> Option<Self> {
        let shares_memory =
            self.running_calls.values().any(|call| *call == CallEffect::LendsMemory);
        let (protected, running_calls) = Default::default();
        (!shares_memory).then(|| Self {
            protected,
            running_calls,
            is_map_stale: true,
            ..self.clone()
        })
    }

    pub(super) fn mapping_at(&self, address: u64) -> Option<WatchedMapping> {
        self.mappings.iter().find(|mapping| mapping.addresses.contains(address)).copied()
    }

    pub(super) fn overlaps(&self, addresses: ByteSpan) -> bool {
        self.mappings.iter().any(|mapping| mapping.addresses.overlap(addresses).is_some())
    }

    pub(super) fn is_protected(&self) -> bool {
        !self.protected.is_empty()
    }

    /// The pages that are protected while every store is watched.
    fn watched_pages(&self) -> RangeSet<u64> {
        let mut pages = RangeSet::new();
        if !self.is_abandoned && self.running_calls.is_empty() {
            for mapping in &self.mappings {
                pages.extend(self.lock_pages.gaps(&mapping.addresses.range()));
            }
        }
        pages
    }

    pub(super) fn can_protect_more(&self) -> bool {
        let is_idle = !self.is_abandoned && self.running_calls.is_empty();
        is_idle && (self.is_map_stale || self.watched_pages() != self.protected)
    }

    pub(super) fn lacks_filter(&self) -> bool {
        self.mappings.iter().any(|mapping| !self.is_filtered(mapping))
    }

    fn is_filtered(&self, mapping: &WatchedMapping) -> bool {
        self.filtered.gaps(&mapping.addresses.range()).next().is_none()
    }

    /// Reads the process's mappings again. `inodes` has the data files by their file key.
    pub(super) fn scan(&mut self, tracee: Tracee, inodes: &HashMap<String, Inode>) -> Result<()> {
        let all = tracee.mappings()?;
        // A task that is exiting has an empty map, although its process may go on.
        if all.is_empty() {
            return Ok(());
        }
        self.mappings.clear();
        for mapping in all.into_iter().filter(|mapping| mapping.shared && !mapping.executable) {
            let (addresses, offset) = (mapping.addresses, mapping.offset);
            let Some(&inode) = inodes.get(&mapping.file_key) else { continue };
            if !mapping.writable && !self.protected.contains(&addresses.start) {
                continue;
            }
            match self.mappings.last_mut() {
                // Protecting a part of a mapping splits it in the kernel's list.
                Some(last)
                    if (last.inode, last.addresses.end) == (inode, addresses.start)
                        && last.file_span(last.addresses).end == offset =>
                {
                    last.addresses.end = addresses.end;
                }
                _ => self.mappings.push(WatchedMapping { addresses, inode, offset }),
            }
        }
        let is_mapped = |pages: &&Range<u64>| self.overlaps((*pages).clone().into());
        self.lock_pages = self.lock_pages.iter().filter(is_mapped).cloned().collect();
        self.is_map_stale = false;
        Ok(())
    }

    /// Adds a seccomp filter for each mapping that has none, and counts them in `total`.
    pub(super) fn add_filters(
        &mut self,
        tracee: Tracee,
        remote: &mut RemoteThread,
        total: &mut u64,
    ) -> Result<()> {
        for mapping in self.mappings.clone() {
            if self.is_filtered(&mapping) {
                continue;
            }
            // The rules that do not depend on an address are needed only once.
            let rules = if self.filter_count == 0 { calls::seccomp_rules() } else { Vec::new() };
            if self.filter_count == MAX_FILTERS
                || has_own_filter(tracee, *total)?
                || !remote.add_filter(&rules, &mapping.addresses.range())?
            {
                tracing::debug!(tid = %tracee.0, "cannot add a filter, so stores are not watched");
                self.is_abandoned = true;
                break;
            }
            self.filtered.insert(mapping.addresses.range());
            self.filter_count += 1;
            *total += 1;
        }
        Ok(())
    }

    /// Remembers the program's action for SIGSEGV, if it may have changed.
    pub(super) fn read_handler(&mut self, tracee: Tracee, remote: &mut RemoteThread) -> Result<()> {
        if self.is_abandoned || (self.has_read_handler && !self.is_handler_stale) {
            return Ok(());
        }
        self.segv_action = None;
        if has_action(tracee, libc::SIGSEGV)? {
            self.segv_action = remote.swap_action(libc::SIGSEGV, None)?;
            self.is_abandoned |= self.segv_action.is_none();
        }
        (self.has_read_handler, self.is_handler_stale) = (true, false);
        Ok(())
    }

    /// Notes that the program receives a SIGSEGV of its own.
    pub(super) fn deliver_segv(&mut self) {
        self.segv_action.take_if(|action| action.is_one_shot());
    }

    /// Undoes what the kernel did to the signal state of `tracee`, if our protection made it fault
    /// while SIGSEGV was blocked or ignored.
    pub(super) fn restore_handler(&self, tracee: Tracee, remote: &mut RemoteThread) -> Result<()> {
        // The old mask is lost. A thread that blocks SIGSEGV nearly always blocks every signal.
        let mut was_blocked = remote.is_blocked(libc::SIGBUS);
        if let Some(action) = self.segv_action {
            let is_setting =
                self.running_calls.values().any(|call| *call == CallEffect::SetsSegvAction);
            if is_setting || self.is_handler_stale || has_action(tracee, libc::SIGSEGV)? {
                return Ok(());
            }
            remote.swap_action(libc::SIGSEGV, Some(action))?;
            // With several threads, it may be another one whose fault removed the handler.
            was_blocked |=
                !action.ignores() && tracee.status_numbers([b"Threads:\t"], 10)? == [Some(1)];
        }
        if was_blocked {
            remote.block(libc::SIGSEGV);
        }
        Ok(())
    }

    pub(super) fn protect_all(&mut self, remote: &mut RemoteThread) -> Result<()> {
        for pages in self.watched_pages() {
            for gap in self.protected.gaps(&pages).collect::<Vec<_>>() {
                if remote.set_writable(&gap, false)? {
                    self.protected.insert(gap);
                } else {
                    // The mapping is sealed, or the call protected only a part of its range.
                    remote.set_writable(&gap, true)?;
                    self.is_abandoned = true;
                }
            }
        }
        if self.is_abandoned { self.unprotect_all(remote) } else { Ok(()) }
    }

    /// Makes `pages` writable. If the kernel cannot split the mapping, the watch is abandoned.
    pub(super) fn unprotect(&mut self, remote: &mut RemoteThread, pages: ByteSpan) -> Result<()> {
        if remote.set_writable(&pages.range(), true)? {
            self.protected.remove(pages.range());
            return Ok(());
        }
        self.is_abandoned = true;
        self.unprotect_all(remote)
    }

    pub(super) fn unprotect_all(&mut self, remote: &mut RemoteThread) -> Result<()> {
        self.is_logged = false;
        for pages in self.protected.clone() {
            if !remote.set_writable(&pages, true)? {
                return Err(RecordError::MappingStaysProtected);
            }
            self.protected.remove(pages);
        }
        Ok(())
    }
}
