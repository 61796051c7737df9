//! Finds the source files of Java frames in the project's directory.
//!
//! A class names only its package and its file's name. A frame whose file is in the project gets
//! that file's path, and any other is then a dependency's. A file that cannot be read only costs a
//! frame its directory, so errors are ignored.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::stacks::frame::{CodeOwner, SourceFrame};

const EXTENSIONS: [&str; 4] = ["java", "kt", "scala", "groovy"];
/// The maximum number of directory entries that are searched, nearest first.
const MAX_ENTRIES: usize = 200_000;

/// The source files under one directory.
struct SourceIndex {
    by_name: HashMap<OsString, Vec<PathBuf>>,
    /// For each `package/File.java` that was looked up, the files that declare that package.
    found: HashMap<PathBuf, Vec<PathBuf>>,
}

/// Gives the Java frames of `stack` their paths under `project`, which is the same in every call.
pub(in crate::stacks) fn locate_sources(stack: &mut [SourceFrame], project: Option<&Path>) {
    static INDEX: OnceLock<Mutex<SourceIndex>> = OnceLock::new();
    let Some(project) = project else { return };
    for frame in stack {
        if frame.file.as_deref().is_some_and(|file| file.is_relative() && is_source(file)) {
            INDEX.get_or_init(|| Mutex::new(SourceIndex::new(project))).lock().locate(frame);
        }
    }
}

fn is_source(file: &Path) -> bool {
    file.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known))
}

impl SourceIndex {
    fn new(root: &Path) -> Self {
        let mut by_name: HashMap<OsString, Vec<PathBuf>> = HashMap::new();
        let (mut dirs, mut left) = (VecDeque::from([root.to_owned()]), MAX_ENTRIES);
        while let Some(dir) = dirs.pop_front().filter(|_| left > 0) {
            // brownout: allow(dropped-entries) frames only keep their short paths
            for entry in fs::read_dir(dir).into_iter().flatten().flatten().take(left) {
                left -= 1;
                let name = entry.file_name();
                if is_source(name.as_ref()) {
                    by_name.entry(name).or_default().push(entry.path());
                } else if entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && !name.as_encoded_bytes().starts_with(b".")
                    && name != "node_modules"
                {
                    dirs.push_back(entry.path());
                }
            }
        }
        Self { by_name, found: HashMap::new() }
    }

    fn locate(&mut self, frame: &mut SourceFrame) {
        let Some(file) = frame.file.clone().filter(|_| !self.by_name.is_empty()) else { return };
        let matches = self.found.entry(file).or_insert_with_key(|file| {
            let named = file.file_name().and_then(|name| self.by_name.get(name));
            let mut paths = named.cloned().unwrap_or_default();
            paths.retain(|path| declared_package(path).as_deref() == file.parent());
            paths
        });
        match &matches[..] {
            [] => frame.owner = CodeOwner::Dependency,
            [only] => frame.file = Some(only.clone()),
            _ => {}
        }
    }
}

/// The package that the source file at `path` declares, as a relative path.
fn declared_package(path: &Path) -> Option<PathBuf> {
    // brownout: allow(exists) frames only keep their short paths
    let path = Some(path).filter(|path| path.is_file())?;
    // brownout: allow(error-as-fact) frames only keep their short paths
    let bytes = fs::read(path).ok()?;
    let mut package = PathBuf::new();
    // Scala can declare a package in several clauses.
    for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
        if let Some(rest) = line.strip_prefix("package ") {
            let name = rest.trim_start().split([';', ' ', '\t', '/']).next().unwrap_or_default();
            package.extend(name.split('.').map(|part| part.trim_matches('`')));
        }
    }
    Some(package)
}

#[cfg(test)]
mod tests {
    use brownout_process::ScratchDir;

    use super::*;

    #[test]
    fn a_frame_gets_the_file_that_declares_its_package() {
        let scratch = ScratchDir::new(&std::env::temp_dir()).unwrap();
        let root = scratch.path();
        let locate = |file: &str| {
            let mut frame = SourceFrame { file: Some(file.into()), ..SourceFrame::default() };
            SourceIndex::new(root).locate(&mut frame);
            (frame.file.unwrap(), frame.owner)
        };
        assert_eq!(locate("a/b/Store.kt"), ("a/b/Store.kt".into(), CodeOwner::Project));
        fs::create_dir(root.join("src")).unwrap();
        fs::write(root.join("src/Store.kt"), "\u{feff}package a.b\r\n").unwrap();
        fs::write(root.join("Main.java"), "class Main {}").unwrap();
        assert_eq!(locate("a/b/Store.kt"), (root.join("src/Store.kt"), CodeOwner::Project));
        assert_eq!(locate("Main.java"), (root.join("Main.java"), CodeOwner::Project));
        assert_eq!(locate("org/Store.kt"), ("org/Store.kt".into(), CodeOwner::Dependency));
    }
}
