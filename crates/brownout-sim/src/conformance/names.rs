//! Conformance cases for creating, renaming and removing names, with no crash or fault.

use std::io::ErrorKind::{AlreadyExists, DirectoryNotEmpty, NotFound};
use std::io::{Read, Write};
use std::path::Path;

use super::CaseFn;
use super::fixture::{CaseResult, Fixture, expect_eq, expect_error, expect_failure};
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

fn entries<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.create_dir_all(case.path("d/e"))?;
    case.fs.write(case.path("dd"), "")?;
    expect_eq("the listing", case.names()?, ["d", "dd"])?;
    let types: Vec<FileType> =
        case.fs.read_dir(case.path("d"))?.iter().map(|entry| entry.file_type()).collect();
    expect_eq("the types in d", types, [FileType::Dir])?;
    expect_error("listing a missing directory", case.fs.read_dir(case.path("x")), NotFound)
}

fn hard_link<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.write(case.path("a"), "old")?;
    case.fs.hard_link(case.path("a"), case.path("b"))?;
    let again = case.fs.hard_link(case.path("a"), case.path("b"));
    expect_error("linking to a name that is taken", again, AlreadyExists)?;
    case.fs.write(case.path("a"), "new")?;
    case.fs.remove_file(case.path("a"))?;
    case.expect_contents("b", Some("new"))
}

fn symlink<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let (fs, link) = (&case.fs, case.path("link"));
    fs.symlink("f", &link)?;
    expect_eq("the target", fs.read_link(&link)?, Path::new("f"))?;
    let found = [fs.exists(&link)?, fs.symlink_metadata(&link)?.is_symlink()];
    expect_eq("a dangling link, followed and not", found, [false, true])?;
    fs.write(case.path("f"), "data")?;
    case.expect_contents("link", Some("data"))?;
    fs.remove_file(&link)?;
    case.expect_contents("f", Some("data"))
}

fn moves<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.create_dir(case.path("d"))?;
    let mut file = case.fs.create(case.path("a"))?;
    case.rename("a", "d/b")?;
    file.write_all(b"data")?;
    case.expect_contents("a", None)?;
    case.expect_contents("d/b", Some("data"))
}

fn onto_itself<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.write(case.path("a"), "data")?;
    case.rename("a", "a")?;
    case.expect_contents("a", Some("data"))
}

fn missing_source<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.write(case.path("b"), "data")?;
    expect_error("renaming a missing file", case.rename("a", "b"), NotFound)?;
    expect_error("renaming into a missing directory", case.rename("b", "d/b"), NotFound)?;
    case.expect_contents("b", Some("data"))
}

fn directory<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.create_dir(case.path("d"))?;
    case.fs.write(case.path("d/f"), "data")?;
    case.rename("d", "e")?;
    expect_failure("moving a directory into itself fails", case.rename("e", "e/e"))?;
    expect_eq("the listing", case.names()?, ["e"])?;
    case.expect_contents("e/f", Some("data"))
}

fn rename_over<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.write(case.path("a"), "new")?;
    case.fs.write(case.path("b"), "older")?;
    let (mut reader, mut text) = (case.fs.open(case.path("b"))?, String::new());
    case.rename("a", "b")?;
    reader.read_to_string(&mut text)?;
    expect_eq("what a handle on the replaced file reads", text, "older")?;
    expect_eq("the listing", case.names()?, ["b"])?;
    case.expect_contents("b", Some("new"))
}

fn publish<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.publish("f", "old")?;
    let mut staged = case.fs.stage(case.path("f"))?;
    staged.write_all(b"new")?;
    case.expect_contents("f", Some("old"))?;
    staged.publish()?;
    expect_eq("the listing", case.names()?, ["f"])?;
    case.expect_contents("f", Some("new"))
}

fn abandoned<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.publish("f", "old")?;
    case.fs.stage(case.path("f"))?.write_all(b"new")?;
    expect_eq("the listing", case.names()?, ["f"])?;
    case.expect_contents("f", Some("old"))
}

fn removes<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.write(case.path("f"), "data")?;
    case.fs.remove_file(case.path("f"))?;
    case.expect_contents("f", None)?;
    expect_error("removing a file twice", case.fs.remove_file(case.path("f")), NotFound)
}

fn open_file<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let mut file = case.fs.create(case.path("f"))?;
    case.fs.remove_file(case.path("f"))?;
    case.fs.write(case.path("f"), "new")?;
    file.write_all(b"written to the removed file")?;
    case.expect_contents("f", Some("new"))
}

fn remove_dir<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.create_dir_all(case.path("d/e"))?;
    let removed = case.fs.remove_dir(case.path("d"));
    expect_error("removing a directory that is not empty", removed, DirectoryNotEmpty)?;
    expect_failure("removing a directory as a file fails", case.fs.remove_file(case.path("d/e")))?;
    case.fs.remove_dir(case.path("d/e"))?;
    case.fs.remove_dir(case.path("d"))?;
    expect_eq("the listing", case.names()?, [""; 0])
}

fn sync_dir<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.write(case.path("f"), "")?;
    case.fs.sync_dir(case.path("."))?;
    expect_failure("syncing a file as a directory fails", case.fs.sync_dir(case.path("f")))?;
    expect_error("syncing a missing directory", case.fs.sync_dir(case.path("d")), NotFound)
}

fn absent<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.fs.write(case.path("f"), "")?;
    let found = [case.fs.exists(case.path("f"))?, case.fs.exists(case.path("g"))?];
    expect_eq("whether an existing and a missing file exist", found, [true, false])?;
    let missing = case.fs.symlink_metadata(case.path("g"));
    expect_error("the metadata of a missing file", missing, NotFound)
}
