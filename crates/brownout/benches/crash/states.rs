//! States checked each second, against a bare loop on all cores that restores one and checks it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::rounds::{compare, timed};
use crate::support::{crash, example, places};

const STATES: usize = 600;

pub(crate) fn run() {
    let [setup, workload, check] = ["sqlite/setup", "sqlite/workload", "sqlite/check"].map(example);
    let mut peak: f64 = 0.0;
    for (place, dir) in places() {
        // The loop gets the easiest state that there is: the uncrashed one, which needs no rollback.
        timed(
            Command::new("sh")
                .args(["-c", &format!("{setup} && {workload} EXTRA")])
                .current_dir(&dir),
        );
        let database = fs::read(dir.path().join("db")).unwrap();
        for (what, check) in [("SQLite check", check.as_str()), ("trivial check", "test -s db")] {
            compare(
                &format!("{what} in {place}"),
                "a second",
                ["brownout", "bare loop"],
                "at least 0.8",
                || {
                    // All of the run counts: set-up, recording, controls and clearing up.
                    let ours = crash(
                        dir.path(),
                        &[
                            "--max-states",
                            &STATES.to_string(),
                            "--setup",
                            &setup,
                            "--check",
                            check,
                            "--",
                            &workload,
                            "EXTRA",
                        ],
                    );
                    peak = peak.max(ours.peak_mib);
                    [
                        ours.count("states_checked_count") / ours.seconds,
                        bare_loop(dir.path(), &database, check),
                    ]
                },
            );
        }
    }
    println!("  peak memory: {peak:.0} MiB, target under 100");
}

fn bare_loop(dir: &Path, database: &[u8], check: &str) -> f64 {
    let cores = std::thread::available_parallelism().unwrap().get();
    let started = Instant::now();
    std::thread::scope(|scope| {
        for core in 0..cores {
            scope.spawn(move || {
                let (data, acks) =
                    (dir.join(format!("loop-{core}")), dir.join(format!("acks-{core}")));
                fs::write(&acks, "committed 1\ncommitted 2\n").unwrap();
                for _ in 0..STATES / cores {
                    fs::create_dir(&data).unwrap();
                    fs::write(data.join("db"), database).unwrap();
                    timed(
                        Command::new("/bin/sh")
                            .args(["-c", check])
                            .env("BROWNOUT_ACKS", &acks)
                            .current_dir(&data),
                    );
                    fs::remove_dir_all(&data).unwrap();
                }
            });
        }
    });
    (STATES / cores * cores) as f64 / started.elapsed().as_secs_f64()
}
