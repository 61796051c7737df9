//! Files' roles and generations.
//!
//! A file is known by what it was at the settled moments: the start, each acknowledgement and the end.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use brownout_model::{Change, Timeline, Tree, TreePath};
use bytes::Bytes;

use super::rule::Rule;
use super::{Files, empty_digest, files_of};
use crate::globs::Globs;
use crate::voice::some_of;
use crate::{Error, Role, Roles};

/// Which file has which role.
pub(crate) struct Casting {
    roles: Vec<(Role, Globs)>,
    generations: Vec<(String, Globs)>,
}

impl Casting {
    /// Refuses a glob that nothing in `timeline` matches, and a file with two roles.
    pub(crate) fn new(given: &Roles, timeline: &Timeline) -> Result<Self, Error> {
        let roles = given.roles.iter().map(|(role, glob)| Ok((*role, Globs::new([glob])?)));
        let generations =
            given.generations.iter().map(|globs| Ok((globs.join(","), Globs::new(globs)?)));
        let casting = Self {
            roles: roles.collect::<Result<_, Error>>()?,
            generations: generations.collect::<Result<_, Error>>()?,
        };
        if casting.is_empty() {
            return Ok(casting);
        }
        let named = timeline
            .ops()
            .flat_map(|op| [timeline.path(op)].into_iter().chain(timeline.new_path(op)));
        let ends =
            [timeline.trace().start.paths(), timeline.tree_at(timeline.end()).paths()].concat();
        let paths: BTreeSet<TreePath> =
            ends.into_iter().map(|(path, ..)| path).chain(named.cloned()).collect();
        // A cache or a log may be one that only recovery writes.
        let optional = |glob: &String| {
            given.roles.iter().any(|(role, other)| other == glob && *role >= Role::DerivedCache)
        };
        for glob in given.globs().filter(|glob| !optional(glob)) {
            let globs = Globs::new([glob])?;
            if !paths.iter().any(|path| globs.cover(path)) {
                let remedy = format!("The workload's paths are {}", some_of(&paths));
                return Err(Error::NoMatch {
                    what: "the glob",
                    glob: glob.clone(),
                    matches: "no file",
                    remedy,
                });
            }
        }
        for path in &paths {
            let mut roles =
                casting.roles.iter().filter(|(_, globs)| globs.cover(path)).map(|(role, _)| *role);
            if let Some((first, second)) =
                roles.next().and_then(|first| Some((first, roles.find(|role| *role != first)?)))
            {
                return Err(Error::TwoRoles {
                    path: path.to_string(),
                    roles: [first.name(), second.name()],
                });
            }
        }
        Ok(casting)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.roles.is_empty() && self.generations.is_empty()
    }

    pub(crate) fn role(&self, path: &TreePath) -> Option<Role> {
        self.roles.iter().find(|(_, globs)| globs.cover(path)).map(|(role, _)| *role)
    }

    pub(crate) fn gives(&self, role: Role) -> bool {
        self.roles.iter().any(|(given, _)| *given == role)
    }

    /// Whether nothing is lost with `path`.
    pub(crate) fn is_expendable(&self, path: &TreePath) -> bool {
        matches!(self.role(path), Some(Role::DerivedCache | Role::Diagnostic))
    }

    /// Whether a role or a generation asks anything of `path`.
    pub(crate) fn is_guarded(&self, path: &TreePath) -> bool {
        let cast = self.role(path).is_some()
            || self.generations.iter().any(|(_, globs)| globs.cover(path));
        cast && !self.is_expendable(path)
    }

    /// `tree` without the files that are `unwanted`, and their paths.
    pub(crate) fn without(
        &self,
        tree: &Tree,
        unwanted: impl Fn(Role) -> bool,
    ) -> (Tree, Vec<TreePath>) {
        let (mut left, mut gone) = (tree.clone(), Vec::new());
        for (path, place, inode) in tree.paths() {
            if !tree.is_dir(inode)
                && self.role(&path).is_some_and(&unwanted)
                && left.apply(&Change::Unlink { place }).is_ok()
            {
                gone.push(path);
            }
        }
        (left, gone)
    }

    /// A line for each role, with the files of `tree` that have it.
    pub(crate) fn describe(&self, tree: &Tree) -> String {
        let mut cast: BTreeMap<&str, Vec<TreePath>> = BTreeMap::new();
        for path in files_of(tree, |_| true).into_keys() {
            cast.entry(self.role(&path).map_or("with no role", Role::name)).or_default().push(path);
        }
        let roles = cast.iter().map(|(role, paths)| format!("{role}: {}", some_of(paths)));
        let generations =
            self.generations.iter().map(|(name, _)| format!("one generation: {name}"));
        roles.chain(generations).collect::<Vec<String>>().join("\n")
    }
}

/// What the guarded files have been.
#[derive(Clone, Default)]
pub(super) struct History {
    /// The files at each settled moment at which they were new, after how many bytes of `acks`.
    moments: Vec<(usize, Files)>,
    acks: Bytes,
    /// For the files that are there at the end, after how many bytes of `acks` they are for good.
    required: BTreeMap<TreePath, usize>,
    versions: HashSet<(TreePath, u128)>,
    pub(super) defaults: HashSet<(TreePath, u128)>,
}

fn moments(timeline: &Timeline, casting: &Casting) -> Vec<(usize, Files)> {
    let mut tree = timeline.trace().start.clone();
    let look = |tree: &Tree| files_of(tree, |path| casting.is_guarded(path));
    let (mut moments, mut stirred) = (vec![(0, look(&tree))], false);
    for op in timeline.ops() {
        let change = timeline.change(op);
        let moves = matches!(
            change,
            Change::Rename { .. } | Change::Exchange { .. } | Change::Unlink { .. }
        );
        stirred |= tree.apply(change).is_ok() && (moves || casting.is_guarded(timeline.path(op)));
        if matches!(change, Change::Ack { .. }) && std::mem::take(&mut stirred) {
            moments.push((timeline.acked_at(op.after()), look(&tree)));
        }
    }
    moments.push((usize::MAX, look(&tree)));
    moments.dedup_by(|later, earlier| later.1 == earlier.1);
    moments
}

impl History {
    pub(super) fn new(timeline: &Timeline, casting: &Casting) -> Self {
        if casting.is_empty() {
            return Self::default();
        }
        let moments = moments(timeline, casting);
        let mut required: BTreeMap<TreePath, usize> = BTreeMap::new();
        for (acked, files) in &moments {
            required = files
                .keys()
                .map(|path| (path.clone(), *required.get(path).unwrap_or(acked)))
                .collect();
        }
        let versions = moments.iter().flat_map(|(_, files)| files.clone()).collect();
        Self {
            moments,
            acks: timeline.trace().acks.clone(),
            required,
            versions,
            defaults: HashSet::new(),
        }
    }

    /// Takes in what another run made of the files that the workload changes.
    pub(super) fn with_rerun(&self, timeline: &Timeline, casting: &Casting) -> Self {
        let mut wider = self.clone();
        let Some((_, first)) = self.moments.first() else { return wider };
        let changes = |path: &TreePath| {
            self.moments.iter().any(|(_, files)| files.get(path) != first.get(path))
        };
        for (acked, files) in moments(timeline, casting) {
            wider.versions.extend(files.clone().into_iter().filter(|(path, _)| changes(path)));
            // A run that failed may have ended anywhere, so only what it acknowledged is a generation.
            if acked != usize::MAX
                || self.moments.iter().any(|(_, known)| known.keys().eq(files.keys()))
            {
                wider.moments.push((acked, files));
            }
        }
        wider
    }

    pub(super) fn objection(
        &self,
        casting: &Casting,
        rule: &Rule,
        crashed: &Files,
        recovered: &Files,
        acks: &[u8],
    ) -> Option<String> {
        // A run under a fault may have printed other things, which promise nothing.
        let acked = acks.iter().zip(&self.acks).take_while(|(ours, theirs)| ours == theirs).count();
        let is_version = |path: &TreePath, digest: u128| {
            self.versions.contains(&(path.clone(), digest)) || rule.knows(path, digest)
        };
        let by_role =
            self.required.iter().filter(|(_, from)| **from <= acked).find_map(|(path, _)| {
                let (role, was) = (casting.role(path)?, crashed.get(path).copied());
                let was_lost =
                    was.is_none_or(|was| was == empty_digest() && !is_version(path, was));
                let wrong = match (role, recovered.get(path).copied()) {
                    (_, None) => "has gone",
                    (_, Some(now))
                        if now == empty_digest()
                            && !self.versions.contains(&(path.clone(), now)) =>
                    {
                        "is empty"
                    }
                    (Role::SourceOfTruth, _) => return None,
                    (_, Some(now))
                        if self.defaults.contains(&(path.clone(), now))
                            && was != Some(now)
                            && (was_lost || !is_version(path, now)) =>
                    {
                        "has become the default that recovery makes from nothing"
                    }
                    (_, Some(now)) if is_version(path, now) => return None,
                    _ if was_lost => "was lost, and now holds what the workload never wrote",
                    (Role::SecretAuthority, _) => "holds what the workload never wrote",
                    _ => return None,
                };
                Some(format!("{path} is a {}, and {wrong}", role.name().replace('-', " ")))
            });
        by_role.or_else(|| {
            casting
                .generations
                .iter()
                .find_map(|(name, globs)| self.mixture(name, globs, recovered))
        })
    }

    /// How the generation `name` is none that the workload made, if it is not.
    fn mixture(&self, name: &str, globs: &Globs, found: &Files) -> Option<String> {
        let members = |files: &Files| -> Files {
            files.clone().into_iter().filter(|(path, _)| globs.cover(path)).collect()
        };
        let found = members(found);
        let strays = |(_, files): &(usize, Files)| -> BTreeSet<TreePath> {
            let known = members(files);
            known
                .keys()
                .chain(found.keys())
                .filter(|path| known.get(path) != found.get(path))
                .cloned()
                .collect()
        };
        let nearest = self
            .moments
            .iter()
            .map(strays)
            .min_by_key(BTreeSet::len)
            .filter(|strays| !strays.is_empty())?;
        Some(format!(
            "the generation {name} is neither all old nor all new: {} does not go with the rest",
            some_of(&nearest)
        ))
    }
}
