//! One operation of a workload: its text, what it means, and doing it.

use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::{fmt, io};

use brownout_block::Capability;
use brownout_model::{
    AttrChange, Attrs, Body, Change, Inode, Kind, Place, Span, SyncScope, Tree, TreePath,
};
use brownout_sys::Mapping;
use bytes::Bytes;
use rustix::fs::{FallocateFlags, OFlags, XattrFlags};

use crate::stuff::stuff;

const MOST_LENGTH: u64 = 16 << 20;
const MOST_OFFSET: u64 = 1 << 32;
const BLOCK: u64 = 4096;
const XATTR: &str = "user.brownout";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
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

/// Each verb with its name, how many paths and numbers follow it, and what it needs.
const VERBS: [(Verb, &str, usize, usize, Option<Capability>); 21] = [
    (Verb::Create, "create", 1, 0, None),
    (Verb::Write, "write", 1, 2, None),
    (Verb::Dwrite, "dwrite", 1, 2, None),
    (Verb::Mwrite, "mwrite", 1, 2, Some(Capability::Mmap)),
    (Verb::Direct, "direct", 1, 2, Some(Capability::DirectIo)),
    (Verb::Truncate, "truncate", 1, 1, None),
    (Verb::Fallocate, "fallocate", 1, 2, Some(Capability::Fallocate)),
    (Verb::Punch, "punch", 1, 2, Some(Capability::PunchHole)),
    (Verb::Link, "link", 2, 0, Some(Capability::HardLinks)),
    (Verb::Symlink, "symlink", 1, 0, Some(Capability::Symlinks)),
    (Verb::Unlink, "unlink", 1, 0, None),
    (Verb::Mkdir, "mkdir", 1, 0, None),
    (Verb::Rmdir, "rmdir", 1, 0, None),
    (Verb::Rename, "rename", 2, 0, None),
    (Verb::Chmod, "chmod", 1, 0, Some(Capability::Modes)),
    (Verb::Setxattr, "setxattr", 1, 1, Some(Capability::Xattrs)),
    (Verb::Removexattr, "removexattr", 1, 0, Some(Capability::Xattrs)),
    (Verb::Fsync, "fsync", 1, 0, None),
    (Verb::Fdatasync, "fdatasync", 1, 0, None),
    (Verb::Sync, "sync", 0, 0, Some(Capability::Syncfs)),
    (Verb::Remount, "remount", 0, 0, None),
];

impl Verb {
    pub(crate) fn name(self) -> &'static str {
        VERBS[self as usize].1
    }

    /// Whether it promises that something is durable.
    pub(crate) fn is_sync(self) -> bool {
        use Verb::{Dwrite, Fdatasync, Fsync, Mwrite, Remount, Sync};
        matches!(self, Dwrite | Mwrite | Fsync | Fdatasync | Sync | Remount)
    }

    pub(crate) fn needs(self) -> Option<Capability> {
        VERBS[self as usize].4
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    pub(crate) verb: Verb,
    pub(crate) paths: Vec<TreePath>,
    /// An offset and a length, or a size.
    numbers: Vec<u64>,
}

/// The attributes that a filesystem gives what is new.
#[derive(Clone, Default)]
pub(crate) struct Defaults {
    pub(crate) file: Attrs,
    pub(crate) dir: Attrs,
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.verb.name())?;
        self.paths.iter().try_for_each(|path| write!(out, " {path}"))?;
        self.numbers.iter().try_for_each(|number| write!(out, " {number}"))
    }
}

fn place(tree: &Tree, path: &TreePath) -> Option<Place> {
    let dir = tree.lookup(path.parent().as_bytes()).filter(|&dir| tree.is_dir(dir))?;
    Some(Place { dir, name: path.name()? })
}

fn is_empty_dir(tree: &Tree, inode: Inode) -> bool {
    matches!(tree.node(inode).map(|node| &node.body), Some(Body::Dir(entries)) if entries.is_empty())
}

/// A symbolic link leads nowhere, so that no step can follow one out of the volume.
fn target(key: u64) -> String {
    format!("nowhere-{key}")
}

impl Step {
    pub(crate) fn new(verb: Verb, paths: &[&str], numbers: &[u64]) -> Self {
        Self {
            verb,
            paths: paths.iter().map(|path| TreePath::new(path.as_bytes())).collect(),
            numbers: numbers.to_vec(),
        }
    }

    pub(crate) fn parse(line: &str) -> Result<Self, String> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (first, rest) = words.split_first().ok_or("it is empty")?;
        let &(verb, name, paths, numbers, _) = VERBS
            .iter()
            .find(|verb| verb.1.eq_ignore_ascii_case(first))
            .ok_or(format!("{first:?} is no operation"))?;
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
                "a path is relative and under 200 bytes, with only letters, digits, `-`, `_` and single dots"
                    .to_owned(),
            );
        }
        let numbers: Vec<u64> = rest[paths..]
            .iter()
            .map(|word| brownout_report::parse_size(word))
            .collect::<Result<_, _>>()?;
        match numbers[..] {
            [size] if verb == Verb::Setxattr && !(1..=2048).contains(&size) => {
                Err("a value has 1 to 2048 bytes".to_owned())
            }
            [offset, ..] if offset > MOST_OFFSET => {
                Err("an offset or a size is at most 4G".to_owned())
            }
            [_, len] if !(1..=MOST_LENGTH).contains(&len) => {
                Err("a length is from 1 to 16M".to_owned())
            }
            [offset, len] if verb == Verb::Direct && (offset | len) % BLOCK != 0 => {
                Err("direct takes multiples of 4096".to_owned())
            }
            _ => Ok(Self::new(verb, &rest[..paths], &numbers)),
        }
    }

    /// The name that it gives to a file, if it gives one.
    pub(crate) fn new_name(&self) -> Option<&TreePath> {
        use Verb::{Create, Link, Mkdir, Rename, Symlink};
        self.paths.last().filter(|_| matches!(self.verb, Create | Mkdir | Symlink | Link | Rename))
    }

    /// Whether it syncs `path`, the directory of `path`, or the whole volume.
    pub(crate) fn syncs_name(&self, path: &TreePath) -> bool {
        self.verb.is_sync()
            && self.paths.first().is_none_or(|synced| synced == path || *synced == path.parent())
    }

    fn span(&self) -> Span {
        match self.numbers[..] {
            [offset, len] => Span::at(offset, len),
            [size] => Span::at(0, size),
            _ => Span::at(0, 0),
        }
    }

    fn data(&self, key: u64) -> Vec<u8> {
        stuff(key, self.span().start, self.span().len() as usize)
    }

    /// What it does to `tree`, unless it would fail there. `key` chooses its bytes.
    pub(crate) fn changes(
        &self,
        tree: &Tree,
        defaults: &Defaults,
        key: u64,
    ) -> Option<Vec<Change>> {
        let Some(path) = self.paths.first() else { return Some(vec![Change::SyncAll]) };
        let (found, span) = (tree.lookup(path.as_bytes()), self.span());
        let free = |path: &TreePath| place(tree, path).filter(|place| tree.entry(place).is_none());
        let create = |kind: Kind, attrs: Attrs| {
            Some(vec![Change::Create {
                inode: tree.next_inode(),
                place: Some(free(path)?),
                kind,
                attrs,
            }])
        };
        match self.verb {
            Verb::Create => return create(Kind::File, defaults.file.clone()),
            Verb::Mkdir => return create(Kind::Dir, defaults.dir.clone()),
            Verb::Symlink => {
                return create(
                    Kind::Symlink(target(key).into()),
                    Attrs { mode: 0o777, ..defaults.file.clone() },
                );
            }
            _ => {}
        }
        let (inode, node) = found.and_then(|inode| Some((inode, tree.node(inode)?)))?;
        let (size, is_dir) =
            (tree.content(inode).map(|content| content.size()), tree.is_dir(inode));
        let write = || Change::Write { inode, offset: span.start, data: self.data(key).into() };
        let sync = |scope: SyncScope| Change::Sync { inode, scope };
        let extended = |value: Option<Bytes>| Change::Attr {
            inode,
            change: AttrChange::Extended { name: XATTR.into(), value },
        };
        Some(match (self.verb, size) {
            (Verb::Write | Verb::Direct, Some(_)) => vec![write()],
            (Verb::Dwrite, Some(_)) => vec![write(), sync(SyncScope::Range(span))],
            (Verb::Mwrite, Some(size)) if span.end <= size => {
                vec![write(), sync(SyncScope::Range(span))]
            }
            (Verb::Truncate, Some(_)) => vec![Change::Resize { inode, size: span.end }],
            (Verb::Fallocate, Some(size)) => {
                vec![Change::Resize { inode, size: size.max(span.end) }]
            }
            (Verb::Punch, Some(size)) => {
                vec![Change::Zero { inode, span: span.overlap(Span::at(0, size))? }]
            }
            (Verb::Link, Some(_)) => vec![Change::Link { inode, place: free(&self.paths[1])? }],
            (Verb::Unlink, _) if !is_dir => vec![Change::Unlink { place: place(tree, path)? }],
            (Verb::Rmdir, _) if is_empty_dir(tree, inode) => {
                vec![Change::Unlink { place: place(tree, path)? }]
            }
            (Verb::Rename, _) => {
                let to = place(tree, &self.paths[1])?;
                let fits = tree.entry(&to).is_none_or(|old| {
                    old != inode && if is_dir { is_empty_dir(tree, old) } else { !tree.is_dir(old) }
                });
                let is_inside =
                    self.paths[1].as_bytes().starts_with(&[path.as_bytes(), b"/"].concat());
                vec![Change::Rename { from: place(tree, path).filter(|_| fits && !is_inside)?, to }]
            }
            _ if size.is_none() && !is_dir => return None,
            (Verb::Chmod, _) => {
                let Attrs { mode, uid, gid, .. } = *node.attrs;
                vec![Change::Attr {
                    inode,
                    change: AttrChange::Access { mode: mode ^ 0o020, uid, gid },
                }]
            }
            (Verb::Setxattr, _) => vec![extended(Some(self.data(key).into()))],
            (Verb::Removexattr, _) if node.attrs.extended.contains_key(XATTR.as_bytes()) => {
                vec![extended(None)]
            }
            (Verb::Fsync, _) => vec![sync(SyncScope::Full)],
            (Verb::Fdatasync, _) => vec![sync(SyncScope::Data)],
            _ => return None,
        })
    }

    /// Does it in `dir`. A remount is the caller's to do.
    pub(crate) fn perform(&self, dir: &Path, key: u64) -> io::Result<()> {
        let real = |index: usize| {
            self.paths.get(index).map_or(dir.to_owned(), |path| dir.join(path.to_string()))
        };
        let (path, span) = (real(0), self.span());
        let open = |flags: OFlags| {
            File::options()
                .read(true)
                .write(true)
                .custom_flags(flags.bits().cast_signed())
                .open(&path)
        };
        let allocate = |flags: FallocateFlags| {
            Ok(rustix::fs::fallocate(open(OFlags::empty())?, flags, span.start, span.len())?)
        };
        match self.verb {
            Verb::Create => File::create_new(&path).map(drop),
            Verb::Write => open(OFlags::empty())?.write_all_at(&self.data(key), span.start),
            Verb::Dwrite => open(OFlags::DSYNC)?.write_all_at(&self.data(key), span.start),
            Verb::Direct => {
                let mut room = vec![0; (span.len() + BLOCK) as usize];
                let skip = room.as_ptr().align_offset(BLOCK as usize);
                let aligned = &mut room[skip..][..span.len() as usize];
                aligned.copy_from_slice(&self.data(key));
                open(OFlags::DIRECT)?.write_all_at(aligned, span.start)
            }
            Verb::Mwrite => {
                let (first, data) =
                    (span.widened(brownout_sys::page_bytes()).start, self.data(key));
                let mut mapping = Mapping::new(
                    open(OFlags::empty())?.as_fd(),
                    first,
                    (span.end - first) as usize,
                    true,
                    true,
                )?;
                for piece in span.widened(BLOCK).chunks(BLOCK).filter_map(|page| page.overlap(span))
                {
                    mapping.store_gently(
                        (piece.start - first) as usize,
                        &data[(piece.start - span.start) as usize..][..piece.len() as usize],
                    )?;
                }
                mapping.sync()
            }
            Verb::Truncate => open(OFlags::empty())?.set_len(span.end),
            Verb::Fallocate => allocate(FallocateFlags::empty()),
            Verb::Punch => allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE),
            Verb::Link => fs::hard_link(&path, real(1)),
            Verb::Symlink => std::os::unix::fs::symlink(target(key), &path),
            Verb::Unlink => fs::remove_file(&path),
            Verb::Mkdir => fs::create_dir(&path),
            Verb::Rmdir => fs::remove_dir(&path),
            Verb::Rename => fs::rename(&path, real(1)),
            Verb::Chmod => fs::set_permissions(
                &path,
                Permissions::from_mode(fs::metadata(&path)?.permissions().mode() ^ 0o020),
            ),
            Verb::Setxattr => {
                Ok(rustix::fs::setxattr(&path, XATTR, &self.data(key), XattrFlags::empty())?)
            }
            Verb::Removexattr => Ok(rustix::fs::removexattr(&path, XATTR)?),
            Verb::Fsync => File::open(&path)?.sync_all(),
            Verb::Fdatasync => File::open(&path)?.sync_data(),
            Verb::Sync | Verb::Remount => crate::engine::sync_volume(dir),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_verb_has_its_own_row() {
        assert!(VERBS.iter().enumerate().all(|(index, row)| row.0 as usize == index));
    }

    #[test]
    fn no_step_can_name_what_is_outside_its_directory() {
        for line in [
            "unlink ../x",
            "unlink /x",
            "rename f a/../../x",
            "write f 0 0",
            "write f 1T 1",
            "direct f 0 100",
            "fsync",
        ] {
            assert!(Step::parse(line).is_err(), "{line}");
        }
        assert_eq!(Step::parse(" WRITE ./a/f 4K\t7\r").unwrap().to_string(), "write a/f 4096 7");
    }
}
