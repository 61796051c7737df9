//! Models extended attributes and access control lists, as `xattr(7)` and `acl(5)` specify them.

use std::collections::BTreeSet;

use libc::{
    E2BIG, EACCES, EEXIST, ENODATA, ENOSPC, EPERM, ERANGE, S_ISGID, S_ISVTX, XATTR_CREATE,
    XATTR_REPLACE,
};

use super::node::{NodeId, READ, WRITE};
use super::verifier::Verifier;
use crate::call::{ACCESS_ACL, DEFAULT_ACL, FileKind, FileRef, XattrValue};
use crate::call_result::CallOutput;
use crate::mismatch::ResultField;

const MAX_NAME_BYTES: usize = 255;
const MAX_VALUE_BYTES: usize = 1 << 16;
/// The bytes of attributes that every filesystem must accept on one file. Beyond this, each
/// filesystem sets its own limit.
const MIN_CAPACITY: usize = 200;

impl Verifier<'_> {
    fn xattr(&self, id: NodeId, name: &str) -> Option<XattrValue> {
        match name {
            ACCESS_ACL => self[id].full_acl().map(XattrValue::Acl),
            DEFAULT_ACL => self[id].default_acl.map(XattrValue::Acl),
            _ => self[id].xattrs.as_ref()?.get(name).copied(),
        }
    }

    /// Adds the errors for reading or writing the attribute `name`. `hidden` is the errno for a
    /// namespace that this caller or file type cannot use.
    fn require_xattr(&self, id: NodeId, name: &str, wanted: u32, hidden: i32) {
        let node = &self[id];
        self.must_fail(name.len() > MAX_NAME_BYTES, &[ERANGE]);
        match name.split('.').next() {
            Some("trusted") => self.must_fail(!self.credentials.is_privileged, &[hidden]),
            Some("system") => self.must_fail(wanted == WRITE && !self.owns(id), &[EPERM]),
            _ => {
                self.must_fail(!matches!(node.kind, FileKind::File | FileKind::Dir), &[hidden]);
                let is_sticky_dir = node.is_dir() && node.mode & S_ISVTX != 0;
                self.must_fail(wanted == WRITE && is_sticky_dir && !self.owns(id), &[EPERM]);
                self.require_permission(id, wanted);
            }
        }
    }

    /// Models `setxattr`, or `removexattr` if `value` is `None`.
    pub(super) fn set_xattr(
        &mut self,
        target: &FileRef,
        name: &str,
        value: Option<XattrValue>,
        flags: u32,
    ) -> Option<()> {
        let id = self.require_file(target)?;
        self.require_xattr(id, name, WRITE, EPERM);
        let exists = self.xattr(id, name).is_some();
        let len = value.map_or(0, |value| value.bytes().len());
        self.must_fail(flags.cast_signed() == XATTR_CREATE && exists, &[EEXIST]);
        self.must_fail(flags.cast_signed() == XATTR_REPLACE && !exists, &[ENODATA]);
        self.must_fail(len > MAX_VALUE_BYTES, &[E2BIG]);
        self.must_fail(name == DEFAULT_ACL && !self[id].is_dir(), &[EACCES]);
        let stored = self[id].xattrs.iter().flatten();
        let used: usize = stored.map(|(name, value)| name.len() + value.bytes().len()).sum();
        let is_large = used + name.len() + len > MIN_CAPACITY;
        self.may_fail(value.is_some() && is_large, &[ENOSPC, E2BIG, ERANGE]);
        self.succeeded()?;
        let is_outsider =
            !self.credentials.is_privileged && !self.credentials.is_in_group(self[id].gid);
        let node = &mut self[id];
        let acl = if let Some(XattrValue::Acl(acl)) = value { Some(acl) } else { None };
        let xattrs = node.xattrs.get_or_insert_default();
        match (name, value) {
            (ACCESS_ACL, _) => {
                node.acl = acl;
                if let Some(acl) = acl {
                    node.mode = node.mode & 0o7000 | acl[0] << 6 | acl[4] << 3 | acl[5];
                }
                node.unspecified_bits |= node.mode & S_ISGID;
                // Setting an ACL changes the mode, so the set-group-ID rule of `chmod(2)` applies.
                if is_outsider && acl.is_some() {
                    node.clear_bits(node.effective_setid_bits() & S_ISGID);
                }
            }
            (DEFAULT_ACL, _) => node.default_acl = acl,
            (_, Some(value)) => xattrs.extend([(name.to_owned(), value)]),
            (_, None) => xattrs.retain(|other, _| other != name),
        }
        node.expect_new_ctime();
        Some(())
    }

    pub(super) fn get_xattr(&self, target: &FileRef, name: &str, buf_len: usize) -> Option<()> {
        let id = self.require_file(target)?;
        self.require_xattr(id, name, READ, ENODATA);
        let value = self.ok_or_failed(self.xattr(id, name).ok_or(ENODATA))?.bytes();
        self.must_fail((1..value.len()).contains(&buf_len), &[ERANGE]);
        match buf_len {
            0 => self.returned_number("size of the value".into(), value.len() as u64),
            _ => self.returned_bytes(ResultField::XattrValue, &value, 0),
        }
    }

    pub(super) fn list_xattrs(&self, target: &FileRef, buf_len: usize) -> Option<()> {
        let id = self.require_file(target)?;
        let names = self[id].xattrs.iter().flatten().map(|(name, _)| name.as_str());
        let wanted: BTreeSet<&str> = names
            .filter(|name| self.credentials.is_privileged || !name.starts_with("trusted."))
            .collect();
        // The system may add attributes outside `user.`, and may list names that the caller cannot
        // read.
        let is_ours = |name: &&str| name.starts_with("user.") || wanted.contains(name);
        let least: usize = wanted.iter().map(|name| name.len() + 1).sum();
        self.must_fail((1..least).contains(&buf_len), &[ERANGE]);
        match self.succeeded()? {
            CallOutput::Bytes(bytes) => {
                let text = String::from_utf8_lossy(bytes);
                let mut got: Vec<&str> = text.split('\0').filter(is_ours).collect();
                got.sort_unstable();
                let wanted = Vec::from_iter(wanted);
                if got == wanted {
                    return Some(());
                }
                self.fatal("attributes", format!("{wanted:?}"), format!("{got:?}"))
            }
            &CallOutput::Number(size) if size < least as u64 => {
                self.fatal("size of the list", format_args!("at least {least}"), size)
            }
            _ => Some(()),
        }
    }
}
