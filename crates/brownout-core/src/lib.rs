//! What every brownout command shares. Internal to brownout: there is no stable API.
//!
//! An instrument never prints. It is given a [`Run`] and tells it [`Check`]s, notes and counts.
//! The run applies the user's expectations and passes the resulting events to the terminal, the
//! JSON and JUnit files and the evidence directory.

mod adoption;
mod error;
mod event;
mod evidence;
mod expectations;
mod input;
mod relay;
mod report;
mod reporter;
mod run;
mod seed;
mod stored;
mod verdict;

pub use adoption::{compare, write_expectations};
pub use brownout_model::Seed;
pub use error::Error;
pub use event::{Check, Detail, Start};
pub use evidence::{Evidence, cache_dir, require_version, sha256_of};
pub use input::{Flaw, parse_toml, read_bytes, read_text};
pub use relay::{CASE_MARK, FELLED, Relayed};
pub use reporter::{Outputs, Progress, Sink, command_line, print_usage_error};
pub use run::{Run, RunOptions};
pub use seed::fresh_seed;
pub use stored::{report, verify};
pub use verdict::{Status, Verdict};
