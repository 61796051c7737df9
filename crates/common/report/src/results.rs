//! The result of each unit of a job, appended to the evidence as it comes. `--resume` leaves out
//! the units that have one, and `merge` adds up those of all shards.
//!
//! The first line says what the job is. What the others hold is up to the instrument, and only the
//! release that wrote them reads them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use brownout_base::Seed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::evidence::require_version;
use crate::{Error, Shard};

/// Their file in the evidence.
pub const RESULTS: &str = "results.jsonl";
const SCHEMA: &str = "brownout.results/1";

/// The first line.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(crate) struct Job {
    schema: String,
    pub(crate) command: String,
    version: String,
    pub(crate) seed: Option<u64>,
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub(crate) shard: Option<Shard>,
    /// All else that decides the units and their results, by name.
    pub(crate) terms: Map<String, Value>,
}

impl Job {
    pub(crate) fn new(
        command: &str,
        seed: Option<u64>,
        shard: Option<Shard>,
        terms: Map<String, Value>,
    ) -> Self {
        Self {
            schema: SCHEMA.to_owned(),
            command: command.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            seed,
            shard,
            terms,
        }
    }

    /// That of the evidence in `dir`, if its run got so far.
    pub(crate) fn read(dir: &Path) -> Result<Option<Self>, Error> {
        let (path, mut line) = (dir.join(RESULTS), Vec::new());
        match File::open(&path).and_then(|file| BufReader::new(file).read_until(b'\n', &mut line)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|cause| Error::Read { path: path.clone(), cause })?,
        };
        require_version(&line, SCHEMA, &path)?;
        Ok(serde_json::from_slice(&line).ok().filter(|_| line.ends_with(b"\n")))
    }

    /// Refuses results that another release wrote.
    pub(crate) fn require_own(&self, dir: &Path) -> Result<(), Error> {
        match self.version == env!("CARGO_PKG_VERSION") {
            true => Ok(()),
            false => Err(Error::OtherRelease(dir.to_owned(), self.version.clone())),
        }
    }

    /// The first way in which `other` is not the same job, such as "its seed is 3, not 4".
    pub(crate) fn difference(&self, other: &Self) -> Option<String> {
        const WIDEST_SHOWN: usize = 80;
        let fields = |job: &Self| {
            let mut fields: Vec<(String, Value)> = vec![
                ("command".to_owned(), job.command.as_str().into()),
                ("number of shards".to_owned(), job.shard.map(Shard::count).into()),
                ("seed".to_owned(), job.seed.into()),
            ];
            fields.extend(job.terms.clone());
            fields
        };
        let (ours, theirs) = (fields(self), fields(other));
        let Some(((name, ours), (_, theirs))) = ours.iter().zip(&theirs).find(|(a, b)| a != b)
        else {
            return (ours.len() != theirs.len()).then(|| "its terms differ".to_owned());
        };
        let [ours, theirs] = [ours, theirs]
            .map(|value| if value.is_null() { "left out".to_owned() } else { value.to_string() });
        let name = name.replace('_', " ");
        Some(match ours.len().max(theirs.len()) > WIDEST_SHOWN {
            true => format!("it differs in its {name}"),
            false => format!("its {name} is {theirs}, not {ours}"),
        })
    }
}

/// The seed of the run in `dir`, if there is one to resume.
pub fn resumed_seed(dir: &Path) -> Result<Option<Seed>, Error> {
    Ok(Job::read(dir)?.and_then(|job| job.seed).map(Seed))
}

/// Gives `take` each result in `dir`, up to any that a crash has torn. Returns the length of the
/// whole lines, and whether that is all.
pub(crate) fn read<R: DeserializeOwned>(
    dir: &Path,
    mut take: impl FnMut(R),
) -> Result<(u64, bool), Error> {
    let path = dir.join(RESULTS);
    let mut read = || -> io::Result<(u64, bool)> {
        let (mut file, mut line) = (BufReader::new(File::open(&path)?), Vec::new());
        let mut len = file.read_until(b'\n', &mut line)? as u64;
        loop {
            line.clear();
            file.read_until(b'\n', &mut line)?;
            match line.strip_suffix(b"\n").map(serde_json::from_slice) {
                Some(Ok(result)) => take(result),
                _ => return Ok((len, line.is_empty())),
            }
            len += line.len() as u64;
        }
    };
    read().map_err(|cause| Error::Read { path: path.clone(), cause })
}

pub(crate) struct Journal {
    path: PathBuf,
    file: File,
}

impl Journal {
    /// Goes on after the first `len` bytes of the one in `dir`.
    pub(crate) fn open(dir: &Path, len: u64) -> Result<Self, Error> {
        let path = dir.join(RESULTS);
        let file = File::options().append(true).create(true).open(&path);
        match file.and_then(|file| file.set_len(len).map(|()| file)) {
            Ok(file) => Ok(Self { path, file }),
            Err(cause) => Err(Error::Write { path, cause }),
        }
    }

    pub(crate) fn append(&mut self, value: &impl Serialize) -> Result<(), Error> {
        let line = serde_json::to_string(value).map_err(io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(|cause| Error::Write { path: self.path.clone(), cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::require_published::<Job>(
            "results-header",
            "brownout.results/1: the first line of results.jsonl",
        );
    }
}
