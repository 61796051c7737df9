//! Applies the comments that suppress a lint finding: `// brownout: allow(RULE) REASON`.

use std::collections::BTreeMap;
use std::ops::Range;

use brownout_base::ensure;
use brownout_report::LazyRegex;
use proc_macro2::{TokenStream, TokenTree};

use super::finding::{FixAdvice, LineIndex, LintRule, RuleViolation};

static COMMENT: LazyRegex = LazyRegex::new(r"(?i-u)//[ \t]*brownout(?:-lint)?:[ \t]*allow\b");
static PARTS: LazyRegex = LazyRegex::new(r"\A\s*\(([^)]*)\)\W*(.*)");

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
    ensure!(!parts[2].trim().is_empty(), "this exception gives no reason");
    Ok(rules)
}

/// One rule that an exception comment names.
struct Exception {
    rule: LintRule,
    comment: Range<usize>,
    is_used: bool,
}

/// Removes the violations that exceptions cover, and returns how many were removed. Adds a
/// violation for each malformed or unused exception. Comments in the `ignored` ranges do not count.
pub(super) fn apply(
    lines: &LineIndex<'_>,
    mut ignored: Vec<Range<usize>>,
    violations: &mut Vec<RuleViolation>,
) -> usize {
    let violation = |rule, range: Range<usize>, message, help: &str| {
        let (function, help) = ("comment".to_owned(), FixAdvice::new(help));
        RuleViolation { rule, statement_start: range.start, range, function, message, help }
    };
    let line = |number: usize| lines.range(number).map(|range| lines.text[range].trim());
    ignored.sort_by_key(|range| range.start);
    let mut ignored = ignored.into_iter().peekable();
    let mut ignored_until = 0;
    let mut malformed = Vec::new();
    // The exceptions, by the line that they cover.
    let mut exceptions: BTreeMap<usize, Vec<Exception>> = BTreeMap::new();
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
            Ok(rules) => {
                let exception = |rule| Exception { rule, comment: range.clone(), is_used: false };
                exceptions.entry(covered).or_default().extend(rules.into_iter().map(exception));
            }
            Err(why) => {
                let help = format!(
                    "write `// brownout: allow(RULE) REASON`, where RULE is one of {}",
                    LintRule::CODE_RULES.map(LintRule::name).join(", ")
                );
                malformed.push(violation(LintRule::BadException, range, why, &help));
            }
        }
    }
    let before = violations.len();
    violations.retain(|violation| {
        let violation_line = lines.number(violation.range.start);
        let last = lines.number(violation.range.end);
        let first = lines.number(violation.statement_start).min(violation_line);
        // An exception on an earlier line of the statement covers only one finding.
        for (&line, on_line) in exceptions.range_mut(first..=last).rev() {
            for exception in on_line {
                if exception.rule == violation.rule
                    && (line >= violation_line || !exception.is_used)
                {
                    exception.is_used = true;
                    return false;
                }
            }
        }
        true
    });
    let suppressed = before - violations.len();
    for unused in exceptions.into_values().flatten().filter(|exception| !exception.is_used) {
        let message = format!("this exception for {} is not used", unused.rule.name());
        let help = "remove the comment";
        violations.push(violation(LintRule::UnusedException, unused.comment, message, help));
    }
    violations.extend(malformed);
    suppressed
}
