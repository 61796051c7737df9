//! One operation of a workload: its syntax, its effect on the model's tree, and its system calls.

use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::{fmt, io};

use brownout_block::{FsCapability, FsDescription};
use brownout_model::{
    AttrChange, Attrs, ByteSpan, Change, Dentry, FileTree, Inode, InodeBody, InodeKind, SyncScope,
    TreePath,
};
use brownout_sys::FileMapping;
use rustix::fs::{FallocateFlags, Mode, OFlags, XattrFlags};

use self::FsOpKind::*;
use super::workload::WorkloadTree;
use crate::pattern::pattern_bytes;

const MAX_LENGTH: u64 = 16 << 20;
const MAX_OFFSET: u64 = 1 << 32;
const BLOCK_BYTES: u64 = 4096;
const XATTR_NAME: &str = "user.brownout";

/// The kind of a workload operation. `docs/fs.md` describes each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FsOpKind {
    Create,
    Write,
    Dwrite,
    Mwrite,
    Direct,
    Truncate,
    Fallocate,
    Punch,
    Link,
    Symlink,
    Unlink,
    Mkdir,
    Rmdir,
    Rename,
    Chmod,
    Setxattr,
    Removexattr,
    Fsync,
    Fdatasync,
    Sync,
    Remount,
}

/// For each kind of operation: its name, its number of path arguments, its number of numeric
/// arguments, and the capability that it needs.
const OP_KINDS: [(FsOpKind, &str, usize, usize, Option<FsCapability>); 21] = [
    (Create, "create", 1, 0, None),
    (Write, "write", 1, 2, None),
    (Dwrite, "dwrite", 1, 2, None),
    (Mwrite, "mwrite", 1, 2, Some(FsCapability::Mmap)),
    (Direct, "direct", 1, 2, Some(FsCapability::DirectIo)),
    (Truncate, "truncate", 1, 1, None),
    (Fallocate, "fallocate", 1, 2, Some(FsCapability::Fallocate)),
    (Punch, "punch", 1, 2, Some(FsCapability::PunchHole)),
    (Link, "link", 2, 0, Some(FsCapability::HardLinks)),
    (Symlink, "symlink", 1, 0, Some(FsCapability::Symlinks)),
    (Unlink, "unlink", 1, 0, None),
    (Mkdir, "mkdir", 1, 0, None),
    (Rmdir, "rmdir", 1, 0, None),
    (Rename, "rename", 2, 0, None),
    (Chmod, "chmod", 1, 0, Some(FsCapability::Modes)),
    (Setxattr, "setxattr", 1, 1, Some(FsCapability::Xattrs)),
    (Removexattr, "removexattr", 1, 0, Some(FsCapability::Xattrs)),
    (Fsync, "fsync", 1, 0, None),
    (Fdatasync, "fdatasync", 1, 0, None),
    (Sync, "sync", 0, 0, Some(FsCapability::Syncfs)),
    (Remount, "remount", 0, 0, None),
];

impl FsOpKind {
    pub(crate) fn name(self) -> &'static str {
        OP_KINDS[self as usize].1
    }

    /// Whether this kind of operation makes something durable.
    pub(crate) fn is_sync(self) -> bool {
        matches!(self, Dwrite | Mwrite | Fsync | Fdatasync | Sync | Remount)
    }

    pub(crate) fn is_supported(self, description: &FsDescription) -> bool {
        OP_KINDS[self as usize].4.is_none_or(|capability| description.has(capability))
    }
}

/// One filesystem operation in a workload, such as `write f 0 100`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FsOp {
    pub(crate) kind: FsOpKind,
    pub(crate) paths: Vec<TreePath>,
    /// An offset and a length, or a size.
    numbers: Vec<u64>,
}

/// The attributes that the filesystem under test gives to new files and directories.
#[derive(Clone, Default)]
pub(crate) struct DefaultAttrs {
    pub(crate) file: Attrs,
    pub(crate) dir: Attrs,
}

impl fmt::Display for FsOp {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.kind.name())?;
        self.paths.iter().try_for_each(|path| write!(out, " {path}"))?;
        self.numbers.iter().try_for_each(|number| write!(out, " {number}"))
    }
}

fn dentry(tree: &FileTree, path: &TreePath) -> Option<Dentry> {
    let dir = tree.lookup(path.parent().as_bytes()).filter(|&dir| tree.is_dir(dir))?;
    Some(Dentry { dir, name: path.name()? })
}

fn is_empty_dir(tree: &FileTree, inode: Inode) -> bool {
    matches!(tree.node(inode).map(|node| &node.body), Some(InodeBody::Dir(entries)) if entries.is_empty())
}

/// The target of a new symbolic link. It dangles, so no operation can follow it off the volume.
fn symlink_target(key: u64) -> String {
    format!("nowhere-{key}")
}

impl FsOp {
    pub(crate) fn new(kind: FsOpKind, paths: &[&str], numbers: &[u64]) -> Self {
        let paths = paths.iter().map(|path| TreePath::new(path.as_bytes())).collect();
        Self { kind, paths, numbers: numbers.to_vec() }
    }

    pub(crate) fn parse(line: &str) -> Result<Self, String> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (first, rest) = words.split_first().ok_or("the line is empty")?;
        let &(kind, name, paths, numbers, _) = OP_KINDS
            .iter()
            .find(|kind| kind.1.eq_ignore_ascii_case(first))
            .ok_or(format!("{first:?} is not an operation"))?;
        if rest.len() != paths + numbers {
            return Err(format!("{name} takes {paths} paths and {numbers} numbers"));
        }
        let is_plain = |path: &&str| {
            path.len() < 200
                && !path.starts_with('/')
                && !path.contains("..")
                && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./-_".contains(&byte))
        };
        if !rest[..paths].iter().all(is_plain) {
            return Err(
                "a path must be relative and under 200 bytes, and contain only letters, digits, `-`, `_` and single dots"
                    .to_owned(),
            );
        }
        let numbers: Vec<u64> = rest[paths..]
            .iter()
            .map(|word| brownout_report::parse_size(word))
            .collect::<Result<_, _>>()?;
        match numbers[..] {
            [size] if kind == Setxattr && !(1..=2048).contains(&size) => {
                Err("an xattr value must be 1 to 2048 bytes long".to_owned())
            }
            [offset, ..] if offset > MAX_OFFSET => {
                Err("an offset or a size must be at most 4G".to_owned())
            }
            [_, len] if !(1..=MAX_LENGTH).contains(&len) => {
                Err("a length must be from 1 to 16M".to_owned())
            }
            [offset, len] if kind == Direct && (offset | len) % BLOCK_BYTES != 0 => {
                Err("the offset and length of `direct` must be multiples of 4096".to_owned())
            }
            _ => Ok(Self::new(kind, &rest[..paths], &numbers)),
        }
    }

    /// The path that this operation creates or renames to, if any.
    pub(crate) fn new_name(&self) -> Option<&TreePath> {
        self.paths.last().filter(|_| matches!(self.kind, Create | Mkdir | Symlink | Link | Rename))
    }

    /// Whether this operation syncs `path`, the directory of `path`, or the whole volume.
    pub(crate) fn syncs_name(&self, path: &TreePath) -> bool {
        self.kind.is_sync()
            && self.paths.first().is_none_or(|synced| synced == path || *synced == path.parent())
    }

    fn span(&self) -> ByteSpan {
        match self.numbers[..] {
            [offset, len] => ByteSpan::at(offset, len),
            [size] => ByteSpan::at(0, size),
            _ => ByteSpan::at(0, 0),
        }
    }

    fn data(&self, key: u64) -> Vec<u8> {
        pattern_bytes(key, self.span().start, self.span().len() as usize)
    }

    /// Applies this operation to `model` and returns its changes, or `None` if it would
    /// fail. `key` selects the data that it writes.
    pub(super) fn apply(&self, model: &mut WorkloadTree, key: u64) -> Option<Vec<Change>> {
        let mut changes = vec![self.change(model, key)?];
        if let (Dwrite | Mwrite, &Change::Write { inode, .. }) = (self.kind, &changes[0]) {
            changes.push(Change::Sync { inode, scope: SyncScope::Range(self.span()) });
        }
        changes.iter().all(|change| model.tree.apply(change).is_ok()).then_some(changes)
    }

    /// The change that this operation makes, without the sync that follows a synchronous write.
    fn change(&self, WorkloadTree { tree, defaults }: &WorkloadTree, key: u64) -> Option<Change> {
        let Some(path) = self.paths.first() else { return Some(Change::SyncAll) };
        let span = self.span();
        let unused = |path: &TreePath| dentry(tree, path).filter(|name| tree.entry(name).is_none());
        let create = |kind: InodeKind, attrs: Attrs| {
            let dentry = Some(unused(path)?);
            Some(Change::Create { inode: tree.next_inode(), dentry, kind, attrs })
        };
        match self.kind {
            Create => return create(InodeKind::File, defaults.file.clone()),
            Mkdir => return create(InodeKind::Dir, defaults.dir.clone()),
            Symlink => {
                let attrs = Attrs { mode: 0o777, ..defaults.file.clone() };
                return create(InodeKind::Symlink(symlink_target(key).into()), attrs);
            }
            _ => {}
        }
        let inode = tree.lookup(path.as_bytes())?;
        let node = tree.node(inode)?;
        let size = tree.content(inode).map(|content| content.size());
        let is_dir = tree.is_dir(inode);
        let write = || Change::Write { inode, offset: span.start, data: self.data(key).into() };
        let attr = |change: AttrChange| Change::Attr { inode, change };
        let xattr = |value| attr(AttrChange::Xattr { name: XATTR_NAME.into(), value });
        Some(match (self.kind, size) {
            (Write | Direct | Dwrite, Some(_)) => write(),
            (Mwrite, Some(size)) if span.end <= size => write(),
            (Truncate, Some(_)) => Change::Resize { inode, size: span.end },
            (Fallocate, Some(size)) => Change::Resize { inode, size: size.max(span.end) },
            (Punch, Some(size)) => {
                Change::Zero { inode, span: span.overlap(ByteSpan::at(0, size))? }
            }
            (Link, Some(_)) => Change::Link { inode, dentry: unused(&self.paths[1])? },
            (Unlink, _) if !is_dir => Change::Unlink { dentry: dentry(tree, path)? },
            (Rmdir, _) if is_empty_dir(tree, inode) => {
                Change::Unlink { dentry: dentry(tree, path)? }
            }
            (Rename, _) => {
                let to = dentry(tree, &self.paths[1])?;
                let fits = tree.entry(&to).is_none_or(|old| {
                    old != inode && if is_dir { is_empty_dir(tree, old) } else { !tree.is_dir(old) }
                });
                let is_inside =
                    self.paths[1].as_bytes().starts_with(&[path.as_bytes(), b"/"].concat());
                let from = dentry(tree, path).filter(|_| fits && !is_inside)?;
                Change::Rename { from, to }
            }
            _ if size.is_none() && !is_dir => return None,
            (Chmod, _) => {
                let Attrs { mode, uid, gid, .. } = *node.attrs;
                attr(AttrChange::Access { mode: mode ^ 0o020, uid, gid })
            }
            (Setxattr, _) => xattr(Some(self.data(key).into())),
            (Removexattr, _) if node.attrs.xattrs.contains_key(XATTR_NAME.as_bytes()) => {
                xattr(None)
            }
            (Fsync, _) => Change::Sync { inode, scope: SyncScope::Full },
            (Fdatasync, _) => Change::Sync { inode, scope: SyncScope::Data },
            _ => return None,
        })
    }

    /// Executes this operation in `dir`. For `remount` it only syncs, and the caller remounts.
    pub(crate) fn execute(&self, dir: &Path, key: u64) -> io::Result<()> {
        let full_path = |index: usize| {
            self.paths.get(index).map_or(dir.to_owned(), |path| dir.join(path.to_string()))
        };
        let (path, span) = (full_path(0), self.span());
        let open = |flags: OFlags| {
            rustix::fs::open(&path, flags | OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
                .map(File::from)
        };
        let allocate = |flags: FallocateFlags| {
            Ok(rustix::fs::fallocate(open(OFlags::empty())?, flags, span.start, span.len())?)
        };
        match self.kind {
            Create => File::create_new(&path).map(drop),
            Write => open(OFlags::empty())?.write_all_at(&self.data(key), span.start),
            Dwrite => open(OFlags::DSYNC)?.write_all_at(&self.data(key), span.start),
            Direct => {
                let mut buffer = vec![0; (span.len() + BLOCK_BYTES) as usize];
                let skip = buffer.as_ptr().align_offset(BLOCK_BYTES as usize);
                let aligned = &mut buffer[skip..][..span.len() as usize];
                aligned.copy_from_slice(&self.data(key));
                open(OFlags::DIRECT)?.write_all_at(aligned, span.start)
            }
            Mwrite => {
                let first = span.widened(brownout_sys::page_bytes()).start;
                let (file, data) = (open(OFlags::empty())?, self.data(key));
                let len = (span.end - first) as usize;
                let mut mapping = FileMapping::new(file.as_fd(), first, len, true, true)?;
                drop(file);
                let pages = span.widened(BLOCK_BYTES).chunks(BLOCK_BYTES);
                for piece in pages.filter_map(|page| page.overlap(span)) {
                    let bytes =
                        &data[(piece.start - span.start) as usize..][..piece.len() as usize];
                    mapping.store_checked((piece.start - first) as usize, bytes)?;
                }
                mapping.sync()
            }
            Truncate => open(OFlags::empty())?.set_len(span.end),
            Fallocate => allocate(FallocateFlags::empty()),
            Punch => allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE),
            Link => fs::hard_link(&path, full_path(1)),
            Symlink => std::os::unix::fs::symlink(symlink_target(key), &path),
            Unlink => fs::remove_file(&path),
            Mkdir => fs::create_dir(&path),
            Rmdir => fs::remove_dir(&path),
            Rename => fs::rename(&path, full_path(1)),
            Chmod => fs::set_permissions(
                &path,
                Permissions::from_mode(fs::metadata(&path)?.permissions().mode() ^ 0o020),
            ),
            Setxattr => {
                Ok(rustix::fs::setxattr(&path, XATTR_NAME, &self.data(key), XattrFlags::empty())?)
            }
            Removexattr => Ok(rustix::fs::removexattr(&path, XATTR_NAME)?),
            Fsync => File::open(&path)?.sync_all(),
            Fdatasync => File::open(&path)?.sync_data(),
            Sync | Remount => crate::volumes::sync_volume(dir),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_of_operations_is_in_enum_order() {
        assert!(OP_KINDS.iter().enumerate().all(|(index, row)| row.0 as usize == index));
    }

    #[test]
    fn parsing_rejects_paths_outside_the_directory_and_bad_arguments() {
        for line in [
            "unlink ../x",
            "unlink /x",
            "rename f a/../../x",
            "write f 0 0",
            "write f 1T 1",
            "direct f 0 100",
            "fsync",
        ] {
            assert!(FsOp::parse(line).is_err(), "{line}");
        }
        assert_eq!(FsOp::parse(" WRITE ./a/f 4K\t7\r").unwrap().to_string(), "write a/f 4096 7");
    }
}
