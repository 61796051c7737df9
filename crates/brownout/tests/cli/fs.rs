//! Tests of `brownout fs` and `crash --on`, which run on loop devices that brownout creates.

mod crash;
mod fixtures;
mod floor;
mod full;
pub(crate) mod fuzz;
mod real;
mod safety;

use std::fs;

use crate::posix::FaultFs;
use crate::snapshot::{assert_snapshot, without_numbers};
use crate::support::{BROWNOUT, RunOutput, TestEnv, has_program, is_root};

/// A test directory, or `None` to skip the test unless it runs as root with `mkfs.ext4` and
/// `programs` installed.
pub(crate) fn root_env(programs: &[&str]) -> Option<TestEnv> {
    (is_root() && ["mkfs.ext4"].iter().chain(programs).all(|program| has_program(program)))
        .then(TestEnv::new)
}

impl TestEnv {
    /// Runs `brownout fs` with the space-separated arguments in `line`, followed by `more`.
    #[track_caller]
    pub(crate) fn fs(&self, line: &str, more: &[&str]) -> RunOutput {
        let mut command = self.command(BROWNOUT);
        self.run_command(
            command.arg("fs").args(line.split(' ')).args(more).args(["--json", "report.json"]),
        )
    }

    /// Runs `brownout fs run` on `own.toml`, with the shell `script` as the program.
    #[track_caller]
    fn fs_run(&self, script: &str) -> RunOutput {
        let line = "fs run own.toml --size 256M --json report.json -- sh -c";
        self.run_command(self.command(BROWNOUT).args(line.split(' ')).arg(script))
    }

    /// Writes `own.toml`: the built-in description `name`, with the TOML lines in `keys` overriding
    /// its own.
    pub(crate) fn write_description(&self, name: &str, keys: &str) {
        let text = self.command(BROWNOUT).args(["fs", "describe", name]).output().unwrap().stdout;
        let is_replaced =
            |line: &str| keys.lines().any(|key| key.split(' ').next() == line.split(' ').next());
        let text = String::from_utf8(text).unwrap();
        let kept: Vec<&str> = text.lines().filter(|line| !is_replaced(line)).collect();
        fs::write(self.path("own.toml"), format!("{keys}\n{}", kept.join("\n"))).unwrap();
    }

    /// Writes `own.toml`: an ext4 description that runs `script` in the volume after each mount.
    fn run_after_mount(&self, script: &str) {
        let mount = r#"mount -t ext4 -o "$BROWNOUT_OPTIONS" "$BROWNOUT_DEVICE" "$BROWNOUT_DIR""#;
        self.write_description(
            "ext4",
            &format!(r#"mount = '{mount} && cd "$BROWNOUT_DIR" && {{ {script}; }}'"#),
        );
    }
}

impl FaultFs {
    /// Writes `own.toml`: a description of faultfs on top of ext4, with `fault` planted.
    fn write_description(&self, fault: &str) {
        let mount = format!(
            r#"under=$BROWNOUT_DIR.under; mkdir -p "$under" && mount -t ext4 -o "$BROWNOUT_OPTIONS" "$BROWNOUT_DEVICE" "$under" && {{ (./faultfs "$under" "$BROWNOUT_DIR" {fault}; umount "$under") & }}"#
        );
        self.0.write_description(
            "ext4",
            &format!(
                "mount = '{mount}'\nmodel = 'posix'\nlacks = ['syncfs', 'freeze', 'direct-io']"
            ),
        );
    }
}

impl RunOutput {
    /// Asserts that the only warning is for ending below the coverage floor, as `--min-coverage`
    /// allows.
    #[track_caller]
    pub(crate) fn passes_below_the_floor(self) -> Self {
        assert_eq!(self.ids("warn"), ["coverage/floor"], "{}", self.text);
        self.is("WARN")
    }
}

#[test]
fn tree_passes_with_generated_files_and_with_a_copied_directory() {
    let Some(env) = root_env(&["mkfs.btrfs", "mksquashfs", "mkfs.erofs"]) else { return };
    let ran = env.fs("tree btrfs --files 1500", &[]).is("PASS");
    assert!(ran.count("files_count") == 1500 && ran.ids("pass").contains(&"tree/snapshot"));
    let made =
        "mkdir -p t/d && seq 9999 > t/a && ln t/a t/d/b && ln -s ../a t/d/c && chmod 751 t/a";
    assert!(env.command("sh").args(["-c", made]).status().unwrap().success());
    let ran = env.fs("tree ext4 --from t", &[]).is("PASS");
    assert_snapshot(&ran.checks(&["tree/"]));
    fs::create_dir(env.path("empty")).unwrap();
    env.fs("tree ext4 --from empty", &[]).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn a_tree_that_loses_a_name_a_files_contents_or_a_mode_fails() {
    let Some(faultfs) = FaultFs::new() else { return };
    let env = &faultfs.0;
    // Plant a fault: the checker deletes one file once the tree exists.
    env.write_description("ext4", r#"check = 'debugfs -R "ls work/0" "$BROWNOUT_DEVICE" | grep -q 49 && debugfs -w -R "rm work/0/7" "$BROWNOUT_DEVICE"; e2fsck -fn "$BROWNOUT_DEVICE"'"#);
    let lost_name = env.fs("tree own.toml --files 50", &[]).fails_with(&["tree/count"]);
    // One file of many loses its contents when the volume is mounted again.
    env.run_after_mount("[ ! -e work/1/1021 ] || : > work/1/1021");
    let lost_data = env.fs("tree own.toml --files 1100", &[]).fails_with(&["tree/spot-check"]);
    assert_snapshot(&[lost_name.problems(), lost_data.problems()].join("\n"));
    faultfs.write_description("forgets-modes");
    fs::create_dir(env.path("t")).unwrap();
    env.script("t/program", "true");
    env.fs("tree own.toml --from t", &[])
        .fails_with(&["tree/copy/comparison"])
        .says("not mode 100755");
}

#[test]
fn a_round_trip_passes_between_two_drivers_and_through_subvolumes_and_devices() {
    let Some(env) = root_env(&["fuse2fs", "mkfs.btrfs"]) else { return };
    let drivers = env.fs("roundtrip ext4", &[]).is("PASS");
    let features = env.fs("roundtrip btrfs", &[]).is("PASS");
    let checks = [drivers, features].map(|ran| ran.checks(&["roundtrip/"]));
    assert_snapshot(&without_numbers(&checks.join("\n")));
}

#[test]
fn a_snapshot_that_aliases_its_origin_fails() {
    let Some(env) = root_env(&["mkfs.btrfs"]) else { return };
    env.write_description("btrfs", "name = 'aliased'");
    let text = env
        .read("own.toml")
        .replace("$BROWNOUT_ORIGIN/$BROWNOUT_NAME", "${BROWNOUT_ORIGIN:-$BROWNOUT_NAME}");
    fs::write(env.path("own.toml"), text.split("[devices]").next().unwrap()).unwrap();
    env.fs("roundtrip own.toml", &[]).fails_with(&["roundtrip/snapshot/separation"]);
}

#[test]
fn peer_commands_are_verified_against_the_written_files() {
    let Some(env) = root_env(&[]) else { return };
    let peer = |work: &str| {
        format!(r#"mount -o loop "$BROWNOUT_IMAGE" peer && (cd peer && {work}); umount peer"#)
    };
    let (list, add) = ("find . -type f -exec md5sum {} +", "seq 5000 > new && md5sum new");
    let run = |read: &str, write: &str| {
        env.fs("roundtrip ext4", &["--peer-read", &peer(read), "--peer-write", &peer(write)])
    };
    fs::create_dir(env.path("peer")).unwrap();
    let passed = run(list, add).is("PASS").checks(&["roundtrip/"]);
    let unlisted = run(&format!("{list} | grep -v /mixed"), add).is("FAIL");
    assert_snapshot(&[passed, unlisted.problems()].join("\n"));
    run(list, &format!("{add} && echo x >> there/text/60"))
        .is("FAIL")
        .says("there/text/60: its MD5");
    env.fs("roundtrip ext4 --peer-read false", &[]).is("COULD-NOT-RUN").snapshot();
}
