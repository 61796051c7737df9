//! `fs tree`: very many files, with the rate and the memory of each phase.

mod copy;
mod many;

use std::fs;
use std::time::Instant;

pub(crate) use self::copy::{REFERENCES, copy_tree, weigh};
use crate::engine::{Engine, count, doing, note};
use crate::{Error, TreeTask};

pub(crate) fn tree(engine: &Engine, task: &TreeTask) -> Result<(), Error> {
    let done = match task {
        TreeTask::Generate(files) => many::many(engine, *files),
        TreeTask::Copy(source) => copy::copy(engine, source),
    };
    if let Some(peak) = kib_in("/proc/self/status", "VmHWM:") {
        count("peak_memory_bytes", peak << 10);
        note("memory", format!("brownout's own peak was {} MiB", peak.div_ceil(1024)));
    }
    done
}

/// A figure from a file of `/proc`, if this kernel has it.
fn kib_in(path: &str, key: &str) -> Option<u64> {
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

/// Times `work` on so many `files`, and reports it as `name`.
fn phase<T>(name: &str, files: u64, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    doing(format!("in the phase {name}"), (files > 0).then_some(files));
    let started = Instant::now();
    let done = work()?;
    let time = started.elapsed();
    count(&format!("{}_ns", name.replace([' ', '-'], "_")), time.as_nanos() as u64);
    let rate =
        (files > 0).then(|| format!(", {:.0} files a second", files as f64 / time.as_secs_f64()));
    let memory = kib_in("/proc/meminfo", "MemAvailable:").zip(kib_in("/proc/meminfo", "Slab:"));
    let memory = memory.map(|(available, slab)| {
        format!(". Then {} MiB were available, and slabs held {}", available >> 10, slab >> 10)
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
