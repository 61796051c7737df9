//! What came of a test.

use std::fmt;

use brownout_model::Tree;
use bytes::Bytes;

use super::IllegalNamespace;
use crate::SimFs;
use crate::sim::Settings;

/// How a test ended. A failure outranks could-not-run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// The controls held, and every state that was checked passed.
    Pass,
    /// The same, and there is something that you should know.
    Warn,
    /// Nothing was shown, as when the check cannot fail. This is never a pass.
    CouldNotRun,
    /// A state failed.
    Fail,
}

/// What came of a [`CrashTest`](crate::CrashTest). It displays as `brownout crash` prints it, in words that may change.
#[derive(Clone)]
pub struct Report {
    pub(super) verdict: Verdict,
    pub(super) seed: u64,
    pub(super) text: String,
    pub(super) findings: Vec<Finding>,
    /// Those with one name add up.
    pub(super) counts: Vec<(String, u64)>,
}

impl Report {
    pub(super) fn count(&self, wanted: &str) -> u64 {
        self.counts.iter().filter(|(name, _)| name == wanted).map(|(_, value)| value).sum()
    }

    /// How it ended.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// The seed. With `BROWNOUT_SEED` set to it, the same code and release of this library give the same findings.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// One for each cause of failures. A test that could not run has none, so look at the [verdict](Self::verdict) too.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// How many distinct states were checked, in all stages.
    pub fn states(&self) -> u64 {
        self.count("states_checked_count")
    }

    /// Whether every state that one crash of the unfaulted workload can leave was checked.
    pub fn is_exhaustive(&self) -> bool {
        self.states() > 0
            && self.count("crash_points_exhausted_count") == self.count("crash_points_count")
    }

    /// How many runs of the workload or the recovery were struck by a fault.
    pub fn faults(&self) -> u64 {
        self.count("faults_fired_count")
    }

    /// How many states were [`Outcome::Committed`](crate::Outcome::Committed).
    pub fn committed(&self) -> u64 {
        self.count("states_committed_count")
    }

    /// How many were [`Outcome::RolledBack`](crate::Outcome::RolledBack).
    pub fn rolled_back(&self) -> u64 {
        self.count("states_rolled_back_count")
    }

    /// How many were answered with a [`Refusal`](crate::Refusal).
    pub fn refused(&self) -> u64 {
        self.count("states_refused_count")
    }
}

#[derive(Clone)]
pub(super) struct Wreck {
    pub(super) tree: Tree,
    pub(super) acks: Bytes,
}

/// One cause of failures, shrunk to the smallest crash that shows it. It displays as its explanation.
#[derive(Clone)]
pub struct Finding {
    pub(super) id: String,
    pub(super) is_warning: bool,
    pub(super) text: String,
    pub(super) operation: Option<u64>,
    pub(super) illegal: Option<IllegalNamespace>,
    pub(super) settings: Settings,
    pub(super) wreck: Option<Wreck>,
}

impl Finding {
    /// Its name, which holds across runs and releases and is the one that `brownout crash` gives.
    ///
    /// | After `crash/` | Meaning |
    /// |---|---|
    /// | `lost-OP/PATH`, `gap-after-OP/PATH`, `torn-OP/PATH` | A missing sync, a step that is not atomic, a torn operation |
    /// | `early-acknowledgement`, `starting-state` | A promise before its work; a starting tree that is rejected |
    /// | `inject/HOW-CALL/PATH` | Harm from a fault in the workload. `HOW` is `failed`, `short`, `corrupt` or `lying` |
    /// | `recovery/...` | Any of those, in a recovery |
    /// | `roles/cache-needed` | A derived cache cannot vanish |
    ///
    /// In `PATH`, `#` stands for numbers.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether it is only a warning, as for threads that a fault leaves running.
    pub fn is_warning(&self) -> bool {
        self.is_warning
    }

    /// The path and the explanation, if a role, a generation or the check found the names to be illegal.
    pub fn illegal_namespace(&self) -> Option<&IllegalNamespace> {
        self.illegal.as_ref()
    }

    /// The first operation that its last crash lost, or else the last before that crash. They count from 1 in each run.
    pub fn operation(&self) -> Option<u64> {
        self.operation
    }

    /// The seed that replays it.
    pub fn seed(&self) -> u64 {
        self.settings.seed
    }

    /// The files as its last crash left them, to look at or to recover under a debugger. A hang has none.
    pub fn state(&self) -> Option<SimFs> {
        self.wreck.as_ref().map(|wreck| SimFs::holding(&wreck.tree, &wreck.acks, self.settings))
    }
}

/// Shows a type as its text, in `Debug` too, so that a failed assertion can be read.
macro_rules! shown_as_text {
    ($($type:ty),+) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(&self.text)
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(&self.text)
            }
        }
    )+};
}

shown_as_text!(Report, Finding);
