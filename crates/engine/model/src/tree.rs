//! A directory tree, keyed by inode. Copies share all that they have in common.

mod base;
mod digest;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use rpds::{RedBlackTreeMapSync, VectorSync};

use self::base::Changes;
use crate::content::Content;
use crate::name::{Name, TreePath};
use crate::shift::Shift;
use crate::trace::{AttrChange, Change, Place};
use crate::units::{Inode, MAX_FILE_BYTES};

/// What an inode holds besides its contents.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attrs {
    /// Permission bits.
    pub mode: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The modification time in nanoseconds since 1970, if it was found or set rather than left to
    /// the clock.
    pub modified: Option<i64>,
    /// Extended attributes.
    pub extended: BTreeMap<Bytes, Bytes>,
    /// The inode flags that bear on durability.
    pub sync_flags: SyncFlags,
}

/// The inode flags that make changes synchronous, as ioctl_iflags(2) describes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SyncFlags {
    /// `FS_SYNC_FL`, which `chattr +S` sets.
    pub sync: bool,
    /// `FS_DIRSYNC_FL`, which `chattr +D` sets.
    pub dirsync: bool,
}

impl SyncFlags {
    /// Whether either flag is set.
    pub fn any(self) -> bool {
        self.sync || self.dirsync
    }
}

/// The type of an inode, with all that a new one of that type holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Dir,
    /// A symbolic link and its target.
    Symlink(Bytes),
    /// A named pipe.
    Fifo,
    /// The name of a Unix socket.
    Socket,
}

/// An inode's contents.
#[derive(Clone, Debug)]
pub enum Body {
    /// A regular file's bytes.
    File(Content),
    /// A directory's entries.
    Dir(RedBlackTreeMapSync<Name, Inode>),
    /// A symbolic link's target.
    Symlink(Bytes),
    /// A named pipe.
    Fifo,
    /// The name of a Unix socket.
    Socket,
}

/// One inode.
#[derive(Clone, Debug)]
pub struct Node {
    /// Its contents.
    pub body: Body,
    /// Its attributes.
    pub attrs: Arc<Attrs>,
    /// Whether it was written after [`Attrs::modified`] was set, which puts that time out of date.
    pub written: bool,
}

impl Node {
    /// Its type.
    pub fn kind(&self) -> Kind {
        match &self.body {
            Body::File(_) => Kind::File,
            Body::Dir(_) => Kind::Dir,
            Body::Symlink(target) => Kind::Symlink(target.clone()),
            Body::Fifo => Kind::Fifo,
            Body::Socket => Kind::Socket,
        }
    }
}

/// Why a change does not fit the tree that it was applied to.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidChange(pub(crate) &'static str);

/// Every inode that a trace has had so far. Those that no name leads to are not part of its state.
#[derive(Clone, Debug)]
pub struct Tree {
    nodes: VectorSync<Node>,
    changes: Changes,
}

impl Tree {
    /// An empty data directory.
    pub fn new(attrs: Attrs) -> Self {
        let mut tree = Self { nodes: VectorSync::new_sync(), changes: Changes::default() };
        tree.add(&Kind::Dir, attrs);
        tree
    }

    /// The number that the next new inode takes.
    pub fn next_inode(&self) -> Inode {
        Inode(self.nodes.len() as u32)
    }

    /// The inode with this number.
    pub fn node(&self, inode: Inode) -> Option<&Node> {
        self.nodes.get(inode.index())
    }

    /// The bytes of `inode`, if it is a regular file.
    pub fn content(&self, inode: Inode) -> Option<&Content> {
        match &self.node(inode)?.body {
            Body::File(content) => Some(content),
            _ => None,
        }
    }

    /// Whether `inode` is a directory.
    pub fn is_dir(&self, inode: Inode) -> bool {
        matches!(self.node(inode), Some(Node { body: Body::Dir(_), .. }))
    }

    /// The inode that `place` names.
    pub fn entry(&self, place: &Place) -> Option<Inode> {
        self.child(place.dir, &place.name)
    }

    /// The inode that `name` leads to in `dir`.
    pub fn child(&self, dir: Inode, name: &Name) -> Option<Inode> {
        self.child_named(dir, name.as_bytes())
    }

    /// As [`Self::child`], for bytes that may be no name.
    pub fn child_named(&self, dir: Inode, name: &[u8]) -> Option<Inode> {
        self.entries(dir)?.get(name).copied()
    }

    fn entries(&self, dir: Inode) -> Option<&RedBlackTreeMapSync<Name, Inode>> {
        match &self.node(dir)?.body {
            Body::Dir(entries) => Some(entries),
            _ => None,
        }
    }

    /// The inode at `path`. Symbolic links are not followed.
    pub fn lookup(&self, path: &[u8]) -> Option<Inode> {
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(Inode::ROOT, |dir, name| self.child_named(dir, name))
    }

    /// Every path below the data directory, each directory before its entries.
    pub fn paths(&self) -> Vec<(TreePath, Place, Inode)> {
        let mut found = Vec::new();
        let mut entered = vec![false; self.nodes.len()];
        let mut queue = vec![(TreePath::default(), Inode::ROOT)];
        while let Some((path, dir)) = queue.pop() {
            let Some(Node { body: Body::Dir(entries), .. }) = self.node(dir) else { continue };
            if std::mem::replace(&mut entered[dir.index()], true) {
                continue;
            }
            for (name, &inode) in entries {
                let path = path.join(name);
                if self.is_dir(inode) {
                    queue.push((path.clone(), inode));
                }
                found.push((path, Place { dir, name: name.clone() }, inode));
            }
        }
        found
    }

    /// Does what `change` says. After an error the tree is as it was.
    pub fn apply(&mut self, change: &Change) -> Result<(), InvalidChange> {
        match change {
            Change::Create { inode, place, kind, attrs } => {
                require(*inode == self.next_inode(), "a new inode is out of sequence")?;
                place.iter().try_for_each(|place| self.require_free(place))?;
                self.add(kind, attrs.clone());
                place.iter().for_each(|place| self.set_entry(place, Some(*inode)));
            }
            Change::Link { inode, place } => {
                require(self.node(*inode).is_some(), UNKNOWN_INODE)?;
                self.require_free(place)?;
                self.set_entry(place, Some(*inode));
            }
            Change::Unlink { place } => {
                require(self.entry(place).is_some(), UNKNOWN_NAME)?;
                self.set_entry(place, None);
            }
            Change::Rename { from, to } | Change::Exchange { from, to } => {
                let (moved, other) = (self.entry(from), self.entry(to));
                let swap = matches!(change, Change::Exchange { .. });
                require(moved.is_some() && (other.is_some() || !swap), UNKNOWN_NAME)?;
                require(moved != other, "both names are one inode")?;
                require(self.is_dir(to.dir), NOT_A_DIRECTORY)?;
                self.set_entry(from, other.filter(|_| swap));
                self.set_entry(to, moved);
            }
            Change::Write { inode, offset, data } => {
                require(offset.saturating_add(data.len() as u64) <= MAX_FILE_BYTES, TOO_LARGE)?;
                self.content_mut(*inode).ok_or(InvalidChange(NOT_A_FILE))?.write(*offset, data);
            }
            Change::Zero { inode, span } => {
                self.content_mut(*inode).ok_or(InvalidChange(NOT_A_FILE))?.zero(*span);
            }
            Change::Resize { inode, size } => {
                require(*size <= MAX_FILE_BYTES, TOO_LARGE)?;
                self.content_mut(*inode).ok_or(InvalidChange(NOT_A_FILE))?.set_size(*size);
            }
            Change::Shift { inode, shift } => {
                let size = self.content(*inode).ok_or(InvalidChange(NOT_A_FILE))?.size();
                let fits = match shift {
                    Shift::Collapse(span) => span.end <= size,
                    Shift::Insert(span) => span.start < size && span.len() <= MAX_FILE_BYTES - size,
                };
                require(fits && !shift.span().is_empty(), "the range does not fit the file")?;
                self.content_mut(*inode).ok_or(InvalidChange(NOT_A_FILE))?.shift(*shift);
            }
            Change::Attr { inode, change } => {
                let node = self.node_mut(*inode).ok_or(InvalidChange(UNKNOWN_INODE))?;
                let attrs = Arc::make_mut(&mut node.attrs);
                match change {
                    AttrChange::Access { mode, uid, gid } => {
                        (attrs.mode, attrs.uid, attrs.gid) = (*mode, *uid, *gid)
                    }
                    AttrChange::Modified(time) => {
                        (attrs.modified, node.written) = (Some(*time), false)
                    }
                    AttrChange::Extended { name, value: Some(value) } => {
                        attrs.extended.insert(name.clone(), value.clone());
                    }
                    AttrChange::Extended { name, value: None } => {
                        attrs.extended.remove(name);
                    }
                    AttrChange::SyncFlags(flags) => attrs.sync_flags = *flags,
                }
            }
            Change::Sync { inode, .. }
            | Change::FailedSync { inode, .. }
            | Change::Hint { inode } => {
                require(self.node(*inode).is_some(), UNKNOWN_INODE)?;
            }
            Change::SyncAll | Change::Ack { .. } | Change::Fault { .. } => {}
        }
        Ok(())
    }

    /// Replaces the bytes of `inode`, if it is a regular file, and leaves its time alone.
    pub fn set_content(&mut self, inode: Inode, content: Content) {
        if let Some(Node { body: Body::File(old), .. }) = self.node_mut(inode) {
            *old = content;
        }
    }

    pub(crate) fn set_attrs(&mut self, inode: Inode, attrs: Arc<Attrs>) {
        if let Some(node) = self.node_mut(inode) {
            node.attrs = attrs;
        }
    }

    /// Makes `place` lead to `inode`, or to nothing, whatever it led to before.
    pub fn set_entry(&mut self, place: &Place, inode: Option<Inode>) {
        self.changes.note_entry(place, inode);
        if let Some(Node { body: Body::Dir(entries), .. }) = self.node_mut(place.dir) {
            match inode {
                Some(inode) => entries.insert_mut(place.name.clone(), inode),
                None => drop(entries.remove_mut(&place.name)),
            }
        }
    }

    fn node_mut(&mut self, inode: Inode) -> Option<&mut Node> {
        self.changes.note_inode(inode);
        self.nodes.get_mut(inode.index())
    }

    fn content_mut(&mut self, inode: Inode) -> Option<&mut Content> {
        let Node { body: Body::File(content), written, .. } = self.node_mut(inode)? else {
            return None;
        };
        *written = true;
        Some(content)
    }

    fn add(&mut self, kind: &Kind, attrs: Attrs) {
        let body = match kind {
            Kind::File => Body::File(Content::default()),
            Kind::Dir => Body::Dir(RedBlackTreeMapSync::new_sync()),
            Kind::Symlink(target) => Body::Symlink(target.clone()),
            Kind::Fifo => Body::Fifo,
            Kind::Socket => Body::Socket,
        };
        self.nodes.push_back_mut(Node { body, attrs: Arc::new(attrs), written: false });
    }

    fn require_free(&self, place: &Place) -> Result<(), InvalidChange> {
        require(self.is_dir(place.dir), NOT_A_DIRECTORY)?;
        require(self.entry(place).is_none(), "the name is already taken")
    }
}

const UNKNOWN_INODE: &str = "the inode does not exist";
const UNKNOWN_NAME: &str = "the name does not exist";
const NOT_A_DIRECTORY: &str = "the parent is not a directory";
const NOT_A_FILE: &str = "the inode is not a regular file";
const TOO_LARGE: &str = "the file would be larger than 1 PiB";

fn require(holds: bool, otherwise: &'static str) -> Result<(), InvalidChange> {
    if holds { Ok(()) } else { Err(InvalidChange(otherwise)) }
}
