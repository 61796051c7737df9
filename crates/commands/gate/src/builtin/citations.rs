//! The `citations` gate: each `file:line` in the documents must exist, and must contain the symbol
//! that its sentence names.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use brownout_base::pluralize;
use regex::Regex;
use serde::Deserialize;

use super::prose::{sentences, split_code_blocks};
use super::{BuiltinGate, BuiltinGateFindings, PLANTED, PlantedFault, first_match};
use crate::Error;
use crate::matchers::{PathGlobs, StringOrFullForm, compile_regex};
use crate::shell::ShellRunner;
use crate::tree::RepoTree;

/// Matches a citation such as `io.c:3-5`. URLs are matched first, so that a port is not mistaken
/// for a line number.
static CITATION: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"\w+://\S+|([\w./+-]*\w)(?::|#L)((?:[0-9]+(?:[-–]L?[0-9]+)?,)*[0-9]+(?:[-–]L?[0-9]+)?)\b",
    )
});
/// Matches a possible symbol in prose: a code span, or a bare word that ends in `()` or has an
/// underscore.
static MENTION: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"`([^`]+)`|(?:^|[\s|(])(\w+\(\)|[[:alpha:]]\w*_[[:alpha:]]\w*)(?:[\s|),;:]|\.\s|\.?$)",
    )
});
static SYMBOL: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"\A(?:(?:pub|async|unsafe|const|static|fn|def|func|struct|enum|trait|class|type|int|void|#define) )*(?:\w*(?:::|->|\.))*([A-Za-z_]\w*)!?(?:(?:::)?<.*>)?(?:\(.*\))?\z",
    )
});

/// Words so common in source code that finding one on a cited line proves nothing.
const KEYWORDS: &str = "bool char const def else enum false fn for if int let long mut None NULL null pub return \
                        self Self static struct true unsigned void while";

/// A symbol that appears on more lines of a file than this does not identify the cited line.
const MAX_ANCHOR_LINES: usize = 10;

/// The built-in gate that checks the `file:line` references in documents.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CitationsGate {
    docs: StringOrFullForm<PathGlobs>,
    /// Cited paths that belong to another repository, and are not checked.
    #[serde(default)]
    foreign: StringOrFullForm<PathGlobs>,
}

/// Finds the repository's files by the paths that citations use, and caches their lines.
struct FileIndex<'a> {
    tree: &'a RepoTree,
    by_name: HashMap<&'a OsStr, Vec<&'a Path>>,
    extensions: HashSet<&'a OsStr>,
    lines: HashMap<&'a Path, Vec<String>>,
}

impl<'a> FileIndex<'a> {
    fn new(tree: &'a RepoTree) -> Self {
        let mut by_name: HashMap<&OsStr, Vec<&Path>> = HashMap::new();
        for path in tree.files() {
            by_name.entry(path.file_name().unwrap_or_default()).or_default().push(path);
        }
        let extensions = tree.files().filter_map(Path::extension).collect();
        Self { tree, by_name, extensions, lines: HashMap::new() }
    }

    /// Whether `cited` looks like a file name, and not like a time or a host name.
    fn looks_like_file(&self, cited: &Path) -> bool {
        let is_word =
            |extension: &OsStr| extension.to_string_lossy().starts_with(char::is_alphabetic);
        cited.extension().is_some_and(|extension| {
            is_word(extension) && (self.extensions.contains(extension) || cited.iter().count() > 1)
        }) || cited.file_name().is_some_and(|name| self.by_name.contains_key(name))
    }

    /// Finds the file that `cited` names: relative to the root, relative to `doc`, or by a unique
    /// suffix.
    fn resolve(&self, cited: &Path, doc: &Path) -> Result<&'a Path, String> {
        let mut relative = PathBuf::new();
        let joined = doc.with_file_name("").join(cited);
        for part in joined.components().filter(|part| *part != Component::CurDir) {
            if part != Component::ParentDir || !relative.pop() {
                relative.push(part);
            }
        }
        let cited = cited.strip_prefix(".").unwrap_or(cited);
        let named =
            self.by_name.get(cited.file_name().unwrap_or_default()).map_or(&[][..], Vec::as_slice);
        let exact = [cited, &relative]
            .into_iter()
            .find_map(|path| named.iter().find(|file| **file == path));
        let mut by_suffix = named.iter().filter(|file| file.ends_with(cited));
        match (exact, by_suffix.next(), by_suffix.next()) {
            (Some(file), ..) | (None, Some(file), None) => Ok(file),
            (None, Some(one), Some(other)) => {
                Err(format!("could be {} or {}", one.display(), other.display()))
            }
            (None, None, _) => Err("is not in the tree".to_owned()),
        }
    }

    /// Describes the problem if the lines `first..=last` do not exist or contain none of `symbols`.
    fn find_problem(
        &mut self,
        file: &'a Path,
        [first, last]: [usize; 2],
        symbols: &[&str],
    ) -> Result<Option<String>, Error> {
        let lines = match self.lines.entry(file) {
            Entry::Occupied(lines) => lines.into_mut(),
            Entry::Vacant(slot) => {
                slot.insert(self.tree.text(file)?.lines().map(str::to_owned).collect())
            }
        };
        let Some(cited) =
            first.checked_sub(1).filter(|_| first <= last).and_then(|start| lines.get(start..last))
        else {
            return Ok(Some(format!(
                "is outside the file, which has {}",
                pluralize(lines.len(), "line")
            )));
        };
        let has_symbol = |line: &String| contains_word(line, symbols);
        if symbols.is_empty() || cited.iter().any(has_symbol) {
            return Ok(None);
        }
        let nearest = (1_usize..)
            .zip(&*lines)
            .filter(|(_, line)| has_symbol(line))
            .min_by_key(|(number, _)| number.abs_diff(first));
        let hint = nearest.map_or(String::new(), |(number, _)| format!(", but line {number} does"));
        Ok(Some(format!("does not contain {}{hint}", symbols.join(" or "))))
    }

    /// Whether a valid citation is supported only by symbols that are common in the cited file.
    fn is_weak(&self, file: &Path, [first, last]: [usize; 2], symbols: &[&str]) -> bool {
        let lines = self.lines.get(file).map_or(&[][..], Vec::as_slice);
        let cited = lines.get(first.saturating_sub(1)..last).unwrap_or_default();
        let count = |lines: &[String], symbol| {
            lines.iter().filter(|line| contains_word(line, &[symbol])).count()
        };
        let is_anchor =
            |&symbol| count(cited, symbol) > 0 && count(lines, symbol) <= MAX_ANCHOR_LINES;
        !symbols.is_empty() && !symbols.iter().any(is_anchor)
    }

    /// The symbols that `sentence` names, each with its byte offset.
    fn symbols<'s>(&self, sentence: &'s str) -> Vec<(usize, &'s str)> {
        let mentions =
            MENTION.captures_iter(sentence).filter_map(|found| found.get(1).or(found.get(2)));
        mentions
            .filter(|mention| !self.looks_like_file(mention.as_str().as_ref()))
            .filter_map(|mention| {
                Some((mention.start(), SYMBOL.captures(mention.as_str())?.get(1)?.as_str()))
            })
            .filter(|(_, symbol)| !KEYWORDS.split(' ').any(|keyword| keyword == *symbol))
            .collect()
    }
}

/// Whether `line` contains one of `symbols` as a whole word.
fn contains_word(line: &str, symbols: &[&str]) -> bool {
    line.split(|character: char| !character.is_alphanumeric() && character != '_')
        .any(|word| symbols.contains(&word))
}

/// The first and last line of each part of a list such as `3,7-9`.
fn ranges(list: &str) -> impl Iterator<Item = [usize; 2]> {
    list.split(',').map(|part| {
        let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
        [first, last].map(|digits| digits.trim_start_matches('L').parse().unwrap_or(usize::MAX))
    })
}

impl BuiltinGate for CitationsGate {
    fn scan(&self, tree: &RepoTree, _: &mut ShellRunner) -> Result<BuiltinGateFindings, Error> {
        let (mut scan, mut index) = (BuiltinGateFindings::default(), FileIndex::new(tree));
        let (mut checked, mut unnamed, mut ignored, mut weak) = (0, 0, 0, Vec::new());
        for doc in tree.select(&self.docs)? {
            let (prose, code) = split_code_blocks(&tree.text(doc)?);
            let is_citation = |found: &regex::Captures<'_>, index: &FileIndex<'_>| {
                found.get(1).is_some_and(|path| index.looks_like_file(path.as_str().as_ref()))
            };
            ignored +=
                CITATION.captures_iter(&code).filter(|found| is_citation(found, &index)).count();
            for sentence in sentences(&prose) {
                let citations: Vec<_> = CITATION
                    .captures_iter(sentence.text)
                    .filter(|found| is_citation(found, &index))
                    .collect();
                let named =
                    if citations.is_empty() { Vec::new() } else { index.symbols(sentence.text) };
                for (position, found) in citations.iter().enumerate() {
                    let cited: &Path = found[1].as_ref();
                    if self.foreign.matches(cited) {
                        ignored += 1;
                        continue;
                    }
                    // If there are as many symbols as citations, pair them in order.
                    let candidates = if named.len() == citations.len() {
                        &named[position..=position]
                    } else {
                        &named[..]
                    };
                    let symbols: Vec<&str> = candidates.iter().map(|&(_, symbol)| symbol).collect();
                    let file = index.resolve(cited, doc);
                    let problem = match file.clone() {
                        Ok(file) => ranges(&found[2])
                            .find_map(|lines| index.find_problem(file, lines, &symbols).transpose())
                            .transpose()?,
                        Err(problem) => Some(problem),
                    };
                    let line = sentence.line(found.get(0).map_or(0, |whole| whole.start()));
                    if let (Ok(file), None) = (file, &problem)
                        && ranges(&found[2]).any(|lines| index.is_weak(file, lines, &symbols))
                    {
                        weak.push(format!("{}:{line}", doc.display()));
                    }
                    if let Some(problem) = problem {
                        scan.problems.insert(format!(
                            "{}:{line}: {} {problem}",
                            doc.display(),
                            &found[0]
                        ));
                    }
                    checked += 1;
                    unnamed += usize::from(symbols.is_empty());
                }
            }
        }
        scan.count_checked(checked, "citation")?;
        scan.note_count(unnamed, "of them naming no symbol");
        scan.note_items(&weak, "of them weak, because their symbol is common in the cited file");
        scan.note_count(ignored, "more skipped as foreign or in code blocks");
        Ok(scan)
    }

    fn planted_faults(&self, tree: &RepoTree) -> Result<Vec<PlantedFault>, Error> {
        let (doc, cited) = (first_match(tree, &self.docs)?, format!("{PLANTED}/cited.txt"));
        let tree = tree.with_file(cited.as_ref(), format!("other\n{PLANTED}\n"));
        let faults = [
            ("a citation of a missing file", format!("See {PLANTED}/gone.txt:1")),
            ("a citation past a file's end", format!("See {cited}:3")),
            ("a citation that is off by one line", format!("`{PLANTED}` is at\n{cited}:1")),
        ];
        faults.into_iter().map(|(fault, line)| Ok((fault, tree.with_line(doc, &line)?))).collect()
    }
}
