//! Disk images, as files or in memory, and the block devices that expose them.

use std::convert::identity;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use brownout_dirtree::read_data_pages;
use brownout_model::{ByteSpan, FileContent, PAGE_BYTES};
use brownout_sys::BlockDevice;
use bytes::Bytes;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::{Error, MountSandbox};

const CHUNK_BYTES: u64 = 1 << 20;
/// The maximum amount of nonzero data in an image that is read into memory.
const MAX_STORED_BYTES: u64 = 8 << 30;

/// A block device for testing, and the image file that holds its contents.
#[derive(Debug)]
pub struct ImageDisk {
    /// The device that the filesystem driver is given.
    pub device: BlockDevice,
    /// The file that backs the device.
    pub image: File,
    /// The device's size in bytes.
    pub size: u64,
}

/// Returns a unique name for a loop device's backing file. The Btrfs tools treat two loop devices
/// as the same device if their files have the same name.
pub(crate) fn unique_name() -> String {
    static NEXT_ID: AtomicU32 = AtomicU32::new(0);
    format!("brownout-{}-{}", std::process::id(), NEXT_ID.fetch_add(1, Ordering::Relaxed))
}

/// Creates an anonymous in-memory file of `size` zero bytes.
pub fn memory_file(size: u64) -> io::Result<File> {
    let file = File::from(memfd_create(unique_name(), MemfdFlags::CLOEXEC)?);
    file.set_len(size).map(|()| file)
}

pub(crate) fn punch_hole(file: &File, span: ByteSpan) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, flags, span.start, span.len())?)
}

/// Reads `file` into memory. Holes and all-zero pages take no space.
pub fn read_image(file: &File) -> io::Result<FileContent> {
    const PAGE: usize = PAGE_BYTES as usize;
    let (size, mut content, mut stored) = (file.metadata()?.len(), FileContent::default(), 0);
    read_data_pages(file, size, identity, |start, bytes| {
        for (page, offset) in bytes.chunks(PAGE).zip((start..).step_by(PAGE)) {
            if page != &[0; PAGE][..page.len()] {
                content.write(offset, &Bytes::copy_from_slice(page));
                stored += PAGE_BYTES;
            }
        }
        let too_large = "the image has more than 8 GiB of data, which is the limit";
        if stored > MAX_STORED_BYTES { Err(io::Error::other(too_large)) } else { Ok(()) }
    })?;
    content.set_size(size);
    Ok(content)
}

/// Writes `content` into `file`, which must be empty or all zeros.
pub fn write_image(content: &FileContent, file: &File) -> io::Result<()> {
    file.set_len(content.size())?;
    let mut chunks = content.nonzero_runs().into_iter().flat_map(|run| run.chunks(CHUNK_BYTES));
    chunks.try_for_each(|chunk| file.write_all_at(&content.read(chunk), chunk.start))
}

/// Replaces the contents of `file` with `content`, which must have the same size.
pub fn replace_image(content: &FileContent, file: &File) -> io::Result<()> {
    punch_hole(file, ByteSpan::at(0, file.metadata()?.len()))?;
    write_image(content, file)
}

/// Copies `from` into the empty file `to`, preserving holes.
pub fn copy_image(from: &File, to: &File) -> io::Result<()> {
    let size = from.metadata()?.len();
    to.set_len(size)?;
    read_data_pages(from, size, identity, |offset, bytes| to.write_all_at(bytes, offset))
}

impl ImageDisk {
    /// Creates a zeroed disk of `size` bytes in memory. Only the written parts use memory.
    pub fn in_memory(sandbox: &MountSandbox, size: u64) -> Result<Self, Error> {
        Self::from_file(sandbox, memory_file(size)?, false)
    }

    /// Creates a zeroed disk of `size` bytes, backed by a new file at `path`.
    pub fn create(sandbox: &MountSandbox, path: &Path, size: u64) -> Result<Self, Error> {
        let image = File::create_new(path).and_then(|image| image.set_len(size).map(|()| image));
        Self::from_file(sandbox, image.map_err(|cause| sandbox.scratch_error(cause))?, false)
    }

    /// Attaches a loop device to the existing file `image`.
    pub fn from_file(sandbox: &MountSandbox, image: File, read_only: bool) -> Result<Self, Error> {
        let device = sandbox.attach_loop(&image, read_only)?;
        Ok(Self { device, size: image.metadata()?.len(), image })
    }

    /// Inside a guest, opens the `size`-byte disk at `path` that the host provides.
    pub fn open_in_guest(path: &Path, size: u64) -> Result<Self, Error> {
        Ok(Self { device: BlockDevice::open(path)?, image: File::open(path)?, size })
    }

    /// Writes the device's cached data to the image, and drops the cache. The disk must not be
    /// mounted.
    pub fn flush_cache(&self) -> Result<(), Error> {
        Ok(self.device.drop_cache()?)
    }

    /// Reads the image. Writes that are still in the device's cache are not included.
    pub fn content(&self) -> Result<FileContent, Error> {
        Ok(read_image(&self.image)?)
    }

    /// Replaces the disk's contents. The cost depends on the nonzero data, not on the disk's size.
    pub fn load(&self, content: &FileContent) -> Result<(), Error> {
        self.flush_cache()?;
        replace_image(content, &self.image)?;
        self.flush_cache()
    }
}
