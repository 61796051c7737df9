//! The options of `posix` and `pjdfstest`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_block::Filesystem;
use brownout_posix::{
    Mix, Mounting, PjdfstestOptions, Place, PosixOptions, Profile, Selection, Subject,
};
use brownout_report::{RunOptions, parse_duration};
use brownout_vm::{Errand, Needs};
use clap::Args;

use super::GuestArgs;
use super::common::{Effort, Jobs, Keeping, Selecting, cores};
use super::sharing::Sharing;

const ABOUT_POSIX: &str = "\
It works in a new directory under DIR, and changes nothing else. Without root it runs what it can.

Examples:
  brownout posix /mnt/myfs
  brownout posix /mnt/myfs --random 100000
  brownout posix --on xfs --kernel linux-image.deb
  brownout posix mnt --mount './myfs --foreground disk.img \"$BROWNOUT_DIR\"'";

/// pjdfstest's files sleep for much of their time.
const FILES_FOR_A_CORE: NonZeroUsize = NonZeroUsize::MIN.saturating_add(3);

#[derive(Debug, Args)]
#[command(next_help_heading = "The filesystem")]
struct PlaceArgs {
    /// Mount the filesystem at DIR, which it finds in $BROWNOUT_DIR. It may stay in the foreground. Nobody else sees the mount
    #[arg(long, value_name = "CMD")]
    mount: Option<OsString>,
    /// Unmount it [default: umount]
    #[arg(long, value_name = "CMD", requires = "mount")]
    unmount: Option<OsString>,
    /// How long mounting and unmounting may each take
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    mount_timeout: Duration,
    /// Work under this subdirectory of DIR, which is made if it is missing
    #[arg(long, value_name = "SUBDIR")]
    sandbox: Option<PathBuf>,
    /// Leave the files of what failed, and keep the logs
    #[arg(long)]
    keep: bool,
}

impl PlaceArgs {
    fn at(self, dir: PathBuf) -> Place {
        let mounting = self.mount.map(|mount| Mounting {
            mount,
            unmount: self.unmount,
            limit: self.mount_timeout,
        });
        Place { dir, sandbox: self.sandbox, mounting, keep: self.keep }
    }
}

fn selection(selecting: &Selecting) -> Selection {
    Selection { include: selecting.include(), exclude: selecting.exclude() }
}

#[derive(Debug, Args)]
#[command(after_help = ABOUT_POSIX)]
pub(crate) struct PosixArgs {
    /// A directory of the filesystem to test, or where --mount mounts it
    #[arg(required_unless_present_any = ["list", "on"])]
    dir: Option<PathBuf>,
    /// Test a new volume of this filesystem instead: a built-in name or a description. It needs root, or --kernel
    #[arg(long, value_name = "FILESYSTEM", conflicts_with_all = ["dir", "mount", "keep"])]
    on: Option<String>,
    /// Make N random operations instead of the cases, and shrink each failure
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    random: Option<u64>,
    /// Which random operations
    #[arg(long, default_value = "all", requires = "random", ignore_case = true, value_parser = super::one_of(&Mix::ALL, Mix::name))]
    mix: Mix,
    /// A TOML file that declares features as promised or absent
    #[arg(long, value_name = "FILE")]
    capabilities: Option<PathBuf>,
    /// A directory on a good filesystem, where each failure is tried too [default: /dev/shm, or $TMPDIR]
    #[arg(long, value_name = "DIR")]
    reference: Option<PathBuf>,
    /// When one call has hung
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse_duration)]
    timeout: Duration,
    /// Print each case's id and rule, and run none
    #[arg(long, conflicts_with_all = ["random", "shard", "resume", "evidence", "json", "junit", "html"])]
    list: bool,
    #[command(flatten, next_help_heading = "Selecting")]
    selection: Selecting,
    #[command(flatten)]
    place: PlaceArgs,
    #[command(flatten)]
    effort: Effort,
    #[command(flatten)]
    guest: GuestArgs,
    #[command(flatten)]
    sharing: Sharing,
    #[command(flatten)]
    keeping: Keeping,
}

/// The options, and the filesystem of which a volume is made for them.
pub(crate) type PosixTask = (PosixOptions, Option<Filesystem>);

impl PosixArgs {
    /// What to list, if that is all that is wanted.
    pub(crate) fn listed(&self) -> Option<Selection> {
        self.list.then(|| selection(&self.selection))
    }

    pub(crate) fn into_options(
        self,
    ) -> Result<(RunOptions, Option<Errand>, PosixTask), Box<dyn std::error::Error>> {
        let (seed, jobs) =
            self.effort.or_seed(self.sharing.seed(&self.keeping, None)?).resolve()?;
        let on = self.on.as_deref().map(Filesystem::find).transpose()?;
        let commands = self.place.mount.iter().chain(&self.place.unmount);
        let mut needs = Needs {
            commands: commands.map(|command| command.to_string_lossy().into_owned()).collect(),
            files: self.capabilities.iter().cloned().collect(),
            helpers: vec!["loop", "fuse"],
            ..Needs::default()
        };
        // The cases that run a program from the volume copy this one.
        needs.commands.push("/bin/true".to_owned());
        if let Some(filesystem) = &on {
            needs.described(filesystem)?;
        }
        // Without these it would test the guest's own scratch space.
        let is_idle = on.is_none() && self.place.mount.is_none();
        needs.commands.extend(
            self.dir
                .iter()
                .map(|dir| brownout_report::command_line([&*dir.to_string_lossy(), "umount"])),
        );
        let errand =
            self.guest.into_errand(needs, Vec::new(), self.timeout.max(self.place.mount_timeout));
        if is_idle && errand.is_some() {
            return Err(
                "a guest has none of this machine's mounts. With --kernel, give --on or --mount"
                    .into(),
            );
        }
        let options = PosixOptions {
            place: self.place.at(self.dir.unwrap_or_default()),
            on: self.on,
            selection: selection(&self.selection),
            random: self.random.map(|operations| (operations, self.mix)),
            capabilities: self.capabilities,
            reference: self.reference,
            timeout: self.timeout,
            jobs,
            seed,
        };
        Ok((
            self.sharing.apply(self.keeping.into_options("posix", Some(seed))),
            errand,
            (options, on),
        ))
    }
}

#[derive(Debug, Args)]
#[command(
    after_help = "Example:\n  sudo brownout pjdfstest /mnt/myfs --pjdfstest ~/pjdfstest --expected-fail expected_fail.txt"
)]
pub(crate) struct PjdfstestArgs {
    /// A directory of the filesystem to test, or where --mount mounts it
    #[arg(required_unless_present_any = ["self_test", "prove_log"])]
    dir: Option<PathBuf>,
    /// A built checkout of pjdfstest [default: $SKILLFS_PJDFSTEST_DIR]
    #[arg(long, value_name = "CHECKOUT")]
    pjdfstest: Option<PathBuf>,
    /// Sort the results in this saved log of prove, and run nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["dir", "self_test", "mount", "rerun_failures_verbose", "shard", "resume"])]
    prove_log: Option<PathBuf>,
    /// Whether the files that a manifest names are left out, or run too
    #[arg(long, default_value = "smoke", ignore_case = true, value_parser = super::one_of(&Profile::ALL, Profile::name))]
    profile: Profile,
    /// A manifest of files that test what the filesystem does not support
    #[arg(long, value_name = "FILE")]
    expected_fail: Option<PathBuf>,
    /// A manifest of files whose set-up needs what it does not support
    #[arg(long, value_name = "FILE")]
    blocked_manifest: Option<PathBuf>,
    /// A manifest of files that need it to know who is calling
    #[arg(long, value_name = "FILE")]
    caller_identity_manifest: Option<PathBuf>,
    /// Run the unexpected failures again, alone, into rerun-verbose.log in the evidence
    #[arg(long)]
    rerun_failures_verbose: bool,
    /// Write the summary there too
    #[arg(long = "summary", visible_alias = "report", value_name = "FILE")]
    report: Option<PathBuf>,
    /// Try the readers and the manifests on built-in input. It needs no root and no checkout
    #[arg(long, conflicts_with_all = ["shard", "resume"])]
    self_test: bool,
    /// When one file has hung
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten, next_help_heading = "Selecting")]
    selection: Selecting,
    #[command(flatten)]
    place: PlaceArgs,
    #[command(flatten)]
    sharing: Sharing,
    #[command(flatten)]
    keeping: Keeping,
}

impl PjdfstestArgs {
    pub(crate) fn into_options(mut self) -> (RunOptions, PjdfstestOptions) {
        let setting = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        self.place.keep |= setting("SKILLFS_POSIX_KEEP").is_some_and(|value| value == "1");
        let subject = match (self.dir, self.prove_log) {
            (_, Some(log)) => Subject::Log(log),
            (Some(dir), None) if !self.self_test => Subject::Run(
                self.place.at(dir),
                self.pjdfstest.or(setting("SKILLFS_PJDFSTEST_DIR").map(PathBuf::from)),
            ),
            _ => Subject::SelfTest,
        };
        let options = PjdfstestOptions {
            subject,
            selection: selection(&self.selection),
            profile: self.profile,
            manifests: [self.expected_fail, self.blocked_manifest, self.caller_identity_manifest],
            reruns: self.rerun_failures_verbose,
            report: self.report,
            timeout: self.timeout,
            jobs: self.jobs.or(cores().saturating_mul(FILES_FOR_A_CORE)),
        };
        (self.sharing.apply(self.keeping.into_options("pjdfstest", None)), options)
    }
}
