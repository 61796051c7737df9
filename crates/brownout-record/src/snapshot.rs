//! Reads a real directory into a tree. It follows no link below the directory itself.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_model::{
    Attrs, Change, Content, Inode, Kind, MAX_FILE_BYTES, Name, Place, Span, Tree,
};
use bytes::Bytes;
use rustix::fs::SeekFrom;
use rustix::io::Errno;

const MOST_ENTRIES: usize = 1_000_000;
const MOST_BYTES: u64 = 4 << 30;
const MOST_DEPTH: usize = 200;
const CHUNK_BYTES: u64 = 1 << 20;

/// Whose a directory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Scratch space. What its mode forbids reading is opened up for a moment.
    Ours,
    /// The user's. It is only ever read.
    Theirs,
}

/// Why a directory could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SnapshotError {
    #[error(
        "cannot read {path:?}: {cause}. The data directory and all in it must exist and be readable"
    )]
    Read { path: PathBuf, cause: io::Error },
    #[error("{0:?} is a device, which a data directory may not hold. Keep it elsewhere")]
    Device(PathBuf),
    #[error("at {path:?} the data directory goes past the limit of {limit}. Test a smaller one")]
    Limit { path: PathBuf, limit: &'static str },
}

/// What the kernel knows a file by. It can be used again once the file has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) device: u64,
    inode: u64,
}

impl From<&Metadata> for Identity {
    fn from(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// One name that a walk met.
pub(crate) struct Found {
    /// The position of its directory in the walk, and its name there. The first has neither.
    pub(crate) parent: Option<(usize, Name)>,
    pub(crate) metadata: Metadata,
    pub(crate) kind: Kind,
    pub(crate) attrs: Attrs,
    pub(crate) content: Content,
}

/// The tree under `dir`.
pub fn snapshot(dir: &Path, ownership: Ownership) -> Result<Tree, SnapshotError> {
    snapshot_with_identities(dir, ownership).map(|(tree, _)| tree)
}

pub(crate) fn snapshot_with_identities(
    dir: &Path,
    ownership: Ownership,
) -> Result<(Tree, HashMap<Identity, Inode>), SnapshotError> {
    let invalid = |cause: io::Error| SnapshotError::Read { path: dir.to_owned(), cause };
    // The user may name their directory through a link. Ours is never one.
    let mut all = walk(
        &if ownership == Ownership::Theirs { dir.join(".") } else { dir.to_owned() },
        ownership,
    )?
    .into_iter();
    let root = all
        .next()
        .filter(|root| root.kind == Kind::Dir)
        .ok_or_else(|| invalid(Errno::NOTDIR.into()))?;
    let mut known = HashMap::from([(Identity::from(&root.metadata), Inode::ROOT)]);
    let (mut tree, mut inodes) = (Tree::new(root.attrs), vec![Inode::ROOT]);
    for Found { parent, metadata, kind, attrs, content } in all {
        let Some(place) = parent.map(|(dir, name)| Place { dir: inodes[dir], name }) else {
            continue;
        };
        let next = tree.next_inode();
        // A directory is met twice only through a bind mount, and is then a copy.
        let inode =
            if kind == Kind::Dir { None } else { known.get(&Identity::from(&metadata)).copied() }
                .unwrap_or(next);
        known.insert(Identity::from(&metadata), inode);
        let change = if inode == next {
            Change::Create { inode, place: Some(place), kind, attrs }
        } else {
            Change::Link { inode, place }
        };
        tree.apply(&change).map_err(|cause| invalid(io::Error::other(cause)))?;
        tree.set_content(inode, content);
        inodes.push(inode);
    }
    Ok((tree, known))
}

/// `path` and all under it, each directory before its entries, in order of name.
pub(crate) fn walk(path: &Path, ownership: Ownership) -> Result<Vec<Found>, SnapshotError> {
    let mut walk = Walk { ownership, found: Vec::new(), bytes_left: MOST_BYTES };
    walk.visit(path, None, 0)?;
    Ok(walk.found)
}

struct Walk {
    ownership: Ownership,
    found: Vec<Found>,
    bytes_left: u64,
}

impl Walk {
    fn visit(
        &mut self,
        path: &Path,
        parent: Option<(usize, Name)>,
        depth: usize,
    ) -> Result<(), SnapshotError> {
        let unreadable = |cause: io::Error| SnapshotError::Read { path: path.to_owned(), cause };
        let limit =
            |limit: &'static str| Err(SnapshotError::Limit { path: path.to_owned(), limit });
        let metadata = fs::symlink_metadata(path).map_err(unreadable)?;
        let stored =
            if metadata.is_file() { metadata.len().min(metadata.blocks() * 512) } else { 0 };
        match self.bytes_left.checked_sub(stored).filter(|_| metadata.len() <= MAX_FILE_BYTES) {
            None => return limit("4 GiB of data"),
            Some(_) if depth > MOST_DEPTH => return limit("200 levels of directories"),
            Some(_) if self.found.len() > MOST_ENTRIES => return limit("1,000,000 files"),
            Some(left) => self.bytes_left = left,
        }
        let needed = if metadata.is_dir() { 0o500 } else { 0o400 };
        let locked = self.ownership == Ownership::Ours
            && !brownout_sys::is_root()
            && metadata.mode() & needed != needed;
        if locked {
            fs::set_permissions(path, Permissions::from_mode(metadata.mode() | needed))
                .map_err(unreadable)?;
        }
        let kind = kind_of(path, &metadata)?;
        let mut attrs = attrs_of(path, &metadata).map_err(unreadable)?;
        let (mut content, mut names) = (Content::default(), Vec::new());
        if metadata.is_file() {
            attrs.modified = Some(modified(&metadata));
            let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path);
            content =
                file.and_then(|file| read_content(&file, metadata.len())).map_err(unreadable)?;
        } else if metadata.is_dir() {
            let entries = fs::read_dir(path)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            names = entries.map_err(unreadable)?;
            names.sort_unstable();
        }
        let position = self.found.len();
        self.found.push(Found { parent, metadata: metadata.clone(), kind, attrs, content });
        for name in names {
            self.visit(
                &path.join(&name),
                Name::new(name.as_encoded_bytes()).map(|name| (position, name)),
                depth + 1,
            )?;
        }
        if locked {
            fs::set_permissions(path, metadata.permissions()).map_err(unreadable)?;
        }
        Ok(())
    }
}

pub(crate) fn kind_of(path: &Path, metadata: &Metadata) -> Result<Kind, SnapshotError> {
    Ok(match metadata.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Dir,
        kind if kind.is_fifo() => Kind::Fifo,
        kind if kind.is_socket() => Kind::Socket,
        kind if kind.is_symlink() => {
            let target = fs::read_link(path)
                .map_err(|cause| SnapshotError::Read { path: path.to_owned(), cause })?;
            Kind::Symlink(target.into_os_string().into_vec().into())
        }
        _ => return Err(SnapshotError::Device(path.to_owned())),
    })
}

/// The attributes that `metadata` gives, which leave out the time and the extended ones.
pub(crate) fn basic_attrs(metadata: &Metadata) -> Attrs {
    Attrs {
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: metadata.gid(),
        ..Attrs::default()
    }
}

fn attrs_of(path: &Path, metadata: &Metadata) -> io::Result<Attrs> {
    let extended = if metadata.is_file() || metadata.is_dir() {
        read_extended(path)?
    } else {
        BTreeMap::new()
    };
    Ok(Attrs { extended, ..basic_attrs(metadata) })
}

pub(crate) fn modified(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec())
}

/// The `user.` extended attributes of `path`, which is followed. The others belong to the system.
pub fn read_extended(path: &Path) -> io::Result<BTreeMap<Bytes, Bytes>> {
    /// The kernel's limit on a list of names, and on a value.
    const MOST: usize = 1 << 16;
    match rustix::fs::listxattr(path, &mut [0_u8; 0]) {
        Ok(0) | Err(Errno::NOTSUP) => return Ok(BTreeMap::new()),
        listed => listed?,
    };
    let (mut names, mut value) = (vec![0; MOST], vec![0; MOST]);
    let len = rustix::fs::listxattr(path, &mut names[..])?;
    let read = |name: &[u8]| {
        let len = rustix::fs::getxattr(path, name, &mut value[..])?;
        Ok((Bytes::copy_from_slice(name), Bytes::copy_from_slice(&value[..len])))
    };
    names[..len]
        .split(|&byte| byte == 0)
        .filter(|name| name.starts_with(b"user."))
        .map(read)
        .collect()
}

/// The parts of `file`, which has `size` bytes, that are not holes.
pub fn data_extents(file: &File, size: u64) -> io::Result<Vec<Span>> {
    let mut extents = Vec::new();
    let mut at = 0;
    while at < size {
        let start = match rustix::fs::seek(file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        at = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        extents.extend(Span { start, end: at }.overlap(Span::at(0, size)));
    }
    Ok(extents)
}

fn read_content(file: &File, size: u64) -> io::Result<Content> {
    let mut content = Content::default();
    for chunk in data_extents(file, size)?.into_iter().flat_map(|extent| extent.chunks(CHUNK_BYTES))
    {
        let mut bytes = vec![0; chunk.len() as usize];
        file.read_exact_at(&mut bytes, chunk.start)?;
        content.write(chunk.start, &bytes.into());
    }
    content.set_size(size);
    Ok(content)
}
