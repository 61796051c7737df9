//! Cases for names, with no crash and no fault.

use std::io::{ErrorKind, Read, Write};
use std::path::Path;

use super::Entry;
use super::bench::{Bench, Stop, fails, same};
use crate::{FileType, Fs};

pub(super) fn cases<F: Fs>() -> Vec<Entry<F>> {
    vec![
        ("listing/entries", entries),
        ("link/hard", hard_link),
        ("link/symbolic", symlink),
        ("rename/moves", moves),
        ("rename/onto-itself", onto_itself),
        ("rename/missing-source", missing_source),
        ("rename/directory", directory),
        ("replace/rename-over", rename_over),
        ("replace/publish", publish),
        ("replace/abandoned", abandoned),
        ("unlink/removes", removes),
        ("unlink/open-file", open_file),
        ("unlink/directory", remove_dir),
        ("dir-sync/needs-a-directory", sync_dir),
        ("observe/absent", absent),
    ]
}

fn entries<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.create_dir_all(bench.at("d/e"))?;
    bench.fs.write(bench.at("dd"), "")?;
    same("the listing", bench.names()?, ["d", "dd"])?;
    let types: Vec<FileType> =
        bench.fs.read_dir(bench.at("d"))?.iter().map(|entry| entry.file_type()).collect();
    same("the types in d", types, [FileType::Dir])?;
    fails("listing what is absent", bench.fs.read_dir(bench.at("x")), ErrorKind::NotFound)
}

fn hard_link<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.write(bench.at("a"), "old")?;
    bench.fs.hard_link(bench.at("a"), bench.at("b"))?;
    fails(
        "linking to a name that is taken",
        bench.fs.hard_link(bench.at("a"), bench.at("b")),
        ErrorKind::AlreadyExists,
    )?;
    bench.fs.write(bench.at("a"), "new")?;
    bench.fs.remove_file(bench.at("a"))?;
    bench.holds("b", Some("new"))
}

fn symlink<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let (fs, link) = (&bench.fs, bench.at("link"));
    fs.symlink("f", &link)?;
    same("the target", fs.read_link(&link)?, Path::new("f"))?;
    same(
        "a dangling link, followed and not",
        [fs.exists(&link)?, fs.symlink_metadata(&link)?.is_symlink()],
        [false, true],
    )?;
    fs.write(bench.at("f"), "data")?;
    bench.holds("link", Some("data"))?;
    fs.remove_file(&link)?;
    bench.holds("f", Some("data"))
}

fn moves<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.create_dir(bench.at("d"))?;
    let mut file = bench.fs.create(bench.at("a"))?;
    bench.fs.rename(bench.at("a"), bench.at("d/b"))?;
    file.write_all(b"data")?;
    bench.holds("a", None)?;
    bench.holds("d/b", Some("data"))
}

fn onto_itself<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.write(bench.at("a"), "data")?;
    bench.fs.rename(bench.at("a"), bench.at("a"))?;
    bench.holds("a", Some("data"))
}

fn missing_source<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.write(bench.at("b"), "data")?;
    fails(
        "renaming what is absent",
        bench.fs.rename(bench.at("a"), bench.at("b")),
        ErrorKind::NotFound,
    )?;
    fails(
        "renaming into no directory",
        bench.fs.rename(bench.at("b"), bench.at("d/b")),
        ErrorKind::NotFound,
    )?;
    bench.holds("b", Some("data"))
}

fn directory<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.create_dir(bench.at("d"))?;
    bench.fs.write(bench.at("d/f"), "data")?;
    bench.fs.rename(bench.at("d"), bench.at("e"))?;
    same(
        "moving a directory into itself fails",
        bench.fs.rename(bench.at("e"), bench.at("e/e")).is_err(),
        true,
    )?;
    same("the listing", bench.names()?, ["e"])?;
    bench.holds("e/f", Some("data"))
}

fn rename_over<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.write(bench.at("a"), "new")?;
    bench.fs.write(bench.at("b"), "older")?;
    let (mut reader, mut text) = (bench.fs.open(bench.at("b"))?, String::new());
    bench.fs.rename(bench.at("a"), bench.at("b"))?;
    reader.read_to_string(&mut text)?;
    same("what a handle on the replaced file reads", text, "older")?;
    same("the listing", bench.names()?, ["b"])?;
    bench.holds("b", Some("new"))
}

fn publish<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.publish(bench.at("f"), "old")?;
    let mut staged = bench.fs.stage(bench.at("f"))?;
    staged.write_all(b"new")?;
    bench.holds("f", Some("old"))?;
    staged.publish()?;
    same("the listing", bench.names()?, ["f"])?;
    bench.holds("f", Some("new"))
}

fn abandoned<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.publish(bench.at("f"), "old")?;
    bench.fs.stage(bench.at("f"))?.write_all(b"new")?;
    same("the listing", bench.names()?, ["f"])?;
    bench.holds("f", Some("old"))
}

fn removes<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.write(bench.at("f"), "data")?;
    bench.fs.remove_file(bench.at("f"))?;
    bench.holds("f", None)?;
    fails("removing it again", bench.fs.remove_file(bench.at("f")), ErrorKind::NotFound)
}

fn open_file<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let mut file = bench.fs.create(bench.at("f"))?;
    bench.fs.remove_file(bench.at("f"))?;
    bench.fs.write(bench.at("f"), "new")?;
    file.write_all(b"written to the removed file")?;
    bench.holds("f", Some("new"))
}

fn remove_dir<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.create_dir_all(bench.at("d/e"))?;
    fails(
        "removing a directory that holds something",
        bench.fs.remove_dir(bench.at("d")),
        ErrorKind::DirectoryNotEmpty,
    )?;
    same(
        "removing a directory as a file fails",
        bench.fs.remove_file(bench.at("d/e")).is_err(),
        true,
    )?;
    bench.fs.remove_dir(bench.at("d/e"))?;
    bench.fs.remove_dir(bench.at("d"))?;
    same("the listing", bench.names()?, [""; 0])
}

fn sync_dir<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.write(bench.at("f"), "")?;
    bench.fs.sync_dir(bench.at("."))?;
    same("syncing a file as a directory fails", bench.fs.sync_dir(bench.at("f")).is_err(), true)?;
    fails("syncing what is absent", bench.fs.sync_dir(bench.at("d")), ErrorKind::NotFound)
}

fn absent<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    bench.fs.write(bench.at("f"), "")?;
    same(
        "the presence of a file and of none",
        [bench.fs.exists(bench.at("f"))?, bench.fs.exists(bench.at("g"))?],
        [true, false],
    )?;
    fails(
        "the metadata of what is absent",
        bench.fs.symlink_metadata(bench.at("g")),
        ErrorKind::NotFound,
    )
}
