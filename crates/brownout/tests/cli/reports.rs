//! JSON, JUnit, colour and expectations.

use std::fs;
use std::io::Read;

use crate::support::*;

#[test]
fn json_has_the_promised_fields_for_every_verdict() {
    for (workload, verdict) in [(SAFE, "pass"), (NO_SYNC, "fail"), ("false", "could-not-run")] {
        let ran = Lab::new().save(&["--seed", "7"], workload);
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
fn a_generated_seed_survives_any_json_reader() {
    assert!(Lab::new().save(&[], SAFE).json["seed"].as_u64().unwrap() < 1 << 53);
}

#[test]
fn junit_tells_failures_from_errors_and_escapes_what_programs_say() {
    let lab = Lab::new();
    let check = format!("printf '<b>&\\033[2J\\001'; {CHECK}");
    lab.crash(&["--setup", SETUP, "--check", &check, "--junit", "fail.xml"], NO_DIRECTORY_SYNC)
        .is("FAIL");
    let xml = lab.read("fail.xml");
    assert!(
        xml.contains(r#"failures="1" errors="0""#)
            && xml.contains("crash/lost-rename/f")
            && xml.contains("&lt;b&gt;&amp;"),
        "{xml}"
    );
    assert!(!xml.contains(['\x1b', '\x01']));
    lab.save(&["--junit", "error.xml"], "false");
    assert!(lab.read("error.xml").contains(r#"failures="0" errors="1""#));
}

#[test]
fn a_report_that_cannot_be_written_stops_the_run_before_it_starts() {
    let lab = Lab::new();
    lab.save(&["--junit", "no/such/dir.xml"], &format!("touch {}", lab.text("ran")))
        .is("COULD-NOT-RUN")
        .says("no/such/dir.xml");
    assert!(!lab.path("ran").exists());
}

#[test]
fn colour_follows_the_terminal_and_no_color() {
    let lab = Lab::new();
    assert!(!lab.run(&["doctor"]).text.contains('\x1b'));
    let on_terminal = |no_color: &str| {
        let (mut reader, writer) = brownout_sys::raw_terminal().unwrap();
        lab.command(BROWNOUT)
            .arg("doctor")
            .env("TERM", "xterm")
            .env("NO_COLOR", no_color)
            .stdout(writer)
            .status()
            .unwrap();
        let mut text = Vec::new();
        // A terminal's end is reported as an error.
        let _ = reader.read_to_end(&mut text);
        assert!(String::from_utf8_lossy(&text).contains("RESULT"));
        text.contains(&0x1b)
    };
    assert!(on_terminal("") && !on_terminal("1"));
}

#[test]
fn an_expected_failure_passes_with_its_reason_and_is_stale_once_it_is_fixed() {
    let lab = Lab::new();
    fs::write(
        lab.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'crash/lost-rename/*'\nreason = 'the manual allows it'\n",
    )
    .unwrap();
    let ran = lab
        .save(&["--expect", "known.toml"], NO_DIRECTORY_SYNC)
        .is("PASS")
        .says("the manual allows it");
    assert_eq!(ran.ids("expected"), ["crash/lost-rename/f"]);
    lab.save(&["--expect", "known.toml"], NO_SYNC).finds(&["crash/lost-write/f"]);
    lab.save(&["--expect", "known.toml"], SAFE).is("WARN").says("stale expectation");
    lab.save(&["--expect", "known.toml", "--deny-warnings"], SAFE).is("FAIL");
}

#[test]
fn an_expectation_needs_a_reason() {
    let lab = Lab::new();
    fs::write(lab.path("known.toml"), "version = 1\n[[expect]]\nid = '*'\n").unwrap();
    lab.save(&["--expect", "known.toml"], NO_SYNC).is("COULD-NOT-RUN").says("reason");
}

#[test]
fn a_refused_command_line_leaves_no_earlier_report_and_harms_no_other_file() {
    let lab = Lab::new();
    let run = |line: &str| lab.finish(lab.command(BROWNOUT).args(line.split(' ')));
    fs::write(lab.path("a.rs"), "fn main() {}\n").unwrap();
    fs::write(
        lab.path("prove.log"),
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
        assert!(emptied.iter().all(|name| !lab.read(name).is_empty()), "{good}");
        run(&format!("{bad} {common}")).is("COULD-NOT-RUN");
        assert!(emptied.iter().all(|name| lab.read(name).is_empty()), "{bad}");
        assert!(
            ["j", "x", "h"].iter().all(|name| lab.read(name).contains("did not start")),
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
        fs::write(lab.path("other"), text).unwrap();
        run(&format!("lint --typo --{option} other")).is("COULD-NOT-RUN");
        assert_eq!(lab.read("other"), text);
    }
    run("lint a.rs --sarif s").is("PASS");
    let foreign = lab.read("s").replace("\"name\": \"brownout\"", "\"name\": \"CodeQL\"");
    fs::write(lab.path("s"), &foreign).unwrap();
    run("lint --sarif s --typo").is("COULD-NOT-RUN");
    assert_eq!(lab.read("s"), foreign);

    run("lint a.rs --json j").is("PASS");
    let before = ["a.rs", "j"].map(|name| lab.read(name));
    for line in ["lint --json a.rs", "compare --json j j", "crash --x -- cat --json j"] {
        run(line).is("COULD-NOT-RUN");
    }
    assert_eq!(["a.rs", "j"].map(|name| lab.read(name)), before);
}
