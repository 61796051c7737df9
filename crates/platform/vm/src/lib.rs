//! Runs brownout inside a disposable QEMU guest, so that a test can crash the kernel safely.
//!
//! - A [`PreparedGuest`] is a kernel and an initramfs, built once per run from the user's
//!   [`GuestOptions`] and the test's [`GuestNeeds`].
//! - Each boot of it is a [`Vm`]. The VM's init process is brownout, which takes requests from the
//!   host over virtio-serial.
//! - The host reads the serial console separately, so it gets [`KernelReport`]s even from a dying
//!   kernel.
//! - A [`GuestDisk`] is a disk that the host serves from memory. It survives the VM.
//! - A [`GuestCommand`] runs a whole brownout command in a guest.
//!
//! This crate is internal to brownout, and has no stable API.

mod console;
mod detector;
mod disk;
mod doctor;
mod error;
mod guest;
mod guest_command;
mod host_or_guest;
mod init;
mod initramfs;
mod kernel;
mod machine;
mod modules;
mod options;
mod protocol;
mod tool;
mod transfer;

pub use brownout_block::kernel::{BugKind, KernelReport};
pub use detector::BugDetector;
pub use disk::{GUEST_DISK, GuestDisk, PowerCutTrigger};
pub use doctor::doctor;
pub use error::Error;
pub use guest::PreparedGuest;
pub use guest_command::{GuestCommand, execute};
pub use host_or_guest::HostOrGuest;
pub use init::{INIT_COMMAND, init, resume_init, send_to_host};
pub use initramfs::{GUEST_SCRATCH, install_self};
pub use machine::Vm;
pub use options::{Accel, GuestNeeds, GuestOptions};
