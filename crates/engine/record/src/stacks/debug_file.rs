//! Finds the file that holds a binary's debug information, in the places where GDB looks.
//!
//! A file from another build would give wrong lines, so each candidate must match by build id or by
//! checksum. A candidate that cannot be read only costs a report its lines.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use addr2line::Loader;
use object::Object;

use super::binary::ElfBinary;

const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";

/// The separate debug file of `binary` if it is stripped, by build id or by `.gnu_debuglink`.
pub(super) fn find_separate(binary: &ElfBinary) -> Option<ElfBinary> {
    let elf = object::File::parse(&*binary.image).ok().filter(|elf| !elf.has_debug_symbols())?;
    let build_id = elf.build_id().ok().flatten();
    if let Some(found) = build_id.and_then(open_by_build_id) {
        return Some(found);
    }
    let (name, checksum) = elf.gnu_debuglink().ok()??;
    let (name, dir) = (path_of(name), binary.path.parent()?);
    let mirror = Path::new(SYSTEM_DEBUG_DIR).join(dir.strip_prefix("/").ok()?);
    let is_match = |file: &ElfBinary| match build_id {
        // The checksum would read the whole file, which can take seconds.
        Some(build_id) => has_build_id(file, build_id),
        None => crc32fast::hash(&file.image) == checksum,
    };
    let candidates = [dir.join(name), dir.join(".debug").join(name), mirror.join(name)];
    candidates
        .iter()
        .filter(|path| **path != binary.path)
        .filter_map(|path| open(path))
        .find(is_match)
}

/// Loads the DWARF of `file`, with the supplement into which `dwz` moved what several files share.
pub(super) fn load_dwarf(file: &ElfBinary) -> Option<Loader> {
    let elf = object::File::parse(&*file.image).ok().filter(Object::has_debug_symbols)?;
    let supplement = elf.gnu_debugaltlink().ok().flatten().and_then(|(name, build_id)| {
        let linked = open(&file.path.parent()?.join(path_of(name)));
        linked
            .filter(|linked| has_build_id(linked, build_id))
            .or_else(|| open_by_build_id(build_id))
    });
    Loader::new_with_sup(&file.path, supplement.map(|supplement| supplement.path)).ok()
}

fn open_by_build_id(build_id: &[u8]) -> Option<ElfBinary> {
    let (first, rest) = build_id.split_first()?;
    let path = format!("{SYSTEM_DEBUG_DIR}/.build-id/{first:02x}/{}.debug", hex::encode(rest));
    open(Path::new(&path)).filter(|file| has_build_id(file, build_id))
}

fn has_build_id(file: &ElfBinary, build_id: &[u8]) -> bool {
    object::File::parse(&*file.image).is_ok_and(|elf| elf.build_id() == Ok(Some(build_id)))
}

/// Maps the file at `path`. A relative link in it starts from its real directory.
fn open(path: &Path) -> Option<ElfBinary> {
    // brownout: allow(error-as-fact) the binary's frames are only left without lines
    let path = fs::canonicalize(path).ok()?;
    ElfBinary::open(&path)
}

fn path_of(name: &[u8]) -> &Path {
    Path::new(std::ffi::OsStr::from_bytes(name))
}
