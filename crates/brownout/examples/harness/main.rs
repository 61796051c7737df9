//! The parts of brownout's own benchmarks that a shell cannot play. The families in `benches` run it.
#![allow(clippy::unwrap_used, clippy::print_stdout, reason = "a harness stops at any surprise")]

mod library;
mod store;

use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use brownout_base::{Random, Seed};
use brownout_sim::RealFs;

fn dir() -> PathBuf {
    env::var_os("BROWNOUT_DIR").unwrap().into()
}

/// Does `work`, and reports it as `count` operations.
fn timed(count: u64, work: impl FnOnce()) {
    let started = Instant::now();
    work();
    let report = format!("run_ns {}\ndone_count {count}\n", started.elapsed().as_nanos());
    fs::write(env::var_os("BROWNOUT_METRICS").unwrap(), report).unwrap();
}

fn on_all_cores(work: impl Fn(u64) + Sync) {
    thread::scope(|scope| {
        (0..cores()).for_each(|core| {
            drop(scope.spawn({
                let work = &work;
                move || work(core)
            }))
        })
    });
}

fn cores() -> u64 {
    thread::available_parallelism().unwrap().get() as u64
}

/// Restores the file `db` and runs `check`, with nothing else to do.
fn bare_loop(states: u64, check: &str) {
    let (database, acks) = (fs::read(dir().join("db")).unwrap(), dir().join("acks"));
    fs::write(&acks, "committed 1\ncommitted 2\n").unwrap();
    let share = |core: u64| {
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
    timed(states, || on_all_cores(share));
}

/// Each commit rewrites three pages in the first megabyte of `db`, syncs, and says so.
fn pages(commits: u64) {
    let (db, mut random) =
        (fs::File::options().write(true).open("db").unwrap(), Random::new(Seed(1), "pages"));
    for commit in 1..=commits {
        (0..3).for_each(|_| {
            db.write_all_at(&random.bytes(4096), 4096 * (1 + random.below(255))).unwrap()
        });
        db.sync_data().unwrap();
        println!("committed {commit}");
    }
}

/// Each turn waits for the last and touches no memory, so the time is in proportion to `turns`.
fn spin(turns: u64) {
    black_box(
        (0..turns).fold(1_u64, |word, turn| (word ^ (word >> 7)).wrapping_mul(word | turn | 1)),
    );
}

/// On each core it is busy and idle by turns, each for up to two seconds, until it is killed or an hour has passed.
fn neighbour() {
    let born = Instant::now();
    on_all_cores(|core| {
        let mut random = Random::new(Seed(core), "neighbour");
        while born.elapsed().as_secs() < 3600 {
            let ([busy, idle], started) =
                ([(); 2].map(|()| Duration::from_millis(random.below(2000))), Instant::now());
            while started.elapsed() < busy {
                spin(1000);
            }
            thread::sleep(idle);
        }
    });
}

fn main() {
    let words: Vec<String> = env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<&str>>()[..] {
        ["loop", states, check] => bare_loop(states.parse().unwrap(), check),
        ["pages", commits] => pages(commits.parse().unwrap()),
        ["spin", turns] => spin(turns.parse().unwrap()),
        ["neighbour"] => neighbour(),
        ["store-setup"] => store::setup(&RealFs).unwrap(),
        ["store-workload"] => store::workload(&RealFs, |commit| println!("{commit}")).unwrap(),
        ["store-check"] => std::process::exit(i32::from(!store::is_store(&RealFs).unwrap())),
        ["library"] => library::states(),
        [copy @ ("fork" | "crash"), files] => {
            library::copies(copy == "fork", files.parse().unwrap())
        }
        ["calls", backend] => library::calls(backend == "RealFs"),
        _ => std::process::exit(2),
    }
}
