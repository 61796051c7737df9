//! Runs brownout and its peers in turn, and compares them.

use std::process::{Command, Stdio};
use std::time::Instant;

const ROUNDS: usize = 7;

/// Runs `command` quietly, and returns how many seconds it took. It must succeed.
pub(crate) fn timed(command: &mut Command) -> f64 {
    let started = Instant::now();
    assert!(
        command.stdin(Stdio::null()).stdout(Stdio::null()).status().unwrap().success(),
        "{command:?}"
    );
    started.elapsed().as_secs_f64()
}

/// Measures both sides in turn, and prints their medians and the spread of their ratio.
pub(crate) fn compare(
    what: &str,
    unit: &str,
    names: [&str; 2],
    target: &str,
    round: impl FnMut() -> [f64; 2],
) {
    compare_over(ROUNDS, what, unit, names, target, round);
}

/// As [`compare`], over `count` rounds.
pub(crate) fn compare_over(
    count: usize,
    what: &str,
    unit: &str,
    names: [&str; 2],
    target: &str,
    mut round: impl FnMut() -> [f64; 2],
) {
    let rounds: Vec<[f64; 2]> = (0..count).map(|_| round()).collect();
    let sorted = |of: fn(&[f64; 2]) -> f64| {
        let mut values: Vec<f64> = rounds.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let (ours, theirs, ratios) =
        (sorted(|round| round[0]), sorted(|round| round[1]), sorted(|round| round[0] / round[1]));
    let [ours, theirs, ratio] = [&ours, &theirs, &ratios].map(|values| values[count / 2]);
    println!(
        "  {what}: {} {ours:.0} {unit}, {} {theirs:.0} {unit}; ratio {ratio:.2} ({:.2} to {:.2}), target {target}",
        names[0],
        names[1],
        ratios[0],
        ratios[count - 1]
    );
}
