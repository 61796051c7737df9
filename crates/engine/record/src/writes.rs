//! Runs programs under ptrace without recording a trace, and can track the ranges that they write.
//!
//! Without those ranges, finding a few changed pages in a large file means reading all of it.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use brownout_dirtree::WrittenRanges;
use brownout_model::{ByteSpan, RecorderFaultMode};
use brownout_sys::ptrace::{Registers, SeccompRule, Syscall, Tid};

use crate::error::Result;
use crate::session::SyscallHandler;
use crate::syscalls::{self, Call, FileArg};
use crate::tracee::{Tracee, if_exists};
use crate::{PtraceSession, SessionConfig, SyscallObserverSession, TracedProgram};

/// Spawns `programs`, held until they are launched. Their syncs succeed without doing anything. If
/// `is_enabled`, the session returns the ranges that they wrote, unless it could not locate some.
pub fn track_writes(
    config: SessionConfig<'_>,
    programs: Vec<TracedProgram>,
    is_enabled: bool,
) -> Result<SyscallObserverSession<Option<WrittenRanges>>> {
    // No crash follows, so syncs are pointless, and they can dominate a server's start-up time.
    let syncs = [libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_sync_file_range, libc::SYS_syncfs];
    let mut rules = Vec::from(syncs.map(SeccompRule::FakeSuccess));
    if is_enabled {
        rules.extend(syscalls::seccomp_rules(&RecorderFaultMode::Plain));
    }
    let tracker = WriteTracker(is_enabled.then(WrittenRanges::new));
    PtraceSession::start(config, programs, rules, |_| tracker)
}

/// Collects the written ranges. It holds `None` once a call's writes could not be located.
struct WriteTracker(Option<WrittenRanges>);

/// A running write at a descriptor's own position, which was `start` at entry.
struct CursorWrite {
    fd: i32,
    start: u64,
}

impl WriteTracker {
    fn add_range(&mut self, file: Option<fs::Metadata>, span: ByteSpan) {
        if let (Some(written), Some(file)) = (&mut self.0, file)
            && file.is_file()
            && !span.is_empty()
        {
            written.entry((&file).into()).or_default().insert(span.range());
        }
    }

    fn track_call(&mut self, tracee: Tracee, call: Call) -> io::Result<Option<CursorWrite>> {
        let from = |start: u64| ByteSpan { start, end: u64::MAX };
        let file = |fd: i32| tracee.stat_fd(fd);
        match call {
            Call::Write { fd, source, offset, flags } => {
                let Some(file) = file(fd)?.filter(fs::Metadata::is_file) else { return Ok(None) };
                let Some(open) = tracee.fd_info(fd)? else { return Ok(None) };
                if open.flags & libc::O_APPEND != 0 || flags & libc::RWF_APPEND != 0 {
                    self.add_range(Some(file.clone()), from(file.size()));
                }
                let start = offset.unwrap_or(open.position);
                self.add_range(Some(file), ByteSpan::at(start, tracee.length(source)?));
                // Another thread may move the position first, so it is read again at exit.
                return Ok(offset.is_none().then_some(CursorWrite { fd, start }));
            }
            Call::Resize { target, size } => self.add_range(tracee.stat_file(target)?, from(size)),
            Call::Fallocate { fd, mode, span } => {
                let shifts =
                    mode & (libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE) != 0;
                self.add_range(file(fd)?, if shifts { from(span.start) } else { span });
            }
            Call::Open { at, flags } if flags & libc::O_TRUNC != 0 => {
                self.add_range(tracee.stat_file(FileArg { at, follow: true })?, from(0))
            }
            Call::MapShared { fd, .. }
                if !tracee.fd_info(fd)?.is_some_and(|open| open.is_read_write()) => {}
            Call::MapShared { fd, .. } | Call::Copy { fd, .. } | Call::Reflink(fd, _) => {
                self.add_range(file(fd)?, from(0))
            }
            Call::Openat2 { .. } | Call::IoSubmit { .. } | Call::IoUringSetup { .. } => {
                self.0 = None
            }
            _ => {}
        }
        Ok(None)
    }
}

impl SyscallHandler for WriteTracker {
    type CallState = CursorWrite;
    type Output = Option<WrittenRanges>;

    fn on_entry(&mut self, tid: Tid, call: Syscall) -> Result<Option<CursorWrite>> {
        let tracked = match syscalls::decode(&call) {
            Some((_, call)) if self.0.is_some() => self.track_call(Tracee(tid), call),
            None if call.number.is_none() => Err(io::ErrorKind::Unsupported.into()),
            _ => Ok(None),
        };
        // A tracee that cannot be inspected still runs. Its files are just compared in full.
        let Ok(write) = tracked else {
            self.0 = None;
            return Ok(None);
        };
        if write.is_some() {
            if_exists(tid.resume_until_return())?;
        }
        Ok(write)
    }

    fn on_exit(&mut self, tid: Tid, write: CursorWrite, _: Registers) -> Result<()> {
        match (Tracee(tid).stat_fd(write.fd), Tracee(tid).fd_info(write.fd)) {
            (Ok(file), Ok(Some(open))) => self.add_range(file, (write.start..open.position).into()),
            _ => self.0 = None,
        }
        Ok(())
    }

    fn finish(self) -> Result<Option<WrittenRanges>> {
        Ok(self.0)
    }
}
