//! Checks the wording of a claim and fills in its placeholders. Every number in the sentence must
//! come from the evidence.

use brownout_base::{ensure, exact_size, format_ratio};
use brownout_report::{ByteSize, LazyRegex, parse_size};
use regex::Regex;

use crate::comparison::MetricStats;
use crate::family::BenchCase;
use crate::stats::SortedValues;

static PLACEHOLDER: LazyRegex = LazyRegex::new(r"\{([^{}:]*)(?::([^{}]*))?\}");
static SIZE: LazyRegex = LazyRegex::new(
    r"\b\d[\d,.]*[ -]?(?:[kKMGTP](?:i?B)?|B|(?:[a-z]{4})?bytes?)\b|\b(?:kilo|mega|giga|tera|peta)bytes?\b",
);
static NUMBER: LazyRegex = LazyRegex::new(
    r"(?i)\b\d(?:[\d,.]*\d)?(?:%|×|x\b)?|\b(?:twice|half|double[ds]?|(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion)(?: times|-?fold))\b",
);
static EVERY_SIZE: LazyRegex = LazyRegex::new(
    r"(?i)\b(?:any|all|every|whatever the|regardless of(?: the)?) (?:file )?sizes?\b",
);
static IMPROVEMENT_WORD: LazyRegex = LazyRegex::new(
    r"(?i)\b(?:faster|fastest|quicker|better|beats|fewer|less|speed-?up|improve\w*|outperform\w*)\b",
);
static STATISTIC_WORD: LazyRegex =
    LazyRegex::new(r"(?i)\b(?:median|average|mean|typical(?:ly)?|range|interval)\b");

fn all_matches<'t>(pattern: &Regex, text: &'t str) -> Vec<&'t str> {
    pattern.find_iter(text).map(|found| found.as_str()).collect()
}

/// The matches of `pattern` in `prose` that are not also matches in `title`.
fn matches_beyond<'t>(pattern: &Regex, prose: &'t str, title: &str) -> Vec<&'t str> {
    let in_title = all_matches(pattern, title);
    all_matches(pattern, prose).into_iter().filter(|words| !in_title.contains(words)).collect()
}

/// Refuses a sentence that asserts more than `stats` supports. Words from the scenario's title are
/// allowed, because the title was fixed before the measurement.
pub(super) fn check_wording(
    text: &str,
    case: &BenchCase<'_>,
    says_better: bool,
    stats: &MetricStats,
) -> Result<(), String> {
    let prose = PLACEHOLDER.replace_all(text, "_");
    let title = case.scenario.title.as_ref().map_or("", |title| &title.0);
    let matches = |pattern: &Regex| matches_beyond(pattern, &prose, title);
    let parse = |size: &str| parse_size(&size.replace([',', '-'], ""));
    let mut sizes = all_matches(&SIZE, &prose);
    sizes
        .retain(|size| parse(size).is_ok_and(|size| case.scenario.sizes.contains(&ByteSize(size))));
    sizes.extend(matches(&SIZE));
    sizes.retain(|size| !parse(size).is_ok_and(|size| Some(size) == case.size));
    if let Some(size) = sizes.first().or(matches(&EVERY_SIZE).first()) {
        let measured = match case.size {
            Some(size) => format!("has the size {}", exact_size(size)),
            None => "has no size".to_owned(),
        };
        return Err(format!("{size:?} is a size that was not measured: the case {measured}"));
    }
    if let Some(words) = matches_beyond(&NUMBER, &SIZE.replace_all(&prose, "_"), title).first() {
        return Err(format!(
            "{words:?} is a number that does not come from the evidence. Use {{ratio}}, {{candidate}} or {{baseline}}, or put the number in the scenario's title"
        ));
    }
    if let Some(word) = matches(&IMPROVEMENT_WORD).first().filter(|_| !says_better) {
        return Err(format!(
            "{word:?} claims an improvement, which says = \"figures\" does not allow. Remove the word, or set says = \"better\""
        ));
    }
    if let Some(word) = all_matches(&STATISTIC_WORD, text).first() {
        let is_single = stats.candidate.len() == 1;
        ensure!(!is_single, "the sentence says {word:?}, but the case has only one sample");
    }
    Ok(())
}

/// Replaces each `{NAME}` or `{NAME:UNIT}` placeholder in `text` with its measured value.
pub(super) fn fill_placeholders(
    text: &str,
    case: &BenchCase<'_>,
    stats: &MetricStats,
) -> Result<String, String> {
    let paired = stats.paired.as_ref().ok_or("the benchmark run is unpaired")?;
    let span = |[low, high]: [f64; 2]| format!("{}–{}", format_ratio(low), format_ratio(high));
    let value = |name: &str, unit: Option<&str>| {
        let median = |values: &SortedValues| match unit {
            None => Some(stats.unit.format(values.median())),
            Some(unit) => stats.unit.format_in(values.median(), unit),
        };
        match (name, unit) {
            ("baseline", _) => median(&paired.baseline),
            ("candidate", _) => median(&stats.candidate),
            ("ratio", None) => Some(format_ratio(paired.ratios.median())),
            ("inverse", None) => Some(format_ratio(paired.ratios.median().recip())),
            ("interval", None) => stats.interval().map(span),
            ("range", None) => Some(span(paired.ratios.range())),
            ("pairs", None) => Some(stats.candidate.len().to_string()),
            ("size", None) => case.size.map(exact_size),
            _ => None,
        }
    };
    let (mut filled, mut done) = (String::new(), 0);
    for placeholder in PLACEHOLDER.captures_iter(text) {
        let Some(whole) = placeholder.get(0) else { continue };
        let value = value(&placeholder[1], placeholder.get(2).map(|unit| unit.as_str())).ok_or_else(|| {
            let placeholders = "{baseline} and {candidate} (each with an optional unit), {ratio}, {inverse}, {interval}, {range}, {pairs} and {size}";
            format!("the evidence has no value for {}. The placeholders are {placeholders}", whole.as_str())
        })?;
        filled += &text[done..whole.start()];
        filled += &value;
        done = whole.end();
    }
    Ok(filled + &text[done..])
}
