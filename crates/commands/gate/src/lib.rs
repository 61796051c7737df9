//! `brownout gate` and `brownout lint`. Internal to brownout: there is no stable API.
//!
//! A gate passes only if its control has just failed. The lint finds Rust code that takes a failed
//! observation for a fact.

mod attempt;
mod baseline;
mod builtin;
mod config;
mod control;
mod error;
mod gates;
mod hook;
mod judge;
mod lint;
mod matchers;
mod script;
mod shell;
mod tools;
mod tree;

pub use config::{DEFAULT_CONFIG, Lane};
pub use error::Error;
pub use gates::{GateOptions, GateTask, gate};
pub use lint::{LintOptions, lint};

/// `count` and its `noun`, which has a regular plural.
fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
