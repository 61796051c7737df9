//! The options of `gate` and `lint`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_gate::{DEFAULT_CONFIG, GateOptions, GateTask, Lane, LintOptions};
use brownout_report::{RunOptions, parse_duration};
use clap::{ArgGroup, Args, value_parser};

use super::common::{Jobs, Keeping, Selecting};
use super::one_of;

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("task").args(["repeat", "list", "record_baseline", "install_hook"])))]
#[command(mut_arg("exclude", |arg| arg.help("Skip the gates that one of these matches. Each is a warning")))]
pub(crate) struct GateArgs {
    /// The gates to run, by name or glob [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The file of [[gate]] tables
    #[arg(long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
    /// Run only the gates of this lane
    #[arg(long, value_parser = one_of(&Lane::ALL, Lane::name), ignore_case = true)]
    lane: Option<Lane>,
    #[command(flatten)]
    selection: Selecting,
    /// Let this tool differ from its pin. A gate that passes with it warns
    #[arg(long, value_name = "TOOL")]
    unpin: Vec<String>,
    /// How long the whole run may take. A gate past it could not run
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    budget: Option<Duration>,
    #[command(flatten)]
    jobs: Jobs,
    /// Run each gate this many times, and give its rate of failure
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    repeat: Option<u32>,
    /// Check the file and list its gates, and run none
    #[arg(long)]
    list: bool,
    /// Write the gates' present findings as their baselines
    #[arg(long)]
    record_baseline: bool,
    /// Have git run these gates before each push [default: the quick lane]
    #[arg(long)]
    install_hook: bool,
    #[command(flatten)]
    keeping: Keeping,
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
    /// Rust files, and directories to search for them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The file whose [lint] table scopes the paths [default: brownout.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    selection: Selecting,
    #[command(flatten)]
    jobs: Jobs,
    /// Write the findings as SARIF 2.1.0
    #[arg(long, value_name = "FILE", help_heading = "Reports")]
    sarif: Option<PathBuf>,
    #[command(flatten)]
    keeping: Keeping,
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
