//! Why a guest came to no verdict.

use std::io;
use std::path::{Path, PathBuf};

/// Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(transparent)]
    Core(#[from] brownout_report::Error),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error("interrupted")]
    Interrupted,
    #[error(
        "--kernel needs an x86-64 machine, as a guest runs this machine's own programs. Use one, or leave out --kernel and run as root"
    )]
    Processor,
    #[error("{program} is not on PATH. Install {package}")]
    NoTool { program: &'static str, package: &'static str },
    #[error("{program} cannot unpack {path:?}: {said}. Check that the file is whole")]
    Unpack { program: &'static str, path: PathBuf, said: String },
    #[error("cannot use {path:?}: {cause}. Check the path, its permissions and the free space")]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} is no x86-64 kernel. Give --kernel a bzImage, a vmlinux, a built source tree, or a package that holds boot/vmlinuz-*"
    )]
    NotKernel(PathBuf),
    #[error("{0:?} holds several kernels. Give --kernel one of the files in it")]
    SeveralKernels(PathBuf),
    #[error(
        "Linux {release} has no module {name:?}. Give --module its file. If it is built in, its parameters go in --kernel-args"
    )]
    NoModule { name: String, release: String },
    #[error("{0:?} is no kernel module. Give --module a .ko file, or a name")]
    NotModule(PathBuf),
    #[error(
        "{path:?} was built for Linux {built_for}, and the kernel is {release}. Build it against that kernel"
    )]
    Vermagic { path: PathBuf, built_for: String, release: String },
    #[error(
        "{0:?} is a special file or is under /dev, /proc or /sys, where a guest has its own. Copy it elsewhere"
    )]
    Untakeable(PathBuf),
    #[error(
        "the files for the guest take over {0} MiB, which is a third of its memory. Raise --memory, or name fewer"
    )]
    TooLarge(u64),
    #[error(
        "the kernel did not boot: {0}. It needs an initramfs, devtmpfs, tmpfs, a serial console, and virtio's PCI and console drivers. Its last words:\n{1}"
    )]
    Unbootable(&'static str, String),
    #[error(
        "QEMU {0}. Check --memory and --accel, and that this machine has memory free. It said:\n{1}"
    )]
    Qemu(brownout_sys::Ending, String),
    #[error(
        "this machine is too busy to run the guest, so a slow one cannot be told from a hung one. Lower --jobs, or run it when the machine is quieter"
    )]
    Starved,
    #[error("in the guest, {0}. The kernel's last words:\n{1}")]
    Inside(String, String),
    #[error(
        "a warning that brownout wrote to the guest's log was not noticed, so no verdict can be trusted. Check that --kernel-args leaves the serial console on"
    )]
    Deaf,
    #[error(
        "--require-detector names {0}, which this kernel does not have or has turned off. Build the kernel with it"
    )]
    NoDetector(&'static str),
    #[error(
        "the guest's kernel went down before the tests had ended, so they were not all judged. Mend or avoid what it reported"
    )]
    Fell,
    #[error(
        "brownout in the guest {0} before it had finished. Raise --memory if that ran out. It said:\n{1}"
    )]
    Unfinished(brownout_sys::Ending, String),
    #[error("cannot talk to the guest: {0}. Check that memory and descriptors are free")]
    Line(#[from] io::Error),
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }
}
