//! A crash test that is set up wrongly must never pass.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use brownout_sim::{CrashTest, FaultKind, File, Fs, Report, Role, SimFs, StepResult, Verdict};

use crate::{assert_contains, assert_snapshot, panic_message};

fn save(fs: &SimFs) -> StepResult {
    Ok(fs.publish("f", "new")?)
}

fn load(fs: &SimFs) -> StepResult<Vec<u8>> {
    Ok(fs.read("f")?)
}

fn check(found: Vec<u8>, _: &SimFs) -> StepResult {
    if found == b"old" || found == b"new" { Ok(()) } else { Err("neither".into()) }
}

/// The part of `report` that says why its test could not run.
#[track_caller]
fn reason(report: &Report) -> String {
    assert_eq!(report.verdict(), Verdict::CouldNotRun, "{report}");
    let text = report.to_string();
    text[text.find("COULD-NOT-RUN").unwrap()..text.find("brownout: RESULT").unwrap()].to_owned()
}

#[track_caller]
fn cannot_run<T>(test: CrashTest<'_, T>) -> String {
    reason(&test.setup(|fs| Ok(fs.write("f", "old")?)).seed(1).explore())
}

#[test]
fn a_check_that_cannot_fail_is_detected_even_if_the_recovery_can_fail() {
    assert_snapshot([
        cannot_run(CrashTest::new(save, load, |_, _| Ok(()))),
        cannot_run(CrashTest::new(save, |fs| check(load(fs)?, fs), |(), _| Ok(()))),
    ]);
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
    assert_contains(report, "a flipped bit in n");
}

#[test]
fn steps_that_use_another_filesystem_test_nothing() {
    let other = SimFs::new();
    assert_snapshot([
        cannot_run(CrashTest::new(|_| save(&other), load, check)),
        cannot_run(CrashTest::new(save, |_| load(&other), check)),
    ]);
}

#[test]
fn steps_must_succeed_when_nothing_goes_wrong() {
    assert_snapshot([
        cannot_run(CrashTest::new(|_| Err("no".into()), load, check)),
        cannot_run(CrashTest::new(|_| panic!("oh"), load, check)),
        cannot_run(CrashTest::new(save, |_| Err("no".into()), check)),
        cannot_run(CrashTest::new(|fs| Ok(fs.publish("f", "other")?), load, check)),
        reason(&CrashTest::new(save, load, check).setup(|_| Err("no".into())).explore()),
    ]);
}

#[test]
fn acknowledgements_are_single_lines_that_the_check_reads_and_never_makes() {
    assert_snapshot([
        cannot_run(CrashTest::new(save, |fs| load(fs).inspect(|_| fs.acknowledge("x")), check)),
        cannot_run(CrashTest::new(save, load, |found, fs| {
            check(found, fs).inspect(|_| fs.acknowledge("x"))
        })),
        panic_message(|| SimFs::new().acknowledge("a\nb")),
    ]);
}

#[test]
fn a_check_that_fails_only_once_is_flaky() {
    // The controls make the first six calls.
    let calls = AtomicU32::new(0);
    let flaky = |found, fs: &SimFs| {
        if calls.fetch_add(1, Ordering::Relaxed) == 8 { Err("no".into()) } else { check(found, fs) }
    };
    assert_contains(cannot_run(CrashTest::new(save, load, flaky)), "the check is flaky");
}

#[test]
fn invalid_settings_are_reported() {
    let test = || CrashTest::new(save, load, check);
    let writes_nothing = CrashTest::new(|fs| Ok(fs.create("g").map(drop)?), load, check);
    assert_snapshot([
        cannot_run(test().depth(0)),
        cannot_run(test().max_states(0)),
        cannot_run(test().max_time(Duration::MAX)),
        cannot_run(test().min_coverage(101)),
        cannot_run(test().jobs(0)),
        cannot_run(test().generation([""; 0])),
        cannot_run(test().role(Role::SourceOfTruth, "g")),
        cannot_run(writes_nothing.inject([FaultKind::ShortWrite])),
    ]);
}

#[test]
fn a_recovery_that_spins_or_waits_for_its_own_lock_is_stopped() {
    let spins = |fs: &SimFs| loop {
        fs.exists("f")?;
    };
    let deadlocks = |fs: &SimFs| {
        let files = [fs.open("f")?, fs.open("f")?];
        files.iter().try_for_each(File::lock)?;
        load(fs)
    };
    assert_snapshot([
        cannot_run(CrashTest::new(save, spins, check)),
        cannot_run(CrashTest::new(save, deadlocks, check).timeout(Duration::from_millis(200))),
    ]);
}

#[test]
fn acknowledgements_must_be_both_made_and_read() {
    let acknowledges = |fs: &SimFs| save(fs).map(|()| fs.acknowledge("saved"));
    let reads_acks = |found, fs: &SimFs| check(found, fs).map(|()| drop(fs.acknowledged()));
    assert_snapshot([
        cannot_run(CrashTest::new(acknowledges, load, check)),
        cannot_run(CrashTest::new(save, load, reads_acks)),
    ]);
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
    assert_contains(report, "is still in use");
}

#[test]
fn settings_that_would_silently_test_less_are_rejected_or_warned_of() {
    let injects = |fs: &SimFs| {
        Ok(fs.write("f", "").map(|()| drop(fs.inject(brownout_sim::Fault::torn_write())))?)
    };
    let one_state =
        || CrashTest::new(save, load, check).setup(save).inject([]).depth(1).max_states(1);
    assert_snapshot([
        reason(&CrashTest::new(save, load, check).setup(injects).explore()),
        cannot_run(CrashTest::new(|fs| save(&fs.clone().with_seed(1)), load, check)),
        panic_message(|| SimFs::new().crash_states(0)),
        cannot_run(one_state()),
    ]);
    assert_eq!(one_state().min_coverage(1).explore().verdict(), Verdict::Warn);
    assert_eq!(one_state().min_coverage(1).deny_warnings().explore().verdict(), Verdict::Fail);
}
