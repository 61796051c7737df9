//! The command line. These spellings are a promise to scripts.

mod bench;
mod common;
mod crash;
mod fs;
mod gate;
mod guest;
mod posix;
mod sharing;
mod soak;

use std::path::PathBuf;

use brownout_crash::DemoRole;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, Subcommand};

pub(crate) use self::bench::BenchTask;
use self::bench::{BenchArgs, Tables};
use self::common::{Effort, Reports, Scratch};
use self::crash::{CrashArgs, ReplayArgs, RunArgs};
use self::fs::FsCommand;
use self::gate::{GateArgs, LintArgs};
pub(crate) use self::guest::GuestArgs;
use self::posix::{PjdfstestArgs, PosixArgs};
pub(crate) use self::sharing::Merging;
use self::sharing::{ClusterArgs, MergeArgs};
use self::soak::SoakArgs;

pub(crate) const DEMO_ROLE: &str = "__demo";

/// Tries to break storage software, and shows its evidence.
#[derive(Debug, Parser)]
#[command(
    version,
    max_term_width = 110,
    after_help = "Exit status: 0 pass or warn, 1 fail, 2 could not run.\nStart with `brownout demo`."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Show what a power cut or an I/O error does to a program
    Crash(Box<CrashArgs>),
    /// Run the crash scenarios of a project file
    Run(RunArgs),
    /// Test whether a mounted filesystem behaves as POSIX and Linux say
    Posix(Box<PosixArgs>),
    /// Run pjdfstest on a filesystem, and sort its failures by manifests
    Pjdfstest(Box<PjdfstestArgs>),
    /// Prove a block device, an NBD server or an iSCSI target right under load. It destroys data
    Soak(Box<SoakArgs>),
    /// Test a filesystem against power cuts, disk errors, a full volume and damage. It needs root, or --kernel
    Fs {
        #[command(subcommand)]
        command: Box<FsCommand>,
    },
    /// Say whether a candidate is really faster or slower, with evidence that a stranger can check
    Bench(Box<BenchArgs>),
    /// Run a repository's checks, each with a control that proves it able to fail
    Gate(GateArgs),
    /// Find Rust code that takes a failed observation of a file for a fact
    Lint(LintArgs),
    /// Make one report of the shards of a job, as if it had been one run
    Merge(MergeArgs),
    /// Run a job's shards on a Slurm cluster, submit again any that is lost, and merge them
    Cluster(Box<ClusterArgs>),
    /// Write a file for --expect from an earlier run, with the reasons left to fill in
    Expectations {
        /// The run's JSON report or evidence directory
        #[arg(value_name = "RUN")]
        from: PathBuf,
        /// The new file
        #[arg(value_name = "FILE", default_value = "expectations.toml")]
        to: PathBuf,
        #[command(flatten)]
        reports: Reports,
    },
    /// Say what differs between two runs: 1 if something has begun to fail
    Compare {
        /// The earlier run's JSON report or evidence directory
        before: PathBuf,
        /// The later run's
        after: PathBuf,
        #[command(flatten)]
        reports: Reports,
    },
    /// Build a finding's state again, and check it
    Replay {
        #[command(flatten)]
        args: Box<ReplayArgs>,
        #[command(flatten)]
        guest: GuestArgs,
    },
    /// Show an earlier run again from its evidence, and exit as it did
    Report {
        /// The run's evidence directory
        #[arg(value_name = "EVIDENCE_DIR", required_unless_present = "claims")]
        evidence: Option<PathBuf>,
        /// Instead, hold each sentence of this file against the benchmark evidence that it names
        #[arg(long, value_name = "FILE", conflicts_with = "evidence")]
        claims: Option<PathBuf>,
        #[command(flatten)]
        reports: Reports,
        #[command(flatten)]
        tables: Tables,
    },
    /// Say whether evidence is as its run left it: 0 if it is, 1 if it was changed
    Verify {
        /// The run's evidence directory
        #[arg(value_name = "EVIDENCE_DIR")]
        evidence: PathBuf,
        /// Where a benchmark's family is now, to warn if its sources have changed [default: where it was]
        #[arg(long, value_name = "DIR")]
        sources: Option<PathBuf>,
        #[command(flatten)]
        reports: Reports,
    },
    /// Say what this machine can run, and how to supply what it lacks
    Doctor {
        #[command(flatten)]
        scratch: Scratch,
        #[command(flatten)]
        reports: Reports,
    },
    /// Find a real bug in a small built-in program, then pass its fix
    Demo {
        #[command(flatten)]
        effort: Effort,
        #[command(flatten)]
        reports: Reports,
    },
    /// Print the script that has a shell complete brownout's arguments
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(name = "__manual", hide = true)]
    Manual { dir: PathBuf },
    #[command(name = brownout_posix::WORKER, hide = true)]
    PosixWorker,
    #[command(name = brownout_soak::ENGINE, hide = true)]
    SoakEngine,
    #[command(name = brownout_fs::ENGINE, hide = true)]
    FsEngine,
    #[command(name = brownout_fs::AGENT, hide = true)]
    Agent,
    #[command(name = brownout_fs::WRITER, hide = true)]
    Writer { dir: PathBuf, key: u64 },
    #[command(name = brownout_fs::ROOT, hide = true)]
    Root { brief: String },
    #[command(name = brownout_vm::INIT, hide = true)]
    Init { words: Vec<String> },
    #[command(name = brownout_fs::GUARDIAN, hide = true)]
    Guardian { dir: PathBuf },
    #[command(name = brownout_block::RECORDER, hide = true)]
    Recorder { arguments: Vec<String> },
    #[command(name = brownout_bench::STORAGE, hide = true)]
    Storage { part: String },
    #[command(name = DEMO_ROLE, hide = true)]
    DemoRole {
        #[arg(value_parser = one_of(&DemoRole::ALL, DemoRole::name))]
        role: DemoRole,
    },
}

/// Parses one of `all` by its name, in any letter case.
fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|&value| name(value)))
        .try_map(move |given| brownout_report::one_of(all, name, &given))
}
