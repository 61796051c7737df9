//! `fs tree`: tests a very large number of files, and reports the rate and memory use of each
//! phase.

mod copy;
mod generate;

use std::time::Instant;

use brownout_block::FsStep;
use procfs::process::Process;
use procfs::{Current, Meminfo};

pub(crate) use self::copy::{REFERENCE_FILESYSTEMS, copy_tree, volume_size_for};
use crate::engine::FsEngine;
use crate::{Error, Result, TreeFileSource};

/// The most wrong files that one failure lists.
const MAX_LISTED: usize = 100;

/// Counts the problems of a tree, and keeps the text of the first few.
#[derive(Default)]
struct ProblemList {
    count: u64,
    listed: Vec<String>,
}

impl ProblemList {
    fn add(&mut self, problem: String) {
        self.count += 1;
        if self.listed.len() < MAX_LISTED {
            self.listed.push(problem);
        }
    }

    /// Any problem is a failure of `step`. `headline` gets the number of problems.
    fn into_result(self, step: FsStep, headline: impl Fn(u64) -> String) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        Err(Error::step(step, format!("{}\n{}", headline(self.count), self.listed.join("\n"))))
    }
}

pub(crate) fn tree(engine: &FsEngine, task: &TreeFileSource) -> Result<()> {
    let done = match task {
        TreeFileSource::Generate(files) => generate::test_generated(engine, *files),
        TreeFileSource::Copy(source) => copy::test_copy(engine, source),
    };
    // A kernel that does not provide a memory figure only loses that part of the report.
    if let Ok(status) = Process::myself().and_then(|process| process.status())
        && let Some(peak_kib) = status.vmhwm
    {
        engine.count("peak_memory_bytes", peak_kib << 10);
        engine.note("memory", format!("brownout's own peak was {} MiB", peak_kib.div_ceil(1024)));
    }
    done
}

/// Times `work`, which handles `files` files, and reports it as the phase `name`.
fn timed_phase<T>(
    engine: &FsEngine,
    name: &str,
    files: u64,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    engine.begin_phase(format!("running the {name} phase"), (files > 0).then_some(files));
    let started = Instant::now();
    let done = work()?;
    let time = started.elapsed();
    engine.count(&format!("{}_ns", name.replace([' ', '-'], "_")), time.as_nanos() as u64);
    let mut text = format!("{:.2} s", time.as_secs_f64());
    if files > 0 {
        text += &format!(", {:.0} files a second", files as f64 / time.as_secs_f64());
    }
    if let Ok(Meminfo { mem_available: Some(available), slab, .. }) = Meminfo::current() {
        let (available, slab) = (available >> 20, slab >> 20);
        text += &format!(". Afterwards {available} MiB were available, and slabs used {slab} MiB");
    }
    engine.note(name, text);
    Ok(done)
}
