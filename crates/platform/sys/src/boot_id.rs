//! Replaces the boot id that the processes of a private mount namespace read.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::mount::mount_bind;
use rustix::process::{PrctlMmMap, configure_virtual_memory_map};

use crate::BOOT_ID_FILE;

/// The length of the boot id file: a UUID and a newline.
const FILE_BYTES: usize = 37;

type CommandLine = [AtomicU8; FILE_BYTES];

/// A file that is bind-mounted over [`BOOT_ID_FILE`].
///
/// libmdbx ignores a boot id whose file is not on procfs. So where the kernel allows, the file is
/// this process's `/proc/PID/cmdline`, and the command line is replaced by the id.
#[derive(Debug)]
pub struct BootIdMount(BootIdSource);

#[derive(Debug)]
enum BootIdSource {
    CommandLine(&'static CommandLine),
    File(File),
}

impl BootIdMount {
    /// Makes the mount, with the id of boot 0. If a regular file is needed, it is created at
    /// `fallback`. The process must be single-threaded, and have its own mount namespace.
    pub fn new(fallback: &Path) -> io::Result<Self> {
        let in_procfs = replace_command_line().and_then(|line| {
            mount_bind("/proc/self/cmdline", BOOT_ID_FILE)?;
            Ok(line)
        });
        let mount = Self(match in_procfs {
            Ok(line) => BootIdSource::CommandLine(line),
            // `PR_SET_MM_MAP` needs a kernel with `CONFIG_CHECKPOINT_RESTORE`.
            Err(_) => {
                let file = File::create(fallback)?;
                file.set_permissions(Permissions::from_mode(0o644))?;
                mount_bind(fallback, BOOT_ID_FILE)?;
                BootIdSource::File(file)
            }
        });
        mount.set_boot(0)?;
        Ok(mount)
    }

    /// Shows the id of the boot `number`, which is the same on every machine and in every run.
    pub fn set_boot(&self, number: u32) -> io::Result<()> {
        let text = boot_id(number) + "\n";
        match &self.0 {
            BootIdSource::File(file) => file.write_all_at(text.as_bytes(), 0)?,
            BootIdSource::CommandLine(line) => {
                for (cell, byte) in line.iter().zip(text.bytes()) {
                    cell.store(byte, Ordering::Relaxed);
                }
            }
        }
        Ok(())
    }
}

/// A version 4 UUID. Stored traces contain these ids, so they must never change. Every group
/// depends on `number`, because programs keep only part of an id: lmdb-js keeps the first group.
fn boot_id(number: u32) -> String {
    let bits = (u128::from(number) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let hex = format!("{bits:032x}");
    format!("{}-{}-4{}-a{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

/// Points the kernel at a new buffer for this process's command line. If the buffer's last byte is
/// not NUL, `/proc/PID/cmdline` gives exactly the buffer.
fn replace_command_line() -> io::Result<&'static CommandLine> {
    let line: &'static CommandLine = Box::leak(Box::new([const { AtomicU8::new(0) }; FILE_BYTES]));
    let stat = fs::read("/proc/self/stat")?;
    let stat = String::from_utf8_lossy(&stat);
    // The fields are numbered as in `proc_pid_stat(5)`. Field 3 follows the name in parentheses.
    let fields: Vec<&str> = stat.rsplit(')').next().unwrap_or("").split_whitespace().collect();
    let field = |number: usize| -> io::Result<u64> {
        let value = fields.get(number - 3).and_then(|text| text.parse().ok());
        value.ok_or_else(|| io::ErrorKind::InvalidData.into())
    };
    let arg_start = line.as_ptr() as u64;
    let mut map = PrctlMmMap {
        start_code: field(26)?,
        end_code: field(27)?,
        start_stack: field(28)?,
        start_data: field(45)?,
        end_data: field(46)?,
        start_brk: field(47)?,
        brk: 0,
        arg_start,
        arg_end: arg_start + FILE_BYTES as u64,
        env_start: field(50)?,
        env_end: field(51)?,
        auxv: std::ptr::null_mut(),
        auxv_size: 0,
        exe_fd: -1,
    };
    // SAFETY: `brk(0)` only returns the program break, and nothing allocates before the next call.
    // That call changes only the command line's address, to a buffer that is never freed.
    unsafe {
        map.brk = libc::syscall(libc::SYS_brk, 0_usize) as u64;
        configure_virtual_memory_map(&map)?;
    }
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boot_ids_are_fixed_and_differ_in_every_group() {
        assert_eq!(boot_id(0), "9e3779b9-7f4a-4c15-a39c-c0605cedc835");
        assert_eq!(boot_id(0).len() + 1, FILE_BYTES);
        let ids: Vec<String> = (0..10).map(boot_id).collect();
        let groups: std::collections::HashSet<&str> =
            ids.iter().flat_map(|id| id.split('-')).collect();
        assert_eq!(groups.len(), 5 * ids.len());
    }
}
