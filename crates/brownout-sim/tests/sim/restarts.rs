//! Tests of a restart with no reboot, on a log with a mark that counts its safe bytes. The recovery
//! moves the mark to the end of the log.

use brownout_sim::{CrashTest, FaultKind, File, Fs, OpenOptions, SimFile, SimFs, StepResult};

use crate::{assert_snapshot, finding};

const RECORD: &[u8] = b"record";

/// What the recovery does to the log before it relies on it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precaution {
    None,
    Sync,
    Rewrite,
}

fn open_log(fs: &SimFs) -> StepResult<SimFile> {
    Ok(fs.open_with("log", OpenOptions::new().write(true))?)
}

fn append(fs: &SimFs) -> StepResult {
    let log = open_log(fs)?;
    log.write_all_at(RECORD, 0)?;
    log.sync_data()?;
    fs.acknowledge("saved");
    Ok(())
}

fn recover(fs: &SimFs, precaution: Precaution) -> StepResult {
    if fs.read("log")? != RECORD {
        return Ok(());
    }
    if precaution == Precaution::Rewrite {
        open_log(fs)?.write_all_at(RECORD, 0)?;
    }
    if precaution >= Precaution::Sync {
        open_log(fs)?.sync_data()?;
    }
    Ok(fs.publish("mark", RECORD.len().to_string())?)
}

fn check((): (), fs: &SimFs) -> StepResult {
    let is_promised = !fs.acknowledged().is_empty() || fs.read("mark")? != b"0";
    if is_promised && fs.read("log")? != RECORD { Err("the record is lost".into()) } else { Ok(()) }
}

fn store<'a>(precaution: Precaution) -> CrashTest<'a, ()> {
    CrashTest::new(append, move |fs| recover(fs, precaution), check)
        .setup(|fs| Ok(fs.write("log", "").and(fs.write("mark", "0"))?))
        .inject([])
}

#[test]
fn a_recovery_must_sync_what_a_killed_process_wrote() {
    store(Precaution::None).depth(1).run();
    let report = store(Precaution::None).explore();
    assert_snapshot([finding(&report, "crash/recovery/after-a-kill/lost-write/log")]);
    store(Precaution::Sync).depth(3).run();
}

#[test]
fn a_recovery_must_rewrite_what_a_failed_sync_dropped() {
    let report = store(Precaution::Sync).inject([FaultKind::Eio]).explore();
    assert_snapshot([finding(&report, "crash/recovery/after-a-failed-sync/lost-write/log")]);
    store(Precaution::Rewrite).inject([FaultKind::Eio]).depth(3).run();
}

#[test]
fn a_limit_that_leaves_a_required_kill_untried_cannot_pass() {
    let verdicts = (1..40)
        .step_by(2)
        .map(|states| store(Precaution::None).max_states(states).explore().verdict());
    let verdicts: Vec<_> = verdicts.collect();
    assert!(!verdicts.contains(&brownout_sim::Verdict::Pass), "{verdicts:?}");
    assert_eq!(verdicts.last(), Some(&brownout_sim::Verdict::Fail));
}

#[test]
fn a_commit_after_a_restart_must_not_leave_a_hole_in_the_log() {
    // Each record has a file of its own, and the log ends at the first file that is missing.
    let count = |fs: &SimFs| -> StepResult<usize> {
        let mut count = 0;
        while fs.exists(count.to_string())? && fs.read(count.to_string())? == RECORD {
            count += 1;
        }
        Ok(count)
    };
    let commit = |fs: &SimFs, number: usize| -> StepResult {
        let file = fs.open_with(number.to_string(), OpenOptions::new().write(true))?;
        file.write_all_at(RECORD, 0).and_then(|()| file.sync_data())?;
        fs.acknowledge(number + 1);
        Ok(())
    };
    let test = |syncs_last: bool| {
        let recover = move |fs: &SimFs| -> StepResult<usize> {
            let found = count(fs)?;
            if syncs_last && found > 0 {
                fs.open((found - 1).to_string())?.sync_data()?;
            }
            commit(fs, found).map(|()| found)
        };
        let check = |found: usize, fs: &SimFs| -> StepResult {
            // The last line is that of the recovery which returned `found`.
            let mut lines = fs.acknowledged_in_recovery();
            assert_eq!(lines.pop(), Some((found + 1).to_string()));
            for line in lines.iter().chain(&fs.acknowledged()) {
                assert!(found >= line.parse()?, "record {line} is lost");
            }
            Ok(())
        };
        CrashTest::new(move |fs| commit(fs, 0), recover, check)
            .setup(|fs| Ok(["0", "1", "2", "3"].iter().try_for_each(|name| fs.write(name, ""))?))
            .inject([])
            .depth(3)
    };
    let report = test(false).explore();
    let lost = finding(&report, "crash/recovery/after-a-kill/lost-write/#");
    assert_eq!(lost.state().unwrap().acknowledged_in_recovery(), ["2"]);
    test(true).run();
}
