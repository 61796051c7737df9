//! Why a volume could not be used.

use std::io;
use std::path::PathBuf;

use brownout_process::KeeperError;

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error(transparent)]
    Keeper(#[from] KeeperError),
    #[error("{0:?} is no built-in filesystem and no file. Name one of {1}, or a TOML description")]
    Unknown(String, String),
    #[error(
        "the description {name:?} cannot be used: {cause}. `brownout fs describe ext4` prints one to start from"
    )]
    Description { name: String, cause: String },
    #[error(
        "the mount options {0:?} let a test stop this machine. Leave out the one that asks for a panic"
    )]
    Panics(String),
    #[error(
        "a disk that drops flushes or tears blocks damages a volume, and this machine's kernel may not mount that. Give --kernel"
    )]
    NeedsGuest,
    #[error(
        "this mounts filesystems on loop devices, which only root may. Run it with sudo, or in a guest with --kernel"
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
    #[error("this kernel has no {0}. Load it with `modprobe {0}`, or in a guest with --module")]
    NoDriver(String),
    #[error("the {step} command's program is missing: {said}. Install {package}")]
    Missing { step: &'static str, package: String, said: String },
    #[error(
        "{0} has no mkfs, so it can only be read. Use it with `fs fixtures`, or as a reference in `fs tree --from`"
    )]
    ReadOnly(String),
    /// What the filesystem or one of its tools did. Once the controls have held, this is a finding.
    #[error("the {step} failed: {said}")]
    Step { step: &'static str, said: String },
    #[error(
        "the check command accepts a volume whose header was destroyed, so its word is worth nothing. Correct `check` in the description, or add to `headers` the backups that it falls back on, which a larger --size may have"
    )]
    BlindChecker,
    #[error(
        "the check command changes the volume, so it could hide damage. Give it the option that only reads, such as -n"
    )]
    CheckerWrites,
    #[error("brownout has no list of known defects for {0}. It has lists for ext4, xfs and btrfs")]
    NoKnownDefects(String),
    #[error("--size is below the description's `minimum-size` of {0} bytes. Raise it")]
    BelowMinimum(u64),
    #[error("cannot use an image: {0}. Check that there is free memory and scratch space")]
    Image(#[from] io::Error),
    #[error(
        "cannot use {path:?} as scratch space: {cause}. Give --scratch a directory that you can write to and that has room"
    )]
    Scratch { path: PathBuf, cause: io::Error },
    #[error("the write log cannot be used: {0}")]
    Log(String),
}
