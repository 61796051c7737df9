//! Crashes that are kept to a phase or to paths.

use std::collections::BTreeSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::script::*;

fn trees(timeline: &Timeline, focus: &Focus) -> BTreeSet<String> {
    let mut trees = BTreeSet::new();
    let budget = Budget { states: 1000, seed: Seed(1) };
    let coverage =
        explore(&Durability::new(timeline, Rules::default()), focus, budget, |_, state, _| {
            trees.insert(show(&state.tree));
            Visited::New
        });
    assert!(coverage.is_exhaustive(), "{coverage:?}");
    trees
}

#[test]
fn a_phase_runs_from_one_printed_line_to_another() {
    let mut trace = trace("create a; sync; ack; create b; sync; ack; create c");
    trace.acks = "open\nshut\n".into();
    let (timeline, mut focus) = (Timeline::new(trace).unwrap(), Focus::default());
    focus.keep_phases(&timeline, false, |line| line == b"open", |line| line == b"shut");
    assert_eq!(focus.points(&timeline).collect::<Vec<_>>(), [3, 4, 5, 6].map(Point));
    assert_eq!(trees(&timeline, &focus), ["a=", "a= b="].map(String::from).into());
}

#[test]
fn only_the_chosen_paths_lose_anything_and_a_temporary_file_counts_as_its_target() {
    let timeline =
        Timeline::new(trace("create other; create tmp; write tmp 0 x 3; rename tmp f; ack"))
            .unwrap();
    let mut focus = Focus::default();
    focus.keep_paths(&Durability::new(&timeline, Rules::default()), |path| path.as_bytes() == b"f");
    let trees = trees(&timeline, &focus);
    assert!(
        trees.contains("f= other=") && trees.iter().all(|tree| tree.contains("other")),
        "{trees:?}"
    );
}

#[test]
fn any_prefix_of_a_spread_is_even_and_the_whole_misses_nothing() {
    assert_eq!(spread(9).collect::<Vec<_>>(), [0, 8, 4, 2, 6, 1, 5, 3, 7]);
    for count in 0..70 {
        let mut all: Vec<usize> = spread(count).collect();
        all.sort_unstable();
        assert_eq!(all, (0..count).collect::<Vec<_>>());
    }
}
