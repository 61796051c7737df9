//! What the user asked for, whichever way they asked.

use std::time::Duration;

use brownout_model::{FaultKind, Reading, Rules};

use crate::Rejection;

/// The most crashes in a row.
pub const MOST_DEPTH: u32 = 8;
/// How long the set-up and the workload may each take, unless the user says.
pub const DEFAULT_WORKLOAD_LIMIT: Duration = Duration::from_secs(300);

/// How states are made and judged.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// Which states a crash may leave.
    pub rules: Rules,
    /// What the files are.
    pub roles: &'a Roles,
    /// What the first run of the workload looked at.
    pub reading: Reading,
    /// Whether there is a check. If not, the built-in rule stands in.
    pub has_check: bool,
    /// Whether anything runs before the check.
    pub recovers: bool,
    /// Whether the check can also run with that left out.
    pub check_runs_alone: bool,
    /// Whether the check cannot run at all unless that has succeeded.
    pub check_needs_recovery: bool,
    /// Globs for the types of refusal that are acceptable.
    pub refusals: &'a [String],
    /// Whether the user has said that durability is not being tested.
    pub integrity_only: bool,
    /// Whether the acknowledgements of several commits arrived together, after the last change.
    pub acks_are_buffered: bool,
    /// Whether the workload left files outside the data directory, other than a runtime's caches.
    pub writes_outside: bool,
    /// Whether it does that, or makes or removes any name there.
    pub changes_outside: bool,
    /// How long a recovery or a check may take. With none it is worked out from the uncrashed state.
    pub timeout: Option<Duration>,
    /// How to tell the user what to change.
    pub wording: &'a dyn Wording,
}

/// The advice that differs between a command line and a library.
pub trait Wording: Sync {
    /// How the user spells the setting `name`, which is like `max-states`.
    fn setting(&self, name: &str) -> String;

    /// What to do about a step that fails when there has been no crash.
    fn for_uncrashed(&self, rejection: &Rejection) -> String;

    /// What to do about a check that cannot fail.
    fn for_blind(&self) -> &'static str;

    /// The message for a check that reads the acknowledgements of a workload that makes none.
    fn for_missing_acks(&self) -> &'static str;

    /// What to do about a step that changes its mind.
    fn for_flaky(&self) -> &'static str;

    /// What to do about a workload that changes nothing when it runs again.
    fn for_spent(&self) -> &'static str;
}

/// What a file is to its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The data itself. It may not vanish.
    SourceOfTruth,
    /// State that nothing else can rebuild. It may not vanish or become a default.
    MutableAuthority,
    /// A key. It may only ever be one that the workload left.
    SecretAuthority,
    /// It may vanish, and must be rebuilt.
    DerivedCache,
    /// It is never judged.
    Diagnostic,
}

impl Role {
    /// Every role.
    pub const ALL: [Self; 5] = [
        Self::SourceOfTruth,
        Self::MutableAuthority,
        Self::SecretAuthority,
        Self::DerivedCache,
        Self::Diagnostic,
    ];

    /// The name that users give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::SourceOfTruth => "source-of-truth",
            Self::MutableAuthority => "mutable-authority",
            Self::SecretAuthority => "secret-authority",
            Self::DerivedCache => "derived-cache",
            Self::Diagnostic => "diagnostic",
        }
    }
}

/// What the user has said of their files, in globs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// Each role and a glob for it.
    pub roles: Vec<(Role, String)>,
    /// Groups of files that change together.
    pub generations: Vec<Vec<String>>,
}

impl Roles {
    pub(crate) fn globs(&self) -> impl Iterator<Item = &String> {
        self.roles.iter().map(|(_, glob)| glob).chain(self.generations.iter().flatten())
    }
}

/// What is tried, and how much of it.
#[derive(Clone, Debug, Default)]
pub struct Exploring {
    /// The user's limit on distinct states, over all stages.
    pub max_states: Option<u64>,
    /// The user's limit on the time after the first recording.
    pub max_time: Option<Duration>,
    /// The states for all stages if the user sets no limit. It stretches to reach the floor.
    pub default_states: Option<u64>,
    /// The percentage of the coverage floor that a pass needs. None is as 100.
    pub min_coverage: Option<u8>,
    /// A glob for the printed line at which crashes begin.
    pub phase_start: Option<String>,
    /// One for the line at which they end.
    pub phase_end: Option<String>,
    /// Globs for the only paths at which they are tried.
    pub paths: Vec<String>,
    /// The faults to inject.
    pub inject: Vec<FaultKind>,
    /// The lying syncs among them that the user did not name. A correct program may rely on a sync
    /// that succeeded, so what follows one of these is a warning and not a failure.
    pub tolerated_lies: Vec<FaultKind>,
    /// How many crashes in a row. None is as 1.
    pub depth: Option<u32>,
}
