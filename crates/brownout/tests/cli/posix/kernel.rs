//! The watch on the host's kernel. No test may make that kernel misbehave, so each run has a
//! private mount namespace in which a file of records stands in for `/dev/kmsg`.

use std::fs;

use super::{TMPFS, lab};
use crate::support::{BROWNOUT, Lab, Ran, has, is_root};

const LOCKUP: &str = "0,2,2,-;watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [mount:94]";
const FEW: [&str; 2] = ["--include", "ioctl/*"];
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

/// Runs brownout with `log` as the kernel's log. The script `./report` adds `record` to it.
#[track_caller]
fn run(lab: &Lab, log: &str, record: &str, arguments: &[&str]) -> Ran {
    fs::write(lab.path("kmsg"), log).unwrap();
    lab.script("report", &format!("echo '{record}' >> {}", lab.text("kmsg")));
    let script = r#"mount --bind kmsg /dev/kmsg && exec "$0" "$@" --json report.json"#;
    lab.finish(
        lab.command("unshare").args(["--mount", "sh", "-c", script, BROWNOUT]).args(arguments),
    )
}

#[test]
fn a_bug_during_the_run_fails_it_and_earlier_or_unrelated_ones_do_not() {
    if !is_root() {
        return;
    }
    let lab = lab();
    let (earlier, mount) = ("4,1,1,-;BUG: before the run\n", format!("./report; {TMPFS}"));
    let posix = [&["posix", "mnt", "--mount", &mount], &FEW[..]].concat();
    run(&lab, earlier, LOCKUP, &posix).finds(&["kernel/log"]).says("soft lockup");
    let graphics = "4,2,2,-;WARNING: CPU: 1 PID: 0 at drivers/gpu/drm/drm_vblank.c:7 f+0x1/0x2";
    run(&lab, earlier, graphics, &posix).is("PASS");

    crate::pjdfstest::furnish(&lab);
    let pjdfstest =
        ["pjdfstest", "mnt", "--pjdfstest", "suite", "--mount", &mount, "--include", "mkdir/*"];
    run(&lab, earlier, LOCKUP, &pjdfstest).finds(&["kernel/log"]);
}

#[test]
fn a_log_that_cannot_be_read_is_a_skip_for_a_directory_and_no_pass_for_a_volume() {
    if !(is_root() && has("mkfs.ext4")) {
        return;
    }
    let lab = lab();
    let ran = run(&lab, "", "", &[&["posix", "mnt"], &FEW[..]].concat()).is("PASS");
    assert_eq!(ran.ids("skipped"), ["kernel/log"]);
    let ran = run(&lab, "", "", &[&["posix", "--on", "ext4"], &FEW[..]].concat());
    assert_eq!(ran.is("COULD-NOT-RUN").ids("could-not-run"), ["kernel/log"]);
}

#[test]
fn a_benchmark_on_a_directory_is_watched() {
    if !is_root() {
        return;
    }
    let lab = lab();
    fs::write(lab.path("family.toml"), FAMILY).unwrap();
    let ran = run(&lab, "6,1,1,-;booted\n", LOCKUP, &["bench", "family.toml", "--all"]);
    assert!(ran.ids("fail").contains(&"kernel/log"), "{}", ran.text);
}
