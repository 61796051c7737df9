//! Counts a program's I/O system calls on all files, not only those in a data directory.

use std::fs::{self, Metadata};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_sys::ProcessExit;
use brownout_sys::ptrace::{Registers, SeccompRule, Syscall, Tid};

use crate::numbers::ABSENT;
use crate::session::SyscallHandler;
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

/// Which of the [`IoCounts`] a system call adds to.
#[derive(Clone, Copy)]
enum CountedCall {
    Open,
    /// A data transfer, with the argument indices of the descriptors that it reads and writes.
    Transfer(Option<usize>, Option<usize>),
    Map,
    Sync,
    Msync,
    SyncAll,
    Rename,
    Remove,
    Uncounted(&'static str),
}

const CALLS: [(CountedCall, &[i64]); 13] = {
    use crate::numbers::*;
    [
        (CountedCall::Open, &[SYS_open, SYS_creat, SYS_openat, SYS_openat2, SYS_open_by_handle_at]),
        (
            CountedCall::Transfer(Some(0), None),
            &[SYS_read, SYS_pread64, SYS_readv, SYS_preadv, SYS_preadv2],
        ),
        (
            CountedCall::Transfer(None, Some(0)),
            &[SYS_write, SYS_pwrite64, SYS_writev, SYS_pwritev, SYS_pwritev2],
        ),
        (CountedCall::Transfer(Some(0), Some(2)), &[SYS_copy_file_range, SYS_splice]),
        (CountedCall::Transfer(Some(1), Some(0)), &[SYS_sendfile]),
        (CountedCall::Map, &[SYS_mmap]),
        (CountedCall::Sync, &[SYS_fsync, SYS_fdatasync]),
        (CountedCall::Msync, &[SYS_msync]),
        (CountedCall::SyncAll, &[SYS_sync, SYS_syncfs]),
        (CountedCall::Rename, &[SYS_rename, SYS_renameat, SYS_renameat2]),
        (CountedCall::Remove, &[SYS_unlink, SYS_unlinkat, SYS_rmdir]),
        (CountedCall::Uncounted("io_uring"), &[SYS_io_uring_setup]),
        (CountedCall::Uncounted("io_submit"), &[SYS_io_submit]),
    ]
};

struct IoCounter {
    counts: IoCounts,
    own: Vec<PathBuf>,
    ignored: PathBuf,
}

impl IoCounter {
    /// The metadata of the file that `fd` refers to, if I/O on that file is counted.
    fn counted_file(
        &self,
        tid: Tid,
        fd: u64,
        is_changed: bool,
    ) -> Result<Option<Metadata>, RecordError> {
        let (tracee, fd) = (Tracee(tid), fd as i32);
        let Some(path) = if_exists(fs::read_link(tracee.fd_path(fd)))? else { return Ok(None) };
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

fn is_sync_write(tid: Tid, call: &Syscall, fd: u64) -> Result<bool, RecordError> {
    let has_sync_flag = call.number == Some(libc::SYS_pwritev2)
        && call.arguments[5] as i32 & (libc::RWF_DSYNC | libc::RWF_SYNC) != 0;
    let info = fs::File::open(Tracee(tid).proc_path(format!("fdinfo/{}", fd as i32)));
    let open = if_exists(info.and_then(|info| Tracee::read_fd_info(&info)))?;
    Ok(has_sync_flag || open.is_some_and(|open| open.flags & libc::O_DSYNC != 0))
}

impl SyscallHandler for IoCounter {
    type CallState = (CountedCall, Syscall);
    type Output = IoCounts;

    fn on_entry(
        &mut self,
        tid: Tid,
        call: Syscall,
    ) -> Result<Option<Self::CallState>, RecordError> {
        let number = call.number.ok_or(RecordError::Not64Bit)?;
        let Some((kind, _)) = CALLS.iter().find(|(_, numbers)| numbers.contains(&number)) else {
            return Ok(None);
        };
        if_exists(tid.resume_until_return())?;
        Ok(Some((*kind, call)))
    }

    fn on_exit(
        &mut self,
        tid: Tid,
        (kind, call): Self::CallState,
        registers: Registers,
    ) -> Result<(), RecordError> {
        let (Ok(result), arguments) = (u64::try_from(registers.result), call.arguments) else {
            return Ok(());
        };
        match kind {
            CountedCall::Open => {
                self.counts.opens += u64::from(self.counted_file(tid, result, false)?.is_some())
            }
            CountedCall::Transfer(from, to) => {
                if let Some(from) = from
                    && self.counted_file(tid, arguments[from], false)?.is_some()
                {
                    self.counts.read_bytes += result;
                }
                if let Some(to) = to
                    && self.counted_file(tid, arguments[to], true)?.is_some()
                {
                    self.counts.written_bytes += result;
                    self.counts.file_syncs += u64::from(is_sync_write(tid, &call, arguments[to])?);
                }
            }
            CountedCall::Map => {
                if arguments[3] as i32 & libc::MAP_ANONYMOUS == 0
                    && self.counted_file(tid, arguments[4], false)?.is_some()
                {
                    self.counts.mapped_bytes += arguments[1];
                }
            }
            CountedCall::Sync => match self.counted_file(tid, arguments[0], true)? {
                Some(file) if file.is_dir() => self.counts.directory_syncs += 1,
                file => self.counts.file_syncs += u64::from(file.is_some()),
            },
            CountedCall::Msync => {
                self.counts.file_syncs += u64::from(arguments[2] as i32 & libc::MS_SYNC != 0)
            }
            CountedCall::SyncAll => self.counts.filesystem_syncs += 1,
            CountedCall::Rename => self.counts.renames += 1,
            CountedCall::Remove => self.counts.removes += 1,
            CountedCall::Uncounted(api) => self.counts.uncounted_api = Some(api),
        }
        Ok(())
    }

    fn finish(self) -> Result<IoCounts, RecordError> {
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
    (own, ignored): (&[&Path], &Path),
    timeout: Duration,
) -> Result<(ProcessExit, String, IoCounts), RecordError> {
    let numbers = CALLS.iter().flat_map(|(_, numbers)| numbers.iter().copied());
    let rules = numbers.filter(|&number| number != ABSENT).map(SeccompRule::Always).collect();
    let own = own.iter().filter(|dir| dir.parent().is_some()).map(|&dir| dir.to_owned()).collect();
    let counter = IoCounter { counts: IoCounts::default(), own, ignored: ignored.to_owned() };
    let (session, counts) = PtraceSession::start(config, vec![program], rules, |_| counter)?;
    session.launch(0);
    let exit = session.wait(0, timeout)?.unwrap_or(ProcessExit::TimedOut(timeout));
    let output = session.output(0);
    session.finish()?;
    Ok((exit, output, counts.recv().map_err(std::io::Error::other)?))
}
