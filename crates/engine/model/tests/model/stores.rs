//! The floor and the findings of traces with single stores to a mapping.

use brownout_model::*;

use crate::oracle::*;
use crate::script::*;

/// The proposed move and the result of its test, for the first finding of `stores`. The mark `M`
/// at the start of the file requires the body `b`.
fn proposal(stores: &str) -> (Option<StoreMove>, FixResult) {
    let script = format!("create f; write f 0 o 1024 | {stores}; fsync f");
    let accepts = |tree: &str, _| !tree.contains('M') || tree.contains('b');
    let found = findings(&script, PersistenceModel::Posix, accepts);
    (found[0].store_move, found[0].fix_result)
}

#[test]
fn an_early_store_is_moved_and_needs_a_sync_only_across_sectors() {
    for (offset, needs_sync) in [(1, false), (600, true)] {
        let (found, result) = proposal(&format!("store-mark f 0 M 1; store-body f {offset} b 8"));
        assert_eq!(found, Some(StoreMove { after: OpId(1), repeats: 0, needs_sync }));
        assert!(matches!(result, FixResult::AllPass(_)), "{result:?}");
    }
}

#[test]
fn overlapping_updates_of_two_threads_are_one_finding_with_one_fix() {
    let script = "create f; write f 0 o 1024 | store-mark f 0 L 1; store-body f 1 a 1; \
                  store-mark f 2 M 1; store-mark f 4 N 1; store-body f 5 c 1; store-body f 3 b 1; \
                  fsync f";
    let accepts = |tree: &str, _| {
        let records = [('L', 'a'), ('M', 'b'), ('N', 'c')];
        records.iter().all(|&(mark, body)| !tree.contains(mark) || tree.contains(body))
    };
    let found = findings(script, PersistenceModel::Posix, accepts);
    assert_eq!(found.len(), 1, "{found:?}");
    assert_eq!(found[0].store_move.map(|proposal| proposal.repeats), Some(2));
    assert!(matches!(found[0].fix_result, FixResult::AllPass(_)), "{found:?}");
}

#[test]
fn a_move_that_would_change_the_final_bytes_is_no_fix() {
    assert_eq!(proposal("store-mark f 0 M 2; store-body f 1 b 8").1, FixResult::Unproven);
}

#[test]
fn the_floor_does_not_grow_with_the_length_of_a_copy() {
    let floor_size = |stores: u64| {
        let copy: String = (0..stores).map(|n| format!("store-copy f {} b 64;", 64 * n)).collect();
        let script = format!("create f; write f 0 o 32768 | {copy} fsync f; ack");
        let (timeline, scope) = (Timeline::new(trace(&script)).unwrap(), CrashScope::default());
        let durability = DurabilityPoints::new(&timeline, CrashRules::default());
        CoverageFloor::whole(&durability, &scope).states(&durability, &scope, || false).keys.len()
    };
    assert_eq!(floor_size(64), floor_size(512));
}
