//! Chooses the host's files that go with a guest: those that are named, the programs in commands, and what those need to run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use brownout_sys::if_present;
use walkdir::WalkDir;

use crate::{Error, tool};

/// The guest has its own.
const KERNELS_OWN: [&str; 3] = ["/dev", "/proc", "/sys"];
/// Linux's own limit.
const MOST_LINKS: u32 = 40;
const MOST_SCRIPT_BYTES: u64 = 1 << 20;
const MOST_FILES: usize = 1_000_000;

pub(super) struct Cargo {
    cwd: PathBuf,
    home: PathBuf,
    /// By paths with no link in them, so each directory comes before what it holds.
    entries: BTreeMap<PathBuf, Metadata>,
    programs: BTreeSet<PathBuf>,
}

/// The libraries that `programs` are linked with, and their loader.
pub(super) fn libraries(programs: &[PathBuf]) -> Result<Vec<PathBuf>, Error> {
    let mut found = BTreeSet::new();
    for some in programs.chunks(200) {
        // It fails for a static program, which needs none.
        let mut command = tool::command("ldd", "libc-bin")?;
        command.args(some);
        let output = tool::output(command)?;
        let text = String::from_utf8_lossy(&output.stdout);
        let paths =
            text.lines().filter_map(|line| line.rsplit_once(" (0x")?.0.rsplit(" => ").next());
        found
            .extend(paths.map(|path| PathBuf::from(path.trim())).filter(|path| path.is_absolute()));
    }
    Ok(found.into_iter().collect())
}

/// The words of a script that could name a program or a file.
fn words(script: &str) -> BTreeSet<String> {
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    let is_gap = |letter: char| letter.is_whitespace() || "\"'`;&|()<>={}".contains(letter);
    let bare = lines.clone().flat_map(|line| line.split(is_gap)).map(str::to_owned);
    let quoted = lines.filter_map(shlex::split).flatten();
    bare.chain(quoted).filter(|word| (1..256).contains(&word.len())).collect()
}

impl Cargo {
    pub(super) fn new(cwd: &Path, home: &Path) -> Result<Self, Error> {
        let mut this = Self {
            cwd: cwd.to_owned(),
            home: home.to_owned(),
            entries: BTreeMap::new(),
            programs: BTreeSet::new(),
        };
        this.take(cwd).map(|_| this)
    }

    /// Takes `path`, and each directory and link on the way to it. Returns what it leads to, if that can go.
    pub(super) fn take(&mut self, path: &Path) -> Result<Option<PathBuf>, Error> {
        self.follow(&self.cwd.join(path), 0).map_err(Error::file(path))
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
            if KERNELS_OWN.iter().any(|own| real == Path::new(own)) || links > MOST_LINKS {
                return Ok(None);
            }
            let found = if_present(fs::symlink_metadata(&real))?;
            let Some(metadata) =
                found.filter(|found| found.is_dir() || found.is_file() || found.is_symlink())
            else {
                return Ok(None);
            };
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

    /// Takes `path` and all under it.
    pub(super) fn take_tree(&mut self, path: &Path) -> Result<(), Error> {
        let Some(root) = self.take(path)? else {
            return if crate::kernel::is_there(path)? {
                Err(Error::Untakeable(path.to_owned()))
            } else {
                Ok(())
            };
        };
        for entry in WalkDir::new(&root).same_file_system(true) {
            let entry = entry.map_err(|cause| Error::file(path)(cause.into()))?;
            let metadata = entry.metadata().map_err(|cause| Error::file(path)(cause.into()))?;
            if self.entries.len() > MOST_FILES {
                return Err(Error::file(path)(io::Error::other("it holds over a million files")));
            }
            if metadata.is_dir() || metadata.is_file() || metadata.is_symlink() {
                let is_file = metadata.is_file();
                self.entries.insert(entry.path().to_owned(), metadata);
                if is_file {
                    self.equip(entry.path())?;
                }
            }
        }
        Ok(())
    }

    /// Takes each program and file that a word of `script` names.
    pub(super) fn take_named(&mut self, script: &str) -> Result<(), Error> {
        for word in words(script) {
            let program = tool::find(&word).filter(|_| !word.contains('/'));
            for path in program.into_iter().chain([self.home.join(&word), word.into()]) {
                // brownout: allow(error-as-fact) a word is only a guess, so what cannot be read is passed over
                if rustix::fs::access(self.cwd.join(&path), rustix::fs::Access::READ_OK).is_ok()
                    && let Some(real) = self.take(&path)?
                    && self.entries.get(&real).is_some_and(Metadata::is_file)
                {
                    self.equip(&real)?;
                }
            }
        }
        Ok(())
    }

    /// If the file `real` is a program, sees to what it needs.
    fn equip(&mut self, real: &Path) -> Result<(), Error> {
        let mut start = Vec::new();
        let mut file = File::open(real).map_err(Error::file(real))?;
        file.by_ref().take(4).read_to_end(&mut start).map_err(Error::file(real))?;
        if start.starts_with(b"\x7fELF") {
            self.programs.insert(real.to_owned());
        } else if start.starts_with(b"#!") && self.programs.insert(real.to_owned()) {
            file.take(MOST_SCRIPT_BYTES).read_to_end(&mut start).map_err(Error::file(real))?;
            let text = String::from_utf8_lossy(&start[2..]);
            let interpreter = text.lines().next().unwrap_or_default();
            let is_shell = interpreter.split_whitespace().any(|word| word.ends_with("sh"));
            self.take_named(if is_shell { &text } else { interpreter })?;
        }
        Ok(())
    }

    /// All that has been taken, and the libraries of its programs.
    pub(super) fn finish(mut self) -> Result<BTreeMap<PathBuf, Metadata>, Error> {
        let programs: Vec<PathBuf> = std::mem::take(&mut self.programs).into_iter().collect();
        libraries(&programs)?.iter().try_for_each(|library| self.take(library).map(drop))?;
        Ok(self.entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_brings_its_script_that_scripts_programs_and_the_links_to_them() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        fs::write(root.join("real one"), "#!/bin/sh\n# sort\nx=$(cat data)\n").unwrap();
        ["data", "other"].iter().for_each(|name| fs::write(root.join(name), "").unwrap());
        std::os::unix::fs::symlink("real one", root.join("a link")).unwrap();
        std::os::unix::fs::symlink("loop", root.join("loop")).unwrap();
        let mut cargo = Cargo::new(&root, "".as_ref()).unwrap();
        cargo.take_named("'./a link' loop /dev/null /proc/version").unwrap();
        let taken = cargo.finish().unwrap();
        let has = |name: &str| taken.keys().any(|path| path.ends_with(name));
        assert!(["real one", "a link", "data", "cat", "libc.so.6"].into_iter().all(has));
        assert!(!["other", "sort", "null", "version"].into_iter().any(has));
    }
}
