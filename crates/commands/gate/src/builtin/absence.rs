//! The `absence` gate: a symbol that a document calls "not implemented" must not be defined in the
//! sources.

use std::collections::HashMap;
use std::sync::LazyLock;

use brownout_report::{LazyRegex, compile_regex};
use regex::Regex;
use serde::Deserialize;

use super::prose::{sentences, split_code_blocks, without_comments};
use super::{BuiltinGate, BuiltinGateFindings, PLANTED, PlantedFault, first_match};
use crate::Error;
use crate::matchers::{PathGlobs, StringOrFullForm};
use crate::shell::ShellRunner;
use crate::text::line_at;
use crate::tree::RepoTree;

/// Matches phrases such as "is not implemented". Only the present tense counts, because a statement
/// about the past cannot go stale.
const DENIAL: &str = concat!(
    r"\b(?:(?:is|are)(?:\s+(?:still|currently))?(?:\s+[*_]*not[*_]*|n't)(?:\s+(?:yet|currently))?\s+[*_]*(?:implemented|carried|written|defined)",
    r"|(?:is|are|remains?)(?:\s+(?:still|currently))?\s+[*_]*un(?:implemented|written))\b",
    // After one of these words, the phrase is about data or a condition, as in "is not written to
    // disk".
    r"(?<elsewhere>\s+(?:to|until|unless|when|before|after|back|out|over|for|on|by|as|with)\b)?",
);
/// Matches a symbol in prose: a code span, a call such as `open()`, or a member such as `->open`.
const NAME: &str = r"`[^`\n]+`|(?:->)?\w+\(\)|->\w+";

static ANY_DENIAL: LazyRegex = LazyRegex::new(DENIAL);
static NAMES: LazyRegex = LazyRegex::new(NAME);
static CLAIM: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(&format!(
        r"((?:(?:{NAME})(?:,\s+|,?\s+and\s+))*(?:{NAME}))\s+(?:(?:function|method|type|macro|call)s?\s+)?{DENIAL}"
    ))
});
static SYMBOL: LazyRegex =
    LazyRegex::new(r"\A`?(->)?(?:(\w+)(?:::|\.))*([A-Za-z_]\w*)(?:\(.*\))?`?\z");
static DEFINITION: LazyRegex = LazyRegex::new(concat!(
    r"\b(?:fn|def|function|fun|func(?: \([^)]*\))?|class|trait|interface|macro_rules!)[ \t]+(?<name>\w+)",
    r"|\b(?:struct|enum|union|type)[ \t]+(?<type>\w+)(?:\s*[{<(=]|[ \t]+(?:struct|interface)\b)",
    r"|^[ \t]*pub(?:\([^)]*\))? struct (?<unit>\w+);|^[ \t]*#[ \t]*define[ \t]+(?<macro>\w+)",
    r"|^[ \t]*\.(?<member>\w+)\s*=",
    // A function in a C-like language or in the shell: a name, its parameters, and a body.
    r"|^[ \t]*(?<before>(?:[\w:<>\[\],]+[ \t*&]+)*)(?:\w+::)*(?<call>\w+)[ \t]*\((?:[^(){};]|\([^(){};]*\))*\)[\w\s,]*\{",
));
/// The groups of [`DEFINITION`] that capture the defined name.
const NAME_GROUPS: [&str; 6] = ["name", "type", "unit", "macro", "member", "call"];
/// Words that show that a match of [`DEFINITION`] is a statement.
const STATEMENT_WORDS: [&str; 7] = ["if", "while", "match", "for", "switch", "return", "else"];

/// The built-in gate that fails when a document calls a symbol unimplemented but the sources define
/// it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct UnimplementedClaimGate {
    docs: StringOrFullForm<PathGlobs>,
    sources: StringOrFullForm<PathGlobs>,
}

/// A document's statement that some symbol is not implemented.
struct NotImplementedClaim {
    location: String,
    /// The type or module that qualifies the symbol, as `Store` does in `Store::compact`.
    owner: Option<String>,
    /// Whether the symbol is a member of a table of operations, written as `->name`.
    is_member: bool,
}

impl UnimplementedClaimGate {
    fn claims(
        &self,
        tree: &RepoTree,
        scan: &mut BuiltinGateFindings,
    ) -> Result<HashMap<String, Vec<NotImplementedClaim>>, Error> {
        let mut claims: HashMap<String, Vec<NotImplementedClaim>> = HashMap::new();
        let mut unnamed = 0;
        for doc in tree.select(&self.docs)? {
            let (prose, _) = split_code_blocks(&tree.text(doc)?);
            for sentence in sentences(&prose) {
                unnamed += ANY_DENIAL.find_iter(sentence.text).count();
                for found in CLAIM.captures_iter(sentence.text) {
                    let (Some(names), None) = (found.get(1), found.name("elsewhere")) else {
                        continue;
                    };
                    let symbols: Vec<_> = NAMES
                        .find_iter(names.as_str())
                        .filter_map(|name| SYMBOL.captures(name.as_str()))
                        .collect();
                    unnamed = unnamed.saturating_sub(usize::from(!symbols.is_empty()));
                    for symbol in symbols {
                        let location =
                            format!("{}:{}", doc.display(), sentence.line(names.start()));
                        let owner = symbol.get(2).map(|owner| owner.as_str().to_owned());
                        let is_member = symbol.get(1).is_some();
                        let claim = NotImplementedClaim { location, owner, is_member };
                        claims.entry(symbol[3].to_owned()).or_default().push(claim);
                    }
                }
            }
        }
        scan.count_checked(claims.values().map(Vec::len).sum(), "claim")?;
        scan.note_count(unnamed, "more skipped because they name no symbol or have a condition");
        Ok(claims)
    }
}

impl BuiltinGate for UnimplementedClaimGate {
    fn scan(&self, tree: &RepoTree, _: &mut ShellRunner) -> Result<BuiltinGateFindings, Error> {
        let mut scan = BuiltinGateFindings::default();
        let (claims, sources) = (self.claims(tree, &mut scan)?, tree.select(&self.sources)?);
        scan.count_checked(sources.len(), "source file")?;
        for source in sources {
            let text = tree.text(source)?;
            if !claims.keys().any(|name| text.contains(name)) {
                continue;
            }
            let code = without_comments(source, &text);
            for found in DEFINITION.captures_iter(&code) {
                let before = found.name("before").map_or("", |before| before.as_str());
                let is_statement =
                    before.split_whitespace().any(|word| STATEMENT_WORDS.contains(&word));
                let name = NAME_GROUPS.iter().find_map(|group| found.name(group));
                let Some(name) = name.filter(|_| !is_statement) else { continue };
                let is_owned = |owner: &String| {
                    code.contains(owner) || source.to_string_lossy().contains(owner)
                };
                let applies = |claim: &&NotImplementedClaim| {
                    claim.is_member == found.name("member").is_some()
                        && claim.owner.iter().all(is_owned)
                };
                for claim in claims.get(name.as_str()).into_iter().flatten().filter(applies) {
                    let definition =
                        format!("{}:{}", source.display(), line_at(&code, name.start()));
                    let (location, name) = (&claim.location, name.as_str());
                    scan.problems.insert(format!(
                        "{location} says that {name} is not there, and {definition} defines it"
                    ));
                }
            }
        }
        Ok(scan)
    }

    fn planted_faults(&self, tree: &RepoTree) -> Result<Vec<PlantedFault>, Error> {
        let (doc, source) = (first_match(tree, &self.docs)?, first_match(tree, &self.sources)?);
        let plant = |claim: &str, code: &str| tree.with_line(doc, claim)?.with_line(source, code);
        let function = plant(
            &format!("`{PLANTED}()` is not\nimplemented."),
            &format!("int\n{PLANTED}(void)\n{{}}"),
        )?;
        let member = plant(&format!("->{PLANTED} is not written."), &format!(".{PLANTED} = 0,"))?;
        Ok(vec![
            ("a claim that an existing function is not implemented", function),
            ("a claim that an initialised member is not written", member),
        ])
    }
}
