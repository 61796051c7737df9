//! `--shard`, `--resume` and `merge`. The unit of work is a state, and its result is the check's ruling.

mod results;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_explore::{Class, REFUSED_LATE, Survey, all_pass, outcomes};
use brownout_model::MAX_HANGS;
use brownout_report::{Derived, Run, Shards, one_of};
use serde::{Deserialize, Serialize};

pub(crate) use self::results::Results;
use crate::voice::{Voice, prefix};
use crate::{CheckOptions, CrashOptions, Error, Exploring, FaultKind, Roles, Subject, stored};

const STATES: &str = "crash/states";

/// All that decides the states and their rulings.
#[derive(Serialize, Deserialize)]
struct Terms {
    /// The hash of that of `--trace`.
    recording: Option<String>,
    workload: Vec<String>,
    setup: Option<String>,
    from: Option<String>,
    recovery: Option<String>,
    server: Option<(String, String)>,
    check: Option<String>,
    allow_refusals: bool,
    #[serde(default)]
    refusal_types: Vec<String>,
    timeout: Option<Duration>,
    workload_timeout: Option<Duration>,
    roles: Vec<String>,
    generations: Vec<Vec<String>>,
    model: Option<String>,
    stale_garbage: bool,
    max_states: Option<u64>,
    min_coverage: Option<u8>,
    phase_start: Option<String>,
    phase_end: Option<String>,
    only_path: Vec<String>,
    inject: Vec<String>,
    #[serde(default)]
    tolerated_lies: Vec<String>,
    depth: Option<u32>,
}

impl Terms {
    fn of(options: &CrashOptions) -> Result<Self, Error> {
        let CrashOptions { checking, exploring, roles, .. } = options;
        let text = |word: &std::ffi::OsString| word.to_string_lossy().into_owned();
        let names = |kinds: &[FaultKind]| kinds.iter().map(|kind| kind.name().to_owned()).collect();
        let (recording, workload) = match &options.subject {
            Subject::Trace(dir) => (Some(stored::digest(dir)?), Vec::new()),
            Subject::Workload(words) => (None, words.iter().map(text).collect()),
            Subject::Script(script) => (None, vec![text(script)]),
        };
        Ok(Self {
            recording,
            workload,
            setup: options.setup.as_ref().map(text),
            from: options.from.as_ref().map(|dir| dir.to_string_lossy().into_owned()),
            recovery: checking.recover.as_ref().map(text),
            server: checking.server.as_ref().map(|(serve, ready)| (text(serve), text(ready))),
            check: checking.check.as_ref().map(text),
            allow_refusals: !checking.refusals.is_empty(),
            refusal_types: checking.refusals.clone(),
            timeout: checking.timeout,
            workload_timeout: options.workload_timeout,
            roles: roles
                .roles
                .iter()
                .map(|(role, glob)| format!("{}={glob}", role.name()))
                .collect(),
            generations: roles.generations.clone(),
            model: options.model.map(|model| model.name().to_owned()),
            stale_garbage: options.stale_garbage,
            max_states: exploring.max_states,
            min_coverage: exploring.min_coverage,
            phase_start: exploring.phase_start.clone(),
            phase_end: exploring.phase_end.clone(),
            only_path: exploring.paths.clone(),
            inject: names(&exploring.inject),
            tolerated_lies: names(&exploring.tolerated_lies),
            depth: exploring.depth,
        })
    }
}

/// Begins the results of the run that `options` ask for, with those of any that it resumes.
pub(crate) fn begin<'a>(
    options: &CrashOptions,
    run: &'a Run,
) -> Result<Option<Results<'a>>, Error> {
    // A project has many recordings, and the states of a real filesystem do not come again.
    if !run.keeps_results() || options.name.is_some() || options.on.is_some() {
        return Ok(None);
    }
    let mut results = Results::new(run);
    run.begin_results(&Terms::of(options)?, |line| results.take(0, line))?;
    results.forget_failures();
    Ok(Some(results))
}

/// Reports what the run that `shards` stand for would have. To explain a failure, and for the stages
/// after the first crash, that runs their commands in `scratch`, so many `jobs` at once.
pub fn merge(
    shards: &Shards,
    jobs: NonZeroUsize,
    scratch: Option<PathBuf>,
    run: &Run,
) -> Result<(), Error> {
    let mut results = Results::new(run);
    shards.results(|shard, line| results.take(shard, line))?;
    let checks = || shards.all().flat_map(brownout_report::Evidence::checks);
    // A shard whose controls did not hold has explored nothing, and has no word on the whole.
    let is_blind = results.wholes.len() < shards.all().count();
    let has_more = shards.count("states_rejected_count") > 0
        || results.wholes.values().any(|whole| whole.has_later_stages || whole.floor.is_none());
    if is_blind || !has_more {
        return add_up(shards, &results, run);
    }
    if !checks().any(|check| check.status == Status::CouldNotRun) {
        results.survey = survey(shards, &mut results);
    }
    let ended = go_on(shards, jobs, scratch, results, run);
    // What a shard saw stands, even if this machine cannot show it again.
    let (is_explained, is_unjudged) = (ended.is_ok() && !run.has_unjudged(), run.has_unjudged());
    let is_missed = |check: &Check| check.status == Status::Fail && !run.excuses(check);
    let stands = |check: &Check| match check.status {
        Status::CouldNotRun => !is_unjudged,
        _ => check.finding.is_some() && (!is_explained || is_missed(check)) && !run.has_failed(),
    };
    let labels: Vec<&str> = shards.all().flat_map(brownout_report::Evidence::labels).collect();
    shards.pass_on(
        Derived { check: &|check| !stands(check), notes: &labels, count: &|_| true },
        run,
    )?;
    ended
}

/// What `shards` have found, if they have judged every state, kept every failure, and left no later stage.
fn survey(shards: &Shards, results: &mut Results<'_>) -> Option<Survey> {
    let coverage = results.wholes.get(&0)?.coverage;
    let is_whole = results.wholes.len() == shards.all().count()
        && results
            .wholes
            .values()
            .all(|whole| whole.coverage == coverage && !whole.has_later_stages && whole.floor.is_some())
        // Hangs that were far apart would come together, and end the exploration.
        && results.hangs() < MAX_HANGS
        && coverage.states == shards.count("states_checked_count")
        && results.failures.len() as u64 == shards.count("states_rejected_count");
    is_whole.then(|| Survey {
        coverage,
        failures: std::mem::take(&mut results.failures).into_values().collect(),
        classes: results.classes(),
        refused_late: shards.count(REFUSED_LATE),
    })
}

/// Does the whole run, in which no state that a shard has explored is checked again.
fn go_on(
    shards: &Shards,
    jobs: NonZeroUsize,
    scratch: Option<PathBuf>,
    results: Results<'_>,
    run: &Run,
) -> Result<(), Error> {
    let terms: Terms = shards.terms()?;
    let kinds = |names: &[String]| {
        let kinds = names.iter().map(|name| one_of(&FaultKind::ALL, FaultKind::name, name));
        kinds.collect::<Result<Vec<FaultKind>, String>>().map_err(Error::Disagreement)
    };
    // The first shard has stored the recording, with the commands, roles and model that it was given.
    let first = shards.all().next().map(|shard| shard.dir().to_owned()).unwrap_or_default();
    let options = CrashOptions {
        name: None,
        home: None,
        env: Vec::new(),
        subject: Subject::Trace(first),
        from: None,
        setup: None,
        workload_timeout: terms.workload_timeout,
        checking: CheckOptions { timeout: terms.timeout, scratch, ..CheckOptions::default() },
        roles: Roles::default(),
        model: None,
        on: None,
        stale_garbage: false,
        exploring: Exploring {
            max_states: terms.max_states,
            max_time: None,
            default_states: None,
            min_coverage: terms.min_coverage,
            phase_start: terms.phase_start,
            phase_end: terms.phase_end,
            paths: terms.only_path,
            inject: kinds(&terms.inject)?,
            tolerated_lies: kinds(&terms.tolerated_lies)?,
            depth: terms.depth,
        },
        jobs,
        seed: shards.seed().unwrap_or(brownout_base::Seed(0)),
    };
    crate::crash::crash_with(&options, Some(results), run)
}

/// Merges shards that have left nothing to do. It runs no command.
fn add_up(shards: &Shards, results: &Results<'_>, run: &Run) -> Result<(), Error> {
    let is_each_ones = |name: &str| {
        (name.starts_with("states_") && name != "states_random_count") || name.ends_with("_ns")
    };
    shards.pass_on(
        Derived {
            check: &|check| check.id == STATES && check.status == Status::Pass,
            notes: &["outcomes", "share"],
            count: &|name| !is_each_ones(name),
        },
        run,
    )?;
    // Every shard counts the same of the recording, and of the exploration as a whole.
    let counts: BTreeMap<&str, u64> = shards.all().flat_map(|shard| shard.counts()).collect();
    counts
        .into_iter()
        .filter(|(name, _)| !is_each_ones(name))
        .for_each(|(name, value)| run.count(name, value));
    if run.has_unjudged() {
        return Ok(());
    }
    let checked = shards.count("states_checked_count");
    let mut listed = results.wholes.values().map(|whole| whole.coverage.states);
    if let Some(states) = listed.find(|&states| states != checked) {
        return Err(Error::Disagreement(format!("they checked {checked} states of {states}")));
    }
    run.check(Check::new(STATES, Status::Pass, all_pass(checked)));
    let classes: BTreeMap<Class, u64> = results.classes();
    let allowed = results.wholes.values().any(|whole| whole.allows_refusals);
    if let Some(text) = outcomes(&classes, checked, allowed) {
        run.note("outcomes", text);
    }
    if let Some(floor) = results.wholes.values().find_map(|whole| whole.floor.clone()) {
        Voice { run, prefix: &prefix(None) }.check(*floor);
    }
    Ok(())
}
