//! The coverage floor of `fs crash`, `--max-time`, and runs that end early.

use std::fs;
use std::process::Stdio;

use super::lab;
use crate::support::{BROWNOUT, eventually};

#[test]
fn a_budget_below_the_floor_is_spent_and_is_no_pass() {
    let Some(lab) = lab(&[]) else { return };
    for command in ["crash", "errors"] {
        let ran = lab.fs(&format!("{command} ext4 --max-states 3"), &[]).is("COULD-NOT-RUN");
        assert_eq!(ran.ids("could-not-run"), ["coverage/floor"]);
        assert_eq!(ran.says("Raise --max-states to").count("states_checked_count"), 3);
    }
    lab.fs("crash ext4 --max-states 3 --min-coverage 1%", &[]).passes_below_the_floor();
    lab.fs("crash ext4 --max-states 3 --min-coverage 50", &[]).is("COULD-NOT-RUN");
    let ran = lab.fs("crash ext4 --max-time 1ms", &[]).is("COULD-NOT-RUN").says("Raise --max-time");
    assert!(ran.ids("could-not-run").contains(&"coverage/floor"));
    // With no state checked there is nothing to accept.
    lab.fs("crash ext4 --max-time 1ms --min-coverage 0 --jobs 1", &[]).is("COULD-NOT-RUN");
}

#[test]
fn the_suggested_budget_reaches_the_floor() {
    let Some(lab) = lab(&[]) else { return };
    let ran = lab.fs("crash ext4 --seed 1 --max-states 1", &[]).is("COULD-NOT-RUN");
    let advice = ran.text.split_once("Raise --max-states to ").unwrap().1;
    lab.fs("crash ext4 --seed 1 --max-states", &[advice.split_once(',').unwrap().0]).is("PASS");
}

#[test]
fn the_time_limit_is_for_all_repeats_together() {
    let Some(lab) = lab(&[]) else { return };
    let ran = lab.fs("crash ext4 --max-time 1ms --repeat 3", &[]).is("COULD-NOT-RUN");
    assert_eq!(ran.says("2 of 3 runs not tried").count("runs_unjudged_count"), 3);
}

#[test]
fn a_workload_that_never_reaches_the_disk_is_no_pass() {
    let Some(lab) = lab(&[]) else { return };
    fs::write(lab.path("steps"), "write f 0 100").unwrap();
    lab.fs("crash ext4 --workload steps", &[]).is("COULD-NOT-RUN").says("End it with a sync");
}

#[test]
fn no_budget_passes_a_loss_that_needs_the_workloads_second_sync() {
    let Some(lab) = lab(&[]) else { return };
    // Recovery loses `g`, but only until `h` exists.
    lab.mount_then("[ ! -e work/marker ] || [ -e work/h ] || rm -f work/g");
    let steps = "create g\nfsync g\ncreate marker\nfsync marker\ncreate h\nfsync h";
    fs::write(lab.path("steps"), steps).unwrap();
    for states in ["1", "3"] {
        lab.fs("crash own.toml --workload steps --max-states", &[states]).is("COULD-NOT-RUN");
    }
    lab.fs("crash own.toml --workload steps --max-states 12", &[]).is("FAIL").says("g is missing");
}

#[test]
fn a_state_that_cannot_be_judged_is_no_pass() {
    let Some(lab) = lab(&[]) else { return };
    lab.mount_then("[ ! -e work/r14 ] || [ -e work/stray ] || touch work/stray");
    let renames: String = (1..15).map(|to| format!("rename r{} r{to}\n", to - 1)).collect();
    fs::write(lab.path("steps"), format!("rename f r0\n{renames}fsync a/f\nchmod a/f\nfsync a/f"))
        .unwrap();
    let ran = lab.fs("crash own.toml --workload steps --model posix --depth 1 --max-states 8", &[]);
    assert_eq!(ran.is("COULD-NOT-RUN").ids("could-not-run"), ["crash/undecided"]);
}

#[test]
fn a_failure_is_reported_when_time_or_an_interrupt_ends_its_shrinking() {
    let Some(lab) = lab(&[]) else { return };
    // The first state loses `z`. The next mount, which begins the shrinking, is slow.
    lab.mount_then(&format!(
        "if [ -e {0} ]; then touch {1}; sleep 4; elif [ -e work/z ]; then rm work/z; touch {0}; fi",
        lab.text("lost"),
        lab.text("shrinking")
    ));
    fs::write(lab.path("steps"), "mkdir c\nchmod f\ncreate z\nsync").unwrap();
    let line = "fs crash own.toml --workload steps --json report.json";
    let mut command = lab.command(BROWNOUT);
    let child =
        command.args(line.split(' ')).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the shrinking", || lab.path("shrinking").exists());
    assert!(
        lab.command("kill").args(["-INT", &child.id().to_string()]).status().unwrap().success()
    );
    let id = "crash/lost/mkdir-chmod-create-sync";
    lab.judge(child.wait_with_output().unwrap()).finds(&[id]).says("the run ended first");

    fs::remove_file(lab.path("lost")).unwrap();
    let ran = lab.fs("crash own.toml --workload steps --max-time 4s", &[]);
    ran.finds(&[id]).says("--max-time ended first");
}
