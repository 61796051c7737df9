//! Guests, under emulation, on the Debian kernel package that `BROWNOUT_TEST_KERNEL` names.

mod commands;
mod planted;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use crate::support::{BROWNOUT, Lab, Ran, available, eventually, has, is_root};

/// A lab in which `kernel.deb` is the package. The labs share what is unpacked of it.
fn lab() -> Option<Lab> {
    cfg!(target_arch = "x86_64").then_some(())?;
    let kernel = std::env::var_os("BROWNOUT_TEST_KERNEL");
    let wanted = "a Debian kernel package in BROWNOUT_TEST_KERNEL";
    (available(kernel.is_some(), wanted) && has("qemu-system-x86_64")).then_some(())?;
    let (lab, shared) = (Lab::new(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    fs::create_dir_all(&shared)
        .and_then(|()| fs::create_dir_all(lab.path("cache/brownout")))
        .unwrap();
    std::os::unix::fs::symlink(shared, lab.path("cache/brownout/kernels")).unwrap();
    std::os::unix::fs::symlink(fs::canonicalize(kernel?).unwrap(), lab.path("kernel.deb")).unwrap();
    Some(lab)
}

const GUEST: [&str; 6] = ["--kernel", "kernel.deb", "--accel", "tcg", "--memory", "768M"];

impl Lab {
    /// brownout with the words of `line`, in a guest, and then `more`.
    #[track_caller]
    fn guest(&self, line: &str, more: &[&str]) -> Ran {
        self.finish(
            self.command(BROWNOUT)
                .args(line.split(' '))
                .args(GUEST)
                .args(["--json", "report.json"])
                .args(more),
        )
    }

    /// Starts a run that waits in its guest, and returns it and the directory of its QEMU in /proc.
    fn waiting(&self, options: &[&str]) -> (Child, PathBuf) {
        let mut command = self.command(BROWNOUT);
        command.args(["fs", "run", "ext4"]).args(GUEST).args(options).args(["--", "sleep", "1000"]);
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
fn other_processors_refuse_a_guest() {
    for line in ["fs boot ext4", "fs crash ext4", "fs fuzz ext4", "posix --on ext4"] {
        Lab::new().guest(line, &[]).is("COULD-NOT-RUN").says("needs an x86-64 machine");
    }
}

#[test]
fn what_cannot_boot_could_not_run_and_names_the_cause() {
    let Some(lab) = lab() else { return };
    let refused = |more: &[&str], words: &str| {
        drop(lab.guest("fs boot ext4", more).is("COULD-NOT-RUN").says(words))
    };
    refused(&["--module", "nonesuch"], "has no module \"nonesuch\"");
    fs::write(lab.path("text.ko"), "text").unwrap();
    refused(&["--module", "text.ko"], "is no kernel module");
    refused(&["--require-detector", "hung-task,kasan"], "names kasan");
    refused(&["--with", "absent"], "absent");
    refused(&["--kernel-args", "rdinit=/absent"], "Unable to mount root fs");
    lab.fs("boot ext4 --kernel text.ko", &[]).is("COULD-NOT-RUN").says("is no x86-64 kernel");
    lab.guest("fs boot fuse2fs", &[]).is("COULD-NOT-RUN").says("cannot be a root");
    lab.guest("fs matrix ext4 --cells torn", &[]).is("COULD-NOT-RUN").says("nothing to test");
    lab.guest("posix .", &[]).is("COULD-NOT-RUN").says("--on or --mount");
    lab.guest("soak disk.img -d -r 0,1K", &[]).is("COULD-NOT-RUN").says("a device of the guest's");
    if is_root() {
        let hidden = r#"mount --bind /dev/null "$(command -v qemu-system-x86_64)" && exec "$@""#;
        let mut command = lab.command("unshare");
        command.args(["-m", "sh", "-c", hidden, "sh", BROWNOUT, "fs", "boot", "ext4"]).args(GUEST);
        lab.finish(&mut command).is("COULD-NOT-RUN").says("Install qemu-system-x86");
    }
}

#[test]
fn qemu_does_not_outlive_a_brownout_that_is_killed() {
    let Some(lab) = lab() else { return };
    let (mut child, qemu) = lab.waiting(&[]);
    child.kill().and_then(|()| child.wait()).unwrap();
    eventually("QEMU ends", || {
        fs::read_to_string(qemu.join("status")).map_or(true, |status| status.contains("zombie"))
    });
}

#[test]
fn a_qemu_that_is_killed_is_no_finding() {
    let Some(lab) = lab() else { return };
    let (child, qemu) = lab.waiting(&[]);
    assert!(
        lab.command("sh")
            .args(["-c", "kill -9 $0"])
            .arg(qemu.file_name().unwrap())
            .status()
            .unwrap()
            .success()
    );
    lab.judge(child.wait_with_output().unwrap())
        .is("COULD-NOT-RUN")
        .says("QEMU was killed by SIGKILL");
}
