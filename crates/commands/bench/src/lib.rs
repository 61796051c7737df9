//! The `brownout bench` command, which compares a baseline with a candidate. This crate is internal
//! to brownout and has no stable API.
//!
//! - A `BenchFamily` is a TOML file that fixes what is measured and what must hold. The quick form
//!   (`--baseline` and `--candidate`) and the built-in storage benchmarks generate a family too.
//! - A `BenchCase` is one scenario of a family at one size.
//! - An *arm* is the baseline or the candidate. A *sample* is one run of one arm, and a *pair* is
//!   one sample of each arm.
//! - The `SampleRunner` takes the samples, and logs a `SampleRow` for every step that it runs.
//! - A `BenchCampaign` is one run of a family: the family, a `CampaignHeader` and all the rows.
//!
//! Checks, tables, charts and claims are computed from the `BenchCampaign` alone, so they work
//! alike on a live run and on stored evidence.

mod campaign;
mod charts;
mod claims;
mod comparison;
mod custody;
mod error;
mod evaluate;
mod export;
mod family;
mod fixtures;
mod host;
mod metrics;
mod needs;
mod options;
mod protocol;
mod records;
mod stats;
mod storage;
mod tree;

pub use campaign::bench;
pub use claims::check_claims;
pub use custody::verify_sources;
pub use error::Error;
pub use export::{ExportOptions, export};
pub use fixtures::prune;
pub use needs::guest_needs;
pub use options::{AdHocComparisonOptions, BenchOptions, BenchSubject, CaseSelection};
pub use storage::{BuiltInFamily, HARNESS_SUBCOMMAND, run_harness};
