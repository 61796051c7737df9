//! The top-level flow of `brownout crash`: record or load a trace, explore its crash states, and
//! report the findings.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::{Reporter, Status};
use brownout_block::KernelLogWatch;
use brownout_explore::{
    Checker, DEFAULT_WORKLOAD_TIMEOUT, EarlierResults, ExploreConfig, RealCrashState, RealCrashes,
    explore,
};
use brownout_model::Timeline;
use brownout_process::{ReaperError, ScratchDir};
use brownout_report::Run;
use brownout_sys::interrupt;

use crate::command::{ProgramResolver, ServerCommands, UserCommand};
use crate::evidence::EvidenceWriter;
use crate::real_fs::{Watchdog, WorkloadBlockLog, WorkloadVolume};
use crate::recording::{
    FirstRecording, RecordingCaveat, copy_start_tree, record_workload, run_setup,
};
use crate::runner::CommandRunner;
use crate::scenario::{Scenario, scenario_reporter};
use crate::sharding::{self, ResultWriter};
use crate::stdin::StdinRecorder;
use crate::stored::{self, TraceArchive};
use crate::workspace::CrashWorkspace;
use crate::{CrashOptions, Error, Role, RoleOptions, TraceSource, figures};

/// A recording that is ready to explore, with the workspace and scenario that belong to it.
struct PreparedTest {
    workspace: CrashWorkspace,
    timeline: Timeline,
    scenario: Scenario,
    blocks: Option<WorkloadBlockLog>,
    /// When the recording finished or was loaded. `--max-time` counts from this moment.
    ready_at: Instant,
}

/// Records the workload or loads a stored recording, and reports what a power loss can do to it.
pub fn crash(options: &CrashOptions, run: &Run) -> Result<(), Error> {
    crash_with(options, None, run)
}

/// Like [`crash`], but reuses the verdicts in `merged` instead of checking those states again.
pub(crate) fn crash_with(
    options: &CrashOptions,
    merged: Option<EarlierResults>,
    run: &Run,
) -> Result<(), Error> {
    let reporter = &scenario_reporter(run, options.name.as_deref());
    reporter.count("states_checked_count", 0);
    let timeout = options.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_TIMEOUT);
    let watchdog = options
        .on
        .as_ref()
        .map(|_| Watchdog::start(timeout))
        .transpose()
        .map_err(ReaperError::from)?;
    let kernel = options.on.as_ref().map(|_| KernelLogWatch::follow());
    let prepared =
        prepare(options, run, reporter, &|| watchdog.iter().for_each(Watchdog::heartbeat));
    // The real filesystem is no longer used after this: the checks run on copies of its files.
    if let Some(kernel) = kernel {
        kernel.report(run);
    }
    watchdog.map_or(Ok(()), Watchdog::stop)?;
    let (recorded, states) = prepared?;
    explore_and_report(options, run, reporter, recorded, states.as_deref(), merged)
}

/// The evidence directory that holds an interrupted run's recording. A resumed run must reuse it,
/// because a new recording would have different states.
fn resumed_recording(options: &CrashOptions, run: &Run) -> Option<PathBuf> {
    run.resumed_dir().filter(|_| !matches!(options.source, TraceSource::Stored(_)))
}

/// Records or loads the trace, and applies the options. With `--on`, also collects the real
/// filesystem's crash states. Calls `heartbeat` after each step.
fn prepare(
    options: &CrashOptions,
    run: &Run,
    reporter: &Reporter,
    heartbeat: &(dyn Fn() + Sync),
) -> Result<(PreparedTest, Option<Vec<RealCrashState>>), Error> {
    let resumed = resumed_recording(options, run).map(TraceSource::Stored);
    let subject = resumed.as_ref().unwrap_or(&options.source);
    let PreparedTest { workspace, mut timeline, mut scenario, mut blocks, ready_at } = match subject
    {
        TraceSource::Workload(argv) => {
            record(|resolver| UserCommand::program(argv, resolver), options, reporter, heartbeat)?
        }
        TraceSource::Script(script) => {
            record(|resolver| UserCommand::shell(script, resolver), options, reporter, heartbeat)?
        }
        TraceSource::Stored(dir) => load_recording(dir, options, run, reporter)?,
    };
    // After a new recording, check with exactly the server command that was recorded.
    let server =
        scenario.commands.server.clone().filter(|_| !matches!(subject, TraceSource::Stored(_)));
    scenario.commands = scenario.commands.with_overrides(
        &options.checking,
        options.base_dir.as_deref(),
        &timeline.final_tree(),
    );
    scenario.commands.server = server.or(scenario.commands.server);
    if scenario.commands.server.is_some() {
        scenario.allocate_port()?;
    }
    if options.roles != RoleOptions::default() {
        scenario.roles = options.roles.clone();
    }
    scenario.rules.model = options
        .model
        .or(blocks.as_ref().map(|blocks| blocks.model))
        .unwrap_or(scenario.rules.model);
    scenario.rules.stale_garbage |= options.stale_garbage;

    if scenario.commands.check.is_none() {
        timeline = timeline.with_epochs();
    }
    let effort = (options, ready_at);
    let states = blocks
        .as_mut()
        .map(|blocks| {
            blocks.collect_states(
                &workspace,
                &timeline,
                scenario.rules,
                effort,
                (reporter, heartbeat),
            )
        })
        .transpose()?;
    Ok((PreparedTest { workspace, timeline, scenario, blocks, ready_at }, states))
}

/// Explores the crash states of `recorded`, and reports and stores each finding.
fn explore_and_report(
    options: &CrashOptions,
    run: &Run,
    reporter: &Reporter,
    recorded: PreparedTest,
    states: Option<&[RealCrashState]>,
    merged: Option<EarlierResults>,
) -> Result<(), Error> {
    let PreparedTest { workspace, timeline, scenario, blocks, ready_at } = recorded;
    let timeline = Arc::new(timeline);
    let mut archive = TraceArchive::new(run, options.name.as_deref(), &scenario, &timeline);
    // Only the first shard stores the recording, and does so before any result that depends on it.
    let stores_trace = run.saves_results() && run.shard().is_none_or(|shard| shard.index() == 1);
    if (stores_trace || (run.has_evidence() && run.shard().is_none()))
        && run.resumed_dir().is_none()
    {
        archive.save_first()?;
    }
    let earlier = if merged.is_some() { merged } else { sharding::open_results(options, run)? };
    let shard = run.shard().filter(|_| earlier.is_some());
    if stores_trace && !archive.is_saved() {
        archive.resume(run.evidence_dir()?);
    }
    let title = options.name.as_ref().map_or(String::new(), |name| format!("{name}: "));
    for figure in figures::trace_figures(&timeline, &title) {
        run.figure(figure);
    }
    let allows_refusals = !scenario.commands.allowed_refusals.is_empty();
    let evidence = EvidenceWriter {
        run,
        archive: archive.into(),
        blocks: blocks.as_ref(),
        results: earlier.is_some().then(|| ResultWriter::new(run, allows_refusals)),
        error: None.into(),
    };
    let config = ExploreConfig {
        options: &options.explore,
        started: ready_at,
        seed: options.seed,
        workload_timeout: options.workload_timeout,
        real_crashes: blocks.as_ref().zip(states).map(|(blocks, states)| RealCrashes {
            filesystem: &blocks.name,
            states,
            floor_images: blocks.floor_images,
        }),
        shard,
        earlier: earlier.as_ref(),
    };
    let records =
        shard.is_none() && options.explore.records_again(scenario.commands.has_recovery());
    let mut runners =
        CommandRunner::pool(&workspace, &scenario, &timeline, options.jobs, records, run)?;
    for runner in &mut runners {
        runner.evidence = Some(&evidence);
    }
    let check_config = scenario.check_config(options.checking.timeout);
    explore(&timeline, Checker::new(&mut runners, check_config, reporter), config)?;
    let has_secrets = scenario.roles.roles.iter().any(|(role, _)| *role == Role::SecretAuthority);
    if has_secrets && evidence.archive.lock().is_saved() {
        let text = "the evidence contains every file in the data directory, including the \
                    secret-authority files";
        run.note("secrets", text);
    }
    match evidence.error.lock().take() {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// Creates a workspace, runs the set-up, and records the workload.
fn record(
    workload: impl FnOnce(ProgramResolver<'_>) -> UserCommand,
    options: &CrashOptions,
    reporter: &Reporter,
    heartbeat: &dyn Fn(),
) -> Result<PreparedTest, Error> {
    let workspace = CrashWorkspace::new(options.checking.scratch.as_deref())?;
    let timeout = options.workload_timeout.unwrap_or(DEFAULT_WORKLOAD_TIMEOUT);
    // brownout: allow(exists) a command's first word may not be a path at all
    let in_data = |path: &Path| workspace.data_dir().join(path).exists();
    let resolver = ProgramResolver { base_dir: options.base_dir.as_deref(), in_data: &in_data };
    let mut scenario = Scenario {
        env: options.env.clone(),
        data_dir: workspace.data_dir().to_owned(),
        ..Scenario::default()
    };
    if options.checking.server.is_some() {
        scenario.allocate_port()?;
    }
    let mut volume =
        options.on.as_ref().map(|on| WorkloadVolume::new(&workspace, on)).transpose()?;
    if let Some(from) = &options.from {
        copy_start_tree(
            &workspace,
            from,
            &volume.as_ref().map_or(workspace.data_dir().to_owned(), WorkloadVolume::data_dir),
        )?;
    }
    volume.iter().try_for_each(WorkloadVolume::bind)?;
    heartbeat();
    if let Some(setup) = &options.setup {
        run_setup(&workspace, &scenario, &UserCommand::shell(setup, resolver), timeout)?;
    }
    scenario.workload = workload(resolver);
    scenario.commands.server =
        options.checking.server.as_ref().map(|server| ServerCommands::new(server, resolver));
    let program =
        scenario.workload.0.first().and_then(|program: &OsString| {
            brownout_sys::find_program(program, workspace.data_dir())
        });
    // The hash is optional: the program may be execute-only, or missing, which recording reports.
    scenario.program_sha256 = program.and_then(|path| brownout_report::sha256_of(&path).ok());
    // The scenarios of a project cannot share one stdin.
    let stdin_recorder = StdinRecorder::default();
    let stdin = if options.name.is_some() {
        Stdio::null()
    } else {
        stdin_recorder.open(!options.explore.inject.is_empty())?
    };
    heartbeat();
    let clock = volume.as_mut().map(WorkloadVolume::start_recording).transpose()?;
    heartbeat();
    let FirstRecording { timeline, caveats, outside_files, read_counts, clock_values } =
        record_workload(&workspace, &scenario, stdin, timeout, clock, reporter)?;
    heartbeat();
    let blocks = volume.map(|volume| volume.finish(&timeline, &clock_values)).transpose()?;
    Ok(PreparedTest {
        workspace,
        timeline,
        scenario: Scenario {
            stdin: stdin_recorder.into_bytes()?,
            caveats,
            outside_files,
            read_counts,
            ..scenario
        },
        blocks,
        ready_at: Instant::now(),
    })
}

/// Creates the workspace for a stored recording. If the recording depends on its original path,
/// shards on one machine must take turns to use that path, so this waits for it.
fn wait_for_workspace(
    scenario: &mut Scenario,
    timeline: &Timeline,
    scratch: Option<&Path>,
    run: &Run,
) -> Result<CrashWorkspace, Error> {
    /// Retries allowed while the path seems free. Another run may be creating or removing it.
    const MAX_RETRIES: u32 = 10;
    let (mut retries, mut has_announced) = (MAX_RETRIES, false);
    loop {
        match scenario.recreate_workspace(timeline, scratch) {
            Err(Error::RecordedPath { path, .. })
                if run.shard().is_some() && retries > 0 && !interrupt::is_requested() =>
            {
                let is_taken = path.parent().is_some_and(ScratchDir::exists_at);
                retries = if is_taken { MAX_RETRIES } else { retries - 1 };
                if is_taken && !std::mem::replace(&mut has_announced, true) {
                    run.print_status(&format!("the recording depends on the path {path:?}: waiting for another run to finish with it"));
                }
                std::thread::sleep(Duration::from_millis(200));
            }
            result => return result,
        }
    }
}

/// Loads the stored recording in `dir`, and reports its caveats again.
fn load_recording(
    dir: &Path,
    options: &CrashOptions,
    run: &Run,
    reporter: &Reporter,
) -> Result<PreparedTest, Error> {
    let (timeline, mut scenario) = stored::open(dir)?;
    let workspace =
        wait_for_workspace(&mut scenario, &timeline, options.checking.scratch.as_deref(), run)?;
    run.note(
        "trace",
        format!("{} operations recorded from {}", timeline.end().0, scenario.workload.display()),
    );
    for caveat in &scenario.caveats {
        caveat.report(reporter);
    }
    if scenario.outside_files.is_empty()
        && scenario.caveats.iter().any(RecordingCaveat::is_outside_write)
    {
        let message = "this recording does not list the files that the workload wrote outside the \
                       data directory, so brownout cannot verify that the check does not read them. Record the workload again";
        reporter.simple_check("control/outside-data", Status::CouldNotRun, message);
    }
    if (options.setup.is_some() || options.from.is_some()) && run.resumed_dir().is_none() {
        run.note(
            "trace",
            "the recording includes its starting tree, so --setup and --from are ignored",
        );
    }
    let (checking, steps) = (&options.checking, &scenario.commands);
    for (step, given, stored) in [
        ("recovery", checking.recover.is_some(), steps.recover.as_ref()),
        ("server", checking.server.is_some(), steps.server.as_ref().map(|server| &server.serve)),
        ("check", checking.check.is_some(), steps.check.as_ref()),
    ] {
        if let Some(command) = stored.filter(|_| !given) {
            run.note(step, format!("from the recorded run: {}", command.display()));
        }
    }
    Ok(PreparedTest { workspace, timeline, scenario, blocks: None, ready_at: Instant::now() })
}
