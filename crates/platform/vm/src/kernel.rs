//! Finds the kernel image and its modules in the file, package or source tree given to `--kernel`.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use brownout_sys::{AtPath, PathError, if_present, map_file};
use bytes::{Buf, Bytes};
use memchr::memmem;
use object::Endianness;
use object::read::elf::{ElfFile64, ProgramHeader};

use crate::{Error, tool};

const DEB_MAGIC: &[u8] = b"!<arch>\n";
pub(crate) const ELF_MAGIC: &[u8] = b"\x7fELF";
/// `XEN_ELFNOTE_PHYS32_ENTRY`, with which QEMU can start an ELF kernel.
const PVH_ENTRY: u32 = 18;
/// This and the next three constants are offsets in a bzImage, from the x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const VERSION: usize = 0x20e;
const PAYLOAD: usize = 0x248;
/// A string that is present only in a kernel built with KASAN.
pub(crate) const KASAN_MESSAGE: &str = "BUG: KASAN: ";

/// A guest's kernel, as files on the host.
pub(crate) struct KernelImage {
    /// The file that QEMU boots.
    pub(crate) image: PathBuf,
    /// The uncompressed ELF kernel. `None` if the image uses an unsupported compression.
    pub(crate) elf: Option<PathBuf>,
    pub(crate) release: String,
    pub(crate) has_kasan: bool,
    /// The directory that contains the kernel's modules.
    pub(crate) module_root: Option<PathBuf>,
    bytes: Bytes,
}

/// The directory that caches unpacked kernels and packages.
pub(crate) fn cache_dir() -> PathBuf {
    let own =
        || std::env::temp_dir().join(format!("brownout-cache-{}", rustix::process::geteuid()));
    brownout_report::cache_dir().unwrap_or_else(own).join("kernels")
}

/// Returns the cache directory for the contents of `source`. On a cache miss, `make` fills it.
fn cached(source: &Path, make: impl FnOnce(&Path) -> Result<(), Error>) -> Result<PathBuf, Error> {
    let hash = brownout_report::sha256_of(source).at(source)?;
    let cache = cache_dir();
    let dir = cache.join(&hash[..32]);
    if !path_exists(&dir)? {
        let new = fs::create_dir_all(&cache).and_then(|()| tempfile::tempdir_in(&cache));
        let new = new.at(&cache)?;
        make(new.path())?;
        // The rename fails if a concurrent run has filled the same cache entry, which is fine.
        if let Err(cause) = fs::rename(new.path(), &dir)
            && !path_exists(&dir)?
        {
            return Err(PathError::new(&dir, cause).into());
        }
    }
    Ok(dir)
}

pub(crate) fn path_exists(path: &Path) -> Result<bool, Error> {
    Ok(if_present(fs::metadata(path)).at(path)?.is_some())
}

fn first_existing(paths: impl IntoIterator<Item = PathBuf>) -> Result<Option<PathBuf>, Error> {
    for path in paths {
        if path_exists(&path)? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

pub(crate) fn map(path: &Path) -> Result<Bytes, Error> {
    Ok(File::open(path).and_then(|file| map_file(&file)).at(path)?)
}

/// Finds the single kernel image in the unpacked package at `root`.
fn installed_in(root: &Path) -> Result<PathBuf, Error> {
    let (boot, mut found) = (root.join("boot"), Vec::new());
    for entry in if_present(fs::read_dir(&boot)).at(&boot)?.into_iter().flatten() {
        let entry = entry.at(&boot)?;
        if entry.file_name().as_encoded_bytes().starts_with(b"vmlinuz-") {
            found.push(entry.path());
        }
    }
    match (found.pop(), found.is_empty()) {
        (Some(image), true) => Ok(image),
        (Some(_), false) => Err(Error::SeveralKernels(boot)),
        (None, _) => Err(Error::NotKernel(root.to_owned())),
    }
}

/// Returns a bzImage's release string and its compressed kernel.
fn parse_bzimage(bytes: &[u8]) -> Option<(String, &[u8])> {
    bytes.get(MAGIC..).filter(|rest| rest.starts_with(b"HdrS"))?;
    let version = usize::from(bytes.get(VERSION..)?.try_get_u16_le().ok()?) + 0x200;
    let mut header = bytes.get(PAYLOAD..)?;
    let (offset, len) = (header.try_get_u32_le().ok()?, header.try_get_u32_le().ok()?);
    let start = (usize::from(bytes[SETUP_SECTORS]) + 1) * 512 + offset as usize;
    let payload = bytes.get(start..start + len as usize)?;
    // The payload ends with the uncompressed size. Only gzip has that as part of its own format.
    let size_bytes = if payload.starts_with(b"\x1f\x8b") { 0 } else { 4 };
    let compressed = payload.get(..payload.len().checked_sub(size_bytes)?)?;
    Some((release_at(bytes.get(version..)?)?, compressed))
}

fn release_at(text: &[u8]) -> Option<String> {
    let word = text.split(|byte| !byte.is_ascii_graphic()).next()?;
    word.first()?.is_ascii_digit().then(|| String::from_utf8_lossy(word).into_owned())
}

fn has_pvh_entry(bytes: &[u8]) -> bool {
    let Ok(elf) = ElfFile64::<Endianness>::parse(bytes) else { return false };
    let endian = elf.endian();
    let lists =
        elf.elf_program_headers().iter().filter_map(|part| part.notes(endian, bytes).ok()?);
    lists
        .flat_map(|mut notes| std::iter::from_fn(move || notes.next().ok()?))
        .any(|note| note.name() == b"Xen" && note.n_type(endian).0 == PVH_ENTRY)
}

/// Maps the ELF kernel, if there is one. Also returns whether it was built with KASAN.
fn map_elf(elf: Option<&Path>) -> Result<(Bytes, bool), Error> {
    let bytes = elf.map_or(Ok(Bytes::new()), map)?;
    let has_kasan = memmem::find(&bytes, KASAN_MESSAGE.as_bytes()).is_some();
    Ok((bytes, has_kasan))
}

impl KernelImage {
    pub(crate) fn find(given: &Path) -> Result<Self, Error> {
        if fs::metadata(given).at(given)?.is_dir() {
            let built = ["arch/x86/boot/bzImage", "vmlinux"].map(|name| given.join(name));
            return match first_existing(built)? {
                Some(image) => Self::from_source_tree(given, &image),
                None => Self::open(&installed_in(given)?),
            };
        }
        let mut start = Vec::new();
        let read = File::open(given).and_then(|file| file.take(8).read_to_end(&mut start));
        read.at(given)?;
        if start != DEB_MAGIC {
            return Self::open(given);
        }
        let root = cached(given, |dir| {
            let mut command = tool::command("dpkg-deb", "dpkg")?;
            let package = std::path::absolute(given).at(given)?;
            command.arg("-x").arg(package).arg(dir);
            tool::unpack(command, "dpkg-deb", given).map(drop)
        })?;
        match installed_in(&root) {
            Err(Error::NotKernel(_)) => Err(Error::NotKernel(given.to_owned())),
            image => Self::open(&image?),
        }
    }

    /// Opens the kernel built in a source tree, and prefers the tree's `vmlinux` for its debug
    /// information.
    fn from_source_tree(tree: &Path, image: &Path) -> Result<Self, Error> {
        let this = Self::open(image)?;
        let elf = first_existing([tree.join("vmlinux")])?.or(this.elf.clone());
        let (bytes, has_kasan) = map_elf(elf.as_deref())?;
        Ok(Self { elf, bytes, has_kasan, module_root: Some(tree.to_owned()), ..this })
    }

    fn open(image: &Path) -> Result<Self, Error> {
        let (bytes, not_kernel) = (map(image)?, || Error::NotKernel(image.to_owned()));
        let (release, elf) = if bytes.starts_with(ELF_MAGIC) {
            const BANNER: &[u8] = b"Linux version ";
            let mut banners = memmem::find_iter(&bytes, BANNER);
            let release = banners.find_map(|at| release_at(&bytes[at + BANNER.len()..]));
            (release.ok_or_else(not_kernel)?, Some(image.to_owned()))
        } else {
            let (release, payload) = parse_bzimage(&bytes).ok_or_else(not_kernel)?;
            // Decompress on the host: under emulation, decompressing takes longer than booting.
            let dir = cached(image, |dir| match tool::decompress(payload, image)? {
                Some(elf) => Ok(fs::write(dir.join("vmlinux"), elf).at(dir)?),
                None => Ok(()),
            })?;
            (release, first_existing([dir.join("vmlinux")])?)
        };
        let (bytes, has_kasan) = map_elf(elf.as_deref())?;
        let beside = image.parent().unwrap_or(image).join("..");
        let roots = [beside.join("lib"), beside.join("usr/lib"), "/lib".into()];
        // A KASAN kernel cannot boot through PVH: its entry code is instrumented, and runs before
        // the shadow memory exists.
        let is_direct = has_pvh_entry(&bytes) && !has_kasan;
        let image = elf.clone().filter(|_| is_direct).unwrap_or(image.to_owned());
        let module_root = first_existing(roots.map(|lib| lib.join("modules").join(&release)))?;
        Ok(Self { image, elf, release, has_kasan, module_root, bytes })
    }

    /// Whether the uncompressed kernel contains `text`.
    pub(crate) fn contains_text(&self, text: &str) -> bool {
        memmem::find(&self.bytes, text.as_bytes()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use brownout_base::{Rng, Seed};

    use super::*;

    #[test]
    fn a_bzimage_parses_and_a_damaged_image_never_panics() {
        let mut image = vec![0; 2048];
        image[SETUP_SECTORS] = 1;
        image[MAGIC..][..4].copy_from_slice(b"HdrS");
        image[VERSION] = 0x80;
        image[0x280..][..12].copy_from_slice(b"6.1.0-x (me)");
        (image[PAYLOAD], image[PAYLOAD + 4]) = (16, 7);
        image[1040..][..3].copy_from_slice(b"abc");
        assert_eq!(parse_bzimage(&image), Some(("6.1.0-x".to_owned(), &b"abc"[..])));
        let mut random = Rng::new(Seed(1), "bzimage");
        for _ in 0..5000 {
            let mut damaged = image[..random.below(2048) as usize + 1].to_vec();
            let at = (SETUP_SECTORS + random.below(0x70) as usize).min(damaged.len() - 1);
            damaged[at] = random.below(256) as u8;
            assert!(parse_bzimage(&damaged).is_none_or(|(release, _)| !release.is_empty()));
        }
    }
}
