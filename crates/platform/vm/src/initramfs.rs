//! The guest's only filesystem: brownout, modules, and host files under the paths that they have here.

mod cargo;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use cpio::NewcBuilder;
use object::Endianness;
use object::read::elf::{ElfFile64, ProgramHeader};

use self::cargo::Cargo;
use crate::modules::Module;
use crate::protocol::{BOOT, Boot};
use crate::{Error, Needs};

/// Where brownout is, in a guest.
pub(crate) const PROGRAM: &str = "/.brownout/brownout";
/// A guest's scratch space.
pub const SCRATCH: &str = "/.brownout/tmp";
const OWN: &str = "/proc/self/exe";
/// Settings that the tools read, and that change what they do.
const SETTINGS: [&str; 3] = ["/etc/ld.so.cache", "/etc/mke2fs.conf", "/etc/fuse.conf"];
const DIRECTORY: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const LINK: u32 = 0o120_000;
const CHARACTER: u32 = 0o020_000;

pub(crate) struct Initramfs {
    pub(crate) archive: File,
    /// Files that are mostly holes. They follow once the guest has booted.
    pub(crate) sparse: Vec<PathBuf>,
}

/// The first bytes of a program, which are all that running it takes.
fn without_debug_information(program: Bytes) -> Bytes {
    let end = ElfFile64::<Endianness>::parse(&*program).ok().and_then(|elf| {
        let ranges = elf.elf_program_headers().iter().map(|part| part.file_range(elf.endian()));
        ranges.map(|(offset, len)| (offset + len) as usize).max()
    });
    program.slice(..end.unwrap_or(program.len()).min(program.len()))
}

/// Makes the mounted volume `root` one that brownout can run from as `/sbin/init`. It is called in a guest.
pub fn install_self(root: &Path) -> io::Result<()> {
    let boot: Boot = serde_json::from_slice(&fs::read(BOOT)?)?;
    let libraries = boot.libraries.iter().map(|library| (library.as_path(), library.as_path()));
    for (from, to) in libraries.chain([(Path::new(PROGRAM), Path::new("/sbin/init"))]) {
        let to = root.join(to.strip_prefix("/").unwrap_or(to));
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        io::copy(&mut File::open(from)?, &mut File::create(&to)?)?;
        fs::set_permissions(&to, fs::Permissions::from_mode(0o755))?;
    }
    ["dev", "proc"].into_iter().try_for_each(|dir| fs::create_dir(root.join(dir)))
}

/// The libraries that brownout itself needs.
pub(crate) fn own_libraries() -> Result<Vec<PathBuf>, Error> {
    cargo::libraries(&[format!("/proc/{}/exe", std::process::id()).into()])
}

struct Archive {
    out: BufWriter<File>,
    room: u64,
    most: u64,
    entries: u32,
}

impl Archive {
    /// Each entry's time is zero, by which the guest tells what it has made itself.
    fn add(
        &mut self,
        path: &Path,
        mode: u32,
        data: &[u8],
        shape: impl FnOnce(NewcBuilder) -> NewcBuilder,
    ) -> Result<(), Error> {
        self.room = self
            .room
            .checked_sub(data.len() as u64 + 512)
            .ok_or(Error::TooLarge(self.most >> 20))?;
        self.entries += 1;
        let not_text = || Error::file(path)(io::Error::other("its name is not UTF-8"));
        let entry =
            NewcBuilder::new(path.to_str().ok_or_else(not_text)?).mode(mode).ino(self.entries);
        let mut writer = shape(entry).write(&mut self.out, data.len() as u32);
        Ok(writer.write_all(data).and_then(|()| writer.finish()).map(drop)?)
    }

    fn plain(&mut self, path: impl AsRef<Path>, mode: u32, data: &[u8]) -> Result<(), Error> {
        self.add(path.as_ref(), mode, data, |entry| entry)
    }
}

impl Initramfs {
    /// One of at most `most_bytes`.
    pub(crate) fn build(
        boot: &Boot,
        needs: &Needs,
        modules: &[Module],
        most_bytes: u64,
    ) -> Result<Self, Error> {
        let mut cargo = Cargo::new(&boot.cwd, &needs.home)?;
        let own = boot.libraries.iter().map(PathBuf::as_path);
        own.chain(SETTINGS.map(Path::new)).try_for_each(|path| cargo.take(path).map(drop))?;
        needs.files.iter().try_for_each(|path| cargo.take_tree(path))?;
        cargo.take_named("sh /bin/sh")?;
        needs.commands.iter().try_for_each(|command| cargo.take_named(command))?;

        // The format has 32 bits for a size.
        let (most, file) = (most_bytes.min(u32::MAX.into()), brownout_block::memory_file(0)?);
        let mut archive = Archive { out: BufWriter::new(file), room: most, most, entries: 0 };
        let dirs = [
            "/.brownout",
            "/.brownout/modules",
            SCRATCH,
            "/dev",
            "/etc",
            "/proc",
            "/sys",
            "/root",
            "/run",
        ];
        dirs.into_iter().try_for_each(|dir| archive.plain(dir, DIRECTORY | 0o755, &[]))?;
        archive.plain("/tmp", DIRECTORY | 0o1777, &[])?;
        archive.add("/dev/console".as_ref(), CHARACTER | 0o600, &[], |node| {
            node.rdev_major(5).rdev_minor(1)
        })?;
        archive.plain("/etc/mtab", LINK | 0o777, b"/proc/self/mounts")?;
        archive.plain(BOOT, FILE | 0o644, &serde_json::to_vec(boot).map_err(io::Error::from)?)?;
        let program = brownout_sys::map_file(&File::open(OWN)?)?;
        archive.plain(PROGRAM, FILE | 0o755, &without_debug_information(program))?;
        for module in modules {
            archive.plain(module.load.path(), FILE | 0o644, &module.bytes)?;
        }
        let (mut sparse, mut inodes) = (Vec::new(), HashMap::new());
        for (path, metadata) in cargo.finish()? {
            let (is_first, mut data) =
                (!inodes.contains_key(&(metadata.dev(), metadata.ino())), Bytes::new());
            let inode =
                *inodes.entry((metadata.dev(), metadata.ino())).or_insert(archive.entries + 1);
            if metadata.is_symlink() {
                let target = fs::read_link(&path).map_err(Error::file(&path))?;
                data = target.into_os_string().into_encoded_bytes().into();
            } else if metadata.is_file() && is_first {
                if metadata.len() > (metadata.blocks() * 1024).max(1 << 20) {
                    sparse.push(path.clone());
                } else {
                    let mapped = File::open(&path).and_then(|file| brownout_sys::map_file(&file));
                    data = mapped.map_err(Error::file(&path))?;
                }
            }
            // Names with one inode and several links become hard links.
            let links = if metadata.is_file() { metadata.nlink().min(2) as u32 } else { 1 };
            // A test that acts as another user must be able to reach the programs.
            let mode = metadata.mode() | if metadata.is_dir() { 0o111 } else { 0 };
            archive.add(&path, mode, &data, |entry| entry.ino(inode).nlink(links))?;
        }
        let out = cpio::newc::trailer(archive.out)?;
        Ok(Self { archive: out.into_inner().map_err(io::IntoInnerError::into_error)?, sparse })
    }
}
