//! Decides whether a gate's command passed, from its exit status and its output.

use brownout_base::{ensure, pluralize};
use serde::Deserialize;

use crate::Error;
use crate::baseline::FindingCounts;
use crate::config::GateSpec;
use crate::matchers::OutputPattern;
use crate::shell::ShellOutput;

/// A gate's `count` table: how many checks its command must report, and the pattern that counts
/// them.
#[derive(Deserialize)]
#[serde(try_from = "RawExpectedCount")]
pub(crate) struct ExpectedCount {
    pattern: OutputPattern,
    minimum: u64,
    is_exact: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct RawExpectedCount {
    pattern: String,
    sample: String,
    at_least: Option<u64>,
    exactly: Option<u64>,
}

impl TryFrom<RawExpectedCount> for ExpectedCount {
    type Error = String;
    fn try_from(raw: RawExpectedCount) -> Result<Self, String> {
        ensure!(
            raw.at_least.is_none() || raw.exactly.is_none(),
            "a count may have at-least or exactly, but not both"
        );
        let minimum = raw.at_least.or(raw.exactly).unwrap_or(1);
        let pattern = OutputPattern::new(&raw.pattern, raw.sample)?;
        let count = Self { pattern, minimum, is_exact: raw.exactly.is_some() };
        ensure!(
            minimum > 0,
            "a gate that makes no checks proves nothing. Require a count of 1 or more"
        );
        ensure!(
            count.count_in(&count.pattern.sample) > 0,
            "the sample counts no checks. Make the pattern's first group capture a number, or make the group non-capturing with (?:..)"
        );
        Ok(count)
    }
}

impl ExpectedCount {
    /// The number of checks that `text` reports: the sum of the numbers that the pattern's first
    /// group captures, or the number of matches if it has no group.
    fn count_in(&self, text: &str) -> u64 {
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

/// Whether a gate passed or failed.
pub(crate) enum GateResult {
    /// The gate passed. The phrases say what was checked, such as "12 files".
    Passed(Vec<String>),
    /// The gate failed. The text continues a sentence that starts with "the gate".
    Failed(String),
}

/// Why a command failed, judging only by its exit status and by what it printed. `recorded` is the
/// gate's baseline.
///
/// A control with its own command is held to this alone. Missing output does not count, or `true`
/// would seem to fail.
pub(crate) fn explicit_failure(
    gate: &GateSpec,
    output: &ShellOutput,
    recorded: Option<&FindingCounts>,
) -> Result<Option<String>, Error> {
    let text = output.text();
    if let Some(line) =
        gate.must_not_say.iter().find_map(|pattern| pattern.first_matching_line(&text))
    {
        return Ok(Some(format!("printed a line that matches must-not-say: {line}")));
    }
    match gate.baseline.as_ref().zip(recorded) {
        Some((baseline, recorded)) => Ok(baseline.findings(output)?.growth_from(recorded)),
        None => Ok((!output.exit.is_success()).then(|| output.exit.to_string())),
    }
}

/// Evaluates the output of a gate's command against all of the gate's requirements.
pub(crate) fn evaluate(
    gate: &GateSpec,
    output: &ShellOutput,
    recorded: Option<&FindingCounts>,
) -> Result<GateResult, Error> {
    if let Some(why) = explicit_failure(gate, output, recorded)? {
        return Ok(GateResult::Failed(why));
    }
    let (text, mut facts) = (output.text(), Vec::new());
    if let Some(count) = &gate.count {
        let made = count.count_in(&text);
        let ExpectedCount { pattern: OutputPattern { regex, .. }, minimum, is_exact } = count;
        if made == 0 {
            let reason = format!("the count pattern `{regex}` shows that no checks were made");
            return Err(Error::NothingToCheck(reason));
        }
        let checks = pluralize(made, "check");
        if made < *minimum || *is_exact && made > *minimum {
            let bound = if *is_exact { "exactly" } else { "at least" };
            let why = format!("made {checks}, but must make {bound} {minimum}");
            return Ok(GateResult::Failed(why));
        }
        facts.push(checks);
    }
    if let Some(regex) = gate.must_say.iter().map(|it| &it.regex).find(|it| !it.is_match(&text)) {
        let why = format!("printed nothing that matches the must-say pattern `{regex}`");
        return Ok(GateResult::Failed(why));
    }
    if let Some((baseline, recorded)) = gate.baseline.as_ref().zip(recorded) {
        facts.push(baseline.findings(output)?.summary(recorded));
    }
    Ok(GateResult::Passed(facts))
}
