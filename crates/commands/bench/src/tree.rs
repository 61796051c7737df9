//! Hashes directory trees, measures their disk usage, and evicts files from the page cache.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use brownout_report::sha256_of_chunks;
use brownout_sys::{AtPath, FileMapping, interrupt};
use rustix::fs::{Advice, fadvise};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use crate::Error;

const PAGE: usize = 4096;

/// The digest of a file or a directory tree, and how many bytes its files hold.
#[derive(Default)]
pub(crate) struct TreeDigest {
    pub(crate) sha256: String,
    pub(crate) logical_bytes: u64,
    /// The bytes in pages that are all zeros, including holes.
    pub(crate) zero_bytes: u64,
}

/// Walks `path` and everything under it in name order, without following symlinks below it.
pub(crate) fn walk(path: &Path) -> impl Iterator<Item = io::Result<DirEntry>> {
    WalkDir::new(path).sort_by_file_name().into_iter().map(|entry| Ok(entry?))
}

impl TreeDigest {
    /// Hashes a file or a tree. A file's digest is its SHA-256. A tree's digest covers names, file
    /// types, contents and the permission bits in `mode_mask`.
    pub(crate) fn of(path: &Path, mode_mask: u32) -> Result<Self, Error> {
        let (mut this, mut hash) = (Self::default(), Sha256::new());
        // brownout: allow(exists) if the path cannot be examined, the walk below reports why
        if path.is_file() {
            this.sha256 = this.hash_file(path).at(path)?;
            return Ok(this);
        }
        let is_source = |entry: &DirEntry| {
            mode_mask == ALL_MODE_BITS
                || [".git", "__pycache__"].iter().all(|generated| entry.file_name() != *generated)
        };
        let entries = WalkDir::new(path).min_depth(1).sort_by_file_name();
        for entry in entries.into_iter().filter_entry(is_source) {
            let entry = entry.at(path)?;
            let (entry_path, kind) = (entry.path(), entry.file_type());
            let mode = entry.metadata().at(entry_path)?.mode() & (0o170_000 | mode_mask);
            let name = entry_path.strip_prefix(path).unwrap_or(entry_path);
            hash.update(name.as_os_str().as_encoded_bytes());
            hash.update(format!("\0{mode:o}\0"));
            if kind.is_file() {
                hash.update(this.hash_file(entry_path).at(entry_path)?);
            } else if kind.is_symlink() {
                let target = fs::read_link(entry_path).at(entry_path)?;
                hash.update(target.as_os_str().as_encoded_bytes());
            }
            hash.update([0]);
        }
        this.sha256 = hex::encode(hash.finalize());
        Ok(this)
    }

    fn hash_file(&mut self, path: &Path) -> io::Result<String> {
        sha256_of_chunks(path, |chunk| {
            if interrupt::is_requested() {
                return Err(io::Error::other("interrupted"));
            }
            let zeros = chunk.chunks(PAGE).filter(|page| **page == [0; PAGE][..page.len()]);
            self.zero_bytes += zeros.map(|page| page.len() as u64).sum::<u64>();
            self.logical_bytes += chunk.len() as u64;
            Ok(())
        })
    }
}

/// A mode mask that keeps every permission bit. With any other mask, `.git` and `__pycache__` are
/// left out of a digest.
pub(crate) const ALL_MODE_BITS: u32 = 0o7777;

/// The digest of a source or a binary. Only the owner's execute bit counts, as in git.
pub(crate) fn source_digest(path: &Path) -> Result<String, Error> {
    TreeDigest::of(path, 0o100).map(|survey| survey.sha256)
}

/// The allocated bytes and the logical bytes of the tree at `path`. Hard links count once.
pub(crate) fn disk_usage(path: &Path) -> io::Result<[u64; 2]> {
    let (mut allocated, mut logical) = (0, 0_u64);
    let mut seen = HashSet::new();
    for entry in walk(path) {
        let metadata = entry?.metadata()?;
        if metadata.nlink() == 1 || seen.insert((metadata.dev(), metadata.ino())) {
            allocated += metadata.blocks() * 512;
            logical = logical.saturating_add(metadata.len());
        }
    }
    Ok([allocated, logical])
}

pub(crate) fn allocated_bytes(path: &Path) -> io::Result<u64> {
    disk_usage(path).map(|[allocated, _]| allocated)
}

/// Evicts `file` from the page cache. Returns how many of its pages are still cached.
pub(crate) fn evict(file: &File) -> io::Result<u64> {
    // Sync first, because `POSIX_FADV_DONTNEED` does not drop dirty pages.
    file.sync_all()?;
    fadvise(file, 0, None, Advice::DontNeed)?;
    match file.metadata()?.len() {
        0 => Ok(0),
        len => FileMapping::new(file.as_fd(), 0, len as usize, false, false)?.resident_pages(),
    }
}
