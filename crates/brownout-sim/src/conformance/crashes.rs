//! Conformance cases for what a crash keeps and loses.

use std::io::{self, Write};

use super::CaseFn;
use super::fixture::{CaseError, CaseFixture, expect_eq};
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

/// Creates the file `name` and syncs its contents, but not its directory.
fn create_synced<F: Fs>(fixture: &CaseFixture<'_, F>, name: &str, text: &str) -> io::Result<()> {
    let mut file = fixture.fs.create_new(fixture.path(name))?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

/// Verifies that after `act` and a sync of the directory, every crash leaves only the file `left`.
fn expect_survives<F: Fs>(
    fixture: &CaseFixture<'_, F>,
    act: fn(&CaseFixture<'_, F>) -> io::Result<()>,
    left: &str,
) -> Result<(), CaseError> {
    if !fixture.fs.contract().syncs_directories {
        return Err(CaseError::Unsupported(
            "the backend's contract has no directory sync".to_owned(),
        ));
    }
    let inspect = |after: &CaseFixture<'_, F>| {
        expect_eq("the listing", after.names()?, [left])?;
        after.expect_contents(left, Some("data"))
    };
    fixture
        .after_crashes(
            |fixture| act(fixture).and_then(|()| fixture.fs.sync_dir(fixture.path("."))),
            inspect,
        )
        .map(drop)
}

fn keeps_create<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    expect_survives(fixture, |fixture| create_synced(fixture, "a", "data"), "a")
}

fn keeps_rename<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        fixture.fs.publish(fixture.path("a"), "data")?;
        fixture.fs.rename(fixture.path("a"), fixture.path("b"))
    };
    expect_survives(fixture, act, "b")
}

fn keeps_unlink<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        ["a", "b"]
            .into_iter()
            .try_for_each(|name| fixture.fs.publish(fixture.path(name), "data"))?;
        fixture.fs.remove_file(fixture.path("a"))
    };
    expect_survives(fixture, act, "b")
}

fn keeps_synced_bytes<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        fixture.fs.publish(fixture.path("f"), "old")?;
        let file = fixture.fs.open_with(fixture.path("f"), OpenOptions::new().write(true))?;
        file.write_all_at(b"newer", 0)?;
        file.sync_data()?;
        file.write_all_at(b" and unsynced", 5)
    };
    let inspect = |after: &CaseFixture<'_, F>| {
        expect_eq(
            "the synced bytes",
            after.text("f")?.as_deref().and_then(|text| text.get(..5)),
            Some("newer"),
        )
    };
    fixture.after_crashes(act, inspect).map(drop)
}

fn keeps_publish<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        ["old", "new"].into_iter().try_for_each(|text| fixture.fs.publish(fixture.path("f"), text))
    };
    fixture.after_crashes(act, |after| after.expect_contents("f", Some("new"))).map(drop)
}

fn old_or_new<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        fixture.fs.publish(fixture.path("f"), "old")?;
        fixture.fs.publish(fixture.path("next"), "newer")?;
        fixture.fs.rename(fixture.path("next"), fixture.path("f"))
    };
    let inspect = |after: &CaseFixture<'_, F>| match after.text("next")? {
        Some(_) => after.expect_contents("f", Some("old")),
        None => after.expect_contents("f", Some("newer")),
    };
    fixture.after_crashes(act, inspect).map(drop)
}

fn loses_no_file<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        fixture.fs.create_dir(fixture.path("d"))?;
        fixture.fs.publish(fixture.path("d/other"), "")?;
        fixture.fs.publish(fixture.path("f"), "data")?;
        fixture.fs.rename(fixture.path("f"), fixture.path("d/f"))
    };
    let inspect = |after: &CaseFixture<'_, F>| {
        expect_eq(
            "the file under either name",
            after.text("f")?.or(after.text("d/f")?).as_deref(),
            Some("data"),
        )
    };
    fixture.after_crashes(act, inspect).map(drop)
}

/// Compares the contract's `field`, which claims that nothing unsynced is lost, with whether each
/// crash `kept` the unsynced changes.
fn verify_claim(
    field: &str,
    is_claimed: bool,
    kept: Result<Vec<bool>, CaseError>,
) -> Result<(), CaseError> {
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

fn names<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        ["gone", "moved"]
            .into_iter()
            .try_for_each(|name| fixture.fs.publish(fixture.path(name), "data"))?;
        fixture.fs.create_new(fixture.path("made"))?;
        fixture.fs.rename(fixture.path("moved"), fixture.path("renamed"))?;
        fixture.fs.remove_file(fixture.path("gone"))
    };
    let kept = fixture.after_crashes(act, |after| Ok(after.names()? == ["made", "renamed"]));
    verify_claim("names_need_no_sync", fixture.fs.contract().names_need_no_sync, kept)
}

fn writes<F: Fs>(fixture: &CaseFixture<'_, F>) -> Result<(), CaseError> {
    let act = |fixture: &CaseFixture<'_, F>| {
        fixture.fs.publish(fixture.path("f"), "old")?;
        fixture.fs.open_with(fixture.path("f"), OpenOptions::new().write(true))?.write_all(b"newer")
    };
    let kept = fixture.after_crashes(act, |after| Ok(after.text("f")?.as_deref() == Some("newer")));
    verify_claim("writes_need_no_sync", fixture.fs.contract().writes_need_no_sync, kept)
}
