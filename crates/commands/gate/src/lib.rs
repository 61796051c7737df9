//! The `brownout gate` and `brownout lint` commands. This crate is internal to brownout and has no
//! stable API.
//!
//! A *gate* is one of a project's own checks, such as a linter or a test suite. Its *control* is a
//! deliberate fault that must make it fail in the same run, or its pass is not believed.
//!
//! - `GateConfig` is the parsed `brownout.toml`, with a `GateSpec` for each gate.
//! - A `GateAttempt` runs one gate once: it finds the tools, runs the command through a
//!   `ShellRunner`, and tries each `ControlSpec`, planting its fault in a scratch copy of the
//!   `RepoTree`.
//! - A `BuiltinGate` checks documents against the tree instead of running a command, and plants its
//!   own faults in memory.
//!
//! The lint is independent of gates. It finds Rust code that treats an I/O error as a fact, such as
//! "the file does not exist".

mod attempt;
mod baseline;
mod builtin;
mod config;
mod control;
mod error;
mod evaluate;
mod hook;
mod lint;
mod matchers;
mod run;
mod script;
mod shell;
mod text;
mod tools;
mod tree;

pub use config::{DEFAULT_CONFIG, GateLane};
pub use error::Error;
pub use lint::{LintOptions, lint};
pub use run::{GateOptions, GateTask, gate};
