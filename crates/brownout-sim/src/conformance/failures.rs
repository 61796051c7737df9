//! Cases for calls that fail.

use std::io::{self, ErrorKind};

use super::Entry;
use super::bench::{Bench, Stop, same};
use crate::{Call, File, Fs};

pub(super) fn cases<F: Fs>() -> Vec<Entry<F>> {
    vec![
        ("observe/denied", |bench| presence(bench, ErrorKind::PermissionDenied)),
        ("observe/interrupted", |bench| presence(bench, ErrorKind::Interrupted)),
        ("observe/timed-out", |bench| presence(bench, ErrorKind::TimedOut)),
        ("observe/failed-link-check", link_check),
        ("observe/failed-open", open),
        ("observe/failed-listing", listing),
        ("unlink/failure-is-reported", remove),
        ("file/failed-sync-is-reported", sync),
        ("dir-sync/failure-is-reported", sync_dir),
        ("replace/failure-keeps-the-old", publish),
    ]
}

/// Makes the file `f`, and has the next `call` on `name` fail.
fn arm<F: Fs>(bench: &Bench<'_, F>, call: Call, name: &str, kind: ErrorKind) -> Result<(), Stop> {
    bench.fs.publish(bench.at("f"), "old")?;
    bench.fail(call, name, kind)
}

/// Requires an error other than "not found". If the answer is the true one, the fault proved nothing.
fn is_unknown(seen: io::Result<bool>) -> Result<(), Stop> {
    match seen {
        Ok(true) => Err(Stop::Unsupported("the injected fault did not surface".to_owned())),
        Err(error) if error.kind() != ErrorKind::NotFound => Ok(()),
        _ => Err(Stop::Fail("a file that could not be seen was said to be absent".to_owned())),
    }
}

fn presence<F: Fs>(bench: &Bench<'_, F>, kind: ErrorKind) -> Result<(), Stop> {
    arm(bench, Call::Metadata, "f", kind)?;
    is_unknown(bench.fs.exists(bench.at("f")))?;
    bench.fail(Call::Metadata, "f", kind)?;
    is_unknown(bench.fs.metadata(bench.at("f")).map(|_| true))?;
    same("its presence once the fault has passed", bench.fs.exists(bench.at("f"))?, true)
}

fn link_check<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    arm(bench, Call::Metadata, "f", ErrorKind::PermissionDenied)?;
    is_unknown(bench.fs.symlink_metadata(bench.at("f")).map(|_| true))
}

fn open<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    arm(bench, Call::Open, "f", ErrorKind::PermissionDenied)?;
    is_unknown(bench.fs.read(bench.at("f")).map(|bytes| bytes == b"old"))
}

fn listing<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    arm(bench, Call::ReadDir, "", ErrorKind::Other)?;
    is_unknown(bench.names().map(|names| names == ["f"]))
}

fn remove<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    arm(bench, Call::RemoveFile, "f", ErrorKind::PermissionDenied)?;
    is_unknown(
        bench
            .fs
            .remove_file(bench.at("f"))
            .and_then(|()| bench.text("f"))
            .map(|left| left.is_none()),
    )
}

fn sync<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    arm(bench, Call::SyncFile, "f", ErrorKind::Other)?;
    let file = bench.fs.create(bench.at("f"))?;
    file.write_all_at(b"new", 0)?;
    same("the sync reports its failure", file.sync_all().is_err(), true)
}

fn sync_dir<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    if !bench.fs.contract().syncs_directories {
        return Err(Stop::Unsupported("its contract has no directory sync".to_owned()));
    }
    arm(bench, Call::SyncDir, "", ErrorKind::Other)?;
    same(
        "a publish reports that its directory sync failed",
        bench.fs.publish(bench.at("f"), "new").is_err(),
        true,
    )
}

fn publish<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    arm(bench, Call::Rename, "f", ErrorKind::Other)?;
    same(
        "a publish reports that its rename failed",
        bench.fs.publish(bench.at("f"), "new").is_err(),
        true,
    )?;
    bench.holds("f", Some("old"))
}
