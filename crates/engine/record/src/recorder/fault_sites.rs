//! Decides which faults a system call can really have, and which path it acts on.
//!
//! A call may fail only as its Linux or POSIX manual page says, or with `EIO` if it reaches the
//! disk.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use brownout_model::FaultKind::{self, *};
use brownout_model::{FaultKindSet, PAGE_BYTES, TreePath};

use super::SyscallRecorder;
use crate::syscalls::{DecodedCall, FileArg, PathArg, TMPFILE_BIT};
use crate::tracee::{Tracee, if_exists};

/// A system call that could be given a fault, and the kinds of fault that it can have.
pub(super) struct FaultCandidate {
    pub(super) call: &'static str,
    /// `None` for a memory allocation.
    pub(super) path: Option<TreePath>,
    pub(super) kinds: FaultKindSet,
    /// How many bytes the call would transfer under a short read or write.
    pub(super) short_len: u64,
}

/// The errors that the call named `call` can return, whatever its arguments.
fn possible_errors(call: &str) -> &'static [FaultKind] {
    match call {
        "open" | "read" => &[Eio, Eintr, Enomem],
        "write" | "fsync" | "fdatasync" | "close" => &[Eio, Enospc, Edquot, Eintr],
        "truncate" => &[Eio, Eintr],
        "fallocate" => &[Eio, Enospc, Eintr],
        "syncfs" => &[Eio, Enospc, Edquot],
        "sync_file_range" => &[Eio, Enospc, Enomem],
        "mkdir" | "mknod" | "symlink" | "link" | "rename" | "setxattr" => {
            &[Eio, Enospc, Edquot, Enomem]
        }
        "readdir" | "msync" | "utime" => &[Eio],
        _ => &[Eio, Enomem],
    }
}

/// How many bytes a short transfer of `len` moves, or 0 if the transfer cannot be shortened.
fn short_len(len: u64, flags: i32) -> u64 {
    let unit = if flags & libc::O_DIRECT == 0 { 1 } else { PAGE_BYTES };
    len / 2 / unit * unit
}

impl SyscallRecorder {
    /// The faults that `call` can have, if it acts on the data directory or allocates memory.
    pub(super) fn fault_candidate(
        &mut self,
        tracee: Tracee,
        name: &'static str,
        call: DecodedCall,
        arguments: [u64; 6],
    ) -> io::Result<Option<FaultCandidate>> {
        let mut extra_kinds: Vec<FaultKind> = Vec::new();
        let mut add = |applies: bool, kinds: &[FaultKind]| {
            extra_kinds.extend(kinds.iter().filter(|_| applies))
        };
        let mut short = 0;
        let descriptor = |fd: i32| PathArg { dir: fd, pointer: 0 };
        let location = match call {
            // `brk(0)` only queries the current break.
            DecodedCall::AllocateMemory { is_brk: true } if arguments[0] == 0 => return Ok(None),
            DecodedCall::AllocateMemory { .. } => {
                return Ok(Some(FaultCandidate {
                    call: "allocate",
                    path: None,
                    kinds: [Enomem].into_iter().collect(),
                    short_len: 0,
                }));
            }
            DecodedCall::Open { at, .. } | DecodedCall::Openat2 { at, .. } => {
                let flags = match call {
                    DecodedCall::Open { flags, .. } => flags,
                    _ => if_exists(tracee.read_words(arguments[2]))?
                        .map_or(0, |[flags]| flags as i32),
                };
                let creates = flags & libc::O_CREAT != 0
                    && tracee.resolve_file(FileArg { at, follow: true })?.is_none();
                add(creates || flags & TMPFILE_BIT != 0, &[Enospc, Edquot]);
                self.locate_target(tracee, FileArg { at, follow: true })?
            }
            DecodedCall::MakeNode(at)
            | DecodedCall::Unlink(at)
            | DecodedCall::Link { to: at, .. } => self.locate(tracee, at)?,
            DecodedCall::Rename { from, to, .. } => {
                self.locate(tracee, to)?.or(self.locate(tracee, from)?)
            }
            DecodedCall::Inspect(target)
            | DecodedCall::Resize { target, .. }
            | DecodedCall::Attr { target, .. } => self.locate_target(tracee, target)?,
            DecodedCall::Fallocate { fd, .. }
            | DecodedCall::SyncFileRange { fd, .. }
            | DecodedCall::Syncfs(fd) => self.locate(tracee, descriptor(fd))?,
            DecodedCall::Sync { fd, .. } => {
                let is_dir = tracee.stat_fd(fd)?.is_some_and(|file| file.is_dir());
                add(true, &[if is_dir { LyingDirSync } else { LyingFileSync }]);
                self.locate(tracee, descriptor(fd))?
            }
            DecodedCall::Msync(addresses) => {
                add(true, &[LyingFileSync]);
                let mut mappings = tracee.mappings()?.into_iter();
                let mapping = mappings.find(|mapping| {
                    mapping.shared && mapping.addresses.overlap(addresses).is_some()
                });
                mapping
                    .and_then(|mapping| self.relative_path(&mapping.path))
                    .map(|path| (path, false))
            }
            DecodedCall::Write { fd, .. }
            | DecodedCall::Read { fd, .. }
            | DecodedCall::Close(fd) => {
                let Some(flags) = self.file_flags(tracee, fd)? else { return Ok(None) };
                match call {
                    // An atomic write is never short.
                    DecodedCall::Write { flags, .. } if flags & libc::RWF_ATOMIC != 0 => {}
                    DecodedCall::Write { source, .. } => {
                        short = short_len(tracee.length(source)?, flags)
                    }
                    DecodedCall::Read { .. } => {
                        let len = self.expected_read_len(tracee, call, arguments)?.unwrap_or(0);
                        add(len > 0, &[CorruptRead]);
                        short = short_len(len, flags);
                    }
                    // `close` reports errors from earlier writes, so a read-only file has none.
                    _ if flags & libc::O_ACCMODE == libc::O_RDONLY => return Ok(None),
                    _ => {}
                }
                add(
                    short > 0,
                    &[if matches!(call, DecodedCall::Read { .. }) {
                        ShortRead
                    } else {
                        ShortWrite
                    }],
                );
                self.locate(tracee, descriptor(fd))?
            }
            DecodedCall::Copy { fd, from, .. } => {
                let (read, to) = (
                    self.expected_read_len(tracee, call, arguments)?,
                    self.file_flags(tracee, fd)?,
                );
                let source = tracee.stat_fd(from.fd)?.filter(fs::Metadata::is_file);
                let len = read.or(source.map(|file| file.len().min(arguments[from.len_argument])));
                short = short_len(len.unwrap_or(0), to.unwrap_or(0));
                add(short > 0 && read.is_some(), &[ShortRead]);
                add(short > 0 && to.is_some(), &[ShortWrite]);
                add(name == "copy" && to.is_some(), &[Enospc]);
                self.locate(tracee, descriptor(if to.is_some() { fd } else { from.fd }))?
            }
            _ => None,
        };
        Ok(location.map(|(path, by_name)| {
            // Only a call that looks up a name can fail with EACCES.
            let kinds = possible_errors(name)
                .iter()
                .copied()
                .chain(extra_kinds)
                .chain(by_name.then_some(Eacces))
                .collect();
            FaultCandidate { call: name, path: Some(path), kinds, short_len: short }
        }))
    }

    /// The open flags of `fd`, if it refers to a regular file in the data directory.
    fn file_flags(&mut self, tracee: Tracee, fd: i32) -> io::Result<Option<i32>> {
        if tracee.stat_fd(fd)?.is_none_or(|file| !file.is_file() || self.log.inode(&file).is_none())
        {
            return Ok(None);
        }
        Ok(self.fd_info(tracee, fd)?.map(|fd_info| fd_info.flags))
    }

    /// The path of `at` in the data directory, if it is there, and whether the call looks up a
    /// name. The path need not exist.
    fn locate(&self, tracee: Tracee, at: PathArg) -> io::Result<Option<(TreePath, bool)>> {
        self.locate_target(tracee, FileArg { at, follow: false })
    }

    /// Like [`Self::locate`]. A followed symlink outside the data directory counts as its target.
    fn locate_target(
        &self,
        tracee: Tracee,
        target: FileArg,
    ) -> io::Result<Option<(TreePath, bool)>> {
        let location = |follow: bool| -> io::Result<_> {
            let path = tracee.absolute_path(target.at, follow)?;
            Ok(path.and_then(|(path, by_name)| Some((self.relative_path(&path)?, by_name))))
        };
        match location(false)? {
            None if target.follow => location(true),
            found => Ok(found),
        }
    }

    /// `path` relative to the data directory, if it is under that directory.
    fn relative_path(&self, path: &Path) -> Option<TreePath> {
        let mut normalized = PathBuf::new();
        for part in path.components() {
            if part == Component::ParentDir {
                normalized.pop();
            } else {
                normalized.push(part);
            }
        }
        let inside = normalized.strip_prefix(&self.dir).ok()?.as_os_str().as_bytes();
        Some(TreePath::new(inside.strip_suffix(b" (deleted)").unwrap_or(inside)))
    }
}
