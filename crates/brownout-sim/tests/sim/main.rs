//! Tests of the library through its public API.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test stops at any surprise")]

mod api;
mod conformance;
mod crashing;
mod damage;
mod differential;
mod faults;
mod misuse;
mod outcomes;
mod planted;
mod program;
mod restarts;
mod segments;
mod work;

use brownout_sim::{Finding, Report, Verdict};

#[track_caller]
fn finding<'a>(report: &'a Report, id: &str) -> &'a Finding {
    assert_eq!(report.verdict(), Verdict::Fail, "{report}");
    report
        .findings()
        .iter()
        .find(|finding| finding.id() == id)
        .unwrap_or_else(|| panic!("no {id} in\n{report}"))
}

#[track_caller]
fn assert_contains(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "no {words:?} in\n{text}");
}

/// Compares `texts` with a snapshot that is named after the test. Line numbers and seeds are
/// masked.
#[track_caller]
fn assert_snapshot<T: ToString>(texts: impl IntoIterator<Item = T>) {
    let texts: Vec<String> =
        texts.into_iter().map(|text| text.to_string().trim_end().to_owned()).collect();
    let mut text = texts.join("\n\n");
    for marker in [".rs:", "seed ", "SEED="] {
        let parts =
            text.split(marker).map(|part| part.trim_start_matches(|c: char| c.is_ascii_digit()));
        text = parts.collect::<Vec<&str>>().join(&format!("{marker}N"));
    }
    let name = std::thread::current().name().unwrap().replace("::", ".");
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text.replace("crates/brownout-sim/tests/sim/", ""));
    });
}

fn panic_message<T>(body: impl FnOnce() -> T) -> String {
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).map(drop).unwrap_err();
    panic
        .downcast_ref::<String>()
        .cloned()
        .or(panic.downcast_ref::<&str>().map(ToString::to_string))
        .unwrap()
}
