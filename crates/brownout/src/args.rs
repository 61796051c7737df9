//! The command line's definition. Scripts rely on these names, so they must stay compatible.

#![allow(rustdoc::broken_intra_doc_links, reason = "the comments are help text, with brackets")]

mod audit;
mod bench;
mod common;
mod crash;
mod fs;
mod gate;
mod guest;
mod posix;
mod sharding;
mod soak;

use std::path::PathBuf;

use brownout_crash::{DemoStep, ProjectLanguage};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::audit::AuditArgs;
pub(crate) use self::bench::BenchTask;
use self::bench::{BenchArgs, ExportArgs};
pub(crate) use self::common::cores;
use self::common::{ReportArgs, ScratchArg, SeedAndJobsArgs};
use self::crash::{CrashArgs, ProjectArgs, ReplayArgs};
use self::fs::FsCommand;
use self::gate::{GateArgs, LintArgs};
pub(crate) use self::guest::GuestArgs;
use self::posix::{PjdfstestArgs, PosixArgs};
pub(crate) use self::sharding::MergeRecheckArgs;
use self::sharding::{ClusterArgs, MergeArgs};
use self::soak::SoakArgs;

pub(crate) const DEMO_ROLE: &str = "__demo";

/// The headings of `brownout --help`, each with its commands.
const COMMAND_GROUPS: [(&str, &[&str]); 7] = [
    ("Test a program", &["crash", "run", "audit"]),
    ("Test a filesystem", &["posix", "pjdfstest", "fs"]),
    ("Test a block device", &["soak"]),
    ("Check code and speed", &["bench", "gate", "lint"]),
    ("Split a long run", &["cluster", "merge"]),
    ("Use a run's results", &["replay", "report", "compare", "expectations", "verify"]),
    ("Get started", &["init", "demo", "doctor", "completions"]),
];

/// Tries to break storage software, and shows its evidence.
#[derive(Debug, Parser)]
#[command(
    version,
    max_term_width = 110,
    after_help = "Exit status: 0 pass or warn, 1 fail, 2 could not run.\nStart with `brownout demo`, or with `brownout init` in your project."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

impl Cli {
    /// Parses this process's arguments. clap cannot group subcommands in its help, so the list of
    /// commands is written into the help template.
    pub(crate) fn parse_arguments() -> Result<Self, clap::Error> {
        let cli = Self::command();
        let (bold, header) = (cli.get_styles().get_literal(), cli.get_styles().get_header());
        let mut template = "{about}\n\n{usage-heading} {usage}\n\n".to_owned();
        for (heading, names) in COMMAND_GROUPS {
            template += &format!("{header}{heading}:{header:#}\n");
            for name in names {
                let about = cli.find_subcommand(name).and_then(clap::Command::get_about);
                template +=
                    &format!("  {bold}{name:14}{bold:#}{}\n", about.cloned().unwrap_or_default());
            }
            template.push('\n');
        }
        template += &format!("{header}Options:{header:#}\n{{options}}{{after-help}}");
        Self::from_arg_matches(&cli.help_template(template).try_get_matches()?)
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Test what a power cut or an I/O error does to a program's data
    Crash(Box<CrashArgs>),
    /// Run the crash tests defined in a project file
    Run(ProjectArgs),
    /// Run an unchanged test suite, and report the unsafe saves of the program that it tests
    Audit(AuditArgs),
    /// Test whether a mounted filesystem behaves as POSIX and Linux specify
    Posix(Box<PosixArgs>),
    /// Run pjdfstest on a filesystem, and classify its failures using manifests
    Pjdfstest(Box<PjdfstestArgs>),
    /// Verify a block device, NBD server or iSCSI target under load (destroys data)
    Soak(Box<SoakArgs>),
    /// Test a filesystem against power cuts, disk errors, a full volume and corruption
    Fs {
        #[command(subcommand)]
        command: Box<FsCommand>,
    },
    /// Measure whether a candidate is faster or slower than a baseline, with verifiable evidence
    Bench(Box<BenchArgs>),
    /// Run a repository's CI checks, and verify that each of them can fail
    Gate(GateArgs),
    /// Find Rust code that ignores an I/O error, or mistakes one for a missing file
    Lint(LintArgs),
    /// Combine the results of a sharded run into one report
    Merge(MergeArgs),
    /// Run a sharded job on a Slurm cluster, resubmit lost shards, and merge the results
    Cluster(Box<ClusterArgs>),
    /// Write an --expect file from an earlier run's failures, with the reasons left to fill in
    Expectations {
        /// The run's JSON report or evidence directory
        #[arg(value_name = "RUN")]
        from: PathBuf,
        /// The file to write
        #[arg(value_name = "FILE", default_value = "expectations.toml")]
        to: PathBuf,
        #[command(flatten)]
        reports: ReportArgs,
    },
    /// Show the differences between two runs, and exit with 1 if something has started to fail
    Compare {
        /// The earlier run's JSON report or evidence directory
        before: PathBuf,
        /// The later run's JSON report or evidence directory
        after: PathBuf,
        #[command(flatten)]
        reports: ReportArgs,
    },
    /// Rebuild the state that caused a finding, and check it again
    Replay {
        #[command(flatten)]
        args: Box<ReplayArgs>,
        #[command(flatten)]
        guest: GuestArgs,
    },
    /// Show an earlier run's report from its evidence, and exit with that run's status
    Report {
        /// The run's evidence directory
        #[arg(value_name = "EVIDENCE_DIR", required_unless_present = "claims")]
        evidence: Option<PathBuf>,
        /// Instead, verify each performance claim in this file against the benchmark evidence that
        /// it names
        #[arg(long, value_name = "FILE", conflicts_with = "evidence")]
        claims: Option<PathBuf>,
        /// Write an audit's findings as SARIF 2.1.0
        #[arg(long, value_name = "FILE", conflicts_with = "claims")]
        sarif: Option<PathBuf>,
        #[command(flatten)]
        reports: ReportArgs,
        #[command(flatten)]
        exports: ExportArgs,
    },
    /// Verify that an evidence directory is unmodified: exit with 0 if it is, and 1 if not
    Verify {
        /// The run's evidence directory
        #[arg(value_name = "EVIDENCE_DIR")]
        evidence: PathBuf,
        /// The current directory of a benchmark's family file, to warn if its sources have changed
        /// [default: its original directory]
        #[arg(long, value_name = "DIR")]
        sources: Option<PathBuf>,
        #[command(flatten)]
        reports: ReportArgs,
    },
    /// Show which commands can run on this machine, and how to install what is missing
    Doctor {
        #[command(flatten)]
        scratch: ScratchArg,
        #[command(flatten)]
        reports: ReportArgs,
    },
    /// Write a brownout.toml and a starter crash test for the project in this directory
    Init {
        /// The starter's language [default: detected from the project's files]
        #[arg(long, ignore_case = true, value_parser = one_of(&ProjectLanguage::ALL, ProjectLanguage::name))]
        language: Option<ProjectLanguage>,
    },
    /// Find a real bug in a small built-in program, then verify its fix
    Demo {
        #[command(flatten)]
        seed_and_jobs: SeedAndJobsArgs,
        #[command(flatten)]
        reports: ReportArgs,
    },
    /// Print a shell completion script
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    #[command(flatten)]
    Internal(InternalCommand),
}

// The hidden commands, which packaging or brownout itself runs.
#[derive(Debug, Subcommand)]
pub(crate) enum InternalCommand {
    #[command(name = "__manual", hide = true)]
    Manual { dir: PathBuf },
    #[command(name = brownout_audit::CONTROL_COMMAND, hide = true)]
    AuditControl,
    #[command(name = brownout_posix::WORKER, hide = true)]
    PosixWorker,
    #[command(name = brownout_soak::ENGINE_COMMAND, hide = true)]
    SoakEngine,
    #[command(name = brownout_fs::ENGINE_COMMAND, hide = true)]
    FsEngine,
    #[command(name = brownout_fs::BOOT_INIT_COMMAND, hide = true)]
    BootInit { config: String },
    #[command(name = brownout_vm::INIT_COMMAND, hide = true)]
    GuestInit { arguments: Vec<String> },
    #[command(name = brownout_fs::THAW_GUARD_COMMAND, hide = true)]
    ThawGuard { dir: PathBuf },
    #[command(name = brownout_block::RECORDER_COMMAND, hide = true)]
    BlockRecorder { arguments: Vec<String> },
    #[command(name = brownout_bench::HARNESS_SUBCOMMAND, hide = true)]
    StorageHarness { part: String },
    #[command(name = DEMO_ROLE, hide = true)]
    DemoRole {
        #[arg(value_parser = one_of(&DemoStep::ALL, DemoStep::name))]
        role: DemoStep,
    },
}

/// A clap parser that accepts the `name` of any value in `all`, in any letter case.
fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|&value| name(value)))
        .try_map(move |given| brownout_report::parse_choice(all, name, &given))
}
