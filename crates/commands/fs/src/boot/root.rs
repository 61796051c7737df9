//! A guest's first process, as it mounts the volume, moves onto it, and is started again from there.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use brownout_block::{Access, Disk, Dock, Filesystem, Volume};
use brownout_sys::Mapping;
use brownout_vm::{DISK, SCRATCH};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_move, mount_remount};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::During;
use crate::stuff::stuff;

/// The hidden command that the first process becomes.
pub const ROOT: &str = "__root";
const MAPPED: &str = "mapped";
/// Two of the largest blocks that a filesystem has.
const MAPPED_BYTES: usize = 128 << 10;

/// Its argument.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Brief {
    /// None once it is the root.
    pub(super) filesystem: Option<Filesystem>,
    pub(super) label: String,
    pub(super) key: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Milestone {
    Mount,
    Init,
    Mapping,
    ReadOnly,
}

impl Milestone {
    pub(super) const ALL: [Self; 4] = [Self::Mount, Self::Init, Self::Mapping, Self::ReadOnly];

    pub(super) fn id(self) -> &'static str {
        ["boot/mount", "boot/init", "boot/mapping", "boot/read-only"][self as usize]
    }

    pub(super) fn claim(self) -> &'static str {
        match self {
            Self::Mount => "the volume is found by its label, and mounted",
            Self::Init => "the first process runs from it",
            Self::Mapping => {
                "what that writes through a mapping reads back once the caches are dropped"
            }
            Self::ReadOnly => "the root is remounted read-only, and refuses a write",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Progress {
    Reached(Milestone),
    /// The next was missed, with these words.
    Failed(String),
    Unable(String),
}

fn tell(progress: &Progress) -> io::Result<()> {
    brownout_vm::tell(serde_json::to_string(progress)?)
}

/// Plays the part that `brief` gives, and then is the guest's usual first process.
///
/// # Errors
/// If this is no guest's first process.
pub fn play_root(brief: &str) -> io::Result<()> {
    let brief: Brief = serde_json::from_str(brief)?;
    if std::process::id() != 1 || !brownout_sys::is_guest() {
        return Err(io::Error::other("this is only for a guest's first process"));
    }
    let played = match &brief.filesystem {
        Some(filesystem) => move_in(filesystem, &brief),
        None => live_there(brief.key),
    };
    match played.map_err(Error::into_step) {
        Ok(()) => {}
        Err(Ok((step, said))) => tell(&Progress::Failed(format!("the {step} failed: {said}")))?,
        Err(Err(error)) => tell(&Progress::Unable(error.to_string()))?,
    }
    brownout_vm::resume_init()
}

/// Returns only if it fails.
fn move_in(filesystem: &Filesystem, brief: &Brief) -> Result<(), Error> {
    let dock = Dock::enter(SCRATCH.as_ref(), |_| {})?;
    let mut volume = Volume::new(&dock, filesystem, vec![Disk::of_guest(DISK.as_ref(), 0)?])?;
    volume.mount_as(Access { label: Some(&brief.label), ..Access::default() })?;
    tell(&Progress::Reached(Milestone::Mount))?;
    let next = Brief { filesystem: None, label: String::new(), key: brief.key };
    let next = serde_json::to_string(&next).map_err(io::Error::from)?;
    std::env::set_current_dir(&volume.dir).during("move")?;
    for (from, to) in [("/dev", "dev"), ("/proc", "proc"), (".", "/")] {
        mount_move(from, to).during("move")?;
    }
    std::os::unix::fs::chroot(".").during("move")?;
    Err(Command::new("/sbin/init").args([ROOT, &next]).current_dir("/").exec())
        .during("exec of /sbin/init")
}

fn live_there(key: u64) -> Result<(), Error> {
    let device = |path: &str| fs::metadata(path).map(|found| found.dev()).during("stat");
    if device("/proc/self/exe")? != device("/sbin/init")?
        || fs::read_link("/proc/self/exe")? != Path::new("/sbin/init")
    {
        return Err(Error::step("exec of /sbin/init", "the first process is another program"));
    }
    tell(&Progress::Reached(Milestone::Init))?;
    let write = || {
        let file = File::options().read(true).write(true).create_new(true).open(MAPPED)?;
        file.set_len(MAPPED_BYTES as u64)?;
        let mut mapping = Mapping::new(file.as_fd(), 0, MAPPED_BYTES, true, true)?;
        let bytes = stuff(key, 0, MAPPED_BYTES);
        bytes
            .chunks(4096)
            .enumerate()
            .try_for_each(|(nth, page)| mapping.store_gently(nth * 4096, page))?;
        mapping.sync()
    };
    write().during("write through a mapping")?;
    fs::write("/proc/sys/vm/drop_caches", "3")?;
    read_back("/".as_ref(), key).during("read")?;
    tell(&Progress::Reached(Milestone::Mapping))?;
    mount_remount("/", MountFlags::RDONLY, c"").during("remount")?;
    match File::create("refused") {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::ROFS) => {}
        other => {
            return Err(Error::step(
                "refusal",
                format!("making a file gives {:?}, not EROFS", other.map(drop)),
            ));
        }
    }
    Ok(tell(&Progress::Reached(Milestone::ReadOnly))?)
}

/// Requires the volume at `root` to hold what the first process wrote.
pub(crate) fn read_back(root: &Path, key: u64) -> io::Result<()> {
    let is_whole = fs::read(root.join(MAPPED))? == stuff(key, 0, MAPPED_BYTES);
    if is_whole {
        Ok(())
    } else {
        Err(io::Error::other("the mapped file does not hold what was written"))
    }
}
