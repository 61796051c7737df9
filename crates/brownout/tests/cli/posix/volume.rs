//! `posix --on`, with a description whose mount command plants a fault.

use std::fs;

use super::lab;
use crate::support::{Lab, Ran, has, is_root};

/// Runs a few cases on ext4, with `fault` run in the volume after each mount.
#[track_caller]
fn run(lab: &Lab, fault: &str, options: &[&str]) -> Ran {
    let description = format!(
        r#"version = 1
name = "planted"
mkfs = 'mkfs.ext4 -q -F "$BROWNOUT_DEVICE"'
mount = 'mount -t ext4 "$BROWNOUT_DEVICE" "$BROWNOUT_DIR" && cd "$BROWNOUT_DIR" && {fault}'
"#
    );
    fs::write(lab.path("fs.toml"), description).unwrap();
    lab.run(&[&["posix", "--on", "fs.toml", "--include", "append/*"], options].concat())
}

#[test]
fn files_must_survive_a_remount_of_the_volume() {
    if !(is_root() && has("mkfs.ext4")) {
        return;
    }
    let lab = lab();
    assert!(run(&lab, "true", &[]).is("PASS").count("cases_rechecked_count") > 0);
    run(&lab, "find . -xdev -type f -delete", &[]).is("FAIL").says("and a remount");
    run(&lab, "mkdir once", &[]).finds(&["mount/remount"]);
}

#[test]
fn a_resumed_run_repeats_every_case_on_its_new_volume() {
    if !(is_root() && has("mkfs.ext4")) {
        return;
    }
    let lab = lab();
    // Each run has the same description, and the file decides whether its volume loses files.
    let fault = format!("[ ! -e {} ] || find . -xdev -type f -delete", lab.text("loses"));
    let options = ["--evidence", "e", "--resume"];
    run(&lab, &fault, &options).is("PASS");
    fs::remove_file(lab.path("e/manifest.json")).unwrap();
    fs::write(lab.path("loses"), "").unwrap();
    run(&lab, &fault, &options).is("FAIL").says("repeated: every case");
}
