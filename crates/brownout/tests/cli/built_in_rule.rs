//! Tests of the built-in rule, which is used when there is no `--check`.

use crate::snapshot::assert_snapshot;
use crate::support::*;

const NOTES: &str = "seq 2000 > notes";
const UNDECIDABLE: &str = "COULD-NOT-RUN";

/// Runs each workload after `setup`, asserts its verdict, and snapshots the rule's explanations.
#[track_caller]
fn assert_verdicts(setup: &str, cases: &[(&str, &str)]) {
    assert_verdicts_with(&["--setup", setup], cases);
}

#[track_caller]
fn assert_verdicts_with(options: &[&str], cases: &[(&str, &str)]) {
    let mut text = String::new();
    for (workload, verdict) in cases {
        let options = [options, &["--seed", "1"]].concat();
        let ran = TestEnv::new().crash(&options, &format!("set -e; {workload}")).is(verdict);
        if *verdict == UNDECIDABLE {
            assert_eq!(ran.ids("could-not-run"), ["crash/undecidable"]);
        }
        if *verdict != "PASS" {
            let reasons = ran.reasons(&["rule said"]);
            let lines: Vec<&str> =
                reasons.lines().filter(|line| !line.starts_with("warn")).collect();
            text += &format!("$ {workload}\n{}\n\n", lines.join("\n"));
        }
    }
    if !text.is_empty() {
        assert_snapshot(&text);
    }
}

#[test]
fn a_safe_save_passes() {
    assert_verdicts(
        SETUP,
        &[
            (SAFE_SAVE, "PASS"),
            ("for v in a b c; do echo $v > t; sync t; mv t f; done; sync .", "PASS"),
            ("mkdir t; echo a > t/x; sync t/x t; mv t d; sync .", "PASS"),
            ("mkdir d; echo new > d/t; sync d/t; mv d/t f; sync . d", "PASS"),
        ],
    );
}

#[test]
fn a_file_that_can_be_empty_or_missing_fails() {
    assert_verdicts(
        SETUP,
        &[
            ("sed -i s/old/new/ f", "FAIL"),
            ("echo new > f; sync f", "FAIL"),
            ("echo new > t; sync t; rm f; mv t f; sync .", "FAIL"),
        ],
    );
    // A file that happens to have the same contents does not count as a copy.
    let twins = ["--setup", "echo old > f; echo old > g"];
    let ran = TestEnv::new().crash(&twins, "sed -i s/old/new/ f");
    ran.fails_with(&["crash/lost-write/f"]).says("heuristic");
    let ran = TestEnv::new().crash(&twins, &format!("{SAFE_SAVE}; sed -i s/old/new/ g"));
    ran.fails_with(&["crash/lost-write/g"]);
}

#[test]
fn a_replacement_under_another_name_must_be_durable_before_the_original_is_removed() {
    assert_verdicts(
        NOTES,
        &[
            ("tr 1 2 < notes > out; rm notes", "FAIL"),
            ("tr 1 2 < notes > out; sync out; rm notes", "FAIL"),
            ("cp notes copy; sync .; rm notes", "FAIL"),
            ("tr 1 2 < notes > out; : > notes", "FAIL"),
            ("text=$(cat notes); rm notes; echo $text > out; sync out .", "FAIL"),
            ("tr 1 2 < notes > out; sync out .; rm notes; sync .", "PASS"),
        ],
    );
    let each = "for f in notes more; do tr 1 2 < $f > $f.out; sync $f.out .; rm $f; done; sync .";
    assert_verdicts("seq 9 > notes; seq 99 > more", &[(each, "PASS")]);
}

#[test]
fn a_file_that_is_read_after_it_was_removed_is_replaced_and_not_deleted() {
    assert_verdicts(NOTES, &[("exec 3< notes; rm notes; gzip <&3 > notes.gz", "FAIL")]);
}

#[test]
fn a_rotated_log_is_replaced_by_its_archive_and_not_by_the_new_log() {
    let reopen = "mv notes notes.1; sync .; echo line >> notes; sync notes .";
    let archive = "gzip -c notes > notes.1.gz";
    let restart = ": > notes; echo line >> notes; sync notes .";
    assert_verdicts(
        NOTES,
        &[
            (&format!("{reopen}; gzip notes.1"), "FAIL"),
            (&format!("{reopen}; gzip --synchronous notes.1; sync ."), "PASS"),
            (&format!("{archive}; {restart}"), "FAIL"),
            (&format!("{archive}; sync notes.1.gz .; {restart}"), "PASS"),
            (&format!("{archive}; echo header > t; sync t; mv t notes; sync ."), UNDECIDABLE),
            ("cp notes notes.bak; echo short > t; sync t; mv t notes; sync . notes.bak", "PASS"),
        ],
    );
}

#[test]
fn a_small_synced_file_does_not_hide_the_replacement() {
    let workload =
        "text=$(cat notes); echo busy > status; sync status .; rm notes; echo $text > out";
    assert_verdicts(NOTES, &[(workload, UNDECIDABLE)]);
}

#[test]
fn a_replacement_that_is_finished_after_the_rename_is_undecidable() {
    let save = "exec 3> t; seq 999 >&3; sync t; mv t notes; sync .";
    assert_verdicts(
        NOTES,
        &[
            (&format!("{save}; seq 9 >&3"), UNDECIDABLE),
            (&format!("{save}; echo saved; seq 9 >&3; sync notes"), "PASS"),
        ],
    );
}

#[test]
fn a_file_that_is_split_is_replaced_by_all_of_its_parts() {
    let test = |workload: &str| TestEnv::new().crash(&["--setup", NOTES], workload);
    test("split -l 400 notes; sync x* .; rm notes; sync .").is("PASS");
    test("split -l 400 notes; rm notes").is("FAIL");
    // The one unsynced part is outside the 64 candidates that the rule searches.
    let ran = test("split -l 28 notes; sync xa[b-z] x[b-z]? .; rm notes");
    assert_eq!(ran.is(UNDECIDABLE).says("many files").ids("could-not-run"), ["crash/undecidable"]);
}

#[test]
fn a_read_through_a_private_mapping_counts_and_the_finding_replays() {
    if !has_program("python3") {
        return;
    }
    let workload = "import mmap, os; f = open('notes'); m = mmap.mmap(f.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ); \
                    g = open('out', 'wb'); g.write(m[::-1]); g.close(); os.remove('notes')";
    let env = TestEnv::new();
    env.run(&["crash", "--setup", NOTES, "--evidence", "ev", "--", "python3", "-c", workload])
        .is("FAIL");
    env.run(&["replay", "ev"]).is("FAIL").says("notes is missing");
    env.run(&["crash", "--trace", "ev"]).is("FAIL");
}

#[test]
fn a_deletion_and_a_half_written_file_beside_its_original_are_not_losses() {
    assert_verdicts(
        NOTES,
        &[
            ("rm notes; sync .; date > stamp; sync stamp .", "PASS"),
            ("cat notes > /dev/null; rm notes; sync .", "PASS"),
            ("tr 1 2 < notes > out; sync out .", "PASS"),
            (
                "mv notes notes.bak; sync .; seq 9 > notes; sync notes .; rm notes.bak; sync .",
                "PASS",
            ),
            ("mv notes notes.bak; seq 9 > notes; rm notes.bak", "FAIL"),
            ("seq 9 >> notes; sync notes", "PASS"),
            ("ln notes notes.bak; seq 9 > t; sync t; mv t notes; sync .", "PASS"),
        ],
    );
}

#[test]
fn a_tree_that_the_workload_creates_and_removes_is_verified_while_it_exists() {
    let durable =
        |save| format!("mkdir t; seq 9 > t/conf; sync t/conf t .; {save}; rm -r t; sync .");
    assert_verdicts_with(
        &[],
        &[
            (&durable("seq 20 > t/draft; mv t/draft t/conf"), "FAIL"),
            (&durable("seq 20 > t/conf; sync t/conf"), "FAIL"),
            (&durable("seq 20 > t/draft; sync t/draft; mv t/draft t/conf"), "PASS"),
            (&durable("tr 1 2 < t/conf > t/out; rm t/conf"), "FAIL"),
            (&durable("tr 1 2 < t/conf > t/out; rm t/conf t/out"), UNDECIDABLE),
        ],
    );
    // In a test suite, one test's tree does not replace the previous test's tree.
    let tests = "for n in 1 2; do mkdir t; seq $n 9 > t/a; sync t/a t .; cat t/a >&2; rm -r t; done; sync .";
    let unnamed = |save| format!("mkdir t; seq 9 > t/c; sync t/c; {save}; rm -r t; sync .");
    assert_verdicts(
        NOTES,
        &[
            (tests, "PASS"),
            (&unnamed("seq 3 > t/d; mv t/d t/c"), UNDECIDABLE),
            (&unnamed("seq 3 > t/d; sync t/d; mv t/d t/c"), "PASS"),
        ],
    );
}

#[test]
fn a_directory_that_replaces_another_must_be_durable_first() {
    let swap = |sync| {
        format!("mkdir new; echo b > new/x; {sync}; mv d old; mv new d; sync .; rm -r old; sync .")
    };
    assert_verdicts(
        "mkdir d; echo a > d/x",
        &[(&swap("true"), "FAIL"), (&swap("sync new/x new"), "PASS")],
    );
}

#[test]
fn an_undecidable_workload_could_not_run_and_asks_for_a_check() {
    let redo = "seq 9 | rev > redo; echo end >> redo; sync redo .; seq 9 > notes; sync notes; rm redo; sync .";
    assert_verdicts(
        NOTES,
        &[
            ("echo x 1<> notes; sync notes", UNDECIDABLE),
            ("for n in 1 2; do echo $n >> notes; sync notes; done", UNDECIDABLE),
            (redo, UNDECIDABLE),
            ("head -9 notes > a; tail -9 notes > b; sync a .; rm notes", UNDECIDABLE),
        ],
    );
    TestEnv::new().crash(&[], "mkdir d").is(UNDECIDABLE).snapshot();
    if has_program("sqlite3") {
        for mode in ["DELETE", "TRUNCATE", "PERSIST", "WAL"] {
            let commits = format!(
                "sqlite3 db 'PRAGMA journal_mode={mode}; INSERT INTO t VALUES(1); INSERT INTO t VALUES(2)'"
            );
            let ran =
                TestEnv::new().crash(&["--setup", "sqlite3 db 'CREATE TABLE t(n)'"], &commits);
            let ran = ran.is(UNDECIDABLE).says("overwrites db in place");
            assert_eq!(ran.ids("could-not-run"), ["crash/undecidable"]);
        }
    }
}

#[test]
fn a_proven_loss_outranks_an_undecidable_state() {
    let setup = format!("{SETUP}; {NOTES}");
    TestEnv::new()
        .crash(&["--setup", &setup], "echo x 1<> notes; sed -i s/old/new/ f")
        .fails_with(&["crash/lost-write/f"]);
}

#[test]
fn what_is_not_durable_at_exit_is_listed() {
    let test = |workload: &str| TestEnv::new().crash(&["--setup", SETUP], workload).is("WARN");
    assert_snapshot(
        &[NO_DIRECTORY_SYNC, "rm f"].map(|workload| test(workload).problems()).join("\n"),
    );
}

#[test]
fn the_rule_applies_to_the_state_after_recovery() {
    let workload = "cp f t; sync t .; mv t undo; sync .; echo new > f; sync f; rm undo; sync .";
    assert_verdicts(SETUP, &[(workload, UNDECIDABLE)]);
    let test =
        |recover: &str| TestEnv::new().crash(&["--setup", SETUP, "--recover", recover], workload);
    test("[ ! -f undo ] || mv undo f").is("PASS");
    test("rm -f undo").is("FAIL");
}
