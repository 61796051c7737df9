//! Power cuts and failing disks.

use std::fs;

use super::lab;
use crate::posix::FaultFs;

#[test]
fn the_kernels_filesystems_keep_their_promises_and_report_their_errors() {
    let Some(lab) = lab(&["mkfs.xfs", "mkfs.btrfs"]) else { return };
    for name in ["ext4", "xfs", "btrfs"] {
        let ran = lab.fs(&format!("crash {name} --max-states 100 --seed 1 --jobs 3"), &[]).passes();
        assert_eq!(ran.count("states_checked_count"), 100);
        let ran = lab.fs(&format!("errors {name} --max-states 12 --seed 1"), &[]).passes();
        assert!(ran.count("faults_fired_count") > 0);
    }
}

#[test]
fn without_barriers_a_synced_file_is_lost_in_a_shortest_workload_that_replays() {
    let Some(lab) = lab(&["debugfs"]) else { return };
    let steps = "\u{feff}# Only two matter.\r\nmkdir c\r\n\r\nCREATE g\r\nchmod f\r\nfsync .\r\n";
    fs::write(lab.path("steps"), steps).unwrap();
    let ran = lab.fs("crash ext4 --mount-options nobarrier --workload steps --evidence e", &[]);
    let ran = ran.is("FAIL").says("only writes in order").says("what a sync promised is lost");
    assert_eq!(lab.read("e/finding-1/workload.txt").lines().count(), 2, "{}", ran.text);
    lab.run(&["replay", "e", "1"]).is("FAIL").says("what a sync promised is lost");
    lab.run(&["replay", "e", "--check", "true"]).is("COULD-NOT-RUN").says("Leave out");
    lab.fs("crash ext4 --workload steps --max-states 30", &[]).passes();
    fs::write(lab.path("twice"), "create g\nfsync g\ncreate h\nfsync h").unwrap();
    lab.fs("errors ext4 --mount-options nobarrier --workload twice", &[]).is("FAIL");

    // The kept log and image are what `--log` takes.
    let log = "crash ext4 --log e/finding-1/writes.log --image e/finding-1/start.img --check";
    lab.fs(log, &["test -s work/f"]).passes();
    lab.fs(log, &["test -s work/f && ! ls work/g && ! ls work/c"]).finds(&["crash/user-check/log"]);
    lab.fs(log, &["true"]).is("COULD-NOT-RUN").says("Make it read the files");
    let bytes = fs::read(lab.path("e/finding-1/writes.log")).unwrap();
    fs::write(lab.path("short.log"), &bytes[..bytes.len() - 512]).unwrap();
    lab.fs("crash ext4 --log short.log --size 32M", &[]).is("COULD-NOT-RUN").says("Copy all of it");
}

#[test]
fn a_planted_lost_sync_is_found_and_so_is_a_hidden_error() {
    let Some(faultfs) = FaultFs::new() else { return };
    let (crash, errors) = (
        "crash own.toml --workload steps --max-states 12 --seed 1",
        "errors own.toml --max-states 6 --seed 1",
    );
    fs::write(faultfs.0.path("steps"), "write f 10000 300\nfsync f\nwrite f 0 100\nfdatasync f")
        .unwrap();
    faultfs.describe("");
    faultfs.0.fs(crash, &[]).passes();
    faultfs.0.fs(errors, &[]).passes();
    faultfs.describe("loses-fdatasync");
    faultfs.0.fs(crash, &[]).finds(&["crash/lost/write-fdatasync"]);
    faultfs.describe("hides-errors");
    faultfs.0.fs(errors, &["--workload", "steps"]).is("FAIL").says("after write errors");
}

#[test]
fn a_driver_with_no_journal_fails_the_checker() {
    let Some(lab) = lab(&["fuse2fs"]) else { return };
    fs::write(lab.path("steps"), "mkdir c\nremount").unwrap();
    lab.fs("crash fuse2fs --workload steps --seed 1", &[]).is("FAIL").says("lost writes");
}

#[test]
fn repeated_runs_give_a_rate() {
    let Some(lab) = lab(&[]) else { return };
    fs::write(lab.path("steps"), "create g\nfsync g").unwrap();
    let line = "crash ext4 --workload steps --max-states 4 --repeat 3";
    assert_eq!(lab.fs(line, &[]).passes().count("runs_passed_count"), 3);
    let ran = lab
        .fs(line, &["--mount-options", "nobarrier"])
        .is("FAIL")
        .says("3 of 3 runs failed (100%)");
    assert_eq!(ran.ids("fail").len(), 1);
}

#[test]
fn what_xfs_was_seen_to_leave_is_allowed() {
    let Some(lab) = lab(&["mkfs.xfs"]) else { return };
    let steps =
        "truncate f 2921\ndwrite f 16384 12288\nrename a/f a/g\nwrite f 0 100\nfdatasync a/g\nsync";
    fs::write(lab.path("steps"), steps).unwrap();
    lab.fs("crash xfs --workload steps --depth 1 --max-states 20", &[])
        .passes()
        .says("brownout flushes for it");
}

#[test]
fn a_description_excuses_only_a_loss_that_needs_a_name_to_be_used_again() {
    let Some(lab) = lab(&[]) else { return };
    lab.describe("ext4", "options = 'nobarrier'\nlacks = ['name-reuse']");
    let run = |steps: &str| {
        fs::write(lab.path("steps"), steps).unwrap();
        lab.fs("crash own.toml --workload steps --depth 1", &[])
    };
    assert_eq!(run("rename a/f f\nfsync .").passes().ids("expected"), ["crash/lost/rename-fsync"]);
    run("rename a/f g\nfsync .").finds(&["crash/lost/rename-fsync"]);
}

#[test]
fn a_truncation_may_clear_a_block_of_any_size() {
    let Some(lab) = lab(&[]) else { return };
    lab.describe("ext4", "mkfs = 'mkfs.ext4 -q -b 1024 \"$BROWNOUT_DEVICE\"'\natomic-unit = 1024");
    fs::write(lab.path("steps"), "truncate f 2500\nfdatasync f").unwrap();
    lab.fs("crash own.toml --workload steps --depth 1 --max-states 30 --seed 1", &[]).passes();
}
