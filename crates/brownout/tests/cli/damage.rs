//! Tests of damage at rest, on a log of checksummed records that is read through a mapping.

use crate::snapshot::assert_snapshot;
use crate::support::{RunOutput, TestEnv, has_program};

/// Accepts the set-up's record and the acknowledged ones, in the file `found`.
const HAS_RECORDS: &str = r#"for n in a $(cat "$BROWNOUT_ACKS"); do grep -q $n found || { echo "$n is gone"; exit 1; }; done"#;

const LAST_COMMIT: &str = "crash/damage/bit-flip/last-commit/log";
const BAD_DATA: &str = "crash/damage/bit-flip/bad-data/log";

struct RecordLog {
    env: TestEnv,
    program: String,
}

impl RecordLog {
    fn new() -> Option<Self> {
        let env = TestEnv::new();
        has_program("cc").then(|| Self { program: env.compile("records"), env })
    }

    fn dump(&self, policy: &str) -> String {
        format!("{} dump {policy} > found", self.program)
    }

    #[track_caller]
    fn crash(&self, options: &[&str]) -> RunOutput {
        let setup = format!("{} put a", self.program);
        let steps = ["crash", "--max-states=100", "--setup", &setup];
        self.env.run(&[&steps, options, &["--", &self.program, "put", "b", "c"]].concat())
    }

    #[track_caller]
    fn test(&self, policy: &str, options: &[&str]) -> RunOutput {
        self.crash(&[&["--recover", &self.dump(policy), "--check", HAS_RECORDS], options].concat())
    }
}

#[test]
fn damage_that_is_taken_for_the_end_of_the_log_fails_and_replays() {
    let Some(log) = RecordLog::new() else { return };
    let kinds = ["bit-flip", "zeroed-sector", "truncated-file", "missing-file"];
    let ids = kinds.map(|kind| format!("crash/damage/{kind}/bad-data/log"));
    let ran = log.test("stop", &["--inject", &kinds.join(","), "--evidence", "evidence"]);
    assert!(ids.iter().all(|id| ran.ids("fail").contains(&id.as_str())), "{}", ran.text);
    assert_snapshot(&ran.reasons(&["state", "check said", "fix", "or"]));
    assert_eq!(log.env.run(&["replay", "evidence"]).ids("fail"), ran.ids("fail"));
    // The strict recovery reports the first two kinds, but cannot notice a shorter log.
    let fixed = log.env.run(&["replay", "evidence", "--recover", &log.dump("strict")]);
    assert_eq!(fixed.ids("fail").len(), 2, "{}", fixed.text);
}

#[test]
fn a_recovery_may_report_damage_but_not_crash_on_it() {
    let Some(log) = RecordLog::new() else { return };
    let ran = log.test("strict", &["--inject", "bit-flip,zeroed-sector"]).is("PASS");
    assert_eq!(ran.count("states_damage_reported_count"), ran.count("states_damaged_count"));
    log.test("trusting", &["--inject", "bit-flip"])
        .fails_with(&["crash/damage/bit-flip/crash/log"]);
}

#[test]
fn dropping_only_a_damaged_last_commit_fails_and_replays() {
    let Some(log) = RecordLog::new() else { return };
    let ran = log.test("tail", &["--inject", "bit-flip", "--evidence", "evidence"]);
    assert_snapshot(&ran.fails_with(&[LAST_COMMIT]).reasons(&["check said", "fix", "or"]));
    log.env.run(&["replay", "evidence"]).fails_with(&[LAST_COMMIT]);
    // This recovery drops the whole log if any record is bad.
    let worse = format!("{} || : > found", log.dump("strict"));
    log.env.run(&["replay", "evidence", "--recover", &worse]).fails_with(&[BAD_DATA]);
}

#[test]
fn expecting_the_loss_of_the_last_commit_does_not_hide_an_older_one() {
    let Some(log) = RecordLog::new() else { return };
    let known = format!("version = 1\n[[expect]]\nid = '{LAST_COMMIT}'\nreason = 'one sync'\n");
    std::fs::write(log.env.path("known.toml"), known).unwrap();
    let options = ["--inject", "bit-flip", "--expect", "known.toml"];
    let ran = log.test("tail", &options).is("PASS");
    assert_eq!(ran.ids("expected"), [LAST_COMMIT]);
    log.test("stop", &options).fails_with(&[BAD_DATA]);
}

#[test]
fn with_no_recovery_the_check_must_say_that_it_refuses() {
    let Some(log) = RecordLog::new() else { return };
    let test = |on_error: &str| {
        let check = format!("{} || {{ {on_error}; }}; {HAS_RECORDS}", log.dump("strict"));
        log.crash(&["--inject", "zeroed-sector", "--check", &check])
    };
    test("exit 1").is("COULD-NOT-RUN").snapshot_headlines();
    test(r#"echo refused Corrupt > "$BROWNOUT_OUTCOME"; exit 0"#).is("PASS");
}

#[test]
fn damage_that_cannot_be_aimed_or_judged_cannot_pass() {
    let (env, save) = (TestEnv::new(), crate::support::SAFE_SAVE);
    let unread = env.crash_save(&["--recover", "true", "--inject", "bit-flip"], save);
    assert_eq!(unread.ids("could-not-run"), ["crash/damage/kinds"], "{}", unread.text);
    let unchecked = env.crash(&["--inject", "bit-flip"], save);
    assert_eq!(unchecked.ids("could-not-run"), ["crash/damage/states"], "{}", unchecked.text);
}
