//! A job's shared directory: the record that identifies the job, and the script that each task
//! runs.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use brownout_base::Seed;
use brownout_report::{command_line, random_seed};
use brownout_sys::AtPath;
use serde::{Deserialize, Serialize};

use crate::Error;

const SCHEMA: &str = "brownout.cluster/1";
const RECORD_FILE: &str = "cluster.json";
/// The name of an empty file that marks the job as finished, once its shards have been merged.
const MERGED_FILE: &str = "merged";

/// The options of `brownout cluster`.
#[derive(Clone, Debug)]
pub struct ClusterOptions {
    /// The job's directory, which every node must have at this same path.
    pub dir: PathBuf,
    /// The number of shards.
    pub shards: u32,
    /// The brownout command to split into shards, starting with its subcommand.
    pub command: Vec<String>,
    /// Whether to choose a random seed, because the command takes one and the user gave none.
    pub needs_seed: bool,
    /// Extra options for `sbatch`.
    pub sbatch: Vec<String>,
    /// The maximum number of shards that run at once.
    pub max_running: Option<u32>,
    /// The maximum number of times that each shard is submitted.
    pub max_attempts: u32,
    /// The path of brownout on the nodes. With `None`, this executable is copied to `dir`.
    pub program: Option<String>,
}

// The contents of `cluster.json`. Doc comments in this type are published in its JSON schema.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct StoredClusterJob {
    schema: String,
    /// The Slurm job name that every array of this job is submitted under.
    name: String,
    arguments: Vec<String>,
    shards_count: u32,
    /// The seed that `brownout cluster` chose for the job, if it chose one.
    seed: Option<u64>,
}

/// A sharded job whose shared directory has been created and locked.
pub struct ClusterJob {
    pub(crate) options: ClusterOptions,
    record: StoredClusterJob,
    /// The locked `cluster.json`, which keeps a second `brownout cluster` from submitting the same
    /// shards.
    _lock: File,
}

impl ClusterJob {
    /// Creates the job in its directory, or reopens it if the directory already holds the same job.
    pub fn open(options: ClusterOptions) -> Result<Self, Error> {
        let given = &options.dir;
        fs::create_dir_all(given).at(given)?;
        let dir = std::path::absolute(given).at(given)?;
        let path = dir.join(RECORD_FILE);
        let is_empty = fs::read_dir(&dir).at(given)?.next().is_none();
        let opened = File::options().read(true).append(true).create(is_empty).open(&path);
        let mut file = match opened {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return Err(Error::OtherJob(dir));
            }
            opened => opened.at(given)?,
        };
        // Ignore other errors, because some shared filesystems do not support locks.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Error::AlreadyRunning(dir));
        }
        let mut text = io::read_to_string(&file).at(given)?;
        if text.is_empty() {
            let record = StoredClusterJob {
                schema: SCHEMA.to_owned(),
                name: format!("brownout-{:x}", random_seed()?.0),
                arguments: options.command.clone(),
                shards_count: options.shards,
                seed: if options.needs_seed { Some(random_seed()?.0) } else { None },
            };
            text = serde_json::to_string_pretty(&record).at(given)?;
            writeln!(file, "{text}").and_then(|()| file.sync_all()).at(given)?;
        }
        brownout_report::require_version(text.as_bytes(), SCHEMA, &path)?;
        let is_same = |record: &StoredClusterJob| {
            record.arguments == options.command && record.shards_count == options.shards
        };
        let record = serde_json::from_str(&text).ok().filter(is_same);
        let record = record.ok_or_else(|| Error::OtherJob(dir.clone()))?;
        if dir.join(MERGED_FILE).try_exists().at(given)? {
            return Err(Error::AlreadyMerged(dir));
        }
        Ok(Self { options: ClusterOptions { dir, ..options }, record, _lock: file })
    }

    /// Marks the job as merged, so that repeating the command cannot report the old verdict as new.
    pub fn mark_merged(self) -> Result<(), Error> {
        Ok(fs::write(self.options.dir.join(MERGED_FILE), "").at(&self.options.dir)?)
    }

    /// The seed that was chosen for the job, if any.
    pub fn seed(&self) -> Option<Seed> {
        self.record.seed.map(Seed)
    }

    pub(crate) fn name(&self) -> &str {
        &self.record.name
    }

    pub(crate) fn evidence_dir(&self, shard: u32) -> PathBuf {
        self.options.dir.join(format!("shard-{shard}"))
    }

    pub(crate) fn log_path(&self, shard: u32) -> PathBuf {
        self.options.dir.join(format!("shard-{shard}.log"))
    }

    /// Writes the shell script that each Slurm task runs, and returns its path.
    pub(crate) fn write_script(&self) -> Result<PathBuf, Error> {
        let (options, path) = (&self.options, self.options.dir.join("task.sh"));
        let write = || {
            let program = options.program.clone().map_or_else(|| copy_program(&options.dir), Ok)?;
            let seed = self.record.seed.map(|seed| format!("--seed={seed}"));
            let words = [&program].into_iter().chain(&options.command).chain(&seed);
            let command = command_line(words.map(String::as_str));
            let dir = command_line([&*options.dir.to_string_lossy()]);
            let (shard, count) = ("$SLURM_ARRAY_TASK_ID", options.shards);
            let script = format!(
                "#!/bin/sh\nexec {command} --shard \"{shard}/{count}\" --resume --evidence {dir}/\"shard-{shard}\"\n"
            );
            fs::write(&path, script)
        };
        write().at(&options.dir)?;
        Ok(path)
    }
}

/// Copies the running executable to `dir`, so that the nodes need not have this release installed.
fn copy_program(dir: &Path) -> io::Result<String> {
    let path = dir.join("brownout");
    // Keep an existing copy, because a task may be running it.
    if !path.try_exists()? {
        brownout_sys::replace_file(&path, 0o755, File::open(std::env::current_exe()?)?)?;
    }
    Ok(path.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_up_to_date() {
        brownout_testkit::assert_schema_published::<StoredClusterJob>(
            "cluster",
            "brownout.cluster/1: cluster.json",
        );
    }
}
