//! Conformance cases for creating, renaming and removing names, with no crash or fault.

use std::io::{ErrorKind, Read, Write};
use std::path::Path;

use super::CaseFn;
use super::fixture::{CaseError, CaseFixture, expect_eq, expect_error};
use crate::{FileType, Fs};

pub(super) fn cases<F: Fs>() -> Vec<CaseFn<F>> {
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

fn entries<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.create_dir_all(fixture.path("d/e"))?;
    fixture.fs.write(fixture.path("dd"), "")?;
    expect_eq("the listing", fixture.names()?, ["d", "dd"])?;
    let types: Vec<FileType> =
        fixture.fs.read_dir(fixture.path("d"))?.iter().map(|entry| entry.file_type()).collect();
    expect_eq("the types in d", types, [FileType::Dir])?;
    expect_error(
        "listing a missing directory",
        fixture.fs.read_dir(fixture.path("x")),
        ErrorKind::NotFound,
    )
}

fn hard_link<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.write(fixture.path("a"), "old")?;
    fixture.fs.hard_link(fixture.path("a"), fixture.path("b"))?;
    expect_error(
        "linking to a name that is taken",
        fixture.fs.hard_link(fixture.path("a"), fixture.path("b")),
        ErrorKind::AlreadyExists,
    )?;
    fixture.fs.write(fixture.path("a"), "new")?;
    fixture.fs.remove_file(fixture.path("a"))?;
    fixture.expect_contents("b", Some("new"))
}

fn symlink<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let (fs, link) = (&fixture.fs, fixture.path("link"));
    fs.symlink("f", &link)?;
    expect_eq("the target", fs.read_link(&link)?, Path::new("f"))?;
    expect_eq(
        "a dangling link, followed and not",
        [fs.exists(&link)?, fs.symlink_metadata(&link)?.is_symlink()],
        [false, true],
    )?;
    fs.write(fixture.path("f"), "data")?;
    fixture.expect_contents("link", Some("data"))?;
    fs.remove_file(&link)?;
    fixture.expect_contents("f", Some("data"))
}

fn moves<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.create_dir(fixture.path("d"))?;
    let mut file = fixture.fs.create(fixture.path("a"))?;
    fixture.fs.rename(fixture.path("a"), fixture.path("d/b"))?;
    file.write_all(b"data")?;
    fixture.expect_contents("a", None)?;
    fixture.expect_contents("d/b", Some("data"))
}

fn onto_itself<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.write(fixture.path("a"), "data")?;
    fixture.fs.rename(fixture.path("a"), fixture.path("a"))?;
    fixture.expect_contents("a", Some("data"))
}

fn missing_source<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.write(fixture.path("b"), "data")?;
    expect_error(
        "renaming a missing file",
        fixture.fs.rename(fixture.path("a"), fixture.path("b")),
        ErrorKind::NotFound,
    )?;
    expect_error(
        "renaming into a missing directory",
        fixture.fs.rename(fixture.path("b"), fixture.path("d/b")),
        ErrorKind::NotFound,
    )?;
    fixture.expect_contents("b", Some("data"))
}

fn directory<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.create_dir(fixture.path("d"))?;
    fixture.fs.write(fixture.path("d/f"), "data")?;
    fixture.fs.rename(fixture.path("d"), fixture.path("e"))?;
    expect_eq(
        "moving a directory into itself fails",
        fixture.fs.rename(fixture.path("e"), fixture.path("e/e")).is_err(),
        true,
    )?;
    expect_eq("the listing", fixture.names()?, ["e"])?;
    fixture.expect_contents("e/f", Some("data"))
}

fn rename_over<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.write(fixture.path("a"), "new")?;
    fixture.fs.write(fixture.path("b"), "older")?;
    let (mut reader, mut text) = (fixture.fs.open(fixture.path("b"))?, String::new());
    fixture.fs.rename(fixture.path("a"), fixture.path("b"))?;
    reader.read_to_string(&mut text)?;
    expect_eq("what a handle on the replaced file reads", text, "older")?;
    expect_eq("the listing", fixture.names()?, ["b"])?;
    fixture.expect_contents("b", Some("new"))
}

fn publish<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.publish(fixture.path("f"), "old")?;
    let mut staged = fixture.fs.stage(fixture.path("f"))?;
    staged.write_all(b"new")?;
    fixture.expect_contents("f", Some("old"))?;
    staged.publish()?;
    expect_eq("the listing", fixture.names()?, ["f"])?;
    fixture.expect_contents("f", Some("new"))
}

fn abandoned<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.publish(fixture.path("f"), "old")?;
    fixture.fs.stage(fixture.path("f"))?.write_all(b"new")?;
    expect_eq("the listing", fixture.names()?, ["f"])?;
    fixture.expect_contents("f", Some("old"))
}

fn removes<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.write(fixture.path("f"), "data")?;
    fixture.fs.remove_file(fixture.path("f"))?;
    fixture.expect_contents("f", None)?;
    expect_error(
        "removing a file twice",
        fixture.fs.remove_file(fixture.path("f")),
        ErrorKind::NotFound,
    )
}

fn open_file<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let mut file = fixture.fs.create(fixture.path("f"))?;
    fixture.fs.remove_file(fixture.path("f"))?;
    fixture.fs.write(fixture.path("f"), "new")?;
    file.write_all(b"written to the removed file")?;
    fixture.expect_contents("f", Some("new"))
}

fn remove_dir<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.create_dir_all(fixture.path("d/e"))?;
    expect_error(
        "removing a directory that is not empty",
        fixture.fs.remove_dir(fixture.path("d")),
        ErrorKind::DirectoryNotEmpty,
    )?;
    expect_eq(
        "removing a directory as a file fails",
        fixture.fs.remove_file(fixture.path("d/e")).is_err(),
        true,
    )?;
    fixture.fs.remove_dir(fixture.path("d/e"))?;
    fixture.fs.remove_dir(fixture.path("d"))?;
    expect_eq("the listing", fixture.names()?, [""; 0])
}

fn sync_dir<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.write(fixture.path("f"), "")?;
    fixture.fs.sync_dir(fixture.path("."))?;
    expect_eq(
        "syncing a file as a directory fails",
        fixture.fs.sync_dir(fixture.path("f")).is_err(),
        true,
    )?;
    expect_error(
        "syncing a missing directory",
        fixture.fs.sync_dir(fixture.path("d")),
        ErrorKind::NotFound,
    )
}

fn absent<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    fixture.fs.write(fixture.path("f"), "")?;
    expect_eq(
        "whether an existing and a missing file exist",
        [fixture.fs.exists(fixture.path("f"))?, fixture.fs.exists(fixture.path("g"))?],
        [true, false],
    )?;
    expect_error(
        "the metadata of a missing file",
        fixture.fs.symlink_metadata(fixture.path("g")),
        ErrorKind::NotFound,
    )
}
