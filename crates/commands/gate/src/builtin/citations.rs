//! The `citations` gate: each `file:line` in the documents must exist, and must contain the symbol
//! that its sentence names.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use brownout_base::pluralize;
use brownout_report::LazyRegex;
use regex::Captures;
use serde::Deserialize;

use super::prose::{sentences, split_code_blocks};
use super::{BuiltinGate, BuiltinGateFindings, PLANTED, PlantedFault, first_match};
use crate::Error;
use crate::matchers::{PathGlobs, StringOrFullForm};
use crate::shell::ShellRunner;
use crate::text::identifiers;
use crate::tree::RepoTree;

/// Matches a citation such as `io.c:3-5`. URLs are matched first, so that a port is not mistaken
/// for a line number.
static CITATION: LazyRegex = LazyRegex::new(
    r"\w+://\S+|([\w./+-]*\w)(?::|#L)((?:[0-9]+(?:[-–]L?[0-9]+)?,)*[0-9]+(?:[-–]L?[0-9]+)?)\b",
);
/// Matches a possible symbol in prose: a code span, or a bare word that ends in `()` or has an
/// underscore.
static MENTION: LazyRegex = LazyRegex::new(
    r"`([^`]+)`|(?:^|[\s|(])(\w+\(\)|[[:alpha:]]\w*_[[:alpha:]]\w*)(?:[\s|),;:]|\.\s|\.?$)",
);
static SYMBOL: LazyRegex = LazyRegex::new(
    r"\A(?:(?:pub|async|unsafe|const|static|fn|def|func|struct|enum|trait|class|type|int|void|#define) )*(?:\w*(?:::|->|\.))*([A-Za-z_]\w*)!?(?:(?:::)?<.*>)?(?:\(.*\))?\z",
);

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

    /// The citations in `text`. Group 1 of each is the path, and group 2 the list of lines.
    fn citations<'t>(&self, text: &'t str) -> Vec<Captures<'t>> {
        let names_file = |found: &Captures<'_>| {
            found.get(1).is_some_and(|path| self.looks_like_file(path.as_str().as_ref()))
        };
        CITATION.captures_iter(text).filter(names_file).collect()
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
        if first == 0 || first > last || last > lines.len() {
            let length = pluralize(lines.len(), "line");
            return Ok(Some(format!("is outside the file, which has {length}")));
        }
        let has_symbol = |line: &String| contains_word(line, symbols);
        if symbols.is_empty() || lines[first - 1..last].iter().any(has_symbol) {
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

    /// The symbols that `sentence` names, in order.
    fn symbols<'s>(&self, sentence: &'s str) -> Vec<&'s str> {
        let mentions =
            MENTION.captures_iter(sentence).filter_map(|found| found.get(1).or(found.get(2)));
        mentions
            .filter(|mention| !self.looks_like_file(mention.as_str().as_ref()))
            .filter_map(|mention| Some(SYMBOL.captures(mention.as_str())?.get(1)?.as_str()))
            .filter(|symbol| !KEYWORDS.split(' ').any(|keyword| keyword == *symbol))
            .collect()
    }
}

/// Whether `line` contains one of `symbols` as a whole word.
fn contains_word(line: &str, symbols: &[&str]) -> bool {
    identifiers(line).any(|word| symbols.contains(&word))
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
            ignored += index.citations(&code).len();
            for sentence in sentences(&prose) {
                let citations = index.citations(sentence.text);
                let named =
                    if citations.is_empty() { Vec::new() } else { index.symbols(sentence.text) };
                for (position, found) in citations.iter().enumerate() {
                    let cited: &Path = found[1].as_ref();
                    if self.foreign.matches(cited) {
                        ignored += 1;
                        continue;
                    }
                    // If there are as many symbols as citations, pair them in order.
                    let is_paired = named.len() == citations.len();
                    let symbols = if is_paired { &named[position..=position] } else { &named[..] };
                    let file = index.resolve(cited, doc);
                    let problem = match file.clone() {
                        Ok(file) => ranges(&found[2])
                            .find_map(|lines| index.find_problem(file, lines, symbols).transpose())
                            .transpose()?,
                        Err(problem) => Some(problem),
                    };
                    let line = sentence.line(found.get(0).map_or(0, |whole| whole.start()));
                    if let (Ok(file), None) = (file, &problem)
                        && ranges(&found[2]).any(|lines| index.is_weak(file, lines, symbols))
                    {
                        weak.push(format!("{}:{line}", doc.display()));
                    }
                    if let Some(problem) = problem {
                        scan.add_problem_at(doc, line, format!("{} {problem}", &found[0]));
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
