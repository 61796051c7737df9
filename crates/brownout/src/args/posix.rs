//! The command-line options of `posix` and `pjdfstest`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_block::FsSpec;
use brownout_posix::{
    FsLocation, IdSelection, KnownFailureSkipMode, MountCommands, PjdfstestOptions,
    PjdfstestResultSource, PosixOptions, RandomMix,
};
use brownout_report::{RunOptions, parse_nonzero_time};
use brownout_vm::{GuestCommand, GuestNeeds};
use clap::Args;

use super::GuestArgs;
use super::common::{EvidenceArgs, FilterArgs, JobsArg, SeedAndJobsArgs, cores};
use super::sharding::ShardArgs;
use crate::AnyError;

const POSIX_HELP: &str = "\
The cases run in a new directory under DIR, and change nothing else. Cases that need root are
skipped for other users.

Examples:
  brownout posix /mnt/myfs
  brownout posix /mnt/myfs --random 100000
  brownout posix --on xfs --kernel linux-image.deb
  brownout posix mnt --mount './myfs --foreground disk.img \"$BROWNOUT_DIR\"'";

/// The default number of pjdfstest jobs per core. The test files sleep for much of their time.
const JOBS_PER_CORE: NonZeroUsize = NonZeroUsize::MIN.saturating_add(3);

#[derive(Debug, Args)]
#[command(next_help_heading = "The filesystem")]
struct FsLocationArgs {
    /// Command that mounts the filesystem at $BROWNOUT_DIR (DIR). It may stay in the foreground.
    /// The mount is private to this run
    #[arg(long, value_name = "CMD")]
    mount: Option<OsString>,
    /// Command that unmounts the filesystem [default: umount]
    #[arg(long, value_name = "CMD", requires = "mount")]
    unmount: Option<OsString>,
    /// Time limit for mounting, and for unmounting
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_nonzero_time)]
    mount_timeout: Duration,
    /// Work under this subdirectory of DIR, which is created if it is missing
    #[arg(long, value_name = "SUBDIR")]
    sandbox: Option<PathBuf>,
    /// Keep the logs and the files of failed tests
    #[arg(long)]
    keep: bool,
}

impl FsLocationArgs {
    fn into_location(self, dir: PathBuf) -> FsLocation {
        let Self { mount, unmount, mount_timeout: timeout, sandbox, keep } = self;
        let mount = mount.map(|mount| MountCommands { mount, unmount, timeout });
        FsLocation { dir, sandbox, mount, keep }
    }
}

fn selection(selecting: &FilterArgs) -> IdSelection {
    IdSelection { include: selecting.include(), exclude: selecting.exclude() }
}

#[derive(Debug, Args)]
#[command(after_help = POSIX_HELP)]
pub(crate) struct PosixArgs {
    /// A directory on the filesystem to test, or the mount point for --mount
    #[arg(required_unless_present_any = ["list", "on"])]
    dir: Option<PathBuf>,
    /// Create and test a new volume of this filesystem: a built-in name or a description file.
    /// Needs root or --kernel
    #[arg(long, value_name = "FILESYSTEM", conflicts_with_all = ["dir", "mount", "keep"])]
    on: Option<String>,
    /// Run N random operations instead of the cases, and shrink each failure
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    random: Option<u64>,
    /// The kinds of random operation to run
    #[arg(long, default_value = "all", requires = "random", ignore_case = true, value_parser = super::one_of(&RandomMix::ALL, RandomMix::name))]
    mix: RandomMix,
    /// A TOML file that declares features as promised or absent
    #[arg(long, value_name = "FILE")]
    capabilities: Option<PathBuf>,
    /// A directory on a known-good filesystem, where each failure is replayed [default: /dev/shm or
    /// $TMPDIR]
    #[arg(long, value_name = "DIR")]
    reference: Option<PathBuf>,
    /// Time after which a call is considered hung
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse_nonzero_time)]
    timeout: Duration,
    /// Print each case's id and rule, without running any
    #[arg(long, conflicts_with_all = ["random", "shard", "resume", "evidence", "json", "junit", "html"])]
    list: bool,
    #[command(flatten, next_help_heading = "Selecting")]
    selection: FilterArgs,
    #[command(flatten)]
    location: FsLocationArgs,
    #[command(flatten)]
    effort: SeedAndJobsArgs,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    sharing: ShardArgs,
    #[command(flatten)]
    keeping: EvidenceArgs,
}

/// The options of a `posix` run, and the filesystem to create a volume of if `--on` is given.
pub(crate) type PosixOptionsAndFs = (PosixOptions, Option<FsSpec>);

impl PosixArgs {
    /// The cases to list, if `--list` is given.
    pub(crate) fn list_selection(&self) -> Option<IdSelection> {
        self.list.then(|| selection(&self.selection))
    }

    pub(crate) fn into_options(
        self,
    ) -> Result<(RunOptions, Option<GuestCommand>, PosixOptionsAndFs), AnyError> {
        let seed = self.sharing.default_seed(&self.keeping, None)?;
        let (seed, jobs) = self.effort.resolve(seed, cores())?;
        let on = self.on.as_deref().map(FsSpec::find).transpose()?;
        let commands = self.location.mount.iter().chain(&self.location.unmount);
        let mut needs = GuestNeeds {
            commands: commands.map(|command| command.to_string_lossy().into_owned()).collect(),
            files: self.capabilities.iter().cloned().collect(),
            helper_modules: vec!["loop", "fuse"],
            ..GuestNeeds::default()
        };
        // The `exec/*` cases copy this program to the filesystem under test.
        needs.commands.push("/bin/true".to_owned());
        if let Some(filesystem) = &on {
            needs.add_filesystem(filesystem)?;
        }
        // Without `--on` or `--mount`, a guest would test its own scratch space.
        let has_no_mount = on.is_none() && self.location.mount.is_none();
        if let Some(dir) = &self.dir {
            needs.commands.push(brownout_report::command_line([&*dir.to_string_lossy(), "umount"]));
        }
        let timeout = self.timeout.max(self.location.mount_timeout);
        let guest_command = self.guest.into_guest_command(needs, Vec::new(), timeout);
        if has_no_mount && guest_command.is_some() {
            return Err(
                "--kernel needs --on or --mount, because the guest cannot see this machine's mounts"
                    .into(),
            );
        }
        let options = PosixOptions {
            location: self.location.into_location(self.dir.unwrap_or_default()),
            on: self.on,
            selection: selection(&self.selection),
            random: self.random.map(|operations| (operations, self.mix)),
            capabilities: self.capabilities,
            reference: self.reference,
            timeout: self.timeout,
            jobs,
            seed,
        };
        let run = self.sharing.apply(self.keeping.into_options("posix", Some(seed)));
        Ok((run, guest_command, (options, on)))
    }
}

#[derive(Debug, Args)]
#[command(
    after_help = "Example:\n  sudo brownout pjdfstest /mnt/myfs --pjdfstest ~/pjdfstest --expected-fail expected_fail.txt"
)]
pub(crate) struct PjdfstestArgs {
    /// A directory on the filesystem to test, or the mount point for --mount
    #[arg(required_unless_present_any = ["self_test", "prove_log"])]
    dir: Option<PathBuf>,
    /// A built checkout of pjdfstest [default: $SKILLFS_PJDFSTEST_DIR]
    #[arg(long, value_name = "CHECKOUT")]
    pjdfstest: Option<PathBuf>,
    /// Classify the results in this saved log of prove, instead of running the tests
    #[arg(long, value_name = "FILE", conflicts_with_all = ["dir", "self_test", "mount", "rerun_failures_verbose", "shard", "resume"])]
    prove_log: Option<PathBuf>,
    /// Skip the test files that a manifest lists (smoke), or run every file (full)
    #[arg(long, default_value = "smoke", ignore_case = true, value_parser = super::one_of(&KnownFailureSkipMode::ALL, KnownFailureSkipMode::name))]
    profile: KnownFailureSkipMode,
    /// A manifest of test files that test features which the filesystem does not support
    #[arg(long, value_name = "FILE")]
    expected_fail: Option<PathBuf>,
    /// A manifest of test files whose setup needs an unsupported feature
    #[arg(long, value_name = "FILE")]
    blocked_manifest: Option<PathBuf>,
    /// A manifest of test files that need the filesystem to know the calling user
    #[arg(long, value_name = "FILE")]
    caller_identity_manifest: Option<PathBuf>,
    /// Rerun unexpected failures one at a time, and save their output as rerun-verbose.log in the
    /// evidence
    #[arg(long)]
    rerun_failures_verbose: bool,
    /// Also write the summary to this file
    #[arg(long = "summary", visible_alias = "report", value_name = "FILE")]
    report: Option<PathBuf>,
    /// Test the log parser and the manifests on built-in input. Needs neither root nor a checkout
    #[arg(long, conflicts_with_all = ["shard", "resume"])]
    self_test: bool,
    /// Time after which a test file is considered hung
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_nonzero_time)]
    timeout: Duration,
    #[command(flatten)]
    jobs: JobsArg,
    #[command(flatten, next_help_heading = "Selecting")]
    selection: FilterArgs,
    #[command(flatten)]
    location: FsLocationArgs,
    #[command(flatten)]
    sharing: ShardArgs,
    #[command(flatten)]
    keeping: EvidenceArgs,
}

impl PjdfstestArgs {
    pub(crate) fn into_options(mut self) -> (RunOptions, PjdfstestOptions) {
        let env_var = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        self.location.keep |= env_var("SKILLFS_POSIX_KEEP").is_some_and(|value| value == "1");
        let source = match (self.dir, self.prove_log) {
            (_, Some(log)) => PjdfstestResultSource::ProveLog(log),
            (Some(dir), None) if !self.self_test => PjdfstestResultSource::Run(
                self.location.into_location(dir),
                self.pjdfstest.or(env_var("SKILLFS_PJDFSTEST_DIR").map(PathBuf::from)),
            ),
            _ => PjdfstestResultSource::SelfTest,
        };
        let options = PjdfstestOptions {
            source,
            selection: selection(&self.selection),
            profile: self.profile,
            manifests: [self.expected_fail, self.blocked_manifest, self.caller_identity_manifest],
            rerun_failures: self.rerun_failures_verbose,
            summary_file: self.report,
            timeout: self.timeout,
            jobs: self.jobs.or(cores().saturating_mul(JOBS_PER_CORE)),
        };
        (self.sharing.apply(self.keeping.into_options("pjdfstest", None)), options)
    }
}
