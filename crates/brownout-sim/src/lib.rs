#![cfg_attr(feature = "sim", doc = include_str!("../README.md"))]
#![cfg_attr(
    not(feature = "sim"),
    doc = "The [`Fs`] trait and its [`RealFs`] backend. The `sim` feature adds the simulated filesystem and the manual."
)]

mod call;
pub mod conformance;
#[cfg(feature = "sim")]
mod crash_test;
mod fs;
mod real;
#[cfg(feature = "sim")]
mod sim;
pub mod work;

pub use call::Call;
#[cfg(feature = "sim")]
pub use crash_test::{
    CrashTest, Finding, IllegalNamespace, Outcome, Refusal, Report, Role, StepResult, Verdict,
};
pub use fs::{AnyFs, Contract, DirEntry, File, FileType, Fs, Metadata, OpenOptions, Staged};
pub use real::RealFs;
#[cfg(feature = "sim")]
pub use sim::{Crash, Fault, FaultKind, Injection, Model, SimFile, SimFs};
