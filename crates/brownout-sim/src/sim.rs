//! The in-memory filesystem.
//!
//! It keeps the tree that a program sees, and the operations that led there from a durable one.
//! Those are a trace like the recorder's, so the one model says what a crash can leave.

mod calls;
mod disk;
mod errors;
mod fault;
mod file;
mod handles;
mod history;
mod injector;
mod leash;
mod projection;
mod settings;
mod under_test;
mod walk;

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use brownout_base::{Random, Seed};
use brownout_model::{
    Attrs, Budget, Change, Durability, Focus, Tree, Visited, explore, random_crash,
};

use self::disk::Disk;
pub use self::fault::{Fault, FaultKind, Injection};
pub use self::file::SimFile;
use self::history::History;
use self::projection::Placed;
pub use self::settings::Model;
pub(crate) use self::settings::Settings;
pub(crate) use self::under_test::Purpose;
pub(crate) use self::walk::os_string;

/// What a power loss takes, of all that is not durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Crash {
    /// All of it.
    LoseAll,
    /// None of it: all happened to reach the disk. When only the process dies nothing becomes durable,
    /// and that is [`SimFs::fork`].
    LoseNothing,
    /// Some of it, as this seed decides. Writes may be torn and reordered.
    Seeded(u64),
}

/// A filesystem in memory that can lose power and fail.
///
/// It begins as an empty root, which is also its working directory. Results and kinds of error are
/// those of Linux, on every platform. It has no permissions and no times. Directories list in an
/// order that is repeatable and is not sorted.
///
/// A clone is another handle on the same files, for another thread or for your engine to keep.
/// [`fork`](Self::fork) and [`crash`](Self::crash) give copies.
///
/// ```
/// use brownout_sim::{Call, Crash, Fault, FaultKind, Fs, SimFs};
///
/// let fs = SimFs::new();
/// fs.publish("config", "old")?;
///
/// // The disk says that the directory is synced, and it is not.
/// let lie = fs.inject(Fault::new(FaultKind::LyingDirSync));
/// fs.publish("config", "new")?;
/// assert_eq!(lie.fired(), 1);
///
/// assert_eq!(fs.crash(Crash::LoseAll).read("config")?, b"old");
/// assert_eq!(fs.read("config")?, b"new", "the original runs on");
///
/// fs.inject(Fault::new(FaultKind::Eio).on(Call::Metadata).path("config").lasting());
/// assert!(fs.exists("config").is_err(), "unknown is not absent");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct SimFs(Arc<Shared>);

struct Shared {
    disk: Mutex<Disk>,
    unlocked: Condvar,
}

impl SimFs {
    /// An empty one, under [`Model::Posix`] and with the seed 0.
    pub fn new() -> Self {
        let tree = Tree::new(Attrs::default());
        Self::of(Disk::new(tree.clone(), History::new(Placed::new(tree)), Settings::default()))
    }

    /// Sets which states its crashes may leave. Call it before any change is made.
    ///
    /// # Panics
    ///
    /// As the other `with_` methods do, if it has a clone or an open file, whose settings would change too.
    #[must_use]
    #[track_caller]
    pub fn with_model(self, model: Model) -> Self {
        self.own_disk().settings.model = model;
        self
    }

    /// Makes appended sectors that never arrived hold garbage after a crash, and not zeros.
    #[must_use]
    #[track_caller]
    pub fn with_stale_garbage(self) -> Self {
        self.own_disk().settings.stale_garbage = true;
        self
    }

    /// Sets the seed for the faults that are injected from now on.
    #[must_use]
    #[track_caller]
    pub fn with_seed(self, seed: u64) -> Self {
        self.own_disk().settings.seed = seed;
        self
    }

    /// Its seed. In a [`CrashTest`](crate::CrashTest) that is the test's, so a workload that draws its choices from it replays.
    pub fn seed(&self) -> u64 {
        self.disk().settings.seed
    }

    /// Records a promise to the user, such as `"committed 7"`. Every crash from now on must keep it.
    ///
    /// # Panics
    ///
    /// If `line` is more than one line, or in any step but the workload of a [`CrashTest`](crate::CrashTest).
    #[track_caller]
    pub fn acknowledge(&self, line: impl fmt::Display) {
        let line = line.to_string();
        assert!(
            !line.contains('\n'),
            "an acknowledgement must be one line, and this is not: {line:?}"
        );
        let is_allowed = self.disk().purpose.is_none_or(|purpose| purpose == Purpose::Workload);
        assert!(
            is_allowed,
            "only the workload can acknowledge. Use `acknowledged` to see what it did"
        );
        // It fails only in a run that is being ended for going on too long.
        if let Ok(mut disk) = self.enter() {
            disk.acknowledge(line);
        }
    }

    /// All that has been [acknowledged](Self::acknowledge), oldest first. After a crash, all that was before it.
    pub fn acknowledged(&self) -> Vec<String> {
        let mut disk = self.disk();
        disk.acks.were_read = true;
        disk.acks.lines()
    }

    /// Makes everything durable, as `sync` does. No fault strikes it.
    #[track_caller]
    pub fn sync_everything(&self) {
        let mut disk = self.disk();
        disk.caller = Location::caller();
        disk.note("sync", Change::SyncAll);
    }

    /// Arms `fault`. Any number can be armed: each counts its own calls and draws its own chances,
    /// and where two would strike one call, the older does.
    ///
    /// # Panics
    ///
    /// In the set-up of a [`CrashTest`](crate::CrashTest), which hands on its files and nothing else.
    #[track_caller]
    pub fn inject(&self, fault: Fault) -> Injection {
        let is_lost = self.disk().purpose == Some(Purpose::Setup);
        assert!(
            !is_lost,
            "a fault would end with the set-up. Inject it in the workload or the recovery"
        );
        let mut disk = self.disk();
        let seed = Seed(disk.settings.seed);
        disk.injector.arm(fault, seed)
    }

    /// An independent copy, in constant time. What is at risk here is at risk there, as when a process is killed.
    ///
    /// Like the result of a crash, it has no open files, no locks and no faults.
    #[must_use = "the original is not changed"]
    pub fn fork(&self) -> Self {
        let disk = self.disk();
        Self::of(disk.successor(disk.tree.clone(), disk.history.clone()))
    }

    /// The filesystem as it would be found if the power failed now. This one runs on.
    ///
    /// It costs as much as the operations since the oldest that is not durable, however much is stored.
    #[must_use = "the original is not changed"]
    pub fn crash(&self, how: Crash) -> Self {
        let mut disk = self.disk();
        let projection = disk.project();
        let (durability, now) = (
            Durability::new(&projection.timeline, disk.settings.rules()),
            projection.timeline.end(),
        );
        let crash = match how {
            Crash::LoseAll => durability.crash(now, &durability.pending(now)),
            Crash::LoseNothing => durability.crash(now, &[]),
            Crash::Seeded(seed) => {
                random_crash(&durability, now, &mut Random::new(Seed(seed), "crash"))
            }
        };
        Self::of(disk.after(projection.restore(&durability.state(&crash).tree)))
    }

    /// The distinct states that a power loss now could leave, the likeliest to show a bug first.
    ///
    /// It stops at `most`, or where a vast space yields no more. Use a [`CrashTest`](crate::CrashTest) to be told whether that was all.
    ///
    /// # Panics
    ///
    /// If `most` is 0.
    #[must_use = "the original is not changed"]
    #[track_caller]
    pub fn crash_states(&self, most: usize) -> Vec<Self> {
        assert!(most > 0, "with no states there would be nothing to check: ask for at least 1");
        let mut disk = self.disk();
        let (projection, mut states) = (disk.project(), Vec::new());
        let budget = Budget { states: most as u64, seed: Seed(disk.settings.seed) };
        let durability = Durability::new(&projection.timeline, disk.settings.rules());
        explore(
            &durability,
            &Focus::default().at_end(&projection.timeline),
            budget,
            |_, state, _| {
                states.push(Self::of(disk.after(projection.restore(&state.tree))));
                Visited::New
            },
        );
        states
    }

    fn of(disk: Disk) -> Self {
        Self(Arc::new(Shared { disk: Mutex::new(disk), unlocked: Condvar::new() }))
    }

    #[track_caller]
    fn own_disk(&self) -> MutexGuard<'_, Disk> {
        assert!(
            !self.is_shared(),
            "this filesystem is shared, so its settings cannot change. Set them on a new one, a fork, or the `CrashTest`"
        );
        self.disk()
    }

    fn disk(&self) -> MutexGuard<'_, Disk> {
        // None of the user's code runs under this lock, so a panic leaves nothing half done.
        self.0.disk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Begins one of the user's calls, unless their run has gone on too long.
    #[track_caller]
    fn enter(&self) -> std::io::Result<MutexGuard<'_, Disk>> {
        let mut disk = self.disk();
        disk.caller = Location::caller();
        if disk.leash.as_mut().is_none_or(leash::Leash::allows_call) {
            return Ok(disk);
        }
        drop(disk);
        Err(leash::snap())
    }
}

impl Default for SimFs {
    fn default() -> Self {
        Self::new()
    }
}

/// Shows each path, with the size of each file.
impl fmt::Debug for SimFs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tree = self.disk().tree.clone();
        let mut paths = tree.paths();
        paths.sort_unstable();
        let describe = |inode| match tree.content(inode) {
            Some(content) => format!("{} bytes", content.size()),
            None => if tree.is_dir(inode) { "directory" } else { "symbolic link" }.to_owned(),
        };
        out.debug_map()
            .entries(paths.into_iter().map(|(path, _, inode)| (path, describe(inode))))
            .finish()
    }
}
