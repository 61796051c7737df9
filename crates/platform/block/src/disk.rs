//! An image, and the loop device over it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use brownout_model::{Content, PAGE_BYTES, Span};
use brownout_sys::Device;
use bytes::Bytes;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::{Dock, Error};

const CHUNK_BYTES: u64 = 1 << 20;
/// The most that an image may hold beside zeros, if it is to be kept in memory.
const MOST_STORED_BYTES: u64 = 8 << 30;

/// A block device that brownout made.
#[derive(Debug)]
pub struct Disk {
    /// What a driver is given.
    pub device: Device,
    /// What holds its bytes.
    pub image: File,
    /// In bytes.
    pub size: u64,
}

/// A name for the file under a loop device. Btrfs's tools take two whose files have one name for one device.
pub(crate) fn unique_name() -> String {
    static MADE: AtomicU32 = AtomicU32::new(0);
    format!("brownout-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed))
}

/// A file of `size` zeros, in memory.
pub fn memory_file(size: u64) -> io::Result<File> {
    let file = File::from(memfd_create(unique_name(), MemfdFlags::CLOEXEC)?);
    file.set_len(size).map(|()| file)
}

pub(crate) fn punch(file: &File, span: Span) -> io::Result<()> {
    Ok(fallocate(
        file,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        span.start,
        span.len(),
    )?)
}

/// The bytes of `file`. Its holes and its pages of zeros cost nothing.
pub fn read_image(file: &File) -> io::Result<Content> {
    let (size, mut content, mut stored) = (file.metadata()?.len(), Content::default(), 0);
    let extents = brownout_dirtree::data_extents(file, size)?.into_iter();
    let mut bytes = Vec::new();
    for chunk in extents
        .filter_map(|extent| extent.widened(PAGE_BYTES).overlap(Span::at(0, size)))
        .flat_map(|extent| extent.chunks(CHUNK_BYTES))
    {
        bytes.resize(chunk.len() as usize, 0);
        file.read_exact_at(&mut bytes, chunk.start)?;
        for (page, offset) in
            bytes.chunks(PAGE_BYTES as usize).zip((chunk.start..).step_by(PAGE_BYTES as usize))
        {
            if page != &[0; PAGE_BYTES as usize][..page.len()] {
                content.write(offset, &Bytes::copy_from_slice(page));
                stored += PAGE_BYTES;
            }
        }
        if stored > MOST_STORED_BYTES {
            return Err(io::Error::other("it holds more than the limit of 8 GiB"));
        }
    }
    content.set_size(size);
    Ok(content)
}

/// Writes `content` into `file`, which holds only zeros.
pub fn write_image(content: &Content, file: &File) -> io::Result<()> {
    file.set_len(content.size())?;
    let mut chunks = content.stored().into_iter().flat_map(|run| run.chunks(CHUNK_BYTES));
    chunks.try_for_each(|chunk| file.write_all_at(&content.read(chunk), chunk.start))
}

/// Has `file`, which is of the same size, hold `content` instead.
pub fn replace_image(content: &Content, file: &File) -> io::Result<()> {
    punch(file, Span::at(0, file.metadata()?.len()))?;
    write_image(content, file)
}

/// Copies `from` into the empty file `to`, with holes where it has holes.
pub fn copy_image(from: &File, to: &File) -> io::Result<()> {
    let (size, mut bytes) = (from.metadata()?.len(), Vec::new());
    to.set_len(size)?;
    brownout_dirtree::data_extents(from, size)?
        .into_iter()
        .flat_map(|extent| extent.chunks(CHUNK_BYTES))
        .try_for_each(|chunk| {
            bytes.resize(chunk.len() as usize, 0);
            from.read_exact_at(&mut bytes, chunk.start)?;
            to.write_all_at(&bytes, chunk.start)
        })
}

impl Disk {
    /// One of `size` zeros, which takes as much memory as is written to it.
    pub fn in_memory(dock: &Dock, size: u64) -> Result<Self, Error> {
        Self::over(dock, memory_file(size)?, false)
    }

    /// One of `size` zeros, in the new file `path`.
    pub fn create(dock: &Dock, path: &Path, size: u64) -> Result<Self, Error> {
        let image = File::create_new(path).and_then(|image| image.set_len(size).map(|()| image));
        Self::over(dock, image.map_err(|cause| dock.unusable(cause))?, false)
    }

    /// One whose bytes are those of `image`.
    pub fn over(dock: &Dock, image: File, is_read_only: bool) -> Result<Self, Error> {
        Ok(Self {
            device: dock.attach(&image, is_read_only)?,
            size: image.metadata()?.len(),
            image,
        })
    }

    /// The disk of `size` bytes at `path`, which brownout gave to the guest that this runs in.
    pub fn of_guest(path: &Path, size: u64) -> Result<Self, Error> {
        Ok(Self { device: Device::open(path)?, image: File::open(path)?, size })
    }

    /// Brings the image up to date, and has the next read come from it. Nothing may have it mounted.
    pub fn settle(&self) -> Result<(), Error> {
        Ok(self.device.empty_cache()?)
    }

    /// What has reached the image.
    pub fn content(&self) -> Result<Content, Error> {
        Ok(read_image(&self.image)?)
    }

    /// Replaces all that it holds. That costs what is not zeros, whatever its size.
    pub fn load(&self, content: &Content) -> Result<(), Error> {
        self.settle()?;
        replace_image(content, &self.image)?;
        self.settle()
    }
}
