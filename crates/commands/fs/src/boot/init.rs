//! The guest's init process for `fs boot`. It mounts the volume, makes it the root, re-executes
//! itself from there, and tests the new root.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use brownout_block::{FsSpec, FsStep, ImageDisk, MountRequest, MountSandbox, Volume};
use brownout_sys::FileMapping;
use brownout_vm::{GUEST_DISK, GUEST_SCRATCH};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_move, mount_remount};
use serde::{Deserialize, Serialize};

use crate::error::FsErrorContext;
use crate::pattern::pattern_bytes;
use crate::{Error, Result};

/// The hidden subcommand that the guest's init process executes for `fs boot`.
pub const BOOT_INIT_COMMAND: &str = "__root";
const MAPPED_FILE: &str = "mapped";
/// Twice the largest block size of any supported filesystem.
const MAPPED_BYTES: usize = 128 << 10;

/// The settings of the init process, passed as a JSON argument.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct BootConfig {
    /// The filesystem to mount and its volume label, or `None` once it has become the root.
    pub(super) root: Option<(FsSpec, String)>,
    pub(super) key: u64,
}

/// The check id and the description of each step of the boot, in order.
pub(super) const BOOT_STEPS: [(&str, &str); 4] = [
    ("boot/mount", "the volume is found by its label and mounted"),
    ("boot/init", "the init process runs from the volume"),
    ("boot/mapping", "data written through a memory mapping reads back with cold caches"),
    ("boot/read-only", "the root is remounted read-only and refuses a write"),
];

/// A message from the guest's init process to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum BootMessage {
    /// The next of [`BOOT_STEPS`] succeeded.
    StepDone,
    /// The next step failed, with this message.
    Failed(String),
    /// The test cannot continue, for a reason that is not the filesystem's fault.
    CouldNotRun(String),
}

fn send(message: &BootMessage) -> io::Result<()> {
    brownout_vm::send_to_host(serde_json::to_string(message)?)
}

/// Runs the part of the boot test that `config` selects, then resumes the normal init loop.
///
/// # Errors
/// If this process is not the init process of a guest.
pub fn serve_boot_init(config: &str) -> io::Result<()> {
    let config: BootConfig = serde_json::from_str(config)?;
    if std::process::id() != 1 || !brownout_sys::is_guest() {
        return Err(io::Error::other("this command runs only as a guest's init process"));
    }
    let result = match &config.root {
        Some((filesystem, label)) => switch_root(filesystem, label, config.key),
        None => test_root(config.key),
    };
    match result.map_err(Error::into_step) {
        Ok(()) => {}
        Err(Ok((step, message))) => {
            send(&BootMessage::Failed(format!("the {step} failed: {message}")))?
        }
        Err(Err(error)) => send(&BootMessage::CouldNotRun(error.to_string()))?,
    }
    brownout_vm::resume_init()
}

/// Mounts the volume, makes it the root, and executes its `/sbin/init`. Returns only on failure.
fn switch_root(filesystem: &FsSpec, label: &str, key: u64) -> Result<()> {
    let sandbox = MountSandbox::enter(GUEST_SCRATCH.as_ref(), |_| {})?;
    let mut volume =
        Volume::new(&sandbox, filesystem, vec![ImageDisk::open_in_guest(GUEST_DISK.as_ref(), 0)?])?;
    volume.mount_with(MountRequest { label: Some(label), ..MountRequest::default() })?;
    send(&BootMessage::StepDone)?;
    let next = serde_json::to_string(&BootConfig { root: None, key }).map_err(io::Error::from)?;
    std::env::set_current_dir(&volume.dir).during(FsStep::Move)?;
    for (from, to) in [("/dev", "dev"), ("/proc", "proc"), (".", "/")] {
        mount_move(from, to).during(FsStep::Move)?;
    }
    std::os::unix::fs::chroot(".").during(FsStep::Move)?;
    Err(Command::new("/sbin/init").args([BOOT_INIT_COMMAND, &next]).current_dir("/").exec())
        .during(FsStep::ExecInit)
}

/// Tests the new root from an init process that was executed from it.
fn test_root(key: u64) -> Result<()> {
    let device =
        |path: &str| fs::metadata(path).map(|metadata| metadata.dev()).during(FsStep::Stat);
    if device("/proc/self/exe")? != device("/sbin/init")?
        || fs::read_link("/proc/self/exe")? != Path::new("/sbin/init")
    {
        let message = "the init process is not running from the volume";
        return Err(Error::step(FsStep::ExecInit, message));
    }
    send(&BootMessage::StepDone)?;
    let write = || {
        let file = File::options().read(true).write(true).create_new(true).open(MAPPED_FILE)?;
        file.set_len(MAPPED_BYTES as u64)?;
        let mut mapping = FileMapping::new(file.as_fd(), 0, MAPPED_BYTES, true, true)?;
        for (nth, page) in pattern_bytes(key, 0, MAPPED_BYTES).chunks(4096).enumerate() {
            mapping.store_checked(nth * 4096, page)?;
        }
        mapping.sync()
    };
    write().during(FsStep::MappedWrite)?;
    fs::write("/proc/sys/vm/drop_caches", "3")?;
    verify_mapped_file("/".as_ref(), key).during(FsStep::Read)?;
    send(&BootMessage::StepDone)?;
    mount_remount("/", MountFlags::RDONLY, c"").during(FsStep::Remount)?;
    match File::create("refused").map(drop) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::ROFS) => {
            Ok(send(&BootMessage::StepDone)?)
        }
        other => {
            let message = format!("creating a file on the root returned {other:?}, not EROFS");
            Err(Error::step(FsStep::Refusal, message))
        }
    }
}

/// Verifies the file that the init process wrote to the volume mounted at `root`.
pub(crate) fn verify_mapped_file(root: &Path, key: u64) -> io::Result<()> {
    if fs::read(root.join(MAPPED_FILE))? != pattern_bytes(key, 0, MAPPED_BYTES) {
        return Err(io::Error::other("the mapped file does not contain the data that was written"));
    }
    Ok(())
}
