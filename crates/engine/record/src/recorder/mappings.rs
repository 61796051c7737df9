//! Records stores through shared mappings, which make no system call.
//!
//! A mapped file is compared with its logged contents at each event that a store could be ordered
//! against: a sync, an acknowledgement, a change of name, or a call on that file. Sectors that
//! differ are logged as writes. Several stores to one sector between two such events are seen as
//! one.

mod outside;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use brownout_dirtree::data_extents;
use brownout_model::{ByteSpan, FileContent, Inode, SECTOR_BYTES};
use rangemap::RangeSet;

use self::outside::OutsideMappings;
pub(super) use self::outside::SyncedCopies;
use super::{SyscallRecorder, SyscallReturn};
use crate::RecordError;
use crate::op_log::{CallOrigin, OpLog};
use crate::tracee::{Tracee, if_exists};

const CHUNK_BYTES: u64 = 1 << 18;
/// `munmap` is not intercepted. After comparing this many bytes, it is worth searching for files
/// that are no longer mapped.
const SWEEP_AFTER_BYTES: u64 = 16 << 20;
/// The fixed cost of comparing one file, expressed as a number of bytes.
const OVERHEAD_BYTES: u64 = 64 << 10;

/// A running `mmap` of a file inside or outside the data directory.
pub(crate) enum PendingMap {
    Inside {
        inode: Inode,
        file: File,
        writable: bool,
    },
    /// `is_clean` is true if the whole file is durable.
    Outside {
        file: File,
        is_clean: bool,
    },
}

/// A file of the data directory that a tracee has mapped.
struct MappedFile {
    file: File,
    writable: bool,
    /// The origin of the `mmap` call. Stores are attributed to it, as their own origin is unknown.
    origin: CallOrigin,
}

/// All the files that tracees could change through shared mappings.
#[derive(Default)]
pub(super) struct MappedFiles {
    files: BTreeMap<Inode, MappedFile>,
    /// The inodes of `files`, by [`MemoryMapping::file_key`].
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
        let mapped =
            |(file_key, span): (String, ByteSpan)| Some((*self.inodes.get(&file_key)?, span));
        Ok(ranges.into_iter().filter_map(mapped).collect())
    }
}

impl SyscallRecorder {
    pub(super) fn enter_map(
        &mut self,
        tracee: Tracee,
        fd: i32,
        writable: bool,
    ) -> Result<Option<PendingMap>, RecordError> {
        let Some(metadata) = tracee.stat_fd(fd)?.filter(|metadata| metadata.is_file()) else {
            return Ok(None);
        };
        let inode = self.log.inode(&metadata);
        let is_clean = !self.outside.is_dirty(&metadata) && !self.log.moved_out_unsynced(&metadata);
        if inode.is_none() && writable {
            self.outside.record_write(&metadata, &tracee.fd_path(fd), false);
        }
        // A mapping of a read-only descriptor can never be written, and `msync` ignores it.
        if self
            .fd_info(tracee, fd)?
            .is_none_or(|fd_info| fd_info.flags & libc::O_ACCMODE != libc::O_RDWR)
        {
            return Ok(None);
        }
        if inode.is_none() && !self.can_move_in(tracee, fd, &metadata)? {
            return Ok(None);
        }
        self.mapped_files.compared_bytes += OVERHEAD_BYTES;
        self.sweep_unmapped()?;
        let file = if_exists(File::open(tracee.fd_path(fd)));
        Ok(match inode {
            Some(inode) => file?.map(|file| PendingMap::Inside { inode, file, writable }),
            // An unreadable file cannot be imported either. That is reported if it is moved in.
            None if file
                .as_ref()
                .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) =>
            {
                None
            }
            None => file?.map(|file| PendingMap::Outside { file, is_clean }),
        })
    }

    pub(super) fn exit_map(
        &mut self,
        exit: SyscallReturn,
        pending: PendingMap,
    ) -> Result<(), RecordError> {
        let mapping = exit
            .tracee
            .mappings()?
            .into_iter()
            .find(|mapping| mapping.addresses.overlap(ByteSpan::at(exit.value(), 1)).is_some());
        let (inode, file, writable) = match pending {
            PendingMap::Inside { inode, file, writable } => (inode, file, writable),
            PendingMap::Outside { file, is_clean } => {
                return mapping.map_or(Ok(()), |mapping| {
                    self.track_outside(file, mapping.file_key, is_clean)
                });
            }
        };
        self.mapped_files.inodes.extend(mapping.map(|mapping| (mapping.file_key, inode)));
        if writable || !self.mapped_files.files.contains_key(&inode) {
            self.log_stores(Some(inode))?;
            let origin = self.origin(exit, exit.call)?;
            self.mapped_files.files.insert(inode, MappedFile { file, writable, origin });
        }
        Ok(())
    }

    pub(super) fn make_writable(&mut self, tracee: Tracee, addresses: ByteSpan) -> io::Result<()> {
        if self.mapped_files.files.values().any(|mapped| !mapped.writable) {
            for (inode, _) in self.mapped_files.files_at(tracee, addresses)? {
                self.mapped_files.files.entry(inode).and_modify(|mapped| mapped.writable = true);
            }
        }
        Ok(())
    }

    /// Logs the stores made so far to the file `only`, or to every mapped file.
    pub(super) fn log_stores(&mut self, only: Option<Inode>) -> Result<(), RecordError> {
        self.log_stores_to(|inode| only.is_none_or(|only| only == inode))?;
        self.sweep_unmapped()
    }

    fn log_stores_to(&mut self, chosen: impl Fn(Inode) -> bool) -> Result<(), RecordError> {
        for (&inode, mapped) in self
            .mapped_files
            .files
            .iter()
            .filter(|(inode, mapped)| mapped.writable && chosen(**inode))
        {
            let size = self.log.size(inode).min(mapped.file.metadata()?.len());
            self.mapped_files.compared_bytes += OVERHEAD_BYTES
                + log_differences(&mut self.log, inode, &mapped.file, size, mapped.origin)?;
        }
        Ok(())
    }

    /// Occasionally stops tracking the files that no tracee maps any more.
    fn sweep_unmapped(&mut self) -> Result<(), RecordError> {
        if self.mapped_files.compared_bytes < SWEEP_AFTER_BYTES {
            return Ok(());
        }
        let (mut leaders, mut file_keys) = (HashSet::new(), HashSet::new());
        for &tid in &self.tasks {
            let leader = Tracee(tid).leader()?;
            let mappings =
                if leaders.contains(&leader) { Vec::new() } else { Tracee(tid).mappings()? };
            leaders.extend((!mappings.is_empty()).then_some(leader));
            file_keys.extend(mappings.into_iter().map(|mapping| mapping.file_key));
        }
        self.release_outside(&file_keys)?;
        let still_mapped: HashSet<Inode> = file_keys
            .iter()
            .filter_map(|file_key| self.mapped_files.inodes.get(file_key).copied())
            .collect();
        self.log_stores_to(|inode| !still_mapped.contains(&inode))?;
        self.mapped_files.files.retain(|inode, _| still_mapped.contains(inode));
        self.mapped_files.inodes.retain(|_, inode| still_mapped.contains(inode));
        self.mapped_files.compared_bytes = 0;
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
) -> Result<u64, RecordError> {
    let Some(logged) = log.tree().content(inode).cloned() else { return Ok(0) };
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
    mut on_run: impl FnMut(u64, &[u8]) -> Result<(), RecordError>,
) -> Result<u64, RecordError> {
    let allocated: RangeSet<u64> = data_extents(file, span.end)?
        .into_iter()
        .chain(logged.nonzero_runs())
        .map(|span| span.start..span.end)
        .collect();
    let (mut real, mut compared) = (Vec::new(), 0);
    for chunk in allocated
        .into_iter()
        .filter_map(|range| ByteSpan::from(range).overlap(span))
        .flat_map(|span| span.chunks(CHUNK_BYTES))
    {
        real.resize(chunk.len() as usize, 0);
        file.read_exact_at(&mut real, chunk.start)?;
        compared += chunk.len();
        let mut expected = logged.read(chunk);
        expected.resize(real.len(), 0);
        if expected == real {
            continue;
        }
        let sector = SECTOR_BYTES as usize;
        let differs: Vec<bool> = real
            .chunks(sector)
            .zip(expected.chunks(sector))
            .map(|(real, expected)| real != expected)
            .collect();
        let mut start = 0;
        for run in differs.chunk_by(|a, b| a == b) {
            let end = real.len().min(start + run.len() * sector);
            if run[0] {
                on_run(chunk.start + start as u64, &real[start..end])?;
            }
            start = end;
        }
    }
    Ok(compared)
}
