//! Tests of the features for large programs: phases, path filters, budgets and receipts.

use crate::snapshot::assert_snapshot;
use crate::support::{SAFE_SAVE, SETUP, TestEnv};

/// A workload with two phases: the first saves `f` safely, and the second overwrites `g` in place.
const TWO_SAVES: &str = "set -e; echo first; echo new > t; sync t; mv t f; sync .; echo second; echo new > g; sync g; echo done";
const SETUP_AND_CHECK: [&str; 4] = [
    "--setup",
    "echo old > f; echo old > g",
    "--check",
    "grep -qxE 'old|new' f && grep -qxE 'old|new' g",
];

#[test]
fn crashes_and_faults_stay_within_the_selected_phase_or_paths() {
    let env = TestEnv::new();
    let test = |options: &[&str]| env.crash(&[&SETUP_AND_CHECK, options].concat(), TWO_SAVES);
    test(&["--phase-start", "sec*"]).is("FAIL");
    test(&["--only-path", "g"]).is("FAIL");
    test(&["--phase-start", "first", "--phase-end", "second"])
        .is("PASS")
        .says("from the line \"first\" up to the line \"second\"");
    test(&["--only-path", "f", "--inject", "enospc"]).is("PASS").says("paths f");
    let empty_selections = [
        test(&["--phase-start", "third"]),
        test(&["--only-path", "h"]),
        test(&["--phase-end", "first", "--only-path", "g"]),
    ];
    assert_snapshot(&empty_selections.map(|ran| ran.is("COULD-NOT-RUN").problems()).join("\n"));
}

#[test]
fn max_time_stops_a_huge_search_and_notes_that_it_is_not_repeatable() {
    let workload = format!("for n in $(seq 40); do echo $n > junk$n; done; {SAFE_SAVE}");
    let ran = TestEnv::new()
        .crash_save(&["--max-time", "4s", "--min-coverage", "0"], &workload)
        .says("will not repeat exactly")
        .says("sampled");
    assert!(["PASS", "WARN"].contains(&ran.verdict.as_str()), "{}", ran.text);
    assert!(ran.count("states_checked_count") > 0);
}

#[test]
fn one_unsafe_save_in_a_long_loop_is_found_with_a_small_budget() {
    let workload = "for n in $(seq 1000); do echo $n >> log; echo ok; [ $n != 570 ] || { echo new > f; sync f; }; done";
    let ran = TestEnv::new().crash(
        &["--setup", SETUP, "--check", "grep -qxE 'old|new' f", "--max-states", "40"],
        workload,
    );
    ran.is("FAIL").snapshot_headlines();
}

#[test]
fn a_receipt_counts_the_work_and_points_out_redundant_syncs() {
    let ran = TestEnv::new().crash_save(&[], "dd if=f of=copy bs=3 status=none; rm copy; echo new > t; sync t; sync t; mv t f; sync .; echo saved").is("PASS");
    let names = [
        "opens",
        "reads",
        "writes",
        "file_syncs",
        "directory_syncs",
        "idle_syncs",
        "renames",
        "removes",
    ];
    assert_eq!(names.map(|name| ran.count(&format!("{name}_count"))), [7, 3, 3, 2, 1, 1, 1, 1]);
    assert_eq!([ran.count("read_bytes"), ran.count("written_bytes")], [4, 8]);
    ran.says("1 sync made nothing durable");
}
