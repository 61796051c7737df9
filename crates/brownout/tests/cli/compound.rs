//! Tests of a second fault or crash during recovery, on a store that compacts its segments. Each
//! deliberate bug passes a plain crash test, fails with the second fault, and replays. The correct
//! store survives every fault.

use crate::snapshot::assert_snapshot;
use crate::support::{RunOutput, TestEnv, has_program};

const SETUP: &str = "for n in 1 2 3; do echo $n > seg-$n; done; echo old > meta";
const CHECK: &str = r#"
    found=$(ls | grep -E '^(seg-.|merged|marker|report)$' | xargs)
    case $found/$(cat meta) in
      'seg-1 seg-2 seg-3/old') [ ! -s "$BROWNOUT_ACKS" ] && [ "$(cat seg-*)" = "$(seq 3)" ] && echo rolled-back ;;
      'merged report/new') [ "$(cat merged)" = "$(seq 3)" ] && echo committed ;;
      *) echo "neither generation: $found" >&2; false ;;
    esac > "$BROWNOUT_OUTCOME""#;

/// The notes that tell the history of a failure.
const HISTORY: &[&str] =
    &["first fault", "recovery fault", "verdict", "outcome", "check said", "last intact", "fix"];

/// The compiled `segments` program, and the arguments of its workload.
struct SegmentStore {
    env: TestEnv,
    program: String,
    workload: &'static [&'static str],
}

impl SegmentStore {
    fn new(workload: &'static [&'static str]) -> Option<Self> {
        let env = TestEnv::new();
        has_program("cc").then(|| Self { program: env.compile("segments"), env, workload })
    }

    #[track_caller]
    fn test(&self, bug: &str, options: &[&str]) -> RunOutput {
        let recover = format!("exec {} recover {bug}", self.program);
        let steps = [
            "crash",
            "--seed",
            "1",
            "--max-states",
            "300",
            "--min-coverage=0",
            "--allow-refusals",
            "--setup",
            SETUP,
            "--recover",
            &recover,
            "--check",
            CHECK,
        ];
        self.env.run(&[&steps, options, &["--", &self.program], self.workload].concat())
    }

    /// Asserts that `bug` needs `options` to be found, has the findings `ids`, and replays.
    #[track_caller]
    fn assert_finds(&self, bug: &str, options: &[&str], ids: &[&str]) -> RunOutput {
        self.test(bug, &[]).is("PASS");
        let found =
            self.test(bug, &[options, &["--evidence", "evidence"]].concat()).fails_with(ids);
        self.env.run(&["replay", "evidence"]).fails_with(ids);
        found
    }
}

#[test]
fn the_correct_store_survives_every_fault_and_a_second_crash() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    for options in
        [["--inject", "eio,eacces,enospc,enomem,short-read,corrupt-read"], ["--depth", "2"]]
    {
        assert_eq!(store.test("", &options).ids("fail"), [""; 0]);
    }
    store.test("", &["--inject", "all", "--depth", "2"]).is("WARN");
}

#[test]
fn a_failed_stat_that_is_taken_for_absence_leaves_a_stale_segment_with_no_marker() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    let id = "crash/recovery/failed-stat/seg-#";
    let found = store.assert_finds("stat", &["--inject", "eio,eacces"], &[id]);
    assert_snapshot(&found.reasons(HISTORY));

    // The fixed recovery no longer makes that call, so the stored fault cannot fire.
    let fixed = format!("exec {} recover", store.program);
    store
        .env
        .run(&["replay", "evidence", "--recover", &fixed])
        .is("COULD-NOT-RUN")
        .says("the fault never fired");
}

#[test]
fn finds_a_failed_open_after_a_dropped_directory_sync() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    let (options, id) =
        (["--inject", "eio,lying-dir-sync"], "crash/recovery/after-a-lie/failed-open/meta");
    let found = store.test("open", &options).is("FAIL");
    assert!(found.note(id, "first fault").contains("the fsync of . succeeds and does nothing"));
    assert!(found.ids("fail").contains(&id) && !store.test("", &options).ids("fail").contains(&id));
}

#[test]
fn finds_a_mishandled_allocation_failure_in_recovery() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    store.assert_finds(
        "allocation",
        &["--inject", "enomem"],
        &["crash/recovery/failed-allocate/memory"],
    );
}

#[test]
fn finds_a_second_crash_during_a_rollback() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    let id = "crash/recovery/lost-unlink/merged";
    assert_snapshot(&store.assert_finds("rollback", &["--depth", "2"], &[id]).reasons(HISTORY));
}

#[test]
fn finds_ignored_errors_while_the_recovery_writes_its_report() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    let ids = [
        "fsync/report.tmp",
        "write/report.tmp",
        "rename/report",
        "open/report.tmp",
        "close/report.tmp",
    ]
    .map(|id| format!("crash/recovery/failed-{id}"));
    store.assert_finds("report", &["--inject", "enospc"], &ids.each_ref().map(String::as_str));
}

#[test]
fn a_persistent_fault_defeats_a_single_retry() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    store
        .assert_finds("retry", &["--inject", "eio"], &["crash/recovery/failed-unlink/seg-#"])
        .says("fails with EIO from then on");
}

#[test]
fn a_short_or_corrupt_read_makes_the_recovery_trust_a_stale_file() {
    let Some(store) = SegmentStore::new(&["compact"]) else { return };
    let ids = ["crash/recovery/short-read/meta", "crash/recovery/corrupt-read/meta"];
    store.assert_finds("pair", &["--inject", "short-read,corrupt-read"], &ids);
}

#[test]
fn finds_a_refusal_that_is_skipped_when_quarantining_fails() {
    let Some(store) = SegmentStore::new(&["compact", "in-place"]) else { return };
    let found = store.assert_finds(
        "refusal",
        &["--inject", "eacces"],
        &["crash/recovery/failed-open/quarantine"],
    );
    assert!(found.says("ends as refused BadMarker").count("states_refused_count") > 0);
    assert_eq!(store.test("", &["--inject", "eacces"]).ids("fail"), [""; 0]);
}

#[test]
fn a_bug_that_takes_three_crashes_needs_a_depth_of_three() {
    // Each recovery renames the data to the next name, and only the move from `b` is unsafe.
    let recover = r#"
        if [ -e b ]; then mv b c; cp c f; rm c; sync f .
        elif [ -e a ]; then mv a b; sync .; cp b f; sync f .; rm b; sync .
        elif [ -e c ]; then cp c f; sync f .; rm c; fi"#;
    let options =
        ["--setup", "echo old > f", "--recover", recover, "--check", "grep -qxE 'old|new' f"];
    let (env, workload) = (TestEnv::new(), "echo new > t; sync t; mv t a; sync .");
    env.crash(&[&options[..], &["--depth", "2"]].concat(), workload).is("PASS");
    let found = env
        .crash(&[&options[..], &["--depth", "3", "--evidence", "evidence"]].concat(), workload)
        .is("FAIL");
    let ids = found.ids("fail");
    assert_eq!(found.note(ids[0], "recovery fault").lines().count(), 2);
    env.run(&["replay", "evidence", "--keep-in", "kept"]).fails_with(&ids);
    assert!(!["old\n", "new\n"].contains(&&*env.read("kept/data/f")));
}

#[test]
fn a_fault_and_then_a_second_crash_are_found_only_together() {
    let recover = "if [ -e log ]; then cp log t || exit; sync t; mv t f && sync . && rm log; fi";
    let options =
        ["--setup", "echo old > f", "--recover", recover, "--check", "grep -qxE 'old|new' f"];
    let (env, workload) =
        (TestEnv::new(), "set -e; echo new > draft; sync draft; mv draft log; sync .");
    let test = |more: &[&str]| env.crash(&[&options, more].concat(), workload);
    test(&["--depth", "2"]).is("PASS");
    test(&["--inject", "enospc"]).is("PASS");
    let id = "crash/recovery/failed-fsync/t";
    let found =
        test(&["--inject", "enospc", "--depth", "2", "--evidence", "evidence"]).fails_with(&[id]);
    assert!(found.note(id, "recovery fault").contains("then the power fails"));
    env.run(&["replay", "evidence"]).fails_with(&[id]);
}

#[test]
fn a_depth_with_no_recovery_to_crash_is_not_a_plain_pass() {
    TestEnv::new()
        .crash_save(&["--depth", "2"], crate::support::SAFE_SAVE)
        .is("COULD-NOT-RUN")
        .snapshot();
}
