//! The built-in `latency` benchmark. It times random reads, a write followed by `fsync`, and one
//! `fsync` after eight writes.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::fs::{Advice, fadvise};

use super::data::random_offsets;
use super::{StorageHarness, time_each, time_reads};
use crate::stats::SortedValues;

const FILE: &str = "file";
const READS: usize = 2000;
const SYNCED_WRITES: usize = 200;
const BATCHES: usize = 100;
const WRITES_PER_BATCH: usize = 8;
/// The key stamped into a block when the benchmark overwrites it.
const REWRITTEN: u64 = 1;

impl StorageHarness {
    fn rewrite_offsets(&self) -> Vec<u64> {
        random_offsets("writes", self.size, SYNCED_WRITES + BATCHES * WRITES_PER_BATCH)
    }

    pub(super) fn fill(&self) -> io::Result<()> {
        self.data.write(&File::create_new(self.dir.join(FILE))?, 0, self.size)
    }

    fn report_percentiles(&mut self, name: &str, times: &SortedValues) {
        self.report_metric(&format!("{name}_count"), times.len());
        for (which, percent) in [("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)] {
            self.report_metric(&format!("{name}_{which}_ns"), times.percentile(percent));
        }
    }

    pub(super) fn latency(&mut self) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(self.dir.join(FILE))?;
        if !self.require_uncached(&file)? {
            return Ok(());
        }
        // Read-ahead is off and no block is read twice, so every read goes to the disk.
        fadvise(&file, 0, None, Advice::Random)?;
        let reads = time_reads(&file, &random_offsets("reads", self.size, READS))?;
        let rewrites = self.rewrite_offsets();
        let (singles, batched) = rewrites.split_at(SYNCED_WRITES.min(rewrites.len()));
        let synced = time_each(singles, |offset| {
            let (block, started) = (self.data.block(offset, REWRITTEN), Instant::now());
            file.write_all_at(&block, offset).and_then(|()| file.sync_all()).map(|()| started)
        })?;
        let batch_starts: Vec<u64> = (0..batched.len() as u64).step_by(WRITES_PER_BATCH).collect();
        let batches = time_each(&batch_starts, |first| {
            for &offset in batched[first as usize..].iter().take(WRITES_PER_BATCH) {
                file.write_all_at(&self.data.block(offset, REWRITTEN), offset)?;
            }
            let started = Instant::now();
            file.sync_all().map(|()| started)
        })?;
        for (name, times) in [("read", reads), ("write_fsync", synced), ("batch_fsync", batches)] {
            self.report_percentiles(name, &times);
        }
        Ok(())
    }

    pub(super) fn verify_latency(&self) -> io::Result<()> {
        let rewritten: HashSet<u64> = self.rewrite_offsets().into_iter().collect();
        self.data.verify(&self.dir.join(FILE), self.size, |offset| {
            if rewritten.contains(&offset) { REWRITTEN } else { 0 }
        })
    }
}
