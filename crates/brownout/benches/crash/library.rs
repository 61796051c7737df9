//! `brownout-sim`: its states a second against the command line's, its copies, and its real backend against `std::fs`.

use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;
use std::{env, fs, io};

use brownout_sim::{Crash, CrashTest, Fs, RealFs, SimFs};

use crate::rounds::{compare, compare_over};
use crate::store;
use crate::support::crash;

/// Plays a step of the store for the command line, if this process was started for that.
pub(crate) fn play_part() -> bool {
    match env::args().nth(1).as_deref() {
        Some("store-setup") => store::setup(&RealFs).unwrap(),
        Some("store-workload") => store::workload(&RealFs, |commit| println!("{commit}")).unwrap(),
        Some("store-check") => std::process::exit(i32::from(!store::is_store(&RealFs).unwrap())),
        _ => return false,
    }
    true
}

pub(crate) fn run() {
    states();
    copies();
    real();
}

/// Nanoseconds for one of `count` calls of `work`.
fn each<T>(count: u32, mut work: impl FnMut() -> T) -> f64 {
    let started = Instant::now();
    (0..count).for_each(|_| drop(black_box(work())));
    started.elapsed().as_secs_f64() * 1e9 / f64::from(count)
}

fn states() {
    let (dir, exe) = (
        tempfile::tempdir_in("/dev/shm").unwrap(),
        env::current_exe().unwrap().display().to_string(),
    );
    let check = |(), fs: &SimFs| if store::is_store(fs)? { Ok(()) } else { Err("no store".into()) };
    let test = CrashTest::new(
        |fs| Ok(store::workload(fs, |commit| fs.acknowledge(commit))?),
        |_| Ok(()),
        check,
    );
    let test = test.setup(|fs| Ok(store::setup(fs)?)).integrity_only().inject([]).depth(1).seed(1);
    let [setup, check] = ["setup", "check"].map(|step| format!("exec {exe} store-{step}"));
    let states = test.run().states() as f64;
    compare(
        &format!("{states} states on one core"),
        "a second",
        ["library", "command"],
        "at least 100",
        || {
            let command = crash(
                dir.path(),
                &[
                    "--jobs",
                    "1",
                    "--setup",
                    &setup,
                    "--check",
                    &check,
                    "--",
                    &exe,
                    "store-workload",
                ],
            );
            assert_eq!(command.count("states_checked_count"), states);
            [states * 1e9 / each(50, || test.run()), states / command.seconds]
        },
    );
}

fn copies() {
    let filled = |files: usize| {
        let fs = SimFs::new();
        (0..files).for_each(|number| fs.write(number.to_string(), [1; 10_000]).unwrap());
        fs.sync_everything();
        drop(fs.crash(Crash::LoseAll));
        fs.write("0", "new").and(fs.rename("0", "1")).unwrap();
        fs
    };
    let (sizes, names) = ([filled(100_000), filled(10)], ["1 GB in 100,000 files", "10 files"]);
    compare("a fork", "ns", names, "about 1", || {
        sizes.each_ref().map(|fs| each(200_000, || fs.fork()))
    });
    compare("a crash", "ns", names, "about 1", || {
        sizes.each_ref().map(|fs| each(20_000, || fs.crash(Crash::LoseAll)))
    });
}

/// On tmpfs, where calls are cheapest and any overhead shows most.
fn real() {
    const ROUNDS: usize = 201;
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let (dir, [a, b]) = (dir.path(), ["a", "b"].map(|name| dir.path().join(name)));
    let (file, page) = (fs::File::create_new(dir.join("pages")).unwrap(), [7; 4096]);
    type Work<'a> = &'a dyn Fn() -> io::Result<()>;
    let pages: [Work<'_>; 2] = [
        &|| {
            brownout_sim::File::write_all_at(&file, &page, 0)
                .and(brownout_sim::File::read_exact_at(&file, &mut [0; 4096], 0))
        },
        &|| file.write_all_at(&page, 0).and(file.read_exact_at(&mut [0; 4096], 0)),
    ];
    let names: [Work<'_>; 2] = [
        &|| {
            RealFs
                .write(&a, page)
                .and(RealFs.rename(&a, &b))
                .and(RealFs.sync_dir(dir))
                .and(RealFs.read(&b))
                .and(RealFs.remove_file(&b))
        },
        &|| {
            fs::write(&a, page)
                .and(fs::rename(&a, &b))
                .and(fs::File::open(dir)?.sync_all())
                .and(fs::read(&b))
                .and(fs::remove_file(&b))
        },
    ];
    let list = |dir: &Path| {
        fs::read_dir(dir)?
            .map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?))))
            .collect::<io::Result<Vec<_>>>()
    };
    let looks: [Work<'_>; 2] = [
        &|| RealFs.exists(&a).and(RealFs.metadata(dir)).and(RealFs.read_dir(dir)).map(drop),
        &|| fs::exists(&a).and(fs::metadata(dir)).and(list(dir)).map(drop),
    ];
    for (what, sides) in [("positioned I/O", pages), ("a file's life", names), ("looking", looks)] {
        compare_over(ROUNDS, what, "ns", ["RealFs", "std::fs"], "at most 1.02", || {
            sides.map(|work| each(1000, || work().unwrap()))
        });
    }
}
