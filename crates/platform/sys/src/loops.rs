//! Loop devices that detach themselves when the last user has gone, however that ends.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Mapping;
use crate::files::checked;

const LOOP_CTL_GET_FREE: u32 = 0x4c82;
const LOOP_CONFIGURE: u32 = 0x4c0a;
const BLKFLSBUF: u32 = 0x1261;
const BLKBSZGET: u32 = 0x8008_1270;
const BLKBSZSET: u32 = 0x4008_1271;
const READ_ONLY: u32 = 1;
const AUTOCLEAR: u32 = 4;
/// Another process may take a free device between our asking for it and our setting it up.
const MOST_TRIES: u32 = 1000;

/// `loop_config` of `<linux/loop.h>`, with what we leave zero as padding.
#[repr(C)]
struct Config {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    rest: [u64; 30],
}

const _: () = assert!(size_of::<Config>() == 304);

/// One use of a loop device. The next user of its number has another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoopId {
    number: i32,
    /// Before Linux 5.15 there is none.
    sequence: Option<String>,
}

impl LoopId {
    fn of(number: i32) -> Self {
        Self {
            number,
            // brownout: allow(error-as-fact) without it, uses of one device are not told apart
            sequence: fs::read_to_string(format!("/sys/block/loop{number}/diskseq")).ok(),
        }
    }

    /// Whether that use goes on.
    pub fn is_attached(&self) -> bool {
        // brownout: allow(error-as-fact) one that is not shown to be free counts as attached
        Path::new(&format!("/sys/block/loop{}/loop", self.number)).try_exists().unwrap_or(true)
            && Self::of(self.number) == *self
    }
}

/// A block device. A loop device lasts for as long as this lives or a mount uses it.
#[derive(Debug)]
pub struct Device {
    device: File,
    /// Its node.
    pub path: PathBuf,
}

impl Device {
    /// The one at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { device: File::open(path)?, path: path.to_owned() })
    }

    /// A loop device over `file`, and what tells whether that has gone. Needs root, and Linux 5.8.
    pub fn attach(file: BorrowedFd<'_>, is_read_only: bool) -> io::Result<(Self, LoopId)> {
        let control = File::open("/dev/loop-control")?;
        let flags = AUTOCLEAR | if is_read_only { READ_ONLY } else { 0 };
        let fd = file.as_raw_fd().cast_unsigned();
        let config = Config { fd, block_size: 512, before_flags: [0; 13], flags, rest: [0; 30] };
        for _ in 0..MOST_TRIES {
            // SAFETY: the request has no argument.
            let number =
                checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) })?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let attached = File::options().read(true).write(true).open(&path).and_then(|device| {
                // SAFETY: the request reads one `loop_config`, which `config` has the size and the layout of.
                checked(unsafe {
                    libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, &raw const config)
                })
                .map(|_| device)
            });
            match attached {
                // It is ENXIO while its last user is leaving.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {}
                attached => return Ok((Self { device: attached?, path }, LoopId::of(number))),
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    }

    /// The offsets of those pages of its first `len` bytes that have been read since its cache was emptied.
    pub fn cached_pages(&self, len: u64) -> io::Result<Vec<u64>> {
        let pages =
            Mapping::new(self.device.as_fd(), 0, len as usize, false, false)?.residency()?;
        let offsets = (0..).step_by(rustix::param::page_size());
        Ok(offsets.zip(pages).filter(|(_, is_in)| *is_in).map(|(at, _)| at).collect())
    }

    /// Writes back what the kernel has cached of it, and forgets that.
    pub fn empty_cache(&self) -> io::Result<()> {
        // SAFETY: the request has no argument.
        checked(unsafe { libc::ioctl(self.device.as_raw_fd(), BLKFLSBUF as _, 0) })?;
        // That spares each page to which a driver has leaked a reference. A change of block size spares none.
        let size = self.ask_of_block_size(BLKBSZGET, 0)?;
        match self.ask_of_block_size(BLKBSZSET, if size == 512 { 1024 } else { 512 }) {
            // Somebody still has it to themselves.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
            changed => changed.and_then(|_| self.ask_of_block_size(BLKBSZSET, size)).map(drop),
        }
    }

    fn ask_of_block_size(&self, request: u32, mut size: libc::c_int) -> io::Result<libc::c_int> {
        // SAFETY: both requests take a pointer to one `int`, whatever size their numbers encode.
        checked(unsafe { libc::ioctl(self.device.as_raw_fd(), request as _, &raw mut size) })?;
        Ok(size)
    }
}
