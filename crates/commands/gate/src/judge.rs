//! Whether what a gate's command did is a pass.

use serde::Deserialize;

use crate::baseline::Findings;
use crate::config::Gate;
use crate::matchers::Pattern;
use crate::shell::Said;
use crate::{Error, counted};

/// How many checks a command must say that it made.
#[derive(Deserialize)]
#[serde(try_from = "WrittenCount")]
pub(crate) struct Count {
    pattern: Pattern,
    least: u64,
    is_exact: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct WrittenCount {
    pattern: String,
    sample: String,
    at_least: Option<u64>,
    exactly: Option<u64>,
}

impl TryFrom<WrittenCount> for Count {
    type Error = String;
    fn try_from(written: WrittenCount) -> Result<Self, String> {
        let least = match (written.at_least, written.exactly) {
            (Some(_), Some(_)) => {
                return Err("give a count at-least or exactly, and not both".to_owned());
            }
            (least, exact) => least.or(exact).unwrap_or(1),
        };
        let pattern = Pattern::new(&written.pattern, written.sample)?;
        let count = Self { pattern, least, is_exact: written.exactly.is_some() };
        match (least, count.of(&count.pattern.sample)) {
            (0, _) => Err("a gate that makes no checks proves nothing. Count 1 or more".to_owned()),
            (_, 0) => Err("the sample counts no checks. The pattern's first group must be a number, or write it as (?:..)".to_owned()),
            _ => Ok(count),
        }
    }
}

impl Count {
    /// The sum of the numbers that the first group captures, or with no group the number of matches.
    fn of(&self, text: &str) -> u64 {
        let regex = &self.pattern.regex;
        if regex.captures_len() == 1 {
            return regex.find_iter(text).count() as u64;
        }
        let numbers = regex
            .captures_iter(text)
            .filter_map(|found| found.get(1)?.as_str().replace([',', '_'], "").parse().ok());
        numbers.fold(0, u64::saturating_add)
    }
}

/// What was seen, as the rest of a sentence about the gate.
pub(crate) enum Judgement {
    Holds(Vec<String>),
    Fails(String),
}

/// Why `said` is a failure, by what it did print or its status. `recorded` is the gate's baseline.
///
/// This is all that a control with a command of its own is held to: `true` must not count as failing for what it leaves unsaid.
pub(crate) fn alarm(
    gate: &Gate,
    said: &Said,
    recorded: Option<&Findings>,
) -> Result<Option<String>, Error> {
    let text = said.text();
    if let Some(line) = gate.must_not_say.iter().find_map(|pattern| pattern.line_in(&text)) {
        return Ok(Some(format!("said what it must not: {line}")));
    }
    match gate.baseline.as_ref().zip(recorded) {
        Some((baseline, recorded)) => Ok(baseline.findings(said)?.growth_from(recorded)),
        None => Ok((!said.ending.is_success()).then(|| said.ending.to_string())),
    }
}

pub(crate) fn judge(
    gate: &Gate,
    said: &Said,
    recorded: Option<&Findings>,
) -> Result<Judgement, Error> {
    if let Some(why) = alarm(gate, said, recorded)? {
        return Ok(Judgement::Fails(why));
    }
    let (text, mut facts) = (said.text(), Vec::new());
    if let Some(count) = &gate.count {
        let made = count.of(&text);
        if made == 0 {
            return Err(Error::Empty(format!("by `{}` it made no checks", count.pattern.regex)));
        }
        if made < count.least || count.is_exact && made > count.least {
            let bound = if count.is_exact { "exactly" } else { "at least" };
            return Ok(Judgement::Fails(format!(
                "made {}, and must make {bound} {}",
                counted(made, "check"),
                count.least
            )));
        }
        facts.push(counted(made, "check"));
    }
    if let Some(pattern) = gate.must_say.iter().find(|pattern| !pattern.regex.is_match(&text)) {
        return Ok(Judgement::Fails(format!("said nothing that matches `{}`", pattern.regex)));
    }
    if let Some((baseline, recorded)) = gate.baseline.as_ref().zip(recorded) {
        facts.push(baseline.findings(said)?.summary(recorded));
    }
    Ok(Judgement::Holds(facts))
}
