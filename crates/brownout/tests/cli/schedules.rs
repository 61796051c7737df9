//! Tests that races between threads are found: by holding syncs, and by recording more schedules.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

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
fn a_sync_through_libaio_is_held_although_another_thread_collects_it() {
    let env = with_races();
    let options = [&HOLD[..7], &["300ms"]].concat();
    for race in ["aio_getevents", "aio_epoll", "aio_busy"] {
        crash_race(&env, &options, race, "flawed")
            .fails_with(&["crash/lost-write/f"])
            .says("sync of f is still running");
        crash_race(&env, &options, race, "fixed").is("PASS");
    }
}

#[test]
fn a_sync_behind_many_call_sites_is_held_in_a_later_schedule_or_is_reported() {
    let env = with_races();
    let setup = format!("{SETUP}; for n in g h i j k l m n o p q r s t; do : > site-$n; done");
    let options = ["--setup", &setup, "--check", CHECK, "--max-hold", "120ms", "--schedules"];
    let run =
        |count, variant| crash_race(&env, &[&options[..], &[count]].concat(), "late", variant);
    run("1", "fixed")
        .is("PASS")
        .says("held only briefly or not at all")
        .says(": f in races, site-");
    run("2", "flawed").fails_with(&["crash/lost-write/f"]);
    let ran = run("2", "fixed").is("PASS");
    assert!(!ran.text.contains("held only briefly"), "{}", ran.text);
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

/// Short holds and a small budget, for tests of how later recordings are judged.
const QUICK: [&str; 7] = ["-j1", "--max-hold", "10ms", "--max-states", "12", "--min-coverage", "0"];

/// A correct concurrent save. It then runs `action` if its run's number passes the `test`, such as
/// `-eq 2`. That stands for a race whose outcome does not depend on this machine's timing.
fn save_then(env: &TestEnv, test: &str, action: &str) -> String {
    let (runs, races) = (env.path_string("runs"), env.path_string("races"));
    std::fs::write(&runs, "").unwrap();
    format!(
        "echo >> {runs}; {races} fsync fixed; if [ $(wc -l < {runs}) {test} ]; then {action}; fi"
    )
}

#[test]
fn a_rejected_schedule_fails_if_another_recording_is_accepted() {
    let (env, id) = (with_races(), ["crash/schedules/uncrashed"]);
    let refuses = format!("{CHECK}; [ ! -e junk ] || echo refused Junk > \"$BROWNOUT_OUTCOME\"");
    for (evidence, more, action) in [
        ("default", &["--check", CHECK][..], "echo junk > f"),
        ("exact", &["--check", &refuses, "--allow-refusals", "--schedules", "3"], ": > junk"),
    ] {
        let options = [&QUICK[..], &["--setup", SETUP, "--evidence", evidence], more].concat();
        let ran = env.crash(&options, &save_then(&env, "-eq 2", action)).fails_with(&id);
        assert!(ran.note(id[0], "schedule").contains("rerun-1.txt"));
        ran.says("the rejected order").says("the accepted order");
        env.run(&["replay", evidence]).fails_with(&id).says("the rejected order");
    }
    env.run(&["crash", "--trace", "default"]).fails_with(&id).says("data hash");
    env.run(&["replay", "default", "--check", "grep -qxE 'new|junk' f"]).is("PASS");
}

#[test]
fn a_rejected_schedule_is_excused_if_a_repeat_of_the_first_is_rejected() {
    let env = with_races();
    let options = [&QUICK[..], &["--evidence", "kept"]].concat();
    let ran = env.crash_save(&options, &save_then(&env, "-ge 2", "echo junk > f")).is("WARN");
    assert_eq!(ran.ids("skipped"), ["crash/schedules"]);
    let runs = env.read("runs");
    env.run(&[&["crash", "--trace", "kept"], &QUICK[3..]].concat()).is("WARN");
    assert_eq!(env.read("runs"), runs);
}

#[test]
fn a_stored_run_still_requires_the_schedules_that_were_asked_for() {
    let env = with_races();
    let options = [&QUICK[..], &["--schedules", "2", "--evidence", "kept"]].concat();
    env.crash_save(&options, &save_then(&env, "-ge 2", "echo junk > f")).is("COULD-NOT-RUN");
    let ran = env.run(&["crash", "--trace", "kept"]).is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ["crash/schedules"]);
    env.run(&["crash", "--trace", "kept", "--shard", "1/1", "--evidence", "shard"]);
    assert_eq!(env.run(&["merge", "shard"]).ids("could-not-run"), ["crash/schedules"]);
}

#[test]
fn a_workload_that_fails_only_under_later_schedules_does_not_pass() {
    let env = with_races();
    let action = format!("[ $(wc -l < {}) -gt 3 ] || exit 7", env.path_string("runs"));
    let ran = env.crash_save(&QUICK, &save_then(&env, "-ge 2", &action));
    assert_eq!(ran.ids("could-not-run"), ["crash/recording/unrepeatable"]);
    ran.is("COULD-NOT-RUN").says("under schedule 2");
}

#[test]
fn every_schedule_gets_piped_input_and_unread_input_stays_in_the_pipe() {
    let env = with_races();
    let run = |input: OwnedFd, workload: &str| {
        let mut command = env.command(BROWNOUT);
        command.args(["crash", "--setup", SETUP, "--check", CHECK]).args(QUICK);
        env.run_command(command.args(["--", "sh", "-c", workload]).stdin(input))
    };
    let pipe = |text: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(text.as_bytes()).unwrap();
        reader
    };
    let text = "line\n".repeat(1000);
    let (socket, mut peer) = UnixStream::pair().unwrap();
    peer.write_all(text.as_bytes()).unwrap();
    drop(peer);
    let (sizes, races) = (env.path_string("sizes"), env.path_string("races"));
    for input in [OwnedFd::from(pipe(&text)), socket.into()] {
        std::fs::write(&sizes, "").unwrap();
        run(input, &format!("wc -c >> {sizes}; {races} fsync fixed")).is("WARN");
        let sizes = env.read("sizes");
        assert!(sizes.lines().count() >= 4 && sizes.lines().all(|size| size == "5000"), "{sizes}");
    }

    let (mut input, mut left) = (pipe("next test\n"), String::new());
    run(input.try_clone().unwrap().into(), SAFE_SAVE).is("PASS");
    input.read_to_string(&mut left).unwrap();
    assert_eq!(left, "next test\n");
}

#[test]
fn a_workload_that_changes_the_users_files_with_here_is_recorded_once() {
    let env = with_races();
    std::fs::create_dir(env.path("db")).unwrap();
    std::fs::write(env.path("db/f"), "old\n").unwrap();
    let check = format!("cd db; {CHECK}");
    let options = [&QUICK[..], &["--here", "--data", "db", "--check", &check]].concat();
    let workload = "echo run >> ledger; cd db; ../races fsync fixed";
    env.crash(&options, workload).is("WARN").says("recorded only once");
    assert_eq!(env.read("ledger"), "run\n");
    env.crash(&[&options[..], &["--schedules", "2"]].concat(), workload).is("WARN");
    assert_eq!(env.read("ledger"), "run\n".repeat(3));
}

#[test]
fn an_outside_file_that_only_a_later_schedule_writes_is_watched() {
    let env = with_races();
    let spill = env.path_string("spill");
    let check = format!("cat {spill}; {CHECK}");
    let options = ["--setup", SETUP, "--check", &check, "--schedules", "2"];
    let workload = save_then(&env, "-eq 2", &format!("echo new > {spill}"));
    let ran = env.crash(&[&QUICK[..], &options].concat(), &workload);
    assert_eq!(ran.ids("could-not-run"), ["crash/control/outside-data"]);
}

#[test]
fn a_sequential_script_is_recorded_once() {
    let env = TestEnv::new();
    env.crash_save(&[], &format!("{SAFE_SAVE}; echo run >> {}", env.path_string("runs")));
    assert_eq!(env.read("runs"), "run\n");
}
