//! Mounts the filesystem with the user's command, where nobody else sees it, and makes sure that it goes.

mod log;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use brownout_process::{Job, Keeper, KeeperError};
use brownout_sys::{Isolation, Namespaces, interrupt};

use self::log::Log;
use crate::{Error, Mounting};

const LOOK_EVERY: Duration = Duration::from_millis(2);
/// Runs the command `$1` in the background, with its output in `$2` and then its status in `$3`.
const LAUNCH: &str = r#"{ sh -c "$1"; echo $? >"$3"; } >"$2" 2>&1 &"#;
const UNMOUNT: &str = r#"umount "$BROWNOUT_DIR""#;
const DETACH: &str = r#"umount --no-canonicalize --lazy "$BROWNOUT_DIR""#;

/// Why a filesystem is not mounted, or still is.
#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error("the mount command exited with status {status}. {}{}", hint(status), said(log))]
    Refused { status: String, log: String },
    #[error(
        "the mount command has ended, and nothing is mounted at {dir:?}. Have it mount at \"$BROWNOUT_DIR\"{}",
        said(log)
    )]
    Elsewhere { dir: PathBuf, log: String },
    #[error(
        "nothing was mounted at {dir:?} within {limit:.0?}. Have the command mount at \"$BROWNOUT_DIR\", or raise --mount-timeout{}",
        said(log)
    )]
    Late { dir: PathBuf, limit: Duration, log: String },
    #[error(
        "the unmount command {how}, so the filesystem was ended by force. If `umount` does not suit it, give --unmount{}",
        said(log)
    )]
    Stays { how: String, log: String },
}

fn said(log: &str) -> String {
    if log.is_empty() { String::new() } else { format!("\n{log}") }
}

fn hint(status: &str) -> &'static str {
    match status {
        "126" | "127" => "Install its program, or correct its path",
        // brownout: allow(error-as-fact) it only chooses a hint
        _ if rustix::fs::access("/dev/fuse", rustix::fs::Access::WRITE_OK).is_err() => {
            "If it uses FUSE, make /dev/fuse writable: `modprobe fuse`, or `docker run --device /dev/fuse`"
        }
        _ if brownout_sys::find_program("fusermount3".as_ref(), Path::new(".")).is_none() => {
            "If it uses FUSE, it may need fusermount3: `apt-get install fuse3`"
        }
        _ => "Correct the command",
    }
}

/// Dropping it ends the daemon, and the namespace with all its mounts.
pub(crate) struct Mount {
    mounting: Mounting,
    dir: PathBuf,
    cwd: PathBuf,
    status: PathBuf,
    /// How many mounts were at `dir` already.
    beneath: usize,
    /// It runs the unmount command, while the daemon still lives.
    janitor: Keeper,
    /// It has the namespace and the daemon.
    owner: Keeper,
    pub(crate) log: Log,
}

impl Mount {
    /// Gets ready to mount at `dir`, which has no link in it.
    pub(crate) fn new(mounting: &Mounting, dir: &Path, scratch: &Path) -> Result<Self, Error> {
        let owner = Keeper::start(&Isolation { mounts: true, ..Isolation::default() }).map_err(
            |error| match error {
                KeeperError::Refused(cause) => Error::NoNamespace(cause),
                other => other.into(),
            },
        )?;
        let mut janitor =
            Keeper::start(&Isolation { joins: Some(owner.namespaces()), ..Isolation::default() })?;
        janitor.ignore_interrupts();
        let (cwd, log) = (
            std::env::current_dir().map_err(Error::Scratch)?,
            Log::start(scratch).map_err(Error::Scratch)?,
        );
        let mut mount = Self {
            mounting: mounting.clone(),
            dir: dir.to_owned(),
            cwd,
            status: scratch.join("mount.status"),
            beneath: 0,
            janitor,
            owner,
            log,
        };
        mount.owner.ignore_interrupts();
        mount.beneath = mount.depth()?;
        Ok(mount)
    }

    pub(crate) fn namespaces(&self) -> Namespaces {
        self.owner.namespaces()
    }

    /// How many mounts are at the directory. The table is asked, since the filesystem may not answer.
    fn depth(&self) -> Result<usize, Error> {
        // These four are written in octal, by `proc_pid_mountinfo(5)`.
        let escape = |&byte: &u8| {
            if b" \t\n\\".contains(&byte) {
                format!("\\{byte:03o}").into_bytes()
            } else {
                vec![byte]
            }
        };
        let wanted: Vec<u8> =
            self.dir.as_os_str().as_encoded_bytes().iter().flat_map(escape).collect();
        let table = self.namespaces().mount_table().map_err(KeeperError::Lost)?;
        Ok(table
            .split(|&byte| byte == b'\n')
            .filter(|line| line.split(|&byte| byte == b' ').nth(4) == Some(&wanted))
            .count())
    }

    pub(crate) fn is_mounted(&self) -> Result<bool, Error> {
        Ok(self.depth()? > self.beneath)
    }

    fn job(&self, script: &OsStr, arguments: &[&OsStr]) -> Job {
        let argv: Vec<OsString> = ["sh".as_ref(), "-c".as_ref(), script, "sh".as_ref()]
            .iter()
            .chain(arguments)
            .map(OsString::from)
            .collect();
        let env = vec![("BROWNOUT_DIR".into(), self.dir.clone().into())];
        Job {
            argv,
            cwd: self.cwd.clone().into(),
            env,
            limit: self.mounting.limit,
            spare_descendants: false,
        }
    }

    fn is_running(&self) -> Result<bool, Error> {
        Ok(self.owner.has_spared().map_err(KeeperError::Lost)?)
    }

    pub(crate) fn mount(&mut self) -> Result<(), Error> {
        fs::write(&self.status, "").map_err(Error::Scratch)?;
        let job = self.job(
            LAUNCH.as_ref(),
            &[&self.mounting.mount, self.log.inlet().as_ref(), self.status.as_ref()],
        );
        self.owner.run(&Job { spare_descendants: true, ..job })?;
        let (started, dir, limit) = (Instant::now(), self.dir.clone(), self.mounting.limit);
        let mut mounted_at = None;
        loop {
            let (is_running, status) = (
                self.is_running()?,
                fs::read_to_string(&self.status).map_err(Error::Scratch)?.trim().to_owned(),
            );
            mounted_at =
                if self.is_mounted()? { mounted_at.or(Some(Instant::now())) } else { None };
            let error = match (mounted_at, status.as_str()) {
                _ if interrupt::requested() => return Err(Error::Interrupted),
                (Some(_), "0") => return Ok(()),
                (Some(since), "") if self.has_settled(since) => return Ok(()),
                (None, "0") if !is_running => {
                    MountError::Elsewhere { dir, log: self.log.last_words() }
                }
                (None, "" | "0") if started.elapsed() > limit => {
                    MountError::Late { dir, limit, log: self.log.last_words() }
                }
                (_, "" | "0") => {
                    std::thread::sleep(LOOK_EVERY);
                    continue;
                }
                _ => MountError::Refused { status, log: self.log.last_words() },
            };
            return Err(Error::Mount(error));
        }
    }

    /// A command that has mounted and not ended is a daemon in the foreground, or has more to do, such as a `chmod`.
    /// Nothing tells them apart, so it is given a moment.
    fn has_settled(&self, mounted_at: Instant) -> bool {
        mounted_at.elapsed() > Duration::from_millis(250)
    }

    /// Unmounts, and gives the daemon time to finish. If that fails it is ended by force.
    pub(crate) fn unmount(&mut self) -> Result<(), Error> {
        let started = Instant::now();
        let job = self.job(self.mounting.unmount.as_deref().unwrap_or(UNMOUNT.as_ref()), &[]);
        let (how, log) = match self.janitor.run(&job) {
            Ok(outcome) if !outcome.ending.is_success() => {
                (Some(outcome.ending.to_string()), outcome.output)
            }
            Ok(outcome) => (None, outcome.output),
            Err(KeeperError::Stuck) => (Some("hung".to_owned()), String::new()),
            Err(error) => return Err(error.into()),
        };
        while how.is_none()
            && (self.is_mounted()? || self.is_running()?)
            && started.elapsed() < self.mounting.limit
        {
            std::thread::sleep(LOOK_EVERY);
        }
        let how = how.or(self.is_mounted()?.then(|| "left it mounted".to_owned()));
        self.abort()?;
        how.map_or(Ok(()), |how| Err(Error::Mount(MountError::Stays { how, log })))
    }

    /// Ends the daemon, which frees all that wait for it, and detaches what is left.
    pub(crate) fn abort(&mut self) -> Result<(), Error> {
        self.owner.clear()?;
        if self.is_mounted()? {
            let job = self.job(DETACH.as_ref(), &[]);
            self.owner.run(&job)?;
        }
        Ok(())
    }

    /// Copies the daemon's log into `dir`.
    pub(crate) fn save_log(&self, dir: &Path) -> io::Result<PathBuf> {
        let path = dir.join("mount.log");
        self.log.save(&path).map(|()| path)
    }
}
