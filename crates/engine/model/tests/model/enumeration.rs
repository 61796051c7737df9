//! The order in which states are listed, and how the budget is spent.

use std::collections::HashSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::script::*;

fn list(timeline: &Timeline, states: u64, seed: u64) -> (Vec<(Crash, StateKey)>, Coverage) {
    let mut listed = Vec::new();
    let coverage = enumerate_states(
        &DurabilityPoints::new(timeline, CrashRules::default()),
        &CrashScope::default(),
        StateBudget { states, seed: Seed(seed) },
        |crash, _, key| {
            listed.push((crash, key));
            VisitResult::New
        },
    );
    (listed, coverage)
}

fn two_large_writes() -> Timeline {
    Timeline::new(trace("create a; write a 0 a 9000; create b; write b 0 b 9000; ack")).unwrap()
}

#[test]
fn a_budget_gives_that_many_distinct_states_and_says_that_they_were_sampled() {
    let (listed, coverage) = list(&two_large_writes(), 700, 1);
    assert_eq!(listed.iter().map(|(_, key)| key).collect::<HashSet<_>>().len(), 700);
    assert_eq!((listed.len(), coverage.states), (700, 700));
    assert!(
        coverage.patterns_complete && coverage.sampled > 0 && !coverage.is_exhaustive(),
        "{coverage:?}"
    );
    assert!(!list(&two_large_writes(), 10, 1).1.patterns_complete);
}

#[test]
fn the_seed_alone_decides_the_sample() {
    assert_eq!(list(&two_large_writes(), 400, 1).0, list(&two_large_writes(), 400, 1).0);
    assert_ne!(list(&two_large_writes(), 400, 1).0, list(&two_large_writes(), 400, 2).0);
}

#[test]
fn a_budget_that_just_fits_is_exhaustive_and_one_less_is_not() {
    let timeline = Timeline::new(trace("create a; create b")).unwrap();
    assert!(list(&timeline, 4, 1).1.is_exhaustive());
    assert!(!list(&timeline, 3, 1).1.is_exhaustive());
}

#[test]
fn one_unusual_step_among_thousands_of_repeats_is_reached_early() {
    let commits = |range: std::ops::Range<u32>| {
        range.map(|n| format!("write log {} a 9; fsync log; ack;", n * 9)).collect::<String>()
    };
    let script = format!(
        "create log; create marker | {} unlink marker; ack; fsync .; {}",
        commits(0..1234),
        commits(1234..3000)
    );
    let timeline = Timeline::new(trace(&script)).unwrap();
    let unlink = OpId(1234 * 3);
    let loses_unlink = |crash: &Crash| {
        crash.point.0 > unlink.0 + 1 && crash.lost.iter().any(|loss| loss.op == unlink)
    };
    assert!(list(&timeline, 20, 1).0.iter().any(|(crash, _)| loses_unlink(crash)));
}

#[test]
fn a_sample_keeps_each_change_alone_with_only_its_prerequisites() {
    let each = |step: &str| (0..24).map(|n| step.replace('#', &n.to_string())).collect::<String>();
    let script = format!(
        "create f; create z; write z 0 o 1; {} | sync; {} chmod f 7; unlink f; create f; unlink f; mkdir f; create g; create h; write z 0 a 1; ack",
        each("create n#; write n# 0 o 1;"),
        each("write n# 0 a 1;")
    );
    let timeline = Timeline::new(trace(&script)).unwrap();
    let is_sampled = |model: PersistenceModel, kept: &[u32]| {
        let durability = DurabilityPoints::new(&timeline, model.into());
        let mut lost = durability.pending(timeline.end());
        lost.retain(|loss| !kept.contains(&loss.op.0));
        let wanted = durability.state(&durability.crash(timeline.end(), &lost)).key();
        let mut is_found = false;
        enumerate_states(
            &durability,
            &CrashScope::default(),
            StateBudget { states: 2000, seed: Seed(1) },
            |_, _, key| {
                is_found |= key == wanted;
                VisitResult::New
            },
        );
        is_found
    };
    for kept in [&[3][..], &[26, 27, 28, 29], &[30], &[32]] {
        assert!(is_sampled(PersistenceModel::Posix, kept), "{kept:?}");
    }
    for kept in [&[3][..], &[25, 26, 27, 28, 29, 30], &[32]] {
        assert!(is_sampled(PersistenceModel::Ext4, kept), "{kept:?}");
    }
}
