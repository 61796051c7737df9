//! A changelog's commits resolve, and the versions that are stated agree with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use super::prose::lines_in;
use super::{Builtin, PLANTED, Plant, Survey, first};
use crate::Error;
use crate::matchers::{Globs, Pattern, Short, compile};
use crate::shell::Shell;
use crate::tree::{Tree, repository};

/// A version that opens a heading or a table's row.
static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?i)\A(?:#+|\|)?[ \t]*[*`\[]*(?:[a-z][\w-]* )?v?([0-9]+(?:\.[0-9]+)+(?:-[a-z][\w.]*)?)\b",
    )
});
static COMMIT: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\w+://[^\s)]+?/commit/|\w+://[^\s)]+|(`?)\b([0-9a-fA-F]{7,40})\b"));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct History {
    changelog: PathBuf,
    /// Whether a commit's line must hold its subject.
    #[serde(default)]
    subjects: bool,
    #[serde(default)]
    versions: Vec<Stated>,
}

/// Files that state the present version, which a pattern's first group captures.
#[derive(Deserialize)]
#[serde(try_from = "Written")]
struct Stated {
    files: Globs,
    pattern: Pattern,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    files: Short<Globs>,
    pattern: String,
    sample: String,
}

impl TryFrom<Written> for Stated {
    type Error = String;
    fn try_from(written: Written) -> Result<Self, String> {
        let stated = Self {
            files: written.files.0,
            pattern: Pattern::new(&written.pattern, written.sample)?,
        };
        stated
            .wrong()
            .map(|_| stated)
            .ok_or("put the version in the pattern's first group, as ([0-9.]+)".to_owned())
    }
}

impl Stated {
    /// Its sample, with a version that no project is at.
    fn wrong(&self) -> Option<String> {
        let mut sample = self.pattern.sample.clone();
        let version = self.pattern.regex.captures(&sample)?.get(1)?;
        let (range, nines) = (
            version.range(),
            version.as_str().replace(|letter: char| letter.is_ascii_digit(), "9"),
        );
        sample.replace_range(range, &nines);
        Some(sample)
    }
}

/// Sorts as versions do: by number, and a pre-release before its release.
fn order(version: &str) -> (Vec<u64>, bool, Vec<(u64, &str)>) {
    let (numbers, rest) = version.split_once('-').unwrap_or((version, ""));
    let number = |part: &str| part.parse().unwrap_or(u64::MAX);
    (
        numbers.split('.').map(number).collect(),
        rest.is_empty(),
        rest.split('.').map(|part| (number(part), part)).collect(),
    )
}

/// Each commit that leads to `HEAD`, newest first, with its subject. Another may be missing from a fresh clone.
fn commits(tree: &Tree, shell: &mut Shell) -> Result<Vec<(String, String)>, Error> {
    repository(&tree.root)?.ok_or_else(|| Error::NoRepository(tree.root.clone()))?;
    if shell
        .git(&tree.root, &["rev-parse", "--is-shallow-repository"].map(OsStr::new))?
        .starts_with(b"true")
    {
        return Err(Error::Shallow);
    }
    let log = shell.git(
        &tree.root,
        &["log", "--no-show-signature", "--format=%H %s", "HEAD", "--"].map(OsStr::new),
    )?;
    let log = String::from_utf8_lossy(&log);
    Ok(log
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(hash, subject)| (hash.to_owned(), subject.to_owned()))
        .collect())
}

/// The abbreviated hashes in `line`. A word of digits alone, or of letters alone, must be in backticks.
fn hashes(line: &str) -> impl Iterator<Item = String> {
    COMMIT.captures_iter(line).filter_map(|found| {
        let word = found.get(2)?.as_str();
        let is_mixed = word.contains(char::is_alphabetic) && word.contains(char::is_numeric);
        (!found[1].is_empty() || is_mixed && word != "ed25519" && word != "Ed25519")
            .then(|| word.to_lowercase())
    })
}

/// The line numbers of table rows that cite no commit although another row of their table does.
fn rows_without_commit(text: &str) -> Vec<usize> {
    let lines: Vec<(usize, &str)> = (1..).zip(text.lines().map(str::trim)).collect();
    let is_rule = |line: &str| line.contains('-') && line.chars().all(|it| "|-: \t".contains(it));
    let has_commit = |line: &str| hashes(line).next().is_some();
    // A hash can be all digits or all letters. Without backticks it is not checked, but it counts.
    let has_bare_hash = |line: &str| {
        let mut cells = line.split('|').map(str::trim);
        cells.any(|cell| cell.len() >= 7 && cell.chars().all(|it| it.is_ascii_hexdigit()))
    };
    let mut numbers = Vec::new();
    for table in lines.split(|(_, line)| !line.starts_with('|')) {
        let rows =
            &table[table.iter().position(|(_, line)| is_rule(line)).map_or(0, |at| at + 1)..];
        if rows.iter().any(|(_, line)| has_commit(line)) {
            let lacking = rows.iter().filter(|(_, line)| !has_commit(line) && !has_bare_hash(line));
            numbers.extend(lacking.map(|&(number, _)| number));
        }
    }
    numbers
}

impl History {
    /// Requires each stated version to be the highest of the changelog's `entries`.
    fn survey_versions(
        &self,
        tree: &Tree,
        entries: BTreeMap<&str, usize>,
        survey: &mut Survey,
    ) -> Result<(), Error> {
        survey.population(entries.len(), "release")?;
        let (newest, mut statements) =
            (entries.into_keys().max_by_key(|&version| order(version)).unwrap_or_default(), 0);
        for Stated { files, pattern } in &self.versions {
            let before = statements;
            for file in tree.select(files)?.into_iter().filter(|&file| file != self.changelog) {
                let text = tree.text(file)?;
                for stated in pattern.regex.captures_iter(&text).filter_map(|found| found.get(1)) {
                    statements += 1;
                    let version = stated.as_str().trim_end_matches('.');
                    if version != newest {
                        let line = 1 + lines_in(&text[..stated.start()]);
                        survey.problems.insert(format!(
                            "{}:{line}: it says {version}, and the newest release is {newest}",
                            file.display()
                        ));
                    }
                }
            }
            if statements == before {
                return Err(Error::Empty(format!(
                    "no file states a version as `{}` does",
                    pattern.regex
                )));
            }
        }
        survey.population(statements, "stated version")
    }
}

impl Builtin for History {
    fn survey(&self, tree: &Tree, shell: &mut Shell) -> Result<Survey, Error> {
        let (mut survey, text, name) =
            (Survey::default(), tree.text(&self.changelog)?, self.changelog.display());
        let cited: Vec<(usize, &str, String)> = (1..)
            .zip(text.lines())
            .flat_map(|(number, line)| hashes(line).map(move |hash| (number, line, hash)))
            .collect();
        let mut without_row = Vec::new();
        if !cited.is_empty() || self.versions.is_empty() || self.subjects {
            let log = commits(tree, shell)?;
            let commits: BTreeMap<String, String> = log.iter().cloned().collect();
            let mut named = BTreeSet::new();
            survey.population(cited.len(), "commit")?;
            for (number, line, hash) in cited {
                let mut found =
                    commits.range(hash.clone()..).take_while(|(whole, _)| whole.starts_with(&hash));
                let first = found.next();
                named.extend(first.map(|(whole, _)| whole));
                let flaw = match (first, found.next()) {
                    (None, _) => "is no commit that leads to HEAD".to_owned(),
                    (Some(_), Some(_)) => "could be either of two commits".to_owned(),
                    (Some((_, subject)), None) if self.subjects && !line.contains(subject) => {
                        format!("has the subject {subject:?}")
                    }
                    _ => continue,
                };
                survey.problems.insert(format!("{name}:{number}: {hash} {flaw}"));
            }
            let oldest = log.iter().rposition(|(hash, _)| named.contains(hash)).unwrap_or(0);
            let unnamed = log[..oldest].iter().filter(|(hash, _)| !named.contains(hash));
            without_row.extend(unnamed.map(|(hash, _)| hash.chars().take(7).collect::<String>()));
        }
        for number in rows_without_commit(&text) {
            survey.problems.insert(format!(
                "{name}:{number}: this row has no commit, and others in its table do"
            ));
        }
        let mut entries: BTreeMap<&str, usize> = BTreeMap::new();
        for (number, line) in
            (1..).zip(text.lines()).filter(|(_, line)| line.starts_with(['#', '|']))
        {
            let Some(version) = ENTRY.captures(line).and_then(|found| found.get(1)) else {
                continue;
            };
            let twin = entries.insert(version.as_str(), number);
            survey.problems.extend(twin.map(|twin| {
                format!("{name}:{number}: line {twin} has the version {} too", version.as_str())
            }));
        }
        if !self.versions.is_empty() {
            self.survey_versions(tree, entries, &mut survey)?;
        }
        survey.name(&without_row, "with no row among the commits since the oldest that has one");
        Ok(survey)
    }

    fn plants(&self, tree: &Tree) -> Result<Vec<Plant>, Error> {
        let mut plants = vec![(
            "a version that is released twice",
            tree.with_line(&self.changelog, "# 0.0.0\n# 0.0.0")?,
        )];
        let text = tree.text(&self.changelog)?;
        if let Some(line) = text.lines().find(|line| hashes(line).next().is_some()) {
            plants.push((
                "a commit that does not exist",
                tree.with_line(&self.changelog, &"0f".repeat(20))?,
            ));
            let rows = format!("| {line} |\n| {PLANTED} |");
            plants.push(("a row with no commit", tree.with_line(&self.changelog, &rows)?));
        }
        for stated in &self.versions {
            let files = tree.select(&stated.files)?;
            let file = files
                .into_iter()
                .find(|&file| file != self.changelog)
                .unwrap_or(first(tree, &stated.files)?);
            plants.push((
                "a version that is out of date",
                tree.with_line(file, &stated.wrong().unwrap_or_default())?,
            ));
        }
        Ok(plants)
    }
}
