//! Which states the coverage floor contains.

use std::collections::BTreeSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::script::*;

/// The trees of the floor. Also checks that an exploration lists them first, under any seed.
fn floor_trees(script: &str) -> BTreeSet<String> {
    let (timeline, scope) = (Timeline::new(trace(script)).unwrap(), CrashScope::default());
    let durability = DurabilityPoints::new(&timeline, CrashRules::default());
    let keys = CoverageFloor::new(&durability, &scope, &mut CoveredCrashKinds::default())
        .states(&durability, &scope, || false)
        .keys;
    let mut trees = BTreeSet::new();
    for seed in [1, 2] {
        let (mut listed, budget) =
            (Vec::new(), StateBudget { states: keys.len() as u64, seed: Seed(seed) });
        enumerate_states(&durability, &scope, budget, |_, state, key| {
            listed.push(key);
            trees.insert(format_tree(&state.tree));
            VisitResult::New
        });
        assert_eq!(listed, keys);
    }
    trees
}

#[test]
fn the_floor_tears_a_write_alone_and_with_another_files_data_lost() {
    let trees = floor_trees(
        "create db; write db 0 a 2048; create undo | write undo 0 u 9; write db 0 b 2048",
    );
    for wanted in [
        "db=b512.a1536 undo=u9",
        "db=b512.a1536 undo=",
        "db=a512.b1536 undo=",
        "db=b2048 undo=",
        "db=b512.a512.b1024 undo=u9",
    ] {
        assert!(trees.contains(wanted), "{wanted} is not in {trees:?}");
    }
}

#[test]
fn a_tear_separates_the_sectors_that_changed() {
    let start = "create db; write db 0 a 8192; write db 5120 b 1; write db 5632 b 1";
    let trees = floor_trees(&format!("{start} | write db 0 a 8192"));
    assert!(
        trees.contains("db=a5632.b1.a2559") && trees.contains("db=a5120.b1.a3071"),
        "{trees:?}"
    );
}

#[test]
fn a_record_loses_its_middle_while_the_header_written_after_it_persists() {
    let start = "create db; write db 0 a 4096";
    let trees =
        floor_trees(&format!("{start} | write db 2048 b 2048; write db 0 c 2048; fsync db"));
    assert!(trees.contains("db=c2048.b512.a512.b1024"), "{trees:?}");
}

#[test]
fn an_overwrite_among_appends_from_the_same_call_site_is_torn_too() {
    let appends = |range: std::ops::Range<u32>| -> String {
        range.map(|n| format!("write db {} a 1024; fsync db;", n * 1024)).collect()
    };
    let script =
        format!("create db | {} write db 1024 b 1024; fsync db; {}", appends(0..9), appends(9..20));
    assert!(floor_trees(&script).contains("db=a1024.b512.a7680"));
}

#[test]
fn the_floor_does_not_grow_with_the_repeats_of_a_loop() {
    let commits = |count: u32| {
        let commit = |n: u32| format!("write log {} a 1024; fsync log; ack;", n * 1024);
        floor_trees(&format!("create log | {}", (0..count).map(commit).collect::<String>())).len()
    };
    assert_eq!(commits(10), commits(1000));
}

#[test]
fn a_second_run_of_the_same_kind_adds_nothing() {
    let (timeline, scope) =
        (Timeline::new(trace("create a; write a 0 a 9")).unwrap(), CrashScope::default());
    let (durability, mut covered) =
        (DurabilityPoints::new(&timeline, CrashRules::default()), CoveredCrashKinds::default());
    let mut size = || {
        CoverageFloor::new(&durability, &scope, &mut covered)
            .states(&durability, &scope, || false)
            .keys
            .len()
    };
    assert_eq!([size(), size()], [4, 0]);
}
