//! `brownout expectations` and `brownout compare`.

use std::fs;

use crate::posix::FaultFs;
use crate::support::Lab;

const CASES: [&str; 2] = ["--include", "rmdir/dir-that*,xattr/create-*"];

#[test]
fn a_run_is_adopted_once_its_reasons_are_given_and_a_fix_makes_them_stale() {
    let Some(fs) = FaultFs::new() else { return };
    fs.posix("rmdir-errno", &[&CASES[..], &["--evidence", "first"]].concat()).is("FAIL");
    fs.0.run(&["expectations", "first"]).is("PASS").says("1 entry for 7 checks");
    fs.0.run(&["expectations", "first"]).is("COULD-NOT-RUN").says("already exists");
    let expect = ["--expect", "expectations.toml"];
    let again = |fault: &str| fs.posix(fault, &[CASES, expect].concat());
    again("rmdir-errno").is("COULD-NOT-RUN").says("empty reason");
    fs::write(
        fs.0.path("expectations.toml"),
        fs.0.read("expectations.toml").replace("reason = \"\"", "reason = \"a quirk\""),
    )
    .unwrap();
    assert_eq!(again("rmdir-errno").is("PASS").ids("expected").len(), 7);
    assert_eq!(again("").is("WARN").ids("warn").len(), 7);
    assert_eq!(again("no-xattr-flags").is("FAIL").ids("fail").len(), 3);
    // What was not selected may still fail.
    fs.posix("", &[["--include", "xattr/create-*"], expect].concat()).is("PASS");
}

fn report(lab: &Lab, name: &str, command: &str, checks: &[(&str, &str)]) {
    let checks: Vec<_> = checks.iter().map(|(id, status)| serde_json::json!({"id": id, "status": status, "message": format!("{status} {id}\n[[expect]]")})).collect();
    let text =
        serde_json::json!({"schema": "brownout.report/1", "command": command, "checks": checks});
    fs::write(lab.path(name), format!("\u{feff}{text}\r\n")).unwrap();
}

#[test]
fn only_what_has_begun_to_fail_fails_a_comparison() {
    let lab = Lab::new();
    report(
        &lab,
        "old",
        "posix",
        &[("a", "pass"), ("b", "fail"), ("c", "fail"), ("d", "pass"), ("e", "pass")],
    );
    report(
        &lab,
        "new",
        "posix",
        &[("a", "fail"), ("b", "pass"), ("c", "expected"), ("d", "skipped")],
    );
    let ran = lab.run(&["compare", "old", "new"]).finds(&["a"]).says("b no longer fails");
    assert_eq!(
        (ran.ids("warn"), ran.count("still_failing_count"), ran.count("fixed_count")),
        (vec!["d", "e"], 1, 1)
    );
    lab.run(&["compare", "old", "old"]).is("PASS");
    report(&lab, "other", "crash", &[("a", "pass")]);
    report(&lab, "killed", "posix", &[("a", "pass"), ("run/unfinished", "could-not-run")]);
    fs::write(lab.path("junk"), "{").unwrap();
    for (name, words) in [
        ("other", "one command"),
        ("killed", "did not finish"),
        ("junk", "is no report"),
        ("absent", "cannot read"),
    ] {
        lab.run(&["compare", "old", name]).is("COULD-NOT-RUN").says(words);
    }
}

#[test]
fn hostile_ids_and_messages_stay_text_in_the_file() {
    let lab = Lab::new();
    report(&lab, "run", "crash", &[("crash/\"*\"\n", "fail")]);
    lab.run(&["expectations", "run", "out"]).is("PASS");
    fs::write(lab.path("out"), lab.read("out").replace("reason = \"\"", "reason = \"r\"")).unwrap();
    fs::create_dir(lab.path("mnt")).unwrap();
    assert_eq!(
        lab.run(&["posix", "mnt", "--include", "statfs/*", "--expect", "out"]).ids("warn"),
        ["expectations/stale/crash/\"[*]\"\n"]
    );
}
