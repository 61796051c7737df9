//! `--inject` on the workload.

use std::collections::BTreeSet;
use std::fs;

use crate::support::{BROWNOUT, CHECK, Lab, NO_DIRECTORY_SYNC, Ran, SAFE, SETUP, has};

const APPENDED: &str = r#"v=$(xargs < f); [ "$v" = 'old data new' ] || { [ "$v" = 'old data' ] && [ ! -s "$BROWNOUT_ACKS" ]; }"#;

#[track_caller]
fn append(lab: &Lab, flaw: &str, options: &[&str]) -> Ran {
    lab.run(
        &[
            &["crash", "--setup", "echo old data > f", "--check", APPENDED],
            options,
            &["--", "./append", flaw],
        ]
        .concat(),
    )
}

fn lab() -> Option<Lab> {
    has("cc").then(Lab::new).inspect(|lab| drop(lab.compile("append")))
}

#[test]
fn each_kind_of_fault_finds_the_flaw_that_was_planted_for_it() {
    let Some(lab) = lab() else { return };
    for (kind, flaw, id) in [
        ("eio", "sync", "failed-fsync/temporary"),
        ("eio", "sync-again", "failed-fsync/temporary"),
        ("eio", "range", "failed-sync_file_range/temporary"),
        ("eio", "directory", "failed-fsync/."),
        ("enospc", "write", "failed-write/temporary"),
        ("edquot", "write", "failed-write/temporary"),
        ("eacces", "access", "failed-access/f"),
        ("enomem", "access", "failed-access/f"),
        ("eintr", "interrupted", "failed-read/f"),
        ("short-read", "one-read", "short-read/f"),
        ("short-write", "one-write", "short-write/temporary"),
        ("corrupt-read", "trusting", "corrupt-read/f"),
    ] {
        let (id, evidence) = (format!("crash/inject/{id}"), format!("{kind}-{flaw}"));
        append(&lab, flaw, &[]).is("PASS");
        append(&lab, flaw, &["--inject", kind, "--evidence", &evidence]).finds(&[&id]);
        lab.run(&["replay", &evidence]).finds(&[&id]);
    }
}

#[test]
fn a_program_that_fails_loudly_passes() {
    let Some(lab) = lab() else { return };
    let ran = append(
        &lab,
        "",
        &["--inject", "eio,enospc,edquot,eacces,eintr,enomem,short-read,short-write,corrupt-read"],
    )
    .is("PASS");
    assert!(
        ran.count("faults_reported_count") > 10
            && ran.count("faults_fired_count") > ran.count("faults_reported_count")
    );
    assert_eq!((ran.count("faults_unfired_count"), ran.ids("skipped")), (0, vec![]));
}

#[test]
fn a_lying_sync_voids_the_acknowledgements_and_fails_only_if_it_is_named() {
    let Some(lab) = lab() else { return };
    let id = "crash/inject/lying-fsync/temporary";
    // All that a lost rename can do is to break a promise.
    append(&lab, "", &["--inject", "lying-dir-sync"]).is("PASS");
    append(&lab, "", &["--inject", "lying-file-sync", "--evidence", "named"]).finds(&[id]);
    lab.run(&["replay", "named"]).finds(&[id]);
    let ran = append(&lab, "", &["--inject", "all", "--evidence", "all"]).is("WARN");
    assert_eq!(ran.ids("warn"), [id]);
    lab.run(&["replay", "all"]).is("WARN");
}

#[test]
fn a_workload_that_never_gives_up_hangs() {
    let Some(lab) = lab() else { return };
    let ran = append(&lab, "insist", &["--inject", "edquot", "--workload-timeout", "1"]);
    ran.finds(&["crash/inject/failed-write/temporary"])
        .says("fails with EDQUOT from then on, the workload hangs");
}

#[test]
fn a_call_gets_only_errors_that_it_can_return_and_only_in_the_data_directory() {
    let lab = Lab::new();
    let workload = format!(
        "exec 2>> {0}; echo x > {1} && cat {1} >/dev/null || echo outside >&2; set -e; echo new > t; sync t; mv t f; sync .; echo saved",
        lab.text("log"),
        lab.text("other")
    );
    lab.save(&["--inject", "eio,enospc,eacces"], &workload).is("WARN");
    let log = lab.read("log");
    let errors = |of: &str| -> BTreeSet<&str> {
        log.lines()
            .filter(|line| line.contains(of))
            .filter_map(|line| line.rsplit(": ").next())
            .collect()
    };
    assert_eq!(
        errors("error syncing 't'"),
        ["Input/output error", "No space left on device"].into()
    );
    assert_eq!(errors("error opening 't'"), ["Input/output error", "Permission denied"].into());
    assert_eq!(errors("cannot create t").len(), 3);
    assert!(!log.contains("outside"));
}

#[test]
fn a_fault_that_never_fires_is_no_pass() {
    let lab = Lab::new();
    lab.save(&["--inject", "short-read"], SAFE).is("COULD-NOT-RUN").says("no fault fired");
    // Only the recording and the two surveys make the extra file.
    let fickle = format!(
        "set -e; echo >> {0}; [ $(wc -l < {0}) -gt 3 ] || mkdir extra; {SAFE}",
        lab.text("runs")
    );
    let ran = lab
        .save(&["--inject", "enospc,short-read"], &fickle)
        .is("WARN")
        .says("mkdir 1 of extra by mkdir");
    assert_eq!(
        (ran.count("faults_unfired_count"), ran.ids("skipped")),
        (1, vec!["crash/inject/workload/unfired", "crash/inject/kinds"])
    );
    assert_eq!(ran.count("fault_sites_count"), ran.count("fault_sites_reached_count") + 1);
}

#[test]
fn a_workload_that_cannot_run_twice_cannot_be_given_faults() {
    let lab = Lab::new();
    let once = format!("mkdir {} || exit; {SAFE}", lab.text("once"));
    lab.save(&["--inject", "eio"], &once).is("COULD-NOT-RUN").says("ran again with no fault");
    lab.crash(&["--inject", "eio"], "set -e; date +%N > t; sync t; mv t f; sync .")
        .is("COULD-NOT-RUN")
        .says("Give a --check");
}

#[test]
fn the_built_in_rule_sees_what_an_ignored_error_does() {
    let test =
        |workload: &str| Lab::new().crash(&["--setup", SETUP, "--inject", "enospc"], workload);
    test(&format!("set -e; {SAFE}")).is("PASS");
    test(SAFE).is("FAIL").says("when the write of t fails with ENOSPC");
}

#[test]
fn what_fails_with_no_fault_is_reported_once() {
    Lab::new()
        .save(&["--inject", "eio"], &format!("set -e; {NO_DIRECTORY_SYNC}"))
        .finds(&["crash/lost-rename/f"]);
}

#[test]
fn every_run_reads_the_same_stdin() {
    let lab = Lab::new();
    fs::write(lab.path("input"), "new\n").unwrap();
    let workload = "set -e; cat > t; sync t; mv t f; sync .; echo saved";
    let arguments = [
        "crash",
        "--evidence",
        "evidence",
        "--inject",
        "eio",
        "--setup",
        SETUP,
        "--check",
        CHECK,
        "--",
        "sh",
        "-c",
        workload,
    ];
    lab.finish(
        lab.command(BROWNOUT).args(arguments).stdin(fs::File::open(lab.path("input")).unwrap()),
    )
    .is("PASS");
    lab.run(&["crash", "--trace", "evidence", "--inject", "enospc"])
        .is("PASS")
        .says("faults into the workload");
}

#[test]
fn one_budget_bounds_all_stages_and_the_cores_change_nothing() {
    let lab = Lab::new();
    let test = |jobs: &str| {
        let options = [
            "--recover",
            "rm -f t",
            "--inject",
            "all",
            "--depth",
            "2",
            "--max-states",
            "60",
            "--seed",
            "5",
            "--jobs",
            jobs,
        ];
        let ran = lab.save(&options, "for n in 1 2 3; do echo $n >> log; done; echo new > t; sync t; mv t f; sync .; echo saved");
        assert!(ran.count("states_checked_count") <= 60, "{}", ran.text);
        (
            format!("{:?}", ["pass", "warn", "fail"].map(|status| ran.ids(status))),
            ran.count("states_checked_count"),
            ran.count("faults_fired_count"),
        )
    };
    assert_eq!(test("1"), test("3"));
}

#[test]
fn a_full_disk_stays_full_for_the_fallback() {
    let workload = "set -e; if echo new > t; then sync t; mv t f; else echo new > u || true; sync u; mv u f; fi; sync .; echo saved";
    Lab::new()
        .save(&["--inject", "enospc"], workload)
        .is("FAIL")
        .says("the write of t fails with ENOSPC from then on");
}

#[test]
fn an_expected_loss_does_not_excuse_an_ignored_sync_of_the_same_file() {
    let lab = Lab::new();
    fs::write(
        lab.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'crash/lost-write/*'\nreason = 'the last one is lazy'\n",
    )
    .unwrap();
    let check = r#"grep -q start log && while read -r line; do grep -q "$line" log || exit; done < "$BROWNOUT_ACKS""#;
    let options = [
        "--setup",
        "echo start > log",
        "--check",
        check,
        "--expect",
        "known.toml",
        "--inject",
        "enospc",
    ];
    let test = |guard: &str| {
        lab.crash(
            &options,
            &format!(
                "set -e; echo one >> log; sync log {guard}; echo one; echo two >> log; echo two"
            ),
        )
    };
    test("").is("PASS");
    test("|| true").finds(&["crash/inject/failed-fsync/log"]);
}
