//! Reporting, shared by every command. Internal to brownout: there is no stable API.
//!
//! A command never prints. It receives a [`Run`], and reports checks, notes and counts to it. The
//! run applies the user's `--expect` file, and sends the resulting events to the terminal, the
//! report files ([`ReportPaths`]) and the evidence directory. [`Evidence`] reads that directory
//! back, so every report can be rebuilt from it.
//!
//! A child process can do the work of a run and forward its events: see [`ChildRun`].
//!
//! A long job can be split into [`Shard`]s. Each shard saves the result of every unit of work that
//! it owns, and `brownout merge` opens all the shards as a [`ShardSet`] to combine them. `--resume`
//! uses the same saved results to skip finished work.

mod adoption;
mod config;
mod error;
mod event;
mod event_log;
mod evidence;
mod expectations;
mod glob_index;
mod input;
mod merge;
mod next_command;
mod pattern;
mod redact;
mod reporter;
mod results;
mod run;
mod sarif;
mod seed;
mod stored_run;
mod units;

pub use adoption::{compare, write_expectations};
pub use brownout_base::Shard;
pub use config::{ConfigError, OneOrMany, nearest_name, parse_toml};
pub use error::Error;
pub use event::RunHeader;
pub use evidence::{Evidence, cache_dir, require_version, sha256_of, sha256_of_chunks};
pub use glob_index::{GlobIndex, name_glob};
pub use input::{convert_bare_crs, read_bytes, read_text};
pub use merge::{RecomputedOnMerge, ShardSet, merge, require_complete_shard};
pub use next_command::{NextCommand, shell_word, shell_words};
pub use pattern::{LazyRegex, compile_regex, line_regex};
pub use redact::{SecretRedactor, redact_arguments};
pub use reporter::{ReportPaths, SecondaryReportOutput, command_line, print_usage_error};
pub use results::{JobResults, RESULTS_FILE, resumed_seed};
pub use run::child::{ChildRun, PARENT_VARIABLE, RunMessage, connect_to_parent, inherited_seed};
pub use run::{ERROR_CHECK_ID, Run, RunOptions};
pub use sarif::{SarifLog, SarifRegion, SarifResult};
pub use seed::random_seed;
pub use stored_run::{report, verify};
pub use units::{
    ByteSize, PositiveDuration, parse_choice, parse_nonzero_time, parse_size, parse_time,
};
