//! Conformance cases for what a crash keeps and loses.

use std::io::{self, Write};

use super::CaseFn;
use super::fixture::{CaseError, CaseResult, Fixture, expect_eq};
use crate::{File, Fs, OpenOptions};

pub(super) fn cases<F: Fs>() -> Vec<CaseFn<F>> {
    vec![
        ("dir-sync/keeps-create", keeps_create),
        ("dir-sync/keeps-rename", keeps_rename),
        ("dir-sync/keeps-unlink", keeps_unlink),
        ("crash/keeps-synced-bytes", keeps_synced_bytes),
        ("crash/keeps-publish", keeps_publish),
        ("crash/replace-is-old-or-new", old_or_new),
        ("crash/move-loses-no-file", loses_no_file),
        ("contract/names", names),
        ("contract/writes", writes),
    ]
}

/// Verifies that after `act` and a sync of the directory, every crash leaves only the file `left`.
fn expect_survives<F: Fs>(
    case: &Fixture<'_, F>,
    act: fn(&Fixture<'_, F>) -> io::Result<()>,
    left: &str,
) -> CaseResult {
    case.require_dir_sync()?;
    let inspect = |after: &Fixture<'_, F>| {
        expect_eq("the listing", after.names()?, [left])?;
        after.expect_contents(left, Some("data"))
    };
    let act_and_sync = |case: &Fixture<'_, F>| {
        act(case)?;
        case.fs.sync_dir(case.path("."))
    };
    case.after_crashes(act_and_sync, inspect).map(drop)
}

fn keeps_create<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        let mut file = case.fs.create_new(case.path("a"))?;
        file.write_all(b"data")?;
        file.sync_all()
    };
    expect_survives(case, act, "a")
}

fn keeps_rename<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.publish("a", "data")?;
        case.rename("a", "b")
    };
    expect_survives(case, act, "b")
}

fn keeps_unlink<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.publish("a", "data")?;
        case.publish("b", "data")?;
        case.fs.remove_file(case.path("a"))
    };
    expect_survives(case, act, "b")
}

fn keeps_synced_bytes<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.publish("f", "old")?;
        let file = case.fs.open_with(case.path("f"), OpenOptions::new().write(true))?;
        file.write_all_at(b"newer", 0)?;
        file.sync_data()?;
        file.write_all_at(b" and unsynced", 5)
    };
    let inspect = |after: &Fixture<'_, F>| {
        let text = after.text("f")?;
        expect_eq("the synced bytes", text.as_deref().and_then(|text| text.get(..5)), Some("newer"))
    };
    case.after_crashes(act, inspect).map(drop)
}

fn keeps_publish<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.publish("f", "old")?;
        case.publish("f", "new")
    };
    case.after_crashes(act, |after| after.expect_contents("f", Some("new"))).map(drop)
}

fn old_or_new<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.publish("f", "old")?;
        case.publish("next", "newer")?;
        case.rename("next", "f")
    };
    let inspect = |after: &Fixture<'_, F>| match after.text("next")? {
        Some(_) => after.expect_contents("f", Some("old")),
        None => after.expect_contents("f", Some("newer")),
    };
    case.after_crashes(act, inspect).map(drop)
}

fn loses_no_file<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.fs.create_dir(case.path("d"))?;
        case.publish("d/other", "")?;
        case.publish("f", "data")?;
        case.rename("f", "d/f")
    };
    let inspect = |after: &Fixture<'_, F>| {
        let text = after.text("f")?.or(after.text("d/f")?);
        expect_eq("the file under either name", text.as_deref(), Some("data"))
    };
    case.after_crashes(act, inspect).map(drop)
}

/// Compares the contract's `field`, which claims that nothing unsynced is lost, with whether each
/// crash `kept` the unsynced changes.
fn verify_claim(field: &str, is_claimed: bool, kept: CaseResult<Vec<bool>>) -> CaseResult {
    let why = match (is_claimed, kept.map(|kept| !kept.contains(&false))) {
        (true, Err(CaseError::Unsupported(why))) => {
            format!("the backend claims `{field}`, but that cannot be verified: {why}")
        }
        (_, Err(stop)) => return Err(stop),
        (true, Ok(false)) => {
            format!("the backend claims `{field}`, but a crash lost an unsynced change")
        }
        (false, Ok(true)) => format!(
            "no crash lost an unsynced change, although a crash of a real disk can. Make the \
             backend's crashes lose such changes, or claim `{field}`"
        ),
        _ => return Ok(()),
    };
    Err(CaseError::Fail(why))
}

fn names<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.publish("gone", "data")?;
        case.publish("moved", "data")?;
        case.fs.create_new(case.path("made"))?;
        case.rename("moved", "renamed")?;
        case.fs.remove_file(case.path("gone"))
    };
    let kept = case.after_crashes(act, |after| Ok(after.names()? == ["made", "renamed"]));
    verify_claim("names_need_no_sync", case.fs.contract().names_need_no_sync, kept)
}

fn writes<F: Fs>(case: &Fixture<'_, F>) -> CaseResult {
    let act = |case: &Fixture<'_, F>| {
        case.publish("f", "old")?;
        case.fs.open_with(case.path("f"), OpenOptions::new().write(true))?.write_all(b"newer")
    };
    let kept = case.after_crashes(act, |after| Ok(after.text("f")?.as_deref() == Some("newer")));
    verify_claim("writes_need_no_sync", case.fs.contract().writes_need_no_sync, kept)
}
