//! Runs brownout and its peers in turn, and compares them.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::Value;

const ROUNDS: usize = 7;

pub(crate) fn example(step: &str) -> String {
    format!("{}/../../examples/{step}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs `command` quietly, and returns how many seconds it took. It must succeed.
pub(crate) fn timed(command: &mut Command) -> f64 {
    let started = Instant::now();
    assert!(
        command.stdin(Stdio::null()).stdout(Stdio::null()).status().unwrap().success(),
        "{command:?}"
    );
    started.elapsed().as_secs_f64()
}

pub(crate) struct Measured {
    pub(crate) seconds: f64,
    pub(crate) peak_mib: f64,
    counts: Value,
}

impl Measured {
    pub(crate) fn count(&self, name: &str) -> f64 {
        self.counts[name].as_f64().unwrap()
    }
}

/// One passing run of `brownout crash`, with its scratch space in `dir`.
pub(crate) fn crash(dir: &Path, arguments: &[&str]) -> Measured {
    let (json, peak) = (dir.join("report.json"), dir.join("peak"));
    let mut command = Command::new("time");
    command.args(["-f", "%M", "-o"]).arg(&peak).args([
        env!("CARGO_BIN_EXE_brownout"),
        "crash",
        "--seed",
        "1",
    ]);
    let seconds = timed(command.arg("--json").arg(&json).arg("--scratch").arg(dir).args(arguments));
    let mut report: Value = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    let peak_kib: f64 = fs::read_to_string(peak).unwrap().trim().parse().unwrap();
    Measured { seconds, peak_mib: peak_kib / 1024.0, counts: report["counts"].take() }
}

/// Measures both sides in turn, and prints their medians and the spread of their ratio.
pub(crate) fn compare(
    what: &str,
    unit: &str,
    names: [&str; 2],
    target: &str,
    round: impl FnMut() -> [f64; 2],
) {
    compare_over(ROUNDS, what, unit, names, target, round);
}

/// As [`compare`], over `count` rounds.
pub(crate) fn compare_over(
    count: usize,
    what: &str,
    unit: &str,
    names: [&str; 2],
    target: &str,
    mut round: impl FnMut() -> [f64; 2],
) {
    let rounds: Vec<[f64; 2]> = (0..count).map(|_| round()).collect();
    let sorted = |of: fn(&[f64; 2]) -> f64| {
        let mut values: Vec<f64> = rounds.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let (ours, theirs, ratios) =
        (sorted(|round| round[0]), sorted(|round| round[1]), sorted(|round| round[0] / round[1]));
    let [ours, theirs, ratio] = [&ours, &theirs, &ratios].map(|values| values[count / 2]);
    println!(
        "  {what}: {} {ours:.0} {unit}, {} {theirs:.0} {unit}; ratio {ratio:.2} ({:.2} to {:.2}), target {target}",
        names[0],
        names[1],
        ratios[0],
        ratios[count - 1]
    );
}

/// The temporary directory, and a tmpfs, where syncs are free and all overhead shows.
pub(crate) fn places() -> [(String, tempfile::TempDir); 2] {
    [std::env::temp_dir(), "/dev/shm".into()]
        .map(|parent| (parent.display().to_string(), tempfile::tempdir_in(parent).unwrap()))
}

/// SQL that commits `count` transactions, and acknowledges each.
pub(crate) fn transactions(count: usize) -> String {
    let commit =
        |n: usize| format!("INSERT INTO orders VALUES ({n}, 'tea'); SELECT 'committed {n}';\n");
    "PRAGMA synchronous = EXTRA;\n".to_owned() + &(1..=count).map(commit).collect::<String>()
}
