//! Every way to write, name, resize or sync a file, and the operations that the recorder must log.

mod stores;
mod verdicts;

use std::process::Command;

use crate::snapshot::{assert_snapshot, without_numbers};
use crate::support::*;

/// Records `workload`, and returns its operations without their numbers and origins.
#[track_caller]
fn operations(env: &TestEnv, workload: &[&str]) -> Vec<String> {
    let _ = std::fs::remove_dir_all(env.path("ev"));
    let ran = env.run(
        &[
            &["crash", "--setup", "echo old > old", "--max-states", "2", "--evidence", "ev", "--"],
            workload,
        ]
        .concat(),
    );
    assert!(ran.ids("pass").contains(&"crash/recording"), "{}", ran.text);
    let words = |line: &str| {
        line.split("  ")
            .map(str::trim)
            .filter(|part| !part.is_empty())
            .skip(1)
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    };
    env.read("ev/trace.txt").lines().map(words).collect()
}

#[track_caller]
fn record_scenario(name: &str) -> Vec<String> {
    let env = TestEnv::new();
    operations(&env, &[&env.compile("calls"), name])
}

#[track_caller]
fn assert_records(name: &str, expected: &str) {
    assert_eq!(record_scenario(name).join("; "), expected);
}

#[test]
fn writes_of_every_kind_land_at_their_offsets() {
    assert_records(
        "writes",
        "create f; write f [0..5]; write f [9..10]; write f [5..9]; write f [20..24]; write f [9..11]; write f [24..26]; \
         O_SYNC f [24..26]; write f [26..27]; write f [0..1]; O_SYNC f [0..1]",
    );
}

#[test]
fn offsets_are_shared_across_dup_fork_and_exec_and_descriptor_1_can_be_a_file() {
    assert_records("shared_offsets", "create f; write f [0..2]; write f [2..5]; write f [5..6]");
}

#[test]
fn copies_made_in_the_kernel_are_read_back() {
    assert_records(
        "copies",
        "create f; sendfile f [0..3]; copy f [100..104]; create g; splice f [3..8]",
    );
}

#[test]
fn size_changes_and_holes_are_recorded() {
    assert_records(
        "sizes",
        "truncate old to 5000 bytes; truncate old to 3 bytes; fallocate old to 8192 bytes; fallocate old [1..2]; truncate old to 0 bytes",
    );
    assert!(record_scenario("fallocate_modes").len() >= 5);
}

#[test]
fn every_kind_of_name_change_is_recorded() {
    assert_records(
        "names",
        "mkdir d; rename d -> e; create e/a; link b; symlink dangling -> e/c; create e/c; rename e/c <-> old; mknod fifo; bind socket; unlink b",
    );
}

#[test]
fn unnamed_files_and_reused_inode_numbers_are_recorded() {
    assert_records(
        "unnamed",
        "create (unnamed file); write (unnamed file) [0..3]; link f; unlink old; write old [0..1]; create g; write g [0..2]",
    );
}

#[test]
fn attribute_changes_are_recorded() {
    assert!(
        record_scenario("attributes")
            .join("; ")
            .starts_with("chmod old 0600; chmod old 0640; utime old")
    );
}

#[test]
fn only_syncs_that_succeed_on_this_filesystem_count() {
    assert_records(
        "syncs",
        "create f; fsync f; fdatasync .; sync_file_range f (makes nothing durable); syncfs (everything)",
    );
}

#[test]
fn stores_through_a_shared_mapping_are_ordered_with_syncs_and_acknowledgements() {
    let [third, fourth, end] = [2, 3, 4].map(|pages| pages * brownout_sys::page_bytes());
    let store = |at: u64| format!("store f [{at}..{}]", at + 1);
    let [first, second, last] = [fourth + 4, third, third + 600].map(store);
    assert_records(
        "mappings",
        &format!(
            "create f; truncate f to {end} bytes; {first}; msync f [{fourth}..{end}]; {second}; stdout \"stored\"; {last}"
        ),
    );
}

#[test]
fn a_sync_covers_an_asynchronous_write_only_once_it_was_collected() {
    let env = TestEnv::new();
    let calls = env.compile("calls");
    let run = |name| {
        env.run(&[
            "crash",
            "--setup",
            "echo old > old",
            "--check",
            &CHECK.replace("cat f", "cat old"),
            "--",
            &calls,
            name,
        ])
    };
    run("aio_waits").is("PASS");
    run("aio_races").fails_with(&["crash/lost-write/old"]);
    run("aio_batch").fails_with(&["crash/lost-write/old"]);
}

#[test]
fn racing_threads_are_recorded_in_the_order_that_they_took_effect() {
    assert_eq!(record_scenario("threads").len(), 1 + 6 * 50 * 3);
}

#[test]
fn calls_interrupted_by_an_exit_or_an_exec_are_not_missed() {
    let env = TestEnv::new();
    let calls = env.compile("calls");
    for _ in 0..5 {
        operations(&env, &[&calls, "exit_during_calls"]);
        assert_eq!(
            operations(&env, &[&calls, "thread_executes"]).last().unwrap(),
            "write g [0..6]"
        );
    }
}

#[test]
fn a_call_that_an_exit_interrupts_has_done_nothing() {
    assert_records("exit_during_splice", "create f; write f [0..10]");
}

#[test]
fn a_stopped_process_stays_stopped() {
    assert_records("stop_and_continue", "create first; create second");
}

#[test]
fn a_blocked_open_of_a_fifo_does_not_block_other_processes() {
    let all = operations(
        &TestEnv::new(),
        &["sh", "-c", "mkfifo p; echo hi > p & sleep 0.1; cat p > got; wait"],
    );
    assert_eq!(all, ["mknod p", "create got", "write got [0..3]"]);
}

#[test]
fn a_file_that_is_moved_in_is_as_durable_as_it_was_outside() {
    let env = TestEnv::new();
    let workload = |sync: &str| {
        format!("t={}; echo new > $t; {sync} mv $t f; sync .; echo saved", env.path_string("draft"))
    };
    env.crash_save(&[], &workload("")).fails_with(&["crash/lost-write/f"]);
    env.crash_save(&[], &workload("sync $t;")).is("PASS");
    // Moving in a durable file is not a sync: on ext4 it must not make the rename durable too.
    env.crash_save(&["--model", "ext4"], &workload("sync $t;").replace("sync .;", ""))
        .fails_with(&["crash/lost-rename/f"]);
}

#[test]
fn a_directory_that_is_moved_out_and_back_is_still_recorded() {
    let env = TestEnv::new();
    let away = env.path_string("away");
    let all = operations(
        &env,
        &[
            "sh",
            "-c",
            &format!(
                "mkdir d; echo 1 > d/a; mv d {away}; echo 22 >> {away}/a; mv {away} e; echo 3 >> e/a"
            ),
        ],
    );
    assert_eq!(all.last().unwrap(), "write e/a [5..7]");
}

#[test]
fn a_change_that_the_recorder_did_not_see_fails_verification_and_names_the_file() {
    let mut reports = Vec::new();
    for modification in ["echo x > stranger", "rm f", "echo oLd > f", "chmod 711 f"] {
        let env = TestEnv::new();
        let (there, done) = (env.path_string("there"), env.path_string("done"));
        let wait = |file: &str| {
            format!("for _ in $(seq 3000); do [ -s {file} ] && break; sleep 0.02; done")
        };
        let script =
            format!("{}; cd \"$(cat {there})\" && {modification}; echo > {done}", wait(&there));
        let mut outsider = Command::new("sh").args(["-c", &script]).spawn().unwrap();
        let ran = env.crash_save(&[], &format!("echo a > t; pwd > {there}; {}", wait(&done)));
        // The mode and the owner depend on the user who runs the test.
        reports.push(without_numbers(&ran.is("COULD-NOT-RUN").problems()));
        assert!(outsider.wait().unwrap().success());
    }
    assert_snapshot(&reports.join("\n"));
}

#[test]
fn writes_outside_the_data_directory_are_reported() {
    let env = TestEnv::new();
    let ran = env
        .crash_save(
            &[],
            &format!("echo x > {}; echo x > /dev/null; {SAFE_SAVE}", env.path_string("side")),
        )
        .is("WARN")
        .snapshot();
    assert_eq!(ran.ids("warn"), ["crash/recording/outside-writes"]);
}

#[test]
fn a_workload_that_touches_nothing_inside_could_not_run() {
    let env = TestEnv::new();
    env.crash_save(&[], &format!("cat f > {}; sync f", env.path_string("side")))
        .is("COULD-NOT-RUN")
        .snapshot();
}

#[test]
fn a_program_that_would_buffer_a_pipe_acknowledges_line_by_line() {
    // If its stdout were a pipe, sed would buffer "saved" until after the sync.
    let workload = r#"echo new > t; sync t; mv t f; { echo saved; sleep 0.3; sync .; } | sed -n p"#;
    TestEnv::new().crash_save(&[], workload).fails_with(&["crash/lost-rename/f"]);
}

#[test]
fn acknowledgements_that_all_come_at_the_end_are_a_warning() {
    let ran = TestEnv::new().crash_save(&[], &format!("{SAFE_SAVE}; echo saved again")).is("WARN");
    assert_eq!(ran.ids("warn"), ["crash/recording/late-acknowledgements"]);
}

#[test]
fn code_that_cannot_be_recorded_is_refused() {
    let env = TestEnv::new();
    // A kernel with no 32-bit support kills the program instead, which is refused too.
    let ran = env.run(&["crash", "--", &env.compile("calls"), "call_32_bit"]).is("COULD-NOT-RUN");
    assert!(ran.text.contains("32-bit") || ran.text.contains("SIGSEGV"), "{}", ran.text);
}

#[test]
fn a_store_is_ordered_before_a_later_synchronous_write() {
    assert_records(
        "store_then_synced_write",
        "create log; store old [0..1]; write log [0..1]; O_SYNC log [0..1]",
    );
}

#[test]
fn processes_that_race_for_a_lock_file_are_recorded_in_order() {
    assert!(
        record_scenario("contended_lock")
            .chunks(2)
            .all(|pair| pair == ["create lock", "unlink lock"])
    );
}

#[test]
fn moving_a_file_out_and_back_makes_nothing_durable() {
    let env = TestEnv::new();
    let away = env.path_string("away");
    let round_trip = |inside: &str, outside: &str| {
        format!("echo new > t; {inside} mv t {away}; {outside} mv {away} f; sync .; echo saved")
    };
    env.crash_save(&[], &round_trip("", "")).is("FAIL");
    env.crash_save(&[], &round_trip("sync t;", "")).is("PASS");
    env.crash_save(&[], &round_trip("", &format!("sync {away};"))).is("PASS");
    env.crash_save(
        &[],
        &format!("echo new | dd of={away} oflag=sync; mv {away} f; sync .; echo saved"),
    )
    .is("PASS");
    let options = ["--check", r#"[ ! -s "$BROWNOUT_ACKS" ] || grep -q new d/f"#];
    let staged = |synced: &str| {
        format!(
            "mkdir {away}; echo new > {away}/f; sync {away}/f {synced}; mv {away} d; sync .; echo saved"
        )
    };
    env.crash(&options, &staged("")).is("FAIL");
    env.crash(&options, &staged(&away)).is("PASS");
}

#[test]
fn one_late_acknowledgement_is_a_warning_if_a_pipe_may_have_delayed_it() {
    TestEnv::new()
        .crash_save(&[], "echo new > t; sync t; mv t f; { echo saved; sync .; } | sort")
        .is("WARN")
        .snapshot();
}
