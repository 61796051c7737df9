//! Runs whose check depends on something that a crash state does not hold.

use crate::support::*;

/// Saves `f` carelessly, which would be a finding, and also writes `outside`.
fn writes_outside(lab: &Lab, check: &str) -> Ran {
    let [outside, check] = [lab.text("outside"), format!("{check}; {CHECK}")];
    let check = check.replace("OUTSIDE", &outside);
    lab.crash(&["--setup", SETUP, "--check", &check], &format!("echo row > {outside}; {NO_SYNC}"))
}

#[test]
fn data_outside_the_directory_that_the_check_reads_is_refused_before_any_finding() {
    for check in ["grep -q row OUTSIDE || exit 1", "[ -s OUTSIDE ] || exit 1"] {
        let ran = writes_outside(&Lab::new(), check).is("COULD-NOT-RUN").says("/outside");
        assert_eq!(ran.ids("could-not-run"), ["crash/control/outside-data"]);
        assert_eq!(ran.count("states_checked_count"), 0);
    }
}

#[test]
fn a_listing_a_symlink_a_marker_and_a_backup_outside_are_data_too() {
    let test = |workload: &str, recover: &str, check: &str| {
        let lab = Lab::new();
        let expand = |text: &str| text.replace("OUTSIDE", &lab.text("outside"));
        std::fs::create_dir(lab.path("outside")).unwrap();
        let (recover, check) = (expand(recover), expand(&format!("{check}; {CHECK}")));
        let options = ["--setup", SETUP, "--recover", &recover, "--check", &check];
        lab.crash(&options, &expand(&format!("{workload}; {SAFE}"))).ids("could-not-run").concat()
    };
    let refused = "crash/control/outside-data";
    assert_eq!(test("echo row > OUTSIDE/row", "true", "ls OUTSIDE"), refused);
    assert_eq!(test("ln -s new OUTSIDE/link", "true", "readlink OUTSIDE/link"), refused);
    let marker = ": > OUTSIDE/marker; rm -f OUTSIDE/marker";
    assert_eq!(test(marker, "true", "[ ! -e OUTSIDE/marker ] || exit 1"), refused);
    let restore = "grep -qxE 'old|new' f || cp OUTSIDE/backup f";
    assert_eq!(test("echo new > OUTSIDE/backup", restore, "true"), refused);
    // A recovery may make the same marker for itself, and print the log of a state that it gives up on.
    assert!(test(marker, &format!("[ ! -e OUTSIDE/marker ] && {marker}"), "true").is_empty());
    let complain = "grep -qxE 'old|new' f || cat OUTSIDE/log";
    assert!(test("echo started > OUTSIDE/log", complain, "true").is_empty());
}

#[test]
fn a_log_or_a_scratch_file_outside_the_directory_is_not_data() {
    for check in ["true", "echo checked >> OUTSIDE", "date > OUTSIDE; cat OUTSIDE"] {
        writes_outside(&Lab::new(), check).is("FAIL");
    }
}

#[test]
fn a_stored_recording_knows_its_outside_data_and_a_runtimes_cache_is_none() {
    let lab = Lab::new();
    let test = |dir: &str| {
        let file = format!("{}/code", lab.text(dir));
        let workload = format!("mkdir {}; echo 1 > {file}; {SAFE}", lab.text(dir));
        let evidence = format!("{dir}.evidence");
        lab.save(&["--evidence", &evidence], &workload);
        lab.run(&["crash", "--trace", &evidence, "--check", &format!("cat {file}; {CHECK}")])
    };
    test("store").is("COULD-NOT-RUN").says("store/code");
    test("go-builder").is("COULD-NOT-RUN");
    test("__pycache__").is("PASS");
    test("go-build123").is("PASS");
}

#[test]
fn a_check_that_reads_acknowledgements_needs_some() {
    // This check looks at them only while the data is old.
    let ran = Lab::new().save(&[], &format!("{{ {NO_SYNC}; }} >&2")).is("COULD-NOT-RUN");
    assert_eq!(ran.says("not to stderr").ids("could-not-run"), ["crash/control/acknowledgements"]);
    let banner = format!("echo starting; {{ {NO_SYNC}; }} >&2");
    assert_eq!(
        Lab::new().save(&[], &banner).ids("could-not-run"),
        ["crash/control/acknowledgements"]
    );
    let atomic = ["--setup", SETUP, "--check", "grep -qxE 'old|new' f"];
    Lab::new().crash(&atomic, "echo new > t; sync t; mv t f").is("PASS");
}

#[test]
fn acknowledgements_that_a_buffer_held_back_support_no_verdict_on_durability() {
    let workload = "echo new > t; sync t; mv t f; sync .; printf 'saved 1\\nsaved 2\\n' | cat";
    Lab::new().save(&[], workload).is("COULD-NOT-RUN").says("held in a buffer");
    Lab::new().crash(&["--setup", SETUP, "--check", "grep -qxE 'old|new' f"], workload).is("WARN");
}

#[test]
fn an_error_message_on_stdout_is_not_taken_for_a_broken_promise() {
    let workload = "echo new > t && sync t && mv t f && sync . && echo saved || echo write failed";
    let ran = Lab::new().save(&["--inject", "enospc"], workload).is("COULD-NOT-RUN");
    ran.says("\"write failed\"").says("errors to stderr");
    let strict = CHECK.replace("[ ! -s", "! grep -q saved").replace("ACKS\" ]", "ACKS\"");
    let options = ["--setup", SETUP, "--check", &strict, "--inject", "enospc"];
    Lab::new().crash(&options, workload).is("PASS").says("\"write failed\"");
}
