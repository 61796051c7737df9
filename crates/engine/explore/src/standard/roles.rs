//! Which file has which role, and is of which generation.

use std::collections::{BTreeMap, BTreeSet};

use brownout_model::{Change, Timeline, Tree, TreePath};

use super::files_of;
use crate::globs::Globs;
use crate::voice::some_of;
use crate::{Error, Role, Roles};

/// Which file has which role.
pub(crate) struct Casting {
    roles: Vec<(Role, Globs)>,
    pub(super) generations: Vec<(String, Globs)>,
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
