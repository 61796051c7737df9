//! Cases for what a crash keeps and loses.

use std::io::{self, Write};

use super::Entry;
use super::bench::{Bench, Stop, same};
use crate::{File, Fs, OpenOptions};

pub(super) fn cases<F: Fs>() -> Vec<Entry<F>> {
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

/// Makes the file `name`, with its bytes durable and not its name.
fn synced<F: Fs>(bench: &Bench<'_, F>, name: &str, text: &str) -> io::Result<()> {
    let mut file = bench.fs.create_new(bench.at(name))?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

/// Requires that after `act` and a sync of the directory, every crash leaves just the file `left`.
fn kept<F: Fs>(
    bench: &Bench<'_, F>,
    act: fn(&Bench<'_, F>) -> io::Result<()>,
    left: &str,
) -> Result<(), Stop> {
    if !bench.fs.contract().syncs_directories {
        return Err(Stop::Unsupported("its contract has no directory sync".to_owned()));
    }
    let look = |after: &Bench<'_, F>| {
        same("the listing", after.names()?, [left])?;
        after.holds(left, Some("data"))
    };
    bench
        .after_crashes(|bench| act(bench).and_then(|()| bench.fs.sync_dir(bench.at("."))), look)
        .map(drop)
}

fn keeps_create<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    kept(bench, |bench| synced(bench, "a", "data"), "a")
}

fn keeps_rename<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        bench.fs.publish(bench.at("a"), "data")?;
        bench.fs.rename(bench.at("a"), bench.at("b"))
    };
    kept(bench, act, "b")
}

fn keeps_unlink<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        ["a", "b"].into_iter().try_for_each(|name| bench.fs.publish(bench.at(name), "data"))?;
        bench.fs.remove_file(bench.at("a"))
    };
    kept(bench, act, "b")
}

fn keeps_synced_bytes<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        bench.fs.publish(bench.at("f"), "old")?;
        let file = bench.fs.open_with(bench.at("f"), OpenOptions::new().write(true))?;
        file.write_all_at(b"newer", 0)?;
        file.sync_data()?;
        file.write_all_at(b" and unsynced", 5)
    };
    let look = |after: &Bench<'_, F>| {
        same(
            "the synced bytes",
            after.text("f")?.as_deref().and_then(|text| text.get(..5)),
            Some("newer"),
        )
    };
    bench.after_crashes(act, look).map(drop)
}

fn keeps_publish<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        ["old", "new"].into_iter().try_for_each(|text| bench.fs.publish(bench.at("f"), text))
    };
    bench.after_crashes(act, |after| after.holds("f", Some("new"))).map(drop)
}

fn old_or_new<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        bench.fs.publish(bench.at("f"), "old")?;
        bench.fs.publish(bench.at("next"), "newer")?;
        bench.fs.rename(bench.at("next"), bench.at("f"))
    };
    let look = |after: &Bench<'_, F>| match after.text("next")? {
        Some(_) => after.holds("f", Some("old")),
        None => after.holds("f", Some("newer")),
    };
    bench.after_crashes(act, look).map(drop)
}

fn loses_no_file<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        bench.fs.create_dir(bench.at("d"))?;
        bench.fs.publish(bench.at("d/other"), "")?;
        bench.fs.publish(bench.at("f"), "data")?;
        bench.fs.rename(bench.at("f"), bench.at("d/f"))
    };
    let look = |after: &Bench<'_, F>| {
        same(
            "the file under either name",
            after.text("f")?.or(after.text("d/f")?).as_deref(),
            Some("data"),
        )
    };
    bench.after_crashes(act, look).map(drop)
}

/// Holds what crashes were seen to keep against the claim, in the contract's `field`, that nothing is lost.
fn as_claimed(field: &str, is_claimed: bool, kept: Result<Vec<bool>, Stop>) -> Result<(), Stop> {
    let why = match (is_claimed, kept.map(|kept| !kept.contains(&false))) {
        (true, Err(Stop::Unsupported(why))) => {
            format!("it claims `{field}`, and {why} to prove that")
        }
        (_, Err(stop)) => return Err(stop),
        (true, Ok(false)) => format!("it claims `{field}`, and a crash lost what was not synced"),
        (false, Ok(true)) => format!(
            "no crash lost what was not synced, as one on a real disk can. Make its crashes lose that, or claim `{field}`"
        ),
        _ => return Ok(()),
    };
    Err(Stop::Fail(why))
}

fn names<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        ["gone", "moved"]
            .into_iter()
            .try_for_each(|name| bench.fs.publish(bench.at(name), "data"))?;
        bench.fs.create_new(bench.at("made"))?;
        bench.fs.rename(bench.at("moved"), bench.at("renamed"))?;
        bench.fs.remove_file(bench.at("gone"))
    };
    let kept = bench.after_crashes(act, |after| Ok(after.names()? == ["made", "renamed"]));
    as_claimed("names_need_no_sync", bench.fs.contract().names_need_no_sync, kept)
}

fn writes<F: Fs>(bench: &Bench<'_, F>) -> Result<(), Stop> {
    let act = |bench: &Bench<'_, F>| {
        bench.fs.publish(bench.at("f"), "old")?;
        bench.fs.open_with(bench.at("f"), OpenOptions::new().write(true))?.write_all(b"newer")
    };
    let kept = bench.after_crashes(act, |after| Ok(after.text("f")?.as_deref() == Some("newer")));
    as_claimed("writes_need_no_sync", bench.fs.contract().writes_need_no_sync, kept)
}
