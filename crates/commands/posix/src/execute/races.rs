//! Several callers at once, on calls that must be atomic. Each race counts the times that one was not.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::Outcome;
use crate::call::Race;
use crate::pulse::Pulse;

const CALLERS: usize = 4;
const ROUNDS: usize = 100;
const RECORD_BYTES: usize = 100;

fn rounds(pulse: &Pulse) -> impl Iterator<Item = usize> {
    (0..ROUNDS).inspect(|_| pulse.beat())
}

/// What each caller, by its number, gets from `work`.
fn together(work: impl Fn(usize) -> io::Result<usize> + Sync) -> io::Result<usize> {
    let start = Barrier::new(CALLERS);
    std::thread::scope(|scope| {
        let (start, work) = (&start, &work);
        let callers: Vec<_> = (0..CALLERS)
            .map(|caller| scope.spawn(move || (start.wait(), work(caller)).1))
            .collect();
        callers
            .into_iter()
            .map(|caller| caller.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .sum()
    })
}

/// Each caller makes `attempt` on every name. One must win each, and the rest get `lost`.
fn one_winner(
    pulse: &Pulse,
    lost: ErrorKind,
    attempt: impl Fn(&str, &str) -> io::Result<()> + Sync,
) -> io::Result<usize> {
    let wins: Vec<AtomicUsize> = (0..ROUNDS).map(|_| AtomicUsize::new(0)).collect();
    together(|caller| {
        for round in rounds(pulse) {
            match attempt(&format!("race/{round}"), &format!("race/{round}-{caller}")) {
                Err(error) if error.kind() == lost => {}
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

fn append(pulse: &Pulse) -> io::Result<usize> {
    File::create("race/log")?;
    together(|caller| {
        let mut log = File::options().append(true).open("race/log")?;
        rounds(pulse)
            .try_for_each(|_| log.write_all(&[b'a' + caller as u8; RECORD_BYTES]))
            .map(|()| 0)
    })?;
    let log = fs::read("race/log")?;
    let whole = |caller: usize| {
        log.chunks(RECORD_BYTES)
            .filter(|record| **record == [b'a' + caller as u8; RECORD_BYTES])
            .count()
    };
    Ok((0..CALLERS).map(|caller| whole(caller).abs_diff(ROUNDS)).sum())
}

/// One caller replaces a file again and again. The rest must always find it, and whole.
fn replace(pulse: &Pulse) -> io::Result<usize> {
    let publish = || {
        fs::write("race/new", [b'a'; RECORD_BYTES])
            .and_then(|()| fs::rename("race/new", "race/file"))
    };
    publish()?;
    together(|caller| match caller {
        0 => rounds(pulse).try_for_each(|_| publish()).map(|()| 0),
        _ => Ok(rounds(pulse)
            // brownout: allow(error-as-fact) a read that fails is counted as a wrong one
            .filter(|_| !fs::read("race/file").is_ok_and(|found| found == [b'a'; RECORD_BYTES]))
            .count()),
    })
}

pub(super) fn run(race: Race, pulse: &Pulse) -> Outcome<u64> {
    fs::create_dir("race")?;
    let touch = |path: &str| File::create_new(path).map(drop);
    if matches!(race, Race::Unlink | Race::Rename) {
        rounds(pulse).try_for_each(|round| touch(&format!("race/{round}")))?;
    }
    let broken = match race {
        Race::Append => append(pulse),
        Race::Replace => replace(pulse),
        Race::Create => one_winner(pulse, ErrorKind::AlreadyExists, |name, _| touch(name)),
        Race::Mkdir => one_winner(pulse, ErrorKind::AlreadyExists, |name, _| fs::create_dir(name)),
        Race::Symlink => one_winner(pulse, ErrorKind::AlreadyExists, |name, _| {
            std::os::unix::fs::symlink("none", name)
        }),
        Race::Link => one_winner(pulse, ErrorKind::AlreadyExists, |name, own| {
            touch(own).and_then(|()| fs::hard_link(own, name))
        }),
        Race::NoReplace => one_winner(pulse, ErrorKind::AlreadyExists, |name, own| {
            touch(own)
                .and_then(|()| Ok(renameat_with(CWD, own, CWD, name, RenameFlags::NOREPLACE)?))
        }),
        Race::Unlink => one_winner(pulse, ErrorKind::NotFound, |name, _| fs::remove_file(name)),
        Race::Rename => one_winner(pulse, ErrorKind::NotFound, |name, own| fs::rename(name, own)),
    };
    Ok(broken? as u64)
}
