//! [`CrashTest`]: the builder that tests a workload, a recovery and a check under crashes and
//! faults.

mod outcome;
mod report;
mod report_builder;
mod run;
mod runner;
mod step;
mod watchdog;

use std::fmt;
use std::io::Write;
use std::time::Duration;

use brownout_explore::{ExploreOptions, FileRoleOptions};
use brownout_model::DamageKind;

pub use self::outcome::{IllegalNamespace, Outcome, Refusal, Role, StepResult};
pub use self::report::{Finding, Report, Verdict};
use self::runner::UserSteps;
use crate::sim::SimConfig;
use crate::{FaultKind, Model, SimFs};

/// The faults injected by default: the errors and short transfers that a correct program must
/// handle.
const DEFAULT_FAULTS: [FaultKind; 8] = [
    FaultKind::Eio,
    FaultKind::Enospc,
    FaultKind::Edquot,
    FaultKind::Eacces,
    FaultKind::Eintr,
    FaultKind::Enomem,
    FaultKind::ShortRead,
    FaultKind::ShortWrite,
];

/// Simulates power loss throughout a workload, and checks that the program recovers from each
/// crash.
///
/// | Stage | What it does |
/// |---|---|
/// | Controls | The check must accept the uncrashed result, and reject a damaged result |
/// | Crashes | The power fails before and after each operation, and loses what the [`Model`] allows |
/// | Faults | The workload runs again with one call failing, either once or persistently, and is crashed again |
/// | Second crashes | The recovery is crashed, and then runs again |
/// | Restarts | The workload is killed, or ends after a fault such as a failed sync. The recovery reads its unsynced changes, and then the power fails. The pages of a failed sync are tried both cached and evicted |
/// | Faults in recovery | The recovery runs with one call failing, and the check follows. If the recovery returns an error or panics, it first runs again with no fault |
/// | Damage at rest | Only if you [ask for it](Self::inject): a stored file is damaged, and the recovery must report that or return the right data |
///
/// Under a fault, the workload and the recovery may return an error or panic. They must not
/// acknowledge data that is then lost, damage existing data, or run forever.
///
/// Each closure runs many times, so it should depend only on the filesystem that it is given.
/// Threads that a closure starts should end when it returns, or when the value that it returns is
/// dropped. If the workload's filesystem is still in use one second after the workload returns, the
/// test gives a warning. Thread scheduling is not controlled, so a test with threads may not repeat
/// exactly.
///
/// The check may write. Have it commit once more, reopen the store and read it back. That catches a
/// recovery that leaves the store unfit for the next write, for example by keeping the torn end of
/// a log.
///
/// ```
/// use brownout_sim::{CrashTest, Fs, Outcome, Refusal, Role};
///
/// let report = CrashTest::new(
///     |fs| {
///         for balance in [90, 80] {
///             fs.publish("balance", format!("{balance};"))?;
///             fs.acknowledge(balance);
///         }
///         Ok(())
///     },
///     |fs| match fs.read_to_string("balance")?.strip_suffix(';') {
///         Some(digits) => Ok(digits.parse::<u32>()?),
///         None => Err(Refusal::new("Unterminated").into()),
///     },
///     |balance, fs| {
///         let done = [100, 90, 80].iter().position(|&known| known == balance).ok_or("invented")?;
///         Outcome::of_prefix(&[90, 80], &[90, 80][..done], fs.acknowledged().len())
///     },
/// )
/// .setup(|fs| Ok(fs.write("balance", "100;")?))
/// .role(Role::MutableAuthority, "balance")
/// .run();
/// assert!(report.is_exhaustive() && report.committed() > 0 && report.rolled_back() > 0);
/// ```
///
/// # Limits
///
/// One run of a closure may make 2,000,000 calls and 1,000,000 changes, write 1 GiB, and hit
/// 100,000 faults. Past any of those limits, or its [timeout](Self::timeout), its next filesystem
/// call unwinds it. A closure that blocks without making another call cannot be stopped: after a
/// minute, a message on stderr names it.
///
/// The test needs `panic = "unwind"`. The first test in a process wraps the panic hook to silence
/// panics in these closures, though not in threads that they start. A finding names the line that
/// called the filesystem, which for a buffered write is in the standard library.
#[must_use = "nothing is tested until `run` is called"]
pub struct CrashTest<'a, T> {
    steps: UserSteps<'a, T>,
    settings: SimConfig,
    seed: Option<u64>,
    options: ExploreOptions,
    /// Whether the user called [`Self::inject`], rather than taking the default faults.
    has_explicit_faults: bool,
    roles: FileRoleOptions,
    /// Globs for the types of refusal that are allowed.
    allowed_refusals: Vec<String>,
    integrity_only: bool,
    deny_warnings: bool,
    timeout: Option<Duration>,
    jobs: usize,
}

impl<'a, T> CrashTest<'a, T> {
    /// Creates a test from its three steps.
    ///
    /// - `workload` changes the files, and calls [`SimFs::acknowledge`] wherever your program would
    ///   tell a user that their data is safe.
    /// - `recover` opens the files after a crash, as your program does on start-up. The value that
    ///   it returns cannot borrow the filesystem, but may hold a clone of it. It may also commit
    ///   and acknowledge new work: see [`SimFs::acknowledged_in_recovery`].
    /// - `check` verifies the recovered data. It is given that value and the filesystem, whose
    ///   [`acknowledged`](SimFs::acknowledged) lists everything that was promised before the crash.
    ///   It rejects a state by returning an error or by panicking, and accepts one by returning
    ///   `Ok(())` or an [`Outcome`]. Faults are never injected into the check.
    pub fn new<O: Into<Outcome>>(
        workload: impl Fn(&SimFs) -> StepResult + Sync + 'a,
        recover: impl Fn(&SimFs) -> StepResult<T> + Sync + 'a,
        check: impl Fn(T, &SimFs) -> StepResult<O> + Sync + 'a,
    ) -> Self {
        let check = Box::new(move |recovered: T, fs: &SimFs| check(recovered, fs).map(Into::into));
        let (workload, recover) = (Box::new(workload), Box::new(recover));
        Self {
            steps: UserSteps { setup: None, workload, recover, check },
            settings: SimConfig::default(),
            seed: None,
            options: ExploreOptions {
                inject: DEFAULT_FAULTS.into_iter().filter_map(FaultKind::as_call_fault).collect(),
                depth: Some(2),
                ..ExploreOptions::default()
            },
            has_explicit_faults: false,
            roles: FileRoleOptions::default(),
            allowed_refusals: Vec::new(),
            integrity_only: false,
            deny_warnings: false,
            timeout: None,
            jobs: 1,
        }
    }

    /// Prepares the files that the workload starts from. Everything that `setup` leaves is durable.
    pub fn setup(mut self, setup: impl Fn(&SimFs) -> StepResult + Sync + 'a) -> Self {
        self.steps.setup = Some(Box::new(setup));
        self
    }

    /// Sets which states a crash may leave. The default is [`Model::Posix`].
    pub fn model(mut self, model: Model) -> Self {
        self.settings.model = model;
        self
    }

    /// Makes appended sectors that never reached the disk hold garbage after a crash, instead of
    /// zeros.
    pub fn stale_garbage(mut self) -> Self {
        self.settings.stale_garbage = true;
        self
    }

    /// Sets the kinds of fault to inject, or none with `[]`. The default is every error, short
    /// reads and short writes.
    ///
    /// After a lying sync the check is given no acknowledgements, and a state that it rejects is a
    /// failure. A correct program may rely on a sync that succeeded, so inject lying syncs only if
    /// your program promises to stay consistent on a disk that ignores them.
    ///
    /// [`FaultKind::BitFlip`] and the kinds after it damage one stored file before the recovery, in
    /// bytes that the recovery reads. The recovery may then return any error or panic, and the
    /// check may return any [`Refusal`]. A hang, or a recovered value that the check rejects, is a
    /// failure. Dropping only a damaged last commit, like a torn write, is a failure with its own
    /// id, `crash/damage/KIND/last-commit/PATH`. A recovery that trusts a damaged length may fail
    /// to allocate memory, which aborts the test process.
    pub fn inject(mut self, kinds: impl IntoIterator<Item = FaultKind>) -> Self {
        let kinds: Vec<FaultKind> = kinds.into_iter().collect();
        self.options.inject = kinds.iter().filter_map(|kind| kind.as_call_fault()).collect();
        self.options.damage = DamageKind::ALL.into();
        self.options
            .damage
            .retain(|damage| kinds.iter().any(|kind| kind.as_damage() == Some(*damage)));
        Self { has_explicit_faults: true, ..self }
    }

    /// Sets the number of consecutive crashes, from 1 to 8. The default is 2, which also crashes
    /// the recovery. Each crash but the last may be a kill, which loses nothing and makes nothing
    /// durable.
    pub fn depth(mut self, crashes: u32) -> Self {
        self.options.depth = Some(crashes);
        self
    }

    /// Limits the number of distinct crash states over all stages. By default each stage checks
    /// 2,000, or more if the [coverage floor](Self::min_coverage) needs them.
    ///
    /// The states most likely to fail are checked first. States that are checked to shrink a
    /// failure or to verify its fix do not count towards the limit.
    pub fn max_states(mut self, states: u64) -> Self {
        self.options.max_states = Some(states);
        self
    }

    /// Stops the test this long after the workload's first run. A test with a time limit does not
    /// repeat exactly.
    pub fn max_time(mut self, time: Duration) -> Self {
        self.options.max_time = Some(time);
        self
    }

    /// Allows a pass once `percent` of the coverage floor has been tried. The default is 100.
    ///
    /// The coverage floor is the minimum that a pass needs: the simple losses and torn writes at
    /// each kind of crash point, and each kind of fault at the calls to which it applies. If
    /// [`Self::max_states`] or [`Self::max_time`] ends a test below the floor, the verdict is
    /// could-not-run and the report says how much more is needed.
    pub fn min_coverage(mut self, percent: u8) -> Self {
        self.options.min_coverage = Some(percent);
        self
    }

    /// Sets the seed, which is otherwise random. The environment variable `BROWNOUT_SEED` overrides
    /// it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Gives a role to the files that `glob` matches. Roles are verified after recovery, in
    /// addition to the check.
    ///
    /// Globs are relative to the root. A `*` also matches `/`, and a directory matches everything
    /// in it.
    pub fn role(mut self, role: Role, glob: impl Into<String>) -> Self {
        self.roles.roles.push((role.to_internal(), glob.into()));
        self
    }

    /// Declares a group of files that must change together. After recovery they must all be as they
    /// were at one moment: the start, an acknowledgement or the end. Leave out any file that the
    /// recovery rewrites.
    pub fn generation(mut self, globs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.roles.generations.push(globs.into_iter().map(Into::into).collect());
        self
    }

    /// Accepts a state for which the program returns a [`Refusal`] of one of these types. Each is a
    /// glob, so `"*"` allows every type.
    ///
    /// The check never sees the data of a refused state, so acknowledged data may be lost in it.
    /// Allow only the refusals in your program's contract: a type such as "corrupt" would excuse a
    /// missing sync. With `"*"`, a refusal after an acknowledgement makes the verdict
    /// could-not-run.
    pub fn allow_refusals(mut self, kinds: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.allowed_refusals.extend(kinds.into_iter().map(Into::into));
        self
    }

    /// Declares that the test covers only consistency, and not durability.
    ///
    /// Without this, the verdict is could-not-run if the workload acknowledges and nothing reads
    /// the acknowledgements, or if the check reads them and the workload makes none. Either is
    /// probably a mistake.
    pub fn integrity_only(self) -> Self {
        Self { integrity_only: true, ..self }
    }

    /// Makes a warning fail the test.
    pub fn deny_warnings(self) -> Self {
        Self { deny_warnings: true, ..self }
    }

    /// Sets the time after which a step counts as hung. The default is 20 times its usual time, and
    /// at least 5 seconds.
    pub fn timeout(self, time: Duration) -> Self {
        Self { timeout: Some(time), ..self }
    }

    /// Runs steps on this many threads, from 1 to 1,024. The results do not depend on it. The
    /// default is 1, which uses the test's own thread.
    pub fn jobs(self, threads: usize) -> Self {
        Self { jobs: threads, ..self }
    }

    /// Runs the test. Any warnings go to stderr.
    ///
    /// # Panics
    ///
    /// If a state fails or the test could not run. The panic message is the whole report.
    #[track_caller]
    pub fn run(&self) -> Report {
        let report = self.explore();
        assert!(matches!(report.verdict(), Verdict::Pass | Verdict::Warn), "\n{report}");
        if report.verdict() == Verdict::Warn {
            // The test harness hides what a passing test prints with `eprintln!`.
            let _ = write!(std::io::stderr(), "{report}");
        }
        report
    }

    /// Runs the test and returns its report, without panicking on a failure.
    #[must_use = "a failure is only reported here: look at its verdict, or call `run`"]
    pub fn explore(&self) -> Report {
        run::run_test(self)
    }
}

impl<T> fmt::Debug for CrashTest<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("CrashTest")
            .field("model", &self.settings.model)
            .field("seed", &self.seed)
            .finish_non_exhaustive()
    }
}
