//! What the user asks of `bench`.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Exports, Storage};

/// One run.
#[derive(Clone, Debug)]
pub struct BenchOptions {
    /// What to measure.
    pub subject: Subject,
    /// How much of it.
    pub selection: Selection,
    /// How many pairs, in the place of the family's.
    pub pairs: Option<u32>,
    /// How many pairs come first and are not counted, likewise.
    pub warmup: Option<u32>,
    /// Whether to count each arm's work, whatever the family says.
    pub work: bool,
    /// Where each sample's directory is made.
    pub scratch: Option<PathBuf>,
    /// Where fixtures are kept.
    pub cache: Option<PathBuf>,
    /// A cgroup to watch, in the place of our own.
    pub cgroup: Option<PathBuf>,
    /// The cgroup that ours are made in.
    pub cgroup_parent: Option<PathBuf>,
    /// The tables to write.
    pub exports: Exports,
}

/// Where a run's family comes from.
#[derive(Clone, Debug)]
pub enum Subject {
    /// Two commands.
    Quick(Quick),
    /// A file.
    File(PathBuf),
    /// A built-in one, on one or two directories or filesystems, and with a size other than its own.
    Storage(Storage, Vec<String>, Option<u64>),
}

/// The quick form.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "they are the options of those names")]
pub struct Quick {
    pub baseline: String,
    pub candidate: String,
    pub prepare: Option<String>,
    pub timeout: Duration,
}

/// Which of a family's cases run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    /// The user has not said.
    Unsaid,
    /// None: the family is only checked.
    SelfCheck,
    /// These scenarios or cases.
    Cases(Vec<String>),
    /// All.
    All,
}
