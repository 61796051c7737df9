//! Turns the paths that a thread gives into paths that lead us to the same files.
//!
//! The thread may be in another mount namespace, where the data directory is another directory. We
//! enter that namespace through `/proc/TID`, but the kernel would resolve a symbolic link's absolute
//! target in ours. So links are followed here, one component at a time.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Tracee, found};
use crate::calls::At;

/// The kernel's limit on the links that one lookup follows.
const MOST_LINKS: usize = 40;

/// Paths that mean the process that asks, which would be us, and their entries in `/proc/TID`.
const PERSONAL: [(&str, &str); 6] = [
    ("/proc/self", "."),
    ("/proc/thread-self", "."),
    ("/dev/fd", "fd"),
    ("/dev/stdin", "fd/0"),
    ("/dev/stdout", "fd/1"),
    ("/dev/stderr", "fd/2"),
];

/// A path in two parts: an entry of `/proc/TID`, and what follows it.
struct Resolved {
    base: PathBuf,
    rest: PathBuf,
    /// Whether it goes on through `/proc`, whose links only the kernel can follow.
    is_in_proc: bool,
}

impl Resolved {
    fn joined(&self) -> PathBuf {
        // Collecting drops a final `/`, which would have a link followed.
        self.base.join(&self.rest).components().collect()
    }

    /// The first symbolic link on the way: the path of its directory, its target, and what follows it.
    fn first_link(&self, follows_last: bool) -> Option<(PathBuf, PathBuf, &Path)> {
        let (mut dir, mut components) = (PathBuf::new(), self.rest.components());
        while let Some(name) = components.next() {
            let after = components.as_path();
            if !follows_last && after.as_os_str().is_empty() {
                break;
            }
            match fs::read_link(self.base.join(&dir).join(name)) {
                Ok(target) => return Some((dir, target, after)),
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => dir.push(name),
                // brownout: allow(wildcard-error) whoever uses the path meets the same error
                Err(_) => break,
            }
        }
        None
    }
}

impl Tracee {
    /// A path that leads us where `at` leads the thread. A link at its end is not followed.
    pub(crate) fn path(self, at: At) -> io::Result<Option<PathBuf>> {
        Ok(self.lookup(at, false)?.map(|resolved| resolved.joined()))
    }

    /// As [`Self::path`], with a link at its end followed too.
    pub(crate) fn followed_path(self, at: At) -> io::Result<Option<PathBuf>> {
        Ok(self.lookup(at, true)?.map(|resolved| resolved.joined()))
    }

    /// As [`Self::followed_path`], for a path whose root is the directory that it starts from.
    pub(crate) fn rooted_path(self, at: At) -> io::Result<Option<PathBuf>> {
        let start = |given: &Path| Resolved {
            base: self.descriptor(at.dir),
            rest: given.strip_prefix("/").unwrap_or(given).to_owned(),
            is_in_proc: false,
        };
        Ok(self.given(at)?.map(|given| follow_links(start(&given), true, start).joined()))
    }

    /// As [`Self::path`], for a path that has been read already and starts from `dir`.
    pub(crate) fn resolve(self, dir: i32, given: Vec<u8>) -> PathBuf {
        self.walk(dir, &PathBuf::from(OsString::from_vec(given)), false).joined()
    }

    /// The absolute path, with no links in it, that the thread would give for `at`, and whether
    /// `at` names anything besides a descriptor. There need be nothing at that path.
    pub(crate) fn absolute_path(
        self,
        at: At,
        follows_last: bool,
    ) -> io::Result<Option<(PathBuf, bool)>> {
        let Some(Resolved { base, rest, is_in_proc: false }) = self.lookup(at, follows_last)?
        else {
            return Ok(None);
        };
        let is_named = !rest.as_os_str().is_empty();
        let base =
            if base == self.proc("root") { Some("/".into()) } else { found(fs::read_link(base))? };
        Ok(base.map(|base| (base.join(rest), is_named)))
    }

    fn given(self, at: At) -> io::Result<Option<PathBuf>> {
        let given = if at.pointer == 0 { Some(Vec::new()) } else { self.string(at.pointer)? };
        Ok(given.map(|given| OsString::from_vec(given).into()))
    }

    fn lookup(self, at: At, follows_last: bool) -> io::Result<Option<Resolved>> {
        Ok(self.given(at)?.map(|given| self.walk(at.dir, &given, follows_last)))
    }

    fn walk(self, dir: i32, given: &Path, follows_last: bool) -> Resolved {
        follow_links(self.start(dir, given), follows_last, |target| self.start(dir, target))
    }

    /// Where the lookup of `given` starts. That is at `dir` if it is relative.
    fn start(self, dir: i32, given: &Path) -> Resolved {
        let personal = PERSONAL
            .iter()
            .find_map(|(prefix, entry)| Some((self.proc(entry), given.strip_prefix(prefix).ok()?)));
        let is_in_proc = personal.is_some() || given.starts_with("/proc");
        let (base, rest) = personal.unwrap_or_else(|| match given.strip_prefix("/") {
            Ok(rest) => (self.proc("root"), rest),
            Err(_) => (self.descriptor(dir), given),
        });
        Resolved { base, rest: rest.to_owned(), is_in_proc }
    }
}

/// Replaces each link in `path` by its target. `restart` says where an absolute target starts.
fn follow_links(
    mut path: Resolved,
    follows_last: bool,
    restart: impl Fn(&Path) -> Resolved,
) -> Resolved {
    for _ in 0..MOST_LINKS {
        if path.is_in_proc {
            break;
        }
        let Some((dir, target, after)) = path.first_link(follows_last) else { break };
        // Joining an absolute target discards `dir`.
        let next: PathBuf = dir.join(target).join(after).components().collect();
        path = if next.is_absolute() { restart(&next) } else { Resolved { rest: next, ..path } };
    }
    path
}
