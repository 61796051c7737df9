//! The binary, tested as a user runs it: on real programs and real files.
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stderr, reason = "helpers of tests")]

mod adoption;
mod bad_input;
mod bench;
mod checking;
mod cluster;
mod compound;
mod coverage;
mod differential;
mod evidence;
mod faults;
mod findings;
mod fs;
mod gate;
mod guest;
mod guides;
mod hardening;
mod heuristic;
mod html;
mod inputs;
mod large;
mod lint;
mod manual;
mod outcomes;
mod pjdfstest;
mod posix;
mod project;
mod promises;
mod recorder;
mod reports;
mod safety;
mod servers;
mod shards;
mod soak;
mod support;
