//! Tests of `fs crash` and `fs errors`.

use std::fs;

use brownout_block::{WriteLog, WriteLogEntry};

use super::root_env;
use crate::posix::FaultFs;
use crate::support::{BROWNOUT, TestEnv};

#[test]
fn xfs_and_btrfs_pass_crash_and_errors() {
    // The tests of the coverage floor run both subcommands on ext4.
    let Some(env) = root_env(&["mkfs.xfs", "mkfs.btrfs"]) else { return };
    for name in ["xfs", "btrfs"] {
        let ran =
            env.fs(&format!("crash {name} --max-states 160 --seed 1 --jobs 3"), &[]).is("PASS");
        assert_eq!(ran.count("states_checked_count"), 160);
        assert!(ran.ids("pass").contains(&"coverage/floor") && ran.ids("expected").is_empty());
        let ran = env.fs(&format!("errors {name} --max-states 6 --min-coverage 1 --seed 1"), &[]);
        assert!(ran.passes_below_the_floor().count("faults_fired_count") > 0);
    }
}

#[test]
fn without_barriers_a_synced_file_is_lost_in_a_shortest_workload_that_replays() {
    let Some(env) = root_env(&["debugfs"]) else { return };
    let steps = "\u{feff}# Only two matter.\r\nmkdir c\r\n\r\nCREATE g\r\nchmod f\r\nfsync .\r\n";
    fs::write(env.path("steps"), steps).unwrap();
    let ran = env.fs("crash ext4 --mount-options nobarrier --workload steps --evidence e", &[]);
    let ran = ran.is("FAIL").says("only writes in order");
    assert_eq!(env.read("e/finding-1/workload.txt").lines().count(), 2, "{}", ran.text);
    env.run(&["replay", "e", "1"]).is("FAIL").says("synced data is lost");
    env.run(&["replay", "e", "--check", "true"]).is("COULD-NOT-RUN").snapshot();
    env.fs("crash ext4 --workload steps --max-states 16", &[]).is("PASS");
    fs::write(env.path("twice"), "create g\nfsync g\ncreate h\nfsync h").unwrap();
    env.fs("errors ext4 --mount-options nobarrier --workload twice", &[]).is("FAIL");

    // A finding's saved log and image are valid inputs for `--log`.
    let log = "crash ext4 --log e/finding-1/writes.log --image e/finding-1/start.img --check";
    let ran = env.fs(log, &["test -s work/f"]);
    assert_eq!(ran.ids("could-not-run"), ["coverage/reordering"], "{}", ran.text);
    ran.snapshot();
    let ran = env.fs(log, &["test -s work/f", "--min-coverage", "99"]).is("WARN");
    assert!(ran.ids("pass").contains(&"crash/states"));
    env.fs(log, &["test -s work/f && ! ls work/g && ! ls work/c"])
        .fails_with(&["crash/user-check/log"]);
    env.fs(log, &["true"]).is("COULD-NOT-RUN").snapshot();
    let bytes = fs::read(env.path("e/finding-1/writes.log")).unwrap();
    fs::write(env.path("short.log"), &bytes[..bytes.len() - 512]).unwrap();
    env.fs("crash ext4 --log short.log --size 32M", &[])
        .is("COULD-NOT-RUN")
        .says("Copy the whole file");

    // An expected failure does not hide a later failure of the same kind.
    let mut flushed = WriteLog::parse(&bytes.into(), u64::MAX).unwrap();
    flushed.entries.insert(1, WriteLogEntry::Flush);
    flushed.entries.insert(3, WriteLogEntry::Flush);
    flushed.entries.truncate(4);
    fs::write(env.path("e/finding-1/writes.log"), flushed.encode()).unwrap();
    let fails_after_any_entry = ["test $BROWNOUT_ENTRIES = 0", "--jobs", "1"];
    let first = env.fs(log, &fails_after_any_entry).is("FAIL");
    let observed = first.text.lines().find_map(|line| line.strip_prefix("FAIL  ")).unwrap();
    let entry = format!("id = 'crash/*'\nreason = 'known'\nobserved = {observed:?}");
    fs::write(env.path("known.toml"), format!("version = 1\n[[expect]]\n{entry}")).unwrap();
    let ran = env.fs(log, &[&fails_after_any_entry[..], &["--expect", "known.toml"]].concat());
    assert_eq!(ran.fails_with(&["crash/user-check/log"]).ids("expected"), ["crash/user-check/log"]);
}

#[test]
fn a_planted_lost_sync_is_found_and_so_is_a_hidden_error() {
    let Some(faultfs) = FaultFs::new() else { return };
    let (crash, errors) = (
        "crash own.toml --workload steps --max-states 16 --seed 1",
        "errors own.toml --max-states 6 --seed 1",
    );
    fs::write(faultfs.0.path("steps"), "write f 10000 300\nfsync f\nwrite f 0 100\nfdatasync f")
        .unwrap();
    faultfs.write_description("");
    faultfs.0.fs(crash, &[]).is("PASS");
    faultfs.0.fs(errors, &["--min-coverage", "0"]).passes_below_the_floor();
    faultfs.write_description("loses-fdatasync");
    faultfs.0.fs(crash, &[]).fails_with(&["crash/lost/write-fdatasync"]).snapshot_headlines();
    faultfs.write_description("hides-errors");
    faultfs.0.fs(errors, &["--workload", "steps"]).is("FAIL").says("after write errors");
}

#[test]
fn a_driver_with_no_journal_fails_the_checker() {
    let Some(env) = root_env(&["fuse2fs"]) else { return };
    fs::write(env.path("steps"), "mkdir c\nremount").unwrap();
    env.fs("crash fuse2fs --workload steps --seed 1", &[]).is("FAIL").says("lost writes");
}

#[test]
fn repeated_runs_report_a_failure_rate() {
    let Some(env) = root_env(&[]) else { return };
    fs::write(env.path("steps"), "create g\nfsync g").unwrap();
    let line = "crash ext4 --workload steps --max-states 8 --repeat 2";
    assert_eq!(env.fs(line, &[]).is("PASS").count("runs_passed_count"), 2);
    let ran = env
        .fs(line, &["--mount-options", "nobarrier"])
        .is("FAIL")
        .says("2 of 2 runs failed (100%)");
    assert_eq!(ran.ids("fail").len(), 1);
}

#[test]
fn the_model_allows_xfs_states_after_a_truncate_and_a_synchronous_write() {
    let Some(env) = root_env(&["mkfs.xfs"]) else { return };
    let steps = "truncate f 2921\ndwrite f 16384 12288\nrename a/f a/g\nwrite f 0 100\nfdatasync a/g\nfsync f";
    fs::write(env.path("steps"), steps).unwrap();
    env.fs("crash xfs --workload steps --depth 1 --max-states 20", &[]).is("PASS");
}

#[test]
fn btrfs_may_recover_the_old_file_under_a_briefly_reused_name() {
    let Some(env) = root_env(&["mkfs.btrfs"]) else { return };
    let steps =
        "unlink f\ncreate f\nrename f g\nfsync g\nsync\nrename a c\nmkdir a\nrename a d\nfsync d";
    fs::write(env.path("steps"), steps).unwrap();
    env.fs("crash btrfs --workload steps --depth 1 --max-states 16", &[]).is("PASS");
}

#[test]
fn a_description_of_release_0_1_opens_and_excuses_nothing() {
    let Some(env) = root_env(&[]) else { return };
    env.write_description("ext4", "options = 'nobarrier'\nlacks = ['name-reuse', 'syncfs-flush']");
    for (steps, id) in
        [("rename a/f f\nfsync .", "rename-fsync"), ("create g\nsync", "create-sync")]
    {
        fs::write(env.path("steps"), steps).unwrap();
        let ran = env.fs("crash own.toml --workload steps --depth 1", &[]);
        ran.fails_with(&[&format!("crash/lost/{id}")]).snapshot_headlines();
    }
}

/// Writes `known.toml`: the known defects of the filesystem `name`.
fn save_known_defects(env: &TestEnv, name: &str) {
    let printed = env.command(BROWNOUT).args(["fs", "describe", name, "--known-defects"]).output();
    fs::write(env.path("known.toml"), printed.unwrap().stdout).unwrap();
}

#[test]
fn the_known_defects_files_match_the_real_kernel_failures() {
    let Some(env) = root_env(&["mkfs.xfs", "mkfs.btrfs"]) else { return };
    for (name, steps) in [
        ("ext4", "write f 20000 100\ndwrite f 11000 100"),
        ("xfs", "write f 0 100\ncreate g\nfsync g\nsync"),
        ("btrfs", "create b/h\nfsync b\ncreate a/g\nrename a/g b/h\nwrite f 0 10\nfsync f"),
    ] {
        save_known_defects(&env, name);
        fs::write(env.path("steps"), steps).unwrap();
        let line = format!("crash {name} --workload steps --depth 1 --max-states 20");
        // On a kernel that has the fix, the entry is stale, which is a warning.
        let ran = env.fs(&line, &["--expect", "known.toml"]);
        assert!(["PASS", "WARN"].contains(&ran.verdict.as_str()), "{}", ran.text);
    }
}

#[test]
fn the_known_defects_do_not_excuse_another_loss_after_a_name_is_used_again() {
    let Some(env) = root_env(&[]) else { return };
    save_known_defects(&env, "btrfs");
    env.run_after_mount("[ ! -f work/f ] || [ -s work/f ] || rm -f work/g");
    fs::write(env.path("steps"), "rename f g\ncreate f\nfsync f").unwrap();
    let ran = env.fs("crash own.toml --workload steps --depth 1 --expect known.toml", &[]);
    ran.fails_with(&["crash/garbled/rename-create-fsync"]).snapshot_headlines();
}

#[test]
fn breaking_an_after_write_error_promise_fails() {
    let Some(env) = root_env(&["mkfs.xfs"]) else { return };
    // XFS shuts down, and its mount stays writable.
    env.write_description("xfs", "after-write-error = ['refuses-changes', 'read-only']");
    env.fs("errors own.toml --max-states 1 --jobs 1", &[])
        .is("FAIL")
        .says("errors/stays-writable/");
    // FUSE does not pass on the syncfs that would abort the journal, so ext4 keeps accepting
    // changes.
    let Some(faultfs) = FaultFs::new() else { return };
    let env = &faultfs.0;
    faultfs.write_description("");
    let description = format!("after-write-error = ['refuses-changes']\n{}", env.read("own.toml"));
    fs::write(env.path("own.toml"), description).unwrap();
    fs::write(env.path("steps"), "write f 0 100\nfdatasync f").unwrap();
    env.fs("errors own.toml --workload steps", &[]).is("FAIL").says("errors/accepts-changes/");
}

#[test]
fn damage_fails_even_if_the_checker_prints_it_and_exits_0() {
    let Some(env) = root_env(&["debugfs", "mkfs.btrfs"]) else { return };
    // Each unmount command damages the volume once the program has run.
    let unmount = |damage: &str| {
        format!(
            r#"unmount = 'test -e "$BROWNOUT_DIR/used"; unused=$?; umount "$BROWNOUT_DIR" && {{ [ $unused = 1 ] || {damage}; }}'"#
        )
    };
    env.write_description(
        "ext4",
        &unmount(r#"debugfs -w -R "set_bg 0 checksum 7" "$BROWNOUT_DEVICE""#),
    );
    env.fs_run("touch used").is("FAIL").says("group descriptor checksums are invalid");
    env.script(
        "damage",
        r#"root=$(btrfs inspect-internal dump-super "$1" | awk '$1 == "root" { print $2 }')
copy=$(btrfs-map-logical -l "$root" "$1" | awk '$2 == 1 { print $6; exit }')
printf damage | dd of="$1" bs=1 seek=$((copy + 200)) conv=notrunc,fsync"#,
    );
    env.write_description("btrfs", &unmount(r#"./damage "$BROWNOUT_DEVICE""#));
    env.fs_run("touch used").is("FAIL").says("checksum verify failed");
}

#[test]
fn a_truncation_may_clear_a_block_of_any_size() {
    let Some(env) = root_env(&[]) else { return };
    env.write_description(
        "ext4",
        "mkfs = 'mkfs.ext4 -q -b 1024 \"$BROWNOUT_DEVICE\"'\natomic-unit = 1024",
    );
    fs::write(env.path("steps"), "truncate f 2500\nfdatasync f").unwrap();
    env.fs("crash own.toml --workload steps --depth 1 --max-states 16 --seed 1", &[]).is("PASS");
}

#[test]
fn a_type_that_the_kernel_lacks_is_could_not_run() {
    let Some(env) = root_env(&[]) else { return };
    let description = "version = 1\nname = 'own'\ntype = 'nosuchfs'\nmkfs = 'true'";
    fs::write(env.path("own.toml"), description).unwrap();
    env.fs("crash own.toml", &[]).is("COULD-NOT-RUN").snapshot();
}
