//! Tests of the JSON and JUnit reports, colour, and `--expect`.

use std::fs;
use std::io::Read;

use crate::support::*;

#[test]
fn json_has_the_promised_fields_for_every_verdict() {
    for (workload, verdict) in [(SAFE_SAVE, "pass"), (NO_SYNC, "fail"), ("false", "could-not-run")]
    {
        let ran = TestEnv::new().crash_save(&["--seed", "7"], workload);
        let json = &ran.json;
        assert_eq!(
            [&json["schema"], &json["command"], &json["verdict"]],
            ["brownout.report/1", "crash", verdict]
        );
        assert_eq!(json["seed"], 7);
        assert!(!ran.ids(verdict).is_empty());
        assert!(
            json["checks"].as_array().unwrap().iter().all(|check| check["message"].is_string())
        );
        assert_eq!(ran.count("states_checked_count") > 0, verdict != "could-not-run");
        assert!(json["counts"].as_object().unwrap().iter().all(|(name, value)| value.is_u64()
            && ["_count", "_ns", "_bytes"].iter().any(|unit| name.ends_with(unit))));
    }
}

#[test]
fn a_generated_seed_is_exact_in_any_json_parser() {
    assert!(TestEnv::new().crash_save(&[], SAFE_SAVE).json["seed"].as_u64().unwrap() < 1 << 53);
}

#[test]
fn junit_distinguishes_failures_from_errors_and_escapes_program_output() {
    let env = TestEnv::new();
    let check = format!("printf '<b>&\\033[2J\\001'; {CHECK}");
    env.crash(&["--setup", SETUP, "--check", &check, "--junit", "fail.xml"], NO_DIRECTORY_SYNC)
        .is("FAIL");
    let xml = env.read("fail.xml");
    assert!(
        xml.contains(r#"failures="1" errors="0""#)
            && xml.contains("crash/lost-rename/f")
            && xml.contains("&lt;b&gt;&amp;"),
        "{xml}"
    );
    assert!(!xml.contains(['\x1b', '\x01']));
    env.crash_save(&["--junit", "error.xml"], "false");
    assert!(env.read("error.xml").contains(r#"failures="0" errors="1""#));
}

#[test]
fn a_report_that_cannot_be_written_stops_the_run_before_it_starts() {
    let env = TestEnv::new();
    env.crash_save(&["--junit", "no/such/dir.xml"], &format!("touch {}", env.path_string("ran")))
        .is("COULD-NOT-RUN")
        .snapshot();
    assert!(!env.path("ran").exists());
}

#[test]
fn colour_follows_the_terminal_and_no_color() {
    let env = TestEnv::new();
    assert!(!env.run(&["doctor"]).text.contains('\x1b'));
    let on_terminal = |no_color: &str| {
        let (mut reader, writer) = brownout_sys::raw_terminal().unwrap();
        env.command(BROWNOUT)
            .arg("doctor")
            .env("TERM", "xterm")
            .env("NO_COLOR", no_color)
            .stdout(writer)
            .status()
            .unwrap();
        let mut text = Vec::new();
        // Reading a pseudo-terminal fails with EIO once the other side is closed.
        let _ = reader.read_to_end(&mut text);
        assert!(String::from_utf8_lossy(&text).contains("RESULT"));
        text.contains(&0x1b)
    };
    assert!(on_terminal("") && !on_terminal("1"));
}

#[test]
fn an_expected_failure_passes_with_its_reason_and_is_stale_once_it_is_fixed() {
    let env = TestEnv::new();
    fs::write(
        env.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'crash/lost-rename/*'\nreason = 'the manual allows it'\n",
    )
    .unwrap();
    let ran = env
        .crash_save(&["--expect", "known.toml"], NO_DIRECTORY_SYNC)
        .is("PASS")
        .says("the manual allows it");
    assert_eq!(ran.ids("expected"), ["crash/lost-rename/f"]);
    env.crash_save(&["--expect", "known.toml"], NO_SYNC).fails_with(&["crash/lost-write/f"]);
    env.crash_save(&["--expect", "known.toml"], SAFE_SAVE).is("WARN").snapshot();
    env.crash_save(&["--expect", "known.toml", "--deny-warnings"], SAFE_SAVE).is("FAIL");
}

#[test]
fn an_expectation_needs_a_reason() {
    let env = TestEnv::new();
    fs::write(env.path("known.toml"), "version = 1\n[[expect]]\nid = '*'\n").unwrap();
    env.crash_save(&["--expect", "known.toml"], NO_SYNC).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn a_usage_error_invalidates_old_reports_and_leaves_other_files_alone() {
    let env = TestEnv::new();
    let run = |line: &str| env.run_command(env.command(BROWNOUT).args(line.split(' ')));
    fs::write(env.path("a.rs"), "fn main() {}\n").unwrap();
    fs::write(
        env.path("prove.log"),
        "tests/chmod/00.t .. ok\nAll tests successful.\nFiles=1, Tests=1,\nResult: PASS\n",
    )
    .unwrap();
    let common = "--json j --junit=x --html h";
    let tables = "--markdown m --csv c";
    let bench = "bench --baseline true --candidate true --pairs 11 --warmup 0";
    for (good, bad, emptied) in [
        ("lint a.rs --sarif s", "lint --jbos 1 a.rs --sarif s", &["s"][..]),
        ("lint a.rs", "lnit a.rs", &[]),
        ("lint a.rs", "soak nbd://[ -d -r 0,8", &[]),
        (&format!("{bench} {tables}"), &format!("{bench} --on . {tables}"), &["m", "c"]),
        ("pjdfstest --prove-log prove.log --summary t", "pjdfstest --x --report t", &["t"]),
    ] {
        run(&format!("{good} {common}"));
        assert!(emptied.iter().all(|name| !env.read(name).is_empty()), "{good}");
        run(&format!("{bad} {common}")).is("COULD-NOT-RUN");
        assert!(emptied.iter().all(|name| env.read(name).is_empty()), "{bad}");
        assert!(
            ["j", "x", "h"].iter().all(|name| env.read(name).contains("did not start")),
            "{bad}"
        );
    }
    for (option, text) in [
        ("json", "assert report['schema'] == \"brownout.report/1\"\n"),
        ("json", "{\n  \"wanted\": {\n  \"schema\": \"brownout.report/1\",\n  \"command\": \"\"}}"),
        ("junit", "grep '<testsuites name=\"brownout lint\"' x\n"),
        ("html", "<!DOCTYPE html><html lang=\"en\"><head><title>Notes · brownout tips</title>"),
        ("markdown", "# Terms\n\n| what | is |\n|---|---|\n| a | b |\n"),
        (
            "markdown",
            "Ours:\n| claim | sentence | case | metric | samples | evidence | manifest |\n",
        ),
        ("csv", "case,scope,arm,name,attempt,owner\n"),
        ("summary", "Monday's run tested nothing, so repeat it.\n"),
    ] {
        fs::write(env.path("other"), text).unwrap();
        run(&format!("lint --typo --{option} other")).is("COULD-NOT-RUN");
        assert_eq!(env.read("other"), text);
    }
    run("lint a.rs --sarif s").is("PASS");
    let foreign = env.read("s").replace("\"name\": \"brownout\"", "\"name\": \"CodeQL\"");
    fs::write(env.path("s"), &foreign).unwrap();
    run("lint --sarif s --typo").is("COULD-NOT-RUN");
    assert_eq!(env.read("s"), foreign);

    run("lint a.rs --json j").is("PASS");
    let before = ["a.rs", "j"].map(|name| env.read(name));
    for line in ["lint --json a.rs", "compare --json j j", "crash --x -- cat --json j"] {
        run(line).is("COULD-NOT-RUN");
    }
    assert_eq!(["a.rs", "j"].map(|name| env.read(name)), before);
}
