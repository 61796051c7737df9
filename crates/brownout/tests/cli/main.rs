//! End-to-end tests, which run the `brownout` binary on real programs and real files.
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stderr, reason = "test helpers")]

mod adoption;
mod bad_input;
mod bench;
mod built_in_rule;
mod checking;
mod cluster;
mod compatibility;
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
mod html;
mod inputs;
mod large;
mod lint;
mod manual;
mod outcomes;
mod pjdfstest;
mod posix;
mod project;
mod recorder;
mod reports;
mod safety;
mod servers;
mod shards;
mod snapshot;
mod soak;
mod support;
