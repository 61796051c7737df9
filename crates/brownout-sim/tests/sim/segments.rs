//! Tests a store that merges two segments under a marker file. It has a deliberate bug for each
//! kind of failure that needs a crash and then a second fault or crash.

use std::io;

use brownout_sim::{
    Call, CrashTest, Fault, Fs, IllegalNamespace, Outcome, Refusal, SimFs, StepResult,
};

use crate::{assert_snapshot, finding};

const SOURCES: [&str; 2] = ["seg-1", "seg-2"];

#[derive(Clone, Copy, PartialEq)]
enum PlantedBug {
    None,
    TreatsErrorAsAbsent,
    IgnoresSecondUnlinkError,
    ClearsTheMarkerFirst,
    NoMarker,
}

/// Removes the source segments, and then the marker that says that they must be removed.
fn remove_sources(fs: &SimFs, bug: PlantedBug) -> io::Result<()> {
    for source in SOURCES {
        let is_present = if bug == PlantedBug::TreatsErrorAsAbsent {
            fs.metadata(source).is_ok()
        } else {
            fs.exists(source)?
        };
        match is_present.then(|| fs.remove_file(source)) {
            Some(Err(_)) if bug == PlantedBug::IgnoresSecondUnlinkError && source == SOURCES[1] => {
            }
            removed => removed.unwrap_or(Ok(())).map(drop)?,
        }
    }
    if bug != PlantedBug::ClearsTheMarkerFirst {
        fs.sync_dir(".")?;
    }
    fs.remove_file("marker")?;
    fs.sync_dir(".")
}

fn compact(fs: &SimFs, bug: PlantedBug) -> StepResult {
    let merged = [fs.read(SOURCES[0])?, fs.read(SOURCES[1])?].concat();
    if bug == PlantedBug::NoMarker {
        fs.publish("merged", &merged)?;
    }
    fs.publish("marker", "")?;
    fs.publish("merged", merged)?;
    remove_sources(fs, PlantedBug::None)?;
    fs.acknowledge("compacted");
    Ok(())
}

fn recover(fs: &SimFs, bug: PlantedBug) -> StepResult {
    match (fs.exists("marker")?, fs.exists("merged")?) {
        // The merged segment may be visible without being durable, so sync before relying on it.
        (true, true) => fs.sync_dir(".").and_then(|()| remove_sources(fs, bug))?,
        (true, false) => fs.remove_file("marker")?,
        _ => {}
    }
    Ok(())
}

fn check((): (), fs: &SimFs) -> StepResult<Outcome> {
    let stale = SOURCES.into_iter().find(|source| fs.exists(source).unwrap());
    match (fs.exists("merged")?, stale) {
        (true, Some(source)) => {
            Err(IllegalNamespace::new(source, "a retired source: it is beside its replacement")
                .into())
        }
        (true, None) if fs.read("merged")? == b"onetwo" => Ok(Outcome::Committed),
        (false, _)
            if fs.acknowledged().is_empty()
                && fs.read(SOURCES[0])? == b"one"
                && fs.read(SOURCES[1])? == b"two" =>
        {
            Ok(Outcome::RolledBack)
        }
        _ => Err("the data is wrong".into()),
    }
}

fn setup(fs: &SimFs) -> StepResult {
    Ok(fs.write(SOURCES[0], "one").and(fs.write(SOURCES[1], "two"))?)
}

fn store<'a>(bug: PlantedBug) -> CrashTest<'a, ()> {
    CrashTest::new(move |fs| compact(fs, bug), move |fs| recover(fs, bug), check).setup(setup)
}

#[test]
fn the_correct_store_survives_three_crashes_and_every_fault() {
    let report = store(PlantedBug::None)
        .depth(3)
        .generation(["seg-*", "merged"])
        .deny_warnings()
        .seed(1)
        .run();
    assert_snapshot([&report]);
    assert!(report.is_exhaustive() && report.faults() > 100, "{report}");
}

#[test]
fn a_failed_stat_treated_as_absence_leaves_a_stale_segment() {
    let report = store(PlantedBug::TreatsErrorAsAbsent).explore();
    let stale = finding(&report, "crash/recovery/failed-stat/seg-#");
    assert_snapshot([stale]);
    assert_eq!(
        stale.illegal_namespace().unwrap().explanation(),
        "a retired source: it is beside its replacement"
    );
}

#[test]
fn a_recovery_may_not_assume_that_its_second_step_succeeds() {
    let report = store(PlantedBug::IgnoresSecondUnlinkError).explore();
    assert_eq!(
        finding(&report, "crash/recovery/failed-unlink/seg-#").illegal_namespace().unwrap().path(),
        "seg-2"
    );
}

#[test]
fn a_second_crash_finds_a_marker_that_is_removed_too_early() {
    store(PlantedBug::ClearsTheMarkerFirst).inject([]).depth(1).run();
    finding(
        &store(PlantedBug::ClearsTheMarkerFirst).inject([]).explore(),
        "crash/recovery/lost-unlink/seg-#",
    );
}

#[test]
fn a_generation_finds_an_impossible_namespace_that_the_check_cannot_see() {
    let test = |bug| {
        let has_data = |(), fs: &SimFs| {
            assert_eq!(fs.read("merged").or_else(|_| fs.read(SOURCES[0]))?[..3], *b"one");
            Ok(())
        };
        CrashTest::new(move |fs| compact(fs, bug), move |fs| recover(fs, bug), has_data)
            .setup(setup)
            .integrity_only()
            .seed(5)
    };
    test(PlantedBug::NoMarker).run();
    test(PlantedBug::None).generation(["seg-*", "merged"]).run();
    let report = test(PlantedBug::NoMarker).generation(["seg-*", "merged"]).explore();
    let mixed = finding(&report, "crash/gap-after-rename/merged");
    let illegal = mixed.illegal_namespace().unwrap();
    assert_eq!(
        (illegal.path().to_str(), mixed.operation(), mixed.seed()),
        (Some("merged"), Some(4), report.seed())
    );
    assert_snapshot([illegal]);
}

#[test]
fn a_refusal_is_counted_and_is_a_finding_unless_it_is_allowed() {
    let cautious = |fs: &SimFs| match fs.exists("marker")? {
        true => Err(io::Error::other(Refusal::new("Pending")).into()),
        false => Ok(()),
    };
    let test = || CrashTest::new(|fs| compact(fs, PlantedBug::None), cautious, check).setup(setup);
    assert_snapshot([finding(&test().explore(), "crash/gap-after-rename/marker")]);
    assert!(test().allow_refusals(["Pend*"]).run().refused() > 0);
    finding(&test().allow_refusals(["Corrupt"]).explore(), "crash/gap-after-rename/marker");
}

#[test]
fn a_directly_injected_stat_error_keeps_the_marker_and_the_next_recovery_finishes() {
    let fs = SimFs::new();
    setup(&fs).unwrap();
    fs.write("marker", "").and(fs.write("merged", "onetwo")).unwrap();
    fs.inject(Fault::error(io::ErrorKind::TimedOut).on(Call::Metadata).path("seg-2"));
    assert!(recover(&fs, PlantedBug::None).is_err() && fs.exists("marker").unwrap());
    assert_eq!(
        recover(&fs, PlantedBug::None).and_then(|()| check((), &fs)).unwrap(),
        Outcome::Committed
    );
}
