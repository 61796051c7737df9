//! Tests of `--serve` with real servers.

use std::path::Path;

use crate::support::{RunOutput, TestEnv, has_program, is_available};

fn example(name: &str) -> String {
    format!("{}/../../examples/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn run(env: &TestEnv, name: &str, options: &[&str]) -> RunOutput {
    env.run(&[&["run", "--config", &format!("{}/brownout.toml", example(name))], options].concat())
}

#[test]
fn postgresql_keeps_its_commits_unless_fsync_is_off() {
    if !is_available(Path::new("/usr/lib/postgresql").is_dir(), "Debian's postgresql") {
        return;
    }
    let env = TestEnv::new();
    // The server switches to another user, who must be able to reach the scratch space.
    std::fs::set_permissions(env.path(""), std::os::unix::fs::PermissionsExt::from_mode(0o711))
        .unwrap();
    run(&env, "postgresql", &["safe", "--max-states", "30", "--min-coverage", "0"])
        .is("WARN")
        .says("by postgres");
    run(&env, "postgresql", &["unsafe", "--max-states", "10"])
        .is("FAIL")
        .says("the write to cluster/pg_wal/");
}

#[test]
fn redis_keeps_its_writes_only_if_it_always_syncs() {
    if !has_program("redis-server") {
        return;
    }
    let env = TestEnv::new();
    let ran = run(&env, "redis", &["--max-states", "30", "--evidence", "evidence"])
        .is("FAIL")
        .says("all 25 states pass");
    // With `everysec`, Redis postpones its writes while a background sync is held. So the ids
    // depend on when that sync starts.
    let ids = ran.ids("fail");
    assert!(ids.iter().all(|id| id.starts_with("crash/unsafe/")), "{}", ran.text);
    env.run(&["replay", "evidence"]).fails_with(&ids);
    // Without the repair step, Redis refuses to start on a log that ends in zeros.
    env.run(&["crash", "--trace", "evidence/safe", "--recover", "true"])
        .is("FAIL")
        .says("server said");
}

#[test]
fn servers_on_a_fixed_port_run_in_parallel_with_faults_and_nested_crashes() {
    if !has_program("redis-server") {
        return;
    }
    let step = |words: &str| format!("BROWNOUT_PORT=6399 exec {}/kv {words}", example("redis"));
    let [init, serve, ready, repair, check, write] =
        ["init", "serve --appendfsync always", "ready", "repair", "check", "write 3"].map(step);
    let steps = [
        "--jobs",
        "3",
        "--setup",
        &init,
        "--serve",
        &serve,
        "--ready",
        &ready,
        "--recover",
        &repair,
        "--check",
        &check,
    ];
    let ran = TestEnv::new()
        .crash(
            &[
                &steps[..],
                &[
                    "--depth",
                    "2",
                    "--inject",
                    "enospc",
                    "--max-states",
                    "75",
                    "--min-coverage",
                    "0",
                ],
            ]
            .concat(),
            &write,
        )
        .is("WARN");
    assert!(
        ran.count("faults_fired_count") > 5
            && ran.count("recoveries_crashed_count") > 0
            && !ran.text.contains("one at a time")
    );
}

#[test]
fn a_server_that_dies_or_is_never_ready_cannot_be_tested() {
    let test = |serve: &str, ready: &str| {
        TestEnv::new()
            .crash(&["--workload-timeout", "3", "--serve", serve, "--ready", ready], "true")
            .is("COULD-NOT-RUN")
    };
    test("echo no config; exit 4", "false")
        .says("the server exited with status 4")
        .says("no config");
    test("sleep 100", "false").says("never became ready");
    test("sleep 100", "./missing").says("the ready command");
}
