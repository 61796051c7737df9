//! The one call that tests a workload, a recovery and a check.

mod outcome;
mod report;
mod rig;
mod running;
mod step;
mod transcript;
mod watchdog;

use std::fmt;
use std::io::Write;
use std::time::Duration;

use brownout_explore::{Exploring, Roles};

pub use self::outcome::{IllegalNamespace, Outcome, Refusal, Role, StepResult};
pub use self::report::{Finding, Report, Verdict};
use self::rig::Steps;
use crate::sim::Settings;
use crate::{FaultKind, Model, SimFs};

/// What a correct program must outlive.
const HONEST_FAULTS: [FaultKind; 8] = [
    FaultKind::Eio,
    FaultKind::Enospc,
    FaultKind::Edquot,
    FaultKind::Eacces,
    FaultKind::Eintr,
    FaultKind::Enomem,
    FaultKind::ShortRead,
    FaultKind::ShortWrite,
];

/// Crashes a workload in every way that it can, and checks what recovery makes of each.
///
/// | Stage | What it does |
/// |---|---|
/// | Controls | The check must accept the uncrashed result, and reject a damaged one |
/// | Crashes | The power fails before and after each operation, and loses what the [`Model`] allows |
/// | Faults | The workload runs again with one call failing, once or from then on, and is crashed again |
/// | Second crashes | The recovery is crashed, and runs again |
/// | Faults in recovery | If it reports success the check runs at once. If it fails or panics, it first runs again with no fault |
///
/// Under a fault a step may return an error or panic. What it may not do is acknowledge what is
/// then lost, damage what was there, or go on for ever.
///
/// Each closure runs many times, so it should depend on nothing but the filesystem that it is given.
/// Threads that it starts should end with it, or with the value that it returns: a workload whose
/// filesystem is still held a second after it has returned gets a warning. Their order is not
/// controlled, so a test with threads may not repeat exactly.
///
/// The check may write. Have it commit once more, reopen and read, to catch a recovery that leaves
/// the store unfit for the next write, as by keeping the torn end of a log.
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
/// One run of a step may make 2,000,000 calls and 1,000,000 changes, write 1 GiB, and meet 100,000
/// faults. Past that, or its [time](Self::timeout), it is unwound out of its next call. A step that
/// blocks with no further call cannot be stopped: after a minute, stderr says which it is.
///
/// Panics must unwind. The first test wraps the process's panic hook, to keep it quiet about the
/// panics of these closures, though not of threads that they start. A finding names the line that
/// called the filesystem, which for a buffered write is in the standard library.
#[must_use = "nothing is tested until `run` is called"]
pub struct CrashTest<'a, T> {
    steps: Steps<'a, T>,
    settings: Settings,
    seed: Option<u64>,
    exploring: Exploring,
    /// Whether the user chose the faults.
    chose_faults: bool,
    roles: Roles,
    /// Globs for the types of refusal that are accepted.
    refusals: Vec<String>,
    integrity_only: bool,
    deny_warnings: bool,
    timeout: Option<Duration>,
    jobs: usize,
}

impl<'a, T> CrashTest<'a, T> {
    /// A test of three steps.
    ///
    /// - `workload` changes the files, and calls [`SimFs::acknowledge`] wherever it would tell a user that their data is safe.
    /// - `recover` opens the files after a crash, as your program does on start-up. What it returns
    ///   cannot borrow the filesystem, but may keep a clone.
    /// - `check` is the invariant. It gets that value and the filesystem, whose
    ///   [`acknowledged`](SimFs::acknowledged) is all that was promised before the crash. It rejects
    ///   by returning an error or by panicking, and accepts with `Ok(())` or an [`Outcome`]. No fault strikes it.
    pub fn new<O: Into<Outcome>>(
        workload: impl Fn(&SimFs) -> StepResult + Sync + 'a,
        recover: impl Fn(&SimFs) -> StepResult<T> + Sync + 'a,
        check: impl Fn(T, &SimFs) -> StepResult<O> + Sync + 'a,
    ) -> Self {
        let check = Box::new(move |recovered: T, fs: &SimFs| check(recovered, fs).map(Into::into));
        Self {
            steps: Steps {
                setup: None,
                workload: Box::new(workload),
                recover: Box::new(recover),
                check,
            },
            settings: Settings::default(),
            seed: None,
            exploring: Exploring {
                inject: HONEST_FAULTS.map(FaultKind::inner).into(),
                depth: Some(2),
                ..Exploring::default()
            },
            chose_faults: false,
            roles: Roles::default(),
            refusals: Vec::new(),
            integrity_only: false,
            deny_warnings: false,
            timeout: None,
            jobs: 1,
        }
    }

    /// Prepares the files that the workload starts from. All that it leaves is durable.
    pub fn setup(mut self, setup: impl Fn(&SimFs) -> StepResult + Sync + 'a) -> Self {
        self.steps.setup = Some(Box::new(setup));
        self
    }

    /// Sets which states a crash may leave. The default is [`Model::Posix`].
    pub fn model(mut self, model: Model) -> Self {
        self.settings.model = model;
        self
    }

    /// Makes appended sectors that never arrived hold garbage, and not zeros.
    pub fn stale_garbage(mut self) -> Self {
        self.settings.stale_garbage = true;
        self
    }

    /// Sets the faults to inject. `[]` is none, and the default is every error and both short transfers.
    ///
    /// After a sync that lies, the check is given no acknowledgements, and a state that it rejects is
    /// a failure. A correct program may rely on a sync that succeeded, so name those kinds only for
    /// a program that promises to stay consistent on such a disk.
    pub fn inject(mut self, kinds: impl IntoIterator<Item = FaultKind>) -> Self {
        self.exploring.inject = kinds.into_iter().map(FaultKind::inner).collect();
        Self { chose_faults: true, ..self }
    }

    /// Sets how many crashes come in a row, from 1 to 8. The default is 2: the recovery is crashed too.
    pub fn depth(mut self, crashes: u32) -> Self {
        self.exploring.depth = Some(crashes);
        self
    }

    /// Sets the most distinct states, which the stages share. By default each has 2,000, and more
    /// if the [coverage floor](Self::min_coverage) needs it.
    ///
    /// The likeliest to fail come first. Shrinking a failure and trying its fix check more.
    pub fn max_states(mut self, states: u64) -> Self {
        self.exploring.max_states = Some(states);
        self
    }

    /// Stops this long after the workload's first run. How far that gets does not repeat exactly.
    pub fn max_time(mut self, time: Duration) -> Self {
        self.exploring.max_time = Some(time);
        self
    }

    /// Accepts a pass once `percent` of the coverage floor has been tried. The default is 100.
    ///
    /// The floor is the least that a pass needs: the simple losses and torn writes at each kind of
    /// crash point, and each kind of fault at the calls that it can strike. If [`Self::max_states`]
    /// or [`Self::max_time`] ends a test below it, the test could not run, and says what it needs.
    pub fn min_coverage(mut self, percent: u8) -> Self {
        self.exploring.min_coverage = Some(percent);
        self
    }

    /// Fixes the seed, which is otherwise new each time. The variable `BROWNOUT_SEED` overrides both.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Gives a role to the files that `glob` matches. It is judged after recovery, besides the check.
    ///
    /// Globs are from the root. A `*` also matches `/`, and a directory covers all that is in it.
    pub fn role(mut self, role: Role, glob: impl Into<String>) -> Self {
        self.roles.roles.push((role.inner(), glob.into()));
        self
    }

    /// Groups files that change together. After recovery they must all be as they were at one
    /// moment: the start, an acknowledgement or the end. Leave out any that recovery rewrites.
    pub fn generation(mut self, globs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.roles.generations.push(globs.into_iter().map(Into::into).collect());
        self
    }

    /// Accepts a state that is answered with a [`Refusal`] of one of these types. Each is a glob, so `"*"` is any.
    ///
    /// No check sees such a state, so whatever was acknowledged may be lost in it. Allow only what your
    /// program's contract does: a type such as "corrupt" would excuse a missing sync. With `"*"`, a
    /// refusal after an acknowledgement is could-not-run.
    pub fn allow_refusals(mut self, kinds: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.refusals.extend(kinds.into_iter().map(Into::into));
        self
    }

    /// Says that durability is not being tested.
    ///
    /// Without this, a test cannot run if its workload acknowledges and nothing looks at that, or if
    /// its check looks and the workload never acknowledges. Either is most likely a slip.
    pub fn integrity_only(self) -> Self {
        Self { integrity_only: true, ..self }
    }

    /// Makes a warning fail the test.
    pub fn deny_warnings(self) -> Self {
        Self { deny_warnings: true, ..self }
    }

    /// Sets when a run has hung. The default is 20 times its usual time, and at least 5 seconds.
    pub fn timeout(self, time: Duration) -> Self {
        Self { timeout: Some(time), ..self }
    }

    /// Runs steps on this many threads, from 1 to 1,024. No result depends on it. The default is 1: the test's own.
    pub fn jobs(self, threads: usize) -> Self {
        Self { jobs: threads, ..self }
    }

    /// Runs the test. Any warnings go to stderr.
    ///
    /// # Panics
    ///
    /// With the whole report, if a state fails or the test could not run.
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

    /// Runs the test, and leaves the verdict to you.
    #[must_use = "a failure is only reported here: look at its verdict, or call `run`"]
    pub fn explore(&self) -> Report {
        running::explore(self)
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
