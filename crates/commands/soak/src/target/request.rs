//! The requests that can be sent to a target, and the replies that it can give.

use std::fmt;
use std::ops::Range;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::scsi::{Cdb, SenseData};
use crate::LbaRange;

/// An interface or protocol variant for sending reads and writes, such as io_uring or READ (16).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the manual describes each under its name")]
pub enum IoDialect {
    Pread,
    Vectored,
    Uring,
    Structured,
    Simple,
    Scsi16,
    Scsi10,
}

impl IoDialect {
    /// Every dialect: the local ones, then NBD's, then iSCSI's.
    pub const ALL: [Self; 7] = [
        Self::Pread,
        Self::Vectored,
        Self::Uring,
        Self::Structured,
        Self::Simple,
        Self::Scsi16,
        Self::Scsi10,
    ];

    /// The dialect's name in options, quirks and pins.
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

    pub(crate) fn join(dialects: &[Self], separator: &str) -> String {
        dialects.iter().map(|dialect| dialect.name()).collect::<Vec<&str>>().join(separator)
    }

    /// Whether a request in this dialect blocks its thread until it completes.
    pub(crate) fn is_blocking(self) -> bool {
        matches!(self, Self::Pread | Self::Vectored)
    }

    /// Whether this dialect's fields are wide enough to address a range of sectors.
    pub(crate) fn can_address(self, LbaRange { first, count }: LbaRange) -> bool {
        self != Self::Scsi10 || (first.saturating_add(count) <= 1 << 32 && count < 1 << 16)
    }
}

impl fmt::Display for IoDialect {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

/// The operation that a request asks the target to perform.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IoOp {
    Read,
    Write,
    Flush,
    Discard,
    Zero,
    /// Asks which parts read as zeros. The reply has one byte for each 512 bytes, set to 1 if the
    /// target reports any of them as zero.
    BlockStatus,
    /// Advice about caching, which changes no data.
    Cache,
    /// Asks for the target's size.
    Geometry,
    /// A command that no specification assigns.
    Unassigned,
    /// A SCSI command that writes nothing, and reads up to the request's length.
    Scsi(Cdb),
}

impl IoOp {
    /// The operation's name in reports and quirks.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Flush => "flush",
            Self::Discard => "discard",
            Self::Zero => "zero",
            Self::BlockStatus => "status",
            Self::Cache => "cache",
            Self::Geometry => "geometry",
            Self::Unassigned => "unknown",
            Self::Scsi(_) => "scsi",
        }
    }

    /// Whether the operation applies to a range of the target, and not to the target as a whole.
    pub(crate) fn has_range(self) -> bool {
        !matches!(self, Self::Flush | Self::Geometry | Self::Unassigned | Self::Scsi(_))
    }

    pub(crate) fn modifies_data(self) -> bool {
        matches!(self, Self::Write | Self::Discard | Self::Zero)
    }
}

/// A flag that changes how a request is served, but not the data that it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IoFlag {
    None,
    /// Force unit access: the write must be durable before it completes.
    Fua,
    /// The reply to a read or block status request must come as a single chunk or extent.
    OnePiece,
    /// Zeroing must not deallocate the range.
    NoHole,
    /// Zeroing must fail unless it is faster than writing zeros.
    Fast,
}

/// A request to the target, addressed in bytes. It may be invalid on purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IoRequest {
    pub(crate) op: IoOp,
    /// The offset in bytes. `len` is in bytes too.
    pub(crate) offset: u64,
    pub(crate) len: u32,
    pub(crate) dialect: IoDialect,
    pub(crate) flag: IoFlag,
}

impl IoRequest {
    pub(crate) fn new(op: IoOp, offset: u64, len: u32, dialect: IoDialect) -> Self {
        Self { op, offset, len, dialect, flag: IoFlag::None }
    }

    pub(crate) fn byte_range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.len.into())
    }

    /// The size of the data buffer that this request needs.
    pub(crate) fn buffer_len(&self) -> usize {
        match self.op {
            IoOp::Read | IoOp::Write | IoOp::Scsi(_) => self.len as usize,
            IoOp::BlockStatus => self.len.div_ceil(512) as usize,
            _ => 0,
        }
    }
}

impl fmt::Display for IoRequest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.op.name())?;
        match self.op {
            IoOp::Flush | IoOp::Geometry | IoOp::Unassigned => {}
            IoOp::Scsi(cdb) => write!(out, " command {}", hex::encode(cdb.bytes()))?,
            _ => write!(out, " of {} bytes at offset {}", self.len, self.offset)?,
        }
        let flag = match self.flag {
            IoFlag::None => "",
            IoFlag::Fua => ", FUA",
            IoFlag::OnePiece => ", in one piece",
            IoFlag::NoHole => ", no hole",
            IoFlag::Fast => ", fast",
        };
        write!(out, " ({}{flag})", self.dialect.name())
    }
}

/// The error with which a target failed a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TargetError {
    /// A Linux errno. NBD uses the same numbers.
    Errno(i32),
    Sense(SenseData),
    /// A SCSI status that comes with no sense data.
    Status(u8),
    /// The transport failed a SCSI command, with this code.
    Transport(u16),
}

impl TargetError {
    pub(crate) fn is(self, errno: Errno) -> bool {
        self == Self::Errno(errno.raw_os_error())
    }

    pub(crate) fn is_no_space(self) -> bool {
        self.is(Errno::NOSPC) || self.is(Errno::DQUOT)
    }

    /// Whether this error means that the command is not implemented.
    pub(crate) fn is_unsupported(self) -> bool {
        [Errno::OPNOTSUPP, Errno::NOTTY, Errno::NOSYS].into_iter().any(|errno| self.is(errno))
            || matches!(self, Self::Sense(sense) if sense.is_unknown_command())
    }

    /// Whether this error means that an argument is invalid.
    pub(crate) fn is_invalid(self) -> bool {
        self.is(Errno::INVAL) || matches!(self, Self::Sense(sense) if sense.is_illegal())
    }
}

impl From<std::io::Error> for TargetError {
    fn from(error: std::io::Error) -> Self {
        Self::Errno(error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()))
    }
}

/// Formats the error as one word, which is what pins store and quirks match.
impl fmt::Display for TargetError {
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

/// How a request to the target ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IoReply {
    /// The request succeeded for this many bytes, or for [`IoOp::Geometry`] gave this size.
    Done(u64),
    Failed(TargetError),
    Aborted,
    /// The link failed before the request completed.
    LinkDown,
}

impl IoReply {
    /// Whether `request` succeeded for its whole length.
    pub(crate) fn completes(self, request: IoRequest) -> bool {
        self == Self::Done(request.len.into())
    }

    pub(crate) fn error(self) -> Option<TargetError> {
        if let Self::Failed(error) = self { Some(error) } else { None }
    }

    /// The number of bytes that the target reported, which is 0 if the request failed.
    pub(crate) fn bytes(self) -> u64 {
        if let Self::Done(bytes) = self { bytes } else { 0 }
    }
}

impl fmt::Display for IoReply {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done(bytes) => write!(out, "ok-{bytes}"),
            Self::Failed(error) => error.fmt(out),
            Self::Aborted => out.write_str("aborted"),
            Self::LinkDown => out.write_str("disconnect"),
        }
    }
}
