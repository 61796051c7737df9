//! Tests that runs watch the host's kernel log. No test may make that kernel misbehave, so each run
//! has a private mount namespace in which a regular file replaces `/dev/kmsg`.

use std::fs;

use super::{TMPFS, env};
use crate::support::{BROWNOUT, RunOutput, TestEnv, has_program, is_root};

const LOCKUP: &str = "0,2,2,-;watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [mount:94]";
const FEW_CASES: [&str; 2] = ["--include", "ioctl/*"];
const FAMILY: &str = r#"version = 1
id = "report"
claim = "It runs."
treatment = "None"
cases = 1
gate = []
contract = { operation = "report", acknowledgement = "It exits" }
timing = { start = "At its start", end = "At its exit" }
sampling = { pairs = 3, cache = "warm" }
limits = { measure = "60s" }
steps = { verify = "true" }
candidate = { command = "./report" }
scenario = [{ id = "report", on = "mnt" }]
"#;

/// Runs brownout with `log` as the kernel log. The script `./report` appends `record` to the log.
#[track_caller]
fn run(env: &TestEnv, log: &str, record: &str, arguments: &[&str]) -> RunOutput {
    fs::write(env.path("kmsg"), log).unwrap();
    env.script("report", &format!("echo '{record}' >> {}", env.path_string("kmsg")));
    let script = r#"mount --bind kmsg /dev/kmsg && exec "$0" "$@" --json report.json"#;
    env.run_command(
        env.command("unshare").args(["--mount", "sh", "-c", script, BROWNOUT]).args(arguments),
    )
}

#[test]
fn only_a_relevant_kernel_bug_during_the_run_fails_it() {
    if !is_root() {
        return;
    }
    let env = env();
    let (earlier, mount) = ("4,1,1,-;BUG: before the run\n", format!("./report; {TMPFS}"));
    let posix = [&["posix", "mnt", "--mount", &mount], &FEW_CASES[..]].concat();
    run(&env, earlier, LOCKUP, &posix).fails_with(&["kernel/log"]).says("soft lockup");
    let graphics = "4,2,2,-;WARNING: CPU: 1 PID: 0 at drivers/gpu/drm/drm_vblank.c:7 f+0x1/0x2";
    run(&env, earlier, graphics, &posix).is("PASS");

    crate::pjdfstest::write_fake_suite(&env);
    let pjdfstest =
        ["pjdfstest", "mnt", "--pjdfstest", "suite", "--mount", &mount, "--include", "mkdir/*"];
    run(&env, earlier, LOCKUP, &pjdfstest).fails_with(&["kernel/log"]);
}

#[test]
fn an_unreadable_log_is_skipped_for_a_directory_but_could_not_run_for_a_volume() {
    if !(is_root() && has_program("mkfs.ext4")) {
        return;
    }
    let env = env();
    let ran = run(&env, "", "", &[&["posix", "mnt"], &FEW_CASES[..]].concat()).is("PASS");
    assert_eq!(ran.ids("skipped"), ["kernel/log"]);
    let ran = run(&env, "", "", &[&["posix", "--on", "ext4"], &FEW_CASES[..]].concat());
    assert_eq!(ran.is("COULD-NOT-RUN").ids("could-not-run"), ["kernel/log"]);
}

#[test]
fn a_benchmark_on_a_directory_watches_the_kernel_log() {
    if !is_root() {
        return;
    }
    let env = env();
    fs::write(env.path("family.toml"), FAMILY).unwrap();
    let ran = run(&env, "6,1,1,-;booted\n", LOCKUP, &["bench", "family.toml", "--all"]);
    assert!(ran.ids("fail").contains(&"kernel/log"), "{}", ran.text);
}
