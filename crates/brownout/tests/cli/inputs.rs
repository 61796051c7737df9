//! Tests of check commands that depend on something that a crash state does not include.

use crate::support::*;

/// Runs a workload that saves `f` without syncs, and also writes a file outside the data directory.
fn writes_outside(env: &TestEnv, check: &str) -> RunOutput {
    let [outside, check] = [env.path_string("outside"), format!("{check}; {CHECK}")];
    let check = check.replace("OUTSIDE", &outside);
    env.crash(&["--setup", SETUP, "--check", &check], &format!("echo row > {outside}; {NO_SYNC}"))
}

#[test]
fn a_check_that_reads_outside_data_is_could_not_run_before_any_finding() {
    for check in ["grep -q row OUTSIDE || exit 1", "[ -s OUTSIDE ] || exit 1"] {
        let ran = writes_outside(&TestEnv::new(), check).is("COULD-NOT-RUN").says("/outside");
        assert_eq!(ran.ids("could-not-run"), ["crash/control/outside-data"]);
        assert_eq!(ran.count("states_checked_count"), 0);
    }
}

#[test]
fn a_listing_a_symlink_a_marker_and_a_backup_outside_are_data_too() {
    let test = |workload: &str, recover: &str, check: &str| {
        let env = TestEnv::new();
        let expand = |text: &str| text.replace("OUTSIDE", &env.path_string("outside"));
        std::fs::create_dir(env.path("outside")).unwrap();
        let (recover, check) = (expand(recover), expand(&format!("{check}; {CHECK}")));
        let options = ["--setup", SETUP, "--recover", &recover, "--check", &check];
        env.crash(&options, &expand(&format!("{workload}; {SAFE_SAVE}")))
            .ids("could-not-run")
            .concat()
    };
    let refused = "crash/control/outside-data";
    assert_eq!(test("echo row > OUTSIDE/row", "true", "ls OUTSIDE"), refused);
    assert_eq!(test("ln -s new OUTSIDE/link", "true", "readlink OUTSIDE/link"), refused);
    let marker = ": > OUTSIDE/marker; rm -f OUTSIDE/marker";
    assert_eq!(test(marker, "true", "[ ! -e OUTSIDE/marker ] || exit 1"), refused);
    let restore = "grep -qxE 'old|new' f || cp OUTSIDE/backup f";
    assert_eq!(test("echo new > OUTSIDE/backup", restore, "true"), refused);
    // A recovery may create the same marker itself, and may print a log when it rejects a state.
    assert!(test(marker, &format!("[ ! -e OUTSIDE/marker ] && {marker}"), "true").is_empty());
    let complain = "grep -qxE 'old|new' f || cat OUTSIDE/log";
    assert!(test("echo started > OUTSIDE/log", complain, "true").is_empty());
}

#[test]
fn a_log_or_a_scratch_file_outside_the_directory_is_not_data() {
    for check in ["true", "echo checked >> OUTSIDE", "date > OUTSIDE; cat OUTSIDE"] {
        writes_outside(&TestEnv::new(), check).is("FAIL");
    }
}

#[test]
fn a_stored_recording_lists_outside_data_but_not_runtime_caches() {
    let env = TestEnv::new();
    let test = |dir: &str| {
        let file = format!("{}/code", env.path_string(dir));
        let workload = format!("mkdir {}; echo 1 > {file}; {SAFE_SAVE}", env.path_string(dir));
        let evidence = format!("{dir}.evidence");
        env.crash_save(&["--evidence", &evidence], &workload);
        env.run(&["crash", "--trace", &evidence, "--check", &format!("cat {file}; {CHECK}")])
    };
    test("store").is("COULD-NOT-RUN").says("store/code");
    test("go-builder").is("COULD-NOT-RUN");
    test("__pycache__").is("PASS");
    test("go-build123").is("PASS");
}

#[test]
fn a_check_that_reads_acknowledgements_needs_some() {
    // This check command reads the acknowledgements only while the data is old.
    let ran = TestEnv::new().crash_save(&[], &format!("{{ {NO_SYNC}; }} >&2")).is("COULD-NOT-RUN");
    assert_eq!(ran.snapshot_headlines().ids("could-not-run"), ["crash/control/acknowledgements"]);
    let banner = format!("echo starting; {{ {NO_SYNC}; }} >&2");
    assert_eq!(
        TestEnv::new().crash_save(&[], &banner).ids("could-not-run"),
        ["crash/control/acknowledgements"]
    );
    let atomic = ["--setup", SETUP, "--check", "grep -qxE 'old|new' f"];
    TestEnv::new().crash(&atomic, "echo new > t; sync t; mv t f").is("PASS");
}

#[test]
fn buffered_acknowledgements_cannot_be_used_to_test_durability() {
    let workload = "echo new > t; sync t; mv t f; sync .; printf 'saved 1\\nsaved 2\\n' | cat";
    TestEnv::new().crash_save(&[], workload).is("COULD-NOT-RUN").snapshot_headlines();
    TestEnv::new()
        .crash(&["--setup", SETUP, "--check", "grep -qxE 'old|new' f"], workload)
        .is("WARN");
}

#[test]
fn an_error_message_on_stdout_is_not_mistaken_for_an_acknowledgement() {
    let workload = "echo new > t && sync t && mv t f && sync . && echo saved || echo write failed";
    let ran = TestEnv::new().crash_save(&["--inject", "enospc"], workload).is("COULD-NOT-RUN");
    ran.says("\"write failed\"");
    let strict = CHECK.replace("[ ! -s", "! grep -q saved").replace("ACKS\" ]", "ACKS\"");
    let options = ["--setup", SETUP, "--check", &strict, "--inject", "enospc"];
    TestEnv::new().crash(&options, workload).is("PASS").says("\"write failed\"");
}
