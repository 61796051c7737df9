//! The files of a repository, and scratch copies of them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::Error;
use crate::error::if_present;
use crate::matchers::{Globs, covers};
use crate::shell::Shell;

const MOST_FILE_MIB: u64 = 256;
/// The file that marks a directory as brownout's scratch space.
const SCRATCH_MARK: &str = ".brownout-scratch";

/// The files beneath a root: in a git repository those that it does not ignore, and elsewhere all.
#[derive(Clone)]
pub(crate) struct Tree {
    pub(crate) root: PathBuf,
    files: Arc<BTreeSet<PathBuf>>,
    /// What a built-in gate's control has added or changed. No file is touched.
    planted: BTreeMap<PathBuf, Vec<u8>>,
}

/// The top of the git repository that holds `dir`, an absolute path.
pub(crate) fn repository(dir: &Path) -> Result<Option<&Path>, Error> {
    for top in dir.ancestors() {
        let mark = top.join(".git");
        if if_present(&mark, mark.symlink_metadata())?.is_some() {
            return Ok(Some(top));
        }
    }
    Ok(None)
}

/// Adds the files at and beneath `start` by their paths from `root`.
fn walk(root: &Path, start: &Path, files: &mut BTreeSet<PathBuf>) -> Result<(), Error> {
    let entries = WalkDir::new(start).follow_root_links(false).same_file_system(true).into_iter();
    for entry in entries.filter_entry(|entry| entry.file_name() != ".git") {
        let has_gone = |error: &walkdir::Error| {
            error.io_error().is_some_and(|cause| cause.kind() == std::io::ErrorKind::NotFound)
        };
        let entry = match entry {
            Err(error) if error.depth() > 0 && has_gone(&error) => continue,
            entry => entry?,
        };
        if entry.file_type().is_file() || entry.file_type().is_symlink() {
            files.insert(entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned());
        }
    }
    Ok(())
}

impl Tree {
    pub(crate) fn list(root: &Path, shell: &mut Shell) -> Result<Self, Error> {
        let mut files = BTreeSet::new();
        if repository(root)?.is_some() {
            let ask =
                ["ls-files", "-z", "--cached", "--others", "--exclude-standard"].map(OsStr::new);
            for name in
                shell.git(root, &ask)?.split(|&byte| byte == 0).filter(|name| !name.is_empty())
            {
                let path = root.join(OsStr::from_bytes(name));
                // git also lists a file that was deleted, and a submodule as one name.
                if if_present(&path, path.symlink_metadata())?.is_some() {
                    walk(root, &path, &mut files)?;
                }
            }
        }
        if files.is_empty() {
            walk(root, root, &mut files)?;
        }
        // Scratch space is inside the tree only if there was nowhere else to put it.
        let is_mark = |path: &&PathBuf| path.file_name().is_some_and(|name| name == SCRATCH_MARK);
        let scratch: Vec<PathBuf> =
            files.iter().filter(is_mark).map(|mark| mark.with_file_name("")).collect();
        files.retain(|path| !scratch.iter().any(|dir| path.starts_with(dir)));
        Ok(Self { root: root.to_owned(), files: files.into(), planted: BTreeMap::new() })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        let added = self.planted.keys().filter(|path| !self.files.contains(*path));
        self.files.iter().chain(added).map(PathBuf::as_path)
    }

    pub(crate) fn has(&self, path: &Path) -> bool {
        self.files.contains(path) || self.planted.contains_key(path)
    }

    /// The files that `globs` have. Each must match some, as one that has gone stale would narrow a gate unseen.
    pub(crate) fn select(&self, globs: &Globs) -> Result<Vec<&Path>, Error> {
        let files: Vec<&Path> = self.files().filter(|path| globs.has(path)).collect();
        match globs.wanted.iter().find(|glob| !files.iter().any(|path| covers(glob, path))) {
            Some(glob) => Err(Error::Empty(format!("no file matches {:?}", glob.glob().glob()))),
            None if files.is_empty() => Err(Error::Empty("it names no files".to_owned())),
            None => Ok(files),
        }
    }

    pub(crate) fn bytes(&self, path: &Path) -> Result<Cow<'_, [u8]>, Error> {
        Ok(match self.planted.get(path) {
            Some(bytes) => bytes.into(),
            None => brownout_report::read_bytes(&self.root.join(path), MOST_FILE_MIB)?.into(),
        })
    }

    pub(crate) fn text(&self, path: &Path) -> Result<String, Error> {
        let bytes = brownout_report::with_line_feeds(self.bytes(path)?.into_owned());
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Of every byte, a byte-order mark included.
    pub(crate) fn sha256(&self, path: &Path) -> Result<String, Error> {
        match self.planted.get(path) {
            Some(bytes) => Ok(hex::encode(Sha256::digest(bytes))),
            None => brownout_report::sha256_of(&self.root.join(path)).map_err(Error::at(path)),
        }
    }

    /// This tree, with `text` as the file `path`.
    pub(crate) fn with(&self, path: &Path, text: String) -> Self {
        let mut tree = self.clone();
        tree.planted.insert(path.to_owned(), text.into_bytes());
        tree
    }

    /// This tree, with `line` as the first paragraph of the file `path`.
    pub(crate) fn with_line(&self, path: &Path, line: &str) -> Result<Self, Error> {
        Ok(self.with(path, format!("{line}\n\n{}", self.text(path)?)))
    }

    /// Copies the files into the empty directory `room`, and returns the copy's root.
    ///
    /// Of a git repository it copies the whole, with a `.git` of its own that borrows the objects.
    pub(crate) fn copy(&self, room: &Path, shell: &mut Shell) -> Result<PathBuf, Error> {
        let top = repository(&self.root)?;
        let whole = match top.filter(|&top| top != self.root) {
            Some(top) => Self::list(top, shell)?,
            None => self.clone(),
        };
        let copy = room.join(whole.root.file_name().unwrap_or("tree".as_ref()));
        if let Some(top) = top {
            let clone = ["clone", "--quiet", "--shared", "--no-checkout", "--"].map(OsStr::new);
            shell.git(room, &[&clone[..], &[top.as_os_str(), copy.as_os_str()]].concat())?;
            let index = shell.git_path(top, &["--git-path", "index"])?;
            if_present(&index, fs::copy(&index, copy.join(".git/index")))?;
        }
        let root = copy.join(self.root.strip_prefix(&whole.root).unwrap_or("".as_ref()));
        let own = self.files().map(|path| self.root.join(path));
        let all: BTreeSet<PathBuf> =
            whole.files().map(|path| whole.root.join(path)).chain(own).collect();
        let mut links = Vec::new();
        for from in &all {
            shell.budget.left("while the tree was copied")?;
            let to = copy.join(from.strip_prefix(&whole.root).unwrap_or(from));
            fs::create_dir_all(to.with_file_name("")).map_err(Error::at(&to))?;
            // Another gate's temporary file may have gone since the tree was listed.
            let Some(metadata) = if_present(from, from.symlink_metadata())? else { continue };
            if metadata.is_symlink() {
                links.push((fs::read_link(from).map_err(Error::at(from))?, to));
            } else {
                fs::copy(from, &to).map_err(Error::at(from))?;
            }
        }
        // Last, so that nothing is written through one.
        for (target, link) in links {
            let inside = target.strip_prefix(&whole.root).map(|rest| copy.join(rest)).ok();
            std::os::unix::fs::symlink(inside.unwrap_or(target), &link)
                .map_err(Error::at(&link))?;
        }
        fs::create_dir_all(&root).map_err(Error::at(&root))?;
        Ok(root)
    }
}

/// What each file beneath `root` holds and who may run it, to tell whether a command changed any.
pub(crate) fn digests(root: &Path) -> Result<BTreeMap<PathBuf, (fs::Permissions, String)>, Error> {
    let mut files = BTreeSet::new();
    walk(root, root, &mut files)?;
    let digest = |path: &Path| {
        let found = path.symlink_metadata()?;
        let content = match found.is_symlink() {
            true => fs::read_link(path)?.display().to_string(),
            false => brownout_report::sha256_of(path)?,
        };
        Ok((found.permissions(), content))
    };
    files
        .into_iter()
        .map(|name| root.join(name))
        .map(|path| digest(&path).map_err(Error::at(&path)).map(|digest| (path.clone(), digest)))
        .collect()
}
