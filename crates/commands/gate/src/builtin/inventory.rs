//! Every file is in the lists that claim to cover it, and every test has a runner.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::prose::without_comments;
use super::{Builtin, Plant, Survey, with_newcomer};
use crate::Error;
use crate::error::if_present;
use crate::matchers::{Globs, Short};
use crate::shell::Shell;
use crate::tree::Tree;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Inventory {
    files: Option<Short<Globs>>,
    /// Each must name every one of `files`.
    lists: Option<Short<Globs>>,
    tests: Option<Short<Globs>>,
    /// One must name each of `tests`, outside a comment.
    runners: Option<Short<Globs>>,
    /// Whether a name counts with another extension, as in a Makefile's objects.
    #[serde(default)]
    by_stem: bool,
}

fn is_of_path(letter: char) -> bool {
    letter.is_alphanumeric() || "_-./+@".contains(letter)
}

fn is_prose(path: &Path) -> bool {
    path.extension().is_some_and(|end| {
        ["md", "txt", "rst", "adoc", "csv", "html"]
            .iter()
            .any(|known| end.eq_ignore_ascii_case(known))
    })
}

/// `path` and its tails, longest first.
fn tails(path: &Path) -> impl Iterator<Item = PathBuf> {
    let parts: Vec<Component<'_>> =
        path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
    (0..parts.len()).map(move |start| parts[start..].iter().collect())
}

/// A set of files, each known by any tail of its path that no other has.
struct Population<'a> {
    by_tail: HashMap<PathBuf, Vec<&'a Path>>,
    /// Those whose names are not one word.
    odd: Vec<&'a Path>,
    by_stem: bool,
}

impl<'a> Population<'a> {
    fn new(files: &[&'a Path], by_stem: bool) -> Self {
        let odd = files
            .iter()
            .copied()
            .filter(|path| !path.to_string_lossy().chars().all(is_of_path))
            .collect();
        let mut population = Self { by_tail: HashMap::new(), odd, by_stem };
        for &file in files {
            tails(&population.key(file))
                .for_each(|tail| population.by_tail.entry(tail).or_default().push(file));
        }
        population
    }

    fn key(&self, path: &Path) -> PathBuf {
        if self.by_stem { path.with_extension("") } else { path.to_owned() }
    }

    /// The files that `text`, in the directory `dir`, names.
    fn named_in(&self, text: &str, dir: &Path) -> HashSet<&'a Path> {
        let mut named: HashSet<&Path> = self
            .odd
            .iter()
            .copied()
            .filter(|path| text.contains(&*path.to_string_lossy()))
            .collect();
        let words: HashSet<&str> =
            text.split(|letter| !is_of_path(letter) && letter != '$').collect();
        for word in words {
            // What a variable stands for is not known.
            let word = word
                .rsplit_once('$')
                .map_or(word, |(_, rest)| rest.split_once('/').map_or("", |(_, rest)| rest));
            let word: &Path = word.trim_end_matches('.').as_ref();
            // Any word might be a stem.
            if self.by_stem && word.extension().is_none() {
                continue;
            }
            let word = self.key(word);
            let whole = |path: &Path| -> Vec<&'a Path> {
                self.by_tail
                    .get(path)
                    .into_iter()
                    .flatten()
                    .copied()
                    .filter(|file| self.key(file) == path)
                    .collect()
            };
            let Some(plain) = tails(&word).next() else { continue };
            let sharing = self.by_tail.get(&plain).map_or(&[][..], Vec::as_slice);
            let is_unique = sharing.windows(2).all(|pair| self.key(pair[0]) == self.key(pair[1]));
            let beside = whole(&dir.join(&plain));
            named.extend(match () {
                () if !beside.is_empty() => beside,
                () if is_unique && !sharing.is_empty() => sharing.to_vec(),
                // A longer path, such as a URL's, must end in the whole of one that has a directory.
                () => tails(&word)
                    .filter(|tail| *tail == plain || tail.iter().count() > 1)
                    .flat_map(|tail| whole(&tail))
                    .collect(),
            });
        }
        named
    }
}

/// The paths in `text` that `globs` have, and that are no name of a file of `population` or of a directory.
fn departed(text: &str, globs: &Globs, population: &Population<'_>, tree: &Tree) -> Vec<PathBuf> {
    // A pattern or a variable stays one word, and is no path.
    let words = text.split(|letter| !is_of_path(letter) && !"*?%${}<>".contains(letter));
    let words = words
        .map(|word| word.trim_start_matches("**").trim_end_matches("**").trim_end_matches('.'))
        .filter(|word| {
            word.chars().all(is_of_path) && !word.starts_with('/') && !word.contains("..")
        });
    let is_there = |path: &Path| {
        population.by_tail.contains_key(&population.key(path))
            || tree.files().any(|file| file.starts_with(path))
    };
    let paths = words.filter_map(|word| tails(word.as_ref()).next());
    paths.filter(|path| path.iter().count() > 1 && globs.has(path) && !is_there(path)).collect()
}

/// The entries of the list `text` that look like those of members of `population`, having the same
/// directory and extension, and that name no file.
///
/// In prose an entry is the first word of a row or an item. In code it is any word next to a
/// member's line, unless its stem appears elsewhere, as that of a generated file would.
fn stale_entries(
    list: &Path,
    text: &str,
    globs: &Globs,
    population: &Population<'_>,
    tree: &Tree,
) -> Result<Vec<PathBuf>, Error> {
    let is_prose = is_prose(list);
    let entries_of = |line: &'_ str| -> Vec<PathBuf> {
        let words = line.split(|letter| !is_of_path(letter) && !"*?%${}<>".contains(letter));
        let words = words.map(|word| word.trim_start_matches("**").trim_end_matches("**"));
        let words = words.filter(|word| word.contains(char::is_alphabetic));
        let words = words.take(if is_prose { 1 } else { usize::MAX });
        let words = words.filter(|word| word.chars().all(is_of_path) && !word.contains(".."));
        words.filter_map(|word| tails(word.trim_end_matches('.').as_ref()).next()).collect()
    };
    let is_row = |line: &str| {
        !is_prose
            || line.trim_start().starts_with(['|', '-', '*', '+'])
            || line.split(',').next().is_some_and(|cell| cell.split_whitespace().count() == 1)
    };
    let lines: Vec<Vec<PathBuf>> =
        text.lines().map(|line| if is_row(line) { entries_of(line) } else { Vec::new() }).collect();
    let name_of = |path: &'_ Path| {
        if is_prose { path.file_name() } else { path.file_stem() }.map(OsStr::to_owned)
    };
    let known: HashSet<OsString> = tree.files().filter_map(name_of).collect();
    let mut stale = Vec::new();
    for (index, entries) in lines.iter().enumerate() {
        for entry in entries.iter().filter(|entry| entry.extension().is_some()) {
            let Some(name) = name_of(entry).filter(|name| !known.contains(name)) else { continue };
            let neighbours = lines[index.saturating_sub(1)..].iter().take(3).flatten();
            let mut members = neighbours
                .filter(|other| {
                    (other.parent(), other.extension()) == (entry.parent(), entry.extension())
                })
                .filter_map(|other| population.by_tail.get(&population.key(other))?.first());
            let Some(member) = members.next() else { continue };
            let mut path = member.with_file_name(entry.file_name().unwrap_or_default());
            path.set_extension(member.extension().unwrap_or_default());
            let is_generated = !is_prose && text.matches(&*name.to_string_lossy()).nth(1).is_some();
            let ignored = tree.root.join(&path);
            if globs.has(&path)
                && !is_generated
                && if_present(&ignored, ignored.symlink_metadata())?.is_none()
            {
                stale.push(path);
            }
        }
    }
    Ok(stale)
}

impl Builtin for Inventory {
    fn check(&self) -> Result<(), String> {
        let [files, lists, tests, runners] =
            [&self.files, &self.lists, &self.tests, &self.runners].map(Option::is_some);
        if files == lists && tests == runners && (files || tests) {
            return Ok(());
        }
        Err("give an inventory files and lists, tests and runners, or all four".to_owned())
    }

    fn survey(&self, tree: &Tree, _: &mut Shell) -> Result<Survey, Error> {
        let mut survey = Survey::default();
        if let Some((globs, lists)) = self.files.as_ref().zip(self.lists.as_ref()) {
            let (files, lists) = (tree.select(globs)?, tree.select(lists)?);
            survey.population(files.len(), "file")?;
            survey.population(lists.len(), "list")?;
            let population = Population::new(&files, self.by_stem);
            for list in lists {
                let text = tree.text(list)?;
                let text = if is_prose(list) { text } else { without_comments(list, &text) };
                let named = population.named_in(&text, list.parent().unwrap_or(list));
                let missing = files.iter().filter(|&&file| file != list && !named.contains(file));
                survey
                    .problems
                    .extend(missing.map(|file| {
                        format!("{} does not list {}", list.display(), file.display())
                    }));
                let mut gone = stale_entries(list, &text, globs, &population, tree)?;
                // Code may name a file that it generates.
                if is_prose(list) {
                    gone.extend(departed(&text, globs, &population, tree));
                }
                survey.problems.extend(gone.iter().map(|file| {
                    format!("{} lists {}, which is not in the tree", list.display(), file.display())
                }));
            }
        }
        if let Some((tests, runners)) = self.tests.as_ref().zip(self.runners.as_ref()) {
            let (tests, runners) = (tree.select(tests)?, tree.select(runners)?);
            survey.population(tests.len(), "test")?;
            survey.population(runners.len(), "runner")?;
            let (population, mut named) = (Population::new(&tests, self.by_stem), HashSet::new());
            for runner in runners {
                let text = without_comments(runner, &tree.text(runner)?);
                let own = population.named_in(&text, runner.parent().unwrap_or(runner));
                named.extend(own.into_iter().filter(|&test| test != runner));
            }
            let idle = tests.iter().filter(|test| !named.contains(*test));
            survey.problems.extend(
                idle.map(|test| format!("no runner names {} outside a comment", test.display())),
            );
        }
        Ok(survey)
    }

    fn plants(&self, tree: &Tree) -> Result<Vec<Plant>, Error> {
        let faults =
            [("a file that no list has", &self.files), ("a test that nothing runs", &self.tests)];
        faults
            .into_iter()
            .filter_map(|(fault, globs)| {
                Some(with_newcomer(tree, globs.as_ref()?).map(|tree| (fault, tree)))
            })
            .collect()
    }
}
