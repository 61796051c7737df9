//! Tests of the coverage floor, `--max-states` and `--max-time`.

use std::fs;
use std::process::Stdio;

use crate::snapshot::assert_snapshot;
use crate::support::*;

const FLOOR: &str = "crash/coverage/floor";
/// A workload with so many files that its coverage floor exceeds a small default budget.
const MANY_FILES: &str =
    "for f in a b c d e g h i j k l m n o p q r s; do printf '%0600d' 1 > $f; sync $f; done";

#[test]
fn a_limit_below_the_floor_could_not_run_and_says_exactly_what_is_needed() {
    let env = TestEnv::new();
    let short = env.crash_save(&["--max-states", "3"], SAFE_SAVE).is("COULD-NOT-RUN");
    assert_eq!((short.ids("could-not-run"), short.count("states_checked_count")), (vec![FLOOR], 3));
    let needed = short.note(FLOOR, "needed");
    let total: u64 =
        needed.split(" to ").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
    let run = |states: u64| env.crash_save(&["--max-states", &states.to_string()], SAFE_SAVE);
    let runs = [short, run(total - 1).is("COULD-NOT-RUN"), run(total).is("PASS")];
    assert_snapshot(&runs.map(|run| run.checks(&[FLOOR])).join("\n"));
}

#[test]
fn min_coverage_lowers_the_floor_with_a_warning() {
    let test = |percent: &str| {
        TestEnv::new().crash_save(&["--max-states", "3", "--min-coverage", percent], SAFE_SAVE)
    };
    test("10%").is("WARN").snapshot();
    test("90").is("COULD-NOT-RUN");
    test("101").is("COULD-NOT-RUN").says("from 0 to 100");
}

#[test]
fn a_bug_in_a_later_stage_never_passes_under_any_limit() {
    let ignores_sync = "set -e; echo new > t; sync t || true; mv t f; sync .; echo saved";
    let drops_log = ["--depth", "2", "--recover", "[ ! -e log ] || { cat log > f; rm log; }"];
    let logs = "echo new > t; sync t; mv t log; sync .; echo saved";
    for states in ["2", "12", "24"] {
        for (options, workload) in [(&["--inject", "eio"][..], ignores_sync), (&drops_log, logs)] {
            let ran =
                TestEnv::new().crash_save(&[options, &["--max-states", states]].concat(), workload);
            assert!(["FAIL", "COULD-NOT-RUN"].contains(&ran.verdict.as_str()), "{}", ran.text);
        }
    }
    let fast = ["--setup", SETUP, "--check", "grep -qE 'old|new' f", "--max-time", "1ms"];
    let ran = TestEnv::new().crash(&fast, "sed -i s/old/new/ f").is("COULD-NOT-RUN");
    assert!(ran.ids("could-not-run").contains(&FLOOR));
}

#[test]
fn every_floor_is_tried_before_any_stage_goes_further() {
    // An equal share would give the faults 32 states, which is less than their floor.
    let options = ["--inject", "eio,enospc", "--max-states", "64"];
    let workload = format!("set -e; printf '%05000d' 1 > junk; sync junk; {SAFE_SAVE}");
    assert!(TestEnv::new().crash_save(&options, &workload).is("PASS").ids("pass").contains(&FLOOR));
}

#[test]
fn a_torn_write_is_tried_together_with_the_loss_of_another_file() {
    // Recovery repairs a torn `data` from `undo`, which is never synced.
    let setup = "printf '%04096d' 0 > data; : > undo";
    let check = r#"for v in 0 1; do [ "$(tr -d $v < data)" ] || [ $(wc -c < data) != 4096 ] || exit 0; done
                   [ "$(tr -dc 0 < undo | wc -c)" = 4096 ] && [ "$(tr -d 01 < data | wc -c)" = 0 ]"#;
    let workload = "cat data >> undo; tr 0 1 < undo | dd of=data bs=4096 iflag=fullblock conv=notrunc,fsync status=none";
    let env = TestEnv::new();
    env.crash(
        &["--setup", setup, "--check", check, "--max-states", "2", "--evidence", "ev"],
        workload,
    );
    for states in 2..20 {
        let ran = env.run(&["crash", "--trace", "ev", "--max-states", &states.to_string()]);
        if ran.verdict != "COULD-NOT-RUN" {
            ran.is("FAIL").says("undo");
            return;
        }
    }
    panic!("the floor did not end");
}

#[test]
fn a_profile_budget_grows_to_reach_the_floor_but_an_explicit_limit_does_not() {
    let env = TestEnv::new();
    let project = |limit: &str| {
        let workload = format!("set -e; {MANY_FILES}; {SAFE_SAVE}");
        let scenario = format!(
            "version = 1\n[scenario.a]\nsetup = '{SETUP}'\ncheck = '''{CHECK}'''\nworkload = '''{workload}'''\n{limit}"
        );
        fs::write(env.path("brownout.toml"), scenario).unwrap();
        env.run(&["run"])
    };
    assert!(project("").is("PASS").ids("pass").contains(&"crash/a/coverage/floor"));
    project("max-states = 10").is("COULD-NOT-RUN");
    project("max-states = 10\nmin-coverage = 0").is("WARN");
}

#[test]
fn the_floor_applies_to_shards_when_they_are_merged() {
    let env = TestEnv::new();
    env.crash_save(&["--evidence", "e", "--max-states", "2", "--min-coverage", "0"], SAFE_SAVE)
        .is("WARN");
    for (states, verdict) in [("4", "COULD-NOT-RUN"), ("100", "PASS")] {
        let dirs = ["1", "2"].map(|shard| {
            let (share, dir) = (format!("{shard}/2"), format!("{states}-{shard}"));
            let options = ["--max-states", states, "--shard", &share, "--evidence", &dir];
            env.run(&[&["crash", "--trace", "e"], &options[..]].concat()).is("PASS");
            dir
        });
        let merged = env.run(&["merge", &dirs[0], &dirs[1]]).is(verdict);
        assert!(merged.ids(&verdict.to_lowercase()).contains(&FLOOR));
    }
}

#[test]
fn the_floor_includes_the_one_commit_of_many_that_overwrites_the_live_slot() {
    // Commits alternate between two slots, each filled with one digit. Commit 5 reuses the live
    // slot.
    let commit = "n=$((n + 1)); printf %1024s | tr ' ' $n | \
                  dd of=f bs=1024 seek=$slot iflag=fullblock conv=notrunc,fsync status=none; echo $n";
    let workload = format!("for slot in 1 2 1 2 2 1 2 1; do {commit}; done");
    let check = "acked=$(wc -l < $BROWNOUT_ACKS); for slot in 1 2; do \
                 n=$(dd if=f bs=1024 skip=$slot count=1 status=none | tr -s 0-9); \
                 case $n in [0-9]) [ $n -lt $acked ] || exit 0;; esac; done; exit 1";
    let setup = "printf %3072s | tr ' ' 0 > f";
    for states in ["16", "32"] {
        let options = ["--setup", setup, "--check", check, "--max-states", states];
        let ran = TestEnv::new().crash(&options, &workload);
        assert!(!ran.ids("fail").is_empty() || !ran.ids("could-not-run").is_empty(), "{states}");
    }
}

#[test]
fn an_interrupted_run_prints_the_failures_that_it_has_seen() {
    // The check rejects one state twice, and then blocks on the next state.
    let env = TestEnv::new();
    let [first, second, waiting] = ["first", "second", "waiting"].map(|name| env.path_string(name));
    let check = format!(
        "[ ! -e {second} ] || {{ : > {waiting}; sleep 1000; }}; \
         [ ! -e t ] || {{ mkdir {first} || mkdir {second}; echo draft seen; exit 1; }}; {CHECK}"
    );
    let options = [
        "crash",
        "--json",
        "report.json",
        "-j1",
        "--timeout",
        "10m",
        "--setup",
        SETUP,
        "--check",
        &check,
    ];
    let mut command = env.command(BROWNOUT);
    let child = command
        .args(options)
        .args(["--", "sh", "-c", SAFE_SAVE])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the check waits", || env.path("waiting").exists());
    assert!(
        env.command("kill").args(["-INT", &child.id().to_string()]).status().unwrap().success()
    );
    env.verify_output(child.wait_with_output().unwrap())
        .fails_with(&["crash/unexplained"])
        .says("draft seen");
}
