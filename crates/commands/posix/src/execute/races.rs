//! Runs calls that must be atomic on several threads at once, and counts the atomicity violations.

use std::fs::{self, File};
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use brownout_base::ThreadPool;
use brownout_process::heartbeat;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::call::RaceKind;

const THREADS: usize = 4;
const ROUNDS: usize = 100;
const RECORD_BYTES: usize = 100;

/// Runs `work` on each thread at once, passing it the thread's index, and sums the results.
fn run_concurrently(work: impl Fn(usize) -> io::Result<usize> + Sync) -> io::Result<usize> {
    let start = Barrier::new(THREADS);
    let results = ThreadPool::new(&mut Vec::from_iter(0..THREADS)).run_each(|caller| {
        start.wait();
        work(*caller)
    })?;
    Ok(results.into_iter().sum())
}

/// Has every thread call `attempt` on each shared name, with a name of its own as the second
/// argument. Returns the number of names that did not have exactly one winner. Every loser must get
/// `loser_error`.
fn race_for_names(
    loser_error: ErrorKind,
    attempt: impl Fn(&str, &str) -> io::Result<()> + Sync,
) -> io::Result<usize> {
    let wins: Vec<AtomicUsize> = (0..ROUNDS).map(|_| AtomicUsize::new(0)).collect();
    run_concurrently(|caller| {
        for (round, round_wins) in wins.iter().enumerate() {
            heartbeat();
            match attempt(&format!("race/{round}"), &format!("race/{round}-{caller}")) {
                Err(error) if error.kind() == loser_error => {}
                Err(error) => return Err(error),
                Ok(()) => _ = round_wins.fetch_add(1, Ordering::Relaxed),
            }
        }
        Ok(0)
    })?;
    Ok(wins.into_iter().map(AtomicUsize::into_inner).filter(|wins| *wins != 1).count())
}

fn append() -> io::Result<usize> {
    File::create("race/log")?;
    run_concurrently(|caller| {
        let mut log = File::options().append(true).open("race/log")?;
        for _ in 0..ROUNDS {
            heartbeat();
            log.write_all(&[b'a' + caller as u8; RECORD_BYTES])?;
        }
        Ok(0)
    })?;
    let log = fs::read("race/log")?;
    let intact_records = |caller: usize| {
        let own = [b'a' + caller as u8; RECORD_BYTES];
        log.chunks(RECORD_BYTES).filter(|record| **record == own).count()
    };
    Ok((0..THREADS).map(|caller| intact_records(caller).abs_diff(ROUNDS)).sum())
}

/// One thread repeatedly replaces a file by rename. Returns how often the others found the file
/// missing or incomplete.
fn replace() -> io::Result<usize> {
    let publish = || {
        fs::write("race/new", [b'a'; RECORD_BYTES])?;
        fs::rename("race/new", "race/file")
    };
    publish()?;
    run_concurrently(|caller| {
        let mut violations = 0;
        for _ in 0..ROUNDS {
            heartbeat();
            // brownout: allow(error-as-fact) a failed read counts as a violation
            let is_whole = || fs::read("race/file").is_ok_and(|data| data == [b'a'; RECORD_BYTES]);
            if caller == 0 {
                publish()?;
            } else if !is_whole() {
                violations += 1;
            }
        }
        Ok(violations)
    })
}

pub(super) fn run(race: RaceKind) -> io::Result<u64> {
    fs::create_dir("race")?;
    let touch = |path: &str| File::create_new(path).map(drop);
    if matches!(race, RaceKind::Unlink | RaceKind::Rename) {
        for round in 0..ROUNDS {
            heartbeat();
            touch(&format!("race/{round}"))?;
        }
    }
    let violations = match race {
        RaceKind::Append => append(),
        RaceKind::Replace => replace(),
        RaceKind::Create => race_for_names(AlreadyExists, |name, _| touch(name)),
        RaceKind::Mkdir => race_for_names(AlreadyExists, |name, _| fs::create_dir(name)),
        RaceKind::Symlink => race_for_names(AlreadyExists, |name, _| symlink("none", name)),
        RaceKind::Link => race_for_names(AlreadyExists, |name, own| {
            touch(own)?;
            fs::hard_link(own, name)
        }),
        RaceKind::NoReplace => race_for_names(AlreadyExists, |name, own| {
            touch(own)?;
            Ok(renameat_with(CWD, own, CWD, name, RenameFlags::NOREPLACE)?)
        }),
        RaceKind::Unlink => race_for_names(NotFound, |name, _| fs::remove_file(name)),
        RaceKind::Rename => race_for_names(NotFound, |name, own| fs::rename(name, own)),
    };
    Ok(violations? as u64)
}
