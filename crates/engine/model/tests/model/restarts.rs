//! Tests of a trace that continues after a kill.

use brownout_model::*;

use crate::script;

const START: &str = "create f; write f 0 o 4";

/// `workload`, killed at its end and followed by `recovery`.
fn restarted(workload: &str, recovery: &str) -> Timeline {
    let killed = Timeline::new(script::trace(&format!("{START} | {workload}"))).unwrap();
    let mut tree = killed.final_tree();
    let mut trace = Trace::new(tree.clone());
    for line in recovery.split(';') {
        let change = script::parse_step(&tree, line, &mut Vec::new()).unwrap();
        tree.apply(&change).unwrap();
        script::push(&mut trace, change, line);
    }
    killed.restarted(ProcessKill::at(killed.end()), &[], trace).unwrap()
}

/// The files after a power cut at the end of `timeline` that loses all that it can.
fn worst_state(timeline: &Timeline) -> String {
    let (durability, end) =
        (DurabilityPoints::new(timeline, CrashRules::default()), timeline.end());
    script::format_tree(&durability.state(&durability.crash(end, &durability.pending(end))).tree)
}

#[test]
fn a_killed_run_s_write_is_at_risk_until_the_recovery_syncs_it() {
    assert_eq!(worst_state(&restarted("write f 0 n 4", "fsync .")), "f=o4");
    assert_eq!(worst_state(&restarted("write f 0 n 4", "fsync f")), "f=n4");
}

#[test]
fn the_pages_of_a_failed_sync_persist_only_if_the_recovery_writes_them_again() {
    let workload = "write f 0 n 4; failed-fsync f";
    assert_eq!(worst_state(&restarted(workload, "fsync f")), "f=o4");
    assert_eq!(worst_state(&restarted(workload, "write f 0 n 4; fsync f")), "f=n4");
}

#[test]
fn a_kill_can_follow_the_failure_of_a_recorded_sync() {
    let killed =
        Timeline::new(script::trace(&format!("{START} | write f 0 n 4; fsync f"))).unwrap();
    let state = |sync_fails: bool| {
        let mut recovery = Trace::new(killed.tree_at(CrashPoint(1)));
        script::push(&mut recovery, Change::SyncAll, "sync");
        worst_state(
            &killed
                .restarted(ProcessKill { point: CrashPoint(1), sync_fails }, &[], recovery)
                .unwrap(),
        )
    };
    assert_eq!([state(false), state(true)], ["f=n4", "f=o4"]);
}

/// The files after `workload`, a kill, the eviction of its dropped pages, and a restart: first as
/// the recovery reads them, and then after a power cut that loses all that it can.
fn evicted_states(workload: &str) -> [String; 2] {
    let killed = Timeline::new(script::trace(&format!("{START} | {workload}"))).unwrap();
    let durability = DurabilityPoints::new(&killed, CrashRules::default());
    let kill = ProcessKill::at(killed.end());
    let crash = durability.crash_losing_dropped_pages(kill);
    let start = durability.state(&crash).tree;
    let recovery = Trace::new(start.clone());
    let timeline = killed.restarted(kill, &durability.dropped_pages(&crash), recovery).unwrap();
    let read = script::format_tree(&timeline.final_tree());
    assert_eq!(read, script::format_tree(&start));
    [read, worst_state(&timeline)]
}

#[test]
fn an_eviction_reverts_only_the_dropped_pages_and_makes_nothing_durable() {
    assert_eq!(evicted_states("write f 0 n 4; failed-fsync f"), ["f=o4", "f=o4"]);
    assert_eq!(evicted_states("write f 0 n 4; failed-fsync f; write f 0 n 1"), ["f=n4", "f=o4"]);
    let [read, crashed] = evicted_states("truncate f 0; write f 0 n 8; failed-fsync f");
    assert!(!read.contains(['n', 'o']) && read.ends_with('8'), "{read}");
    assert_eq!(crashed, "f=o4");
}

#[test]
fn no_kill_separates_a_synchronous_write_from_its_sync() {
    let kill_points = |sync_call: &str| {
        let mut trace = script::trace(&format!("{START} | write f 0 n 4"));
        let inode = trace.start.lookup(b"f").unwrap();
        let scope = SyncScope::Range(ByteSpan::at(0, 4));
        script::push(&mut trace, Change::Sync { inode, scope }, sync_call);
        let timeline = Timeline::new(trace).unwrap();
        let durability = DurabilityPoints::new(&timeline, CrashRules::default());
        let covered = &mut CoveredCrashKinds::default();
        KillPoints::new(&durability, &CrashScope::default(), covered).representatives
    };
    assert_eq!(kill_points("msync"), [CrashPoint(1), CrashPoint(2)]);
    assert_eq!(kill_points("O_SYNC"), [CrashPoint(2)]);
}
