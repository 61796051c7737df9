//! The time to record 1,000 SQLite transactions, against strace.

use std::fs;
use std::process::Command;

use crate::rounds::{compare, timed};
use crate::support::{crash, example, places, transactions};

/// The calls of the workload that brownout must see. strace stops at these alone and takes no stacks.
const CALLS: &str =
    "trace=openat,write,pwrite64,ftruncate,unlink,rename,fsync,fdatasync,fchown,fchmod,mmap";

pub(crate) fn run() {
    let [setup, check] = ["sqlite/setup", "sqlite/check"].map(example);
    for (place, dir) in places() {
        let script = dir.path().join("commits.sql");
        fs::write(&script, transactions(1000)).unwrap();
        let read = format!(".read {}", script.display());
        compare(
            &format!("1,000 transactions in {place}"),
            "ms",
            ["brownout", "strace"],
            "at most 1",
            || {
                let ours = crash(
                    dir.path(),
                    &[
                        "--max-states",
                        "2",
                        "--setup",
                        &setup,
                        "--check",
                        &check,
                        "--",
                        "sqlite3",
                        "db",
                        &read,
                    ],
                );
                let data = tempfile::tempdir_in(&dir).unwrap();
                timed(Command::new(&setup).current_dir(&data));
                let mut strace = Command::new("strace");
                let theirs = timed(
                    strace
                        .args([
                            "--seccomp-bpf",
                            "-f",
                            "-e",
                            CALLS,
                            "-o",
                            "log",
                            "sqlite3",
                            "db",
                            &read,
                        ])
                        .current_dir(&data),
                );
                [ours.count("recording_ns") / 1e6, theirs * 1e3]
            },
        );
    }
}
