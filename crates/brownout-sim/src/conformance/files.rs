//! Conformance cases for reads, writes and locks on open files.

use std::fs::TryLockError;
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::io::{self, Read, Seek, SeekFrom, Write};

use super::CaseFn;
use super::fixture::{CaseResult, Fixture, expect_eq, expect_error};
use crate::{File, Fs, OpenOptions};

pub(super) fn cases<F: Fs>() -> Vec<CaseFn<F>> {
    vec![
        ("file/positioned", positioned),
        ("file/streamed", streamed),
        ("file/append", append),
        ("file/size", size),
        ("file/create", create),
        ("lock/exclusive", exclusive),
        ("lock/shared", shared),
    ]
}

fn positioned<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let (file, mut bytes) = (case.fs.create_new(case.path("f"))?, [1; 5]);
    file.write_all_at(b"xyz", 2)?;
    file.write_all_at(b"Y", 3)?;
    file.read_exact_at(&mut bytes, 0)?;
    expect_eq("a hole and two writes", &bytes, b"\0\0xYz")?;
    expect_eq("the bytes read at the end", file.read_at(&mut bytes, 5)?, 0)
}

fn streamed<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let (mut file, mut rest) = (case.fs.create_new(case.path("f"))?, String::new());
    file.write_all(b"one ")?;
    file.write_all(b"two")?;
    expect_eq("the position", file.seek(SeekFrom::End(-5))?, 2)?;
    file.read_to_string(&mut rest)?;
    expect_eq("the rest of the file", rest, "e two")
}

fn append<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let open = || case.fs.open_with(case.path("f"), OpenOptions::new().append(true).create(true));
    let mut files = [open()?, open()?];
    for (turn, text) in ["a", "b", "c"].into_iter().enumerate() {
        files[turn % 2].write_all(text.as_bytes())?;
    }
    case.expect_contents("f", Some("abc"))
}

fn size<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let file = case.fs.create_new(case.path("f"))?;
    file.write_all_at(b"abcd", 0)?;
    file.set_len(1)?;
    file.set_len(3)?;
    expect_eq("the sizes", [file.size()?, case.fs.metadata(case.path("f"))?.len()], [3; 2])?;
    case.expect_contents("f", Some("a\0\0"))
}

fn create<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    expect_error("opening a missing file", case.fs.open(case.path("f")), NotFound)?;
    expect_error("creating in a missing directory", case.fs.create(case.path("d/f")), NotFound)?;
    case.fs.write(case.path("f"), "old")?;
    let again = case.fs.create_new(case.path("f"));
    expect_error("`create_new` on an existing file", again, AlreadyExists)?;
    case.fs.open_with(case.path("f"), OpenOptions::new().write(true).create(true))?;
    case.expect_contents("f", Some("old"))?;
    case.fs.create(case.path("f"))?;
    case.expect_contents("f", Some(""))
}

fn is_taken(result: Result<(), TryLockError>) -> io::Result<bool> {
    match result {
        Err(TryLockError::Error(error)) => Err(error),
        result => Ok(result.is_ok()),
    }
}

fn exclusive<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let (holder, other) = (case.fs.create(case.path("f"))?, case.fs.open(case.path("f"))?);
    holder.lock()?;
    let taken = [is_taken(other.try_lock())?, is_taken(other.try_lock_shared())?];
    expect_eq("taking a lock that is held", taken, [false; 2])?;
    drop(holder);
    expect_eq("taking a lock after its holder is closed", is_taken(other.try_lock())?, true)
}

fn shared<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let writer = case.fs.create(case.path("f"))?;
    let readers = [case.fs.open(case.path("f"))?, case.fs.open(case.path("f"))?];
    readers[0].lock_shared()?;
    expect_eq("sharing a lock", is_taken(readers[1].try_lock_shared())?, true)?;
    for reader in &readers {
        let taken = is_taken(writer.try_lock())?;
        expect_eq("locking exclusively while a shared lock is held", taken, false)?;
        reader.unlock()?;
    }
    expect_eq("locking exclusively once the file is unlocked", is_taken(writer.try_lock())?, true)
}
