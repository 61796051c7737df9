//! Resolves a path, by `path_resolution(7)`.

use libc::{EACCES, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR};

use super::node::{Id, SEARCH};
use super::{Model, ROOT};
use crate::answer::is_dots;
use crate::call::{Kind, Target};

pub(super) const PATH_MAX: usize = 4096;
const MOST_LINKS: u32 = 40;

/// When a symbolic link at the end of a path is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Follow {
    Always,
    IfSlash,
    UnlessSlash,
    Never,
}

/// Where a path ends.
pub(super) struct Spot {
    pub(super) dir: Id,
    pub(super) name: String,
    pub(super) node: Option<Id>,
    /// Whether a slash follows the name.
    pub(super) slash: bool,
}

impl Spot {
    pub(super) fn is_dots(&self) -> bool {
        is_dots(&self.name)
    }
}

impl Model {
    pub(super) fn resolve(&self, path: &str, follow: Follow) -> Result<Spot, i32> {
        if path.len() >= PATH_MAX {
            Err(ENAMETOOLONG)
        } else {
            self.walk(ROOT, path, follow, &mut 0)
        }
    }

    fn walk(&self, mut dir: Id, path: &str, follow: Follow, links: &mut u32) -> Result<Spot, i32> {
        let mut names = path.split('/').filter(|name| !name.is_empty()).peekable();
        while let Some(name) = names.next() {
            let is_last = names.peek().is_none();
            let refusals = [
                (!self[dir].is_dir(), ENOTDIR),
                (!self.may(dir, SEARCH), EACCES),
                (name.len() > self.facts.name_max, ENAMETOOLONG),
            ];
            refusals
                .into_iter()
                .try_for_each(|(applies, errno)| if applies { Err(errno) } else { Ok(()) })?;
            let node = match name {
                "." => Some(dir),
                ".." => Some(self[dir].parent),
                _ => self[dir].entries.get(name).copied(),
            };
            let mut spot =
                Spot { dir, name: name.to_owned(), node, slash: is_last && path.ends_with('/') };
            let follows = match follow {
                Follow::IfSlash if is_last => spot.slash,
                Follow::UnlessSlash if is_last => !spot.slash,
                _ => !is_last || follow == Follow::Always,
            };
            if let Some(link) = node.filter(|&node| follows && self[node].kind == Kind::Symlink) {
                *links += 1;
                if *links > MOST_LINKS {
                    return Err(ELOOP);
                }
                let onward =
                    if is_last && follow == Follow::UnlessSlash { follow } else { Follow::Always };
                let end = self.walk(dir, &self[link].target, onward, links)?;
                spot = Spot { slash: end.slash || spot.slash, ..end };
            }
            if is_last {
                return Ok(spot);
            }
            dir = spot.node.ok_or(ENOENT)?;
        }
        Err(ENOENT)
    }

    /// What is at `spot`, which must be a directory if a slash follows.
    pub(super) fn found(&self, spot: &Spot) -> Result<Id, i32> {
        let id = spot.node.ok_or(ENOENT)?;
        if spot.slash && !self[id].is_dir() { Err(ENOTDIR) } else { Ok(id) }
    }

    pub(super) fn lookup(&self, path: &str, follow: Follow) -> Result<Id, i32> {
        self.found(&self.resolve(path, follow)?)
    }

    pub(super) fn find(&self, target: &Target) -> Result<Id, i32> {
        match target {
            Target::Path(path) => self.lookup(path, Follow::Always),
            Target::Link(path) => self.lookup(path, Follow::IfSlash),
            Target::Fd(fd) => self.file(*fd).map(|file| file.node).ok_or(libc::EBADF),
        }
    }

    /// Whether `id` is `dir` or is below it.
    pub(super) fn is_within(&self, id: Id, dir: Id) -> bool {
        std::iter::successors(Some(id), |&id| (id != ROOT).then(|| self[id].parent))
            .any(|above| above == dir)
    }
}
