//! File names and relative paths. Both are bytes, and need not be valid UTF-8.
//!
//! A tree can also hold *extra directories*, which live elsewhere than the data directory. Each is
//! an entry of the root, under a name that encodes the path by which the user knows it.

use std::borrow::{Borrow, Cow};
use std::fmt;
use std::sync::Arc;

use brownout_base::printable;

/// Starts the name of an extra directory, and replaces each `/` of its path. No real name has this
/// byte, and no system call accepts a path that does.
const EXTRA_DIR_MARK: u8 = 0;

/// One path component. It cannot escape its directory: it has no `/` and is not `..`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileName(Arc<[u8]>);

impl FileName {
    /// Returns `None` unless `bytes` is a valid name for a directory entry.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let reserved = matches!(bytes, b"" | b"." | b"..");
        (!reserved && !bytes.contains(&b'/') && !bytes.contains(&0)).then(|| Self(bytes.into()))
    }

    /// The name in the root of the extra directory that the user knows as `path`.
    pub fn for_extra_dir(path: &[u8]) -> Self {
        let encoded = path.iter().map(|&byte| if byte == b'/' { EXTRA_DIR_MARK } else { byte });
        Self([EXTRA_DIR_MARK].into_iter().chain(encoded).collect())
    }

    /// Like [`Self::new`], but also accepts the bytes of an extra directory's name.
    pub fn of_tree(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [EXTRA_DIR_MARK, ..] if !bytes.contains(&b'/') => Some(Self(bytes.into())),
            _ => Self::new(bytes),
        }
    }

    /// Whether this is the name of an extra directory.
    pub fn is_extra_dir(&self) -> bool {
        self.0.first() == Some(&EXTRA_DIR_MARK)
    }

    /// The name's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for FileName {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for FileName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&printable(&self.0))
    }
}

/// A path relative to the data directory. The data directory itself is displayed as `.`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TreePath(Arc<[u8]>);

impl TreePath {
    /// The placeholder for a file with no name, such as one opened with `O_TMPFILE`.
    pub(crate) fn nameless() -> Self {
        Self(b"(unnamed file)".as_slice().into())
    }

    /// Parses a `/`-separated path. Empty components, `.` and `..` are dropped.
    pub fn new(bytes: &[u8]) -> Self {
        let names = bytes.split(|&byte| byte == b'/').filter_map(FileName::of_tree);
        names.fold(Self::default(), |path, name| path.join(&name))
    }

    /// The last component, or `None` for the data directory.
    pub fn name(&self) -> Option<FileName> {
        self.0.rsplit(|&byte| byte == b'/').next().and_then(FileName::of_tree)
    }

    /// The path of the entry `name` in this directory.
    pub fn join(&self, name: &FileName) -> Self {
        if self.0.is_empty() {
            return Self(Arc::clone(&name.0));
        }
        Self([&*self.0, b"/", name.as_bytes()].concat().into())
    }

    /// The directory that holds this path.
    pub fn parent(&self) -> Self {
        let end = self.0.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
        Self(self.0[..end].into())
    }

    /// Whether this is an extra directory, or is inside one.
    pub fn is_in_extra_dir(&self) -> bool {
        self.0.first() == Some(&EXTRA_DIR_MARK)
    }

    /// The path as the user would write it, which for an extra directory may be absolute. This is
    /// only for messages and globs: on disk it names the user's original.
    pub fn as_user_path(&self) -> Cow<'_, [u8]> {
        let [EXTRA_DIR_MARK, encoded @ ..] = &*self.0 else { return Cow::Borrowed(&self.0) };
        let encoded = encoded.strip_prefix(b"./").unwrap_or(encoded);
        let decoded = encoded.iter().map(|&byte| if byte == EXTRA_DIR_MARK { b'/' } else { byte });
        Cow::Owned(decoded.collect())
    }

    /// The path's bytes. They are empty for the data directory.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { out.pad(".") } else { out.pad(&printable(&self.as_user_path())) }
    }
}

impl fmt::Debug for TreePath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_lead_out_of_its_directory() {
        for bad in [&b""[..], b".", b"..", b"a/b", b"/", b"a\0"] {
            assert!(FileName::new(bad).is_none(), "{bad:?}");
        }
        assert!(FileName::new(b"... \n\xff").is_some());
    }
}
