//! Runs calls that must be atomic on several threads at once, and counts the atomicity violations.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::SyscallResult;
use crate::call::RaceKind;
use crate::heartbeat::HeartbeatPage;

const THREADS: usize = 4;
const ROUNDS: usize = 100;
const RECORD_BYTES: usize = 100;

fn rounds(heartbeat: &HeartbeatPage) -> impl Iterator<Item = usize> {
    (0..ROUNDS).inspect(|_| heartbeat.beat())
}

/// Runs `work` on each thread at once, passing it the thread's index, and sums the results.
fn run_concurrently(work: impl Fn(usize) -> io::Result<usize> + Sync) -> io::Result<usize> {
    let start = Barrier::new(THREADS);
    std::thread::scope(|scope| {
        let (start, work) = (&start, &work);
        let callers: Vec<_> = (0..THREADS)
            .map(|caller| scope.spawn(move || (start.wait(), work(caller)).1))
            .collect();
        callers
            .into_iter()
            .map(|caller| caller.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .sum()
    })
}

/// Has every thread call `attempt` on each shared name, with a name of its own as the second
/// argument. Returns the number of names that did not have exactly one winner. Every loser must get
/// `loser_error`.
fn race_for_names(
    heartbeat: &HeartbeatPage,
    loser_error: ErrorKind,
    attempt: impl Fn(&str, &str) -> io::Result<()> + Sync,
) -> io::Result<usize> {
    let wins: Vec<AtomicUsize> = (0..ROUNDS).map(|_| AtomicUsize::new(0)).collect();
    run_concurrently(|caller| {
        for round in rounds(heartbeat) {
            match attempt(&format!("race/{round}"), &format!("race/{round}-{caller}")) {
                Err(error) if error.kind() == loser_error => {}
                Err(error) => return Err(error),
                Ok(()) => {
                    wins[round].fetch_add(1, Ordering::Relaxed);
                }
            }
        }
        Ok(0)
    })?;
    Ok(wins.into_iter().map(AtomicUsize::into_inner).filter(|wins| *wins != 1).count())
}

fn append(heartbeat: &HeartbeatPage) -> io::Result<usize> {
    File::create("race/log")?;
    run_concurrently(|caller| {
        let mut log = File::options().append(true).open("race/log")?;
        rounds(heartbeat)
            .try_for_each(|_| log.write_all(&[b'a' + caller as u8; RECORD_BYTES]))
            .map(|()| 0)
    })?;
    let log = fs::read("race/log")?;
    let intact_records = |caller: usize| {
        log.chunks(RECORD_BYTES)
            .filter(|record| **record == [b'a' + caller as u8; RECORD_BYTES])
            .count()
    };
    Ok((0..THREADS).map(|caller| intact_records(caller).abs_diff(ROUNDS)).sum())
}

/// One thread repeatedly replaces a file by rename. Returns how often the others found the file
/// missing or incomplete.
fn replace(heartbeat: &HeartbeatPage) -> io::Result<usize> {
    let publish = || {
        fs::write("race/new", [b'a'; RECORD_BYTES])
            .and_then(|()| fs::rename("race/new", "race/file"))
    };
    publish()?;
    run_concurrently(|caller| match caller {
        0 => rounds(heartbeat).try_for_each(|_| publish()).map(|()| 0),
        _ => Ok(rounds(heartbeat)
            // brownout: allow(error-as-fact) a failed read counts as a violation
            .filter(|_| !fs::read("race/file").is_ok_and(|found| found == [b'a'; RECORD_BYTES]))
            .count()),
    })
}

pub(super) fn run(race: RaceKind, heartbeat: &HeartbeatPage) -> SyscallResult<u64> {
    fs::create_dir("race")?;
    let touch = |path: &str| File::create_new(path).map(drop);
    if matches!(race, RaceKind::Unlink | RaceKind::Rename) {
        rounds(heartbeat).try_for_each(|round| touch(&format!("race/{round}")))?;
    }
    let violations = match race {
        RaceKind::Append => append(heartbeat),
        RaceKind::Replace => replace(heartbeat),
        RaceKind::Create => {
            race_for_names(heartbeat, ErrorKind::AlreadyExists, |name, _| touch(name))
        }
        RaceKind::Mkdir => {
            race_for_names(heartbeat, ErrorKind::AlreadyExists, |name, _| fs::create_dir(name))
        }
        RaceKind::Symlink => race_for_names(heartbeat, ErrorKind::AlreadyExists, |name, _| {
            std::os::unix::fs::symlink("none", name)
        }),
        RaceKind::Link => race_for_names(heartbeat, ErrorKind::AlreadyExists, |name, own| {
            touch(own).and_then(|()| fs::hard_link(own, name))
        }),
        RaceKind::NoReplace => race_for_names(heartbeat, ErrorKind::AlreadyExists, |name, own| {
            touch(own)
                .and_then(|()| Ok(renameat_with(CWD, own, CWD, name, RenameFlags::NOREPLACE)?))
        }),
        RaceKind::Unlink => {
            race_for_names(heartbeat, ErrorKind::NotFound, |name, _| fs::remove_file(name))
        }
        RaceKind::Rename => {
            race_for_names(heartbeat, ErrorKind::NotFound, |name, own| fs::rename(name, own))
        }
    };
    Ok(violations? as u64)
}
