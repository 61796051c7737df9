//! Applies the comments that suppress a lint finding: `// brownout: allow(RULE) REASON`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use proc_macro2::{TokenStream, TokenTree};
use regex::Regex;

use super::finding::{LineIndex, LintFixAdvice, LintRule, RuleViolation};
use crate::matchers::compile_regex;

static COMMENT: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r"(?i-u)//[ \t]*brownout(?:-lint)?:[ \t]*allow\b"));
static PARTS: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"\A\s*\(([^)]*)\)\W*(.*)"));

pub(super) fn any_in(text: &str) -> bool {
    COMMENT.is_match(text)
}

/// The byte ranges of all literals and doc comments. Text inside them is never an exception.
pub(super) fn literal_ranges(tokens: &TokenStream) -> Vec<Range<usize>> {
    let (mut streams, mut found) = (vec![tokens.clone()], Vec::new());
    while let Some(stream) = streams.pop() {
        for token in stream {
            match token {
                TokenTree::Group(group) => streams.push(group.stream()),
                TokenTree::Literal(literal) => found.push(literal.span().byte_range()),
                TokenTree::Ident(_) | TokenTree::Punct(_) => {}
            }
        }
    }
    found
}

/// Parses the text after `allow` into the rules that it names. A reason must follow them.
fn parse_rules(text: &str) -> Result<Vec<LintRule>, String> {
    let parts = PARTS.captures(text).ok_or("this exception names no rule")?;
    let rule = |name: &str| {
        let known = LintRule::CODE_RULES
            .into_iter()
            .find(|rule| rule.name().eq_ignore_ascii_case(&name.trim().replace('_', "-")));
        known.ok_or_else(|| format!("there is no rule {:?}", name.trim()))
    };
    let rules = parts[1].split(',').map(rule).collect::<Result<_, _>>()?;
    if parts[2].trim().is_empty() {
        Err("this exception gives no reason".to_owned())
    } else {
        Ok(rules)
    }
}

/// Removes the violations that exceptions cover, and returns how many were removed. Adds a
/// violation for each malformed or unused exception. Comments in the `ignored` ranges do not count.
pub(super) fn apply(
    lines: &LineIndex<'_>,
    mut ignored: Vec<Range<usize>>,
    violations: &mut Vec<RuleViolation>,
) -> usize {
    let violation =
        |rule: LintRule, range: Range<usize>, message: String, help: String| RuleViolation {
            rule,
            statement_start: range.start,
            range,
            function: "comment".to_owned(),
            message,
            help: LintFixAdvice::new(help),
        };
    let line = |number: usize| lines.range(number).map(|range| lines.text[range].trim());
    ignored.sort_by_key(|range| range.start);
    let mut ignored = ignored.into_iter().peekable();
    let mut ignored_until = 0;
    let mut malformed = Vec::new();
    // Maps each covered line to its exceptions: the rule, the comment's range, and whether it was
    // used.
    let mut exceptions: BTreeMap<usize, Vec<(LintRule, Range<usize>, bool)>> = BTreeMap::new();
    let mut covered = 0;
    for found in COMMENT.find_iter(lines.text) {
        while let Some(range) = ignored.next_if(|range| range.start <= found.start()) {
            ignored_until = ignored_until.max(range.end);
        }
        if found.start() < ignored_until {
            continue;
        }
        let text = lines.text[found.end()..].lines().next().unwrap_or_default();
        let range = found.start()..found.end() + text.len();
        // An exception on a line of its own covers the next line of code.
        covered = covered.max(lines.number(range.start));
        while line(covered).is_some_and(|line| line.starts_with("//")) {
            covered += 1;
        }
        match parse_rules(text) {
            Ok(rules) => exceptions
                .entry(covered)
                .or_default()
                .extend(rules.into_iter().map(|rule| (rule, range.clone(), false))),
            Err(why) => {
                let help = format!(
                    "write `// brownout: allow(RULE) REASON`, where RULE is one of {}",
                    LintRule::CODE_RULES.map(LintRule::name).join(", ")
                );
                malformed.push(violation(LintRule::BadException, range, why, help));
            }
        }
    }
    let before = violations.len();
    violations.retain(|violation| {
        let violation_line = lines.number(violation.range.start);
        let last = lines.number(violation.range.end);
        let first = lines.number(violation.statement_start).min(violation_line);
        // An exception on an earlier line of the statement covers only one finding.
        let near = exceptions
            .range_mut(first..=last)
            .rev()
            .flat_map(|(&line, all)| all.iter_mut().map(move |one| (line, one)));
        let mut matching = near.filter(|(line, (rule, _, is_used))| {
            *rule == violation.rule && (*line >= violation_line || !*is_used)
        });
        let Some((_, (.., is_used))) = matching.next() else { return true };
        *is_used = true;
        false
    });
    let suppressed = before - violations.len();
    let unused = exceptions.into_values().flatten().filter(|(.., is_used)| !is_used);
    for (rule, range, _) in unused {
        let message = format!("this exception for {} is not used", rule.name());
        violations.push(violation(
            LintRule::UnusedException,
            range,
            message,
            "remove the comment".to_owned(),
        ));
    }
    violations.extend(malformed);
    suppressed
}
