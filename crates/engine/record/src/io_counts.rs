//! Counts a program's I/O system calls on all files, not only those in a data directory.

use std::fs::Metadata;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_model::RecorderFaultMode;
use brownout_sys::ProcessExit;
use brownout_sys::ptrace::{Registers, SeccompRule, Syscall, Tid};

use crate::error::Result;
use crate::session::SyscallHandler;
use crate::syscalls::{self, Call};
use crate::tracee::{Tracee, if_exists};
use crate::{PtraceSession, RecordError, SessionConfig, TracedProgram};

/// Opens and reads under these directories are not counted. They differ between machines, and
/// mostly come from the dynamic loader. Writes are ignored only under the last two.
const SYSTEM_DIRS: [&str; 6] = ["/usr", "/lib", "/lib64", "/etc", "/proc", "/sys"];

/// A program's successful I/O calls on regular files, directories and block devices.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the field names are self-explanatory")]
pub struct IoCounts {
    pub opens: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub mapped_bytes: u64,
    /// Includes `msync`, and each write to a file that is open with `O_SYNC` or `O_DSYNC`.
    pub file_syncs: u64,
    pub directory_syncs: u64,
    /// `sync` and `syncfs`.
    pub filesystem_syncs: u64,
    pub renames: u64,
    pub removes: u64,
    /// An I/O interface that the program used and that these counts miss, such as `io_uring`.
    pub uncounted_api: Option<&'static str>,
}

struct IoCounter {
    counts: IoCounts,
    files: CountedFiles,
}

/// Decides which files' I/O is counted. See [`count_io`].
struct CountedFiles {
    own: Vec<PathBuf>,
    ignored: PathBuf,
}

impl CountedFiles {
    /// The metadata of the file that `fd` refers to, if I/O on that file is counted.
    fn get(&self, tracee: Tracee, fd: i32, is_changed: bool) -> Result<Option<Metadata>> {
        let Some(path) = tracee.fd_target(fd)? else { return Ok(None) };
        let is_own = self.own.iter().any(|dir| path.starts_with(dir));
        let system = if is_changed || is_own { &SYSTEM_DIRS[4..] } else { &SYSTEM_DIRS };
        if path.starts_with(&self.ignored) || system.iter().any(|dir| path.starts_with(dir)) {
            return Ok(None);
        }
        let is_storage =
            |file: &Metadata| file.is_file() || file.is_dir() || file.file_type().is_block_device();
        Ok(tracee.stat_fd(fd)?.filter(is_storage))
    }
}

impl SyscallHandler for IoCounter {
    type CallState = Syscall;
    type Output = IoCounts;

    fn on_entry(&mut self, tid: Tid, call: Syscall) -> Result<Option<Syscall>> {
        call.number.ok_or(RecordError::Not64Bit)?;
        if_exists(tid.resume_until_return())?;
        Ok(Some(call))
    }

    fn on_exit(&mut self, tid: Tid, syscall: Syscall, registers: Registers) -> Result<()> {
        let Ok(result) = u64::try_from(registers.result) else { return Ok(()) };
        let tracee = Tracee(tid);
        let Self { counts, files } = self;
        let reads = |fd: i32| files.get(tracee, fd, false).map(|file| file.is_some());

        let call = syscalls::decode(&syscall).map(|(_, call)| call);
        let is_open = matches!(call, Some(Call::Open { .. } | Call::Openat2 { .. }));
        if is_open || syscall.number == Some(libc::SYS_open_by_handle_at) {
            counts.opens += u64::from(reads(result as i32)?);
        }
        let mut written = None;
        match call {
            Some(Call::Read { fd, .. }) if reads(fd)? => counts.read_bytes += result,
            Some(Call::Write { fd, flags, .. }) => written = Some((fd, flags)),
            Some(Call::Copy { fd, from, .. }) => {
                counts.read_bytes += if reads(from.fd)? { result } else { 0 };
                written = Some((fd, 0));
            }
            Some(Call::MapShared { fd, .. } | Call::MapPrivate(fd)) if reads(fd)? => {
                counts.mapped_bytes += syscall.arguments[1]
            }
            Some(Call::Sync { fd, .. }) => match files.get(tracee, fd, true)? {
                Some(file) if file.is_dir() => counts.directory_syncs += 1,
                file => counts.file_syncs += u64::from(file.is_some()),
            },
            Some(Call::Msync(_)) => counts.file_syncs += 1,
            Some(Call::SyncAll | Call::Syncfs(_)) => counts.filesystem_syncs += 1,
            Some(Call::Rename { .. }) => counts.renames += 1,
            Some(Call::Unlink(_)) => counts.removes += 1,
            Some(Call::IoUringSetup { .. }) => counts.uncounted_api = Some("io_uring"),
            Some(Call::IoSubmit { .. }) => counts.uncounted_api = Some("io_submit"),
            _ => {}
        }
        if let Some((fd, flags)) = written
            && files.get(tracee, fd, true)?.is_some()
        {
            counts.written_bytes += result;
            counts.file_syncs +=
                u64::from(tracee.fd_info(fd)?.is_some_and(|open| open.syncs_write(flags)));
        }

        Ok(())
    }

    fn finish(self) -> Result<IoCounts> {
        Ok(self.counts)
    }
}

/// Runs `program` for at most `timeout`. Returns how it exited, its output and its I/O counts.
///
/// I/O under the `own` directories counts even inside a system directory. I/O on the file `ignored`
/// never counts.
pub fn count_io(
    config: SessionConfig<'_>,
    program: TracedProgram,
    own: &[&Path],
    ignored: &Path,
    timeout: Duration,
) -> Result<(ProcessExit, String, IoCounts)> {
    let mut rules = syscalls::seccomp_rules(&RecorderFaultMode::Baseline);
    rules.push(SeccompRule::Always(libc::SYS_open_by_handle_at));
    let own = own.iter().filter(|dir| dir.parent().is_some()).map(|&dir| dir.to_owned()).collect();
    let files = CountedFiles { own, ignored: ignored.to_owned() };
    let counter = IoCounter { counts: IoCounts::default(), files };
    let counting = PtraceSession::start(config, vec![program], rules, |_| counter)?;
    let (exit, output) = counting.session.run(0, timeout)?;
    Ok((exit, output, counting.finish()?))
}
