//! The coverage floor of `crash --on`: the crash images that must be mounted before a pass.
//!
//! For each kind of crash point, and each flush during the operation before it, the floor has: the
//! image with only the flushed writes, the image with every issued write, the image with only the
//! first in-flight write, and the image with all in-flight writes but the first.

use std::collections::HashSet;

use brownout_block::{BlockCrash, BlockTrace, WriteLogEntry};
use brownout_model::CrashPoint;

/// Lists the floor's crashes for `points`. `log_positions` gives the length of the block log after
/// each operation.
pub(super) fn crashes(
    block_trace: &BlockTrace,
    log_positions: &[usize],
    points: &[CrashPoint],
) -> Vec<BlockCrash> {
    let entries = &block_trace.log.entries;
    let position = |point: usize| point.checked_sub(1).map_or(0, |op| log_positions[op]);
    let (mut flushed, mut partial) = (Vec::new(), Vec::new());
    for point in points.iter().map(|point| point.index()) {
        // The last point also covers everything that is written after the workload has ended.
        let last = if point == log_positions.len() { entries.len() } else { position(point) };
        let flushes = (position(point.saturating_sub(1))..last)
            .filter(|&end| entries[end] == WriteLogEntry::Flush);
        for end in flushes.chain([position(point), last]) {
            let minimal = block_trace.minimal_crash(end);
            let in_flight: Vec<_> = (minimal.flushed..end)
                .filter_map(|index| Some((index, entries[index].span()?)))
                .collect();
            let complete = BlockCrash { persisted: in_flight.clone(), ..minimal };
            if let Some(&(first, _)) = in_flight.first() {
                partial.extend(block_trace.with_write(&minimal, first));
                // Adding a write fails if no real disk could leave the resulting image.
                let is_durable = minimal.persisted.iter().any(|&(index, _)| index == first);
                if let Some(&(last, _)) = in_flight[1..].last().filter(|_| !is_durable) {
                    let rest = BlockCrash { persisted: in_flight[1..].to_vec(), ..minimal };
                    partial.extend(block_trace.with_write(&rest, last));
                }
                partial.push(complete);
            }
            flushed.push(minimal);
        }
    }
    let mut seen = HashSet::new();
    flushed.into_iter().chain(partial).filter(|crash| seen.insert(crash.clone())).collect()
}
