//! Counts what a program asks of files, wherever they are.

use std::fs::{self, Metadata};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_sys::Ending;
use brownout_sys::ptrace::{Registers, Syscall, Tid, Trap};

use crate::numbers::ABSENT;
use crate::session::Watcher;
use crate::tracee::{Tracee, found};
use crate::{Program, RecordError, Session, Surroundings};

/// What is opened and read here differs between machines, and is mostly the loader's doing.
const SYSTEM: [&str; 6] = ["/usr", "/lib", "/lib64", "/etc", "/proc", "/sys"];

/// The calls that succeeded, on regular files, directories and block devices.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Work {
    pub opens: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub mapped_bytes: u64,
    /// With `msync`, and each write to a file that is open with `O_SYNC` or `O_DSYNC`.
    pub file_syncs: u64,
    pub directory_syncs: u64,
    /// `sync` and `syncfs`.
    pub filesystem_syncs: u64,
    pub renames: u64,
    pub removes: u64,
    /// A way of working that the program used, and that these counts cannot see.
    pub unseen: Option<&'static str>,
}

#[derive(Clone, Copy)]
enum Kind {
    Open,
    /// The arguments that are the descriptors read and written.
    Move(Option<usize>, Option<usize>),
    Map,
    Sync,
    SyncMapping,
    SyncAll,
    Rename,
    Remove,
    Unseen(&'static str),
}

const CALLS: [(Kind, &[i64]); 13] = {
    use crate::numbers::*;
    [
        (Kind::Open, &[SYS_open, SYS_creat, SYS_openat, SYS_openat2, SYS_open_by_handle_at]),
        (Kind::Move(Some(0), None), &[SYS_read, SYS_pread64, SYS_readv, SYS_preadv, SYS_preadv2]),
        (
            Kind::Move(None, Some(0)),
            &[SYS_write, SYS_pwrite64, SYS_writev, SYS_pwritev, SYS_pwritev2],
        ),
        (Kind::Move(Some(0), Some(2)), &[SYS_copy_file_range, SYS_splice]),
        (Kind::Move(Some(1), Some(0)), &[SYS_sendfile]),
        (Kind::Map, &[SYS_mmap]),
        (Kind::Sync, &[SYS_fsync, SYS_fdatasync]),
        (Kind::SyncMapping, &[SYS_msync]),
        (Kind::SyncAll, &[SYS_sync, SYS_syncfs]),
        (Kind::Rename, &[SYS_rename, SYS_renameat, SYS_renameat2]),
        (Kind::Remove, &[SYS_unlink, SYS_unlinkat, SYS_rmdir]),
        (Kind::Unseen("io_uring"), &[SYS_io_uring_setup]),
        (Kind::Unseen("io_submit"), &[SYS_io_submit]),
    ]
};

struct Counter {
    work: Work,
    own: Vec<PathBuf>,
    ignored: PathBuf,
}

impl Counter {
    /// What the descriptor `fd` is open on, if that counts.
    fn file(&self, tid: Tid, fd: u64, is_changed: bool) -> Result<Option<Metadata>, RecordError> {
        let (tracee, fd) = (Tracee(tid), fd as i32);
        let Some(path) = found(fs::read_link(tracee.descriptor(fd)))? else { return Ok(None) };
        let is_own = self.own.iter().any(|dir| path.starts_with(dir));
        let system = if is_changed || is_own { &SYSTEM[4..] } else { &SYSTEM };
        if path.starts_with(&self.ignored) || system.iter().any(|dir| path.starts_with(dir)) {
            return Ok(None);
        }
        let stores =
            |file: &Metadata| file.is_file() || file.is_dir() || file.file_type().is_block_device();
        Ok(tracee.stat_descriptor(fd)?.filter(stores))
    }
}

fn writes_through(tid: Tid, call: &Syscall, fd: u64) -> Result<bool, RecordError> {
    let asks = call.number == Some(libc::SYS_pwritev2)
        && call.arguments[5] as i32 & (libc::RWF_DSYNC | libc::RWF_SYNC) != 0;
    let info = fs::File::open(Tracee(tid).proc(format!("fdinfo/{}", fd as i32)));
    let open = found(info.and_then(|info| Tracee::description(&info)))?;
    Ok(asks || open.is_some_and(|open| open.flags & libc::O_DSYNC != 0))
}

impl Watcher for Counter {
    type Pending = (Kind, Syscall);
    type Learned = Work;

    fn enter(&mut self, tid: Tid, call: Syscall) -> Result<Option<Self::Pending>, RecordError> {
        let number = call.number.ok_or(RecordError::Foreign)?;
        let Some((kind, _)) = CALLS.iter().find(|(_, numbers)| numbers.contains(&number)) else {
            return Ok(None);
        };
        found(tid.finish_call())?;
        Ok(Some((*kind, call)))
    }

    fn leave(
        &mut self,
        tid: Tid,
        (kind, call): Self::Pending,
        registers: Registers,
    ) -> Result<(), RecordError> {
        let (Ok(result), given) = (u64::try_from(registers.result), call.arguments) else {
            return Ok(());
        };
        match kind {
            Kind::Open => self.work.opens += u64::from(self.file(tid, result, false)?.is_some()),
            Kind::Move(from, to) => {
                if let Some(from) = from
                    && self.file(tid, given[from], false)?.is_some()
                {
                    self.work.read_bytes += result;
                }
                if let Some(to) = to
                    && self.file(tid, given[to], true)?.is_some()
                {
                    self.work.written_bytes += result;
                    self.work.file_syncs += u64::from(writes_through(tid, &call, given[to])?);
                }
            }
            Kind::Map => {
                if given[3] as i32 & libc::MAP_ANONYMOUS == 0
                    && self.file(tid, given[4], false)?.is_some()
                {
                    self.work.mapped_bytes += given[1];
                }
            }
            Kind::Sync => match self.file(tid, given[0], true)? {
                Some(file) if file.is_dir() => self.work.directory_syncs += 1,
                file => self.work.file_syncs += u64::from(file.is_some()),
            },
            Kind::SyncMapping => {
                self.work.file_syncs += u64::from(given[2] as i32 & libc::MS_SYNC != 0)
            }
            Kind::SyncAll => self.work.filesystem_syncs += 1,
            Kind::Rename => self.work.renames += 1,
            Kind::Remove => self.work.removes += 1,
            Kind::Unseen(how) => self.work.unseen = Some(how),
        }
        Ok(())
    }

    fn finish(self) -> Result<Work, RecordError> {
        Ok(self.work)
    }
}

/// Runs `program` for at most `limit`. Returns how it ended, what it printed and its work.
/// All work under the directories `own` counts, wherever they are, and none on the file `ignored`.
pub fn count_work(
    surroundings: Surroundings<'_>,
    program: Program,
    (own, ignored): (&[&Path], &Path),
    limit: Duration,
) -> Result<(Ending, String, Work), RecordError> {
    let numbers = CALLS.iter().flat_map(|(_, numbers)| numbers.iter().copied());
    let traps = numbers.filter(|&number| number != ABSENT).map(Trap::Always).collect();
    let own = own.iter().filter(|dir| dir.parent().is_some()).map(|&dir| dir.to_owned()).collect();
    let counter = Counter { work: Work::default(), own, ignored: ignored.to_owned() };
    let (session, work) = Session::start(surroundings, vec![program], traps, |_| counter)?;
    session.begin(0);
    let ending = session.wait(0, limit)?.unwrap_or(Ending::TimedOut(limit));
    let output = session.output(0);
    session.end()?;
    Ok((ending, output, work.recv().map_err(std::io::Error::other)?))
}
