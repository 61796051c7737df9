//! Decides which faults a system call can really have, and which path it acts on.
//!
//! A call may fail only as its Linux or POSIX manual page says, or with `EIO` if it reaches the
//! disk.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use brownout_model::FaultKind::{self, *};
use brownout_model::{FaultKindSet, PAGE_BYTES, TreePath};

use super::SyscallRecorder;
use crate::syscalls::Call::*;
use crate::syscalls::{AttrKind, Call, FileArg, PathArg, TMPFILE_BIT};
use crate::tracee::Tracee;

/// A system call that could be given a fault, and the kinds of fault that it can have.
pub(super) struct FaultCandidate {
    /// `None` for a memory allocation.
    pub(super) path: Option<TreePath>,
    pub(super) kinds: FaultKindSet,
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
        let mut short = 0;
        let location = match call {
            Brk(1..) | MapMemory => {
                let kinds = [Enomem].into_iter().collect();
                return Ok(Some(FaultCandidate { path: None, kinds, short_len: 0 }));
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
            ListDir(fd) | Fallocate { fd, .. } | SyncFileRange { fd, .. } | Syncfs(fd) => {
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
                    Write { flags, .. } if flags & libc::RWF_ATOMIC != 0 => {}
                    Write { source, .. } => {
                        short = short_len(tracee.length(source)?, flags);
                        add(short > 0, ShortWrite);
                    }
                    Read { .. } => {
                        let len = self.expected_read_len(tracee, call)?.unwrap_or(0);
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
            Copy { fd, from, may_block, .. } => {
                let read = self.expected_read_len(tracee, call)?;
                let to = self.file_flags(tracee, fd)?;
                let source = tracee.stat_fd(from.fd)?.filter(fs::Metadata::is_file);
                let len = read.or(source.map(|file| file.len().min(from.len)));
                short = short_len(len.unwrap_or(0), to.unwrap_or(0));
                add(short > 0 && read.is_some(), ShortRead);
                add(short > 0 && to.is_some(), ShortWrite);
                // Of the copying calls, only the manual page of `copy_file_range` lists ENOSPC.
                add(!may_block && to.is_some(), Enospc);
                self.locate(tracee, PathArg::of_fd(if to.is_some() { fd } else { from.fd }))?
            }
            _ => None,
        };
        let Some((path, by_name)) = location else { return Ok(None) };
        // Only a call that looks up a name can fail with EACCES.
        add(by_name, Eacces);
        let kinds = kinds.into_iter().collect();
        Ok(Some(FaultCandidate { path: Some(path), kinds, short_len: short }))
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
