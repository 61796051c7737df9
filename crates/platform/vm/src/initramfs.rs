//! Builds the guest's root filesystem: brownout, kernel modules, and host files at their host
//! paths.

mod file_set;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use brownout_sys::{AtPath, PathError};
use bytes::Bytes;
use cpio::NewcBuilder;
use object::Endianness;
use object::read::elf::{ElfFile64, ProgramHeader};

use self::file_set::FileSet;
use crate::modules::KernelModule;
use crate::protocol::{INIT_CONFIG, InitConfig};
use crate::{Error, GuestNeeds, kernel};

/// The path of the brownout binary inside a guest.
pub(crate) const GUEST_PROGRAM: &str = "/.brownout/brownout";
/// The scratch directory inside a guest.
pub const GUEST_SCRATCH: &str = "/.brownout/tmp";
const OWN_EXE: &str = "/proc/self/exe";
/// The host's configuration files that affect the tools which run in the guest.
const CONFIG_FILES: [&str; 3] = ["/etc/ld.so.cache", "/etc/mke2fs.conf", "/etc/fuse.conf"];
const DIRECTORY: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const LINK: u32 = 0o120_000;
const CHAR_DEVICE: u32 = 0o020_000;

pub(crate) struct Initramfs {
    pub(crate) archive: File,
    /// Files that are mostly holes. cpio would expand them, so they are sent after the guest boots.
    pub(crate) sparse: Vec<PathBuf>,
}

/// Truncates an ELF executable after its last segment, which drops the debug information.
fn without_debug_information(program: Bytes) -> Bytes {
    let end = ElfFile64::<Endianness>::parse(&*program).ok().and_then(|elf| {
        let ranges = elf.elf_program_headers().iter().map(|part| part.file_range(elf.endian()));
        ranges.map(|(offset, len)| (offset + len) as usize).max()
    });
    program.slice(..end.unwrap_or(program.len()).min(program.len()))
}

/// Inside a guest, installs brownout and its libraries on the volume mounted at `root`, with
/// brownout as `/sbin/init`.
pub fn install_self(root: &Path) -> io::Result<()> {
    let config = InitConfig::read()?;
    let libraries = config.libraries.iter().map(|library| (library.as_path(), library.as_path()));
    for (from, to) in libraries.chain([(Path::new(GUEST_PROGRAM), Path::new("/sbin/init"))]) {
        let to = root.join(to.strip_prefix("/").unwrap_or(to));
        fs::create_dir_all(to.with_file_name(""))?;
        io::copy(&mut File::open(from)?, &mut File::create(&to)?)?;
        fs::set_permissions(&to, fs::Permissions::from_mode(0o755))?;
    }
    fs::create_dir(root.join("dev"))?;
    fs::create_dir(root.join("proc"))
}

/// The shared libraries that the brownout binary needs.
pub(crate) fn own_libraries() -> Result<Vec<PathBuf>, Error> {
    file_set::libraries(&[format!("/proc/{}/exe", std::process::id()).into()])
}

struct CpioWriter {
    out: BufWriter<File>,
    used_bytes: u64,
    max_bytes: u64,
    entries: u32,
}

impl CpioWriter {
    /// The header of the next entry. Its mtime is zero, which lets the guest tell host files from
    /// files that it wrote.
    fn header(&self, path: &Path, mode: u32) -> Result<NewcBuilder, Error> {
        let not_text = || PathError::new(path, io::Error::other("its name is not UTF-8"));
        Ok(NewcBuilder::new(path.to_str().ok_or_else(not_text)?).mode(mode).ino(self.entries + 1))
    }

    fn write(&mut self, header: NewcBuilder, data: &[u8]) -> Result<(), Error> {
        self.used_bytes += data.len() as u64 + 512;
        if self.used_bytes > self.max_bytes {
            return Err(Error::TooLarge(self.max_bytes >> 20));
        }
        self.entries += 1;
        let mut writer = header.write(&mut self.out, data.len() as u32);
        Ok(writer.write_all(data).and_then(|()| writer.finish()).map(drop)?)
    }

    fn add(&mut self, path: impl AsRef<Path>, mode: u32, data: &[u8]) -> Result<(), Error> {
        self.write(self.header(path.as_ref(), mode)?, data)
    }
}

impl Initramfs {
    /// Builds the initramfs. Fails if it would be larger than `max_bytes`.
    pub(crate) fn build(
        config: &InitConfig,
        needs: &GuestNeeds,
        modules: &[KernelModule],
        max_bytes: u64,
    ) -> Result<Self, Error> {
        let mut files = FileSet::new(&config.cwd, &needs.extra_dir)?;
        for path in config.libraries.iter().map(PathBuf::as_path).chain(CONFIG_FILES.map(Path::new))
        {
            files.add(path)?;
        }
        for path in &needs.files {
            files.add_tree(path)?;
        }
        files.add_named_in("sh /bin/sh")?;
        for command in &needs.commands {
            files.add_named_in(command)?;
        }

        // The cpio format stores sizes in 32 bits.
        let max_bytes = max_bytes.min(u32::MAX.into());
        let out = BufWriter::new(brownout_block::memory_file(0)?);
        let mut archive = CpioWriter { out, used_bytes: 0, max_bytes, entries: 0 };
        let system_dirs = ["/dev", "/etc", "/proc", "/sys", "/root", "/run"];
        for dir in ["/.brownout", "/.brownout/modules", GUEST_SCRATCH].iter().chain(&system_dirs) {
            archive.add(dir, DIRECTORY | 0o755, &[])?;
        }
        archive.add("/tmp", DIRECTORY | 0o1777, &[])?;
        let console = archive.header("/dev/console".as_ref(), CHAR_DEVICE | 0o600)?;
        archive.write(console.rdev_major(5).rdev_minor(1), &[])?;
        archive.add("/etc/mtab", LINK | 0o777, b"/proc/self/mounts")?;
        let settings = serde_json::to_vec(config).map_err(io::Error::from)?;
        archive.add(INIT_CONFIG, FILE | 0o644, &settings)?;
        let program = brownout_sys::map_file(&File::open(OWN_EXE)?)?;
        archive.add(GUEST_PROGRAM, FILE | 0o755, &without_debug_information(program))?;
        for module in modules {
            archive.add(module.spec.path(), FILE | 0o644, &module.bytes)?;
        }
        let (mut sparse, mut inodes) = (Vec::new(), HashMap::new());
        for (path, metadata) in files.finish()? {
            let host_inode = (metadata.dev(), metadata.ino());
            let is_first = !inodes.contains_key(&host_inode);
            let inode = *inodes.entry(host_inode).or_insert(archive.entries + 1);
            let mut data = Bytes::new();
            if metadata.is_symlink() {
                let target = fs::read_link(&path).at(&path)?;
                data = target.into_os_string().into_encoded_bytes().into();
            } else if metadata.is_file() && is_first {
                if metadata.len() > (metadata.blocks() * 1024).max(1 << 20) {
                    sparse.push(path.clone());
                } else {
                    data = kernel::map(&path)?;
                }
            }
            // The kernel unpacks entries with the same inode and a link count above 1 as hard
            // links.
            let links = if metadata.is_file() { metadata.nlink().min(2) as u32 } else { 1 };
            // A test that switches to another user must still be able to reach the programs.
            let mode = metadata.mode() | if metadata.is_dir() { 0o111 } else { 0 };
            archive.write(archive.header(&path, mode)?.ino(inode).nlink(links), &data)?;
        }
        let out = cpio::newc::trailer(archive.out)?;
        Ok(Self { archive: out.into_inner().map_err(io::IntoInnerError::into_error)?, sparse })
    }
}
