//! Tests of `--ledger`, `--verify-only` and `--power-cycle`.

use std::path::Path;

use super::{NBD_URI, TestServer, planted, soak_args};
use crate::support::{BROWNOUT, TestEnv, has_program};

const VERIFY: [&str; 5] = ["soak", NBD_URI, "--verify-only", "--ledger", "ledger"];

#[test]
fn a_power_cycle_detects_an_ignored_flush_or_fua_and_passes_a_correct_cache() {
    for (fault, failures) in [
        ("none", &[][..]),
        ("flush-lies", &["durability/lost-write"]),
        ("fua-lies", &["durability/lost-write"]),
    ] {
        let env = TestEnv::new();
        planted::serve(&env, fault, 2 << 20);
        let ran = env.soak(NBD_URI, "-r 0,4K --ledger ledger --power-cycle >cut");
        assert_eq!(
            (ran.ids("fail"), ran.count("promised_bytes")),
            (failures.to_vec(), 2 << 20),
            "{}",
            ran.text
        );
        assert_eq!(env.run(&VERIFY).ids("fail"), failures);
    }
}

#[test]
fn a_server_killed_under_load_passes_verification_with_a_note_on_its_scope() {
    if !has_program("nbdkit") {
        return;
    }
    let env = TestEnv::new();
    env.create_disk();
    let server = TestServer::nbdkit(&env, "file disk.img");
    let soak = env.start_endless_soak(NBD_URI, "-r 0,8K --ledger ledger");
    drop(server);
    env.verify_output(soak.wait_with_output().unwrap())
        .fails_with(&["target/lost"])
        .says("--verify-only");
    let _server = TestServer::nbdkit(&env, "--readonly file disk.img");
    env.run(&VERIFY).is("PASS").says("all 4 MiB").says("only a crash of the process");
    env.sh("dd if=disk.img of=disk.img skip=5 seek=6 count=1 conv=notrunc; printf lost | dd of=disk.img bs=1 seek=9000 conv=notrunc");
    env.run(&VERIFY).fails_with(&["durability/wrong-sector", "durability/damaged"]);
}

#[test]
fn an_empty_ledger_an_unrelated_file_and_a_failed_power_cycle_are_could_not_run() {
    let env = TestEnv::new();
    planted::serve(&env, "none", 2 << 20);
    env.sh("echo 'brownout.ledger/1 1 1 512 0 8' > ledger; echo precious > notes");
    env.run(&VERIFY).is("COULD-NOT-RUN").snapshot();
    env.soak(NBD_URI, "-r 0,8 --ledger notes").is("COULD-NOT-RUN").snapshot();
    assert_eq!(env.read("notes"), "precious\n");
    env.soak(NBD_URI, "-r 0,8 --ledger ledger --power-cycle false").is("COULD-NOT-RUN").snapshot();
}

#[test]
fn the_nbd_example_detects_ignored_flushes_under_brownout_crash() {
    if !has_program("nbdkit") || !has_program("nbdinfo") {
        return;
    }
    let (env, example) =
        (TestEnv::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/nbd"));
    let path = format!(
        "{}:{}",
        Path::new(BROWNOUT).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let run = |scenario: &str, states: &str| {
        let mut command = env.command(BROWNOUT);
        env.run_command(command.current_dir(example).env("PATH", &path).args([
            "run",
            scenario,
            "--max-states",
            states,
            "--min-coverage",
            "0",
        ]))
    };
    run("safe", "16").is("WARN").says("states pass");
    run("unsafe", "40").is("FAIL").says("lost a write that a flush or FUA had made durable");
}

#[test]
fn a_power_cycle_passes_only_with_evidence_that_the_power_was_cut() {
    let env = TestEnv::new();
    planted::serve(&env, "flush-lies", 2 << 20);
    let options = "-r 0,4K --operations 50 --ledger ledger --power-cycle";
    let ran = env.soak(NBD_URI, &format!("{options} true")).is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ["durability/power-cut"]);

    let env = TestEnv::new();
    env.create_disk();
    env.soak("disk.img", &format!("{options} true")).is("COULD-NOT-RUN").snapshot();
    planted::serve(&env, "none", 2 << 20);
    env.soak(NBD_URI, &format!("{options} >cut")).is("PASS").says("writes were lost");

    // These servers lose no write, so only the old connection shows the cut.
    for (fault, watchdog) in [("cut-closes", 60), ("cut-silences", 3)] {
        let env = TestEnv::new();
        planted::serve(&env, fault, 2 << 20);
        env.soak(NBD_URI, &format!("-W {watchdog} {options} >cut"))
            .is("PASS")
            .says("stopped working");
    }
}

#[test]
fn an_idle_timeout_or_a_slow_server_is_not_mistaken_for_a_power_cut() {
    let soak = |env: &TestEnv, watchdog: &str, command: &str| {
        let options =
            format!("-W {watchdog} -r 0,4K --operations 50 --ledger ledger --power-cycle");
        let ran = env.run(&[soak_args(NBD_URI, &options), vec![command]].concat());
        ran.is("COULD-NOT-RUN").says("the connection that was open still works");
    };
    let env = TestEnv::new();
    planted::serve(&env, "closes-idle", 2 << 20);
    soak(&env, "60", "sleep 7");

    if !has_program("nbdkit") {
        return;
    }
    let env = TestEnv::new();
    env.create_disk();
    let server = TestServer::nbdkit(&env, "--filter=fua file disk.img fuamode=discard");
    let pid = server.0.id();
    let stall = format!("kill -STOP {pid}; (sleep 5; kill -CONT {pid}) >/dev/null 2>&1 &");
    soak(&env, "3", &stall);
}
