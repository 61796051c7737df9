//! It stays inside its scratch space, and leaves nothing behind however it ends.

use std::fs;
use std::process::{Child, Command, Stdio};

use crate::support::*;

#[test]
fn links_in_a_state_never_lead_out_of_scratch_space() {
    let lab = Lab::new();
    fs::create_dir(lab.path("outside")).unwrap();
    fs::write(lab.path("outside/x"), "precious").unwrap();
    let outside = lab.text("outside");
    // In one state `d` is a link to the outside, and in the next a directory with an `x` to write or remove.
    let workload = format!(
        "ln -s {outside} d; ln -s {outside}/x y; rm d y; mkdir d; echo mine > d/x; echo mine > y; {SAFE}"
    );
    let vandal = format!(
        "{CHECK}; rm -rf d \"$BROWNOUT_ACKS\" y; ln -s {outside} d; ln -s {outside}/x \"$BROWNOUT_ACKS\"; ln {outside}/x y || :"
    );
    lab.crash(&["--setup", SETUP, "--check", &vandal, "--max-states", "150"], &workload).is("PASS");
    assert_eq!(
        (lab.read("outside/x").as_str(), fs::read_dir(lab.path("outside")).unwrap().count()),
        ("precious", 1)
    );
}

#[test]
fn clean_up_does_not_cross_a_mount() {
    if !(is_root() && has("unshare")) {
        return;
    }
    let lab = Lab::new();
    fs::create_dir(lab.path("outside")).unwrap();
    fs::write(lab.path("outside/x"), "precious").unwrap();
    let setup = format!("{SETUP}; mkdir m; mount --bind {} m; false", lab.text("outside"));
    let status = lab
        .command("unshare")
        .args(["-m", BROWNOUT, "crash", "--setup", &setup, "--", "true"])
        .output()
        .unwrap()
        .status;
    assert_eq!((status.code(), lab.read("outside/x").as_str()), (Some(2), "precious"));
}

/// Shell text that starts a detached process, notes its id in the lab, and then waits or goes on.
fn daemon(lab: &Lab, then: &str) -> String {
    format!(
        "(setsid sh -c 'trap \"\" HUP TERM INT; echo $$ >> {0}; exec sleep 1000' &); until [ -s {0} ]; do sleep 0.01; done; {then}",
        lab.text("pids")
    )
}

fn survivors(lab: &Lab) -> Vec<String> {
    let is_alive =
        |pid: &&str| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    lab.read("pids").lines().filter(is_alive).map(str::to_owned).collect()
}

#[test]
fn what_a_step_leaves_running_is_ended() {
    let lab = Lab::new();
    lab.crash(&["--setup", &daemon(&lab, SETUP), "--check", &daemon(&lab, CHECK)], SAFE).is("PASS");
    assert_eq!(survivors(&lab), [""; 0]);
    let lab = Lab::new();
    lab.save(&[], &daemon(&lab, SAFE)).is("COULD-NOT-RUN").says("still running");
    assert_eq!(survivors(&lab), [""; 0]);
}

/// Starts a run that gets stuck in `stage`, and signals it there.
fn signalled(lab: &Lab, stage: &str, signal: &str) -> Child {
    let step = |name: &str, normal: &str| {
        if name == stage { daemon(lab, "sleep 1000") } else { normal.to_owned() }
    };
    let check = format!("if [ -e t ]; then {}; fi; {CHECK}", step("check", ":"));
    let mut command = lab.command(BROWNOUT);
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
        .args(["--", "sh", "-c", &step("workload", SAFE)])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the run reaches the stage", || {
        fs::read(lab.path("pids")).is_ok_and(|pids| !pids.is_empty())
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
        let lab = Lab::new();
        lab.judge(signalled(&lab, stage, signal).wait_with_output().unwrap())
            .is("COULD-NOT-RUN")
            .says("interrupted");
        assert_eq!(survivors(&lab), [""; 0], "{stage}");
        lab.run(&["verify", "ev"]).is("PASS");
    }
}

#[test]
fn a_kill_leaves_no_process_and_readable_evidence() {
    for stage in ["setup", "workload", "check"] {
        let lab = Lab::new();
        signalled(&lab, stage, "KILL").wait().unwrap();
        eventually("every process ends", || survivors(&lab).is_empty());
        assert!(lab.read("report.json").contains("run/unfinished"));
        // The next run clears away the scratch space that the killed one could not.
        lab.save(&[], SAFE).is("PASS");
        lab.run(&["verify", "ev"]).is("COULD-NOT-RUN").says("did not finish");
        let report = lab.run(&["report", "ev"]).is("COULD-NOT-RUN").says("has not finished");
        if stage == "check" {
            report.says("the check rejects a damaged result");
            lab.run(&["crash", "--trace", "ev", "--check", CHECK]).is("PASS");
        }
    }
}
