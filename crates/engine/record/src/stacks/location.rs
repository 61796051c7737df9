//! Decides from a file's path whose code it holds, and how a report shows that path.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use super::frame::CodeOwner;

/// The directories in which package managers install code.
const PACKAGE_DIRS: [&str; 7] = [
    "/site-packages/",
    "/dist-packages/",
    "/node_modules/",
    "/.yarn/",
    "/usr/share/gocode/src/",
    "/git/checkouts/",
    "/usr/include/",
];

/// The directories that hold the sources of the standard libraries of Rust, C and C++.
const NATIVE_RUNTIME_DIRS: [&str; 5] =
    ["/lib/rustlib/", "/rust/deps/", "/include/c++/", "-linux-gnu/bits/", "/usr/include/bits/"];

/// The directories that paths are shown relative to, most specific first.
#[derive(Clone)]
pub(super) struct ProjectRoots {
    data_dir: Option<PathBuf>,
    pub(super) project: Option<PathBuf>,
    home: Option<PathBuf>,
}

impl Default for ProjectRoots {
    fn default() -> Self {
        Self::new(None)
    }
}

impl ProjectRoots {
    /// The `data_dir`, into which a program may have been copied, and our working directory.
    pub(super) fn new(data_dir: Option<&Path>) -> Self {
        let project = std::env::current_dir().ok();
        let home = std::env::home_dir();
        // A path that is relative to `/` or to `/home` would name the user.
        let is_above_home =
            |dir: &Path| home.as_ref().is_some_and(|home| home.starts_with(dir) && home != dir);
        let project = project.filter(|dir| dir.parent().is_some() && !is_above_home(dir));
        Self { data_dir: data_dir.map(Path::to_owned), project, home }
    }

    fn relative<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.data_dir.iter().chain(&self.project).find_map(|root| path.strip_prefix(root).ok())
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        self.relative(path).is_some()
    }

    /// `file` as a report shows it: from the name of its package, or relative to the project, or
    /// else its last two components.
    pub(super) fn shorten(&self, file: &Path) -> String {
        let relative = self.relative(file);
        if let Some(in_package) = path_in_package(&rooted(relative.unwrap_or(file))) {
            return in_package.to_owned();
        } else if let Some(relative) = relative {
            return relative.to_string_lossy().into_owned();
        } else if file.is_relative() && !file.starts_with("..") {
            return file.to_string_lossy().into_owned();
        }
        let is_in_home = file.parent() == self.home.as_deref();
        let hidden = file.iter().count().saturating_sub(if is_in_home { 1 } else { 2 });
        file.iter().skip(hidden).collect::<PathBuf>().to_string_lossy().into_owned()
    }

    /// The owner of compiled code whose source is `file`.
    pub(super) fn source_owner(&self, file: &Path) -> CodeOwner {
        let path = rooted(self.relative(file).unwrap_or(file));
        if file.starts_with("/rustc") || NATIVE_RUNTIME_DIRS.iter().any(|dir| path.contains(dir)) {
            CodeOwner::Runtime
        } else if path_in_package(&path).is_some()
            || path.contains("/vendor/")
            || path.contains("@v")
        {
            CodeOwner::Dependency
        } else {
            CodeOwner::Project
        }
    }
}

/// `path` with a leading slash, so that a search for `/NAME/` also finds its first component.
fn rooted(path: &Path) -> String {
    Path::new("/").join(path).to_string_lossy().into_owned()
}

/// The part of `path` from the name of its package, if it is in an installed package.
fn path_in_package(path: &str) -> Option<&str> {
    if let Some((_, rest)) = PACKAGE_DIRS.iter().find_map(|dir| path.rsplit_once(dir)) {
        return Some(rest);
    } else if let Some((_, rest)) = path.rsplit_once("/pkg/mod/") {
        // Go's module cache can be anywhere, and names each module with its version.
        return rest.contains("@v").then_some(rest);
    }
    // Cargo names the directory of a registry after its host and a hash.
    let (registry, rest) = path.rsplit_once("/registry/src/")?.1.split_once('/')?;
    (registry.contains('.') && registry.contains('-')).then_some(rest)
}

/// Whether `path` is in a directory of installed packages.
pub(super) fn is_in_package(path: &Path) -> bool {
    path_in_package(&rooted(path)).is_some()
}

/// `path` without `.`, and without each `..` that follows a name.
pub(super) fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if normal.file_name().is_some() => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    normal
}

/// The owner of the Python code whose `co_filename` is `file`.
pub(super) fn python_owner(file: &Path) -> CodeOwner {
    let is_library_dir = |dir: &Path| {
        let mut names = dir.iter().rev().map(OsStr::as_encoded_bytes);
        names.next().is_some_and(|name| name.starts_with(b"python3"))
            && matches!(names.next(), Some(b"lib" | b"lib64"))
    };
    if is_in_package(file) || is_installed_script(file) {
        CodeOwner::Dependency
    } else if file.as_os_str().as_encoded_bytes().starts_with(b"<frozen ")
        || file.ancestors().skip(1).any(is_library_dir)
    {
        CodeOwner::Runtime
    } else {
        CodeOwner::Project
    }
}

/// Whether `file` is a package's launcher, such as `pytest`: it is in the `bin` of a prefix or of a
/// virtual environment.
fn is_installed_script(file: &Path) -> bool {
    let Some(bin) = file.parent().filter(|dir| dir.ends_with("bin")) else { return false };
    let library = |minor: u32| bin.with_file_name(format!("lib/python3.{minor}"));
    // brownout: allow(exists) the launcher's frame is only taken for the user's own
    bin.with_file_name("pyvenv.cfg").exists() || (9..=15).any(|minor| library(minor).exists())
}

#[cfg(test)]
mod tests {
    use CodeOwner::{Dependency, Project, Runtime};

    use super::*;

    fn roots() -> ProjectRoots {
        ProjectRoots {
            data_dir: None,
            project: Some("/home/ann/vendor/app".into()),
            home: Some("/home/ann".into()),
        }
    }

    #[test]
    fn a_path_is_shown_without_the_home_directory() {
        for (file, shown) in [
            ("/home/ann/vendor/app/bin/../src/./db.py", "src/db.py"),
            ("/home/ann/vendor/app/.venv/lib/python3.12/site-packages/kv/io.py", "kv/io.py"),
            ("/home/ann/go/pkg/mod/go.etcd.io/bbolt@v1.3.7/tx.go", "go.etcd.io/bbolt@v1.3.7/tx.go"),
            (
                "/home/ann/.cargo/registry/src/index.crates.io-19/kv-1.0/src/db.rs",
                "kv-1.0/src/db.rs",
            ),
            ("/home/ann/vendor/app/registry/src/store/db.rs", "registry/src/store/db.rs"),
            ("/home/ann/vendor/app/.yarn/cache/kv.zip/node_modules/kv/io.js", "kv/io.js"),
            ("/home/ann/.yarn/releases/yarn.cjs", "releases/yarn.cjs"),
            ("/home/ann/other/db.c", "other/db.c"),
            ("/home/ann/db.py", "db.py"),
            ("<string>", "<string>"),
        ] {
            assert_eq!(roots().shorten(&normalize(Path::new(file))), shown);
        }
    }

    #[test]
    fn the_directory_decides_the_owner_and_the_name_does_not() {
        for (file, owner) in [
            ("/usr/lib/python3.11/shutil.py", Runtime),
            ("<frozen os>", Runtime),
            ("/usr/lib/python3/dist-packages/lmdb/cffi.py", Dependency),
            ("/app/.venv/lib/python3.13t/site-packages/kv.py", Dependency),
            ("/app/shutil.py", Project),
            ("/app/python3.11/json/io.py", Project),
            ("<string>", Project),
        ] {
            assert_eq!(python_owner(Path::new(file)), owner, "{file}");
        }
        for (file, owner) in [
            ("/rustc/59807616/library/std/src/fs.rs", Runtime),
            ("/usr/include/c++/12/fstream", Runtime),
            ("/home/ann/vendor/app/vendor/kv/src/db.rs", Dependency),
            ("/home/ann/vendor/app/.yarn/unplugged/kv/db.c", Dependency),
            ("/home/ann/vendor/app/core/src/fs.rs", Project),
        ] {
            assert_eq!(roots().source_owner(Path::new(file)), owner, "{file}");
        }
    }
}
