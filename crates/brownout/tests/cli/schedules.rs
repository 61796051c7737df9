//! Tests that races between threads are found: by holding syncs, and by recording more schedules.

use crate::support::*;

/// Runs `races RACE VARIANT`, with `options` for `brownout crash`.
#[track_caller]
fn crash_race(env: &TestEnv, options: &[&str], race: &str, variant: &str) -> RunOutput {
    let program = env.path_string("races");
    env.run(&[&["crash", "-j1"], options, &["--", &program, race, variant]].concat())
}

fn with_races() -> TestEnv {
    let env = TestEnv::new();
    env.compile("races");
    env
}

/// A longer hold than the default, so that a busy machine cannot end it too early.
const HOLD: [&str; 8] =
    ["--setup", SETUP, "--check", CHECK, "--schedules", "1", "--max-hold", "3s"];

#[test]
fn an_acknowledgement_during_a_sync_is_found_and_waiting_fixes_it() {
    let env = with_races();
    crash_race(&env, &HOLD, "fsync", "flawed").snapshot_headlines().says(
        "wait for the fsync of f to return before the acknowledgement (with the sync finished by \
         then, all",
    );
    for race in ["msync", "o_dsync"] {
        crash_race(&env, &HOLD, race, "flawed")
            .fails_with(&["crash/lost-write/f"])
            .says("sync of f is still running");
    }
    for race in ["fsync", "msync", "o_dsync"] {
        crash_race(&env, &HOLD, race, "fixed").is("PASS");
    }
}

#[test]
fn a_rename_during_a_sync_is_found() {
    let env = with_races();
    let options = [&HOLD[..2], &["--check", "grep -qE 'old|new' f"], &HOLD[4..]].concat();
    crash_race(&env, &options, "rename", "flawed")
        .fails_with(&["crash/lost-write/f"])
        .says("wait for the fsync of draft to return before the rename of draft to f");
    crash_race(&env, &options, "rename", "fixed").is("PASS");
}

#[test]
fn a_race_in_a_later_schedule_is_found_again_from_its_evidence() {
    let env = with_races();
    // Under ext4 names persist in order, so only the order of the two calls matters.
    let options = [
        ["--setup", "echo old > f; echo new > spare"],
        ["--check", "grep -qs old f || grep -qs new copy"],
        ["--model", "ext4"],
        ["--max-hold", "1s"],
    ]
    .concat();
    let id = ["crash/gap-after-unlink/f"];
    let keeping = [&options[..], &["--evidence", "kept"]].concat();
    crash_race(&env, &keeping, "order", "flawed").fails_with(&id);
    crash_race(&env, &options, "order", "fixed").is("PASS");

    std::fs::remove_file(env.path("races")).unwrap();
    env.run(&["replay", "kept"]).fails_with(&id);
    env.run(&["crash", "--trace", "kept"]).fails_with(&id);
    env.run(&["crash", "--trace", "kept", "--shard", "1/1", "--evidence", "shard"]);
    env.run(&["merge", "shard"]).fails_with(&id);
}

#[test]
fn a_workload_that_runs_only_once_passes_unless_schedules_were_asked_for() {
    let env = with_races();
    let (marker, races) = (env.path_string("marker"), env.path_string("races"));
    let workload = format!("mv {marker} . && {races} fsync fixed");
    std::fs::write(&marker, "").unwrap();
    env.crash_save(&[], &workload).is("PASS").says("could not be recorded under every schedule");
    std::fs::write(&marker, "").unwrap();
    let ran = env.crash_save(&["--schedules", "2"], &workload).is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ["crash/recording/unrepeatable"]);
}

#[test]
fn a_sequential_script_is_recorded_once() {
    let env = TestEnv::new();
    env.crash_save(&[], &format!("{SAFE_SAVE}; echo run >> {}", env.path_string("runs")));
    assert_eq!(env.read("runs"), "run\n");
}
