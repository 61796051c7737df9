//! Records calls that create, rename or remove directory entries.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use brownout_dirtree::{DirOwner, WalkEntry, basic_attrs, kind_of, read_all, read_sync_flags};
use brownout_model::{Attrs, Change, Dentry, FileName, Inode, InodeKind, SyncScope};

use super::{CallExit, SyscallRecorder};
use crate::error::Result;
use crate::op_log::CallOrigin;
use crate::syscalls::{Call, MODIFYING_OPEN_FLAGS, PathArg, TMPFILE_BIT};
use crate::tracee::{Tracee, if_exists};

/// A file that is moved in is logged as writes of at most this size.
const IMPORT_BYTES: u64 = 16 << 20;

/// A path argument, resolved: a path that we can open, and its dentry if it is in the data
/// directory.
pub(crate) struct ResolvedName {
    path: PathBuf,
    dentry: Option<Dentry>,
}

/// A running call that changes directory entries, or an `open` that may do so.
pub(crate) enum PendingName {
    /// An `open` that creates a regular file.
    Create(ResolvedName),
    /// An `open` with `O_TMPFILE`, in a directory that is `inside` the data directory or not.
    CreateUnnamed { inside: bool },
    /// An `open` that truncates a file of the data directory.
    Truncate(Inode),
    /// An `open` that creates and truncates nothing. It runs exclusively so that this stays true.
    Reopen,
    /// A call that creates a directory, a symlink, a socket or another node.
    MakeNode(ResolvedName),
    /// A new hard link. `inode` is `None` if the file comes from outside the data directory.
    Link { inode: Option<Inode>, to: ResolvedName },
    /// An `unlink` or an `rmdir`.
    Unlink(ResolvedName),
    /// A rename, either end of which may be outside the data directory.
    Rename { from: ResolvedName, to: ResolvedName, exchange: bool },
}

impl PendingName {
    fn changes_data_dir(&self) -> bool {
        match self {
            Self::Create(to) | Self::MakeNode(to) | Self::Link { to, .. } | Self::Unlink(to) => {
                to.dentry.is_some()
            }
            Self::Rename { from, to, .. } => from.dentry.is_some() || to.dentry.is_some(),
            Self::Truncate(_) => true,
            Self::CreateUnnamed { .. } | Self::Reopen => false,
        }
    }

    /// Whether the call creates a regular file in the data directory.
    pub(super) fn creates_inside(&self) -> bool {
        matches!(self, Self::Create(ResolvedName { dentry: Some(_), .. }))
    }
}

impl SyscallRecorder {
    fn resolve_name(&self, tracee: Tracee, path: PathBuf) -> io::Result<ResolvedName> {
        let parent = match path.parent() {
            Some(parent) => tracee.stat(parent, true)?,
            None => None,
        };
        let dir = parent.and_then(|parent| self.log.inode(&parent));
        let name = path.file_name().and_then(|name| FileName::new(name.as_encoded_bytes()));
        Ok(ResolvedName { dentry: dir.zip(name).map(|(dir, name)| Dentry { dir, name }), path })
    }

    fn resolve_name_at(&self, tracee: Tracee, at: PathArg) -> io::Result<Option<ResolvedName>> {
        tracee.path(at, false)?.map(|path| self.resolve_name(tracee, path)).transpose()
    }

    pub(super) fn enter_name(&mut self, tracee: Tracee, call: Call) -> Result<Option<PendingName>> {
        let pending = match call {
            Call::Open { flags, .. } if flags & MODIFYING_OPEN_FLAGS == 0 => None,
            Call::Open { at, flags } => self.enter_open(tracee, tracee.path(at, true)?, flags)?,
            Call::Openat2 { at, how } => match if_exists(tracee.read_words(how))? {
                Some([flags, _, resolve]) if flags as i32 & MODIFYING_OPEN_FLAGS != 0 => {
                    let path = if resolve & libc::RESOLVE_IN_ROOT == 0 {
                        tracee.path(at, true)
                    } else {
                        tracee.rooted_path(at)
                    };
                    self.enter_open(tracee, path?, flags as i32)?
                }
                _ => None,
            },
            Call::MakeNode(at) => self.resolve_name_at(tracee, at)?.map(PendingName::MakeNode),
            Call::Bind { pointer, len } => match socket_path(tracee, pointer, len)? {
                Some(path) => Some(PendingName::MakeNode(self.resolve_name(tracee, path)?)),
                None => None,
            },
            Call::Link { from, to } => {
                let inode = tracee.stat_file(from)?.and_then(|file| self.log.inode(&file));
                self.resolve_name_at(tracee, to)?.map(|to| PendingName::Link { inode, to })
            }
            Call::Unlink(at) => self.resolve_name_at(tracee, at)?.map(PendingName::Unlink),
            Call::Rename { from, to, flags } => {
                let exchange = flags & libc::RENAME_EXCHANGE != 0;
                let names =
                    self.resolve_name_at(tracee, from)?.zip(self.resolve_name_at(tracee, to)?);
                names.map(|(from, to)| PendingName::Rename { from, to, exchange })
            }
            _ => None,
        };
        if pending.as_ref().is_some_and(PendingName::changes_data_dir) {
            self.log_stores(None)?;
        }
        Ok(pending)
    }

    fn enter_open(
        &mut self,
        tracee: Tracee,
        path: Option<PathBuf>,
        flags: i32,
    ) -> io::Result<Option<PendingName>> {
        let Some(path) = path.filter(|_| flags & libc::O_PATH == 0) else { return Ok(None) };
        Ok(match tracee.stat(&path, true)? {
            Some(dir) if flags & TMPFILE_BIT != 0 => {
                Some(PendingName::CreateUnnamed { inside: self.log.inode(&dir).is_some() })
            }
            Some(file) if file.is_file() && flags & libc::O_TRUNC != 0 => {
                let inode = self.log.inode(&file);
                if inode.is_none() {
                    self.outside.record_write(&file, &path, false);
                }
                Some(inode.map_or(PendingName::Reopen, PendingName::Truncate))
            }
            None if flags & libc::O_CREAT != 0 => {
                Some(PendingName::Create(self.resolve_name(tracee, path)?))
            }
            // Opening a FIFO can block on another process, so the call must not run exclusively.
            Some(special) if !special.is_file() && flags & libc::O_EXCL == 0 => None,
            _ => Some(PendingName::Reopen),
        })
    }

    pub(super) fn exit_name(&mut self, exit: CallExit, pending: PendingName) -> Result<()> {
        let first = self.log.now();
        self.log_name(exit, pending)?;
        self.track_moved_out()?;
        // `chattr +D` and `chattr +S` make the kernel sync a directory whenever its entries change.
        let changed = self.log.ops_since(first).iter().flat_map(|op| op.change.changed_dirs());
        let flagged: BTreeSet<Inode> =
            changed.filter(|&dir| self.log.sync_flags(dir).any()).collect();
        for dir in flagged {
            self.log_implicit_sync(exit.named("dirsync"), dir, SyncScope::InodeFlag)?;
        }
        Ok(())
    }

    fn log_name(&mut self, exit: CallExit, pending: PendingName) -> Result<()> {
        match pending {
            PendingName::Reopen => {}
            PendingName::Create(name) => self.log_new_entry(exit.named("create"), name)?,
            PendingName::MakeNode(name) => self.log_new_entry(exit, name)?,
            PendingName::CreateUnnamed { inside } => {
                let path = exit.tracee.fd_path(exit.value() as i32);
                match if_exists(fs::metadata(&path))? {
                    Some(file) if inside => {
                        self.log_create(exit.named("create"), &path, &file, None)?
                    }
                    Some(file) => self.log.forget_file(&file),
                    None => {}
                }
            }
            PendingName::Truncate(inode) => self.log_truncate(exit, inode, 0)?,
            PendingName::Link { inode, to } => match inode.zip(to.dentry.clone()) {
                Some((inode, dentry)) => self.log_call(exit, Change::Link { inode, dentry })?,
                None => self.log_move_in(exit, to)?,
            },
            PendingName::Unlink(name) => self.log_removal(exit, name)?,
            PendingName::Rename { from, to, exchange } => {
                let Some((from, to)) = from.dentry.clone().zip(to.dentry.clone()) else {
                    if exchange {
                        self.log_move_in(exit, from)?
                    } else {
                        self.log_removal(exit, from)?
                    }
                    return self.log_move_in(exit, to);
                };
                // Renaming a file onto another of its own names does nothing.
                let moved = self.log.tree.entry(&from);
                if moved.is_none() || moved != self.log.tree.entry(&to) {
                    let change = if exchange {
                        Change::Exchange { from, to }
                    } else {
                        Change::Rename { from, to }
                    };
                    self.log_call(exit, change)?;
                }
            }
        }
        Ok(())
    }

    /// Logs the creation of the inode that is now at `path`, if that is in the data directory.
    fn log_new_entry(&mut self, exit: CallExit, name: ResolvedName) -> Result<()> {
        let ResolvedName { path, dentry } = name;
        let Some(metadata) = exit.tracee.stat(&path, false)? else { return Ok(()) };
        if dentry.is_none() {
            self.log.forget_file(&metadata);
            self.outside.mark_synced(&metadata);
            self.outside.record_name_change(&path);
            return Ok(());
        }
        self.log_create(exit, &path, &metadata, dentry)
    }

    fn log_create(
        &mut self,
        exit: CallExit,
        path: &Path,
        metadata: &Metadata,
        dentry: Option<Dentry>,
    ) -> Result<()> {
        let kind = kind_of(path, metadata)?;
        let inode = self.log.assign_inode(metadata);
        let mut attrs = basic_attrs(metadata);
        // Which flags a new inode inherits from its directory depends on the filesystem.
        let may_inherit =
            dentry.as_ref().is_none_or(|dentry| self.log.sync_flags(dentry.dir).any());
        if may_inherit && matches!(kind, InodeKind::File | InodeKind::Dir) {
            attrs.sync_flags = if_exists(read_sync_flags(path))?.unwrap_or_default();
        }
        self.log_call(exit, Change::Create { inode, dentry, kind, attrs })
    }

    /// Logs that a name was unlinked, or was renamed to somewhere outside the data directory.
    fn log_removal(&mut self, exit: CallExit, named: ResolvedName) -> Result<()> {
        let Some(dentry) = named.dentry else {
            self.outside.record_name_change(&named.path);
            return Ok(());
        };
        self.log_call(exit, Change::Unlink { dentry })
    }

    /// Logs that a file from outside the data directory was linked or renamed to `named`.
    fn log_move_in(&mut self, exit: CallExit, named: ResolvedName) -> Result<()> {
        let Some(dentry) = named.dentry else {
            self.outside.record_name_change(&named.path);
            return Ok(());
        };
        let origin = self.origin(exit)?;
        let import_origin = self.origin(exit.named("move in"))?;
        let inode = self.import(exit, &named.path, import_origin)?;
        match self.log.tree.entry(&dentry) {
            None => self.log.push(Change::Link { inode, dentry }, origin).map(drop),
            Some(old) if old == inode => Ok(()),
            // The real rename replaced the old file atomically. To model that, link the file into
            // an unreachable directory and rename it from there.
            Some(_) => {
                let dir = self.log.tree.next_inode();
                let from = Dentry { dir, name: dentry.name.clone() };
                let (kind, attrs) = (InodeKind::Dir, Attrs::default());
                for change in [
                    Change::Create { inode: dir, dentry: None, kind, attrs },
                    Change::Link { inode, dentry: from.clone() },
                    Change::Sync { inode: dir, scope: SyncScope::AlreadyDurable },
                ] {
                    self.log.push(change, import_origin)?;
                }
                self.log.push(Change::Rename { from, to: dentry }, origin).map(drop)
            }
        }
    }

    /// Whether a file outside the data directory has no unsynced changes that we know of.
    pub(super) fn is_clean_outside(&self, file: &Metadata) -> bool {
        !self.outside.is_dirty(file) && !self.log.moved_out_unsynced(file)
    }

    /// Logs the creation of the file or tree at `path`, which came from outside the data directory,
    /// without a name for its root. Each inode is as durable as the workload had made it outside.
    fn import(&mut self, exit: CallExit, path: &Path, origin: CallOrigin) -> Result<Inode> {
        let (mut inodes, mut clean, mut mapped) = (Vec::new(), Vec::new(), Vec::new());
        let entries = read_all(path, DirOwner::Brownout, &mut self.log.spool)?;
        for WalkEntry { parent, metadata, kind, attrs, content } in entries {
            let dentry = parent.map(|(dir, name)| Dentry { dir: inodes[dir], name });
            if let Some(inode) = self.log.inode(&metadata) {
                if let Some(dentry) = dentry {
                    self.log.push(Change::Link { inode, dentry }, origin)?;
                }
                inodes.push(inode);
                continue;
            }
            let tracked = self.take_outside(&metadata);
            let is_clean = tracked.is_some() || self.is_clean_outside(&metadata);
            let content = tracked.as_ref().map_or(content, |tracked| tracked.durable.clone());
            let inode = self.log.assign_inode(&metadata);
            self.log.push(Change::Create { inode, dentry, kind, attrs }, origin)?;
            let runs = content.allocated_runs();
            for run in runs.iter().flat_map(|run| run.chunks(IMPORT_BYTES)) {
                self.log.write(inode, run.start, &content.read(run), origin)?;
            }
            if self.log.size(inode) != content.size() {
                self.log.push(Change::Resize { inode, size: content.size() }, origin)?;
            }
            if is_clean {
                clean.push(inode);
            }
            if let Some(tracked) = tracked {
                mapped.push((inode, tracked));
            }
            inodes.push(inode);
        }
        for inode in clean {
            self.log.push(Change::Sync { inode, scope: SyncScope::AlreadyDurable }, origin)?;
        }
        for (inode, tracked) in mapped {
            self.track_moved_in(exit, inode, tracked)?;
        }
        Ok(inodes[0])
    }
}

/// The path in a `sockaddr_un`, unless the address is of another family or is abstract.
fn socket_path(tracee: Tracee, pointer: u64, len: u64) -> io::Result<Option<PathBuf>> {
    let mut address = vec![0; (len as u32 as usize).min(size_of::<libc::sockaddr_un>())];
    if_exists(tracee.read(pointer, &mut address))?;
    let name = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes()).unwrap_or_default();
    let path: Vec<u8> = name.iter().copied().take_while(|&byte| byte != 0).collect();
    if path.is_empty() { Ok(None) } else { tracee.resolve(libc::AT_FDCWD, path) }
}
