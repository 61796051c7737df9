//! Tests every command in a broken environment, and brownout's own evidence under a power failure.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use crate::support::{BROWNOUT, SAFE_SAVE, TestEnv, eventually, has_program, is_root};

/// One passing command line for each command, to be run in a [`prepared_env`].
const COMMANDS: [&str; 14] = [
    "crash --trace e",
    "run",
    "posix mnt --include mkdir/on-*",
    "pjdfstest --self-test",
    "soak disk -d -y -r 0,64 --operations 50",
    "bench --baseline true --candidate true --pairs 1 --warmup 0",
    "gate",
    "lint a.rs",
    "merge s",
    "compare e e",
    "report e",
    "verify e",
    "doctor",
    "demo",
];
/// The commands that have no `--evidence` option.
const WITHOUT_EVIDENCE: [&str; 5] = ["compare", "report", "verify", "doctor", "demo"];

fn prepared_env() -> TestEnv {
    let env = crate::posix::env();
    env.crash_save(&["--evidence", "e"], SAFE_SAVE).is("PASS");
    env.run(&["crash", "--trace", "e", "--shard", "1/1", "--evidence", "s"]).is("PASS");
    let project = "version = 1\n[scenario.a]\nworkload = 'echo a > t; sync t; mv t f; sync .'\n\
                   [[gate]]\nname = 'g'\nrun = 'true'\ncontrol = 'false'\n";
    for (name, text) in
        [("brownout.toml", project), ("a.rs", "fn f() {}"), ("disk", &"\0".repeat(1 << 20))]
    {
        fs::write(env.path(name), text).unwrap();
    }
    env
}

fn command(env: &TestEnv, line: &str) -> Command {
    let mut command = env.command(BROWNOUT);
    command.args(line.split(' '));
    command
}

#[test]
fn unwritable_stdout_keeps_the_verdict_but_an_unwritable_report_is_could_not_run() {
    let env = prepared_env();
    let reports = ["--json", "--junit", "--html"].into_iter().cycle();
    for (line, report) in COMMANDS.into_iter().zip(reports) {
        let normal = env.run_command(&mut command(&env, line));
        let status = Some(if normal.verdict == "COULD-NOT-RUN" { 2 } else { 0 });
        assert!(status == Some(0) || line.starts_with("bench"), "{}", normal.text);
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        let full = File::create("/dev/full").unwrap();
        assert_eq!(
            command(&env, line).stdout(closed).stderr(full).status().unwrap().code(),
            status,
            "{line}"
        );
        env.run_command(command(&env, line).args([report, "/dev/full"]))
            .is("COULD-NOT-RUN")
            .says("No space left");
    }
}

#[test]
fn evidence_on_a_full_disk_is_could_not_run() {
    if !(is_root() && has_program("unshare")) {
        return;
    }
    let env = prepared_env();
    fs::create_dir(env.path("small")).unwrap();
    // With one free page the first events can be written, and with none they cannot.
    for filler in ["4k", "8k"] {
        let script = format!(
            r#"mount -t tmpfs -o size=8k none small && head -c {filler} /dev/zero > small/filler && exec "$@""#
        );
        for line in COMMANDS
            .into_iter()
            .filter(|line| !WITHOUT_EVIDENCE.iter().any(|name| line.starts_with(name)))
        {
            let mut command = env.command("unshare");
            command.args(["--mount", "sh", "-c", &script, "sh", BROWNOUT]).args(line.split(' '));
            env.run_command(command.args(["--evidence", "small/e"]))
                .is("COULD-NOT-RUN")
                .says("No space left");
        }
    }
}

#[test]
fn a_user_with_no_home_and_no_terminal_gets_the_same_verdicts() {
    if !(is_root() && has_program("setpriv") && has_program("setsid")) {
        return;
    }
    let env = prepared_env();
    fs::copy(BROWNOUT, env.path("brownout")).unwrap();
    assert!(env.command("chown").args(["-R", "65534:65534", "."]).status().unwrap().success());
    fs::set_permissions(env.path("tmp"), fs::Permissions::from_mode(0o1777)).unwrap();
    // Skip `crash`: a trace recorded by root has file owners that another user cannot set.
    for line in
        COMMANDS.into_iter().filter(|line| !line.starts_with("bench") && !line.starts_with("crash"))
    {
        let mut command = env.command("setsid");
        command.args([
            "-w",
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "./brownout",
        ]);
        let ran = env.run_command(
            command.args(line.split(' ')).env("HOME", "/nonexistent").stdin(Stdio::null()),
        );
        assert!(["PASS", "WARN"].contains(&ran.verdict.as_str()), "{}", ran.text);
    }
}

#[test]
fn evidence_after_a_power_failure_is_intact_or_reported_as_unfinished() {
    let env = TestEnv::new();
    fs::write(env.path("a.rs"), "fn f() {}").unwrap();
    // Once the verdict is printed, the evidence must be intact. Before that it may be unsealed, and
    // must then be reported as could-not-run.
    let check = format!(
        r#"{BROWNOUT} verify runs/e; verified=$?
        if grep -q RESULT "$BROWNOUT_ACKS" || [ $verified != 2 ]; then exit $verified; fi
        {BROWNOUT} report runs/e; [ $? = 2 ]"#
    );
    let source = env.path_string("a.rs");
    let ran = env.run(&[
        "crash",
        "--check",
        &check,
        "--",
        BROWNOUT,
        "lint",
        &source,
        "--evidence",
        "runs/e",
    ]);
    assert!(ran.is("PASS").says("exhaustive").count("states_checked_count") > 50);
}

#[test]
fn a_listing_command_fails_if_stdout_is_full() {
    let env = TestEnv::new();
    for line in ["completions bash", "fs describe ext4", "posix --list"] {
        let full = File::create("/dev/full").unwrap();
        let output = env.command(BROWNOUT).args(line.split(' ')).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{line}");
    }
}

#[test]
fn an_interrupted_doctor_does_not_report_a_missing_feature() {
    if !is_root() {
        return;
    }
    let env = TestEnv::new();
    env.script("mkfs.ext4", r#": > "$(dirname "$0")/started"; exec sleep 60"#);
    let path = format!("{}:{}", env.path_string(""), std::env::var("PATH").unwrap());
    let doctor = command(&env, "doctor --json report.json")
        .env("PATH", path)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("mkfs starts", || env.path("started").exists());
    assert!(
        env.command("kill").args(["-INT", &doctor.id().to_string()]).status().unwrap().success()
    );
    let ran = env
        .verify_output(doctor.wait_with_output().unwrap())
        .is("COULD-NOT-RUN")
        .says("interrupted");
    assert!(!ran.ids("skipped").contains(&"doctor/ext4"), "{}", ran.text);
}
