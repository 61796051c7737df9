//! `brownout crash`, from its options to its findings.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::{Check, Status};
use brownout_block::KernelLog;
use brownout_explore::{
    DEFAULT_WORKLOAD_LIMIT, Memory, Plan, Real, RealState, Remark, Witness, examine,
};
use brownout_model::Timeline;
use brownout_process::{KeeperError, Scratch};
use brownout_report::Run;
use brownout_sys::interrupt;

use crate::capture::{Captured, Caveat, capture, copy_in, set_up};
use crate::command::{Command, Finder, Server};
use crate::real::{Footage, Stage, Watchdog};
use crate::scenario::Scenario;
use crate::sharing::{self, Results};
use crate::site::Site;
use crate::stdin::Tee;
use crate::stored::{self, Archive};
use crate::voice::{Voice, finding_of, prefix};
use crate::{CrashOptions, Error, Role, Roles, Subject, crew, figures};

struct Recorded {
    site: Site,
    timeline: Timeline,
    scenario: Scenario,
    footage: Option<Footage>,
    /// When the recording ended or was opened. The limit on time counts from here.
    ready: Instant,
}

/// Records the workload, or opens an earlier recording, and reports what a power loss does to it.
pub fn crash(options: &CrashOptions, run: &Run) -> Result<(), Error> {
    crash_with(options, None, run)
}

/// As [`crash`]. No state that is among the `merged` results is checked.
pub(crate) fn crash_with(
    options: &CrashOptions,
    merged: Option<Results<'_>>,
    run: &Run,
) -> Result<(), Error> {
    let voice = Voice { run, prefix: &prefix(options.name.as_deref()) };
    voice.count("states_checked_count", 0);
    let limit = options.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_LIMIT);
    let watchdog = options
        .on
        .as_ref()
        .map(|_| Watchdog::start(limit))
        .transpose()
        .map_err(KeeperError::from)?;
    let kernel = options.on.as_ref().map(|_| KernelLog::follow());
    let prepared = prepare(options, voice, &|| watchdog.iter().for_each(Watchdog::beat));
    // The real filesystem's work ends here: the checks run on copies of its files.
    if let Some(kernel) = kernel {
        kernel.report(run);
    }
    watchdog.map_or(Ok(()), Watchdog::stop)?;
    let (recorded, states) = prepared?;
    judge(options, voice, recorded, states.as_deref(), merged)
}

/// Where an interrupted run left its recording, if it made one. Another would have other states.
fn resumed_recording(options: &CrashOptions, run: &Run) -> Option<PathBuf> {
    run.resumes().filter(|_| !matches!(options.subject, Subject::Trace(_)))
}

/// The recording with all options applied and, with `--on`, its real states. It gives a `beat` at each step.
fn prepare(
    options: &CrashOptions,
    voice: Voice<'_>,
    beat: &(dyn Fn() + Sync),
) -> Result<(Recorded, Option<Vec<RealState>>), Error> {
    let resumed = resumed_recording(options, voice.run).map(Subject::Trace);
    let subject = resumed.as_ref().unwrap_or(&options.subject);
    let Recorded { site, mut timeline, mut scenario, mut footage, ready } = match subject {
        Subject::Workload(argv) => {
            record(|finder| Command::program(argv, finder), options, voice, beat)?
        }
        Subject::Script(script) => {
            record(|finder| Command::shell(script, finder), options, voice, beat)?
        }
        Subject::Trace(dir) => reopen(dir, options, voice)?,
    };
    // The server that was recorded is the one to start again.
    let server = scenario.steps.server.clone().filter(|_| !matches!(subject, Subject::Trace(_)));
    scenario.steps = scenario.steps.overridden(
        &options.checking,
        options.home.as_deref(),
        &timeline.tree_at(timeline.end()),
    );
    scenario.steps.server = server.or(scenario.steps.server);
    if scenario.steps.server.is_some() {
        scenario.need_port()?;
    }
    if options.roles != Roles::default() {
        scenario.roles = options.roles.clone();
    }
    scenario.rules.model = options
        .model
        .or(footage.as_ref().map(|footage| footage.model))
        .unwrap_or(scenario.rules.model);
    scenario.rules.stale_garbage |= options.stale_garbage;

    if scenario.steps.check.is_none() {
        timeline = timeline.with_epochs();
    }
    let effort = (options, ready);
    let states = footage
        .as_mut()
        .map(|footage| footage.states(&site, &timeline, scenario.rules, effort, (voice, beat)))
        .transpose()?;
    Ok((Recorded { site, timeline, scenario, footage, ready }, states))
}

fn judge(
    options: &CrashOptions,
    voice: Voice<'_>,
    recorded: Recorded,
    states: Option<&[RealState]>,
    merged: Option<Results<'_>>,
) -> Result<(), Error> {
    let (run, Recorded { site, timeline, scenario, footage, ready }) = (voice.run, recorded);
    let keep =
        |state: usize| footage.as_ref().map(|footage| footage.keep(state, run)).unwrap_or_default();

    let timeline = Arc::new(timeline);
    let mut archive = Archive::new(run, options.name.as_deref(), &scenario, &timeline);
    // One copy is enough for a job, and it is stored before any result that depends on it.
    let is_keeper = run.keeps_results() && run.shard().is_none_or(|shard| shard.index() == 1);
    if (is_keeper || (run.has_evidence() && run.shard().is_none())) && run.resumes().is_none() {
        archive.open()?;
    }
    let mut results = if merged.is_some() { merged } else { sharing::begin(options, run)? };
    if let Some(results) = &mut results {
        results.allows_refusals = !scenario.steps.refusals.is_empty();
    }
    if is_keeper && !archive.is_open() {
        archive.resume(run.evidence_dir()?);
    }
    let title = options.name.as_ref().map_or(String::new(), |name| format!("{name}: "));
    figures::of_trace(&timeline, &title).into_iter().for_each(|figure| run.figure(figure));
    let mut trouble = None;
    // A failure is still a failure if there is nowhere to keep it.
    let mut sink = |finding: Remark, witness: &Witness| {
        let replay = archive.keep(witness).map_err(|error| trouble.get_or_insert(error)).ok();
        voice.check(Check { replay, ..finding_of(finding, witness) });
    };
    let plan = Plan {
        exploring: &options.exploring,
        started: ready,
        seed: options.seed,
        workload_timeout: options.workload_timeout,
        real: footage.as_ref().zip(states).map(|(footage, states)| Real {
            name: &footage.name,
            states,
            floor_images: footage.floor_images,
            keep: &keep,
        }),
        memory: results.as_ref().map(|results| results as &dyn Memory),
    };
    let terms = crew::terms(&scenario, options.checking.timeout);
    let hire =
        |records: bool| Ok(crew::hire(&site, &scenario, &timeline, options.jobs, records, run)?);
    examine(&timeline, terms, plan, hire, brownout_explore::Voice(&voice), &mut sink)?;
    if archive.is_open()
        && scenario.roles.roles.iter().any(|(role, _)| *role == Role::SecretAuthority)
    {
        run.note(
            "secrets",
            "the evidence holds every file of the data directory, the secret ones too",
        );
    }
    trouble.map_or(Ok(()), Err)
}

fn record(
    workload: impl FnOnce(Finder<'_>) -> Command,
    options: &CrashOptions,
    voice: Voice<'_>,
    beat: &dyn Fn(),
) -> Result<Recorded, Error> {
    let site = Site::new(options.checking.scratch.as_deref())?;
    let limit = options.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_LIMIT);
    // brownout: allow(exists) a word of a command is only a guess at a path
    let in_data = |path: &Path| site.data().join(path).exists();
    let finder = Finder { home: options.home.as_deref(), in_data: &in_data };
    let mut scenario =
        Scenario { env: options.env.clone(), data: site.data().to_owned(), ..Scenario::default() };
    if options.checking.server.is_some() {
        scenario.need_port()?;
    }
    let mut stage = options.on.as_ref().map(|on| Stage::new(&site, on)).transpose()?;
    if let Some(from) = &options.from {
        copy_in(&site, from, &stage.as_ref().map_or(site.data().to_owned(), Stage::data))?;
    }
    stage.iter().try_for_each(Stage::bind)?;
    beat();
    if let Some(setup) = &options.setup {
        set_up(&site, &scenario, &Command::shell(setup, finder), limit)?;
    }
    scenario.workload = workload(finder);
    scenario.steps.server =
        options.checking.server.as_ref().map(|server| Server::new(server, finder));
    let program = scenario
        .workload
        .0
        .first()
        .and_then(|program: &OsString| brownout_sys::find_program(program, site.data()));
    // It may be executable and not readable, or not there, which recording will report.
    scenario.program_sha256 = program.and_then(|path| brownout_report::sha256_of(&path).ok());
    // The scenarios of a project cannot share one stdin.
    let tee = Tee::default();
    let stdin = if options.name.is_some() {
        Stdio::null()
    } else {
        tee.open(!options.exploring.inject.is_empty())?
    };
    beat();
    let clock = stage.as_mut().map(Stage::begin).transpose()?;
    beat();
    let Captured { timeline, caveats, outside_files, reading, stamps } =
        capture(&site, &scenario, stdin, limit, clock, voice)?;
    beat();
    let footage = stage.map(|stage| stage.finish(&timeline, &stamps)).transpose()?;
    Ok(Recorded {
        site,
        timeline,
        scenario: Scenario {
            stdin: tee.into_bytes()?,
            caveats,
            outside_files,
            reading,
            ..scenario
        },
        footage,
        ready: Instant::now(),
    })
}

/// If the recording holds its own path, the shards on one machine take turns there.
fn settle(
    scenario: &mut Scenario,
    timeline: &Timeline,
    scratch: Option<&Path>,
    run: &Run,
) -> Result<Site, Error> {
    /// A run that is making or removing its scratch space is not seen to have it.
    const GRACE: u32 = 10;
    let (mut grace, mut has_said) = (GRACE, false);
    loop {
        match scenario.resettle(timeline, scratch) {
            Err(Error::RecordedPath { path, .. })
                if run.shard().is_some() && grace > 0 && !interrupt::requested() =>
            {
                let is_taken = path.parent().is_some_and(Scratch::is_taken);
                grace = if is_taken { GRACE } else { grace - 1 };
                if is_taken && !std::mem::replace(&mut has_said, true) {
                    run.status(&format!("the recording holds the path {path:?}: waiting for the run that is using it"));
                }
                std::thread::sleep(Duration::from_millis(200));
            }
            settled => return settled,
        }
    }
}

fn reopen(dir: &Path, options: &CrashOptions, voice: Voice<'_>) -> Result<Recorded, Error> {
    let run = voice.run;
    let (timeline, mut scenario) = stored::open(dir)?;
    let site = settle(&mut scenario, &timeline, options.checking.scratch.as_deref(), run)?;
    run.note(
        "trace",
        format!("{} operations recorded from {}", timeline.end().0, scenario.workload.display()),
    );
    scenario.caveats.iter().for_each(|caveat| caveat.report(voice));
    if scenario.outside_files.is_empty() && scenario.caveats.iter().any(Caveat::is_outside_write) {
        let message = "this recording does not list the files that the workload wrote outside the \
                       data directory, so it cannot show that the check does not read them. Record it again";
        voice.say("control/outside-data", Status::CouldNotRun, message);
    }
    if (options.setup.is_some() || options.from.is_some()) && run.resumes().is_none() {
        run.note("trace", "it holds its own starting tree, so --setup and --from are not used");
    }
    let (checking, steps) = (&options.checking, &scenario.steps);
    for (step, given, stored) in [
        ("recovery", checking.recover.is_some(), steps.recover.as_ref()),
        ("server", checking.server.is_some(), steps.server.as_ref().map(|server| &server.serve)),
        ("check", checking.check.is_some(), steps.check.as_ref()),
    ] {
        if let Some(command) = stored.filter(|_| !given) {
            run.note(step, format!("as in that run: {}", command.display()));
        }
    }
    Ok(Recorded { site, timeline, scenario, footage: None, ready: Instant::now() })
}
