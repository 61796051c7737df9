//! Supervises programs without recording them, and may note where they write.
//!
//! Finding a few changed pages in a large file means reading all of it. This is how that is spared.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::{fs, io};

use brownout_dirtree::Written;
use brownout_model::{Mode, Span};
use brownout_sys::ptrace::{Registers, Syscall, Tid, Trap};

use crate::calls::{self, Call};
use crate::session::Watcher;
use crate::tracee::{Description, Tracee, found};
use crate::{Program, RecordError, Session, Surroundings};

/// A session that leaves no trace.
pub struct Supervisor {
    /// The programs, for the caller to direct.
    pub session: Session,
    written: Receiver<Option<Written>>,
}

impl Supervisor {
    /// Prepares `programs`. They are stopped at their writes only if those are to be `noted`.
    pub fn start(
        surroundings: Surroundings<'_>,
        programs: Vec<Program>,
        noted: bool,
    ) -> Result<Self, RecordError> {
        // No power cut follows, and a server can spend most of its start in syncs.
        let syncs =
            [libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_sync_file_range, libc::SYS_syncfs];
        let traps = [
            syncs.map(Trap::Feigned).into(),
            if noted { calls::traps(&Mode::Plain) } else { Vec::new() },
        ]
        .concat();
        let (session, written) = Session::start(surroundings, programs, traps, move |_| {
            Writes(noted.then(Written::new))
        })?;
        Ok(Self { session, written })
    }

    /// Kills what is left, and says where the programs wrote, if that is known.
    pub fn finish(self) -> Result<Option<Written>, RecordError> {
        self.session.end()?;
        Ok(self.written.recv().map_err(io::Error::other)?)
    }
}

/// It holds nothing once there has been a call whose writes cannot be placed.
struct Writes(Option<Written>);

/// A write at a descriptor's position, and where that was.
struct Moving(i32, u64);

impl Writes {
    fn note(&mut self, file: Option<fs::Metadata>, span: Span) {
        if let Some((written, file)) =
            self.0.as_mut().zip(file.filter(|file| file.is_file() && !span.is_empty()))
        {
            written.entry((&file).into()).or_default().insert(span.start..span.end);
        }
    }

    fn look(&mut self, tracee: Tracee, call: Call) -> io::Result<Option<Moving>> {
        let from = |start: u64| Span { start, end: u64::MAX };
        let file = |fd: i32| tracee.stat_descriptor(fd);
        let at = |path: Option<&Path>| path.map_or(Ok(None), |path| tracee.stat(path, true));
        match call {
            Call::Write { fd, source, offset, flags } => {
                let Some((file, open)) =
                    file(fd)?.filter(fs::Metadata::is_file).zip(describe(tracee, fd)?)
                else {
                    return Ok(None);
                };
                let appends = open.flags & libc::O_APPEND != 0 || flags & libc::RWF_APPEND != 0;
                self.note(Some(file.clone()).filter(|_| appends), from(file.size()));
                let start = offset.unwrap_or(open.position);
                self.note(Some(file), Span::at(start, tracee.length(source)?));
                // Another thread may move the position first.
                return Ok(offset.is_none().then_some(Moving(fd, start)));
            }
            Call::Resize { target, size } => {
                self.note(tracee.target(target)?.map(|(file, ..)| file), from(size))
            }
            Call::Allocate { fd, mode, span } => {
                let shifts =
                    mode & (libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE) != 0;
                self.note(file(fd)?, if shifts { from(span.start) } else { span });
            }
            Call::Open { at: path, flags } if flags & libc::O_TRUNC != 0 => {
                self.note(at(tracee.followed_path(path)?.as_deref())?, from(0))
            }
            Call::Map { fd, .. }
                if describe(tracee, fd)?
                    .is_none_or(|open| open.flags & libc::O_ACCMODE != libc::O_RDWR) => {}
            Call::Map { fd, .. } | Call::Copy { fd, .. } | Call::Reshape(fd) => {
                self.note(file(fd)?, from(0))
            }
            Call::OpenHow { .. } | Call::Submit { .. } | Call::SetUpRing => self.0 = None,
            _ => {}
        }
        Ok(None)
    }
}

fn describe(tracee: Tracee, fd: i32) -> io::Result<Option<Description>> {
    found(
        fs::File::open(tracee.proc(format_args!("fdinfo/{fd}")))
            .and_then(|info| Tracee::description(&info)),
    )
}

impl Watcher for Writes {
    type Pending = Moving;
    type Learned = Option<Written>;

    fn enter(&mut self, tid: Tid, call: Syscall) -> Result<Option<Moving>, RecordError> {
        let looked = call.number.ok_or(io::ErrorKind::Unsupported.into()).and_then(|number| {
            let entry = calls::entry(number, &call.arguments).filter(|_| self.0.is_some());
            entry.map_or(Ok(None), |entry| self.look(Tracee(tid), (entry.decode)(&call.arguments)))
        });
        // A program that cannot be looked into still runs, and costs only a longer search.
        let moving = looked.map_err(|_| self.0 = None).unwrap_or(None);
        if moving.is_some() {
            found(tid.finish_call())?;
        }
        Ok(moving)
    }

    fn leave(
        &mut self,
        tid: Tid,
        Moving(fd, start): Moving,
        _: Registers,
    ) -> Result<(), RecordError> {
        match (Tracee(tid).stat_descriptor(fd), describe(Tracee(tid), fd)) {
            (Ok(file), Ok(Some(open))) => self.note(file, Span { start, end: open.position }),
            _ => self.0 = None,
        }
        Ok(())
    }

    fn finish(self) -> Result<Option<Written>, RecordError> {
        Ok(self.0)
    }
}
