//! The built-in families, and their harness, which is brownout itself and speaks the protocol that any harness does.

mod data;
mod latency;
mod throughput;

use std::fmt::Write as _;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs, io};

use brownout_base::{Check, Status};
use brownout_process::Scratch;
use rustix::fs::{Advice, fadvise};

use self::data::{BLOCK, Data, scattered};
use crate::stats::Sorted;
use crate::{Error, tree};

/// The hidden subcommand that runs the harness.
pub const STORAGE: &str = "__storage";
const PROBES: usize = 128;
/// A read from any disk takes at least this many times as long as one from the page cache.
const CACHE_FACTOR: f64 = 4.0;

/// A built-in family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// Sequential writes and reads.
    Throughput,
    /// Random operations of 4 KiB.
    Latency,
}

impl Storage {
    /// All of them.
    pub const ALL: [Self; 2] = [Self::Throughput, Self::Latency];
    /// The least size, which has a block for each operation of the latency family.
    pub const LEAST_BYTES: u64 = 8 << 20;

    /// What the user calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Throughput => "throughput",
            Self::Latency => "latency",
        }
    }

    pub(crate) fn size(self) -> u64 {
        match self {
            Self::Throughput => 512 << 20,
            Self::Latency => 256 << 20,
        }
    }

    pub(crate) fn family(self) -> &'static str {
        match self {
            Self::Throughput => include_str!("../families/throughput.toml"),
            Self::Latency => include_str!("../families/latency.toml"),
        }
    }
}

/// One sample's surroundings, and what it will report.
struct Harness {
    dir: PathBuf,
    size: u64,
    data: Data,
    report: String,
}

impl Harness {
    fn put(&mut self, metric: &str, value: impl std::fmt::Display) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.report, "{metric} {value}");
    }

    /// Leaves `file` out of the cache. If that cannot be shown, it reports the sample as invalid.
    fn require_media(&mut self, file: &File) -> io::Result<bool> {
        let doubts = cache_doubts(file)?;
        doubts.iter().take(1).for_each(|doubt| {
            self.put("invalid", format!("reads are at cache speed: {doubt}. Use a disk"))
        });
        Ok(doubts.is_empty())
    }
}

/// The time of `operation` at each of `offsets`.
fn times(
    offsets: &[u64],
    mut operation: impl FnMut(u64) -> io::Result<Instant>,
) -> io::Result<Sorted> {
    let times = offsets
        .iter()
        .map(|&offset| operation(offset).map(|started| started.elapsed().as_nanos() as f64));
    Sorted::new(times.collect::<io::Result<Vec<f64>>>()?).ok_or(io::ErrorKind::InvalidInput.into())
}

fn time_reads(file: &File, offsets: &[u64]) -> io::Result<Sorted> {
    let mut block = [0; BLOCK];
    times(offsets, |offset| {
        let started = Instant::now();
        file.read_exact_at(&mut block, offset).map(|()| started)
    })
}

/// Evicts `file`, and says why its reads might not come from a disk. Some filesystems keep a cache that `mincore` does not see.
fn cache_doubts(file: &File) -> io::Result<Vec<String>> {
    let offsets = scattered("probes", file.metadata()?.len(), PROBES);
    tree::evict(file)?;
    fadvise(file, 0, None, Advice::Random)?;
    let (first, again) =
        (time_reads(file, &offsets)?.median(), time_reads(file, &offsets)?.median());
    fadvise(file, 0, None, Advice::Normal)?;
    let cached = tree::evict(file)?;
    let stays = (cached > 0).then(|| format!("{cached} pages stay in memory"));
    let is_fast = (first < CACHE_FACTOR * again)
        .then(|| format!("a cold read takes {first:.0} ns and a cached one {again:.0} ns"));
    Ok(stays.into_iter().chain(is_fast).collect())
}

/// Requires a file on tmpfs to be caught.
pub(crate) fn control() -> Result<Check, Error> {
    let parent = Path::new("/dev/shm");
    let scratch = Scratch::new(parent).map_err(Error::at(parent))?;
    let path = scratch.path().join("control");
    let probe = || {
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        Data::new().write(&file, 0, Storage::LEAST_BYTES).and_then(|()| cache_doubts(&file))
    };
    match probe().map_err(Error::at(&path))?.join(", and ") {
        doubts if doubts.is_empty() => Err(Error::BlindToCache),
        doubts => Ok(Check::new(
            "control/tmpfs",
            Status::Pass,
            format!("tmpfs was caught as cache speed: {doubts}"),
        )),
    }
}

/// Plays the `part` of a built-in family, by the environment that any harness has.
pub fn run_harness(part: &str) -> io::Result<()> {
    let given = |name: &str| {
        env::var_os(name).ok_or_else(|| {
            io::Error::other(format!("{name} is not set. Only `brownout bench` runs this"))
        })
    };
    let number =
        |name: &str| given(name)?.to_string_lossy().parse::<u64>().map_err(io::Error::other);
    let mut harness = Harness {
        dir: given("BROWNOUT_DIR")?.into(),
        size: number("BROWNOUT_SIZE")?,
        data: Data::new(),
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
    fs::write(given("BROWNOUT_METRICS")?, harness.report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_byte_fails_the_hash() {
        let dir = tempfile::tempdir().unwrap();
        let harness = Harness {
            dir: dir.path().to_owned(),
            size: 2 << 20,
            data: Data::new(),
            report: String::new(),
        };
        let file = File::create(dir.path().join("0")).unwrap();
        harness.data.write(&file, 0, harness.size).unwrap();
        harness.verify_throughput(1).unwrap();
        file.write_all_at(b"xx", 1_500_000).unwrap();
        assert!(harness.verify_throughput(1).unwrap_err().to_string().contains("hash"));
    }
}
