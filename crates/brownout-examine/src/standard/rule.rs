//! The built-in rule, for a run with no `--check`: each file is one whole version.
//!
//! It is a heuristic. It knows nothing of journals or checksums, so it objects to a database that
//! could repair itself, and it cannot know what an acknowledgement promised.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use brownout_model::{Change, Durability, Inode, Loss, Part, SyncScope, Timeline, Tree, TreePath};

use super::{Files, empty_digest};

/// The most paths that are tried for the list of what is not durable.
const MOST_LISTED: usize = 50;

pub(crate) struct Rule {
    /// The files that exist at the start or the end. Any other is taken to be temporary.
    files: BTreeMap<TreePath, File>,
}

#[derive(Default)]
struct File {
    /// The digests of its whole versions.
    versions: HashSet<u128>,
    may_be_absent: bool,
}

fn files_of(tree: &Tree) -> impl Iterator<Item = (TreePath, Inode)> {
    tree.paths()
        .into_iter()
        .filter(|(_, _, inode)| tree.content(*inode).is_some())
        .map(|(path, _, inode)| (path, inode))
}

impl Rule {
    /// A version is whole if the file had it at the start, at the end, at an acknowledgement, or
    /// when it was synced, renamed, linked, removed or emptied.
    pub(crate) fn new(timeline: &Timeline) -> Self {
        let (mut tree, last) = (timeline.trace().start.clone(), timeline.tree_at(timeline.end()));
        let mut holders: HashSet<(TreePath, Inode)> =
            files_of(&tree).chain(files_of(&last)).collect();
        let lacks = |tree: &Tree, path: &TreePath| {
            tree.lookup(path.as_bytes()).and_then(|inode| tree.content(inode)).is_none()
        };
        let mut files: BTreeMap<TreePath, File> = (holders.iter())
            .map(|(path, _)| {
                (
                    path.clone(),
                    File {
                        may_be_absent: lacks(&tree, path) || lacks(&last, path),
                        ..File::default()
                    },
                )
            })
            .collect();
        let mut versions: HashMap<Inode, HashSet<u128>> = HashMap::new();
        let mut keep = |tree: &Tree, inodes: &mut dyn Iterator<Item = Inode>| {
            inodes.for_each(|inode| {
                versions
                    .entry(inode)
                    .or_default()
                    .extend(tree.content(inode).map(|content| content.digest()))
            });
        };
        keep(&tree, &mut files_of(&tree).map(|(_, inode)| inode));
        let (mut written, mut vacated): (HashSet<Inode>, Vec<&TreePath>) = Default::default();
        for op in timeline.ops() {
            let change = timeline.change(op);
            match change {
                Change::Ack { .. } | Change::SyncAll => keep(&tree, &mut written.drain()),
                Change::Sync { inode, scope: SyncScope::Full | SyncScope::Data }
                | Change::Resize { inode, size: 0 }
                | Change::Link { inode, .. } => {
                    keep(&tree, &mut [*inode].into_iter());
                }
                Change::Unlink { place } => keep(&tree, &mut tree.entry(place).into_iter()),
                Change::Rename { from, to } | Change::Exchange { from, to } => {
                    keep(&tree, &mut tree.entry(from).into_iter().chain(tree.entry(to)))
                }
                _ => {}
            }
            if tree.apply(change).is_err() {
                break;
            }
            match change {
                Change::Create { inode, .. }
                | Change::Write { inode, .. }
                | Change::Zero { inode, .. }
                | Change::Resize { inode, .. } => {
                    written.insert(*inode);
                }
                Change::Unlink { .. } | Change::Rename { .. } => vacated.push(timeline.path(op)),
                Change::Ack { .. } => {
                    for path in vacated.drain(..).filter(|path| lacks(&tree, path)) {
                        files.entry(path.clone()).and_modify(|file| file.may_be_absent = true);
                    }
                }
                _ => {}
            }
            if matches!(
                change,
                Change::Create { .. }
                    | Change::Link { .. }
                    | Change::Rename { .. }
                    | Change::Exchange { .. }
            ) {
                for path in [timeline.path(op)].into_iter().chain(timeline.new_path(op)) {
                    match tree.lookup(path.as_bytes()) {
                        Some(dir)
                            if tree.is_dir(dir) && !matches!(change, Change::Create { .. }) =>
                        {
                            holders.extend(files_of(&tree))
                        }
                        inode => holders.extend(inode.map(|inode| (path.clone(), inode))),
                    }
                }
            }
        }
        keep(&tree, &mut written.drain());
        for (path, inode) in holders {
            files.entry(path).and_modify(|file| {
                file.versions.extend(versions.get(&inode).into_iter().flatten())
            });
        }
        Self { files }
    }

    /// Whether `digest` is that of a whole version of `path`.
    pub(super) fn knows(&self, path: &TreePath, digest: u128) -> bool {
        self.files.get(path).is_some_and(|file| file.versions.contains(&digest))
    }

    /// What is wrong with those files that are `judged`, if anything.
    pub(super) fn objection(
        &self,
        found: &Files,
        judged: impl Fn(&TreePath) -> bool,
    ) -> Option<String> {
        self.files.iter().filter(|(path, _)| judged(path)).find_map(|(path, file)| {
            match found.get(path) {
                None => (!file.may_be_absent).then(|| format!("{path} is missing")),
                Some(digest) if file.versions.contains(digest) => None,
                Some(&digest) if digest == empty_digest() => {
                    Some(format!("{path} is empty, which is no whole version of it"))
                }
                Some(_) => Some(format!("{path} has bytes that are no whole version of it")),
            }
        })
    }
}

/// A line for each path whose last change a crash after the workload's end could still undo.
pub(crate) fn not_durable_at_exit(
    durability: &Durability<'_>,
    judged: impl Fn(&TreePath) -> bool,
) -> Vec<String> {
    let timeline = durability.timeline();
    let last = timeline.tree_at(timeline.end());
    let lasting: HashSet<TreePath> = timeline
        .trace()
        .start
        .paths()
        .into_iter()
        .chain(last.paths())
        .map(|(path, ..)| path)
        .collect();
    let mut risks: BTreeMap<&TreePath, (BTreeSet<&str>, Vec<Loss>)> = BTreeMap::new();
    for loss in durability.pending(timeline.end()) {
        let (path, what) = match timeline.change(loss.op) {
            Change::Write { inode, .. }
            | Change::Zero { inode, .. }
            | Change::Resize { inode, .. } => (timeline.last_path(*inode), "contents"),
            Change::Attr { inode, .. } => (timeline.last_path(*inode), "attributes"),
            Change::Unlink { .. } => (timeline.path(loss.op), "removal"),
            _ if loss.part == Part::OldName => (timeline.path(loss.op), "removal"),
            _ => (timeline.new_path(loss.op).unwrap_or(timeline.path(loss.op)), "name"),
        };
        if (lasting.contains(path) || what == "removal") && judged(path) {
            let (kinds, losses) = risks.entry(path).or_default();
            kinds.insert(what);
            losses.push(loss);
        }
    }
    let digest = last.digest();
    let shows = |losses: &[Loss]| {
        durability.state(&durability.crash(timeline.end(), losses)).tree.digest() != digest
    };
    let listed = risks.iter().take(MOST_LISTED).filter(|(_, (_, losses))| shows(losses));
    let lines = listed.map(|(path, (kinds, _))| {
        format!("{path}: {}", kinds.iter().copied().collect::<Vec<&str>>().join(", "))
    });
    lines
        .chain(
            (risks.len() > MOST_LISTED)
                .then(|| format!("and up to {} more paths", risks.len() - MOST_LISTED)),
        )
        .collect()
}
