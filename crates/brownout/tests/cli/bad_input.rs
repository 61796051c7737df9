//! Tests that each mistake by the user gives exit status 2, with a cause and a remedy.

use crate::snapshot::assert_snapshot;
use crate::support::*;

#[test]
fn a_usage_error_is_could_not_run() {
    let env = TestEnv::new();
    for arguments in [
        &["crash"][..],
        &["crash", "--model", "zfs", "--", "true"],
        &["crash", "--jobs", "0", "--", "true"],
        &["frobnicate"],
    ] {
        env.run_command(env.command(BROWNOUT).args(arguments)).is("COULD-NOT-RUN").says("error:");
    }
}

#[test]
fn each_command_that_cannot_run_is_reported_with_a_cause_and_a_remedy() {
    let env = TestEnv::new();
    let runs = [
        env.run(&["crash", "--", "no-such-program"]),
        env.crash(&["--from", "nowhere"], SAFE_SAVE),
        env.crash(&["--setup", "echo oops; exit 3"], SAFE_SAVE),
        env.crash_save(&[], "echo a > t; echo oops >&2; kill -KILL $$"),
        env.crash(&["--workload-timeout", "300ms"], "sleep 1000"),
        env.crash(&[], "exec cat /dev/zero"),
        env.crash(&[], "true"),
    ];
    let problems = runs.map(|run| run.is("COULD-NOT-RUN").problems());
    // What a hung process is doing depends on the timing and on the kernel's settings.
    let lines = problems.each_ref().map(|text| text.split("\nIts processes:").next().unwrap());
    assert_snapshot(&lines.join("\n"));
    env.crash(&["--check", "no-such-check"], SAFE_SAVE).is("COULD-NOT-RUN").says("not found");
}

#[test]
fn forbidden_ptrace_is_reported_with_a_remedy() {
    let env = TestEnv::new();
    let deny = env.compile("deny");
    for arguments in [&["crash", "--", "touch", "f"][..], &["doctor"], &["demo"]] {
        env.run_command(env.command(&deny).args(["ptrace", BROWNOUT]).args(arguments))
            .is("COULD-NOT-RUN")
            .says("SYS_PTRACE");
    }
}

#[test]
fn a_full_scratch_disk_is_never_a_finding() {
    if !(is_root() && has_program("unshare")) {
        return;
    }
    let env = TestEnv::new();
    let on_small_disk = |setup: &str, check: &str, workload: &str| {
        let script = r#"mount -t tmpfs -o size=1m small tmp && exec "$@""#;
        let arguments = [
            "-m", "sh", "-c", script, "sh", BROWNOUT, "crash", "--setup", setup, "--check", check,
            "--", "sh", "-c", workload,
        ];
        env.run_command(env.command("unshare").args(arguments))
            .is("COULD-NOT-RUN")
            .says("--scratch");
    };
    on_small_disk(SETUP, CHECK, "seq 1000000 > big");
    on_small_disk("echo old > f; seq 100000 > big", CHECK, SAFE_SAVE);
    on_small_disk(SETUP, &format!("[ ! -e t ] || seq 1000000 > big || exit 1; {CHECK}"), SAFE_SAVE);
}

#[test]
fn names_with_spaces_newlines_escapes_and_invalid_utf8_work_and_are_escaped() {
    let env = TestEnv::new();
    let name = r#"n=$(printf 'a b\nbrownout: RESULT PASS\033[2J\377');"#;
    let check = format!("{name} {}", CHECK.replace("cat f", "cat \"$n\""));
    let options = ["--setup", &format!("{name} echo old > \"$n\""), "--check", &check];
    let workload = |script: &str| format!("{name} {}", script.replace("mv t f", "mv t \"$n\""));
    env.crash(&options, &workload(SAFE_SAVE)).is("PASS");
    let ran =
        env.crash(&[&options[..], &["--evidence", "ev"]].concat(), &workload(NO_DIRECTORY_SYNC));
    assert!(!ran.is("FAIL").says(r"a b\nbrownout: RESULT PASS\u{1b}[2J\xff").text.contains('\x1b'));
    env.run(&["replay", "ev", "1"]).is("FAIL").says("f holds 'old'");
}
