//! Measures `brownout posix` against its peers on tmpfs, in one run: `cargo bench --bench posix`.
//!
//! It needs root, and the Rust pjdfstest and fsx on the `PATH`. `docs/performance.md` has the method and the figures.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints, and stops at any surprise"
)]

#[path = "../rounds/mod.rs"]
mod rounds;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use self::rounds::{compare, timed};

const OPERATIONS: &str = "50000";
/// The shortest nap that outlasts a tick of the kernel's clock, and users that Debian has.
const PJDFSTEST: &str = r#"
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}

[settings]
naptime = 0.01
allow_remount = false
expected_failures = []

[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"#;

/// How many of `count` one passing run of `brownout posix` gets through each second.
fn rate(dir: &Path, count: &str, options: &[&str]) -> f64 {
    let (json, mut command) =
        (dir.join("report.json"), Command::new(env!("CARGO_BIN_EXE_brownout")));
    let seconds = timed(
        command.arg("posix").arg(dir).args(["--seed", "1", "--json"]).arg(&json).args(options),
    );
    let report: Value = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    report["counts"][count].as_f64().unwrap() / seconds
}

/// The cases that it runs each second, whether they pass or not.
fn pjdfstest(dir: &Path) -> f64 {
    let (config, started) = (dir.join("pjdfstest.toml"), Instant::now());
    fs::write(&config, PJDFSTEST).unwrap();
    let output =
        Command::new("pjdfstest").arg("-c").arg(config).arg("-p").arg(dir).output().unwrap();
    let (seconds, text) =
        (started.elapsed().as_secs_f64(), String::from_utf8(output.stdout).unwrap());
    let words: Vec<&str> = text.lines().last().unwrap().split([' ', ',']).collect();
    let count = |label: &str| {
        words.windows(2).find(|pair| pair[1] == label).unwrap()[0].parse::<f64>().unwrap()
    };
    (count("passed") + count("failed")) / seconds
}

fn main() {
    let place = tempfile::tempdir_in("/dev/shm").unwrap();
    let dir = place.path();
    fs::set_permissions(dir, fs::Permissions::from_mode(0o755)).unwrap();
    let fsx = || {
        OPERATIONS.parse::<f64>().unwrap()
            / timed(Command::new("fsx").args(["-S", "1", "-N", OPERATIONS]).arg(dir.join("fsx")))
    };
    for (cores, jobs) in [("all cores", &[][..]), ("one job", &["--jobs", "1"])] {
        let target = if jobs.is_empty() { "at least 2" } else { "none" };
        compare(&format!("cases, {cores}"), "a second", ["brownout", "pjdfstest"], target, || {
            [rate(dir, "cases_passed_count", jobs), pjdfstest(dir)]
        });
        let options = [&["--random", OPERATIONS, "--mix", "fsx"], jobs].concat();
        compare(
            &format!("random operations, {cores}"),
            "a second",
            ["brownout", "fsx"],
            target,
            || [rate(dir, "operations_count", &options), fsx()],
        );
    }
}
