//! `brownout soak`: a destructive stress test of a file, a block device, an NBD export or an iSCSI
//! unit. Internal to brownout: there is no stable API.
//!
//! A run has two processes:
//!
//! - The *supervisor* ([`soak`]) takes the user's [`SoakOptions`], reports results, and writes the
//!   ledger, the breadcrumbs and the fingerprint. It sends no I/O to the target.
//! - The *engine* ([`serve`]) sends all the I/O. It is a separate process because a request that is
//!   stuck in a driver can leave a process unable to exit, and that must not delay the verdict.
//!
//! The engine opens a `BlockTarget`, which gives each I/O thread a `TargetLink` for sending an
//! `IoRequest` and receiving an `IoReply`. Every sector that it writes holds a `SectorPattern` that
//! says where and when the sector was written, so a wrong read can be diagnosed from its contents.

mod breadcrumbs;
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

pub use engine::serve;
pub use error::Error;
pub use options::{
    EdgeCaseTestOptions, LoadOptions, QuirkSource, SoakMode, SoakOptions, TargetOptions,
};
pub use sectors::{LbaRange, parse_count};
pub use supervisor::soak;
pub use target::{CacheMode, IoDialect, TargetAddress, without_secret};

/// The name of the hidden subcommand that runs the engine, by calling [`serve`].
pub const ENGINE_COMMAND: &str = "__soak";
