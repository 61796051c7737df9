//! Attaches a path to an I/O error.

use std::io;
use std::path::{Path, PathBuf};

/// An I/O error, with the path that it concerns. The error that wraps it adds the remedy.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {path:?}: {cause}")]
pub struct PathError {
    /// The path that could not be used.
    pub path: PathBuf,
    /// The reason.
    pub cause: io::Error,
}

impl PathError {
    /// Creates the error for `path`.
    pub fn new(path: &Path, cause: impl Into<io::Error>) -> Self {
        Self { path: path.to_owned(), cause: cause.into() }
    }
}

/// Converts an I/O error into a [`PathError`].
pub trait AtPath<T> {
    /// Attaches `path` to the error, if there is one.
    fn at(self, path: &Path) -> Result<T, PathError>;
}

impl<T, E: Into<io::Error>> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, PathError> {
        self.map_err(|cause| PathError::new(path, cause))
    }
}
