//! What the workload changed outside the data directory. No crash state undoes any of it.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use brownout_disk::Identity;

const MOST_PATHS: usize = 1000;

/// The paths that were changed, up to a thousand of them.
#[derive(Debug, Default)]
pub struct Outside {
    /// Files that were written or named and are still there, so that a check could see them.
    pub lasting: Vec<PathBuf>,
    /// Temporary files, and other names that have gone.
    pub passing: Vec<PathBuf>,
}

#[derive(Default)]
pub(crate) struct OutsideWatch {
    paths: BTreeSet<PathBuf>,
    /// Files and directories with changes that were not synced, in case one is moved in.
    dirty: HashSet<Identity>,
}

impl OutsideWatch {
    /// Notes a write to the file that the link `descriptor` leads to, which may have `synced` itself.
    pub(crate) fn written(&mut self, metadata: &Metadata, descriptor: &Path, synced: bool) {
        if metadata.is_file()
            && (synced || self.dirty.insert(metadata.into()))
            && metadata.nlink() > 0
        {
            // brownout: allow(error-as-fact) these paths only go into a note
            self.note(fs::canonicalize(descriptor).ok());
        }
    }

    /// Notes that the name `path` was made or removed.
    pub(crate) fn named(&mut self, path: &Path) {
        let Some(dir) = path.parent() else { return };
        self.dirty.extend(fs::metadata(dir).map(|dir| Identity::from(&dir)));
        self.note(
            // brownout: allow(error-as-fact) these paths only go into a note
            fs::canonicalize(dir).ok().zip(path.file_name()).map(|(dir, name)| dir.join(name)),
        );
    }

    fn note(&mut self, path: Option<PathBuf>) {
        let is_storage =
            |path: &PathBuf| !["/proc", "/sys"].iter().any(|dir| path.starts_with(dir));
        if self.paths.len() < MOST_PATHS {
            self.paths.extend(path.filter(is_storage));
        }
    }

    pub(crate) fn synced(&mut self, metadata: &Metadata) {
        self.dirty.remove(&metadata.into());
    }

    pub(crate) fn all_synced(&mut self) {
        self.dirty.clear();
    }

    pub(crate) fn is_dirty(&self, metadata: &Metadata) -> bool {
        self.dirty.contains(&metadata.into())
    }

    pub(crate) fn finish(self) -> Outside {
        let (lasting, passing) = self
            .paths
            .into_iter()
            // brownout: allow(error-as-fact) these paths only go into a note
            .partition(|path| fs::symlink_metadata(path).is_ok_and(|found| found.is_file()));
        Outside { lasting, passing }
    }
}
