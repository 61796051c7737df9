//! Finds the kernel and its modules in what `--kernel` names.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use brownout_sys::{if_present, map_file};
use bytes::{Buf, Bytes};
use memchr::memmem;
use object::Endianness;
use object::read::elf::{ElfFile64, ProgramHeader};

use crate::{Error, tool};

const PACKAGE: &[u8] = b"!<arch>\n";
const ELF: &[u8] = b"\x7fELF";
/// `XEN_ELFNOTE_PHYS32_ENTRY`, with which QEMU can start an ELF kernel.
const PVH_ENTRY: u32 = 18;
/// Places in a bzImage, from the x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const VERSION: usize = 0x20e;
const PAYLOAD: usize = 0x248;
/// Only a kernel with KASAN can print this.
pub(crate) const KASAN: &str = "BUG: KASAN: ";

pub(crate) struct Kernel {
    /// What QEMU is given.
    pub(crate) image: PathBuf,
    /// The kernel itself, unless it is packed in a way that we do not know.
    pub(crate) elf: Option<PathBuf>,
    pub(crate) release: String,
    pub(crate) has_kasan: bool,
    /// Under which its modules are.
    pub(crate) module_root: Option<PathBuf>,
    bytes: Bytes,
}

/// Where what has been unpacked is kept.
pub(crate) fn cache() -> PathBuf {
    let own =
        || std::env::temp_dir().join(format!("brownout-cache-{}", rustix::process::geteuid()));
    brownout_report::cache_dir().unwrap_or_else(own).join("kernels")
}

/// The directory that `make` fills from the file `source`, the first time that its bytes are seen.
fn cached(source: &Path, make: impl FnOnce(&Path) -> Result<(), Error>) -> Result<PathBuf, Error> {
    let (cache, hash) = (cache(), brownout_report::sha256_of(source).map_err(Error::file(source))?);
    let dir = cache.join(&hash[..32]);
    if !is_there(&dir)? {
        let new = fs::create_dir_all(&cache).and_then(|()| tempfile::tempdir_in(&cache));
        let new = new.map_err(Error::file(&cache))?;
        make(new.path())?;
        // Another run may have made it meanwhile.
        if let Err(cause) = fs::rename(new.path(), &dir)
            && !is_there(&dir)?
        {
            return Err(Error::file(&dir)(cause));
        }
    }
    Ok(dir)
}

pub(crate) fn is_there(path: &Path) -> Result<bool, Error> {
    Ok(if_present(fs::metadata(path)).map_err(Error::file(path))?.is_some())
}

fn first_there(paths: impl IntoIterator<Item = PathBuf>) -> Result<Option<PathBuf>, Error> {
    let there = |path: PathBuf| is_there(&path).map(|is| is.then_some(path)).transpose();
    paths.into_iter().find_map(there).transpose()
}

fn map(path: &Path) -> Result<Bytes, Error> {
    File::open(path).and_then(|file| map_file(&file)).map_err(Error::file(path))
}

/// The one kernel in an unpacked package.
fn installed_in(root: &Path) -> Result<PathBuf, Error> {
    let (boot, mut found) = (root.join("boot"), Vec::new());
    for entry in if_present(fs::read_dir(&boot)).map_err(Error::file(&boot))?.into_iter().flatten()
    {
        let entry = entry.map_err(Error::file(&boot))?;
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

/// The release that a bzImage states, and its packed kernel.
fn parse_bzimage(bytes: &[u8]) -> Option<(String, &[u8])> {
    bytes.get(MAGIC..).filter(|rest| rest.starts_with(b"HdrS"))?;
    let version = usize::from(bytes.get(VERSION..)?.try_get_u16_le().ok()?) + 0x200;
    let mut place = bytes.get(PAYLOAD..)?;
    let (offset, len) = (place.try_get_u32_le().ok()?, place.try_get_u32_le().ok()?);
    let start = (usize::from(bytes[SETUP_SECTORS]) + 1) * 512 + offset as usize;
    let payload = bytes.get(start..start + len as usize)?;
    // The unpacked size follows it. In gzip's format that is a part of it.
    let size_bytes = if payload.starts_with(b"\x1f\x8b") { 0 } else { 4 };
    Some((
        release_at(bytes.get(version..)?)?,
        payload.get(..payload.len().checked_sub(size_bytes)?)?,
    ))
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

impl Kernel {
    pub(crate) fn find(given: &Path) -> Result<Self, Error> {
        if fs::metadata(given).map_err(Error::file(given))?.is_dir() {
            let built = ["arch/x86/boot/bzImage", "vmlinux"].map(|name| given.join(name));
            return match first_there(built)? {
                Some(image) => Self::built(given, &image),
                None => Self::open(&installed_in(given)?),
            };
        }
        let mut start = Vec::new();
        let read = File::open(given).and_then(|file| file.take(8).read_to_end(&mut start));
        read.map_err(Error::file(given))?;
        if start != PACKAGE {
            return Self::open(given);
        }
        let root = cached(given, |dir| {
            let mut command = tool::command("dpkg-deb", "dpkg")?;
            let package = std::path::absolute(given).map_err(Error::file(given))?;
            command.arg("-x").arg(package).arg(dir);
            tool::unpack(command, "dpkg-deb", given).map(drop)
        })?;
        match installed_in(&root) {
            Err(Error::NotKernel(_)) => Err(Error::NotKernel(given.to_owned())),
            image => Self::open(&image?),
        }
    }

    /// That of a source tree, whose vmlinux has any debug information.
    fn built(tree: &Path, image: &Path) -> Result<Self, Error> {
        let this = Self::open(image)?;
        let elf = first_there([tree.join("vmlinux")])?.or(this.elf.clone());
        let bytes = elf.as_deref().map_or(Ok(Bytes::new()), map)?;
        let has_kasan = memmem::find(&bytes, KASAN.as_bytes()).is_some();
        Ok(Self { elf, bytes, has_kasan, module_root: Some(tree.to_owned()), ..this })
    }

    fn open(image: &Path) -> Result<Self, Error> {
        let (bytes, not_kernel) = (map(image)?, || Error::NotKernel(image.to_owned()));
        let (release, elf) = if bytes.starts_with(ELF) {
            const BANNER: &[u8] = b"Linux version ";
            let mut banners = memmem::find_iter(&bytes, BANNER);
            let release = banners.find_map(|at| release_at(&bytes[at + BANNER.len()..]));
            (release.ok_or_else(not_kernel)?, Some(image.to_owned()))
        } else {
            let (release, payload) = parse_bzimage(&bytes).ok_or_else(not_kernel)?;
            // Under emulation it takes the guest longer to unpack itself than to boot.
            let dir = cached(image, |dir| match tool::decompress(payload, image)? {
                Some(elf) => fs::write(dir.join("vmlinux"), elf).map_err(Error::file(dir)),
                None => Ok(()),
            })?;
            (release, first_there([dir.join("vmlinux")])?)
        };
        let bytes = elf.as_deref().map_or(Ok(Bytes::new()), map)?;
        let beside = image.parent().unwrap_or(image).join("..");
        let roots = [beside.join("lib"), beside.join("usr/lib"), "/lib".into()];
        let has_kasan = memmem::find(&bytes, KASAN.as_bytes()).is_some();
        // The code at PVH's entry is instrumented too, and runs before the sanitizer's memory is there.
        let is_direct = has_pvh_entry(&bytes) && !has_kasan;
        Ok(Self {
            image: elf.clone().filter(|_| is_direct).unwrap_or(image.to_owned()),
            module_root: first_there(roots.map(|lib| lib.join("modules").join(&release)))?,
            elf,
            release,
            has_kasan,
            bytes,
        })
    }

    /// Whether `words` are among those that it can print.
    pub(crate) fn can_say(&self, words: &str) -> bool {
        memmem::find(&self.bytes, words.as_bytes()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use brownout_base::{Random, Seed};

    use super::*;

    #[test]
    fn a_bzimage_gives_its_release_and_payload_and_no_damaged_one_panics() {
        let mut image = vec![0; 2048];
        image[SETUP_SECTORS] = 1;
        image[MAGIC..][..4].copy_from_slice(b"HdrS");
        image[VERSION] = 0x80;
        image[0x280..][..12].copy_from_slice(b"6.1.0-x (me)");
        (image[PAYLOAD], image[PAYLOAD + 4]) = (16, 7);
        image[1040..][..3].copy_from_slice(b"abc");
        assert_eq!(parse_bzimage(&image), Some(("6.1.0-x".to_owned(), &b"abc"[..])));
        let mut random = Random::new(Seed(1), "bzimage");
        for _ in 0..5000 {
            let mut damaged = image[..random.below(2048) as usize + 1].to_vec();
            let at = (SETUP_SECTORS + random.below(0x70) as usize).min(damaged.len() - 1);
            damaged[at] = random.below(256) as u8;
            assert!(parse_bzimage(&damaged).is_none_or(|(release, _)| !release.is_empty()));
        }
    }
}
