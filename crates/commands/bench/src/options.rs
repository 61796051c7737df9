//! The options of `brownout bench`.

use std::path::PathBuf;
use std::time::Duration;

use crate::{BuiltInFamily, ExportOptions};

/// The options of one benchmark run.
#[derive(Clone, Debug)]
pub struct BenchOptions {
    /// What to measure.
    pub subject: BenchSubject,
    /// Which of the family's cases to run.
    pub selection: CaseSelection,
    /// Overrides the family's number of measured pairs.
    pub pairs: Option<u32>,
    /// Overrides the family's number of warm-up pairs, which run first and are not counted.
    pub warmup: Option<u32>,
    /// Whether to count each arm's opens, bytes and syncs, even if the family does not ask for it.
    pub work: bool,
    /// The directory in which the scratch space for samples is created.
    pub scratch: Option<PathBuf>,
    /// The directory of the fixture cache.
    pub cache_dir: Option<PathBuf>,
    /// An existing cgroup to observe, instead of creating one for each sample.
    pub cgroup: Option<PathBuf>,
    /// The cgroup inside which each sample's cgroup is created.
    pub cgroup_parent: Option<PathBuf>,
    /// The Markdown and CSV files to write.
    pub exports: ExportOptions,
}

impl BenchOptions {
    /// The options that override the family's plan, and so make the run exploratory.
    pub(crate) fn overrides(&self) -> Vec<&'static str> {
        let all = [
            ("--case", matches!(self.selection, CaseSelection::Cases(_))),
            ("--pairs", self.pairs.is_some()),
            ("--warmup", self.warmup.is_some()),
            ("--size", matches!(self.subject, BenchSubject::BuiltIn(_, _, Some(_)))),
        ];
        all.into_iter().filter(|(_, is_given)| *is_given).map(|(option, _)| option).collect()
    }
}

/// What a benchmark run measures, which determines where its family comes from.
#[derive(Clone, Debug)]
pub enum BenchSubject {
    /// Two commands given on the command line.
    Quick(AdHocComparisonOptions),
    /// A family file.
    File(PathBuf),
    /// A built-in family, one or two directories or filesystems to run it on, and an optional size.
    BuiltIn(BuiltInFamily, Vec<String>, Option<u64>),
}

/// The options of the quick form, which compares two commands without a family file.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each field is the command-line option of that name")]
pub struct AdHocComparisonOptions {
    pub baseline: String,
    pub candidate: String,
    pub prepare: Option<String>,
    pub timeout: Duration,
}

/// Which of a family's cases to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CaseSelection {
    /// The user gave no selection. That is an error for a family file, and otherwise means all
    /// cases.
    Unspecified,
    /// Validate the family, and run no case.
    SelfCheck,
    /// Run the cases or scenarios with these ids.
    Cases(Vec<String>),
    /// Run every case.
    All,
}
