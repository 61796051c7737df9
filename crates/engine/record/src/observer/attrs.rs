//! Calls that set a mode, an owner, a time, an extended attribute or inode flags.
//!
//! Their effects depend on who calls and on each other, so the file is read afterwards instead.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use brownout_dirtree::{basic_attrs, modified, read_extended, read_sync_flags};
use brownout_model::{AttrChange, Attrs, Change, Inode};
use rustix::fs::{Mode, OFlags};

use super::{Observer, Return};
use crate::RecordError;
use crate::calls::Target;
use crate::tracee::Tracee;

pub(crate) struct Intent {
    inode: Inode,
    path: PathBuf,
    follow: bool,
    sets_time: bool,
    /// What `path` goes through, if it is one of our own descriptors.
    _held: Option<OwnedFd>,
}

impl Observer {
    pub(super) fn enter_attr(
        &self,
        tracee: Tracee,
        target: Target,
        sets_time: bool,
    ) -> io::Result<Option<Intent>> {
        Ok(tracee.target(target)?.and_then(|(metadata, path, follow)| {
            // A path that goes through the directory may not lead to it once its mode has changed.
            let open =
                // brownout: allow(error-as-fact) the path is used in its place
                || rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
            let held = metadata.is_dir().then(open).flatten();
            let (path, follow) = held.as_ref().map_or((path, follow), |held| {
                (format!("/proc/self/fd/{}", held.as_raw_fd()).into(), true)
            });
            Some(Intent { inode: self.log.inode(&metadata)?, path, follow, sets_time, _held: held })
        }))
    }

    pub(super) fn leave_attr(
        &mut self,
        done: Return,
        Intent { inode, path, follow, sets_time, _held }: Intent,
    ) -> Result<(), RecordError> {
        let (Some(metadata), Some(node)) =
            (done.tracee.stat(&path, follow)?, self.log.tree().node(inode))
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
            (sets_time && metadata.is_file()).then(|| AttrChange::Modified(modified(&metadata))),
        );
        if done.call.ends_with("xattr") && (metadata.is_file() || metadata.is_dir()) {
            let new = read_extended(&path)?;
            let set = new.keys().filter(|name| old.extended.get(*name) != new.get(*name));
            let removed = old.extended.keys().filter(|name| !new.contains_key(*name));
            changes.extend(set.chain(removed).map(|name| AttrChange::Extended {
                name: name.clone(),
                value: new.get(name).cloned(),
            }));
        }
        if done.call == "chattr" && (metadata.is_file() || metadata.is_dir()) {
            let flags = read_sync_flags(&path)?;
            changes.extend((flags != old.sync_flags).then_some(AttrChange::SyncFlags(flags)));
        }
        for change in changes {
            let caller = self.caller(done, done.call)?;
            self.log.push(Change::Attr { inode, change }, caller)?;
        }
        Ok(())
    }
}
