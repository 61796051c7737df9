//! Checks that each of soak's detectors fails on a planted fault, and passes without one.

use super::{NBD_URI, failure_messages, planted};
use crate::snapshot::assert_snapshot;
use crate::support::TestEnv;

const MIB: u64 = 1 << 20;
const WHOLE_DISK: &str = "-r 0,4K -Z";

/// Each planted fault, with the disk size, the options, and the id of the first finding.
const FAULTS: [(&str, u64, &str, &str); 31] = [
    ("high-word", 8192 * MIB, "-r 8388096,1K", "data/wrong-sector"),
    ("high-word", 8192 * MIB, "-r 10M,1K", "data/wrong-sector"),
    ("high-word", 8192 * MIB, "-r 512,1K", "data/wrong-sector"),
    ("high-sector", 4 << 40, "-r 5G,1K", "data/wrong-sector"),
    ("small", 64 * MIB, "-r 0,1K", "data/wrong-sector"),
    ("reads-next", 2 * MIB, WHOLE_DISK, "data/wrong-sector"),
    ("drop-last", 2 * MIB, WHOLE_DISK, "data/payload-mismatch"),
    ("drop-last-rewrite", 2 * MIB, "-r 0,4K --include straddle", "data/payload-mismatch"),
    ("cuts-large", 2 * MIB, WHOLE_DISK, "data/payload-mismatch"),
    ("short-reads", 2 * MIB, WHOLE_DISK, "data/payload-mismatch"),
    ("flips-once", 2 * MIB, WHOLE_DISK, "data/payload-mismatch"),
    ("lost-write", 64 * MIB, "-r 0,16K", "data/stale-generation"),
    ("lost-rewrite", 2 * MIB, WHOLE_DISK, "data/stale-generation"),
    ("ignores-zero", 2 * MIB, WHOLE_DISK, "data/stale-generation"),
    ("cuts-zeroing", 2 * MIB, "-r 0,4K -M 128K", "data/stale-generation"),
    ("drops-zeros", 2 * MIB, WHOLE_DISK, "data/stale-generation"),
    ("noise-once", 2 * MIB, WHOLE_DISK, "data/header-corrupt"),
    ("trims-pages", 2 * MIB, WHOLE_DISK, "data/header-corrupt"),
    ("read-error", 2 * MIB, WHOLE_DISK, "request/read-error"),
    ("no-trim", 2 * MIB, WHOLE_DISK, "matrix/advertised"),
    ("writes-past-end", 2 * MIB, WHOLE_DISK, "matrix/past-end-write"),
    ("writes-past-end", 2 * MIB, "-r 512,2K --write-past-end", "matrix/past-end-write"),
    ("reads-past-end", 2 * MIB, WHOLE_DISK, "matrix/past-end"),
    ("checks-low-word", 2 * MIB, WHOLE_DISK, "matrix/high-word"),
    ("rounds-down", 2 * MIB, WHOLE_DISK, "matrix/unaligned-offset"),
    ("accepts-anything", 2 * MIB, WHOLE_DISK, "matrix/random-cmd"),
    ("shrinks", 2 * MIB, WHOLE_DISK, "matrix/reopen"),
    ("fickle", 2 * MIB, "-r 0,4K --include high-word", "pin/high-word.simple"),
    ("wrong-cookie", 2 * MIB, WHOLE_DISK, "target/protocol"),
    ("poisoned", 2 * MIB, "-r 0,4K --reconnect 9", "target/lost"),
    ("dies", 2 * MIB, WHOLE_DISK, "target/lost"),
];

#[test]
fn each_planted_fault_is_diagnosed() {
    let mut findings = String::new();
    for (fault, size, options, id) in FAULTS {
        let env = TestEnv::new();
        planted::serve(&env, fault, size);
        let ran = env.soak(NBD_URI, &format!("{options} -e -s 1 -w 1 -q 1 --operations 1500"));
        assert_eq!(ran.ids("fail").first(), Some(&id), "{fault}:\n{}", ran.text);
        let finding = ran.is("FAIL").checks(&[id]);
        // The socket's error depends on timing, and the omitted lines hold times or random bytes.
        let mut lines = finding.lines();
        let headline = lines.next().unwrap().split_inclusive(" was lost").next().unwrap();
        findings += &format!("{fault} {options}\n  {headline}\n");
        let labels = ["likely cause:", "read again:", "seen in:", "next:"];
        for line in lines.filter(|line| labels.iter().any(|it| line.trim().starts_with(it))) {
            findings += &format!("{line}\n");
        }
    }
    assert_snapshot(&findings);
}

#[test]
fn a_correct_server_passes_even_if_it_disconnects_on_invalid_requests() {
    for (fault, size, options) in [
        ("none", 2 * MIB, WHOLE_DISK),
        ("hangs-up", 2 * MIB, WHOLE_DISK),
        ("refuses-and-hangs-up", 2 * MIB, WHOLE_DISK),
        ("none", 4 << 40, "-r 8388096,1K -B -Z"),
        ("none", 4 << 40, "-r 4294966784,1K -B"),
        ("none", 512, "-r 0,1 -Z"),
        ("none", 2 * MIB + 100, "-r 4093,3 -Z -M 512"),
    ] {
        let env = TestEnv::new();
        planted::serve(&env, fault, size);
        let ran = env.soak(NBD_URI, options).is("PASS");
        assert!(
            ran.count("operations_count") >= 400
                && ran.count("verified_bytes") > 0
                && ran.count("soak_ns") > 0
        );
    }
}

#[test]
fn a_finding_shows_both_reads_and_lists_the_overlapping_requests_first() {
    let env = TestEnv::new();
    planted::serve(&env, "lost-write", 2 * MIB);
    let ran = env
        .soak(NBD_URI, "-r 0,4K -s 7 --operations 1500 --evidence evidence")
        .says("read 1, over a5")
        .says("read 2, over 5a");
    let again = ran.note("data/stale-generation", "run again");
    assert!(again.ends_with("-w 1 -q 1 -s 7 -t 60s --operations 1500 -W 60s"), "{again}");
    let listing = env.read("evidence/data-stale-generation.txt");
    let marks: String = listing.lines().skip(1).map(|line| &line[..1]).collect();
    assert!(marks.starts_with("**") && !marks.contains(" *"), "{listing}");
    env.run(&["verify", "evidence"]).is("PASS");
}

#[test]
fn data_left_by_an_earlier_run_with_the_same_seed_is_detected() {
    let env = TestEnv::new();
    planted::serve(&env, "lost-rewrite", 2 * MIB);
    env.soak(NBD_URI, "-r 0,4K -s 1");
    env.soak(NBD_URI, "-r 0,4K -s 1")
        .fails_with(&["data/stale-generation"])
        .says("still holds an earlier run's data");
}

#[test]
fn the_watchdog_names_a_request_that_never_returns() {
    let env = TestEnv::new();
    let disk = planted::serve(&env, "hang", 2 * MIB);
    let ran = env.soak(NBD_URI, "-r 0,4K -W 3 --operations 1G").fails_with(&["request/hang"]);
    assert!(ran.note("request/hang", "request").starts_with("number "));
    assert!(disk.lock().unwrap().requests.len() > 1000, "the other requests continued");
}

#[test]
fn a_sequential_run_repeats_from_its_seed_with_the_documented_mix() {
    let requests = |seed: u64, count: u64| {
        let env = TestEnv::new();
        let disk = planted::serve(&env, "none", 2 * MIB);
        let options = format!("-r 0,4K -M 8K -w 1 -q 1 -s {seed} --operations {count}");
        let ran = env.soak(NBD_URI, &options).is("PASS");
        assert_eq!(ran.count("matrix_passes_count"), 1 + count / 20_000);
        assert_eq!(ran.count("periodic_audits_count"), count / 20_000);
        disk.lock()
            .unwrap()
            .requests
            .iter()
            .filter(|request| request.0 != 2)
            .copied()
            .collect::<Vec<_>>()
    };
    let first = requests(1, 21_000);
    assert!(first == requests(1, 21_000) && requests(1, 50) != requests(2, 50));
    let percent = |command: u16| {
        first[5000..15_000].iter().filter(|request| request.0 == command).count() / 100
    };
    assert!((43..=47).contains(&percent(0)) && (43..=47).contains(&percent(1)));
}

#[test]
fn unflushed_writes_may_be_lost_in_a_reconnection() {
    let env = TestEnv::new();
    planted::serve(&env, "restarts", 2 * MIB);
    let ran = env
        .soak(NBD_URI, "-r 0,4K --operations 500 --reconnect 30 --ledger ledger --include past-end")
        .is("PASS");
    assert!(ran.count("reconnections_count") > 0);
    env.sh("touch cut");
    env.run(&["soak", NBD_URI, "--verify-only", "--ledger", "ledger"]).is("PASS");
}

#[test]
fn an_expected_failure_that_ends_the_run_is_could_not_run() {
    let env = TestEnv::new();
    planted::serve(&env, "dies", 2 * MIB);
    std::fs::write(
        env.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'target/lost'\nreason = 'known'\n",
    )
    .unwrap();
    let ran = env.soak(NBD_URI, "-r 0,4K --operations 1500 --expect known.toml");
    assert_snapshot(&ran.is("COULD-NOT-RUN").checks(&["soak/incomplete"]));
}

#[test]
fn a_discard_that_wraps_at_4_gib_is_detected() {
    let env = TestEnv::new();
    planted::serve(&env, "trim-wraps", 8192 * MIB);
    env.soak(NBD_URI, "-r 0,1K --exclude * -s 1 -w 1 -q 1").is("PASS");
    let ran = env.soak(NBD_URI, "-r 8M,1K -e").fails_with(&["matrix/discard"]);
    assert_snapshot(&failure_messages(&ran));
}

#[test]
fn no_write_leaves_a_partial_range_except_with_write_past_end() {
    for (option, expected) in [("", &[][..]), (" --write-past-end", &[2 * MIB])] {
        let env = TestEnv::new();
        let disk = planted::serve(&env, "none", 2 * MIB);
        env.soak(NBD_URI, &format!("-r 0,2K -Z --operations 50{option}")).is("PASS");
        let requests = disk.lock().unwrap().requests.clone();
        let outside = requests.iter().filter(|&&(command, _, offset, len)| {
            matches!(command, 1 | 4 | 6) && offset + len as u64 > MIB
        });
        let mut offsets: Vec<u64> = outside.map(|request| request.2).collect();
        offsets.dedup();
        assert_eq!(offsets, expected);
    }
}
