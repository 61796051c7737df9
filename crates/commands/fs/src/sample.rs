//! Writes the sample tree, whose file sizes straddle the limits at which filesystems change how
//! they store data.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use brownout_block::{FsCapability, FsDescription, FsStep};
use brownout_process::heartbeat;

use crate::Result;
use crate::error::FsErrorContext;
use crate::manifest::{FixtureManifest, Md5Digest, PathClaim, md5_of};
use crate::pattern::pattern_bytes;

/// File sizes to straddle: the inline data limits of ext4 (two), HAMMER2, Btrfs and F2FS, then
/// common sizes of blocks, tree nodes and compression units.
const BOUNDARIES: [usize; 11] =
    [1, 60, 160, 512, 2048, 3488, 4096, 16 << 10, 64 << 10, 128 << 10, 1 << 20];
const TARGET_LENGTHS: [usize; 9] = [1, 59, 60, 61, 255, 511, 512, 513, 1023];
const UNUSUAL_NAMES: [&str; 5] = ["with space", "100%41", "größe-サイズ", "-dash", ".hidden"];
/// The approximate space that the sample tree needs.
pub(crate) const SAMPLE_BYTES: u64 = 24 << 20;

/// Writes test files under one directory, and remembers the hash that each should have.
pub(crate) struct TestFileWriter {
    root: PathBuf,
    expected: HashMap<PathBuf, Md5Digest>,
    key: u64,
}

/// Text that compresses well, but in which no two lines are the same.
fn compressible_text(key: u64, len: usize) -> Vec<u8> {
    let line = |line: u64| format!("line {line:06} of file {key}, which says the same each time\n");
    (0..).flat_map(|number| line(number).into_bytes()).take(len).collect()
}

impl TestFileWriter {
    /// `key` selects the data that is written.
    pub(crate) fn new(root: &Path, key: u64) -> Self {
        Self { root: root.to_owned(), expected: HashMap::new(), key }
    }

    fn next_key(&mut self) -> u64 {
        self.key = self.key.wrapping_add(1);
        self.key
    }

    /// Creates a file of `size` bytes from `pieces`, with holes between them.
    fn write_sparse(
        &mut self,
        path: &str,
        size: usize,
        pieces: &[(usize, Vec<u8>)],
    ) -> io::Result<()> {
        let (full_path, mut contents) = (self.root.join(path), vec![0; size]);
        fs::create_dir_all(full_path.parent().unwrap_or(&self.root))?;
        let file = File::create(&full_path)?;
        for (offset, bytes) in pieces {
            file.write_all_at(bytes, *offset as u64)?;
            contents[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        if pieces.iter().all(|(offset, bytes)| offset + bytes.len() < size) {
            file.set_len(size as u64)?;
        }
        self.expected.insert(path.into(), md5_of(&contents));
        heartbeat();
        Ok(())
    }

    pub(crate) fn write_random(&mut self, path: &str, size: usize) -> io::Result<()> {
        let bytes = pattern_bytes(self.next_key(), 0, size);
        self.write_sparse(path, size, &[(0, bytes)])
    }

    /// Writes the sample tree in the new directory `top`.
    pub(crate) fn write_tree(&mut self, top: &str, description: &FsDescription) -> io::Result<()> {
        for size in BOUNDARIES.into_iter().flat_map(|boundary| boundary - 1..=boundary + 1) {
            self.write_random(&format!("{top}/noise/{size}"), size)?;
            let text = compressible_text(self.next_key(), size);
            self.write_sparse(&format!("{top}/text/{size}"), size, &[(0, text)])?;
            self.write_sparse(&format!("{top}/zeros/{size}"), size, &[(0, vec![0; size])])?;
        }
        let key = self.next_key();
        let stripe = |nth: usize| match nth % 2 {
            0 => (nth * 70_000, compressible_text(key, 70_000)),
            _ => (nth * 70_000, pattern_bytes(key, nth as u64, 70_000)),
        };
        let stripes: Vec<_> = (0..8).map(stripe).collect();
        self.write_sparse(&format!("{top}/mixed"), 560_000, &stripes)?;
        self.write_sparse(&format!("{top}/sparse/empty"), 1 << 20, &[])?;
        let ends = [(0, pattern_bytes(key, 0, 1)), ((2 << 20) - 1, pattern_bytes(key, 1, 1))];
        self.write_sparse(&format!("{top}/sparse/ends"), 2 << 20, &ends)?;
        let tooth = |nth: usize| (nth * 65_536 + 65_000, pattern_bytes(key, nth as u64, 1000));
        let comb: Vec<_> = (0..20).map(tooth).collect();
        self.write_sparse(&format!("{top}/sparse/comb"), 1_400_000, &comb)?;
        let (long, deep) = ("n".repeat(255), "deep/".repeat(20) + "file");
        for name in UNUSUAL_NAMES.into_iter().chain([long.as_str(), deep.as_str()]) {
            self.write_random(&format!("{top}/names/{name}"), 100)?;
        }
        for number in 0..300 {
            self.write_random(&format!("{top}/many/entry-number-{number}"), 10)?;
        }
        let full_path = |path: &str| self.root.join(top).join(path);
        fs::create_dir(full_path("empty"))?;
        if description.has(FsCapability::Symlinks) {
            for len in TARGET_LENGTHS {
                let target = "abcdefg/".repeat(len)[..len - 1].to_owned() + "z";
                symlink(target, full_path(&format!("link-{len}")))?;
            }
        }
        if description.has(FsCapability::HardLinks) {
            fs::hard_link(full_path("mixed"), full_path("twin"))?;
            fs::hard_link(full_path("mixed"), full_path("names/twin"))?;
        }
        if description.has(FsCapability::Modes) {
            chown(full_path("noise/60"), Some(1234), Some(70_000))?;
            for (path, mode) in [("noise/60", 0o600), ("noise/61", 0o751), ("empty", 0o1777)] {
                fs::set_permissions(full_path(path), Permissions::from_mode(mode))?;
            }
        }
        Ok(())
    }

    /// Overwrites, extends, truncates, renames and deletes some files of the sample tree in `top`.
    pub(crate) fn edit_tree(&mut self, top: &str) -> io::Result<()> {
        self.write_random(&format!("{top}/text/4096"), 5000)?;
        let full_path = |path: &str| self.root.join(top).join(path);
        for (path, size) in [("noise/59", 9000), ("noise/131072", 300)] {
            let mut bytes = fs::read(full_path(path))?;
            let file = File::options().write(true).open(full_path(path))?;
            let added = pattern_bytes(self.key, 0, size - bytes.len().min(size));
            file.write_all_at(&added, bytes.len() as u64)?;
            file.set_len(size as u64)?;
            bytes.extend(added);
            self.expected.insert(Path::new(top).join(path), md5_of(&bytes[..size]));
        }
        fs::rename(full_path("sparse"), full_path("names/moved"))?;
        for number in (0..300).step_by(2) {
            fs::remove_file(full_path(&format!("many/entry-number-{number}")))?;
        }
        Ok(())
    }

    /// The manifest of everything under the root. Files from this writer have the hash of the data
    /// that was written, not of the data that reads back.
    pub(crate) fn manifest(&self) -> Result<FixtureManifest> {
        let mut manifest = FixtureManifest::from_dir(&self.root, false).during(FsStep::Read)?;
        manifest.rows.retain(|(path, claim)| {
            !matches!(claim, PathClaim::Md5(_)) || !self.expected.contains_key(path)
        });
        for (path, digest) in &self.expected {
            manifest.rows.push((path.clone(), PathClaim::Md5(*digest)));
        }
        manifest.rows.sort_by(|first, second| first.0.cmp(&second.0));
        Ok(manifest)
    }
}
