//! Mapped files outside the data directory, in case one is moved in.
//!
//! A store makes no call, so nothing marks such a file as changed after a sync. Instead, each sync
//! takes a copy of what it makes durable. When the file arrives, that copy is its durable contents,
//! whatever differs from it is at risk, and the mapping is watched from then on.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use brownout_dirtree::Identity;
use brownout_model::{Content, Inode, Span};
use rustix::fs::{AtFlags, CWD, StatxFlags};

use super::{Watched, catch_up, differing_runs};
use crate::RecordError;
use crate::calls::Call;
use crate::log::Log;
use crate::observer::{Observer, Return};
use crate::tracee::{Tracee, found};

/// A larger file is not copied when it is mapped, so all of it is at risk until it is synced.
const MOST_COPIED_AT_MAP_BYTES: u64 = 64 << 20;

/// A file outside the data directory that has been mapped through a writable descriptor.
pub(crate) struct OutsideFile {
    file: File,
    /// What a memory map calls it.
    map_name: String,
    /// What a crash is known to leave of it.
    pub(crate) durable: Content,
}

pub(super) type OutsideFiles = HashMap<Identity, OutsideFile>;

/// What each of some files will durably hold if the sync that is under way succeeds.
pub(crate) type SyncedCopies = Vec<(Identity, Content)>;

/// `durable`, with `span` replaced by what `file` holds there now.
fn with_synced(
    durable: &Content,
    file: &File,
    span: Span,
    log: &mut Log,
) -> Result<Content, RecordError> {
    let (size, mut copy) = (file.metadata()?.len(), durable.clone());
    let span = Span { start: span.start, end: span.end.min(size) };
    differing_runs(durable, file, span, |offset, bytes| {
        copy.write(offset, &log.keep(bytes)?);
        Ok(())
    })?;
    copy.set_size(if span.end == size { size } else { copy.size().max(span.end) });
    Ok(copy)
}

/// The mount that `path` is on, if the kernel says.
fn mount_id(path: &Path) -> io::Result<Option<u64>> {
    let asked = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID);
    let stat = found(asked.map_err(io::Error::from))?;
    Ok(stat
        .filter(|stat| stat.stx_mask & StatxFlags::MNT_ID.bits() != 0)
        .map(|stat| stat.stx_mnt_id))
}

impl Observer {
    /// Whether the file that is open as `fd` could be renamed or linked into the data directory.
    pub(super) fn can_move_in(
        &self,
        tracee: Tracee,
        fd: i32,
        metadata: &Metadata,
    ) -> io::Result<bool> {
        if metadata.dev() == self.device {
            return Ok(true);
        }
        // On overlayfs a file can report another device than its directory does.
        let dir = tracee.proc("root").join(self.dir.strip_prefix("/").unwrap_or(&self.dir));
        let mount = mount_id(&tracee.descriptor(fd))?;
        Ok(mount.is_some() && mount == mount_id(&dir)?)
    }

    /// Starts to follow `file`, which has just been mapped. `is_clean` says that all of it is durable.
    pub(super) fn follow_outside(
        &mut self,
        file: File,
        map_name: String,
        is_clean: bool,
    ) -> Result<(), RecordError> {
        let metadata = file.metadata()?;
        let identity = Identity::from(&metadata);
        if self.mapped.outside.contains_key(&identity) {
            return Ok(());
        }
        let mut durable = Content::default();
        if is_clean && metadata.blocks() * 512 <= MOST_COPIED_AT_MAP_BYTES {
            durable = with_synced(&durable, &file, Span::ALL, &mut self.log)?;
        }
        self.mapped.outside.insert(identity, OutsideFile { file, map_name, durable });
        Ok(())
    }

    /// Copies what the sync `call` will make durable of the followed files. `target` is the file
    /// that its descriptor is open on.
    pub(crate) fn copy_before_sync(
        &mut self,
        tracee: Tracee,
        call: Call,
        target: Option<&Metadata>,
    ) -> Result<SyncedCopies, RecordError> {
        let mut copies = Vec::new();
        let ranges = match call {
            _ if self.mapped.outside.is_empty() => return Ok(copies),
            Call::SyncMapping(addresses) => tracee.shared_ranges(addresses)?,
            _ => Vec::new(),
        };
        for (&identity, outside) in &self.mapped.outside {
            let is_whole = match call {
                Call::Sync { .. } => target.map(Identity::from) == Some(identity),
                Call::SyncFilesystem(_) => target.is_some_and(|file| file.dev() == self.device),
                _ => matches!(call, Call::SyncAll),
            };
            let own = ranges.iter().filter(|(name, _)| *name == outside.map_name);
            let mut copy = None;
            for span in own.map(|(_, span)| *span).chain(is_whole.then_some(Span::ALL)) {
                let so_far = copy.as_ref().unwrap_or(&outside.durable);
                copy = Some(with_synced(so_far, &outside.file, span, &mut self.log)?);
            }
            copies.extend(copy.map(|copy| (identity, copy)));
        }
        Ok(copies)
    }

    /// Notes that the sync for which `copies` were taken has succeeded.
    pub(crate) fn keep_copies(&mut self, copies: SyncedCopies) {
        for (identity, copy) in copies {
            if let Some(outside) = self.mapped.outside.get_mut(&identity) {
                outside.durable = copy;
            }
        }
    }

    /// Stops following the file of `metadata`, which has been moved in, and returns what is known.
    pub(crate) fn take_outside(&mut self, metadata: &Metadata) -> Option<OutsideFile> {
        self.mapped.outside.remove(&metadata.into())
    }

    /// Logs what `inode`, which has just been given the durable contents of `arrived`, holds
    /// besides, and watches it for further stores.
    pub(in crate::observer) fn watch_arrived(
        &mut self,
        done: Return,
        inode: Inode,
        arrived: OutsideFile,
    ) -> Result<(), RecordError> {
        let OutsideFile { file, map_name, .. } = arrived;
        let (size, caller) = (file.metadata()?.len(), self.caller(done, "store")?);
        catch_up(&mut self.log, inode, &file, size, caller)?;
        self.resize(done, "move in", inode, size)?;
        self.mapped.inodes.insert(map_name, inode);
        self.mapped.files.insert(inode, Watched { file, writable: true, caller });
        Ok(())
    }

    /// Follows, as outside files, the watched files that have left the data directory.
    pub(crate) fn follow_departures(&mut self) -> io::Result<()> {
        let mut departed = Vec::new();
        for (map_name, &inode) in &self.mapped.inodes {
            let Some(watched) = self.mapped.files.get(&inode) else { continue };
            if self.log.has_name(inode) {
                continue;
            }
            let metadata = watched.file.metadata()?;
            if metadata.nlink() > 0 {
                departed.push((map_name.clone(), inode, metadata));
            }
        }
        for (map_name, inode, metadata) in departed {
            self.mapped.inodes.remove(&map_name);
            let Some(Watched { file, .. }) = self.mapped.files.remove(&inode) else { continue };
            let synced =
                self.log.tree().content(inode).filter(|_| !self.log.left_unsynced(&metadata));
            let durable = synced.cloned().unwrap_or_default();
            self.mapped.outside.insert((&metadata).into(), OutsideFile { file, map_name, durable });
        }
        Ok(())
    }

    /// Stops following the files whose names are not among `still_mapped`. No store can change
    /// them any more, so it is enough to remember whether each is clean.
    pub(super) fn release_outside(
        &mut self,
        still_mapped: &HashSet<String>,
    ) -> Result<(), RecordError> {
        let is_unmapped = |_: &_, file: &mut OutsideFile| !still_mapped.contains(&file.map_name);
        for (_, OutsideFile { file, durable, .. }) in self.mapped.outside.extract_if(is_unmapped) {
            let metadata = file.metadata()?;
            let mut is_clean = durable.size() == metadata.len();
            if is_clean {
                differing_runs(&durable, &file, Span::at(0, metadata.len()), |_, _| {
                    is_clean = false;
                    Ok(())
                })?;
            }
            if is_clean {
                self.outside.synced(&metadata);
                self.log.disown(&metadata);
            } else {
                let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
                self.outside.written(&metadata, &link, false);
            }
        }
        Ok(())
    }
}
