//! Tracks what the workload changes outside the data directory. No crash state undoes those
//! changes.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use brownout_dirtree::FileIdentity;

const MAX_PATHS: usize = 100_000;
/// Directories in which a language runtime or a system library keeps its own cache. The name may be
/// followed by a number.
const CACHE_DIRS: [&str; 8] = [
    "__pycache__",
    "node-compile-cache",
    "v8-compile-cache",
    "go-build",
    "go/telemetry",
    "fontconfig",
    "mesa_shader_cache",
    "mesa_shader_cache_db",
];
/// The prefix of the JVM's directory of performance counters. The user's name follows it.
const JVM_COUNTERS: &[u8] = b"hsperfdata_";

/// The paths that the workload changed outside the data directory, up to 100,000 of them. The
/// caches of language runtimes are omitted.
#[derive(Debug, Default)]
pub struct ChangesOutsideDataDir {
    /// Files and symlinks that were written or created and still exist, so a check could read them.
    pub remaining: Vec<PathBuf>,
    /// Temporary files that no longer exist, and changed paths of any other type.
    pub transient: Vec<PathBuf>,
    /// The directories that contain only `remaining` files, so that listing one reveals the
    /// changes.
    pub filled_dirs: Vec<PathBuf>,
}

/// Whether `path` belongs to the kernel or to a runtime's cache, and so is not the program's data.
pub fn is_runtime_path(path: &Path) -> bool {
    let text = path.as_os_str().as_encoded_bytes();
    let is_cache = |rest: &[u8]| {
        let is_number = |suffix: &[u8]| {
            let mut suffix = suffix.iter().take_while(|&&byte| byte != b'/');
            suffix.all(|&byte| byte == b'-' || byte.is_ascii_digit())
        };
        rest.starts_with(JVM_COUNTERS)
            || CACHE_DIRS.iter().filter_map(|dir| rest.strip_prefix(dir.as_bytes())).any(is_number)
    };
    ["/proc", "/sys"].iter().any(|dir| path.starts_with(dir))
        || path.extension().is_some_and(|extension| extension == "pyc" || extension == "gcda")
        || (1..text.len()).any(|at| text[at - 1] == b'/' && is_cache(&text[at..]))
}

/// The directories that contain some of the sorted `files` and nothing else.
fn filled_dirs(files: &[PathBuf]) -> Vec<PathBuf> {
    let is_listed = |entry: fs::DirEntry| files.binary_search(&entry.path()).is_ok();
    let is_filled = |dir: &&Path| {
        // brownout: allow(error-as-fact, dropped-entries) the check cannot list it either
        fs::read_dir(dir).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_listed)))
    };
    let dirs: BTreeSet<&Path> = files.iter().filter_map(|path| path.parent()).collect();
    dirs.into_iter().filter(is_filled).map(Path::to_path_buf).collect()
}

/// Whether `path` is compiled code, such as a program that the workload built or unpacked.
fn is_compiled_code(path: &Path) -> bool {
    let mut magic = [0; 4];
    // brownout: allow(error-as-fact) treating an unreadable file as data is the safe choice
    let is_read = fs::File::open(path).and_then(|file| file.read_exact_at(&mut magic, 0)).is_ok();
    is_read && [*b"\x7fELF", [0xca, 0xfe, 0xba, 0xbe]].contains(&magic)
}

/// Collects the changes outside the data directory during a recording.
#[derive(Default)]
pub(crate) struct OutsideChangeTracker {
    paths: BTreeSet<PathBuf>,
    /// Files and directories with unsynced changes, in case one is moved into the data directory.
    dirty: HashSet<FileIdentity>,
}

impl OutsideChangeTracker {
    /// Records a write to the file behind the `/proc` link `descriptor`. `synced` means `O_SYNC`.
    pub(crate) fn record_write(&mut self, metadata: &Metadata, descriptor: &Path, synced: bool) {
        if metadata.is_file()
            && (synced || self.dirty.insert(metadata.into()))
            && metadata.nlink() > 0
        {
            // brownout: allow(error-as-fact) these paths only go into a note
            self.record_path(fs::canonicalize(descriptor).ok());
        }
    }

    /// Records that the name `path` was created or removed.
    pub(crate) fn record_name_change(&mut self, path: &Path) {
        let Some(dir) = path.parent() else { return };
        self.dirty.extend(fs::metadata(dir).map(|dir| FileIdentity::from(&dir)));
        self.record_path(
            // brownout: allow(error-as-fact) these paths only go into a note
            fs::canonicalize(dir).ok().zip(path.file_name()).map(|(dir, name)| dir.join(name)),
        );
    }

    fn record_path(&mut self, path: Option<PathBuf>) {
        if let Some(path) = path
            && self.paths.len() < MAX_PATHS
            && !is_runtime_path(&path)
        {
            self.paths.insert(path);
        }
    }

    pub(crate) fn mark_synced(&mut self, metadata: &Metadata) {
        self.dirty.remove(&metadata.into());
    }

    pub(crate) fn mark_all_synced(&mut self) {
        self.dirty.clear();
    }

    pub(crate) fn is_dirty(&self, metadata: &Metadata) -> bool {
        self.dirty.contains(&metadata.into())
    }

    pub(crate) fn finish(self) -> ChangesOutsideDataDir {
        let (mut remaining, mut transient) = (Vec::new(), Vec::new());
        for path in self.paths {
            // brownout: allow(error-as-fact) a path that cannot be inspected is still watched
            match fs::symlink_metadata(&path).ok() {
                Some(metadata) if metadata.is_file() && is_compiled_code(&path) => {}
                Some(metadata) if metadata.is_file() || metadata.is_symlink() => {
                    remaining.push(path)
                }
                _ => transient.push(path),
            }
        }
        ChangesOutsideDataDir { filled_dirs: filled_dirs(&remaining), remaining, transient }
    }
}
