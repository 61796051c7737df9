//! Which files the lint reads, and which of them are only tests.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::source::Linted;
use super::{LintOptions, Paths, plain};
use crate::Error;
use crate::config::{Config, DEFAULT_CONFIG};
use crate::error::if_present;
use crate::matchers::Globs;

pub(super) struct Source {
    pub(super) path: PathBuf,
    /// With no link in it.
    pub(super) real: PathBuf,
}

#[derive(Default)]
pub(super) struct Listing {
    pub(super) sources: Vec<Source>,
    /// Each with its cause.
    pub(super) unreadable: Vec<(PathBuf, String)>,
    pub(super) out_of_scope: usize,
    /// How many files are Cargo's integration tests.
    pub(super) tests: usize,
}

fn has(dir: &Path, name: &str) -> Result<bool, Error> {
    let path = dir.join(name);
    Ok(if_present(&path, path.metadata())?.is_some())
}

/// The Rust files at and beneath `start`, each with whether it is in a package's `tests` below `start`.
fn walk(start: &Path, listing: &mut Listing) -> Vec<(PathBuf, bool)> {
    let (mut entries, mut found) =
        (WalkDir::new(start).follow_links(true).sort_by_file_name().into_iter(), Vec::new());
    let mut tests: Option<PathBuf> = None;
    while let Some(entry) = entries.next() {
        let is_rust =
            |path: &Path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("rs"));
        let mut visit = |entry: DirEntry| -> Result<(), Error> {
            let (path, is_named) = (entry.path(), entry.depth() == 0);
            let is_test = tests.as_ref().is_some_and(|dir| path.starts_with(dir));
            if !entry.file_type().is_dir() {
                found.extend(
                    (is_named || is_rust(path) && entry.file_type().is_file())
                        .then(|| (plain(path), is_test)),
                );
            } else if !is_named && (entry.file_name() == ".git" || has(path, "CACHEDIR.TAG")?) {
                entries.skip_current_dir();
            } else if !is_named
                && !is_test
                && entry.file_name() == "tests"
                && has(&path.with_file_name(""), "Cargo.toml")?
            {
                tests = Some(path.to_owned());
            }
            Ok(())
        };
        let is_dangling = |error: &walkdir::Error| {
            error.depth() > 0
                && !error.path().is_some_and(is_rust)
                && error
                    .io_error()
                    .is_some_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        match entry {
            Err(error) if error.loop_ancestor().is_some() || is_dangling(&error) => {}
            entry => {
                if let Err(error) = entry.map_err(Error::from).and_then(&mut visit) {
                    let path = if let Error::Io { path, .. } = &error { path } else { start };
                    listing.unreadable.push((plain(path), error.to_string()));
                }
            }
        }
    }
    found
}

pub(super) fn list(options: &LintOptions) -> Result<Listing, Error> {
    let usual = has(".".as_ref(), DEFAULT_CONFIG)?.then_some(Path::new(DEFAULT_CONFIG));
    let config = options.config.as_deref().or(usual).map(Config::load).transpose()?;
    let (include, exclude) =
        (Globs::try_from(options.include.clone())?, Globs::try_from(options.exclude.clone())?);
    let is_in_scope = |path: &Path, real: &Path| {
        // A file outside the configuration's tree is not its to scope.
        let scoped = config
            .as_ref()
            .and_then(|config| Some((&config.lint, real.strip_prefix(&config.root).ok()?)));
        scoped.is_none_or(|(scope, path)| {
            scope.include.as_ref().is_none_or(|globs| globs.has(path)) && !scope.exclude.has(path)
        }) && (options.include.is_empty() || include.has(path))
            && !exclude.has(path)
    };
    let (mut listing, mut taken, mut left) = (Listing::default(), Paths::new(), HashMap::new());
    for start in &options.paths {
        let (troubles, found) = (listing.unreadable.len(), walk(start, &mut listing));
        if found.is_empty() && listing.unreadable.len() == troubles {
            listing
                .unreadable
                .push((plain(start), Error::NothingToLint(format!("{start:?}")).to_string()));
        }
        for (path, is_test) in found {
            let real = path.canonicalize().map_err(Error::at(&path))?;
            if is_test || !is_in_scope(&path, &real) {
                left.insert(real, is_test);
            } else if taken.insert(real.clone()) {
                listing.sources.push(Source { path, real });
            }
        }
    }
    left.retain(|real, _| !taken.contains(real));
    listing.tests = left.values().filter(|&&is_test| is_test).count();
    listing.out_of_scope = left.len() - listing.tests;
    Ok(listing)
}

/// The files that only test code declares as modules.
pub(super) fn of_tests(sources: &[Source], results: &[Result<Linted, String>]) -> Paths {
    let known: Paths = sources.iter().map(|source| source.real.clone()).collect();
    // For each module's file, the files that declare it, and whether they do so only for tests.
    let mut parents: HashMap<PathBuf, Vec<(&Path, bool)>> = HashMap::new();
    for (Source { real, .. }, linted) in sources.iter().zip(results) {
        for module in linted.iter().flat_map(|linted| &linted.modules) {
            if let Some(file) = module.files(real).find(|file| known.contains(file)) {
                parents.entry(file).or_default().push((real, module.is_test));
            }
        }
    }
    let mut tests = Paths::new();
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

/// A `mod name;`.
pub(super) struct Module {
    /// The inline modules that it is in, and then its name or its `#[path]`.
    pub(super) path: PathBuf,
    pub(super) has_path: bool,
    pub(super) is_test: bool,
}

impl Module {
    /// Where it may be, if the file `parent` declares it. That depends on whether `parent` is a crate's root.
    fn files(&self, parent: &Path) -> impl Iterator<Item = PathBuf> {
        let places =
            [parent.with_extension(""), parent.with_file_name("")].map(|dir| dir.join(&self.path));
        places.into_iter().flat_map(|place| match self.has_path {
            true => [place.clone(), place],
            false => [place.with_extension("rs"), place.join("mod.rs")],
        })
    }
}
