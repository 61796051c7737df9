//! Makes calls on the filesystem that holds the working directory.

mod data;
mod listing;
mod races;
mod xattrs;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use brownout_sys::{FileHandle, Mapping, RecordLock};
use rustix::fs::{
    self, Access, AtFlags, CWD, FileType, FlockOperation, Mode, OFlags, RenameFlags, StatxFlags,
};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::time::Timespec;

use crate::answer::{Answer, Reply, Space, Stat};
use crate::call::{Call, DEVICE, Fd, Hold, Listing, Locker, SLOTS, Target, Time, many};
use crate::clock::{nanoseconds, wait_until_after};
use crate::identity::{Credentials, Who};
use crate::pulse::Pulse;

const DONE: Reply = Reply::Number(0);

/// An error's number, from either way of giving one.
struct Failure(i32);

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EINVAL))
    }
}

type Outcome<T = Reply> = Result<T, Failure>;

/// What a case has open. Dropping it closes all that, and puts the identity and the umask back.
pub(crate) struct Executor<'a> {
    me: &'a Credentials,
    pulse: &'a Pulse,
    who: Who,
    files: [Option<OwnedFd>; SLOTS],
    /// With its offset in the file.
    mapping: Option<(Mapping, u64)>,
    handle: Option<FileHandle>,
}

fn mode(bits: u32) -> Mode {
    Mode::from_raw_mode(bits)
}

fn stat(found: fs::Stat) -> Reply {
    let times = [
        (found.st_atime, found.st_atime_nsec),
        (found.st_mtime, found.st_mtime_nsec),
        (found.st_ctime, found.st_ctime_nsec),
    ];
    Reply::Stat(Stat {
        mode: found.st_mode,
        uid: found.st_uid,
        gid: found.st_gid,
        links: found.st_nlink as _,
        size: found.st_size.cast_unsigned(),
        stored_bytes: found.st_blocks.cast_unsigned().saturating_mul(512),
        ino: found.st_ino,
        device: (fs::major(found.st_rdev), fs::minor(found.st_rdev)),
        times: times.map(|(seconds, rest)| nanoseconds(seconds, rest)),
    })
}

fn statx(path: &str) -> Outcome {
    let found = fs::statx(
        CWD,
        path,
        AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC,
        StatxFlags::BASIC_STATS,
    )?;
    Ok(Reply::Stat(Stat {
        mode: found.stx_mode.into(),
        uid: found.stx_uid,
        gid: found.stx_gid,
        links: found.stx_nlink.into(),
        size: found.stx_size,
        stored_bytes: found.stx_blocks.saturating_mul(512),
        ino: found.stx_ino,
        device: (found.stx_rdev_major, found.stx_rdev_minor),
        times: [found.stx_atime, found.stx_mtime, found.stx_ctime]
            .map(|time| nanoseconds(time.tv_sec, time.tv_nsec.into())),
    }))
}

impl<'a> Executor<'a> {
    pub(crate) fn new(me: &'a Credentials, pulse: &'a Pulse) -> Self {
        rustix::process::umask(Mode::empty());
        Self { me, pulse, who: Who::Me, files: Default::default(), mapping: None, handle: None }
    }

    pub(crate) fn make(&mut self, call: &Call) -> Answer {
        self.try_make(call).map_err(|Failure(errno)| errno)
    }

    fn fd(&self, fd: Fd) -> Outcome<BorrowedFd<'_>> {
        Ok(self.files[fd.0].as_ref().ok_or(Errno::BADF)?.as_fd())
    }

    /// The arguments of an `*at` call for `target`.
    fn at<'b>(&'b self, target: &'b Target) -> Outcome<(BorrowedFd<'b>, &'b str, AtFlags)> {
        Ok(match target {
            Target::Path(path) => (CWD, path, AtFlags::empty()),
            Target::Link(path) => (CWD, path, AtFlags::SYMLINK_NOFOLLOW),
            Target::Fd(fd) => (self.fd(*fd)?, "", AtFlags::EMPTY_PATH),
        })
    }

    fn become_(&mut self, who: Who) -> Outcome<()> {
        if self.me.is_privileged && std::mem::replace(&mut self.who, who) != who {
            who.credentials(self.me).assume()?;
        }
        Ok(())
    }

    fn try_make(&mut self, call: &Call) -> Outcome {
        match call {
            Call::As(who) => self.become_(*who)?,
            Call::Umask(mask) => {
                rustix::process::umask(mode(*mask));
            }
            Call::Tick { after } => wait_until_after(*after),
            Call::Remount => (self.files, self.mapping) = Default::default(),
            Call::Open { fd, path, flags, mode: bits } => {
                self.files[fd.0] = Some(fs::open(
                    path,
                    OFlags::from_bits_retain(flags.cast_unsigned()) | OFlags::CLOEXEC,
                    mode(*bits),
                )?);
            }
            Call::Close(fd) => brownout_sys::close(self.files[fd.0].take().ok_or(Errno::BADF)?)?,
            Call::Mkdir { path, mode: bits } => fs::mkdir(path, mode(*bits))?,
            Call::Mknod { path, kind, mode: bits } => {
                let device = if kind.is_device() { fs::makedev(DEVICE.0, DEVICE.1) } else { 0 };
                fs::mknodat(
                    CWD,
                    path,
                    FileType::from_raw_mode(kind.format()),
                    mode(*bits),
                    device,
                )?;
            }
            Call::Bind(path) => drop(UnixDatagram::bind(path)?),
            Call::Symlink { target, path } => fs::symlink(target, path)?,
            Call::Link { from: Target::Link(from), to } => {
                fs::linkat(CWD, from, CWD, to, AtFlags::empty())?
            }
            Call::Link { from: Target::Path(from), to } => {
                fs::linkat(CWD, from, CWD, to, AtFlags::SYMLINK_FOLLOW)?
            }
            Call::Link { from: Target::Fd(fd), to } => {
                fs::linkat(
                    CWD,
                    format!("/proc/self/fd/{}", self.fd(*fd)?.as_raw_fd()),
                    CWD,
                    to,
                    AtFlags::SYMLINK_FOLLOW,
                )?;
            }
            Call::Unlink(path) => fs::unlink(path)?,
            Call::Rmdir(path) => fs::rmdir(path)?,
            Call::Rename { from, to, flags } => {
                fs::renameat_with(CWD, from, CWD, to, RenameFlags::from_bits_retain(*flags))?
            }
            Call::Many { prefix, count, width, stride, removes } => many(
                prefix, *count, *width, *stride,
            )
            .inspect(|_| self.pulse.beat())
            .try_for_each(|path| match removes {
                true => fs::unlink(path),
                false => {
                    fs::open(path, OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY, mode(0o644))
                        .map(drop)
                }
            })?,
            Call::Chmod { target: Target::Fd(fd), mode: bits } => {
                fs::fchmod(self.fd(*fd)?, mode(*bits))?
            }
            Call::Chmod { target: Target::Path(path) | Target::Link(path), mode: bits } => {
                fs::chmod(path, mode(*bits))?
            }
            Call::Chown { target, uid, gid } => {
                let (dir, path, flags) = self.at(target)?;
                fs::chownat(dir, path, uid.map(Uid::from_raw), gid.map(Gid::from_raw), flags)?;
            }
            Call::Utimes { target, times } => self.utimes(target, *times)?,
            Call::Access { path, mode } => fs::access(path, Access::from_bits_retain(*mode))?,
            Call::Stat(Target::Fd(fd)) => return Ok(stat(fs::fstat(self.fd(*fd)?)?)),
            Call::Stat(target) => {
                return self
                    .at(target)
                    .and_then(|(dir, path, flags)| Ok(stat(fs::statat(dir, path, flags)?)));
            }
            Call::Statx(path) => return statx(path),
            Call::Statfs => {
                let fs::StatVfs {
                    f_frsize,
                    f_blocks,
                    f_bfree,
                    f_bavail,
                    f_files,
                    f_ffree,
                    f_namemax,
                    ..
                } = fs::statvfs(".")?;
                return Ok(Reply::Space(Space {
                    unit_bytes: f_frsize,
                    blocks: [f_blocks, f_bfree, f_bavail],
                    files: [f_files, f_ffree],
                    name_max: f_namemax,
                }));
            }
            Call::ReadLink(path) => {
                return Ok(Reply::Bytes(fs::readlink(path, Vec::new())?.into_bytes()));
            }
            Call::SetXattr { .. }
            | Call::GetXattr { .. }
            | Call::ListXattr { .. }
            | Call::RemoveXattr { .. } => return self.on_xattrs(call),
            Call::Lock { fd, by, hold, at, len } => lock(self.fd(*fd)?, *by, *hold, *at, *len)?,
            Call::TestLock { fd, at, len } => {
                return Ok(Reply::Blocker(
                    RecordLock::new(libc::F_WRLCK, *at, *len).blocker(self.fd(*fd)?)?,
                ));
            }
            Call::List { fd, dir, room, how } => {
                return listing::list(self.fd(*fd)?, dir, *room, *how, self.pulse);
            }
            Call::Names(path) => {
                let dir = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
                return listing::list(
                    dir.as_fd(),
                    path,
                    listing::USUAL_ROOM,
                    Listing::ToEnd,
                    self.pulse,
                );
            }
            Call::Spell(name) => return listing::spell(name),
            Call::Fiemap(fd) => return Ok(Reply::Extents(brownout_sys::extents(self.fd(*fd)?)?)),
            Call::Ioctl(fd) => brownout_sys::unassigned_ioctl(self.fd(*fd)?)?,
            Call::Handle(path) => {
                return Ok(Reply::Bytes(self.handle.insert(FileHandle::of(path)?).bytes.clone()));
            }
            Call::OpenHandle { forged } => {
                let mut handle = self.handle.clone().ok_or(Errno::INVAL)?;
                let words = handle
                    .bytes
                    .chunks_mut(4)
                    .enumerate()
                    .filter(|(word, _)| forged >> word & 1 != 0);
                words.flat_map(|(_, bytes)| bytes).for_each(|byte| *byte ^= 0x5a);
                return Ok(stat(fs::fstat(handle.open_path()?)?));
            }
            Call::Install(path) => {
                std::fs::write(path, std::fs::read("/bin/true")?)?;
                fs::chmod(path, mode(0o755))?;
            }
            Call::Run(path) => {
                let status = Command::new(path)
                    .arg0("true")
                    .stdin(Stdio::null())
                    .stdout(Stdio::null())
                    .status()?;
                return Ok(Reply::Number(
                    status.code().map_or(128, |code| code.unsigned_abs().into()),
                ));
            }
            Call::Race(race) => return races::run(*race, self.pulse).map(Reply::Number),
            _ => return self.on_data(call),
        }
        Ok(DONE)
    }

    fn utimes(&self, target: &Target, times: [Time; 2]) -> Outcome<()> {
        let [last_access, last_modification] = times.map(|time| match time {
            Time::Now => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
            Time::Omit => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            Time::At(tv_sec, tv_nsec) => Timespec { tv_sec, tv_nsec },
        });
        let (times, (dir, path, flags)) =
            (fs::Timestamps { last_access, last_modification }, self.at(target)?);
        Ok(if matches!(target, Target::Fd(_)) {
            fs::futimens(dir, &times)
        } else {
            fs::utimensat(dir, path, &times, flags)
        }?)
    }
}

fn lock(fd: BorrowedFd<'_>, by: Locker, hold: Hold, at: u64, len: u64) -> Outcome<()> {
    let (whole, kind) = match hold {
        Hold::Shared => (FlockOperation::NonBlockingLockShared, libc::F_RDLCK),
        Hold::Exclusive => (FlockOperation::NonBlockingLockExclusive, libc::F_WRLCK),
        Hold::Release => (FlockOperation::NonBlockingUnlock, libc::F_UNLCK),
    };
    let record = RecordLock::new(kind, at, len);
    Ok(match by {
        Locker::Flock => fs::flock(fd, whole).map_err(Into::into),
        Locker::Ofd => record.set_for_file(fd),
        Locker::Process => record.set_for_process(fd),
        Locker::Child => record.set_in_child(fd),
    }?)
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        // It cannot fail for root, and is not tried for anyone else.
        let _ = self.become_(Who::Me);
        rustix::process::umask(Mode::empty());
    }
}
