//! The `history` gate: the commits that a changelog cites must exist, and the version stated in
//! other files must be the changelog's newest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use brownout_base::ensure;
use brownout_report::LazyRegex;
use serde::Deserialize;

use super::{BuiltinGate, BuiltinGateFindings, PLANTED, PlantedFault};
use crate::Error;
use crate::matchers::{OutputPattern, PathGlobs, StringOrFullForm};
use crate::shell::ShellRunner;
use crate::text::line_at;
use crate::tree::{RepoTree, git_root};

/// Matches a version number at the start of a heading or a table row.
static RELEASE: LazyRegex = LazyRegex::new(
    r"(?i)\A(?:#+|\|)?[ \t]*[*`\[]*(?:[a-z][\w-]* )?v?([0-9]+(?:\.[0-9]+)+(?:-[a-z][\w.]*)?)\b",
);
static COMMIT: LazyRegex =
    LazyRegex::new(r"\w+://[^\s)]+?/commit/|\w+://[^\s)]+|(`?)\b([0-9a-fA-F]{7,40})\b");

/// The built-in gate that checks a changelog against git history and stated versions.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ChangelogGate {
    changelog: PathBuf,
    /// Whether a line that cites a commit must also contain that commit's subject.
    #[serde(default)]
    subjects: bool,
    #[serde(default)]
    versions: Vec<ProjectVersionLocator>,
}

/// Files that state the project's current version, and a pattern whose first group captures it.
#[derive(Deserialize)]
#[serde(try_from = "RawVersionSource")]
struct ProjectVersionLocator {
    files: PathGlobs,
    pattern: OutputPattern,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawVersionSource {
    files: StringOrFullForm<PathGlobs>,
    pattern: String,
    sample: String,
}

impl TryFrom<RawVersionSource> for ProjectVersionLocator {
    type Error = String;
    fn try_from(raw: RawVersionSource) -> Result<Self, String> {
        let source =
            Self { files: raw.files.0, pattern: OutputPattern::new(&raw.pattern, raw.sample)? };
        ensure!(
            source.wrong_version().is_some(),
            "put the version in the pattern's first group, as ([0-9.]+)"
        );
        Ok(source)
    }
}

impl ProjectVersionLocator {
    /// The pattern's sample with each digit of its version replaced by 9, to plant as a wrong
    /// version.
    fn wrong_version(&self) -> Option<String> {
        let mut sample = self.pattern.sample.clone();
        let version = self.pattern.regex.captures(&sample)?.get(1)?;
        let range = version.range();
        let nines = version.as_str().replace(|character: char| character.is_ascii_digit(), "9");
        sample.replace_range(range, &nines);
        Some(sample)
    }
}

/// A sort key for a version: numeric parts in order, with a pre-release before its release.
fn version_key(version: &str) -> (Vec<u64>, bool, Vec<(u64, &str)>) {
    let (numbers, rest) = version.split_once('-').unwrap_or((version, ""));
    let number = |part: &str| part.parse().unwrap_or(u64::MAX);
    let pre_release = rest.split('.').map(|part| (number(part), part)).collect();
    (numbers.split('.').map(number).collect(), rest.is_empty(), pre_release)
}

/// The hash and subject of each commit reachable from `HEAD`, newest first. Other commits do not
/// count, because a fresh clone may lack them.
fn commits(tree: &RepoTree, shell: &mut ShellRunner) -> Result<Vec<(String, String)>, Error> {
    git_root(&tree.root)?.ok_or_else(|| Error::NoRepository(tree.root.clone()))?;
    if shell.git(&tree.root, &["rev-parse", "--is-shallow-repository"])?.starts_with(b"true") {
        return Err(Error::ShallowClone);
    }
    let log =
        shell.git(&tree.root, &["log", "--no-show-signature", "--format=%H %s", "HEAD", "--"])?;
    let log = String::from_utf8_lossy(&log);
    let commits = log.lines().filter_map(|line| line.split_once(' '));
    Ok(commits.map(|(hash, subject)| (hash.to_owned(), subject.to_owned())).collect())
}

/// The commit hashes in `line`. A word of only digits or only letters counts only in backticks.
fn commit_hashes(line: &str) -> impl Iterator<Item = String> {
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
    let is_separator =
        |line: &str| line.contains('-') && line.chars().all(|it| "|-: \t".contains(it));
    let has_commit = |line: &str| commit_hashes(line).next().is_some();
    // An all-digit or all-letter hash without backticks is not verified, but its row still counts
    // as citing a commit.
    let has_bare_hash = |line: &str| {
        let mut cells = line.split('|').map(str::trim);
        cells.any(|cell| cell.len() >= 7 && cell.chars().all(|it| it.is_ascii_hexdigit()))
    };
    let mut numbers = Vec::new();
    for table in lines.split(|(_, line)| !line.starts_with('|')) {
        let rows =
            &table[table.iter().position(|(_, line)| is_separator(line)).map_or(0, |at| at + 1)..];
        if rows.iter().any(|(_, line)| has_commit(line)) {
            let lacking = rows.iter().filter(|(_, line)| !has_commit(line) && !has_bare_hash(line));
            numbers.extend(lacking.map(|&(number, _)| number));
        }
    }
    numbers
}

impl ChangelogGate {
    /// Requires each stated version to equal the highest version among the changelog's `entries`.
    fn check_versions(
        &self,
        tree: &RepoTree,
        entries: BTreeMap<&str, usize>,
        scan: &mut BuiltinGateFindings,
    ) -> Result<(), Error> {
        scan.count_checked(entries.len(), "release")?;
        let newest =
            entries.into_keys().max_by_key(|&version| version_key(version)).unwrap_or_default();
        let mut statements = 0;
        for ProjectVersionLocator { files, pattern } in &self.versions {
            let before = statements;
            for file in tree.select(files)?.into_iter().filter(|&file| file != self.changelog) {
                let text = tree.text(file)?;
                for stated in pattern.regex.captures_iter(&text).filter_map(|found| found.get(1)) {
                    statements += 1;
                    let version = stated.as_str().trim_end_matches('.');
                    if version != newest {
                        let problem = format!(
                            "the version here is {version}, but the newest release is {newest}"
                        );
                        scan.add_problem_at(file, line_at(&text, stated.start()), problem);
                    }
                }
            }
            if statements == before {
                let reason = format!("no file states a version that matches `{}`", pattern.regex);
                return Err(Error::NothingToCheck(reason));
            }
        }
        scan.count_checked(statements, "stated version")
    }
}

impl BuiltinGate for ChangelogGate {
    fn scan(&self, tree: &RepoTree, shell: &mut ShellRunner) -> Result<BuiltinGateFindings, Error> {
        let mut scan = BuiltinGateFindings::default();
        let text = tree.text(&self.changelog)?;
        let cited: Vec<(usize, &str, String)> = (1..)
            .zip(text.lines())
            .flat_map(|(number, line)| commit_hashes(line).map(move |hash| (number, line, hash)))
            .collect();
        let mut without_row = Vec::new();
        if !cited.is_empty() || self.versions.is_empty() || self.subjects {
            let log = commits(tree, shell)?;
            let commits: BTreeMap<String, String> = log.iter().cloned().collect();
            let mut named = BTreeSet::new();
            scan.count_checked(cited.len(), "commit")?;
            for (number, line, hash) in cited {
                let mut found = commits
                    .range(hash.clone()..)
                    .take_while(|(full_hash, _)| full_hash.starts_with(&hash));
                let first = found.next();
                named.extend(first.map(|(full_hash, _)| full_hash));
                let problem = match (first, found.next()) {
                    (None, _) => "is not a commit that is reachable from HEAD".to_owned(),
                    (Some(_), Some(_)) => "is ambiguous: several commits start with it".to_owned(),
                    (Some((_, subject)), None) if self.subjects && !line.contains(subject) => {
                        format!("has the subject {subject:?}, which this line lacks")
                    }
                    _ => continue,
                };
                scan.add_problem_at(&self.changelog, number, format!("{hash} {problem}"));
            }
            let oldest = log.iter().rposition(|(hash, _)| named.contains(hash)).unwrap_or(0);
            let unnamed = log[..oldest].iter().filter(|(hash, _)| !named.contains(hash));
            without_row.extend(unnamed.map(|(hash, _)| hash.chars().take(7).collect::<String>()));
        }
        for number in rows_without_commit(&text) {
            let problem = "this row has no commit, but other rows of its table have one";
            scan.add_problem_at(&self.changelog, number, problem.to_owned());
        }
        let mut entries: BTreeMap<&str, usize> = BTreeMap::new();
        for (number, line) in (1..).zip(text.lines()) {
            if line.starts_with(['#', '|'])
                && let Some(version) = RELEASE.captures(line).and_then(|found| found.get(1))
                && let Some(earlier) = entries.insert(version.as_str(), number)
            {
                let problem = format!("line {earlier} has the version {} too", version.as_str());
                scan.add_problem_at(&self.changelog, number, problem);
            }
        }
        if !self.versions.is_empty() {
            self.check_versions(tree, entries, &mut scan)?;
        }
        scan.note_items(&without_row, "omitted from the changelog since its oldest commit");
        Ok(scan)
    }

    fn planted_faults(&self, tree: &RepoTree) -> Result<Vec<PlantedFault>, Error> {
        let with_line = |line: &str| tree.with_line(&self.changelog, line);
        let mut faults = vec![("a version that is released twice", with_line("# 0.0.0\n# 0.0.0")?)];
        let text = tree.text(&self.changelog)?;
        if let Some(line) = text.lines().find(|line| commit_hashes(line).next().is_some()) {
            faults.push(("a commit that does not exist", with_line(&"0f".repeat(20))?));
            faults
                .push(("a row with no commit", with_line(&format!("| {line} |\n| {PLANTED} |"))?));
        }
        for source in &self.versions {
            let files = tree.select(&source.files)?;
            let file =
                files.into_iter().find(|&file| file != self.changelog).unwrap_or(&self.changelog);
            let line = source.wrong_version().unwrap_or_default();
            faults.push(("a version that is out of date", tree.with_line(file, &line)?));
        }
        Ok(faults)
    }
}
