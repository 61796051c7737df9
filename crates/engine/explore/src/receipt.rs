//! The work that the workload asked of the disk.

use brownout_model::{Reading, Receipt, Timeline, mention, who};

use crate::voice::{Voice, counted};

const MOST_IDLE_SHOWN: usize = 5;

pub(crate) fn report(timeline: &Timeline, reading: Reading, voice: Voice<'_>) {
    let receipt = Receipt::new(timeline);
    let idle: u64 = receipt.idle_syncs.iter().map(|(_, count)| count).sum();
    for (name, value) in [
        ("operations_count", u64::from(timeline.end().0)),
        ("opens_count", reading.opens),
        ("reads_count", reading.reads),
        ("read_bytes", reading.read_bytes),
        ("writes_count", receipt.writes),
        ("written_bytes", receipt.written_bytes),
        ("file_syncs_count", receipt.file_syncs),
        ("directory_syncs_count", receipt.directory_syncs),
        ("filesystem_syncs_count", receipt.filesystem_syncs),
        ("idle_syncs_count", idle),
        ("renames_count", receipt.renames),
        ("removes_count", receipt.removes),
    ] {
        voice.count(name, value);
    }
    let moved = |count: u64, noun: &str, bytes: u64| {
        format!("{} ({})", counted(count, noun), counted(bytes, "byte"))
    };
    let mut work = vec![
        counted(reading.opens, "open"),
        moved(reading.reads, "read", reading.read_bytes),
        moved(receipt.writes, "write", receipt.written_bytes),
        counted(receipt.file_syncs, "file sync"),
        counted(receipt.directory_syncs, "directory sync"),
    ];
    work.extend(
        (receipt.filesystem_syncs > 0)
            .then(|| counted(receipt.filesystem_syncs, "filesystem sync")),
    );
    work.extend([counted(receipt.renames, "rename"), counted(receipt.removes, "remove")]);
    voice.note("work", work.join(", "));
    if idle > 0 {
        let lines = receipt.idle_syncs.iter().take(MOST_IDLE_SHOWN).map(|&(op, count)| {
            let like =
                if count > 1 { format!(", and {} more like it", count - 1) } else { String::new() };
            format!("\n{} by {}{like}", mention(timeline, op), who(timeline, op))
        });
        voice.note(
            "idle",
            format!(
                "{} made nothing durable in this run:{}",
                counted(idle, "sync"),
                lines.collect::<String>()
            ),
        );
    }
}
