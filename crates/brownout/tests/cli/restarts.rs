//! Tests of a kill or a failed sync, followed by a restart and then a power cut. The subject is a
//! log with a mark that counts its safe records. The recovery moves the mark to the end of the log.

use crate::snapshot::assert_snapshot;
use crate::support::{RunOutput, TestEnv, is_available};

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

const DROPPED_WRITE: &[&str] = &["crash/recovery/after-a-failed-sync/lost-write/log"];
const FAILS_SYNCS: &[&str] = &["--depth=2", "--inject=enospc"];
const EVICT: &str = "dd if=log iflag=nocache count=0";

#[test]
fn a_recovery_may_evict_dropped_pages_but_only_before_it_relies_on_them() {
    let (env, verify) = (TestEnv::new(), format!("{EVICT}; grep -q record log || exit 0"));
    test(&env, &format!("sync log; {verify}"), FAILS_SYNCS).is("PASS");
    test(&env, &format!("sync log; {EVICT}"), FAILS_SYNCS).fails_with(DROPPED_WRITE);

    let ignores_second_read = format!("sync log; {EVICT}; cat log");
    let found = test(&env, &ignores_second_read, &[FAILS_SYNCS, &["--evidence=late"]].concat());
    let ids = found.ids("fail");
    assert!(found.note(ids[0], "fix").contains("before the first read"), "{}", found.text);
    env.run(&["replay", "late"]).fails_with(&ids);
}

#[test]
fn only_the_calls_that_really_bypass_the_page_cache_show_the_disk() {
    let env = TestEnv::new();
    let program = env.compile_with("evict", &["-luring"]);
    if !is_available(env.command(&program).arg("probe").status().unwrap().success(), "io_uring") {
        return;
    }
    let recover = format!("{program} >> {}", env.path_string("seen"));
    let setup = ": > log; echo kept > f";
    let steps = ["--setup", setup, "--recover", &recover, "--check", "grep -q kept f"];
    let limits = ["--role=diagnostic=log", "--max-states=20", "--min-coverage=0", "--seed=1"];
    let workload = "tr '\\0' r < /dev/zero | dd of=log bs=32k count=1 iflag=fullblock conv=fsync";
    env.crash(&[&steps[..], &limits, FAILS_SYNCS].concat(), workload).is("WARN");
    let seen = env.read("seen");
    assert!(seen.contains("\ndirect direct-aio fadvise uring mapped-pageout \n"), "{seen}");
}

#[test]
fn dropped_pages_may_be_gone_before_any_recovery_starts() {
    // The recovery relies on the unsynced copy only if the log has its size and not its bytes.
    let recover = "if grep -q record log; then echo record 1<> log; sync log
        else [ -s log ] && grep -q record copy || exit 0; fi; echo 1 1<> mark";
    let check = "grep -q record log copy || grep -qx 0 mark";
    let setup = format!("{SETUP}; : > copy");
    let steps = ["--setup", &setup, "--recover", recover, "--check", check, "--evidence=evidence"];
    let (env, id) = (TestEnv::new(), "crash/recovery/after-a-kill/lost-write/copy");
    let workload = "set -e; echo record >> copy; echo record >> log; sync log copy";
    let found = env.crash(&[&steps, FAILS_SYNCS].concat(), workload).fails_with(&[id]);
    assert!(found.note(id, "first fault").contains("have been evicted"), "{}", found.text);
    env.run(&["replay", "evidence"]).fails_with(&[id]);
}

#[test]
fn a_commit_after_a_restart_must_not_rely_on_an_unsynced_name() {
    let check = r#"{ grep -q first wal || [ ! -s "$BROWNOUT_ACKS" ]; } &&
        [ "$(grep -c next wal)" -ge "$(wc -l < "$BROWNOUT_RECOVERY_ACKS")" ]"#;
    let (env, ids) = (TestEnv::new(), ["crash/recovery/after-a-kill/lost-create/wal"]);
    let run = |open: &str, more: &[&str]| {
        let recover = format!(
            r#"{open}; echo next >> wal; sync wal; echo next >> "$BROWNOUT_RECOVERY_ACKS""#
        );
        let options = ["--recover", &recover, "--check", check, "--depth=2"];
        env.crash(&[&options, more].concat(), "echo first > wal; sync wal .; echo saved")
    };
    let found = run("[ -e wal ] || { : > wal; sync .; }", &["--evidence=evidence"]);
    found.fails_with(&ids).says("acknowledged data lost");
    env.run(&["replay", "evidence", "--keep-in=kept"]).fails_with(&ids);
    assert_eq!(env.read("kept/recovery-acks"), "next\n");
    run(": >> wal; sync .", &[]).is("PASS");
    let removes_file = r#": >> wal; sync .; rm "$BROWNOUT_RECOVERY_ACKS""#;
    run(removes_file, &[]).is("COULD-NOT-RUN").says("Only append");
}
