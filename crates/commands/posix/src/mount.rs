//! Runs the user's `--mount` command in a private mount namespace, and ensures that the mount and
//! its daemon end with the run.

mod log;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use brownout_process::{CommandSpec, Reaper, ReaperError};
use brownout_sys::{IsolationConfig, ProcessNamespaces, interrupt};

use self::log::DaemonLog;
use crate::{Error, MountCommands};

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Runs the command `$1` in the background, writing its output to `$2` and its exit status to `$3`.
const LAUNCH: &str = r#"{ sh -c "$1"; echo $? >"$3"; } >"$2" 2>&1 &"#;
const UNMOUNT: &str = r#"umount "$BROWNOUT_DIR""#;
const DETACH: &str = r#"umount --no-canonicalize --lazy "$BROWNOUT_DIR""#;

/// Why the user's command failed to mount or unmount the filesystem.
#[derive(Debug, thiserror::Error)]
pub enum UserMountError {
    #[error("the mount command exited with status {status}. {}{}", hint(status), log_suffix(log))]
    CommandFailed { status: String, log: String },
    #[error(
        "the mount command exited, but nothing is mounted at {dir:?}. Make the command mount at \
         \"$BROWNOUT_DIR\"{}",
        log_suffix(log)
    )]
    NotMounted { dir: PathBuf, log: String },
    #[error(
        "nothing was mounted at {dir:?} within {limit:.0?}. Make the command mount at \
         \"$BROWNOUT_DIR\", or raise --mount-timeout{}",
        log_suffix(log)
    )]
    TimedOut { dir: PathBuf, limit: Duration, log: String },
    #[error(
        "the unmount command {how}, so the filesystem was forcibly detached. If it needs a \
         command other than `umount`, pass that with --unmount{}",
        log_suffix(log)
    )]
    UnmountFailed { how: String, log: String },
}

fn log_suffix(log: &str) -> String {
    if log.is_empty() { String::new() } else { format!("\n{log}") }
}

fn hint(status: &str) -> &'static str {
    match status {
        "126" | "127" => "Install the program that it runs, or correct the program's path",
        // brownout: allow(error-as-fact) the result only chooses a hint
        _ if rustix::fs::access("/dev/fuse", rustix::fs::Access::WRITE_OK).is_err() => {
            "If it uses FUSE, make /dev/fuse writable: `modprobe fuse`, or `docker run --device \
             /dev/fuse`"
        }
        _ if brownout_sys::find_program("fusermount3".as_ref(), Path::new(".")).is_none() => {
            "If it uses FUSE, it may need fusermount3: `apt-get install fuse3`"
        }
        _ => "Correct the command",
    }
}

/// A filesystem that the user's command mounts. Dropping it kills the daemon, and destroys the
/// namespace with all its mounts.
pub(crate) struct UserMount {
    options: MountCommands,
    dir: PathBuf,
    cwd: PathBuf,
    status_file: PathBuf,
    /// The number of mounts that were at `dir` before the run.
    earlier_mounts: usize,
    /// Runs the unmount command, so that the daemon keeps running meanwhile.
    unmounter: Reaper,
    /// Owns the mount namespace and the daemon.
    mounter: Reaper,
    pub(crate) log: DaemonLog,
}

impl UserMount {
    /// Prepares to mount at `dir`, which must be a canonical path.
    pub(crate) fn new(options: &MountCommands, dir: &Path, scratch: &Path) -> Result<Self, Error> {
        let mounter =
            Reaper::spawn(&IsolationConfig { mounts: true, ..IsolationConfig::default() })
                .map_err(|error| match error {
                    ReaperError::RequestFailed(cause) => Error::NoNamespace(cause),
                    other => other.into(),
                })?;
        let mut unmounter = Reaper::spawn(&IsolationConfig {
            joins: Some(mounter.namespaces()),
            ..IsolationConfig::default()
        })?;
        unmounter.ignore_interrupts();
        let (cwd, log) = (
            std::env::current_dir().map_err(Error::Scratch)?,
            DaemonLog::start(scratch).map_err(Error::Scratch)?,
        );
        let mut mount = Self {
            options: options.clone(),
            dir: dir.to_owned(),
            cwd,
            status_file: scratch.join("mount.status"),
            earlier_mounts: 0,
            unmounter,
            mounter,
            log,
        };
        mount.mounter.ignore_interrupts();
        mount.earlier_mounts = mount.mount_count()?;
        Ok(mount)
    }

    pub(crate) fn namespaces(&self) -> ProcessNamespaces {
        self.mounter.namespaces()
    }

    /// The number of mounts at the directory. This reads the mount table, because the filesystem
    /// itself may be hung.
    fn mount_count(&self) -> Result<usize, Error> {
        // The mount table escapes these four characters in octal. See `proc_pid_mountinfo(5)`.
        let escape = |&byte: &u8| {
            if b" \t\n\\".contains(&byte) {
                format!("\\{byte:03o}").into_bytes()
            } else {
                vec![byte]
            }
        };
        let wanted: Vec<u8> =
            self.dir.as_os_str().as_encoded_bytes().iter().flat_map(escape).collect();
        let table = self.namespaces().mount_table().map_err(ReaperError::Io)?;
        Ok(table
            .split(|&byte| byte == b'\n')
            .filter(|line| line.split(|&byte| byte == b' ').nth(4) == Some(&wanted))
            .count())
    }

    pub(crate) fn is_mounted(&self) -> Result<bool, Error> {
        Ok(self.mount_count()? > self.earlier_mounts)
    }

    fn shell_command(&self, script: &OsStr, arguments: &[&OsStr]) -> CommandSpec {
        let argv: Vec<OsString> = ["sh".as_ref(), "-c".as_ref(), script, "sh".as_ref()]
            .iter()
            .chain(arguments)
            .map(OsString::from)
            .collect();
        let env = vec![("BROWNOUT_DIR".into(), self.dir.clone().into())];
        CommandSpec {
            argv,
            cwd: self.cwd.clone().into(),
            env,
            timeout: self.options.timeout,
            keep_daemons: false,
        }
    }

    fn is_running(&self) -> Result<bool, Error> {
        Ok(self.mounter.has_daemons().map_err(ReaperError::Io)?)
    }

    pub(crate) fn mount(&mut self) -> Result<(), Error> {
        fs::write(&self.status_file, "").map_err(Error::Scratch)?;
        let command = self.shell_command(
            LAUNCH.as_ref(),
            &[&self.options.mount, self.log.fifo().as_ref(), self.status_file.as_ref()],
        );
        self.mounter.run(&CommandSpec { keep_daemons: true, ..command })?;
        let (started, dir, limit) = (Instant::now(), self.dir.clone(), self.options.timeout);
        let mut mounted_at = None;
        loop {
            let (is_running, status) = (
                self.is_running()?,
                fs::read_to_string(&self.status_file).map_err(Error::Scratch)?.trim().to_owned(),
            );
            mounted_at =
                if self.is_mounted()? { mounted_at.or(Some(Instant::now())) } else { None };
            let error = match (mounted_at, status.as_str()) {
                _ if interrupt::is_requested() => return Err(Error::Interrupted),
                (Some(_), "0") => return Ok(()),
                (Some(since), "") if self.has_settled(since) => return Ok(()),
                (None, "0") if !is_running => {
                    UserMountError::NotMounted { dir, log: self.log.excerpt() }
                }
                (None, "" | "0") if started.elapsed() > limit => {
                    UserMountError::TimedOut { dir, limit, log: self.log.excerpt() }
                }
                (_, "" | "0") => {
                    std::thread::sleep(POLL_INTERVAL);
                    continue;
                }
                _ => UserMountError::CommandFailed { status, log: self.log.excerpt() },
            };
            return Err(Error::Mount(error));
        }
    }

    /// Whether a mount command that is still running has had time to finish. It may be a daemon in
    /// the foreground, or have more to do, such as a `chmod`. The two cannot be told apart.
    fn has_settled(&self, mounted_at: Instant) -> bool {
        mounted_at.elapsed() > Duration::from_millis(250)
    }

    /// Unmounts the filesystem, and waits for the daemon to exit. If that fails, kills the daemon
    /// and detaches the mount.
    pub(crate) fn unmount(&mut self) -> Result<(), Error> {
        let started = Instant::now();
        let command =
            self.shell_command(self.options.unmount.as_deref().unwrap_or(UNMOUNT.as_ref()), &[]);
        let (how, log) = match self.unmounter.run(&command) {
            Ok(result) if !result.exit.is_success() => {
                (Some(result.exit.to_string()), result.output)
            }
            Ok(result) => (None, result.output),
            Err(ReaperError::Unkillable) => (Some("hung".to_owned()), String::new()),
            Err(error) => return Err(error.into()),
        };
        while how.is_none()
            && (self.is_mounted()? || self.is_running()?)
            && started.elapsed() < self.options.timeout
        {
            std::thread::sleep(POLL_INTERVAL);
        }
        let how = how.or(self.is_mounted()?.then(|| "left the filesystem mounted".to_owned()));
        self.abort()?;
        how.map_or(Ok(()), |how| Err(Error::Mount(UserMountError::UnmountFailed { how, log })))
    }

    /// Kills the daemon, which unblocks every call that waits for it, and detaches the mount.
    pub(crate) fn abort(&mut self) -> Result<(), Error> {
        self.mounter.kill_daemons()?;
        if self.is_mounted()? {
            let command = self.shell_command(DETACH.as_ref(), &[]);
            self.mounter.run(&command)?;
        }
        Ok(())
    }

    /// Copies the daemon's log into `dir`.
    pub(crate) fn save_log(&self, dir: &Path) -> io::Result<PathBuf> {
        let path = dir.join("mount.log");
        self.log.save(&path).map(|()| path)
    }
}
