//! The engine: the child process that touches the filesystem under test.

use std::fmt::Display;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use brownout_base::{Progress, Reporter, Rng, Seed, Status};
use brownout_block::{FsCapability, FsDescription, MountSandbox};
use brownout_process::{ParentConnection, heartbeat};
use parking_lot::RwLock;
use rustix::fs::Mode;

use crate::checks::step_failed;
use crate::protocol::{EngineStartupConfig, FsRequest, FsResponse};
use crate::{
    Error, FsPlan, FsTask, Result, crash, disk, fixtures, full, roundtrip, run_program, tree,
};

/// The hidden subcommand that starts the engine process.
pub const ENGINE_COMMAND: &str = "__fs";
/// About how many progress events a phase sends, however many work units it has.
const UPDATES_PER_PHASE: u64 = 1000;

/// The engine's connection to the supervisor.
pub(crate) type SupervisorConnection = ParentConnection<FsRequest, FsResponse>;

/// The main function of the engine process.
///
/// # Errors
/// If stdin holds no job.
pub fn serve_engine() -> io::Result<()> {
    let (supervisor, job) = SupervisorConnection::connect()?;
    let result = match job {
        EngineStartupConfig::Task { plan, scratch } => run_task(supervisor, *plan, &scratch),
        EngineStartupConfig::Disk(config) => disk::serve(supervisor, config),
        EngineStartupConfig::Writer { root, key } => disk::run_writer(supervisor, &root, key),
    };
    if let Err(error) = result {
        supervisor.send(&FsResponse::CouldNotRun(error.to_string()));
    }
    Ok(())
}

fn run_task(supervisor: SupervisorConnection, plan: FsPlan, scratch: &Path) -> Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // Enter the mount namespace before any thread starts, so that every thread inherits it.
    let sandbox = MountSandbox::enter(scratch, move |id| {
        supervisor.send(&FsResponse::LoopAttached(id.clone()));
    })?;
    supervisor.start_heartbeat()?;
    let engine = FsEngine {
        description: plan.filesystem.description()?,
        plan,
        sandbox,
        supervisor,
        reporter: supervisor.reporter(),
        controls_passed_at: OnceLock::new(),
        stop_requested: Arc::default(),
        phase: RwLock::default(),
    };
    let stop_requested = Arc::clone(&engine.stop_requested);
    std::thread::Builder::new().spawn(move || {
        if let Ok(Some(FsRequest::StopTask)) = supervisor.receive() {
            stop_requested.store(true, Ordering::Relaxed);
        }
    })?;
    engine.run_part(engine.plan.task.name(), || match &engine.plan.task {
        FsTask::Crash(task) => crash::crash(&engine, task),
        FsTask::Log(task) => crash::crash_log(&engine, task),
        FsTask::Errors(task) => crash::errors(&engine, task),
        FsTask::Full => full::full(&engine),
        FsTask::Fixtures(task) => fixtures::fixtures(&engine, task),
        FsTask::Roundtrip(peer) => roundtrip::roundtrip(&engine, peer.as_ref()),
        FsTask::Tree(task) => tree::tree(&engine, task),
        FsTask::Run(argv) => run_program::run_program(&engine, argv),
        FsTask::Fuzz(_) | FsTask::Matrix(_) | FsTask::Boot => {
            Err(Error::nothing_to_test("the supervisor runs this subcommand"))
        }
    })?;
    drop(engine);
    supervisor.send(&FsResponse::TaskDone);
    Ok(())
}

/// The state of a task in the engine process, shared by all of its threads. It dereferences to the
/// [`Reporter`] that sends events to the supervisor.
pub(crate) struct FsEngine {
    pub(crate) plan: FsPlan,
    pub(crate) sandbox: MountSandbox,
    pub(crate) description: FsDescription,
    pub(crate) supervisor: SupervisorConnection,
    reporter: Reporter,
    controls_passed_at: OnceLock<Instant>,
    stop_requested: Arc<AtomicBool>,
    phase: RwLock<Option<PhaseProgress>>,
}

/// The progress bar of the current phase, which is updated once per `batch` work units.
struct PhaseProgress {
    bar: Progress,
    batch: u64,
    units: AtomicU64,
}

impl Deref for FsEngine {
    type Target = Reporter;

    fn deref(&self) -> &Reporter {
        &self.reporter
    }
}

impl FsEngine {
    pub(crate) fn pass(&self, id: impl Into<String>, message: impl Display) {
        self.simple_check(id, Status::Pass, message);
    }

    pub(crate) fn fail(&self, id: impl Into<String>, message: impl Display) {
        self.simple_check(id, Status::Fail, message);
    }

    pub(crate) fn skip(&self, id: impl Into<String>, message: impl Display) {
        self.simple_check(id, Status::Skipped, message);
    }

    /// Starts a phase of `total` work units. `activity` must read well after "while", as in
    /// "unmounting".
    pub(crate) fn begin_phase(&self, activity: impl Display, total: Option<u64>) {
        let bar = self.progress(&activity.to_string(), total);
        let batch = (total.unwrap_or(0) / UPDATES_PER_PHASE).max(1);
        *self.phase.write() = Some(PhaseProgress { bar, batch, units: AtomicU64::new(0) });
    }

    /// Counts one work unit of the current phase as done, which also shows that nothing has hung.
    pub(crate) fn advance(&self) {
        heartbeat();
        if let Some(PhaseProgress { bar, batch, units }) = &*self.phase.read()
            && (units.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(*batch)
        {
            bar.advance_by(*batch);
        }
    }

    /// Runs one part of the test. If the filesystem fails in `work`, reports a failed check whose
    /// id starts with `part`, and returns `Ok` so that the other parts still run.
    pub(crate) fn run_part(&self, part: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let Err(error) = work() else { return Ok(()) };
        let (step, detail) = error.into_step()?;
        self.sandbox.require_free_space()?;
        if self.controls_passed_at.get().is_none() {
            return Err(Error::SetupFailed(format!("the {step} failed: {detail}")));
        }
        self.check(step_failed(part, "", step, &detail));
        Ok(())
    }

    pub(crate) fn begin_controls(&self) {
        self.begin_phase("running the controls", None);
    }

    /// Records that the controls have passed. Later failures are findings, and `--max-time` starts.
    pub(crate) fn finish_controls(&self) {
        self.controls_passed_at.get_or_init(Instant::now);
        self.supervisor.send(&FsResponse::ControlsPassed);
    }

    /// Whether the supervisor has reached its limit of findings.
    pub(crate) fn has_found_enough(&self) -> bool {
        self.stop_requested.load(Ordering::Relaxed)
    }

    /// Whether `--max-time` has passed.
    pub(crate) fn is_out_of_time(&self) -> bool {
        let timing = self.controls_passed_at.get().zip(self.plan.task.max_time());
        timing.is_some_and(|(started, max_time)| started.elapsed() >= max_time)
    }

    /// Whether no further state should be checked.
    pub(crate) fn is_stopping(&self) -> bool {
        self.has_found_enough() || self.is_out_of_time()
    }

    pub(crate) fn random(&self, purpose: &str) -> Rng {
        Rng::new(Seed(self.plan.seed), purpose)
    }

    /// Whether the filesystem under test has `capability`.
    pub(crate) fn has(&self, capability: FsCapability) -> bool {
        self.description.has(capability)
    }
}
