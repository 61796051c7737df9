//! Runs `brownout posix`: first the negative control, then the feature probes, and then the cases
//! in batches.

mod breakdown;
mod causes;
mod evaluate;
mod messages;
mod plan;
mod reference;
mod remounting;
mod reporting;
mod sharding;
mod stored;
mod summary;
mod workers;

use std::collections::BTreeMap;
use std::time::Instant;

use brownout_base::Status;
use brownout_block::{KernelLogWatch, Volume};
use brownout_report::{Run, Shard};

use self::plan::PlannedCase;
pub use self::plan::list_cases;
use self::reference::ReferenceSet;
use self::reporting::CaseReporter;
use self::sharding::LoadedResults;
pub use self::sharding::merge_posix;
use self::stored::StoredCaseLine;
use self::workers::CaseAttempt;
use crate::cases::{SuitePhase, control};
use crate::feature::Feature;
use crate::protocol::{FileRetentionPolicy, PosixRequest, WorkItemResult, WorkerTestUnit};
use crate::session::CaseStop;
use crate::workspace::FsUnderTest;
use crate::{Error, PosixOptions, capabilities};

/// The number of cases in a batch. Results are reported, and the filesystem is remounted, after
/// each batch.
const CASES_PER_BATCH: usize = 400;
/// Batches of random sequences are smaller, because a sequence leaves far more data than a case.
const SEQUENCES_PER_BATCH: usize = 32;
/// The number of timestamp cases that run at once if the filesystem's timestamps are coarse, so
/// that their waits overlap.
const TIMED_JOBS: usize = 48;
/// The number of workers to start in advance. A short run would not use more.
const MAX_SPARE_WORKERS: usize = 4;
/// The plan index of the negative control, which is not part of the plan.
const CONTROL_INDEX: u64 = u64::MAX;
const CONTROL_ID: &str = "control/damage-is-seen";

/// The main process's state during one run of `brownout posix`.
struct SuiteRunner<'a> {
    options: &'a PosixOptions,
    run: &'a Run,
    fs: &'a mut FsUnderTest,
    /// The volume that `--on` created.
    volume: Option<&'a mut Volume>,
    kernel: &'a mut KernelLogWatch,

    references: ReferenceSet,
    reporter: CaseReporter<'a>,
    shard: Shard,
    /// The results that an interrupted run stored, when resuming.
    resumed: LoadedResults,
    /// For each feature that is unusable because an unselected probe failed, that probe's id.
    unreported_probes: BTreeMap<Feature, String>,
    /// How many more filesystem failures the run will recover from. See `FAILURE_BUDGET`.
    failure_budget: u32,
    /// Whether cases now run one at a time, because they were seen to interfere with each other.
    is_serial: bool,
    /// Why the run must stop early, if it must.
    stop_reason: Option<String>,
}

/// Runs the cases, or the random sequences, on the filesystem that `options` name.
pub fn posix(options: &PosixOptions, run: &Run) -> Result<(), Error> {
    let mut kernel = KernelLogWatch::follow_if_permitted();
    let result = run_suite(options, None, &mut kernel, run);
    kernel.report(run);
    result
}

/// Like [`posix`], but the caller watches the `kernel` log. `volume` is the volume of `--on`, which
/// is remounted between batches.
pub(crate) fn run_suite(
    options: &PosixOptions,
    volume: Option<&mut Volume>,
    kernel: &mut KernelLogWatch,
    run: &Run,
) -> Result<(), Error> {
    let features =
        options.capabilities.as_deref().map(capabilities::load).transpose()?.unwrap_or_default();
    let plan = plan::CasePlan::new(&options.selection, options.random, options.seed, run)?;
    let workers = options.jobs.get().min(MAX_SPARE_WORKERS);
    FsUnderTest::with(&options.location, options.timeout, workers, run, |fs| {
        fs.env.features = features;
        run.note("filesystem", summary::describe_filesystem(&fs.env));
        let mut resumed = LoadedResults::begin(options, &fs.env, run)?;
        if volume.is_some() && run.resumed_dir().is_some() {
            resumed = LoadedResults::default();
            let text = "every case, because the filesystem's checker never ran on the interrupted run's volume";
            run.note("repeated", text);
        }
        let shard = run.shard().unwrap_or(Shard::WHOLE);
        let mut suite = SuiteRunner {
            options,
            run,
            references: ReferenceSet::new(options)?,
            fs,
            volume,
            kernel,
            unreported_probes: BTreeMap::new(),

            reporter: CaseReporter::new(run, Some(shard.share_of(plan.len))),
            shard,
            resumed,
            failure_budget: breakdown::FAILURE_BUDGET,
            is_serial: false,
            stop_reason: None,
        };
        let started = Instant::now();
        let result = suite.run_all(plan);
        let absent = &suite.fs.env.features.absent;
        run.save_result(&<StoredCaseLine>::End(absent.clone(), suite.stop_reason));
        if run.shard().is_some() && result.is_ok() && suite.reporter.counts.cases() == 0 {
            run.report_idle_shard();
        }
        suite.reporter.summarise(absent, options.random.is_some(), started.elapsed());
        result
    })
}

impl SuiteRunner<'_> {
    fn run_all(&mut self, plan: plan::CasePlan) -> Result<(), Error> {
        let shard = self.shard;
        let is_needed = move |entry: &PlannedCase| shard.owns(entry.index) || entry.is_probe();
        let mut rest = plan.entries.filter(is_needed).peekable();
        let mut batch = Vec::new();
        self.run_control()?;
        self.probe_persistence()?;
        while self.stop_reason.is_none() {
            if !batch.is_empty() {
                self.run_batch(&mut batch)?;
                continue;
            }
            let Some(first) = rest.peek() else { return Ok(()) };
            let phase = first.phase;
            let is_random = matches!(first.item, WorkerTestUnit::Sequence(_));
            let size = if is_random { SEQUENCES_PER_BATCH } else { CASES_PER_BATCH };
            let same_phase = std::iter::from_fn(|| rest.next_if(|next| next.phase == phase));
            batch = self.skip_resumed(same_phase.take(size))?;
        }
        let rest = self.skip_resumed(batch.into_iter().chain(rest))?;
        let rest = rest.into_iter().filter(|entry| shard.owns(entry.index));
        self.reporter.report_unrun(rest, self.stop_reason.as_deref().unwrap_or_default());
        Ok(())
    }

    /// Reports the `cases` that an interrupted run already finished, and returns the others.
    fn skip_resumed(
        &mut self,
        cases: impl Iterator<Item = PlannedCase>,
    ) -> Result<Vec<PlannedCase>, Error> {
        let mut others = Vec::new();
        for case in cases {
            if let Some(stored) = self.resumed.take(case.index).filter(|_| !case.is_probe()) {
                self.reporter.add_result(&case, stored)?;
                self.reporter.progress.advance();
            } else {
                others.push(case);
            }
        }
        Ok(others)
    }

    /// Damages files without telling the model. If the model did not detect that, a pass would mean
    /// nothing.
    fn run_control(&mut self) -> Result<(), Error> {
        let mut undetected = Vec::new();
        for (index, (damage, _)) in control::DAMAGE.into_iter().enumerate() {
            let (item, keep) = (WorkerTestUnit::Control(index), FileRetentionPolicy::default());
            let request = PosixRequest::Run(self.fs.env.clone(), item.clone(), keep);
            let result = self.fs.workspace.main_worker.run(request)?;
            if result.is_disrupted() {
                let case = PlannedCase {
                    id: CONTROL_ID.to_owned(),
                    index: CONTROL_INDEX,
                    rule: control::RULE,
                    phase: SuitePhase::Exclusive,
                    item,
                    is_selected: true,
                };
                return self.finish_batch(vec![CaseAttempt::new(&case, result)]);
            }
            // A filesystem may refuse the later kinds of damage, and the cases will report that.
            let was_refused = index > 0 && matches!(result.stop, Some(CaseStop::Invalid(_)));
            if result.defects.is_empty() && !was_refused {
                undetected.push(damage);
            }
        }
        // A successful control says nothing about the filesystem, so it is only a note and cannot
        // make a run pass.
        if undetected.is_empty() {
            self.run.note("control", "brownout detected the damage that it did on purpose");
        } else {
            let message = format!(
                "the negative control failed: brownout could not cause and detect {}. Check that \
                 files on this filesystem can be written and read back",
                undetected.join(" or ")
            );
            self.run.simple_check(CONTROL_ID, Status::CouldNotRun, message);
        }
        Ok(())
    }

    /// Runs, reports and removes the cases of `batch`. If the filesystem fails, the cases that did
    /// not start remain.
    fn run_batch(&mut self, batch: &mut Vec<PlannedCase>) -> Result<(), Error> {
        let phase = batch[0].phase;
        tracing::debug!(?phase, cases = batch.len(), "running a batch");
        if let SuitePhase::Probe(feature) = phase
            && self.fs.env.features.declared_absent.contains(&feature)
        {
            let result = WorkItemResult::stopped(CaseStop::MissingFeature(feature));
            self.reporter.progress.advance();
            return self.finish_batch(vec![CaseAttempt::new(&batch.remove(0), result)]);
        }
        let width = match phase {
            _ if self.is_serial => 1,
            SuitePhase::Parallel => self.options.jobs.get(),
            SuitePhase::Timed if self.fs.env.params.time_step_ns > 10_000_000 => TIMED_JOBS,
            SuitePhase::Timed => self.options.jobs.get(),
            SuitePhase::Probe(_) | SuitePhase::Exclusive => 1,
        };
        let remounts = !batch[0].is_probe()
            && !self.fs.env.features.absent.contains_key(&Feature::Persistence);
        let keep = FileRetentionPolicy { failed: self.options.location.keep, passed: remounts };
        let mut done = self.run_on_workers(batch, width, keep)?;
        batch.drain(..done.len());
        if remounts && !done.iter().any(|attempt| attempt.result.has_breakdown()) {
            self.recheck(&mut done)?;
        }
        self.finish_batch(done)
    }

    /// Recovers from any filesystem failure among `done`, and then reports each case.
    fn finish_batch(&mut self, mut done: Vec<CaseAttempt>) -> Result<(), Error> {
        self.find_culprits(&mut done)?;
        // Store a kernel report now, because a resumed run does not repeat the cases that passed.
        if let Some(check) = self.kernel.poll_alert() {
            self.run.save_pending(check);
        }
        done.into_iter().try_for_each(|attempt| self.report(attempt))
    }
}
