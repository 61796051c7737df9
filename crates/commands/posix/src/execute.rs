//! Makes real system calls, on the filesystem that holds the working directory.

mod data;
mod listing;
mod races;
mod xattrs;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use brownout_process::heartbeat;
use brownout_sys::{FileHandle, FileMapping, RecordLock};
use rustix::fs::{
    self, Access, AtFlags, CWD, FileType, FlockOperation, Mode, OFlags, RenameFlags, StatxFlags,
};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::time::Timespec;

use crate::call::{
    FD_SLOTS, FdSlot, FileLockApi, FileRef, FsCall, ListMode, LockArgs, LockMode, NewTime,
    TEST_DEVICE, bulk_names,
};
use crate::call_result::{CallOutput, CallResult, FileStat, StatfsInfo};
use crate::clock::{nanoseconds, wait_until_after};
use crate::identity::{Credentials, TestUser};

const SUCCESS: CallOutput = CallOutput::Number(0);

type SyscallResult<T = CallOutput> = io::Result<T>;

/// Makes a case's calls, and holds its open files and mapping. Dropping the executor closes them,
/// and restores the process's identity and umask.
pub(crate) struct CallExecutor<'a> {
    invoker: &'a Credentials,
    caller: TestUser,
    files: [Option<OwnedFd>; FD_SLOTS],
    /// The current mapping, and the file offset at which it starts.
    mapping: Option<(FileMapping, u64)>,
    handle: Option<FileHandle>,
}

fn stat_output(raw: fs::Stat) -> CallOutput {
    let times = [
        (raw.st_atime, raw.st_atime_nsec),
        (raw.st_mtime, raw.st_mtime_nsec),
        (raw.st_ctime, raw.st_ctime_nsec),
    ];
    CallOutput::Stat(FileStat {
        mode: raw.st_mode,
        uid: raw.st_uid,
        gid: raw.st_gid,
        links: raw.st_nlink as _,
        size: raw.st_size.cast_unsigned(),
        allocated_bytes: raw.st_blocks.cast_unsigned().saturating_mul(512),
        ino: raw.st_ino,
        device: (fs::major(raw.st_rdev), fs::minor(raw.st_rdev)),
        times: times.map(|(seconds, nanos)| nanoseconds(seconds, nanos)),
    })
}

fn statx(path: &str) -> SyscallResult {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
    let raw = fs::statx(CWD, path, flags, StatxFlags::BASIC_STATS)?;
    Ok(CallOutput::Stat(FileStat {
        mode: raw.stx_mode.into(),
        uid: raw.stx_uid,
        gid: raw.stx_gid,
        links: raw.stx_nlink.into(),
        size: raw.stx_size,
        allocated_bytes: raw.stx_blocks.saturating_mul(512),
        ino: raw.stx_ino,
        device: (raw.stx_rdev_major, raw.stx_rdev_minor),
        times: [raw.stx_atime, raw.stx_mtime, raw.stx_ctime]
            .map(|time| nanoseconds(time.tv_sec, time.tv_nsec.into())),
    }))
}

impl<'a> CallExecutor<'a> {
    pub(crate) fn new(invoker: &'a Credentials) -> Self {
        rustix::process::umask(Mode::empty());
        Self {
            invoker,
            caller: TestUser::Invoker,
            files: Default::default(),
            mapping: None,
            handle: None,
        }
    }

    pub(crate) fn execute(&mut self, call: &FsCall) -> CallResult {
        self.try_execute(call).map_err(|error| error.raw_os_error().unwrap_or(libc::EINVAL))
    }

    fn fd(&self, fd: FdSlot) -> SyscallResult<BorrowedFd<'_>> {
        Ok(self.files[fd.0].as_ref().ok_or(Errno::BADF)?.as_fd())
    }

    fn proc_path(&self, fd: FdSlot) -> SyscallResult<String> {
        Ok(format!("/proc/self/fd/{}", self.fd(fd)?.as_raw_fd()))
    }

    /// The arguments of an `*at` call for `target`.
    fn at_args<'b>(
        &'b self,
        target: &'b FileRef,
    ) -> SyscallResult<(BorrowedFd<'b>, &'b str, AtFlags)> {
        Ok(match target {
            FileRef::Path(path) => (CWD, path, AtFlags::empty()),
            FileRef::NoFollow(path) => (CWD, path, AtFlags::SYMLINK_NOFOLLOW),
            FileRef::Fd(fd) => (self.fd(*fd)?, "", AtFlags::EMPTY_PATH),
        })
    }

    fn set_user(&mut self, caller: TestUser) -> SyscallResult<()> {
        if self.invoker.is_privileged && std::mem::replace(&mut self.caller, caller) != caller {
            caller.credentials(self.invoker).apply()?;
        }
        Ok(())
    }

    fn try_execute(&mut self, call: &FsCall) -> SyscallResult {
        match call {
            FsCall::SetUser(caller) => self.set_user(*caller)?,
            FsCall::Umask(mask) => {
                rustix::process::umask(Mode::from(*mask));
            }
            FsCall::WaitForClock { after } => wait_until_after(*after),
            FsCall::Remount => (self.files, self.mapping) = Default::default(),
            FsCall::Open { fd, path, flags, mode } => {
                let flags = OFlags::from_bits_retain(flags.cast_unsigned()) | OFlags::CLOEXEC;
                self.files[fd.0] = Some(fs::open(path, flags, Mode::from(*mode))?);
            }
            FsCall::Close(fd) => brownout_sys::close(self.files[fd.0].take().ok_or(Errno::BADF)?)?,
            FsCall::Mkdir { path, mode } => fs::mkdir(path, Mode::from(*mode))?,
            FsCall::Mknod { path, kind, mode } => {
                let device =
                    if kind.is_device() { fs::makedev(TEST_DEVICE.0, TEST_DEVICE.1) } else { 0 };
                let file_type = FileType::from_raw_mode(kind.mode_bits());
                fs::mknodat(CWD, path, file_type, Mode::from(*mode), device)?;
            }
            FsCall::Bind(path) => drop(UnixDatagram::bind(path)?),
            FsCall::Symlink { target, path } => fs::symlink(target, path)?,
            FsCall::Link { from, to } => {
                let (from, flags) = match from {
                    FileRef::NoFollow(path) => (path, AtFlags::empty()),
                    FileRef::Path(path) => (path, AtFlags::SYMLINK_FOLLOW),
                    FileRef::Fd(fd) => (&self.proc_path(*fd)?, AtFlags::SYMLINK_FOLLOW),
                };
                fs::linkat(CWD, from, CWD, to, flags)?;
            }
            FsCall::Unlink(path) => fs::unlink(path)?,
            FsCall::Rmdir(path) => fs::rmdir(path)?,
            FsCall::Rename { from, to, flags } => {
                fs::renameat_with(CWD, from, CWD, to, RenameFlags::from_bits_retain(*flags))?
            }
            FsCall::Bulk { prefix, count, width, stride, removes } => {
                for path in bulk_names(prefix, *count, *width, *stride) {
                    heartbeat();
                    if *removes {
                        fs::unlink(path)?;
                    } else {
                        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY;
                        fs::open(path, flags, Mode::from(0o644))?;
                    }
                }
            }
            FsCall::Chmod { target, mode } => match target {
                FileRef::Fd(fd) => fs::fchmod(self.fd(*fd)?, Mode::from(*mode))?,
                FileRef::Path(path) | FileRef::NoFollow(path) => {
                    fs::chmod(path, Mode::from(*mode))?
                }
            },
            FsCall::Chown { target, uid, gid } => {
                let (dir, path, flags) = self.at_args(target)?;
                fs::chownat(dir, path, uid.map(Uid::from_raw), gid.map(Gid::from_raw), flags)?;
            }
            FsCall::Utimes { target, times } => self.utimes(target, *times)?,
            FsCall::Access { path, mode } => fs::access(path, Access::from_bits_retain(*mode))?,
            FsCall::Stat(FileRef::Fd(fd)) => return Ok(stat_output(fs::fstat(self.fd(*fd)?)?)),
            FsCall::Stat(target) => {
                let (dir, path, flags) = self.at_args(target)?;
                return Ok(stat_output(fs::statat(dir, path, flags)?));
            }
            FsCall::Statx(path) => return statx(path),
            FsCall::Statfs => {
                let raw = fs::statvfs(".")?;
                return Ok(CallOutput::Statfs(StatfsInfo {
                    block_bytes: raw.f_frsize,
                    blocks: [raw.f_blocks, raw.f_bfree, raw.f_bavail],
                    inodes: [raw.f_files, raw.f_ffree],
                    name_max: raw.f_namemax,
                }));
            }
            FsCall::ReadLink(path) => {
                return Ok(CallOutput::Bytes(fs::readlink(path, Vec::new())?.into_bytes()));
            }
            FsCall::SetXattr { target, name, value, flags } => {
                self.set_xattr(target, name, &value.bytes(), *flags)?
            }
            FsCall::RemoveXattr { target, name } => self.remove_xattr(target, name)?,
            FsCall::GetXattr { target, name, buf_len } => {
                return self.get_xattr(target, name, *buf_len);
            }
            FsCall::ListXattr { target, buf_len } => return self.list_xattrs(target, *buf_len),
            FsCall::Lock(fd, args) => lock(self.fd(*fd)?, *args)?,
            FsCall::TestLock { fd, at, len } => {
                let lock = RecordLock::new(libc::F_WRLCK, *at, *len);
                return Ok(CallOutput::ConflictingLock(lock.conflicting_range(self.fd(*fd)?)?));
            }
            FsCall::List { fd, dir, buf_len, mode } => {
                return listing::list(self.fd(*fd)?, dir, *buf_len, *mode);
            }
            FsCall::ListDir(path) => {
                let dir = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
                return listing::list(dir.as_fd(), path, listing::DEFAULT_BUF_LEN, ListMode::ToEnd);
            }
            FsCall::NameRoundTrip(name) => return listing::name_round_trip(name),
            FsCall::Fiemap(fd) => {
                return Ok(CallOutput::Extents(brownout_sys::extents(self.fd(*fd)?)?));
            }
            FsCall::Ioctl(fd) => brownout_sys::unassigned_ioctl(self.fd(*fd)?)?,
            FsCall::GetHandle(path) => {
                let handle = self.handle.insert(FileHandle::of_path(path)?);
                return Ok(CallOutput::Bytes(handle.bytes.clone()));
            }
            FsCall::OpenHandle { forged } => {
                let mut handle = self.handle.clone().ok_or(Errno::INVAL)?;
                for (index, byte) in handle.bytes.iter_mut().enumerate() {
                    if forged >> (index / 4) & 1 != 0 {
                        *byte ^= 0x5a;
                    }
                }
                return Ok(stat_output(fs::fstat(handle.open_path()?)?));
            }
            FsCall::InstallProgram(path) => {
                std::fs::write(path, std::fs::read("/bin/true")?)?;
                fs::chmod(path, Mode::from(0o755))?;
            }
            FsCall::Exec(path) => {
                let mut command = Command::new(path);
                let status =
                    command.arg0("true").stdin(Stdio::null()).stdout(Stdio::null()).status()?;
                return Ok(CallOutput::Number(status.code().unwrap_or(128).unsigned_abs().into()));
            }
            FsCall::Race(race) => return races::run(*race).map(CallOutput::Number),
            _ => return self.execute_data(call),
        }
        Ok(SUCCESS)
    }

    fn utimes(&self, target: &FileRef, times: [NewTime; 2]) -> SyscallResult<()> {
        let [last_access, last_modification] = times.map(|time| match time {
            NewTime::Now => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
            NewTime::Omit => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            NewTime::At(tv_sec, tv_nsec) => Timespec { tv_sec, tv_nsec },
        });
        let times = fs::Timestamps { last_access, last_modification };
        let (dir, path, flags) = self.at_args(target)?;
        match target {
            FileRef::Fd(_) => Ok(fs::futimens(dir, &times)?),
            _ => Ok(fs::utimensat(dir, path, &times, flags)?),
        }
    }
}

fn lock(fd: BorrowedFd<'_>, LockArgs { kind, mode, at, len }: LockArgs) -> SyscallResult<()> {
    let (operation, record_type) = match mode {
        LockMode::Shared => (FlockOperation::NonBlockingLockShared, libc::F_RDLCK),
        LockMode::Exclusive => (FlockOperation::NonBlockingLockExclusive, libc::F_WRLCK),
        LockMode::Unlock => (FlockOperation::NonBlockingUnlock, libc::F_UNLCK),
    };
    let record = RecordLock::new(record_type, at, len);
    match kind {
        FileLockApi::Flock => fs::flock(fd, operation).map_err(Into::into),
        FileLockApi::Ofd => record.set_ofd(fd),
        FileLockApi::Process => record.set_for_process(fd),
        FileLockApi::Child => record.set_in_child(fd),
    }
}

impl Drop for CallExecutor<'_> {
    fn drop(&mut self) {
        // This cannot fail for root, and does nothing for other users.
        let _ = self.set_user(TestUser::Invoker);
        rustix::process::umask(Mode::empty());
    }
}
