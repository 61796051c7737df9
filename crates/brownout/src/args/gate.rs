//! The command-line options of `gate` and `lint`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_gate::{DEFAULT_CONFIG, GateLane, GateOptions, GateTask, LintOptions};
use brownout_report::{RunOptions, parse_nonzero_time};
use clap::{ArgGroup, Args, value_parser};

use super::common::{EvidenceArgs, FilterArgs, JobsArg};
use super::one_of;

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("task").args(["repeat", "list", "record_baseline", "install_hook"])))]
#[command(mut_arg("exclude", |arg| arg.help("Skip the gates that match these globs. Each skipped gate is reported as a warning")))]
pub(crate) struct GateArgs {
    /// The gates to run, by name or glob [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The configuration file that defines the gates
    #[arg(long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
    /// Run only the gates in this lane
    #[arg(long, value_parser = one_of(&GateLane::ALL, GateLane::name), ignore_case = true)]
    lane: Option<GateLane>,
    #[command(flatten)]
    selection: FilterArgs,
    /// Allow this tool to differ from its pinned version or hash. A gate that then passes is a
    /// warning
    #[arg(long, value_name = "TOOL")]
    unpin: Vec<String>,
    /// The time limit for the whole run. Gates that do not finish in time are could-not-run
    #[arg(long, value_name = "TIME", value_parser = parse_nonzero_time)]
    budget: Option<Duration>,
    #[command(flatten)]
    jobs: JobsArg,
    /// Run each gate this many times, and report how often it fails
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    repeat: Option<u32>,
    /// Validate the configuration and list its gates without running them
    #[arg(long)]
    list: bool,
    /// Record each gate's current findings as its baseline
    #[arg(long)]
    record_baseline: bool,
    /// Install a git pre-push hook that runs these gates [default: the quick lane]
    #[arg(long)]
    install_hook: bool,
    #[command(flatten)]
    keeping: EvidenceArgs,
}

impl GateArgs {
    pub(crate) fn into_options(self) -> (RunOptions, GateOptions) {
        let repeats = self.repeat.and_then(|times| NonZeroUsize::new(times as usize));
        let task = match self {
            Self { list: true, .. } => GateTask::List,
            Self { record_baseline: true, .. } => GateTask::RecordBaselines,
            Self { install_hook: true, .. } => GateTask::InstallHook,
            _ => GateTask::Run(repeats.unwrap_or(NonZeroUsize::MIN)),
        };
        let run = self.keeping.into_options("gate", None);
        let options = GateOptions {
            deny_warnings: run.deny_warnings,
            config: self.config,
            names: [self.names, self.selection.include()].concat(),
            exclude: self.selection.exclude(),
            lane: self.lane,
            unpin: self.unpin,
            budget: self.budget,
            jobs: self.jobs.or_cores(),
            task,
        };
        (run, options)
    }
}

#[derive(Debug, Args)]
pub(crate) struct LintArgs {
    /// The Rust files to lint, or directories to search for them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The configuration whose [lint] table selects files [default: brownout.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    selection: FilterArgs,
    #[command(flatten)]
    jobs: JobsArg,
    /// Write the findings as SARIF 2.1.0
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    sarif: Option<PathBuf>,
    #[command(flatten)]
    keeping: EvidenceArgs,
}

impl LintArgs {
    pub(crate) fn into_options(self) -> (RunOptions, LintOptions) {
        let options = LintOptions {
            paths: self.paths,
            config: self.config,
            include: self.selection.include(),
            exclude: self.selection.exclude(),
            sarif: self.sarif,
            jobs: self.jobs.or_cores(),
        };
        (self.keeping.into_options("lint", None), options)
    }
}
