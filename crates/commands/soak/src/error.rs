//! The errors that stop a soak run without a verdict on the target.

use std::io;
use std::path::{Path, PathBuf};

use crate::LbaRange;
use crate::target::OpenError;

/// Why `brownout soak` could not run. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum Error {
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error("cannot open {name}: {cause}")]
    Open { name: String, cause: OpenError },
    #[error("the target is read-only. Make it writable, or use --verify-only")]
    ReadOnly,
    #[error(
        "the range ({range}) does not fit in the target, which has {sectors} sectors of {sector_bytes} bytes. Note that -r counts sectors, not bytes"
    )]
    RangeTooLarge { range: LbaRange, sectors: u64, sector_bytes: u32 },
    #[error(
        "the range starts or ends inside a page, and buffered I/O would write that whole page. Align it to {0} bytes, or use --cache direct"
    )]
    RangeNotPageAligned(u64),
    #[error(
        "the maximum transfer size, {max_bytes} bytes, is less than one sector of {sector_bytes} bytes. Raise -M, or maxxfer in the quirks file"
    )]
    TransferTooSmall { max_bytes: u32, sector_bytes: u32 },
    #[error(
        "none of the target's dialects ({0}) is both allowed and able to address the range. Check --dialect and the quirks file"
    )]
    NoDialect(String),
    #[error(
        "this run needs {needed_mib} MiB of memory, but only {free_mib} MiB is available. Lower -r, -w, -q or -M, or raise -S"
    )]
    OutOfMemory { needed_mib: u64, free_mib: u64 },
    #[error("{0} requests would be in flight, but the limit is 4096. Lower -w or -q")]
    TooManyInFlight(usize),
    #[error("the run was not confirmed, so nothing was written. Answer yes, or add -y")]
    Unconfirmed,
    #[error("the run was interrupted before it reached a verdict. Run it again")]
    Interrupted,
    #[error(
        "the filesystem that holds the target is full. Free some space, or use a smaller range"
    )]
    FilesystemFull,
    #[error(
        "the target is a sparse file: its range needs {needed} more, but its filesystem has only {free} free. Free some space, or use a smaller range"
    )]
    NotEnoughSpace { needed: String, free: String },
    #[error(
        "the target supports neither flush nor FUA, so it never promises that a write is durable. Remove --ledger"
    )]
    NoFlushOrFua,
    #[error(
        "the ledger records no durable write, so there is nothing to verify. Let the soak run longer before you cut the power"
    )]
    EmptyLedger,
    #[error(
        "the ledger was written for {0}. Use the same target and range as the run that wrote it"
    )]
    LedgerMismatch(String),
    #[error(
        "the medium was not {0} in time. Change it sooner, or give -H a command that changes it"
    )]
    MediumUnchanged(&'static str),
    #[error("the new medium has a different size. Insert the same medium, or one of the same size")]
    MediumSizeChanged,
    #[error("the command of {option} {ending}. Run it by hand to see why.\n{output}")]
    Command { option: &'static str, ending: brownout_sys::ProcessExit, output: String },
    #[error(transparent)]
    Reaper(#[from] brownout_process::ReaperError),
    #[error(transparent)]
    Subprocess(#[from] brownout_process::SubprocessError),
    #[error("{path:?}, line {line}: {cause}")]
    Syntax { path: PathBuf, line: usize, cause: String },
    #[error("{path:?} is not a {kind}, so brownout will not read or overwrite it. Check the path")]
    WrongFileType { path: PathBuf, kind: &'static str },
    #[error(
        "{0:?} is the target or a block device, so it cannot be an output file. Choose another path"
    )]
    OutputOnTarget(PathBuf),
    #[error("cannot write {path:?}: {cause}. Choose a writable directory that has free space")]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "-k names {0:?}, but no quirk has that id. Check the spelling, or give the quirks file with -Q"
    )]
    NoSuchQuirk(String),
    #[error("{0}. Correct --include or --exclude")]
    Glob(String),
    #[error(
        "the {0} would have written outside the range, so it was not sent. This is a bug in brownout: please report it"
    )]
    WriteOutsideRange(String),
    #[error(
        "the process that sends I/O to the target failed: {0}. If the machine was not out of memory, report this as a bug"
    )]
    Engine(#[from] io::Error),
    /// Any other variant, as the text that the engine process sent to the supervisor.
    #[error("{0}")]
    FromEngine(String),
}

impl Error {
    /// A syntax error on the line of `path` with the zero-based `index`.
    pub(crate) fn syntax(path: &Path, index: usize, cause: &str) -> Self {
        Self::Syntax { path: path.to_owned(), line: index + 1, cause: cause.to_owned() }
    }
}
