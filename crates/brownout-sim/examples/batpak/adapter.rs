//! Implements BatPak's `StoreFs` on a [`SimFs`]. Each method makes the same calls as BatPak's own
//! backend on Unix.

use std::fs::TryLockError;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use batpak::store::{
    CopyPreference, CowStrategyUsed, DirEntryInfo, FileKind, FileStat, ParentDirSyncAdmission,
    StagedFile, StoreDirLockGuard, StoreError, StoreFile, StoreFs,
};
use brownout_sim::{
    Fault, FaultKind, File, FileType, Fs, Injection, Metadata, OpenOptions, SimFile, SimFs,
};

/// A change to a directory, after which BatPak relies on a directory sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DirChange {
    Publish,
    SegmentCreate,
    CompactionRename,
    Remove,
}

/// A simulated filesystem that can drop the directory sync after one kind of change.
#[derive(Clone)]
pub(crate) struct LyingDisk {
    fs: SimFs,
    /// The first directory sync after each change of this kind reports success but does nothing.
    lies_after: Option<DirChange>,
    lies: Arc<Mutex<Vec<Injection>>>,
}

impl LyingDisk {
    pub(crate) fn new(fs: &SimFs, lies_after: Option<DirChange>) -> Self {
        Self { fs: fs.clone(), lies_after, lies: Arc::default() }
    }

    pub(crate) fn has_lied(&self) -> bool {
        self.lies.lock().is_ok_and(|lies| lies.iter().any(|lie| lie.fired() > 0))
    }

    fn on_change(&self, change: DirChange) {
        if let Ok(mut lies) = self.lies.lock()
            && self.lies_after == Some(change)
            && lies.iter().all(|lie| lie.fired() > 0)
        {
            lies.push(self.fs.inject(Fault::new(FaultKind::LyingDirSync)));
        }
    }
}

pub(crate) struct Adapter {
    disk: LyingDisk,
    temporaries: AtomicU64,
}

impl Adapter {
    pub(crate) fn new(disk: LyingDisk) -> Self {
        Self { disk, temporaries: AtomicU64::new(0) }
    }
}

fn kind(file_type: FileType) -> FileKind {
    match file_type {
        FileType::File => FileKind::File,
        FileType::Dir => FileKind::Dir,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    }
}

fn stat(metadata: Metadata) -> FileStat {
    FileStat { len: metadata.len(), kind: kind(metadata.file_type()) }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl StoreFs for Adapter {
    fn read_dir(&self, path: &Path) -> io::Result<Vec<DirEntryInfo>> {
        let entries = self.disk.fs.read_dir(path)?.into_iter();
        Ok(entries
            .map(|entry| DirEntryInfo {
                name: entry.file_name().into(),
                kind: kind(entry.file_type()),
            })
            .collect())
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.disk.fs.create_dir_all(path)
    }

    fn create_new_file(&self, path: &Path) -> Result<Box<dyn StoreFile>, StoreError> {
        let file = self.disk.fs.create_new(path).map_err(StoreError::Io)?;
        self.disk.on_change(DirChange::SegmentCreate);
        Ok(Box::new(AdapterFile(file)))
    }

    fn open_file(&self, path: &Path) -> io::Result<Box<dyn StoreFile>> {
        Ok(Box::new(AdapterFile(self.disk.fs.open(path)?)))
    }

    fn sync_parent_dir(&self, path: &Path) -> Result<(), StoreError> {
        self.disk.fs.sync_dir(parent(path)).map_err(StoreError::Io)
    }

    fn reject_symlink_leaf(&self, path: &Path, purpose: &str) -> Result<(), StoreError> {
        match self.disk.fs.symlink_metadata(path) {
            Ok(found) if found.is_symlink() => Err(StoreError::Io(io::Error::new(
                ErrorKind::InvalidInput,
                format!("the {purpose} is a link"),
            ))),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(StoreError::Io(error)),
            _ => Ok(()),
        }
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.disk.fs.read(path)
    }

    /// The example's paths are absolute, and have no links.
    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        self.disk.fs.metadata(path).map(|_| path.to_owned())
    }

    fn symlink_metadata(&self, path: &Path) -> io::Result<FileStat> {
        self.disk.fs.symlink_metadata(path).map(stat)
    }

    fn cow_copy_file(
        &self,
        from: &Path,
        to: &Path,
        _: CopyPreference,
    ) -> io::Result<CowStrategyUsed> {
        self.copy(from, to).map(|_| CowStrategyUsed::DeepCopy)
    }

    fn copy(&self, from: &Path, to: &Path) -> io::Result<u64> {
        io::copy(&mut self.disk.fs.open(from)?, &mut self.disk.fs.create(to)?)
    }

    fn metadata(&self, path: &Path) -> io::Result<FileStat> {
        self.disk.fs.metadata(path).map(stat)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.disk.fs.rename(from, to).map(|()| self.disk.on_change(DirChange::CompactionRename))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.disk.fs.remove_file(path).map(|()| self.disk.on_change(DirChange::Remove))
    }

    fn named_temp_in(&self, dir: &Path) -> io::Result<Box<dyn StagedFile>> {
        loop {
            let path =
                dir.join(format!(".tmp{}", self.temporaries.fetch_add(1, Ordering::Relaxed)));
            match self.disk.fs.create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                file => {
                    return Ok(Box::new(TemporaryFile {
                        disk: self.disk.clone(),
                        file: file?,
                        path: Some(path),
                    }));
                }
            }
        }
    }

    fn try_lock_store_dir(
        &self,
        path: &Path,
    ) -> Result<Option<Box<dyn StoreDirLockGuard>>, StoreError> {
        let file = self
            .disk
            .fs
            .open_with(path, OpenOptions::new().write(true).create(true))
            .map_err(StoreError::Io)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Box::new(AdapterFile(file)))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(StoreError::Io(error)),
        }
    }
}

struct AdapterFile(SimFile);

impl StoreDirLockGuard for AdapterFile {}

impl StoreFile for AdapterFile {
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    fn sync_data(&mut self) -> io::Result<()> {
        self.0.sync_data()
    }

    fn sync_all(&mut self) -> io::Result<()> {
        self.0.sync_all()
    }

    fn len(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, offset)
    }

    fn as_std_file(&self) -> Option<&std::fs::File> {
        None
    }
}

struct TemporaryFile {
    disk: LyingDisk,
    file: SimFile,
    /// The temporary path. `None` once the file has been renamed into place.
    path: Option<PathBuf>,
}

impl StagedFile for TemporaryFile {
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    fn sync_all(&mut self) -> io::Result<()> {
        self.file.sync_all()
    }

    fn persist(mut self: Box<Self>, to: &Path, _: ParentDirSyncAdmission) -> io::Result<()> {
        self.path.iter().try_for_each(|from| self.disk.fs.rename(from, to))?;
        self.path = None;
        self.disk.on_change(DirChange::Publish);
        self.disk.fs.sync_dir(parent(to))
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        // As in BatPak's own backend, a temporary file that cannot be removed is left behind.
        drop(self.path.as_ref().map(|path| self.disk.fs.remove_file(path)));
    }
}
