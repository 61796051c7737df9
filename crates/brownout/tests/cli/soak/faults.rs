//! Each detector, seen to fail on a planted fault and to pass without it.

use super::{NBD, planted};
use crate::support::Lab;

const MIB: u64 = 1 << 20;
const WHOLE: &str = "-r 0,4K -Z";

/// A fault, the disk's size, options, and the id and the words of the first finding.
const FAULTS: [(&str, u64, &str, &str, &str); 31] = [
    ("high-word", 8192 * MIB, "-r 8388096,1K", "data/wrong-sector", "high word is ignored"),
    ("high-word", 8192 * MIB, "-r 10M,1K", "data/wrong-sector", "high word is ignored"),
    ("high-word", 8192 * MIB, "-r 512,1K", "data/wrong-sector", "high word is ignored"),
    ("high-sector", 4 << 40, "-r 5G,1K", "data/wrong-sector", "sector number is cut to 32 bits"),
    ("small", 64 * MIB, "-r 0,1K", "data/wrong-sector", "smaller than it says"),
    ("reads-next", 2 * MIB, WHOLE, "data/wrong-sector", "off-by-one"),
    ("drop-last", 2 * MIB, WHOLE, "data/payload-mismatch", "the last sector of a write of 256"),
    (
        "drop-last-rewrite",
        2 * MIB,
        "-r 0,4K --include straddle",
        "data/payload-mismatch",
        "the last sector",
    ),
    ("cuts-large", 2 * MIB, WHOLE, "data/payload-mismatch", "the last sector of a write of 257"),
    ("short-reads", 2 * MIB, WHOLE, "data/payload-mismatch", "is right when read by itself"),
    ("flips-once", 2 * MIB, WHOLE, "data/payload-mismatch", "does not repeat is still a failure"),
    ("lost-write", 64 * MIB, "-r 0,16K", "data/stale-generation", "acknowledged and lost"),
    ("lost-rewrite", 2 * MIB, WHOLE, "data/stale-generation", "still holds generation 1"),
    ("ignores-zero", 2 * MIB, WHOLE, "data/stale-generation", "its zeroing was acknowledged"),
    (
        "cuts-zeroing",
        2 * MIB,
        "-r 0,4K -M 128K",
        "data/stale-generation",
        "its zeroing was acknowledged",
    ),
    ("drops-zeros", 2 * MIB, WHOLE, "data/stale-generation", "zero-data"),
    ("noise-once", 2 * MIB, WHOLE, "data/header-corrupt", "never wrote"),
    ("trims-pages", 2 * MIB, WHOLE, "data/header-corrupt", "a discard or zeroing that overreaches"),
    ("read-error", 2 * MIB, WHOLE, "request/read-error", "failed with EIO"),
    ("no-trim", 2 * MIB, WHOLE, "matrix/advertised", "discard is advertised and not implemented"),
    ("writes-past-end", 2 * MIB, WHOLE, "matrix/past-end-write", "silently accepted past the end"),
    ("writes-past-end", 2 * MIB, "-r 512,2K --write-past-end", "matrix/past-end-write", "accepted"),
    ("reads-past-end", 2 * MIB, WHOLE, "matrix/past-end", "returned data from past the end"),
    ("checks-low-word", 2 * MIB, WHOLE, "matrix/high-word", "high bits are ignored"),
    ("rounds-down", 2 * MIB, WHOLE, "matrix/unaligned-offset", "returned other bytes"),
    ("accepts-anything", 2 * MIB, WHOLE, "matrix/random-cmd", "answered with success"),
    ("shrinks", 2 * MIB, WHOLE, "matrix/reopen", "has 4095 sectors"),
    (
        "fickle",
        2 * MIB,
        "-r 0,4K --include high-word",
        "pin/high-word.simple",
        "was EINVAL, and is ENOSPC",
    ),
    ("wrong-cookie", 2 * MIB, WHOLE, "target/protocol", "cookie"),
    (
        "poisoned",
        2 * MIB,
        "-r 0,4K --reconnect 9",
        "target/lost",
        "each connection that it is sent on",
    ),
    ("dies", 2 * MIB, WHOLE, "target/lost", "add --reconnect"),
];

#[test]
fn each_planted_fault_is_named() {
    for (fault, size, options, id, words) in FAULTS {
        let lab = Lab::new();
        planted::serve(&lab, fault, size);
        let ran = lab.soak(NBD, &format!("{options} -e -s 1 -w 1 -q 1"));
        assert_eq!(ran.ids("fail").first(), Some(&id), "{fault}:\n{}", ran.text);
        ran.is("FAIL").says(words);
    }
}

#[test]
fn a_sound_server_passes_even_if_it_hangs_up_on_what_is_invalid() {
    for (fault, size, options) in [
        ("none", 2 * MIB, WHOLE),
        ("hangs-up", 2 * MIB, WHOLE),
        ("refuses-and-hangs-up", 2 * MIB, WHOLE),
        ("none", 4 << 40, "-r 8388096,1K -B -Z"),
        ("none", 4 << 40, "-r 4294966784,1K -B"),
        ("none", 512, "-r 0,1 -Z"),
        ("none", 2 * MIB + 100, "-r 4093,3 -Z -M 512"),
    ] {
        let lab = Lab::new();
        planted::serve(&lab, fault, size);
        let ran = lab.soak(NBD, options).is("PASS");
        assert!(
            ran.count("operations_count") >= 1500
                && ran.count("verified_bytes") > 0
                && ran.count("soak_ns") > 0
        );
    }
}

#[test]
fn a_report_has_both_reads_and_the_operations_that_touched_the_sector_first() {
    let lab = Lab::new();
    planted::serve(&lab, "lost-write", 2 * MIB);
    let ran = lab
        .soak(NBD, "-r 0,4K --evidence evidence")
        .says("read 1, over a5")
        .says("read 2, over 5a");
    assert!(ran.note("data/stale-generation", "run again").contains("-w 1 -q 1 -s "));
    let listing = lab.read("evidence/data-stale-generation.txt");
    let marks: String = listing.lines().skip(1).map(|line| &line[..1]).collect();
    assert!(marks.starts_with("**") && !marks.contains(" *"), "{listing}");
    lab.run(&["verify", "evidence"]).is("PASS");
}

#[test]
fn the_data_of_a_run_with_the_same_seed_does_not_pass_for_this_ones() {
    let lab = Lab::new();
    planted::serve(&lab, "lost-rewrite", 2 * MIB);
    lab.soak(NBD, "-r 0,4K -s 1");
    lab.soak(NBD, "-r 0,4K -s 1")
        .finds(&["data/stale-generation"])
        .says("still holds an earlier run's data");
}

#[test]
fn the_watchdog_names_a_request_that_never_returns() {
    let lab = Lab::new();
    let disk = planted::serve(&lab, "hang", 2 * MIB);
    let ran = lab.soak(NBD, "-r 0,4K -W 3 --operations 1G").finds(&["request/hang"]);
    assert!(ran.note("request/hang", "request").starts_with("number "));
    assert!(disk.lock().unwrap().requests.len() > 1000, "the others went on");
}

#[test]
fn one_request_at_a_time_repeats_from_the_seed_with_the_promised_mix() {
    let requests = |seed: u64| {
        let lab = Lab::new();
        let disk = planted::serve(&lab, "none", 2 * MIB);
        lab.soak(NBD, &format!("-r 0,4K -M 8K -w 1 -q 1 -s {seed} --operations 21000"))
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
fn a_reconnection_forgives_what_was_not_flushed() {
    let lab = Lab::new();
    planted::serve(&lab, "restarts", 2 * MIB);
    let ran = lab
        .soak(NBD, "-r 0,4K --operations 500 --reconnect 30 --ledger ledger --include past-end")
        .is("PASS");
    assert!(ran.count("reconnections_count") > 0);
    lab.sh("touch cut");
    lab.run(&["soak", NBD, "--verify-only", "--ledger", "ledger"]).is("PASS");
}

#[test]
fn an_expected_failure_that_ends_the_run_is_no_pass() {
    let lab = Lab::new();
    planted::serve(&lab, "dies", 2 * MIB);
    std::fs::write(
        lab.path("known.toml"),
        "version = 1\n[[expect]]\nid = 'target/lost'\nreason = 'known'\n",
    )
    .unwrap();
    lab.soak(NBD, "-r 0,4K --expect known.toml").is("COULD-NOT-RUN").says("ended the run early");
}

#[test]
fn a_discard_that_wraps_is_seen_in_the_data_that_it_takes() {
    let lab = Lab::new();
    planted::serve(&lab, "trim-wraps", 8192 * MIB);
    lab.soak(NBD, "-r 0,1K --exclude *").is("PASS");
    lab.soak(NBD, "-r 8M,1K").finds(&["matrix/discard"]).says("wraps at 32 bits");
}

#[test]
fn a_partial_range_gets_no_write_outside_it_but_the_one_past_the_end_that_was_allowed() {
    for (option, expected) in [("", &[][..]), (" --write-past-end", &[2 * MIB])] {
        let lab = Lab::new();
        let disk = planted::serve(&lab, "none", 2 * MIB);
        lab.soak(NBD, &format!("-r 0,2K -Z --operations 50{option}")).is("PASS");
        let requests = disk.lock().unwrap().requests.clone();
        let outside = requests.iter().filter(|&&(command, _, offset, len)| {
            matches!(command, 1 | 4 | 6) && offset + len as u64 > MIB
        });
        let mut offsets: Vec<u64> = outside.map(|request| request.2).collect();
        offsets.dedup();
        assert_eq!(offsets, expected);
    }
}
