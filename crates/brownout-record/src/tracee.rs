//! Questions about a stopped thread: its memory, its descriptors and what its paths lead to.
//!
//! An answer of `None` means that the call under way cannot succeed either, or that the thread has
//! been killed. Anything else that keeps us from looking is an error.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use brownout_disk::Identity;
use brownout_model::Span;
use brownout_sys::ptrace::Tid;

use crate::calls::{At, Source, Target};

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

    /// A path that leads us where `at` leads the thread.
    pub(crate) fn path(self, at: At) -> io::Result<Option<PathBuf>> {
        let given = if at.pointer == 0 { Some(Vec::new()) } else { self.string(at.pointer)? };
        Ok(given.map(|given| self.resolve(at.dir, given)))
    }

    /// As [`Self::path`], for a path whose root is the directory that it starts from.
    pub(crate) fn rooted_path(self, at: At) -> io::Result<Option<PathBuf>> {
        Ok(self
            .string(at.pointer)?
            .map(|given| self.resolve(at.dir, [b"./".as_slice(), &given].concat())))
    }

    pub(crate) fn resolve(self, dir: i32, given: Vec<u8>) -> PathBuf {
        let given = PathBuf::from(OsString::from_vec(given));
        // These mean the process that asks, and that would be us.
        const PERSONAL: [(&str, &str); 7] = [
            ("/proc/self", "."),
            ("/proc/thread-self", "."),
            ("/dev/fd", "fd"),
            ("/dev/stdin", "fd/0"),
            ("/dev/stdout", "fd/1"),
            ("/dev/stderr", "fd/2"),
            ("/", "root"),
        ];
        let personal = PERSONAL
            .iter()
            .find_map(|(prefix, entry)| Some((self.proc(entry), given.strip_prefix(prefix).ok()?)));
        let (base, rest) = personal.unwrap_or_else(|| (self.descriptor(dir), &given));
        // Collecting drops a final `/`, which would have a link followed.
        base.join(rest).components().collect()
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
        let Some(path) = self.path(target.at)? else { return Ok(None) };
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
                executable: access.contains('x'),
                shared: access.contains('s'),
                offset: hex(offset)?,
                file: format!("{} {}", field()?, field()?),
                path: OsString::from_vec(fields.next()?.trim_ascii_start().to_vec()).into(),
            })
        };
        Ok(text.split(|&byte| byte == b'\n').filter_map(parse).collect())
    }

    /// Whether its stdin is a pipe that the workload made, as that of `cat` is in `app | cat`.
    pub(crate) fn reads_inner_pipe(self) -> io::Result<bool> {
        let ours = found(fs::metadata("/proc/self/fd/0"))?.map(|ours| Identity::from(&ours));
        Ok(self.stat_descriptor(0)?.is_some_and(|stdin| {
            stdin.file_type().is_fifo() && Some(Identity::from(&stdin)) != ours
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
