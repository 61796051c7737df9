//! A described filesystem on an image. Internal to brownout: there is no stable API.
//!
//! A [`Description`] says how a filesystem is made, mounted and checked. A [`Volume`] does that on
//! [`Disk`]s, which are loop devices, inside a [`Dock`]'s private mount namespace. A [`Recorder`] is
//! beneath a disk whose writes are kept, as a [`WriteLog`]. Each [`Cut`] of a log gives an image
//! that a power loss could leave. A [`Studio`] puts those together.

mod checker;
mod cuts;
mod damage;
mod description;
mod disk;
mod dock;
mod doctor;
mod error;
pub mod kernel;
mod log;
mod recorder;
mod studio;
mod volume;

pub use cuts::{Cut, Tape};
pub use description::{
    AfterWriteError, Capability, Description, Filesystem, Hardware, Header, LABEL, Subvolumes,
};
pub use disk::{Disk, copy_image, memory_file, read_image, replace_image, write_image};
pub use dock::{Dock, scratch, shared_path};
pub use doctor::doctor;
pub use error::Error;
pub use kernel::KernelLog;
pub use log::{Entry, WriteLog};
pub use recorder::{RECORDER, Recorder, serve_recorder};
pub use studio::{Studio, USUAL_LATENCY};
pub use volume::{Access, Volume};
