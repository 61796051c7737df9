//! What can be asked of a target, and what it can answer.

use std::fmt;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::scsi::{Cdb, Sense};

/// One way of carrying reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "their names say it")]
pub enum Dialect {
    Pread,
    Vectored,
    Uring,
    Structured,
    Simple,
    Scsi16,
    Scsi10,
}

impl Dialect {
    /// Those of files, then of NBD, then of iSCSI.
    pub const ALL: [Self; 7] = [
        Self::Pread,
        Self::Vectored,
        Self::Uring,
        Self::Structured,
        Self::Simple,
        Self::Scsi16,
        Self::Scsi10,
    ];

    /// Its name in options, quirks and pins.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pread => "pread",
            Self::Vectored => "vectored",
            Self::Uring => "uring",
            Self::Structured => "structured",
            Self::Simple => "simple",
            Self::Scsi16 => "scsi16",
            Self::Scsi10 => "scsi10",
        }
    }

    /// Whether a request holds its thread until it is over.
    pub(crate) fn blocks(self) -> bool {
        matches!(self, Self::Pread | Self::Vectored)
    }

    /// Whether its fields are wide enough for `count` sectors from `first`.
    pub(crate) fn reaches(self, first: u64, count: u64) -> bool {
        self != Self::Scsi10 || (first.saturating_add(count) <= 1 << 32 && count < 1 << 16)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Read,
    Write,
    Flush,
    Discard,
    Zero,
    /// Sets a byte of the buffer to 1 for each 512 bytes of which the target calls any part zero.
    Status,
    /// Advice about caching, which changes no content.
    Cache,
    /// Asks for the size.
    Geometry,
    /// A command that no specification assigns.
    Unknown,
    /// A SCSI command that writes nothing, and reads up to the request's length.
    Scsi(Cdb),
}

impl Op {
    /// Its name in reports and quirks.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Flush => "flush",
            Self::Discard => "discard",
            Self::Zero => "zero",
            Self::Status => "status",
            Self::Cache => "cache",
            Self::Geometry => "geometry",
            Self::Unknown => "unknown",
            Self::Scsi(_) => "scsi",
        }
    }

    pub(crate) fn alters(self) -> bool {
        matches!(self, Self::Write | Self::Discard | Self::Zero)
    }
}

/// A flag that changes how a request is served, and not what it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hint {
    None,
    /// A write is durable before it is answered.
    Fua,
    /// A read, or a status, comes in one piece.
    Whole,
    /// Zeroing makes no hole.
    Allocated,
    /// Zeroing is refused unless it is quick.
    Fast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) op: Op,
    /// In bytes, as is `len`.
    pub(crate) offset: u64,
    pub(crate) len: u32,
    pub(crate) dialect: Dialect,
    pub(crate) hint: Hint,
}

impl Request {
    pub(crate) fn new(op: Op, offset: u64, len: u32, dialect: Dialect) -> Self {
        Self { op, offset, len, dialect, hint: Hint::None }
    }

    /// How large a buffer it needs.
    pub(crate) fn buffer_len(&self) -> usize {
        match self.op {
            Op::Read | Op::Write | Op::Scsi(_) => self.len as usize,
            Op::Status => self.len.div_ceil(512) as usize,
            _ => 0,
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.op.name())?;
        match self.op {
            Op::Flush | Op::Geometry | Op::Unknown => {}
            Op::Scsi(cdb) => write!(out, " command {}", hex::encode(cdb.bytes()))?,
            _ => write!(out, " of {} bytes at offset {}", self.len, self.offset)?,
        }
        let hint = match self.hint {
            Hint::None => "",
            Hint::Fua => ", FUA",
            Hint::Whole => ", in one piece",
            Hint::Allocated => ", no hole",
            Hint::Fast => ", fast",
        };
        write!(out, " ({}{hint})", self.dialect.name())
    }
}

/// An error, as the target gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// NBD's numbers are Linux's.
    Errno(i32),
    Sense(Sense),
    /// A SCSI status that comes with no sense data.
    Status(u8),
    /// The transport failed a SCSI command, with this code.
    Transport(u16),
}

impl Refusal {
    pub(crate) fn is(self, errno: Errno) -> bool {
        self == Self::Errno(errno.raw_os_error())
    }

    /// Whether it says that the command is not implemented.
    pub(crate) fn is_unsupported(self) -> bool {
        [Errno::OPNOTSUPP, Errno::NOTTY, Errno::NOSYS].into_iter().any(|errno| self.is(errno))
            || matches!(self, Self::Sense(sense) if sense.is_unknown_command())
    }

    /// Whether it says that an argument is wrong.
    pub(crate) fn is_invalid(self) -> bool {
        self.is(Errno::INVAL) || matches!(self, Self::Sense(sense) if sense.is_illegal())
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        Self::Errno(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))
    }
}

/// One word, which pins store and quirks name.
impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Errno(number) => match nix::errno::Errno::from_raw(number) {
                nix::errno::Errno::UnknownErrno => write!(out, "error-{number}"),
                known => write!(out, "{known:?}"),
            },
            Self::Sense(sense) => sense.fmt(out),
            Self::Status(status) => write!(out, "status-{status:02x}"),
            Self::Transport(code) => write!(out, "transport-{code:02x}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// It succeeded, for this many bytes. For [`Op::Geometry`] they are the target's size.
    Done(u64),
    Refused(Refusal),
    Aborted,
    /// The link broke before it ended.
    Broken,
}

impl fmt::Display for Answer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done(bytes) => write!(out, "ok-{bytes}"),
            Self::Refused(refusal) => refusal.fmt(out),
            Self::Aborted => out.write_str("aborted"),
            Self::Broken => out.write_str("disconnect"),
        }
    }
}
