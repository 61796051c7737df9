//! What the coverage floor holds.

use std::collections::BTreeSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::script::*;

/// The trees of the floor, which are also the first that an exploration lists under any seed.
fn floor(script: &str) -> BTreeSet<String> {
    let (timeline, focus) = (Timeline::new(trace(script)).unwrap(), Focus::default());
    let durability = Durability::new(&timeline, Rules::default());
    let keys = Floor::new(&durability, &focus, &mut Covered::default())
        .states(&durability, &focus, || false)
        .keys;
    let mut trees = BTreeSet::new();
    for seed in [1, 2] {
        let (mut listed, budget) =
            (Vec::new(), Budget { states: keys.len() as u64, seed: Seed(seed) });
        explore(&durability, &focus, budget, |_, state, key| {
            listed.push(key);
            trees.insert(show(&state.tree));
            Visited::New
        });
        assert_eq!(listed, keys);
    }
    trees
}

#[test]
fn it_tears_a_write_alone_and_with_another_files_data_lost() {
    let trees =
        floor("create db; write db 0 a 2048; create undo | write undo 0 u 9; write db 0 b 2048");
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
    let trees = floor(&format!("{start} | write db 0 a 8192"));
    assert!(
        trees.contains("db=a5632.b1.a2559") && trees.contains("db=a5120.b1.a3071"),
        "{trees:?}"
    );
}

#[test]
fn a_record_loses_its_middle_while_the_header_that_follows_it_arrives() {
    let start = "create db; write db 0 a 4096";
    let trees = floor(&format!("{start} | write db 2048 b 2048; write db 0 c 2048; fsync db"));
    assert!(trees.contains("db=c2048.b512.a512.b1024"), "{trees:?}");
}

#[test]
fn an_overwrite_among_appends_from_the_same_call_site_is_torn_too() {
    let appends = |range: std::ops::Range<u32>| -> String {
        range.map(|n| format!("write db {} a 1024; fsync db;", n * 1024)).collect()
    };
    let script =
        format!("create db | {} write db 1024 b 1024; fsync db; {}", appends(0..9), appends(9..20));
    assert!(floor(&script).contains("db=a1024.b512.a7680"));
}

#[test]
fn it_does_not_grow_with_the_repeats_of_a_loop() {
    let commits = |count: u32| {
        let commit = |n: u32| format!("write log {} a 1024; fsync log; ack;", n * 1024);
        floor(&format!("create log | {}", (0..count).map(commit).collect::<String>())).len()
    };
    assert_eq!(commits(10), commits(1000));
}

#[test]
fn a_second_run_of_the_same_kind_adds_nothing() {
    let (timeline, focus) =
        (Timeline::new(trace("create a; write a 0 a 9")).unwrap(), Focus::default());
    let (durability, mut covered) =
        (Durability::new(&timeline, Rules::default()), Covered::default());
    let mut size = || {
        Floor::new(&durability, &focus, &mut covered)
            .states(&durability, &focus, || false)
            .keys
            .len()
    };
    assert_eq!([size(), size()], [4, 0]);
}
