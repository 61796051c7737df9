//! Follows each regular file through a trace: its names, its contents, and how it ends.

use std::collections::{HashMap, HashSet};

use brownout_model::{Body, Change, Durability, Inode, OpId, Place, Point, Shift, Tree, TreePath};

/// An index into [`Lifetimes::files`].
pub(super) type FileId = usize;

/// A file's contents at a moment when the program may have considered them complete: the start,
/// a sync, a rename, a link, an acknowledgement, or the file's end.
#[derive(Clone, Copy)]
pub(super) struct Snapshot {
    pub(super) at: Point,
    pub(super) size: u64,
    pub(super) digest: u128,
    /// The first point at which no crash can lose these bytes.
    pub(super) durable_from: Point,
}

/// How a file's contents stop being reachable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Removed,
    RenamedOver,
    Truncated,
}

/// One life of a regular file. Truncating a file to zero ends one life and begins another.
pub(super) struct File {
    pub(super) inode: Inode,
    pub(super) born: Point,
    /// Every path that it has had, oldest first, each with the file that took that path next.
    pub(super) names: Vec<(TreePath, Option<FileId>)>,
    /// The last operation that gave one of those paths to another file.
    pub(super) name_taken_at: Option<OpId>,
    /// Oldest first. None is empty.
    pub(super) snapshots: Vec<Snapshot>,
    pub(super) writes: Vec<OpId>,
    /// The operations that changed or cut off bytes of a snapshot, each with its lowest offset.
    pub(super) overwrites: Vec<(OpId, u64)>,
    /// The syncs that named this file and followed a write to it.
    pub(super) syncs: Vec<OpId>,
    pub(super) end: Option<(OpId, End)>,
    current_names: Vec<TreePath>,
    data_durable_from: Point,
}

impl File {
    /// The size of its last contents.
    pub(super) fn size(&self) -> u64 {
        self.snapshots.last().map_or(0, |snapshot| snapshot.size)
    }

    /// The digest of its last contents, unless it is empty.
    pub(super) fn digest(&self) -> Option<u128> {
        self.snapshots.last().map(|snapshot| snapshot.digest)
    }

    /// Whether its last name is a name of `other` with a suffix, as `log.1.gz` is of `log`.
    pub(super) fn is_named_after(&self, other: &Self) -> bool {
        let Some((own, _)) = self.names.last() else { return false };
        other.names.iter().any(|(path, _)| {
            let suffix = last_component(own).strip_prefix(last_component(path));
            suffix.and_then(<[u8]>::first).is_some_and(u8::is_ascii_punctuation)
        })
    }
}

fn last_component(path: &TreePath) -> &[u8] {
    path.as_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// The files of a trace.
pub(super) struct Lifetimes {
    pub(super) files: Vec<File>,
    /// The writes to all files, in order.
    pub(super) writes: Vec<(OpId, FileId)>,
    /// The paths that exist at the start or the end, or that something was renamed to. Any other
    /// path is temporary.
    pub(super) permanent_paths: HashSet<TreePath>,
    /// The paths of the directories that are removed, each with the operations that remove it.
    pub(super) removed_dirs: HashMap<TreePath, Vec<OpId>>,
    /// By inode, the first point at which no crash can leave it without a path.
    pub(super) name_durable_from: Vec<Point>,
}

struct Pass<'a> {
    durability: &'a Durability<'a>,
    tree: Tree,
    now: Point,
    found: Lifetimes,
    current: HashMap<Inode, FileId>,
    dir_paths: HashMap<Inode, TreePath>,
    last_holders: HashMap<TreePath, FileId>,
    /// The files that have been written since their last snapshot.
    dirty: HashSet<FileId>,
    /// Each directory entry that was made: the inode, its directory, and when it is durable.
    entries: Vec<(Inode, Inode, Point)>,
}

impl Lifetimes {
    pub(super) fn new(durability: &Durability<'_>) -> Self {
        let timeline = durability.timeline();
        let start = &timeline.trace().start;
        let mut pass = Pass {
            durability,
            tree: start.clone(),
            now: Point(0),
            found: Self {
                files: Vec::new(),
                writes: Vec::new(),
                permanent_paths: HashSet::new(),
                removed_dirs: HashMap::new(),
                name_durable_from: Vec::new(),
            },
            current: HashMap::new(),
            dir_paths: HashMap::new(),
            last_holders: HashMap::new(),
            dirty: HashSet::new(),
            entries: Vec::new(),
        };
        pass.attach(Inode::ROOT, TreePath::default(), true);
        for op in timeline.ops() {
            pass.apply(op);
        }
        pass.snapshot_all();
        let Pass { tree, mut found, entries, .. } = pass;
        found.permanent_paths.extend(tree.paths().into_iter().map(|(path, ..)| path));
        found.name_durable_from = name_durability(start.next_inode(), tree.next_inode(), &entries);
        found
    }
}

/// By inode, when some chain of entries from the root to it is durable.
fn name_durability(first_new: Inode, end: Inode, entries: &[(Inode, Inode, Point)]) -> Vec<Point> {
    let mut durable_from = vec![Point(0); first_new.0 as usize];
    durable_from.resize(end.0 as usize, Point::NEVER);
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

impl Pass<'_> {
    fn apply(&mut self, op: OpId) {
        let change = self.durability.timeline().change(op);
        self.now = op.after();
        let (moved, replaced) = match change {
            Change::Unlink { place } => (None, self.tree.entry(place)),
            Change::Rename { from, to } | Change::Exchange { from, to } => {
                (self.tree.entry(from), self.tree.entry(to))
            }
            _ => (None, None),
        };
        if let Change::Resize { inode, size: 0 } = change
            && let Some(&id) = self.current.get(inode)
        {
            self.snapshot(id);
        }
        // The timeline has applied every operation already.
        if self.tree.apply(change).is_err() {
            return;
        }
        match change {
            Change::Create { inode, place, .. } => {
                self.file_of(*inode);
                if let Some(place) = place {
                    self.link(op, *inode, place, false);
                }
            }
            Change::Link { inode, place } => self.link(op, *inode, place, false),
            Change::Unlink { place } => self.unlink(op, replaced, place, End::Removed),
            Change::Rename { from, to } => {
                self.unlink(op, replaced, to, End::RenamedOver);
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
            Change::Zero { inode, span }
            | Change::Shift { inode, shift: Shift::Collapse(span) | Shift::Insert(span) } => {
                self.write(op, *inode, span.start)
            }
            Change::Sync { inode, .. } => {
                if let Some(&id) = self.current.get(inode) {
                    let file = &mut self.found.files[id];
                    if file.writes.last() > file.syncs.last() {
                        file.syncs.push(op);
                    }
                    self.snapshot(id);
                }
            }
            Change::SyncAll | Change::Ack { .. } => self.snapshot_all(),
            Change::Attr { .. }
            | Change::FailedSync { .. }
            | Change::Hint { .. }
            | Change::Fault { .. } => {}
        }
    }

    /// The current life of `inode`, which begins now if it has none. Only a regular file has one.
    fn file_of(&mut self, inode: Inode) -> Option<FileId> {
        self.tree.content(inode)?;
        let next = self.found.files.len();
        let id = *self.current.entry(inode).or_insert(next);
        if id == next {
            self.found.files.push(File {
                inode,
                born: self.now,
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
            self.dirty.insert(id);
        }
        Some(id)
    }

    fn path_of(&self, place: &Place) -> Option<TreePath> {
        self.dir_paths.get(&place.dir).map(|dir| dir.join(&place.name))
    }

    /// `inode` and everything below it, each with its path if `inode` is at `path`.
    fn subtree(&self, inode: Inode, path: TreePath) -> Vec<(Inode, TreePath)> {
        let (mut all, mut next) = (vec![(inode, path)], 0);
        while let Some((inode, path)) = all.get(next).cloned() {
            if let Some(Body::Dir(entries)) = self.tree.node(inode).map(|node| &node.body) {
                all.extend(entries.iter().map(|(name, child)| (*child, path.join(name))));
            }
            next += 1;
        }
        all
    }

    fn link(&mut self, op: OpId, inode: Inode, place: &Place, is_permanent: bool) {
        self.entries.push((inode, place.dir, self.durability.durable_from(op)));
        if let Some(path) = self.path_of(place) {
            self.attach(inode, path, is_permanent);
        }
    }

    fn attach(&mut self, top: Inode, path: TreePath, is_permanent: bool) {
        for (inode, path) in self.subtree(top, path) {
            if self.tree.is_dir(inode) {
                self.dir_paths.insert(inode, path);
                continue;
            }
            let Some(id) = self.file_of(inode) else { continue };
            self.snapshot(id);
            let previous = self.last_holders.insert(path.clone(), id).filter(|&other| other != id);
            if let Some(previous) = previous {
                let mut names = self.found.files[previous].names.iter_mut().rev();
                if let Some((_, taker)) = names.find(|(name, _)| *name == path) {
                    *taker = Some(id);
                }
                self.found.files[previous].name_taken_at = self.now.last_op();
            }
            if is_permanent {
                self.found.permanent_paths.insert(path.clone());
            }
            let file = &mut self.found.files[id];
            file.names.retain(|(name, _)| *name != path);
            file.names.push((path.clone(), None));
            file.current_names.push(path);
        }
    }

    fn rename(&mut self, op: OpId, moved: Option<Inode>, from: &Place, to: &Place) {
        let (Some(inode), old_path) = (moved, self.path_of(from)) else { return };
        self.link(op, inode, to, true);
        if let Some(path) = old_path {
            self.detach(op, inode, path, End::Removed);
        }
    }

    fn unlink(&mut self, op: OpId, removed: Option<Inode>, place: &Place, end: End) {
        let Some((inode, path)) = removed.zip(self.path_of(place)) else { return };
        if self.tree.is_dir(inode) {
            self.found.removed_dirs.entry(path.clone()).or_default().push(op);
        }
        self.detach(op, inode, path, end);
    }

    fn detach(&mut self, op: OpId, top: Inode, path: TreePath, end: End) {
        for (inode, path) in self.subtree(top, path) {
            if self.dir_paths.get(&inode) == Some(&path) {
                self.dir_paths.remove(&inode);
            }
            let Some(&id) = self.current.get(&inode) else { continue };
            self.snapshot(id);
            let file = &mut self.found.files[id];
            file.current_names.retain(|name| *name != path);
            if file.current_names.is_empty() {
                file.end = Some((op, end));
                self.current.remove(&inode);
            }
        }
    }

    fn truncate(&mut self, op: OpId, inode: Inode) {
        let Some(id) = self.current.remove(&inode) else { return };
        let file = &mut self.found.files[id];
        file.end = Some((op, End::Truncated));
        for path in std::mem::take(&mut file.current_names) {
            self.attach(inode, path, false);
        }
    }

    fn write(&mut self, op: OpId, inode: Inode, offset: u64) {
        let Some(&id) = self.current.get(&inode) else { return };
        let file = &mut self.found.files[id];
        if file.snapshots.last().is_some_and(|last| offset < last.size) {
            file.overwrites.push((op, offset));
        }
        file.writes.push(op);
        file.data_durable_from = file.data_durable_from.max(self.durability.durable_from(op));
        self.found.writes.push((op, id));
        self.dirty.insert(id);
    }

    fn snapshot(&mut self, id: FileId) {
        let file = &mut self.found.files[id];
        let content = self.tree.content(file.inode).filter(|content| content.size() > 0);
        if let Some(content) = content.filter(|_| self.dirty.contains(&id)) {
            file.snapshots.push(Snapshot {
                at: self.now,
                size: content.size(),
                digest: content.digest(),
                durable_from: file.data_durable_from,
            });
        }
        self.dirty.remove(&id);
    }

    fn snapshot_all(&mut self) {
        for id in self.dirty.iter().copied().collect::<Vec<FileId>>() {
            self.snapshot(id);
        }
    }
}
