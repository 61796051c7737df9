//! Finds the files to lint, and works out which of them contain only test code.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use brownout_sys::{AtPath, PathError};
use walkdir::{DirEntry, WalkDir};

use super::source::FileLintResult;
use super::{LintOptions, PathSet, display_path};
use crate::Error;
use crate::config::{DEFAULT_CONFIG, GateConfig};
use crate::error::if_present;
use crate::matchers::{PathGlobs, has_extension};
use crate::tree::is_not_found;

/// A Rust file to lint.
pub(super) struct LintFile {
    pub(super) path: PathBuf,
    /// The file's path with all symlinks resolved.
    pub(super) canonical: PathBuf,
}

/// The files that the lint will read, and counts of those that it skips.
#[derive(Default)]
pub(super) struct LintFileSet {
    pub(super) sources: Vec<LintFile>,
    /// The paths that could not be searched, each with the reason.
    pub(super) unreadable: Vec<(PathBuf, String)>,
    pub(super) out_of_scope: usize,
    /// The number of files skipped as Cargo integration tests.
    pub(super) tests: usize,
}

fn contains_entry(dir: &Path, name: &str) -> Result<bool, Error> {
    let path = dir.join(name);
    Ok(if_present(&path, path.metadata())?.is_some())
}

/// The Rust files at or under `start`. Each is paired with whether it lies in a package's `tests`
/// directory below `start`.
fn walk(start: &Path, listing: &mut LintFileSet) -> Vec<(PathBuf, bool)> {
    let mut entries = WalkDir::new(start).follow_links(true).sort_by_file_name().into_iter();
    let mut found = Vec::new();
    let mut tests: Option<PathBuf> = None;
    while let Some(entry) = entries.next() {
        let is_rust = |path: &Path| has_extension(path, &["rs"]);
        let mut visit = |entry: DirEntry| -> Result<(), Error> {
            let (path, is_named) = (entry.path(), entry.depth() == 0);
            let is_test = tests.as_ref().is_some_and(|dir| path.starts_with(dir));
            if !entry.file_type().is_dir() {
                if is_named || is_rust(path) && entry.file_type().is_file() {
                    found.push((display_path(path), is_test));
                }
            } else if !is_named
                && (entry.file_name() == ".git" || contains_entry(path, "CACHEDIR.TAG")?)
            {
                entries.skip_current_dir();
            } else if !is_named
                && !is_test
                && entry.file_name() == "tests"
                && contains_entry(&path.with_file_name(""), "Cargo.toml")?
            {
                tests = Some(path.to_owned());
            }
            Ok(())
        };
        let is_dangling = |error: &walkdir::Error| {
            error.depth() > 0 && !error.path().is_some_and(is_rust) && is_not_found(error)
        };
        match entry {
            Err(error) if error.loop_ancestor().is_some() || is_dangling(&error) => {}
            entry => {
                if let Err(error) = entry.map_err(Error::from).and_then(&mut visit) {
                    let path =
                        if let Error::Io(PathError { path, .. }) = &error { path } else { start };
                    listing.unreadable.push((display_path(path), error.to_string()));
                }
            }
        }
    }
    found
}

pub(super) fn list(options: &LintOptions) -> Result<LintFileSet, Error> {
    let default_config =
        contains_entry(".".as_ref(), DEFAULT_CONFIG)?.then_some(Path::new(DEFAULT_CONFIG));
    let config = options.config.as_deref().or(default_config).map(GateConfig::load).transpose()?;
    let include = PathGlobs::try_from(options.include.clone())?;
    let exclude = PathGlobs::try_from(options.exclude.clone())?;
    let is_in_scope = |path: &Path, canonical: &Path| {
        // The `[lint]` table does not apply to files outside the configuration's root.
        let scoped = config
            .as_ref()
            .and_then(|config| Some((&config.lint, canonical.strip_prefix(&config.root).ok()?)));
        scoped.is_none_or(|(scope, path)| {
            scope.include.as_ref().is_none_or(|globs| globs.matches(path))
                && !scope.exclude.matches(path)
        }) && (options.include.is_empty() || include.matches(path))
            && !exclude.matches(path)
    };
    let mut listing = LintFileSet::default();
    let mut selected = PathSet::new();
    let mut skipped = HashMap::new();
    for start in &options.paths {
        let (errors_before, found) = (listing.unreadable.len(), walk(start, &mut listing));
        if found.is_empty() && listing.unreadable.len() == errors_before {
            let reason = Error::NothingToLint(format!("{start:?}")).to_string();
            listing.unreadable.push((display_path(start), reason));
        }
        for (path, is_test) in found {
            let canonical = path.canonicalize().at(&path)?;
            if is_test || !is_in_scope(&path, &canonical) {
                skipped.insert(canonical, is_test);
            } else if selected.insert(canonical.clone()) {
                listing.sources.push(LintFile { path, canonical });
            }
        }
    }
    skipped.retain(|canonical, _| !selected.contains(canonical));
    listing.tests = skipped.values().filter(|&&is_test| is_test).count();
    listing.out_of_scope = skipped.len() - listing.tests;
    Ok(listing)
}

/// The files that are declared as modules only by test code.
pub(super) fn test_only_files(
    sources: &[LintFile],
    results: &[Result<FileLintResult, String>],
) -> PathSet {
    let known: PathSet = sources.iter().map(|source| source.canonical.clone()).collect();
    // Maps each module's file to the files that declare it, and whether each does so only for
    // tests.
    let mut parents: HashMap<PathBuf, Vec<(&Path, bool)>> = HashMap::new();
    for (LintFile { canonical, .. }, linted) in sources.iter().zip(results) {
        for module in linted.iter().flat_map(|linted| &linted.modules) {
            if let Some(file) = module.candidate_files(canonical).find(|file| known.contains(file))
            {
                parents.entry(file).or_default().push((canonical, module.is_test));
            }
        }
    }
    let mut tests = PathSet::new();
    loop {
        let is_test = |(file, parents): &(&PathBuf, &Vec<(&Path, bool)>)| {
            !tests.contains(*file)
                && parents.iter().all(|&(parent, is_test)| is_test || tests.contains(parent))
        };
        let more: Vec<PathBuf> =
            parents.iter().filter(is_test).map(|(file, _)| file.clone()).collect();
        if more.is_empty() {
            return tests;
        }
        tests.extend(more);
    }
}

/// A `mod name;` declaration, which refers to another file.
pub(super) struct ModuleDeclaration {
    /// The enclosing inline modules, followed by the module's name or its `#[path]`.
    pub(super) path: PathBuf,
    pub(super) has_path: bool,
    pub(super) is_test: bool,
}

impl ModuleDeclaration {
    /// The files in which this module may live, when the file `parent` declares it. There are
    /// several, because the answer depends on whether `parent` is a crate root.
    fn candidate_files(&self, parent: &Path) -> impl Iterator<Item = PathBuf> {
        let candidates =
            [parent.with_extension(""), parent.with_file_name("")].map(|dir| dir.join(&self.path));
        candidates.into_iter().flat_map(|candidate| match self.has_path {
            true => [candidate.clone(), candidate],
            false => [candidate.with_extension("rs"), candidate.join("mod.rs")],
        })
    }
}
