//! Selects the host files to copy into a guest: the files that were requested, the programs that
//! commands name, and their interpreters and libraries.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use brownout_sys::{AtPath, PathError, if_present};
use walkdir::WalkDir;

use crate::{Error, tool};

/// Directories that are never copied, because the guest mounts its own.
const VIRTUAL_DIRS: [&str; 3] = ["/dev", "/proc", "/sys"];
/// The maximum depth of symbolic links, which is the same as in Linux.
const MAX_SYMLINKS: u32 = 40;
const MAX_SCRIPT_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 1_000_000;

/// The host files that have been selected for a guest's initramfs.
pub(super) struct FileSet {
    cwd: PathBuf,
    extra_dir: PathBuf,
    /// Keyed by canonical path, so each directory sorts before its contents.
    entries: BTreeMap<PathBuf, Metadata>,
    programs: BTreeSet<PathBuf>,
}

/// Uses `ldd` to list the shared libraries and the dynamic loader that `programs` need.
pub(super) fn libraries(programs: &[PathBuf]) -> Result<Vec<PathBuf>, Error> {
    let mut found = BTreeSet::new();
    for batch in programs.chunks(200) {
        // The exit status is ignored: `ldd` fails for a static program, which needs no libraries.
        let mut command = tool::command("ldd", "libc-bin")?;
        command.args(batch);
        let output = tool::output(command)?;
        let text = String::from_utf8_lossy(&output.stdout);
        let paths =
            text.lines().filter_map(|line| line.rsplit_once(" (0x")?.0.rsplit(" => ").next());
        found.extend(paths.map(str::trim).filter(|path| path.starts_with('/')).map(PathBuf::from));
    }
    Ok(found.into_iter().collect())
}

/// Splits a shell script into the words that could name a program or a file.
fn words(script: &str) -> BTreeSet<String> {
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    let is_separator = |letter: char| letter.is_whitespace() || "\"'`;&|()<>={}".contains(letter);
    let bare = lines.clone().flat_map(|line| line.split(is_separator)).map(str::to_owned);
    let quoted = lines.filter_map(shlex::split).flatten();
    bare.chain(quoted).filter(|word| (1..256).contains(&word.len())).collect()
}

/// Whether a file of this type can be copied into a guest.
fn is_copyable(metadata: &Metadata) -> bool {
    metadata.is_dir() || metadata.is_file() || metadata.is_symlink()
}

impl FileSet {
    pub(super) fn new(cwd: &Path, extra_dir: &Path) -> Result<Self, Error> {
        let (entries, programs) = Default::default();
        let mut this = Self { cwd: cwd.into(), extra_dir: extra_dir.into(), entries, programs };
        this.add(cwd).map(|_| this)
    }

    /// Adds `path`, and each directory and link on the way to it. Returns the canonical path, or
    /// `None` if the file is missing or cannot be copied.
    pub(super) fn add(&mut self, path: &Path) -> Result<Option<PathBuf>, Error> {
        Ok(self.follow(&self.cwd.join(path), 0).at(path)?)
    }

    fn follow(&mut self, path: &Path, links: u32) -> io::Result<Option<PathBuf>> {
        let mut real = PathBuf::from("/");
        for part in path.components() {
            match part {
                Component::Normal(name) => real.push(name),
                Component::ParentDir => {
                    real.pop();
                    continue;
                }
                _ => continue,
            }
            if VIRTUAL_DIRS.iter().any(|own| real == Path::new(own)) || links > MAX_SYMLINKS {
                return Ok(None);
            }
            let found = if_present(fs::symlink_metadata(&real))?;
            let Some(metadata) = found.filter(is_copyable) else { return Ok(None) };
            let is_link = metadata.is_symlink();
            self.entries.insert(real.clone(), metadata);
            if is_link {
                let target = real.with_file_name(fs::read_link(&real)?);
                let Some(end) = self.follow(&target, links + 1)? else { return Ok(None) };
                real = end;
            }
        }
        Ok(Some(real))
    }

    /// Adds `path` and everything under it.
    pub(super) fn add_tree(&mut self, path: &Path) -> Result<(), Error> {
        let Some(root) = self.add(path)? else {
            let exists = crate::kernel::path_exists(path)?;
            return if exists { Err(Error::NotCopyable(path.to_owned())) } else { Ok(()) };
        };
        for entry in WalkDir::new(&root).same_file_system(true) {
            let entry = entry.at(path)?;
            let metadata = entry.metadata().at(path)?;
            if self.entries.len() > MAX_FILES {
                let cause = io::Error::other("it contains over a million files");
                return Err(PathError::new(path, cause).into());
            }
            if is_copyable(&metadata) {
                let is_file = metadata.is_file();
                self.entries.insert(entry.path().to_owned(), metadata);
                if is_file {
                    self.add_dependencies(entry.path())?;
                }
            }
        }
        Ok(())
    }

    /// Adds each program and file that a word of `script` names.
    pub(super) fn add_named_in(&mut self, script: &str) -> Result<(), Error> {
        for word in words(script) {
            let program = tool::find(&word).filter(|_| !word.contains('/'));
            for path in program.into_iter().chain([self.extra_dir.join(&word), word.into()]) {
                // brownout: allow(error-as-fact) a word is only a guess, so unreadable is skipped
                if rustix::fs::access(self.cwd.join(&path), rustix::fs::Access::READ_OK).is_ok()
                    && let Some(real) = self.add(&path)?
                    && self.entries.get(&real).is_some_and(Metadata::is_file)
                {
                    self.add_dependencies(&real)?;
                }
            }
        }
        Ok(())
    }

    /// If the file `real` is an ELF program, notes it for `ldd`. If it is a script, adds its
    /// interpreter and, for a shell script, the files that it names.
    fn add_dependencies(&mut self, real: &Path) -> Result<(), Error> {
        let mut start = Vec::new();
        let mut file = File::open(real).at(real)?;
        file.by_ref().take(4).read_to_end(&mut start).at(real)?;
        if start.starts_with(crate::kernel::ELF_MAGIC) {
            self.programs.insert(real.to_owned());
        } else if start.starts_with(b"#!") && self.programs.insert(real.to_owned()) {
            file.take(MAX_SCRIPT_BYTES).read_to_end(&mut start).at(real)?;
            let text = String::from_utf8_lossy(&start[2..]);
            let interpreter = text.lines().next().unwrap_or_default();
            let is_shell = interpreter.split_whitespace().any(|word| word.ends_with("sh"));
            self.add_named_in(if is_shell { &text } else { interpreter })?;
        }
        Ok(())
    }

    /// Adds the shared libraries of the selected programs, and returns all the selected files.
    pub(super) fn finish(mut self) -> Result<BTreeMap<PathBuf, Metadata>, Error> {
        let programs: Vec<PathBuf> = std::mem::take(&mut self.programs).into_iter().collect();
        libraries(&programs)?.iter().try_for_each(|library| self.add(library).map(drop))?;
        Ok(self.entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_adds_its_script_the_programs_in_it_and_their_links() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        fs::write(root.join("real one"), "#!/bin/sh\n# sort\nx=$(cat data)\n").unwrap();
        ["data", "other"].iter().for_each(|name| fs::write(root.join(name), "").unwrap());
        std::os::unix::fs::symlink("real one", root.join("a link")).unwrap();
        std::os::unix::fs::symlink("loop", root.join("loop")).unwrap();
        let mut files = FileSet::new(&root, "".as_ref()).unwrap();
        files.add_named_in("'./a link' loop /dev/null /proc/version").unwrap();
        let added = files.finish().unwrap();
        let has = |name: &str| added.keys().any(|path| path.ends_with(name));
        assert!(["real one", "a link", "data", "cat", "libc.so.6"].into_iter().all(has));
        assert!(!["other", "sort", "null", "version"].into_iter().any(has));
    }
}
