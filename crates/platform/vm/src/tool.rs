//! Finds and runs the host programs that prepare a guest, such as QEMU, `ldd` and `xz`.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use brownout_block::memory_file;
use brownout_sys::AtPath;

use crate::Error;

const TOOL_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_OUTPUT_BYTES: u64 = 4 << 30;
/// System directories to search for programs, which a user's `PATH` may lack.
const SYSTEM_DIRS: [&str; 5] = ["/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/bin", "/bin"];
/// For each compression format: its magic bytes, its decompressor, and the decompressor's package.
const DECOMPRESSORS: [(&[u8], &str, &str); 3] = [
    (b"\xfd7zXZ\0", "xz", "xz-utils"),
    (b"\x28\xb5\x2f\xfd", "zstd", "zstd"),
    (b"\x1f\x8b", "gzip", "gzip"),
];

/// Returns a command for QEMU. Fails if QEMU is missing or the host is not x86-64.
pub(crate) fn qemu() -> Result<Command, Error> {
    if cfg!(not(target_arch = "x86_64")) {
        return Err(Error::UnsupportedArch);
    }
    command("qemu-system-x86_64", "qemu-system-x86")
}

/// The directories to search for programs, both on the host and in the guest.
pub(crate) fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let user_dirs = std::env::split_paths(&path).filter(|dir| dir.is_absolute());
    user_dirs.chain(SYSTEM_DIRS.map(PathBuf::from)).collect()
}

pub(crate) fn find(program: &str) -> Option<PathBuf> {
    let runnable = |dir: &PathBuf| brownout_sys::find_program(dir.join(program).as_os_str(), dir);
    search_path().iter().find_map(runnable)
}

pub(crate) fn command(program: &'static str, package: &'static str) -> Result<Command, Error> {
    let mut command = Command::new(find(program).ok_or(Error::NoTool { program, package })?);
    command.stdin(Stdio::null());
    Ok(command)
}

/// Runs `command` until it exits, with limits on its time and output.
pub(crate) fn output(command: Command) -> io::Result<Output> {
    brownout_sys::output_with_timeout(command, TOOL_TIMEOUT, MAX_OUTPUT_BYTES)
}

/// Runs `command`, in which `program` unpacks `path`, and returns its stdout.
pub(crate) fn unpack(
    command: Command,
    program: &'static str,
    path: &Path,
) -> Result<Vec<u8>, Error> {
    let output = output(command).at(path)?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let stderr = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    Err(Error::Unpack { program, path: path.to_owned(), stderr })
}

/// Decompresses `bytes`, which were read from `path`. Returns `None` if they are not xz, zstd or
/// gzip.
pub(crate) fn decompress(bytes: &[u8], path: &Path) -> Result<Option<Vec<u8>>, Error> {
    let format = DECOMPRESSORS.iter().find(|(magic, ..)| bytes.starts_with(magic));
    let Some(&(_, program, package)) = format else { return Ok(None) };
    let mut input = memory_file(0)?;
    input.write_all(bytes).and_then(|()| input.rewind())?;
    let mut command = command(program, package)?;
    command.arg("-dc").stdin(input);
    unpack(command, program, path).map(Some)
}
