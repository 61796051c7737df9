//! Facts about this machine and this process.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

/// On the command line of each kernel that brownout boots.
pub const GUEST_MARK: &str = "brownout.guest=1";

/// Whether this machine is a disposable one that brownout booted.
pub fn is_guest() -> bool {
    std::fs::read_to_string("/proc/cmdline")
        // brownout: allow(error-as-fact) a machine that is not shown to be disposable is treated with care
        .is_ok_and(|line| line.split_whitespace().any(|word| word == GUEST_MARK))
}

/// Whether this process acts as root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The size of a page of memory, which on aarch64 can be 4, 16 or 64 KiB.
pub fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// The kernel's version, as `uname -r` gives it.
pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The path of this binary.
pub fn own_program() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// `None` if the file that `result` is about does not exist.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// The file that running `program` from the directory `cwd` would execute.
pub fn find_program(program: &OsStr, cwd: &Path) -> Option<PathBuf> {
    // brownout: allow(error-as-fact, exists) a shell passes over what it cannot look at too
    let runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(cwd.join(program)).filter(runnable);
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| cwd.join(dir).join(program))
        .find(runnable)
}
