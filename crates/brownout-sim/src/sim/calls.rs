//! The calls that take paths. Each makes its checks in the order that Linux does.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use brownout_model::{Attrs, Body, Change, Inode, Kind, Name, Node, Place, Span, SyncScope, Tree};
use bytes::Bytes;

use super::disk::{Disk, Target};
use super::errors::{
    EBUSY, EEXIST, EINVAL, EISDIR, ENOENT, ENOTDIR, ENOTEMPTY, EPERM, Errno, refuse,
};
use super::fault::Effect;
use super::walk::{Follow, Spot, admit, bytes_of, lookup, os_string, resolve};
use super::{Model, SimFile, SimFs};
use crate::{Call, Contract, DirEntry, FileType, Fs, Metadata, OpenOptions};

pub(super) fn metadata_of(tree: &Tree, inode: Inode) -> Metadata {
    match tree.node(inode).map(|node| &node.body) {
        Some(Body::File(content)) => Metadata::new(FileType::File, content.size()),
        Some(Body::Dir(_)) => Metadata::new(FileType::Dir, 0),
        Some(Body::Symlink(target)) => Metadata::new(FileType::Symlink, target.len() as u64),
        _ => Metadata::new(FileType::Other, 0),
    }
}

/// The entry at `spot`, for a new name. Only a directory's may have a slash after it.
fn vacancy(spot: &Spot<'_>, for_dir: bool) -> Result<Place, Errno> {
    let place = spot.place().filter(|_| spot.inode.is_none()).ok_or(EEXIST)?;
    refuse(spot.slash && !for_dir, ENOENT).map(|()| place)
}

/// Refuses what the standard library does, before any call is made.
fn require_sense(options: &OpenOptions) -> io::Result<()> {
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

impl Disk {
    fn create(&mut self, call: &'static str, place: Place, kind: Kind) -> io::Result<Inode> {
        let inode = self.tree.next_inode();
        self.make(call, Change::Create { inode, place: Some(place), kind, attrs: Attrs::default() })
            .map(|()| inode)
    }

    fn open(&mut self, path: &[u8], options: &OpenOptions) -> io::Result<(Inode, Vec<u8>)> {
        let (creates, writes) =
            (options.create || options.create_new, options.write || options.append);
        let follow = match options {
            OpenOptions { create_new: true, .. } => Follow::Never,
            OpenOptions { create: true, .. } => Follow::UnlessSlash,
            _ => Follow::Always,
        };
        let spot = resolve(&self.tree, path, follow);
        let is_new = creates && spot.as_ref().is_ok_and(|spot| spot.inode.is_none());
        self.reading.opens += 1;
        self.risk(Call::Open, "open", Target::Path(path), usize::from(is_new))?;
        let spot = spot?;
        refuse(creates && spot.slash && spot.is_name(), EISDIR)?;
        if is_new {
            return Ok((self.create("create", vacancy(&spot, false)?, Kind::File)?, spot.path()));
        }
        refuse(options.create_new, EEXIST)?;
        let inode = spot.found(&self.tree)?;
        refuse(writes && self.tree.is_dir(inode), EISDIR)?;
        if options.truncate && self.tree.content(inode).is_some_and(|content| content.size() > 0) {
            self.make("truncate", Change::Resize { inode, size: 0 })?;
        }
        Ok((inode, spot.path()))
    }

    fn look(&mut self, path: &Path, follow: Follow) -> io::Result<Metadata> {
        self.risk(Call::Metadata, "stat", Target::Path(bytes_of(path)), 0)?;
        Ok(metadata_of(&self.tree, lookup(&self.tree, bytes_of(path), follow)?))
    }

    fn rename(&mut self, from: &[u8], to: &[u8]) -> io::Result<()> {
        self.risk(Call::Rename, "rename", Target::Paths(to, from), 1)?;
        let tree = &self.tree;
        let (source, target) =
            (resolve(tree, from, Follow::Never)?, resolve(tree, to, Follow::Never)?);
        let (from, to) = source.place().zip(target.place()).ok_or(EBUSY)?;
        let moved = source.inode.ok_or(ENOENT)?;
        refuse(!tree.is_dir(moved) && (source.slash || target.slash), ENOTDIR)?;
        refuse(target.is_inside(moved), EINVAL)?;
        if let Some(replaced) = target.inode {
            refuse(source.is_inside(replaced), ENOTEMPTY)?;
            if replaced == moved {
                return Ok(());
            }
            refuse(tree.is_dir(moved) && !tree.is_dir(replaced), ENOTDIR)?;
            refuse(!tree.is_dir(moved) && tree.is_dir(replaced), EISDIR)?;
            refuse(tree.names(replaced).next().is_some(), ENOTEMPTY)?;
        }
        self.handles.rename(&source.path(), &target.path());
        self.make("rename", Change::Rename { from, to })
    }

    pub(super) fn sync(
        &mut self,
        inode: Inode,
        scope: SyncScope,
        target: Target<'_>,
    ) -> io::Result<()> {
        let call = if self.tree.is_dir(inode) { Call::SyncDir } else { Call::SyncFile };
        let name = if scope == SyncScope::Data { "fdatasync" } else { "fsync" };
        let does_nothing = call == Call::SyncDir && self.settings.model == Model::Windows;
        let effect =
            if does_nothing { Some(Effect::Lie) } else { self.strike(call, name, target, 0) };
        let Some(effect) = effect else { return self.make(name, Change::Sync { inode, scope }) };
        let Some(error) = effect.error() else { return self.make(name, Change::Hint { inode }) };
        // These turn a call away before it has written anything.
        if !matches!(
            error.kind(),
            ErrorKind::Interrupted | ErrorKind::PermissionDenied | ErrorKind::OutOfMemory
        ) {
            self.note(name, Change::FailedSync { inode, span: Span::ALL });
        }
        Err(error)
    }
}

impl Fs for SimFs {
    type File = SimFile;

    fn open_with(&self, path: impl AsRef<Path>, options: OpenOptions) -> io::Result<SimFile> {
        require_sense(&options)?;
        let (path, mut disk) = (bytes_of(path.as_ref()), self.enter()?);
        let (inode, path) = disk.open(path, &options)?;
        Ok(SimFile::new(self.clone(), disk.handles.open(inode, path), inode, options))
    }

    fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        let path = path.as_ref();
        self.enter()?.look(path, Follow::Always)
    }

    fn symlink_metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        let path = path.as_ref();
        self.enter()?.look(path, Follow::IfSlash)
    }

    fn read_dir(&self, path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.enter()?);
        disk.risk(Call::ReadDir, "readdir", Target::Path(path), 0)?;
        let (tree, dir) = (&disk.tree, lookup(&disk.tree, path, Follow::Always)?);
        refuse(!tree.is_dir(dir), ENOTDIR)?;
        let entry = |name: &Name| {
            Some(DirEntry::new(
                os_string(name.as_bytes()),
                metadata_of(tree, tree.child(dir, name)?).file_type(),
            ))
        };
        let mut entries: Vec<DirEntry> = tree.names(dir).filter_map(entry).collect();
        // A real directory is in the order of a hash too, and a program must not count on any other.
        entries.sort_by_cached_key(|entry| {
            BuildHasherDefault::<DefaultHasher>::new().hash_one(entry.file_name())
        });
        Ok(entries)
    }

    fn read_link(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.enter()?);
        disk.risk(Call::ReadLink, "readlink", Target::Path(path), 0)?;
        match disk.tree.node(lookup(&disk.tree, path, Follow::IfSlash)?) {
            Some(Node { body: Body::Symlink(target), .. }) => Ok(os_string(target).into()),
            _ => Err(EINVAL.into()),
        }
    }

    fn create_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.enter()?);
        disk.risk(Call::CreateDir, "mkdir", Target::Path(path), 1)?;
        let place = vacancy(&resolve(&disk.tree, path, Follow::Never)?, true)?;
        disk.create("mkdir", place, Kind::Dir).map(drop)
    }

    fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        let (from, to) = (bytes_of(from.as_ref()), bytes_of(to.as_ref()));
        self.enter()?.rename(from, to)
    }

    fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let (original, link, mut disk) =
            (bytes_of(original.as_ref()), bytes_of(link.as_ref()), self.enter()?);
        disk.risk(Call::HardLink, "link", Target::Paths(link, original), 1)?;
        let inode = lookup(&disk.tree, original, Follow::IfSlash)?;
        let place = vacancy(&resolve(&disk.tree, link, Follow::Never)?, false)?;
        refuse(disk.tree.is_dir(inode), EPERM)?;
        disk.make("link", Change::Link { inode, place })
    }

    fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let (target, link, mut disk) =
            (bytes_of(target.as_ref()), bytes_of(link.as_ref()), self.enter()?);
        disk.risk(Call::Symlink, "symlink", Target::Path(link), 1)?;
        admit(target)?;
        let place = vacancy(&resolve(&disk.tree, link, Follow::Never)?, false)?;
        disk.create("symlink", place, Kind::Symlink(Bytes::copy_from_slice(target))).map(drop)
    }

    fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.enter()?);
        disk.risk(Call::RemoveFile, "unlink", Target::Path(path), 0)?;
        let spot = resolve(&disk.tree, path, Follow::Never)?;
        let inode = spot.found(&disk.tree)?;
        let place = spot.place().filter(|_| !disk.tree.is_dir(inode)).ok_or(EISDIR)?;
        disk.make("unlink", Change::Unlink { place })
    }

    fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (bytes_of(path.as_ref()), self.enter()?);
        disk.risk(Call::RemoveDir, "rmdir", Target::Path(path), 0)?;
        let spot = resolve(&disk.tree, path, Follow::Never)?;
        let place = spot.place().ok_or(match &*spot.last {
            b".." => ENOTEMPTY,
            b"." => EINVAL,
            _ => EBUSY,
        })?;
        let dir = spot.inode.ok_or(ENOENT)?;
        refuse(!disk.tree.is_dir(dir), ENOTDIR)?;
        refuse(disk.tree.names(dir).next().is_some(), ENOTEMPTY)?;
        disk.make("rmdir", Change::Unlink { place })
    }

    fn sync_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (path, mut disk) = (path.as_ref().join("."), self.enter()?);
        let dir = lookup(&disk.tree, bytes_of(&path), Follow::Always)?;
        disk.sync(dir, SyncScope::Full, Target::Path(bytes_of(&path)))
    }

    fn contract(&self) -> Contract {
        if self.disk().settings.model == Model::Windows {
            Contract::WINDOWS
        } else {
            Contract::POSIX
        }
    }
}
