//! File names and paths. They are bytes, and need not be text.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use brownout_base::printable;

/// One entry of a directory. It cannot lead anywhere else: it holds no `/` and is not `..`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<[u8]>);

impl Name {
    /// The name made of `bytes`, if a directory entry can have it.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let reserved = matches!(bytes, b"" | b"." | b"..");
        (!reserved && !bytes.contains(&b'/') && !bytes.contains(&0)).then(|| Self(bytes.into()))
    }

    /// The name's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for Name {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&printable(&self.0))
    }
}

/// A path from the data directory, which is itself shown as `.`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TreePath(Arc<[u8]>);

impl TreePath {
    /// What stands for a file that has no name.
    pub(crate) fn nameless() -> Self {
        Self(b"(unnamed file)".as_slice().into())
    }

    /// The path that `bytes` spell, with `/` between names. What is no name is left out.
    pub fn new(bytes: &[u8]) -> Self {
        bytes
            .split(|&byte| byte == b'/')
            .filter_map(Name::new)
            .fold(Self::default(), |path, name| path.join(&name))
    }

    /// Its last name. The data directory has none.
    pub fn name(&self) -> Option<Name> {
        self.0.rsplit(|&byte| byte == b'/').next().and_then(Name::new)
    }

    /// The path of the entry `name` in this directory.
    pub fn join(&self, name: &Name) -> Self {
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
            assert!(Name::new(bad).is_none(), "{bad:?}");
        }
        assert!(Name::new(b"... \n\xff").is_some());
    }
}
