//! The errors of preparing, booting and talking to a guest.

use std::io;
use std::path::PathBuf;

use brownout_sys::PathError;

/// Why a guest could not run a test. Each message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Report(#[from] brownout_report::Error),
    #[error(transparent)]
    Volume(#[from] brownout_block::Error),
    #[error(transparent)]
    Subprocess(#[from] brownout_process::SubprocessError),
    #[error(
        "--kernel needs an x86-64 machine, because the guest runs the host's own programs. Use an x86-64 host, or leave out --kernel and run as root"
    )]
    UnsupportedArch,
    #[error("{program} is not on PATH. Install {package}")]
    NoTool { program: &'static str, package: &'static str },
    #[error(
        "{program} cannot unpack {path:?}: {stderr}. Check that the file is not truncated or corrupt"
    )]
    Unpack { program: &'static str, path: PathBuf, stderr: String },
    #[error("{0}. Check the path, its permissions and the free space")]
    File(#[from] PathError),
    #[error(
        "{0:?} is not an x86-64 kernel. Give --kernel a bzImage, a vmlinux, a built source tree, or a Debian package that contains boot/vmlinuz-*"
    )]
    NotKernel(PathBuf),
    #[error("{0:?} contains several kernels. Give --kernel one of the files in it")]
    SeveralKernels(PathBuf),
    #[error(
        "Linux {release} has no module {name:?}. Give --module the path of its .ko file. If the module is built in, put its parameters in --kernel-args instead"
    )]
    NoModule { name: String, release: String },
    #[error("{0:?} is not a kernel module. Give --module a .ko file or a module name")]
    NotModule(PathBuf),
    #[error(
        "{path:?} was built for Linux {built_for}, but the guest kernel is {release}. Rebuild the module against the guest kernel"
    )]
    Vermagic { path: PathBuf, built_for: String, release: String },
    #[error(
        "{0:?} cannot be copied into the guest: it is a special file, or is under /dev, /proc or /sys. Use a regular file in another directory"
    )]
    NotCopyable(PathBuf),
    #[error(
        "the files for the guest take over {0} MiB, which is a third of its memory. Raise --memory, or copy fewer files"
    )]
    TooLarge(u64),
    #[error(
        "the guest kernel did not boot: {0}. It needs support for an initramfs, devtmpfs, tmpfs, a serial console, and virtio's PCI and console drivers. Its last console output:\n{1}"
    )]
    Unbootable(&'static str, String),
    #[error(
        "QEMU {0}. Check --memory and --accel, and that this machine has free memory. QEMU's output:\n{1}"
    )]
    Qemu(brownout_sys::ProcessExit, String),
    #[error(
        "this machine is too busy to run the guest, so a slow guest cannot be distinguished from a hung guest. Lower --jobs, or try again when the machine is less loaded"
    )]
    HostOverloaded,
    #[error("in the guest, {0}. The kernel's last console output:\n{1}")]
    InGuest(String, String),
    #[error(
        "a test warning that brownout wrote to the guest's kernel log did not reach the console, so real kernel bugs would be missed too. Check that --kernel-args leaves the serial console on"
    )]
    ConsoleUnverified,
    #[error(
        "--require-detector names {0}, which this kernel does not have or has turned off. Use a kernel that is built with that detector"
    )]
    NoDetector(&'static str),
    #[error(
        "the guest kernel died before the tests had finished, so some did not run. Fix or avoid the bug that it reported"
    )]
    KernelDied,
    #[error(
        "brownout in the guest {0} before it had finished. Raise --memory if the guest ran out of memory. Its output:\n{1}"
    )]
    Unfinished(brownout_sys::ProcessExit, String),
    #[error(
        "cannot communicate with the guest: {0}. Check that this machine has free memory and file descriptors"
    )]
    Io(#[from] io::Error),
}
