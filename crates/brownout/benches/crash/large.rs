//! Memory for a long trace over a large tree, and what the tree's size adds to the cost of a state.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::rounds::{compare_over, timed};
use crate::support::{Measured, crash};

const STATES: &str = "1000";
/// Each makes five operations: three writes, a sync and an acknowledgement.
const COMMITS: usize = 20_000;

/// A database of about `mib` MiB in one file, or one of a megabyte beside that much in files of 64 KiB.
fn fill(dir: &Path, mib: usize, one_file: bool) {
    let rest = match one_file {
        true => format!("head -c {}M /dev/urandom >> db", mib - 1),
        false => format!(
            "for n in $(seq {}); do mkdir $n; head -c 1M /dev/urandom | split -b 64K - $n/; done",
            mib - 1
        ),
    };
    fs::create_dir(dir).unwrap();
    timed(
        Command::new("sh")
            .args(["-c", &format!("echo store > db; head -c 1M /dev/urandom >> db; {rest}")])
            .current_dir(dir),
    );
}

pub(crate) fn run() {
    let dir = tempfile::tempdir().unwrap();
    let program = dir.path().join("pages").display().to_string();
    timed(Command::new("cc").args([
        "-O",
        "-o",
        &program,
        concat!(env!("CARGO_MANIFEST_DIR"), "/benches/crash/pages.c"),
    ]));
    let test = |from: &Path, states: &str, commits: usize| -> Measured {
        let check = "read word < db && [ $word = store ]";
        crash(
            dir.path(),
            &[
                "--from",
                from.to_str().unwrap(),
                "--max-states",
                states,
                "--check",
                check,
                "--",
                &program,
                &commits.to_string(),
            ],
        )
    };
    for (shape, one_file) in [("one file", true), ("files of 64 KiB", false)] {
        let trees = tempfile::tempdir_in(&dir).unwrap();
        let [large, small] = [1024, 10].map(|mib| trees.path().join(mib.to_string()));
        fill(&large, 1024, one_file);
        fill(&small, 10, one_file);
        let long = test(&large, STATES, COMMITS);
        println!(
            "  {} operations over 1 GiB in {shape}: {:.0} MiB at the peak, target under 500; {:.0} s in all",
            long.count("operations_count"),
            long.peak_mib,
            long.seconds
        );
        // A worker's first copy is made during its first states. The difference of two runs leaves it out.
        let each = |from: &Path| {
            let [many, few] = ["8000", STATES].map(|states| test(from, states, 200));
            let more = |name: &str| many.count(name) - few.count(name);
            (more("checking_ns") + more("enumeration_ns")) / more("states_checked_count") / 1e3
        };
        compare_over(
            3,
            &format!("a state, in {shape}"),
            "µs",
            ["1 GiB", "10 MiB"],
            "at most 2",
            || [each(&large), each(&small)],
        );
    }
}
