//! Reports the workload's I/O counts (opens, reads, writes, syncs) and its redundant syncs.

use brownout_base::{Reporter, pluralize};
use brownout_model::{DataDirReadCounts, Timeline, TraceIoCounts};

use crate::explain::{describe_op, describe_origin};

const MAX_REDUNDANT_SHOWN: usize = 5;

pub(crate) fn report(timeline: &Timeline, reads: DataDirReadCounts, reporter: &Reporter) {
    let receipt = TraceIoCounts::new(timeline);
    let redundant: u64 = receipt.redundant_syncs.iter().map(|(_, count)| count).sum();
    for (name, value) in [
        ("operations_count", u64::from(timeline.end().0)),
        ("opens_count", reads.opens),
        ("reads_count", reads.reads),
        ("read_bytes", reads.read_bytes),
        ("writes_count", receipt.writes),
        ("written_bytes", receipt.written_bytes),
        ("file_syncs_count", receipt.file_syncs),
        ("directory_syncs_count", receipt.directory_syncs),
        ("filesystem_syncs_count", receipt.filesystem_syncs),
        ("idle_syncs_count", redundant),
        ("renames_count", receipt.renames),
        ("removes_count", receipt.removes),
    ] {
        reporter.count(name, value);
    }
    let with_bytes = |count: u64, noun: &str, bytes: u64| {
        format!("{} ({})", pluralize(count, noun), pluralize(bytes, "byte"))
    };
    let mut work = vec![
        pluralize(reads.opens, "open"),
        with_bytes(reads.reads, "read", reads.read_bytes),
        with_bytes(receipt.writes, "write", receipt.written_bytes),
        pluralize(receipt.file_syncs, "file sync"),
        pluralize(receipt.directory_syncs, "directory sync"),
    ];
    if receipt.filesystem_syncs > 0 {
        work.push(pluralize(receipt.filesystem_syncs, "filesystem sync"));
    }
    work.extend([pluralize(receipt.renames, "rename"), pluralize(receipt.removes, "remove")]);
    reporter.note("work", work.join(", "));
    if redundant > 0 {
        let mut text =
            format!("{} made nothing durable in this run:", pluralize(redundant, "sync"));
        for &(op, count) in receipt.redundant_syncs.iter().take(MAX_REDUNDANT_SHOWN) {
            let (sync, origin) = (describe_op(timeline, op), describe_origin(timeline, op));
            text += &format!("\n{sync} by {origin}");
            if count > 1 {
                text += &format!(", and {} similar", count - 1);
            }
        }
        reporter.note("idle", text);
    }
}
