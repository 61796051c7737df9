//! A job in its shared directory: what it is, and the script that each task runs.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use brownout_base::Seed;
use brownout_report::command_line;
use serde::{Deserialize, Serialize};

use crate::Error;

const SCHEMA: &str = "brownout.cluster/1";
const RECORD: &str = "cluster.json";
/// An empty file, which is there once the shards have been merged.
const MERGED: &str = "merged";

/// The options of `brownout cluster`.
#[derive(Clone, Debug)]
pub struct ClusterOptions {
    /// A directory that every node has at this path.
    pub dir: PathBuf,
    /// How many shards there are.
    pub shards: u32,
    /// The command that is split, from its subcommand on.
    pub words: Vec<String>,
    /// Whether a seed is to be chosen for it.
    pub needs_seed: bool,
    /// Options for `sbatch`.
    pub sbatch: Vec<String>,
    /// How many shards may run at once.
    pub most_running: Option<u32>,
    /// How often each is submitted at most.
    pub attempts: u32,
    /// brownout as the nodes know it, if it is not to be copied for them.
    pub program: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Record {
    schema: String,
    /// Slurm knows all its arrays by this.
    name: String,
    arguments: Vec<String>,
    shards_count: u32,
    /// The one that was chosen for it.
    seed: Option<u64>,
}

/// A job whose directory is ready.
pub struct Job {
    pub(crate) options: ClusterOptions,
    record: Record,
    /// Its lock keeps a second watcher from submitting the same shards.
    _file: File,
}

impl Job {
    /// Starts the job in its directory, or takes it up again.
    pub fn open(options: ClusterOptions) -> Result<Self, Error> {
        let unusable = |cause: io::Error| Error::Dir { path: options.dir.clone(), cause };
        fs::create_dir_all(&options.dir).map_err(unusable)?;
        let dir = std::path::absolute(&options.dir).map_err(unusable)?;
        let path = dir.join(RECORD);
        let is_empty = fs::read_dir(&dir).map_err(unusable)?.next().is_none();
        let opened = File::options().read(true).append(true).create(is_empty).open(&path);
        let mut file = opened.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::OtherJob(dir.clone()),
            _ => unusable(cause),
        })?;
        // Some shared filesystems have no locks.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Error::Watched(dir));
        }
        let mut text = io::read_to_string(&file).map_err(unusable)?;
        if text.is_empty() {
            let record = Record {
                schema: SCHEMA.to_owned(),
                name: format!("brownout-{:x}", brownout_report::fresh_seed()?.0),
                arguments: options.words.clone(),
                shards_count: options.shards,
                seed: options
                    .needs_seed
                    .then(brownout_report::fresh_seed)
                    .transpose()?
                    .map(|seed| seed.0),
            };
            text = serde_json::to_string_pretty(&record).map_err(|cause| unusable(cause.into()))?;
            writeln!(file, "{text}").and_then(|()| file.sync_all()).map_err(unusable)?;
        }
        brownout_report::require_version(text.as_bytes(), SCHEMA, &path)?;
        let is_same = |record: &Record| {
            record.arguments == options.words && record.shards_count == options.shards
        };
        let record = serde_json::from_str(&text).ok().filter(is_same);
        let record = record.ok_or_else(|| Error::OtherJob(dir.clone()))?;
        if dir.join(MERGED).try_exists().map_err(unusable)? {
            return Err(Error::Over(dir));
        }
        Ok(Self { options: ClusterOptions { dir, ..options }, record, _file: file })
    }

    /// Notes that its verdict has been given, so that the same command does not give it again with nothing run.
    pub fn close(self) -> Result<(), Error> {
        fs::write(self.options.dir.join(MERGED), "")
            .map_err(|cause| Error::Dir { path: self.options.dir, cause })
    }

    /// The seed that was chosen for it.
    pub fn seed(&self) -> Option<Seed> {
        self.record.seed.map(Seed)
    }

    pub(crate) fn name(&self) -> &str {
        &self.record.name
    }

    pub(crate) fn evidence(&self, shard: u32) -> PathBuf {
        self.options.dir.join(format!("shard-{shard}"))
    }

    pub(crate) fn log(&self, shard: u32) -> PathBuf {
        self.options.dir.join(format!("shard-{shard}.log"))
    }

    /// Writes the script of a task, and returns its path.
    pub(crate) fn prepare(&self) -> Result<PathBuf, Error> {
        let (options, path) = (&self.options, self.options.dir.join("task.sh"));
        let write = || {
            let program = options.program.clone().map_or_else(|| copy_program(&options.dir), Ok)?;
            let seed = self.record.seed.map(|seed| format!("--seed={seed}"));
            let words = [&program].into_iter().chain(&options.words).chain(&seed);
            let [command, dir] = [
                command_line(words.map(String::as_str)),
                command_line([&*options.dir.to_string_lossy()]),
            ];
            let (shard, count) = ("$SLURM_ARRAY_TASK_ID", options.shards);
            let script = format!(
                "#!/bin/sh\nexec {command} --shard \"{shard}/{count}\" --resume --evidence {dir}/\"shard-{shard}\"\n"
            );
            fs::write(&path, script)
        };
        write().map_err(|cause| Error::Dir { path: options.dir.clone(), cause })?;
        Ok(path)
    }
}

/// Puts this very program in `dir`, so that the nodes need not have it, nor the same release.
fn copy_program(dir: &Path) -> io::Result<String> {
    let (path, draft) = (dir.join("brownout"), dir.join("brownout.draft"));
    // A task may be running the one that is there.
    if !path.try_exists()? {
        fs::copy(brownout_sys::own_program()?, &draft)?;
        fs::rename(draft, &path)?;
    }
    Ok(path.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::require_published::<Record>(
            "cluster",
            "brownout.cluster/1: cluster.json",
        );
    }
}
