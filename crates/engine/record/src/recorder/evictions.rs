//! Gives a restarted recovery the disk's contents wherever it bypasses the page cache.
//!
//! The recovery starts with the pages of a failed sync in its files. It evicts them with
//! `POSIX_FADV_DONTNEED` or `MADV_PAGEOUT`, and a read with `O_DIRECT` counts as an eviction too.
//! Before the next use of that file, the recorder writes the disk's bytes over the evicted pages
//! and logs a [`Change::Evict`]. Until then, the trace shows only that a power cut can lose them.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_model::{
    ByteSpan, Change, CrashPoint, DroppedPages, Inode, PAGE_BYTES, RecorderFaultMode,
};
use brownout_sys::page_bytes;
use rangemap::RangeSet;

use super::SyscallRecorder;
use crate::error::Result;
use crate::stacks::RawStack;
use crate::syscalls::{Call, ReflinkSource, decode_iocb, decode_read_iocb};
use crate::tracee::{MemoryMapping, Tracee, if_exists};

/// The bit of an entry of `/proc/TID/pagemap` that says that the page is in the page table.
const PAGEMAP_PRESENT: u64 = 1 << 63;

/// The dropped pages of one file that the recovery has not written again.
struct DroppedFile {
    pages: DroppedPages,
    /// The pages that are still in the page cache.
    cached: RangeSet<u64>,
    /// The pages that have been evicted, but whose cached bytes are still in the real file.
    evicted: RangeSet<u64>,
}

/// The files that have dropped pages.
pub(super) struct DroppedFiles {
    files: HashMap<Inode, DroppedFile>,
    /// The writes before this point have been taken out of the dropped pages.
    scanned: CrashPoint,
}

/// One process's mapping of a file that has dropped pages.
struct DroppedMapping {
    tracee: Tracee,
    mapping: MemoryMapping,
    inode: Inode,
    path: PathBuf,
}

impl DroppedFiles {
    pub(super) fn new(mode: &RecorderFaultMode) -> Self {
        let mut files = HashMap::new();
        if let RecorderFaultMode::FollowEvictions(dropped) = mode {
            for pages in dropped.iter().cloned() {
                let cached = pages.spans.iter().map(|span| span.range()).collect();
                files.insert(pages.inode, DroppedFile { pages, cached, evicted: RangeSet::new() });
            }
        }
        Self { files, scanned: CrashPoint(0) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// The parts of `span` of `inode` that are dropped, and still cached.
    fn cached_in(&self, inode: Inode, span: ByteSpan) -> Vec<ByteSpan> {
        let Some(file) = self.files.get(&inode).filter(|_| !span.is_empty()) else {
            return Vec::new();
        };
        let ranges = file.cached.overlapping(span.range());
        ranges.filter_map(|range| span.overlap(range.clone().into())).collect()
    }

    fn evict(&mut self, inode: Inode, span: ByteSpan) {
        for part in self.cached_in(inode, span) {
            if let Some(file) = self.files.get_mut(&inode) {
                file.cached.remove(part.range());
                file.evicted.insert(part.range());
            }
        }
    }

    /// Forgets the pages that `change` makes dirty again, or removes.
    fn forget_changed(&mut self, change: &Change) {
        let span = match change {
            Change::Write { offset, data, .. } if !data.is_empty() => {
                ByteSpan::at(*offset, data.len() as u64).widened(PAGE_BYTES)
            }
            Change::Zero { span, .. } => span.widened(PAGE_BYTES),
            Change::Resize { size, .. } => ByteSpan { start: *size, ..ByteSpan::ALL },
            Change::Shift { shift, .. } => ByteSpan { start: shift.span().start, ..ByteSpan::ALL },
            _ => return,
        };
        if let Some(file) = change.inode().and_then(|inode| self.files.get_mut(&inode))
            && !span.is_empty()
        {
            file.cached.remove(span.range());
            file.evicted.remove(span.range());
        }
    }
}

/// The pages that `POSIX_FADV_DONTNEED` of `span` evicts from a file of `size` bytes. The kernel
/// keeps a partly covered page, unless the range ends exactly where the file does.
fn advised_pages(span: ByteSpan, size: u64) -> Option<ByteSpan> {
    let end = if span.end == size { size } else { span.end / PAGE_BYTES * PAGE_BYTES };
    let start = span.start.checked_next_multiple_of(PAGE_BYTES)?;
    (start < end).then_some(ByteSpan { start, end })
}

/// Opens the file at `path` for writing, even if its mode forbids that.
fn open_for_writing(path: &Path, metadata: &Metadata) -> io::Result<File> {
    let open = || File::options().write(true).open(path);
    match open() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let writable = Permissions::from_mode(metadata.permissions().mode() | libc::S_IWUSR);
            fs::set_permissions(path, writable)?;
            let file = open();
            fs::set_permissions(path, metadata.permissions()).and(file)
        }
        file => file,
    }
}

impl SyscallRecorder {
    /// Applies what `call` does to the dropped pages, before it runs.
    pub(super) fn follow_evictions(&mut self, tracee: Tracee, call: Call) -> Result<()> {
        if self.dropped.is_empty() {
            return Ok(());
        }
        match call {
            Call::Fadvise { fd, dropped: Some(span) } => self.advise_eviction(tracee, fd, span),
            Call::Madvise { paged_out: Some(addresses) } => self.page_out(tracee, addresses),
            Call::IoSubmit { count, list, .. } => {
                for (_, iocb) in tracee.iocbs(list, count)? {
                    if let Some(request) = decode_read_iocb(iocb).or(decode_iocb(iocb)) {
                        self.follow_evictions(tracee, request)?;
                    }
                }
                Ok(())
            }
            Call::Read { fd, .. } => self.before_read(tracee, call, fd),
            Call::Copy { fd, from, .. } => {
                self.before_read(tracee, call, from.fd)?;
                self.before_use(tracee, fd)
            }
            Call::Write { fd, .. }
            | Call::MapShared { fd, .. }
            | Call::MapPrivate(fd)
            | Call::Reflink(_, ReflinkSource::Fd(fd)) => self.before_use(tracee, fd),
            _ => Ok(()),
        }
    }

    /// The file that `fd` refers to, if it had dropped pages at the restart.
    fn dropped_file(&self, tracee: Tracee, fd: i32) -> io::Result<Option<(Inode, Metadata)>> {
        let Some(file) = tracee.stat_fd(fd)? else { return Ok(None) };
        let inode = self.log.inode(&file).filter(|inode| self.dropped.files.contains_key(inode));
        Ok(inode.map(|inode| (inode, file)))
    }

    fn before_read(&mut self, tracee: Tracee, call: Call, fd: i32) -> Result<()> {
        let Some((inode, file)) = self.dropped_file(tracee, fd)? else { return Ok(()) };
        if self.fd_info(tracee, fd)?.is_some_and(|info| info.flags & libc::O_DIRECT != 0)
            && let Some(span) = self.read_span(tracee, call, &file)?
            && !span.is_empty()
        {
            self.dropped.evict(inode, span.widened(PAGE_BYTES));
        }
        self.replace_evicted(tracee, inode, &tracee.fd_path(fd))
    }

    fn before_use(&mut self, tracee: Tracee, fd: i32) -> Result<()> {
        match self.dropped_file(tracee, fd)? {
            Some((inode, _)) => self.replace_evicted(tracee, inode, &tracee.fd_path(fd)),
            None => Ok(()),
        }
    }

    /// Follows `POSIX_FADV_DONTNEED`, which skips the pages that are in a process's page table.
    fn advise_eviction(&mut self, tracee: Tracee, fd: i32, span: ByteSpan) -> Result<()> {
        let Some((inode, file)) = self.dropped_file(tracee, fd)? else { return Ok(()) };
        let Some(span) = advised_pages(span, file.len()) else { return Ok(()) };
        if self.dropped.cached_in(inode, span).is_empty() {
            return Ok(());
        }
        let (mut leaders, mut kept, mut is_mapped) = (HashSet::new(), RangeSet::new(), false);
        for &tid in &self.tasks {
            if !leaders.insert(Tracee(tid).leader()?) {
                continue;
            }
            for mapped in self.dropped_mappings(Tracee(tid))? {
                if mapped.inode == inode {
                    is_mapped = true;
                    let present = self.present_pages(&mapped, mapped.mapping.addresses)?;
                    kept.extend(present.into_iter().map(ByteSpan::range));
                }
            }
        }
        for unmapped in kept.gaps(&span.range()) {
            self.dropped.evict(inode, unmapped.into());
        }
        // The next use of a mapping makes no system call.
        if is_mapped { self.replace_evicted(tracee, inode, &tracee.fd_path(fd)) } else { Ok(()) }
    }

    /// Follows `MADV_PAGEOUT`, which evicts only the pages that are in the caller's page table.
    fn page_out(&mut self, tracee: Tracee, addresses: ByteSpan) -> Result<()> {
        for mapped in self.dropped_mappings(tracee)? {
            for page in self.present_pages(&mapped, addresses.widened(page_bytes()))? {
                self.dropped.evict(mapped.inode, page);
            }
            self.replace_evicted(tracee, mapped.inode, &mapped.path)?;
        }
        Ok(())
    }

    /// The mappings of `tracee` whose files had dropped pages at the restart.
    fn dropped_mappings(&self, tracee: Tracee) -> io::Result<Vec<DroppedMapping>> {
        let mut found = Vec::new();
        for mapping in tracee.mappings()? {
            if let Some((file, path)) = tracee.mapped_file(&mapping)?
                && let Some(inode) = self.log.inode(&file)
                && self.dropped.files.contains_key(&inode)
            {
                found.push(DroppedMapping { tracee, mapping, inode, path });
            }
        }
        Ok(found)
    }

    /// The cached, dropped pages that `mapped` has in its page table at `addresses`, as file ranges.
    fn present_pages(
        &self,
        mapped: &DroppedMapping,
        addresses: ByteSpan,
    ) -> io::Result<Vec<ByteSpan>> {
        let DroppedMapping { tracee, mapping, inode, .. } = mapped;
        let mut present = Vec::new();
        let pagemap = if_exists(File::open(tracee.proc_path("pagemap")))?;
        let (Some(part), Some(pagemap)) = (mapping.addresses.overlap(addresses), pagemap) else {
            return Ok(present);
        };
        let span = ByteSpan::at(mapping.offset + part.start - mapping.addresses.start, part.len());
        for cached in self.dropped.cached_in(*inode, span) {
            for page in cached.chunks(PAGE_BYTES) {
                let (address, mut entry) = (part.start + (page.start - span.start), [0; 8]);
                // The page map of a process that has exited is empty.
                let len = pagemap.read_at(&mut entry, address / page_bytes() * 8)?;
                if len == entry.len() && u64::from_ne_bytes(entry) & PAGEMAP_PRESENT != 0 {
                    present.push(page);
                }
            }
        }
        Ok(present)
    }

    /// Writes the disk's bytes over the evicted pages of `inode`, which is the file at `path`.
    fn replace_evicted(&mut self, tracee: Tracee, inode: Inode, path: &Path) -> Result<()> {
        if self.dropped.files.get(&inode).is_none_or(|file| file.evicted.is_empty()) {
            return Ok(());
        }
        self.log_stores(Some(inode))?;
        for op in self.log.trace.ops.iter().skip(self.dropped.scanned.index()) {
            self.dropped.forget_changed(&op.change);
        }
        self.dropped.scanned = self.log.now();
        let Some(metadata) = if_exists(fs::metadata(path))? else { return Ok(()) };
        let Some(dropped) = self.dropped.files.get_mut(&inode) else { return Ok(()) };
        let file = open_for_writing(path, &metadata)?;
        let origin = self.origins.intern(tracee, "evict", RawStack::default())?;
        for range in std::mem::take(&mut dropped.evicted) {
            for change in dropped.pages.evictions(range.into()) {
                if let Change::Evict { offset, data, .. } = &change {
                    file.write_all_at(data, *offset)?;
                }
                self.log.push(change, origin)?;
            }
        }
        Ok(file.set_modified(metadata.modified()?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fadvise_evicts_whole_pages_and_a_last_page_that_ends_with_the_range() {
        let evicted =
            |start, end| advised_pages(ByteSpan { start, end }, 9000).map(ByteSpan::range);
        assert_eq!(evicted(1, 8999), Some(4096..8192));
        assert_eq!(evicted(8192, 9000), Some(8192..9000));
        assert_eq!([evicted(0, 4095), evicted(8192, 9001)], [None, None]);
    }
}
