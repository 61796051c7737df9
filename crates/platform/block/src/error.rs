//! The errors of making, mounting, recording and checking a volume.

use std::io;
use std::path::PathBuf;

use brownout_process::ReaperError;

use crate::FsStep;

/// Why a volume could not be used. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error(transparent)]
    Reaper(#[from] ReaperError),
    #[error(
        "{0:?} is neither a built-in filesystem nor a file. Give one of {1}, or the path of a TOML description"
    )]
    UnknownFilesystem(String, String),
    #[error(
        "the filesystem description {name:?} is invalid: {cause}. `brownout fs describe ext4` prints an example"
    )]
    BadDescription { name: String, cause: String },
    #[error(
        "the mount options {0:?} would let a test panic this machine. Remove the option that ends in `=panic`"
    )]
    PanicOption(String),
    #[error(
        "a disk that drops flushes or tears blocks corrupts the filesystem, and mounting that could crash this machine. Use --kernel to run in a guest"
    )]
    NeedsGuest,
    #[error(
        "this command mounts filesystems on loop devices, which needs root. Run it with sudo, or in a guest with --kernel"
    )]
    NotRoot,
    #[error("cannot make a private mount namespace: {0}. In a container, run it with --privileged")]
    Namespace(io::Error),
    #[error(
        "cannot attach a loop device: {0}. Run `modprobe loop`, or in a container add --privileged -v /dev:/dev"
    )]
    Loop(io::Error),
    #[error(
        "cannot record block writes: {0}. That needs FUSE: run `modprobe fuse`, or in a container add --device /dev/fuse"
    )]
    Recorder(io::Error),
    #[error(
        "this kernel has no driver for {0}. Load it with `modprobe {0}`, or in a guest with --module"
    )]
    NoDriver(String),
    #[error("a program in the {step} command is missing: {output}. Install {package}")]
    MissingProgram { step: FsStep, package: String, output: String },
    #[error(
        "{0} is read-only: its description has no `mkfs`. Use it with `fs fixtures`, or as a reference in `fs tree --from`"
    )]
    ReadOnly(String),
    /// The filesystem or one of its tools failed. If the run's controls have passed, this is a
    /// finding.
    #[error("the {step} failed: {detail}")]
    StepFailed { step: FsStep, detail: String },
    #[error(
        "the filesystem checker accepted a volume whose headers were destroyed, so its results cannot be trusted. Fix `check` in the description. If the checker falls back on backup headers (a larger --size may add some), list them in `headers`"
    )]
    CheckerAcceptsDamage,
    #[error(
        "the filesystem checker modified the volume, so it could hide damage. Add its read-only option, such as -n, to `check` in the description"
    )]
    CheckerWrites,
    #[error("brownout has no list of known defects for {0}. It has lists for ext4, xfs and btrfs")]
    NoKnownDefects(String),
    #[error("--size is below the description's `minimum-size` of {0} bytes. Give a larger --size")]
    BelowMinimum(u64),
    #[error(
        "cannot read or write a disk image: {0}. Check that there is free memory and scratch space"
    )]
    Image(#[from] io::Error),
    #[error(
        "cannot use {path:?} as scratch space: {cause}. Give --scratch a directory that you can write to and that has free space"
    )]
    Scratch { path: PathBuf, cause: io::Error },
    #[error("the block write log cannot be used: {0}")]
    BadLog(String),
}

impl Error {
    pub(crate) fn step_failed(step: FsStep, detail: impl ToString) -> Self {
        Self::StepFailed { step, detail: detail.to_string() }
    }
}
