//! Checks that each of soak's detectors fails on a planted fault, and passes without one.

use super::{NBD_URI, planted};
use crate::support::TestEnv;

const MIB: u64 = 1 << 20;
const WHOLE_DISK: &str = "-r 0,4K -Z";

/// Each planted fault, with the disk size, the options, and the id and text of the first finding.
const FAULTS: [(&str, u64, &str, &str, &str); 31] = [
    ("high-word", 8192 * MIB, "-r 8388096,1K", "data/wrong-sector", "high word is ignored"),
    ("high-word", 8192 * MIB, "-r 10M,1K", "data/wrong-sector", "high word is ignored"),
    ("high-word", 8192 * MIB, "-r 512,1K", "data/wrong-sector", "high word is ignored"),
    ("high-sector", 4 << 40, "-r 5G,1K", "data/wrong-sector", "sector number is cut to 32 bits"),
    ("small", 64 * MIB, "-r 0,1K", "data/wrong-sector", "smaller than it says"),
    ("reads-next", 2 * MIB, WHOLE_DISK, "data/wrong-sector", "off-by-one"),
    (
        "drop-last",
        2 * MIB,
        WHOLE_DISK,
        "data/payload-mismatch",
        "the last sector of a write of 256",
    ),
    (
        "drop-last-rewrite",
        2 * MIB,
        "-r 0,4K --include straddle",
        "data/payload-mismatch",
        "the last sector",
    ),
    (
        "cuts-large",
        2 * MIB,
        WHOLE_DISK,
        "data/payload-mismatch",
        "the last sector of a write of 257",
    ),
    ("short-reads", 2 * MIB, WHOLE_DISK, "data/payload-mismatch", "is right when read by itself"),
    (
        "flips-once",
        2 * MIB,
        WHOLE_DISK,
        "data/payload-mismatch",
        "does not repeat is still a failure",
    ),
    ("lost-write", 64 * MIB, "-r 0,16K", "data/stale-generation", "acknowledged and lost"),
    ("lost-rewrite", 2 * MIB, WHOLE_DISK, "data/stale-generation", "still holds generation 1"),
    ("ignores-zero", 2 * MIB, WHOLE_DISK, "data/stale-generation", "its zeroing was acknowledged"),
    (
        "cuts-zeroing",
        2 * MIB,
        "-r 0,4K -M 128K",
        "data/stale-generation",
        "its zeroing was acknowledged",
    ),
    ("drops-zeros", 2 * MIB, WHOLE_DISK, "data/stale-generation", "zero-data"),
    ("noise-once", 2 * MIB, WHOLE_DISK, "data/header-corrupt", "never wrote"),
    (
        "trims-pages",
        2 * MIB,
        WHOLE_DISK,
        "data/header-corrupt",
        "a discard or zeroing that overreaches",
    ),
    ("read-error", 2 * MIB, WHOLE_DISK, "request/read-error", "failed with EIO"),
    (
        "no-trim",
        2 * MIB,
        WHOLE_DISK,
        "matrix/advertised",
        "discard is advertised and not implemented",
    ),
    (
        "writes-past-end",
        2 * MIB,
        WHOLE_DISK,
        "matrix/past-end-write",
        "silently accepted past the end",
    ),
    ("writes-past-end", 2 * MIB, "-r 512,2K --write-past-end", "matrix/past-end-write", "accepted"),
    ("reads-past-end", 2 * MIB, WHOLE_DISK, "matrix/past-end", "returned data from past the end"),
    ("checks-low-word", 2 * MIB, WHOLE_DISK, "matrix/high-word", "high bits are ignored"),
    ("rounds-down", 2 * MIB, WHOLE_DISK, "matrix/unaligned-offset", "returned other bytes"),
    ("accepts-anything", 2 * MIB, WHOLE_DISK, "matrix/random-cmd", "answered with success"),
    ("shrinks", 2 * MIB, WHOLE_DISK, "matrix/reopen", "has 4095 sectors"),
    (
        "fickle",
        2 * MIB,
        "-r 0,4K --include high-word",
        "pin/high-word.simple",
        "was EINVAL, and is ENOSPC",
    ),
    ("wrong-cookie", 2 * MIB, WHOLE_DISK, "target/protocol", "cookie"),
    (
        "poisoned",
        2 * MIB,
        "-r 0,4K --reconnect 9",
        "target/lost",
        "each connection that it is sent on",
    ),
    ("dies", 2 * MIB, WHOLE_DISK, "target/lost", "add --reconnect"),
];

#[test]
fn each_planted_fault_is_diagnosed() {
    for (fault, size, options, id, words) in FAULTS {
        let env = TestEnv::new();
        planted::serve(&env, fault, size);
        let ran = env.soak(NBD_URI, &format!("{options} -e -s 1 -w 1 -q 1"));
        assert_eq!(ran.ids("fail").first(), Some(&id), "{fault}:\n{}", ran.text);
        ran.is("FAIL").says(words);
    }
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
            ran.count("operations_count") >= 1500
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
        .soak(NBD_URI, "-r 0,4K --evidence evidence")
        .says("read 1, over a5")
        .says("read 2, over 5a");
    assert!(ran.note("data/stale-generation", "run again").contains("-w 1 -q 1 -s "));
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
    let requests = |seed: u64| {
        let env = TestEnv::new();
        let disk = planted::serve(&env, "none", 2 * MIB);
        env.soak(NBD_URI, &format!("-r 0,4K -M 8K -w 1 -q 1 -s {seed} --operations 21000"))
            .is("PASS")
            .says("over 2 rounds")
            .says("1 periodic audit;");
        disk.lock()
            .unwrap()
            .requests
            .iter()
            .filter(|request| request.0 != 2)
            .copied()
            .collect::<Vec<_>>()
    };
    let first = requests(1);
    assert!(first == requests(1) && first != requests(2));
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
    env.soak(NBD_URI, "-r 0,4K --expect known.toml")
        .is("COULD-NOT-RUN")
        .says("ended the run early");
}

#[test]
fn a_discard_that_wraps_at_4_gib_is_detected() {
    let env = TestEnv::new();
    planted::serve(&env, "trim-wraps", 8192 * MIB);
    env.soak(NBD_URI, "-r 0,1K --exclude *").is("PASS");
    env.soak(NBD_URI, "-r 8M,1K").fails_with(&["matrix/discard"]).says("wraps at 32 bits");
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
