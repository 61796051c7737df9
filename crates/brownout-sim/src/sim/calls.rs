//! The [`SimFs`] calls that take paths. Each checks for errors in the same order as Linux.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use brownout_model::{
    Attrs, ByteSpan, Change, Dentry, FileName, FileTree, Inode, InodeBody, InodeKind, InodeState,
    SyncScope,
};
use bytes::Bytes;

use super::disk::{CallTarget, SimDisk};
use super::errors::{
    EBUSY, EEXIST, EINVAL, EISDIR, ENOENT, ENOTDIR, ENOTEMPTY, EPERM, SimErrno, fail_if,
};
use super::walk::{FollowSymlink, PathLookup, bytes_of, lookup, os_string, resolve, validate_path};
use super::{Model, SimFile, SimFs, repeatable_hash};
use crate::{Call, Contract, DirEntry, FileType, Fs, Metadata, OpenOptions};

pub(super) fn metadata_of(tree: &FileTree, inode: Inode) -> Metadata {
    match tree.node(inode).map(|node| &node.body) {
        Some(InodeBody::File(content)) => Metadata::new(FileType::File, content.size()),
        Some(InodeBody::Dir(_)) => Metadata::new(FileType::Dir, 0),
        Some(InodeBody::Symlink(target)) => Metadata::new(FileType::Symlink, target.len() as u64),
        _ => Metadata::new(FileType::Other, 0),
    }
}

/// The directory entry for a new name at `resolved`. Only a new directory may have a trailing
/// slash.
fn new_dentry(resolved: &PathLookup<'_>, for_dir: bool) -> Result<Dentry, SimErrno> {
    let place = resolved.dentry().filter(|_| resolved.inode.is_none()).ok_or(EEXIST)?;
    fail_if(resolved.has_slash && !for_dir, ENOENT).map(|()| place)
}

/// Rejects the combinations of options that the standard library rejects before any system call.
fn validate_options(options: &OpenOptions) -> io::Result<()> {
    let writes = options.write || options.append;
    let why = match options {
        OpenOptions { read: false, .. } if !writes => "set at least one of read, write and append",
        _ if !writes && (options.truncate || options.create || options.create_new) => {
            "set write or append to create or truncate a file"
        }
        OpenOptions { append: true, truncate: true, create_new: false, .. } => {
            "set append or truncate, and not both"
        }
        _ => return Ok(()),
    };
    Err(io::Error::new(ErrorKind::InvalidInput, why))
}

impl SimDisk {
    fn create(&mut self, call: &'static str, place: Dentry, kind: InodeKind) -> io::Result<Inode> {
        let (inode, attrs) = (self.tree.next_inode(), Attrs::default());
        self.apply(call, Change::Create { inode, dentry: Some(place), kind, attrs })?;
        Ok(inode)
    }

    fn open(&mut self, path: &[u8], options: &OpenOptions) -> io::Result<(Inode, Vec<u8>)> {
        let (creates, writes) =
            (options.create || options.create_new, options.write || options.append);
        let follow = match options {
            OpenOptions { create_new: true, .. } => FollowSymlink::Never,
            OpenOptions { create: true, .. } => FollowSymlink::UnlessSlash,
            _ => FollowSymlink::Always,
        };
        let resolved = resolve(&self.tree, path, follow);
        let is_new = creates && resolved.as_ref().is_ok_and(|resolved| resolved.inode.is_none());
        self.read_counts.opens += 1;
        self.inject(Call::Open, "open", CallTarget::Path(path), usize::from(is_new))?;
        let resolved = resolved?;
        fail_if(creates && resolved.has_slash && resolved.is_name(), EISDIR)?;
        if is_new {
            let inode = self.create("create", new_dentry(&resolved, false)?, InodeKind::File)?;
            return Ok((inode, resolved.path()));
        }
        fail_if(options.create_new, EEXIST)?;
        let inode = resolved.existing_inode(&self.tree)?;
        fail_if(writes && self.tree.is_dir(inode), EISDIR)?;
        self.list_read(inode, ByteSpan::at(0, 0));
        if options.truncate && self.tree.content(inode).is_some_and(|content| content.size() > 0) {
            self.apply("truncate", Change::Resize { inode, size: 0 })?;
        }
        Ok((inode, resolved.path()))
    }

    fn stat(&mut self, path: &Path, follow: FollowSymlink) -> io::Result<Metadata> {
        self.inject(Call::Metadata, "stat", CallTarget::Path(bytes_of(path)), 0)?;
        let inode = lookup(&self.tree, bytes_of(path), follow)?;
        self.list_read(inode, ByteSpan::at(0, 0));
        Ok(metadata_of(&self.tree, inode))
    }

    fn rename(&mut self, from: &[u8], to: &[u8]) -> io::Result<()> {
        self.inject(Call::Rename, "rename", CallTarget::Paths(to, from), 1)?;
        let tree = &self.tree;
        let (source, target) =
            (resolve(tree, from, FollowSymlink::Never)?, resolve(tree, to, FollowSymlink::Never)?);
        let (from, to) = source.dentry().zip(target.dentry()).ok_or(EBUSY)?;
        let moved = source.inode.ok_or(ENOENT)?;
        fail_if(!tree.is_dir(moved) && (source.has_slash || target.has_slash), ENOTDIR)?;
        fail_if(target.is_inside(moved), EINVAL)?;
        if let Some(replaced) = target.inode {
            fail_if(source.is_inside(replaced), ENOTEMPTY)?;
            if replaced == moved {
                return Ok(());
            }
            fail_if(tree.is_dir(moved) && !tree.is_dir(replaced), ENOTDIR)?;
            fail_if(!tree.is_dir(moved) && tree.is_dir(replaced), EISDIR)?;
            fail_if(tree.names(replaced).next().is_some(), ENOTEMPTY)?;
        }
        self.handles.rename(&source.path(), &target.path());
        self.apply("rename", Change::Rename { from, to })
    }

    pub(super) fn sync(
        &mut self,
        inode: Inode,
        scope: SyncScope,
        target: CallTarget<'_>,
    ) -> io::Result<()> {
        let call = if self.tree.is_dir(inode) { Call::SyncDir } else { Call::SyncFile };
        let name = if scope == SyncScope::Data { "fdatasync" } else { "fsync" };
        let does_nothing = call == Call::SyncDir && self.settings.model == Model::Windows;
        if does_nothing {
            return self.apply(name, Change::SyncHint { inode });
        }
        let error = match self.inject(call, name, target, 0) {
            Ok(None) => return self.apply(name, Change::Sync { inode, scope }),
            Ok(Some(_lie)) => return self.apply(name, Change::SyncHint { inode }),
            Err(error) => error,
        };
        // These errors reject the call before any writeback, so no dirty pages are dropped.
        let early = [ErrorKind::Interrupted, ErrorKind::PermissionDenied, ErrorKind::OutOfMemory];
        if !early.contains(&error.kind()) {
            self.record(name, Change::FailedSync { inode, span: ByteSpan::ALL });
        }
        Err(error)
    }
}

impl Fs for SimFs {
    type File = SimFile;

    fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<SimFile> {
        validate_options(&options)?;
        let (path, mut disk) = (bytes_of(path.as_ref()), self.begin_call()?);
        let (inode, path) = disk.open(path, &options)?;
        Ok(SimFile::new(self.clone(), disk.handles.open(inode, path), inode, options))
    }

    fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        let path = path.as_ref();
        self.begin_call()?.stat(path, FollowSymlink::Always)
    }

    fn symlink_metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        let path = path.as_ref();
        self.begin_call()?.stat(path, FollowSymlink::IfSlash)
    }

    fn read_dir(&self, path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.begin_call()?);
        disk.inject(Call::ReadDir, "readdir", CallTarget::Path(path), 0)?;
        let (tree, dir) = (&disk.tree, lookup(&disk.tree, path, FollowSymlink::Always)?);
        fail_if(!tree.is_dir(dir), ENOTDIR)?;
        let entry = |name: &FileName| {
            let file_type = metadata_of(tree, tree.child(dir, name)?).file_type();
            Some(DirEntry::new(os_string(name.as_bytes()), file_type))
        };
        let mut entries: Vec<DirEntry> = tree.names(dir).filter_map(entry).collect();
        // Real directories are in hash order too, and a program must not rely on any order.
        entries.sort_by_cached_key(|entry| repeatable_hash(entry.file_name()));
        Ok(entries)
    }

    fn read_link(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.begin_call()?);
        disk.inject(Call::ReadLink, "readlink", CallTarget::Path(path), 0)?;
        match disk.tree.node(lookup(&disk.tree, path, FollowSymlink::IfSlash)?) {
            Some(InodeState { body: InodeBody::Symlink(target), .. }) => {
                Ok(os_string(target).into())
            }
            _ => Err(EINVAL.into()),
        }
    }

    fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.begin_call()?);
        disk.inject(Call::CreateDir, "mkdir", CallTarget::Path(path), 1)?;
        let place = new_dentry(&resolve(&disk.tree, path, FollowSymlink::Never)?, true)?;
        disk.create("mkdir", place, InodeKind::Dir).map(drop)
    }

    fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        let (from, to) = (bytes_of(from.as_ref()), bytes_of(to.as_ref()));
        self.begin_call()?.rename(from, to)
    }

    fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let (original, link, mut disk) =
            (bytes_of(original.as_ref()), bytes_of(link.as_ref()), self.begin_call()?);
        disk.inject(Call::HardLink, "link", CallTarget::Paths(link, original), 1)?;
        let inode = lookup(&disk.tree, original, FollowSymlink::IfSlash)?;
        let place = new_dentry(&resolve(&disk.tree, link, FollowSymlink::Never)?, false)?;
        fail_if(disk.tree.is_dir(inode), EPERM)?;
        disk.apply("link", Change::Link { inode, dentry: place })
    }

    fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let (target, link, mut disk) =
            (bytes_of(target.as_ref()), bytes_of(link.as_ref()), self.begin_call()?);
        disk.inject(Call::Symlink, "symlink", CallTarget::Path(link), 1)?;
        validate_path(target)?;
        let place = new_dentry(&resolve(&disk.tree, link, FollowSymlink::Never)?, false)?;
        disk.create("symlink", place, InodeKind::Symlink(Bytes::copy_from_slice(target))).map(drop)
    }

    fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.begin_call()?);
        disk.inject(Call::RemoveFile, "unlink", CallTarget::Path(path), 0)?;
        let resolved = resolve(&disk.tree, path, FollowSymlink::Never)?;
        let inode = resolved.existing_inode(&disk.tree)?;
        let place = resolved.dentry().filter(|_| !disk.tree.is_dir(inode)).ok_or(EISDIR)?;
        disk.apply("unlink", Change::Unlink { dentry: place })
    }

    fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.begin_call()?);
        disk.inject(Call::RemoveDir, "rmdir", CallTarget::Path(path), 0)?;
        let resolved = resolve(&disk.tree, path, FollowSymlink::Never)?;
        let place = resolved.dentry().ok_or(match &*resolved.last {
            b".." => ENOTEMPTY,
            b"." => EINVAL,
            _ => EBUSY,
        })?;
        let dir = resolved.inode.ok_or(ENOENT)?;
        fail_if(!disk.tree.is_dir(dir), ENOTDIR)?;
        fail_if(disk.tree.names(dir).next().is_some(), ENOTEMPTY)?;
        disk.apply("rmdir", Change::Unlink { dentry: place })
    }

    fn sync_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (path.as_ref().join("."), self.begin_call()?);
        let dir = lookup(&disk.tree, bytes_of(&path), FollowSymlink::Always)?;
        disk.sync(dir, SyncScope::Full, CallTarget::Path(bytes_of(&path)))
    }

    fn contract(&self) -> Contract {
        let is_windows = self.disk().settings.model == Model::Windows;
        if is_windows { Contract::WINDOWS } else { Contract::POSIX }
    }
}
