//! `brownout soak`. Internal to brownout: there is no stable API.
//!
//! The `supervisor` talks to the user and keeps the files. The `engine` alone touches the target,
//! in a process of its own, because a request that never returns can leave a process unable to exit.

mod crumbs;
mod engine;
mod error;
mod fingerprint;
mod ledger;
mod message;
mod options;
mod pattern;
mod quirks;
mod sectors;
mod signature;
mod supervisor;
mod target;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use engine::serve;
pub use error::Error;
pub use options::{Load, Mode, Probes, QuirkSource, Reach, SoakOptions};
pub use sectors::{Sectors, parse_count};
pub use supervisor::soak;
pub use target::{Address, Cache, Dialect, without_secret};

/// The hidden subcommand that must call [`serve`].
pub const ENGINE: &str = "__soak";

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
