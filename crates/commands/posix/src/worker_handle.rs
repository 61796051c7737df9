//! Starts worker processes, sends them requests, and describes a worker that hangs or dies.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use brownout_base::ThreadPool;
use brownout_process::{ChildStopReason, Subprocess};
use brownout_sys::{ProcessExit, ProcessNamespaces};
use libc::{SIGBUS, SIGKILL, SIGSEGV, SIGXFSZ};

use crate::call_page::{self, MonotonicTime};
use crate::protocol::{
    PosixRequest, PosixResponse, WorkItemResult, WorkerStartupConfig, WorkerSuccessReply,
};
use crate::{Error, WORKER};

/// A worker process hung or was killed during a call on the filesystem.
#[derive(Clone, Debug)]
pub(crate) struct WorkerFailure {
    pub(crate) call: String,
    pub(crate) exit: ProcessExit,
    pub(crate) started: MonotonicTime,
}

impl WorkerFailure {
    pub(crate) fn is_hang(&self) -> bool {
        matches!(self.exit, ProcessExit::TimedOut(_))
    }
}

impl fmt::Display for WorkerFailure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.exit {
            ProcessExit::TimedOut(timeout) => {
                write!(out, "{} hung: it did not return within {timeout:.0?}", self.call)
            }
            exit => write!(out, "the calling process {exit} during {}", self.call),
        }
    }
}

/// Runs `work` on `workers` for the first `items`, and returns the results in order. No item starts
/// after an error, or after a result that `is_disrupted`.
pub(crate) fn run_until_disrupted<T: Sync, R: Send>(
    workers: &mut [WorkerHandle],
    items: &[T],
    work: impl Fn(&mut WorkerHandle, &T) -> Result<R, Error> + Sync,
    is_disrupted: impl Fn(&R) -> bool + Sync,
) -> Result<Vec<R>, Error> {
    let should_stop = |result: &Result<R, Error>| result.as_ref().map_or(true, &is_disrupted);
    let results = ThreadPool::new(workers).map_until(items, work, should_stop);
    results.map_err(Error::worker)?.into_iter().collect()
}

/// The main process's handle to a worker. It starts the process on first use, and again after a
/// failure.
pub(crate) struct WorkerHandle {
    pub(crate) id: u64,
    call_page: PathBuf,
    namespaces: Option<ProcessNamespaces>,
    /// The time after which a call is considered hung.
    pub(crate) timeout: Duration,
    /// Whether requests continue after Ctrl-C, as cleanup requires.
    pub(crate) ignores_interrupts: bool,
    process: Option<Subprocess<PosixRequest, PosixResponse>>,
}

impl WorkerHandle {
    pub(crate) fn new(
        scratch: &Path,
        namespaces: Option<ProcessNamespaces>,
        timeout: Duration,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let call_page = scratch.join(format!("call-{id}"));
        Self { id, call_page, namespaces, timeout, ignores_interrupts: false, process: None }
    }

    /// Starts the process unless it is running.
    pub(crate) fn start(&mut self) -> Result<&mut Subprocess<PosixRequest, PosixResponse>, Error> {
        let call_page = self.call_page.clone().into();
        let config = WorkerStartupConfig { call_page, namespaces: self.namespaces };
        let process = match self.process.take() {
            Some(process) => process,
            None => Subprocess::spawn(WORKER, &config, None)?,
        };
        Ok(self.process.insert(process))
    }

    /// False before the first request, and after a request in which the worker hung or died.
    pub(crate) fn is_running(&self) -> bool {
        self.process.is_some()
    }

    fn request(
        &mut self,
        request: &PosixRequest,
    ) -> Result<Result<PosixResponse, WorkerFailure>, Error> {
        let (timeout, ignores_interrupts) = (self.timeout, self.ignores_interrupts);
        let process = self.start()?;
        process.transport.timeout = Some(timeout);
        process.transport.ignores_interrupts = ignores_interrupts;
        let stop = match process.send(request).and_then(|()| process.wait_for_response()) {
            Ok(Ok(response)) => return Ok(Ok(response)),
            Ok(Err(stop)) => Ok(stop),
            Err(error) => Err(error),
        };
        let output = process.output();
        let (started, call) = call_page::read(&self.call_page);
        self.process = None;
        let exit = match stop? {
            ChildStopReason::Hung { .. } | ChildStopReason::GuestDown => {
                ProcessExit::TimedOut(timeout)
            }
            // A filesystem can cause these signals. Any other exit is brownout's own fault.
            ChildStopReason::Exited(
                exit @ ProcessExit::Signalled(SIGBUS | SIGSEGV | SIGXFSZ | SIGKILL),
            ) => exit,
            ChildStopReason::Exited(exit) => {
                return Err(Error::Worker(format!("it {exit}: {output}")));
            }
        };
        tracing::debug!(%call, %exit, "a posix worker has failed");
        Ok(Err(WorkerFailure { call, exit, started }))
    }

    /// Sends a request that sets up or cleans up. The inner error says how the filesystem failed.
    pub(crate) fn perform(&mut self, request: PosixRequest) -> Result<PosixResponse, Error> {
        Ok(self.request(&request)?.unwrap_or_else(|failure| Err(failure.to_string())))
    }

    /// Sends a request that runs, rechecks or shrinks an item.
    pub(crate) fn run(&mut self, request: PosixRequest) -> Result<WorkItemResult, Error> {
        match self.request(&request)? {
            Ok(Ok(WorkerSuccessReply::Item(result))) => Ok(*result),
            Ok(_) => Err(Error::Worker("it sent no result for a case".to_owned())),
            Err(failure) => {
                Ok(WorkItemResult { worker_failure: Some(failure), ..Default::default() })
            }
        }
    }
}
