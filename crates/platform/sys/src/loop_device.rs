//! Opens block devices, and attaches loop devices that detach themselves on their last close.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::FileMapping;
use crate::files::{check_errno, plain_ioctl};

const LOOP_CTL_GET_FREE: u32 = 0x4c82;
const LOOP_CONFIGURE: u32 = 0x4c0a;
const BLKFLSBUF: u32 = 0x1261;
const BLKBSZGET: u32 = 0x8008_1270;
const BLKBSZSET: u32 = 0x4008_1271;
const READ_ONLY: u32 = 1;
const AUTOCLEAR: u32 = 4;
/// Another process can claim a free loop device between `LOOP_CTL_GET_FREE` and `LOOP_CONFIGURE`.
const MAX_ATTACH_ATTEMPTS: u32 = 1000;

/// `loop_config` from `<linux/loop.h>`. The fields that stay zero are declared as padding.
#[repr(C)]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    rest: [u64; 30],
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

impl LoopConfig {
    /// Opens the free loop device at `path`, and attaches it.
    fn apply(&self, path: PathBuf) -> io::Result<BlockDevice> {
        let file = File::options().read(true).write(true).open(&path)?;
        // SAFETY: the request reads one `loop_config`, which `self` has the size and the layout of.
        check_errno(unsafe {
            libc::ioctl(file.as_raw_fd(), LOOP_CONFIGURE as _, &raw const *self)
        })?;
        Ok(BlockDevice { file, path })
    }
}

/// Identifies one attachment of a loop device. A later attachment of the same `/dev/loopN` has a
/// different id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoopDeviceId {
    number: i32,
    /// The kernel's sequence number for the attachment. `None` before Linux 5.15.
    diskseq: Option<String>,
}

impl LoopDeviceId {
    fn current(number: i32) -> Self {
        // brownout: allow(error-as-fact) without diskseq, the device number alone is the id
        let diskseq = fs::read_to_string(format!("/sys/block/loop{number}/diskseq")).ok();
        Self { number, diskseq }
    }

    /// Whether this attachment of the loop device still exists.
    pub fn is_attached(&self) -> bool {
        // brownout: allow(error-as-fact) a device counts as attached unless it is shown to be free
        Path::new(&format!("/sys/block/loop{}/loop", self.number)).try_exists().unwrap_or(true)
            && Self::current(self.number) == *self
    }
}

/// An open block device. A loop device stays attached while it is open or mounted.
#[derive(Debug)]
pub struct BlockDevice {
    file: File,
    /// The path of the device node, such as `/dev/loop3`.
    pub path: PathBuf,
}

impl BlockDevice {
    /// Opens the existing block device at `path`, read-only.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::open(path)?, path: path.to_owned() })
    }

    /// Attaches a free loop device to `file`. The returned id can tell later whether it has been
    /// detached. Needs root and Linux 5.8.
    pub fn attach_loop(
        file: BorrowedFd<'_>,
        is_read_only: bool,
    ) -> io::Result<(Self, LoopDeviceId)> {
        let control = File::open("/dev/loop-control")?;
        let flags = AUTOCLEAR | if is_read_only { READ_ONLY } else { 0 };
        let fd = file.as_raw_fd().cast_unsigned();
        let config =
            LoopConfig { fd, block_size: 512, before_flags: [0; 13], flags, rest: [0; 30] };
        for _ in 0..MAX_ATTACH_ATTEMPTS {
            let number = plain_ioctl(control.as_fd(), LOOP_CTL_GET_FREE)?;
            match config.apply(format!("/dev/loop{number}").into()) {
                // ENXIO means that the device is still detaching from its previous user.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {}
                device => return Ok((device?, LoopDeviceId::current(number))),
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    }

    /// Returns the offsets of the cached pages in the device's first `len` bytes. These are the
    /// pages that were read since [`Self::drop_cache`].
    pub fn cached_pages(&self, len: u64) -> io::Result<Vec<u64>> {
        let pages =
            FileMapping::new(self.file.as_fd(), 0, len as usize, false, false)?.residency()?;
        let offsets = (0..).step_by(rustix::param::page_size());
        Ok(offsets.zip(pages).filter(|(_, is_cached)| *is_cached).map(|(at, _)| at).collect())
    }

    /// Writes back the device's dirty pages, and drops its page cache.
    pub fn drop_cache(&self) -> io::Result<()> {
        plain_ioctl(self.file.as_fd(), BLKFLSBUF)?;
        // BLKFLSBUF keeps any page to which a driver has leaked a reference. Changing the block
        // size drops those pages too.
        let size = self.block_size_ioctl(BLKBSZGET, 0)?;
        match self.block_size_ioctl(BLKBSZSET, if size == 512 { 1024 } else { 512 }) {
            // The block size cannot change while something has the device open exclusively.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
            changed => changed.and_then(|_| self.block_size_ioctl(BLKBSZSET, size)).map(drop),
        }
    }

    fn block_size_ioctl(&self, request: u32, mut size: libc::c_int) -> io::Result<libc::c_int> {
        // SAFETY: both requests take a pointer to one `int`, whatever size their numbers encode.
        check_errno(unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, &raw mut size) })?;
        Ok(size)
    }
}
