//! Traces in which a sync overlaps other operations, and traces that differ only in their order.

use std::collections::HashSet;

use brownout_base::Seed;
use brownout_model::*;

use crate::oracle::*;
use crate::script::*;

const START: &str = "create f; create g |";

fn timeline(steps: &str) -> Timeline {
    Timeline::new(trace(&format!("{START} {steps}"))).unwrap()
}

#[test]
fn a_finding_names_a_sync_only_if_it_was_running_at_the_acknowledgement() {
    for (began, running_sync) in [(1, Some(OpId(2))), (2, None)] {
        let mut trace = trace(&format!("{START} write f 0 a 9; ack; fdatasync f"));
        trace.ops[2].began = CrashPoint(began);
        let accepts = |tree: &str, acks| acks == 0 || tree.contains("f=a9");
        let mut oracle = PredicateOracle { accepts, evaluated: HashSet::new() };
        let budget = StateBudget { states: 100, seed: Seed(1) };
        let options = DiagnoseOptions::new(CrashRules::default(), budget);
        let found = diagnose(&Timeline::new(trace).unwrap(), &options, &mut oracle).findings;
        assert_eq!((found.len(), found[0].running_sync), (1, running_sync));
        assert!(matches!(found[0].fix_result, FixResult::AllPass(_)));
    }
}

#[test]
fn the_schedule_hash_depends_on_the_order_and_not_on_the_bytes() {
    let hash = |steps| timeline(steps).schedule_hash();
    assert_eq!(hash("write f 0 a 9; write g 0 a 9"), hash("write f 0 b 9; write g 0 b 9"));
    assert_ne!(hash("write f 0 a 9; write g 0 a 9"), hash("write g 0 a 9; write f 0 a 9"));
    let with_acks = |acks: &'static str| {
        let trace = Trace { acks: acks.into(), ..trace("ack; ack") };
        Timeline::new(trace).unwrap().schedule_hash()
    };
    assert_eq!(with_acks("at 1\nat 2\n"), with_acks("at 5\nat 7\n"));
    assert_ne!(with_acks("at 1\nat 2\n"), with_acks("at 2\nat 1\n"));
}

#[test]
fn the_floor_of_a_later_schedule_has_only_its_new_orders_and_its_acknowledgements() {
    let (scope, mut covered) = (CrashScope::default(), CoveredOrders::default());
    let mut floor_size = |steps| {
        let timeline = timeline(steps);
        let durability = DurabilityPoints::new(&timeline, CrashRules::default());
        let floor = CoverageFloor::of_later_schedule(&durability, &scope, &mut covered);
        floor.states(&durability, &scope, || false).keys.len()
    };
    assert!(floor_size("write f 0 a 9; fsync f; unlink g; ack") > 1);
    assert_eq!(floor_size("write f 0 a 9; fsync f; unlink g; ack"), 1);
    assert!(floor_size("write f 0 a 9; unlink g; fsync f; ack") > 1);
    // The order is known, but a write of several sectors is a new kind of change.
    assert!(floor_size("write f 0 a 2000; fsync f; unlink g; ack") > 1);
}
