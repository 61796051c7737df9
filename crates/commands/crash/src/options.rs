//! What the user asked for.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::Seed;
use brownout_explore::{Exploring, Role, Roles};
use brownout_model::{FaultKind, Model};
use brownout_report::one_of;

/// The glob that allows every type of refusal.
pub const ANY_REFUSAL: &str = "*";

/// Where the trace comes from.
#[derive(Clone, Debug)]
pub enum Subject {
    /// A program to record, with its arguments.
    Workload(Vec<OsString>),
    /// A shell command to record.
    Script(OsString),
    /// The evidence of an earlier run. What that run was told stands unless this one says otherwise.
    Trace(PathBuf),
}

/// How a state is judged.
#[derive(Clone, Debug, Default)]
pub struct CheckOptions {
    /// A shell command that recovers from a crash.
    pub recover: Option<OsString>,
    /// Shell commands that run a server, and that succeed once it is ready.
    pub server: Option<(OsString, OsString)>,
    /// A shell command that accepts or rejects the result.
    pub check: Option<OsString>,
    /// Globs for the types of refusal that are acceptable.
    pub refusals: Vec<String>,
    /// How long each may take. With none it is worked out from the uncrashed state.
    pub timeout: Option<Duration>,
    /// Where to make scratch space, if not with the temporary files.
    pub scratch: Option<PathBuf>,
}

/// The filesystem of `--on`.
#[derive(Clone, Debug)]
pub struct RealOptions {
    /// A built-in name, or a description's file.
    pub filesystem: String,
    /// Beside the description's.
    pub mount_options: String,
    /// Of its volume, if not the usual.
    pub size: Option<u64>,
}

/// The options of `brownout crash`.
#[derive(Clone, Debug)]
pub struct CrashOptions {
    /// Its name in a project file.
    pub name: Option<String>,
    /// Where programs such as `./app` are looked for, if not where the user is.
    pub home: Option<PathBuf>,
    /// Variables to add to every command's environment.
    pub env: Vec<(OsString, OsString)>,
    /// What to crash.
    pub subject: Subject,
    /// A directory to start from a copy of.
    pub from: Option<PathBuf>,
    /// A shell command that prepares the data directory.
    pub setup: Option<OsString>,
    /// How long the set-up and the workload may each take, if not the default.
    pub workload_timeout: Option<Duration>,
    /// How a state is judged.
    pub checking: CheckOptions,
    /// What the files are.
    pub roles: Roles,
    /// The persistence model, if not the default.
    pub model: Option<Model>,
    /// The real filesystem whose crash images are checked, in the place of a model's states.
    pub on: Option<RealOptions>,
    /// Whether appended sectors that never arrived hold garbage.
    pub stale_garbage: bool,
    /// What is tried.
    pub exploring: Exploring,
    /// How many states to check at once.
    pub jobs: NonZeroUsize,
    /// What chooses among them.
    pub seed: Seed,
}

/// The options of `brownout replay`.
#[derive(Clone, Debug)]
pub struct ReplayOptions {
    /// The finding's number. With none, every finding is replayed.
    pub finding: Option<u32>,
    /// A new directory in which to leave the crashed tree.
    pub keep: Option<PathBuf>,
    /// What to use in place of the run's own recovery and check.
    pub checking: CheckOptions,
}

impl ReplayOptions {
    /// Whether the user has said what to do with the state.
    pub fn has_own_steps(&self) -> bool {
        let CheckOptions { recover, server, check, .. } = &self.checking;
        self.keep.is_some() || recover.is_some() || server.is_some() || check.is_some()
    }
}

/// Whether `name` can be part of an id, and the name of a directory.
pub(crate) fn is_scenario_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// One word of `--inject`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultChoice {
    /// Every kind of fault.
    All,
    /// One kind, by its name.
    Named(FaultKind),
}

impl FaultChoice {
    /// The choice that `text` makes.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        let kind = one_of(&FaultKind::ALL, FaultKind::name, text);
        kind.map(Self::Named).map_err(|choices| choices + ", all")
    }

    /// Has `exploring` inject `choices`. What follows a lying sync fails only if that kind is named.
    pub fn apply(choices: &[Self], exploring: &mut Exploring) {
        let is_named = |kind: &FaultKind| choices.contains(&Self::Named(*kind));
        let kinds = FaultKind::ALL.into_iter();
        exploring.inject =
            kinds.filter(|kind| is_named(kind) || choices.contains(&Self::All)).collect();
        let lies = exploring.inject.iter().copied().filter(|kind| kind.lies());
        exploring.tolerated_lies = lies.filter(|kind| !is_named(kind)).collect();
    }
}

/// A role and its glob, as in `derived-cache=*.idx`.
pub fn parse_role(text: &str) -> Result<(Role, String), String> {
    let (role, glob) =
        text.split_once('=').ok_or("write ROLE=GLOB, as in 'derived-cache=*.idx'")?;
    Ok((one_of(&Role::ALL, Role::name, role)?, glob.to_owned()))
}
