//! Runs the user's closures for the explorer, each on a fresh [`SimFs`].

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use brownout_explore::{
    CheckInput, CheckMode, CheckResult, Error, FaultedRecovery, FileDigests, GlobList,
    ObservedReads, RecordedRun, RecoveryOutcome, Runner, WorkloadRun, fault_clause, file_digests,
};
use brownout_model::{Fault, FileTree, ReadCounts, RecordMode};
use bytes::Bytes;

use super::step::{StepError, run_step};
use super::watchdog::RunnerHeartbeat;
use super::{Outcome, StepResult};
use crate::SimFs;
use crate::sim::{SimConfig, TestStep};

/// How long the workload's threads may keep using the filesystem after the workload returns.
const THREAD_EXIT_TIMEOUT: Duration = Duration::from_secs(1);

type StepFn<'a, R> = Box<dyn Fn(&SimFs) -> StepResult<R> + Sync + 'a>;
type CheckFn<'a, T> = Box<dyn Fn(T, &SimFs) -> StepResult<Outcome> + Sync + 'a>;

/// The user's closures: the set-up, the workload, the recovery and the check.
pub(super) struct UserSteps<'a, T> {
    pub(super) setup: Option<StepFn<'a, ()>>,
    pub(super) workload: StepFn<'a, ()>,
    pub(super) recover: StepFn<'a, T>,
    pub(super) check: CheckFn<'a, T>,
}

/// What the user's closures have been seen to do, shared by all runners.
#[derive(Default)]
pub(super) struct ObservedBehaviour {
    pub(super) reads_acks: AtomicBool,
    /// Whether the workload never releases its filesystem, so that waiting for it is pointless.
    pub(super) leaks_filesystem: AtomicBool,
}

/// The library's [`Runner`], which calls the user's closures on simulated filesystems.
pub(super) struct ClosureRunner<'a, T> {
    pub(super) steps: &'a UserSteps<'a, T>,
    pub(super) settings: SimConfig,
    /// The types of refusal that are allowed.
    pub(super) allowed_refusals: &'a GlobList,
    pub(super) observed: &'a ObservedBehaviour,
    pub(super) heartbeat: &'a RunnerHeartbeat,
    /// When this runner's latest run began.
    pub(super) started: Instant,
}

fn describe_faulted_run(step: &str, mode: &RecordMode) -> Option<String> {
    let RecordMode::Inject(fault) = mode else { return None };
    Some(format!("the {step} in which {}", fault_clause(fault, None)))
}

/// Drops the value that a recovery returned, and returns the recovery's error if it failed. `Drop`
/// is the user's code too, so it runs as a step, but its failures are ignored.
fn drop_recovered<T>(recovered: Result<T, Box<StepError>>, fs: &SimFs) -> Option<Box<StepError>> {
    let close = |recovered: T| {
        drop(recovered);
        Ok(())
    };
    recovered.map(|recovered| run_step("recovery", fs, || close(recovered))).err()
}

impl<T> ClosureRunner<'_, T> {
    fn new_fs(
        &mut self,
        state: (&FileTree, &Bytes),
        step: TestStep,
        mode: RecordMode,
        timeout: Duration,
    ) -> SimFs {
        self.started = Instant::now();
        SimFs::for_step(state, self.settings, step, mode, (self.started, timeout))
    }

    /// Runs the user's set-up on the `empty` tree, and returns the files that it leaves.
    pub(super) fn set_up(
        &mut self,
        empty: FileTree,
        timeout: Duration,
    ) -> Result<FileTree, Box<StepError>> {
        let Some(setup) = &self.steps.setup else { return Ok(empty) };
        let fs = self.new_fs((&empty, &Bytes::new()), TestStep::Setup, RecordMode::Plain, timeout);
        self.heartbeat.during(None, || run_step("set-up", &fs, || setup(&fs))).map(|()| fs.tree())
    }

    pub(super) fn run_workload(
        &mut self,
        start: &FileTree,
        mode: RecordMode,
        timeout: Duration,
    ) -> (WorkloadRun, ReadCounts) {
        let (description, fs) = (
            describe_faulted_run("workload", &mode),
            self.new_fs((start, &Bytes::new()), TestStep::Workload, mode, timeout),
        );
        let result = self
            .heartbeat
            .during(description, || run_step("workload", &fs, || (self.steps.workload)(&fs)));
        let ended = Instant::now();
        while fs.is_shared()
            && !self.observed.leaks_filesystem.load(Ordering::Relaxed)
            && ended.elapsed() < THREAD_EXIT_TIMEOUT
        {
            std::thread::sleep(Duration::from_micros(200));
        }
        let (failure, elapsed) =
            (result.err().map(|error| error.rejection), self.started.elapsed());
        (
            WorkloadRun {
                recording: fs.recording(),
                failure,
                left_processes: fs.is_shared(),
                elapsed,
            },
            fs.read_counts(),
        )
    }

    fn recovery_fs(&mut self, input: &CheckInput, mode: RecordMode, timeout: Duration) -> SimFs {
        self.new_fs((&input.tree, &input.acks), TestStep::Recovery, mode, timeout)
    }

    fn recover(&self, fs: &SimFs) -> Result<T, Box<StepError>> {
        run_step("recovery", fs, || (self.steps.recover)(fs))
    }

    fn result_of_error(&self, error: StepError) -> CheckResult {
        match error.refusal {
            Some(kind) => {
                let forbidden = (!self.allowed_refusals.matches_text(kind.as_bytes()))
                    .then_some("`allow_refusals`");
                CheckResult::from_outcome(Some(RecoveryOutcome::Refused(kind)), forbidden)
            }
            None => error.rejection.into(),
        }
    }

    /// Runs the roles and the check on `fs`, in which the recovery from `input` has just run.
    fn check_recovered(
        &self,
        recovered: Result<T, Box<StepError>>,
        fs: &SimFs,
        input: &CheckInput,
        check_mode: CheckMode,
    ) -> CheckResult {
        let recovered = match recovered {
            Ok(recovered) => recovered,
            Err(error) if check_mode == CheckMode::Full => return self.result_of_error(*error),
            Err(_) => return CheckResult::default(),
        };
        // The check may change the files, so the roles are verified first.
        let invariants = &input.invariants;
        let by_roles = (check_mode == CheckMode::Full && invariants.has_roles()).then(|| {
            let [crashed, now] = [&input.tree, &fs.tree()]
                .map(|tree| file_digests(tree, |path| invariants.is_guarded(path)));
            invariants.check_roles(&crashed, &now, &input.acks)
        });
        let outcome = run_step("check", fs, || (self.steps.check)(recovered, fs));
        if !self.observed.reads_acks.load(Ordering::Relaxed) && fs.acks_were_read() {
            self.observed.reads_acks.store(true, Ordering::Relaxed);
        }
        let recovery_outcome = match outcome {
            Ok(Outcome::Committed) => Some(RecoveryOutcome::Committed),
            Ok(Outcome::RolledBack) => Some(RecoveryOutcome::RolledBack),
            Ok(Outcome::Accepted) => None,
            Err(error) => return self.result_of_error(*error),
        };
        CheckResult { outcome: recovery_outcome, rejection: by_roles.flatten(), undecidable: None }
    }
}

impl<T> Runner for ClosureRunner<'_, T> {
    fn check(
        &mut self,
        input: &CheckInput,
        check_mode: CheckMode,
        timeout: Duration,
    ) -> Result<CheckResult, Error> {
        let fs = self.recovery_fs(input, RecordMode::Plain, timeout);
        Ok(self
            .heartbeat
            .during(None, || self.check_recovered(self.recover(&fs), &fs, input, check_mode)))
    }

    fn observe_reads(
        &mut self,
        input: &CheckInput,
        timeout: Duration,
    ) -> Result<ObservedReads, Error> {
        self.check(input, CheckMode::IgnoreRecoveryFailure, timeout)?;
        Ok(ObservedReads {
            reads_acks: self.observed.reads_acks.load(Ordering::Relaxed),
            ..ObservedReads::default()
        })
    }

    fn slowest_step(&self) -> Duration {
        self.started.elapsed()
    }

    fn recovered_files(
        &mut self,
        input: &CheckInput,
        timeout: Duration,
    ) -> Result<FileDigests, Error> {
        let fs = self.recovery_fs(input, RecordMode::Plain, timeout);
        Ok(self.heartbeat.during(None, || {
            let (recovered, tree) = (self.recover(&fs), fs.tree());
            drop_recovered(recovered, &fs);
            file_digests(&tree, |path| input.invariants.is_guarded(path))
        }))
    }

    fn rerun_workload(
        &mut self,
        start: &FileTree,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<WorkloadRun, Error> {
        Ok(self.run_workload(start, mode, timeout).0)
    }

    fn record_recovery(
        &mut self,
        input: &CheckInput,
        mode: RecordMode,
        timeout: Duration,
    ) -> Result<RecordedRun, Error> {
        let fs = self.recovery_fs(input, mode, timeout.saturating_mul(2));
        let (recording, error) = self.heartbeat.during(None, || {
            let recovered = self.recover(&fs);
            (fs.recording(), drop_recovered(recovered, &fs))
        });
        let remedy = "It had recovered from the same state before. Make it depend only on the \
                      filesystem that it is given.";
        error
            .filter(|error| error.refusal.is_none())
            .map_or(Ok(recording), |error| Err(error.rejection.into_error(remedy)))
    }

    fn recover_with_fault(
        &mut self,
        input: &CheckInput,
        fault: &Fault,
        timeout: Duration,
    ) -> Result<FaultedRecovery, Error> {
        let mode = RecordMode::Inject(fault.clone());
        let (description, mut fs) =
            (describe_faulted_run("recovery", &mode), self.recovery_fs(input, mode, timeout));
        Ok(self.heartbeat.during(description, || {
            let mut recovered = self.recover(&fs);
            let mut recording = fs.recording();
            let reported = recovered.as_ref().is_err_and(|error| !error.rejection.is_hang());
            if reported {
                fs = fs.restarted(timeout);
                recovered = self.recover(&fs);
                recording.trace = fs.recording().trace;
            }
            FaultedRecovery {
                recording,
                reported_error: reported,
                result: self.check_recovered(recovered, &fs, input, CheckMode::Full),
            }
        }))
    }
}
