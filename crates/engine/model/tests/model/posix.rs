//! Each rule of the `posix` model, with the exact set of states that it allows.

use brownout_model::*;

use crate::script::*;

#[track_caller]
fn assert_posix(script: &str, expected: &[&str]) {
    assert_outcomes(script, PersistenceModel::Posix, expected);
}

#[test]
fn fsync_of_a_file_does_not_make_its_name_durable() {
    assert_posix("create f; write f 0 a 9; fsync f", &["", "f=a9"]);
}

#[test]
fn fsync_of_a_directory_covers_neither_contents_nor_its_own_name() {
    assert_posix(
        "mkdir d; create d/f; write d/f 0 a 9; fdatasync d",
        &["", "d/ d/f=", "d/ d/f=0x9", "d/ d/f=a9"],
    );
}

#[test]
fn only_fsync_covers_attributes() {
    assert_posix("create f | chmod f 600; write f 0 a 1; fdatasync f", &["f=a1", "f(600)=a1"]);
    assert_posix("create f | chmod f 600; fsync f", &["f(600)="]);
}

#[test]
fn sync_covers_everything() {
    assert_posix("mkdir d; create d/f; write d/f 0 a 9; chmod d 700; sync", &["d/(700) d/f=a9"]);
}

#[test]
fn each_sector_holds_any_version_that_it_had() {
    assert_posix(
        "create f; write f 0 o 1024 | write f 500 a 24",
        &["f=o1024", "f=o500.a12.o512", "f=o512.a12.o500", "f=o500.a24.o500"],
    );
    // The second write cannot persist without the first, which is in the same sector.
    assert_posix(
        "create f; write f 0 o 9 | write f 0 a 3; write f 6 b 3",
        &["f=o9", "f=a3.o6", "f=a3.o3.b3"],
    );
}

#[test]
fn an_append_can_end_at_a_sector_boundary_or_read_as_zeros() {
    assert_posix(
        "create f | write f 0 a 600",
        &["f=", "f=a512", "f=0x512", "f=a600", "f=0x600", "f=a512.0x88", "f=0x512.a88"],
    );
}

#[test]
fn a_lost_truncation_restores_the_bytes_that_it_removed() {
    assert_posix(
        "create f; write f 0 o 600 | truncate f 0; write f 0 a 9",
        &["f=o600", "f=a9.0x503.o88", "f=", "f=0x9", "f=a9", "f=o9"],
    );
    assert_posix(
        "create f | write f 0 a 9; fsync f; write f 0 b 9; truncate f 4",
        &["f=a9", "f=b9", "f=a4", "f=b4", "f=a4.0x5", "f=b4.0x5"],
    );
}

#[test]
fn a_truncation_may_zero_the_rest_of_its_block_and_lose_its_size() {
    assert_posix(
        "create f; write f 0 o 5000 | truncate f 96",
        &["f=o5000", "f=o96", "f=o96.0x4000.o904"],
    );
    assert_posix("create f; write f 0 o 5000 | truncate f 4096", &["f=o5000", "f=o4096"]);
}

#[test]
fn truncated_bytes_in_the_last_block_may_reappear_when_the_file_grows() {
    let script = "create f; write f 0 o 600 | truncate f 500; write f 4096 a 9; msync f 4096 9";
    let seen =
        ["f=o500.0x3596.a9", "f=o512.0x3584.a9", "f=o500.0x12.o88.0x3496.a9", "f=o600.0x3496.a9"];
    assert_posix(script, &seen);
    assert_outcomes(script, PersistenceModel::Xfs, &seen);
    assert_outcomes(script, PersistenceModel::Ext4, &seen[..1]);
    assert_posix(&format!("{script}; fdatasync f"), &seen[..1]);
    let synced = script.replace("500;", "500; fsync f;");
    assert_outcomes(&synced, PersistenceModel::Btrfs, &seen);
    assert_outcomes(&synced, PersistenceModel::Xfs, &seen[..1]);
    assert_outcomes(
        &synced.replace("fsync", "write f 0 o 9; fsync"),
        PersistenceModel::Btrfs,
        &[seen[0], seen[2]],
    );
    assert_posix(
        "create f; write f 0 o 9 | truncate f 4; fsync f; write f 4 a 2",
        &["f=o4", "f=o4.a2", "f=o4.0x2"],
    );
}

#[test]
fn a_punched_hole_is_a_write_of_zeros() {
    assert_posix("create f; write f 0 o 1024 | punch f 512 4096", &["f=o1024", "f=o512.0x512"]);
}

#[test]
fn a_range_sync_persists_the_size_needed_to_read_it_and_no_more() {
    assert_posix("create f | write f 0 a 600; msync f 0 512", &["f=a512", "f=a600", "f=a512.0x88"]);
    assert_posix(
        "create f | write f 0 a 512; write f 512 b 9; msync f 512 9",
        &["f=a512.b9", "f=0x512.b9"],
    );
    assert_posix("create f | write f 0 a 512; msync f 512 9", &["f=", "f=a512", "f=0x512"]);
    assert_posix("create f | truncate f 1024; write f 0 a 9; msync f 0 512", &["f=a9.0x1015"]);
}

#[test]
fn different_names_persist_in_any_subset_and_one_name_in_order() {
    assert_posix("create a; create b", &["", "a=", "b=", "a= b="]);
    assert_posix("create f; write f 0 o 1 | unlink f; create f", &["f=o1", "", "f="]);
}

#[test]
fn a_rename_inside_a_directory_is_atomic() {
    assert_posix(
        "create f; write f 0 o 1; create t; write t 0 a 1 | rename t f",
        &["f=o1 t=a1", "f=a1"],
    );
    assert_posix("create a; write a 0 a 1; create b | exchange a b", &["a=a1 b=", "a= b=a1"]);
}

#[test]
fn a_file_that_changes_directory_may_have_both_names_but_never_neither() {
    assert_posix("mkdir d; create x | rename x d/x", &["d/ x=", "d/ d/x= x=", "d/ d/x="]);
}

#[test]
fn a_directory_moves_whole_and_never_into_itself() {
    assert_posix("mkdir d; mkdir x | rename x d/x", &["d/ x/", "d/ d/x/"]);
    assert_posix(
        "mkdir a; mkdir a/b | rename a/b b; rename a b/a",
        &["a/ a/b/", "a/ b/", "b/ b/a/"],
    );
}

#[test]
fn a_directory_is_emptied_before_it_is_removed() {
    assert_posix("mkdir d; create d/x | rename d/x x; unlink d; fsync .", &["x="]);
}

#[test]
fn a_later_sync_does_not_write_what_a_failed_one_dropped() {
    assert_posix(
        "create f; write f 0 o 9 | write f 0 a 9; failed-fsync f; fsync f; sync",
        &["f=o9", "f=a9"],
    );
    assert_posix(
        "create f; write f 0 o 600 | write f 0 a 9; failed-fsync f; write f 599 b 1; fsync f",
        &["f=a9.o590.b1"],
    );
}

#[test]
fn a_sync_covers_only_what_ended_before_it_began() {
    let mut overlapping = trace("create f; write f 0 o 9 | write f 0 a 9; fsync f; ack");
    overlapping.ops[1].began = CrashPoint(0);
    assert_eq!(outcomes_of(overlapping, PersistenceModel::Ext4).len(), 2);
    let mut unreaped = trace("create f; write f 0 o 9 | write f 0 a 9; fsync f; ack");
    unreaped.ops[0].ended = CrashPoint(2);
    assert_eq!(outcomes_of(unreaped, PersistenceModel::Ext4).len(), 2);
}

#[test]
fn a_second_sync_covers_a_change_that_overlapped_the_first() {
    for change in ["write f 0 a 9", "truncate f 0", "chmod f 7", "create g"] {
        let count = |syncs: &str| {
            let mut trace = trace(&format!("create f; write f 0 o 9 | {change}; {syncs}; ack"));
            trace.ops[1].began = CrashPoint(0);
            outcomes_of(trace, PersistenceModel::Posix).len()
        };
        assert_eq!((count("sync"), count("sync; sync")), (2, 1), "{change}");
    }
}

#[test]
fn stale_garbage_is_opt_in_and_never_replaces_old_bytes() {
    let timeline = Timeline::new(trace("create f; write f 0 o 500 | write f 500 a 100")).unwrap();
    let has_garbage = |stale_garbage| {
        all_states(&timeline, CrashRules { model: PersistenceModel::Posix, stale_garbage })
            .0
            .iter()
            .any(|(_, state)| {
                let bytes = state.tree.content(Inode(1)).unwrap().read(ByteSpan::ALL);
                assert_eq!(bytes[..500], [b'o'; 500]);
                bytes.iter().any(|byte| !b"oa\0".contains(byte))
            })
    };
    assert!(has_garbage(true) && !has_garbage(false));
}

#[test]
fn an_impossible_trace_is_refused() {
    let mut looped = trace("mkdir a; mkdir a/b | ack");
    let dentry =
        |dir, name: &str| Dentry { dir: Inode(dir), name: FileName::new(name.as_bytes()).unwrap() };
    push(&mut looped, Change::Rename { from: dentry(0, "a"), to: dentry(2, "a") }, "rename");
    assert!(Timeline::new(looped).unwrap_err().to_string().contains("operation 2"));
    for change in [
        Change::Unlink { dentry: dentry(9, "x") },
        Change::Sync { inode: Inode(9), scope: SyncScope::Full },
        Change::Write { inode: Inode(1), offset: u64::MAX, data: "x".into() },
        Change::Link { inode: Inode::ROOT, dentry: dentry(0, "x") },
        Change::Ack { upto: 99 },
    ] {
        let mut bad = trace("create f |");
        push(&mut bad, change, "bad");
        assert!(Timeline::new(bad).is_err());
    }
}

#[test]
fn an_atomic_write_persists_entirely_or_not_at_all() {
    let script = "create f; write f 0 o 1024 | untorn-write f 0 a 16384";
    assert_outcomes(
        script,
        PersistenceModel::Posix,
        &["f=o1024", "f=a1024", "f=o1024.0x15360", "f=a16384"],
    );
    assert_outcomes(&format!("{script}; msync f 2048 512"), PersistenceModel::Posix, &["f=a16384"]);
}

#[test]
fn a_growing_fallocate_can_stop_at_any_block_except_on_xfs() {
    let script = "create f; write f 0 o 96 | fallocate f 9096";
    let (before, after) = ("f=o96", "f=o96.0x9000");
    assert_outcomes(
        script,
        PersistenceModel::Posix,
        &[before, "f=o96.0x4000", "f=o96.0x8096", after],
    );
    assert_outcomes(script, PersistenceModel::Xfs, &[before, after]);
}

#[test]
fn a_range_sync_covers_the_earlier_writes_that_a_collapse_moved_into_its_range() {
    assert_outcomes(
        "create f; write f 0 o 1024 | write f 512 a 512; collapse f 0 512; msync f 0 512",
        PersistenceModel::Posix,
        &["f=a512"],
    );
}
