//! Sequential writes by one or several writers, cold reads, and how the files lie on the disk.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use brownout_sys::{Extent, extents_from};

use super::Harness;
use super::data::{BLOCK, CHUNK};

const LAYOUT: [&str; 4] =
    ["extents_count", "contiguous_steps_count", "forward_steps_count", "backward_steps_count"];
/// `FIEMAP_EXTENT_UNKNOWN` and `FIEMAP_EXTENT_ENCODED`: the extent's place, or its length on the disk, is not given.
const UNPLACED: u32 = 0x2 | 0x8;

/// Adds the extents of `file` to `counts`, and each step from one to the next, as in `LAYOUT`.
fn count_layout(file: &File, counts: &mut [u64; 4]) -> io::Result<()> {
    let mut last: Option<Extent> = None;
    loop {
        let extents = extents_from(file.as_fd(), last.map_or(0, |last| last.at + last.len))?;
        let Some(end) = extents.last() else { return Ok(()) };
        if last.is_some_and(|last| end.at <= last.at)
            || extents.iter().any(|extent| extent.flags & UNPLACED != 0)
        {
            return Err(io::Error::other("it does not say where each extent lies"));
        }
        for extent in extents {
            counts[0] += 1;
            if let Some(last) = last.replace(extent) {
                let end = last.physical + last.len;
                counts[1
                    + usize::from(extent.physical != end)
                    + usize::from(extent.physical < end)] += 1;
            }
        }
    }
}

impl Harness {
    /// What each of `writers` writes.
    fn share(&self, writers: u64) -> u64 {
        self.size / writers.max(1) / BLOCK as u64 * BLOCK as u64
    }

    pub(super) fn throughput(&mut self, writers: u64) -> io::Result<()> {
        let create = |writer: u64| {
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .open(self.dir.join(writer.to_string()))
        };
        let (files, share) =
            ((0..writers).map(create).collect::<io::Result<Vec<File>>>()?, self.share(writers));
        let (data, started) = (&self.data, Instant::now());
        let write = |file: &File, key: u64| {
            data.write(file, key, share)?;
            let accepted = started.elapsed();
            file.sync_all().map(|()| [accepted, started.elapsed()])
        };
        let ends: Vec<io::Result<_>> = thread::scope(|scope| {
            let threads: Vec<_> = files
                .iter()
                .zip(0..)
                .map(|(file, key)| scope.spawn(move || write(file, key)))
                .collect();
            threads
                .into_iter()
                .map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        });
        let refused = ends.iter().filter(|end| end.is_err()).count();
        let ends = ends.into_iter().collect::<io::Result<Vec<_>>>();
        let ends = ends.map_err(|cause| {
            io::Error::other(format!("{refused} of {writers} writers were refused: {cause}"))
        })?;
        for (metric, index) in [("accept_ns", 0), ("durable_ns", 1)] {
            self.put(
                metric,
                ends.iter().map(|end| end[index]).max().unwrap_or_default().as_nanos(),
            );
        }
        self.put("file_bytes", share * writers);
        let mut counts = [0; 4];
        let counted = files.iter().try_for_each(|file| count_layout(file, &mut counts));
        for (metric, count) in LAYOUT.into_iter().zip(counts) {
            self.put(
                metric,
                counted
                    .as_ref()
                    .map_or_else(|cause| format!("null FIEMAP: {cause}"), |()| count.to_string()),
            );
        }
        // The first read is not counted. It fills any cache that is beneath the filesystem, for both of the others alike.
        for (metric, request) in
            [(None, CHUNK), (Some("read_1m_ns"), CHUNK), (Some("read_64k_ns"), 64 << 10)]
        {
            for mut file in &files {
                if !self.require_media(file)? {
                    return Ok(());
                }
                file.rewind()?;
            }
            let (mut buffer, started) = (vec![0; request], Instant::now());
            for mut file in &files {
                while file.read(&mut buffer)? > 0 {}
            }
            let time = started.elapsed();
            metric.into_iter().for_each(|metric| self.put(metric, time.as_nanos()));
        }
        Ok(())
    }

    pub(super) fn verify_throughput(&self, writers: u64) -> io::Result<()> {
        (0..writers).try_for_each(|writer| {
            self.data.verify(&self.dir.join(writer.to_string()), self.share(writers), |_| writer)
        })
    }
}
