//! Tests of `--inject` on the workload.

use std::collections::BTreeSet;
use std::fs;

use crate::snapshot::assert_snapshot;
use crate::support::{
    BROWNOUT, CHECK, NO_DIRECTORY_SYNC, RunOutput, SAFE_SAVE, SETUP, TestEnv, has_program,
};

const APPEND_CHECK: &str = r#"v=$(xargs < f); [ "$v" = 'old data new' ] || { [ "$v" = 'old data' ] && [ ! -s "$BROWNOUT_ACKS" ]; }"#;

#[track_caller]
fn test_append(env: &TestEnv, bug: &str, options: &[&str]) -> RunOutput {
    env.run(
        &[
            &["crash", "--setup", "echo old data > f", "--check", APPEND_CHECK],
            options,
            &["--", "./append", bug],
        ]
        .concat(),
    )
}

fn env_with_append() -> Option<TestEnv> {
    let env = has_program("cc").then(TestEnv::new)?;
    env.compile("append");
    Some(env)
}

#[test]
fn each_kind_of_fault_finds_its_planted_bug() {
    let Some(env) = env_with_append() else { return };
    let mut headlines = String::new();
    for (kind, bug, id) in [
        ("eio", "sync", "failed-fsync/temporary"),
        ("eio", "sync-again", "failed-fsync/temporary"),
        ("eio", "range", "failed-sync_file_range/temporary"),
        ("eio", "directory", "failed-fsync/."),
        ("enospc", "write", "failed-write/temporary"),
        ("edquot", "write", "failed-write/temporary"),
        ("eacces", "access", "failed-access/f"),
        ("enomem", "access", "failed-access/f"),
        ("eintr", "interrupted", "failed-read/f"),
        ("short-read", "one-read", "short-read/f"),
        ("short-write", "one-write", "short-write/temporary"),
        ("corrupt-read", "trusting", "corrupt-read/f"),
    ] {
        let (id, evidence) = (format!("crash/inject/{id}"), format!("{kind}-{bug}"));
        let ran = test_append(&env, bug, &["--inject", kind, "--evidence", &evidence]);
        // The bug needs its fault: crashes alone find nothing.
        assert!(ran.ids("pass").contains(&"crash/states"), "{}", ran.text);
        headlines += &format!("{}\n", ran.problems().lines().next().unwrap());
        ran.fails_with(&[&id]);
        env.run(&["replay", &evidence]).fails_with(&[&id]);
    }
    assert_snapshot(&regex::Regex::new(r"draft\w{6}").unwrap().replace_all(&headlines, "[draft]"));
}

#[test]
fn a_program_that_reports_its_errors_passes() {
    let Some(env) = env_with_append() else { return };
    let ran = test_append(
        &env,
        "",
        &["--inject", "eio,enospc,edquot,eacces,eintr,enomem,short-read,short-write,corrupt-read"],
    )
    .is("PASS");
    assert!(
        ran.count("faults_reported_count") > 10
            && ran.count("faults_fired_count") > ran.count("faults_reported_count")
    );
    assert_eq!((ran.count("faults_unfired_count"), ran.ids("skipped")), (0, vec![]));
}

#[test]
fn a_lying_sync_voids_the_acknowledgements_and_fails_only_if_it_is_named() {
    let Some(env) = env_with_append() else { return };
    let id = "crash/inject/lying-fsync/temporary";
    // A lost rename only breaks an acknowledgement, and a lying sync voids those.
    test_append(&env, "", &["--inject", "lying-dir-sync"]).is("PASS");
    test_append(&env, "", &["--inject", "lying-file-sync", "--evidence", "named"])
        .fails_with(&[id]);
    env.run(&["replay", "named"]).fails_with(&[id]);
    let ran = test_append(&env, "", &["--inject", "all", "--evidence", "all"]).is("WARN");
    assert_eq!(ran.ids("warn"), [id]);
    env.run(&["replay", "all"]).is("WARN");
}

#[test]
fn a_workload_that_retries_for_ever_is_reported_as_hung() {
    let Some(env) = env_with_append() else { return };
    let ran = test_append(&env, "insist", &["--inject", "edquot", "--workload-timeout", "2"]);
    ran.fails_with(&["crash/inject/failed-write/temporary"]).snapshot_headlines();
}

#[test]
fn a_call_gets_only_errors_that_it_can_return_and_only_in_the_data_directory() {
    let env = TestEnv::new();
    let workload = format!(
        "exec 2>> {0}; echo x > {1} && cat {1} >/dev/null || echo outside >&2; set -e; echo new > t; sync t; mv t f; sync .; echo saved",
        env.path_string("log"),
        env.path_string("other")
    );
    env.crash_save(&["--inject", "eio,enospc,eacces"], &workload).is("WARN");
    let log = env.read("log");
    let errors = |of: &str| -> BTreeSet<&str> {
        log.lines()
            .filter(|line| line.contains(of))
            .filter_map(|line| line.rsplit(": ").next())
            .collect()
    };
    assert_eq!(
        errors("error syncing 't'"),
        ["Input/output error", "No space left on device"].into()
    );
    assert_eq!(errors("error opening 't'"), ["Input/output error", "Permission denied"].into());
    assert_eq!(errors("cannot create t").len(), 3);
    assert!(!log.contains("outside"));
}

#[test]
fn a_fault_that_never_fires_prevents_a_pass() {
    let env = TestEnv::new();
    env.crash_save(&["--inject", "short-read"], SAFE_SAVE).is("COULD-NOT-RUN").snapshot_headlines();
    // Only the first three runs (the recording, and two that list fault sites) create `extra`.
    let nondeterministic = format!(
        "set -e; echo >> {0}; [ $(wc -l < {0}) -gt 3 ] || mkdir extra; {SAFE_SAVE}",
        env.path_string("runs")
    );
    let ran = env
        .crash_save(&["--inject", "enospc,short-read"], &nondeterministic)
        .is("WARN")
        .says("mkdir 1 of extra by mkdir");
    assert_eq!(
        (ran.count("faults_unfired_count"), ran.ids("skipped")),
        (1, vec!["crash/inject/workload/unfired", "crash/inject/kinds"])
    );
    assert_eq!(ran.count("fault_sites_count"), ran.count("fault_sites_reached_count") + 1);
}

#[test]
fn a_workload_that_cannot_run_twice_cannot_have_faults_injected() {
    let env = TestEnv::new();
    let once = format!("mkdir {} 2>/dev/null || exit; {SAFE_SAVE}", env.path_string("once"));
    env.crash_save(&["--inject", "eio"], &once).is("COULD-NOT-RUN").snapshot_headlines();
    env.crash(&["--inject", "eio"], "set -e; date +%N > t; sync t; mv t f; sync .")
        .is("COULD-NOT-RUN")
        .snapshot_headlines();
}

#[test]
fn the_built_in_rule_detects_damage_from_an_ignored_error() {
    let test =
        |workload: &str| TestEnv::new().crash(&["--setup", SETUP, "--inject", "enospc"], workload);
    test(&format!("set -e; {SAFE_SAVE}")).is("PASS");
    test(SAFE_SAVE).is("FAIL").snapshot_headlines();
}

#[test]
fn a_failure_that_needs_no_fault_is_reported_once() {
    TestEnv::new()
        .crash_save(&["--inject", "eio"], &format!("set -e; {NO_DIRECTORY_SYNC}"))
        .fails_with(&["crash/lost-rename/f"]);
}

#[test]
fn every_run_reads_the_same_stdin() {
    let env = TestEnv::new();
    fs::write(env.path("input"), "new\n").unwrap();
    let workload = "set -e; cat > t; sync t; mv t f; sync .; echo saved";
    let arguments = [
        "crash",
        "--evidence",
        "evidence",
        "--inject",
        "eio",
        "--setup",
        SETUP,
        "--check",
        CHECK,
        "--",
        "sh",
        "-c",
        workload,
    ];
    env.run_command(
        env.command(BROWNOUT).args(arguments).stdin(fs::File::open(env.path("input")).unwrap()),
    )
    .is("PASS");
    env.run(&["crash", "--trace", "evidence", "--inject", "enospc"])
        .is("PASS")
        .says("faults into the workload");
}

#[test]
fn one_budget_bounds_all_stages_for_any_number_of_jobs() {
    let env = TestEnv::new();
    let test = |jobs: &str| {
        let options = [
            "--recover",
            "rm -f t",
            "--inject",
            "all",
            "--depth",
            "2",
            "--max-states",
            "60",
            "--seed",
            "5",
            "--jobs",
            jobs,
        ];
        let ran = env.crash_save(&options, "for n in 1 2 3; do echo $n >> log; done; echo new > t; sync t; mv t f; sync .; echo saved");
        assert!(ran.count("states_checked_count") <= 60, "{}", ran.text);
        (
            format!("{:?}", ["pass", "warn", "fail"].map(|status| ran.ids(status))),
            ran.count("states_checked_count"),
            ran.count("faults_fired_count"),
        )
    };
    assert_eq!(test("1"), test("3"));
}

#[test]
fn a_full_disk_stays_full_when_the_workload_tries_another_file() {
    let workload = "set -e; if echo new > t; then sync t; mv t f; else echo new > u || true; sync u; mv u f; fi; sync .; echo saved";
    TestEnv::new().crash_save(&["--inject", "enospc"], workload).is("FAIL").snapshot_headlines();
}

#[test]
fn an_expected_loss_does_not_excuse_an_ignored_sync_of_the_same_file() {
    let env = TestEnv::new();
    fs::write(
        env.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'crash/lost-write/*'\nreason = 'the last one is lazy'\n",
    )
    .unwrap();
    let check = r#"grep -q start log && while read -r line; do grep -q "$line" log || exit; done < "$BROWNOUT_ACKS""#;
    let options = [
        "--setup",
        "echo start > log",
        "--check",
        check,
        "--expect",
        "known.toml",
        "--inject",
        "enospc",
    ];
    let test = |guard: &str| {
        env.crash(
            &options,
            &format!(
                "set -e; echo one >> log; sync log {guard}; echo one; echo two >> log; echo two"
            ),
        )
    };
    test("").is("PASS");
    test("|| true").fails_with(&["crash/inject/failed-fsync/log"]);
}
