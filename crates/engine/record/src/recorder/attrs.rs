//! Records calls that set a mode, an owner, a time, an extended attribute or inode flags.
//!
//! Their effects depend on the caller's privileges and on each other, so the recorder reads the
//! attributes back after the call instead of predicting them.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use brownout_dirtree::{basic_attrs, mtime_nanos, read_sync_flags, read_xattrs};
use brownout_model::{AttrChange, Attrs, Change, Inode};
use rustix::fs::{Mode, OFlags};

use super::{CallExit, SyscallRecorder};
use crate::error::Result;
use crate::syscalls::{AttrKind, FileArg};
use crate::tracee::{Tracee, own_fd_path};

/// A running call that sets attributes, and a path by which to read them back.
pub(crate) struct PendingAttr {
    inode: Inode,
    path: PathBuf,
    follow: bool,
    kind: AttrKind,
    /// Keeps open the descriptor that `path` goes through, if it is one of ours.
    _held: Option<OwnedFd>,
}

impl SyscallRecorder {
    pub(super) fn enter_attr(
        &self,
        tracee: Tracee,
        target: FileArg,
        kind: AttrKind,
    ) -> io::Result<Option<PendingAttr>> {
        let Some((metadata, path, follow)) = tracee.resolve_file(target)? else { return Ok(None) };
        let Some(inode) = self.log.inode(&metadata) else { return Ok(None) };
        let mut pending = PendingAttr { inode, path, follow, kind, _held: None };
        // Hold a directory open: a path through it may stop resolving once its mode changes.
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        if metadata.is_dir()
            // brownout: allow(wildcard-error) if the open fails, the path is used instead
            && let Ok(held) = rustix::fs::open(&pending.path, flags, Mode::empty())
        {
            pending.path = own_fd_path(&held);
            pending.follow = true;
            pending._held = Some(held);
        }
        Ok(Some(pending))
    }

    pub(super) fn exit_attr(&mut self, exit: CallExit, pending: PendingAttr) -> Result<()> {
        let PendingAttr { inode, path, follow, kind, _held } = pending;
        let Some(metadata) = exit.tracee.stat(&path, follow)? else { return Ok(()) };
        let Some(old) = self.log.tree.node(inode).map(|node| &node.attrs) else { return Ok(()) };
        let Attrs { mode, uid, gid, .. } = basic_attrs(&metadata);
        let mut changes = Vec::new();
        if (mode, uid, gid) != (old.mode, old.uid, old.gid) {
            changes.push(AttrChange::Access { mode, uid, gid });
        }
        if kind == AttrKind::Mtime && metadata.is_file() {
            changes.push(AttrChange::Mtime(mtime_nanos(&metadata)));
        }
        let is_file_or_dir = metadata.is_file() || metadata.is_dir();
        if matches!(kind, AttrKind::SetXattr | AttrKind::RemoveXattr) && is_file_or_dir {
            let new = read_xattrs(&path)?;
            let set = new.keys().filter(|name| old.xattrs.get(*name) != new.get(*name));
            let removed = old.xattrs.keys().filter(|name| !new.contains_key(*name));
            for name in set.chain(removed) {
                let (name, value) = (name.clone(), new.get(name).cloned());
                changes.push(AttrChange::Xattr { name, value });
            }
        }
        if kind == AttrKind::InodeFlags && is_file_or_dir {
            let flags = read_sync_flags(&path)?;
            if flags != old.sync_flags {
                changes.push(AttrChange::SyncFlags(flags));
            }
        }
        for change in changes {
            self.log_call(exit, Change::Attr { inode, change })?;
        }
        Ok(())
    }
}
