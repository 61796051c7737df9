//! Verifies that each family of cases fails on a planted fault, and passes without it.

use super::FaultFs;

/// A fault of `faultfs`, a case that detects it, and text that the finding must contain.
const FAULTS: [(&str, &str, &str); 30] = [
    ("keeps-xattrs", "xattr/many", "removexattr: expected success, got EOPNOTSUPP"),
    ("truncate-keeps-setid", "setid/4777-truncate-by-other", "expected 0777, got 4777"),
    ("clock-ahead", "times/clock", "s from it"),
    ("no-blocks", "stat/blocks-of-a-written-file", "got none"),
    ("reserves-nothing", "fallocate/keep-size-takes-space", "a megabyte to be taken"),
    ("text-names", "feature/byte-names", "got EIO"),
    ("one-dot", "listing/plain-5-entries-in-64-bytes", "or neither"),
    ("no-umask", "mkfifo/mode-0777-umask-022", "mode after mknod: expected 0755, got 0777"),
    ("one-link", "link/counts-of-file", "link count after link: expected 2, got 1"),
    (
        "failed-rename-damages",
        "rename/dir-onto-nonempty-dir",
        "stat after rename: expected success, got ENOENT",
    ),
    ("rmdir-errno", "rmdir/on-nonempty-dir", "expected EEXIST or ENOTEMPTY, got EBUSY"),
    ("short-ids", "chown/file-ids-past-16-bits", "group after chown"),
    (
        "no-permissions",
        "permission/write-file-as-other-with-4",
        "open: expected EACCES, got success",
    ),
    ("short-offsets", "large/pwrite-at-4-gib", "after write"),
    (
        "whole-block-punch",
        "fallocate/punch-start-of-a-block-synced",
        "data after punch-hole: expected 00 00 00 00 at offset 4096",
    ),
    ("early-hole", "lseek/hole-between-synced", "where there is data"),
    ("misses-punched-holes", "lseek/finds-a-punched-hole", "SEEK_HOLE to find the hole"),
    ("drops-writeback", "mmap/store-msync-one-block", "data after a store to a mapping"),
    ("no-xattr-flags", "xattr/create-existing-on-file", "expected EEXIST, got success"),
    ("no-acls", "acl/denying-a-named-user", "expected EACCES, got success"),
    (
        "grants-locks",
        "lock/flock-exclusive-then-shared-by-hard-link",
        "flock: expected EACCES or EAGAIN, got success",
    ),
    ("skips-on-resume", "listing/plain-100-entries-in-64-bytes", "expected 100 entries"),
    ("all-files", "listing/entry-of-new-dir", "d_type from listing: expected dir, got file"),
    ("punch-then-truncate", "pair/punch-part-then-shrink", "data after truncate"),
    ("one-time", "utimensat/atime-alone", "mtime after utimensat"),
    ("ioctl-errno", "ioctl/unassigned-on-file", "expected ENOTTY, got EOPNOTSUPP"),
    ("more-free-than-all", "statfs/counts", "available <= free <= all"),
    ("rename-gap", "race/rename-over", "atomicity"),
    ("cuts-names", "mkdir/name-too-long", "expected ENAMETOOLONG, got success"),
    (
        "forgets-modes",
        "chmod/file-to-0246",
        "mode after chmod and a remount: expected 0246, got 0644",
    ),
];

#[test]
fn each_planted_fault_is_found_and_the_correct_filesystem_passes() {
    let Some(fs) = FaultFs::new() else { return };
    let all = FAULTS.map(|(_, id, _)| id).join(",") + ",handle/*,exec/*";
    assert_eq!(fs.posix("", &["--include", &all]).is("PASS").case_ids("skipped"), [""; 0]);
    for (fault, id, message) in FAULTS {
        let ran = fs.posix(fault, &["--include", id]).fails_with(&[id]).says(message);
        assert!(ran.note(id, "reference").contains(" gives "), "{}", ran.text);
    }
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
    assert!(ran.note("rmdir/dir-that-holds-a-file", "reference").ends_with("gives ENOTEMPTY"));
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
    fs.posix("", &["--random", "2200", "--seed", "1"]).is("PASS");
    for (fault, mix, operations, message) in [
        ("drops-writeback", "fsx", "300", "map_store("),
        ("punch-then-truncate", "data", "1000", "PUNCH_HOLE"),
        ("one-link", "names", "400", "link("),
    ] {
        let ran = fs
            .posix(fault, &["--random", operations, "--mix", mix, "--seed", "1"])
            .is("FAIL")
            .says(message);
        let steps = ran.json["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["status"] == "fail")
            .unwrap()["excerpt"]
            .as_array()
            .unwrap()
            .len();
        assert!(steps <= 9, "{}", ran.text);
    }
}
