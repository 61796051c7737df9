//! The options that spread a job over runs: `--shard` and `--resume`, `merge`, and `cluster`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use brownout_base::Seed;
use brownout_cluster::{ClusterOptions, Job};
use brownout_report::{Error, RunOptions, Shard};
use clap::{Args, Parser, value_parser};

use super::common::{Jobs, Keeping, Scratch};
use super::{Cli, Command};

/// Shards must agree on their seed without hearing of each other.
const SEED_OF_SHARDS: Seed = Seed(1);

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Long runs")]
pub(crate) struct Sharing {
    /// Do only this share of the work, from 1/N to N/N, for `brownout merge`
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// If an interrupted run left its evidence at --evidence, go on from there
    #[arg(long, requires = "evidence")]
    resume: bool,
}

impl Sharing {
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_shard() || self.resume
    }

    pub(crate) fn is_shard(&self) -> bool {
        self.shard.is_some()
    }

    /// The seed that it must have, if the user gives none. Shards take that of their `recording`.
    pub(crate) fn seed(
        &self,
        keeping: &Keeping,
        recording: Option<Seed>,
    ) -> Result<Option<Seed>, Error> {
        let earlier = keeping.evidence().filter(|_| self.resume).map(brownout_report::resumed_seed);
        Ok(earlier
            .transpose()?
            .flatten()
            .or(self.shard.map(|_| recording.unwrap_or(SEED_OF_SHARDS))))
    }

    pub(crate) fn apply(self, run: RunOptions) -> RunOptions {
        RunOptions {
            shard: self.shard,
            resume: run.evidence.clone().filter(|_| self.resume),
            ..run
        }
    }
}

/// What a merge needs if it must explain a failure of `crash`.
#[derive(Debug, Args)]
pub(crate) struct Merging {
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    scratch: Scratch,
}

impl Merging {
    pub(crate) fn resolve(self) -> (NonZeroUsize, Option<PathBuf>) {
        (self.jobs.or_cores(), self.scratch.scratch)
    }
}

#[derive(Debug, Args)]
#[command(after_help = "\
If a shard of `crash` has found a failure, or was given --inject or --depth, this runs its recovery and its check.

Example:
  for i in 1 2 3; do brownout posix /mnt/myfs --shard $i/3 --evidence shard-$i; done
  brownout merge shard-1 shard-2 shard-3")]
pub(crate) struct MergeArgs {
    /// The evidence of every shard, in any order
    #[arg(value_name = "EVIDENCE_DIR", required = true)]
    pub(crate) shards: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) merging: Merging,
    #[command(flatten)]
    pub(crate) keeping: Keeping,
}

#[derive(Debug, Args)]
#[command(
    override_usage = "brownout cluster --shards N --dir DIR [OPTIONS] -- COMMAND [ARG]...",
    after_help = "\
Ctrl-C cancels the job. The same command then goes on from where the shards were.

Example:
  brownout cluster --shards 100 --dir /shared/fuzz --sbatch=--time=2:00:00 \\
    -- fs fuzz ext4 --kernel /shared/linux-image.deb --images 1000000"
)]
pub(crate) struct ClusterArgs {
    /// What to split: crash --trace, posix, pjdfstest, fs crash or fs fuzz, with its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    words: Vec<String>,
    /// How many shards to split it into
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(Shard::MOST)))]
    shards: u32,
    /// A new directory for their evidence and logs, which every node has at this path
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// Give this to sbatch, such as --sbatch=--partition=lab
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    sbatch: Vec<String>,
    /// How many shards may run at once [default: as many as Slurm starts]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// How often a shard is submitted before it is given up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    attempts: u32,
    /// brownout as the nodes know it [default: a copy of this one, in DIR]
    #[arg(long, value_name = "PATH")]
    program: Option<String>,
    #[command(flatten)]
    merging: Merging,
    #[command(flatten)]
    keeping: Keeping,
}

/// The run of one shard of the command in `words`.
fn run_of_a_shard(words: &[String]) -> Result<RunOptions, Box<dyn std::error::Error>> {
    const OURS: [&str; 6] = ["--shard", "--resume", "--evidence", "--json", "--junit", "--html"];
    let unfit = "only crash --trace, posix, pjdfstest, fs crash and fs fuzz can be split. Give one after --";
    if let Some(flag) = OURS.iter().find(|flag| has_flag(words, flag)) {
        return Err(
            format!("each shard would get {flag}. Leave it out, or give it before --").into()
        );
    }
    let kind: Vec<&str> = words.iter().take(2).map(String::as_str).collect();
    let can_split =
        matches!(kind[..], ["crash" | "posix" | "pjdfstest", ..] | ["fs", "crash" | "fuzz"]);
    if !can_split || words.iter().any(|word| word == "--") {
        return Err(unfit.into());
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
        _ => return Err(unfit.into()),
    })
}

fn has_flag(words: &[String], flag: &str) -> bool {
    words.iter().any(|word| word.split('=').next() == Some(flag))
}

/// The job, unless its directory cannot be used. That is for the run to report.
pub(crate) type ClusterTask = (Result<Job, brownout_cluster::Error>, Merging);

impl ClusterArgs {
    pub(crate) fn into_options(
        mut self,
    ) -> Result<(RunOptions, ClusterTask), Box<dyn std::error::Error>> {
        if self.words[0] == "brownout" {
            self.words.remove(0);
        }
        let shard = run_of_a_shard(&self.words)?;
        let job = Job::open(ClusterOptions {
            dir: self.dir,
            shards: self.shards,
            // That of `crash` comes with its recording.
            needs_seed: shard.seed.is_some()
                && shard.command != "crash"
                && !has_flag(&self.words, "--seed"),
            words: self.words,
            sbatch: self.sbatch,
            most_running: self.max_running,
            attempts: self.attempts,
            program: self.program,
        });
        let seed = job.as_ref().ok().and_then(Job::seed).or(shard.seed);
        let mut run = self.keeping.into_options(&shard.command, seed);
        run.deny_warnings |= shard.deny_warnings;
        Ok((run, (job, self.merging)))
    }
}
