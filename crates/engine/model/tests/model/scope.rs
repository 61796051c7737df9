//! Explorations whose scope is narrowed to a phase or to some paths.

use std::collections::BTreeSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::script::*;

fn trees(timeline: &Timeline, scope: &CrashScope) -> BTreeSet<String> {
    let mut trees = BTreeSet::new();
    let budget = StateBudget { states: 1000, seed: Seed(1) };
    let coverage = enumerate_states(
        &DurabilityPoints::new(timeline, CrashRules::default()),
        scope,
        budget,
        |_, state, _| {
            trees.insert(format_tree(&state.tree));
            VisitResult::New
        },
    );
    assert!(coverage.is_exhaustive(), "{coverage:?}");
    trees
}

#[test]
fn a_phase_runs_from_one_printed_line_to_another() {
    let mut trace = trace("create a; sync; ack; create b; sync; ack; create c");
    trace.acks = "open\nshut\n".into();
    let (timeline, mut scope) = (Timeline::new(trace).unwrap(), CrashScope::default());
    scope.keep_phases(&timeline, false, |line| line == b"open", |line| line == b"shut");
    assert_eq!(scope.points(&timeline).collect::<Vec<_>>(), [3, 4, 5, 6].map(CrashPoint));
    assert_eq!(trees(&timeline, &scope), ["a=", "a= b="].map(String::from).into());
}

#[test]
fn only_the_chosen_paths_lose_anything_and_a_temporary_file_counts_as_its_target() {
    let timeline =
        Timeline::new(trace("create other; create tmp; write tmp 0 x 3; rename tmp f; ack"))
            .unwrap();
    let mut scope = CrashScope::default();
    scope.keep_paths(&DurabilityPoints::new(&timeline, CrashRules::default()), |path| {
        path.as_bytes() == b"f"
    });
    let trees = trees(&timeline, &scope);
    assert!(
        trees.contains("f= other=") && trees.iter().all(|tree| tree.contains("other")),
        "{trees:?}"
    );
}

#[test]
fn spread_order_is_a_permutation_whose_prefixes_are_evenly_spread() {
    assert_eq!(spread_order(9).collect::<Vec<_>>(), [0, 8, 4, 2, 6, 1, 5, 3, 7]);
    for count in 0..70 {
        let mut all: Vec<usize> = spread_order(count).collect();
        all.sort_unstable();
        assert_eq!(all, (0..count).collect::<Vec<_>>());
    }
}
