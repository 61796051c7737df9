//! Questions about a stopped thread: its memory, its descriptors and what its paths lead to.
//!
//! An answer of `None` means that the call under way cannot succeed either, or that the thread has
//! been killed. Anything else that keeps us from looking is an error.

mod paths;

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use brownout_dirtree::Identity;
use brownout_model::Span;
use brownout_sys::page_bytes;
use brownout_sys::ptrace::Tid;

use crate::calls::{Source, Target};

const PATH_MAX: usize = 4096;

/// Turns the errors that mean "no such thing" into `None`.
pub(crate) fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use libc::{EFAULT, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, ESRCH};
    match result {
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(ENOENT | ENOTDIR | ELOOP | ENAMETOOLONG | EFAULT | ESRCH)
            ) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// An open file's position and flags.
#[derive(Clone, Copy)]
pub(crate) struct Description {
    pub(crate) position: u64,
    pub(crate) flags: i32,
}

/// One line of a process's memory map.
pub(crate) struct Mapping {
    pub(crate) addresses: Span,
    pub(crate) writable: bool,
    pub(crate) executable: bool,
    pub(crate) shared: bool,
    pub(crate) offset: u64,
    /// The device and inode as the map gives them, which on some filesystems is not as `stat` does.
    pub(crate) file: String,
    pub(crate) path: PathBuf,
}

#[derive(Clone, Copy)]
pub(crate) struct Tracee(pub(crate) Tid);

impl Tracee {
    pub(crate) fn proc(self, entry: impl std::fmt::Display) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
    }

    /// A path that leads us to whatever `fd` is open on, even if that has no name.
    pub(crate) fn descriptor(self, fd: i32) -> PathBuf {
        if fd == libc::AT_FDCWD { self.proc("cwd") } else { self.proc(format_args!("fd/{fd}")) }
    }

    pub(crate) fn stat_descriptor(self, fd: i32) -> io::Result<Option<Metadata>> {
        if fd < 0 { Ok(None) } else { found(fs::metadata(self.descriptor(fd))) }
    }

    /// Reads a file that `/proc/TID/fdinfo` holds. It may be read again and again.
    pub(crate) fn description(info: &File) -> io::Result<Description> {
        let mut text = [0; 96];
        let len = info.read_at(&mut text, 0)?;
        let mut words = str::from_utf8(&text[..len]).unwrap_or_default().split_ascii_whitespace();
        let position = words.nth(1).and_then(|word| word.parse().ok());
        let flags = words.nth(1).and_then(|word| i32::from_str_radix(word, 8).ok());
        position
            .zip(flags)
            .map(|(position, flags)| Description { position, flags })
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Exactly `buffer.len()` bytes of its memory.
    pub(crate) fn read(self, address: u64, buffer: &mut [u8]) -> io::Result<()> {
        if buffer.is_empty() || self.0.read_memory(address, buffer)? == buffer.len() {
            return Ok(());
        }
        Err(io::Error::from_raw_os_error(libc::EFAULT))
    }

    pub(crate) fn words<const N: usize>(self, address: u64) -> io::Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.read(address, words.as_flattened_mut()).map(|()| words.map(u64::from_ne_bytes))
    }

    /// The address and the length of each piece of `source`.
    pub(crate) fn pieces(self, source: Source) -> io::Result<Vec<[u64; 2]>> {
        match source {
            Source::Buffer { pointer, len } => Ok(vec![[pointer, len]]),
            Source::Vector { pointer, count } => (0..count.min(libc::UIO_MAXIOV as u64))
                .map(|n| self.words(pointer.wrapping_add(16 * n)))
                .collect(),
        }
    }

    /// How many bytes `source` describes.
    pub(crate) fn length(self, source: Source) -> io::Result<u64> {
        Ok(found(self.pieces(source))?
            .iter()
            .flatten()
            .fold(0, |sum: u64, [_, len]| sum.saturating_add(*len)))
    }

    /// The first `most` bytes that `source` describes.
    pub(crate) fn gather(self, source: Source, most: u64) -> io::Result<Vec<u8>> {
        let pieces = self.pieces(source)?;
        let mut bytes = vec![
            0;
            pieces.iter().fold(0, |sum: u64, [_, len]| sum.saturating_add(*len)).min(most)
                as usize
        ];
        let mut rest = bytes.as_mut_slice();
        for [address, len] in pieces {
            let (piece, after) = rest.split_at_mut(rest.len().min(len as usize));
            self.read(address, piece)?;
            rest = after;
        }
        Ok(bytes)
    }

    pub(crate) fn string(self, address: u64) -> io::Result<Option<Vec<u8>>> {
        for len in [256, PATH_MAX] {
            let mut bytes = vec![0; len];
            let Some(read) = found(self.0.read_memory(address, &mut bytes))? else { break };
            if let Some(end) = bytes[..read].iter().position(|&byte| byte == 0) {
                bytes.truncate(end);
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// What `path` leads to, if the thread itself may look.
    pub(crate) fn stat(self, path: &Path, follow: bool) -> io::Result<Option<Metadata>> {
        match found(if follow { fs::metadata(path) } else { fs::symlink_metadata(path) }) {
            // If we may look into the thread at all, then it is the path that is closed, to both of us.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                found(fs::read_link(self.proc("cwd"))).map(|_| None)
            }
            stat => stat,
        }
    }

    /// The file that `target` means, a path that leads to it, and whether that must be followed.
    pub(crate) fn target(self, target: Target) -> io::Result<Option<(Metadata, PathBuf, bool)>> {
        let path = if target.follow { self.followed_path(target.at) } else { self.path(target.at) };
        let Some(path) = path? else { return Ok(None) };
        let follow = target.follow || path == self.descriptor(target.at.dir);
        Ok(self.stat(&path, follow)?.map(|metadata| (metadata, path, follow)))
    }

    /// Its process's memory map. It is empty if the process has gone.
    pub(crate) fn mappings(self) -> io::Result<Vec<Mapping>> {
        let text = found(fs::read(self.proc("maps")))?.unwrap_or_default();
        let parse = |line: &[u8]| {
            let mut fields = line.splitn(6, |&byte| byte == b' ');
            let mut field = || str::from_utf8(fields.next()?).ok();
            let hex = |text: &str| u64::from_str_radix(text, 16).ok();
            let ((start, end), access, offset) = (field()?.split_once('-')?, field()?, field()?);
            Some(Mapping {
                addresses: Span { start: hex(start)?, end: hex(end)? },
                writable: access.contains('w'),
                executable: access.contains('x'),
                shared: access.contains('s'),
                offset: hex(offset)?,
                file: format!("{} {}", field()?, field()?),
                path: OsString::from_vec(fields.next()?.trim_ascii_start().to_vec()).into(),
            })
        };
        Ok(text.split(|&byte| byte == b'\n').filter_map(parse).collect())
    }

    /// The parts of files that it can store to, or `msync`, at `addresses`. Each file is given as
    /// [`Mapping::file`].
    ///
    /// A `MAP_SHARED` mapping of a read-only descriptor is listed as shared too. The kernel does
    /// not give it `VM_SHARED`, so `msync` skips it and returns 0.
    pub(crate) fn shared_ranges(self, addresses: Span) -> io::Result<Vec<(String, Span)>> {
        let addresses =
            Span::at(addresses.start, addresses.len().min(1 << 60).next_multiple_of(page_bytes()));
        let mut ranges = Vec::new();
        for mapping in self.mappings()?.into_iter().filter(|mapping| mapping.shared) {
            let Some(part) = mapping.addresses.overlap(addresses) else { continue };
            if mapping.writable || self.has_writable_descriptor(&mapping)? {
                let offset = mapping.offset + part.start - mapping.addresses.start;
                ranges.push((mapping.file, Span::at(offset, part.len())));
            }
        }
        Ok(ranges)
    }

    /// Whether `mapping` was made through a descriptor that is open for writing. The mode of its
    /// link in `map_files` says so, and reading that takes no privilege.
    fn has_writable_descriptor(self, mapping: &Mapping) -> io::Result<bool> {
        let Span { start, end } = mapping.addresses;
        let link =
            found(fs::symlink_metadata(self.proc(format_args!("map_files/{start:x}-{end:x}"))));
        Ok(link?.is_some_and(|link| link.mode() & libc::S_IWUSR != 0))
    }

    /// Whether its stdin is a pipe that the workload made, as that of `cat` is in `app | cat`.
    /// `given` is what the session's programs were given as their stdin.
    pub(crate) fn reads_inner_pipe(self, given: &[Identity]) -> io::Result<bool> {
        Ok(self.stat_descriptor(0)?.is_some_and(|stdin| {
            stdin.file_type().is_fifo() && !given.contains(&Identity::from(&stdin))
        }))
    }

    /// The thread that leads its process.
    pub(crate) fn leader(self) -> io::Result<Tid> {
        Ok(self.relative(b"Tgid:\t")?.unwrap_or(self.0))
    }

    pub(crate) fn parent(self) -> io::Result<Option<Tid>> {
        self.relative(b"PPid:\t")
    }

    fn relative(self, label: &[u8]) -> io::Result<Option<Tid>> {
        let status = found(fs::read(self.proc("status")))?.unwrap_or_default();
        let field = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(label));
        Ok(field.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()).map(Tid))
    }
}
