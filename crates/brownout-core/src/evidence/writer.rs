//! Makes an evidence directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{EVENTS, manifest};
use crate::Error;
use crate::event::Event;

/// brownout's part of the user's cache, if they have one. It may not exist yet.
pub fn cache_dir() -> Option<PathBuf> {
    let named =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("brownout"))
}

pub(crate) struct Writer {
    dir: PathBuf,
    events: File,
}

impl Writer {
    /// Starts evidence in `dir`, which must be new or empty.
    pub(crate) fn create(dir: &Path) -> Result<Self, Error> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::EvidenceExists(dir.to_owned()),
            _ => Error::Write { path: dir.to_owned(), cause },
        };
        fs::create_dir_all(dir).map_err(failed)?;
        if fs::read_dir(dir).map_err(failed)?.next().is_some() {
            return Err(Error::EvidenceExists(dir.to_owned()));
        }
        let events = File::create_new(dir.join(EVENTS)).map_err(failed)?;
        Ok(Self { dir: std::path::absolute(dir).map_err(failed)?, events })
    }

    /// Starts evidence for a run that named no place for it: in the user's cache, or with the
    /// temporary files if they have none that they can write to.
    pub(crate) fn create_unnamed(command: &str) -> Result<Self, Error> {
        let command = command.replace(' ', "-");
        let new_in = |parent: &Path, prefix: String| {
            fs::create_dir_all(parent)?;
            tempfile::Builder::new().prefix(&prefix).tempdir_in(parent).map(tempfile::TempDir::keep)
        };
        let dir =
            match cache_dir().map(|cache| new_in(&cache.join("evidence"), format!("{command}-"))) {
                Some(Ok(dir)) => dir,
                _ => new_in(&std::env::temp_dir(), format!("brownout-evidence-{command}-"))
                    .map_err(|cause| Error::Write { path: std::env::temp_dir(), cause })?,
            };
        Self::create(&dir)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn append(&mut self, event: &Event) -> Result<(), Error> {
        let line = serde_json::to_string(event).map_err(io::Error::from);
        line.and_then(|line| self.events.write_all((line + "\n").as_bytes()))
            .map_err(|cause| Error::Write { path: self.dir.join(EVENTS), cause })
    }

    pub(crate) fn seal(&self) -> Result<(), Error> {
        manifest::seal(&self.dir).map_err(|cause| Error::Write { path: self.dir.clone(), cause })
    }
}
