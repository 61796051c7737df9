//! Crash-tests the BatPak event store through its `StoreFs` trait. Run it with `cargo run --release
//! --example batpak [CASE]`.
#![allow(clippy::print_stdout, reason = "it shows its reports")]

mod adapter;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use batpak::prelude::{Coordinate, EventKind};
use batpak::store::{CompactionConfig, Store, StoreConfig, StoreError};
use brownout_sim::{CrashTest, FaultKind, Fs, Outcome, Refusal, SimFs, StepResult};

use self::adapter::{Adapter, DirChange, LyingDisk};

const PLANNED: [u64; 6] = [1, 2, 3, 4, 5, 6];
/// How many of the planned events the set-up appends.
const SETUP_EVENTS: usize = 3;

fn open(disk: LyingDisk) -> StepResult<Store> {
    let adapter = Arc::new(Adapter::new(disk));
    // Segments are small, so that a few events fill several. The clock is fixed, but event ids are
    // random.
    let config = StoreConfig::new("/store")
        .with_fs(adapter)
        .with_segment_max_bytes(1024)
        .with_clock_fn(|| 1_700_000_000_000_000);
    Store::open(config).map_err(|error| match error {
        StoreError::Io(error) => error.into(),
        typed => {
            Refusal::new(format!("{typed:?}").split([' ', '(']).next().unwrap_or_default()).into()
        }
    })
}

fn append(store: &Store, number: u64) -> StepResult {
    store
        .append(&Coordinate::new("account", "bank")?, EventKind::custom(1, 1), &number)
        .map(drop)?;
    Ok(store.sync()?)
}

fn setup(fs: &SimFs) -> StepResult {
    let store = open(LyingDisk::new(fs, None))?;
    PLANNED[..SETUP_EVENTS].iter().try_for_each(|&number| append(&store, number))?;
    Ok(store.close().map(drop)?)
}

/// Appends the remaining events. With a lying sync no promise can be kept, so none is made.
fn workload(fs: &SimFs, compacts: bool, lies_after: Option<DirChange>) -> StepResult {
    let disk = LyingDisk::new(fs, lies_after);
    let store = open(disk.clone())?;
    for &number in &PLANNED[SETUP_EVENTS..] {
        append(&store, number)?;
        if lies_after.is_none() {
            fs.acknowledge(format_args!("synced {number}"));
        }
    }
    if compacts {
        store.compact(&CompactionConfig::default())?;
    }
    store.close()?;
    assert_eq!(disk.has_lied(), lies_after.is_some());
    Ok(())
}

fn check(store: Store, fs: &SimFs) -> StepResult<Outcome> {
    let mut found = Vec::new();
    for entry in store.by_entity("account") {
        found.push(
            store
                .get(entry.event_id())?
                .event
                .payload
                .as_u64()
                .ok_or("a payload is not a number")?,
        );
    }
    let outcome = Outcome::of_prefix(&PLANNED, &found, SETUP_EVENTS + fs.acknowledged().len())?;
    assert!(store.verify_chain()?.is_intact(), "the hash chain is broken");
    Ok(outcome)
}

/// A test with crashes but no injected faults. BatPak's contract allows a typed refusal after a
/// crash.
fn crash_test<'a>(compacts: bool, lies_after: Option<DirChange>) -> CrashTest<'a, Store> {
    let test = CrashTest::new(
        move |fs| workload(fs, compacts, lies_after),
        |fs| open(LyingDisk::new(fs, None)),
        check,
    );
    let test = if lies_after.is_some() { test.integrity_only() } else { test };
    test.setup(setup).allow_refusals(["*"]).inject([]).depth(1).seed(1)
}

/// Like `setup`, but also leaves a complete and a half-written temporary copy of each index file.
fn setup_with_stale_files(fs: &SimFs) -> StepResult {
    setup(fs)?;
    let published = fs
        .read_dir("/store")?
        .into_iter()
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"index"));
    for (number, entry) in published.enumerate() {
        let bytes = fs.read(std::path::Path::new("/store").join(entry.file_name()))?;
        fs.write(format!("/store/.tmp{}", 2 * number), &bytes)?;
        fs.write(format!("/store/.tmp{}", 2 * number + 1), &bytes[..bytes.len() / 2])?;
    }
    assert!(fs.exists("/store/.tmp0")?, "nothing had been published");
    Ok(())
}

fn cases<'a>() -> [(&'static str, CrashTest<'a, Store>); 9] {
    [
        ("appends", crash_test(false, None).depth(2)),
        ("compaction", crash_test(true, None)),
        ("lie-after-publish", crash_test(false, Some(DirChange::Publish))),
        ("lie-after-segment-create", crash_test(false, Some(DirChange::SegmentCreate))),
        ("lie-after-compaction-rename", crash_test(true, Some(DirChange::CompactionRename))),
        ("lie-after-remove", crash_test(true, Some(DirChange::Remove))),
        ("stale-temporary", crash_test(false, None).setup(setup_with_stale_files)),
        ("denied-lookups", crash_test(true, None).inject([FaultKind::Eacces])),
        ("io-errors", crash_test(false, None).inject([FaultKind::Eio])),
    ]
}

fn main() {
    let only = std::env::args().nth(1).unwrap_or_default();
    for (name, test) in cases().into_iter().filter(|(name, _)| name.starts_with(&only)) {
        println!("== {name}\n{}", test.explore());
    }
}
