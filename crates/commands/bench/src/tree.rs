//! Files and directories: their digests, their space, and their place in the page cache.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use brownout_sys::{Mapping, interrupt};
use rustix::fs::{Advice, fadvise};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use crate::Error;

const PAGE: usize = 4096;

#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) sha256: String,
    pub(crate) logical_bytes: u64,
    /// In pages that hold nothing else, or in holes.
    pub(crate) zero_bytes: u64,
}

/// `path` and all under it, in an order that never varies. It follows no link under it.
pub(crate) fn walk(path: &Path) -> impl Iterator<Item = io::Result<DirEntry>> {
    WalkDir::new(path).sort_by_file_name().into_iter().map(|entry| Ok(entry?))
}

impl Survey {
    /// The digest of a tree covers names, kinds, contents and the permission bits in `mode_mask`. That of a file is its SHA-256.
    pub(crate) fn of(path: &Path, mode_mask: u32) -> Result<Self, Error> {
        let (mut this, mut hash) = (Self::default(), Sha256::new());
        // brownout: allow(exists) the walk below says why it cannot be looked at
        if path.is_file() {
            this.sha256 = this.read(path).map_err(Error::at(path))?;
            return Ok(this);
        }
        let is_source = |entry: &DirEntry| {
            mode_mask == ALL_BITS
                || [".git", "__pycache__"].iter().all(|made| entry.file_name() != *made)
        };
        for entry in
            WalkDir::new(path).min_depth(1).sort_by_file_name().into_iter().filter_entry(is_source)
        {
            let entry = entry.map_err(Error::at(path))?;
            let (at, kind) = (entry.path(), entry.file_type());
            let mode = entry.metadata().map_err(Error::at(at))?.mode() & (0o170_000 | mode_mask);
            hash.update(at.strip_prefix(path).unwrap_or(at).as_os_str().as_encoded_bytes());
            hash.update(format!("\0{mode:o}\0"));
            if kind.is_file() {
                hash.update(this.read(at).map_err(Error::at(at))?);
            } else if kind.is_symlink() {
                hash.update(
                    fs::read_link(at).map_err(Error::at(at))?.as_os_str().as_encoded_bytes(),
                );
            }
            hash.update([0]);
        }
        this.sha256 = hex::encode(hash.finalize());
        Ok(this)
    }

    fn read(&mut self, path: &Path) -> io::Result<String> {
        let (mut file, mut hash) =
            (BufReader::with_capacity(1 << 17, File::open(path)?), Sha256::new());
        loop {
            let chunk = file.fill_buf()?;
            if chunk.is_empty() {
                return Ok(hex::encode(hash.finalize()));
            }
            if interrupt::requested() {
                return Err(io::Error::other("interrupted"));
            }
            hash.update(chunk);
            let zeros = chunk.chunks(PAGE).filter(|page| **page == [0; PAGE][..page.len()]);
            self.zero_bytes += zeros.map(|page| page.len() as u64).sum::<u64>();
            let len = chunk.len();
            self.logical_bytes += len as u64;
            file.consume(len);
        }
    }
}

pub(crate) const ALL_BITS: u32 = 0o7777;

/// That of a source or a binary. Of its mode only what git keeps counts.
pub(crate) fn source_digest(path: &Path) -> Result<String, Error> {
    Survey::of(path, 0o100).map(|survey| survey.sha256)
}

/// The space that `path` and all under it take, and the sum of their sizes.
pub(crate) fn space(path: &Path) -> io::Result<[u64; 2]> {
    let mut seen = HashSet::new();
    walk(path).try_fold([0, 0], |[allocated, logical], entry| {
        let found = entry?.metadata()?;
        let is_new = found.nlink() == 1 || seen.insert((found.dev(), found.ino()));
        Ok(if is_new {
            [allocated + found.blocks() * 512, found.len().saturating_add(logical)]
        } else {
            [allocated, logical]
        })
    })
}

pub(crate) fn allocated(path: &Path) -> io::Result<u64> {
    space(path).map(|[allocated, _]| allocated)
}

/// Has the kernel forget the bytes of `file`. Returns how many of its pages are still cached.
pub(crate) fn evict(file: &File) -> io::Result<u64> {
    // Dirty pages are not dropped.
    file.sync_all()?;
    fadvise(file, 0, None, Advice::DontNeed)?;
    match file.metadata()?.len() {
        0 => Ok(0),
        len => Mapping::new(file.as_fd(), 0, len as usize, false, false)?.resident_pages(),
    }
}

/// The files under `dir`, open for reading.
fn files(dir: &Path) -> impl Iterator<Item = io::Result<File>> {
    let is_file = |entry: &io::Result<DirEntry>| {
        entry.as_ref().map_or(true, |entry| entry.file_type().is_file())
    };
    walk(dir).filter(is_file).map(|entry| File::open(entry?.path()))
}

/// Evicts every file under `dir`. Returns how many pages they have, and how many of those are still cached.
pub(crate) fn chill(dir: &Path) -> io::Result<[u64; 2]> {
    files(dir).try_fold([0, 0], |[pages, cached], file| {
        let file = file?;
        Ok([
            pages + file.metadata()?.len().div_ceil(brownout_sys::page_bytes()),
            cached + evict(&file)?,
        ])
    })
}

/// Has every file under `dir` written back, so that no sample pays for that, and reads it.
pub(crate) fn warm(dir: &Path) -> io::Result<()> {
    files(dir).try_for_each(|file| {
        let file = file?;
        file.sync_all()?;
        io::copy(&mut BufReader::with_capacity(1 << 17, file), &mut io::sink()).map(drop)
    })
}
