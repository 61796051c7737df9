//! Watches which of some files a session's programs read.
//!
//! It uses paths alone, and never looks at a file that is not watched. A traced program may be the
//! server of a mount, and would not answer while it is stopped.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::{fs, io};

use brownout_model::Mode;
use brownout_sys::ptrace::{Registers, Syscall, Tid};

use crate::calls::{self, At, Call, Tap};
use crate::session::Watcher;
use crate::tracee::{Tracee, found};
use crate::{Program, RecordError, Session, Surroundings};

/// A session that notes which of the watched files its programs depend on.
pub struct InputWatch {
    /// The programs, for the caller to direct.
    pub session: Session,
    read: Receiver<BTreeSet<PathBuf>>,
}

impl InputWatch {
    /// Prepares `programs`. The `watched` paths must be canonical.
    pub fn start(
        surroundings: Surroundings<'_>,
        programs: Vec<Program>,
        watched: impl IntoIterator<Item = PathBuf>,
    ) -> Result<Self, RecordError> {
        let watched: HashSet<PathBuf> = watched.into_iter().collect();
        let names = watched.iter().filter_map(|path| path.file_name()).map(Into::into).collect();
        let mut absent = HashSet::new();
        for path in &watched {
            if metadata(path)?.is_none() {
                absent.insert(path.clone());
            }
        }
        let uses = Uses { watched, names, absent, ..Uses::default() };
        let traps = [calls::traps(&Mode::Survey), calls::traps(&Mode::First)].concat();
        let (session, read) = Session::start(surroundings, programs, traps, |_| uses)?;
        Ok(Self { session, read })
    }

    /// Kills what is left, and returns the watched files that the programs depend on.
    pub fn finish(self) -> Result<BTreeSet<PathBuf>, RecordError> {
        self.session.end()?;
        Ok(self.read.recv().map_err(io::Error::other)?)
    }
}

#[derive(Default)]
struct Uses {
    watched: HashSet<PathBuf>,
    /// The last components of those paths.
    names: HashSet<OsString>,
    /// The watched paths that did not exist when the programs started.
    absent: HashSet<PathBuf>,
    read: BTreeSet<PathBuf>,
    /// The directories that were listed.
    listed: BTreeSet<PathBuf>,
    /// The files whose existence or size was looked at.
    inspected: BTreeSet<PathBuf>,
    written: HashSet<PathBuf>,
}

impl Uses {
    fn open_file(&self, tracee: Tracee, fd: i32) -> io::Result<Option<PathBuf>> {
        Ok(found(fs::read_link(tracee.descriptor(fd)))?.filter(|path| self.watched.contains(path)))
    }

    fn named_file(&self, tracee: Tracee, at: At) -> io::Result<Option<PathBuf>> {
        let Some(path) = tracee.path(at)? else { return Ok(None) };
        if path == tracee.descriptor(at.dir) {
            return self.open_file(tracee, at.dir);
        }
        let name = path.file_name().filter(|name| self.names.contains(*name));
        let Some((dir, name)) = path.parent().zip(name) else { return Ok(None) };
        Ok(canonical_dir(tracee, dir)?
            .map(|dir| dir.join(name))
            .filter(|path| self.watched.contains(path)))
    }

    fn note(&mut self, tracee: Tracee, name: &str, call: Call) -> io::Result<()> {
        match call {
            Call::Look(target) if name == "readdir" => {
                self.listed.extend(self.named_file(tracee, target.at)?);
            }
            Call::Read { fd, .. }
            | Call::Copy { from: Tap { fd, .. }, .. }
            | Call::Map { fd, .. }
            | Call::MapPrivately(fd) => self.read.extend(self.open_file(tracee, fd)?),
            Call::Look(target) => self.inspected.extend(self.named_file(tracee, target.at)?),
            Call::Open { at, flags } => {
                let Some(path) = self.named_file(tracee, at)? else { return Ok(()) };
                // What a program reads after it has emptied the file is its own.
                if flags & libc::O_TRUNC != 0 {
                    self.watched.remove(&path);
                }
                if flags & libc::O_ACCMODE != libc::O_RDONLY {
                    self.written.insert(path);
                } else if self.absent.contains(&path) {
                    self.inspected.insert(path);
                }
            }
            Call::Unlink(at) | Call::Rename { to: at, .. } => self.replaced(tracee, at)?,
            _ => {}
        }
        Ok(())
    }

    fn replaced(&mut self, tracee: Tracee, at: At) -> io::Result<()> {
        if let Some(path) = self.named_file(tracee, at)? {
            self.watched.remove(&path);
            self.written.insert(path);
        }
        Ok(())
    }
}

fn metadata(path: &Path) -> io::Result<Option<fs::Metadata>> {
    found(fs::symlink_metadata(path))
}

/// The canonical path of the directory `dir`, as `tracee` sees it.
///
/// `dir` leads through `/proc` into the tracee's mount namespace. `canonicalize` would read that link
/// and go on in ours, so the kernel is asked to name the directory instead.
fn canonical_dir(tracee: Tracee, dir: &Path) -> io::Result<Option<PathBuf>> {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;
    if tracee.stat(dir, true)?.is_none() {
        return Ok(None);
    }
    let opened = found(fs::File::options().read(true).custom_flags(libc::O_PATH).open(dir))?;
    opened.map(|dir| fs::read_link(format!("/proc/self/fd/{}", dir.as_raw_fd()))).transpose()
}

impl Watcher for Uses {
    type Pending = ();
    type Learned = BTreeSet<PathBuf>;

    fn enter(&mut self, tid: Tid, call: Syscall) -> Result<Option<()>, RecordError> {
        if let Some(entry) = call.number.and_then(|number| calls::entry(number, &call.arguments)) {
            self.note(Tracee(tid), entry.name, (entry.decode)(&call.arguments))?;
        }
        Ok(None)
    }

    fn leave(&mut self, _: Tid, (): (), _: Registers) -> Result<(), RecordError> {
        Ok(())
    }

    fn finish(mut self) -> Result<BTreeSet<PathBuf>, RecordError> {
        // What the programs read from a file that did not exist, they have written themselves.
        self.read.retain(|path| !self.absent.contains(path));
        // A logger looks at the size of the file that it appends to, and depends on nothing in it.
        for path in self.inspected.into_iter().filter(|path| !self.written.contains(path)) {
            // Nor does waiting for a socket or a lock file that a server makes anew.
            let is_input = |found: fs::Metadata| {
                (found.is_file() || found.is_symlink()) && !self.absent.contains(&path)
            };
            if metadata(&path)?.is_none_or(is_input) {
                self.read.insert(path);
            }
        }
        let written_dirs: HashSet<&Path> =
            self.written.iter().filter_map(|path| path.parent()).collect();
        self.listed.retain(|dir| !self.absent.contains(dir) && !written_dirs.contains(&**dir));
        self.read.append(&mut self.listed);
        Ok(self.read)
    }
}
