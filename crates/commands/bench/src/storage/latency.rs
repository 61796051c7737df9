//! The percentiles of random reads, of a write with its fsync, and of one fsync for eight writes.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use rustix::fs::{Advice, fadvise};

use super::data::scattered;
use super::{Harness, time_reads, times};
use crate::stats::Sorted;

const FILE: &str = "file";
const READS: usize = 2000;
const SYNCED_WRITES: usize = 200;
const BATCHES: usize = 100;
const BATCH: usize = 8;
/// The key of a block that has been written again.
const REWRITTEN: u64 = 1;

impl Harness {
    fn rewrites(&self) -> Vec<u64> {
        scattered("writes", self.size, SYNCED_WRITES + BATCHES * BATCH)
    }

    pub(super) fn fill(&self) -> io::Result<()> {
        self.data.write(&File::create_new(self.dir.join(FILE))?, 0, self.size)
    }

    fn put_percentiles(&mut self, name: &str, times: &Sorted) {
        self.put(&format!("{name}_count"), times.len());
        for (which, percent) in [("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)] {
            self.put(&format!("{name}_{which}_ns"), times.percentile(percent));
        }
    }

    pub(super) fn latency(&mut self) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(self.dir.join(FILE))?;
        if !self.require_media(&file)? {
            return Ok(());
        }
        // With no read-ahead, and no block read twice, every read goes to the disk.
        fadvise(&file, 0, None, Advice::Random)?;
        let reads = time_reads(&file, &scattered("reads", self.size, READS))?;
        let rewrites = self.rewrites();
        let (singles, batched) = rewrites.split_at(SYNCED_WRITES.min(rewrites.len()));
        let synced = times(singles, |offset| {
            let (block, started) = (self.data.block(offset, REWRITTEN), Instant::now());
            file.write_all_at(&block, offset).and_then(|()| file.sync_all()).map(|()| started)
        })?;
        let firsts: Vec<u64> = (0..batched.len() as u64).step_by(BATCH).collect();
        let batches = times(&firsts, |first| {
            let mut batch = batched[first as usize..].iter().take(BATCH);
            batch.try_for_each(|&offset| {
                file.write_all_at(&self.data.block(offset, REWRITTEN), offset)
            })?;
            let started = Instant::now();
            file.sync_all().map(|()| started)
        })?;
        for (name, times) in [("read", reads), ("write_fsync", synced), ("batch_fsync", batches)] {
            self.put_percentiles(name, &times);
        }
        Ok(())
    }

    pub(super) fn verify_latency(&self) -> io::Result<()> {
        let rewritten: HashSet<u64> = self.rewrites().into_iter().collect();
        self.data.verify(&self.dir.join(FILE), self.size, |offset| {
            if rewritten.contains(&offset) { REWRITTEN } else { 0 }
        })
    }
}
