//! Tests of the built-in rule, which is used when there is no `--check`.

use crate::support::*;

const NOTES: &str = "seq 2000 > notes";

fn without_check(workload: &str) -> RunOutput {
    TestEnv::new().crash(&["--setup", SETUP], workload).says("heuristic")
}

fn with_notes(workload: &str) -> RunOutput {
    TestEnv::new().crash(&["--setup", NOTES], &format!("set -e; {workload}"))
}

#[track_caller]
fn assert_undecidable(ran: RunOutput, reason: &str) {
    let ran = ran.is("COULD-NOT-RUN").says(reason).says("--check");
    assert_eq!(ran.ids("could-not-run"), ["crash/undecidable"]);
}

#[test]
fn a_safe_save_passes() {
    without_check(SAFE_SAVE).is("PASS");
    without_check("for v in a b c; do echo $v > t; sync t; mv t f; done; sync .").is("PASS");
    without_check("mkdir t; echo a > t/x; sync t/x t; mv t d; sync .").is("PASS");
    without_check("mkdir d; echo new > d/t; sync d/t; mv d/t f; sync . d").is("PASS");
}

#[test]
fn a_file_that_can_be_empty_or_missing_fails() {
    without_check("sed -i s/old/new/ f")
        .fails_with(&["crash/lost-write/f"])
        .says("neither its old nor its new");
    without_check("echo new > f; sync f")
        .fails_with(&["crash/gap-after-resize/f"])
        .says("f is empty");
    without_check("echo new > t; sync t; rm f; mv t f; sync .").is("FAIL").says("f is missing");
    // A file that happens to have the same contents does not count as a copy.
    let twins = ["--setup", "echo old > f; echo old > g"];
    TestEnv::new().crash(&twins, "sed -i s/old/new/ f").fails_with(&["crash/lost-write/f"]);
    TestEnv::new()
        .crash(&twins, &format!("{SAFE_SAVE}; sed -i s/old/new/ g"))
        .fails_with(&["crash/lost-write/g"]);
}

#[test]
fn a_replacement_under_another_name_must_be_durable_before_the_original_is_removed() {
    with_notes("tr 1 2 < notes > out; rm notes").is("FAIL").says("notes is missing");
    with_notes("tr 1 2 < notes > out; sync out; rm notes").is("FAIL").says("out is missing");
    with_notes("cp notes copy; sync .; rm notes").is("FAIL");
    with_notes("tr 1 2 < notes > out; : > notes").is("FAIL").says("notes is empty");
    with_notes("text=$(cat notes); rm notes; echo $text > out; sync out .").is("FAIL");
    with_notes("tr 1 2 < notes > out; sync out .; rm notes; sync .").is("PASS");
    let each = "for f in notes more; do tr 1 2 < $f > $f.out; sync $f.out .; rm $f; done; sync .";
    TestEnv::new().crash(&["--setup", "seq 9 > notes; seq 99 > more"], each).is("PASS");
}

#[test]
fn a_file_that_is_read_after_it_was_removed_is_replaced_and_not_deleted() {
    with_notes("exec 3< notes; rm notes; gzip <&3 > notes.gz").is("FAIL");
}

#[test]
fn a_rotated_log_is_replaced_by_its_archive_and_not_by_the_new_log() {
    let reopen = "mv notes notes.1; sync .; echo line >> notes; sync notes .";
    with_notes(&format!("{reopen}; gzip notes.1")).is("FAIL").says("notes.1.gz");
    with_notes(&format!("{reopen}; gzip --synchronous notes.1; sync .")).is("PASS");
    let archive = "gzip -c notes > notes.1.gz";
    let restart = ": > notes; echo line >> notes; sync notes .";
    with_notes(&format!("{archive}; {restart}")).is("FAIL");
    with_notes(&format!("{archive}; sync notes.1.gz .; {restart}")).is("PASS");
    let renamed = format!("{archive}; echo header > t; sync t; mv t notes; sync .");
    assert_undecidable(with_notes(&renamed), "only some of the files");
    with_notes("cp notes notes.bak; echo short > t; sync t; mv t notes; sync . notes.bak")
        .is("PASS");
}

#[test]
fn a_small_synced_file_does_not_hide_the_replacement() {
    let workload =
        "text=$(cat notes); echo busy > status; sync status .; rm notes; echo $text > out";
    assert_undecidable(with_notes(workload), "only some of the files");
}

#[test]
fn a_replacement_that_is_finished_after_the_rename_is_undecidable() {
    let save = "exec 3> t; seq 999 >&3; sync t; mv t notes; sync .";
    assert_undecidable(with_notes(&format!("{save}; seq 9 >&3")), "buffer that was not flushed");
    with_notes(&format!("{save}; echo saved; seq 9 >&3; sync notes")).is("PASS");
}

#[test]
fn a_file_that_is_split_is_replaced_by_all_of_its_parts() {
    with_notes("split -l 100 notes; sync x* .; rm notes; sync .").is("PASS");
    with_notes("split -l 100 notes; rm notes").is("FAIL");
    // The one unsynced part is outside the 64 candidates that the rule searches.
    assert_undecidable(
        with_notes("split -l 20 notes; sync xa[b-z] x[b-z]? .; rm notes"),
        "many files",
    );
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
    with_notes("rm notes; sync .; date > stamp; sync stamp .").is("PASS");
    with_notes("cat notes > /dev/null; rm notes; sync .").is("PASS");
    with_notes("tr 1 2 < notes > out; sync out .").is("PASS");
    with_notes("mv notes notes.bak; sync .; seq 9 > notes; sync notes .; rm notes.bak; sync .")
        .is("PASS");
    with_notes("mv notes notes.bak; seq 9 > notes; rm notes.bak").is("FAIL");
    with_notes("seq 9 >> notes; sync notes").is("PASS");
    with_notes("ln notes notes.bak; seq 9 > t; sync t; mv t notes; sync .").is("PASS");
}

#[test]
fn a_tree_that_the_workload_creates_and_removes_is_verified_while_it_exists() {
    let test = |save: &str| {
        let make = "set -e; mkdir t; seq 9 > t/conf; sync t/conf t .";
        TestEnv::new().crash(&[], &format!("{make}; {save}; rm -r t; sync ."))
    };
    test("seq 20 > t/draft; mv t/draft t/conf").is("FAIL").says("t/conf");
    test("seq 20 > t/conf; sync t/conf").is("FAIL").says("t/conf is empty");
    test("seq 20 > t/draft; sync t/draft; mv t/draft t/conf").is("PASS");
    test("tr 1 2 < t/conf > t/out; rm t/conf").is("FAIL");
    assert_undecidable(test("tr 1 2 < t/conf > t/out; rm t/conf t/out"), "removes both");
    // In a test suite, one test's tree does not replace the previous test's tree.
    let tests = "for n in 1 2; do mkdir t; seq $n 9 > t/a; sync t/a t .; cat t/a >&2; rm -r t; done; sync .";
    with_notes(tests).is("PASS");
    let unnamed = |save: &str| {
        with_notes(&format!("mkdir t; seq 9 > t/c; sync t/c; {save}; rm -r t; sync ."))
    };
    assert_undecidable(unnamed("seq 3 > t/d; mv t/d t/c"), "its name was never durable");
    unnamed("seq 3 > t/d; sync t/d; mv t/d t/c").is("PASS");
}

#[test]
fn a_directory_that_replaces_another_must_be_durable_first() {
    let test = |sync: &str| {
        let swap = format!(
            "mkdir new; echo b > new/x; {sync}; mv d old; mv new d; sync .; rm -r old; sync ."
        );
        TestEnv::new().crash(&["--setup", "mkdir d; echo a > d/x"], &swap)
    };
    test("true").is("FAIL").says("d/x");
    test("sync new/x new").is("PASS");
}

#[test]
fn an_undecidable_workload_could_not_run_and_asks_for_a_check() {
    assert_undecidable(with_notes("echo x 1<> notes; sync notes"), "overwrites notes in place");
    let log = "for n in 1 2; do echo $n >> notes; sync notes; done";
    assert_undecidable(with_notes(log), "keeps a journal");
    let redo = "seq 9 | rev > redo; echo end >> redo; sync redo .; seq 9 > notes; sync notes; rm redo; sync .";
    assert_undecidable(with_notes(redo), "redo may be a journal");
    let split = "head -9 notes > a; tail -9 notes > b; sync a .; rm notes";
    assert_undecidable(with_notes(split), "only some of the files");
    assert_undecidable(TestEnv::new().crash(&[], "mkdir d"), "makes no file durable");
    if has_program("sqlite3") {
        for mode in ["DELETE", "TRUNCATE", "PERSIST", "WAL"] {
            let commits = format!(
                "sqlite3 db 'PRAGMA journal_mode={mode}; INSERT INTO t VALUES(1); INSERT INTO t VALUES(2)'"
            );
            let ran =
                TestEnv::new().crash(&["--setup", "sqlite3 db 'CREATE TABLE t(n)'"], &commits);
            assert_undecidable(ran, "overwrites db in place");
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
    without_check(NO_DIRECTORY_SYNC).is("WARN").says("f: name");
    without_check("rm f").is("WARN").says("f: removal");
}

#[test]
fn the_rule_applies_to_the_state_after_recovery() {
    let workload = "cp f t; sync t .; mv t undo; sync .; echo new > f; sync f; rm undo; sync .";
    assert_undecidable(without_check(workload), "f is empty, but undo");
    let test =
        |recover: &str| TestEnv::new().crash(&["--setup", SETUP, "--recover", recover], workload);
    test("[ ! -f undo ] || mv undo f").is("PASS");
    test("rm -f undo").is("FAIL");
}
