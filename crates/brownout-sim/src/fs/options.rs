//! The options for opening a file.

/// The options for opening a file, like [`std::fs::OpenOptions`]. The fields are public so that a
/// backend can read them.
///
/// Any option that is added in a later release will be safe for a backend to ignore.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "each method returns new options, for `Fs::open_with`"]
pub struct OpenOptions {
    /// Whether the file is opened for reading.
    pub read: bool,
    /// Whether the file is opened for writing.
    pub write: bool,
    /// Whether the file is opened for writing, with every write going to its end.
    pub append: bool,
    /// Whether an existing file is truncated to zero bytes.
    pub truncate: bool,
    /// Whether the file is created if it does not exist.
    pub create: bool,
    /// Whether the file is created, failing if it already exists.
    pub create_new: bool,
}

impl OpenOptions {
    /// Creates options with every flag off.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether the file is opened for reading.
    pub fn read(self, read: bool) -> Self {
        Self { read, ..self }
    }

    /// Sets whether the file is opened for writing.
    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// Sets whether the file is opened for writing, with every write going to its end.
    pub fn append(self, append: bool) -> Self {
        Self { append, ..self }
    }

    /// Sets whether an existing file is truncated to zero bytes.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Sets whether the file is created if it does not exist.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Sets whether the file is created, failing if it already exists.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }
}
