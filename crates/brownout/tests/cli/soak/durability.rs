//! The ledger, and what a power cut does to its promises.

use std::path::Path;

use super::{NBD, Server, arguments, planted};
use crate::support::{BROWNOUT, Lab, has};

const VERIFY: [&str; 5] = ["soak", NBD, "--verify-only", "--ledger", "ledger"];

#[test]
fn a_flush_or_fua_that_lies_is_caught_by_a_power_cycle_and_an_honest_cache_is_not() {
    for (fault, failures) in [
        ("none", &[][..]),
        ("flush-lies", &["durability/lost-write"]),
        ("fua-lies", &["durability/lost-write"]),
    ] {
        let lab = Lab::new();
        planted::serve(&lab, fault, 2 << 20);
        let ran = lab.soak(NBD, "-r 0,4K --ledger ledger --power-cycle >cut");
        assert_eq!(
            (ran.ids("fail"), ran.count("promised_bytes")),
            (failures.to_vec(), 2 << 20),
            "{}",
            ran.text
        );
        assert_eq!(lab.run(&VERIFY).ids("fail"), failures);
    }
}

#[test]
fn a_server_that_is_killed_under_load_keeps_its_promises_and_the_report_says_how_little_that_proves()
 {
    if !has("nbdkit") {
        return;
    }
    let lab = Lab::new();
    lab.disk();
    let server = Server::nbdkit(&lab, "file disk.img");
    let soak = lab.soak_for_ever(NBD, "-r 0,8K --ledger ledger");
    drop(server);
    lab.judge(soak.wait_with_output().unwrap()).finds(&["target/lost"]).says("--verify-only");
    let _server = Server::nbdkit(&lab, "--readonly file disk.img");
    lab.run(&VERIFY).is("PASS").says("all 4 MiB").says("only a crash of the process");
    lab.sh("dd if=disk.img of=disk.img skip=5 seek=6 count=1 conv=notrunc; printf lost | dd of=disk.img bs=1 seek=9000 conv=notrunc");
    lab.run(&VERIFY).finds(&["durability/wrong-sector", "durability/damaged"]);
}

#[test]
fn a_ledger_that_proves_nothing_is_no_pass_and_no_other_file_is_taken_for_one() {
    let lab = Lab::new();
    planted::serve(&lab, "none", 2 << 20);
    lab.sh("echo 'brownout.ledger/1 1 1 512 0 8' > ledger; echo precious > notes");
    lab.run(&VERIFY).is("COULD-NOT-RUN").says("holds no promise");
    lab.soak(NBD, "-r 0,8 --ledger notes").is("COULD-NOT-RUN").says("is no ledger");
    assert_eq!(lab.read("notes"), "precious\n");
    lab.soak(NBD, "-r 0,8 --ledger ledger --power-cycle false")
        .is("COULD-NOT-RUN")
        .says("--power-cycle exited with status 1");
}

#[test]
fn the_example_finds_under_crash_a_lie_that_killing_the_server_would_not() {
    if !has("nbdkit") || !has("nbdinfo") {
        return;
    }
    let (lab, example) = (Lab::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/nbd"));
    let path = format!(
        "{}:{}",
        Path::new(BROWNOUT).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let run = |scenario: &str| {
        let mut command = lab.command(BROWNOUT);
        lab.finish(command.current_dir(example).env("PATH", &path).args([
            "run",
            scenario,
            "--max-states",
            "40",
            "--min-coverage",
            "0",
        ]))
    };
    run("safe").is("WARN").says("all 40 states pass").says("below the coverage floor");
    run("unsafe").is("FAIL").says("lost a write that a flush or FUA had promised");
}

#[test]
fn a_power_cycle_must_be_seen_to_reach_the_target() {
    let lab = Lab::new();
    planted::serve(&lab, "flush-lies", 2 << 20);
    let options = "-r 0,4K --operations 50 --ledger ledger --power-cycle";
    let ran = lab.soak(NBD, &format!("{options} true")).is("COULD-NOT-RUN");
    assert_eq!(ran.ids("could-not-run"), ["durability/power-cut"]);

    let lab = Lab::new();
    lab.disk();
    lab.soak("disk.img", &format!("{options} true")).is("COULD-NOT-RUN").says("nothing shows");
    planted::serve(&lab, "none", 2 << 20);
    lab.soak(NBD, &format!("{options} >cut")).is("PASS").says("writes were lost");

    // These servers lose no write, so only the old connection shows the cut.
    for (fault, watchdog) in [("cut-closes", 60), ("cut-silences", 3)] {
        let lab = Lab::new();
        planted::serve(&lab, fault, 2 << 20);
        lab.soak(NBD, &format!("-W {watchdog} {options} >cut")).is("PASS").says("stopped working");
    }
}

#[test]
fn a_link_that_is_closed_when_idle_or_only_slow_is_no_sign_of_a_power_cycle() {
    let soak = |lab: &Lab, watchdog: &str, command: &str| {
        let options =
            format!("-W {watchdog} -r 0,4K --operations 50 --ledger ledger --power-cycle");
        let ran = lab.run(&[arguments(NBD, &options), vec![command]].concat());
        ran.is("COULD-NOT-RUN").says("the link that was open still works");
    };
    let lab = Lab::new();
    planted::serve(&lab, "closes-idle", 2 << 20);
    soak(&lab, "60", "sleep 3");

    if !has("nbdkit") {
        return;
    }
    let lab = Lab::new();
    lab.disk();
    let server = Server::nbdkit(&lab, "--filter=fua file disk.img fuamode=discard");
    let pid = server.0.id();
    let stall = format!("kill -STOP {pid}; (sleep 5; kill -CONT {pid}) >/dev/null 2>&1 &");
    soak(&lab, "3", &stall);
}
