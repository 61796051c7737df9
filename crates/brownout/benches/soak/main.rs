//! Measures `brownout soak` beside fio, in one run: `cargo bench --bench soak`.
//!
//! It needs fio and nbdkit. `docs/performance.md` has the method and the figures.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints, and stops at any surprise"
)]

#[path = "../rounds/mod.rs"]
mod rounds;

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use self::rounds::{compare, timed};

const SECONDS: &str = "3";
const BYTES: u64 = 256 << 20;
/// The sizes of brownout's traffic, as near as fio can be told: each doubling alike, and the largest more often.
const SIZES: [(&str, &str, &str); 2] = [
    ("up to 128 KiB", "128K", "512/11:1k/10:2k/11:4k/11:8k/10:16k/10:32k/10:64k/9:128k/18"),
    ("up to 4 KiB", "4K", "512/22:1k/22:2k/22:4k/34"),
];

/// With its map of blocks that are done, fio cuts requests to the gaps, and halves their mean size.
const UNMAPPED: &str = "--norandommap";

/// What was done each second.
struct Rates {
    operations: f64,
    verified_mb: f64,
    moved_mb: f64,
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn brownout(dir: &Path, target: &str, options: &[&str]) -> Rates {
    let (mut command, range) =
        (Command::new(env!("CARGO_BIN_EXE_brownout")), format!("0,{}", BYTES / 512));
    command.args([
        "soak",
        target,
        "-d",
        "-y",
        "-K",
        "-w",
        "1",
        "-r",
        &range,
        "-t",
        SECONDS,
        "--json",
        "report.json",
    ]);
    timed(command.args(options).current_dir(dir));
    let counts = &json(&dir.join("report.json"))["counts"];
    let rate =
        |name: &str| counts[name].as_f64().unwrap() / counts["soak_ns"].as_f64().unwrap() * 1e9;
    Rates {
        operations: rate("operations_count"),
        verified_mb: rate("verified_bytes") / 1e6,
        moved_mb: rate("transferred_bytes") / 1e6,
    }
}

/// In a mixed job fio verifies only what it reads back after writing it.
fn fio(dir: &Path, sizes: &str, options: &[&str]) -> Rates {
    let mut command = Command::new("fio");
    command.args([
        "--name=peer",
        "--rw=randrw",
        "--time_based",
        "--runtime",
        SECONDS,
        "--bssplit",
        sizes,
    ]);
    command.args(["--size", &BYTES.to_string(), "--output-format=json", "--output=fio.json"]);
    timed(command.args(options).current_dir(dir));
    let job = &json(&dir.join("fio.json"))["jobs"][0];
    let rate = |direction: &str, name: &str| job[direction][name].as_f64().unwrap();
    Rates {
        operations: rate("read", "iops") + rate("write", "iops"),
        verified_mb: rate("write", "bw_bytes") / 1e6,
        moved_mb: (rate("read", "bw_bytes") + rate("write", "bw_bytes")) / 1e6,
    }
}

fn file(dir: &Path) {
    const PLAIN: [&str; 2] = ["--ioengine=psync", "--filename=peer.img"];
    File::create(dir.join("disk.img")).unwrap().set_len(BYTES).unwrap();
    let verifying = [&PLAIN[..], &["--verify=crc32c", "--verify_backlog=1024"]].concat();
    let plain = [&PLAIN[..], &[UNMAPPED]].concat();
    for (name, most, sizes) in SIZES {
        for (dialects, which) in [("pread", "pread"), ("pread,vectored,uring", "all dialects")] {
            let ours =
                || brownout(dir, "disk.img", &["-q", "1", "-M", most, "--dialect", dialects]);
            let what = format!("tmpfs, {name}, {which}");
            compare(
                &format!("{what}, verified"),
                "MB/s",
                ["brownout", "fio --verify"],
                "at least 1.3",
                || [ours().verified_mb, fio(dir, sizes, &verifying).verified_mb],
            );
            if dialects == "pread" {
                compare(
                    &format!("{what}, moved"),
                    "MB/s",
                    ["brownout", "plain fio"],
                    "toward 1",
                    || [ours().moved_mb, fio(dir, sizes, &plain).moved_mb],
                );
            }
        }
    }
}

fn nbd(dir: &Path) {
    const URI: &str = "nbd+unix:///?socket=nbd.sock";
    let mut command = Command::new("nbdkit");
    command.args([
        "--exit-with-parent",
        "--log=null",
        "-U",
        "nbd.sock",
        "-P",
        "nbd.pid",
        "memory",
        &BYTES.to_string(),
    ]);
    let mut server = command.current_dir(dir).spawn().unwrap();
    while !dir.join("nbd.pid").exists() {
        assert!(server.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    for (name, most, sizes) in SIZES {
        compare(
            &format!("nbdkit, depth 16, {name}"),
            "operations a second",
            ["brownout", "fio"],
            "at least 1",
            || {
                let ours = brownout(dir, URI, &["-q", "16", "-M", most]);
                [
                    ours.operations,
                    fio(dir, sizes, &["--ioengine=nbd", "--uri", URI, "--iodepth=16", UNMAPPED])
                        .operations,
                ]
            },
        );
    }
    server.kill().unwrap();
    server.wait().unwrap();
}

fn main() {
    let place = tempfile::tempdir_in("/dev/shm").unwrap();
    let chosen = std::env::args().nth(1).filter(|name| !name.starts_with('-'));
    for (name, part) in [("file", file as fn(&Path)), ("nbd", nbd)] {
        if chosen.as_deref().is_none_or(|chosen| chosen == name) {
            part(place.path());
        }
    }
}
