//! Tests of damage at rest, of the bits of a corrupt read, and of a disk that fills in a write.

use std::io::Write;

use brownout_sim::{
    CrashTest, Fault, FaultKind, File, Fs, OpenOptions, Outcome, SimFs, StepResult, Verdict,
};

use crate::{assert_contains, finding, panic_message};

const RECORD_BYTES: usize = 512;

/// Which parts of a record the recovery verifies.
#[derive(Clone, Copy, PartialEq)]
enum Verifies {
    Everything,
    /// The store accepts a valid record in the wrong place.
    NotPosition,
    /// The store ignores the record's second byte, which says whether the record is deleted.
    NotFlag,
}

/// A record: its number, a flag, and copies of its number.
fn record(number: u8) -> Vec<u8> {
    let mut bytes = vec![number; RECORD_BYTES];
    bytes[1] = 0;
    bytes
}

/// A test of a log that is replaced whole at each commit, and has its count in another file.
fn log_test<'a>(verifies: Verifies) -> CrashTest<'a, Vec<u8>> {
    let workload = |fs: &SimFs| -> StepResult {
        for count in [2, 3] {
            fs.publish("log", (1..=count).flat_map(record).collect::<Vec<u8>>())?;
            fs.publish("count", [count, !count])?;
            fs.acknowledge(count);
        }
        Ok(())
    };
    let recover = move |fs: &SimFs| -> StepResult<Vec<u8>> {
        let (log, count, mut found) = (fs.read("log")?, fs.read("count")?, Vec::new());
        for (position, bytes) in (1..).zip(log.chunks(RECORD_BYTES)) {
            let mut expected =
                record(if verifies == Verifies::NotPosition { bytes[0] } else { position });
            if verifies == Verifies::NotFlag {
                expected[1] = bytes[1];
            }
            if bytes != expected {
                return Err("bad record".into());
            }
            found.extend((bytes[1] == 0).then_some(bytes[0]));
        }
        match count[..] {
            [count, inverse] if count == !inverse && log.len() / RECORD_BYTES >= count.into() => {
                Ok(found)
            }
            _ => Err("bad count".into()),
        }
    };
    CrashTest::new(workload, recover, |found, fs| {
        Outcome::of_prefix(&[1, 2, 3], &found, 1 + fs.acknowledged().len())
    })
    .setup(|fs| Ok(fs.write("log", record(1)).and(fs.write("count", [1, !1]))?))
    .depth(1)
}

#[test]
fn a_recovery_that_reports_every_kind_of_damage_passes() {
    use FaultKind::{BitFlip, MisplacedSector, MissingFile, TruncatedFile, ZeroedSector};
    let kinds = [BitFlip, ZeroedSector, MisplacedSector, TruncatedFile, MissingFile];
    let report = log_test(Verifies::Everything).inject(kinds).explore();
    assert_eq!(report.verdict(), Verdict::Pass, "{report}");
    assert_contains(report, "the recovery handles damage at rest");
}

#[test]
fn a_misplaced_record_and_an_unprotected_header_are_found() {
    let report = log_test(Verifies::NotPosition).inject([FaultKind::MisplacedSector]).explore();
    let state = finding(&report, "crash/damage/misplaced-sector/bad-data/log").state().unwrap();
    assert_eq!(state.read("log").unwrap(), [record(2), record(2), record(3)].concat());
    for (kind, id, text) in [
        (FaultKind::BitFlip, "crash/damage/bit-flip/bad-data/log", "bit 0 of byte 1 of log"),
        (FaultKind::CorruptRead, "crash/recovery/corrupt-read/log", "of byte 1 flipped"),
    ] {
        assert_contains(finding(&log_test(Verifies::NotFlag).inject([kind]).explore(), id), text);
    }
}

#[test]
fn losing_the_last_commit_fails_with_another_id_than_losing_an_older_one() {
    // The recovery takes damage in its last `dropped` records for a torn write, and drops them all.
    // Record 2 is acknowledged only after record 3 is synced.
    let explore = |dropped: usize| {
        let workload = |fs: &SimFs| -> StepResult {
            let mut log = fs.open_with("log", OpenOptions::new().append(true))?;
            for batch in [&[1][..], &[2, 3]] {
                for &number in batch {
                    log.write_all(&[number; 8])?;
                    log.sync_all()?;
                }
                for number in batch {
                    fs.acknowledge(number);
                }
            }
            Ok(())
        };
        let recover = move |fs: &SimFs| -> StepResult<usize> {
            let log = fs.read("log")?;
            let count = log.len().div_ceil(8);
            let good = (1..).zip(log.chunks(8)).take_while(|(n, bytes)| *bytes == [*n; 8]).count();
            match count - good {
                0 => Ok(count),
                1 if log.ends_with(&[0]) || !log.len().is_multiple_of(8) => Ok(good),
                bad if bad <= dropped => Ok(count.saturating_sub(dropped)),
                _ => Err("bad record".into()),
            }
        };
        let check = |count: usize, fs: &SimFs| {
            assert!(count >= fs.acknowledged().len(), "a record is gone");
            Ok(())
        };
        let test = CrashTest::new(workload, recover, check).setup(|fs| Ok(fs.write("log", "")?));
        test.depth(1).inject([FaultKind::BitFlip]).explore()
    };
    let ids = |report: &brownout_sim::Report| -> Vec<String> {
        let ids = report.findings().iter().map(|finding| finding.id().to_owned());
        ids.filter(|id| id.starts_with("crash/damage/")).collect()
    };
    let (report, id) = (explore(1), "crash/damage/bit-flip/last-commit/log");
    assert_eq!((report.verdict(), ids(&report)), (Verdict::Fail, vec![id.to_owned()]), "{report}");
    assert!(!finding(&report, id).is_warning());
    assert_contains(finding(&report, id), "id ends with `damage/bit-flip/last-commit/log`");
    assert_eq!(ids(&explore(2)), ["crash/damage/bit-flip/bad-data/log"]);
}

#[test]
fn an_armed_corrupt_read_varies_its_bit_and_damage_cannot_be_armed() {
    let fs = SimFs::new();
    fs.write("f", "abcd").unwrap();
    fs.inject(Fault::new(FaultKind::CorruptRead).lasting());
    assert_eq!([(); 2].map(|()| fs.read("f").unwrap()), [b"abbd", b"`bcd"]);
    assert_contains(panic_message(|| Fault::new(FaultKind::BitFlip)), "hits no call");
}

#[test]
fn a_partial_record_must_be_removed_when_the_disk_has_space_again() {
    let test = |removes_part: bool| {
        let workload = move |fs: &SimFs| -> StepResult {
            let mut log = fs.open_with("log", OpenOptions::new().append(true))?;
            for letter in [b'a', b'b'] {
                let size = log.size()?;
                if log.write_all(&[letter; 6000]).is_ok() {
                    log.sync_all()?;
                    fs.acknowledge(letter as char);
                } else if removes_part {
                    log.set_len(size).and_then(|()| log.sync_all())?;
                }
            }
            Ok(())
        };
        let check = |log: Vec<u8>, fs: &SimFs| {
            for letter in fs.acknowledged() {
                assert!(log.chunks(6000).any(|record| record == letter.repeat(6000).as_bytes()));
            }
            Ok(())
        };
        let test = CrashTest::new(workload, |fs| Ok(fs.read("log")?), check);
        let test = test.setup(|fs| Ok(fs.write("log", "")?)).depth(1).max_states(300);
        test.inject([FaultKind::Enospc, FaultKind::ShortWrite]).explore()
    };
    let report = test(true);
    assert_eq!(report.verdict(), Verdict::Pass, "{report}");
    let report = test(false);
    assert_contains(
        finding(&report, "crash/inject/failed-write/log"),
        "is cut short and then fails",
    );
}
