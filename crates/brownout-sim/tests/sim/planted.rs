//! Each deliberate bug is found, and the fixed program passes.

use std::io::{Read, Write};

use brownout_sim::{
    CrashTest, FaultKind, File, Fs, Model, OpenOptions, Outcome, SimFs, StepResult, Verdict,
};

use crate::{assert_contains, assert_snapshot, finding};

fn replace_test<'a>(
    save: impl Fn(&SimFs) -> std::io::Result<()> + Sync + 'a,
) -> CrashTest<'a, String> {
    let check = |text: String, fs: &SimFs| {
        assert!(text == "new" || (text == "old" && fs.acknowledged().is_empty()), "found {text:?}");
        Ok(())
    };
    CrashTest::new(
        move |fs| Ok(save(fs).map(|()| fs.acknowledge("saved"))?),
        |fs| Ok(fs.read_to_string("f")?),
        check,
    )
    .setup(|fs| Ok(fs.write("f", "old")?))
}

fn replace_with_steps(steps: &str) -> CrashTest<'_, String> {
    replace_test(move |fs| {
        let mut file = fs.create("f.new")?;
        file.write_all(b"new")?;
        steps.split(' ').try_for_each(|step| match step {
            "sync" => file.sync_all(),
            "retried-sync" => file.sync_all().or_else(|_| file.sync_all()),
            "rename" => fs.rename("f.new", "f"),
            _ => fs.sync_dir("."),
        })
    })
}

#[test]
fn a_correct_replacement_passes_every_stage() {
    for test in
        [replace_with_steps("sync rename sync-dir"), replace_test(|fs| fs.publish("f", "new"))]
    {
        let report = test.deny_warnings().run();
        assert!(report.is_exhaustive() && report.faults() > 20, "{report}");
    }
}

#[test]
fn a_missing_directory_sync_is_explained_at_its_line_with_its_fix_and_its_state() {
    let report = replace_with_steps("sync rename").seed(7).explore();
    let lost = finding(&report, "crash/lost-rename/f");
    assert_eq!((report.findings().len(), lost.operation()), (1, Some(4)), "{report}");
    assert_snapshot([&report]);
    assert_contains(lost, &format!("BROWNOUT_SEED={}", lost.seed()));
    let state = lost.state().unwrap();
    assert_eq!(
        (state.read("f").unwrap(), state.acknowledged()),
        (b"old".into(), vec!["saved".to_owned()])
    );
    assert_contains(
        crate::panic_message(|| replace_with_steps("sync rename").seed(7).run()),
        &lost.to_string()[..200],
    );
}

#[test]
fn a_rename_before_the_sync_is_out_of_order() {
    assert_snapshot([finding(
        &replace_with_steps("rename sync sync-dir").explore(),
        "crash/lost-write/f",
    )]);
}

#[test]
fn a_failed_sync_that_is_retried_loses_its_pages() {
    let test = || replace_with_steps("retried-sync rename sync-dir");
    test().inject([]).run();
    assert_snapshot([finding(&test().explore(), "crash/inject/failed-fsync/f.new")]);
}

#[test]
fn publish_is_safe_on_windows_which_has_no_directory_sync() {
    let report = replace_with_steps("sync rename sync-dir").model(Model::Windows).explore();
    assert_snapshot([finding(&report, "crash/lost-rename/f")]);
    assert!(!report.to_string().contains("btrfs"), "{report}");
    replace_test(|fs| fs.publish("f", "new")).model(Model::Windows).run();
}

#[test]
fn harm_after_an_explicitly_injected_lying_sync_is_a_failure() {
    let test = || {
        replace_with_steps("sync rename sync-dir")
            .inject([FaultKind::LyingFileSync, FaultKind::LyingDirSync])
    };
    let report = test().explore();
    assert_eq!(report.verdict(), Verdict::Fail, "{report}");
    assert!(
        matches!(report.findings(), [only] if !only.is_warning() && only.id() == "crash/inject/lying-fsync/f.new"),
        "{report}"
    );
}

#[test]
fn an_endless_retry_is_reported_as_a_hang() {
    let report = replace_test(|fs| {
        while fs.publish("f", "new").is_err() {}
        Ok(())
    })
    .inject([FaultKind::Enomem])
    .max_states(40)
    .explore();
    assert_snapshot([finding(&report, "crash/inject/failed-open/f.#.tmp")]);
}

/// A test of a log of one-byte records. `handles_short` says whether it handles short writes, and
/// short reads.
fn log_test<'a>(handles_short: [bool; 2]) -> CrashTest<'a, Vec<u8>> {
    let workload = move |fs: &SimFs| -> StepResult {
        let mut file = fs.open_with("log", OpenOptions::new().append(true))?;
        for pair in [b"ab", b"cd"] {
            if handles_short[0] {
                file.write_all(pair)?
            } else {
                file.write(pair).map(drop)?
            }
            file.sync_data()?;
            pair.iter().for_each(|record| fs.acknowledge(record));
        }
        Ok(())
    };
    let recover = move |fs: &SimFs| -> StepResult<Vec<u8>> {
        let mut bytes = vec![0; 9];
        if handles_short[1] {
            bytes = fs.read("log")?
        } else {
            fs.open("log")?.read(&mut bytes).map(drop)?
        }
        Ok(bytes.into_iter().take_while(|&record| record != 0).collect())
    };
    CrashTest::new(workload, recover, |found, fs| {
        Outcome::of_prefix(b"abcd", &found, fs.acknowledged().len())
    })
    .setup(|fs| Ok(fs.write("log", "")?))
}

#[test]
fn short_transfers_must_be_handled() {
    let report = log_test([true, true]).run();
    assert!(report.committed() > 0 && report.rolled_back() > 0, "{report}");
    finding(&log_test([false, true]).explore(), "crash/inject/short-write/log");
    finding(&log_test([true, false]).explore(), "crash/recovery/short-read/log");
}

#[test]
fn one_seed_gives_one_report_on_any_number_of_threads() {
    let report = |jobs| log_test([false, false]).seed(3).jobs(jobs).explore().to_string();
    assert_eq!(report(1), report(3));
}
