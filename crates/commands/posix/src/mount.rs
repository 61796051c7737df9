//! Runs the user's `--mount` and `--unmount` commands in a private mount namespace, so that the
//! mount and its daemon end with the run.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use brownout_block::{CommandMount, MountFailure, MountReadyCondition};
use brownout_process::{CommandSpec, Reaper, ReaperError};
use brownout_sys::{FAST_POLL, IsolationConfig, ProcessExit, find_program, wait_until};
use rustix::fs::{Access, access};

use crate::{Error, MountCommands};

const UNMOUNT: &str = r#"umount "$BROWNOUT_DIR""#;
const DETACH: &str = r#"umount --no-canonicalize --lazy "$BROWNOUT_DIR""#;

/// The likely remedy for a mount command that ended with `exit`.
fn remedy(exit: ProcessExit) -> &'static str {
    match exit {
        ProcessExit::Exited(126 | 127) => "Install the program that it runs, or correct its path",
        // brownout: allow(error-as-fact) the result only chooses a hint
        _ if access("/dev/fuse", Access::WRITE_OK).is_err() => {
            "If it uses FUSE, make /dev/fuse writable: `modprobe fuse`, or `docker run --device \
             /dev/fuse`"
        }
        _ if find_program("fusermount3".as_ref(), Path::new(".")).is_none() => {
            "If it uses FUSE, it may need fusermount3: `apt-get install fuse3`"
        }
        _ => "Correct the command",
    }
}

fn mount_error(message: &str, output: &str) -> Error {
    Error::Mount(format!("{message}\n{output}").trim_end().to_owned())
}

/// A filesystem that the user's command mounts. Dropping it kills the daemon, and destroys the
/// namespace with all its mounts.
pub(crate) struct UserCommandMount {
    commands: MountCommands,
    dir: PathBuf,
    /// Runs the unmount command, so that the daemon keeps running meanwhile.
    unmounter: Reaper,
    pub(crate) point: CommandMount,
}

impl UserCommandMount {
    pub(crate) fn new(commands: &MountCommands, dir: &Path, scratch: &Path) -> Result<Self, Error> {
        let mut mounter =
            match Reaper::spawn(&IsolationConfig { mounts: true, ..Default::default() }) {
                Err(ReaperError::RequestFailed(cause)) => return Err(Error::NoNamespace(cause)),
                spawned => spawned?,
            };
        let joins = Some(mounter.namespaces());
        let mut unmounter = Reaper::spawn(&IsolationConfig { joins, ..Default::default() })?;
        mounter.ignore_interrupts();
        unmounter.ignore_interrupts();
        let point =
            CommandMount::new(mounter, dir, &scratch.join("mount")).map_err(Error::Scratch)?;
        Ok(Self { commands: commands.clone(), dir: dir.to_owned(), unmounter, point })
    }

    fn shell_command(&self, script: &OsStr) -> Result<CommandSpec, Error> {
        Ok(CommandSpec {
            argv: vec!["sh".into(), "-c".into(), script.into()],
            cwd: std::env::current_dir().map_err(Error::Scratch)?.into(),
            env: vec![("BROWNOUT_DIR".into(), self.dir.clone().into())],
            timeout: self.commands.timeout,
            keep_daemons: false,
        })
    }

    pub(crate) fn mount(&mut self) -> Result<(), Error> {
        let command = self.shell_command(&self.commands.mount)?;
        let (dir, timeout) = (&self.dir, self.commands.timeout);
        let message = match self.point.mount(command, MountReadyCondition::UntilMounted)? {
            Ok(()) => return Ok(()),
            Err(MountFailure::CommandFailed(exit)) => {
                format!("the mount command {exit}. {}", remedy(exit))
            }
            Err(MountFailure::NothingMounted) => format!(
                "the mount command exited, but nothing is mounted at {dir:?}. Make the command \
                 mount at \"$BROWNOUT_DIR\""
            ),
            Err(MountFailure::TimedOut) => format!(
                "nothing was mounted at {dir:?} within {timeout:.0?}. Make the command mount at \
                 \"$BROWNOUT_DIR\", or raise --mount-timeout"
            ),
        };
        Err(mount_error(&message, &self.point.log.excerpt()))
    }

    /// Unmounts the filesystem, and waits for the daemon to exit. If that fails, kills the daemon
    /// and detaches the mount.
    pub(crate) fn unmount(&mut self) -> Result<(), Error> {
        let script = self.commands.unmount.as_deref().unwrap_or(UNMOUNT.as_ref());
        let (problem, output) = match self.unmounter.run(&self.shell_command(script)?) {
            Ok(result) if !result.exit.is_success() => (result.exit.to_string(), result.output),
            Ok(result) => {
                let point = &self.point;
                wait_until::<ReaperError>(self.commands.timeout, FAST_POLL, || {
                    Ok(!point.is_mounted()? && !point.reaper.has_daemons()?)
                })?;
                if !point.is_mounted()? {
                    return self.abort();
                }
                ("left the filesystem mounted".to_owned(), result.output)
            }
            Err(ReaperError::Unkillable) => ("hung".to_owned(), String::new()),
            Err(error) => return Err(error.into()),
        };
        self.abort()?;
        let message = format!(
            "the unmount command {problem}, so the filesystem was forcibly detached. If it needs a \
             command other than `umount`, pass that with --unmount"
        );
        Err(mount_error(&message, &output))
    }

    /// Kills the daemon, which unblocks every call that waits for it, and detaches the mount.
    pub(crate) fn abort(&mut self) -> Result<(), Error> {
        self.point.reaper.kill_daemons()?;
        if self.point.is_mounted()? {
            self.point.reaper.run(&self.shell_command(DETACH.as_ref())?)?;
        }
        Ok(())
    }
}
