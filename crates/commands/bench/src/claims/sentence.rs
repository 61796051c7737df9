//! Checks the wording of a claim and fills in its placeholders. Every number in the sentence must
//! come from the evidence.

use std::sync::LazyLock;

use brownout_base::{exact_size, format_ratio};
use brownout_report::{ByteSize, parse_size};
use regex::Regex;

use crate::comparison::MetricStats;
use crate::family::BenchCase;
use crate::redact::compile_regex;
use crate::stats::SortedValues;

static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| compile_regex(r"\{([^{}:]*)(?::([^{}]*))?\}"));
static SIZE: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"\b\d[\d,.]*[ -]?(?:[kKMGTP](?:i?B)?|B|(?:[a-z]{4})?bytes?)\b|\b(?:kilo|mega|giga|tera|peta)bytes?\b",
    )
});
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"(?i)\b\d(?:[\d,.]*\d)?(?:%|×|x\b)?|\b(?:twice|half|double[ds]?|(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion)(?: times|-?fold))\b",
    )
});
static EVERY_SIZE: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(r"(?i)\b(?:any|all|every|whatever the|regardless of(?: the)?) (?:file )?sizes?\b")
});
static IMPROVEMENT_WORD: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(
        r"(?i)\b(?:faster|fastest|quicker|better|beats|fewer|less|speed-?up|improve\w*|outperform\w*)\b",
    )
});
static STATISTIC_WORD: LazyLock<Regex> = LazyLock::new(|| {
    compile_regex(r"(?i)\b(?:median|average|mean|typical(?:ly)?|range|interval)\b")
});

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
    let matches_in = |prose: &str, pattern: &Regex| -> Vec<String> {
        let is_in_title =
            |words: &str| pattern.find_iter(title).any(|in_title| in_title.as_str() == words);
        pattern
            .find_iter(prose)
            .map(|found| found.as_str())
            .filter(|words| !is_in_title(words))
            .map(str::to_owned)
            .collect()
    };
    let matches = |pattern: &Regex| matches_in(&prose, pattern);
    let is_measured = |size: &String| {
        case.size.is_some() && parse_size(&size.replace([',', '-'], "")).ok() == case.size
    };
    let is_scenario_size = |size: &String| {
        parse_size(&size.replace([',', '-'], ""))
            .is_ok_and(|size| case.scenario.sizes.contains(&ByteSize(size)))
    };
    let scenario_sizes =
        SIZE.find_iter(&prose).map(|size| size.as_str().to_owned()).filter(is_scenario_size);
    let sizes: Vec<String> = scenario_sizes.chain(matches(&SIZE)).collect();
    if let Some(size) =
        sizes.iter().find(|size| !is_measured(size)).or(matches(&EVERY_SIZE).first())
    {
        let measured = case
            .size
            .map_or("has no size".to_owned(), |size| format!("has the size {}", exact_size(size)));
        return Err(format!("{size:?} is a size that was not measured: the case {measured}"));
    }
    if let Some(words) = matches_in(&SIZE.replace_all(&prose, "_"), &NUMBER).first() {
        return Err(format!(
            "{words:?} is a number that does not come from the evidence. Use {{ratio}}, {{candidate}} or {{baseline}}, or put the number in the scenario's title"
        ));
    }
    if let Some(word) = matches(&IMPROVEMENT_WORD).first().filter(|_| !says_better) {
        return Err(format!(
            "{word:?} claims an improvement, which says = \"figures\" does not allow. Remove the word, or set says = \"better\""
        ));
    }
    match STATISTIC_WORD.find(text).filter(|_| stats.candidate.len() == 1) {
        Some(word) => {
            Err(format!("the sentence says {:?}, but the case has only one sample", word.as_str()))
        }
        None => Ok(()),
    }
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
    for (placeholder, whole) in PLACEHOLDER
        .captures_iter(text)
        .filter_map(|placeholder| placeholder.get(0).map(|whole| (placeholder, whole)))
    {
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
