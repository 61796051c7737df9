//! `brownout bench`. Internal to brownout: there is no stable API.
//!
//! Every run is of a family: the quick form and the built-in ones write theirs. A campaign runs it, and
//! keeps a header and a row for each command that it ran. All that is then said of it, by the run, by
//! `report` or in a claim, is worked out from those alone.

mod campaign;
mod claims;
mod custody;
mod drawings;
mod error;
mod export;
mod family;
mod figures;
mod fixtures;
mod host;
mod judge;
mod meter;
mod needs;
mod options;
mod protocol;
mod records;
mod redact;
mod stats;
mod storage;
mod tree;
mod units;

pub use campaign::bench;
pub use claims::check_claims;
pub use custody::verify_sources;
pub use error::Error;
pub use export::{Exports, export};
pub use fixtures::prune;
pub use needs::needs;
pub use options::{BenchOptions, Quick, Selection, Subject};
pub use redact::redact_arguments;
pub use storage::{STORAGE, Storage, run_harness};
