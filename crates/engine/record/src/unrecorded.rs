//! Runs programs under ptrace without recording a trace, and can track the ranges that they write.
//!
//! Without those ranges, finding a few changed pages in a large file means reading all of it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::{fs, io};

use brownout_dirtree::WrittenRanges;
use brownout_model::{ByteSpan, RecordMode};
use brownout_sys::ptrace::{Registers, SeccompRule, Syscall, Tid};

use crate::session::SyscallHandler;
use crate::syscalls::{self, DecodedCall};
use crate::tracee::{FdInfo, Tracee, if_exists};
use crate::{PtraceSession, RecordError, SessionConfig, TracedProgram};

/// A ptrace session that records no trace. Its programs' syncs succeed without doing anything.
pub struct UnrecordedSession {
    /// The session, through which the caller launches and waits for the programs.
    pub session: PtraceSession,
    written: Receiver<Option<WrittenRanges>>,
}

impl UnrecordedSession {
    /// Spawns `programs`, held until they are launched. Writes stop them only with `track_writes`.
    pub fn start(
        config: SessionConfig<'_>,
        programs: Vec<TracedProgram>,
        track_writes: bool,
    ) -> Result<Self, RecordError> {
        // No crash follows, so syncs are pointless, and they can dominate a server's start-up time.
        let syncs =
            [libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_sync_file_range, libc::SYS_syncfs];
        let rules = [
            syncs.map(SeccompRule::FakeSuccess).into(),
            if track_writes { syscalls::seccomp_rules(&RecordMode::Plain) } else { Vec::new() },
        ]
        .concat();
        let (session, written) = PtraceSession::start(config, programs, rules, move |_| {
            WriteTracker(track_writes.then(WrittenRanges::new))
        })?;
        Ok(Self { session, written })
    }

    /// Kills any remaining tracees, and returns the ranges that the programs wrote, if known.
    pub fn finish(self) -> Result<Option<WrittenRanges>, RecordError> {
        self.session.finish()?;
        Ok(self.written.recv().map_err(io::Error::other)?)
    }
}

/// Collects the written ranges. It holds `None` once a call's writes could not be located.
struct WriteTracker(Option<WrittenRanges>);

/// A running write at a descriptor's own position: the descriptor, and the position at entry.
struct CursorWrite(i32, u64);

impl WriteTracker {
    fn add_range(&mut self, file: Option<fs::Metadata>, span: ByteSpan) {
        if let Some((written, file)) =
            self.0.as_mut().zip(file.filter(|file| file.is_file() && !span.is_empty()))
        {
            written.entry((&file).into()).or_default().insert(span.start..span.end);
        }
    }

    fn track_call(&mut self, tracee: Tracee, call: DecodedCall) -> io::Result<Option<CursorWrite>> {
        let from = |start: u64| ByteSpan { start, end: u64::MAX };
        let file = |fd: i32| tracee.stat_fd(fd);
        let at = |path: Option<&Path>| path.map_or(Ok(None), |path| tracee.stat(path, true));
        match call {
            DecodedCall::Write { fd, source, offset, flags } => {
                let Some((file, open)) =
                    file(fd)?.filter(fs::Metadata::is_file).zip(fd_info(tracee, fd)?)
                else {
                    return Ok(None);
                };
                let appends = open.flags & libc::O_APPEND != 0 || flags & libc::RWF_APPEND != 0;
                self.add_range(Some(file.clone()).filter(|_| appends), from(file.size()));
                let start = offset.unwrap_or(open.position);
                self.add_range(Some(file), ByteSpan::at(start, tracee.length(source)?));
                // Another thread may move the position first, so it is read again at exit.
                return Ok(offset.is_none().then_some(CursorWrite(fd, start)));
            }
            DecodedCall::Resize { target, size } => {
                self.add_range(tracee.resolve_file(target)?.map(|(file, ..)| file), from(size))
            }
            DecodedCall::Fallocate { fd, mode, span } => {
                let shifts =
                    mode & (libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE) != 0;
                self.add_range(file(fd)?, if shifts { from(span.start) } else { span });
            }
            DecodedCall::Open { at: path, flags } if flags & libc::O_TRUNC != 0 => {
                self.add_range(at(tracee.followed_path(path)?.as_deref())?, from(0))
            }
            DecodedCall::MapShared { fd, .. }
                if fd_info(tracee, fd)?
                    .is_none_or(|open| open.flags & libc::O_ACCMODE != libc::O_RDWR) => {}
            DecodedCall::MapShared { fd, .. }
            | DecodedCall::Copy { fd, .. }
            | DecodedCall::Reflink(fd) => self.add_range(file(fd)?, from(0)),
            DecodedCall::Openat2 { .. }
            | DecodedCall::IoSubmit { .. }
            | DecodedCall::IoUringSetup => self.0 = None,
            _ => {}
        }
        Ok(None)
    }
}

fn fd_info(tracee: Tracee, fd: i32) -> io::Result<Option<FdInfo>> {
    if_exists(
        fs::File::open(tracee.proc_path(format_args!("fdinfo/{fd}")))
            .and_then(|info| Tracee::read_fd_info(&info)),
    )
}

impl SyscallHandler for WriteTracker {
    type CallState = CursorWrite;
    type Output = Option<WrittenRanges>;

    fn on_entry(&mut self, tid: Tid, call: Syscall) -> Result<Option<CursorWrite>, RecordError> {
        let tracked = call.number.ok_or(io::ErrorKind::Unsupported.into()).and_then(|number| {
            let spec = syscalls::lookup(number, &call.arguments).filter(|_| self.0.is_some());
            spec.map_or(Ok(None), |spec| {
                self.track_call(Tracee(tid), (spec.decode)(&call.arguments))
            })
        });
        // A tracee that cannot be inspected still runs. Its files are just compared in full.
        let cursor_write = tracked.map_err(|_| self.0 = None).unwrap_or(None);
        if cursor_write.is_some() {
            if_exists(tid.resume_until_return())?;
        }
        Ok(cursor_write)
    }

    fn on_exit(
        &mut self,
        tid: Tid,
        CursorWrite(fd, start): CursorWrite,
        _: Registers,
    ) -> Result<(), RecordError> {
        match (Tracee(tid).stat_fd(fd), fd_info(Tracee(tid), fd)) {
            (Ok(file), Ok(Some(open))) => {
                self.add_range(file, ByteSpan { start, end: open.position })
            }
            _ => self.0 = None,
        }
        Ok(())
    }

    fn finish(self) -> Result<Option<WrittenRanges>, RecordError> {
        Ok(self.0)
    }
}
