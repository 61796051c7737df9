//! Each `file:line` in the documents resolves, and holds the symbol that its sentence names.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use super::prose::{sentences, without_fences};
use super::{Builtin, PLANTED, Plant, Survey, first};
use crate::matchers::{Globs, Short, compile};
use crate::shell::Shell;
use crate::tree::Tree;
use crate::{Error, counted};

/// A URL comes first, so that its port is not taken for a line.
static CITATION: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"\w+://\S+|([\w./+-]*\w)(?::|#L)((?:[0-9]+(?:[-–]L?[0-9]+)?,)*[0-9]+(?:[-–]L?[0-9]+)?)\b",
    )
});
/// A span of code, or a bare word that is a call or has an underscore.
static MENTION: LazyLock<Regex> = LazyLock::new(|| {
    compile(r"`([^`]+)`|(?:^|[\s|(])(\w+\(\)|[[:alpha:]]\w*_[[:alpha:]]\w*)(?:[\s|),;:]|\.\s|\.?$)")
});
static SYMBOL: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"\A(?:(?:pub|async|unsafe|const|static|fn|def|func|struct|enum|trait|class|type|int|void|#define) )*(?:\w*(?:::|->|\.))*([A-Za-z_]\w*)!?(?:(?:::)?<.*>)?(?:\(.*\))?\z",
    )
});

/// Words that are on so many lines of any source that to find one shows nothing.
const KEYWORDS: &str = "bool char const def else enum false fn for if int let long mut None NULL null pub return \
                        self Self static struct true unsigned void while";

/// A symbol that is on more lines of a file than this says little about which line is meant.
const MAX_ANCHOR_LINES: usize = 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Citations {
    docs: Short<Globs>,
    /// Cited paths that are in some other tree.
    #[serde(default)]
    foreign: Short<Globs>,
}

/// The tree's files, as a citation may name them.
struct Index<'a> {
    tree: &'a Tree,
    by_name: HashMap<&'a OsStr, Vec<&'a Path>>,
    extensions: HashSet<&'a OsStr>,
    lines: HashMap<&'a Path, Vec<String>>,
}

impl<'a> Index<'a> {
    fn new(tree: &'a Tree) -> Self {
        let mut by_name: HashMap<&OsStr, Vec<&Path>> = HashMap::new();
        tree.files().for_each(|path| {
            by_name.entry(path.file_name().unwrap_or_default()).or_default().push(path)
        });
        Self {
            tree,
            by_name,
            extensions: tree.files().filter_map(Path::extension).collect(),
            lines: HashMap::new(),
        }
    }

    /// Whether it looks like one of the tree's files, as a time or a host does not.
    fn is_like_file(&self, cited: &Path) -> bool {
        let is_word = |end: &OsStr| end.to_string_lossy().starts_with(char::is_alphabetic);
        cited.extension().is_some_and(|end| {
            is_word(end) && (self.extensions.contains(end) || cited.iter().count() > 1)
        }) || cited.file_name().is_some_and(|name| self.by_name.contains_key(name))
    }

    fn resolve(&self, cited: &Path, doc: &Path) -> Result<&'a Path, String> {
        let mut beside = PathBuf::new();
        for part in doc
            .with_file_name("")
            .join(cited)
            .components()
            .filter(|part| *part != Component::CurDir)
        {
            if part != Component::ParentDir || !beside.pop() {
                beside.push(part);
            }
        }
        let cited = cited.strip_prefix(".").unwrap_or(cited);
        let named =
            self.by_name.get(cited.file_name().unwrap_or_default()).map_or(&[][..], Vec::as_slice);
        let exact =
            [cited, &beside].into_iter().find_map(|path| named.iter().find(|file| **file == path));
        let mut ending = named.iter().filter(|file| file.ends_with(cited));
        match (exact, ending.next(), ending.next()) {
            (Some(file), ..) | (None, Some(file), None) => Ok(file),
            (None, Some(one), Some(other)) => {
                Err(format!("could be {} or {}", one.display(), other.display()))
            }
            (None, None, _) => Err("is not in the tree".to_owned()),
        }
    }

    /// What is wrong with a citation of the lines `first..=last` for any of `symbols`.
    fn flaw(
        &mut self,
        file: &'a Path,
        [first, last]: [usize; 2],
        symbols: &[&str],
    ) -> Result<Option<String>, Error> {
        let lines = match self.lines.entry(file) {
            Entry::Occupied(lines) => lines.into_mut(),
            Entry::Vacant(place) => {
                place.insert(self.tree.text(file)?.lines().map(str::to_owned).collect())
            }
        };
        let Some(cited) =
            first.checked_sub(1).filter(|_| first <= last).and_then(|start| lines.get(start..last))
        else {
            return Ok(Some(format!("is not among the file's {}", counted(lines.len(), "line"))));
        };
        let holds = |line: &String| has_any(line, symbols);
        if symbols.is_empty() || cited.iter().any(holds) {
            return Ok(None);
        }
        let nearest = (1_usize..)
            .zip(&*lines)
            .filter(|(_, line)| holds(line))
            .min_by_key(|(number, _)| number.abs_diff(first));
        let hint = nearest.map_or(String::new(), |(number, _)| format!(", as line {number} does"));
        Ok(Some(format!("does not hold {}{hint}", symbols.join(" or "))))
    }

    /// Whether a citation that has no flaw rests only on symbols that are common in its file.
    fn is_weak(&self, file: &Path, [first, last]: [usize; 2], symbols: &[&str]) -> bool {
        let lines = self.lines.get(file).map_or(&[][..], Vec::as_slice);
        let cited = lines.get(first.saturating_sub(1)..last).unwrap_or_default();
        let count =
            |lines: &[String], symbol| lines.iter().filter(|line| has_any(line, &[symbol])).count();
        let is_anchor =
            |&symbol| count(cited, symbol) > 0 && count(lines, symbol) <= MAX_ANCHOR_LINES;
        !symbols.is_empty() && !symbols.iter().any(is_anchor)
    }

    /// The symbols that `sentence` names, with where they are.
    fn symbols<'s>(&self, sentence: &'s str) -> Vec<(usize, &'s str)> {
        let mentions =
            MENTION.captures_iter(sentence).filter_map(|found| found.get(1).or(found.get(2)));
        mentions
            .filter(|mention| !self.is_like_file(mention.as_str().as_ref()))
            .filter_map(|mention| {
                Some((mention.start(), SYMBOL.captures(mention.as_str())?.get(1)?.as_str()))
            })
            .filter(|(_, symbol)| !KEYWORDS.split(' ').any(|keyword| keyword == *symbol))
            .collect()
    }
}

/// Whether `line` has one of `symbols` as a whole word.
fn has_any(line: &str, symbols: &[&str]) -> bool {
    line.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .any(|word| symbols.contains(&word))
}

/// The first and last line of each part of a list such as `3,7-9`.
fn ranges(list: &str) -> impl Iterator<Item = [usize; 2]> {
    list.split(',').map(|part| {
        let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
        [first, last].map(|digits| digits.trim_start_matches('L').parse().unwrap_or(usize::MAX))
    })
}

impl Builtin for Citations {
    fn survey(&self, tree: &Tree, _: &mut Shell) -> Result<Survey, Error> {
        let (mut survey, mut index) = (Survey::default(), Index::new(tree));
        let (mut checked, mut unnamed, mut ignored, mut weak) = (0, 0, 0, Vec::new());
        for doc in tree.select(&self.docs)? {
            let (prose, code) = without_fences(&tree.text(doc)?);
            let is_citation = |found: &regex::Captures<'_>, index: &Index<'_>| {
                found.get(1).is_some_and(|path| index.is_like_file(path.as_str().as_ref()))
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
                for (place, found) in citations.iter().enumerate() {
                    let cited: &Path = found[1].as_ref();
                    if self.foreign.has(cited) {
                        ignored += 1;
                        continue;
                    }
                    // With one symbol for each citation, they go together in order.
                    let own = if named.len() == citations.len() {
                        &named[place..=place]
                    } else {
                        &named[..]
                    };
                    let symbols: Vec<&str> = own.iter().map(|&(_, symbol)| symbol).collect();
                    let file = index.resolve(cited, doc);
                    let flaw = match file.clone() {
                        Ok(file) => ranges(&found[2])
                            .find_map(|lines| index.flaw(file, lines, &symbols).transpose())
                            .transpose()?,
                        Err(flaw) => Some(flaw),
                    };
                    let line = sentence.line(found.get(0).map_or(0, |whole| whole.start()));
                    if let (Ok(file), None) = (file, &flaw)
                        && ranges(&found[2]).any(|lines| index.is_weak(file, lines, &symbols))
                    {
                        weak.push(format!("{}:{line}", doc.display()));
                    }
                    survey.problems.extend(
                        flaw.map(|flaw| format!("{}:{line}: {} {flaw}", doc.display(), &found[0])),
                    );
                    (checked, unnamed) = (checked + 1, unnamed + usize::from(symbols.is_empty()));
                }
            }
        }
        survey.population(checked, "citation")?;
        survey.aside(unnamed, "of them naming no symbol");
        survey.name(&weak, "of them weak, resting on a symbol that is common in its file");
        survey.aside(ignored, "more left alone as foreign or in blocks of code");
        Ok(survey)
    }

    fn plants(&self, tree: &Tree) -> Result<Vec<Plant>, Error> {
        let (doc, cited) = (first(tree, &self.docs)?, format!("{PLANTED}/cited.txt"));
        let tree = tree.with(cited.as_ref(), format!("other\n{PLANTED}\n"));
        let faults = [
            ("a citation of a missing file", format!("See {PLANTED}/gone.txt:1")),
            ("a citation past a file's end", format!("See {cited}:3")),
            ("a citation that is a line off", format!("`{PLANTED}` is at\n{cited}:1")),
        ];
        faults.into_iter().map(|(fault, line)| Ok((fault, tree.with_line(doc, &line)?))).collect()
    }
}
