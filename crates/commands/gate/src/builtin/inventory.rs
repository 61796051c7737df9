//! The `inventory` gate: every file must appear in the lists that claim to cover it, and every test
//! must be named by a runner.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use brownout_base::ensure;
use serde::Deserialize;

use super::prose::without_comments;
use super::{BuiltinGate, BuiltinGateFindings, PlantedFault, with_new_file};
use crate::Error;
use crate::matchers::{PathGlobs, StringOrFullForm, has_extension};
use crate::shell::ShellRunner;
use crate::tree::{RepoTree, entry_exists};

/// The built-in gate that checks file lists and test runners for missing and stale entries.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct FileListSyncGate {
    files: Option<StringOrFullForm<PathGlobs>>,
    /// Documents or build files, each of which must name every one of `files`.
    lists: Option<StringOrFullForm<PathGlobs>>,
    tests: Option<StringOrFullForm<PathGlobs>>,
    /// Scripts that run tests. At least one of them must name each of `tests` outside a comment.
    runners: Option<StringOrFullForm<PathGlobs>>,
    /// Whether a name with another extension counts, as `io.o` does for `io.c` in a Makefile.
    #[serde(default)]
    by_stem: bool,
}

fn is_path_char(character: char) -> bool {
    character.is_alphanumeric() || "_-./+@".contains(character)
}

fn is_prose(path: &Path) -> bool {
    has_extension(path, &["md", "txt", "rst", "adoc", "csv", "html"])
}

/// The words of `text`, without Markdown's bold markers. A glob or a variable stays in one
/// word, so that it can be rejected as a path.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character| !is_path_char(character) && !"*?%${}<>".contains(character))
        .map(|word| word.trim_start_matches("**").trim_end_matches("**"))
}

/// Every suffix of `path` that consists of whole components, longest first.
fn path_suffixes(path: &Path) -> impl Iterator<Item = PathBuf> {
    let parts: Vec<Component<'_>> =
        path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
    (0..parts.len()).map(move |start| parts[start..].iter().collect())
}

/// A set of files, each of which can be named by any path suffix that no other file in the set
/// shares.
struct SuffixIndex<'a> {
    by_suffix: HashMap<PathBuf, Vec<&'a Path>>,
    /// The files whose paths contain spaces or other unusual characters, and so are not one word.
    unusual: Vec<&'a Path>,
    by_stem: bool,
}

impl<'a> SuffixIndex<'a> {
    fn new(files: &[&'a Path], by_stem: bool) -> Self {
        let mut unusual = files.to_vec();
        unusual.retain(|path| !path.to_string_lossy().chars().all(is_path_char));
        let mut file_index = Self { by_suffix: HashMap::new(), unusual, by_stem };
        for &file in files {
            for suffix in path_suffixes(&file_index.key(file)) {
                file_index.by_suffix.entry(suffix).or_default().push(file);
            }
        }
        file_index
    }

    fn key(&self, path: &Path) -> PathBuf {
        if self.by_stem { path.with_extension("") } else { path.to_owned() }
    }

    /// The files that the path suffix `path` may name.
    fn lookup(&self, path: &Path) -> &[&'a Path] {
        self.by_suffix.get(path).map_or(&[], Vec::as_slice)
    }

    /// The files that `text` names. `dir` is the directory of the file that contains `text`.
    fn named_in(&self, text: &str, dir: &Path) -> HashSet<&'a Path> {
        let mut named: HashSet<&Path> = self.unusual.iter().copied().collect();
        named.retain(|path| text.contains(&*path.to_string_lossy()));
        let words: HashSet<&str> =
            text.split(|character| !is_path_char(character) && character != '$').collect();
        for word in words {
            // A variable's value is unknown, so keep only the path after it.
            let word = word
                .rsplit_once('$')
                .map_or(word, |(_, rest)| rest.split_once('/').map_or("", |(_, rest)| rest));
            let word: &Path = word.trim_end_matches('.').as_ref();
            // Require an extension, or any ordinary word could match a stem.
            if self.by_stem && word.extension().is_none() {
                continue;
            }
            let word = self.key(word);
            let exact_matches = |path: &Path| -> Vec<&'a Path> {
                self.lookup(path).iter().copied().filter(|file| self.key(file) == path).collect()
            };
            let Some(normalized) = path_suffixes(&word).next() else { continue };
            let same_suffix = self.lookup(&normalized);
            let is_unique =
                same_suffix.windows(2).all(|pair| self.key(pair[0]) == self.key(pair[1]));
            let relative = exact_matches(&dir.join(&normalized));
            if !relative.is_empty() {
                named.extend(relative);
            } else if is_unique && !same_suffix.is_empty() {
                named.extend(same_suffix);
            } else {
                // A longer path, such as a URL, must end with a file's full path, directory
                // included.
                for suffix in
                    path_suffixes(&word).filter(|it| *it == normalized || it.iter().count() > 1)
                {
                    named.extend(exact_matches(&suffix));
                }
            }
        }
        named
    }
}

/// The paths in `text` that match `globs` but name no existing file or directory.
fn missing_paths(
    text: &str,
    globs: &PathGlobs,
    file_index: &SuffixIndex<'_>,
    tree: &RepoTree,
) -> Vec<PathBuf> {
    let words = words(text).map(|word| word.trim_end_matches('.')).filter(|word| {
        word.chars().all(is_path_char) && !word.starts_with('/') && !word.contains("..")
    });
    let exists = |path: &Path| {
        file_index.by_suffix.contains_key(&file_index.key(path))
            || tree.files().any(|file| file.starts_with(path))
    };
    let paths = words.filter_map(|word| path_suffixes(word.as_ref()).next());
    paths.filter(|path| path.iter().count() > 1 && globs.matches(path) && !exists(path)).collect()
}

/// The entries in the list `text` that name no file, but have the same directory and extension as a
/// neighbouring entry that does.
///
/// In prose, an entry is the first word of a table row or list item. In code, any word can be an
/// entry, unless its stem appears again, which suggests a generated file.
fn stale_entries(
    list: &Path,
    text: &str,
    globs: &PathGlobs,
    file_index: &SuffixIndex<'_>,
    tree: &RepoTree,
) -> Result<Vec<PathBuf>, Error> {
    let is_prose = is_prose(list);
    let entries_of = |line: &'_ str| -> Vec<PathBuf> {
        let words = words(line).filter(|word| word.contains(char::is_alphabetic));
        let words = words.take(if is_prose { 1 } else { usize::MAX });
        let words = words.filter(|word| word.chars().all(is_path_char) && !word.contains(".."));
        words.filter_map(|word| path_suffixes(word.trim_end_matches('.').as_ref()).next()).collect()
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
                .filter_map(|other| file_index.lookup(&file_index.key(other)).first());
            let Some(member) = members.next() else { continue };
            let mut path = member.with_file_name(entry.file_name().unwrap_or_default());
            path.set_extension(member.extension().unwrap_or_default());
            let is_generated = !is_prose && text.matches(&*name.to_string_lossy()).nth(1).is_some();
            if globs.matches(&path) && !is_generated && !entry_exists(&tree.root.join(&path))? {
                stale.push(path);
            }
        }
    }
    Ok(stale)
}

impl BuiltinGate for FileListSyncGate {
    fn validate(&self) -> Result<(), String> {
        let [files, lists, tests, runners] =
            [&self.files, &self.lists, &self.tests, &self.runners].map(Option::is_some);
        ensure!(
            files == lists && tests == runners && (files || tests),
            "an inventory needs `files` with `lists`, or `tests` with `runners`, or all four"
        );
        Ok(())
    }

    fn scan(&self, tree: &RepoTree, _: &mut ShellRunner) -> Result<BuiltinGateFindings, Error> {
        let mut scan = BuiltinGateFindings::default();
        if let Some((globs, lists)) = self.files.as_ref().zip(self.lists.as_ref()) {
            let (files, lists) = (tree.select(globs)?, tree.select(lists)?);
            scan.count_checked(files.len(), "file")?;
            scan.count_checked(lists.len(), "list")?;
            let file_index = SuffixIndex::new(&files, self.by_stem);
            for list in lists {
                let text = tree.text(list)?;
                let text = if is_prose(list) { text } else { without_comments(list, &text) };
                let named = file_index.named_in(&text, list.parent().unwrap_or(list));
                for file in files.iter().filter(|&&file| file != list && !named.contains(file)) {
                    scan.add_problem(list, format!("does not list {}", file.display()));
                }
                let mut stale = stale_entries(list, &text, globs, &file_index, tree)?;
                // Code may name a file that it generates.
                if is_prose(list) {
                    stale.extend(missing_paths(&text, globs, &file_index, tree));
                }
                for file in stale.iter().map(|file| file.display()) {
                    scan.add_problem(list, format!("lists {file}, which is not in the tree"));
                }
            }
        }
        if let Some((tests, runners)) = self.tests.as_ref().zip(self.runners.as_ref()) {
            let (tests, runners) = (tree.select(tests)?, tree.select(runners)?);
            scan.count_checked(tests.len(), "test")?;
            scan.count_checked(runners.len(), "runner")?;
            let (file_index, mut named) = (SuffixIndex::new(&tests, self.by_stem), HashSet::new());
            for runner in runners {
                let text = without_comments(runner, &tree.text(runner)?);
                let named_here = file_index.named_in(&text, runner.parent().unwrap_or(runner));
                named.extend(named_here.into_iter().filter(|&test| test != runner));
            }
            for test in tests.iter().filter(|test| !named.contains(*test)) {
                scan.problems
                    .insert(format!("no runner names {} outside a comment", test.display()));
            }
        }
        Ok(scan)
    }

    fn planted_faults(&self, tree: &RepoTree) -> Result<Vec<PlantedFault>, Error> {
        let faults =
            [("a file that no list names", &self.files), ("a test that nothing runs", &self.tests)];
        let configured =
            faults.into_iter().filter_map(|(fault, globs)| Some((fault, globs.as_ref()?)));
        configured.map(|(fault, globs)| Ok((fault, with_new_file(tree, globs)?))).collect()
    }
}
