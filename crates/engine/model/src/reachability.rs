//! Decides whether a model allows a tree that a real filesystem left after a crash.
//!
//! The search first guesses which changes to names and attributes were lost. For each guess that
//! gives the right names, it looks for the lost writes that explain each file's contents.

mod bytes;

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::crash::{Crash, Loss, LostPart};
use crate::durability::Durability;
use crate::name::TreePath;
use crate::trace::Change;
use crate::tree::{FileTree, InodeData};
use crate::units::{CrashPoint, Inode};

/// With at most this many interdependent metadata changes, the search tries every subset.
const MAX_INTERDEPENDENT: usize = 12;

/// Whether a model allows a crash to leave a given tree. Timestamps are not compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reachability {
    /// This crash leaves the tree.
    Allowed(Crash),
    /// No crash leaves the tree. The text says how it differs from the closest allowed tree.
    Forbidden(String),
    /// No crash was found, but too many changes were pending to try every subset.
    Undecided,
}

type InodesByPath = BTreeMap<TreePath, Inode>;

fn inodes_by_path(tree: &FileTree) -> InodesByPath {
    tree.paths()
        .into_iter()
        .map(|(path, _, inode)| (path, inode))
        .chain([(TreePath::default(), Inode::ROOT)])
        .collect()
}

/// How the type or attributes of two inodes differ, as a phrase that follows a path.
fn inode_difference(modelled: &InodeData, observed: &InodeData) -> Option<&'static str> {
    let access = |node: &InodeData| (node.attrs.mode, node.attrs.uid, node.attrs.gid);
    [
        (modelled.kind() != observed.kind(), "has the wrong file type or symlink target"),
        (access(modelled) != access(observed), "has the wrong mode or owner"),
        (modelled.attrs.xattrs != observed.attrs.xattrs, "has the wrong extended attributes"),
    ]
    .into_iter()
    .find_map(|(differs, problem)| differs.then_some(problem))
}

/// How the names, types, hard links and attributes of `real` differ from those of `tree`.
fn differences<'l>(
    (tree, modelled): (&FileTree, &'l InodesByPath),
    (real, observed): (&FileTree, &'l InodesByPath),
) -> Vec<(&'l TreePath, &'static str)> {
    let (mut forward, mut backward) = (HashMap::new(), HashMap::new());
    let changed = modelled.iter().filter_map(|(path, &modelled_inode)| {
        let Some(&observed_inode) = observed.get(path) else { return Some((path, "is missing")) };
        let is_paired = *forward.entry(modelled_inode).or_insert(observed_inode) == observed_inode
            && *backward.entry(observed_inode).or_insert(modelled_inode) == modelled_inode;
        let problem = inode_difference(tree.node(modelled_inode)?, real.node(observed_inode)?);
        Some((path, problem.or((!is_paired).then_some("has the wrong hard links"))?))
    });
    changed
        .chain(
            observed
                .keys()
                .filter(|path| !modelled.contains_key(path))
                .map(|path| (path, "should not exist")),
        )
        .collect()
}

impl Durability<'_> {
    /// Searches for a crash at `point` that leaves the tree `real`.
    pub fn reachability(&self, point: CrashPoint, real: &FileTree) -> Reachability {
        let (timeline, observed) = (self.timeline(), inodes_by_path(real));
        let (live, mut names, mut data) =
            (timeline.tree_at(point), Vec::new(), HashMap::<Inode, Vec<Loss>>::new());
        for loss in self.pending(point) {
            match timeline.data(loss.op) {
                Some(effect) => data.entry(effect.inode).or_default().push(loss),
                None => names.push(loss),
            }
        }
        let (candidates, is_complete) = self.candidate_losses(&names, &live, &observed);
        let (mut tried, mut files) = (HashSet::new(), HashMap::new());
        let mut closest = (usize::MAX, String::new());
        for crash in candidates
            .iter()
            .map(|wanted| self.crash(point, wanted))
            .filter(|crash| tried.insert(crash.clone()))
        {
            let tree = self.state_from(live.clone(), &crash).tree;
            let modelled = inodes_by_path(&tree);
            let mismatches = differences((&tree, &modelled), (real, &observed));
            if let Some((path, problem)) = mismatches.first() {
                closest = closest.min((mismatches.len(), format!("{path} {problem}")));
                continue;
            }
            let mut lost = crash.lost;
            let explained = modelled.iter().zip(observed.values()).try_for_each(
                |((path, &modelled_inode), &observed_inode)| {
                    let (Some(content), Some(observed_content)) =
                        (live.content(modelled_inode), real.content(observed_inode))
                    else {
                        return Ok(());
                    };
                    let pending = data.get(&modelled_inode).map_or(&[][..], Vec::as_slice);
                    let losses =
                        files.entry((modelled_inode, observed_inode)).or_insert_with(|| {
                            self.find_lost_data(
                                modelled_inode,
                                point,
                                pending,
                                content,
                                observed_content,
                            )
                        });
                    lost.extend(losses.as_ref().map_err(|problem| format!("{path} {problem}"))?);
                    Ok(())
                },
            );
            match explained {
                Ok(()) => return Reachability::Allowed(self.crash(point, &lost)),
                Err(problem) => closest = closest.min((0, problem)),
            }
        }
        if is_complete { Reachability::Forbidden(closest.1) } else { Reachability::Undecided }
    }

    /// Lists subsets of the pending metadata changes `names` that may have been lost, smallest
    /// first. The flag is true if the list covers every possibility.
    fn candidate_losses(
        &self,
        names: &[Loss],
        live: &FileTree,
        real: &InodesByPath,
    ) -> (Vec<Vec<Loss>>, bool) {
        if self.rules().model.has_log() {
            return (
                [Vec::new()]
                    .into_iter()
                    .chain(names.iter().rev().map(|&loss| vec![loss]))
                    .collect(),
                true,
            );
        }
        let (independent, interdependent) = self.split_independent_creations(names, live);
        let absent: Vec<Loss> = independent
            .into_iter()
            .filter(|(_, path)| !real.contains_key(path))
            .map(|(loss, _)| loss)
            .collect();
        let subsets: Vec<Vec<Loss>> = if interdependent.len() <= MAX_INTERDEPENDENT {
            let subset = |bits: u32| {
                interdependent
                    .iter()
                    .rev()
                    .zip(0..)
                    .filter(|(_, bit)| bits >> bit & 1 == 1)
                    .map(|(&loss, _)| loss)
                    .collect()
            };
            (0..1 << interdependent.len()).map(subset).collect()
        } else {
            (0..=interdependent.len()).rev().map(|first| interdependent[first..].to_vec()).collect()
        };
        (
            subsets.into_iter().map(|subset| [absent.clone(), subset].concat()).collect(),
            interdependent.len() <= MAX_INTERDEPENDENT,
        )
    }

    /// Splits `names` into independent creations and all other changes. An independent creation was
    /// lost if and only if its path is absent, so it needs no search.
    fn split_independent_creations(
        &self,
        names: &[Loss],
        live: &FileTree,
    ) -> (Vec<(Loss, TreePath)>, Vec<Loss>) {
        let timeline = self.timeline();
        let creates = |loss: &Loss| {
            loss.part == LostPart::Whole
                && matches!(timeline.change(loss.op), Change::Create { .. })
        };
        let other_updates = || {
            names
                .iter()
                .filter(|loss| !creates(loss))
                .flat_map(|loss| timeline.dentry_updates(loss.op))
        };
        let dentries: HashSet<_> = other_updates().map(|update| &update.dentry).collect();
        let moves_dirs = other_updates()
            .flat_map(|update| update.before.into_iter().chain(update.after))
            .any(|inode| timeline.is_dir(inode));
        let paths: HashMap<_, TreePath> =
            live.paths().into_iter().map(|(path, dentry, _)| (dentry, path)).collect();
        let (mut independent, mut interdependent) = (Vec::new(), Vec::new());
        for &loss in names {
            let dentry = timeline
                .dentry_updates(loss.op)
                .first()
                .map(|update| &update.dentry)
                .filter(|dentry| creates(&loss) && !moves_dirs && !dentries.contains(dentry));
            match dentry.and_then(|dentry| paths.get(dentry)) {
                Some(path) => independent.push((loss, path.clone())),
                None => interdependent.push(loss),
            }
        }
        (independent, interdependent)
    }
}
