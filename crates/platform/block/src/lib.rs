//! Real filesystems on loop devices: making, mounting, recording and crashing them.
//!
//! - An [`FsDescription`] says how to make, mount and check one filesystem type. An [`FsSpec`] adds
//!   the user's options to a description.
//! - A [`Volume`] is such a filesystem on one or more [`ImageDisk`]s. It is mounted inside a
//!   [`MountSandbox`], which is a private mount namespace.
//! - A [`CommandMount`] runs a mount command and supervises its daemon, for volumes and for
//!   `posix --mount`.
//! - A [`BlockRecorder`] logs a disk's writes and flushes as a [`WriteLog`]. A [`RecordingVolume`]
//!   is a volume on a recorded disk.
//! - A [`BlockTrace`] is a write log with its starting image. Each [`BlockCrash`] of a trace yields
//!   one image that a power loss could leave. A [`CrashImagePool`] mounts such images in parallel.
//! - [`kernel`] watches the kernel's log for bug reports.
//!
//! This crate is internal to brownout, and has no stable API.

mod checker;
mod command_mount;
mod crash_images;
mod crashes;
mod damage;
mod description;
mod disk;
mod doctor;
mod drained_file;
mod error;
pub mod kernel;
mod log;
mod recorder;
mod recording_volume;
mod sandbox;
mod spec;
mod step;
mod volume;

pub use command_mount::{CommandMount, DaemonLog, MountFailure, MountReadyCondition};
pub use crash_images::CrashImagePool;
pub use crashes::{BlockCrash, BlockTrace};
pub use damage::FsckControlDamage;
pub use description::{
    AfterWriteError, FsCapability, FsDescription, SubvolumeCommands, SuperblockLocation,
    VOLUME_LABEL,
};
pub use disk::{ImageDisk, copy_image, memory_file, read_image, replace_image, write_image};
pub use doctor::doctor;
pub use error::Error;
pub use kernel::KernelLogWatch;
pub use log::{WriteLog, WriteLogEntry};
pub use recorder::{BlockRecorder, RECORDER_COMMAND, serve_recorder};
pub use recording_volume::{DEFAULT_LATENCY, RecordingVolume};
pub use sandbox::{MountSandbox, create_scratch, shared_path};
pub use spec::{DiskFaults, FsSpec};
pub use step::FsStep;
pub use volume::{MountRequest, Volume};
