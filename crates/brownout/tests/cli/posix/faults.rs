//! Verifies that each family of cases fails on a planted fault, and passes without it.

use super::FaultFs;
use crate::snapshot::{assert_snapshot, without_numbers};

/// A fault of `faultfs`, and a case that detects it.
const FAULTS: [(&str, &str); 30] = [
    ("keeps-xattrs", "xattr/many"),
    ("truncate-keeps-setid", "setid/4777-truncate-by-other"),
    ("clock-ahead", "times/clock"),
    ("no-blocks", "stat/blocks-of-a-written-file"),
    ("reserves-nothing", "fallocate/keep-size-takes-space"),
    ("text-names", "feature/byte-names"),
    ("one-dot", "listing/plain-5-entries-in-64-bytes"),
    ("no-umask", "mkfifo/mode-0777-umask-022"),
    ("one-link", "link/counts-of-file"),
    ("failed-rename-damages", "rename/dir-onto-nonempty-dir"),
    ("rmdir-errno", "rmdir/on-nonempty-dir"),
    ("short-ids", "chown/file-ids-past-16-bits"),
    ("no-permissions", "permission/write-file-as-other-with-4"),
    ("short-offsets", "large/pwrite-at-4-gib"),
    ("whole-block-punch", "fallocate/punch-start-of-a-block-synced"),
    ("early-hole", "lseek/hole-between-synced"),
    ("misses-punched-holes", "lseek/finds-a-punched-hole"),
    ("drops-writeback", "mmap/store-msync-one-block"),
    ("no-xattr-flags", "xattr/create-existing-on-file"),
    ("no-acls", "acl/denying-a-named-user"),
    ("grants-locks", "lock/flock-exclusive-then-shared-by-hard-link"),
    ("skips-on-resume", "listing/plain-100-entries-in-64-bytes"),
    ("all-files", "listing/entry-of-new-dir"),
    ("punch-then-truncate", "pair/punch-part-then-shrink"),
    ("one-time", "utimensat/atime-alone"),
    ("ioctl-errno", "ioctl/unassigned-on-file"),
    ("more-free-than-all", "statfs/counts"),
    ("rename-gap", "race/rename-over"),
    ("cuts-names", "mkdir/name-too-long"),
    ("forgets-modes", "chmod/file-to-0246"),
];

#[test]
fn each_planted_fault_is_found_and_the_correct_filesystem_passes() {
    let Some(fs) = FaultFs::new() else { return };
    let all = FAULTS.map(|(_, id)| id).join(",") + ",handle/*,exec/*";
    assert_eq!(fs.posix("", &["--include", &all]).is("PASS").case_ids("skipped"), [""; 0]);
    let mut messages = String::new();
    for (fault, id) in FAULTS {
        let ran = fs.posix(fault, &["--include", id]).fails_with(&[id]);
        assert!(ran.note(id, "reference").contains(" returns "), "{}", ran.text);
        let mut message = ran.case_message(id).to_owned();
        // These messages quote the clock, a race or the filesystem that holds `source`.
        if ["clock-ahead", "one-time", "rename-gap", "more-free-than-all", "reserves-nothing"]
            .contains(&fault)
        {
            message = without_numbers(&message);
        } else if fault == "skips-on-resume" {
            // Which entries are lost depends on their order in `source`.
            message.truncate(message.find(", got").unwrap());
        }
        messages += &format!("{fault}, {id}: {message}\n");
    }
    assert_snapshot(&messages);
}

#[test]
fn one_cause_is_shown_once_and_its_reproducer_runs_without_brownout() {
    let Some(fs) = FaultFs::new() else { return };
    let ran = fs
        .posix("rmdir-errno", &["--include", "rmdir/dir-that*", "--evidence", "evidence"])
        .is("FAIL");
    assert_eq!(
        (ran.ids("fail").len(), ran.count("causes_count"), ran.text.matches("\nFAIL ").count()),
        (7, 1, 1),
        "{}",
        ran.text
    );
    assert!(ran.note("rmdir/dir-that-holds-a-file", "reference").ends_with("returns ENOTEMPTY"));
    assert_eq!(fs.0.run(&["report", "evidence"]).is("FAIL").text.matches("\nFAIL ").count(), 1);
    fs.0.run(&["verify", "evidence"]).is("PASS");
    let script = "cc -o repro evidence/rmdir-dir-that-holds-a-file.c && mkdir mnt/empty && cd mnt/empty && ../../repro";
    let output =
        String::from_utf8(fs.with_mount("rmdir-errno", script).output().unwrap().stdout).unwrap();
    assert!(output.contains("rmdir(\"d\") = -1 Device or resource busy"), "{output}");
}

#[test]
fn no_reproducer_is_printed_that_also_fails_on_a_correct_filesystem() {
    let Some(fs) = FaultFs::new() else { return };
    // With these faults, files keep mode 0600 despite chmod, and yet another user may open them. A
    // correct filesystem allows that open too, because it does change the mode.
    let (fault, id) = ("private-files,no-permissions", "permission/read-file-as-other-with-4");
    let ran = fs.posix(fault, &["--include", id]).fails_with(&[id]).says("FAIL  mode after");
    let program = ran.json["checks"][0]["program"].as_str().unwrap();
    std::fs::write(fs.0.path("repro.c"), program).unwrap();
    let script = "cc -o repro repro.c && cd source && ../repro";
    let output = fs.0.command("sh").args(["-c", script]).output().unwrap().stdout;
    let output = String::from_utf8(output).unwrap();
    assert!(output.contains("got 0600") && !output.contains("mode 0100600"), "{output}");
}

#[test]
fn a_failure_that_the_reference_shares_is_could_not_run() {
    let Some(fs) = FaultFs::new() else { return };
    let script = "\"$0\" posix mnt --reference mnt --include rmdir/on-nonempty-dir";
    fs.0.run_command(&mut fs.with_mount("rmdir-errno", script))
        .is("COULD-NOT-RUN")
        .says("fails the same way");
}

#[test]
fn random_sequences_find_faults_and_shrink_them_to_a_few_steps() {
    let Some(fs) = FaultFs::new() else { return };
    fs.posix("", &["--random", "600", "--seed", "1"]).is("PASS");
    for (fault, mix, operations, message) in [
        ("drops-writeback", "fsx", "300", "map_store("),
        ("punch-then-truncate", "data", "1000", "PUNCH_HOLE"),
        ("one-link", "names", "400", "link("),
    ] {
        let ran = fs
            .posix(fault, &["--random", operations, "--mix", mix, "--seed", "1"])
            .is("FAIL")
            .says(message);
        let mut checks = ran.json["checks"].as_array().unwrap().iter();
        let failure = checks.find(|check| check["status"] == "fail").unwrap();
        let steps = failure["excerpt"].as_array().unwrap().len();
        assert!(steps <= 9, "{}", ran.text);
    }
}
