//! How the time to list a fixed number of states grows with the trace.

use std::fs;

use crate::rounds::compare;
use crate::support::{crash, example, places, transactions};

pub(crate) fn run() {
    let [_, (_, dir)] = places();
    let setup = example("sqlite/setup");
    let script = dir.path().join("commits.sql");
    let read = format!(".read {}", script.display());
    let milliseconds = |arguments: &[&str]| {
        let measured = crash(dir.path(), &[&["--max-states", "1000"], arguments].concat());
        assert_eq!(measured.count("states_checked_count"), 1000.0);
        measured.count("enumeration_ns") / 1e6
    };
    let synced = |commits: usize| {
        fs::write(&script, transactions(commits)).unwrap();
        milliseconds(&[
            "--setup",
            &setup,
            "--check",
            "grep -q SQLite db",
            "--",
            "sqlite3",
            "db",
            &read,
        ])
    };
    compare("SQLite", "ms", ["3,000 transactions", "300"], "at most 12", || {
        [synced(3000), synced(300)]
    });
    // The worst case: nothing is ever synced, so all that came before is at risk at every point.
    let unsynced = |lines: usize| {
        let workload = format!("for n in $(seq {lines}); do echo line $n >> log; done");
        milliseconds(&[
            "--setup",
            "echo start > log",
            "--check",
            "grep -q start log",
            "--",
            "sh",
            "-c",
            &workload,
        ])
    };
    compare("a log with no sync", "ms", ["20,000 appends", "2,000"], "at most 12", || {
        [unsynced(20_000), unsynced(2000)]
    });
}
