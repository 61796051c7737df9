//! The options of `bench`, and of the tables that it and `report` write.

use std::path::PathBuf;
use std::time::Duration;

use brownout_bench::{BenchOptions, Exports, Quick, Selection, Storage, Subject, redact_arguments};
use brownout_report::{RunOptions, parse_duration, parse_size};
use brownout_vm::Errand;
use clap::{ArgGroup, Args, value_parser};

use super::GuestArgs;
use super::common::{Keeping, Scratch};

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
    /// A family file, or the built-in `throughput` or `latency`
    family: Option<PathBuf>,
    /// The command as it was
    #[arg(long, value_name = "CMD", requires = "candidate", help_heading = "The quick form")]
    baseline: Option<String>,
    /// The command as it is now
    #[arg(
        long,
        value_name = "CMD",
        requires = "baseline",
        conflicts_with = "family",
        help_heading = "The quick form"
    )]
    candidate: Option<String>,
    /// Run this before each of them, untimed
    #[arg(
        long,
        value_name = "CMD",
        requires = "baseline",
        conflicts_with = "family",
        help_heading = "The quick form"
    )]
    prepare: Option<String>,
    /// How long one run may take [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "family", help_heading = "The quick form")]
    timeout: Option<Duration>,
    /// Run this case, or each size of this scenario. The run is exploratory
    #[arg(long, value_name = "ID", help_heading = "Families")]
    case: Vec<String>,
    /// Run every case. Only such a run can be admitted
    #[arg(long, help_heading = "Families")]
    all: bool,
    /// Check the family, and run nothing
    #[arg(long, help_heading = "Families")]
    self_check: bool,
    /// A directory or a described filesystem for a built-in family. Of two, the first is the baseline
    #[arg(long, value_name = "PLACE", conflicts_with = "baseline", help_heading = "Families")]
    on: Vec<String>,
    /// The size for a built-in family, in the place of its own
    #[arg(long, value_name = "SIZE", value_parser = storage_size, requires = "on", help_heading = "Families")]
    size: Option<u64>,
    /// Watch this memory cgroup, such as a container's, and make none
    #[arg(long, value_name = "DIR", conflicts_with = "baseline", help_heading = "Families")]
    cgroup: Option<PathBuf>,
    /// Make each sample's cgroup in this one [default: in brownout's own]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["baseline", "cgroup"], help_heading = "Families")]
    cgroup_parent: Option<PathBuf>,
    /// Exactly this many pairs [default: the family's, or 20 and more while the answer is unclear]
    #[arg(long, visible_alias = "runs", value_name = "N", value_parser = value_parser!(u32).range(1..=100_000), help_heading = "Sampling")]
    pairs: Option<u32>,
    /// How many pairs come first and are not counted [default: the family's, or 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=100_000), help_heading = "Sampling")]
    warmup: Option<u32>,
    /// Count each arm's opens, bytes and syncs [default: after a slowdown, or for a gate]
    #[arg(long, help_heading = "Sampling")]
    work: bool,
    #[command(flatten)]
    scratch: Scratch,
    /// Where fixtures are kept [default: ~/.cache/brownout/fixtures]
    #[arg(long = "cache-dir", value_name = "DIR", help_heading = "Fixtures")]
    cache: Option<PathBuf>,
    /// List the fixtures that could be removed
    #[arg(long, conflicts_with = "kernel", help_heading = "Fixtures")]
    prune: bool,
    /// But not this many, which were used last [default: 2]
    #[arg(long, value_name = "N", conflicts_with_all = ["family", "baseline"], help_heading = "Fixtures")]
    keep_last: Option<usize>,
    /// Remove them
    #[arg(long, conflicts_with_all = ["family", "baseline"], help_heading = "Fixtures")]
    apply: bool,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    keeping: Keeping,
    #[command(flatten)]
    tables: Tables,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Reports")]
pub(crate) struct Tables {
    /// Write a benchmark's figures as Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write its raw values as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
}

impl From<Tables> for Exports {
    fn from(Tables { markdown, csv }: Tables) -> Self {
        Self { markdown, csv }
    }
}

fn storage_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size >= Storage::LEAST_BYTES { Ok(size) } else { Err("it must be at least 8MiB".to_owned()) }
}

pub(crate) enum BenchTask {
    Measure(Box<BenchOptions>),
    Prune { cache: Option<PathBuf>, keep: usize, apply: bool },
}

impl BenchArgs {
    pub(crate) fn into_options(
        self,
    ) -> Result<(RunOptions, Option<Errand>, BenchTask), Box<dyn std::error::Error>> {
        let outputs = self.tables.markdown.iter().chain(&self.tables.csv).cloned().collect();
        let mut run = self.keeping.into_options("bench", None);
        redact_arguments(&mut run.arguments);
        let timeout = self.timeout.unwrap_or(Duration::from_secs(600));
        let built_in = self.family.as_ref().and_then(|name| {
            Storage::ALL.into_iter().find(|storage| name.as_os_str() == storage.name())
        });
        let subject = match (built_in, self.family, self.baseline.zip(self.candidate)) {
            (Some(storage), ..) if matches!(self.on.len(), 1 | 2) => {
                Subject::Storage(storage, self.on, self.size)
            }
            (Some(_), ..) => {
                return Err(
                    "give --on once or twice, each time with a directory or a filesystem".into()
                );
            }
            _ if !self.on.is_empty() => {
                return Err(
                    "--on is for `throughput` and `latency`. A family file has `on` in each arm"
                        .into(),
                );
            }
            (None, Some(path), _) => Subject::File(path),
            (None, None, Some((baseline, candidate))) => {
                Subject::Quick(Quick { baseline, candidate, prepare: self.prepare, timeout })
            }
            (None, None, None) => {
                return Ok((
                    run,
                    None,
                    BenchTask::Prune {
                        cache: self.cache,
                        keep: self.keep_last.unwrap_or(2),
                        apply: self.apply,
                    },
                ));
            }
        };
        let selection = match (self.self_check, self.all, self.case.is_empty()) {
            (true, ..) => Selection::SelfCheck,
            (_, true, _) => Selection::All,
            (.., true) => Selection::Unsaid,
            _ => Selection::Cases(self.case),
        };
        let Self { pairs, warmup, work, scratch, cache, cgroup, cgroup_parent, .. } = self;
        let options = BenchOptions {
            subject,
            selection,
            pairs,
            warmup,
            work,
            scratch: scratch.scratch,
            cache,
            cgroup,
            cgroup_parent,
            exports: self.tables.into(),
        };
        let needs = self.guest.is_wanted().then(|| brownout_bench::needs(&options)).transpose()?;
        let errand = self.guest.into_errand(needs.unwrap_or_default(), outputs, timeout);
        Ok((run, errand, BenchTask::Measure(Box::new(options))))
    }
}
