//! What the workload changed outside the data directory. No crash state undoes any of it.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use brownout_disk::Identity;

const MAX_PATHS: usize = 100_000;
/// Directories in which a language runtime or a system library keeps a cache of its own.
const CACHE_DIRS: [&str; 8] = [
    "__pycache__",
    "hsperfdata_",
    "node-compile-cache",
    "v8-compile-cache",
    "go-build",
    "go/telemetry",
    "fontconfig",
    "mesa_shader_cache",
];

/// The paths that were changed, up to 100,000 of them. A runtime's own caches are left out.
#[derive(Debug, Default)]
pub struct Outside {
    /// Files that were written or named and are still there, so that a check could see them.
    pub lasting: Vec<PathBuf>,
    /// Temporary files, and other names that have gone.
    pub passing: Vec<PathBuf>,
}

/// Whether `path` belongs to the kernel or to a runtime's cache, and so is not the program's data.
fn is_runtime_path(path: &Path) -> bool {
    let text = path.as_os_str().as_encoded_bytes();
    let is_in = |dir: &&str| {
        let mut starts = (1..text.len()).filter(|&at| text[at - 1] == b'/');
        starts.any(|at| text[at..].starts_with(dir.as_bytes()))
    };
    ["/proc", "/sys"].iter().any(|dir| path.starts_with(dir))
        || path.extension().is_some_and(|extension| extension == "pyc" || extension == "gcda")
        || CACHE_DIRS.iter().any(is_in)
}

/// Whether `path` holds compiled code: a program that the workload built, or a library that it unpacked.
fn is_compiled_code(path: &Path) -> bool {
    let mut magic = [0; 4];
    // brownout: allow(error-as-fact) a file that cannot be read is taken for data, which is the safe side
    let is_read = fs::File::open(path).and_then(|file| file.read_exact_at(&mut magic, 0)).is_ok();
    is_read && [*b"\x7fELF", [0xca, 0xfe, 0xba, 0xbe]].contains(&magic)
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
        if self.paths.len() < MAX_PATHS {
            self.paths.extend(path.filter(|path| !is_runtime_path(path)));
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
        let (mut lasting, passing): (Vec<PathBuf>, _) = self
            .paths
            .into_iter()
            // brownout: allow(error-as-fact) these paths only go into a note
            .partition(|path| fs::symlink_metadata(path).is_ok_and(|found| found.is_file()));
        lasting.retain(|path| !is_compiled_code(path));
        Outside { lasting, passing }
    }
}
