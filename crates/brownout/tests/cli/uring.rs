//! File I/O through io_uring: what is recorded, what orders it, and how it fails.

use crate::snapshot::assert_snapshot;
use crate::support::*;

const IOPOLL: u32 = 1;
const SQPOLL: u32 = 1 << 1;
const LARGE_ENTRIES: u32 = 1 << 10 | 1 << 11;
const DEFER_TASKRUN: u32 = 1 << 12 | 1 << 13;

/// A test environment with the program `uring`, if this kernel has the io_uring of Linux 6.0.
fn with_program() -> Option<(TestEnv, String)> {
    let env = TestEnv::new();
    let program = env.compile_with("uring", &["-luring"]);
    let works = env.command(&program).arg("probe").status().unwrap().success();
    is_available(works, "io_uring").then_some((env, program))
}

/// Requires that `workload` succeeds and that its trace is complete. `options` are further options.
fn assert_recorded(env: &TestEnv, options: &[&str], workload: &str) {
    let quick = ["--setup", "echo old > f", "--max-states", "2", "--schedules", "1"];
    let run = env.crash(&[&quick, options].concat(), workload);
    assert!(run.ids("pass").contains(&"crash/recording"), "{workload}: {}", run.text);
}

/// Requires that `scenario` prints the same when it is recorded, with each of the setup `flags`, as
/// when it is not. The evidence of each run is in `ev{flags}`.
fn assert_results_are_native(env: &TestEnv, program: &str, scenario: &str, flags: &[u32]) {
    let script =
        format!("mkdir native; cd native; echo old > f; {program} {scenario} 2> ../expected");
    assert!(env.command("sh").args(["-c", &script]).status().unwrap().success());
    let expected = env.path_string("expected");
    for flags in flags {
        let workload = format!("{program} {scenario} {flags} 2>&1 | diff {expected} - >&2");
        assert_recorded(env, &["--evidence", &format!("ev{flags}")], &workload);
    }
}

#[test]
fn a_sync_covers_the_requests_that_the_program_put_before_it() {
    let Some((env, program)) = with_program() else { return };
    let scenarios = "linked drained skipped linked_ack write_seen dsync spins polls reads_eventfd \
                     reaper_thread replaces";
    for scenario in scenarios.split(' ') {
        env.crash_save(&["--schedules", "1"], &format!("exec {program} {scenario}")).is("PASS");
    }
}

#[test]
fn requests_have_no_order_that_the_program_does_not_give_them() {
    let Some((env, program)) = with_program() else { return };
    let run = |scenario: &str| env.crash_save(&[], &format!("exec {program} {scenario}"));
    let scenarios =
        "write_not_awaited sync_not_awaited dsync_not_awaited unlinked_ack sync_after_other_io";
    for scenario in scenarios.split(' ') {
        run(scenario).fails_with(&["crash/lost-write/f"]);
    }
    run(&format!("unlinked {SQPOLL}")).fails_with(&["crash/lost-write/f"]);
    run("rename_unlinked").fails_with(&["crash/lost-rename/f"]).says("IOSQE_IO_LINK");
    let unlinked = run("unlinked");
    let [cause, fix] = ["cause", "fix"].map(|label| unlinked.note("crash/lost-write/f", label));
    assert_snapshot(&format!("{cause}\n{fix}"));
}

#[test]
fn each_request_is_recorded_and_has_the_result_that_the_kernel_gives() {
    let Some((env, program)) = with_program() else { return };
    assert_results_are_native(&env, &program, "requests", &[0, SQPOLL, LARGE_ENTRIES]);
    let trace = env.read("ev0/trace.txt");
    let operations = trace.lines().map(|line| line.split("  uring").next().unwrap_or(line));
    assert_snapshot(&operations.collect::<Vec<_>>().join("\n"));
}

#[test]
fn refused_requests_broken_links_and_file_locks_are_as_the_kernel_has_them() {
    let Some((env, program)) = with_program() else { return };
    assert_results_are_native(&env, &program, "odd_requests", &[0, DEFER_TASKRUN]);
}

#[test]
fn no_write_reaches_the_kernel_unseen() {
    let Some((env, program)) = with_program() else { return };
    assert_recorded(&env, &[], &format!("exec {program} shared_ring"));
    assert_recorded(&env, &[], &format!("exec {program} updates_files {IOPOLL}"));
}

#[test]
fn a_ring_that_defers_its_work_gets_only_the_completions_that_it_waits_for() {
    let Some((env, program)) = with_program() else { return };
    let run = |scenario| env.crash_save(&[], &format!("exec {program} {scenario} {DEFER_TASKRUN}"));
    run("replaces").is("PASS");
    run("sync_not_awaited").fails_with(&["crash/lost-write/f"]);
}

#[test]
fn flags_that_the_kernel_refuses_with_sqpoll_are_still_refused() {
    let Some((env, program)) = with_program() else { return };
    let run = env.crash_save(&[], &format!("exec {program} linked {}", SQPOLL | DEFER_TASKRUN));
    run.is("COULD-NOT-RUN").says("status 2");
}

#[test]
fn an_asynchronous_sync_is_held_while_another_thread_acknowledges() {
    let Some((env, program)) = with_program() else { return };
    let run = |workload: String| env.crash_save(&["--schedules", "1"], &workload);
    for scenario in ["races_wait", "races_poll", "races_chain", "races_aio"] {
        run(format!("exec {program} {scenario}")).fails_with(&["crash/lost-write/f"]);
        run(format!("JOINS=1 exec {program} {scenario}")).is("PASS");
    }
}

#[test]
fn an_injected_error_breaks_a_chain_only_if_a_real_one_does() {
    let Some((env, program)) = with_program() else { return };
    let run =
        |scenario| env.crash_save(&["--inject", "eio"], &format!("exec {program} {scenario}"));
    if env.command(&program).arg("failed_sync_cancels").status().unwrap().success() {
        run("replaces").is("PASS");
    } else {
        run("replaces").is("FAIL").says("fdatasync").says("fails with EIO");
    }
    run("replaces_after_sync").is("PASS");
}

#[test]
fn faults_strike_requests() {
    let Some((env, program)) = with_program() else { return };
    let run =
        |scenario| env.crash_save(&["--inject", "eio"], &format!("exec {program} {scenario}"));
    run("ignores_errors").is("FAIL").says("write").says("fails with EIO");
    let workload = format!("exec {program} ignores_short_write");
    env.crash_save(&["--inject", "short-write"], &workload).is("FAIL").says("is cut short");
}

#[test]
fn a_check_that_reads_an_outside_file_through_a_ring_could_not_run() {
    let Some((env, program)) = with_program() else { return };
    let outside = env.path_string("outside");
    let check = format!("INPUT={outside} {program} reads_input && {{ {CHECK}; }}");
    let workload = format!("echo x > {outside}; {SAFE_SAVE}");
    env.crash(&["--setup", SETUP, "--check", &check], &workload).is("COULD-NOT-RUN").says("reads");
}

#[test]
fn a_request_that_cannot_be_followed_could_not_run() {
    let Some((env, program)) = with_program() else { return };
    for (scenario, cause) in [
        ("personality", "a registered personality"),
        ("splices_hidden_pipe", "never had a descriptor"),
        ("ambiguous_link", "its own user_data"),
    ] {
        env.crash_save(&[], &format!("exec {program} {scenario}")).is("COULD-NOT-RUN").says(cause);
    }
}
