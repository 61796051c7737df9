//! Tests of the coverage floor of `fs crash`, of `--max-time`, and of runs that end early.

use std::fs;
use std::process::Stdio;

use super::root_env;
use crate::snapshot::{assert_snapshot, without_numbers};
use crate::support::{BROWNOUT, eventually};

#[test]
fn a_budget_below_the_floor_is_spent_and_gives_could_not_run() {
    let Some(env) = root_env(&[]) else { return };
    for command in ["crash", "errors"] {
        let ran = env.fs(&format!("{command} ext4 --max-states 3"), &[]).is("COULD-NOT-RUN");
        assert_eq!(ran.ids("could-not-run"), ["coverage/floor"]);
        assert_eq!(ran.count("states_checked_count"), 3);
        assert_snapshot(&without_numbers(&ran.problems()));
    }
    env.fs("errors ext4 --max-states 3 --min-coverage 1%", &[]).passes_below_the_floor();
    env.fs("crash ext4 --max-states 3 --min-coverage 50", &[]).is("COULD-NOT-RUN");
    let ran = env.fs("crash ext4 --max-time 1ms", &[]).is("COULD-NOT-RUN").says("Raise --max-time");
    assert!(ran.ids("could-not-run").contains(&"coverage/floor"));
    // A run that checked no state cannot pass, even with `--min-coverage 0`.
    env.fs("crash ext4 --max-time 1ms --min-coverage 0 --jobs 1", &[]).is("COULD-NOT-RUN");
}

#[test]
fn the_suggested_budget_reaches_the_floor() {
    let Some(env) = root_env(&[]) else { return };
    let ran = env.fs("crash ext4 --seed 1 --max-states 1", &[]).is("COULD-NOT-RUN");
    let advice = ran.text.split_once("Raise --max-states to ").unwrap().1;
    let budget = advice.split_once(',').unwrap().0;
    let ran = env.fs("crash ext4 --seed 1 --jobs 3 --max-states", &[budget]).is("PASS");
    assert!(ran.ids("pass").contains(&"coverage/floor"));
}

#[test]
fn the_time_limit_is_for_all_repeats_together() {
    let Some(env) = root_env(&[]) else { return };
    let ran = env.fs("crash ext4 --max-time 1ms --repeat 3", &[]).is("COULD-NOT-RUN");
    assert_eq!(ran.says("2 of 3 runs not tried").count("runs_unjudged_count"), 3);
}

#[test]
fn a_workload_that_never_reaches_the_disk_could_not_run() {
    let Some(env) = root_env(&[]) else { return };
    fs::write(env.path("steps"), "write f 0 100").unwrap();
    env.fs("crash ext4 --workload steps", &[]).is("COULD-NOT-RUN").snapshot();
}

#[test]
fn a_small_budget_never_passes_a_loss_after_the_second_sync() {
    let Some(env) = root_env(&[]) else { return };
    // Recovery loses `g`, but only until `h` exists.
    env.run_after_mount("[ ! -e work/marker ] || [ -e work/h ] || rm -f work/g");
    let steps = "create g\nfsync g\ncreate marker\nfsync marker\ncreate h\nfsync h";
    fs::write(env.path("steps"), steps).unwrap();
    for states in ["1", "3"] {
        env.fs("crash own.toml --workload steps --max-states", &[states]).is("COULD-NOT-RUN");
    }
    env.fs("crash own.toml --workload steps --max-states 12", &[]).is("FAIL").says("g is missing");
}

#[test]
fn an_undecided_state_gives_could_not_run() {
    let Some(env) = root_env(&[]) else { return };
    env.run_after_mount("[ ! -e work/r14 ] || [ -e work/stray ] || touch work/stray");
    let renames: String = (1..15).map(|to| format!("rename r{} r{to}\n", to - 1)).collect();
    fs::write(env.path("steps"), format!("rename f r0\n{renames}fsync a/f\nchmod a/f\nfsync a/f"))
        .unwrap();
    let ran = env.fs("crash own.toml --workload steps --model posix --depth 1 --max-states 8", &[]);
    assert_eq!(ran.is("COULD-NOT-RUN").ids("could-not-run"), ["crash/undecided"]);
}

#[test]
fn a_failure_is_reported_when_time_or_an_interrupt_ends_its_shrinking() {
    let Some(env) = root_env(&[]) else { return };
    // The first state loses `z`. The next mount, which begins the shrinking, is slow.
    env.run_after_mount(&format!(
        "if [ -e {0} ]; then touch {1}; sleep 10; elif [ -e work/z ]; then rm work/z; touch {0}; fi",
        env.path_string("lost"),
        env.path_string("shrinking")
    ));
    fs::write(env.path("steps"), "mkdir c\nchmod f\ncreate z\nsync").unwrap();
    let line = "fs crash own.toml --workload steps --json report.json";
    let mut command = env.command(BROWNOUT);
    let child =
        command.args(line.split(' ')).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the shrinking", || env.path("shrinking").exists());
    assert!(
        env.command("kill").args(["-INT", &child.id().to_string()]).status().unwrap().success()
    );
    let id = "crash/lost/mkdir-chmod-create-sync";
    env.verify_output(child.wait_with_output().unwrap())
        .fails_with(&[id])
        .says("the run ended first");

    fs::remove_file(env.path("lost")).unwrap();
    let ran = env.fs("crash own.toml --workload steps --max-time 10s", &[]);
    ran.fails_with(&[id]).says("--max-time ran out first");
}
