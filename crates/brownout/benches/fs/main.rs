//! Measures `brownout fs` beside a plain loop, in one run: `cargo bench --bench fs [states|size|tree]`.
//!
//! It needs root, and the tools of ext4, XFS and Btrfs. `docs/performance.md` has the method and the figures.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints, and stops at any surprise"
)]

#[path = "../rounds/mod.rs"]
mod rounds;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use self::rounds::{compare, timed};

const STATES: u32 = 1000;
const CYCLES: u32 = 40;
/// Each with the size, the mount options and the checker of its description.
const FILESYSTEMS: [[&str; 4]; 3] = [
    ["ext4", "32M", "errors=remount-ro", "e2fsck -fn"],
    ["xfs", "300M", "nouuid", "xfs_repair -n -P -o bhash=256,ag_stride=0,phase2_threads=1"],
    ["btrfs", "256M", "rw", "btrfs check --readonly"],
];
/// Leaves `crash.img`: a copy of a volume that is mounted, and has a synced file.
const PREPARE: &str = r#"rm -f base.img; truncate -s "$2" base.img; "mkfs.$1" -q base.img; mkdir -p m; mount -o loop base.img m
    head -c 26384 /dev/urandom > m/f; sync m/f; cp --sparse=always base.img crash.img; umount m"#;
const CYCLE: &str = r#"for _ in $(seq "$5"); do
    cp --sparse=always crash.img state.img; device=$(losetup -f --show state.img)
    mount -o "$3" "$device" m; cat m/f; umount m; $4 "$device"; losetup -d "$device"; rm state.img
done 2>&1"#;

/// The counts of one passing run, and its seconds.
fn brownout(dir: &Path, arguments: &str) -> (Value, f64) {
    let (json, mut command) =
        (dir.join("report.json"), Command::new(env!("CARGO_BIN_EXE_brownout")));
    let seconds = timed(
        command.arg("fs").args(arguments.split(' ')).args(["--seed", "1", "--json"]).arg(&json),
    );
    let mut report: Value = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    (report["counts"].take(), seconds)
}

/// Runs `script` on every core at once, each in its own directory. Returns the cores for each second.
fn on_all_cores(dir: &Path, script: &str, filesystem: [&str; 4]) -> f64 {
    let (cores, started) =
        (std::thread::available_parallelism().unwrap().get(), std::time::Instant::now());
    std::thread::scope(|scope| {
        for own in (0..cores).map(|core| dir.join(core.to_string())) {
            fs::create_dir_all(&own).unwrap();
            let mut command = Command::new("unshare");
            command
                .args(["--mount", "sh", "-ec", script, "sh"])
                .args(filesystem)
                .arg(CYCLES.to_string())
                .current_dir(own);
            scope.spawn(move || timed(&mut command));
        }
    });
    cores as f64 / started.elapsed().as_secs_f64()
}

fn states(dir: &Path) {
    for filesystem @ [name, ..] in FILESYSTEMS {
        on_all_cores(dir, PREPARE, filesystem);
        compare(name, "states a second", ["brownout", "plain loop"], "at least 2", || {
            let (_, seconds) = brownout(dir, &format!("crash {name} --max-states {STATES}"));
            [f64::from(STATES) / seconds, f64::from(CYCLES) * on_all_cores(dir, CYCLE, filesystem)]
        });
    }
}

fn size(dir: &Path) {
    for [name, small, ..] in FILESYSTEMS {
        compare(&format!("a state of {name}"), "µs", ["16G", small], "near 1", || {
            ["16G", small].map(|size| {
                brownout(dir, &format!("crash {name} --max-states 500 --size {size}")).1 / 500.0
                    * 1e6
            })
        });
    }
}

fn tree(dir: &Path) {
    for [name, ..] in FILESYSTEMS {
        let (counts, seconds) = brownout(dir, &format!("tree {name} --files 1000000"));
        let peak = counts["peak_memory_bytes"].as_u64().unwrap() >> 20;
        println!(
            "  a million files on {name}: {seconds:.0} s and {peak} MiB, target under 200 MiB"
        );
    }
}

fn main() {
    let place = tempfile::tempdir_in("/dev/shm").unwrap();
    let chosen = std::env::args().nth(1).filter(|name| !name.starts_with('-'));
    for (name, part) in [("states", states as fn(&Path)), ("size", size), ("tree", tree)] {
        if chosen.as_deref().is_none_or(|chosen| chosen == name) {
            part(place.path());
        }
    }
}
