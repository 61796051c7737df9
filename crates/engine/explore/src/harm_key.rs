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
/// A quoted word that follows one of these is the reason for a failure, and is not data.
const REASON_KEYS: [&str; 11] = [
    "error", "err", "msg", "message", "reason", "cause", "kind", "type", "code", "status", "detail",
];
/// Every indented line below one of these is a stack frame.
const BACKTRACE_HEADINGS: [&str; 3] = ["stack backtrace:", "stack traceback:", "backtrace:"];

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
    let mut lines = BTreeSet::new();
    let mut is_in_error = false;
    for line in without_stack_frames(&rejection.reason) {
        if !is_indented(line) {
            is_in_error = is_error_line(line) || line.starts_with("Caused by");
        }
        // A server logs its progress too, which depends on the state.
        let is_progress =
            rejection.step == CrashTestStep::Server && !is_in_error && !is_error_line(line);
        let normalised = normalised_line(line, names);
        // An indented line with no words is a location, a value or an underline.
        let is_detail = is_indented(line) && !normalised.contains(char::is_alphabetic);
        if !is_progress && !is_detail && !line.ends_with(" omitted]") {
            lines.insert(normalised);
        }
    }
    Vec::from_iter(lines).join("\n")
}

fn is_indented(line: &str) -> bool {
    line.starts_with([' ', '\t'])
}

/// The lines of `output` that are neither blank nor stack frames. Of a Python traceback, the source
/// of the innermost frame remains, because a bare `assert` has no other message.
fn without_stack_frames(output: &str) -> Vec<&str> {
    let mut lines = Vec::new();
    let mut is_in_backtrace = false;
    let mut python_source_start = None;
    for line in output.lines().filter(|line| !line.trim().is_empty()) {
        let text = line.trim();
        if !is_indented(line) {
            is_in_backtrace = BACKTRACE_HEADINGS.contains(&text.to_lowercase().as_str());
            python_source_start = None;
            lines.push(line);
        } else if text.starts_with("File \"") {
            lines.truncate(*python_source_start.get_or_insert(lines.len()));
        } else if !is_in_backtrace && !is_frame(text) {
            lines.push(line);
        }
    }
    lines
}

/// Whether the trimmed `line` is a frame as Java, Node, Ruby, a sanitizer or a debugger prints it.
fn is_frame(line: &str) -> bool {
    match line.split_once(' ') {
        Some(("at" | "from", place)) => place.contains([':', '(', '/']),
        Some(("...", _)) => true,
        Some((first, _)) => first.strip_prefix('#').is_some_and(|rest| rest.parse::<u32>().is_ok()),
        None => false,
    }
}

/// The words of `line`, with one placeholder for each series of numbers, paths and quoted values.
fn normalised_line(line: &str, names: &HashSet<&[u8]>) -> String {
    // Separate a quoted value from its key or its type, as in `"error":"x"` and `Corrupt("x")`.
    let mut line = line.to_owned();
    for quote in QUOTES {
        line = line.replace(&format!("{quote}:"), &format!("{quote} "));
        line = line.replace(&format!("({quote}"), &format!(" {quote}"));
    }
    let mut words: Vec<&str> = Vec::new();
    let mut previous = "";
    for token in line.split(|c: char| c.is_whitespace() || ",=".contains(c)) {
        let word = token.trim_matches(|c: char| ".:;!?()[]{}<>".contains(c));
        let is_quoted = word.ends_with(QUOTES) && word.matches(QUOTES).count() >= 2;
        let word = word.trim_matches(QUOTES);
        let is_reason = REASON_KEYS.iter().any(|key| previous.eq_ignore_ascii_case(key));
        let is_variable = (is_quoted && !is_reason)
            || word.contains(|c: char| c.is_ascii_digit() || c.is_control() || "/\\".contains(c))
            || names.contains(word.as_bytes());
        if word.is_empty() && !is_quoted {
            continue;
        }
        previous = word;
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
            [
                "Traceback:\n  File \"a\", in f\n    load()\n  File \"a\"\n    d[k]\nKeyError: 'a'",
                "Traceback:\n  File \"a\", in g\n    d[k]\n    ~^^^\nKeyError: 'b'",
            ],
            ["bad\n\tat Db.load(Db.java:3)\n\t... 2 more", "bad\n    at scan (/a/db.js:4:1)"],
            ["stack backtrace:\n   0: db::load", "stack backtrace:\n   0: db::scan"],
            ["bad\n\t/a/db.go:3 +0x1d", "bad\n    #0 0x4f in scan db.c:4"],
            [r#"{"error":"lost","key":"a"}"#, r#"{"error":"lost","key":"b"}"#],
        ] {
            assert!(is_same(CrashTestStep::Check, pair), "{pair:?}");
        }
        assert!(is_same(CrashTestStep::Server, ["FATAL: bad", "replaying\nFATAL: bad"]));
    }

    #[test]
    fn other_words_make_another_harm() {
        let causes =
            ["Error: x\n\nCaused by:\n    no header", "Error: x\n\nCaused by:\n    bad row"];
        for pair in [
            ["will not open", "returns a wrong row"],
            ["msg=\"will not open\"", "msg=\"wrong row\""],
            ["Traceback:\nKeyError: 'a'", "Traceback:\nValueError: 'a'"],
            ["", "corrupt"],
            causes,
            [
                "  File \"a\", line 1\n    assert opens\nAssertionError",
                "  File \"a\", line 2\n    assert is_sorted\nAssertionError",
            ],
            ["    db_test.go:12: will not open", "    db_test.go:19: wrong row"],
            [r#"{"error":"corrupt"}"#, r#"{"error":"missing"}"#],
            ["{'reason': 'corrupt'}", "{'reason': 'missing'}"],
            [r#"failed: Corrupt("a")"#, r#"failed: Missing("a")"#],
        ] {
            assert!(!is_same(CrashTestStep::Check, pair), "{pair:?}");
        }
        assert!(!is_same(CrashTestStep::Server, causes));
    }
}
