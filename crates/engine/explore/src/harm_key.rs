//! Decides whether two rejections show the same harm: the same step ended in the same way, and said
//! the same apart from numbers, paths and quoted values.

use std::collections::{BTreeSet, HashMap, HashSet};

use brownout_model::{HarmKey, Timeline};
use xxhash_rust::xxh3::xxh3_64;

use crate::check_result::is_error_line;
use crate::{CrashTestStep, FailureKind, Rejection};

/// What stands for a number, a path or a value in a normalised line.
const PLACEHOLDER: &str = "#";
const QUOTES: [char; 3] = ['\'', '"', '`'];

/// The harm of each of `rejections`, which are of crash states of `timeline`.
pub(crate) fn harm_keys(timeline: &Timeline, rejections: &[&Rejection]) -> Vec<HarmKey> {
    let mut paths = HashSet::new();
    for op in timeline.ops() {
        paths.extend(timeline.paths(op));
    }
    let names: HashSet<&[u8]> =
        paths.iter().flat_map(|path| path.as_bytes().split(|&byte| byte == b'/')).collect();
    let mut messages: HashMap<(&str, &str), u64> = HashMap::new();
    let mut keys = Vec::new();
    for rejection in rejections {
        let message = messages
            .entry((rejection.step.name(), &rejection.reason))
            .or_insert_with(|| xxh3_64(normalised_output(rejection, &names).as_bytes()));
        keys.push(HarmKey { ending: xxh3_64(ending(rejection).as_bytes()), message: *message });
    }
    keys
}

fn ending(rejection: &Rejection) -> String {
    let how = match &rejection.failure {
        // The time limit differs from one try to the next.
        Some(failure) if failure.kind == FailureKind::Hung => "hung",
        Some(failure) => &failure.description,
        None if rejection.difference.as_ref().is_some_and(|output| output.is_omission()) => {
            "omits lines"
        }
        None => "",
    };
    format!("{} {how}", rejection.step)
}

/// The distinct lines of what the step said, each normalised. `names` are the trace's file names.
fn normalised_output(rejection: &Rejection, names: &HashSet<&[u8]>) -> String {
    // The built-in rule finds only one harm, and a step that hangs stops at an arbitrary line.
    if rejection.step == CrashTestStep::Rule || rejection.is_hang() {
        return String::new();
    }
    // Indented lines are stack frames or details, and so is a note that output was omitted.
    let mut lines: Vec<&str> = rejection.reason.lines().collect();
    lines.retain(|line| !line.starts_with([' ', '\t']) && !line.ends_with(" omitted]"));
    // A server logs its progress too, which depends on the state.
    if rejection.step == CrashTestStep::Server {
        lines.retain(|line| is_error_line(line));
    }
    let lines: BTreeSet<String> = lines.iter().map(|line| normalised_line(line, names)).collect();
    Vec::from_iter(lines).join("\n")
}

/// The words of `line`, with one placeholder for each series of numbers, paths and quoted values.
fn normalised_line(line: &str, names: &HashSet<&[u8]>) -> String {
    let mut words: Vec<&str> = Vec::new();
    for token in line.split(|c: char| c.is_whitespace() || ",=".contains(c)) {
        let word = token.trim_matches(|c: char| ".:;!?()[]{}<>".contains(c));
        let is_quoted = word.ends_with(QUOTES) && word.matches(QUOTES).count() >= 2;
        let word = word.trim_matches(QUOTES);
        let is_variable = is_quoted
            || word.contains(|c: char| c.is_ascii_digit() || c.is_control() || "/\\".contains(c))
            || names.contains(word.as_bytes());
        if word.is_empty() && !is_quoted {
            continue;
        }
        // "1 row" and "2 rows" differ only in the number.
        let word = if is_variable { PLACEHOLDER } else { word.strip_suffix('s').unwrap_or(word) };
        if word != PLACEHOLDER || words.last() != Some(&PLACEHOLDER) {
            words.push(word);
        }
    }
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_same(step: CrashTestStep, [first, second]: [&str; 2]) -> bool {
        let names = HashSet::from([&b"log"[..], b"index"]);
        let normalised = |text: &str| normalised_output(&Rejection::new(step, text.into()), &names);
        normalised(first) == normalised(second)
    }

    #[test]
    fn numbers_paths_values_and_stacks_do_not_make_another_harm() {
        for pair in [
            ["1 commit acknowledged, 0 present", "12 commits acknowledged, 11 present"],
            ["cannot open /tmp/a/b", "cannot open c/d."],
            ["log is short", "index is short"],
            ["f holds ''", "f holds 'old'"],
            ["rows [1, 2, 3] are missing\r\n", "rows [7] are missing"],
            ["row 1 lost\nrow 2 lost", "row 9 lost"],
            ["Traceback:\n  in load\nKeyError: 'a'", "Traceback:\n  in scan\nKeyError: 'b'"],
        ] {
            assert!(is_same(CrashTestStep::Check, pair), "{pair:?}");
        }
        assert!(is_same(CrashTestStep::Server, ["FATAL: bad", "replaying\nFATAL: bad"]));
    }

    #[test]
    fn other_words_make_another_harm() {
        for pair in [
            ["will not open", "returns a wrong row"],
            ["msg=\"will not open\"", "msg=\"wrong row\""],
            ["Traceback:\nKeyError: 'a'", "Traceback:\nValueError: 'a'"],
            ["", "corrupt"],
        ] {
            assert!(!is_same(CrashTestStep::Check, pair), "{pair:?}");
        }
    }
}
