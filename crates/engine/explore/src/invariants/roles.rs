//! Maps paths to the roles and generations that the user gave them.

use std::collections::{BTreeMap, BTreeSet};

use brownout_base::abbreviated_list;
use brownout_model::{Change, FileTree, Timeline, TreePath};

use super::{permanent_paths, touched_paths};
use crate::globs::GlobList;
use crate::{Error, FileRole, FileRoleOptions, Result};

/// Maps each path to its role, such as source of truth or cache, and to its generations.
#[derive(Default)]
pub(crate) struct RoleMap {
    roles: Vec<(FileRole, GlobList)>,
    pub(super) generations: Vec<(String, GlobList)>,
}

impl RoleMap {
    /// Fails if a glob matches no path in `timeline`, or if a file has two roles.
    pub(crate) fn new(options: &FileRoleOptions, timeline: &Timeline) -> Result<Self> {
        let roles = options.roles.iter().map(|(role, glob)| Ok((*role, GlobList::new([glob])?)));
        let generations =
            options.generations.iter().map(|globs| Ok((globs.join(","), GlobList::new(globs)?)));
        let role_map = Self {
            roles: roles.collect::<Result<_>>()?,
            generations: generations.collect::<Result<_>>()?,
        };
        if role_map.is_empty() {
            return Ok(role_map);
        }
        let mut paths = permanent_paths(timeline);
        paths.extend(touched_paths(timeline).cloned());
        // A cache or a log may be written only by the recovery, so its glob need not match.
        let is_optional = |glob: &String| {
            let mut roles = options.roles.iter();
            roles.any(|(role, other)| other == glob && *role >= FileRole::DerivedCache)
        };
        let role_globs = options.roles.iter().map(|(_, glob)| glob);
        let globs = role_globs.chain(options.generations.iter().flatten());
        for glob in globs.filter(|glob| !is_optional(glob)) {
            let globs = GlobList::new([glob])?;
            if !paths.iter().any(|path| globs.matches_path(path)) {
                let remedy = format!("The workload's paths are {}", abbreviated_list(&paths));
                let problem = format!("the glob {glob:?} matches no file");
                return Err(Error::NoMatch { problem, remedy });
            }
        }
        for path in &paths {
            let mut roles = role_map.roles_of(path);
            if let Some(first) = roles.next()
                && let Some(second) = roles.find(|role| *role != first)
            {
                let (path, roles) = (path.to_string(), [first.name(), second.name()]);
                return Err(Error::ConflictingRoles { path, roles });
            }
        }
        Ok(role_map)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.roles.is_empty() && self.generations.is_empty()
    }

    pub(crate) fn role(&self, path: &TreePath) -> Option<FileRole> {
        self.roles_of(path).next()
    }

    fn roles_of(&self, path: &TreePath) -> impl Iterator<Item = FileRole> {
        self.roles.iter().filter(|(_, globs)| globs.matches_path(path)).map(|(role, _)| *role)
    }

    pub(crate) fn uses_role(&self, role: FileRole) -> bool {
        self.roles.iter().any(|(used, _)| *used == role)
    }

    /// Whether `path` is a cache or a diagnostic, which a crash may lose without harm.
    pub(crate) fn is_expendable(&self, path: &TreePath) -> bool {
        matches!(self.role(path), Some(FileRole::DerivedCache | FileRole::Diagnostic))
    }

    /// Whether a role or a generation places a requirement on `path`.
    pub(crate) fn is_guarded(&self, path: &TreePath) -> bool {
        let is_listed = self.role(path).is_some()
            || self.generations.iter().any(|(_, globs)| globs.matches_path(path));
        is_listed && !self.is_expendable(path)
    }

    /// A copy of `tree` without the files whose roles are `unwanted`, and the paths of those files.
    pub(crate) fn remove_files(
        &self,
        tree: &FileTree,
        unwanted: &[FileRole],
    ) -> (FileTree, Vec<TreePath>) {
        let (mut left, mut removed) = (tree.clone(), Vec::new());
        for (path, dentry, inode) in tree.paths() {
            if !tree.is_dir(inode)
                && self.role(&path).is_some_and(|role| unwanted.contains(&role))
                && left.apply(&Change::Unlink { dentry }).is_ok()
            {
                removed.push(path);
            }
        }
        (left, removed)
    }

    /// One line for each role, listing the files of `tree` that have it, and one for each
    /// generation.
    pub(crate) fn describe(&self, tree: &FileTree) -> String {
        let mut by_role: BTreeMap<&str, Vec<TreePath>> = BTreeMap::new();
        for path in BTreeSet::from_iter(tree.files().map(|(path, ..)| path)) {
            let role = self.role(&path).map_or("with no role", FileRole::name);
            by_role.entry(role).or_default().push(path);
        }
        let roles =
            by_role.iter().map(|(role, paths)| format!("{role}: {}", abbreviated_list(paths)));
        let generations =
            self.generations.iter().map(|(name, _)| format!("one generation: {name}"));
        roles.chain(generations).collect::<Vec<String>>().join("\n")
    }
}
