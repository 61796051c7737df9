//! `brownout run`: the named scenarios of a project file.

mod file;
mod settings;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::{Seed, Status};
use brownout_explore::some_of;
use brownout_report::Run;

use self::file::Project;
use crate::voice::{Voice, prefix};
use crate::{CrashOptions, Error, crash};

/// How hard scenarios are tried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profile {
    /// For every change.
    #[default]
    Quick,
    /// For a night, or a release.
    Thorough,
}

impl Profile {
    /// Every profile.
    pub const ALL: [Self; 2] = [Self::Quick, Self::Thorough];

    /// The name that users give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Thorough => "thorough",
        }
    }
}

/// The options of `brownout run`.
#[derive(Clone, Debug)]
pub struct ProjectOptions {
    /// The project file.
    pub file: PathBuf,
    /// The scenarios to run. With none, all are.
    pub names: Vec<String>,
    /// How hard.
    pub profile: Profile,
    /// The most states for each scenario, whatever the file says.
    pub max_states: Option<u64>,
    /// The most time, likewise.
    pub max_time: Option<Duration>,
    /// The percentage of the coverage floor that a pass needs, likewise.
    pub min_coverage: Option<u8>,
    /// Where to make scratch space.
    pub scratch: Option<PathBuf>,
    /// How many states to check at once.
    pub jobs: NonZeroUsize,
    /// What chooses among them.
    pub seed: Seed,
}

/// Runs the chosen scenarios in the order of the file. One that cannot run does not stop the others.
pub fn run_project(options: &ProjectOptions, run: &Run) -> Result<(), Error> {
    let Project { scenarios } = Project::read(options)?;
    let name_of = |scenario: &CrashOptions| scenario.name.clone().unwrap_or_default();
    let names: Vec<String> = scenarios.iter().map(name_of).collect();
    if let Some(unknown) = options.names.iter().find(|name| !names.contains(name)) {
        let nearest = file::nearest(unknown, names.iter().map(String::as_str));
        let cause = format!(
            "it has no scenario {unknown:?}. The nearest is {nearest:?}, of {}",
            some_of(&names)
        );
        return Err(Error::Project { path: options.file.clone(), cause });
    }
    for (scenario, name) in scenarios.iter().zip(&names) {
        let prefix = prefix(Some(name));
        if !options.names.is_empty() && !options.names.contains(name) {
            run.leave_out(&format!("{prefix}/"));
            continue;
        }
        run.note("scenario", format!("{name}, {}", options.profile.name()));
        match crash(scenario, run) {
            Err(error) if brownout_sys::interrupt::requested() => return Err(error),
            Err(error) => Voice { run, prefix: &prefix }.say("error", Status::CouldNotRun, error),
            Ok(()) => {}
        }
    }
    Ok(())
}
