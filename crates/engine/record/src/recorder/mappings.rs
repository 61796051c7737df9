//! Records stores through shared mappings, which make no system call.
//!
//! A limited number of stores are seen one by one: see [`watch`]. For the others, a mapped file is
//! compared with its logged contents at each event that a store could be ordered against: a sync,
//! an acknowledgement, a change of name, or a call on that file. Sectors that differ are logged as
//! writes, so several such stores to one sector are seen as one.

mod outside;
mod watch;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io;

use brownout_dirtree::{data_extents, read_chunks};
use brownout_model::{ByteSpan, FileContent, Inode, SECTOR_BYTES};

use self::outside::OutsideMappings;
pub(super) use self::outside::SyncedCopies;
pub(super) use self::watch::StoreWatch;
use super::{CallExit, SyscallRecorder};
use crate::error::Result;
use crate::op_log::{CallOrigin, OpLog};
use crate::tracee::{FdInfo, Tracee, if_exists};

/// `munmap` is not intercepted. After comparing this many bytes, it is worth searching for files
/// that are no longer mapped.
const SWEEP_AFTER_BYTES: u64 = 16 << 20;
/// The fixed cost of comparing one file, expressed as a number of bytes.
const OVERHEAD_BYTES: u64 = 64 << 10;

/// A running `mmap` of a file inside or outside the data directory.
pub(crate) enum PendingMap {
    /// A file of the data directory. `writable` is true if the mapping has `PROT_WRITE`.
    Inside { inode: Inode, file: File, writable: bool },
    /// `is_clean` is true if the whole file is durable.
    Outside { file: File, is_clean: bool },
}

/// A file of the data directory that a tracee has mapped.
struct MappedFile {
    file: File,
    writable: bool,
    /// The origin of the `mmap` call. Stores that were not watched are attributed to it.
    origin: CallOrigin,
}

/// All the files that tracees could change through shared mappings.
#[derive(Default)]
pub(super) struct MappedFiles {
    files: BTreeMap<Inode, MappedFile>,
    /// The inodes of `files`, by [`file_key`](crate::tracee::MemoryMapping::file_key).
    inodes: HashMap<String, Inode>,
    outside: OutsideMappings,
    compared_bytes: u64,
}

impl MappedFiles {
    /// The ranges of tracked files that `tracee` maps at `addresses` through writable descriptors.
    pub(super) fn files_at(
        &self,
        tracee: Tracee,
        addresses: ByteSpan,
    ) -> io::Result<Vec<(Inode, ByteSpan)>> {
        let ranges =
            if self.files.is_empty() { Vec::new() } else { tracee.shared_ranges(addresses)? };
        let mut files: Vec<(Inode, ByteSpan)> = Vec::new();
        for (file_key, span) in ranges {
            let Some(&inode) = self.inodes.get(&file_key) else { continue };
            match files.last_mut() {
                // Pages that differ in their protection are listed as separate mappings.
                Some((file, last)) if *file == inode && last.end == span.start => {
                    last.end = span.end
                }
                _ => files.push((inode, span)),
            }
        }
        Ok(files)
    }
}

impl SyscallRecorder {
    pub(super) fn enter_map(
        &mut self,
        tracee: Tracee,
        fd: i32,
        writable: bool,
    ) -> Result<Option<PendingMap>> {
        let Some(metadata) = tracee.stat_fd(fd)?.filter(Metadata::is_file) else { return Ok(None) };
        let inode = self.log.inode(&metadata);
        let is_clean = self.is_clean_outside(&metadata);
        if inode.is_none() && writable {
            self.outside.record_write(&metadata, &tracee.fd_path(fd), false);
        }
        // A mapping of a read-only descriptor can never be written, and `msync` ignores it.
        if !self.fd_info(tracee, fd)?.is_some_and(FdInfo::is_read_write) {
            return Ok(None);
        }
        if inode.is_none() && !self.can_move_in(tracee, fd, &metadata)? {
            return Ok(None);
        }
        self.mapped.compared_bytes += OVERHEAD_BYTES;
        self.sweep_unmapped()?;
        let file = if_exists(File::open(tracee.fd_path(fd)));
        Ok(match (inode, file) {
            (Some(inode), file) => file?.map(|file| PendingMap::Inside { inode, file, writable }),
            // An unreadable file cannot be imported either. That is reported if it is moved in.
            (None, Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => None,
            (None, file) => file?.map(|file| PendingMap::Outside { file, is_clean }),
        })
    }

    pub(super) fn exit_map(&mut self, exit: CallExit, pending: PendingMap) -> Result<()> {
        let mapping = exit.tracee.mapping_at(exit.value())?;
        let file_key = mapping.as_ref().map(|mapping| mapping.file_key.clone());
        let (inode, file, writable) = match pending {
            PendingMap::Inside { inode, file, writable } => (inode, file, writable),
            PendingMap::Outside { file, is_clean } => {
                let Some(file_key) = file_key else { return Ok(()) };
                return self.track_outside(file, file_key, is_clean);
            }
        };
        if let Some(mapping) = &mapping {
            self.watch.add_mapped(mapping.addresses);
        }
        if let Some(file_key) = file_key {
            self.mapped.inodes.insert(file_key, inode);
        }
        if writable || !self.mapped.files.contains_key(&inode) {
            self.log_stores(Some(inode))?;
            let origin = self.origin(exit)?;
            self.mapped.files.insert(inode, MappedFile { file, writable, origin });
        }
        if writable {
            self.watch_new_mapping(exit.tracee)?;
        }
        Ok(())
    }

    pub(super) fn make_writable(&mut self, tracee: Tracee, addresses: ByteSpan) -> Result<()> {
        // Reading a process's map is slow, and runtimes call `mprotect` often on their own memory.
        if self.mapped.files.values().any(|mapped| !mapped.writable)
            || self.watch.may_cover(addresses)
        {
            for (inode, _) in self.mapped.files_at(tracee, addresses)? {
                self.mapped.files.entry(inode).and_modify(|mapped| mapped.writable = true);
                self.watch_new_mapping(tracee)?;
            }
        }
        Ok(())
    }

    /// Logs the stores made so far to the file `only`, or to every mapped file.
    pub(super) fn log_stores(&mut self, only: Option<Inode>) -> Result<()> {
        self.log_stores_to(|inode| only.is_none_or(|only| only == inode))?;
        self.sweep_unmapped()
    }

    /// Logs the stores made so far to the `chosen` files. Returns the number of bytes compared.
    fn log_stores_to(&mut self, chosen: impl Fn(Inode) -> bool) -> Result<u64> {
        let (start, mut total) = (self.log.now(), 0);
        for (&inode, MappedFile { file, writable, origin }) in &self.mapped.files {
            if *writable && chosen(inode) {
                let size = self.log.size(inode).min(file.metadata()?.len());
                let compared = log_differences(&mut self.log, inode, file, size, *origin)?;
                self.mapped.compared_bytes += OVERHEAD_BYTES + compared;
                total += compared;
            }
        }
        self.log.trace.has_unordered_stores |= self.log.now() > start;
        Ok(total)
    }

    /// Occasionally stops tracking the files that no tracee maps any more.
    fn sweep_unmapped(&mut self) -> Result<()> {
        if self.mapped.compared_bytes < SWEEP_AFTER_BYTES {
            return Ok(());
        }
        let (mut leaders, mut file_keys) = (HashSet::new(), HashSet::new());
        for &tid in &self.tasks {
            let leader = Tracee(tid).leader()?;
            if leaders.contains(&leader) {
                continue;
            }
            // A task that is exiting has an empty map, and then another task must be asked.
            for mapping in Tracee(tid).mappings()? {
                leaders.insert(leader);
                file_keys.insert(mapping.file_key);
            }
        }
        self.release_outside(&file_keys)?;
        let inodes = file_keys.iter().filter_map(|key| self.mapped.inodes.get(key));
        let still_mapped: HashSet<Inode> = inodes.copied().collect();
        self.log_stores_to(|inode| !still_mapped.contains(&inode))?;
        self.mapped.files.retain(|inode, _| still_mapped.contains(inode));
        self.mapped.inodes.retain(|_, inode| still_mapped.contains(inode));
        self.mapped.compared_bytes = 0;
        Ok(())
    }
}

/// Logs a write for each run of sectors, in the first `size` bytes of `file`, that differs from the
/// logged contents of `inode`. Returns the number of bytes compared.
pub(super) fn log_differences(
    log: &mut OpLog,
    inode: Inode,
    file: &File,
    size: u64,
    origin: CallOrigin,
) -> Result<u64> {
    let Some(logged) = log.tree.content(inode).cloned() else { return Ok(0) };
    differing_runs(&logged, file, ByteSpan::at(0, size), |offset, bytes| {
        log.write(inode, offset, bytes, origin).map(drop)
    })
}

/// Calls `on_run` with the offset and bytes of each run of sectors, within `span` of `file`, that
/// differs from `logged`. Returns the number of bytes compared.
fn differing_runs(
    logged: &FileContent,
    file: &File,
    span: ByteSpan,
    mut on_run: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<u64> {
    let extents = [data_extents(file, span.end)?, logged.nonzero_runs()].concat();
    let mut compared = 0;
    read_chunks(file, &extents, span, crate::RecordError::from, |offset, real| {
        let chunk = ByteSpan::at(offset, real.len() as u64);
        compared += chunk.len();
        let mut expected = logged.read(chunk);
        expected.resize(real.len(), 0);
        if expected == real {
            return Ok(());
        }
        let sector = SECTOR_BYTES as usize;
        let sectors = real.chunks(sector).zip(expected.chunks(sector));
        let differs: Vec<bool> = sectors.map(|(real, expected)| real != expected).collect();
        let mut start = 0;
        for run in differs.chunk_by(|a, b| a == b) {
            let end = real.len().min(start + run.len() * sector);
            if run[0] {
                on_run(chunk.start + start as u64, &real[start..end])?;
            }
            start = end;
        }
        Ok(())
    })?;
    Ok(compared)
}
