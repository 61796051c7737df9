//! The command-line options of `bench`, and the table options that it shares with `report`.

use std::path::PathBuf;
use std::time::Duration;

use brownout_base::ensure;
use brownout_bench::{
    AdHocComparisonOptions, BenchOptions, BenchSubject, BuiltInFamily, CaseSelection, ExportOptions,
};
use brownout_report::{RunOptions, parse_nonzero_time, parse_size};
use brownout_vm::GuestCommand;
use clap::{ArgGroup, Args, value_parser};

use super::GuestArgs;
use super::common::{EvidenceArgs, ScratchArg};
use crate::AnyError;

const ON_COUNT_ERROR: &str = "give --on once or twice, each time with a directory or a filesystem";
const ON_MISPLACED_ERROR: &str =
    "--on applies only to `throughput` and `latency`. In a family file, set `on` in each arm";

#[derive(Debug, Args)]
#[command(
    group(ArgGroup::new("subject").required(true).args(["family", "baseline", "prune"])),
    group(ArgGroup::new("selection").args(["case", "all", "self_check"]).requires("family").conflicts_with("baseline")),
    override_usage = "brownout bench --baseline CMD --candidate CMD\n       \
                      brownout bench FAMILY.toml (--case ID | --all | --self-check)\n       \
                      brownout bench throughput|latency --on PLACE [--on PLACE]\n       \
                      brownout bench --prune [--keep-last N] [--apply]"
)]
pub(crate) struct BenchArgs {
    /// A family file (TOML) that defines the benchmark, or the built-in `throughput` or `latency`
    family: Option<PathBuf>,
    /// The shell command to compare against, such as the old version
    #[arg(long, value_name = "CMD", requires = "candidate", help_heading = "The quick form")]
    baseline: Option<String>,
    /// The shell command under test, such as the new version
    #[arg(
        long,
        value_name = "CMD",
        requires = "baseline",
        conflicts_with = "family",
        help_heading = "The quick form"
    )]
    candidate: Option<String>,
    /// Run this untimed command before every run of the baseline or the candidate
    #[arg(
        long,
        value_name = "CMD",
        requires = "baseline",
        conflicts_with = "family",
        help_heading = "The quick form"
    )]
    prepare: Option<String>,
    /// How long one run of the baseline or the candidate may take [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_nonzero_time, conflicts_with = "family", help_heading = "The quick form")]
    timeout: Option<Duration>,
    /// Run only this case, or every size of this scenario. The run cannot support a claim
    #[arg(long, value_name = "ID", help_heading = "Families")]
    case: Vec<String>,
    /// Run every case. Only a complete run can support a published claim
    #[arg(long, help_heading = "Families")]
    all: bool,
    /// Validate the family file without running any benchmark
    #[arg(long, help_heading = "Families")]
    self_check: bool,
    /// The directory or described filesystem to run a built-in family on. Give it twice to compare:
    /// the first is the baseline
    #[arg(long, value_name = "PLACE", conflicts_with = "baseline", help_heading = "Families")]
    on: Vec<String>,
    /// Override the data size of a built-in family
    #[arg(long, value_name = "SIZE", value_parser = parse_storage_size, requires = "on", help_heading = "Families")]
    size: Option<u64>,
    /// Measure this existing memory cgroup, such as a container's, instead of creating one
    #[arg(long, value_name = "DIR", conflicts_with = "baseline", help_heading = "Families")]
    cgroup: Option<PathBuf>,
    /// Create each sample's cgroup inside this cgroup [default: brownout's own]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["baseline", "cgroup"], help_heading = "Families")]
    cgroup_parent: Option<PathBuf>,
    /// Measure exactly this many pairs of runs [default: as in the family, or 20 and more while the
    /// result is unclear]
    #[arg(long, visible_alias = "runs", value_name = "N", value_parser = value_parser!(u32).range(1..=100_000), help_heading = "Sampling")]
    pairs: Option<u32>,
    /// Run this many uncounted pairs first [default: as in the family, or 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=100_000), help_heading = "Sampling")]
    warmup: Option<u32>,
    /// Always count each command's opens, bytes and syncs [default: after a slowdown, or if a gate
    /// needs them]
    #[arg(long, help_heading = "Sampling")]
    work: bool,
    #[command(flatten)]
    scratch: ScratchArg,
    /// The directory of the fixture cache [default: ~/.cache/brownout/fixtures]
    #[arg(long = "cache-dir", value_name = "DIR", help_heading = "Fixtures")]
    cache: Option<PathBuf>,
    /// List the cached fixtures that --apply would remove
    #[arg(long, conflicts_with = "kernel", help_heading = "Fixtures")]
    prune: bool,
    /// With --prune, keep this many of the most recently used fixtures [default: 2]
    #[arg(long, value_name = "N", conflicts_with_all = ["family", "baseline"], help_heading = "Fixtures")]
    keep_last: Option<usize>,
    /// With --prune, remove the listed fixtures
    #[arg(long, conflicts_with_all = ["family", "baseline"], help_heading = "Fixtures")]
    apply: bool,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    keeping: EvidenceArgs,
    #[command(flatten)]
    exports: ExportArgs,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Reports")]
pub(crate) struct ExportArgs {
    /// Write a benchmark's result tables as Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write a benchmark's raw values as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
}

impl From<ExportArgs> for ExportOptions {
    fn from(ExportArgs { markdown, csv }: ExportArgs) -> Self {
        Self { markdown, csv }
    }
}

fn parse_storage_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    ensure!(size >= BuiltInFamily::MIN_SIZE_BYTES, "the size must be at least 8MiB");
    Ok(size)
}

pub(crate) enum BenchTask {
    Measure(Box<BenchOptions>),
    Prune { cache: Option<PathBuf>, keep: usize, apply: bool },
}

impl BenchArgs {
    pub(crate) fn into_options(
        self,
    ) -> Result<(RunOptions, Option<GuestCommand>, BenchTask), AnyError> {
        let outputs = self.exports.markdown.iter().chain(&self.exports.csv).cloned().collect();
        let mut run = self.keeping.into_options("bench", None);
        brownout_report::redact_arguments(&mut run.arguments);
        let timeout = self.timeout.unwrap_or(Duration::from_secs(600));
        let Self { prepare, cache, apply, .. } = self;
        let built_in = self.family.as_ref().and_then(|name| {
            BuiltInFamily::ALL.into_iter().find(|builtin| name.as_os_str() == builtin.name())
        });
        let subject = match (built_in, self.family, self.baseline.zip(self.candidate)) {
            (Some(builtin), ..) if matches!(self.on.len(), 1 | 2) => {
                BenchSubject::BuiltIn(builtin, self.on, self.size)
            }
            (Some(_), ..) => return Err(ON_COUNT_ERROR.into()),
            _ if !self.on.is_empty() => return Err(ON_MISPLACED_ERROR.into()),
            (None, Some(path), _) => BenchSubject::File(path),
            (None, None, Some((baseline, candidate))) => {
                BenchSubject::Quick(AdHocComparisonOptions {
                    baseline,
                    candidate,
                    prepare,
                    timeout,
                })
            }
            (None, None, None) => {
                let keep = self.keep_last.unwrap_or(2);
                return Ok((run, None, BenchTask::Prune { cache, keep, apply }));
            }
        };
        let selection = match (self.self_check, self.all, self.case.is_empty()) {
            (true, ..) => CaseSelection::SelfCheck,
            (_, true, _) => CaseSelection::All,
            (.., true) => CaseSelection::Unspecified,
            _ => CaseSelection::Cases(self.case),
        };
        let Self { pairs, warmup, work, scratch, cgroup, cgroup_parent, .. } = self;
        let options = BenchOptions {
            subject,
            selection,
            pairs,
            warmup,
            work,
            scratch: scratch.scratch,
            cache_dir: cache,
            cgroup,
            cgroup_parent,
            exports: self.exports.into(),
        };
        let needs =
            self.guest.is_requested().then(|| brownout_bench::guest_needs(&options)).transpose()?;
        let guest_command =
            self.guest.into_guest_command(needs.unwrap_or_default(), outputs, timeout);
        Ok((run, guest_command, BenchTask::Measure(Box::new(options))))
    }
}
