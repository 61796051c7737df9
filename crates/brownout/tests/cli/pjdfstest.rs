//! `brownout pjdfstest`, on a small suite that is laid out as pjdfstest is.

use std::fs;
use std::process::Stdio;

use crate::posix::{FaultFs, TMPFS, is_empty, lab};
use crate::support::{BROWNOUT, Lab, Ran, eventually, is_root};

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
pub(crate) const MANIFESTS: [&str; 6] = [
    "--expected-fail",
    "expected",
    "--blocked-manifest",
    "blocked",
    "--caller-identity-manifest",
    "identity",
];

pub(crate) fn add_file(lab: &Lab, id: &str, body: &str) {
    let path = lab.path("suite/tests").join(id);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
}

pub(crate) fn furnish(lab: &Lab) {
    FILES.into_iter().for_each(|(id, body)| add_file(lab, id, body));
    lab.script("suite/pjdfstest", "");
    fs::write(
        lab.path("expected"),
        "\u{feff}# no links\r\nlink/00.t\r\nLink/01.t\r\n\r\n# no flags\r\nchflags/*\r\n",
    )
    .unwrap();
    fs::write(lab.path("blocked"), "# it makes a link\nrename/*\n").unwrap();
    fs::write(lab.path("identity"), "# it changes user\nchown/00.t\n").unwrap();
}

#[track_caller]
fn run(lab: &Lab, options: &[&str]) -> Ran {
    lab.run(&[&["pjdfstest", "mnt", "--pjdfstest", "suite"], &MANIFESTS[..], options].concat())
}

#[test]
fn the_full_profile_sorts_each_failure_and_audits_the_manifests() {
    if !is_root() {
        return;
    }
    let lab = lab();
    furnish(&lab);
    let ran = run(
        &lab,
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
    .finds(&["open/00.t"]);
    assert_eq!(ran.ids("expected"), ["chown/00.t", "link/00.t", "rename/00.t"]);
    assert_eq!(
        (ran.cases("skipped"), ran.ids("warn")),
        (vec!["chflags/00.t"], vec!["expectations/stale/Link/01.t"])
    );
    assert!(
        ran.note("rename/00.t", "bucket").starts_with("blocked")
            && ran.note("link/00.t", "because") == "no links"
    );
    assert!(
        lab.read("summary").contains("unexpected fails: 1\n  ! open/00.t")
            && lab.read("summary").contains("verdict: UNEXPECTED_FAILURES")
    );
    assert!(
        lab.read("evidence/rerun-verbose.log").contains("got EIO")
            && !lab.read("evidence/rerun-verbose.log").contains("link")
    );
    assert!(is_empty(&lab, "mnt"));
}

#[test]
fn selection_goes_by_include_then_exclude_then_profile_and_makes_nothing_stale() {
    if !is_root() {
        return;
    }
    let lab = lab();
    furnish(&lab);
    let ran = run(
        &lab,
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
    assert_eq!(ran.says("include=3 exclude=3 profile=1").cases("pass"), ["mkdir/00.t"]);
    run(&lab, &["--include", "link/*"]).is("COULD-NOT-RUN").says("profile=2");
    run(&lab, &["--include", "chflags/*", "--profile", "full"]).is("COULD-NOT-RUN");
    let mut command = lab.command(BROWNOUT);
    command
        .args(["pjdfstest", "mnt", "--include", "mkdir/*"])
        .env("SKILLFS_PJDFSTEST_DIR", "suite")
        .env("SKILLFS_POSIX_KEEP", "1");
    lab.finish(&mut command).is("PASS").says("tap.log");
    assert!(!is_empty(&lab, "mnt"));
}

#[test]
fn a_file_that_fails_only_the_first_time_is_a_failure() {
    if !is_root() {
        return;
    }
    let lab = lab();
    furnish(&lab);
    add_file(
        &lab,
        "mkdir/02.t",
        &format!("echo 1..2; echo ok 1; mkdir {} && printf 'not '; echo ok 2", lab.text("once")),
    );
    run(&lab, &["--include", "mkdir/*"]).finds(&["mkdir/02.t"]).says("passed alone");
}

#[test]
fn a_failure_before_a_kill_stands_when_the_resumed_run_passes() {
    if !is_root() {
        return;
    }
    let lab = lab();
    furnish(&lab);
    let [once, reached] = ["once", "reached"].map(|name| lab.text(name));
    add_file(
        &lab,
        "a/00.t",
        &format!("echo 1..2; echo ok 1; mkdir {once} && printf 'not '; echo ok 2"),
    );
    add_file(
        &lab,
        "a/01.t",
        &format!("mkdir {reached} && sleep 600; echo 1..2; echo ok 1; echo ok 2"),
    );
    let options = ["--include", "a/*", "-j1", "--evidence", "e", "--resume"];
    // Files that sleep run first, so both must mention it.
    let first = lab.read("suite/tests/a/00.t") + "# sleep\n";
    fs::write(lab.path("suite/tests/a/00.t"), first).unwrap();
    let mut command = lab.command(BROWNOUT);
    command.args(["pjdfstest", "mnt", "--pjdfstest", "suite"]).args(MANIFESTS).args(options);
    command.env("TMPDIR", lab.path(""));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the second file", || lab.path("reached").exists());
    child.kill().and_then(|()| child.wait()).unwrap();
    run(&lab, &options).finds(&["a/00.t"]);
}

#[test]
fn each_missing_prerequisite_has_its_hint() {
    let lab = lab();
    lab.finish(
        lab.command(BROWNOUT).args(["pjdfstest", "mnt"]).env_remove("SKILLFS_PJDFSTEST_DIR"),
    )
    .is("COULD-NOT-RUN")
    .says("--pjdfstest");
    lab.run(&["pjdfstest", "mnt", "--pjdfstest", "suite"]).is("COULD-NOT-RUN").says("has no tests");
    furnish(&lab);
    fs::remove_file(lab.path("suite/pjdfstest")).unwrap();
    run(&lab, &[]).is("COULD-NOT-RUN").says("make pjdfstest");
    fs::write(lab.path("blocked"), "# why\n\nrename/*\n").unwrap();
    run(&lab, &[]).is("COULD-NOT-RUN").says("blocked:3: \"rename/*\" has no citation");
}

#[test]
fn a_file_that_hangs_or_wrecks_the_filesystem_fails_alone() {
    let Some(FaultFs(lab)) = FaultFs::new() else { return };
    furnish(&lab);
    add_file(
        &lab,
        "mkdir/000.t",
        &format!("echo 1..2; ln -s {} x; echo ok 1; echo ok 2", "t".repeat(60)),
    );
    add_file(&lab, "mkdir/02.t", "echo 1..2; echo ok 1; sleep 600");
    let ran = run(
        &lab,
        &[
            "--include",
            "mkdir/*",
            "--jobs",
            "1",
            "--timeout",
            "3s",
            "--mount",
            &FaultFs::mount("wrecks"),
        ],
    );
    assert_eq!(
        ran.finds(&["mkdir/000.t", "mkdir/02.t"])
            .says("turned read-only")
            .says("it hung")
            .cases("pass"),
        ["mkdir/00.t", "mkdir/01.t"]
    );
    fs::write(lab.path("expected"), "# no long targets\nmkdir/000.t\n").unwrap();
    let mount = FaultFs::mount("wrecks");
    run(&lab, &["--include", "mkdir/00*", "--profile", "full", "-j1", "--mount", &mount])
        .finds(&["manifest/grave/mkdir/000.t"]);
}

#[test]
fn a_saved_log_is_sorted_unless_it_is_cut_off() {
    let lab = lab();
    furnish(&lab);
    let log = "/p/tests/link/00.t .. \nFailed 1/2 subtests \n/p/tests/link/01.t .. ok\n/p/tests/open/00.t .. \nDubious, test returned 1 (wstat 256, 0x100)\n\n\
        Test Summary Report\n---\n/p/tests/link/00.t (Wstat: 0 Tests: 2 Failed: 1)\n  Failed test:  2\n\
        /p/tests/open/00.t (Wstat: 256 (exited 1) Tests: 2 Failed: 0)\n  Non-zero exit status: 1\nFiles=3, Tests=6,  1 wallclock secs\nResult: FAIL\n";
    let read = |log: &str| {
        fs::write(lab.path("log"), log).unwrap();
        lab.run(&[&["pjdfstest", "--prove-log", "log"], &MANIFESTS[..]].concat())
    };
    for log in [log.to_owned(), format!("\u{feff}{}", log.replace('\n', "\r\n\r\n"))] {
        let ran = read(&log).finds(&["open/00.t"]);
        assert_eq!(
            (ran.ids("expected"), ran.ids("warn")),
            (vec!["link/00.t"], vec!["expectations/stale/Link/01.t"])
        );
    }
    read(&log[..log.find("Files=").unwrap()]).is("COULD-NOT-RUN").says("not a whole log");
    read(&log[log.find("/p/tests/link/01").unwrap()..].replace("link/00", "link/01"))
        .is("COULD-NOT-RUN");
}

#[test]
fn the_self_test_needs_nothing() {
    assert_eq!(Lab::new().run(&["pjdfstest", "--self-test"]).is("PASS").ids("pass").len(), 6);
}
