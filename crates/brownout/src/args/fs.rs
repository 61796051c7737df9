//! The command-line options of `brownout fs`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::ensure;
use brownout_block::{DEFAULT_LATENCY, DiskFaults, FsSpec};
use brownout_crash::PersistenceModel;
use brownout_fs::{
    BudgetOptions, Error, FixturesTask, FsCrashOptions, FsFuzzOptions, FsMatrixOptions, FsOptions,
    FsPlan, FsTask, FsWorkload, MatrixCell, RoundtripPeer, TreeFileSource, WorkAssignment,
    WriteLogReplayTask,
};
use brownout_report::{RunOptions, parse_nonzero_time, parse_size, parse_time, read_text};
use clap::{Args, Subcommand, value_parser};

use super::GuestArgs;
use super::common::{EvidenceArgs, ScratchArg, SeedAndJobsArgs, cores, parse_percent};
use super::sharding::ShardArgs;

/// Mounting and unmounting mostly wait, so this many volumes share each core.
const VOLUMES_PER_CORE: NonZeroUsize = NonZeroUsize::new(4).unwrap();
const MAX_VOLUMES: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const MAX_LATENCY: Duration = Duration::from_secs(1);

#[derive(Debug, Subcommand)]
pub(crate) enum FsCommand {
    /// Simulate power cuts during generated workloads, or in a dm-log-writes log
    Crash {
        #[command(flatten)]
        workloads: FsWorkloadArgs,
        /// Maximum consecutive power cuts: with 2, the power also fails during some recoveries
        #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=4))]
        depth: u32,
        /// Tear writes into pieces of this size, smaller than the description's atomic unit. Needs
        /// --kernel
        #[arg(long, value_name = "SIZE", value_parser = parse_atomic_unit)]
        atomic_unit: Option<u64>,
        /// Simulate a disk that ignores flushes. Needs --kernel
        #[arg(long, conflicts_with = "log")]
        drop_flushes: bool,
        #[command(flatten)]
        log: WriteLogArgs,
        #[command(flatten)]
        sharing: ShardArgs,
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Make the disk fail its writes, and check that syncs report it and synced data survives
    Errors {
        #[command(flatten)]
        workloads: FsWorkloadArgs,
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Fill a volume as root and as a user, and test freezing a volume
    Full {
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Verify stored images against their manifests, or create and verify a new image
    Fixtures {
        #[command(flatten)]
        common: FsCommonArgs,
        /// The manifests to verify
        #[arg(value_name = "MANIFEST", conflicts_with_all = ["write", "from"], help_heading = "Fixtures")]
        manifests: Vec<PathBuf>,
        /// The directory that holds the images [default: each manifest's directory]
        #[arg(long, value_name = "DIR", requires = "manifests", help_heading = "Fixtures")]
        image_dir: Option<PathBuf>,
        /// Save the new fixture as STEM.img and STEM.manifest
        #[arg(
            long = "save",
            value_name = "STEM",
            conflicts_with = "repeat",
            help_heading = "Fixtures"
        )]
        write: Option<PathBuf>,
        /// Create the fixture from this directory instead of generated files
        #[arg(long, value_name = "DIR", help_heading = "Fixtures")]
        from: Option<PathBuf>,
    },
    /// Check that two implementations read each other's files, and test subvolumes, snapshots and
    /// multiple devices
    Roundtrip {
        /// The second implementation [default: the description's peer]
        #[arg(long, value_name = "FILESYSTEM", conflicts_with = "peer_read")]
        peer: Option<String>,
        /// A command that prints the MD5 of each file in the image $BROWNOUT_IMAGE, as md5sum does
        #[arg(long, value_name = "CMD")]
        peer_read: Option<String>,
        /// A command that adds files to the image $BROWNOUT_IMAGE, and prints their MD5s as md5sum
        /// does
        #[arg(long, value_name = "CMD", requires = "peer_read")]
        peer_write: Option<String>,
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Create, rewrite, count and delete a very large number of files, or copy in a real tree
    Tree {
        /// The number of files to create
        #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=100_000_000))]
        files: u64,
        /// Copy this directory instead, and compare cold-cache read times with squashfs and erofs
        #[arg(long, value_name = "DIR", conflicts_with = "files")]
        from: Option<PathBuf>,
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Run your own test program on a new volume, which must then unmount and pass its checker
    Run {
        #[command(flatten)]
        common: FsCommonArgs,
        /// The program and its arguments. It starts in the volume's root, which is $BROWNOUT_DIR
        #[arg(last = true, required = true, value_name = "PROGRAM", help_heading = "Arguments")]
        words: Vec<String>,
    },
    /// Mount and read corrupted images, looking for crashes, hangs and kernel bug reports
    Fuzz {
        /// The number of images to test
        #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u64).range(1..=10_000_000))]
        images: u64,
        /// Test only the image with this index
        #[arg(long, value_name = "N", conflicts_with_all = ["images", "shard", "resume"], value_parser = value_parser!(u64).range(..10_000_000))]
        index: Option<u64>,
        /// Also write to each image
        #[arg(long)]
        write: bool,
        /// Run the description's checker on the images instead of mounting them
        #[arg(long, conflicts_with = "write")]
        checker: bool,
        /// Corrupt copies of this image instead of a generated image. The original is only read
        #[arg(long, value_name = "IMAGE", conflicts_with = "size")]
        from: Option<PathBuf>,
        #[command(flatten)]
        sharing: ShardArgs,
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Test recovery from a killed writer, a kernel panic, a power cut and a torn header. Needs
    /// --kernel
    Matrix {
        /// Run only these kinds of interruption
        #[arg(long, value_name = "CELL,..", value_delimiter = ',', ignore_case = true, value_parser = super::one_of(&MatrixCell::ALL, MatrixCell::name))]
        cells: Vec<MatrixCell>,
        /// A second implementation that must also recover each image, or `none` [default: the
        /// description's peer]
        #[arg(long, value_name = "FILESYSTEM")]
        peer: Option<String>,
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Boot a guest with the volume as its root filesystem. Needs --kernel
    Boot {
        #[command(flatten)]
        common: FsCommonArgs,
    },
    /// Print a filesystem's description, as a starting point for your own
    Describe {
        /// A built-in filesystem, or a description file to validate
        filesystem: String,
        /// Print the filesystem's known Linux defects instead, as a file for --expect
        #[arg(long)]
        known_defects: bool,
    },
}

#[derive(Debug, Args)]
pub(crate) struct FsWorkloadArgs {
    /// Maximum number of crash states to check [default: 2000 for crash, 200 for errors, and no
    /// limit with --length or --max-time]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=u64::from(u32::MAX)))]
    max_states: Option<u64>,
    /// Stop this long after the controls (self-tests) have passed, including time spent shrinking
    #[arg(long, value_name = "TIME", value_parser = parse_nonzero_time)]
    max_time: Option<Duration>,
    /// The percentage of the coverage floor (the essential states) that must be tested for a pass
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = parse_percent)]
    min_coverage: u8,
    /// After the coverage floor, run every sequence of up to N operations and no other workload
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=3))]
    length: Option<u32>,
    /// Run only the workload in this file, which has one operation per line
    #[arg(long, value_name = "FILE", conflicts_with = "length")]
    workload: Option<PathBuf>,
    /// The persistence model, which defines what each sync guarantees [default: the description's
    /// model]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&PersistenceModel::ALL, PersistenceModel::name))]
    model: Option<PersistenceModel>,
    /// The simulated duration of each disk write [default: 500us]
    #[arg(long, value_name = "TIME", value_parser = parse_latency)]
    latency: Option<Duration>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "A recorded log")]
pub(crate) struct WriteLogArgs {
    /// Simulate power cuts in this write log, from dm-log-writes or QEMU's blklogwrites
    #[arg(long, value_name = "FILE", conflicts_with_all = ["length", "workload", "model", "latency", "depth"])]
    log: Option<PathBuf>,
    /// The image of the device at the start of the log. It is only read
    #[arg(long, value_name = "FILE", requires = "log")]
    image: Option<PathBuf>,
    /// Cut the power only after this mark in the log, such as the mark that follows mkfs
    #[arg(long, value_name = "MARK", requires = "log")]
    after: Option<String>,
    /// A command that exits 0 if the mounted state is correct. $BROWNOUT_ENTRIES is the number of
    /// completed log entries, and $BROWNOUT_MARK is the last mark
    #[arg(long, value_name = "CMD", requires = "log")]
    check: Option<String>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The volume")]
pub(crate) struct FsCommonArgs {
    /// ext4, xfs, btrfs, fuse2fs, e2fsprogs, f2fs, vfat, exfat, squashfs, erofs, hammer2, or a TOML description
    #[arg(help_heading = "Arguments")]
    filesystem: String,
    /// Mount options to add to the description's
    #[arg(long, value_name = "OPTION,..", default_value = "", hide_default_value = true)]
    mount_options: String,
    /// The size of a volume, such as 2G [default: what the test needs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    effort: SeedAndJobsArgs,
    /// Treat a command or a filesystem call as hung after this long [default: 10s for fuzz, 30s for
    /// matrix and boot, otherwise 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_nonzero_time)]
    timeout: Option<Duration>,
    #[command(flatten)]
    scratch: ScratchArg,
    /// Run N times with consecutive seeds, and report the failure rate [default: 2 for matrix,
    /// otherwise 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    repeat: Option<u32>,
    #[command(flatten)]
    keeping: EvidenceArgs,
}

fn parse_latency(text: &str) -> Result<Duration, String> {
    let latency = parse_time(text)?;
    ensure!(latency <= MAX_LATENCY, "the latency must be at most 1s, such as 500us or 2ms");
    Ok(latency)
}

fn parse_atomic_unit(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text)?;
    ensure!(
        bytes.is_power_of_two() && bytes >= 512,
        "expected a power of two that is at least 512"
    );
    Ok(bytes)
}

/// The second implementation for `fs matrix`: the `named` filesystem, or else the peer in the
/// description of `filesystem`.
fn matrix_peer(named: Option<String>, filesystem: &str) -> Result<Option<FsSpec>, Error> {
    let description = FsSpec::find(filesystem)?.description()?;
    let name = named.or(description.matrix_peer).or(description.peer);
    let name = name.filter(|name| !name.eq_ignore_ascii_case("none"));
    Ok(name.as_deref().map(FsSpec::find).transpose()?)
}

impl FsWorkloadArgs {
    fn limits(&self) -> BudgetOptions {
        BudgetOptions { max_time: self.max_time, min_coverage: self.min_coverage }
    }

    fn into_task(self, depth: u32) -> Result<FsCrashOptions, Error> {
        let limits = self.limits();
        let Self { max_states, length, workload, model, latency, .. } = self;
        let workload = workload.map(|path| FsWorkload::try_from(read_text(&path)?)).transpose()?;
        let model = model.map(|model| model.name().to_owned());
        let latency = latency.unwrap_or(DEFAULT_LATENCY);
        Ok(FsCrashOptions { max_states, length, workload, model, depth, latency, limits })
    }
}

impl FsCommand {
    /// The text that `fs describe` prints, or `None` for any other subcommand.
    pub(crate) fn describe_text(&self) -> Option<Result<String, brownout_block::Error>> {
        let Self::Describe { filesystem, known_defects } = self else { return None };
        Some(FsSpec::find(filesystem).and_then(|found| {
            if !known_defects {
                return Ok(found.text);
            }
            let text = found.description()?.known_defects().map(str::to_owned);
            text.ok_or(brownout_block::Error::NoKnownDefects(found.given))
        }))
    }

    /// Converts the arguments into options. The inner error is reported through the run, so that it
    /// also appears in the JSON report.
    pub(crate) fn into_options(mut self) -> Result<(RunOptions, Result<FsOptions, Error>), Error> {
        let sharding = match &mut self {
            Self::Crash { sharing, .. } | Self::Fuzz { sharing, .. } => std::mem::take(sharing),
            _ => ShardArgs::default(),
        };
        if sharding.is_shard()
            && matches!(&self, Self::Crash { workloads, .. } if workloads.max_time.is_some())
        {
            return Err(Error::MaxTimeWithShard);
        }
        let hardware = match self {
            Self::Crash { atomic_unit, drop_flushes, .. } => {
                DiskFaults { atomic_unit, drops_flushes: drop_flushes }
            }
            _ => DiskFaults::default(),
        };
        let is_fuzz = matches!(self, Self::Fuzz { .. });
        let mostly_waits = matches!(self, Self::Crash { .. } | Self::Errors { .. });
        let (seconds, repeat) = match self {
            Self::Fuzz { .. } => (10, 1),
            Self::Matrix { .. } => (30, 2),
            Self::Boot { .. } => (30, 1),
            _ => (300, 1),
        };
        let (name, task, common) = match self {
            Self::Crash {
                workloads,
                log: WriteLogArgs { log: Some(log), image, after, check },
                common,
                ..
            } => {
                let (max_states, limits) = (workloads.max_states, workloads.limits());
                let task = WriteLogReplayTask { log, image, after, check, max_states, limits };
                ("crash", Ok(FsTask::Log(task)), common)
            }
            Self::Crash { workloads, depth, common, .. } => {
                ("crash", workloads.into_task(depth).map(FsTask::Crash), common)
            }
            Self::Errors { workloads, common } => {
                ("errors", workloads.into_task(1).map(FsTask::Errors), common)
            }
            Self::Full { common } => ("full", Ok(FsTask::Full), common),
            Self::Fixtures { common, manifests, image_dir, write, from } => {
                let task = FixturesTask { manifests, image_dir, save: write, from };
                ("fixtures", Ok(FsTask::Fixtures(task)), common)
            }
            Self::Roundtrip { peer, peer_read, peer_write, common } => {
                let peer =
                    match peer {
                        Some(name) => FsSpec::find(&name).map(|found| {
                            let limit = common.timeout.unwrap_or(found.limit);
                            Some(RoundtripPeer::Described(FsSpec { limit, ..found }))
                        }),
                        None => Ok(peer_read
                            .map(|read| RoundtripPeer::Commands { read, write: peer_write })),
                    };
                ("roundtrip", peer.map(FsTask::Roundtrip).map_err(Error::from), common)
            }
            Self::Tree { files, from, common } => {
                let source = from.map_or(TreeFileSource::Generate(files), TreeFileSource::Copy);
                ("tree", Ok(FsTask::Tree(source)), common)
            }
            Self::Run { common, words } => ("run", Ok(FsTask::Run(words)), common),
            Self::Fuzz { images, index, write, checker, from, common, .. } => {
                let task =
                    FsFuzzOptions { images, index, writes: write, checker, from, changes: None };
                ("fuzz", Ok(FsTask::Fuzz(task)), common)
            }
            Self::Matrix { cells, peer, common } => {
                let peer = matrix_peer(peer, &common.filesystem);
                ("matrix", peer.map(|peer| FsTask::Matrix(FsMatrixOptions { cells, peer })), common)
            }
            Self::Boot { common } => ("boot", Ok(FsTask::Boot), common),
            Self::Describe { .. } => {
                return Err(Error::NothingToTest("`fs describe` does not run a test".to_owned()));
            }
        };
        let is_one_workload = matches!(&task, Ok(FsTask::Crash(task)) if task.workload.is_some());
        if sharding.is_shard_or_resume() && (is_one_workload || common.repeat.is_some()) {
            return Err(Error::NotShardable);
        }
        let guest = common.guest.into_options();
        let cpus = guest.as_ref().and_then(|guest| NonZeroUsize::new(guest.cpus.into()));
        let default_jobs = match cpus {
            Some(cpus) if is_fuzz => {
                NonZeroUsize::new(cores().get() / cpus).unwrap_or(NonZeroUsize::MIN)
            }
            Some(cpus) => cpus,
            None if mostly_waits => cores().saturating_mul(VOLUMES_PER_CORE).min(MAX_VOLUMES),
            None => cores(),
        };
        let seed = sharding.default_seed(&common.keeping, None)?;
        let (seed, jobs) = common.effort.resolve(seed, default_jobs)?;
        let options = task.and_then(|task| {
            let filesystem = FsSpec {
                options: common.mount_options,
                size: common.size,
                limit: common.timeout.unwrap_or(Duration::from_secs(seconds)),
                hardware,
                ..FsSpec::find(&common.filesystem)?
            };
            let assignment = WorkAssignment::default();
            let plan =
                FsPlan { filesystem, task, seed: seed.0, jobs: jobs.get(), guest, assignment };
            let repeat = common.repeat.unwrap_or(repeat);
            Ok(FsOptions { plan, repeat, scratch: common.scratch.scratch })
        });
        let mut run =
            sharding.apply(common.keeping.into_options(&format!("fs {name}"), Some(seed)));
        run.carried_over_prefixes.push(brownout_fs::FUZZ_ID_PREFIX);
        Ok((run, options))
    }
}
