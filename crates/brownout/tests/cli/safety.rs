//! Tests that `crash` stays inside its scratch space, and leaves nothing behind however it ends.

use std::fs;
use std::process::{Child, Command, Stdio};

use crate::support::*;

#[test]
fn links_in_a_state_never_lead_out_of_scratch_space() {
    let env = TestEnv::new();
    fs::create_dir(env.path("outside")).unwrap();
    fs::write(env.path("outside/x"), "precious").unwrap();
    let outside = env.path_string("outside");
    // In one state `d` is a symlink to the outside, and in the next it is a directory whose `x`
    // must be written or removed.
    let workload = format!(
        "ln -s {outside} d; ln -s {outside}/x y; rm d y; mkdir d; echo mine > d/x; echo mine > y; {SAFE_SAVE}"
    );
    let destructive_check = format!(
        "{CHECK}; rm -rf d \"$BROWNOUT_ACKS\" y; ln -s {outside} d; ln -s {outside}/x \"$BROWNOUT_ACKS\"; ln {outside}/x y || :"
    );
    env.crash(&["--setup", SETUP, "--check", &destructive_check, "--max-states", "150"], &workload)
        .is("PASS");
    assert_eq!(
        (env.read("outside/x").as_str(), fs::read_dir(env.path("outside")).unwrap().count()),
        ("precious", 1)
    );
}

#[test]
fn clean_up_does_not_cross_a_mount() {
    if !(is_root() && has_program("unshare")) {
        return;
    }
    let env = TestEnv::new();
    fs::create_dir(env.path("outside")).unwrap();
    fs::write(env.path("outside/x"), "precious").unwrap();
    let setup = format!("{SETUP}; mkdir m; mount --bind {} m; false", env.path_string("outside"));
    let status = env
        .command("unshare")
        .args(["-m", BROWNOUT, "crash", "--setup", &setup, "--", "true"])
        .output()
        .unwrap()
        .status;
    assert_eq!((status.code(), env.read("outside/x").as_str()), (Some(2), "precious"));
}

/// Returns a script that starts a daemon, appends its pid to the file `pids`, and then runs `then`.
fn daemon(env: &TestEnv, then: &str) -> String {
    format!(
        "(setsid sh -c 'trap \"\" HUP TERM INT; echo $$ >> {0}; exec sleep 1000' &); until [ -s {0} ]; do sleep 0.01; done; {then}",
        env.path_string("pids")
    )
}

fn survivors(env: &TestEnv) -> Vec<String> {
    let is_alive =
        |pid: &&str| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    env.read("pids").lines().filter(is_alive).map(str::to_owned).collect()
}

#[test]
fn processes_that_a_command_leaves_running_are_killed() {
    let env = TestEnv::new();
    env.crash(&["--setup", &daemon(&env, SETUP), "--check", &daemon(&env, CHECK)], SAFE_SAVE)
        .is("PASS");
    assert_eq!(survivors(&env), [""; 0]);
    let env = TestEnv::new();
    env.crash_save(&[], &daemon(&env, SAFE_SAVE)).is("COULD-NOT-RUN").says("still running");
    assert_eq!(survivors(&env), [""; 0]);
}

/// Starts a run that blocks in `stage`, and sends it `signal` there.
fn start_and_signal(env: &TestEnv, stage: &str, signal: &str) -> Child {
    let step = |name: &str, normal: &str| {
        if name == stage { daemon(env, "sleep 1000") } else { normal.to_owned() }
    };
    let check = format!("if [ -e t ]; then {}; fi; {CHECK}", step("check", ":"));
    let mut command = env.command(BROWNOUT);
    command.args([
        "crash",
        "--json",
        "report.json",
        "--evidence",
        "ev",
        "--timeout",
        "5m",
        "--setup",
        &step("setup", SETUP),
        "--check",
        &check,
    ]);
    let child = command
        .args(["--", "sh", "-c", &step("workload", SAFE_SAVE)])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the run reaches the stage", || {
        fs::read(env.path("pids")).is_ok_and(|pids| !pids.is_empty())
    });
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    child
}

#[test]
fn ctrl_c_leaves_no_process_and_no_scratch_tree() {
    for (stage, signal) in
        [("setup", "INT"), ("workload", "INT"), ("check", "INT"), ("check", "TERM")]
    {
        let env = TestEnv::new();
        env.verify_output(start_and_signal(&env, stage, signal).wait_with_output().unwrap())
            .is("COULD-NOT-RUN")
            .says("interrupted");
        assert_eq!(survivors(&env), [""; 0], "{stage}");
        env.run(&["verify", "ev"]).is("PASS");
    }
}

#[test]
fn a_kill_leaves_no_process_and_readable_evidence() {
    for stage in ["setup", "workload", "check"] {
        let env = TestEnv::new();
        start_and_signal(&env, stage, "KILL").wait().unwrap();
        eventually("every process ends", || survivors(&env).is_empty());
        assert!(env.read("report.json").contains("run/unfinished"));
        // The next run removes the scratch space that the killed run left.
        env.crash_save(&[], SAFE_SAVE).is("PASS");
        env.run(&["verify", "ev"]).is("COULD-NOT-RUN").says("did not finish");
        let report = env.run(&["report", "ev"]).is("COULD-NOT-RUN").says("has not finished");
        if stage == "check" {
            report.says("the check rejects a damaged result");
            env.run(&["crash", "--trace", "ev", "--check", CHECK]).is("PASS");
        }
    }
}
