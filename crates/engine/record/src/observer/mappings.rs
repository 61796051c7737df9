//! Stores through shared mappings, which make no call.
//!
//! A mapped file is compared with what the log says that it holds, whenever something happens that
//! a store could be ordered against: a sync, an acknowledgement, a change of name, or a call on
//! that file. Sectors that differ are logged as writes. Several stores to one sector between two
//! such moments are seen as one.

mod outside;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use brownout_dirtree::data_extents;
use brownout_model::{Content, Inode, SECTOR_BYTES, Span};
use rangemap::RangeSet;

use self::outside::OutsideFiles;
pub(super) use self::outside::SyncedCopies;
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

pub(crate) enum Intent {
    Inside {
        inode: Inode,
        file: File,
        writable: bool,
    },
    /// `is_clean` says that all of the file is durable.
    Outside {
        file: File,
        is_clean: bool,
    },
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
    outside: OutsideFiles,
    compared: u64,
}

impl Mapped {
    /// The parts of watched files that `tracee` maps at `addresses` through writable descriptors.
    pub(super) fn files_at(
        &self,
        tracee: Tracee,
        addresses: Span,
    ) -> io::Result<Vec<(Inode, Span)>> {
        let ranges =
            if self.files.is_empty() { Vec::new() } else { tracee.shared_ranges(addresses)? };
        let watched = |(name, span): (String, Span)| Some((*self.inodes.get(&name)?, span));
        Ok(ranges.into_iter().filter_map(watched).collect())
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
        let inode = self.log.inode(&metadata);
        let is_clean = !self.outside.is_dirty(&metadata) && !self.log.left_unsynced(&metadata);
        if inode.is_none() && writable {
            self.outside.written(&metadata, &tracee.descriptor(fd), false);
        }
        // Through a read-only descriptor a mapping can never store, and `msync` does nothing.
        if self
            .description(tracee, fd)?
            .is_none_or(|open| open.flags & libc::O_ACCMODE != libc::O_RDWR)
        {
            return Ok(None);
        }
        if inode.is_none() && !self.can_move_in(tracee, fd, &metadata)? {
            return Ok(None);
        }
        self.mapped.compared += OVERHEAD_BYTES;
        self.sweep()?;
        let file = found(File::open(tracee.descriptor(fd)));
        Ok(match inode {
            Some(inode) => file?.map(|file| Intent::Inside { inode, file, writable }),
            // One that we may not read cannot be copied in either, which is reported if it arrives.
            None if file
                .as_ref()
                .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) =>
            {
                None
            }
            None => file?.map(|file| Intent::Outside { file, is_clean }),
        })
    }

    pub(super) fn leave_map(&mut self, done: Return, intent: Intent) -> Result<(), RecordError> {
        let mapping = done
            .tracee
            .mappings()?
            .into_iter()
            .find(|mapping| mapping.addresses.overlap(Span::at(done.value(), 1)).is_some());
        let (inode, file, writable) = match intent {
            Intent::Inside { inode, file, writable } => (inode, file, writable),
            Intent::Outside { file, is_clean } => {
                return mapping
                    .map_or(Ok(()), |mapping| self.follow_outside(file, mapping.file, is_clean));
            }
        };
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
        let (mut leaders, mut names) = (HashSet::new(), HashSet::new());
        for &tid in &self.threads {
            let leader = Tracee(tid).leader()?;
            let mappings =
                if leaders.contains(&leader) { Vec::new() } else { Tracee(tid).mappings()? };
            leaders.extend((!mappings.is_empty()).then_some(leader));
            names.extend(mappings.into_iter().map(|mapping| mapping.file));
        }
        self.release_outside(&names)?;
        let still_mapped: HashSet<Inode> =
            names.iter().filter_map(|name| self.mapped.inodes.get(name).copied()).collect();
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
    differing_runs(&logged, file, Span::at(0, size), |offset, bytes| {
        log.write(inode, offset, bytes, caller).map(drop)
    })
}

/// Gives `take` the offset and the bytes of each run of sectors in `span` of `file` that differs
/// from `logged`. Returns how many bytes it compared.
fn differing_runs(
    logged: &Content,
    file: &File,
    span: Span,
    mut take: impl FnMut(u64, &[u8]) -> Result<(), RecordError>,
) -> Result<u64, RecordError> {
    let stored: RangeSet<u64> = data_extents(file, span.end)?
        .into_iter()
        .chain(logged.stored())
        .map(|span| span.start..span.end)
        .collect();
    let (mut real, mut compared) = (Vec::new(), 0);
    for chunk in stored
        .into_iter()
        .filter_map(|range| Span::from(range).overlap(span))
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
                take(chunk.start + start as u64, &real[start..end])?;
            }
            start = end;
        }
    }
    Ok(compared)
}
