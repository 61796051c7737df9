//! Conformance cases for how a backend reports calls that fail.

use std::io::{self, ErrorKind};

use super::CaseFn;
use super::fixture::{CaseError, CaseFixture, expect_eq};
use crate::{Call, File, Fs};

pub(super) fn cases<F: Fs>() -> Vec<CaseFn<F>> {
    vec![
        ("observe/denied", |fixture| presence(fixture, ErrorKind::PermissionDenied)),
        ("observe/interrupted", |fixture| presence(fixture, ErrorKind::Interrupted)),
        ("observe/timed-out", |fixture| presence(fixture, ErrorKind::TimedOut)),
        ("observe/failed-link-check", link_check),
        ("observe/failed-open", open),
        ("observe/failed-listing", listing),
        ("unlink/failure-is-reported", remove),
        ("file/failed-sync-is-reported", sync),
        ("dir-sync/failure-is-reported", sync_dir),
        ("replace/failure-keeps-the-old", publish),
    ]
}

/// Creates the file `f`, and makes the next `call` on `name` fail.
fn arm<F: Fs>(
    fixture: &CaseFixture<'_, F>,
    call: Call,
    name: &str,
    kind: ErrorKind,
) -> Result<(), CaseError> {
    fixture.fs.publish(fixture.path("f"), "old")?;
    fixture.fail_next(call, name, kind)
}

/// Verifies that a failed lookup gave an error other than "not found". If the lookup succeeded, the
/// fault did not reach it and the case is unsupported.
fn expect_lookup_error(result: io::Result<bool>) -> Result<(), CaseError> {
    match result {
        Ok(true) => Err(CaseError::Unsupported("the injected fault caused no error".to_owned())),
        Err(error) if error.kind() != ErrorKind::NotFound => Ok(()),
        _ => Err(CaseError::Fail("a lookup that failed reported the file as absent".to_owned())),
    }
}

fn presence<F: Fs>(fixture: &CaseFixture<'_, F>, kind: ErrorKind) -> Result<(), CaseError> {
    arm(fixture, Call::Metadata, "f", kind)?;
    expect_lookup_error(fixture.fs.exists(fixture.path("f")))?;
    fixture.fail_next(Call::Metadata, "f", kind)?;
    expect_lookup_error(fixture.fs.metadata(fixture.path("f")).map(|_| true))?;
    expect_eq("the file exists after the fault", fixture.fs.exists(fixture.path("f"))?, true)
}

fn link_check<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    arm(fixture, Call::Metadata, "f", ErrorKind::PermissionDenied)?;
    expect_lookup_error(fixture.fs.symlink_metadata(fixture.path("f")).map(|_| true))
}

fn open<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    arm(fixture, Call::Open, "f", ErrorKind::PermissionDenied)?;
    expect_lookup_error(fixture.fs.read(fixture.path("f")).map(|bytes| bytes == b"old"))
}

fn listing<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    arm(fixture, Call::ReadDir, "", ErrorKind::Other)?;
    expect_lookup_error(fixture.names().map(|names| names == ["f"]))
}

fn remove<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    arm(fixture, Call::RemoveFile, "f", ErrorKind::PermissionDenied)?;
    expect_lookup_error(
        fixture
            .fs
            .remove_file(fixture.path("f"))
            .and_then(|()| fixture.text("f"))
            .map(|left| left.is_none()),
    )
}

fn sync<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    arm(fixture, Call::SyncFile, "f", ErrorKind::Other)?;
    let file = fixture.fs.create(fixture.path("f"))?;
    file.write_all_at(b"new", 0)?;
    expect_eq("the sync reports its failure", file.sync_all().is_err(), true)
}

fn sync_dir<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    if !fixture.fs.contract().syncs_directories {
        return Err(CaseError::Unsupported(
            "the backend's contract has no directory sync".to_owned(),
        ));
    }
    arm(fixture, Call::SyncDir, "", ErrorKind::Other)?;
    expect_eq(
        "a publish reports that its directory sync failed",
        fixture.fs.publish(fixture.path("f"), "new").is_err(),
        true,
    )
}

fn publish<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    arm(fixture, Call::Rename, "f", ErrorKind::Other)?;
    expect_eq(
        "a publish reports that its rename failed",
        fixture.fs.publish(fixture.path("f"), "new").is_err(),
        true,
    )?;
    fixture.expect_contents("f", Some("old"))
}
