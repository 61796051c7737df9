//! A regular file, or a Linux block device.

mod link;
mod survey;

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use self::link::LocalLink;
use super::{Link, OpenError, Purpose, Target};
use crate::locked;
use crate::options::Plan;

/// Whether requests go through this machine's page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cache {
    /// Past it, with `O_DIRECT`.
    Direct,
    /// Through it.
    Buffered,
}

impl Cache {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Direct, Self::Buffered];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        if self == Self::Direct { "direct" } else { "buffered" }
    }
}

pub(super) struct Local {
    path: PathBuf,
    cache: Option<Cache>,
    allows_busy: bool,
    is_read_only: bool,
    /// The descriptor that all lanes share, which keeps others from mounting the device.
    claim: Mutex<Option<Arc<File>>>,
    /// What the path named at first. Nothing else is ever written to.
    first: OnceLock<(u64, u64)>,
}

/// What is the same for every name of one file or device.
fn identity(metadata: &Metadata) -> (u64, u64) {
    if metadata.file_type().is_block_device() {
        (metadata.rdev(), 0)
    } else {
        (metadata.dev(), metadata.ino())
    }
}

/// The loop device that `ours` backs, if one does.
fn looped(ours: (u64, u64)) -> std::io::Result<Option<String>> {
    for entry in brownout_sys::if_present(std::fs::read_dir("/sys/block"))?.into_iter().flatten() {
        let entry = entry?;
        let backing = match std::fs::read(entry.path().join("loop/backing_file")) {
            // It was detached between the open and the read.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
            read => brownout_sys::if_present(read)?.unwrap_or_default(),
        };
        let path = Path::new(OsStr::from_bytes(backing.strip_suffix(b"\n").unwrap_or(&backing)));
        // brownout: allow(error-as-fact) another user's image, or one on a dead mount, must not stop a run
        if path.metadata().is_ok_and(|theirs| identity(&theirs) == ours) {
            return Ok(Some(entry.file_name().to_string_lossy().into_owned()));
        }
    }
    Ok(None)
}

/// Takes the kind of lock that QEMU and databases take. It is the descriptor's, so closing another leaves it.
fn lock_records(file: &File, is_shared: bool) -> Result<(), Errno> {
    let l_type = if is_shared { libc::F_RDLCK } else { libc::F_WRLCK } as i16;
    let whole =
        libc::flock { l_type, l_whence: libc::SEEK_SET as i16, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_OFD_SETLK(&whole))
        .map(drop)
        .map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

impl Local {
    pub(super) fn new(path: PathBuf, plan: &Plan) -> Self {
        Self {
            path,
            cache: plan.reach.cache,
            allows_busy: plan.reach.allows_busy,
            is_read_only: plan.promised.is_some(),
            claim: Mutex::new(None),
            first: OnceLock::new(),
        }
    }

    fn open_file(&self, claims: bool) -> Result<File, OpenError> {
        let refused = |cause: std::io::Error| {
            OpenError::Refused(format!(
                "{cause}. Name a block device that you may write to, or a file that exists, as `truncate -s 1G FILE` makes"
            ))
        };
        // Merely opening another kind of device may set it going.
        let kind = self.path.metadata().map_err(refused)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(refused(std::io::Error::other(
                "it is neither a regular file nor a block device",
            )));
        }
        let mut flags =
            OFlags::CLOEXEC | if self.is_read_only { OFlags::RDONLY } else { OFlags::RDWR };
        flags.set(OFlags::EXCL, claims && kind.is_block_device());
        flags.set(OFlags::DIRECT, self.cache != Some(Cache::Buffered));
        let open =
            |flags: OFlags| rustix::fs::open(&self.path, flags, Mode::empty()).map(File::from);
        let file = match open(flags) {
            Err(Errno::INVAL) if self.cache.is_none() => open(flags - OFlags::DIRECT),
            Err(Errno::INVAL) => {
                return Err(OpenError::Refused("it has no O_DIRECT. Use --cache buffered".into()));
            }
            Err(Errno::BUSY) => {
                return Err(OpenError::Busy(
                    "it is mounted, or a device or program holds it".into(),
                ));
            }
            other => other,
        };
        let file = file.map_err(|errno| refused(errno.into()))?;
        let ours = identity(&file.metadata()?);
        if *self.first.get_or_init(|| ours) != ours {
            return Err(OpenError::Refused(
                "its path now names something else. Leave it be during a run".into(),
            ));
        }
        if claims {
            if let Some(device) = looped(ours)? {
                return Err(OpenError::Busy(format!("it backs the loop device {device}")));
            }
            let lock = match self.is_read_only {
                true => FlockOperation::NonBlockingLockShared,
                false => FlockOperation::NonBlockingLockExclusive,
            };
            // udev takes a brief lock on a block device whenever that has been written to.
            let is_locked =
                |taken: Result<(), Errno>| matches!(taken, Err(Errno::AGAIN | Errno::ACCESS));
            if (kind.is_file() && is_locked(flock(&file, lock)))
                || is_locked(lock_records(&file, self.is_read_only))
            {
                return Err(OpenError::Busy("another program has locked it".into()));
            }
        }
        Ok(file)
    }
}

impl Target for Local {
    fn open(&self, purpose: Purpose, depth: usize) -> Result<Box<dyn Link>, OpenError> {
        let claimed = locked(&self.claim).clone();
        let file = match (purpose, claimed) {
            (Purpose::Again, _) => Arc::new(self.open_file(false)?),
            (Purpose::Lane(_), Some(file)) => file,
            (Purpose::Lane(_), None) => {
                let file = Arc::new(self.open_file(!self.allows_busy)?);
                locked(&self.claim).insert(file).clone()
            }
        };
        Ok(Box::new(LocalLink::new(survey::survey(&file)?, file, depth)))
    }

    fn release(&self) {
        *locked(&self.claim) = None;
    }
}
