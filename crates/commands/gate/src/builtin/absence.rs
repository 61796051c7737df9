//! What a document says is not implemented is not defined in the source.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use super::prose::{lines_in, sentences, without_comments, without_fences};
use super::{Builtin, PLANTED, Plant, Survey, first};
use crate::Error;
use crate::matchers::{Globs, Short, compile};
use crate::shell::Shell;
use crate::tree::Tree;

/// Only the present tense: what was true at some commit cannot go stale.
const DENIAL: &str = concat!(
    r"\b(?:(?:is|are)(?:\s+(?:still|currently))?(?:\s+[*_]*not[*_]*|n't)(?:\s+(?:yet|currently))?\s+[*_]*(?:implemented|carried|written|defined)",
    r"|(?:is|are|remains?)(?:\s+(?:still|currently))?\s+[*_]*un(?:implemented|written))\b",
    // With one of these it is about data or a place, as in "is not written to disk".
    r"(?<elsewhere>\s+(?:to|until|unless|when|before|after|back|out|over|for|on|by|as|with)\b)?",
);
/// A span of code, a call or a member.
const NAME: &str = r"`[^`\n]+`|(?:->)?\w+\(\)|->\w+";

static UNNAMED: LazyLock<Regex> = LazyLock::new(|| compile(DENIAL));
static NAMES: LazyLock<Regex> = LazyLock::new(|| compile(NAME));
static CLAIM: LazyLock<Regex> = LazyLock::new(|| {
    compile(&format!(
        r"((?:(?:{NAME})(?:,\s+|,?\s+and\s+))*(?:{NAME}))\s+(?:(?:function|method|type|macro|call)s?\s+)?{DENIAL}"
    ))
});
static SYMBOL: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\A`?(->)?(?:(\w+)(?:::|\.))*([A-Za-z_]\w*)(?:\(.*\))?`?\z"));
static DEFINITION: LazyLock<Regex> = LazyLock::new(|| {
    compile(concat!(
        r"\b(?:fn|def|function|fun|func(?: \([^)]*\))?|class|trait|interface|macro_rules!)[ \t]+(?<name>\w+)",
        r"|\b(?:struct|enum|union|type)[ \t]+(?<type>\w+)(?:\s*[{<(=]|[ \t]+(?:struct|interface)\b)",
        r"|^[ \t]*pub(?:\([^)]*\))? struct (?<unit>\w+);|^[ \t]*#[ \t]*define[ \t]+(?<macro>\w+)",
        r"|^[ \t]*\.(?<member>\w+)\s*=",
        // C and its kin, and the shell: a name, its parameters, and a body.
        r"|^[ \t]*(?<before>(?:[\w:<>\[\],]+[ \t*&]+)*)(?:\w+::)*(?<call>\w+)[ \t]*\((?:[^(){};]|\([^(){};]*\))*\)[\w\s,]*\{",
    ))
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Absence {
    docs: Short<Globs>,
    sources: Short<Globs>,
}

/// A name that a document says is not there.
struct Claim {
    place: String,
    /// The type or the module that it would be in.
    owner: Option<String>,
    /// Whether it is a member of a table of operations.
    is_member: bool,
}

impl Absence {
    fn claims(
        &self,
        tree: &Tree,
        survey: &mut Survey,
    ) -> Result<HashMap<String, Vec<Claim>>, Error> {
        let (mut claims, mut unnamed): (HashMap<String, Vec<Claim>>, usize) = Default::default();
        for doc in tree.select(&self.docs)? {
            let (prose, _) = without_fences(&tree.text(doc)?);
            for sentence in sentences(&prose) {
                unnamed += UNNAMED.find_iter(sentence.text).count();
                for names in CLAIM
                    .captures_iter(sentence.text)
                    .filter_map(|found| found.get(1).filter(|_| found.name("elsewhere").is_none()))
                {
                    let symbols: Vec<_> = NAMES
                        .find_iter(names.as_str())
                        .filter_map(|name| SYMBOL.captures(name.as_str()))
                        .collect();
                    unnamed = unnamed.saturating_sub(usize::from(!symbols.is_empty()));
                    for symbol in symbols {
                        let place = format!("{}:{}", doc.display(), sentence.line(names.start()));
                        let owner = symbol.get(2).map(|owner| owner.as_str().to_owned());
                        claims.entry(symbol[3].to_owned()).or_default().push(Claim {
                            place,
                            owner,
                            is_member: symbol.get(1).is_some(),
                        });
                    }
                }
            }
        }
        survey.population(claims.values().map(Vec::len).sum(), "claim")?;
        survey.aside(unnamed, "more left alone as they name no symbol or have a condition");
        Ok(claims)
    }
}

impl Builtin for Absence {
    fn survey(&self, tree: &Tree, _: &mut Shell) -> Result<Survey, Error> {
        let mut survey = Survey::default();
        let (claims, sources) = (self.claims(tree, &mut survey)?, tree.select(&self.sources)?);
        survey.population(sources.len(), "source file")?;
        for source in sources {
            let text = tree.text(source)?;
            if !claims.keys().any(|name| text.contains(name)) {
                continue;
            }
            let code = without_comments(source, &text);
            for found in DEFINITION.captures_iter(&code) {
                let is_statement = |word: &str| {
                    ["if", "while", "match", "for", "switch", "return", "else"].contains(&word)
                };
                let before = found.name("before").map_or("", |before| before.as_str());
                let name = ["name", "type", "unit", "macro", "member", "call"]
                    .iter()
                    .find_map(|group| found.name(group));
                let Some(name) = name.filter(|_| !before.split_whitespace().any(is_statement))
                else {
                    continue;
                };
                let is_owned = |owner: &String| {
                    code.contains(owner) || source.to_string_lossy().contains(owner)
                };
                let is_about = |claim: &&Claim| {
                    claim.is_member == found.name("member").is_some()
                        && claim.owner.iter().all(is_owned)
                };
                for claim in claims.get(name.as_str()).into_iter().flatten().filter(is_about) {
                    let line = 1 + lines_in(&code[..name.start()]);
                    survey.problems.insert(format!(
                        "{} says that {} is not there, and {}:{line} defines it",
                        claim.place,
                        name.as_str(),
                        source.display()
                    ));
                }
            }
        }
        Ok(survey)
    }

    fn plants(&self, tree: &Tree) -> Result<Vec<Plant>, Error> {
        let (doc, source) = (first(tree, &self.docs)?, first(tree, &self.sources)?);
        let faults = [
            (
                "a denial of a function that is defined",
                format!("`{PLANTED}()` is not\nimplemented."),
                format!("int\n{PLANTED}(void)\n{{}}"),
            ),
            (
                "a denial of a member that is set",
                format!("->{PLANTED} is not written."),
                format!(".{PLANTED} = 0,"),
            ),
        ];
        faults
            .into_iter()
            .map(|(fault, claim, code)| {
                Ok((fault, tree.with_line(doc, &claim)?.with_line(source, &code)?))
            })
            .collect()
    }
}
