//! The engine: the child process that runs an `fs` subcommand and touches the filesystem.
//!
//! The engine reads its plan from stdin, and writes messages for the supervisor to stdout.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use brownout_base::{Check, Rng, Seed, Status, abbreviated_lines};
use brownout_block::{FsDescription, ImageDisk, MountSandbox, Volume};
use rustix::fs::Mode;

use crate::error::StepContext;
use crate::message::{FsMessage, STOP};
use crate::{Error, FsPlan, FsTask, crash, fixtures, full, roundtrip, run_program, tree};

/// The hidden subcommand that starts the engine process.
pub const ENGINE_COMMAND: &str = "__fs";
pub(crate) const NO_CHECKER: &str =
    "the description has no `check` command, so no filesystem checker is run";
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);

static STOP_REQUESTED: AtomicBool = AtomicBool::new(false);
static DEADLINE: OnceLock<Instant> = OnceLock::new();
static MADE_PROGRESS: AtomicBool = AtomicBool::new(false);
static UNITS_DONE: AtomicU64 = AtomicU64::new(0);

/// The state of the engine process, shared by all of its threads.
pub(crate) struct FsEngine {
    pub(crate) plan: FsPlan,
    pub(crate) sandbox: MountSandbox,
    pub(crate) description: FsDescription,
    controls_passed: AtomicBool,
}

pub(crate) fn send(message: &FsMessage) {
    // A failed write means that the supervisor is gone. Then stdin closes, which ends the engine.
    let _ = serde_json::to_string(message).map(|line| writeln!(io::stdout(), "{line}"));
}

pub(crate) fn send_check(check: Check) {
    send(&FsMessage::Check(check));
}

pub(crate) fn report_status(id: impl Into<String>, status: Status, message: impl Display) {
    send_check(Check::new(id, status, message));
}

/// Reports a check that passes if `passed` is true, and fails otherwise.
pub(crate) fn pass_or_fail(id: impl Into<String>, passed: bool, message: impl Display) {
    report_status(id, if passed { Status::Pass } else { Status::Fail }, message);
}

pub(crate) fn note(label: &str, text: impl Display) {
    send(&FsMessage::Note(label.to_owned(), text.to_string()));
}

pub(crate) fn count(name: &str, value: u64) {
    send(&FsMessage::Count(name.to_owned(), value));
}

/// Starts a progress phase. `activity` must read well after "while", as in "unmounting".
pub(crate) fn begin_phase(activity: impl Display, total: Option<u64>) {
    UNITS_DONE.store(0, Ordering::Relaxed);
    send(&FsMessage::Phase(activity.to_string(), total));
}

/// Tells the supervisor that the engine has not hung, and has finished `units` more work units.
pub(crate) fn heartbeat(units: u64) {
    UNITS_DONE.fetch_add(units, Ordering::Relaxed);
    MADE_PROGRESS.store(true, Ordering::Relaxed);
}

/// Makes [`is_stopping`] true once `max_time` has passed.
pub(crate) fn stop_after(max_time: Option<Duration>) {
    if let Some(deadline) = max_time.and_then(|time| Instant::now().checked_add(time)) {
        DEADLINE.get_or_init(|| deadline);
    }
}

/// Whether the supervisor has reached its limit of findings.
pub(crate) fn has_found_enough() -> bool {
    STOP_REQUESTED.load(Ordering::Relaxed)
}

/// Whether `--max-time` has passed.
pub(crate) fn is_out_of_time() -> bool {
    DEADLINE.get().is_some_and(|deadline| Instant::now() >= *deadline)
}

/// Whether no further state should be checked.
pub(crate) fn is_stopping() -> bool {
    has_found_enough() || is_out_of_time()
}

/// Calls `syncfs` on the filesystem that contains `dir`.
pub(crate) fn sync_volume(dir: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}

/// Runs `work(0)` to `work(count - 1)`, each on its own thread.
pub(crate) fn in_parallel<T: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count)
            .map(|number| std::thread::Builder::new().spawn_scoped(scope, move || work(number)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// The main function of the engine process.
///
/// # Errors
/// If stdin holds no plan, or no thread can be started.
pub fn serve_engine() -> io::Result<()> {
    let (plan, scratch): (FsPlan, PathBuf) =
        serde_json::from_str(&io::stdin().lines().next().unwrap_or(Ok(String::new()))?)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // Enter the mount namespace before any thread starts, so that every thread inherits it.
    let sandbox = MountSandbox::enter(&scratch, |id| send(&FsMessage::LoopAttached(id.clone())));
    std::thread::Builder::new().spawn(|| {
        io::stdin()
            .lines()
            .map_while(Result::ok)
            .for_each(|line| STOP_REQUESTED.store(line == STOP, Ordering::Relaxed));
        brownout_process::Reaper::shut_down_all();
        std::process::exit(0);
    })?;
    std::thread::Builder::new().spawn(|| {
        loop {
            std::thread::sleep(HEARTBEAT_INTERVAL);
            if MADE_PROGRESS.swap(false, Ordering::Relaxed) {
                send(&FsMessage::Heartbeat(UNITS_DONE.swap(0, Ordering::Relaxed)));
            }
        }
    })?;
    let result = sandbox.and_then(|sandbox| {
        Ok(FsEngine {
            description: plan.filesystem.description()?,
            plan,
            sandbox,
            controls_passed: false.into(),
        })
    });
    send(&FsMessage::Finished(
        result
            .map_err(Error::from)
            .and_then(|engine| engine.run())
            .err()
            .map(|error| error.to_string()),
    ));
    Ok(())
}

impl FsEngine {
    fn run(&self) -> Result<(), Error> {
        let task = &self.plan.task;
        self.run_part(task.name(), || match task {
            FsTask::Crash(task) => crash::crash(self, task),
            FsTask::Log(task) => crash::crash_log(self, task),
            FsTask::Errors(task) => crash::errors(self, task),
            FsTask::Full => full::full(self),
            FsTask::Fixtures(task) => fixtures::fixtures(self, task),
            FsTask::Roundtrip(peer) => roundtrip::roundtrip(self, peer.as_ref()),
            FsTask::Tree(task) => tree::tree(self, task),
            FsTask::Run(argv) => run_program::run_program(self, argv),
            FsTask::Fuzz(_) | FsTask::Matrix(_) | FsTask::Boot => Err(Error::NothingToTest(
                "this subcommand runs in an agent, not in the engine".to_owned(),
            )),
        })
    }

    /// Runs one part of the test. If the filesystem fails in `work`, reports a failed check whose
    /// id starts with `part`, and returns `Ok` so that the other parts still run.
    pub(crate) fn run_part(
        &self,
        part: &str,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Err(error) = work() else { return Ok(()) };
        let (step, detail) = error.into_step()?;
        self.sandbox.require_free_space()?;
        if !self.controls_passed.load(Ordering::Relaxed) {
            return Err(Error::SetupFailed(format!("the {step} failed: {detail}")));
        }
        send_check(failed_check(
            format!("{part}/{}", step.replace("'s", "").replace(' ', "-")),
            &format!("the {step} failed"),
            &detail,
        ));
        Ok(())
    }

    /// Records that the controls have passed, so that later failures count as findings.
    pub(crate) fn finish_controls(&self) {
        self.controls_passed.store(true, Ordering::Relaxed);
        send(&FsMessage::ControlsPassed);
    }

    pub(crate) fn random(&self, purpose: &str) -> Rng {
        Rng::new(Seed(self.plan.seed), purpose)
    }

    /// The volume size for a test that needs `min_bytes`, unless the user gave `--size`.
    pub(crate) fn volume_size(&self, min_bytes: u64) -> u64 {
        self.plan.filesystem.size_for(&self.description, min_bytes)
    }

    /// Fails unless the scratch directory has `bytes` free, plus a margin.
    pub(crate) fn require_scratch_space(&self, bytes: u64) -> Result<(), Error> {
        let space = brownout_sys::free_space(self.sandbox.dir())
            .map_err(|cause| self.sandbox.scratch_error(cause))?;
        let (needed, free) = ((bytes >> 20) + 64, space.bytes >> 20);
        if free < needed { Err(Error::NoScratchSpace { needed, free }) } else { Ok(()) }
    }

    /// Creates a formatted, unmounted volume on `disks` disks of `size` bytes each.
    pub(crate) fn new_volume(&self, size: u64, disks: usize) -> Result<Volume, Error> {
        let disks = (0..disks)
            .map(|_| ImageDisk::create(&self.sandbox, &self.sandbox.unique_path("image"), size));
        let mut volume =
            Volume::new(&self.sandbox, &self.plan.filesystem, disks.collect::<Result<_, _>>()?)?;
        volume.format()?;
        heartbeat(0);
        Ok(volume)
    }

    /// Builds an image of a read-only filesystem from the directory `tree`.
    pub(crate) fn pack(&self, tree: &Path) -> Result<Volume, Error> {
        Ok(Volume::pack(
            &self.sandbox,
            &self.plan.filesystem,
            tree,
            &self.sandbox.unique_path("image"),
        )?)
    }

    /// The control for a read-only filesystem: an image of one file must pass the checker's control
    /// and mount.
    pub(crate) fn packing_control(&self) -> Result<(), Error> {
        let tree = self.sandbox.make_dir("tree")?;
        std::fs::write(tree.join("probe"), "probe")
            .map_err(|cause| self.sandbox.scratch_error(cause))?;
        let mut volume = self.pack(&tree)?;
        self.checker_control(&mut volume, "control/checker")?;
        Ok(volume.mount().and_then(|()| volume.unmount())?)
    }

    /// The control for a writable filesystem: the empty `volume` must mount, accept a file,
    /// unmount, and pass the checker's control.
    pub(crate) fn mount_control(&self, volume: &mut Volume) -> Result<(), Error> {
        volume.mount()?;
        let probe = volume.dir.join("probe");
        std::fs::write(&probe, "probe")
            .and_then(|()| std::fs::remove_file(&probe))
            .during("first write")?;
        volume.unmount()?;
        self.checker_control(volume, "control/checker")
    }

    /// The checker's control: it must accept `volume`, and reject a copy with damaged headers.
    pub(crate) fn checker_control(&self, volume: &mut Volume, id: &str) -> Result<(), Error> {
        volume.verify_checker(&self.sandbox)?.into_iter().for_each(send_check);
        if volume.description.has_checker() {
            let qualifier = if volume.disks.len() > 1 { " on several devices" } else { "" };
            send_check(checker_control_passed(id, &volume.description, qualifier));
        } else {
            report_status(id, Status::Skipped, NO_CHECKER);
        }
        Ok(())
    }
}

/// The passing check for the checker's control. `qualifier` follows "volume" in its message.
pub(crate) fn checker_control_passed(
    id: &str,
    description: &FsDescription,
    qualifier: &str,
) -> Check {
    let name = &description.name;
    let message = format!(
        "the checker of {name} accepts an undamaged volume{qualifier} and rejects a copy with a damaged header"
    );
    Check::new(id, Status::Pass, message)
}

/// Builds a failed check. The first line of `detail` ends its message, and the other lines become
/// its excerpt.
pub(crate) fn failed_check(id: String, headline: &str, detail: &str) -> Check {
    const MAX_LINES: usize = 20;
    let mut lines = detail.lines().filter(|line| !line.trim().is_empty());
    let mut check =
        Check::new(id, Status::Fail, format!("{headline}: {}", lines.next().unwrap_or_default()));
    check.detail.excerpt = abbreviated_lines(lines, MAX_LINES);
    check
}
