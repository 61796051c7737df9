//! The options of `crash`, `run` and `replay`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use brownout_crash::{
    ANY_REFUSAL, CheckOptions, CrashOptions, Exploring, FaultChoice, MOST_DEPTH, Model, Profile,
    ProjectOptions, RealOptions, ReplayOptions, Role, Roles, Subject, parse_role,
};
use brownout_report::{Error, Evidence, RunOptions, parse_duration, parse_size};
use clap::Args;

use super::common::{Effort, Globs, Keeping, Reports, Scratch, globs};
use super::sharing::Sharing;

const REAL: &str = "On a real filesystem";
const ABOUT_CRASH: &str = "\
Every command runs in a scratch data directory, and a CMD is given to `sh -c`. What the workload prints is \
its acknowledgements: the check finds all that was printed before the crash in the file $BROWNOUT_ACKS.

Example:
  brownout crash --setup 'echo old > f' --check 'grep -qE \"old|new\" f' \\
    -- sed -i s/old/new/ f";

#[derive(Debug, Args)]
#[command(after_help = ABOUT_CRASH, override_usage = "brownout crash [OPTIONS] (-- WORKLOAD [ARG]... | --trace EVIDENCE_DIR)")]
pub(crate) struct CrashArgs {
    /// The program to test and its arguments, after `--`
    #[arg(
        last = true,
        value_name = "WORKLOAD",
        required_unless_present = "trace",
        conflicts_with = "trace"
    )]
    workload: Vec<OsString>,
    /// Explore an earlier run's recording again. Its recovery, check and model are the defaults
    #[arg(long, value_name = "EVIDENCE_DIR")]
    trace: Option<PathBuf>,
    /// Start from a copy of this directory, which is never written to
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Prepare the data directory. What this leaves is durable
    #[arg(long, value_name = "CMD")]
    setup: Option<OsString>,
    /// How long the set-up and the workload may each take [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    workload_timeout: Option<Duration>,
    #[command(flatten)]
    checking: CheckArgs,
    /// Say what files are: source-of-truth, mutable-authority, secret-authority, derived-cache or diagnostic
    #[arg(long, value_name = "ROLE=GLOB", value_parser = parse_role)]
    role: Vec<(Role, String)>,
    /// Name files that must be all old or all new
    #[arg(long, value_name = "GLOB,..", value_parser = globs)]
    generation: Vec<Globs>,
    #[command(flatten)]
    effort: Effort,
    /// Which states a power loss may leave [default: posix]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&Model::ALL, Model::name))]
    model: Option<Model>,
    /// Run on this real filesystem, and check its crash images: ext4, xfs, btrfs or a description. It needs root
    #[arg(long, value_name = "FILESYSTEM", conflicts_with_all = ["trace", "stale_garbage", "shard", "resume"], help_heading = REAL)]
    on: Option<String>,
    /// Its mount options
    #[arg(long, value_name = "OPTION,..", requires = "on", help_heading = REAL)]
    mount_options: Option<String>,
    /// Its size [default: 1G]
    #[arg(long, value_name = "SIZE", requires = "on", value_parser = parse_size, help_heading = REAL)]
    size: Option<u64>,
    /// Fill appended sectors that never arrived with garbage instead of zeros
    #[arg(long)]
    stale_garbage: bool,
    /// Run again with one call failing at a time: eio, enospc, edquot, eacces, eintr, enomem, short-read, short-write, corrupt-read, lying-file-sync, lying-dir-sync, or all
    #[arg(long, value_name = "KIND,..", value_delimiter = ',', value_parser = FaultChoice::parse)]
    inject: Vec<FaultChoice>,
    /// How many crashes in a row: with 2, the recovery is crashed too [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_DEPTH)))]
    depth: Option<u32>,
    #[command(flatten)]
    budget: BudgetArgs,
    /// Crash only after the workload prints a line like this
    #[arg(long, value_name = "GLOB", allow_hyphen_values = true)]
    phase_start: Option<String>,
    /// Crash only until it prints a line like this
    #[arg(long, value_name = "GLOB", allow_hyphen_values = true)]
    phase_end: Option<String>,
    /// Crash and fail only what concerns paths like this
    #[arg(long, value_name = "GLOB,..", value_parser = globs)]
    only_path: Vec<Globs>,
    #[command(flatten)]
    sharing: Sharing,
    #[command(flatten)]
    keeping: Keeping,
}

#[derive(Debug, Args)]
struct BudgetArgs {
    /// The most distinct states, over all stages [default: 2000 for each stage or as the profile has it, and more if the coverage floor needs it]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(2..=u64::from(u32::MAX)))]
    max_states: Option<u64>,
    /// Stop this long after the first recording. Such a run does not repeat exactly
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_time: Option<Duration>,
    /// Accept a pass once this percentage of the coverage floor has been tried [default: 100]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    min_coverage: Option<u8>,
}

fn parse_percent(text: &str) -> Result<u8, String> {
    let number = text.trim().trim_end_matches('%').parse().ok().filter(|&percent| percent <= 100);
    number.ok_or_else(|| "give a whole number from 0 to 100".to_owned())
}

#[derive(Debug, Args)]
struct CheckArgs {
    /// Run on each crashed state before the check. A failure, a hang or a signal is a finding
    #[arg(long, value_name = "CMD")]
    recover: Option<OsString>,
    /// Run a server, whose client the workload is. It is started again for each check, and may use $BROWNOUT_PORT
    #[arg(long, value_name = "CMD", requires = "ready")]
    serve: Option<OsString>,
    /// Exit 0 once the server is ready
    #[arg(long, value_name = "CMD", requires = "serve")]
    ready: Option<OsString>,
    /// Exit 0 if the state is acceptable. With none, only a loss that the trace itself proves is found
    #[arg(long, value_name = "CMD")]
    check: Option<OsString>,
    /// Accept a state that is refused with an error of these types, or of any, as written to $BROWNOUT_OUTCOME
    #[arg(long, value_name = "GLOB,..", value_parser = globs, num_args = 0..=1, require_equals = true, default_missing_value = ANY_REFUSAL)]
    allow_refusals: Vec<Globs>,
    /// When a recovery or a check has hung [default: 20 times what it takes uncrashed, and at least 5s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    scratch: Scratch,
}

impl From<CheckArgs> for CheckOptions {
    fn from(
        CheckArgs { recover, serve, ready, check, allow_refusals, timeout, scratch }: CheckArgs,
    ) -> Self {
        Self {
            recover,
            server: serve.zip(ready),
            check,
            refusals: allow_refusals.concat(),
            timeout,
            scratch: scratch.scratch,
        }
    }
}

impl CrashArgs {
    pub(crate) fn into_options(
        self,
    ) -> Result<(RunOptions, CrashOptions), Box<dyn std::error::Error>> {
        let is_shard = self.sharing.is_shard();
        if is_shard && self.trace.is_none() {
            return Err("two recordings of a program differ, so shards need --trace. Record once, with --max-states 2 --min-coverage 0 --evidence DIR".into());
        }
        if is_shard && self.budget.max_time.is_some() {
            return Err("shards must list the same states, and --max-time does not repeat. Give --max-states".into());
        }
        let recorded = self.trace.as_deref().filter(|_| is_shard).and_then(Evidence::seed_of);
        let (seed, jobs) =
            self.effort.or_seed(self.sharing.seed(&self.keeping, recorded)?).resolve()?;
        let mut exploring = Exploring {
            max_states: self.budget.max_states,
            max_time: self.budget.max_time,
            phase_start: self.phase_start,
            phase_end: self.phase_end,
            paths: self.only_path.concat(),
            min_coverage: self.budget.min_coverage,
            depth: self.depth,
            ..Exploring::default()
        };
        FaultChoice::apply(&self.inject, &mut exploring);
        let options = CrashOptions {
            name: None,
            home: None,
            env: Vec::new(),
            subject: self.trace.map_or(Subject::Workload(self.workload), Subject::Trace),
            from: self.from,
            setup: self.setup,
            workload_timeout: self.workload_timeout,
            checking: self.checking.into(),
            roles: Roles { roles: self.role, generations: self.generation },
            model: self.model,
            on: self.on.map(|filesystem| RealOptions {
                filesystem,
                mount_options: self.mount_options.unwrap_or_default(),
                size: self.size,
            }),
            stale_garbage: self.stale_garbage,
            exploring,
            jobs,
            seed,
        };
        Ok((self.sharing.apply(self.keeping.into_options("crash", Some(seed))), options))
    }
}

#[derive(Debug, Args)]
pub(crate) struct RunArgs {
    /// The scenarios to run [default: all of them]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The project file
    #[arg(long, value_name = "FILE", default_value = "brownout.toml")]
    config: PathBuf,
    /// How hard to try
    #[arg(long, default_value = "quick", ignore_case = true, value_parser = super::one_of(&Profile::ALL, Profile::name))]
    profile: Profile,
    #[command(flatten)]
    scratch: Scratch,
    #[command(flatten)]
    effort: Effort,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    keeping: Keeping,
}

impl RunArgs {
    pub(crate) fn into_options(self) -> Result<(RunOptions, ProjectOptions), Error> {
        let ((seed, jobs), BudgetArgs { max_states, max_time, min_coverage }) =
            (self.effort.resolve()?, self.budget);
        let options = ProjectOptions {
            file: self.config,
            names: self.names,
            profile: self.profile,
            max_states,
            max_time,
            min_coverage,
            scratch: self.scratch.scratch,
            jobs,
            seed,
        };
        Ok((self.keeping.into_options("run", Some(seed)), options))
    }
}

#[derive(Debug, Args)]
#[command(
    after_help = "Unless you give others, this runs the recovery and the check that the evidence names."
)]
pub(crate) struct ReplayArgs {
    /// The run's evidence directory
    #[arg(value_name = "EVIDENCE_DIR")]
    evidence: PathBuf,
    /// The finding's number [default: all of them]
    finding: Option<u32>,
    /// Leave the crashed tree in DIR/data and its acknowledgements in DIR/acks, for a debugger
    #[arg(long = "keep-in", value_name = "DIR")]
    keep: Option<PathBuf>,
    #[command(flatten)]
    checking: CheckArgs,
    #[command(flatten)]
    reports: Reports,
}

impl ReplayArgs {
    pub(crate) fn into_options(self) -> (RunOptions, PathBuf, ReplayOptions) {
        let options = ReplayOptions {
            finding: self.finding,
            keep: self.keep,
            checking: self.checking.into(),
        };
        (self.reports.into_options("replay"), self.evidence, options)
    }
}
