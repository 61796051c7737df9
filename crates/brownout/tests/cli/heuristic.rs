//! The built-in rule, for runs with no check.

use crate::support::*;

fn unchecked(workload: &str) -> Ran {
    Lab::new().crash(&["--setup", SETUP], workload).says("heuristic")
}

#[test]
fn a_safe_save_passes() {
    unchecked(SAFE).is("PASS");
    unchecked("for v in a b c; do echo $v > t; sync t; mv t f; done; sync .").is("PASS");
    unchecked("mkdir t; echo a > t/x; sync t/x t; mv t d; sync .").is("PASS");
}

#[test]
fn a_file_that_can_be_empty_or_missing_fails() {
    unchecked("sed -i s/old/new/ f").finds(&["crash/lost-write/f"]).says("no whole version");
    unchecked("echo new > f; sync f").finds(&["crash/gap-after-resize/f"]).says("f is empty");
    unchecked("echo new > t; sync t; rm f; mv t f; sync .")
        .finds(&["crash/gap-after-unlink/f"])
        .says("f is missing");
}

#[test]
fn what_is_not_durable_at_exit_is_listed() {
    unchecked(NO_DIRECTORY_SYNC).is("WARN").says("f: name");
    unchecked("rm f").is("WARN").says("f: removal");
}

#[test]
fn it_judges_what_recovery_leaves() {
    let workload = "cp f t; sync t .; mv t undo; sync .; echo new > f; sync f; rm undo; sync .";
    unchecked(workload).is("FAIL");
    Lab::new()
        .crash(&["--setup", SETUP, "--recover", "[ ! -f undo ] || mv undo f"], workload)
        .is("PASS");
}

#[test]
fn with_no_file_to_judge_it_could_not_run() {
    Lab::new().crash(&[], "mkdir d").is("COULD-NOT-RUN").says("give a --check");
}
