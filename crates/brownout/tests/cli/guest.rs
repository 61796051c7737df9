//! Tests of `--kernel`, under emulation, with the Debian kernel package in `BROWNOUT_TEST_KERNEL`.

mod commands;
mod planted;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use crate::snapshot::assert_snapshot;
use crate::support::{
    BROWNOUT, RunOutput, TestEnv, eventually, has_program, is_available, is_root,
};

/// A test directory in which `kernel.deb` is the kernel package. All tests share one unpacked copy.
fn guest_env() -> Option<TestEnv> {
    let kernel = std::env::var_os("BROWNOUT_TEST_KERNEL");
    let wanted = "a Debian kernel package in BROWNOUT_TEST_KERNEL";
    if cfg!(not(target_arch = "x86_64"))
        || !is_available(kernel.is_some(), wanted)
        || !has_program("qemu-system-x86_64")
    {
        return None;
    }
    let env = TestEnv::new();
    let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels");
    fs::create_dir_all(&shared)
        .and_then(|()| fs::create_dir_all(env.path("cache/brownout")))
        .unwrap();
    std::os::unix::fs::symlink(shared, env.path("cache/brownout/kernels")).unwrap();
    std::os::unix::fs::symlink(fs::canonicalize(kernel?).unwrap(), env.path("kernel.deb")).unwrap();
    Some(env)
}

const GUEST_ARGS: [&str; 6] = ["--kernel", "kernel.deb", "--accel", "tcg", "--memory", "768M"];

impl TestEnv {
    /// Runs brownout in a guest, with the words of `line` followed by `more` as arguments.
    #[track_caller]
    fn run_in_guest(&self, line: &str, more: &[&str]) -> RunOutput {
        self.run_command(
            self.command(BROWNOUT)
                .args(line.split(' '))
                .args(GUEST_ARGS)
                .args(["--json", "report.json"])
                .args(more),
        )
    }

    /// Starts a run that sleeps in its guest. Returns the process and the `/proc` directory of its
    /// QEMU.
    fn spawn_sleeping_guest(&self) -> (Child, PathBuf) {
        let mut command = self.command(BROWNOUT);
        command.args(["fs", "run", "ext4"]).args(GUEST_ARGS).args(["--", "sleep", "1000"]);
        let (child, mut qemu) = (command.stdout(Stdio::piped()).spawn().unwrap(), None);
        eventually("QEMU starts", || {
            let children =
                fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).unwrap();
            let mut dirs = children.split_whitespace().map(|id| Path::new("/proc").join(id));
            qemu = dirs.find(|dir| {
                fs::read_to_string(dir.join("comm")).is_ok_and(|name| name.starts_with("qemu"))
            });
            qemu.is_some()
        });
        (child, qemu.unwrap())
    }
}

#[test]
#[cfg(not(target_arch = "x86_64"))]
fn guests_are_refused_on_other_architectures() {
    for line in ["fs boot ext4", "fs crash ext4", "fs fuzz ext4", "posix --on ext4"] {
        TestEnv::new().run_in_guest(line, &[]).is("COULD-NOT-RUN").says("needs an x86-64 machine");
    }
}

#[test]
fn a_guest_that_cannot_boot_is_could_not_run_with_the_cause() {
    let Some(env) = guest_env() else { return };
    fs::write(env.path("text.ko"), "text").unwrap();
    let mut messages = Vec::new();
    for line in [
        "fs boot ext4 --module nonesuch",
        "fs boot ext4 --module text.ko",
        "fs boot ext4 --require-detector hung-task,kasan",
        "fs boot ext4 --with absent",
        "fs boot fuse2fs",
        "fs matrix ext4 --cells torn",
        "posix .",
        "soak disk.img -d -r 0,1K",
    ] {
        let run = env.run_in_guest(line, &[]).is("COULD-NOT-RUN");
        let message = if run.json.is_null() { run.text.clone() } else { run.problems() };
        messages.push(format!("$ {line}\n{}", message.trim_end()));
    }
    messages.push(env.fs("boot ext4 --kernel text.ko", &[]).is("COULD-NOT-RUN").problems());
    let release = regex::Regex::new(r"Linux \d\S+").unwrap();
    assert_snapshot(&release.replace_all(&messages.join("\n"), "Linux [release]"));
    env.run_in_guest("fs boot ext4 --kernel-args rdinit=/absent", &[])
        .is("COULD-NOT-RUN")
        .says("Unable to mount root fs");
    if is_root() {
        let hidden = r#"mount --bind /dev/null "$(command -v qemu-system-x86_64)" && exec "$@""#;
        let mut command = env.command("unshare");
        command
            .args(["-m", "sh", "-c", hidden, "sh", BROWNOUT, "fs", "boot", "ext4"])
            .args(GUEST_ARGS);
        env.run_command(&mut command).is("COULD-NOT-RUN").says("Install qemu-system-x86");
    }
}

#[test]
fn qemu_does_not_outlive_a_brownout_that_is_killed() {
    let Some(env) = guest_env() else { return };
    let (mut child, qemu) = env.spawn_sleeping_guest();
    child.kill().and_then(|()| child.wait()).unwrap();
    eventually("QEMU ends", || {
        fs::read_to_string(qemu.join("status")).map_or(true, |status| status.contains("zombie"))
    });
}

#[test]
fn a_killed_qemu_is_could_not_run_and_not_a_finding() {
    let Some(env) = guest_env() else { return };
    let (child, qemu) = env.spawn_sleeping_guest();
    let mut kill = env.command("sh");
    kill.args(["-c", "kill -9 $0"]).arg(qemu.file_name().unwrap());
    assert!(kill.status().unwrap().success());
    env.verify_output(child.wait_with_output().unwrap())
        .is("COULD-NOT-RUN")
        .says("QEMU was killed by SIGKILL");
}
