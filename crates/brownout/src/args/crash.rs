//! The options of `crash` and `replay`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use brownout_core::{Error, RunOptions};
use brownout_crash::{
    CheckOptions, CrashOptions, DEFAULT_MAX_STATES, Model, ReplayOptions, Subject,
};
use clap::Args;

use super::common::{Effort, Reports};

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
    /// How long the set-up and the workload may each take
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    workload_timeout: Duration,
    #[command(flatten)]
    checking: CheckArgs,
    #[command(flatten)]
    effort: Effort,
    /// Which states a power loss may leave [default: posix]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&Model::ALL, Model::name))]
    model: Option<Model>,
    /// Fill appended sectors that never arrived with garbage instead of zeros
    #[arg(long)]
    stale_garbage: bool,
    /// The most distinct states to explore
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MAX_STATES, value_parser = clap::value_parser!(u64).range(2..))]
    max_states: u64,
    #[command(flatten)]
    reports: Reports,
    /// Keep sealed evidence in this new directory [default: only for findings, in ~/.cache/brownout]
    #[arg(long, value_name = "DIR")]
    evidence: Option<PathBuf>,
    /// A TOML file of known failures, each with its reason
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
}

#[derive(Debug, Args)]
struct CheckArgs {
    /// Run on each crashed state before the check. A failure, a hang or a signal is a finding
    #[arg(long, value_name = "CMD")]
    recover: Option<OsString>,
    /// Exit 0 if the state is acceptable. With none, a heuristic requires each file to be whole
    #[arg(long, value_name = "CMD")]
    check: Option<OsString>,
    /// When a recovery or a check has hung [default: 20 times what it takes uncrashed, and at least 5s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// Where to make scratch space. A tmpfs such as /dev/shm is fastest [default: $TMPDIR or /tmp]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
}

impl From<CheckArgs> for CheckOptions {
    fn from(CheckArgs { recover, check, timeout, scratch }: CheckArgs) -> Self {
        Self { recover, check, timeout, scratch }
    }
}

/// A time such as `90s` or `2m`. A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    let time = text
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text))
        .map_err(|error| error.to_string())?;
    if time.is_zero() { Err("it must be more than zero".to_owned()) } else { Ok(time) }
}

impl CrashArgs {
    pub(crate) fn into_options(self) -> Result<(RunOptions, CrashOptions), Error> {
        let (seed, jobs) = self.effort.resolve()?;
        let run = RunOptions {
            seed: Some(seed),
            evidence: self.evidence,
            expect: self.expect,
            ..self.reports.into_options("crash")
        };
        let options = CrashOptions {
            subject: self.trace.map_or(Subject::Workload(self.workload), Subject::Trace),
            from: self.from,
            setup: self.setup,
            workload_timeout: self.workload_timeout,
            checking: self.checking.into(),
            model: self.model,
            stale_garbage: self.stale_garbage,
            max_states: self.max_states,
            jobs,
            seed,
        };
        Ok((run, options))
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
    #[arg(long, value_name = "DIR")]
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
