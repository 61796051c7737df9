//! Tests of `--data` and `--here`, which crash directories other than the scratch data directory.

use std::fs;

use crate::support::*;

/// The check for a store whose `head` names a segment in the directory `wal`.
const CHECK_HEAD: &str = "[ -e wal/kept ] && { [ ! -e head ] || [ -e wal/segment ]; } && { [ -e head ] || [ ! -s \"$BROWNOUT_ACKS\" ]; }";

/// An environment with the directory `store/wal`, which holds the file `kept`.
fn with_wal() -> TestEnv {
    let env = TestEnv::new();
    fs::create_dir_all(env.path("store/wal")).unwrap();
    fs::write(env.path("store/wal/kept"), "kept\n").unwrap();
    env
}

#[track_caller]
fn assert_untouched(env: &TestEnv) {
    assert_eq!(fs::read_dir(env.path("store/wal")).unwrap().count(), 1);
    assert_eq!(env.read("store/wal/kept"), "kept\n");
}

/// Crashes a workload that creates a segment, runs `sync`, and then commits the head.
fn crash_head(env: &TestEnv, options: &[&str], sync: &str) -> RunOutput {
    let setup = format!("ln -s {} wal", env.path_string("store/wal"));
    let common = ["--setup", &setup, "--check", CHECK_HEAD, "--model", "ext4"];
    let workload = format!(": > wal/segment; {sync}; : > head; sync .; echo saved");
    env.crash(&[&common, options].concat(), &workload)
}

#[test]
fn a_sync_on_one_device_forces_nothing_on_another() {
    let (env, data) = (with_wal(), ["--data", "store/wal"]);
    crash_head(&env, &data, "sync .")
        .fails_with(&["crash/lost-create/store/wal/segment"])
        .snapshot_headlines()
        .says("fsync the directory \"store/wal\" after operation 1 (with it, all");
    crash_head(&env, &data, "sync -f .").is("FAIL");
    for sync in ["sync wal/", "sync -f wal/kept"] {
        crash_head(&env, &data, sync).is("PASS");
    }
    assert_untouched(&env);
    let remedy = format!("add --data {}", env.path_string("store/wal"));
    crash_head(&env, &[], "sync .").is("COULD-NOT-RUN").says(&format!("To crash it too, {remedy}"));
}

#[test]
fn evidence_replays_after_the_directory_is_gone() {
    let env = with_wal();
    crash_head(&env, &["--data", "store/wal", "--evidence", "evidence"], "sync -f .").is("FAIL");
    fs::remove_dir_all(env.path("store")).unwrap();
    env.run(&["replay", "evidence", "--keep-in", "kept"]).is("FAIL");
    assert_eq!(env.read("kept/data-1/kept"), "kept\n");
    env.run(&["crash", "--trace", "evidence"]).fails_with(&["crash/lost-create/store/wal/segment"]);
    assert!(!env.path("store").exists());
    env.run(&["crash", "--trace", "evidence", "--data", "kept"])
        .is("COULD-NOT-RUN")
        .says("Record the");
}

#[test]
fn faults_globs_and_the_built_in_rule_reach_a_project_s_directory() {
    let env = with_wal();
    let project = r#"
        [profile.quick]
        here = true
        data = ["store/wal"]
        [scenario.rule]
        workload = "cd store/wal; echo new > t; mv t kept"
        [scenario.fault]
        workload = "cd store/wal; echo new > t && { sync t; mv t kept; }"
        check = "grep -qxE 'kept|new' store/wal/kept"
        roles = { source-of-truth = "store/wal/kept" }
        only-paths = "store/wal"
        inject = "edquot"
    "#;
    fs::write(env.path("brownout.toml"), project).unwrap();
    env.run(&["run"]).fails_with(&[
        "crash/rule/lost-write/store/wal/kept",
        "crash/fault/inject/failed-fsync/store/wal/t",
    ]);
    assert_untouched(&env);
}

#[test]
fn the_controls_do_not_damage_a_check_that_is_in_the_data() {
    let env = with_wal();
    env.script("store/check", CHECK);
    env.script("store/accept", "true");
    let crash = |check: &str| {
        let mut command = env.command(BROWNOUT);
        command.current_dir(env.path("store")).args(["crash", "--here", "--data", "."]);
        env.run_command(command.args([
            "--setup",
            SETUP,
            "--check",
            check,
            "--",
            "sh",
            "-c",
            NO_DIRECTORY_SYNC,
        ]))
    };
    crash("./check").is("FAIL").says("the rename of t to f is not durable");
    crash("./accept").is("COULD-NOT-RUN").says("the check cannot fail");
    assert!(!env.path("store/f").exists());
}

#[test]
fn a_path_that_cannot_be_copied_is_could_not_run() {
    let env = with_wal();
    let workload = "echo new > store/wal/kept";
    for (options, cause) in [
        (&["--data", "absent"][..], "does not exist"),
        (&["--data", "store/wal/kept"], "is not a directory"),
        (&["--data", "store/wal", "--data", "store"], "is inside --data \"store\""),
        (&["--data", "."], "contains brownout's scratch space"),
        (&["--data", "store", "--on", "ext4"], "a single volume"),
    ] {
        env.crash(&[&["--here"], options].concat(), workload).is("COULD-NOT-RUN").says(cause);
    }
    let mut confined = env.command(env.compile("deny"));
    confined.args([
        "namespaces",
        BROWNOUT,
        "crash",
        "--here",
        "--data",
        "store",
        "--",
        "sh",
        "-c",
        workload,
    ]);
    env.run_command(&mut confined).is("COULD-NOT-RUN").says("needs a mount namespace");
    assert_untouched(&env);
}

#[test]
fn damage_at_rest_reaches_the_data_but_not_the_scripts() {
    let env = with_wal();
    env.script("store/verify", "grep -qx kept store/wal/kept");
    env.script("store/trust", "cat store/wal/kept");
    let crash = |recover: &str| {
        let options = ["--here", "--data", "store", "--inject", "bit-flip", "--recover", recover];
        let check = ["--check", "grep -qx kept store/wal/kept && ! grep -qv x store/new"];
        let setup = ["--setup", ": > store/new"];
        env.crash(
            &[&options[..], &check, &setup].concat(),
            "echo x > store/t; sync store/t; mv store/t store/new",
        )
    };
    let passed = crash("store/verify").is("PASS");
    assert_eq!(passed.count("states_damage_reported_count"), passed.count("states_damaged_count"));
    crash("store/trust").is("FAIL").says("store/wal/kept");
    assert_untouched(&env);
}
