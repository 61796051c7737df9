//! The workloads of brownout's own benchmarks that cannot be shell scripts. The files in `benches`
//! run this program.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark harness should panic on any error"
)]

mod library;
mod store;

use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use brownout_base::{Rng, Seed};
use brownout_sim::RealFs;

fn dir() -> PathBuf {
    env::var_os("BROWNOUT_DIR").unwrap().into()
}

/// Times `work`, and reports it to `brownout bench` as `count` operations.
fn timed(count: u64, work: impl FnOnce()) {
    let started = Instant::now();
    work();
    let report = format!("run_ns {}\ndone_count {count}\n", started.elapsed().as_nanos());
    fs::write(env::var_os("BROWNOUT_METRICS").unwrap(), report).unwrap();
}

fn on_all_cores(work: impl Fn(u64) + Sync) {
    let work = &work;
    thread::scope(|scope| {
        for core in 0..cores() {
            scope.spawn(move || work(core));
        }
    });
}

fn cores() -> u64 {
    thread::available_parallelism().unwrap().get() as u64
}

/// The baseline for `crash`: restores the file `db` and runs `check`, `states` times, with no other
/// work.
fn bare_loop(states: u64, check: &str) {
    let (database, acks) = (fs::read(dir().join("db")).unwrap(), dir().join("acks"));
    fs::write(&acks, "committed 1\ncommitted 2\n").unwrap();
    let run_share = |core: u64| {
        let data = dir().join(core.to_string());
        for _ in (core..states).step_by(cores() as usize) {
            fs::create_dir(&data).and_then(|()| fs::write(data.join("db"), &database)).unwrap();
            let status = Command::new("/bin/sh")
                .args(["-c", check])
                .env("BROWNOUT_ACKS", &acks)
                .current_dir(&data)
                .status();
            assert!(status.unwrap().success());
            fs::remove_dir_all(&data).unwrap();
        }
    };
    timed(states, || on_all_cores(run_share));
}

/// A database-like workload. Each commit rewrites three pages in the first megabyte of `db`, syncs,
/// and prints a line.
fn write_pages(commits: u64) {
    let db = fs::File::options().write(true).open("db").unwrap();
    let mut random = Rng::new(Seed(1), "pages");
    for commit in 1..=commits {
        for _ in 0..3 {
            db.write_all_at(&random.bytes(4096), 4096 * (1 + random.below(255))).unwrap();
        }
        db.sync_data().unwrap();
        println!("committed {commit}");
    }
}

/// Burns CPU time in proportion to `iterations`. Each depends on the previous one and touches no
/// memory.
fn spin(iterations: u64) {
    black_box(
        (0..iterations)
            .fold(1_u64, |word, index| (word ^ (word >> 7)).wrapping_mul(word | index | 1)),
    );
}

/// A noisy neighbour. Each core alternates between busy and idle periods of up to two seconds, for
/// an hour or until killed.
fn noisy_neighbour() {
    let process_start = Instant::now();
    on_all_cores(|core| {
        let mut random = Rng::new(Seed(core), "neighbour");
        while process_start.elapsed().as_secs() < 3600 {
            let [busy, idle] = [(); 2].map(|()| Duration::from_millis(random.below(2000)));
            let started = Instant::now();
            while started.elapsed() < busy {
                spin(1000);
            }
            thread::sleep(idle);
        }
    });
}

fn main() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<&str>>()[..] {
        ["loop", states, check] => bare_loop(states.parse().unwrap(), check),
        ["pages", commits] => write_pages(commits.parse().unwrap()),
        ["spin", iterations] => spin(iterations.parse().unwrap()),
        ["neighbour"] => noisy_neighbour(),
        ["store-setup"] => store::setup(&RealFs).unwrap(),
        ["store-workload"] => store::workload(&RealFs, |commit| println!("{commit}")).unwrap(),
        ["store-check"] => std::process::exit(i32::from(!store::is_store(&RealFs).unwrap())),
        ["library"] => library::time_exploration(),
        [copy @ ("fork" | "crash"), files] => {
            library::time_copies(copy == "fork", files.parse().unwrap())
        }
        ["calls", backend] => library::time_calls(backend == "RealFs"),
        _ => std::process::exit(2),
    }
}
