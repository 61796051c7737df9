//! Tests `posix --mount`, and that no mount or daemon outlives the run.

use std::fs;
use std::process::Stdio;

use super::{FaultFs, TMPFS, env, is_empty};
use crate::snapshot::assert_snapshot;
use crate::support::{BROWNOUT, eventually, is_root};

const FEW_CASES: [&str; 2] = ["--include", "rmdir/on-*dir"];

#[test]
fn a_failed_mount_command_is_could_not_run_with_its_cause() {
    if !is_root() {
        return;
    }
    let env = env();
    let mut problems = String::new();
    for (mount, timeout) in [
        ("echo no such image; exit 3", "60s"),
        ("true", "5s"),
        ("sleep 600", "1s"),
        ("exit 127", "60s"),
    ] {
        let ran = env.run(&["posix", "mnt", "--mount", mount, "--mount-timeout", timeout]);
        problems += &format!("$ {mount}\n{}\n\n", ran.is("COULD-NOT-RUN").problems());
    }
    assert_snapshot(&problems);
    assert!(is_empty(&env, "mnt"));
}

#[test]
fn a_filesystem_that_will_not_unmount_or_loses_its_files_fails() {
    let Some(fs) = FaultFs::new() else { return };
    fs.0.run(&[&["posix", "mnt", "--mount", TMPFS, "--unmount", "false"], &FEW_CASES[..]].concat())
        .fails_with(&["mount/unmount"])
        .snapshot();
    let forgetful = format!("rm -rf source/*; {}", FaultFs::mount(""));
    fs.0.run(&[&["posix", "mnt", "--mount", &forgetful], &FEW_CASES[..]].concat())
        .fails_with(&["feature/persistence"])
        .snapshot_headlines();
}

#[test]
fn keep_preserves_the_files_of_failed_cases_and_the_mount_log() {
    let Some(fs) = FaultFs::new() else { return };
    let mount = format!("echo starting; {}", FaultFs::mount("rmdir-errno"));
    let options =
        [&["posix", "mnt", "--mount", &mount, "--sandbox", "a b/c"], &FEW_CASES[..]].concat();
    fs.0.run(&options).is("FAIL");
    assert!(is_empty(&fs.0, "source/a b/c"));
    let ran = fs.0.run(&[&options[..], &["--keep", "--evidence", "evidence"]].concat()).is("FAIL");
    let kept = ran.note("rmdir/on-nonempty-dir", "kept").replace("/mnt/", "/source/");
    assert!(
        fs::exists(kept + "/x/inside").unwrap()
            && fs.0.read("evidence/mount.log").starts_with("starting\n")
    );
}

#[test]
fn no_daemon_mount_or_worker_outlives_an_interrupt_or_a_kill() {
    let Some(fs) = FaultFs::new() else { return };
    let marker = format!("XDG_CACHE_HOME={}", fs.0.path_string("cache"));
    let survivors = || {
        let is_ours = |entry: &fs::DirEntry| {
            fs::read(entry.path().join("environ"))
                .is_ok_and(|all| String::from_utf8_lossy(&all).contains(&marker))
        };
        fs::read_dir("/proc").unwrap().flatten().filter(is_ours).count()
    };
    for signal in ["-INT", "-KILL"] {
        let mut command = fs.0.command(BROWNOUT);
        let child = command
            .args(["posix", "mnt", "--mount", &FaultFs::mount("")])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        eventually("a sandbox", || !is_empty(&fs.0, "source"));
        assert!(
            survivors() >= 4
                && !fs::read_to_string("/proc/self/mountinfo")
                    .unwrap()
                    .contains(&fs.0.path_string("mnt"))
        );
        assert!(
            fs.0.command("kill")
                .args([signal, &child.id().to_string()])
                .status()
                .unwrap()
                .success()
        );
        let output = child.wait_with_output().unwrap();
        if signal == "-INT" {
            fs.0.verify_output(output).is("COULD-NOT-RUN").says("interrupted");
            assert!(is_empty(&fs.0, "source"));
        }
        eventually("the end of every process", || survivors() == 0);
    }
    // The next run removes the killed run's sandbox, but not a sandbox that `--keep` preserved.
    assert!(!is_empty(&fs.0, "source"));
    fs.posix("", &FEW_CASES).is("PASS");
    assert!(is_empty(&fs.0, "source"));
    fs.posix("", &[&FEW_CASES[..], &["--keep"]].concat()).is("PASS");
    fs.posix("", &FEW_CASES).is("PASS");
    assert!(!is_empty(&fs.0, "source"));
}

#[test]
fn a_sandbox_that_cannot_be_removed_is_a_failure() {
    let Some(fs) = FaultFs::new() else { return };
    fs.posix("no-rmdir", &["--include", "ioctl/*"]).fails_with(&["sandbox/removal"]);
}
