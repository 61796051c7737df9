//! Conformance cases for how a backend reports calls that fail.

use std::io::{self, ErrorKind};

use super::CaseFn;
use super::fixture::{CaseError, CaseResult, Fixture, expect_eq, expect_failure};
use crate::{Call, File, Fs};

pub(super) fn cases<F: Fs>() -> Vec<CaseFn<F>> {
    vec![
        ("observe/denied", |case| presence(case, ErrorKind::PermissionDenied)),
        ("observe/interrupted", |case| presence(case, ErrorKind::Interrupted)),
        ("observe/timed-out", |case| presence(case, ErrorKind::TimedOut)),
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
fn arm<F: Fs>(case: &Fixture<'_, F>, call: Call, name: &str, kind: ErrorKind) -> CaseResult {
    case.publish("f", "old")?;
    case.fail_next(call, name, kind)
}

/// Verifies that a failed lookup gave an error other than "not found". If the lookup succeeded, the
/// fault did not reach it and the case is unsupported.
fn expect_lookup_error(result: io::Result<bool>) -> CaseResult {
    match result {
        Ok(true) => Err(CaseError::unsupported("the injected fault caused no error")),
        Err(error) if error.kind() != ErrorKind::NotFound => Ok(()),
        _ => Err(CaseError::Fail("a lookup that failed reported the file as absent".to_owned())),
    }
}

fn presence<F: Fs>(case: &Fixture<'_, F>, kind: ErrorKind) -> CaseResult {
    arm(case, Call::Metadata, "f", kind)?;
    expect_lookup_error(case.fs.exists(case.path("f")))?;
    case.fail_next(Call::Metadata, "f", kind)?;
    expect_lookup_error(case.fs.metadata(case.path("f")).map(|_| true))?;
    expect_eq("the file exists after the fault", case.fs.exists(case.path("f"))?, true)
}

fn link_check<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    arm(case, Call::Metadata, "f", ErrorKind::PermissionDenied)?;
    expect_lookup_error(case.fs.symlink_metadata(case.path("f")).map(|_| true))
}

fn open<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    arm(case, Call::Open, "f", ErrorKind::PermissionDenied)?;
    expect_lookup_error(case.fs.read(case.path("f")).map(|bytes| bytes == b"old"))
}

fn listing<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    arm(case, Call::ReadDir, "", ErrorKind::Other)?;
    expect_lookup_error(case.names().map(|names| names == ["f"]))
}

fn remove<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    arm(case, Call::RemoveFile, "f", ErrorKind::PermissionDenied)?;
    let left = case.fs.remove_file(case.path("f")).and_then(|()| case.text("f"));
    expect_lookup_error(left.map(|left| left.is_none()))
}

fn sync<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    arm(case, Call::SyncFile, "f", ErrorKind::Other)?;
    let file = case.fs.create(case.path("f"))?;
    file.write_all_at(b"new", 0)?;
    expect_failure("the sync reports its failure", file.sync_all())
}

fn sync_dir<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    case.require_dir_sync()?;
    arm(case, Call::SyncDir, "", ErrorKind::Other)?;
    expect_failure("a publish reports that its directory sync failed", case.publish("f", "new"))
}

fn publish<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    arm(case, Call::Rename, "f", ErrorKind::Other)?;
    expect_failure("a publish reports that its rename failed", case.publish("f", "new"))?;
    case.expect_contents("f", Some("old"))
}
