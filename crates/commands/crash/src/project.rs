//! `brownout run`: runs the named crash scenarios in a project file.

mod file;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::{Seed, Status, abbreviated_list};
use brownout_report::{Run, nearest_name};

use crate::scenario::scenario_reporter;
use crate::{CrashOptions, Error, Result, crash};

/// How much effort `brownout run` spends on each scenario.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProjectProfile {
    /// A small budget, for testing every change.
    #[default]
    Quick,
    /// A large budget with fault injection, for nightly and release tests.
    Thorough,
}

impl ProjectProfile {
    /// Every profile.
    pub const ALL: [Self; 2] = [Self::Quick, Self::Thorough];

    /// The profile's name on the command line and in the project file.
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
    /// The names of the scenarios to run. If empty, every scenario is run.
    pub names: Vec<String>,
    /// The profile to run the scenarios with.
    pub profile: ProjectProfile,
    /// `--max-states`, which overrides the project file for each scenario.
    pub max_states: Option<u64>,
    /// `--max-time`, which overrides the project file for each scenario.
    pub max_time: Option<Duration>,
    /// `--min-coverage`, which overrides the project file for each scenario.
    pub min_coverage: Option<u8>,
    /// Where to create scratch space.
    pub scratch: Option<PathBuf>,
    /// How many states to check at once.
    pub jobs: NonZeroUsize,
    /// The seed that decides which states are sampled.
    pub seed: Seed,
}

/// Runs the selected scenarios in file order. An error in one scenario does not stop the others.
pub fn run_project(options: &ProjectOptions, run: &Run) -> Result<()> {
    let scenarios = file::read_scenarios(options)?;
    let name_of = |scenario: &CrashOptions| scenario.name.clone().unwrap_or_default();
    let names: Vec<String> = scenarios.iter().map(name_of).collect();
    if let Some(unknown) = options.names.iter().find(|name| !names.contains(name)) {
        let nearest = nearest_name(unknown, names.iter().map(String::as_str));
        let cause = format!(
            "there is no scenario {unknown:?}. Did you mean {nearest:?}? The scenarios are {}",
            abbreviated_list(&names)
        );
        return Err(Error::Project { path: options.file.clone(), cause });
    }
    for (scenario, name) in scenarios.iter().zip(&names) {
        let reporter = scenario_reporter(run, Some(name));
        if !options.names.is_empty() && !options.names.contains(name) {
            reporter.mark_prefix_not_run("");
            continue;
        }
        run.note("scenario", format!("{name}, {}", options.profile.name()));
        match crash(scenario, run) {
            Err(error) if brownout_sys::interrupt::is_requested() => return Err(error),
            Err(error) => reporter.simple_check("error", Status::CouldNotRun, error),
            Ok(()) => {}
        }
    }
    Ok(())
}
