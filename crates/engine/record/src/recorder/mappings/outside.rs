//! Tracks mapped files outside the data directory, in case one of them is moved in.
//!
//! A store makes no system call, so nothing shows that such a file changed after a sync. Instead,
//! each sync takes a copy of what it makes durable. If the file is moved in, that copy becomes its
//! durable contents, any difference from the copy is unsynced, and the mapping is tracked as usual.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use brownout_dirtree::{FileIdentity, store_bytes};
use brownout_model::{ByteSpan, FileContent, Inode};
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags};

use super::{MappedFile, differing_runs, log_differences};
use crate::error::Result;
use crate::op_log::OpLog;
use crate::recorder::{CallExit, SyscallRecorder};
use crate::syscalls::Call;
use crate::tracee::{Tracee, if_exists, own_fd_path};

/// A larger file is not copied when it is mapped, so all of it counts as unsynced until a sync.
const MAX_COPY_AT_MMAP_BYTES: u64 = 64 << 20;

/// A file outside the data directory that has been mapped through a writable descriptor.
pub(crate) struct OutsideMapping {
    file: File,
    /// The file's [`MemoryMapping::file_key`](crate::tracee::MemoryMapping::file_key).
    file_key: String,
    /// The contents that are known to be durable.
    pub(crate) durable: FileContent,
}

pub(super) type OutsideMappings = HashMap<FileIdentity, OutsideMapping>;

/// The durable contents that some outside files will have if the running sync succeeds.
pub(crate) type SyncedCopies = Vec<(FileIdentity, FileContent)>;

/// A copy of `durable`, with `span` replaced by what `file` holds there now.
fn with_synced(
    durable: &FileContent,
    file: &File,
    span: ByteSpan,
    log: &mut OpLog,
) -> Result<FileContent> {
    let (size, mut copy) = (file.metadata()?.len(), durable.clone());
    let span = ByteSpan { start: span.start, end: span.end.min(size) };
    differing_runs(durable, file, span, |offset, bytes| {
        copy.write(offset, &store_bytes(&mut log.spool, bytes)?);
        Ok(())
    })?;
    copy.set_size(if span.end == size { size } else { copy.size().max(span.end) });
    Ok(copy)
}

/// The id of the mount that `path` is on, if the kernel reports one.
fn mount_id(path: &Path) -> io::Result<Option<u64>> {
    let statx = rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID);
    let stat = if_exists(statx.map_err(io::Error::from))?;
    let has_id = |stat: &Statx| stat.stx_mask & StatxFlags::MNT_ID.bits() != 0;
    Ok(stat.filter(has_id).map(|stat| stat.stx_mnt_id))
}

impl SyscallRecorder {
    /// Whether the file that is open as `fd` could be renamed or linked into the data directory.
    pub(crate) fn can_move_in(
        &self,
        tracee: Tracee,
        fd: i32,
        metadata: &Metadata,
    ) -> io::Result<bool> {
        if metadata.dev() == self.dirs.device {
            return Ok(true);
        }
        // On overlayfs, a file can report a different device than its directory.
        let dir = &self.dirs.seen.root;
        let dir = tracee.proc_path("root").join(dir.strip_prefix("/").unwrap_or(dir));
        let mount = mount_id(&tracee.fd_path(fd))?;
        Ok(mount.is_some() && mount == mount_id(&dir)?)
    }

    /// Starts tracking `file`, which was just mapped. `is_clean` is true if all of it is durable.
    pub(super) fn track_outside(
        &mut self,
        file: File,
        file_key: String,
        is_clean: bool,
    ) -> Result<()> {
        let metadata = file.metadata()?;
        let identity = FileIdentity::from(&metadata);
        if self.mapped.outside.contains_key(&identity) {
            return Ok(());
        }
        let mut durable = FileContent::default();
        if is_clean && metadata.blocks() * 512 <= MAX_COPY_AT_MMAP_BYTES {
            durable = with_synced(&durable, &file, ByteSpan::ALL, &mut self.log)?;
        }
        self.mapped.outside.insert(identity, OutsideMapping { file, file_key, durable });
        Ok(())
    }

    /// Copies the parts of the tracked files that the sync `call` will make durable. `target` is
    /// the file that the call's descriptor refers to.
    pub(crate) fn copy_before_sync(
        &mut self,
        tracee: Tracee,
        call: Call,
        target: Option<&Metadata>,
    ) -> Result<SyncedCopies> {
        let mut copies = Vec::new();
        let ranges = match call {
            _ if self.mapped.outside.is_empty() => return Ok(copies),
            Call::Msync(addresses) => tracee.shared_ranges(addresses)?,
            _ => Vec::new(),
        };
        for (&identity, outside) in &self.mapped.outside {
            let is_whole = match call {
                Call::Sync { .. } => target.map(FileIdentity::from) == Some(identity),
                Call::Syncfs(_) => target.is_some_and(|file| file.dev() == self.dirs.device),
                _ => matches!(call, Call::SyncAll),
            };
            let own = ranges.iter().filter(|(name, _)| *name == outside.file_key);
            let mut copy = None;
            for span in own.map(|(_, span)| *span).chain(is_whole.then_some(ByteSpan::ALL)) {
                let so_far = copy.as_ref().unwrap_or(&outside.durable);
                copy = Some(with_synced(so_far, &outside.file, span, &mut self.log)?);
            }
            if let Some(copy) = copy {
                copies.push((identity, copy));
            }
        }
        Ok(copies)
    }

    /// Marks `copies` as durable, because the sync for which they were taken has succeeded.
    pub(crate) fn commit_copies(&mut self, copies: SyncedCopies) {
        for (identity, copy) in copies {
            if let Some(outside) = self.mapped.outside.get_mut(&identity) {
                outside.durable = copy;
            }
        }
    }

    /// Stops tracking a file that has been moved in, and returns its record.
    pub(crate) fn take_outside(&mut self, metadata: &Metadata) -> Option<OutsideMapping> {
        self.mapped.outside.remove(&metadata.into())
    }

    /// Logs the unsynced stores of a mapped file that was just imported as `inode` with its durable
    /// contents, and tracks its further stores.
    pub(in crate::recorder) fn track_moved_in(
        &mut self,
        exit: CallExit,
        inode: Inode,
        moved_in: OutsideMapping,
    ) -> Result<()> {
        let OutsideMapping { file, file_key, .. } = moved_in;
        let size = file.metadata()?.len();
        let origin = self.origin(exit.named("store"))?;
        let start = self.log.now();
        log_differences(&mut self.log, inode, &file, size, origin)?;
        self.log.trace.has_unordered_stores |= self.log.now() > start;
        self.log_resize(exit.named("move in"), inode, size)?;
        self.mapped.inodes.insert(file_key, inode);
        self.mapped.files.insert(inode, MappedFile { file, writable: true, origin });
        self.watch_new_mapping(exit.tracee)
    }

    /// Tracks the mapped files that were moved out of the data directory as outside files.
    pub(crate) fn track_moved_out(&mut self) -> io::Result<()> {
        let mut moved_out = Vec::new();
        for (file_key, &inode) in &self.mapped.inodes {
            let Some(mapped) = self.mapped.files.get(&inode) else { continue };
            if self.log.has_name(inode) {
                continue;
            }
            let metadata = mapped.file.metadata()?;
            if metadata.nlink() > 0 {
                moved_out.push((file_key.clone(), inode, metadata));
            }
        }
        for (file_key, inode, metadata) in moved_out {
            self.mapped.inodes.remove(&file_key);
            let Some(MappedFile { file, .. }) = self.mapped.files.remove(&inode) else { continue };
            let synced =
                self.log.tree.content(inode).filter(|_| !self.log.moved_out_unsynced(&metadata));
            let durable = synced.cloned().unwrap_or_default();
            let mapping = OutsideMapping { file, file_key, durable };
            self.mapped.outside.insert((&metadata).into(), mapping);
        }
        Ok(())
    }

    /// Stops tracking the outside files that are not in `still_mapped`. No store can change them
    /// any more, so it is enough to remember whether each is clean.
    pub(super) fn release_outside(&mut self, still_mapped: &HashSet<String>) -> Result<()> {
        let is_unmapped = |_: &_, file: &mut OutsideMapping| !still_mapped.contains(&file.file_key);
        for (_, OutsideMapping { file, durable, .. }) in self.mapped.outside.extract_if(is_unmapped)
        {
            let metadata = file.metadata()?;
            let mut is_clean = durable.size() == metadata.len();
            if is_clean {
                differing_runs(&durable, &file, ByteSpan::at(0, metadata.len()), |_, _| {
                    is_clean = false;
                    Ok(())
                })?;
            }
            if is_clean {
                self.outside.mark_synced(&metadata);
                self.log.forget_file(&metadata);
            } else {
                self.outside.record_write(&metadata, &own_fd_path(&file), false);
            }
        }
        Ok(())
    }
}
