//! Models `access`, `chmod`, `chown` and `utimensat`.

use libc::{EACCES, EINVAL, EPERM, S_ISGID, S_ISVTX};

use super::node::{ExpectedTime, WRITE};
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FileKind, FileRef, NewTime};
use crate::clock::{SECOND, nanoseconds};

impl Verifier<'_> {
    pub(super) fn access(&self, path: &str, mode: u32) -> Option<()> {
        let id = self.ok_or_failed(self.lookup(path, FollowLink::Always))?;
        self.require_permission(id, mode);
        self.succeeded().map(drop)
    }

    pub(super) fn chmod(&mut self, target: &FileRef, mode: u32) -> Option<()> {
        let id = self.require_file(target)?;
        self.must_fail(!self.owns(id), &[EPERM]);
        self.succeeded()?;
        let is_privileged = self.credentials.is_privileged;
        let is_member = self.credentials.is_in_group(self[id].gid);
        let node = &mut self[id];
        node.mode = mode;
        // The sticky bit has a meaning only on a directory, so other files need not keep it.
        node.unspecified_bits = if is_privileged || node.is_dir() { 0 } else { mode & S_ISVTX };
        match node.kind {
            _ if is_privileged || is_member => {}
            FileKind::File => node.clear_bits(S_ISGID),
            _ => node.unspecified_bits |= mode & S_ISGID,
        }
        node.expect_new_ctime();
        Some(())
    }

    pub(super) fn chown(
        &mut self,
        target: &FileRef,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Option<()> {
        let id = self.require_file(target)?;
        let node = &self[id];
        let is_no_op = uid.is_none() && gid.is_none();
        let is_allowed = self.owns(id)
            && uid.is_none_or(|uid| uid == node.uid)
            && gid.is_none_or(|gid| gid == node.gid || self.credentials.is_in_group(gid));
        self.must_fail(!(self.credentials.is_privileged || is_allowed || is_no_op), &[EPERM]);
        self.may_fail(!self.owns(id), &[EPERM]);
        self.succeeded()?;
        let node = &mut self[id];
        (node.uid, node.gid) = (uid.unwrap_or(node.uid), gid.unwrap_or(node.gid));
        node.alternative_gid = node.alternative_gid.filter(|_| gid.is_none());
        node.clear_bits(if is_no_op { 0 } else { node.effective_setid_bits() });
        node.allow_setid_loss();
        node.next_times[2] = if is_no_op { ExpectedTime::Any } else { ExpectedTime::Later };
        Some(())
    }

    pub(super) fn utimes(&mut self, target: &FileRef, times: [NewTime; 2]) -> Option<()> {
        for time in times {
            if let NewTime::At(seconds, nanos) = time {
                self.must_fail(!(0..SECOND).contains(&i128::from(nanos)), &[EINVAL]);
                // POSIX rejects a time that is out of range, whereas Linux clamps it.
                self.may_fail(!(0..=i32::MAX.into()).contains(&seconds), &[EINVAL]);
            }
        }
        let id = self.require_file(target)?;
        match times {
            [NewTime::Omit, NewTime::Omit] => {}
            [NewTime::Now, NewTime::Now] => {
                self.must_fail(!self.owns(id) && !self.permits(id, WRITE), &[EACCES])
            }
            _ => self.must_fail(!self.owns(id), &[EPERM]),
        }
        self.succeeded()?;
        let node = &mut self[id];
        for (expected, time) in node.next_times.iter_mut().zip(times) {
            *expected = match time {
                NewTime::Now => ExpectedTime::Later,
                NewTime::At(seconds, nanos) => {
                    ExpectedTime::Set(nanoseconds(seconds, nanos as u64))
                }
                NewTime::Omit => continue,
            };
        }
        let is_no_op = times == [NewTime::Omit; 2];
        node.next_times[2] = if is_no_op { ExpectedTime::Any } else { ExpectedTime::Later };
        Some(())
    }
}
