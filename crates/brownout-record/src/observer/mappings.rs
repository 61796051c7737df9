//! Stores through shared mappings, which make no call.
//!
//! A mapped file is compared with what the log says that it holds, whenever something happens that
//! a store could be ordered against: a sync, an acknowledgement, a change of name, or a call on
//! that file. Sectors that differ are logged as writes. Several stores to one sector between two
//! such moments are seen as one.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use brownout_disk::data_extents;
use brownout_model::{Inode, SECTOR_BYTES, Span};
use brownout_sys::page_bytes;
use rangemap::RangeSet;

use super::{Observer, Return};
use crate::RecordError;
use crate::log::{Caller, Log};

use crate::tracee::{Tracee, found};

const CHUNK_BYTES: u64 = 1 << 18;
/// Unmapping is not trapped. After comparing this much, it is worth looking for files that no
/// process maps any more.
const SWEEP_AFTER_BYTES: u64 = 16 << 20;
/// What comparing any file costs, however small, as a number of bytes.
const OVERHEAD_BYTES: u64 = 64 << 10;

pub(crate) struct Intent {
    inode: Inode,
    file: File,
    writable: bool,
}

struct Watched {
    file: File,
    writable: bool,
    /// Who mapped it, which is as near as we come to who stored.
    caller: Caller,
}

#[derive(Default)]
pub(super) struct Mapped {
    files: BTreeMap<Inode, Watched>,
    /// By what a memory map calls them.
    inodes: HashMap<String, Inode>,
    compared: u64,
}

impl Mapped {
    /// The parts of watched files that `tracee` maps at `addresses`.
    pub(super) fn files_at(
        &self,
        tracee: Tracee,
        addresses: Span,
    ) -> io::Result<Vec<(Inode, Span)>> {
        let addresses =
            Span::at(addresses.start, addresses.len().min(1 << 60).next_multiple_of(page_bytes()));
        let mappings = if self.files.is_empty() { Vec::new() } else { tracee.mappings()? };
        let parts = mappings.into_iter().filter(|mapping| mapping.shared).filter_map(|mapping| {
            let part = mapping.addresses.overlap(addresses)?;
            Some((
                *self.inodes.get(&mapping.file)?,
                Span::at(mapping.offset + part.start - mapping.addresses.start, part.len()),
            ))
        });
        Ok(parts.collect())
    }
}

impl Observer {
    pub(super) fn enter_map(
        &mut self,
        tracee: Tracee,
        fd: i32,
        writable: bool,
    ) -> Result<Option<Intent>, RecordError> {
        let Some(metadata) = tracee.stat_descriptor(fd)?.filter(|metadata| metadata.is_file())
        else {
            return Ok(None);
        };
        let Some(inode) = self.log.inode(&metadata) else {
            if writable {
                self.outside.written(&metadata, &tracee.descriptor(fd), false);
            }
            return Ok(None);
        };
        // Through a read-only descriptor a mapping can never store, and `msync` does nothing.
        if self
            .description(tracee, fd)?
            .is_none_or(|open| open.flags & libc::O_ACCMODE != libc::O_RDWR)
        {
            return Ok(None);
        }
        self.mapped.compared += OVERHEAD_BYTES;
        self.sweep()?;
        Ok(found(File::open(tracee.descriptor(fd)))?.map(|file| Intent { inode, file, writable }))
    }

    pub(super) fn leave_map(
        &mut self,
        done: Return,
        Intent { inode, file, writable }: Intent,
    ) -> Result<(), RecordError> {
        let mapping = done
            .tracee
            .mappings()?
            .into_iter()
            .find(|mapping| mapping.addresses.overlap(Span::at(done.value(), 1)).is_some());
        self.mapped.inodes.extend(mapping.map(|mapping| (mapping.file, inode)));
        if writable || !self.mapped.files.contains_key(&inode) {
            self.note_stores(Some(inode))?;
            let caller = self.caller(done, done.call)?;
            self.mapped.files.insert(inode, Watched { file, writable, caller });
        }
        Ok(())
    }

    pub(super) fn make_writable(&mut self, tracee: Tracee, addresses: Span) -> io::Result<()> {
        if self.mapped.files.values().any(|watched| !watched.writable) {
            for (inode, _) in self.mapped.files_at(tracee, addresses)? {
                self.mapped.files.entry(inode).and_modify(|watched| watched.writable = true);
            }
        }
        Ok(())
    }

    /// Logs the stores made so far to `only`, or to every file.
    pub(super) fn note_stores(&mut self, only: Option<Inode>) -> Result<(), RecordError> {
        self.compare(|inode| only.is_none_or(|only| only == inode))?;
        self.sweep()
    }

    fn compare(&mut self, chosen: impl Fn(Inode) -> bool) -> Result<(), RecordError> {
        for (&inode, watched) in
            self.mapped.files.iter().filter(|(inode, watched)| watched.writable && chosen(**inode))
        {
            let size = self.log.size(inode).min(watched.file.metadata()?.len());
            self.mapped.compared += OVERHEAD_BYTES
                + catch_up(&mut self.log, inode, &watched.file, size, watched.caller)?;
        }
        Ok(())
    }

    fn sweep(&mut self) -> Result<(), RecordError> {
        if self.mapped.compared < SWEEP_AFTER_BYTES {
            return Ok(());
        }
        let (mut leaders, mut still_mapped) = (HashSet::new(), HashSet::new());
        for &tid in &self.threads {
            let leader = Tracee(tid).leader()?;
            let mappings =
                if leaders.contains(&leader) { Vec::new() } else { Tracee(tid).mappings()? };
            leaders.extend((!mappings.is_empty()).then_some(leader));
            still_mapped.extend(
                mappings
                    .iter()
                    .filter_map(|mapping| self.mapped.inodes.get(&mapping.file).copied()),
            );
        }
        self.compare(|inode| !still_mapped.contains(&inode))?;
        self.mapped.files.retain(|inode, _| still_mapped.contains(inode));
        self.mapped.inodes.retain(|_, inode| still_mapped.contains(inode));
        self.mapped.compared = 0;
        Ok(())
    }
}

/// Logs a write for each run of sectors, in the first `size` bytes of `file`, that differs from
/// the log's `inode`. Returns how many bytes it compared.
pub(super) fn catch_up(
    log: &mut Log,
    inode: Inode,
    file: &File,
    size: u64,
    caller: Caller,
) -> Result<u64, RecordError> {
    let Some(logged) = log.tree().content(inode).cloned() else { return Ok(0) };
    let stored: RangeSet<u64> = data_extents(file, size)?
        .into_iter()
        .chain(logged.stored())
        .map(|span| span.start..span.end)
        .collect();
    let (mut real, mut compared) = (Vec::new(), 0);
    for chunk in stored
        .into_iter()
        .filter_map(|range| Span::from(range).overlap(Span::at(0, size)))
        .flat_map(|span| span.chunks(CHUNK_BYTES))
    {
        real.resize(chunk.len() as usize, 0);
        file.read_exact_at(&mut real, chunk.start)?;
        compared += chunk.len();
        let mut known = logged.read(chunk);
        known.resize(real.len(), 0);
        if known == real {
            continue;
        }
        let sector = SECTOR_BYTES as usize;
        let differs: Vec<bool> = real
            .chunks(sector)
            .zip(known.chunks(sector))
            .map(|(real, known)| real != known)
            .collect();
        let mut start = 0;
        for run in differs.chunk_by(|a, b| a == b) {
            let end = real.len().min(start + run.len() * sector);
            if run[0] {
                log.write(inode, chunk.start + start as u64, &real[start..end], caller)?;
            }
            start = end;
        }
    }
    Ok(compared)
}
