//! Follows the host's kernel log while a run lasts.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_report::Run;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Lockdep;
use super::findings::{CHECK_ID, Findings};
use super::kmsg::{self, Reading};

/// How long the reading thread waits for a record before it checks whether the watch has ended.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// The reading thread pauses for this long, so that it reads a flood of records in batches.
const PAUSE: Duration = Duration::from_millis(2);
const NEEDS_LOG: &str = "run as root where /dev/kmsg is the kernel's log, as with \
                         `docker run --privileged`, or give --kernel";

/// The open log, shared with the thread that keeps reading it.
struct Reader {
    file: File,
    findings: Mutex<Findings>,
}

impl Reader {
    /// Opens the log at its end, and starts a thread that reads it until the reader is dropped.
    /// Without that thread, a flood of routine messages could overwrite a report.
    fn start() -> io::Result<Arc<Self>> {
        let mut file = kmsg::open()?;
        // A kernel's log is never empty. Some containers put /dev/null in its place.
        if matches!(kmsg::read(&file)?, Reading::End) {
            return Err(io::Error::other("it has no records, so it is not the kernel's log"));
        }
        file.seek(SeekFrom::End(0))?;
        let reader = Arc::new(Self { file, findings: Mutex::new(Findings::new()) });
        let weak = Arc::downgrade(&reader);
        std::thread::Builder::new().spawn(move || {
            while let Some(reader) = weak.upgrade() {
                // If polling fails, the read that follows finds out why.
                let _ = poll(&mut [PollFd::new(&reader.file, PollFlags::IN)], Some(&POLL_TIMEOUT));
                drop(reader.catch_up());
                std::thread::sleep(PAUSE);
            }
        })?;
        Ok(reader)
    }

    /// Reads every record that is waiting, and returns the findings.
    fn catch_up(&self) -> MutexGuard<'_, Findings> {
        let mut findings = self.findings.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            match kmsg::read(&self.file) {
                Ok(Reading::Text(text)) => findings.take(&text),
                Ok(Reading::Overrun) => findings.note_blind_spot(
                    "its log overflowed before it was read".to_owned(),
                    "run the test again, or boot with log_buf_len=16M",
                ),
                Ok(Reading::End) => return findings,
                Err(error) => {
                    findings.note_blind_spot(format!("reading /dev/kmsg: {error}"), NEEDS_LOG);
                    return findings;
                }
            }
        }
    }
}

/// A watch on the host's kernel. Its checks all have the id `kernel/log`.
///
/// A report of a bug fails, as does lockdep turning itself off. If a report may have been missed,
/// the check is could-not-run.
pub struct KernelLog {
    reader: io::Result<Arc<Reader>>,
    /// Whether the verdict depends on the watch, because brownout mounts the filesystem's volume.
    is_required: bool,
    was_lockdep_running: bool,
    /// The status of the most severe check that [`Self::alarm`] has returned.
    alarmed: Option<Status>,
}

impl KernelLog {
    /// Starts with the next message. If the log cannot be read, the check is could-not-run.
    pub fn follow() -> Self {
        Self::start(true)
    }

    /// As [`Self::follow`], for a command that needs no root. If the log cannot be read, the check
    /// is skipped.
    pub fn follow_if_permitted() -> Self {
        Self::start(false)
    }

    fn start(is_required: bool) -> Self {
        let (reader, lockdep) = (Reader::start(), Lockdep::read());
        let was_lockdep_running = matches!(lockdep, Ok(Lockdep::Running));
        let lockdep_trouble = match lockdep {
            Ok(Lockdep::Running | Lockdep::Absent) => None,
            Ok(Lockdep::Stopped) => Some("lockdep had turned itself off before the run".to_owned()),
            Err(error) => Some(format!("the state of lockdep cannot be read: {error}")),
        };
        if let (Ok(reader), Some(cause), true) = (&reader, lockdep_trouble, is_required) {
            reader.catch_up().note_blind_spot(cause, "reboot, or give --kernel");
        }
        Self { reader, is_required, was_lockdep_running, alarmed: None }
    }

    /// The most severe check so far, if it is no pass and is worse than the last one returned.
    pub fn alarm(&mut self) -> Option<Check> {
        let findings = self.reader.as_ref().ok()?.catch_up().clone();
        let check = findings.into_checks().into_iter().next()?;
        let is_worse = match check.status {
            Status::Fail => self.alarmed != Some(Status::Fail),
            Status::CouldNotRun => self.alarmed.is_none(),
            _ => false,
        };
        if is_worse {
            self.alarmed = Some(check.status);
        }
        is_worse.then_some(check)
    }

    /// Ends the watch. Returns a check for each distinct report, the most severe first, or else a
    /// single check that says how the watch went. Also returns the counts for the report.
    pub fn finish(self) -> (Vec<Check>, Vec<(&'static str, u64)>) {
        let reader = match &self.reader {
            Ok(reader) => reader,
            Err(cause) => {
                let message = format!("the kernel's log was not watched: /dev/kmsg: {cause}");
                let check = Check::new(CHECK_ID, Status::untried(self.is_required), message);
                let remedy = if self.is_required { NEEDS_LOG } else { "" };
                return (vec![check.note("next", remedy)], Vec::new());
            }
        };
        // Read before the log, so that the log already has any report that stopped lockdep.
        let lockdep = self.was_lockdep_running.then(Lockdep::read);
        let mut findings = reader.catch_up().clone();
        match lockdep {
            None | Some(Ok(Lockdep::Running)) => {}
            Some(Ok(Lockdep::Stopped | Lockdep::Absent)) => findings.note_lockdep_stopped(),
            Some(Err(error)) => findings.note_blind_spot(
                format!("the state of lockdep cannot be read: {error}"),
                "run the test again",
            ),
        }
        let warnings = findings.warnings;
        let checks = findings.into_checks();
        let bugs = checks.iter().filter(|check| check.status == Status::Fail).count();
        // The number of routine messages says something only about a volume that brownout made.
        let mut counts =
            Vec::from_iter(self.is_required.then_some(("kernel_warnings_count", warnings)));
        counts.push(("kernel_bugs_count", bugs as u64));
        (checks, counts)
    }

    /// As [`Self::finish`], with only the most severe check.
    pub fn sum_up(self) -> (Check, Vec<(&'static str, u64)>) {
        let (mut checks, counts) = self.finish();
        let worst = checks.remove(0);
        let others: Vec<&str> = checks.iter().map(|check| check.message.as_str()).collect();
        (worst.note("also", others.join("\n")), counts)
    }

    /// Ends the watch, and reports its checks and counts.
    pub fn report(self, run: &Run) {
        let (checks, counts) = self.finish();
        for (name, value) in counts {
            run.count(name, value);
        }
        for check in checks {
            if check.status == Status::Skipped {
                run.leave_out_id(CHECK_ID);
            }
            run.check(check);
        }
    }
}
