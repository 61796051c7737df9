//! Tests of a kill or a failed sync, followed by a restart and then a power cut. The subject is a
//! log with a mark that counts its safe records. The recovery moves the mark to the end of the log.

use crate::snapshot::assert_snapshot;
use crate::support::{RunOutput, TestEnv};

const SETUP: &str = ": > log; echo 0 > mark";
const WORKLOAD: &str = "set -e; echo record >> log; sync log; echo saved";
const CHECK: &str = r#"read -r mark < mark; read -r line < log
case $mark/$line in
    [01]/record) ;;
    0/*) [ ! -s "$BROWNOUT_ACKS" ] ;;
    *) echo "the mark is ahead of the log"; false ;;
esac"#;
const NOTES: &[&str] = &["first fault", "recovery fault", "check said", "last intact", "fix"];

/// Tests the store whose recovery runs `secure` before it relies on the log.
#[track_caller]
fn test(env: &TestEnv, secure: &str, options: &[&str]) -> RunOutput {
    let recover = format!(
        r#"set -e; read -r line < log || [ -r log ]; [ "$line" = record ] || exit 0; {secure}; echo 1 1<> mark"#
    );
    let steps = ["--setup", SETUP, "--recover", &recover, "--check", CHECK, "--only-path=log"];
    env.crash(&[&steps, options].concat(), WORKLOAD)
}

#[test]
fn a_recovery_must_sync_what_a_killed_process_wrote() {
    let (env, ids) = (TestEnv::new(), ["crash/recovery/after-a-kill/lost-write/log"]);
    test(&env, ":", &[]).is("PASS");
    let found = test(&env, ":", &["--depth=2", "--evidence", "evidence"]).fails_with(&ids);
    assert_snapshot(&found.reasons(NOTES));
    env.run(&["replay", "evidence"]).fails_with(&ids);
    assert!(test(&env, "sync log", &["--depth=2"]).is("PASS").count("restarts_crashed_count") > 0);
}

#[test]
fn a_recovery_must_rewrite_what_a_failed_sync_dropped() {
    let (env, ids) = (TestEnv::new(), ["crash/recovery/after-a-failed-sync/lost-write/log"]);
    let options = ["--depth=2", "--inject=enospc"];
    let found = test(&env, "sync log", &[&options[..], &["--evidence", "evidence"]].concat());
    assert_snapshot(&found.fails_with(&ids).reasons(NOTES));
    env.run(&["replay", "evidence"]).fails_with(&ids);
    test(&env, "echo record 1<> log; sync log", &options).is("PASS");
}

#[test]
fn a_killed_recovery_needs_a_depth_of_three() {
    // Only a recovery that finds the copy of an earlier one removes the log without a sync.
    let recover = "[ -e log ] || exit 0
        sync .; if ! cmp -s log f; then cat log > f; sync f; fi; rm log";
    let options =
        ["--setup", "echo old > f", "--recover", recover, "--check", "grep -qxE 'old|new' f"];
    let (env, workload) = (TestEnv::new(), "echo new > t; sync t; mv t log; sync .");
    let test = |more: &[&str]| env.crash(&[&options, more].concat(), workload);
    let id = "crash/recovery/after-a-kill/lost-write/f";
    test(&["--depth=2"]).is("PASS");
    let found = test(&["--depth=3", "--evidence", "evidence"]);
    assert!(found.note(id, "recovery fault").contains("is killed after"));
    env.run(&["replay", "evidence"]).fails_with(&found.ids("fail"));
}

#[test]
fn a_recovery_that_evicts_dropped_pages_before_it_reads_them_is_could_not_run() {
    let (env, ids) = (TestEnv::new(), ["crash/recovery/after-a-failed-sync/lost-write/log"]);
    let (options, evict) = (["--depth=2", "--inject=enospc"], "dd if=log iflag=nocache count=0");
    let reads_again = format!("sync log; {evict}; grep -q record log || exit 0");
    let ran = test(&env, &reads_again, &options).is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ids, "{}", ran.text);
    // An eviction after the only read comes too late.
    test(&env, &format!("sync log; {evict}"), &options).fails_with(&ids);
}
