//! Lists the files of a repository, and makes scratch copies of them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brownout_sys::AtPath;
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::Error;
use crate::error::if_present;
use crate::matchers::{PathGlobs, covers};
use crate::shell::ShellRunner;

const MAX_FILE_MIB: u64 = 256;
/// The file that marks a directory as brownout's scratch space.
const SCRATCH_MARKER: &str = ".brownout-scratch";

/// The files under a root directory. In a git repository, ignored files are left out.
#[derive(Clone)]
pub(crate) struct RepoTree {
    pub(crate) root: PathBuf,
    files: Arc<BTreeSet<PathBuf>>,
    /// The files that a built-in gate's control added or changed. They exist only in memory.
    planted: BTreeMap<PathBuf, Vec<u8>>,
}

/// Whether `path` names a directory entry, which may be a dangling symlink.
pub(crate) fn entry_exists(path: &Path) -> Result<bool, Error> {
    Ok(if_present(path, path.symlink_metadata())?.is_some())
}

pub(crate) fn is_not_found(error: &walkdir::Error) -> bool {
    error.io_error().is_some_and(|cause| cause.kind() == std::io::ErrorKind::NotFound)
}

/// The root of the git work tree that contains the absolute path `dir`, if there is one.
pub(crate) fn git_root(dir: &Path) -> Result<Option<&Path>, Error> {
    for top in dir.ancestors() {
        if entry_exists(&top.join(".git"))? {
            return Ok(Some(top));
        }
    }
    Ok(None)
}

/// Adds the files at or under `start` to `files`, as paths relative to `root`.
fn walk(root: &Path, start: &Path, files: &mut BTreeSet<PathBuf>) -> Result<(), Error> {
    let entries = WalkDir::new(start).follow_root_links(false).same_file_system(true).into_iter();
    for entry in entries.filter_entry(|entry| entry.file_name() != ".git") {
        let entry = match entry {
            Err(error) if error.depth() > 0 && is_not_found(&error) => continue,
            entry => entry?,
        };
        if entry.file_type().is_file() || entry.file_type().is_symlink() {
            files.insert(entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned());
        }
    }
    Ok(())
}

impl RepoTree {
    pub(crate) fn list(root: &Path, shell: &mut ShellRunner) -> Result<Self, Error> {
        let mut files = BTreeSet::new();
        if git_root(root)?.is_some() {
            let arguments = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
            let names = shell.git(root, &arguments)?;
            for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
                let path = root.join(OsStr::from_bytes(name));
                // git also lists deleted files, and lists a submodule as a single name.
                if entry_exists(&path)? {
                    walk(root, &path, &mut files)?;
                }
            }
        }
        if files.is_empty() {
            walk(root, root, &mut files)?;
        }
        // Leave out brownout's scratch space, which is inside the tree if it had nowhere else to
        // go.
        let is_marker =
            |path: &&PathBuf| path.file_name().is_some_and(|name| name == SCRATCH_MARKER);
        let scratch: Vec<PathBuf> =
            files.iter().filter(is_marker).map(|marker| marker.with_file_name("")).collect();
        files.retain(|path| !scratch.iter().any(|dir| path.starts_with(dir)));
        Ok(Self { root: root.to_owned(), files: files.into(), planted: BTreeMap::new() })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        let added = self.planted.keys().filter(|path| !self.files.contains(*path));
        self.files.iter().chain(added).map(PathBuf::as_path)
    }

    pub(crate) fn contains(&self, path: &Path) -> bool {
        self.files.contains(path) || self.planted.contains_key(path)
    }

    /// The files that `globs` match. Each glob must match at least one, because a stale glob would
    /// silently narrow the gate.
    pub(crate) fn select(&self, globs: &PathGlobs) -> Result<Vec<&Path>, Error> {
        let files: Vec<&Path> = self.files().filter(|path| globs.matches(path)).collect();
        let reason =
            match globs.included.iter().find(|glob| !files.iter().any(|path| covers(glob, path))) {
                Some(glob) => format!("no file matches {:?}", glob.glob().glob()),
                None if files.is_empty() => "the globs match no files".to_owned(),
                None => return Ok(files),
            };
        Err(Error::NothingToCheck(reason))
    }

    pub(crate) fn bytes(&self, path: &Path) -> Result<Cow<'_, [u8]>, Error> {
        Ok(match self.planted.get(path) {
            Some(bytes) => bytes.into(),
            None => brownout_report::read_bytes(&self.root.join(path), MAX_FILE_MIB)?.into(),
        })
    }

    pub(crate) fn text(&self, path: &Path) -> Result<String, Error> {
        let bytes = brownout_report::convert_bare_crs(self.bytes(path)?.into_owned());
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The SHA-256 of the file's exact bytes, including any byte-order mark.
    pub(crate) fn sha256(&self, path: &Path) -> Result<String, Error> {
        match self.planted.get(path) {
            Some(bytes) => Ok(hex::encode(Sha256::digest(bytes))),
            None => Ok(brownout_report::sha256_of(&self.root.join(path)).at(path)?),
        }
    }

    /// A view of this tree in which the file `path` contains `text`.
    pub(crate) fn with_file(&self, path: &Path, text: String) -> Self {
        let mut tree = self.clone();
        tree.planted.insert(path.to_owned(), text.into_bytes());
        tree
    }

    /// A view of this tree in which `line` is inserted as the first paragraph of the file `path`.
    pub(crate) fn with_line(&self, path: &Path, line: &str) -> Result<Self, Error> {
        Ok(self.with_file(path, format!("{line}\n\n{}", self.text(path)?)))
    }

    /// Copies the tree into the empty directory `scratch`, and returns the root of the copy.
    ///
    /// A git repository is copied whole. The copy has its own `.git`, which shares the original's
    /// objects.
    pub(crate) fn copy_into(
        &self,
        scratch: &Path,
        shell: &mut ShellRunner,
    ) -> Result<PathBuf, Error> {
        let top = git_root(&self.root)?;
        let repository = match top.filter(|&top| top != self.root) {
            Some(top) => Self::list(top, shell)?,
            None => self.clone(),
        };
        let copy = scratch.join(repository.root.file_name().unwrap_or("tree".as_ref()));
        if let Some(top) = top {
            let clone = ["clone", "--quiet", "--shared", "--no-checkout", "--"].map(OsStr::new);
            shell.git(scratch, &[&clone[..], &[top.as_os_str(), copy.as_os_str()]].concat())?;
            let index = shell.git_path(top, "index")?;
            if_present(&index, fs::copy(&index, copy.join(".git/index")))?;
        }
        let root = copy.join(self.root.strip_prefix(&repository.root).unwrap_or("".as_ref()));
        let own_files = self.files().map(|path| self.root.join(path));
        let all: BTreeSet<PathBuf> =
            repository.files().map(|path| repository.root.join(path)).chain(own_files).collect();
        let mut links = Vec::new();
        for from in &all {
            shell.budget.remaining("while the tree was copied")?;
            let to = copy.join(from.strip_prefix(&repository.root).unwrap_or(from));
            fs::create_dir_all(to.with_file_name("")).at(&to)?;
            // Another gate's temporary file may have been deleted since the tree was listed.
            let Some(metadata) = if_present(from, from.symlink_metadata())? else { continue };
            if metadata.is_symlink() {
                links.push((fs::read_link(from).at(from)?, to));
            } else {
                fs::copy(from, &to).at(from)?;
            }
        }
        // Create symlinks last, so that no file is written through one.
        for (target, link) in links {
            let inside = target.strip_prefix(&repository.root).map(|rest| copy.join(rest)).ok();
            std::os::unix::fs::symlink(inside.unwrap_or(target), &link).at(&link)?;
        }
        fs::create_dir_all(&root).at(&root)?;
        Ok(root)
    }
}

/// The permissions and content hash of each file under `root`, to detect whether a command changed
/// any.
pub(crate) fn file_digests(
    root: &Path,
) -> Result<BTreeMap<PathBuf, (fs::Permissions, String)>, Error> {
    let mut files = BTreeSet::new();
    walk(root, root, &mut files)?;
    let digest = |path: &Path| -> std::io::Result<_> {
        let metadata = path.symlink_metadata()?;
        let content = match metadata.is_symlink() {
            true => fs::read_link(path)?.display().to_string(),
            false => brownout_report::sha256_of(path)?,
        };
        Ok((metadata.permissions(), content))
    };
    let paths = files.into_iter().map(|name| root.join(name));
    paths.map(|path| Ok((path.clone(), digest(&path).at(&path)?))).collect()
}
