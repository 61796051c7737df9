//! Tests `brownout pjdfstest` on a small fake suite with the same layout as pjdfstest.

use std::fs;
use std::process::Stdio;

use crate::posix::{FaultFs, TMPFS, env, is_empty};
use crate::snapshot::assert_snapshot;
use crate::support::{BROWNOUT, RunOutput, TestEnv, eventually, is_root};

const FILES: [(&str, &str); 8] = [
    ("mkdir/00.t", "echo 1..2; [ -z \"$(ls)\" ] && echo ok 1; mkdir d && echo ok 2"),
    ("mkdir/01.t", "echo 1..2; mkdir d && echo ok 1; echo 'not ok 2 # TODO later'"),
    ("chflags/00.t", "echo 1..1; echo ok 1"),
    ("link/00.t", "echo 1..2; echo ok 1; echo not ok 2"),
    ("link/01.t", "echo 1..2; echo ok 1; echo ok 2"),
    ("rename/00.t", "echo 1..3; echo ok 1"),
    ("chown/00.t", "echo 1..2; echo ok 1; echo ok 2; exit 1"),
    ("open/00.t", "echo 1..2; echo ok 1; echo \"not ok 2 - tried 'open', expected 0, got EIO\""),
];
pub(crate) const MANIFEST_OPTIONS: [&str; 6] = [
    "--expected-fail",
    "expected",
    "--blocked-manifest",
    "blocked",
    "--caller-identity-manifest",
    "identity",
];

pub(crate) fn add_file(env: &TestEnv, id: &str, body: &str) {
    let path = env.path("suite/tests").join(id);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
}

/// Writes the fake checkout `suite` and its three manifests.
pub(crate) fn write_fake_suite(env: &TestEnv) {
    for (id, body) in FILES {
        add_file(env, id, body);
    }
    env.script("suite/pjdfstest", "");
    fs::write(
        env.path("expected"),
        "\u{feff}# no links\r\nlink/00.t\r\nLink/01.t\r\n\r\n# no flags\r\nchflags/*\r\n",
    )
    .unwrap();
    fs::write(env.path("blocked"), "# it makes a link\nrename/*\n").unwrap();
    fs::write(env.path("identity"), "# it changes user\nchown/00.t\n").unwrap();
}

#[track_caller]
fn run(env: &TestEnv, options: &[&str]) -> RunOutput {
    env.run(
        &[&["pjdfstest", "mnt", "--pjdfstest", "suite"], &MANIFEST_OPTIONS[..], options].concat(),
    )
}

#[test]
fn the_full_profile_classifies_each_failure_and_finds_stale_entries() {
    if !is_root() {
        return;
    }
    let env = env();
    write_fake_suite(&env);
    let ran = run(
        &env,
        &[
            "--profile",
            "full",
            "--report",
            "summary",
            "--rerun-failures-verbose",
            "--evidence",
            "evidence",
        ],
    )
    .fails_with(&["open/00.t"]);
    assert_eq!(ran.ids("expected"), ["chown/00.t", "link/00.t", "rename/00.t"]);
    assert_eq!(
        (ran.case_ids("skipped"), ran.ids("warn")),
        (vec!["chflags/00.t"], vec!["expectations/stale/Link/01.t"])
    );
    assert!(ran.note("rename/00.t", "bucket").starts_with("blocked"));
    assert_eq!(ran.note("link/00.t", "because"), "no links");
    assert_snapshot(&ran.checks(&["ch", "expectations/", "link/", "mkdir/", "open/", "rename/"]));
    assert!(env.read("summary").contains("unexpected fails: 1\n  ! open/00.t"));
    assert!(env.read("summary").contains("verdict: UNEXPECTED_FAILURES"));
    assert!(
        env.read("evidence/rerun-verbose.log").contains("got EIO")
            && !env.read("evidence/rerun-verbose.log").contains("link")
    );
    assert!(is_empty(&env, "mnt"));
}

#[test]
fn selection_applies_include_exclude_and_profile_in_order() {
    if !is_root() {
        return;
    }
    let env = env();
    write_fake_suite(&env);
    let ran = run(
        &env,
        &[
            "--include",
            "mkdir/*,link/*",
            "--include",
            "open/*",
            "--exclude",
            "open/*,*/01.t",
            "--mount",
            TMPFS,
        ],
    )
    .is("PASS");
    assert_eq!(ran.says("include=3 exclude=3 profile=1").case_ids("pass"), ["mkdir/00.t"]);
    run(&env, &["--include", "link/*"]).is("COULD-NOT-RUN").snapshot();
    run(&env, &["--include", "chflags/*", "--profile", "full"]).is("COULD-NOT-RUN");
    let mut command = env.command(BROWNOUT);
    command
        .args(["pjdfstest", "mnt", "--include", "mkdir/*"])
        .env("SKILLFS_PJDFSTEST_DIR", "suite")
        .env("SKILLFS_POSIX_KEEP", "1");
    env.run_command(&mut command).is("PASS").says("tap.log");
    assert!(!is_empty(&env, "mnt"));
}

#[test]
fn a_file_that_fails_only_the_first_time_is_a_failure() {
    if !is_root() {
        return;
    }
    let env = env();
    write_fake_suite(&env);
    add_file(
        &env,
        "mkdir/02.t",
        &format!(
            "echo 1..2; echo ok 1; mkdir {} && printf 'not '; echo ok 2",
            env.path_string("once")
        ),
    );
    run(&env, &["--include", "mkdir/*"]).fails_with(&["mkdir/02.t"]).snapshot();
}

#[test]
fn a_failure_before_a_kill_is_still_reported_after_resuming() {
    if !is_root() {
        return;
    }
    let env = env();
    write_fake_suite(&env);
    let [once, reached] = ["once", "reached"].map(|name| env.path_string(name));
    add_file(
        &env,
        "a/00.t",
        &format!("echo 1..2; echo ok 1; mkdir {once} && printf 'not '; echo ok 2"),
    );
    add_file(
        &env,
        "a/01.t",
        &format!("mkdir {reached} && sleep 600; echo 1..2; echo ok 1; echo ok 2"),
    );
    let options = ["--include", "a/*", "-j1", "--evidence", "e", "--resume"];
    // Files that contain `sleep` run first, so add the word to keep the two files in order.
    let first = env.read("suite/tests/a/00.t") + "# sleep\n";
    fs::write(env.path("suite/tests/a/00.t"), first).unwrap();
    let mut command = env.command(BROWNOUT);
    command.args(["pjdfstest", "mnt", "--pjdfstest", "suite"]).args(MANIFEST_OPTIONS).args(options);
    command.env("TMPDIR", env.path(""));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the second file", || env.path("reached").exists());
    child.kill().and_then(|()| child.wait()).unwrap();
    run(&env, &options).fails_with(&["a/00.t"]);
}

#[test]
fn each_missing_prerequisite_has_its_hint() {
    // Without root, each report would also list that prerequisite.
    if !is_root() {
        return;
    }
    let env = env();
    let mut command = env.command(BROWNOUT);
    command.args(["pjdfstest", "mnt", "--json", "report.json"]).env_remove("SKILLFS_PJDFSTEST_DIR");
    env.run_command(&mut command).is("COULD-NOT-RUN").snapshot();
    env.run(&["pjdfstest", "mnt", "--pjdfstest", "suite"]).is("COULD-NOT-RUN").snapshot();
    write_fake_suite(&env);
    fs::remove_file(env.path("suite/pjdfstest")).unwrap();
    run(&env, &[]).is("COULD-NOT-RUN").snapshot();
    fs::write(env.path("blocked"), "# why\n\nrename/*\n").unwrap();
    run(&env, &[]).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn a_file_that_hangs_or_breaks_the_filesystem_does_not_fail_the_others() {
    let Some(FaultFs(env)) = FaultFs::new() else { return };
    write_fake_suite(&env);
    add_file(
        &env,
        "mkdir/000.t",
        &format!("echo 1..2; ln -s {} x; echo ok 1; echo ok 2", "t".repeat(60)),
    );
    add_file(&env, "mkdir/02.t", "echo 1..2; echo ok 1; sleep 600");
    let ran = run(
        &env,
        &[
            "--include",
            "mkdir/*",
            "--jobs",
            "1",
            "--timeout",
            "10s",
            "--mount",
            &FaultFs::mount("wrecks"),
        ],
    );
    assert_eq!(
        ran.fails_with(&["mkdir/000.t", "mkdir/02.t"]).snapshot_headlines().case_ids("pass"),
        ["mkdir/00.t", "mkdir/01.t"]
    );
    fs::write(env.path("expected"), "# no long targets\nmkdir/000.t\n").unwrap();
    let mount = FaultFs::mount("wrecks");
    run(&env, &["--include", "mkdir/00*", "--profile", "full", "-j1", "--mount", &mount])
        .fails_with(&["manifest/grave/mkdir/000.t"]);
}

#[test]
fn a_saved_log_is_classified_unless_it_is_truncated() {
    let env = env();
    write_fake_suite(&env);
    let log = "/p/tests/link/00.t .. \nFailed 1/2 subtests \n/p/tests/link/01.t .. ok\n/p/tests/open/00.t .. \nDubious, test returned 1 (wstat 256, 0x100)\n\n\
        Test Summary Report\n---\n/p/tests/link/00.t (Wstat: 0 Tests: 2 Failed: 1)\n  Failed test:  2\n\
        /p/tests/open/00.t (Wstat: 256 (exited 1) Tests: 2 Failed: 0)\n  Non-zero exit status: 1\nFiles=3, Tests=6,  1 wallclock secs\nResult: FAIL\n";
    let read = |log: &str| {
        fs::write(env.path("log"), log).unwrap();
        env.run(&[&["pjdfstest", "--prove-log", "log"], &MANIFEST_OPTIONS[..]].concat())
    };
    for log in [log.to_owned(), format!("\u{feff}{}", log.replace('\n', "\r\n\r\n"))] {
        let ran = read(&log).fails_with(&["open/00.t"]);
        assert_eq!(
            (ran.ids("expected"), ran.ids("warn")),
            (vec!["link/00.t"], vec!["expectations/stale/Link/01.t"])
        );
    }
    read(&log[..log.find("Files=").unwrap()]).is("COULD-NOT-RUN").snapshot();
    read(&log[log.find("/p/tests/link/01").unwrap()..].replace("link/00", "link/01"))
        .is("COULD-NOT-RUN");
}

#[test]
fn the_self_test_needs_no_root_or_checkout() {
    assert_eq!(TestEnv::new().run(&["pjdfstest", "--self-test"]).is("PASS").ids("pass").len(), 6);
}
