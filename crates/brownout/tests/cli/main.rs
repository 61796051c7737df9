//! The binary, tested as a user runs it: on real programs and real files.
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stderr, reason = "helpers of tests")]

mod bad_input;
mod checking;
mod evidence;
mod findings;
mod heuristic;
mod recorder;
mod reports;
mod safety;
mod support;
