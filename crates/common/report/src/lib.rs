//! What every brownout command shares. Internal to brownout: there is no stable API.
//!
//! An instrument never prints. It is given a [`Run`] and tells it [`Check`]s, notes and counts.
//! The run applies the user's expectations and passes the resulting events to the terminal, the
//! report files and the evidence directory.

mod adoption;
mod error;
mod event;
mod evidence;
mod expectations;
mod input;
mod merge;
mod relay;
mod report;
mod reporter;
mod results;
mod run;
mod seed;
mod shard;
mod stems;
mod stored;
mod units;

pub use adoption::{compare, write_expectations};
pub use error::Error;
pub use event::Start;
pub use evidence::{Evidence, cache_dir, require_version, sha256_of};
pub use input::{Flaw, parse_toml, read_bytes, read_text, with_line_feeds};
pub use merge::{Derived, Shards, merge, require_whole_shard};
pub use relay::{CASE_MARK, FELLED, Relayed};
pub use reporter::{Outputs, Progress, Sink, command_line, print_usage_error};
pub use results::{RESULTS, resumed_seed};
pub use run::{Run, RunOptions};
pub use seed::fresh_seed;
pub use shard::Shard;
pub use stems::Stems;
pub use stored::{report, verify};
pub use units::{one_of, parse_duration, parse_size, parse_time};
