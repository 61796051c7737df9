//! Cases for open files.

use std::fs::TryLockError;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use super::Entry;
use super::bench::{Bench, Stop, fails, same};
use crate::{File, Fs, OpenOptions};

pub(super) fn cases<F: Fs>() -> Vec<Entry<F>> {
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

fn positioned<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let (file, mut bytes) = (bench.fs.create_new(bench.at("f"))?, [1; 5]);
    file.write_all_at(b"xyz", 2)?;
    file.write_all_at(b"Y", 3)?;
    file.read_exact_at(&mut bytes, 0)?;
    same("a hole and two writes", &bytes, b"\0\0xYz")?;
    same("the bytes read at the end", file.read_at(&mut bytes, 5)?, 0)
}

fn streamed<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let (mut file, mut rest) = (bench.fs.create_new(bench.at("f"))?, String::new());
    file.write_all(b"one ")?;
    file.write_all(b"two")?;
    same("the position", file.seek(SeekFrom::End(-5))?, 2)?;
    file.read_to_string(&mut rest)?;
    same("the rest of the file", rest, "e two")
}

fn append<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let open = || bench.fs.open_with(bench.at("f"), OpenOptions::new().append(true).create(true));
    let mut files = [open()?, open()?];
    for (turn, text) in ["a", "b", "c"].into_iter().enumerate() {
        files[turn % 2].write_all(text.as_bytes())?;
    }
    bench.holds("f", Some("abc"))
}

fn size<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let file = bench.fs.create_new(bench.at("f"))?;
    file.write_all_at(b"abcd", 0)?;
    file.set_len(1)?;
    file.set_len(3)?;
    same("the sizes", [file.size()?, bench.fs.metadata(bench.at("f"))?.len()], [3; 2])?;
    bench.holds("f", Some("a\0\0"))
}

fn create<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    fails("opening what is absent", bench.fs.open(bench.at("f")), ErrorKind::NotFound)?;
    fails("creating in no directory", bench.fs.create(bench.at("d/f")), ErrorKind::NotFound)?;
    bench.fs.write(bench.at("f"), "old")?;
    fails(
        "creating anew what is present",
        bench.fs.create_new(bench.at("f")),
        ErrorKind::AlreadyExists,
    )?;
    bench.fs.open_with(bench.at("f"), OpenOptions::new().write(true).create(true))?;
    bench.holds("f", Some("old"))?;
    bench.fs.create(bench.at("f"))?;
    bench.holds("f", Some(""))
}

fn is_taken(result: Result<(), TryLockError>) -> io::Result<bool> {
    match result {
        Err(TryLockError::Error(error)) => Err(error),
        result => Ok(result.is_ok()),
    }
}

fn exclusive<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let (holder, other) = (bench.fs.create(bench.at("f"))?, bench.fs.open(bench.at("f"))?);
    holder.lock()?;
    same(
        "taking a lock that is held",
        [is_taken(other.try_lock())?, is_taken(other.try_lock_shared())?],
        [false; 2],
    )?;
    drop(holder);
    same("taking it once its handle has gone", is_taken(other.try_lock())?, true)
}

fn shared<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let writer = bench.fs.create(bench.at("f"))?;
    let readers = [bench.fs.open(bench.at("f"))?, bench.fs.open(bench.at("f"))?];
    readers[0].lock_shared()?;
    same("sharing a lock", is_taken(readers[1].try_lock_shared())?, true)?;
    for reader in &readers {
        same("taking a shared lock for oneself", is_taken(writer.try_lock())?, false)?;
        reader.unlock()?;
    }
    same("taking it once it is free", is_taken(writer.try_lock())?, true)
}
