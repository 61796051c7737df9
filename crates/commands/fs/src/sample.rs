//! A tree whose files straddle the sizes at which filesystems change how they store things.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use brownout_block::{Capability, Description};

use crate::Error;
use crate::engine::advance;
use crate::error::During;
use crate::manifest::{Claim, Digest, Manifest, digest_of};
use crate::stuff::stuff;

/// Limits of data in an inode (ext4's two, HAMMER2's, Btrfs's, F2FS's), then blocks, nodes and units of compression.
const BOUNDARIES: [usize; 11] =
    [1, 60, 160, 512, 2048, 3488, 4096, 16 << 10, 64 << 10, 128 << 10, 1 << 20];
const TARGET_LENGTHS: [usize; 9] = [1, 59, 60, 61, 255, 511, 512, 513, 1023];
const NAMES: [&str; 5] = ["with space", "100%41", "größe-サイズ", "-dash", ".hidden"];
/// It needs about this much room.
pub(crate) const SAMPLE_BYTES: u64 = 24 << 20;

/// Writes files in one directory, and remembers what each should hold.
pub(crate) struct Scribe {
    root: PathBuf,
    meant: HashMap<PathBuf, Digest>,
    key: u64,
}

/// Lines that compress well, and that all differ.
fn prose(key: u64, len: usize) -> Vec<u8> {
    (0_u64..)
        .flat_map(|line| {
            format!("line {line:06} of file {key}, which says the same each time\n").into_bytes()
        })
        .take(len)
        .collect()
}

impl Scribe {
    /// `key` chooses the bytes.
    pub(crate) fn new(root: &Path, key: u64) -> Self {
        Self { root: root.to_owned(), meant: HashMap::new(), key }
    }

    fn next_key(&mut self) -> u64 {
        self.key = self.key.wrapping_add(1);
        self.key
    }

    /// Makes a file of `size` bytes with holes between `pieces`.
    fn put(&mut self, path: &str, size: usize, pieces: &[(usize, Vec<u8>)]) -> io::Result<()> {
        let (real, mut whole) = (self.root.join(path), vec![0; size]);
        real.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::create(&real)?;
        for (offset, bytes) in pieces {
            file.write_all_at(bytes, *offset as u64)?;
            whole[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        if pieces.iter().all(|(offset, bytes)| offset + bytes.len() < size) {
            file.set_len(size as u64)?;
        }
        self.meant.insert(path.into(), digest_of(&whole));
        advance(0);
        Ok(())
    }

    pub(crate) fn noise(&mut self, path: &str, size: usize) -> io::Result<()> {
        let bytes = stuff(self.next_key(), 0, size);
        self.put(path, size, &[(0, bytes)])
    }

    /// Writes the whole sample in the new directory `top`.
    pub(crate) fn sample(&mut self, top: &str, description: &Description) -> io::Result<()> {
        for size in BOUNDARIES.into_iter().flat_map(|boundary| boundary - 1..=boundary + 1) {
            self.noise(&format!("{top}/noise/{size}"), size)?;
            let text = prose(self.next_key(), size);
            self.put(&format!("{top}/text/{size}"), size, &[(0, text)])?;
            self.put(&format!("{top}/zeros/{size}"), size, &[(0, vec![0; size])])?;
        }
        let key = self.next_key();
        let stripes: Vec<(usize, Vec<u8>)> = (0..8)
            .map(|nth| {
                (
                    nth * 70_000,
                    if nth % 2 == 0 { prose(key, 70_000) } else { stuff(key, nth as u64, 70_000) },
                )
            })
            .collect();
        self.put(&format!("{top}/mixed"), 560_000, &stripes)?;
        self.put(&format!("{top}/sparse/empty"), 1 << 20, &[])?;
        self.put(
            &format!("{top}/sparse/ends"),
            2 << 20,
            &[(0, stuff(key, 0, 1)), ((2 << 20) - 1, stuff(key, 1, 1))],
        )?;
        let comb: Vec<(usize, Vec<u8>)> =
            (0..20).map(|nth| (nth * 65_536 + 65_000, stuff(key, nth as u64, 1000))).collect();
        self.put(&format!("{top}/sparse/comb"), 1_400_000, &comb)?;
        for name in NAMES
            .map(str::to_owned)
            .into_iter()
            .chain(["n".repeat(255), "deep/".repeat(20) + "file"])
        {
            self.noise(&format!("{top}/names/{name}"), 100)?;
        }
        (0..300)
            .try_for_each(|number| self.noise(&format!("{top}/many/entry-number-{number}"), 10))?;
        let real = |path: &str| self.root.join(top).join(path);
        fs::create_dir(real("empty"))?;
        if description.has(Capability::Symlinks) {
            let target = |len: usize| "abcdefg/".repeat(len)[..len - 1].to_owned() + "z";
            TARGET_LENGTHS
                .into_iter()
                .try_for_each(|len| symlink(target(len), real(&format!("link-{len}"))))?;
        }
        if description.has(Capability::HardLinks) {
            ["twin", "names/twin"]
                .into_iter()
                .try_for_each(|name| fs::hard_link(real("mixed"), real(name)))?;
        }
        if description.has(Capability::Modes) {
            chown(real("noise/60"), Some(1234), Some(70_000))?;
            [("noise/60", 0o600), ("noise/61", 0o751), ("empty", 0o1777)]
                .into_iter()
                .try_for_each(|(path, mode)| {
                    fs::set_permissions(real(path), Permissions::from_mode(mode))
                })?;
        }
        Ok(())
    }

    /// Replaces, lengthens, shortens, moves and removes some of the sample in `top`.
    pub(crate) fn edit(&mut self, top: &str) -> io::Result<()> {
        self.noise(&format!("{top}/text/4096"), 5000)?;
        let real = |path: &str| self.root.join(top).join(path);
        for (path, size) in [("noise/59", 9000), ("noise/131072", 300)] {
            let mut bytes = fs::read(real(path))?;
            let (file, added) = (
                File::options().write(true).open(real(path))?,
                stuff(self.key, 0, size - bytes.len().min(size)),
            );
            file.write_all_at(&added, bytes.len() as u64)
                .and_then(|()| file.set_len(size as u64))?;
            bytes.extend(added);
            self.meant.insert(Path::new(top).join(path), digest_of(&bytes[..size]));
        }
        fs::rename(real("sparse"), real("names/moved"))?;
        (0..300)
            .step_by(2)
            .try_for_each(|number| fs::remove_file(real(&format!("many/entry-number-{number}"))))
    }

    /// The manifest of all under its root. What it wrote is there with the hash of what it meant to write.
    pub(crate) fn manifest(&self) -> Result<Manifest, Error> {
        let mut manifest = Manifest::take(&self.root, false).during("read")?;
        manifest.rows.retain(|(path, claim)| {
            !matches!(claim, Claim::Md5(_)) || !self.meant.contains_key(path)
        });
        manifest
            .rows
            .extend(self.meant.iter().map(|(path, digest)| (path.clone(), Claim::Md5(*digest))));
        manifest.rows.sort_by(|first, second| first.0.cmp(&second.0));
        Ok(manifest)
    }
}
