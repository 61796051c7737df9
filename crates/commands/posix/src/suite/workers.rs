//! Runs a batch of cases on a pool of worker processes.

use std::sync::atomic::{AtomicUsize, Ordering};

use brownout_base::Progress;
use brownout_block::kernel::begin_case;
use brownout_report::Run;

use super::plan::PlannedCase;
use crate::Error;
use crate::heartbeat::MonotonicTime;
use crate::protocol::{ItemResult, KeepFiles, PosixRequest};
use crate::session::CaseStop;
use crate::worker_handle::{WorkerFailure, WorkerHandle};
use crate::workspace::FsUnderTest;

/// The worker processes that run cases in parallel.
#[derive(Default)]
pub(super) struct CaseWorkers(pub(super) Vec<WorkerHandle>);

/// A worker's result for one case, with what the main process has learned about it since.
pub(super) struct CaseAttempt {
    pub(super) result: ItemResult,
    pub(super) worker_failure: Option<WorkerFailure>,
    /// The index of the worker that ran the case, and that holds the model of its files.
    pub(super) worker: usize,
    /// Whether the case's files were verified again after a remount.
    pub(super) is_rechecked: bool,
    /// Whether other cases ran at the same time.
    pub(super) ran_in_parallel: bool,
    /// Whether the failure did not recur when the case ran again alone.
    pub(super) is_intermittent: bool,
    /// The id of another case that stopped the filesystem while this case was running.
    pub(super) disrupted_by: Option<String>,
    /// Extra notes for the report, if this case stopped the filesystem.
    pub(super) notes: Vec<(&'static str, String)>,
}

impl CaseAttempt {
    pub(super) fn new(response: Result<ItemResult, WorkerFailure>, worker: usize) -> Self {
        let (result, worker_failure) = response.map_or_else(
            |worker_failure| (ItemResult::default(), Some(worker_failure)),
            |result| (result, None),
        );
        Self {
            result,
            worker_failure,
            worker,
            is_rechecked: false,
            ran_in_parallel: false,
            is_intermittent: false,
            disrupted_by: None,
            notes: Vec::new(),
        }
    }

    /// If the filesystem hung or stopped working during the case, the start time of the first call
    /// that showed it.
    pub(super) fn breakdown_time(&self) -> Option<MonotonicTime> {
        let fatal = self
            .result
            .defects
            .iter()
            .find(|defect| defect.mismatch.is_fatal)
            .map(|defect| defect.started);
        let health_error = self
            .result
            .health_error
            .as_ref()
            .map(|health_error| fatal.unwrap_or(health_error.since));
        self.worker_failure
            .as_ref()
            .filter(|worker_failure| worker_failure.is_hang())
            .map(|worker_failure| worker_failure.since)
            .or(health_error)
    }
}

impl CaseWorkers {
    /// Runs `batch` on `width` workers. Once the filesystem or a worker has failed, no further case
    /// starts, and the remaining results are `None`.
    pub(super) fn run_batch(
        &mut self,
        fs: &mut FsUnderTest,
        batch: &[PlannedCase],
        width: usize,
        keep: KeepFiles,
        run: &Run,
        progress: &Progress,
    ) -> Result<Vec<Option<CaseAttempt>>, Error> {
        let (width, next, env) = (width.min(batch.len()), &AtomicUsize::new(0), &fs.env);
        let workspace = &mut fs.workspace;
        let take_worker =
            || workspace.spare_workers.pop().unwrap_or_else(|| workspace.new_worker());
        self.0.resize_with(width.max(self.0.len()), take_worker);
        let work = |worker: usize, handle: &mut WorkerHandle| {
            let mut done = Vec::new();
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(entry) = batch.get(index) else { return Ok::<_, Error>(done) };
                let response = if begin_case(&entry.id) {
                    handle.request(&PosixRequest::Run(env, entry.item.clone(), keep))?
                } else {
                    Ok(ItemResult { stop: Some(CaseStop::KernelCrashed), ..ItemResult::default() })
                };
                let attempt = CaseAttempt::new(response, worker);
                if attempt.breakdown_time().is_some() || attempt.worker_failure.is_some() {
                    next.fetch_max(batch.len(), Ordering::Relaxed);
                }
                progress.advance();
                done.push((index, CaseAttempt { ran_in_parallel: width > 1, ..attempt }));
            }
        };
        let mut attempts: Vec<Option<CaseAttempt>> = batch.iter().map(|_| None).collect();
        std::thread::scope(|scope| {
            let threads: Vec<_> = self
                .0
                .iter_mut()
                .take(width)
                .enumerate()
                .map(|(worker, handle)| scope.spawn(move || work(worker, handle)))
                .collect();
            for thread in threads {
                let done =
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                done.into_iter().for_each(|(index, attempt)| attempts[index] = Some(attempt));
            }
            Ok::<(), Error>(())
        })?;
        begin_case("");
        Ok(attempts)
    }
}
