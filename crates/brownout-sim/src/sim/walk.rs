//! Resolves a path as Linux does.

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{Path, is_separator};

use brownout_model::{Body, Inode, Name, Node, Place, Tree, TreePath};

use super::errors::{EINVAL, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, Errno, refuse};

const MOST_LINKS: u32 = 40;
const MOST_NAME_BYTES: usize = 255;
const MOST_PATH_BYTES: usize = 4095;

/// When a symbolic link at the end of a path is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Follow {
    Always,
    /// If a slash comes after it, as for `lstat`.
    IfSlash,
    /// Unless one does, as for creating a file.
    UnlessSlash,
    Never,
}

/// Where a path ends.
pub(super) struct Spot<'a> {
    /// The directories that lead there, each with its name, but for the root.
    above: Vec<(Inode, Cow<'a, [u8]>)>,
    /// The last part as it was written: perhaps `.` or `..`, and empty for the root.
    pub(super) last: Cow<'a, [u8]>,
    pub(super) inode: Option<Inode>,
    /// Whether a slash follows it.
    pub(super) slash: bool,
}

pub(super) fn bytes_of(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}

#[cfg(unix)]
pub(crate) fn os_string(bytes: &[u8]) -> OsString {
    std::os::unix::ffi::OsStringExt::from_vec(bytes.to_vec())
}

#[cfg(not(unix))]
pub(crate) fn os_string(bytes: &[u8]) -> OsString {
    String::from_utf8_lossy(bytes).into_owned().into()
}

fn is_slash(byte: &u8) -> bool {
    is_separator(char::from(*byte))
}

/// Requires `path` to be one that the kernel would look at.
pub(super) fn admit(path: &[u8]) -> Result<(), Errno> {
    refuse(path.contains(&0), EINVAL)?;
    refuse(path.is_empty(), ENOENT)?;
    refuse(path.len() > MOST_PATH_BYTES, ENAMETOOLONG)
}

pub(super) fn resolve<'a>(tree: &Tree, path: &'a [u8], follow: Follow) -> Result<Spot<'a>, Errno> {
    admit(path)?;
    let mut spot = Spot {
        above: Vec::new(),
        last: Cow::Borrowed(b""),
        inode: Some(Inode::ROOT),
        slash: false,
    };
    let (mut rest, mut at, mut links) = (Cow::Borrowed(path), 0, 0);
    loop {
        let Some(start) = (at..rest.len()).find(|&index| !is_slash(&rest[index])) else {
            return Ok(spot);
        };
        spot.descend(tree)?;
        at = (start..rest.len()).find(|&index| is_slash(&rest[index])).unwrap_or(rest.len());
        spot.last = match &rest {
            Cow::Borrowed(rest) => Cow::Borrowed(&rest[start..at]),
            Cow::Owned(rest) => Cow::Owned(rest[start..at].to_vec()),
        };
        refuse(spot.last.len() > MOST_NAME_BYTES, ENAMETOOLONG)?;
        if *spot.last == *b".." {
            spot.above.pop();
        }
        spot.inode = if spot.is_name() {
            tree.child_named(spot.dir(), &spot.last)
        } else {
            Some(spot.dir())
        };
        spot.slash = at < rest.len();
        let follows = match follow {
            Follow::Always => true,
            Follow::IfSlash => spot.slash,
            Follow::UnlessSlash => !spot.slash,
            Follow::Never => false,
        };
        if let Some(Node { body: Body::Symlink(target), .. }) =
            spot.inode.and_then(|inode| tree.node(inode))
            && (follows || !rest[at..].iter().all(is_slash))
        {
            links += 1;
            refuse(links > MOST_LINKS, ELOOP)?;
            if target.first().is_some_and(is_slash) {
                spot.above.clear();
            }
            (spot.last, spot.inode) = (Cow::default(), Some(spot.dir()));
            (rest, at) = (Cow::Owned([target, &rest[at..]].concat()), 0);
        }
    }
}

/// What `path` leads to, which must be present.
pub(super) fn lookup(tree: &Tree, path: &[u8], follow: Follow) -> Result<Inode, Errno> {
    resolve(tree, path, follow)?.found(tree)
}

/// `path` from the root, with no links or dots as far as it can be resolved.
pub(super) fn plain(tree: &Tree, path: &[u8]) -> TreePath {
    resolve(tree, path, Follow::Never)
        .map_or_else(|_| TreePath::new(path), |spot| TreePath::new(&spot.path()))
}

impl Spot<'_> {
    fn descend(&mut self, tree: &Tree) -> Result<(), Errno> {
        let inode = self.inode.ok_or(ENOENT)?;
        if self.is_name() {
            refuse(!tree.is_dir(inode), ENOTDIR)?;
            self.above.push((inode, std::mem::take(&mut self.last)));
        }
        Ok(())
    }

    fn dir(&self) -> Inode {
        self.above.last().map_or(Inode::ROOT, |(inode, _)| *inode)
    }

    pub(super) fn is_name(&self) -> bool {
        !matches!(&*self.last, b"" | b"." | b"..")
    }

    /// Its entry, unless it ends in dots or is the root.
    pub(super) fn place(&self) -> Option<Place> {
        Some(Place { dir: self.dir(), name: Name::new(&self.last)? })
    }

    pub(super) fn is_inside(&self, dir: Inode) -> bool {
        self.above.iter().any(|(inode, _)| *inode == dir)
    }

    /// What is there, which must be a directory if a slash follows.
    pub(super) fn found(&self, tree: &Tree) -> Result<Inode, Errno> {
        let inode = self.inode.ok_or(ENOENT)?;
        refuse(self.slash && !tree.is_dir(inode), ENOTDIR).map(|()| inode)
    }

    /// Its path from the root, with a slash after each name.
    pub(super) fn path(&self) -> Vec<u8> {
        let names =
            self.above.iter().map(|(_, name)| name).chain(self.is_name().then_some(&self.last));
        let mut path = Vec::with_capacity(names.clone().map(|name| name.len() + 1).sum());
        for name in names {
            path.extend_from_slice(name);
            path.push(b'/');
        }
        path
    }
}
