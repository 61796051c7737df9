//! Conformance cases for reads, writes and locks on open files.

use std::fs::TryLockError;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use super::CaseFn;
use super::fixture::{CaseError, CaseFixture, expect_eq, expect_error};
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

fn positioned<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let (file, mut bytes) = (fixture.fs.create_new(fixture.path("f"))?, [1; 5]);
    file.write_all_at(b"xyz", 2)?;
    file.write_all_at(b"Y", 3)?;
    file.read_exact_at(&mut bytes, 0)?;
    expect_eq("a hole and two writes", &bytes, b"\0\0xYz")?;
    expect_eq("the bytes read at the end", file.read_at(&mut bytes, 5)?, 0)
}

fn streamed<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let (mut file, mut rest) = (fixture.fs.create_new(fixture.path("f"))?, String::new());
    file.write_all(b"one ")?;
    file.write_all(b"two")?;
    expect_eq("the position", file.seek(SeekFrom::End(-5))?, 2)?;
    file.read_to_string(&mut rest)?;
    expect_eq("the rest of the file", rest, "e two")
}

fn append<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let open =
        || fixture.fs.open_with(fixture.path("f"), OpenOptions::new().append(true).create(true));
    let mut files = [open()?, open()?];
    for (turn, text) in ["a", "b", "c"].into_iter().enumerate() {
        files[turn % 2].write_all(text.as_bytes())?;
    }
    fixture.expect_contents("f", Some("abc"))
}

fn size<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let file = fixture.fs.create_new(fixture.path("f"))?;
    file.write_all_at(b"abcd", 0)?;
    file.set_len(1)?;
    file.set_len(3)?;
    expect_eq("the sizes", [file.size()?, fixture.fs.metadata(fixture.path("f"))?.len()], [3; 2])?;
    fixture.expect_contents("f", Some("a\0\0"))
}

fn create<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    expect_error(
        "opening a missing file",
        fixture.fs.open(fixture.path("f")),
        ErrorKind::NotFound,
    )?;
    expect_error(
        "creating in a missing directory",
        fixture.fs.create(fixture.path("d/f")),
        ErrorKind::NotFound,
    )?;
    fixture.fs.write(fixture.path("f"), "old")?;
    expect_error(
        "`create_new` on an existing file",
        fixture.fs.create_new(fixture.path("f")),
        ErrorKind::AlreadyExists,
    )?;
    fixture.fs.open_with(fixture.path("f"), OpenOptions::new().write(true).create(true))?;
    fixture.expect_contents("f", Some("old"))?;
    fixture.fs.create(fixture.path("f"))?;
    fixture.expect_contents("f", Some(""))
}

fn is_taken(result: Result<(), TryLockError>) -> io::Result<bool> {
    match result {
        Err(TryLockError::Error(error)) => Err(error),
        result => Ok(result.is_ok()),
    }
}

fn exclusive<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let (holder, other) =
        (fixture.fs.create(fixture.path("f"))?, fixture.fs.open(fixture.path("f"))?);
    holder.lock()?;
    expect_eq(
        "taking a lock that is held",
        [is_taken(other.try_lock())?, is_taken(other.try_lock_shared())?],
        [false; 2],
    )?;
    drop(holder);
    expect_eq("taking a lock after its holder is closed", is_taken(other.try_lock())?, true)
}

fn shared<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let writer = fixture.fs.create(fixture.path("f"))?;
    let readers = [fixture.fs.open(fixture.path("f"))?, fixture.fs.open(fixture.path("f"))?];
    readers[0].lock_shared()?;
    expect_eq("sharing a lock", is_taken(readers[1].try_lock_shared())?, true)?;
    for reader in &readers {
        expect_eq(
            "locking exclusively while a shared lock is held",
            is_taken(writer.try_lock())?,
            false,
        )?;
        reader.unlock()?;
    }
    expect_eq("locking exclusively once the file is unlocked", is_taken(writer.try_lock())?, true)
}
