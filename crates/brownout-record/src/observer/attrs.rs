//! Calls that set a mode, an owner, a time or an extended attribute.
//!
//! Their effects depend on who calls and on each other, so the file is read afterwards instead.

use std::io;
use std::path::PathBuf;

use brownout_model::{AttrChange, Attrs, Change, Inode};

use super::{Observer, Return};
use crate::RecordError;
use crate::calls::Target;
use crate::snapshot::{basic_attrs, modified, read_extended};
use crate::tracee::Tracee;

pub(crate) struct Intent {
    inode: Inode,
    path: PathBuf,
    follow: bool,
    sets_time: bool,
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
            let path = if metadata.is_dir() { path.canonicalize().unwrap_or(path) } else { path };
            Some(Intent { inode: self.log.inode(&metadata)?, path, follow, sets_time })
        }))
    }

    pub(super) fn leave_attr(
        &mut self,
        done: Return,
        Intent { inode, path, follow, sets_time }: Intent,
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
        for change in changes {
            let caller = self.caller(done, done.call)?;
            self.log.push(Change::Attr { inode, change }, caller)?;
        }
        Ok(())
    }
}
