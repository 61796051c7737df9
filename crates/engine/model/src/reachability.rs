//! Decides whether a model allows a tree that a real filesystem left after a crash.
//!
//! The search first guesses which changes to names and attributes were lost. For each guess that
//! gives the right names, it looks for the lost writes that explain each file's contents.

mod bytes;

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::crash::{Crash, Loss, LostPart};
use crate::durability::DurabilityPoints;
use crate::name::TreePath;
use crate::trace::Change;
use crate::tree::{FileTree, InodeState};
use crate::units::{CrashPoint, Inode};

/// With at most this many interdependent metadata changes, the search tries every subset.
const MAX_INTERDEPENDENT: usize = 12;

/// Whether a model allows a crash to leave a given tree. Timestamps are not compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CrashReachability {
    /// This crash leaves the tree.
    Allowed(Crash),
    /// No crash leaves the tree. The text says how it differs from the closest allowed tree.
    Forbidden(String),
    /// No crash was found, but too many changes were pending to try every subset.
    Undecided,
}

/// A tree, and the inode at each of its paths.
struct PathIndex<'a> {
    tree: &'a FileTree,
    inodes: BTreeMap<TreePath, Inode>,
}

impl<'a> PathIndex<'a> {
    fn new(tree: &'a FileTree) -> Self {
        let paths = tree.paths().into_iter().map(|(path, _, inode)| (path, inode));
        Self { tree, inodes: paths.chain([(TreePath::default(), Inode::ROOT)]).collect() }
    }

    /// How the names, types, hard links and attributes of `observed` differ from this tree's.
    fn differences(&self, observed: &Self) -> Vec<(TreePath, &'static str)> {
        let access = |node: &InodeState| (node.attrs.mode, node.attrs.uid, node.attrs.gid);
        let (mut forward, mut backward) = (HashMap::new(), HashMap::new());
        let mut differences = Vec::new();
        for (path, &inode) in &self.inodes {
            let Some(&real) = observed.inodes.get(path) else {
                differences.push((path.clone(), "is missing"));
                continue;
            };
            let is_paired = *forward.entry(inode).or_insert(real) == real
                && *backward.entry(real).or_insert(inode) == inode;
            let problem = match self.tree.node(inode).zip(observed.tree.node(real)) {
                Some((a, b)) if a.kind() != b.kind() => "has the wrong file type or symlink target",
                Some((a, b)) if access(a) != access(b) => "has the wrong mode or owner",
                Some((a, b)) if a.attrs.xattrs != b.attrs.xattrs => {
                    "has the wrong extended attributes"
                }
                Some(_) if !is_paired => "has the wrong hard links",
                _ => continue,
            };
            differences.push((path.clone(), problem));
        }
        let extra = observed.inodes.keys().filter(|path| !self.inodes.contains_key(path));
        differences.extend(extra.map(|path| (path.clone(), "should not exist")));
        differences
    }
}

/// Every subset of `losses`, in the order of counting in binary with the first loss as bit 0.
fn subsets(losses: Vec<Loss>) -> impl Iterator<Item = Vec<Loss>> {
    (0..1_u32 << losses.len()).map(move |bits| {
        let chosen = losses.iter().zip(0..).filter(|(_, bit)| bits >> bit & 1 == 1);
        chosen.map(|(&loss, _)| loss).collect()
    })
}

impl DurabilityPoints<'_> {
    /// Searches for a crash at `point` that leaves the tree `real`.
    pub fn reachability(&self, point: CrashPoint, real: &FileTree) -> CrashReachability {
        let timeline = self.timeline();
        let observed = PathIndex::new(real);
        let live = timeline.tree_at(point);
        let (mut names, mut data) = (Vec::new(), HashMap::<Inode, Vec<Loss>>::new());
        for loss in self.pending(point) {
            match timeline.data(loss.op) {
                Some(effect) => data.entry(effect.inode).or_default().push(loss),
                None => names.push(loss),
            }
        }
        let (candidates, is_complete) = self.candidate_losses(&names, &live, &observed);
        let (mut tried, mut files) = (HashSet::new(), HashMap::new());
        let mut closest = (usize::MAX, String::new());
        'candidates: for wanted in &candidates {
            let crash = self.crash(point, wanted);
            if !tried.insert(crash.clone()) {
                continue;
            }
            let tree = self.state_from(live.clone(), &crash).tree;
            let modelled = PathIndex::new(&tree);
            let mismatches = modelled.differences(&observed);
            if let Some((path, problem)) = mismatches.first() {
                closest = closest.min((mismatches.len(), format!("{path} {problem}")));
                continue;
            }
            let mut lost = crash.lost;
            for (path, &inode) in &modelled.inodes {
                let real_inode = observed.inodes[path];
                let Some((was, is)) = live.content(inode).zip(real.content(real_inode)) else {
                    continue;
                };
                let pending = data.get(&inode).map_or(&[][..], Vec::as_slice);
                let search = || self.find_lost_data(inode, point, pending, was, is);
                match files.entry((inode, real_inode)).or_insert_with(search) {
                    Ok(losses) => lost.extend_from_slice(losses),
                    Err(problem) => {
                        closest = closest.min((0, format!("{path} {problem}")));
                        continue 'candidates;
                    }
                }
            }
            return CrashReachability::Allowed(self.crash(point, &lost));
        }
        match is_complete {
            true => CrashReachability::Forbidden(closest.1),
            false => CrashReachability::Undecided,
        }
    }

    /// Lists subsets of the pending metadata changes `names` that may have been lost, smallest
    /// first. The flag is true if the list covers every possibility.
    fn candidate_losses(
        &self,
        names: &[Loss],
        live: &FileTree,
        real: &PathIndex<'_>,
    ) -> (Vec<Vec<Loss>>, bool) {
        if self.rules().model.has_log() {
            let log_prefixes = names.iter().rev().map(|&loss| vec![loss]);
            return ([Vec::new()].into_iter().chain(log_prefixes).collect(), true);
        }
        let (independent, others) = self.split_independent_creations(names, live);
        let absent = independent.iter().filter(|(_, path)| !real.inodes.contains_key(path));
        let absent: Vec<Loss> = absent.map(|(loss, _)| *loss).collect();
        let with_absent = |subset: &[Loss]| [&absent, subset].concat();
        if others.len() > MAX_INTERDEPENDENT {
            let suffixes = (0..=others.len()).rev().map(|first| with_absent(&others[first..]));
            return (suffixes.collect(), false);
        }
        let newest_first = others.into_iter().rev().collect();
        (subsets(newest_first).map(|subset| with_absent(&subset)).collect(), true)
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
        let others = names.iter().filter(|loss| !creates(loss));
        let updates: Vec<_> = others.flat_map(|loss| timeline.dentry_updates(loss.op)).collect();
        let dentries: HashSet<_> = updates.iter().map(|update| &update.dentry).collect();
        let mut inodes = updates.iter().flat_map(|update| [update.before, update.after]).flatten();
        let moves_dirs = inodes.any(|inode| timeline.is_dir(inode));
        let paths: HashMap<_, TreePath> =
            live.paths().into_iter().map(|(path, dentry, _)| (dentry, path)).collect();
        let (mut independent, mut interdependent) = (Vec::new(), Vec::new());
        for &loss in names {
            if let [update, ..] = timeline.dentry_updates(loss.op)
                && creates(&loss)
                && !moves_dirs
                && !dentries.contains(&update.dentry)
                && let Some(path) = paths.get(&update.dentry)
            {
                independent.push((loss, path.clone()));
            } else {
                interdependent.push(loss);
            }
        }
        (independent, interdependent)
    }
}
