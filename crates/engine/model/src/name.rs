//! File names and relative paths. Both are bytes, and need not be valid UTF-8.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use brownout_base::printable;

/// One path component. It cannot escape its directory: it has no `/` and is not `..`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileName(Arc<[u8]>);

impl FileName {
    /// Returns `None` unless `bytes` is a valid name for a directory entry.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let reserved = matches!(bytes, b"" | b"." | b"..");
        (!reserved && !bytes.contains(&b'/') && !bytes.contains(&0)).then(|| Self(bytes.into()))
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
        let names = bytes.split(|&byte| byte == b'/').filter_map(FileName::new);
        names.fold(Self::default(), |path, name| path.join(&name))
    }

    /// The last component, or `None` for the data directory.
    pub fn name(&self) -> Option<FileName> {
        self.0.rsplit(|&byte| byte == b'/').next().and_then(FileName::new)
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

    /// The path's bytes. They are empty for the data directory.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { out.pad(".") } else { out.pad(&printable(&self.0)) }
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
