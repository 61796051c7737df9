//! Tests that a recovery runs as after a real reboot: with a new boot id, and no volatile state.

use std::fs;

use crate::support::*;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// A recovery that runs `action` if the file `boot` holds the id of another boot.
fn after_reboot(action: &str) -> String {
    format!(r#"[ "$(cat boot)" = "$(cat {BOOT_ID})" ] || {action}"#)
}

fn setup() -> String {
    format!("{SETUP}; cat {BOOT_ID} > boot")
}

#[test]
fn a_store_that_wipes_itself_after_a_reboot_fails_and_replays() {
    let (env, setup) = (TestEnv::new(), setup());
    // The workload fails unless it runs in the set-up's boot.
    let workload = format!("set -e; {}; {SAFE_SAVE}", after_reboot("false"));
    let test = |recover: &str, more: &[&str]| {
        let steps = ["--setup", &setup, "--recover", recover, "--check", CHECK];
        env.crash(&[&steps, more].concat(), &workload)
    };
    let wipes = after_reboot("echo old > f");
    test(&wipes, &["--evidence", "ev"]).is("FAIL").says("pass if the boot id does not change");
    env.run(&["replay", "ev"]).is("FAIL");
    env.run(&["crash", "--trace", "ev"]).is("FAIL");
    env.run(&["crash", "--trace", "ev", "--recover", &after_reboot("rm -f t")]).is("PASS");
}

#[test]
fn a_recovery_that_reads_outside_data_only_after_a_reboot_is_could_not_run() {
    let (env, setup) = (TestEnv::new(), setup());
    let backup = env.path_string("backup");
    let recover = after_reboot(&format!("cp {backup} f"));
    let steps = ["--setup", &setup, "--recover", &recover, "--check", CHECK];
    let ran = env.crash(&steps, &format!("echo new > {backup}; {NO_SYNC}"));
    assert_eq!(ran.ids("could-not-run"), ["crash/control/outside-data"], "{}", ran.text);
}

#[test]
fn each_further_crash_brings_another_boot_id() {
    // The flaw: a recovery that finds the mark of an interrupted one from an earlier boot gives up.
    let recover = format!(
        "[ ! -s boot ] || {}; cat {BOOT_ID} > mark; sync mark; mv mark boot; rm boot",
        after_reboot("exit 1")
    );
    let (env, steps) = (TestEnv::new(), ["--recover", &recover]);
    env.crash_save(&steps, SAFE_SAVE).is("PASS");
    let deeper = ["--depth", "2", "--max-states", "40", "--min-coverage", "0"];
    env.crash_save(&[&steps[..], &deeper].concat(), SAFE_SAVE).is("FAIL").says("crash/recovery/");
}

#[test]
fn the_volatile_state_of_the_workload_and_of_earlier_checks_is_gone() {
    if !has_program("ipcmk") {
        return;
    }
    let env = TestEnv::new();
    let host = tempfile::tempdir_in("/dev/shm").unwrap();
    let (input, stale) = (host.path().join("input"), tempfile::NamedTempFile::new_in("/dev/shm"));
    let stale = stale.unwrap();
    fs::write(&input, "input").unwrap();
    fs::write(&stale, "host").unwrap();
    let (dir, stale_path) = (host.path().display(), stale.path().display());
    let litter = format!("echo mine > {stale_path}; mkdir {dir}.new; ipcmk -M 4096 -Q -S 1 >&2");
    let check = format!(
        "set -e; grep -q input {dir}/input; test ! -e {stale_path}; test ! -e {dir}.setup; \
         [ $(ipcs | grep -c ^0x) = 0 ]; {litter}; {CHECK}"
    );
    let setup = format!("{SETUP}; touch {dir}.setup");
    let workload = format!("set -e; test -e {dir}.setup; {litter}; {SAFE_SAVE}");
    let scratch = host.path().to_str().unwrap();
    env.crash(&["--setup", &setup, "--check", &check, "--scratch", scratch, "-j1"], &workload)
        .is("PASS");
    assert_eq!(fs::read_to_string(&stale).unwrap(), "host");
    assert!(!fs::exists(format!("{dir}.new")).unwrap());
}

#[test]
fn without_namespaces_a_recovery_that_reads_the_boot_id_cannot_be_tested() {
    let (env, setup) = (TestEnv::new(), setup());
    let deny = env.compile("deny");
    let confined = |recover: &str| {
        let steps = ["--setup", &setup, "--recover", recover, "--check", CHECK];
        let mut command = env.command(&deny);
        command.args(["namespaces", BROWNOUT, "crash"]).args(steps);
        env.run_command(command.args(["--", "sh", "-c", SAFE_SAVE]))
    };
    // Only a few crash states make this recovery read the id.
    let rarely = format!("[ ! -e t ] || [ -s t ] || {}", after_reboot(": > f"));
    confined(&rarely).is("COULD-NOT-RUN").says("reads the boot id");
    confined("rm -f t").is("PASS");
}

#[test]
fn a_store_may_expect_its_shared_objects_while_the_boot_id_is_unchanged() {
    let (env, setup) = (TestEnv::new(), setup());
    let test = |create: &str, recover: &str| {
        let steps = ["--setup", &setup, "--recover", recover, "--check", CHECK, "--depth=2"];
        env.crash(&steps, &format!("{create}; {SAFE_SAVE}"))
    };
    // With the old id and no object, this recovery succeeds and leaves bad data.
    let reattach = |exists: &str| {
        format!(r#"[ "$(cat boot)" != "$(cat {BOOT_ID})" ] || {exists} || echo bad > f"#)
    };
    let (create, exists) = (": > /dev/shm/brownout-segment", "[ -e /dev/shm/brownout-segment ]");
    test(create, &reattach(exists)).is("PASS");
    if has_program("ipcmk") {
        test("ipcmk -M 4096 >&2", &reattach("ipcs -m | grep -q ^0x")).is("PASS");
    }
    // A workload with no such object gives the recovery no excuse.
    test(":", &reattach("[ ! -e t ]")).fails_with(&["crash/recovery/after-a-kill"]);
}
