//! `fs tree`: tests a very large number of files, and reports the rate and memory use of each
//! phase.

mod copy;
mod generate;

use std::fs;
use std::time::Instant;

pub(crate) use self::copy::{REFERENCE_FILESYSTEMS, copy_tree, volume_size_for};
use crate::engine::{FsEngine, begin_phase, count, note};
use crate::{Error, TreeTask};

pub(crate) fn tree(engine: &FsEngine, task: &TreeTask) -> Result<(), Error> {
    let done = match task {
        TreeTask::Generate(files) => generate::test_generated(engine, *files),
        TreeTask::Copy(source) => copy::test_copy(engine, source),
    };
    if let Some(peak) = proc_kib("/proc/self/status", "VmHWM:") {
        count("peak_memory_bytes", peak << 10);
        note("memory", format!("brownout's own peak was {} MiB", peak.div_ceil(1024)));
    }
    done
}

/// The KiB value of `key` in a file under `/proc`, if this kernel provides it.
fn proc_kib(path: &str, key: &str) -> Option<u64> {
    fs::read_to_string(path)
        // brownout: allow(error-as-fact) a figure that is not known is left out
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(key))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// Times `work`, which handles `files` files, and reports it as the phase `name`.
fn timed_phase<T>(
    name: &str,
    files: u64,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    begin_phase(format!("running the {name} phase"), (files > 0).then_some(files));
    let started = Instant::now();
    let done = work()?;
    let time = started.elapsed();
    count(&format!("{}_ns", name.replace([' ', '-'], "_")), time.as_nanos() as u64);
    let rate =
        (files > 0).then(|| format!(", {:.0} files a second", files as f64 / time.as_secs_f64()));
    let memory = proc_kib("/proc/meminfo", "MemAvailable:").zip(proc_kib("/proc/meminfo", "Slab:"));
    let memory = memory.map(|(available, slab)| {
        format!(
            ". Afterwards {} MiB of memory was available, and kernel slabs used {} MiB",
            available >> 10,
            slab >> 10
        )
    });
    note(
        name,
        format!(
            "{:.2} s{}{}",
            time.as_secs_f64(),
            rate.unwrap_or_default(),
            memory.unwrap_or_default()
        ),
    );
    Ok(done)
}
