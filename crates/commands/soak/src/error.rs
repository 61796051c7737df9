//! Why a soak could not run.

use std::io;
use std::path::PathBuf;

use crate::Sectors;
use crate::target::OpenError;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error("cannot open {name}: {cause}")]
    Open { name: String, cause: OpenError },
    #[error("the target is read-only. Make it writable, or use --verify-only")]
    ReadOnly,
    #[error(
        "the range is {range}, and the target has {sectors} sectors of {sector_bytes} bytes. -r counts sectors, not bytes"
    )]
    Range { range: Sectors, sectors: u64, sector_bytes: u32 },
    #[error(
        "the page cache writes whole pages, and the range starts or ends inside one. Align it to {0} bytes, or use --cache direct"
    )]
    RangeInPage(u64),
    #[error(
        "a transfer of at most {most} bytes holds no sector of {sector_bytes}. Raise -M, or the quirk maxxfer"
    )]
    Transfer { most: u32, sector_bytes: u32 },
    #[error(
        "none of the target's dialects ({0}) is left that reaches the range. Check --dialect and the quirks"
    )]
    NoDialect(String),
    #[error(
        "this run needs {needed_mib} MiB of memory, and {free_mib} are free. Lower -r, -w, -q or -M, or raise -S"
    )]
    Memory { needed_mib: u64, free_mib: u64 },
    #[error("{0} requests would be in flight, and the limit is 4096. Lower -w or -q")]
    TooDeep(usize),
    #[error("the run was not confirmed, and nothing was written. Answer yes, or add -y")]
    Unconfirmed,
    #[error("interrupted before a verdict. Run it again")]
    Interrupted,
    #[error("the filesystem that holds the target is full. Make room, or use a smaller range")]
    Full,
    #[error(
        "the target is a sparse file: its range needs {needed} more, and its filesystem has {free} free. Make room, or use a smaller range"
    )]
    NoRoom { needed: String, free: String },
    #[error("the target has neither flush nor FUA, so it promises nothing. Leave --ledger out")]
    NoPromises,
    #[error(
        "the ledger holds no promise, so there is nothing to verify. Let the soak run longer before the cut"
    )]
    NothingPromised,
    #[error("the ledger is for {0}. Give the target and the range of the run that wrote it")]
    OtherTarget(String),
    #[error("the medium was not {0} in time. Change it sooner, or give -H a command that does")]
    MediumUnchanged(&'static str),
    #[error("the new medium has another size. Insert the same one, or one like it")]
    OtherMedium,
    #[error("{option} {ending}. Try that command by hand.\n{output}")]
    Command { option: &'static str, ending: brownout_sys::Ending, output: String },
    #[error(transparent)]
    Keeper(#[from] brownout_process::KeeperError),
    #[error("{path:?}, line {line}: {cause}")]
    Syntax { path: PathBuf, line: usize, cause: String },
    #[error("{path:?} is no {kind}. Name one that brownout wrote. It writes over no other file")]
    OtherFile { path: PathBuf, kind: &'static str },
    #[error("{0:?} is the target, or a block device. Keep that file elsewhere")]
    OnTarget(PathBuf),
    #[error(
        "cannot write {path:?}: {cause}. Choose a place that you can write to and that has room"
    )]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "-k names {0:?}, and no quirk has that id. Check its spelling, and name the file with -Q"
    )]
    NoSuchQuirk(String),
    #[error("{0}. Correct --include or --exclude")]
    Glob(String),
    #[error(
        "the {0} would have left the range, and was not sent. This is a bug in brownout: report it"
    )]
    OutOfRange(String),
    #[error(
        "the process that talks to the target failed: {0}. Check that there is memory to spare, and report it"
    )]
    Engine(#[from] io::Error),
    /// One of the others, from the engine's process.
    #[error("{0}")]
    Relayed(String),
}
