//! The model's inodes, with the rules for permissions, file creation and set-id bits.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use libc::{S_ISGID, S_ISUID, S_ISVTX, S_IXGRP};

use super::PosixModel;
use super::content::SparseData;
use crate::call::{Acl, FileKind, TEST_DEVICE, XattrValue};
use crate::identity::{MEMBER, STRANGER};
use crate::mismatch::ResultField;

pub(super) const READ: u32 = 4;
pub(super) const WRITE: u32 = 2;
pub(super) const SEARCH: u32 = 1;
pub(super) const SET_ID: u32 = S_ISUID | S_ISGID;

/// An index into the model's list of inodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct NodeId(pub(super) usize);

/// What the next `stat` must show for one of a file's timestamps.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ExpectedTime {
    Unchanged,
    Later,
    #[default]
    Any,
    Set(i128),
}

/// The expected state of one file, of any type.
#[derive(Clone, Default)]
pub(super) struct ModelInode {
    pub(super) kind: FileKind,
    pub(super) mode: u32,
    /// The mode bits that the standards leave unspecified, so that either value is accepted.
    pub(super) unspecified_bits: u32,
    pub(super) uid: u32,
    pub(super) gid: u32,
    /// A second group that is also accepted, until `stat` shows which group the file has.
    pub(super) alternative_gid: Option<u32>,
    /// The number of directory entries that name this file, not counting `.` and `..`.
    pub(super) links: u64,
    pub(super) ino: Option<u64>,
    pub(super) device: (u32, u32),
    pub(super) content: SparseData,
    pub(super) target: String,
    pub(super) entries: BTreeMap<String, NodeId>,
    pub(super) parent: NodeId,
    /// `None` until an attribute is first set, so that other cases make no xattr calls.
    pub(super) xattrs: Option<BTreeMap<String, XattrValue>>,
    /// The access ACL. Its owner, mask and other entries are ignored, because `mode` holds them.
    pub(super) acl: Option<Acl>,
    pub(super) default_acl: Option<Acl>,
    /// The timestamps that `stat` last showed, and the model's epoch at that time.
    pub(super) last_times: Option<([i128; 3], u32)>,
    /// The expectations for the atime, mtime and ctime.
    pub(super) next_times: [ExpectedTime; 3],
    /// Whether this is an `O_TMPFILE` file that may still be linked.
    pub(super) is_linkable: bool,
    /// The fields that have been reported as wrong, so that each is reported only once.
    pub(super) reported_fields: Vec<ResultField>,
}

impl ModelInode {
    pub(super) fn new(kind: FileKind, mode: u32, uid: u32, gid: u32) -> Self {
        Self { kind, mode, uid, gid, device: TEST_DEVICE, ..Self::default() }
    }

    pub(super) fn is_dir(&self) -> bool {
        self.kind == FileKind::Dir
    }

    pub(super) fn expect_new_ctime(&mut self) {
        self.next_times[2] = ExpectedTime::Later;
    }

    pub(super) fn expect_new_mtime(&mut self) {
        (self.next_times[1], self.next_times[2]) = (ExpectedTime::Later, ExpectedTime::Later);
    }

    /// Accepts any timestamps at the next `stat`, except those that already had to advance.
    pub(super) fn allow_new_times(&mut self) {
        for time in &mut self.next_times {
            if *time != ExpectedTime::Later {
                *time = ExpectedTime::Any;
            }
        }
    }

    /// Accepts that the set-id bits are either kept or cleared.
    pub(super) fn allow_setid_loss(&mut self) {
        self.unspecified_bits |= self.mode & SET_ID;
    }

    pub(super) fn clear_bits(&mut self, bits: u32) {
        (self.mode, self.unspecified_bits) = (self.mode & !bits, self.unspecified_bits & !bits);
    }

    /// The set-id bits that would take effect if this file were executed.
    pub(super) fn effective_setid_bits(&self) -> u32 {
        match (self.kind, self.mode) {
            (FileKind::File, mode) if mode & S_IXGRP != 0 => SET_ID,
            (FileKind::File, mode) if mode & 0o111 != 0 => S_ISUID,
            _ => 0,
        }
    }

    /// The access ACL, if there is one, with its owner, mask and other entries taken from the mode.
    pub(super) fn full_acl(&self) -> Option<Acl> {
        self.acl.map(|acl| {
            [self.mode >> 6 & 7, acl[1], acl[2], acl[3], self.mode >> 3 & 7, self.mode & 7]
        })
    }
}

impl Index<NodeId> for PosixModel {
    type Output = ModelInode;

    fn index(&self, id: NodeId) -> &ModelInode {
        &self.nodes[id.0]
    }
}

impl IndexMut<NodeId> for PosixModel {
    fn index_mut(&mut self, id: NodeId) -> &mut ModelInode {
        &mut self.nodes[id.0]
    }
}

impl PosixModel {
    /// Whether the caller has all of the permissions `wanted`, by the algorithm in `acl(5)`.
    pub(super) fn permits(&self, id: NodeId, wanted: u32) -> bool {
        let (node, caller) = (&self[id], &self.credentials);
        let grants = |bits: u32| bits & wanted == wanted;
        if caller.is_privileged {
            return wanted & SEARCH == 0 || node.is_dir() || node.mode & 0o111 != 0;
        }
        let (mask, acl) = (node.mode >> 3, node.acl.unwrap_or([7; 6]));
        let groups = [
            (caller.is_in_group(node.gid), acl[2]),
            (node.acl.is_some() && caller.is_in_group(STRANGER), acl[3]),
        ];
        if caller.uid == node.uid {
            grants(node.mode >> 6)
        } else if node.acl.is_some() && caller.uid == MEMBER {
            grants(acl[1] & mask)
        } else if groups.iter().any(|(is_member, _)| *is_member) {
            groups.iter().any(|(is_member, bits)| *is_member && grants(bits & mask))
        } else {
            grants(node.mode)
        }
    }

    pub(super) fn owns(&self, id: NodeId) -> bool {
        self.credentials.is_privileged || self.credentials.uid == self[id].uid
    }

    /// Adds an inode, as if the caller had created it in `dir` with `mode`. It has no name yet.
    pub(super) fn new_inode(&mut self, dir: NodeId, kind: FileKind, mode: u32) -> NodeId {
        let (parent, caller) = (&self[dir], &self.credentials);
        let inherits_group = parent.mode & S_ISGID != 0;
        let acl = parent.default_acl.filter(|_| kind != FileKind::Symlink);
        let allowed = acl.map_or(!self.umask, |acl| 0o7000 | acl[0] << 6 | acl[4] << 3 | acl[5]);
        let gid = if inherits_group { parent.gid } else { caller.gid };
        let mut node = ModelInode::new(kind, mode & allowed, caller.uid, gid);
        // POSIX lets a new file inherit the group of any directory, and leaves the bits above 0777
        // unspecified.
        let parent_gid = parent.alternative_gid.unwrap_or(parent.gid);
        (node.alternative_gid, node.unspecified_bits) = (Some(parent_gid), mode & 0o7000);
        (node.acl, node.last_times) = (acl, parent.last_times);
        node.next_times = [ExpectedTime::Later; 3];
        match kind {
            FileKind::Symlink => node.unspecified_bits = 0o7777,
            FileKind::Dir => {
                node.mode = node.mode & !SET_ID | if inherits_group { S_ISGID } else { 0 };
                node.unspecified_bits &=
                    if inherits_group { !(S_ISGID | S_ISVTX) } else { !S_ISVTX };
                node.unspecified_bits |=
                    if self.params.has_bsd_groups { node.mode & S_ISGID } else { 0 };
                node.default_acl = acl;
            }
            // Linux honours the set-id bits (see `open(2)`), but nobody may create a set-group-ID
            // executable for a group that they are not in.
            FileKind::File => {
                let is_in = |gid: u32| caller.is_privileged || caller.is_in_group(gid);
                let keeps_both = is_in(gid) && is_in(parent_gid);
                node.unspecified_bits &= if keeps_both { !SET_ID } else { !S_ISUID };
                node.clear_bits(if is_in(gid) { 0 } else { node.effective_setid_bits() & S_ISGID });
            }
            _ => {}
        }
        self.nodes.push(node);
        NodeId(self.nodes.len() - 1)
    }

    /// Updates the timestamps and set-id bits of `id` after the caller has changed its data.
    pub(super) fn record_write(&mut self, id: NodeId) {
        let is_non_owner = !self.owns(id);
        let node = &mut self[id];
        node.expect_new_mtime();
        // POSIX allows clearing the bits and does not require it. The model does, because an
        // executable that another user has modified must not keep its owner's privileges.
        node.clear_bits(if is_non_owner { node.effective_setid_bits() } else { 0 });
        node.allow_setid_loss();
    }
}
