//! Verifies that the example still finds the known bugs in BatPak 0.10.0.

use brownout_sim::Report;

use super::*;

/// A crash before a new segment has its header leaves a store that will not open. Every case finds
/// this.
const NO_HEADER: &str = "crash/gap-after-create/store/#.fbat";
/// A crash that keeps a segment's index but loses the event before it leaves an unreadable event.
const TORN_TAIL: &str = "crash/lost-write/store/#.fbat";
const HIDDEN_SOURCES: &str = "crash/gap-after-rename/store/compaction.pending.json";
const REVIVED_SOURCE: &str = "crash/lost-unlink/store/#.fbat";

fn report(case: &str, states: u64) -> Report {
    let (_, test) = cases().into_iter().find(|(name, _)| *name == case).unwrap();
    test.max_states(states).explore()
}

#[track_caller]
fn assert_finds(case: &str, states: u64, wanted: &[&str]) {
    let report = report(case, states);
    let ids: Vec<&str> = report.findings().iter().map(|finding| finding.id()).collect();
    assert!(wanted.iter().all(|id| ids.contains(id)), "{report}");
}

#[test]
fn a_lie_after_a_publish_and_stale_temporary_files_add_nothing_to_plain_crashes() {
    for case in ["lie-after-publish", "stale-temporary"] {
        let report = report(case, 2000);
        let ids: Vec<&str> = report.findings().iter().map(|finding| finding.id()).collect();
        assert!(report.is_exhaustive() && ids == [NO_HEADER, TORN_TAIL], "{report}");
    }
}

#[test]
fn a_lie_after_a_segment_create_leaves_a_store_that_opens_with_a_gap() {
    assert_finds("lie-after-segment-create", 500, &["crash/lost-create/store/#.fbat"]);
}

#[test]
fn lies_in_a_compaction_show_the_losses_that_plain_crashes_do() {
    for case in ["lie-after-compaction-rename", "lie-after-remove"] {
        assert_finds(case, 600, &[HIDDEN_SOURCES, REVIVED_SOURCE]);
    }
}

#[test]
fn a_read_that_fails_in_recovery_drops_an_acknowledged_event() {
    assert_finds("io-errors", 4200, &["crash/recovery/failed-read/store/#.fbat"]);
}

#[test]
fn the_events_that_a_pending_compaction_hides_are_hidden_on_its_own_backend_too() {
    let report = report("compaction", 400);
    let state = report
        .findings()
        .iter()
        .find(|finding| finding.id() == HIDDEN_SOURCES)
        .unwrap()
        .state()
        .unwrap();
    let dir = tempfile::tempdir().unwrap();
    for entry in state.read_dir("/store").unwrap() {
        let name = entry.file_name();
        std::fs::write(
            dir.path().join(name),
            state.read(std::path::Path::new("/store").join(name)).unwrap(),
        )
        .unwrap();
    }
    let store = Store::open(StoreConfig::new(dir.path())).unwrap();
    assert_eq!(state.acknowledged().len(), PLANNED.len() - SETUP_EVENTS);
    assert!(store.by_entity("account").len() < PLANNED.len());
}
