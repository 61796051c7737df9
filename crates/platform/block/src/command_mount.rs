//! Mounts a filesystem by running a shell command, and supervises any daemon that the command
//! starts. Both a description's `mount` and the `--mount` of `brownout posix` run this way.

mod log;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use brownout_process::{CommandSpec, Reaper, ReaperError};
use brownout_sys::{FAST_POLL, ProcessExit, interrupt};

pub use self::log::DaemonLog;

/// How long a mount command that is still running gets to finish after its mount appears. It may be
/// a daemon in the foreground, or have more to do, such as a `chmod`. The two cannot be told apart.
const SETTLE_TIME: Duration = Duration::from_millis(250);

/// When a mount command counts as finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountReadyCondition {
    /// The command must exit. It may leave a daemon in the background.
    UntilExit,
    /// The command may also keep running as a daemon in the foreground.
    UntilMounted,
}

/// How a mount command failed to mount its filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountFailure {
    /// The command did not exit with status 0.
    CommandFailed(ProcessExit),
    /// The command and its daemons have exited, and nothing is mounted.
    NothingMounted,
    /// The command or a daemon is still running, and nothing was mounted within the timeout.
    TimedOut,
}

/// A mount point at which commands mount a filesystem. Dropping it kills the filesystem's daemon.
pub struct CommandMount {
    /// Runs the mount command in its mount namespace, and owns the daemon.
    pub reaper: Reaper,
    /// The output of the mount command and its daemon.
    pub log: DaemonLog,
    dir: PathBuf,
    /// Receives the exit status of a command that runs in the background.
    status_file: PathBuf,
    /// The number of mounts that were at `dir` already.
    earlier_mounts: usize,
}

impl CommandMount {
    /// Prepares to mount at `dir`. The paths of its scratch files start with `scratch_stem`.
    pub fn new(reaper: Reaper, dir: &Path, scratch_stem: &Path) -> io::Result<Self> {
        let log = DaemonLog::start(scratch_stem.with_extension("pipe"))?;
        let status_file = scratch_stem.with_extension("status");
        fs::write(&status_file, "")?;
        let mut this =
            Self { reaper, log, dir: dir.canonicalize()?, status_file, earlier_mounts: 0 };
        this.earlier_mounts = this.mount_count()?;
        Ok(this)
    }

    /// This reads the mount table, because the filesystem itself may be hung.
    fn mount_count(&self) -> io::Result<usize> {
        let table = self.reaper.namespaces().mount_table()?;
        Ok(table.iter().filter(|mount| mount.dir == self.dir).count())
    }

    /// Whether a command has mounted something at the mount point.
    pub fn is_mounted(&self) -> Result<bool, ReaperError> {
        Ok(self.mount_count()? > self.earlier_mounts)
    }

    /// Runs `command`, and waits until it has mounted the filesystem or has failed to.
    pub fn mount(
        &mut self,
        mut command: CommandSpec,
        wait: MountReadyCondition,
    ) -> Result<Result<(), MountFailure>, ReaperError> {
        tracing::debug!(dir = ?self.dir, argv = ?command.argv, "mounting");
        let launcher = match wait {
            MountReadyCondition::UntilExit => r#"exec >"$1" 2>&1; shift 2; exec "$@""#,
            MountReadyCondition::UntilMounted => {
                r#"exec >"$1" 2>&1 3>"$2"; shift 2; { "$@" 3>&-; echo $? >&3; } &"#
            }
        };
        let prefix = ["sh", "-c", launcher, "sh"].map(OsString::from).into_iter();
        let files = [&self.log.fifo, &self.status_file].map(OsString::from);
        command.argv.splice(..0, prefix.chain(files));
        command.keep_daemons = true;
        let launched = self.reaper.run(&command)?.exit;
        if !launched.is_success() {
            return Ok(Err(MountFailure::CommandFailed(launched)));
        }
        let started = Instant::now();
        let mut mounted_at = None;
        while !interrupt::is_requested() {
            // Read the status before the mount table, so that a command that mounts and then exits
            // is never seen to have exited with nothing mounted.
            let status: Option<i32> = match wait {
                MountReadyCondition::UntilExit => Some(0),
                MountReadyCondition::UntilMounted => {
                    fs::read_to_string(&self.status_file)?.trim().parse().ok()
                }
            };
            mounted_at =
                if self.is_mounted()? { mounted_at.or(Some(Instant::now())) } else { None };
            return Ok(match (status, mounted_at) {
                (Some(status @ 1..), _) => {
                    Err(MountFailure::CommandFailed(ProcessExit::Exited(status)))
                }
                (Some(_), Some(_)) => Ok(()),
                (None, Some(since)) if since.elapsed() > SETTLE_TIME => Ok(()),
                (Some(_), None) if !self.reaper.has_daemons()? && !self.is_mounted()? => {
                    Err(MountFailure::NothingMounted)
                }
                (_, None) if started.elapsed() > command.timeout => Err(MountFailure::TimedOut),
                _ => {
                    std::thread::sleep(FAST_POLL);
                    continue;
                }
            });
        }
        Err(ReaperError::Interrupted)
    }
}
