//! The built-in storage benchmarks. Their harness is brownout itself, run as a hidden subcommand
//! that reports metrics like any user's harness.

mod data;
mod latency;
mod throughput;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs, io};

use brownout_base::{Check, Status};
use brownout_process::ScratchDir;
use brownout_sys::AtPath;
use rustix::fs::{Advice, fadvise};

use self::data::{BLOCK, BlockPattern, random_offsets};
use crate::stats::SortedValues;
use crate::{Error, tree};

/// The name of the hidden subcommand that runs the built-in harness.
pub const HARNESS_SUBCOMMAND: &str = "__storage";
/// The number of random reads that test whether a file is really read from a disk.
const PROBE_READS: usize = 128;
/// A read from any disk takes at least this many times as long as a read from the page cache.
const MIN_DISK_SLOWDOWN: f64 = 4.0;

/// A storage benchmark that is built into brownout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuiltInFamily {
    /// Measures the rate of sequential writes and reads.
    Throughput,
    /// Measures the latency of random 4 KiB reads and synced writes.
    Latency,
}

impl BuiltInFamily {
    /// Every built-in family.
    pub const ALL: [Self; 2] = [Self::Throughput, Self::Latency];
    /// The minimum `--size`: enough for each random read of the latency family to use its own
    /// block.
    pub const MIN_SIZE_BYTES: u64 = 8 << 20;

    /// The family's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Throughput => "throughput",
            Self::Latency => "latency",
        }
    }

    pub(crate) fn default_size(self) -> u64 {
        match self {
            Self::Throughput => 512 << 20,
            Self::Latency => 256 << 20,
        }
    }

    pub(crate) fn template(self) -> &'static str {
        match self {
            Self::Throughput => include_str!("../families/throughput.toml"),
            Self::Latency => include_str!("../families/latency.toml"),
        }
    }
}

/// Runs one sample of a built-in family, and collects the lines for `$BROWNOUT_METRICS`.
struct StorageHarness {
    dir: PathBuf,
    size: u64,
    data: BlockPattern,
    report: String,
}

impl StorageHarness {
    fn report_metric(&mut self, metric: &str, value: impl std::fmt::Display) {
        self.report += &format!("{metric} {value}\n");
    }

    /// Evicts `file` from the page cache. If reads still seem cached, reports the sample as invalid
    /// and returns false.
    fn require_uncached(&mut self, file: &File) -> io::Result<bool> {
        let signs = signs_of_caching(file)?;
        if let Some(sign) = signs.first() {
            let reason = format!("reads are at cache speed: {sign}. Use a directory on a disk");
            self.report_metric("invalid", reason);
        }
        Ok(signs.is_empty())
    }
}

/// Times `operation` at each of `offsets`. The operation returns the instant at which its timed
/// part began.
fn time_each(
    offsets: &[u64],
    mut operation: impl FnMut(u64) -> io::Result<Instant>,
) -> io::Result<SortedValues> {
    let mut times = Vec::with_capacity(offsets.len());
    for &offset in offsets {
        times.push(operation(offset)?.elapsed().as_nanos() as f64);
    }
    SortedValues::new(times).ok_or(io::ErrorKind::InvalidInput.into())
}

fn time_reads(file: &File, offsets: &[u64]) -> io::Result<SortedValues> {
    let mut block = [0; BLOCK];
    time_each(offsets, |offset| {
        let started = Instant::now();
        file.read_exact_at(&mut block, offset).map(|()| started)
    })
}

/// Evicts `file`, and returns any signs that its reads still come from a cache. Reads are also
/// timed, because some filesystems have a cache that `mincore` does not see.
fn signs_of_caching(file: &File) -> io::Result<Vec<String>> {
    let offsets = random_offsets("probes", file.metadata()?.len(), PROBE_READS);
    tree::evict(file)?;
    fadvise(file, 0, None, Advice::Random)?;
    let first = time_reads(file, &offsets)?.median();
    let again = time_reads(file, &offsets)?.median();
    fadvise(file, 0, None, Advice::Normal)?;
    let cached = tree::evict(file)?;
    let still_cached =
        (cached > 0).then(|| format!("{cached} pages stay in memory after eviction"));
    let is_fast = (first < MIN_DISK_SLOWDOWN * again)
        .then(|| format!("a cold read takes {first:.0} ns and a cached one {again:.0} ns"));
    Ok(still_cached.into_iter().chain(is_fast).collect())
}

/// The control for the cache test: a file on tmpfs must be detected as cached.
pub(crate) fn tmpfs_control() -> Result<Check, Error> {
    let parent = Path::new("/dev/shm");
    let scratch = ScratchDir::new(parent).at(parent)?;
    let path = scratch.path().join("control");
    let probe = || {
        let file = File::create_new(&path)?;
        BlockPattern::new().write(&file, 0, BuiltInFamily::MIN_SIZE_BYTES)?;
        signs_of_caching(&file)
    };
    let signs = probe().at(&path)?.join(", and ");
    if signs.is_empty() {
        return Err(Error::CacheControlFailed);
    }
    let message = format!("reads from tmpfs were rightly detected as cached: {signs}");
    Ok(Check::new("control/tmpfs", Status::Pass, message))
}

/// Runs one step of a built-in family, named by `part`. Its inputs come from the `BROWNOUT_`
/// environment variables that every harness receives.
pub fn run_harness(part: &str) -> io::Result<()> {
    let required_var = |name: &str| {
        let remedy = "This subcommand is only for use by `brownout bench`";
        env::var_os(name).ok_or_else(|| io::Error::other(format!("{name} is not set. {remedy}")))
    };
    let number =
        |name: &str| required_var(name)?.to_string_lossy().parse::<u64>().map_err(io::Error::other);
    let mut harness = StorageHarness {
        dir: required_var("BROWNOUT_DIR")?.into(),
        size: number("BROWNOUT_SIZE")?,
        data: BlockPattern::new(),
        report: String::new(),
    };
    match part {
        "throughput" => harness.throughput(number("WRITERS")?)?,
        "verify" => return harness.verify_throughput(number("WRITERS")?),
        "fill" => return harness.fill(),
        "latency" => harness.latency()?,
        "verify-rewritten" => return harness.verify_latency(),
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    }
    fs::write(required_var("BROWNOUT_METRICS")?, harness.report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_byte_fails_the_hash() {
        let dir = tempfile::tempdir().unwrap();
        let harness = StorageHarness {
            dir: dir.path().to_owned(),
            size: 2 << 20,
            data: BlockPattern::new(),
            report: String::new(),
        };
        let file = File::create(dir.path().join("0")).unwrap();
        harness.data.write(&file, 0, harness.size).unwrap();
        harness.verify_throughput(1).unwrap();
        file.write_all_at(b"xx", 1_500_000).unwrap();
        assert!(harness.verify_throughput(1).unwrap_err().to_string().contains("hash"));
    }
}
