//! A crash test that is set up wrongly must never pass.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use brownout_sim::{CrashTest, FaultKind, File, Fs, Role, SimFs, StepResult, Verdict};

use crate::{assert_contains, panic_message};

fn save(fs: &SimFs) -> StepResult {
    Ok(fs.publish("f", "new")?)
}

fn load(fs: &SimFs) -> StepResult<Vec<u8>> {
    Ok(fs.read("f")?)
}

fn check(found: Vec<u8>, _: &SimFs) -> StepResult {
    if found == b"old" || found == b"new" { Ok(()) } else { Err("neither".into()) }
}

#[track_caller]
fn assert_cannot_run<T>(test: CrashTest<'_, T>, words: &str) {
    let test = test.setup(|fs| Ok(fs.write("f", "old")?));
    let report = test.explore();
    assert_eq!(report.verdict(), Verdict::CouldNotRun, "{report}");
    assert_contains(report, words);
}

#[test]
fn a_check_that_cannot_fail_is_detected_even_if_the_recovery_can_fail() {
    assert_cannot_run(CrashTest::new(save, load, |_, _| Ok(())), "the check cannot fail");
    assert_cannot_run(
        CrashTest::new(save, |fs| check(load(fs)?, fs), |(), _| Ok(())),
        "the check cannot fail",
    );
    assert_contains(
        panic_message(|| CrashTest::new(save, load, |_, _| Ok(())).run()),
        "RESULT COULD-NOT-RUN",
    );
}

#[test]
fn a_check_behind_a_strict_recovery_is_tested_with_a_flipped_bit() {
    let number = |fs: &SimFs| Ok(fs.read_to_string("n")?.parse::<u32>()?);
    let check = |n, _: &SimFs| if n == 100 || n == 200 { Ok(()) } else { Err("neither".into()) };
    let report = CrashTest::new(|fs| Ok(fs.publish("n", "200")?), number, check)
        .setup(|fs| Ok(fs.write("n", "100")?))
        .deny_warnings()
        .run();
    assert_contains(report, "a wrong bit in n");
}

#[test]
fn steps_that_use_another_filesystem_test_nothing() {
    let other = SimFs::new();
    assert_cannot_run(
        CrashTest::new(|_| save(&other), load, check),
        "the workload changed nothing",
    );
    assert_cannot_run(CrashTest::new(save, |_| load(&other), check), "the check cannot fail");
}

#[test]
fn steps_must_succeed_when_nothing_goes_wrong() {
    assert_cannot_run(
        CrashTest::new(|fs| Ok(fs.remove_file("g")?), load, check),
        "the workload returned an error",
    );
    assert_cannot_run(CrashTest::new(|_| panic!("oh"), load, check), "the workload panicked at");
    assert_cannot_run(
        CrashTest::new(save, |fs| Ok(fs.read("g")?), check),
        "the recovery fails on the uncrashed result",
    );
    assert_cannot_run(
        CrashTest::new(|fs| Ok(fs.publish("f", "other")?), load, check),
        "the check fails on the uncrashed result",
    );
    assert_contains(
        CrashTest::new(save, load, check).setup(|_| Err("no".into())).explore(),
        "the set-up returned an error",
    );
}

#[test]
fn only_the_workload_can_acknowledge_and_only_single_lines() {
    assert_cannot_run(
        CrashTest::new(save, |fs| load(fs).inspect(|_| fs.acknowledge("x")), check),
        "only the workload can acknowledge",
    );
    assert_contains(panic_message(|| SimFs::new().acknowledge("a\nb")), "must be one line");
}

#[test]
fn a_check_that_fails_only_once_is_flaky() {
    // The controls make the first six calls.
    let calls = AtomicU32::new(0);
    let flaky = |found, fs: &SimFs| {
        if calls.fetch_add(1, Ordering::Relaxed) == 8 { Err("no".into()) } else { check(found, fs) }
    };
    assert_cannot_run(CrashTest::new(save, load, flaky), "the check is flaky");
}

#[test]
fn invalid_settings_are_reported() {
    let test = || CrashTest::new(save, load, check);
    assert_cannot_run(test().depth(0), "`depth` must be from 1 to 8");
    assert_cannot_run(test().max_states(0), "`max_states` must be at least 1");
    assert_cannot_run(test().max_time(Duration::MAX), "at most a year");
    assert_cannot_run(test().jobs(0), "`jobs` must be");
    assert_cannot_run(test().generation([""; 0]), "at least one glob");
    assert_cannot_run(test().role(Role::SourceOfTruth, "g"), "matches no file");
    assert_cannot_run(
        CrashTest::new(|fs| Ok(fs.create("g").map(drop)?), load, check)
            .inject([FaultKind::ShortWrite]),
        "no fault fired",
    );
}

#[test]
fn a_recovery_that_spins_or_waits_for_its_own_lock_is_stopped() {
    let spins = |fs: &SimFs| loop {
        fs.exists("f")?;
    };
    assert_cannot_run(
        CrashTest::new(save, spins, check),
        "went on past the limit of 2,000,000 calls",
    );
    let deadlocks = |fs: &SimFs| {
        let files = [fs.open("f")?, fs.open("f")?];
        files.iter().try_for_each(File::lock)?;
        load(fs)
    };
    assert_cannot_run(
        CrashTest::new(save, deadlocks, check).timeout(Duration::from_millis(200)),
        "hung",
    );
}

#[test]
fn acknowledgements_must_be_both_made_and_read() {
    let acknowledges = |fs: &SimFs| save(fs).map(|()| fs.acknowledge("saved"));
    let reads_acks = |found, fs: &SimFs| check(found, fs).map(|()| drop(fs.acknowledged()));
    assert_cannot_run(
        CrashTest::new(acknowledges, load, check),
        "the check never calls `fs.acknowledged()`",
    );
    assert_cannot_run(
        CrashTest::new(save, load, reads_acks),
        "the workload never calls `fs.acknowledge(..)`",
    );
    CrashTest::new(save, load, reads_acks).setup(save).integrity_only().deny_warnings().run();
}

#[test]
fn a_thread_that_outlasts_the_workload_is_waited_for_or_warned_of() {
    let late = |fs: &SimFs| {
        let fs = fs.clone();
        std::thread::spawn(move || fs.write("f", "new"));
        Ok(())
    };
    crate::finding(
        &CrashTest::new(late, load, check).setup(|fs| Ok(fs.write("f", "old")?)).explore(),
        "crash/gap-after-resize/f",
    );
    let report = CrashTest::new(|fs| save(fs).map(|()| std::mem::forget(fs.clone())), load, check)
        .setup(save)
        .explore();
    assert_eq!(report.verdict(), Verdict::Warn, "{report}");
    assert_contains(report, "is still held");
}

#[test]
fn settings_that_would_silently_test_less_are_rejected_or_warned_of() {
    let injects = |fs: &SimFs| {
        Ok(fs.write("f", "").map(|()| drop(fs.inject(brownout_sim::Fault::torn_write())))?)
    };
    assert_contains(
        CrashTest::new(save, load, check).setup(injects).explore(),
        "a fault would end with the set-up",
    );
    assert_cannot_run(
        CrashTest::new(|fs| save(&fs.clone().with_seed(1)), load, check),
        "its settings cannot change",
    );
    assert_contains(panic_message(|| SimFs::new().crash_states(0)), "ask for at least 1");
    let one_state =
        || CrashTest::new(save, load, check).setup(save).inject([]).depth(1).max_states(1);
    assert_cannot_run(one_state(), "below the coverage floor");
    assert_eq!(one_state().min_coverage(1).explore().verdict(), Verdict::Warn);
    assert_eq!(one_state().min_coverage(1).deny_warnings().explore().verdict(), Verdict::Fail);
    assert_cannot_run(one_state().min_coverage(101), "at most 100");
}
