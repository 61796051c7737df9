//! A second failure during recovery, on a store that compacts its segments. Each flaw passes a
//! plain crash test, fails the compound one, replays, and passes once it is mended.

use crate::support::{Lab, Ran, has};

const SETUP: &str = "for n in 1 2 3; do echo $n > seg-$n; done; echo old > meta";
const CHECK: &str = r#"
    found=$(ls | grep -E '^(seg-.|merged|marker|report)$' | xargs)
    case $found/$(cat meta) in
      'seg-1 seg-2 seg-3/old') [ ! -s "$BROWNOUT_ACKS" ] && [ "$(cat seg-*)" = "$(seq 3)" ] && echo rolled-back ;;
      'merged report/new') [ "$(cat merged)" = "$(seq 3)" ] && echo committed ;;
      *) echo "neither generation: $found" >&2; false ;;
    esac > "$BROWNOUT_OUTCOME""#;

struct Store {
    lab: Lab,
    program: String,
    workload: &'static [&'static str],
}

impl Store {
    fn new(workload: &'static [&'static str]) -> Option<Self> {
        let lab = Lab::new();
        has("cc").then(|| Self { program: lab.compile("segments"), lab, workload })
    }

    #[track_caller]
    fn test(&self, flaw: &str, options: &[&str]) -> Ran {
        let recover = format!("exec {} recover {flaw}", self.program);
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
        self.lab.run(&[&steps, options, &["--", &self.program], self.workload].concat())
    }

    #[track_caller]
    fn shows(&self, flaw: &str, options: &[&str], ids: &[&str]) -> Ran {
        self.test(flaw, &[]).is("PASS");
        let found = self.test(flaw, &[options, &["--evidence", "evidence"]].concat()).finds(ids);
        self.lab.run(&["replay", "evidence"]).finds(ids);
        assert_eq!(self.test("", options).ids("fail"), [""; 0]);
        found
    }
}

#[test]
fn a_failed_stat_that_is_taken_for_absence_leaves_a_stale_segment_with_no_marker() {
    let Some(store) = Store::new(&["compact"]) else { return };
    let id = "crash/recovery/failed-stat/seg-#";
    let found = store
        .shows("stat", &["--inject", "eio,eacces"], &[id])
        .says("neither generation: merged report seg-");
    assert!(found.note(id, "first fault").starts_with("the power fails after operation"));
    assert!(found.note(id, "recovery fault").starts_with("the stat of seg-"));
    assert!(found.note(id, "verdict").starts_with("it reports success"));
    assert!(found.note(id, "last intact").ends_with("(unlink marker)"));

    // The mended recovery no longer makes that call, so the old schedule shows nothing.
    let mended = format!("exec {} recover", store.program);
    store
        .lab
        .run(&["replay", "evidence", "--recover", &mended])
        .is("COULD-NOT-RUN")
        .says("the fault never fired");
    store.test("", &["--inject", "all", "--depth", "2"]).is("WARN");
}

#[test]
fn an_error_while_reopening_after_a_dropped_directory_sync() {
    let Some(store) = Store::new(&["compact"]) else { return };
    let (options, id) =
        (["--inject", "eio,lying-dir-sync"], "crash/recovery/after-a-lie/failed-open/meta");
    let found = store.test("open", &options).is("FAIL");
    assert!(found.note(id, "first fault").contains("the fsync of . succeeds and does nothing"));
    assert!(found.ids("fail").contains(&id) && !store.test("", &options).ids("fail").contains(&id));
}

#[test]
fn a_failed_allocation_while_classifying() {
    let Some(store) = Store::new(&["compact"]) else { return };
    store.shows("allocation", &["--inject", "enomem"], &["crash/recovery/failed-allocate/memory"]);
}

#[test]
fn a_second_crash_during_a_rollback() {
    let Some(store) = Store::new(&["compact"]) else { return };
    let id = "crash/recovery/lost-unlink/merged";
    let found = store.shows("rollback", &["--depth", "2"], &[id]).says("fsync the directory");
    assert!(
        found.note(id, "recovery fault").contains("after operation 2 (unlink marker) and loses")
    );
}

#[test]
fn a_failure_while_persisting_the_report_of_a_recovery() {
    let Some(store) = Store::new(&["compact"]) else { return };
    let ids = [
        "fsync/report.tmp",
        "write/report.tmp",
        "rename/report",
        "open/report.tmp",
        "close/report.tmp",
    ]
    .map(|id| format!("crash/recovery/failed-{id}"));
    store.shows("report", &["--inject", "enospc"], &ids.each_ref().map(String::as_str));
}

#[test]
fn a_failure_that_lasts_defeats_one_retry() {
    let Some(store) = Store::new(&["compact"]) else { return };
    store
        .shows("retry", &["--inject", "eio"], &["crash/recovery/failed-unlink/seg-#"])
        .says("fails with EIO from then on");
}

#[test]
fn a_short_or_corrupt_read_of_a_stale_pair_picks_the_wrong_one() {
    let Some(store) = Store::new(&["compact"]) else { return };
    let ids = ["crash/recovery/short-read/meta", "crash/recovery/corrupt-read/meta"];
    store.shows("pair", &["--inject", "short-read,corrupt-read"], &ids);
}

#[test]
fn a_failure_while_turning_an_unprovable_state_into_a_refusal() {
    let Some(store) = Store::new(&["compact", "in-place"]) else { return };
    let found =
        store.shows("refusal", &["--inject", "eacces"], &["crash/recovery/failed-open/quarantine"]);
    assert!(found.says("ends as refused BadMarker").count("states_refused_count") > 0);
}

#[test]
fn a_bug_that_takes_three_crashes_needs_a_depth_of_three() {
    // Each recovery moves the data on to the next name, and only the last move is careless.
    let recover = r#"
        if [ -e b ]; then mv b c; cp c f; rm c; sync f .
        elif [ -e a ]; then mv a b; sync .; cp b f; sync f .; rm b; sync .
        elif [ -e c ]; then cp c f; sync f .; rm c; fi"#;
    let options =
        ["--setup", "echo old > f", "--recover", recover, "--check", "grep -qxE 'old|new' f"];
    let (lab, workload) = (Lab::new(), "echo new > t; sync t; mv t a; sync .");
    lab.crash(&[&options[..], &["--depth", "2"]].concat(), workload).is("PASS");
    let found = lab
        .crash(&[&options[..], &["--depth", "3", "--evidence", "evidence"]].concat(), workload)
        .is("FAIL");
    let ids = found.ids("fail");
    assert_eq!(found.note(ids[0], "recovery fault").lines().count(), 2);
    lab.run(&["replay", "evidence", "--keep-in", "kept"]).finds(&ids);
    assert!(!["old\n", "new\n"].contains(&&*lab.read("kept/data/f")));
}

#[test]
fn a_fault_and_then_a_second_crash_are_found_only_together() {
    let recover = "if [ -e log ]; then cp log t || exit; sync t; mv t f && sync . && rm log; fi";
    let options =
        ["--setup", "echo old > f", "--recover", recover, "--check", "grep -qxE 'old|new' f"];
    let (lab, workload) =
        (Lab::new(), "set -e; echo new > draft; sync draft; mv draft log; sync .");
    let test = |more: &[&str]| lab.crash(&[&options, more].concat(), workload);
    test(&["--depth", "2"]).is("PASS");
    test(&["--inject", "enospc"]).is("PASS");
    let id = "crash/recovery/failed-fsync/t";
    let found =
        test(&["--inject", "enospc", "--depth", "2", "--evidence", "evidence"]).finds(&[id]);
    assert!(found.note(id, "recovery fault").contains("then the power fails"));
    lab.run(&["replay", "evidence"]).finds(&[id]);
}

#[test]
fn a_depth_with_no_recovery_to_crash_is_not_a_plain_pass() {
    Lab::new()
        .save(&["--depth", "2"], crate::support::SAFE)
        .is("COULD-NOT-RUN")
        .says("--depth has nothing to crash");
}
