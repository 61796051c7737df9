//! Extended attributes and access control lists, by `xattr(7)` and `acl(5)`.

use std::collections::BTreeSet;

use libc::{
    E2BIG, EACCES, EEXIST, ENODATA, ENOSPC, EPERM, ERANGE, S_ISGID, S_ISVTX, XATTR_CREATE,
    XATTR_REPLACE,
};

use super::Model;
use super::judge::Judge;
use super::node::{Id, READ, WRITE};
use crate::answer::Reply;
use crate::call::{ACCESS_ACL, DEFAULT_ACL, Kind, Target, Value};

const MOST_NAME_BYTES: usize = 255;
const MOST_VALUE_BYTES: usize = 1 << 16;
/// A filesystem sets its own limit on a file's attributes, and any is taken to hold this much.
const LEAST_ROOM: usize = 200;

impl Model {
    fn xattr(&self, id: Id, name: &str) -> Option<Value> {
        match name {
            ACCESS_ACL => self[id].full_acl().map(Value::Acl),
            DEFAULT_ACL => self[id].default_acl.map(Value::Acl),
            _ => self[id].xattrs.as_ref()?.get(name).copied(),
        }
    }

    /// The errors of using the attribute `name` for what is `wanted`. `hidden` is that where there can be none.
    fn require_xattr(&self, judge: &mut Judge<'_>, id: Id, name: &str, wanted: u32, hidden: i32) {
        let node = &self[id];
        judge.must(name.len() > MOST_NAME_BYTES, &[ERANGE]);
        match name.split('.').next() {
            Some("trusted") => judge.must(!self.caller.is_privileged, &[hidden]),
            Some("system") => judge.must(wanted == WRITE && !self.owns(id), &[EPERM]),
            _ => {
                judge.must(!matches!(node.kind, Kind::File | Kind::Dir), &[hidden]);
                judge.must(
                    wanted == WRITE && node.is_dir() && node.mode & S_ISVTX != 0 && !self.owns(id),
                    &[EPERM],
                );
                judge.must(!self.may(id, wanted), &[EACCES]);
            }
        }
    }

    /// With no `value` it is removed.
    pub(super) fn set_xattr(
        &mut self,
        judge: &mut Judge<'_>,
        target: &Target,
        name: &str,
        value: Option<Value>,
        flags: u32,
    ) -> Option<()> {
        let id = judge.given(self.find(target))?;
        self.require_xattr(judge, id, name, WRITE, EPERM);
        let (is_there, len) =
            (self.xattr(id, name).is_some(), value.map_or(0, |value| value.bytes().len()));
        judge.must(flags.cast_signed() == XATTR_CREATE && is_there, &[EEXIST]);
        judge.must(flags.cast_signed() == XATTR_REPLACE && !is_there, &[ENODATA]);
        judge.must(len > MOST_VALUE_BYTES, &[E2BIG]);
        judge.must(name == DEFAULT_ACL && !self[id].is_dir(), &[EACCES]);
        let used: usize = self[id]
            .xattrs
            .iter()
            .flatten()
            .map(|(name, value)| name.len() + value.bytes().len())
            .sum();
        judge
            .may(value.is_some() && used + name.len() + len > LEAST_ROOM, &[ENOSPC, E2BIG, ERANGE]);
        judge.settle()?;
        let is_outsider = !self.caller.is_privileged && !self.caller.is_in(self[id].gid);
        let node = &mut self[id];
        let (acl, xattrs) = (
            if let Some(Value::Acl(acl)) = value { Some(acl) } else { None },
            node.xattrs.get_or_insert_default(),
        );
        match (name, value) {
            (ACCESS_ACL, _) => {
                node.acl = acl;
                node.mode = acl.map_or(node.mode, |acl| {
                    node.mode & 0o7000 | acl[0] << 6 | acl[4] << 3 | acl[5]
                });
                node.open_bits |= node.mode & S_ISGID;
                // It is a change of mode, and so has the rule of `chmod(2)`.
                node.clear_bits(if is_outsider && acl.is_some() {
                    node.potent_bits() & S_ISGID
                } else {
                    0
                });
            }
            (DEFAULT_ACL, _) => node.default_acl = acl,
            (_, Some(value)) => xattrs.extend([(name.to_owned(), value)]),
            (_, None) => xattrs.retain(|other, _| other != name),
        }
        node.changed();
        Some(())
    }

    pub(super) fn get_xattr(
        &mut self,
        judge: &mut Judge<'_>,
        target: &Target,
        name: &str,
        room: usize,
    ) -> Option<()> {
        let id = judge.given(self.find(target))?;
        self.require_xattr(judge, id, name, READ, ENODATA);
        let value = judge.given(self.xattr(id, name).ok_or(ENODATA))?.bytes();
        judge.must((1..value.len()).contains(&room), &[ERANGE]);
        match judge.settle()? {
            Reply::Bytes(bytes) => judge.bytes("value", bytes, &value, 0),
            size => judge.number("size of the value", size, value.len() as u64),
        }
    }

    pub(super) fn list_xattrs(
        &mut self,
        judge: &mut Judge<'_>,
        target: &Target,
        room: usize,
    ) -> Option<()> {
        let id = judge.given(self.find(target))?;
        let names = self[id].xattrs.iter().flatten().map(|(name, _)| name.as_str());
        let wanted: BTreeSet<&str> = names
            .filter(|name| self.caller.is_privileged || !name.starts_with("trusted."))
            .collect();
        // The system may add its own outside `user`, and need not hide the names that the caller cannot read.
        let is_ours = |name: &&str| name.starts_with("user.") || wanted.contains(name);
        let least: usize = wanted.iter().map(|name| name.len() + 1).sum();
        judge.must((1..least).contains(&room), &[ERANGE]);
        match judge.settle()? {
            Reply::Bytes(bytes) => {
                let text = String::from_utf8_lossy(bytes);
                let mut got: Vec<&str> = text.split('\0').filter(is_ours).collect();
                got.sort_unstable();
                if got.iter().eq(&wanted) {
                    Some(())
                } else {
                    judge.fatal(
                        "attributes",
                        format_args!("{:?}", Vec::from_iter(wanted)),
                        format_args!("{got:?}"),
                    )
                }
            }
            &Reply::Number(size) if size < least as u64 => {
                judge.fatal("size of the list", format_args!("at least {least}"), size)
            }
            _ => Some(()),
        }
    }
}
