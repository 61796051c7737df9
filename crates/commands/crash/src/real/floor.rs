//! The coverage floor of `crash --on`: the crash images that must be mounted before a pass.
//!
//! At each kind of crash point, and at each flush during the operation before it, these are:
//! the image with only the flushed writes, the image with every write that had been issued, and
//! the images with only the first or all but the first of the writes in flight.

use std::collections::HashSet;

use brownout_block::{Cut, Entry, Tape};
use brownout_model::Point;

/// The images for `points`. `stamps` has, for each operation, the length of the log after it.
pub(super) fn cuts(tape: &Tape, stamps: &[usize], points: &[Point]) -> Vec<Cut> {
    let entries = &tape.log.entries;
    let stamp = |point: usize| point.checked_sub(1).map_or(0, |op| stamps[op]);
    let (mut flushed, mut partial) = (Vec::new(), Vec::new());
    for point in points.iter().map(|point| point.index()) {
        // The last point also stands for all that is written after the workload has ended.
        let last = if point == stamps.len() { entries.len() } else { stamp(point) };
        let flushes =
            (stamp(point.saturating_sub(1))..last).filter(|&end| entries[end] == Entry::Flush);
        for end in flushes.chain([stamp(point), last]) {
            let bare = tape.barest(end);
            let in_flight: Vec<_> = (bare.flushed..end)
                .filter_map(|index| Some((index, entries[index].span()?)))
                .collect();
            let whole = Cut { kept: in_flight.clone(), ..bare };
            if let Some(&(first, _)) = in_flight.first() {
                partial.extend(tape.with(&bare, first));
                // `with` refuses an image that no disk could leave.
                let is_due = bare.kept.iter().any(|&(index, _)| index == first);
                if let Some(&(last, _)) = in_flight[1..].last().filter(|_| !is_due) {
                    partial.extend(tape.with(&Cut { kept: in_flight[1..].to_vec(), ..bare }, last));
                }
                partial.push(whole);
            }
            flushed.push(bare);
        }
    }
    let mut seen = HashSet::new();
    flushed.into_iter().chain(partial).filter(|cut| seen.insert(cut.clone())).collect()
}
