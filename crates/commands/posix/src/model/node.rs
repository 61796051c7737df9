//! One file of any type, and who may do what to it.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use libc::{S_ISGID, S_ISUID, S_ISVTX, S_IXGRP};

use super::Model;
use super::content::Content;
use crate::call::{Acl, Kind, Value};
use crate::identity::Who;

pub(super) const READ: u32 = 4;
pub(super) const WRITE: u32 = 2;
pub(super) const SEARCH: u32 = 1;
pub(super) const SET_ID: u32 = S_ISUID | S_ISGID;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Id(pub(super) usize);

/// What a time must be when it is next seen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Due {
    Same,
    Later,
    Any,
    Set(i128),
}

#[derive(Clone)]
pub(super) struct Node {
    pub(super) kind: Kind,
    pub(super) mode: u32,
    /// The bits of the mode that the filesystem may choose.
    pub(super) open_bits: u32,
    pub(super) uid: u32,
    pub(super) gid: u32,
    /// Another group that it may have.
    pub(super) other_gid: Option<u32>,
    /// How many names it has.
    pub(super) links: u64,
    pub(super) ino: Option<u64>,
    pub(super) device: (u32, u32),
    pub(super) content: Content,
    pub(super) target: String,
    pub(super) entries: BTreeMap<String, Id>,
    pub(super) parent: Id,
    /// There are none until one has been set.
    pub(super) xattrs: Option<BTreeMap<String, Value>>,
    /// Its owner's, its mask's and others' permissions are those of the mode.
    pub(super) acl: Option<Acl>,
    pub(super) default_acl: Option<Acl>,
    /// Its times as they were last seen, and in which epoch.
    pub(super) seen: Option<([i128; 3], u32)>,
    pub(super) due: [Due; 3],
    /// Whether it was made with no name, and may be given one.
    pub(super) is_linkable: bool,
    /// What has been reported as wrong, and is not again.
    pub(super) muted: Vec<&'static str>,
}

impl Node {
    pub(super) fn new(kind: Kind, mode: u32, uid: u32, gid: u32) -> Self {
        Self {
            kind,
            mode,
            open_bits: 0,
            uid,
            gid,
            other_gid: None,
            links: 0,
            ino: None,
            device: crate::call::DEVICE,
            content: Content::default(),
            target: String::new(),
            entries: BTreeMap::new(),
            parent: super::ROOT,
            xattrs: None,
            acl: None,
            default_acl: None,
            seen: None,
            due: [Due::Any; 3],
            is_linkable: false,
            muted: Vec::new(),
        }
    }

    pub(super) fn is_dir(&self) -> bool {
        self.kind == Kind::Dir
    }

    pub(super) fn changed(&mut self) {
        self.due[2] = Due::Later;
    }

    pub(super) fn modified(&mut self) {
        (self.due[1], self.due[2]) = (Due::Later, Due::Later);
    }

    /// Its times may or may not have been updated.
    pub(super) fn perhaps_modified(&mut self) {
        self.due.iter_mut().filter(|due| **due != Due::Later).for_each(|due| *due = Due::Any);
    }

    pub(super) fn clear_bits(&mut self, bits: u32) {
        (self.mode, self.open_bits) = (self.mode & !bits, self.open_bits & !bits);
    }

    /// The set-id bits that make it run as someone else.
    pub(super) fn potent_bits(&self) -> u32 {
        match (self.kind, self.mode) {
            (Kind::File, mode) if mode & S_IXGRP != 0 => SET_ID,
            (Kind::File, mode) if mode & 0o111 != 0 => S_ISUID,
            _ => 0,
        }
    }

    /// Its whole access list, if it has one.
    pub(super) fn full_acl(&self) -> Option<Acl> {
        self.acl.map(|acl| {
            [self.mode >> 6 & 7, acl[1], acl[2], acl[3], self.mode >> 3 & 7, self.mode & 7]
        })
    }
}

impl Index<Id> for Model {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.0]
    }
}

impl IndexMut<Id> for Model {
    fn index_mut(&mut self, id: Id) -> &mut Node {
        &mut self.nodes[id.0]
    }
}

impl Model {
    /// Whether the caller has all of the permissions `wanted`, by `acl(5)`.
    pub(super) fn may(&self, id: Id, wanted: u32) -> bool {
        let (node, caller) = (&self[id], &self.caller);
        let grants = |bits: u32| bits & wanted == wanted;
        if caller.is_privileged {
            return wanted & SEARCH == 0 || node.is_dir() || node.mode & 0o111 != 0;
        }
        let (mask, acl) = (node.mode >> 3, node.acl.unwrap_or([7; 6]));
        let groups = [
            (caller.is_in(node.gid), acl[2]),
            (node.acl.is_some() && caller.is_in(Who::STRANGER), acl[3]),
        ];
        match () {
            () if caller.uid == node.uid => grants(node.mode >> 6),
            () if node.acl.is_some() && caller.uid == Who::FRIEND => grants(acl[1] & mask),
            () if groups.iter().any(|(is_member, _)| *is_member) => {
                groups.iter().any(|(is_member, bits)| *is_member && grants(bits & mask))
            }
            () => grants(node.mode),
        }
    }

    pub(super) fn owns(&self, id: Id) -> bool {
        self.caller.is_privileged || self.caller.uid == self[id].uid
    }

    /// Whether the sticky bit of `dir` keeps the caller from taking the name of `id` away.
    pub(super) fn is_stuck(&self, dir: Id, id: Id) -> bool {
        self[dir].mode & S_ISVTX != 0 && !self.owns(dir) && !self.owns(id)
    }

    /// A new file, with no name yet, that the caller makes in `dir` with `mode`.
    pub(super) fn create(&mut self, dir: Id, kind: Kind, mode: u32) -> Id {
        let (parent, caller) = (&self[dir], &self.caller);
        let inherits_group = parent.mode & S_ISGID != 0;
        let acl = parent.default_acl.filter(|_| kind != Kind::Symlink);
        let allowed = acl.map_or(!self.umask, |acl| 0o7000 | acl[0] << 6 | acl[4] << 3 | acl[5]);
        let mut node = Node::new(
            kind,
            mode & allowed,
            caller.uid,
            if inherits_group { parent.gid } else { caller.gid },
        );
        // POSIX lets any directory hand down its group, and leaves the bits above 0777 open.
        (node.other_gid, node.open_bits) =
            (Some(parent.other_gid.unwrap_or(parent.gid)), mode & 0o7000);
        (node.acl, node.seen, node.due) = (acl, parent.seen, [Due::Later; 3]);
        match kind {
            Kind::Symlink => node.open_bits = 0o7777,
            Kind::Dir => {
                node.mode = node.mode & !SET_ID | if inherits_group { S_ISGID } else { 0 };
                node.open_bits &= if inherits_group { !(S_ISGID | S_ISVTX) } else { !S_ISVTX };
                node.open_bits |= if self.facts.has_bsd_groups { node.mode & S_ISGID } else { 0 };
                node.default_acl = acl;
            }
            // Linux honours the set-id bits, by `open(2)`, but nobody may make a program that runs as a group that they are not in.
            Kind::File => {
                let is_in = |gid: u32| caller.is_privileged || caller.is_in(gid);
                node.open_bits &= if is_in(node.gid) && node.other_gid.is_none_or(is_in) {
                    !SET_ID
                } else {
                    !S_ISUID
                };
                node.clear_bits(if is_in(node.gid) { 0 } else { node.potent_bits() & S_ISGID });
            }
            _ => {}
        }
        self.nodes.push(node);
        Id(self.nodes.len() - 1)
    }

    /// The caller has changed the bytes of `id`.
    pub(super) fn wrote(&mut self, id: Id) {
        let is_stranger = !self.owns(id);
        let node = &mut self[id];
        node.modified();
        // POSIX only allows this. But a program that someone else has rewritten must not keep its owner's rights.
        node.clear_bits(if is_stranger { node.potent_bits() } else { 0 });
        node.open_bits |= node.mode & SET_ID;
    }
}
