//! Runs `brownout crash`, and what it is run on.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::rounds::timed;

pub(crate) fn example(step: &str) -> String {
    format!("{}/../../examples/{step}", env!("CARGO_MANIFEST_DIR"))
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
