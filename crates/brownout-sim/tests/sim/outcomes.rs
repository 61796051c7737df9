//! Tests of recovery outcomes and file roles.

use std::sync::atomic::{AtomicU32, Ordering};

use brownout_sim::{CrashTest, File, Fs, Outcome, Role, SimFs, StepResult};

use crate::{assert_contains, assert_snapshot, finding};

#[test]
fn of_prefix_requires_every_acknowledged_item_and_no_unplanned_item() {
    let outcome = |found: &[u8], acknowledged| {
        Outcome::of_prefix(&[1, 2, 3], found, acknowledged).map_err(|error| error.to_string())
    };
    assert_eq!(
        [outcome(&[1, 2], 1), outcome(&[1], 1), outcome(&[1, 2, 3], 3)],
        [Outcome::Committed, Outcome::RolledBack, Outcome::Committed].map(Ok)
    );
    assert_eq!(outcome(&[1], 2).unwrap_err(), "2 acknowledged, 1 present");
    assert_eq!(outcome(&[1, 3], 0).unwrap_err(), "item 2 is 3, but 2 was written");
    assert_eq!(outcome(&[1, 2, 3, 4], 0).unwrap_err(), "item 4 is 4, but nothing was written");
}

/// A test of a store with three files: `data`, a `counter` that `save` replaces, and an `index`
/// that the recovery recreates if `rebuilds` is set.
fn store<'a>(save: fn(&SimFs) -> std::io::Result<()>, rebuilds: bool) -> CrashTest<'a, ()> {
    let recover = move |fs: &SimFs| -> StepResult {
        if !fs.exists("counter")? {
            fs.publish("counter", "0")?;
        }
        if rebuilds && !fs.exists("index")? {
            fs.publish("index", "")?;
        }
        Ok(())
    };
    let check = |(), fs: &SimFs| {
        assert_eq!((fs.read("data")?, fs.exists("index")?), (b"data".into(), true));
        Ok(())
    };
    CrashTest::new(move |fs| Ok(save(fs)?), recover, check)
        .setup(|fs| {
            Ok(fs
                .write("data", "data")
                .and(fs.write("counter", "41"))
                .and(fs.write("index", ""))?)
        })
        .role(Role::SourceOfTruth, "data")
        .role(Role::MutableAuthority, "counter")
        .role(Role::DerivedCache, "index")
}

#[test]
fn an_authority_must_not_be_reset_and_a_cache_must_be_removable() {
    let safely = |fs: &SimFs| fs.publish("counter", "42");
    assert_contains(store(safely, true).run(), "the derived caches can be removed safely");
    finding(&store(safely, false).explore(), "crash/roles/cache-needed");
    let report =
        store(|fs| fs.remove_file("counter").and_then(|()| fs.publish("counter", "42")), true)
            .explore();
    let illegal = finding(&report, "crash/gap-after-unlink/counter").illegal_namespace().unwrap();
    assert_eq!(illegal.path(), "counter");
    assert_contains(illegal.explanation(), "was reset to the default");
}

#[test]
fn a_faulted_recovery_is_checked_if_it_succeeds_and_rerun_without_its_locks_if_it_fails() {
    let (failed, repaired) = (AtomicU32::new(0), AtomicU32::new(0));
    let test = |hides_errors: bool| {
        let (failed, repaired) = (&failed, &repaired);
        let recover = move |fs: &SimFs| -> StepResult<Vec<u8>> {
            let lock = fs.create("lock")?;
            lock.try_lock()?;
            std::mem::forget(lock);
            repaired.fetch_add(u32::from(fs.exists("failed")?), Ordering::Relaxed);
            if hides_errors {
                return Ok(fs.read("f").unwrap_or_default());
            }
            let note = |_: &std::io::Error| {
                failed.fetch_add(u32::from(fs.write("failed", "").is_ok()), Ordering::Relaxed);
            };
            Ok(fs.read("f").inspect_err(note).expect("it aborts"))
        };
        let check = |found: Vec<u8>, _: &SimFs| {
            if found == b"old" || found == b"new" { Ok(()) } else { Err("neither".into()) }
        };
        CrashTest::new(|fs| Ok(fs.publish("f", "new")?), recover, check)
            .setup(|fs| Ok(fs.write("f", "old")?))
            .explore()
    };
    assert_snapshot([finding(&test(true), "crash/recovery/failed-read/f")]);
    assert_eq!(test(false).verdict(), brownout_sim::Verdict::Pass);
    assert!(failed.load(Ordering::Relaxed) > 0 && repaired.load(Ordering::Relaxed) > 0);
}
