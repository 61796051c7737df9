//! Child processes and scratch space. Internal to brownout: there is no stable API.
//!
//! Some work has to be done in a process of its own, between `fork` and `exec` or in a new
//! namespace. The binary runs itself for that, so its `main` starts with [`run_if_helper`].

mod delegate;
mod helper;
mod keeper;
mod output;
mod scratch;

pub use delegate::Delegate;
pub use helper::run_if_helper;
pub use keeper::{Job, Keeper, KeeperError, Outcome, parent_of};
pub use output::Output;
pub use scratch::{Scratch, open_own_dir, remove_tree, remove_tree_while};
