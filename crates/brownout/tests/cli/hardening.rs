//! Each command when its surroundings go wrong, and brownout's own evidence under a power cut.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use crate::support::{BROWNOUT, Lab, SAFE, eventually, has, is_root};

/// Each passes, in a lab that [`furnished`] has made.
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
/// Those that take no `--evidence`.
const READERS: [&str; 5] = ["compare", "report", "verify", "doctor", "demo"];

fn furnished() -> Lab {
    let lab = crate::posix::lab();
    lab.save(&["--evidence", "e"], SAFE).is("PASS");
    lab.run(&["crash", "--trace", "e", "--shard", "1/1", "--evidence", "s"]).is("PASS");
    let project = "version = 1\n[scenario.a]\nworkload = 'echo a > t; sync t; mv t f; sync .'\n\
                   [[gate]]\nname = 'g'\nrun = 'true'\ncontrol = 'false'\n";
    for (name, text) in
        [("brownout.toml", project), ("a.rs", "fn f() {}"), ("disk", &"\0".repeat(1 << 20))]
    {
        fs::write(lab.path(name), text).unwrap();
    }
    lab
}

fn command(lab: &Lab, line: &str) -> Command {
    let mut command = lab.command(BROWNOUT);
    command.args(line.split(' '));
    command
}

#[test]
fn output_that_cannot_be_written_changes_no_verdict_but_a_report_that_cannot_is_no_pass() {
    let lab = furnished();
    for line in COMMANDS {
        let usual = lab.finish(&mut command(&lab, line));
        let status = Some(if usual.verdict == "COULD-NOT-RUN" { 2 } else { 0 });
        assert!(status == Some(0) || line.starts_with("bench"), "{}", usual.text);
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        let full = File::create("/dev/full").unwrap();
        assert_eq!(
            command(&lab, line).stdout(closed).stderr(full).status().unwrap().code(),
            status,
            "{line}"
        );
        for report in ["--json", "--junit", "--html"] {
            lab.finish(command(&lab, line).args([report, "/dev/full"]))
                .is("COULD-NOT-RUN")
                .says("No space left");
        }
    }
}

#[test]
fn evidence_on_a_full_disk_is_could_not_run() {
    if !(is_root() && has("unshare")) {
        return;
    }
    let lab = furnished();
    fs::create_dir(lab.path("small")).unwrap();
    // With one page the events begin, and with none they cannot.
    for filler in ["4k", "8k"] {
        let script = format!(
            r#"mount -t tmpfs -o size=8k none small && head -c {filler} /dev/zero > small/filler && exec "$@""#
        );
        for line in
            COMMANDS.into_iter().filter(|line| !READERS.iter().any(|name| line.starts_with(name)))
        {
            let mut command = lab.command("unshare");
            command.args(["--mount", "sh", "-c", &script, "sh", BROWNOUT]).args(line.split(' '));
            lab.finish(command.args(["--evidence", "small/e"]))
                .is("COULD-NOT-RUN")
                .says("No space left");
        }
    }
}

#[test]
fn a_user_with_no_home_and_no_terminal_gets_the_same_verdicts() {
    if !(is_root() && has("setpriv") && has("setsid")) {
        return;
    }
    let lab = furnished();
    fs::copy(BROWNOUT, lab.path("brownout")).unwrap();
    assert!(lab.command("chown").args(["-R", "65534:65534", "."]).status().unwrap().success());
    fs::set_permissions(lab.path("tmp"), fs::Permissions::from_mode(0o1777)).unwrap();
    // A trace of root's holds owners that another user cannot give.
    for line in
        COMMANDS.into_iter().filter(|line| !line.starts_with("bench") && !line.starts_with("crash"))
    {
        let mut command = lab.command("setsid");
        command.args([
            "-w",
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "./brownout",
        ]);
        let ran = lab
            .finish(command.args(line.split(' ')).env("HOME", "/nonexistent").stdin(Stdio::null()));
        assert!(["PASS", "WARN"].contains(&ran.verdict.as_str()), "{}", ran.text);
    }
}

#[test]
fn evidence_that_a_power_cut_leaves_is_whole_or_says_that_it_is_not() {
    let lab = furnished();
    // Once the verdict is printed the evidence must be intact. Until then it may be unsealed, and is then no pass.
    let check = format!(
        r#"{BROWNOUT} verify runs/e; verified=$?
        if grep -q RESULT "$BROWNOUT_ACKS" || [ $verified != 2 ]; then exit $verified; fi
        {BROWNOUT} report runs/e; [ $? = 2 ]"#
    );
    let source = lab.text("a.rs");
    let ran = lab.run(&[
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
fn a_command_whose_output_is_its_result_says_that_it_cannot_write_it() {
    let lab = Lab::new();
    for line in ["completions bash", "fs describe ext4", "posix --list"] {
        let full = File::create("/dev/full").unwrap();
        let output = lab.command(BROWNOUT).args(line.split(' ')).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{line}");
    }
}

#[test]
fn a_doctor_that_is_interrupted_blames_nothing_on_the_machine() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    lab.script("mkfs.ext4", r#": > "$(dirname "$0")/started"; exec sleep 60"#);
    let path = format!("{}:{}", lab.text(""), std::env::var("PATH").unwrap());
    let doctor = command(&lab, "doctor --json report.json")
        .env("PATH", path)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("mkfs starts", || lab.path("started").exists());
    assert!(
        lab.command("kill").args(["-INT", &doctor.id().to_string()]).status().unwrap().success()
    );
    let ran = lab.judge(doctor.wait_with_output().unwrap()).is("COULD-NOT-RUN").says("interrupted");
    assert!(!ran.ids("skipped").contains(&"doctor/ext4"), "{}", ran.text);
}
