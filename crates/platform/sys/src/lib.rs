//! Linux, for brownout. Internal: there is no stable API. All unsafe code lives here.
#![allow(unsafe_code)]

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_endian = "little",
    target_pointer_width = "64"
)))]
compile_error!("brownout runs only on Linux, on x86-64 and aarch64");

pub mod block;
mod bound;
mod ending;
mod files;
mod helper;
mod host;
pub mod interrupt;
mod loops;
mod mapped;
mod mapping;
mod namespace;
pub mod ptrace;
mod ring;
mod terminal;
mod vectors;
mod wait;

pub use bound::spawn_bound;
pub use ending::Ending;
pub use files::{
    Extent, FileHandle, RecordLock, UNASSIGNED_IOCTL, close, extents, extents_from, freeze, thaw,
    truncate, unassigned_ioctl,
};
pub use helper::{LAUNCH, helper_command};
pub use host::{
    GUEST_MARK, find_program, if_present, is_guest, is_root, kernel_release, own_program,
    page_bytes,
};
pub use loops::{Device, LoopId};
pub use mapped::{Spool, map_file};
pub use mapping::Mapping;
pub use namespace::{Bind, Isolation, Namespaces, free_port, hide_mounts};
pub use ring::{Reaped, Ring, RingOp};
pub use terminal::raw_terminal;
pub use vectors::vectorised;
pub use wait::{Usage, reap, reap_orphans};
