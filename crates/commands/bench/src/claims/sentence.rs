//! A claim's words: its figures come from the evidence, and it has no others.

use std::sync::LazyLock;

use brownout_report::parse_size;
use regex::Regex;

use crate::family::Case;
use crate::figures::Figure;
use crate::redact::compile;
use crate::stats::Sorted;
use crate::units::{exact_size, ratio};

static SLOT: LazyLock<Regex> = LazyLock::new(|| compile(r"\{([^{}:]*)(?::([^{}]*))?\}"));
static SIZE: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"\b\d[\d,.]*[ -]?(?:[kKMGTP](?:i?B)?|B|(?:[a-z]{4})?bytes?)\b|\b(?:kilo|mega|giga|tera|peta)bytes?\b",
    )
});
static FIGURE: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?i)\b\d(?:[\d,.]*\d)?(?:%|×|x\b)?|\b(?:twice|half|double[ds]?|(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|[mb]illion)(?: times|-?fold))\b",
    )
});
static EVERY_SIZE: LazyLock<Regex> = LazyLock::new(|| {
    compile(r"(?i)\b(?:any|all|every|whatever the|regardless of(?: the)?) (?:file )?sizes?\b")
});
static PRAISE: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?i)\b(?:faster|fastest|quicker|better|beats|fewer|less|speed-?up|improve\w*|outperform\w*)\b",
    )
});
static SPREAD: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?i)\b(?:median|average|mean|typical(?:ly)?|range|interval)\b"));

/// Refuses words that say more than `figure` does. What the scenario's title says was frozen with it, and may be repeated.
pub(super) fn check_words(
    text: &str,
    case: &Case<'_>,
    says_better: bool,
    figure: &Figure,
) -> Result<(), String> {
    let (own, title) =
        (SLOT.replace_all(text, "_"), case.scenario.title.as_ref().map_or("", |title| &title.0));
    let unfrozen_in = |own: &str, pattern: &Regex| -> Vec<String> {
        let is_frozen =
            |words: &str| pattern.find_iter(title).any(|frozen| frozen.as_str() == words);
        pattern
            .find_iter(own)
            .map(|found| found.as_str())
            .filter(|words| !is_frozen(words))
            .map(str::to_owned)
            .collect()
    };
    let unfrozen = |pattern: &Regex| unfrozen_in(&own, pattern);
    let is_measured = |size: &String| {
        case.size.is_some() && parse_size(&size.replace([',', '-'], "")).ok() == case.size
    };
    let is_sibling = |size: &String| {
        parse_size(&size.replace([',', '-'], "")).is_ok_and(|size| case.scenario.has_size(size))
    };
    let siblings = SIZE.find_iter(&own).map(|size| size.as_str().to_owned()).filter(is_sibling);
    let sizes: Vec<String> = siblings.chain(unfrozen(&SIZE)).collect();
    if let Some(size) =
        sizes.iter().find(|size| !is_measured(size)).or(unfrozen(&EVERY_SIZE).first())
    {
        let measured = case
            .size
            .map_or("has no size".to_owned(), |size| format!("is of {}", exact_size(size)));
        return Err(format!("{size:?} is an unmeasured size: the case {measured}"));
    }
    if let Some(words) = unfrozen_in(&SIZE.replace_all(&own, "_"), &FIGURE).first() {
        return Err(format!(
            "{words:?} is a figure that the evidence did not give. Write {{ratio}}, {{candidate}} or {{baseline}}, or freeze it in the scenario's title"
        ));
    }
    if let Some(word) = unfrozen(&PRAISE).first().filter(|_| !says_better) {
        return Err(format!(
            "{word:?} says more than figures. Remove it, or have says = \"better\""
        ));
    }
    match SPREAD.find(text).filter(|_| figure.candidate.len() == 1) {
        Some(word) => Err(format!("one sample has no {}", word.as_str())),
        None => Ok(()),
    }
}

/// `text`, with each `{NAME}` or `{NAME:UNIT}` replaced.
pub(super) fn fill(text: &str, case: &Case<'_>, figure: &Figure) -> Result<String, String> {
    let paired = figure.paired.as_ref().ok_or("its run is unpaired")?;
    let span = |[low, high]: [f64; 2]| format!("{}–{}", ratio(low), ratio(high));
    let value = |name: &str, unit: Option<&str>| {
        let median = |values: &Sorted| match unit {
            None => Some(figure.unit.show(values.median())),
            Some(unit) => figure.unit.show_in(values.median(), unit),
        };
        match (name, unit) {
            ("baseline", _) => median(&paired.baseline),
            ("candidate", _) => median(&figure.candidate),
            ("ratio", None) => Some(ratio(paired.ratios.median())),
            ("inverse", None) => Some(ratio(paired.ratios.median().recip())),
            ("interval", None) => figure.interval().map(span),
            ("range", None) => Some(span(paired.ratios.range())),
            ("pairs", None) => Some(figure.candidate.len().to_string()),
            ("size", None) => case.size.map(exact_size),
            _ => None,
        }
    };
    let (mut filled, mut done) = (String::new(), 0);
    for (slot, whole) in
        SLOT.captures_iter(text).filter_map(|slot| slot.get(0).map(|whole| (slot, whole)))
    {
        let value = value(&slot[1], slot.get(2).map(|unit| unit.as_str())).ok_or_else(|| {
            let slots = "{baseline} and {candidate}, which may name a unit, {ratio}, {inverse}, {interval}, {range}, {pairs} and {size}";
            format!("the evidence has no {}. There can be {slots}", whole.as_str())
        })?;
        filled += &text[done..whole.start()];
        filled += &value;
        done = whole.end();
    }
    Ok(filled + &text[done..])
}
