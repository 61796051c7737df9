//! The built-in `throughput` benchmark. It times sequential writes by one or more threads and cold
//! sequential reads, and reports the files' extent layout.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::time::Instant;

use brownout_base::ThreadPool;
use brownout_sys::{FileExtent, extents_from};

use super::StorageHarness;
use super::data::{BLOCK, CHUNK};

const LAYOUT_METRICS: [&str; 4] =
    ["extents_count", "contiguous_steps_count", "forward_steps_count", "backward_steps_count"];
/// `FIEMAP_EXTENT_UNKNOWN | FIEMAP_EXTENT_ENCODED`: the extent's physical location or length is not
/// known.
const LOCATION_UNKNOWN: u32 = 0x2 | 0x8;

/// Adds to `counts`, in the order of `LAYOUT_METRICS`, the number of extents in `file` and how many
/// steps between successive extents are contiguous, forward and backward.
fn count_layout(file: &File, counts: &mut [u64; 4]) -> io::Result<()> {
    let mut last: Option<FileExtent> = None;
    loop {
        let extents = extents_from(file.as_fd(), last.map_or(0, |last| last.logical + last.len))?;
        let Some(end) = extents.last() else { return Ok(()) };
        if last.is_some_and(|last| end.logical <= last.logical)
            || extents.iter().any(|extent| extent.flags & LOCATION_UNKNOWN != 0)
        {
            return Err(io::Error::other(
                "the filesystem does not report the location of every extent",
            ));
        }
        for extent in extents {
            counts[0] += 1;
            if let Some(last) = last.replace(extent) {
                let end = last.physical + last.len;
                counts[match extent.physical.cmp(&end) {
                    Ordering::Equal => 1,
                    Ordering::Greater => 2,
                    Ordering::Less => 3,
                }] += 1;
            }
        }
    }
}

impl StorageHarness {
    /// The number of bytes that each of `writers` threads writes.
    fn bytes_per_writer(&self, writers: u64) -> u64 {
        self.size / writers.max(1) / BLOCK as u64 * BLOCK as u64
    }

    pub(super) fn throughput(&mut self, writers: u64) -> io::Result<()> {
        let create = |writer: u64| File::create_new(self.dir.join(writer.to_string()));
        let files: Vec<File> = (0..writers).map(create).collect::<io::Result<_>>()?;
        let bytes_each = self.bytes_per_writer(writers);
        let (data, started) = (&self.data, Instant::now());
        let write = |file: &File, key: u64| {
            data.write(file, key, bytes_each)?;
            let accepted = started.elapsed();
            file.sync_all().map(|()| [accepted, started.elapsed()])
        };
        let mut keyed_files: Vec<(&File, u64)> = files.iter().zip(0..).collect();
        let timings = ThreadPool::new(&mut keyed_files)
            .run_each(|&mut (file, key)| io::Result::Ok(write(file, key)))?;
        let failed = timings.iter().filter(|end| end.is_err()).count();
        let timings = timings.into_iter().collect::<io::Result<Vec<_>>>();
        let timings = timings.map_err(|cause| {
            io::Error::other(format!("{failed} of {writers} writers failed: {cause}"))
        })?;
        for (metric, index) in [("accept_ns", 0), ("durable_ns", 1)] {
            let slowest = timings.iter().map(|end| end[index]).max().unwrap_or_default();
            self.report_metric(metric, slowest.as_nanos());
        }
        self.report_metric("file_bytes", bytes_each * writers);
        let mut counts = [0; 4];
        let counted = files.iter().try_for_each(|file| count_layout(file, &mut counts));
        for (metric, count) in LAYOUT_METRICS.into_iter().zip(counts) {
            match &counted {
                Ok(()) => self.report_metric(metric, count),
                Err(cause) => self.report_metric(metric, format!("null FIEMAP: {cause}")),
            }
        }
        // The first pass is not reported. It warms any cache below the filesystem, so that both
        // timed passes start from the same state.
        for (metric, request) in
            [(None, CHUNK), (Some("read_1m_ns"), CHUNK), (Some("read_64k_ns"), 64 << 10)]
        {
            for mut file in &files {
                if !self.require_uncached(file)? {
                    return Ok(());
                }
                file.rewind()?;
            }
            let (mut buffer, started) = (vec![0; request], Instant::now());
            for mut file in &files {
                while file.read(&mut buffer)? > 0 {}
            }
            if let Some(metric) = metric {
                self.report_metric(metric, started.elapsed().as_nanos());
            }
        }
        Ok(())
    }

    pub(super) fn verify_throughput(&self, writers: u64) -> io::Result<()> {
        for writer in 0..writers {
            let path = self.dir.join(writer.to_string());
            self.data.verify(&path, self.bytes_per_writer(writers), |_| writer)?;
        }
        Ok(())
    }
}
