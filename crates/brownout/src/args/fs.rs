//! The options of `fs`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_block::{Filesystem, Hardware, USUAL_LATENCY};
use brownout_crash::Model;
use brownout_fs::{
    Cell, CrashTask, Error, FixturesTask, FsOptions, FuzzTask, Limits, LogTask, MatrixTask, Peer,
    Plan, Share, Steps, Task, TreeTask,
};
use brownout_report::{RunOptions, parse_duration, parse_size, parse_time};
use clap::{Args, Subcommand, value_parser};

use super::GuestArgs;
use super::common::{Effort, Keeping, Scratch, cores};
use super::sharing::Sharing;

/// Mounting and unmounting mostly wait, so this many volumes share a core.
const VOLUMES_PER_CORE: NonZeroUsize = NonZeroUsize::new(4).unwrap();
const MOST_VOLUMES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

#[derive(Debug, Subcommand)]
pub(crate) enum FsCommand {
    /// Cut the power under generated workloads, or in a log of dm-log-writes
    Crash {
        #[command(flatten)]
        workloads: Workloads,
        /// How many power cuts in a row: with 2, some recoveries are cut too
        #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=4))]
        depth: u32,
        /// Tear writes inside the description's unit, as far as this. It needs --kernel
        #[arg(long, value_name = "SIZE", value_parser = unit)]
        atomic_unit: Option<u64>,
        /// Have the disk ignore flushes, to see what such hardware does. It needs --kernel
        #[arg(long, conflicts_with = "log")]
        drop_flushes: bool,
        #[command(flatten)]
        log: LogArgs,
        #[command(flatten)]
        sharing: Sharing,
        #[command(flatten)]
        common: Common,
    },
    /// Fail the disk's writes from some point on
    Errors {
        #[command(flatten)]
        workloads: Workloads,
        #[command(flatten)]
        common: Common,
    },
    /// Fill a volume as root and as a user, then freeze one
    Full {
        #[command(flatten)]
        common: Common,
    },
    /// Verify images against their manifests. With none, make one and verify it
    Fixtures {
        #[command(flatten)]
        common: Common,
        /// The manifests to verify
        #[arg(value_name = "MANIFEST", conflicts_with_all = ["write", "from"], help_heading = "Fixtures")]
        manifests: Vec<PathBuf>,
        /// Where their images are [default: beside them]
        #[arg(long, value_name = "DIR", requires = "manifests", help_heading = "Fixtures")]
        image_dir: Option<PathBuf>,
        /// Keep the new fixture as STEM.img and STEM.manifest
        #[arg(
            long = "save",
            value_name = "STEM",
            conflicts_with = "repeat",
            help_heading = "Fixtures"
        )]
        write: Option<PathBuf>,
        /// Make it of this tree, and not of generated files
        #[arg(long, value_name = "DIR", help_heading = "Fixtures")]
        from: Option<PathBuf>,
    },
    /// Have two implementations read each other's files, and test subvolumes, snapshots and devices
    Roundtrip {
        /// The other implementation [default: the description's]
        #[arg(long, value_name = "FILESYSTEM", conflicts_with = "peer_read")]
        peer: Option<String>,
        /// Print, as md5sum does, each file in the image $BROWNOUT_IMAGE
        #[arg(long, value_name = "CMD")]
        peer_read: Option<String>,
        /// Add files to that image, and print them likewise
        #[arg(long, value_name = "CMD", requires = "peer_read")]
        peer_write: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Make, churn, count and delete very many files, or copy in a real tree
    Tree {
        /// How many files
        #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=100_000_000))]
        files: u64,
        /// Copy this tree instead, and read it cold beside squashfs and erofs
        #[arg(long, value_name = "DIR", conflicts_with = "files")]
        from: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
    /// Run your own exerciser on a fresh volume, which must then unmount and satisfy its checker
    Run {
        #[command(flatten)]
        common: Common,
        /// The program and its arguments. It starts in the volume, which is $BROWNOUT_DIR
        #[arg(last = true, required = true, value_name = "PROGRAM", help_heading = "Arguments")]
        words: Vec<String>,
    },
    /// Mount and read damaged images. A crash, a hang or a kernel's report of a bug is a finding
    Fuzz {
        /// How many
        #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u64).range(1..=10_000_000))]
        images: u64,
        /// Try only the image of this number
        #[arg(long, value_name = "N", conflicts_with_all = ["images", "shard", "resume"], value_parser = value_parser!(u64).range(..10_000_000))]
        index: Option<u64>,
        /// Write to each as well
        #[arg(long)]
        write: bool,
        /// Give them to the description's checker, and mount none
        #[arg(long, conflicts_with = "write")]
        checker: bool,
        /// Damage copies of this image, and not of a generated one. It is only read
        #[arg(long, value_name = "IMAGE", conflicts_with = "size")]
        from: Option<PathBuf>,
        #[command(flatten)]
        sharing: Sharing,
        #[command(flatten)]
        common: Common,
    },
    /// Cut a writer off by a kill, a panic, a power cut and a torn header, and recover. It needs --kernel
    Matrix {
        /// Only these cells
        #[arg(long, value_name = "CELL,..", value_delimiter = ',', ignore_case = true, value_parser = super::one_of(&Cell::ALL, Cell::name))]
        cells: Vec<Cell>,
        /// A second implementation that must recover each image too, or `none` [default: the description's]
        #[arg(long, value_name = "FILESYSTEM")]
        peer: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Boot with a volume as the root filesystem. It needs --kernel
    Boot {
        #[command(flatten)]
        common: Common,
    },
    /// Print a filesystem's description, to start your own from
    Describe {
        /// A built-in name, or a file to check
        filesystem: String,
        /// Print the defects that Linux is known to have in it instead, as a file for --expect
        #[arg(long)]
        known_defects: bool,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Workloads {
    /// The most states to check [default: 2000 for crash and 200 for errors, or as many as --length or --max-time reach]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=u64::from(u32::MAX)))]
    max_states: Option<u64>,
    /// Stop this long after the controls have held, shrinking included
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_time: Option<Duration>,
    /// The share of the coverage floor that must be tried for a pass
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = percent)]
    min_coverage: u8,
    /// After the coverage floor, run every sequence of up to N operations and no other workload
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=3))]
    length: Option<u32>,
    /// Run only the operations in this file
    #[arg(long, value_name = "FILE", conflicts_with = "length")]
    workload: Option<PathBuf>,
    /// What syncs promise [default: as the description says]
    #[arg(long, ignore_case = true, value_parser = super::one_of(&Model::ALL, Model::name))]
    model: Option<Model>,
    /// How long each write takes [default: 500us]
    #[arg(long, value_name = "TIME", value_parser = latency)]
    latency: Option<Duration>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "A recorded log")]
pub(crate) struct LogArgs {
    /// Crash this log of dm-log-writes, or of QEMU's blklogwrites
    #[arg(long, value_name = "FILE", conflicts_with_all = ["length", "workload", "model", "latency", "depth"])]
    log: Option<PathBuf>,
    /// What the device held when the log began. It is only read
    #[arg(long, value_name = "FILE", requires = "log")]
    image: Option<PathBuf>,
    /// Crash only after this mark, such as the one that follows mkfs
    #[arg(long, value_name = "MARK", requires = "log")]
    after: Option<String>,
    /// Exit 0 if the mounted state is right, after $BROWNOUT_ENTRIES entries and the mark $BROWNOUT_MARK
    #[arg(long, value_name = "CMD", requires = "log")]
    check: Option<String>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The volume")]
pub(crate) struct Common {
    /// ext4, xfs, btrfs, fuse2fs, e2fsprogs, f2fs, vfat, exfat, squashfs, erofs, hammer2, or a TOML description
    #[arg(help_heading = "Arguments")]
    filesystem: String,
    /// Mount options, beside the description's
    #[arg(long, value_name = "OPTION,..", default_value = "", hide_default_value = true)]
    mount_options: String,
    /// The size of a volume, such as 2G [default: what the test needs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    effort: Effort,
    /// When a command or a call to the filesystem has hung [default: 10s for fuzz, 30s for matrix and boot, and 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    scratch: Scratch,
    /// Run N times, each with the next seed, and report the rate of failure [default: 1, and 2 for matrix]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    repeat: Option<u32>,
    #[command(flatten)]
    keeping: Keeping,
}

fn latency(text: &str) -> Result<Duration, String> {
    let latency = Some(parse_time(text)?).filter(|time| *time <= Duration::from_secs(1));
    latency.ok_or_else(|| "it must be no more than 1s. Write it as 500us or 2ms".to_owned())
}

fn percent(text: &str) -> Result<u8, String> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number
        .filter(|percent| *percent <= 100)
        .ok_or_else(|| "it is a whole number from 0 to 100".to_owned())
}

fn unit(text: &str) -> Result<u64, String> {
    let is_unit = |bytes: &u64| bytes.is_power_of_two() && *bytes >= 512;
    Some(parse_size(text)?)
        .filter(is_unit)
        .ok_or_else(|| "it is a power of two from 512".to_owned())
}

/// The second implementation of the matrix: the one that was `named`, or else that of the description of `filesystem`.
fn second(named: Option<String>, filesystem: &str) -> Result<Option<Filesystem>, Error> {
    let description = Filesystem::find(filesystem)?.describe()?;
    let name = named.or(description.matrix_peer).or(description.peer);
    Ok(name
        .filter(|name| !name.eq_ignore_ascii_case("none"))
        .map(|name| Filesystem::find(&name))
        .transpose()?)
}

impl Workloads {
    fn limits(&self) -> Limits {
        Limits { max_time: self.max_time, min_coverage: self.min_coverage }
    }

    fn into_task(self, depth: u32) -> Result<CrashTask, Error> {
        let limits = self.limits();
        let workload = self
            .workload
            .map(|path| Steps::try_from(brownout_report::read_text(&path)?))
            .transpose()?;
        let (model, latency) = (
            self.model.map(|model| model.name().to_owned()),
            self.latency.unwrap_or(USUAL_LATENCY),
        );
        Ok(CrashTask {
            max_states: self.max_states,
            length: self.length,
            workload,
            model,
            depth,
            latency,
            limits,
        })
    }
}

impl FsCommand {
    /// What `describe` prints, if this is that.
    pub(crate) fn described(&self) -> Option<Result<String, brownout_block::Error>> {
        let Self::Describe { filesystem, known_defects } = self else { return None };
        Some(Filesystem::find(filesystem).and_then(|found| {
            if !known_defects {
                return Ok(found.text);
            }
            let text = found.describe()?.known_defects().map(str::to_owned);
            text.ok_or(brownout_block::Error::NoKnownDefects(found.given))
        }))
    }

    /// The inner error is for the run to report, so that it is in the JSON too.
    pub(crate) fn into_options(mut self) -> Result<(RunOptions, Result<FsOptions, Error>), Error> {
        let sharing = match &mut self {
            Self::Crash { sharing, .. } | Self::Fuzz { sharing, .. } => std::mem::take(sharing),
            _ => Sharing::default(),
        };
        if sharing.is_shard()
            && matches!(&self, Self::Crash { workloads, .. } if workloads.max_time.is_some())
        {
            return Err(Error::TimedShard);
        }
        let hardware = match self {
            Self::Crash { atomic_unit, drop_flushes, .. } => {
                Hardware { atomic_unit, drops_flushes: drop_flushes }
            }
            _ => Hardware::default(),
        };
        let (name, task, common) = match self {
            Self::Crash {
                workloads,
                log: LogArgs { log: Some(log), image, after, check },
                common,
                ..
            } => (
                "crash",
                Ok(Task::Log(LogTask {
                    log,
                    image,
                    after,
                    check,
                    max_states: workloads.max_states,
                    limits: workloads.limits(),
                })),
                common,
            ),
            Self::Crash { workloads, depth, common, .. } => {
                ("crash", workloads.into_task(depth).map(Task::Crash), common)
            }
            Self::Errors { workloads, common } => {
                ("errors", workloads.into_task(1).map(Task::Errors), common)
            }
            Self::Full { common } => ("full", Ok(Task::Full), common),
            Self::Fixtures { common, manifests, image_dir, write, from } => (
                "fixtures",
                Ok(Task::Fixtures(FixturesTask { manifests, image_dir, write, from })),
                common,
            ),
            Self::Roundtrip { peer, peer_read, peer_write, common } => {
                let described = peer.map(|name| {
                    Filesystem::find(&name).map(|found| {
                        Peer::Described(Filesystem {
                            limit: common.timeout.unwrap_or(found.limit),
                            ..found
                        })
                    })
                });
                let peer = described
                    .or(peer_read.map(|read| Ok(Peer::Commands { read, write: peer_write })));
                ("roundtrip", peer.transpose().map(Task::Roundtrip).map_err(Error::from), common)
            }
            Self::Tree { files, from, common } => (
                "tree",
                Ok(Task::Tree(from.map_or(TreeTask::Generate(files), TreeTask::Copy))),
                common,
            ),
            Self::Run { common, words } => ("run", Ok(Task::Run(words)), common),
            Self::Fuzz { images, index, write, checker, from, common, .. } => (
                "fuzz",
                Ok(Task::Fuzz(FuzzTask {
                    images,
                    index,
                    writes: write,
                    checker,
                    from,
                    changes: None,
                })),
                common,
            ),
            Self::Matrix { cells, peer, common } => (
                "matrix",
                second(peer, &common.filesystem)
                    .map(|peer| Task::Matrix(MatrixTask { cells, peer })),
                common,
            ),
            Self::Boot { common } => ("boot", Ok(Task::Boot), common),
            Self::Describe { .. } => return Err(Error::Empty("describe runs nothing".to_owned())),
        };
        let is_one_workload = matches!(&task, Ok(Task::Crash(task)) if task.workload.is_some());
        if sharing.is_wanted() && (is_one_workload || common.repeat.is_some()) {
            return Err(Error::Indivisible);
        }
        let guest = common.guest.into_options();
        let cpus = guest.as_ref().and_then(|guest| NonZeroUsize::new(guest.cpus.into()));
        let usual = match (name, cpus) {
            ("fuzz", _) => NonZeroUsize::new(cores().get() / cpus.map_or(1, NonZeroUsize::get))
                .unwrap_or(NonZeroUsize::MIN),
            (_, Some(cpus)) => cpus,
            ("crash" | "errors", _) => cores().saturating_mul(VOLUMES_PER_CORE).min(MOST_VOLUMES),
            _ => cores(),
        };
        let (seconds, repeat) = match name {
            "fuzz" => (10, 1),
            "matrix" => (30, 2),
            "boot" => (30, 1),
            _ => (300, 1),
        };
        let (seed, jobs) =
            common.effort.or_seed(sharing.seed(&common.keeping, None)?).resolve_with(usual)?;
        let options = task.and_then(|task| {
            let filesystem = Filesystem {
                options: common.mount_options,
                size: common.size,
                limit: common.timeout.unwrap_or(Duration::from_secs(seconds)),
                hardware,
                ..Filesystem::find(&common.filesystem)?
            };
            Ok(FsOptions {
                plan: Plan {
                    filesystem,
                    task,
                    seed: seed.0,
                    jobs: jobs.get(),
                    guest,
                    share: Share::default(),
                },
                repeat: common.repeat.unwrap_or(repeat),
                scratch: common.scratch.scratch,
            })
        });
        Ok((sharing.apply(common.keeping.into_options(&format!("fs {name}"), Some(seed))), options))
    }
}
