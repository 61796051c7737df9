//! Runs one recording, from the starting snapshot to the verification of the trace.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;

use brownout_dirtree::{DirSnapshot, TreeLocation, first_difference};
use brownout_model::{DataDirReadCounts, RecordedRun, RecorderFaultMode};
use brownout_sys::ByteSpool;

use crate::ack_file::AckFile;
use crate::data_dirs::TraceeDirs;
use crate::error::Result;
use crate::op_log::OpLog;
use crate::recorder::{RecorderOutput, RecorderStopSignals, SyscallRecorder};
use crate::{
    ChangesOutsideDataDir, DataDirs, PtraceSession, RecordError, Schedule, SchedulingSummary,
    SessionConfig, SyscallObserverSession, TracedProgram, syscalls,
};

/// A monotonic counter that is sampled at each operation, such as a position in a block trace.
pub type OpPositionSampler = Arc<dyn Fn() -> u64 + Send + Sync>;

/// What a recording shows besides its [`RecordedRun`].
#[derive(Debug, Default)]
pub struct RecordingDetails {
    /// Whether a baseline run used System V objects or POSIX message queues.
    pub uses_ipc_objects: bool,
    /// The [`OpPositionSampler`]'s value at each operation. Empty if no clock was given.
    pub clock_values: Vec<u64>,
    /// What the programs changed outside the data directory.
    pub outside: ChangesOutsideDataDir,
    /// Whether an acknowledgement passed through a pipe and another process, which can delay it.
    pub acks_relayed: bool,
    /// The opens and reads in the data directory. Counted only in [`RecorderFaultMode::Baseline`].
    pub read_counts: DataDirReadCounts,
    /// Whether the tasks ran concurrently, and how they were paused.
    pub scheduling: SchedulingSummary,
    /// A note for each language runtime whose stacks could not be read.
    pub stack_limitations: BTreeSet<String>,
}

/// A ptrace session that records a trace of its programs.
pub struct RecordSession {
    /// The session, through which the caller launches and waits for the programs.
    pub session: PtraceSession,
    output: Receiver<RecorderOutput>,
    flags: Arc<RecorderStopSignals>,
    location: TreeLocation,
    ack_file: Option<AckFile>,
    /// Verification does not read the files whose ctime is older than this time.
    started_at: i64,
}

impl RecordSession {
    /// Spawns `programs`, held until they are launched. Their directories `dirs` hold `start`. The
    /// bytes that they write are kept in `spool`.
    pub fn start(
        config: SessionConfig<'_>,
        programs: Vec<TracedProgram>,
        dirs: DataDirs,
        start: DirSnapshot,
        spool: ByteSpool,
        mode: RecorderFaultMode,
        clock: Option<OpPositionSampler>,
    ) -> Result<Self> {
        let is_baseline = matches!(mode, RecorderFaultMode::Baseline);
        let started_at = if is_baseline { 0 } else { brownout_dirtree::now_nanos() };
        let tracee_dirs = TraceeDirs::new(&dirs, &start.tree, config.dir)?;
        let rules = syscalls::seccomp_rules(&mode);
        let log = OpLog::new(start, spool, clock);
        let flags = Arc::new(RecorderStopSignals::default());
        let shared = Arc::clone(&flags);
        let ack_file = config.ack_file.map(AckFile::open).transpose()?;
        let identity = ack_file.as_ref().map(|file| file.identity);
        let recorder = move |stdout| {
            SyscallRecorder::new(log, tracee_dirs, stdout, mode, shared).with_ack_file(identity)
        };
        let SyscallObserverSession { session, output } =
            PtraceSession::start(config, programs, rules, recorder)?;
        Ok(Self { session, output, flags, location: dirs.real, ack_file, started_at })
    }

    /// Pauses calls as `schedule` says. Call this before any program is launched.
    pub fn set_schedule(&self, schedule: Schedule) {
        self.flags.holds_syncs.store(!schedule.max_added_time().is_zero(), Ordering::SeqCst);
        self.session.set_schedule(schedule);
    }

    /// Stops injecting faults.
    pub fn disarm(&self) {
        self.flags.disarmed.store(true, Ordering::SeqCst);
    }

    /// Ends the trace here and leaves the programs running. Such a trace cannot be verified.
    pub fn stop_recording(&self) {
        self.flags.stopped.store(true, Ordering::SeqCst);
    }

    /// Kills any remaining tracees and returns the recording. Unless [`Self::stop_recording`] was
    /// called, it first verifies that the trace gives the tree that is on disk.
    pub fn finish(self) -> Result<(RecordedRun, RecordingDetails)> {
        let mut scheduling = self.session.scheduling();
        let printed = self.session.finish()?;
        let acks = match &self.ack_file {
            Some(file) => file.read()?,
            None => printed,
        };
        let RecorderOutput { mut run, details, tree, acked, site_labels } =
            self.output.recv().map_err(io::Error::other)?;
        if !self.flags.stopped.load(Ordering::SeqCst) {
            if let Some(file) = &self.ack_file
                && (acked != acks.len() || file.is_replaced()?)
            {
                return Err(RecordError::AckFileChanged);
            } else if acked != acks.len() {
                return Err(RecordError::AcksLost { written: acked, read: acks.len() });
            }
            if let Some(difference) = first_difference(&self.location, &tree, self.started_at)? {
                return Err(RecordError::Incomplete(difference));
            }
        }
        tracing::debug!(ops = run.trace.ops.len(), acked, "finished a recording");
        scheduling.sync_sites.labels = site_labels;
        run.trace.acks = acks.into();
        Ok((run, RecordingDetails { scheduling, ..details }))
    }
}
