//! Follows each regular file through a trace: its names, its contents, and how it is destroyed.

use std::collections::{HashMap, HashSet};

use brownout_model::{
    Change, CrashPoint, Dentry, DurabilityPoints, Inode, InodeBody, OpId, SyncScope, TreePath,
};

use crate::invariants::walk::FileWalk;

/// An index into [`FileLifetimes::files`].
pub(super) type FileId = usize;

/// A file's contents at a moment when the program may have considered them complete: the start,
/// a sync, a rename, a link, an acknowledgement, or the file's end.
#[derive(Clone, Copy)]
pub(super) struct FileSnapshot {
    pub(super) at: CrashPoint,
    pub(super) size: u64,
    pub(super) digest: u128,
    /// The first point at which no crash can lose these bytes.
    pub(super) durable_from: CrashPoint,
}

/// How a file is destroyed: removed, replaced by a rename, or truncated to zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Destruction {
    Removed,
    RenamedOver,
    Truncated,
}

/// One lifetime of a regular file. Truncating a file to zero ends one lifetime and begins another.
pub(super) struct FileLifetime {
    pub(super) inode: Inode,
    pub(super) created_at: CrashPoint,
    /// Every path that the file has had, oldest first, each with the next file to take that path.
    pub(super) names: Vec<(TreePath, Option<FileId>)>,
    /// The last operation that gave one of this file's paths to another file.
    pub(super) name_taken_at: Option<OpId>,
    /// The file's non-empty snapshots, oldest first.
    pub(super) snapshots: Vec<FileSnapshot>,
    pub(super) writes: Vec<OpId>,
    /// The operations that changed or cut off bytes of a snapshot, each with its lowest offset.
    pub(super) overwrites: Vec<(OpId, u64)>,
    /// The syncs that named this file and followed a write to it.
    pub(super) syncs: Vec<OpId>,
    pub(super) end: Option<(OpId, Destruction)>,
    current_names: Vec<TreePath>,
    data_durable_from: CrashPoint,
}

impl FileLifetime {
    /// The size of its last contents.
    pub(super) fn size(&self) -> u64 {
        self.snapshots.last().map_or(0, |snapshot| snapshot.size)
    }

    /// The digest of its last contents, unless it is empty.
    pub(super) fn digest(&self) -> Option<u128> {
        self.snapshots.last().map(|snapshot| snapshot.digest)
    }

    pub(super) fn last_path(&self) -> Option<&TreePath> {
        self.names.last().map(|(path, _)| path)
    }

    pub(super) fn ends_by(&self, how: Destruction) -> bool {
        self.end.is_some_and(|(_, end)| end == how)
    }

    /// The index of the first snapshot at or after `point`, or the number of snapshots if none is.
    pub(super) fn first_snapshot_from(&self, point: CrashPoint) -> usize {
        self.snapshots.partition_point(|snapshot| snapshot.at < point)
    }

    /// Whether its last name is a name of `other` with a suffix, as `log.1.gz` is of `log`.
    pub(super) fn is_named_after(&self, other: &Self) -> bool {
        let Some(own) = self.last_path() else { return false };
        other.names.iter().any(|(path, _)| {
            let suffix = last_component(own).strip_prefix(last_component(path));
            suffix.and_then(<[u8]>::first).is_some_and(u8::is_ascii_punctuation)
        })
    }
}

fn last_component(path: &TreePath) -> &[u8] {
    path.as_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// The lifetimes of all the regular files in a trace.
#[derive(Default)]
pub(super) struct FileLifetimes {
    pub(super) files: Vec<FileLifetime>,
    /// The writes to all files, in order.
    pub(super) writes: Vec<(OpId, FileId)>,
    /// The paths that exist at the start or the end, or that something was renamed to. Any other
    /// path is temporary.
    pub(super) permanent_paths: HashSet<TreePath>,
    /// The paths of the directories that are removed, each with the operations that remove it.
    pub(super) removed_dirs: HashMap<TreePath, Vec<OpId>>,
    /// For each inode, the first point from which no crash can leave it without a path.
    pub(super) name_durable_from: Vec<CrashPoint>,
}

/// Replays a trace one operation at a time to build its [`FileLifetimes`].
struct LifetimeBuilder<'a> {
    durability: &'a DurabilityPoints<'a>,
    walk: FileWalk<'a>,
    now: CrashPoint,
    lifetimes: FileLifetimes,
    current: HashMap<Inode, FileId>,
    dir_paths: HashMap<Inode, TreePath>,
    last_holders: HashMap<TreePath, FileId>,
    /// Each directory entry that was made: the inode, its directory, and when it is durable.
    entries: Vec<(Inode, Inode, CrashPoint)>,
}

impl FileLifetimes {
    pub(super) fn new(durability: &DurabilityPoints<'_>) -> Self {
        let timeline = durability.timeline();
        let start = &timeline.trace().start;
        let mut builder = LifetimeBuilder {
            durability,
            walk: FileWalk::new(timeline),
            now: CrashPoint(0),
            lifetimes: Self::default(),
            current: HashMap::new(),
            dir_paths: HashMap::new(),
            last_holders: HashMap::new(),
            entries: Vec::new(),
        };
        builder.attach(Inode::ROOT, TreePath::default(), true);
        for op in timeline.ops() {
            builder.apply(op);
        }
        builder.snapshot_all();
        let LifetimeBuilder { walk: FileWalk { tree, .. }, mut lifetimes, entries, .. } = builder;
        lifetimes.permanent_paths.extend(tree.paths().into_iter().map(|(path, ..)| path));
        lifetimes.name_durable_from =
            name_durability(start.next_inode(), tree.next_inode(), &entries);
        lifetimes
    }

    /// Whether the directory that last held `file` is removed.
    pub(super) fn dir_is_removed(&self, file: &FileLifetime) -> bool {
        file.last_path().is_some_and(|path| self.removed_dirs.contains_key(&path.parent()))
    }
}

/// For each inode, the first point at which a chain of entries from the root to it is durable.
fn name_durability(
    first_new: Inode,
    end: Inode,
    entries: &[(Inode, Inode, CrashPoint)],
) -> Vec<CrashPoint> {
    let mut durable_from = vec![CrashPoint(0); first_new.0 as usize];
    durable_from.resize(end.0 as usize, CrashPoint::NEVER);
    // A directory can get its own name after its entries, so one pass is not always enough.
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for &(inode, dir, point) in entries {
            let through_dir = point.max(durable_from[dir.0 as usize]);
            if through_dir < durable_from[inode.0 as usize] {
                (durable_from[inode.0 as usize], has_changed) = (through_dir, true);
            }
        }
    }
    durable_from
}

impl LifetimeBuilder<'_> {
    fn apply(&mut self, op: OpId) {
        let change = self.durability.timeline().change(op);
        self.now = op.after();
        if let Change::Resize { inode, size: 0 } = change {
            self.snapshot(*inode);
        }
        let [moved, replaced] = self.walk.apply(op);
        match change {
            Change::Create { inode, dentry: place, .. } => {
                self.file_of(*inode);
                if let Some(place) = place {
                    self.link(op, *inode, place, false);
                }
            }
            Change::Link { inode, dentry: place } => self.link(op, *inode, place, false),
            Change::Unlink { dentry } => self.unlink(op, moved, dentry, Destruction::Removed),
            Change::Rename { from, to } => {
                self.unlink(op, replaced, to, Destruction::RenamedOver);
                self.rename(op, moved, from, to);
            }
            Change::Exchange { from, to } => {
                self.rename(op, moved, from, to);
                self.rename(op, replaced, to, from);
            }
            Change::Resize { inode, size: 0 } => self.truncate(op, *inode),
            Change::Resize { inode, size: offset } | Change::Write { inode, offset, .. } => {
                self.write(op, *inode, *offset);
            }
            Change::Zero { inode, span } => self.write(op, *inode, span.start),
            Change::Shift { inode, shift } => self.write(op, *inode, shift.span().start),
            Change::SyncAll
            | Change::Sync { scope: SyncScope::Filesystem, .. }
            | Change::Ack { .. } => self.snapshot_all(),
            Change::Sync { inode, .. } => {
                if let Some(&id) = self.current.get(inode) {
                    let file = &mut self.lifetimes.files[id];
                    if file.writes.last() > file.syncs.last() {
                        file.syncs.push(op);
                    }
                    self.snapshot(*inode);
                }
            }
            Change::Attr { .. }
            | Change::FailedSync { .. }
            | Change::Evict { .. }
            | Change::SyncHint { .. }
            | Change::Fault { .. }
            | Change::Restart => {}
        }
    }

    /// The current lifetime of `inode`, which is started if needed. `None` unless it is a regular
    /// file.
    fn file_of(&mut self, inode: Inode) -> Option<FileId> {
        self.walk.tree.content(inode)?;
        let next = self.lifetimes.files.len();
        let id = *self.current.entry(inode).or_insert(next);
        if id == next {
            self.lifetimes.files.push(FileLifetime {
                inode,
                created_at: self.now,
                names: Vec::new(),
                name_taken_at: None,
                snapshots: Vec::new(),
                writes: Vec::new(),
                overwrites: Vec::new(),
                syncs: Vec::new(),
                end: None,
                current_names: Vec::new(),
                data_durable_from: self.now,
            });
            self.walk.dirty.insert(inode);
        }
        Some(id)
    }

    fn path_of(&self, place: &Dentry) -> Option<TreePath> {
        self.dir_paths.get(&place.dir).map(|dir| dir.join(&place.name))
    }

    /// `inode` and every inode below it, with the paths that they have if `inode` is at `path`.
    fn subtree(&self, inode: Inode, path: TreePath) -> Vec<(Inode, TreePath)> {
        let (mut all, mut next) = (vec![(inode, path)], 0);
        while let Some((inode, path)) = all.get(next).cloned() {
            if let Some(InodeBody::Dir(entries)) = self.walk.tree.node(inode).map(|node| &node.body)
            {
                all.extend(entries.iter().map(|(name, child)| (*child, path.join(name))));
            }
            next += 1;
        }
        all
    }

    fn link(&mut self, op: OpId, inode: Inode, place: &Dentry, is_permanent: bool) {
        self.entries.push((inode, place.dir, self.durability.durable_from(op)));
        if let Some(path) = self.path_of(place) {
            self.attach(inode, path, is_permanent);
        }
    }

    fn attach(&mut self, top: Inode, path: TreePath, is_permanent: bool) {
        for (inode, path) in self.subtree(top, path) {
            if self.walk.tree.is_dir(inode) {
                self.dir_paths.insert(inode, path);
                continue;
            }
            let Some(id) = self.file_of(inode) else { continue };
            self.snapshot(inode);
            let previous = self.last_holders.insert(path.clone(), id).filter(|&other| other != id);
            if let Some(previous) = previous {
                let mut names = self.lifetimes.files[previous].names.iter_mut().rev();
                if let Some((_, successor)) = names.find(|(name, _)| *name == path) {
                    *successor = Some(id);
                }
                self.lifetimes.files[previous].name_taken_at = self.now.last_op();
            }
            if is_permanent {
                self.lifetimes.permanent_paths.insert(path.clone());
            }
            let file = &mut self.lifetimes.files[id];
            file.names.retain(|(name, _)| *name != path);
            file.names.push((path.clone(), None));
            file.current_names.push(path);
        }
    }

    fn rename(&mut self, op: OpId, moved: Option<Inode>, from: &Dentry, to: &Dentry) {
        let (Some(inode), old_path) = (moved, self.path_of(from)) else { return };
        self.link(op, inode, to, true);
        if let Some(path) = old_path {
            self.detach(op, inode, path, Destruction::Removed);
        }
    }

    fn unlink(&mut self, op: OpId, removed: Option<Inode>, place: &Dentry, end: Destruction) {
        let Some((inode, path)) = removed.zip(self.path_of(place)) else { return };
        if self.walk.tree.is_dir(inode) {
            self.lifetimes.removed_dirs.entry(path.clone()).or_default().push(op);
        }
        self.detach(op, inode, path, end);
    }

    fn detach(&mut self, op: OpId, top: Inode, path: TreePath, end: Destruction) {
        for (inode, path) in self.subtree(top, path) {
            if self.dir_paths.get(&inode) == Some(&path) {
                self.dir_paths.remove(&inode);
            }
            let Some(&id) = self.current.get(&inode) else { continue };
            self.snapshot(inode);
            let file = &mut self.lifetimes.files[id];
            file.current_names.retain(|name| *name != path);
            if file.current_names.is_empty() {
                file.end = Some((op, end));
                self.current.remove(&inode);
            }
        }
    }

    fn truncate(&mut self, op: OpId, inode: Inode) {
        let Some(id) = self.current.remove(&inode) else { return };
        let file = &mut self.lifetimes.files[id];
        file.end = Some((op, Destruction::Truncated));
        for path in std::mem::take(&mut file.current_names) {
            self.attach(inode, path, false);
        }
    }

    fn write(&mut self, op: OpId, inode: Inode, offset: u64) {
        let Some(&id) = self.current.get(&inode) else { return };
        let file = &mut self.lifetimes.files[id];
        if file.snapshots.last().is_some_and(|last| offset < last.size) {
            file.overwrites.push((op, offset));
        }
        file.writes.push(op);
        file.data_durable_from = file.data_durable_from.max(self.durability.durable_from(op));
        self.lifetimes.writes.push((op, id));
    }

    fn snapshot(&mut self, inode: Inode) {
        let Some(content) = self.walk.snapshot(inode) else { return };
        let Some(&id) = self.current.get(&inode).filter(|_| content.size() > 0) else { return };
        let file = &mut self.lifetimes.files[id];
        let (size, digest, durable_from) =
            (content.size(), content.digest(), file.data_durable_from);
        file.snapshots.push(FileSnapshot { at: self.now, size, digest, durable_from });
    }

    fn snapshot_all(&mut self) {
        for inode in self.walk.dirty_inodes() {
            self.snapshot(inode);
        }
    }
}
