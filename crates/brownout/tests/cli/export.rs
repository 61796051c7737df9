//! Tests of `replay --export`, which writes a finding for someone who does not have brownout.

use std::fs;

use regex::Regex;

use crate::snapshot::assert_snapshot;
use crate::support::*;

#[test]
fn an_export_needs_only_the_evidence_and_hides_private_text() {
    let env = TestEnv::new();
    env.script("check", &format!("{CHECK} || exit").replace("f holds", "/home/alice/x: $PWD/f is"));
    let options = ["--setup", SETUP, "--check", "./check --token=hunter22", "--evidence", "ev"];
    env.crash(&options, NO_DIRECTORY_SYNC).is("FAIL");
    fs::remove_file(env.path("check")).unwrap();

    env.run(&["replay", "ev", "1", "--export", "out"]).is("PASS");
    assert_eq!(["out/data/f", "out/acks"].map(|name| env.read(name)), ["old\n", "saved\n"]);
    let text = env.read("out/report.md") + &env.read("out/operations.txt");
    let call_site = Regex::new(r"(?m) \([^ ]+\+0x\w+\)").unwrap();
    assert_snapshot(
        &call_site.replace_all(&text, "").replace(env!("CARGO_PKG_VERSION"), "[version]"),
    );
    assert!(!env.path("cache").exists());
    env.run(&["replay", "ev", "--export", "out"]).is("COULD-NOT-RUN").says("not empty");
}

#[test]
fn findings_with_faults_second_crashes_and_damage_are_exported() {
    let env = TestEnv::new();
    let recover = "v=$(cat f); echo \"$v\" > f";
    let more = ["--inject", "eio,missing-file", "--depth", "2", "--recover", recover];
    let limits = ["--max-states", "60", "--min-coverage", "0", "--evidence", "ev"];
    let ran = env.crash_save(&[&more[..], &limits].concat(), SAFE_SAVE).is("FAIL");
    env.run(&["replay", "ev", "--export", "out"]).is("PASS");
    let mut operations = String::new();
    for number in 1..=ran.ids("fail").len() {
        assert!(env.read(&format!("out/finding-{number}/report.md")).contains("recovery  v="));
        operations += &env.read(&format!("out/finding-{number}/operations.txt"));
    }
    for text in ["The recovery that follows:", "Then, in the recovery, the", "Then f is missing."] {
        assert!(operations.contains(text), "{text}\n{operations}");
    }
}
