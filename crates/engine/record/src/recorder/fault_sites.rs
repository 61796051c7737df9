//! Decides which faults a system call can really have, and which path it acts on.
//!
//! A call may fail only as its Linux or POSIX manual page says, or with `EIO` if it reaches the
//! disk.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use brownout_model::FaultKind::{self, *};
use brownout_model::{ByteSpan, FaultKindSet, PAGE_BYTES, Transfer, TreePath, len_that_fits};

use super::SyscallRecorder;
use crate::syscalls::Call::*;
use crate::syscalls::{AttrKind, Call, FileArg, PathArg, TMPFILE_BIT};
use crate::tracee::Tracee;

/// A system call that could be given a fault, and the kinds of fault that it can have.
pub(super) struct FaultCandidate {
    /// `None` for a memory allocation.
    pub(super) path: Option<TreePath>,
    pub(super) kinds: FaultKindSet,
    pub(super) transfer: Transfer,
    /// How many bytes the call would transfer under a short read or write.
    pub(super) short_len: u64,
}

/// A path in the data directory, and whether the call reaches it by looking up a name.
type Location = (TreePath, bool);

/// The errors that `call` can return, whatever file it acts on.
fn possible_errors(call: Call) -> &'static [FaultKind] {
    match call {
        Open { .. } | Openat2 { .. } | Read { .. } => &[Eio, Eintr, Enomem],
        Write { .. } | Sync { .. } | Close(_) => &[Eio, Enospc, Edquot, Eintr],
        Resize { .. } => &[Eio, Eintr],
        Fallocate { .. } => &[Eio, Enospc, Eintr],
        Syncfs(_) => &[Eio, Enospc, Edquot],
        SyncFileRange { .. } => &[Eio, Enospc, Enomem],
        MakeNode(_) | Link { .. } | Rename { .. } | Attr(_, AttrKind::SetXattr) => {
            &[Eio, Enospc, Edquot, Enomem]
        }
        ListDir(_) | Msync(_) | Attr(_, AttrKind::Mtime) => &[Eio],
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
        call: Call,
    ) -> io::Result<Option<FaultCandidate>> {
        let mut kinds = possible_errors(call).to_vec();
        let mut add = |applies: bool, kind: FaultKind| {
            if applies {
                kinds.push(kind)
            }
        };
        let (mut short, mut transfer) = (0, Transfer::None);
        let location = match call {
            Brk(1..) | MapMemory => {
                let kinds = [Enomem].into_iter().collect();
                return Ok(Some(FaultCandidate { path: None, kinds, transfer, short_len: 0 }));
            }
            Open { at, .. } | Openat2 { at, .. } => {
                let flags = match call {
                    Openat2 { how, .. } => tracee.read_word(how)?.unwrap_or(0) as i32,
                    Open { flags, .. } => flags,
                    _ => 0,
                };
                let target = FileArg { at, follow: true };
                let creates = flags & TMPFILE_BIT != 0
                    || (flags & libc::O_CREAT != 0 && tracee.stat_file(target)?.is_none());
                add(creates, Enospc);
                add(creates, Edquot);
                self.locate_target(tracee, target)?
            }
            MakeNode(at) | Unlink(at) | Link { to: at, .. } => self.locate(tracee, at)?,
            Rename { from, to, .. } => self.locate(tracee, to)?.or(self.locate(tracee, from)?),
            Inspect(target) | Resize { target, .. } | Attr(target, _) => {
                self.locate_target(tracee, target)?
            }
            Fallocate { fd, .. } => {
                transfer = Transfer::Write;
                self.locate(tracee, PathArg::of_fd(fd))?
            }
            ListDir(fd) | SyncFileRange { fd, .. } | Syncfs(fd) => {
                self.locate(tracee, PathArg::of_fd(fd))?
            }
            Sync { fd, .. } => {
                let is_dir = tracee.stat_fd(fd)?.is_some_and(|file| file.is_dir());
                add(is_dir, LyingDirSync);
                add(!is_dir, LyingFileSync);
                self.locate(tracee, PathArg::of_fd(fd))?
            }
            Msync(addresses) => {
                add(true, LyingFileSync);
                let mut shared = tracee.mappings()?.into_iter().filter(|mapping| mapping.shared);
                let mapping = shared.find(|mapping| mapping.addresses.overlap(addresses).is_some());
                mapping.and_then(|mapping| Some((self.relative_path(&mapping.path)?, false)))
            }
            Write { fd, .. } | Read { fd, .. } | Close(fd) => {
                let Some(flags) = self.file_flags(tracee, fd)? else { return Ok(None) };
                match call {
                    // An atomic write is never short.
                    Write { flags, .. } if flags & libc::RWF_ATOMIC != 0 => {
                        transfer = Transfer::Write
                    }
                    Write { source, offset, flags: rwf_flags, .. } => {
                        let len = tracee.length(source)?;
                        transfer = self.write_transfer(tracee, fd, offset, len, rwf_flags)?;
                        short = short_len(len, flags);
                        add(short > 0, ShortWrite);
                    }
                    Read { .. } => {
                        let span = self.expected_read(tracee, call)?.map(|(_, span)| span);
                        transfer = span.map_or(Transfer::None, Transfer::Read);
                        let len = span.map_or(0, ByteSpan::len);
                        short = short_len(len, flags);
                        add(len > 0, CorruptRead);
                        add(short > 0, ShortRead);
                    }
                    // `close` reports errors from earlier writes, so a read-only file has none.
                    _ if flags & libc::O_ACCMODE == libc::O_RDONLY => return Ok(None),
                    _ => {}
                }
                self.locate(tracee, PathArg::of_fd(fd))?
            }
            Copy { fd, from, pointer, .. } => {
                let reads_data = self.data_file(tracee, from.fd)?.is_some();
                let to = self.file_flags(tracee, fd)?;
                // How much a pipe or a socket will deliver is unknown.
                let span = match tracee.stat_fd(from.fd)?.filter(fs::Metadata::is_file) {
                    Some(source) => self.read_span(tracee, call, &source)?,
                    None => None,
                };
                let len = span.map_or(0, ByteSpan::len);
                short = short_len(len, to.unwrap_or(0));
                add(short > 0 && reads_data, ShortRead);
                add(short > 0 && to.is_some(), ShortWrite);
                // A copy passes on the errors of its write, though not every manual page says so.
                add(to.is_some(), Enospc);
                add(to.is_some(), Edquot);
                transfer = self.write_transfer(tracee, fd, tracee.read_word(pointer)?, len, 0)?;
                self.locate(tracee, PathArg::of_fd(if to.is_some() { fd } else { from.fd }))?
            }
            _ => None,
        };
        let Some((path, by_name)) = location else { return Ok(None) };
        // Only a call that looks up a name can fail with EACCES.
        add(by_name, Eacces);
        let kinds = kinds.into_iter().collect();
        Ok(Some(FaultCandidate { path: Some(path), kinds, transfer, short_len: short }))
    }

    /// What a disk that fills can do to a write of `len` bytes to `fd`, with these `RWF_` flags.
    fn write_transfer(
        &mut self,
        tracee: Tracee,
        fd: i32,
        offset: Option<u64>,
        len: u64,
        flags: i32,
    ) -> io::Result<Transfer> {
        let Some(file) = self.data_file(tracee, fd)? else { return Ok(Transfer::None) };
        let Some(fd_info) = self.fd_info(tracee, fd)? else { return Ok(Transfer::None) };
        let offset =
            if fd_info.appends(flags) { file.len() } else { offset.unwrap_or(fd_info.position) };
        let is_direct = fd_info.flags & libc::O_DIRECT != 0;
        let fits = len_that_fits(ByteSpan::at(offset, len), file.len(), is_direct);
        Ok(fits.map_or(Transfer::Write, Transfer::PartialWrite))
    }

    /// The open flags of `fd`, if it refers to a regular file in the data directory.
    fn file_flags(&mut self, tracee: Tracee, fd: i32) -> io::Result<Option<i32>> {
        if self.data_file(tracee, fd)?.is_none() {
            return Ok(None);
        }
        Ok(self.fd_info(tracee, fd)?.map(|fd_info| fd_info.flags))
    }

    /// The location of `at`, if it is in the data directory. The path need not exist.
    fn locate(&self, tracee: Tracee, at: PathArg) -> io::Result<Option<Location>> {
        self.locate_target(tracee, FileArg { at, follow: false })
    }

    /// Like [`Self::locate`]. A followed symlink outside the data directory counts as its target.
    fn locate_target(&self, tracee: Tracee, target: FileArg) -> io::Result<Option<Location>> {
        let location = |follow: bool| -> io::Result<_> {
            let path = tracee.absolute_path(target.at, follow)?;
            Ok(path.and_then(|(path, by_name)| Some((self.relative_path(&path)?, by_name))))
        };
        match location(false)? {
            None if target.follow => location(true),
            found => Ok(found),
        }
    }

    /// The path in the tree of `path`, if it is under the data directory or an extra directory.
    fn relative_path(&self, path: &Path) -> Option<TreePath> {
        let mut normalized = PathBuf::new();
        for part in path.components() {
            if part == Component::ParentDir {
                normalized.pop();
            } else {
                normalized.push(part);
            }
        }
        let inside = self.dirs.seen.tree_path(&normalized)?;
        Some(inside.as_bytes().strip_suffix(b" (deleted)").map_or(inside.clone(), TreePath::new))
    }
}
