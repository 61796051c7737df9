//! Tests `posix --on`, with a filesystem description whose mount command plants a fault.

use std::fs;

use super::env;
use crate::support::{RunOutput, TestEnv, has_program, is_root};

/// Runs a few cases on ext4. The shell command `fault` runs in the volume after each mount.
#[track_caller]
fn run(env: &TestEnv, fault: &str, options: &[&str]) -> RunOutput {
    let description = format!(
        r#"version = 1
name = "planted"
mkfs = 'mkfs.ext4 -q -F "$BROWNOUT_DEVICE"'
mount = 'mount -t ext4 "$BROWNOUT_DEVICE" "$BROWNOUT_DIR" && cd "$BROWNOUT_DIR" && {fault}'
"#
    );
    fs::write(env.path("fs.toml"), description).unwrap();
    env.run(&[&["posix", "--on", "fs.toml", "--include", "append/*"], options].concat())
}

#[test]
fn files_must_survive_a_remount_of_the_volume() {
    if !(is_root() && has_program("mkfs.ext4")) {
        return;
    }
    let env = env();
    assert!(run(&env, "true", &[]).is("PASS").count("cases_rechecked_count") > 0);
    run(&env, "find . -xdev -type f -delete", &[]).is("FAIL").says("and a remount");
    run(&env, "mkdir once", &[]).fails_with(&["mount/remount"]);
}

#[test]
fn a_resumed_run_repeats_every_case_on_its_new_volume() {
    if !(is_root() && has_program("mkfs.ext4")) {
        return;
    }
    let env = env();
    // Both runs need the same description, so the file `loses` decides whether the volume loses
    // files.
    let fault = format!("[ ! -e {} ] || find . -xdev -type f -delete", env.path_string("loses"));
    let options = ["--evidence", "e", "--resume"];
    run(&env, &fault, &options).is("PASS");
    fs::remove_file(env.path("e/manifest.json")).unwrap();
    fs::write(env.path("loses"), "").unwrap();
    run(&env, &fault, &options).is("FAIL").says("repeated: every case");
}
