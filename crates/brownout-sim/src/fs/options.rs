//! How to open a file.

/// How to open a file, as [`std::fs::OpenOptions`]. The fields are for a backend to read.
///
/// Any option that is added later will be one that a backend can safely ignore.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "each method returns new options, for `Fs::open_with`"]
pub struct OpenOptions {
    /// Whether it can be read.
    pub read: bool,
    /// Whether it can be written.
    pub write: bool,
    /// Whether it can be written, and only at its end.
    pub append: bool,
    /// Whether it is emptied.
    pub truncate: bool,
    /// Whether it is made if it is absent.
    pub create: bool,
    /// Whether it is made, and must have been absent.
    pub create_new: bool,
}

impl OpenOptions {
    /// With nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether it can be read.
    pub fn read(self, read: bool) -> Self {
        Self { read, ..self }
    }

    /// Sets whether it can be written.
    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// Sets whether it can be written, and only at its end.
    pub fn append(self, append: bool) -> Self {
        Self { append, ..self }
    }

    /// Sets whether it is emptied.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Sets whether it is made if it is absent.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Sets whether it is made, and must have been absent.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }
}
