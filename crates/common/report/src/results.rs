//! Reads and writes `results.jsonl`, which gets one line as each unit of work finishes. `--resume`
//! skips the units that have a result, and `merge` combines the results of all shards.
//!
//! The first line is a [`JobHeader`]. Each command defines its own format for the other lines, so
//! only the release that wrote them may read them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use brownout_base::Seed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::evidence::require_version;
use crate::{Error, Run, RunHeader, Shard};

/// The name of the results file in an evidence directory.
pub const RESULTS_FILE: &str = "results.jsonl";
const SCHEMA: &str = "brownout.results/1";

/// The saved results of a command that supports `--shard`, `--resume` and `merge`.
///
/// The command calls [`Run::open_results`] before its work, and [`Run::save_result`] after each
/// unit. Its merge starts with [`ShardSet::load`](crate::ShardSet::load).
pub trait JobResults: Default {
    /// Every setting, apart from the seed, that determines the units of work and their results.
    /// Shards can be merged, and a run resumed, only if these settings match.
    type Config: Serialize + DeserializeOwned;
    /// One line of `results.jsonl`.
    type Line: DeserializeOwned;
    /// Whether the job tests the kernel, so that all its shards must run on the same one.
    const TESTS_KERNEL: bool;

    /// Adds a `line` from the shard with the zero-based index `shard`. Lines come in the order in
    /// which they were saved, so a later result for a unit must replace an earlier one.
    fn add(&mut self, shard: usize, line: Self::Line);

    /// Drops the results of the units that a resumed run must do again, such as those that failed.
    fn keep_reusable(&mut self);
}

impl Run {
    /// Starts the results file of the job `config`. Returns the reusable results of the run that
    /// is being resumed, which are empty for a new run.
    pub fn open_results<R: JobResults>(&self, config: &R::Config) -> Result<R, Error> {
        let mut results = R::default();
        self.begin_results(config, |line| results.add(0, line))?;
        results.keep_reusable();
        Ok(results)
    }
}

/// The first line of `results.jsonl`. It identifies the job, so that only matching runs are resumed
/// or merged.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct JobHeader {
    schema: String,
    pub(crate) command: String,
    version: String,
    pub(crate) seed: Option<u64>,
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub(crate) shard: Option<Shard>,
    /// Every other setting that determines the units of work and their results, by name.
    #[serde(rename = "terms")]
    pub(crate) config: Map<String, Value>,
}

impl JobHeader {
    pub(crate) fn new(run: &RunHeader, shard: Option<Shard>, config: Map<String, Value>) -> Self {
        let (schema, version) = (SCHEMA.to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        Self { schema, command: run.command.clone(), version, seed: run.seed, shard, config }
    }

    /// Reads the job header from the evidence in `dir`. Returns `None` if the run never wrote one.
    pub(crate) fn read(dir: &Path) -> Result<Option<Self>, Error> {
        let (path, mut line) = (dir.join(RESULTS_FILE), Vec::new());
        match File::open(&path).and_then(|file| BufReader::new(file).read_until(b'\n', &mut line)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(Error::reading(&path))?,
        };
        require_version(&line, SCHEMA, &path)?;
        Ok(serde_json::from_slice(&line).ok().filter(|_| line.ends_with(b"\n")))
    }

    /// Fails if a different release of brownout wrote the results.
    pub(crate) fn require_same_release(&self, dir: &Path) -> Result<(), Error> {
        match self.version == env!("CARGO_PKG_VERSION") {
            true => Ok(()),
            false => Err(Error::ReleaseMismatch(dir.to_owned(), self.version.clone())),
        }
    }

    /// Describes the first setting in which `other` differs, such as "its seed is 3, not 4".
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        const MAX_VALUE_CHARS: usize = 80;
        let fields = |job: &Self| {
            let mut fields: Vec<(String, Value)> = vec![
                ("command".to_owned(), job.command.as_str().into()),
                ("number of shards".to_owned(), job.shard.map(Shard::count).into()),
                ("seed".to_owned(), job.seed.into()),
            ];
            fields.extend(job.config.clone());
            fields
        };
        let (ours, theirs) = (fields(self), fields(other));
        let Some(((name, ours), (_, theirs))) = ours.iter().zip(&theirs).find(|(a, b)| a != b)
        else {
            return (ours.len() != theirs.len()).then(|| "its settings differ".to_owned());
        };
        let [ours, theirs] = [ours, theirs]
            .map(|value| if value.is_null() { "unset".to_owned() } else { value.to_string() });
        let name = name.replace('_', " ");
        Some(match ours.len().max(theirs.len()) > MAX_VALUE_CHARS {
            true => format!("its setting for {name} differs"),
            false => format!("its {name} is {theirs}, not {ours}"),
        })
    }
}

/// The seed of the run in `dir`, if there is one to resume.
pub fn resumed_seed(dir: &Path) -> Result<Option<Seed>, Error> {
    Ok(JobHeader::read(dir)?.and_then(|job| job.seed).map(Seed))
}

/// Calls `visit` with each result in `dir`, stopping at the first torn line. Returns the length in
/// bytes of the valid lines, and whether they make up the whole file.
pub(crate) fn read<R: DeserializeOwned>(
    dir: &Path,
    mut visit: impl FnMut(R),
) -> Result<(u64, bool), Error> {
    let path = dir.join(RESULTS_FILE);
    let mut read = || -> io::Result<(u64, bool)> {
        let (mut file, mut line) = (BufReader::new(File::open(&path)?), Vec::new());
        let mut len = file.read_until(b'\n', &mut line)? as u64;
        loop {
            line.clear();
            file.read_until(b'\n', &mut line)?;
            match line.strip_suffix(b"\n").map(serde_json::from_slice) {
                Some(Ok(result)) => visit(result),
                _ => return Ok((len, line.is_empty())),
            }
            len += line.len() as u64;
        }
    };
    read().map_err(Error::reading(&path))
}

/// Appends results to `results.jsonl`.
pub(crate) struct ResultsWriter {
    path: PathBuf,
    file: File,
}

impl ResultsWriter {
    /// Opens the results file in `dir` for appending, after truncating it to `len` bytes.
    pub(crate) fn open(dir: &Path, len: u64) -> Result<Self, Error> {
        let path = dir.join(RESULTS_FILE);
        let file = File::options().append(true).create(true).open(&path);
        let file = file.map_err(Error::writing(&path))?;
        file.set_len(len).map_err(Error::writing(&path))?;
        Ok(Self { path, file })
    }

    pub(crate) fn append(&mut self, value: &impl Serialize) -> Result<(), Error> {
        let line = serde_json::to_string(value).map_err(io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(Error::writing(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::assert_schema_published::<JobHeader>(
            "results-header",
            "brownout.results/1: the first line of results.jsonl",
        );
    }
}
