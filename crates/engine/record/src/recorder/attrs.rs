//! Records calls that set a mode, an owner, a time, an extended attribute or inode flags.
//!
//! Their effects depend on the caller's privileges and on each other, so the recorder reads the
//! attributes back after the call instead of predicting them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use brownout_dirtree::{basic_attrs, mtime_nanos, read_sync_flags, read_xattrs};
use brownout_model::{AttrChange, Attrs, Change, Inode};
use rustix::fs::{Mode, OFlags};

use super::{SyscallRecorder, SyscallReturn};
use crate::RecordError;
use crate::syscalls::FileArg;
use crate::tracee::Tracee;

/// A running call that sets attributes, and a path by which to read them back.
pub(crate) struct PendingAttr {
    inode: Inode,
    path: PathBuf,
    follow: bool,
    sets_time: bool,
    /// Keeps open the descriptor that `path` goes through, if it is one of ours.
    _held: Option<OwnedFd>,
}

impl SyscallRecorder {
    pub(super) fn enter_attr(
        &self,
        tracee: Tracee,
        target: FileArg,
        sets_time: bool,
    ) -> io::Result<Option<PendingAttr>> {
        Ok(tracee.resolve_file(target)?.and_then(|(metadata, path, follow)| {
            // Hold a directory open: a path through it may stop resolving once its mode changes.
            let open =
                // brownout: allow(error-as-fact) if the open fails, the path is used instead
                || rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
            let held = metadata.is_dir().then(open).flatten();
            let (path, follow) = held.as_ref().map_or((path, follow), |held| {
                (format!("/proc/self/fd/{}", held.as_raw_fd()).into(), true)
            });
            Some(PendingAttr {
                inode: self.log.inode(&metadata)?,
                path,
                follow,
                sets_time,
                _held: held,
            })
        }))
    }

    pub(super) fn exit_attr(
        &mut self,
        exit: SyscallReturn,
        PendingAttr { inode, path, follow, sets_time, _held }: PendingAttr,
    ) -> Result<(), RecordError> {
        let (Some(metadata), Some(node)) =
            (exit.tracee.stat(&path, follow)?, self.log.tree().node(inode))
        else {
            return Ok(());
        };
        let (old, Attrs { mode, uid, gid, .. }) = (&node.attrs, basic_attrs(&metadata));
        let mut changes = Vec::new();
        changes.extend(
            ((mode, uid, gid) != (old.mode, old.uid, old.gid)).then_some(AttrChange::Access {
                mode,
                uid,
                gid,
            }),
        );
        changes.extend(
            (sets_time && metadata.is_file()).then(|| AttrChange::Mtime(mtime_nanos(&metadata))),
        );
        if exit.call.ends_with("xattr") && (metadata.is_file() || metadata.is_dir()) {
            let new = read_xattrs(&path)?;
            let set = new.keys().filter(|name| old.xattrs.get(*name) != new.get(*name));
            let removed = old.xattrs.keys().filter(|name| !new.contains_key(*name));
            changes.extend(set.chain(removed).map(|name| AttrChange::Xattr {
                name: name.clone(),
                value: new.get(name).cloned(),
            }));
        }
        if exit.call == "chattr" && (metadata.is_file() || metadata.is_dir()) {
            let flags = read_sync_flags(&path)?;
            changes.extend((flags != old.sync_flags).then_some(AttrChange::SyncFlags(flags)));
        }
        for change in changes {
            let origin = self.origin(exit, exit.call)?;
            self.log.push(Change::Attr { inode, change }, origin)?;
        }
        Ok(())
    }
}
