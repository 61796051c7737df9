//! Tests of the faults that a user arms with `SimFs::inject`.

use std::io::{ErrorKind, Read, Write};

use brownout_sim::{Call, Crash, Fault, FaultKind, File, Fs, SimFs};

use crate::{assert_contains, panic_message};

/// Which of six writes to `path` fail.
fn failures(fs: &SimFs, path: &str) -> Vec<usize> {
    let mut file = fs.create(path).unwrap();
    (1..=6).filter(|_| file.write(b"x").is_err()).collect()
}

#[test]
fn a_fault_selects_calls_by_kind_path_and_occurrence_and_can_persist() {
    let on_writes = || Fault::new(FaultKind::Eio).on(Call::Write);
    let under = |faults: &[Fault]| {
        let fs = SimFs::new();
        faults.iter().for_each(|fault| drop(fs.inject(fault.clone())));
        [failures(&fs, "a.db"), failures(&fs, "/./b.log")]
    };
    assert_eq!(under(&[on_writes()]), [vec![1], vec![]]);
    assert_eq!(under(&[on_writes().path("*.log").nth(2)]), [vec![], vec![2]]);
    assert_eq!(under(&[on_writes().lasting().nth(11)]), [vec![], vec![5, 6]]);
    assert_eq!(
        under(&[on_writes().nth(2), on_writes().nth(3).path("/a.db")]),
        [vec![2, 3], vec![]]
    );
}

#[test]
fn a_fault_counts_how_often_it_fired_and_can_be_lifted() {
    let fs = SimFs::new();
    let [full, idle] =
        [Fault::new(FaultKind::Enospc).lasting(), Fault::error(ErrorKind::TimedOut).path("other")]
            .map(|fault| fs.inject(fault));
    assert_eq!(fs.create("f").unwrap_err().kind(), ErrorKind::StorageFull);
    assert!(!fs.exists("f").unwrap());
    full.lift();
    assert_eq!((failures(&fs, "f"), full.fired(), idle.fired()), (vec![], 1, 0));
}

#[test]
fn random_faults_follow_the_seed_and_are_independent() {
    let run = |seed, with_other: bool| {
        let fs = SimFs::new().with_seed(seed);
        let fault = fs.inject(Fault::new(FaultKind::Eio).on(Call::Write).chance(0.25).lasting());
        fs.inject(
            Fault::new(FaultKind::LyingFileSync)
                .chance(if with_other { 0.5 } else { 0.0 })
                .lasting(),
        );
        let mut file = fs.create("f").unwrap();
        let failed: Vec<bool> =
            (0..1000).map(|_| file.sync_all().and(file.write(b"x")).is_err()).collect();
        assert!((200..300).contains(&fault.fired()), "{}", fault.fired());
        failed
    };
    assert_eq!(run(1, false), run(1, true));
    assert_ne!(run(1, false), run(2, false));
}

#[test]
fn short_and_corrupt_reads_leave_the_file_unchanged() {
    let (fs, mut bytes) = (SimFs::new(), [0; 8]);
    fs.write("f", "abcd").unwrap();
    fs.inject(Fault::new(FaultKind::ShortRead).lasting());
    assert_eq!(fs.open("f").unwrap().read(&mut bytes).unwrap(), 2);
    assert_eq!(fs.read("f").unwrap(), b"abcd");
    let fs = fs.fork();
    fs.inject(Fault::new(FaultKind::CorruptRead));
    assert_eq!([(); 2].map(|()| fs.read("f").unwrap()), [b"abbd", b"abcd"]);
}

#[test]
fn a_short_write_returns_its_length_and_a_torn_write_fails_part_way() {
    let fs = SimFs::new();
    let mut file = fs.create("f").unwrap();
    fs.inject(Fault::new(FaultKind::ShortWrite));
    assert_eq!(file.write(&[1; 100]).unwrap(), 50);
    fs.inject(Fault::torn_write());
    assert!(file.write_all(&[2; 2000]).is_err());
    assert_eq!(file.size().unwrap(), 1024);
}

#[test]
fn file_and_directory_syncs_are_dropped_independently() {
    let after = |kind| {
        let fs = SimFs::new();
        fs.publish("f", "old").unwrap();
        fs.inject(Fault::new(kind));
        fs.publish("f", "new").unwrap();
        fs.crash(Crash::LoseAll).read_to_string("f").unwrap()
    };
    assert_eq!(
        [FaultKind::LyingFileSync, FaultKind::LyingDirSync, FaultKind::ShortRead].map(after),
        ["", "old", "new"]
    );
}

#[test]
fn a_failed_sync_drops_its_pages_permanently() {
    let fs = SimFs::new();
    let file = fs.create("f").unwrap();
    file.write_all_at(b"old", 0).unwrap();
    fs.sync_everything();
    fs.inject(Fault::new(FaultKind::Eio).on(Call::SyncFile));
    file.write_all_at(b"new", 0).unwrap();
    assert!(file.sync_all().is_err() && file.sync_all().is_ok());
    assert_eq!(
        [fs.read("f").unwrap(), fs.crash(Crash::LoseAll).read("f").unwrap()],
        [b"new", b"old"]
    );
}

#[test]
fn an_open_file_matches_by_its_current_name_and_a_dot_matches_the_root() {
    let fs = SimFs::new();
    let mut file = fs.create_dir("d").and(fs.create("d/f")).unwrap();
    fs.inject(Fault::new(FaultKind::Eio).path("e/f"));
    fs.inject(Fault::new(FaultKind::Eio).on(Call::SyncDir).path("."));
    assert!(file.write(b"x").is_ok() && fs.rename("d", "e").is_ok() && file.write(b"x").is_err());
    assert!(fs.sync_dir("e").is_ok() && fs.sync_dir("e/..").is_err());
}

#[test]
fn a_fault_that_could_never_fire_panics() {
    let eio = || Fault::new(FaultKind::Eio);
    assert_contains(
        panic_message(|| Fault::new(FaultKind::ShortRead).on(Call::Rename)),
        "Rename never has this fault",
    );
    assert_contains(panic_message(|| eio().nth(0)), "counted from 1");
    assert_contains(panic_message(|| eio().chance(f64::NAN)), "from 0 to 1");
    assert_contains(panic_message(|| eio().path("[")), "unclosed character class");
}

#[test]
fn a_staged_file_whose_write_has_failed_is_not_published() {
    let fs = SimFs::new();
    fs.create_dir("d").and(fs.publish("d/f", "old")).unwrap();
    fs.inject(Fault::torn_write().path("d"));
    let mut staged = fs.stage("d/f").unwrap();
    assert!(staged.write_all(b"newnew").is_err() && staged.publish().is_err());
    assert_eq!((fs.read("d/f").unwrap(), fs.read_dir("d").unwrap().len()), (b"old".into(), 1));
}
