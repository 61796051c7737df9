//! Finds out which of a set of watched files the traced programs depend on.
//!
//! Files are identified by path, and a file that is not watched is never accessed. A tracee may be
//! the server behind a mount, and would deadlock us if we accessed that mount while it is stopped.

mod uring;

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use brownout_model::RecorderFaultMode;
use brownout_sys::ptrace::{Registers, Syscall, Tid};

use self::uring::{PendingUring, WatchedRings};
use crate::error::Result;
use crate::session::SyscallHandler;
use crate::syscalls::{self, Call, CopySource, PathArg};
use crate::tracee::{Tracee, if_exists, own_fd_path};
use crate::{PtraceSession, SessionConfig, SyscallObserverSession, TracedProgram};

/// Spawns `programs`, held until they are launched. The session returns the `watched` files that
/// the programs depend on. Those paths must be canonical.
pub fn track_inputs(
    config: SessionConfig<'_>,
    programs: Vec<TracedProgram>,
    watched: impl IntoIterator<Item = PathBuf>,
) -> Result<SyscallObserverSession<BTreeSet<PathBuf>>> {
    let watched: HashSet<PathBuf> = watched.into_iter().collect();
    let names = watched.iter().filter_map(|path| path.file_name().map(Into::into)).collect();
    let mut absent = HashSet::new();
    for path in &watched {
        if metadata(path)?.is_none() {
            absent.insert(path.clone());
        }
    }
    let tracker =
        |_| WatchedPathTracker { watched, names, absent, ..WatchedPathTracker::default() };
    let modes = [RecorderFaultMode::ListFaultSites, RecorderFaultMode::Baseline];
    let rules = modes.iter().flat_map(syscalls::seccomp_rules).collect();
    PtraceSession::start(config, programs, rules, tracker)
}

/// Records how the tracees use each watched path.
#[derive(Default)]
struct WatchedPathTracker {
    watched: HashSet<PathBuf>,
    /// The last component of each watched path, for a quick first test.
    names: HashSet<OsString>,
    /// The watched paths that did not exist when the programs started.
    absent: HashSet<PathBuf>,
    read: BTreeSet<PathBuf>,
    /// The directories that were listed.
    listed: BTreeSet<PathBuf>,
    /// The files whose existence or size was queried.
    inspected: BTreeSet<PathBuf>,
    written: HashSet<PathBuf>,
    rings: WatchedRings,
}

impl WatchedPathTracker {
    fn watched_fd(&self, tracee: Tracee, fd: i32) -> io::Result<Option<PathBuf>> {
        Ok(tracee.fd_target(fd)?.filter(|path| self.watched.contains(path)))
    }

    fn watched_path(&self, tracee: Tracee, at: PathArg) -> io::Result<Option<PathBuf>> {
        let Some(path) = tracee.path(at, false)? else { return Ok(None) };
        if path == tracee.fd_path(at.dir) {
            return self.watched_fd(tracee, at.dir);
        }
        let name = path.file_name().filter(|name| self.names.contains(*name));
        let Some((dir, name)) = path.parent().zip(name) else { return Ok(None) };
        let path = canonical_dir(tracee, dir)?.map(|dir| dir.join(name));
        Ok(path.filter(|path| self.watched.contains(path)))
    }

    fn record_use(&mut self, tracee: Tracee, call: Call) -> io::Result<()> {
        match call {
            Call::ListDir(fd) => self.listed.extend(self.watched_fd(tracee, fd)?),
            Call::Read { fd, .. }
            | Call::Copy { from: CopySource { fd, .. }, .. }
            | Call::MapShared { fd, .. }
            | Call::MapPrivate(fd) => self.read.extend(self.watched_fd(tracee, fd)?),
            Call::Inspect(target) => self.inspected.extend(self.watched_path(tracee, target.at)?),
            Call::Open { at, flags } => {
                let Some(path) = self.watched_path(tracee, at)? else { return Ok(()) };
                // After truncating a file, a program can read back only what it wrote itself.
                if flags & libc::O_TRUNC != 0 {
                    self.watched.remove(&path);
                }
                if flags & libc::O_ACCMODE != libc::O_RDONLY {
                    self.written.insert(path);
                } else if self.absent.contains(&path) {
                    self.inspected.insert(path);
                }
            }
            Call::Unlink(at) | Call::Rename { to: at, .. } => {
                if let Some(path) = self.watched_path(tracee, at)? {
                    self.watched.remove(&path);
                    self.written.insert(path);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn metadata(path: &Path) -> io::Result<Option<fs::Metadata>> {
    if_exists(fs::symlink_metadata(path))
}

/// The canonical path of the directory `dir`, as `tracee` sees it.
///
/// `dir` goes through `/proc` into the tracee's mount namespace. `canonicalize` would resolve that
/// link and continue in our namespace, so we open the directory and ask the kernel for its name.
fn canonical_dir(tracee: Tracee, dir: &Path) -> io::Result<Option<PathBuf>> {
    if tracee.stat(dir, true)?.is_none() {
        return Ok(None);
    }
    let opened = if_exists(fs::File::options().read(true).custom_flags(libc::O_PATH).open(dir))?;
    opened.map(|dir| fs::read_link(own_fd_path(&dir))).transpose()
}

impl SyscallHandler for WatchedPathTracker {
    type CallState = PendingUring;
    type Output = BTreeSet<PathBuf>;

    fn on_entry(&mut self, tid: Tid, call: Syscall) -> Result<Option<PendingUring>> {
        if call.number.is_none() {
            // A 32-bit call cannot be decoded, so it may read any of the files.
            self.read.extend(self.watched.drain());
        } else if let Some((_, call)) = syscalls::decode(&call) {
            self.record_use(Tracee(tid), call)?;
            return self.enter_uring(Tracee(tid), call);
        }
        Ok(None)
    }

    fn on_exit(&mut self, tid: Tid, pending: PendingUring, registers: Registers) -> Result<()> {
        self.exit_uring(Tracee(tid), pending, registers.result)
    }

    fn forget_task(&mut self, tid: Tid, exited: bool) {
        self.rings.forget_task(tid, exited);
    }

    fn on_task_started(&mut self, tid: Tid) {
        self.rings.add_task(tid);
    }

    fn finish(mut self) -> Result<BTreeSet<PathBuf>> {
        if self.rings.has_unseen_requests() {
            self.read.extend(self.watched.drain());
        }
        // If a file did not exist at the start, the programs wrote whatever they read from it.
        self.read.retain(|path| !self.absent.contains(path));
        // A logger checks the size of the file that it appends to, but does not depend on its data.
        for path in self.inspected.into_iter().filter(|path| !self.written.contains(path)) {
            // Waiting for a socket or a lock file that a server recreates is not a dependency
            // either.
            let is_input = |file: fs::Metadata| {
                (file.is_file() || file.is_symlink()) && !self.absent.contains(&path)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_32_bit_program_may_have_read_any_watched_file() {
        let mut tracker = WatchedPathTracker {
            watched: ["/data".into()].into(),
            ..WatchedPathTracker::default()
        };
        tracker
            .on_entry(Tid(0), Syscall { number: None, arguments: [0; 6], instruction: 0 })
            .unwrap();
        assert_eq!(tracker.finish().unwrap(), ["/data".into()].into());
    }
}
