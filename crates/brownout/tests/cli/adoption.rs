//! Tests of `brownout expectations` and `brownout compare`.

use std::fs;

use crate::posix::FaultFs;
use crate::snapshot::assert_snapshot;
use crate::support::TestEnv;

const CASES: [&str; 2] = ["--include", "rmdir/dir-that*,xattr/create-*"];

#[test]
fn generated_expectations_need_reasons_and_go_stale_after_a_fix() {
    let Some(fs) = FaultFs::new() else { return };
    fs.posix("rmdir-errno", &[&CASES[..], &["--evidence", "first"]].concat()).is("FAIL");
    fs.0.run(&["expectations", "first"]).is("PASS").snapshot_all();
    fs.0.run(&["expectations", "first"]).is("COULD-NOT-RUN").snapshot();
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
    // An expectation for a case that was not selected is not stale.
    fs.posix("", &[["--include", "xattr/create-*"], expect].concat()).is("PASS");
}

fn write_report(env: &TestEnv, name: &str, command: &str, checks: &[(&str, &str)]) {
    let checks: Vec<_> = checks.iter().map(|(id, status)| serde_json::json!({"id": id, "status": status, "message": format!("{status} {id}\n[[expect]]")})).collect();
    let text =
        serde_json::json!({"schema": "brownout.report/1", "command": command, "checks": checks});
    fs::write(env.path(name), format!("\u{feff}{text}\r\n")).unwrap();
}

#[test]
fn compare_fails_only_for_newly_failing_checks() {
    let env = TestEnv::new();
    write_report(
        &env,
        "old",
        "posix",
        &[("a", "pass"), ("b", "fail"), ("c", "fail"), ("d", "pass"), ("e", "pass")],
    );
    write_report(
        &env,
        "new",
        "posix",
        &[("a", "fail"), ("b", "pass"), ("c", "expected"), ("d", "skipped")],
    );
    let ran = env.run(&["compare", "old", "new"]).fails_with(&["a"]).snapshot_all();
    assert_eq!(
        (ran.ids("warn"), ran.count("still_failing_count"), ran.count("fixed_count")),
        (vec!["d", "e"], 1, 1)
    );
    env.run(&["compare", "old", "old"]).is("PASS");
    write_report(&env, "other", "crash", &[("a", "pass")]);
    write_report(&env, "killed", "posix", &[("a", "pass"), ("run/unfinished", "could-not-run")]);
    fs::write(env.path("junk"), "{").unwrap();
    let errors = ["other", "killed", "junk", "absent"]
        .map(|name| env.run(&["compare", "old", name]).is("COULD-NOT-RUN").problems());
    assert_snapshot(&errors.join("\n"));
}

#[test]
fn special_characters_are_escaped_in_generated_expectations() {
    let env = TestEnv::new();
    write_report(&env, "run", "crash", &[("crash/\"*\"\n", "fail")]);
    env.run(&["expectations", "run", "out"]).is("PASS");
    fs::write(env.path("out"), env.read("out").replace("reason = \"\"", "reason = \"r\"")).unwrap();
    fs::create_dir(env.path("mnt")).unwrap();
    assert_eq!(
        env.run(&["posix", "mnt", "--include", "statfs/*", "--expect", "out"]).ids("warn"),
        ["expectations/stale/crash/\"[*]\"\n"]
    );
}
