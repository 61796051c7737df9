//! A disposable QEMU machine that runs brownout inside. Internal to brownout: there is no stable API.
//!
//! A [`Guest`] is a kernel and an initramfs, made once for a run. Each boot of it is a [`Machine`],
//! whose first process is brownout, and whose disk is a [`Drive`] that the host serves. What its
//! kernel complains of comes back as [`Report`]s. An [`Errand`] runs a whole command there.

mod console;
mod detector;
mod doctor;
mod drive;
mod errand;
mod error;
mod guest;
mod init;
mod initramfs;
mod kernel;
mod machine;
mod modules;
mod options;
mod parcel;
mod protocol;
mod tool;

pub use brownout_block::kernel::Report;
pub use detector::Detector;
pub use doctor::doctor;
pub use drive::{DISK, Drive, Trigger};
pub use errand::{Errand, execute, relayed_seed};
pub use error::Error;
pub use guest::Guest;
pub use init::{INIT, init, resume_init, tell};
pub use initramfs::{SCRATCH, install_self};
pub use machine::{Heard, Machine};
pub use options::{Accel, GuestOptions, Needs};
