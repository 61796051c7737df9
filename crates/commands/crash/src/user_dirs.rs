//! `--data` and `--here`: the user's own directories that a crash test covers or runs in.
//!
//! A `--data` directory is read once, into an *extra directory* of the test's tree. After that, each
//! runner mounts its own copy over the original, in a mount namespace that only its commands see.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use brownout_dirtree::TreeLocation;
use brownout_model::{FileName, MAX_EXTRA_DIRS};
use brownout_sys::{BindMount, if_present};

use crate::workspace::CrashWorkspace;
use crate::{CrashOptions, Error, Result};

/// Why a `--data` path cannot be used. Each message continues a sentence that starts with the path.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum DataPathError {
    #[error("does not exist. Create it as an empty directory, which --setup may then fill")]
    Missing,
    #[error("is not a directory. Name the directory that holds it")]
    NotDirectory,
    #[error("cannot be resolved: {0}. Name a directory that you can read")]
    Unresolved(#[from] io::Error),
    #[error("is in a filesystem of the kernel. Name a directory that holds the program's data")]
    KernelFilesystem,
    #[error(
        "is inside --data {0:?}. Name only the outer directory, or move the inner one out of it and leave a symlink"
    )]
    Nested(PathBuf),
    #[error(
        "contains brownout's scratch space {0:?}. Name a smaller directory, or pass --scratch a directory outside it"
    )]
    HoldsScratch(PathBuf),
    #[error("exceeds the limit of {MAX_EXTRA_DIRS} directories. Name a parent of several instead")]
    TooMany,
    #[error("is not part of the stored recording. Record the workload again with it")]
    NotRecorded,
    #[error(
        "cannot be combined with --on, which simulates a single volume. Use --model with the filesystem's name instead"
    )]
    WithRealFilesystem,
}

/// One directory that `--data` names.
#[derive(Clone)]
pub(crate) struct ExtraDir {
    /// The path as the user gave it, which reports show and globs match.
    pub(crate) shown: PathBuf,
    /// The absolute path, with no symlink, at which the commands see their copy.
    pub(crate) path: PathBuf,
}

impl ExtraDir {
    /// The directory's name in the root of the tree.
    pub(crate) fn name(&self) -> FileName {
        FileName::for_extra_dir(self.shown.as_os_str().as_encoded_bytes())
    }

    fn error(&self, cause: DataPathError) -> Error {
        Error::DataPath { path: self.shown.clone(), cause }
    }
}

/// The directories of `--data` and `--here`.
#[derive(Clone, Default)]
pub(crate) struct UserDirs {
    pub(crate) extra: Vec<ExtraDir>,
    /// With `--here`, the commands' working directory.
    pub(crate) here: Option<PathBuf>,
}

/// The absolute form of `path`, with the symlinks resolved in as much of it as exists.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    for ancestor in path.ancestors() {
        if let Some(mut resolved) = if_present(ancestor.canonicalize())? {
            resolved.extend(path.strip_prefix(ancestor).unwrap_or(Path::new("")));
            return Ok(resolved);
        }
    }
    Ok(path)
}

/// Resolves the `--data` path `given`, which need not exist.
fn resolve_given(given: &Path, options: &CrashOptions) -> Result<ExtraDir> {
    let path = resolve(&options.base_dir.as_deref().unwrap_or(Path::new("")).join(given))
        .map_err(|cause| Error::DataPath { path: given.to_owned(), cause: cause.into() })?;
    let mut shown: PathBuf = given.components().filter(|part| *part != Component::CurDir).collect();
    if shown.as_os_str().is_empty() {
        // Without `--here`, `.` stands for the data directory.
        shown = if options.here { ".".into() } else { path.clone() };
    }
    Ok(ExtraDir { shown, path })
}

impl UserDirs {
    /// The directories that `options` name for a new recording in `workspace`.
    pub(crate) fn new(options: &CrashOptions, workspace: &CrashWorkspace) -> Result<Self> {
        let mut dirs = Self::default();
        for given in &options.data {
            let dir = resolve_given(given, options)?;
            if !dir.path.try_exists().map_err(|cause| dir.error(cause.into()))? {
                return Err(dir.error(DataPathError::Missing));
            }
            if dirs.extra.iter().all(|other| other.path != dir.path) {
                dirs.extra.push(dir);
            }
        }
        if options.here {
            let dir = options.base_dir.as_deref().unwrap_or(Path::new("."));
            let error = |cause| Error::WorkingDir { path: dir.to_owned(), cause };
            dirs.here = Some(dir.canonicalize().map_err(error)?);
        }
        dirs.validate(workspace)?;
        Ok(dirs)
    }

    /// Resolves the directories of a stored recording on this machine. The recording has their
    /// contents, so the `--data` directories need not exist.
    pub(crate) fn resolve_stored(&mut self, workspace: &CrashWorkspace) -> Result<()> {
        for dir in &mut self.extra {
            dir.path = resolve(&dir.path).map_err(|cause| dir.error(cause.into()))?;
        }
        if let Some(here) = &mut self.here {
            let stored = here.clone();
            let error = |cause| Error::WorkingDir { path: stored.clone(), cause };
            *here = resolve(here).map_err(error)?;
            let is_mounted =
                |dir: &ExtraDir| dir.path.starts_with(&*here) || here.starts_with(&dir.path);
            if !self.extra.iter().any(is_mounted) {
                fs::metadata(&*here).map_err(error)?;
            }
        }
        self.validate(workspace)
    }

    /// Fails if `options` ask for a directory that this stored recording does not cover.
    pub(crate) fn require_recorded(&self, options: &CrashOptions) -> Result<()> {
        for given in &options.data {
            let dir = resolve_given(given, options)?;
            if self.extra.iter().all(|other| other.path != dir.path && other.shown != dir.shown) {
                return Err(dir.error(DataPathError::NotRecorded));
            }
        }
        if options.here && self.here.is_none() { Err(Error::NotRecordedHere) } else { Ok(()) }
    }

    fn validate(&self, workspace: &CrashWorkspace) -> Result<()> {
        for (index, dir) in self.extra.iter().enumerate() {
            let metadata =
                if_present(fs::metadata(&dir.path)).map_err(|cause| dir.error(cause.into()))?;
            let mut others = self.extra[..index].iter().chain(&self.extra[index + 1..]);
            let cause = if index == MAX_EXTRA_DIRS {
                DataPathError::TooMany
            } else if metadata.is_some_and(|metadata| !metadata.is_dir()) {
                DataPathError::NotDirectory
            } else if ["/proc", "/sys"].iter().any(|kernel| dir.path.starts_with(kernel)) {
                DataPathError::KernelFilesystem
            } else if workspace.root().starts_with(&dir.path) {
                DataPathError::HoldsScratch(workspace.root().to_owned())
            } else if let Some(outer) = others.find(|other| dir.path.starts_with(&other.path)) {
                DataPathError::Nested(outer.shown.clone())
            } else {
                continue;
            };
            return Err(dir.error(cause));
        }
        Ok(())
    }

    /// Whether all runners would have the same working directory, of which none has a private copy.
    pub(crate) fn share_working_dir(&self) -> bool {
        let is_private = |here: &Path| self.extra.iter().any(|dir| here.starts_with(&dir.path));
        self.here.as_deref().is_some_and(|here| !is_private(here))
    }

    /// Where a copy of the tree is kept, if its data directory is `root`. The copy of each extra
    /// directory is beside that, with a numbered name.
    pub(crate) fn copies_beside(&self, root: &Path) -> TreeLocation {
        let mut location = TreeLocation::new(root);
        for (dir, number) in self.extra.iter().zip(1_usize..) {
            let mut copy = root.as_os_str().to_owned();
            copy.push(format!("-{number}"));
            location.extra_dirs.push((dir.name(), copy.into()));
        }
        location
    }

    /// Where the commands see the tree, if they see its data directory at `root`.
    pub(crate) fn as_seen(&self, root: &Path) -> TreeLocation {
        let extra_dirs = self.extra.iter().map(|dir| (dir.name(), dir.path.clone())).collect();
        TreeLocation { root: root.to_owned(), extra_dirs }
    }

    /// The mounts that show the extra directories of `copies` at the paths of the originals.
    pub(crate) fn bind_mounts(&self, copies: &TreeLocation) -> Vec<BindMount> {
        let mut mounts = Vec::new();
        for (dir, (_, copy)) in self.extra.iter().zip(&copies.extra_dirs) {
            mounts.push(BindMount { source: copy.into(), target: dir.path.clone().into() });
        }
        mounts
    }
}
