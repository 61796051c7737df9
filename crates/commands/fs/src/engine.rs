//! The process that touches the filesystem. It reads a plan on stdin, and tells its supervisor what it sees.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use brownout_base::{Check, Random, Seed, Status};
use brownout_block::{Description, Disk, Dock, Volume};
use rustix::fs::Mode;

use crate::error::During;
use crate::message::{Message, STOP};
use crate::{Error, Plan, Task, crash, exercise, fixtures, full, roundtrip, tree};

/// The hidden command that is the engine.
pub const ENGINE: &str = "__fs";
pub(crate) const NO_CHECKER: &str =
    "the description has no checker, so no volume is checked by one";
const PULSE_EVERY: Duration = Duration::from_millis(200);

static IS_STOPPING: AtomicBool = AtomicBool::new(false);
static DEADLINE: OnceLock<Instant> = OnceLock::new();
static HAS_MOVED: AtomicBool = AtomicBool::new(false);
static UNITS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Engine {
    pub(crate) plan: Plan,
    pub(crate) dock: Dock,
    pub(crate) description: Description,
    is_trusted: AtomicBool,
}

pub(crate) fn send(message: &Message) {
    // With no supervisor to hear it, stdin closes too, which ends this process.
    let _ = serde_json::to_string(message).map(|line| writeln!(io::stdout(), "{line}"));
}

pub(crate) fn check(check: Check) {
    send(&Message::Check(check));
}

pub(crate) fn say(id: impl Into<String>, status: Status, message: impl Display) {
    check(Check::new(id, status, message));
}

/// Passes if it `holds`, and fails if not.
pub(crate) fn verdict(id: impl Into<String>, holds: bool, message: impl Display) {
    say(id, if holds { Status::Pass } else { Status::Fail }, message);
}

pub(crate) fn note(label: &str, text: impl Display) {
    send(&Message::Note(label.to_owned(), text.to_string()));
}

pub(crate) fn count(name: &str, value: u64) {
    send(&Message::Count(name.to_owned(), value));
}

/// Begins a stage. `what` follows "while".
pub(crate) fn doing(what: impl Display, total: Option<u64>) {
    UNITS.store(0, Ordering::Relaxed);
    send(&Message::Doing(what.to_string(), total));
}

/// Shows that nothing has hung, and that so many more `units` of the stage are done.
pub(crate) fn advance(units: u64) {
    UNITS.fetch_add(units, Ordering::Relaxed);
    HAS_MOVED.store(true, Ordering::Relaxed);
}

/// Makes [`is_stopping`] true once `max_time` has passed.
pub(crate) fn stop_after(max_time: Option<Duration>) {
    if let Some(deadline) = max_time.and_then(|time| Instant::now().checked_add(time)) {
        DEADLINE.get_or_init(|| deadline);
    }
}

/// Whether the supervisor has heard as many findings as it reports.
pub(crate) fn has_found_enough() -> bool {
    IS_STOPPING.load(Ordering::Relaxed)
}

/// Whether `--max-time` has passed.
pub(crate) fn is_out_of_time() -> bool {
    DEADLINE.get().is_some_and(|deadline| Instant::now() >= *deadline)
}

/// Whether no further state should be checked.
pub(crate) fn is_stopping() -> bool {
    has_found_enough() || is_out_of_time()
}

/// `syncfs`.
pub(crate) fn sync_volume(dir: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}

/// Does `work` for each number below `count`, all at once.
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

/// Is the engine, until its supervisor ends it.
///
/// # Errors
/// If stdin holds no plan, or no thread can be started.
pub fn serve() -> io::Result<()> {
    let (plan, scratch): (Plan, PathBuf) =
        serde_json::from_str(&io::stdin().lines().next().unwrap_or(Ok(String::new()))?)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // Before any thread starts, so that all are in the namespace.
    let dock = Dock::enter(&scratch, |id| send(&Message::Attached(id.clone())));
    std::thread::Builder::new().spawn(|| {
        io::stdin()
            .lines()
            .map_while(Result::ok)
            .for_each(|line| IS_STOPPING.store(line == STOP, Ordering::Relaxed));
        brownout_process::Keeper::dismiss_all();
        std::process::exit(0);
    })?;
    std::thread::Builder::new().spawn(|| {
        loop {
            std::thread::sleep(PULSE_EVERY);
            if HAS_MOVED.swap(false, Ordering::Relaxed) {
                send(&Message::Pulse(UNITS.swap(0, Ordering::Relaxed)));
            }
        }
    })?;
    let ended = dock.and_then(|dock| {
        Ok(Engine {
            description: plan.filesystem.describe()?,
            plan,
            dock,
            is_trusted: false.into(),
        })
    });
    send(&Message::Finished(
        ended
            .map_err(Error::from)
            .and_then(|engine| engine.run())
            .err()
            .map(|error| error.to_string()),
    ));
    Ok(())
}

impl Engine {
    fn run(&self) -> Result<(), Error> {
        let task = &self.plan.task;
        self.attempt(task.name(), || match task {
            Task::Crash(task) => crash::crash(self, task),
            Task::Log(task) => crash::logged(self, task),
            Task::Errors(task) => crash::errors(self, task),
            Task::Full => full::full(self),
            Task::Fixtures(task) => fixtures::fixtures(self, task),
            Task::Roundtrip(peer) => roundtrip::roundtrip(self, peer.as_ref()),
            Task::Tree(task) => tree::tree(self, task),
            Task::Run(words) => exercise::exercise(self, words),
            Task::Fuzz(_) | Task::Matrix(_) | Task::Boot => {
                Err(Error::Empty("an agent does that".to_owned()))
            }
        })
    }

    /// Does `work`. If the filesystem fails it, that is a check whose id starts with `part`.
    pub(crate) fn attempt(
        &self,
        part: &str,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Err(error) = work() else { return Ok(()) };
        let (step, said) = error.into_step()?;
        self.dock.require_room()?;
        if !self.is_trusted.load(Ordering::Relaxed) {
            return Err(Error::Untrusted(format!("the {step} failed: {said}")));
        }
        check(failure(
            format!("{part}/{}", step.replace("'s", "").replace(' ', "-")),
            &format!("the {step} failed"),
            &said,
        ));
        Ok(())
    }

    /// Says that the controls have held.
    pub(crate) fn trust(&self) {
        self.is_trusted.store(true, Ordering::Relaxed);
        send(&Message::Trusted);
    }

    pub(crate) fn random(&self, purpose: &str) -> Random {
        Random::new(Seed(self.plan.seed), purpose)
    }

    /// The size of a volume for a test that wants `least` bytes.
    pub(crate) fn size(&self, least: u64) -> u64 {
        self.plan.filesystem.size_for(&self.description, least)
    }

    /// Fails unless the scratch space can take `bytes` more.
    pub(crate) fn require_room(&self, bytes: u64) -> Result<(), Error> {
        let room = rustix::fs::statvfs(self.dock.dir())
            .map_err(|cause| self.dock.unusable(cause.into()))?;
        let (needed, free) = ((bytes >> 20) + 64, room.f_bfree.saturating_mul(room.f_frsize) >> 20);
        if room.f_blocks > 0 && free < needed {
            Err(Error::NoRoom { needed, free })
        } else {
            Ok(())
        }
    }

    /// An empty volume on `disks` disks of `size` bytes in the scratch space, which is not mounted.
    pub(crate) fn volume(&self, size: u64, disks: usize) -> Result<Volume, Error> {
        let disks = (0..disks).map(|_| Disk::create(&self.dock, &self.dock.path("image"), size));
        let mut volume =
            Volume::new(&self.dock, &self.plan.filesystem, disks.collect::<Result<_, _>>()?)?;
        volume.format()?;
        advance(0);
        Ok(volume)
    }

    /// A read-only filesystem that holds `tree`.
    pub(crate) fn pack(&self, tree: &Path) -> Result<Volume, Error> {
        Ok(Volume::pack(&self.dock, &self.plan.filesystem, tree, &self.dock.path("image"))?)
    }

    /// Requires a read-only filesystem to take one file, satisfy a checker that is not blind, and mount.
    pub(crate) fn try_packing(&self) -> Result<(), Error> {
        let tree = self.dock.make_dir("tree")?;
        std::fs::write(tree.join("probe"), "probe").map_err(|cause| self.dock.unusable(cause))?;
        let mut volume = self.pack(&tree)?;
        self.try_checker(&mut volume, "control/checker")?;
        Ok(volume.mount().and_then(|()| volume.unmount())?)
    }

    /// Requires an empty `volume` to mount, take a file, unmount and satisfy a checker that is not blind.
    pub(crate) fn try_out(&self, volume: &mut Volume) -> Result<(), Error> {
        volume.mount()?;
        let probe = volume.dir.join("probe");
        std::fs::write(&probe, "probe")
            .and_then(|()| std::fs::remove_file(&probe))
            .during("first write")?;
        volume.unmount()?;
        self.try_checker(volume, "control/checker")
    }

    /// Requires the checker to accept `volume`, and to reject a copy with damaged headers.
    pub(crate) fn try_checker(&self, volume: &mut Volume, id: &str) -> Result<(), Error> {
        volume.try_checker(&self.dock)?.into_iter().for_each(check);
        if volume.description.has_checker() {
            let several = if volume.disks.len() > 1 { " on several devices" } else { "" };
            check(checker_holds(id, &volume.description, several));
        } else {
            say(id, Status::Skipped, NO_CHECKER);
        }
        Ok(())
    }
}

/// The pass of a checker's control, on a volume that is as `manner` says.
pub(crate) fn checker_holds(id: &str, description: &Description, manner: &str) -> Check {
    let name = &description.name;
    let message = format!(
        "the checker of {name} accepts a sound volume{manner}, and rejects a copy with a damaged header"
    );
    Check::new(id, Status::Pass, message)
}

/// A failure whose message ends with the first line of what was `said`. The rest is its excerpt.
pub(crate) fn failure(id: String, headline: &str, said: &str) -> Check {
    const MOST_LINES: usize = 20;
    let mut lines = said.lines().filter(|line| !line.trim().is_empty());
    let mut check =
        Check::new(id, Status::Fail, format!("{headline}: {}", lines.next().unwrap_or_default()));
    check.detail.excerpt = lines.by_ref().take(MOST_LINES).map(str::to_owned).collect();
    check.detail.excerpt.extend(
        Some(lines.count()).filter(|&more| more > 0).map(|more| format!("and {more} more")),
    );
    check
}
