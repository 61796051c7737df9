//! What a call is about, and what can really go wrong with it.
//!
//! A call may fail only as its Linux or POSIX manual page says, or with `EIO` if it reaches the disk.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use brownout_model::FaultKind::{self, *};
use brownout_model::{FaultKinds, PAGE_BYTES, TreePath};

use super::Observer;
use crate::calls::{At, Call, Target, UNNAMED};
use crate::tracee::{Tracee, found};

pub(super) struct Sight {
    pub(super) call: &'static str,
    /// An allocation has none.
    pub(super) path: Option<TreePath>,
    pub(super) kinds: FaultKinds,
    /// What it would move if it were cut short.
    pub(super) shorter: u64,
}

/// The errors of the call named `call`, whatever its arguments.
fn errors(call: &str) -> &'static [FaultKind] {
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

/// The bytes that a transfer of `len` moves if it is cut short, or 0 if it cannot be.
fn shorter(len: u64, flags: i32) -> u64 {
    let unit = if flags & libc::O_DIRECT == 0 { 1 } else { PAGE_BYTES };
    len / 2 / unit * unit
}

impl Observer {
    /// What a fault could do to `call`, which is named `name`, if it concerns the data directory.
    pub(super) fn sight(
        &mut self,
        tracee: Tracee,
        name: &'static str,
        call: Call,
        arguments: [u64; 6],
    ) -> io::Result<Option<Sight>> {
        let mut more: Vec<FaultKind> = Vec::new();
        let mut add =
            |applies: bool, kinds: &[FaultKind]| more.extend(kinds.iter().filter(|_| applies));
        let mut short = 0;
        let descriptor = |fd: i32| At { dir: fd, pointer: 0 };
        let place = match call {
            // `brk(0)` only asks where the break is.
            Call::Grow { is_brk: true } if arguments[0] == 0 => return Ok(None),
            Call::Grow { .. } => {
                return Ok(Some(Sight {
                    call: "allocate",
                    path: None,
                    kinds: [Enomem].into_iter().collect(),
                    shorter: 0,
                }));
            }
            Call::Open { at, .. } | Call::OpenHow { at, .. } => {
                let flags = match call {
                    Call::Open { flags, .. } => flags,
                    _ => found(tracee.words(arguments[2]))?.map_or(0, |[flags]| flags as i32),
                };
                let creates = flags & libc::O_CREAT != 0
                    && tracee.target(Target { at, follow: true })?.is_none();
                add(creates || flags & UNNAMED != 0, &[Enospc, Edquot]);
                self.locate_target(tracee, Target { at, follow: true })?
            }
            Call::Make(at) | Call::Unlink(at) | Call::Link { to: at, .. } => {
                self.locate(tracee, at)?
            }
            Call::Rename { from, to, .. } => {
                self.locate(tracee, to)?.or(self.locate(tracee, from)?)
            }
            Call::Look(target) | Call::Resize { target, .. } | Call::Attr { target, .. } => {
                self.locate_target(tracee, target)?
            }
            Call::Allocate { fd, .. } | Call::Hint { fd, .. } | Call::SyncFilesystem(fd) => {
                self.locate(tracee, descriptor(fd))?
            }
            Call::Sync { fd, .. } => {
                let is_dir = tracee.stat_descriptor(fd)?.is_some_and(|file| file.is_dir());
                add(true, &[if is_dir { LyingDirSync } else { LyingFileSync }]);
                self.locate(tracee, descriptor(fd))?
            }
            Call::SyncMapping(addresses) => {
                add(true, &[LyingFileSync]);
                let mut mappings = tracee.mappings()?.into_iter();
                let mapping = mappings.find(|mapping| {
                    mapping.shared && mapping.addresses.overlap(addresses).is_some()
                });
                mapping.and_then(|mapping| self.inside(&mapping.path)).map(|path| (path, false))
            }
            Call::Write { fd, .. } | Call::Read { fd, .. } | Call::Close(fd) => {
                let Some(flags) = self.file_flags(tracee, fd)? else { return Ok(None) };
                match call {
                    // An untorn write is never short.
                    Call::Write { flags, .. } if flags & libc::RWF_ATOMIC != 0 => {}
                    Call::Write { source, .. } => short = shorter(tracee.length(source)?, flags),
                    Call::Read { .. } => {
                        let len = self.will_read(tracee, call, arguments)?.unwrap_or(0);
                        add(len > 0, &[CorruptRead]);
                        short = shorter(len, flags);
                    }
                    // Closing reports errors that writes met.
                    _ if flags & libc::O_ACCMODE == libc::O_RDONLY => return Ok(None),
                    _ => {}
                }
                add(
                    short > 0,
                    &[if matches!(call, Call::Read { .. }) { ShortRead } else { ShortWrite }],
                );
                self.locate(tracee, descriptor(fd))?
            }
            Call::Copy { fd, from, .. } => {
                let (read, to) =
                    (self.will_read(tracee, call, arguments)?, self.file_flags(tracee, fd)?);
                let source = tracee.stat_descriptor(from.fd)?.filter(fs::Metadata::is_file);
                let len = read.or(source.map(|file| file.len().min(arguments[from.len_at])));
                short = shorter(len.unwrap_or(0), to.unwrap_or(0));
                add(short > 0 && read.is_some(), &[ShortRead]);
                add(short > 0 && to.is_some(), &[ShortWrite]);
                add(name == "copy" && to.is_some(), &[Enospc]);
                self.locate(tracee, descriptor(if to.is_some() { fd } else { from.fd }))?
            }
            _ => None,
        };
        Ok(place.map(|(path, by_name)| {
            // Only the lookup of a name can be denied.
            let kinds =
                errors(name).iter().copied().chain(more).chain(by_name.then_some(Eacces)).collect();
            Sight { call: name, path: Some(path), kinds, shorter: short }
        }))
    }

    /// The flags of `fd`, if it is open on a regular file of the data directory.
    fn file_flags(&mut self, tracee: Tracee, fd: i32) -> io::Result<Option<i32>> {
        if tracee
            .stat_descriptor(fd)?
            .is_none_or(|file| !file.is_file() || self.log.inode(&file).is_none())
        {
            return Ok(None);
        }
        Ok(self.description(tracee, fd)?.map(|open| open.flags))
    }

    /// Where `at` is in the data directory, if it is, and whether that takes the lookup of a name.
    /// There need be nothing there.
    fn locate(&self, tracee: Tracee, at: At) -> io::Result<Option<(TreePath, bool)>> {
        self.locate_target(tracee, Target { at, follow: false })
    }

    /// As [`Self::locate`]. A link that is outside counts as the file that `target` follows it to.
    fn locate_target(
        &self,
        tracee: Tracee,
        target: Target,
    ) -> io::Result<Option<(TreePath, bool)>> {
        let place = |follow: bool| -> io::Result<_> {
            let path = tracee.absolute_path(target.at, follow)?;
            Ok(path.and_then(|(path, by_name)| Some((self.inside(&path)?, by_name))))
        };
        match place(false)? {
            None if target.follow => place(true),
            found => Ok(found),
        }
    }

    fn inside(&self, path: &Path) -> Option<TreePath> {
        let mut plain = PathBuf::new();
        for part in path.components() {
            if part == Component::ParentDir {
                plain.pop();
            } else {
                plain.push(part);
            }
        }
        let inside = plain.strip_prefix(&self.dir).ok()?.as_os_str().as_bytes();
        Some(TreePath::new(inside.strip_suffix(b" (deleted)").unwrap_or(inside)))
    }
}
