//! Builds a manifest from a mounted tree, and verifies a tree against a manifest.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use brownout_block::FsStep;
use brownout_process::heartbeat;
use md5::{Digest as _, Md5};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::listing::compare_listings;
use super::{FixtureManifest, PathClaim, format_stat};
use crate::walk::walk;
use crate::{Error, Result};

pub(crate) type Md5Digest = [u8; 16];

/// Offsets at which filesystems change how they store data. A test read straddles each.
const BOUNDARIES: [u64; 6] = [1 << 20, 128 << 10, 64 << 10, 16 << 10, 4096, 512];
const PIECE_BYTES: usize = 1021;
/// The end of a passing check's message, which describes the control in
/// [`FixtureManifest::verify`].
pub(crate) const HASH_CONTROL: &str = "a deliberately altered hash is detected";

pub(crate) fn md5_of(bytes: &[u8]) -> Md5Digest {
    Md5::digest(bytes).into()
}

/// The MD5 of `file`. It first reads small pieces at unaligned offsets, while nothing is cached,
/// and fails if they differ from a sequential read.
fn file_md5(mut file: File) -> io::Result<Md5Digest> {
    let size = file.metadata()?.len();
    let inside = [size.saturating_sub(77), size / 2 + 1, 1];
    let starts = BOUNDARIES.map(|boundary| boundary - 333).into_iter().chain(inside);
    let mut pieces = Vec::new();
    for start in starts.filter(|&start| start < size) {
        let mut piece = vec![0; PIECE_BYTES.min((size - start) as usize)];
        file.read_exact_at(&mut piece, start)?;
        pieces.push((start, piece));
    }
    let (mut hasher, mut chunk, mut offset) = (Md5::new(), Vec::new(), 0);
    while file.by_ref().take(1 << 20).read_to_end(&mut chunk)? > 0 && offset <= size {
        for (start, piece) in &pieces {
            let from = offset.max(*start);
            let to = (offset + chunk.len() as u64).min(start + piece.len() as u64);
            if from < to
                && chunk[(from - offset) as usize..(to - offset) as usize]
                    != piece[(from - start) as usize..(to - start) as usize]
            {
                return Err(io::Error::other(format!(
                    "a read at offset {start} returns different bytes than a sequential read"
                )));
            }
        }
        hasher.update(&chunk);
        offset += chunk.len() as u64;
        chunk.clear();
        heartbeat();
    }
    if offset == size {
        Ok(hasher.finalize().into())
    } else {
        Err(io::Error::other(format!("its size is {size}, but reading it returns {offset} bytes")))
    }
}

fn stat_of(metadata: &Metadata) -> [u64; 5] {
    let [mode, uid, gid] = [metadata.mode(), metadata.uid(), metadata.gid()].map(u64::from);
    [mode, metadata.nlink(), uid, gid, metadata.ino()]
}

fn statfs(dir: &Path) -> io::Result<[u64; 4]> {
    let found = rustix::fs::statvfs(dir)?;
    let kib = |blocks: u64| blocks.saturating_mul(found.f_frsize) / 1024;
    let used = found.f_blocks.saturating_sub(found.f_bfree);
    let inodes = found.f_files.saturating_sub(found.f_ffree);
    Ok([kib(found.f_blocks), kib(used), kib(found.f_bavail), inodes])
}

/// Like [`walk`], but every error names the path, relative to `root`, at which it occurred.
fn walk_volume(
    root: &Path,
    mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let at = |path: &Path, cause: io::Error| {
        io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
    };
    walk(root, &at, &mut |path, metadata| visit(path, metadata).map_err(|cause| at(path, cause)))
}

/// Describes how `path` differs from `claim`, if it does. It follows no link out of `root` and
/// opens no device. A corrupt file must fail with EIO or one of `corruption_errors`.
fn mismatch(
    root: &File,
    path: &Path,
    claim: &PathClaim,
    corruption_errors: &[Errno],
) -> io::Result<Option<String>> {
    let reads = matches!(claim, PathClaim::Md5(_) | PathClaim::Corrupt);
    let flags =
        OFlags::PATH | OFlags::CLOEXEC | if reads { OFlags::empty() } else { OFlags::NOFOLLOW };
    let handle =
        File::from(rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?);
    let metadata = handle.metadata()?;
    if reads && !metadata.is_file() {
        return Ok(Some("it is not a regular file".to_owned()));
    }
    let read = || File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())).and_then(file_md5);
    let (what, found, claimed) = match claim {
        PathClaim::Corrupt => {
            let reports_corruption =
                |errno: Errno| errno == Errno::IO || corruption_errors.contains(&errno);
            return Ok(match read() {
                Ok(_) => Some("it is marked as corrupt, but was read with no error".to_owned()),
                Err(error) if Errno::from_io_error(&error).is_some_and(reports_corruption) => None,
                Err(error) => {
                    Some(format!("it is marked as corrupt and must give EIO, not: {error}"))
                }
            });
        }
        PathClaim::Md5(digest) => ("MD5", hex::encode(read()?), hex::encode(digest)),
        PathClaim::Blocks(blocks) => {
            ("block count", metadata.blocks().to_string(), blocks.to_string())
        }
        PathClaim::Link(_) if !metadata.is_symlink() => {
            return Ok(Some("it is not a symbolic link".to_owned()));
        }
        PathClaim::Link(target) => {
            let found = rustix::fs::readlinkat(&handle, "", Vec::new())?;
            let quoted = |bytes: &[u8]| format!("\"{}\"", bytes.escape_ascii());
            ("target", quoted(found.as_bytes()), quoted(target.as_os_str().as_bytes()))
        }
        PathClaim::Stat(fields) => {
            let found =
                std::array::from_fn(|index| fields[index].map(|_| stat_of(&metadata)[index]));
            ("stat (mode, links, owner, group, inode)", format_stat(found), format_stat(*fields))
        }
    };
    Ok((found != claimed).then(|| format!("its {what} is {found}, not {claimed}")))
}

/// Returns the `names` that are missing from a listing of `dir`, which is under `root`.
fn unlisted<'a>(
    root: &File,
    dir: &Path,
    mut names: BTreeSet<&'a OsStr>,
) -> io::Result<BTreeSet<&'a OsStr>> {
    let (path, flags) = (Path::new(".").join(dir), OFlags::DIRECTORY | OFlags::CLOEXEC);
    let opened = rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
    for entry in rustix::fs::Dir::new(opened)? {
        names.remove(OsStr::from_bytes(entry?.file_name().to_bytes()));
    }
    heartbeat();
    Ok(names)
}

impl FixtureManifest {
    /// Builds the manifest of the tree at `dir`. Unless `is_exact`, it omits what can differ
    /// between implementations: block counts, inode numbers, directory link counts and `statfs`.
    pub(crate) fn from_dir(dir: &Path, is_exact: bool) -> io::Result<Self> {
        let (mut rows, mut entries) = (Vec::new(), 0);
        walk_volume(dir, |path, metadata| {
            let mut fields = stat_of(metadata).map(Some);
            fields[1] = fields[1].filter(|_| is_exact || !metadata.is_dir());
            fields[4] = fields[4].filter(|_| is_exact);
            let mut add = |claim| rows.push((path.to_owned(), claim));
            add(PathClaim::Stat(fields));
            if metadata.is_file() {
                if is_exact {
                    add(PathClaim::Blocks(metadata.blocks()));
                }
                add(PathClaim::Md5(file_md5(File::open(dir.join(path))?)?));
            } else if metadata.is_symlink() {
                add(PathClaim::Link(fs::read_link(dir.join(path))?));
            }
            entries += 1;
            Ok(())
        })?;
        let statfs = if is_exact { Some(statfs(dir)?) } else { None };
        Ok(Self { rows, entries: Some(entries), statfs, ..Self::default() })
    }

    /// Describes each row that the tree at `dir` does not match.
    fn row_mismatches(&self, dir: &Path, corruption_errors: &[Errno]) -> Vec<String> {
        let root = match File::open(dir) {
            Ok(root) => root,
            Err(cause) => return vec![format!("the root: {cause}")],
        };
        let (mut found, mut by_dir) = (Vec::new(), BTreeMap::<&Path, BTreeSet<&OsStr>>::new());
        for (path, claim) in &self.rows {
            heartbeat();
            let what = mismatch(&root, path, claim, corruption_errors)
                .unwrap_or_else(|cause| Some(cause.to_string()));
            match (what, path.parent().zip(path.file_name())) {
                (Some(what), _) => found.push(format!("{}: {what}", path.display())),
                (None, Some((dir, name))) => drop(by_dir.entry(dir).or_default().insert(name)),
                (None, None) => {}
            }
        }
        found.dedup();
        for (dir, names) in by_dir {
            let line =
                |name| format!("{}: its directory does not list it", dir.join(name).display());
            match unlisted(&root, dir, names) {
                Ok(names) => found.extend(names.into_iter().map(line)),
                Err(cause) => found.push(format!("cannot list {dir:?}: {cause}")),
            }
        }
        found
    }

    /// Describes each problem of the tree at `dir` as a whole. It lists every directory and looks
    /// up every name, whether or not a row mentions it.
    fn tree_mismatches(&self, dir: &Path) -> Vec<String> {
        let (mut found, mut names) = (Vec::new(), 0_u64);
        if let Some(claimed) = self.statfs {
            let what = "statfs (KiB, used, available, inodes)";
            match statfs(dir) {
                Ok(actual) if actual == claimed => {}
                Ok(actual) => found.push(format!("{what} gives {actual:?}, not {claimed:?}")),
                Err(cause) => found.push(format!("{what}: {cause}")),
            }
        }
        let walked = compare_listings(dir).and_then(|()| {
            walk_volume(dir, |path, metadata| {
                names += 1;
                if metadata.is_dir() { compare_listings(&dir.join(path)) } else { Ok(()) }
            })
        });
        match (walked, self.entries) {
            (Err(cause), _) => found.push(format!("while walking the tree: {cause}")),
            (Ok(()), Some(claimed)) if claimed != names => {
                found.push(format!("the tree has {names} entries, not {claimed}"));
            }
            (Ok(()), _) => {}
        }
        found
    }

    /// Verifies the tree at `dir`. A mismatch is a failure of `step`. As a control, it then
    /// verifies that a deliberately altered hash does not match.
    pub(crate) fn verify(&self, dir: &Path, step: FsStep) -> Result<()> {
        self.verify_allowing(dir, step, &[])
    }

    /// Like [`Self::verify`], but a corrupt file may also fail with one of `corruption_errors`.
    pub(crate) fn verify_allowing(
        &self,
        dir: &Path,
        step: FsStep,
        corruption_errors: &[Errno],
    ) -> Result<()> {
        let mismatches =
            [self.row_mismatches(dir, corruption_errors), self.tree_mismatches(dir)].concat();
        if !mismatches.is_empty() {
            return Err(Error::step(step, mismatches.join("\n")));
        }
        let Some((path, mut digest)) = self.hashes().last() else {
            return Err(Error::nothing_to_test("the manifest has no hash. List a file"));
        };
        digest[0] = !digest[0];
        let rows = vec![(path.to_owned(), PathClaim::Md5(digest))];
        let altered = Self { rows, ..Self::default() };
        if altered.row_mismatches(dir, &[]).is_empty() {
            return Err(Error::ControlFailed(format!(
                "{path:?} also matches a deliberately altered hash. Check that the file reads the same each time"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_opens_and_is_not_listed_is_a_mismatch() {
        // procfs can look up a thread by its id, but lists only processes.
        let mismatches = std::thread::spawn(|| {
            let thread = fs::read_link("/proc/thread-self").unwrap().file_name().unwrap().into();
            let rows = [thread, "version".into()].map(|path| (path, PathClaim::Stat([None; 5])));
            FixtureManifest { rows: rows.into(), ..FixtureManifest::default() }
                .row_mismatches("/proc".as_ref(), &[])
        });
        let mismatches = mismatches.join().unwrap();
        assert!(matches!(&mismatches[..], [only] if only.ends_with("does not list it")));
    }
}
