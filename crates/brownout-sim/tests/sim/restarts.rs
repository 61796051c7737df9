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
