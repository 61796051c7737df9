//! Linux, for brownout. Internal: there is no stable API. All unsafe code lives here.
//!
//! Some work has to be done in a process of its own, between `fork` and `exec` or in a new
//! namespace. The binary runs itself for that, so its `main` starts with [`run_if_helper`].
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
mod delegate;
mod ending;
mod files;
mod helper;
mod host;
pub mod interrupt;
mod keeper;
mod loops;
mod mapped;
mod mapping;
mod namespace;
mod output;
pub mod ptrace;
mod ring;
mod scratch;
mod terminal;
mod vectors;

pub use bound::spawn_bound;
pub use delegate::Delegate;
pub use ending::Ending;
pub use files::{
    Extent, FileHandle, RecordLock, UNASSIGNED_IOCTL, close, extents, extents_from, freeze, thaw,
    truncate, unassigned_ioctl,
};
pub use helper::{helper_command, run_if_helper};
pub use host::{
    GUEST_MARK, find_program, if_present, is_guest, is_root, kernel_release, own_program,
    page_bytes,
};
pub use keeper::{Job, Keeper, KeeperError, Outcome, Usage, parent_of};
pub use loops::{Device, LoopId};
pub use mapped::{Spool, map_file};
pub use mapping::Mapping;
pub use namespace::{Bind, Isolation, Namespaces, free_port, hide_mounts};
pub use output::Output;
pub use ring::{Reaped, Ring, RingOp};
pub use scratch::{Scratch, open_own_dir, remove_tree, remove_tree_while};
pub use terminal::raw_terminal;
pub use vectors::vectorised;
