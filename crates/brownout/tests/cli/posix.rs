//! Tests of `brownout posix` on real mounts.

mod breakdown;
mod faults;
mod kernel;
mod mounting;
mod volume;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::snapshot::assert_snapshot;
use crate::support::{BROWNOUT, RunOutput, TestEnv, has_program, is_available, is_root};

pub(crate) const TMPFS: &str = r#"mount -t tmpfs none "$BROWNOUT_DIR""#;

/// A test directory in which `faultfs` is built. The filesystem stores its files in `source`.
pub(crate) struct FaultFs(pub(crate) TestEnv);

impl FaultFs {
    pub(crate) fn new() -> Option<Self> {
        let has_fuse = std::path::Path::new("/usr/include/fuse3").exists()
            && std::path::Path::new("/dev/fuse").exists();
        if !(is_root() && is_available(has_fuse, "FUSE and libfuse3-dev")) {
            return None;
        }
        let env = env();
        let source = format!("{}/tests/programs/faultfs.c", env!("CARGO_MANIFEST_DIR"));
        let mut cc = env.command("cc");
        assert!(cc.args(["-o", "faultfs", &source, "-lfuse3"]).status().unwrap().success());
        fs::create_dir(env.path("source")).unwrap();
        Some(Self(env))
    }

    pub(crate) fn mount(fault: &str) -> String {
        format!(r#"./faultfs source "$BROWNOUT_DIR" {fault}"#)
    }

    #[track_caller]
    pub(crate) fn posix(&self, fault: &str, options: &[&str]) -> RunOutput {
        self.0.run(&[&["posix", "mnt", "--mount", &Self::mount(fault)], options].concat())
    }

    /// A command that mounts `faultfs` at `mnt` and then runs `script`, in which `$0` is brownout.
    pub(crate) fn with_mount(&self, fault: &str, script: &str) -> std::process::Command {
        let script = format!(
            "./faultfs source mnt {fault} >/dev/null & daemon=$!; until grep -q \" $PWD/mnt \" /proc/self/mountinfo; do :; done
             {script}; status=$?; kill -9 $daemon 2>/dev/null; exit $status"
        );
        let mut command = self.0.command("unshare");
        command.args(["--mount", "sh", "-c", &script, BROWNOUT]);
        command
    }
}

/// A test directory that other users can traverse, with an empty subdirectory `mnt`.
pub(crate) fn env() -> TestEnv {
    let env = TestEnv::new();
    fs::set_permissions(env.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(env.path("mnt")).unwrap();
    env
}

impl RunOutput {
    /// The ids of the checks with `status`, except `kernel/log`, which depends on the user's
    /// privileges.
    pub(crate) fn case_ids(&self, status: &str) -> Vec<&str> {
        self.ids(status).into_iter().filter(|id| *id != "kernel/log").collect()
    }

    /// The message of the check `id`.
    pub(crate) fn case_message(&self, id: &str) -> &str {
        let mut checks = self.json["checks"].as_array().unwrap().iter();
        checks.find(|check| check["id"] == id).unwrap()["message"].as_str().unwrap()
    }
}

pub(crate) fn is_empty(env: &TestEnv, dir: &str) -> bool {
    fs::read_dir(env.path(dir)).unwrap().next().is_none()
}

fn assert_passes_on(kind: &str) {
    if !(is_root() && has_program(&format!("mkfs.{kind}"))) {
        return;
    }
    let env = env();
    fs::File::create(env.path("image")).unwrap().set_len(400 << 20).unwrap();
    let mkfs = env.command(format!("mkfs.{kind}")).args(["-q", "image"]).output().unwrap();
    assert!(mkfs.status.success());
    let mount = format!(r#"mount -t {kind} -o loop image "$BROWNOUT_DIR""#);
    let ran = env
        .run(&["posix", "mnt", "--mount", &mount])
        .is("PASS")
        .says(&format!("filesystem: {kind}"));
    assert!(ran.count("cases_passed_count") > 3500 && ran.count("cases_rechecked_count") > 3500);
    let ran =
        env.run(&["posix", "mnt", "--mount", &mount, "--random", "2200", "--seed", "1"]).is("PASS");
    assert_eq!(ran.count("operations_count"), 2200);
}

#[test]
fn ext4_passes() {
    assert_passes_on("ext4");
}

#[test]
fn xfs_passes() {
    assert_passes_on("xfs");
}

#[test]
fn btrfs_passes() {
    assert_passes_on("btrfs");
}

#[test]
fn an_ordinary_user_runs_the_cases_that_need_no_root() {
    if !(is_root() && has_program("setpriv")) {
        return;
    }
    let env = env();
    fs::copy(BROWNOUT, env.path("brownout")).unwrap();
    for dir in ["", "tmp"] {
        std::os::unix::fs::chown(env.path(dir), Some(65534), None).unwrap();
    }
    // The `pair/*` cases are the slowest, and do not depend on the user.
    let script = "mount -t tmpfs none mnt && exec setpriv --reuid 65534 --regid 65534 \
        --clear-groups ./brownout posix mnt --exclude 'pair/*' --json report.json";
    let ran = env
        .run_command(env.command("unshare").args(["--mount", "sh", "-c", script]))
        .is("PASS")
        .says("as an ordinary user");
    assert!(
        ran.ids("pass").len() > 1500
            && ran.ids("pass").contains(&"permission/write-file-as-owner-with-4")
    );
    assert!(ran.ids("skipped").contains(&"chown/file-both-by-root"));
}

#[test]
fn nothing_outside_the_sandbox_changes_and_nothing_is_inherited() {
    let env = env();
    fs::write(env.path("mnt/f"), "precious").unwrap();
    fs::set_permissions(env.path("mnt"), fs::Permissions::from_mode(0o3775)).unwrap();
    let attributes = || {
        ["mnt/f", "mnt"]
            .map(|name| fs::metadata(env.path(name)).unwrap())
            .map(|found| (found.mode(), found.uid(), found.nlink()))
    };
    let (before, changed) = (attributes(), fs::metadata(env.path("mnt/f")).unwrap().ctime_nsec());
    env.run(&["posix", "mnt", "--include", "*dot*,mkdir/*,chmod/on-*,rename/dir-*"]).is("PASS");
    assert_eq!(
        (attributes(), fs::metadata(env.path("mnt/f")).unwrap().ctime_nsec()),
        (before, changed)
    );
    assert_eq!(fs::read_dir(env.path("mnt")).unwrap().count(), 1);
}

#[test]
fn a_missing_read_only_or_full_directory_is_could_not_run() {
    let env = env();
    env.run(&["posix", "absent"]).is("COULD-NOT-RUN").snapshot();
    assert!(!env.path("absent").exists());
    env.run(&["posix", "mnt", "--sandbox", "../tmp"]).is("COULD-NOT-RUN").snapshot();
    if !is_root() {
        return;
    }
    for (options, message) in
        [("ro", "Read-only"), ("size=1m", "No space"), ("nr_inodes=12", "ran out of")]
    {
        let ran = env.run(&[
            "posix",
            "mnt",
            "--include",
            "listing/plain*",
            "--mount",
            &format!("{TMPFS} -o {options}"),
        ]);
        assert!(ran.is("COULD-NOT-RUN").says(message).ids("fail").is_empty());
    }
}

#[test]
fn cases_are_listed_and_selected_by_glob() {
    let env = env();
    let list = env.command(BROWNOUT).args(["posix", "--list", "--include", "IOCTL/*"]).output();
    assert_snapshot(&String::from_utf8(list.unwrap().stdout).unwrap());
    assert_eq!(
        env.run(&["posix", "mnt", "--include", "ioctl/*", "--exclude", "*dir"])
            .is("PASS")
            .case_ids("pass"),
        ["ioctl/unassigned-on-file"]
    );
    env.run(&["posix", "mnt", "--include", "ioctl/*,ioclt/*"]).is("WARN").snapshot();
    env.run(&["posix", "mnt", "--include", "nothing"]).is("COULD-NOT-RUN").snapshot();
    // A successful control does not make a run pass if every case was skipped.
    env.run(&["posix", "mnt", "--include", "feature/dedup"]).is("COULD-NOT-RUN");
    env.run(&["posix", "mnt", "--include", "feature/dedup,ioclt/*"]).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn a_feature_is_skipped_unless_it_is_promised() {
    let Some(fs) = FaultFs::new() else { return };
    let include =
        ["--include", "feature/symlinks,feature/dedup,readlink/on-*file,mmap/file-grows*"];
    let ran = fs.posix("no-symlinks", &include).is("PASS");
    assert_snapshot(&ran.checks(&["feature/", "readlink/"]));
    assert_eq!(
        ran.ids("skipped"),
        ["feature/symlinks", "feature/dedup", "readlink/on-link-to-file"]
    );
    let declared = "\u{feff}version = 1\r\npromised = [\"Symlinks\", \"dedup\"]\r\n\r\n[absent]\r\nmmap = \"no cache\"\r\n";
    fs::write(fs.0.path("able.toml"), declared).unwrap();
    let ran = fs.posix("no-symlinks", &[&include[..], &["--capabilities", "able.toml"]].concat());
    let ran = ran.fails_with(&["feature/symlinks", "feature/dedup"]);
    assert_snapshot(&ran.checks(&["mmap/"]));
    assert_eq!(ran.ids("skipped"), ["readlink/on-link-to-file", "mmap/file-grows-into-it"]);
}

#[test]
fn a_probe_that_fails_outside_the_selection_does_not_turn_cases_into_skips() {
    let Some(fs) = FaultFs::new() else { return };
    let ran = fs.posix("symlink-errno", &["--include", "readlink/on-*file"]).is("COULD-NOT-RUN");
    assert_eq!(ran.snapshot().ids("could-not-run"), ["readlink/on-link-to-file"]);
    let ran = fs.posix("symlink-errno", &["--random", "50", "--mix", "fsx", "--seed", "1"]);
    assert!(ran.is("FAIL").ids("fail").contains(&"feature/symlinks"));
}

#[test]
fn a_promised_feature_that_cannot_be_tested_is_could_not_run() {
    let Some(fs) = FaultFs::new() else { return };
    let declared = "version = 1\npromised = ['seek-holes']\n[absent]\nsparse = 'dense'\n";
    fs::write(fs.0.path("able.toml"), declared).unwrap();
    fs.posix("", &["--include", "feature/seek-holes,ioctl/*", "--capabilities", "able.toml"])
        .is("COULD-NOT-RUN")
        .snapshot();
}
