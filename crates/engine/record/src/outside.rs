//! What the workload changed outside the data directory. No crash state undoes any of it.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use brownout_dirtree::Identity;

const MAX_PATHS: usize = 100_000;
/// Directories in which a language runtime or a system library keeps a cache of its own. The name
/// may be followed by a number.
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
/// The JVM's directory of performance counters, which is followed by the user's name.
const JVM_COUNTERS: &[u8] = b"hsperfdata_";

/// The paths that were changed, up to 100,000 of them. A runtime's own caches are left out.
#[derive(Debug, Default)]
pub struct Outside {
    /// Files and symlinks that were written or named and are still there, so that a check could see them.
    pub lasting: Vec<PathBuf>,
    /// Temporary files, and other names that have gone.
    pub passing: Vec<PathBuf>,
    /// The directories that hold nothing but `lasting` files, so that a listing shows the changes.
    pub filled_dirs: Vec<PathBuf>,
}

/// Whether `path` belongs to the kernel or to a runtime's cache, and so is not the program's data.
fn is_runtime_path(path: &Path) -> bool {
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

/// The directories that hold some of the sorted `files` and nothing else.
fn filled_dirs(files: &[PathBuf]) -> Vec<PathBuf> {
    let is_listed = |entry: fs::DirEntry| files.binary_search(&entry.path()).is_ok();
    let is_filled = |dir: &&Path| {
        // brownout: allow(error-as-fact, dropped-entries) a check cannot list a directory that we cannot list
        fs::read_dir(dir).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_listed)))
    };
    let dirs: BTreeSet<&Path> = files.iter().filter_map(|path| path.parent()).collect();
    dirs.into_iter().filter(is_filled).map(Path::to_path_buf).collect()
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
        let (mut lasting, mut passing) = (Vec::new(), Vec::new());
        for path in self.paths {
            // brownout: allow(error-as-fact) a path that cannot be looked at is still watched
            match fs::symlink_metadata(&path).ok() {
                Some(found) if found.is_file() && is_compiled_code(&path) => {}
                Some(found) if found.is_file() || found.is_symlink() => lasting.push(path),
                _ => passing.push(path),
            }
        }
        Outside { filled_dirs: filled_dirs(&lasting), lasting, passing }
    }
}
