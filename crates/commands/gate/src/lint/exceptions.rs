//! Comments that excuse a finding: `// brownout: allow(RULE) REASON`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use proc_macro2::{TokenStream, TokenTree};
use regex::Regex;

use super::finding::{Fault, Lines, Rule};
use crate::matchers::compile;

static COMMENT: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?i-u)//[ \t]*brownout(?:-lint)?:[ \t]*allow\b"));
static PARTS: LazyLock<Regex> = LazyLock::new(|| compile(r"\A\s*\(([^)]*)\)\W*(.*)"));

pub(super) fn are_in(text: &str) -> bool {
    COMMENT.is_match(text)
}

/// Where the strings and the doc comments are. What looks like an exception in one is none.
pub(super) fn literals(tokens: &TokenStream) -> Vec<Range<usize>> {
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

/// The rules that the words after `allow` name.
fn rules(words: &str) -> Result<Vec<Rule>, String> {
    let parts = PARTS.captures(words).ok_or("this exception names no rule")?;
    let rule = |name: &str| {
        let known = Rule::OF_CODE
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

/// Removes the faults that exceptions cover, and says how many. Adds one for each exception that is wrong or unused.
pub(super) fn apply(
    lines: &Lines<'_>,
    mut unread: Vec<Range<usize>>,
    faults: &mut Vec<Fault>,
) -> usize {
    let fault = |rule: Rule, at: Range<usize>, message: String, help: String| Fault {
        rule,
        statement: at.start,
        at,
        function: "comment".to_owned(),
        message,
        help,
        fix: None,
    };
    let line = |number: usize| lines.range(number).map(|range| lines.text[range].trim());
    unread.sort_by_key(|range| range.start);
    let (mut unread, mut reach, mut flaws) = (unread.into_iter().peekable(), 0, Vec::new());
    // By the line that each covers: its rule, where it is, and whether it was used.
    let mut exceptions: BTreeMap<usize, Vec<(Rule, Range<usize>, bool)>> = BTreeMap::new();
    let mut covered = 0;
    for found in COMMENT.find_iter(lines.text) {
        while let Some(range) = unread.next_if(|range| range.start <= found.start()) {
            reach = reach.max(range.end);
        }
        if found.start() < reach {
            continue;
        }
        let words = lines.text[found.end()..].lines().next().unwrap_or_default();
        let at = found.start()..found.end() + words.len();
        // One on a line of its own is about the next line of code.
        covered = covered.max(lines.number(at.start));
        while line(covered).is_some_and(|line| line.starts_with("//")) {
            covered += 1;
        }
        match rules(words) {
            Ok(rules) => exceptions
                .entry(covered)
                .or_default()
                .extend(rules.into_iter().map(|rule| (rule, at.clone(), false))),
            Err(why) => {
                let help = format!(
                    "write `// brownout: allow(RULE) REASON`, where RULE is one of {}",
                    Rule::OF_CODE.map(Rule::name).join(", ")
                );
                flaws.push(fault(Rule::BadException, at, why, help));
            }
        }
    }
    let before = faults.len();
    faults.retain(|fault| {
        let (own, last) = (lines.number(fault.at.start), lines.number(fault.at.end));
        let first = lines.number(fault.statement).min(own);
        // One that is further up the statement covers a single finding.
        let near = exceptions
            .range_mut(first..=last)
            .rev()
            .flat_map(|(&line, all)| all.iter_mut().map(move |one| (line, one)));
        let mut fitting = near.filter(|(line, (rule, _, is_used))| {
            *rule == fault.rule && (*line >= own || !*is_used)
        });
        fitting.next().map(|(_, exception)| exception.2 = true).is_none()
    });
    let excused = before - faults.len();
    let unused = exceptions.into_values().flatten().filter(|(.., is_used)| !is_used);
    faults.extend(unused.map(|(rule, at, _)| {
        fault(
            Rule::UnusedException,
            at,
            format!("this exception for {} is not used", rule.name()),
            "remove it".to_owned(),
        )
    }));
    faults.extend(flaws);
    excused
}
