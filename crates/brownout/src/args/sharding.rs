//! The command line for dividing a job among runs: `--shard`, `--resume`, `merge` and `cluster`.

use std::path::PathBuf;

use brownout_base::Seed;
use brownout_cluster::{ClusterJob, ClusterOptions};
use brownout_report::{Error, RunOptions, Shard};
use clap::{Args, Parser, value_parser};

use super::common::{EvidenceArgs, JobsArg, ScratchArg};
use super::{Cli, Command};
use crate::AnyError;

/// The default seed of a shard. It is fixed, because shards must agree without communicating.
const DEFAULT_SHARD_SEED: Seed = Seed(1);

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Long runs")]
pub(crate) struct ShardArgs {
    /// Run only shard I of N, where I is from 1 to N. `brownout merge` combines the shards
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Resume the interrupted run whose evidence is in --evidence, or start if there is none
    #[arg(long, requires = "evidence")]
    resume: bool,
}

impl ShardArgs {
    pub(crate) fn is_shard_or_resume(&self) -> bool {
        self.is_shard() || self.resume
    }

    pub(crate) fn is_shard(&self) -> bool {
        self.shard.is_some()
    }

    /// The seed to use if the user gives none: the resumed run's seed, or for a shard the seed of
    /// its `recording` or a fixed default.
    pub(crate) fn default_seed(
        &self,
        report: &EvidenceArgs,
        recording: Option<Seed>,
    ) -> Result<Option<Seed>, Error> {
        let resumed = match &report.evidence {
            Some(dir) if self.resume => brownout_report::resumed_seed(dir)?,
            _ => None,
        };
        Ok(resumed.or(self.shard.map(|_| recording.unwrap_or(DEFAULT_SHARD_SEED))))
    }

    pub(crate) fn apply(self, run: RunOptions) -> RunOptions {
        RunOptions {
            shard: self.shard,
            resume: run.evidence.clone().filter(|_| self.resume),
            carried_over_prefixes: vec![brownout_block::kernel::KERNEL_ID_PREFIX],
            ..run
        }
    }
}

/// The options that a merge needs if it has to rerun the checks of `crash` to explain a failure.
#[derive(Debug, Args)]
pub(crate) struct MergeRecheckArgs {
    #[command(flatten)]
    pub(crate) jobs: JobsArg,
    #[command(flatten)]
    pub(crate) scratch: ScratchArg,
}

#[derive(Debug, Args)]
#[command(after_help = "\
If a shard of `crash` found a failure, or was given --inject or --depth, the merge runs the recovery and check commands that the evidence names.

Example:
  for i in 1 2 3; do brownout posix /mnt/myfs --shard $i/3 --evidence shard-$i; done
  brownout merge shard-1 shard-2 shard-3")]
pub(crate) struct MergeArgs {
    /// The evidence directory of every shard, in any order
    #[arg(value_name = "EVIDENCE_DIR", required = true)]
    pub(crate) shards: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) merging: MergeRecheckArgs,
    #[command(flatten)]
    pub(crate) report: EvidenceArgs,
}

#[derive(Debug, Args)]
#[command(
    override_usage = "brownout cluster --shards N --dir DIR [OPTIONS] -- COMMAND [ARG]...",
    after_help = "\
Ctrl-C cancels the job. Run the same command again to resume it.

Example:
  brownout cluster --shards 100 --dir /shared/fuzz --sbatch=--time=2:00:00 \\
    -- fs fuzz ext4 --kernel /shared/linux-image.deb --images 1000000"
)]
pub(crate) struct ClusterArgs {
    /// The command to split, with its arguments: crash --trace, posix, pjdfstest, fs crash or fs
    /// fuzz
    #[arg(last = true, required = true, value_name = "COMMAND")]
    words: Vec<String>,
    /// How many shards to split the command into
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(Shard::MAX_COUNT)))]
    shards: u32,
    /// A new directory for the shards' evidence and logs. Every node must have it at this path
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Pass this option to sbatch, such as --sbatch=--partition=lab
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    sbatch: Vec<String>,
    /// How many shards may run at once [default: as many as Slurm starts]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// How many times a shard is submitted before it counts as failed
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    attempts: u32,
    /// The path of brownout on the nodes [default: copy this executable to DIR]
    #[arg(long, value_name = "PATH")]
    program: Option<String>,
    #[command(flatten)]
    merging: MergeRecheckArgs,
    #[command(flatten)]
    report: EvidenceArgs,
}

/// Checks that the command in `words` can be sharded, and returns the run options of one shard.
fn shard_run_options(words: &[String]) -> Result<RunOptions, AnyError> {
    const RESERVED_FLAGS: [&str; 6] =
        ["--shard", "--resume", "--evidence", "--json", "--junit", "--html"];
    let unsupported = "only crash --trace, posix, pjdfstest, fs crash and fs fuzz can be split. Give one after --";
    if let Some(flag) = RESERVED_FLAGS.iter().find(|flag| has_flag(words, flag)) {
        return Err(
            format!("each shard would get {flag}, which `cluster` does not allow after --. Remove it, or move a report option before --").into()
        );
    }
    let kind: Vec<&str> = words.iter().take(2).map(String::as_str).collect();
    let can_split =
        matches!(kind[..], ["crash" | "posix" | "pjdfstest", ..] | ["fs", "crash" | "fuzz"]);
    if !can_split || words.iter().any(|word| word == "--") {
        return Err(unsupported.into());
    }
    let line =
        ["brownout"].into_iter().chain(words.iter().map(String::as_str)).chain(["--shard=1/1"]);
    Ok(match Cli::try_parse_from(line)?.command {
        Command::Crash(args) => args.into_options()?.0,
        Command::Posix(args) => args.into_options()?.0,
        Command::Pjdfstest(args) => args.into_options().0,
        Command::Fs { command } => {
            command.into_options().and_then(|(run, options)| options.map(|_| run))?
        }
        _ => return Err(unsupported.into()),
    })
}

fn has_flag(words: &[String], flag: &str) -> bool {
    words.iter().any(|word| word.split('=').next() == Some(flag))
}

/// The opened job, and the options for its merge. An error in opening the job is kept, so that the
/// run can report it.
type ClusterTask = (Result<ClusterJob, brownout_cluster::Error>, MergeRecheckArgs);

impl ClusterArgs {
    pub(crate) fn into_options(mut self) -> Result<(RunOptions, ClusterTask), AnyError> {
        if self.words[0] == "brownout" {
            self.words.remove(0);
        }
        let shard = shard_run_options(&self.words)?;
        let job = ClusterJob::open(ClusterOptions {
            dir: self.dir,
            shards: self.shards,
            // `crash` takes its seed from the recording.
            needs_seed: shard.seed.is_some()
                && shard.command != "crash"
                && !has_flag(&self.words, "--seed"),
            command: self.words,
            sbatch: self.sbatch,
            max_running: self.max_running,
            max_attempts: self.attempts,
            program: self.program,
        });
        let seed = job.as_ref().ok().and_then(ClusterJob::seed).or(shard.seed);
        let mut run = self.report.into_options(&shard.command, seed);
        run.deny_warnings |= shard.deny_warnings;
        Ok((run, (job, self.merging)))
    }
}
