//! Follows the host's kernel log for the duration of a run.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::sync::Arc;
use std::time::Duration;

use brownout_base::{Check, Status};
use brownout_report::Run;

use super::LockdepState;
use super::analysis::{KERNEL_LOG_CHECK_ID, LogAnalysis, REBOOT_REMEDY};
use super::kmsg::{self, KmsgRead};
use crate::drained_file::{Drain, DrainedFile};

const NO_LOG_REMEDY: &str = "run as root where /dev/kmsg is the kernel's log, as with \
                         `docker run --privileged`, or use --kernel to run in a guest";

/// Opens the log at its end, and keeps reading it in the background. Otherwise a flood of routine
/// messages could overwrite a report.
fn start_reading() -> io::Result<Arc<DrainedFile<LogAnalysis>>> {
    let mut file = kmsg::open()?;
    // A kernel's log is never empty. Some containers put /dev/null in its place.
    if matches!(kmsg::read(&file)?, KmsgRead::End) {
        return Err(io::Error::other("the file is empty, so it is not the real kernel log"));
    }
    file.seek(SeekFrom::End(0))?;
    DrainedFile::start(file, LogAnalysis::new())
}

impl Drain for LogAnalysis {
    const PAUSE: Duration = Duration::from_millis(2);

    fn read_from(&mut self, file: &File) {
        loop {
            match kmsg::read(file) {
                Ok(KmsgRead::Text(text)) => self.push_records(&text),
                Ok(KmsgRead::Overrun) => self.note_blind_spot(
                    "the kernel log overflowed before it was read".to_owned(),
                    "run the test again, or boot with log_buf_len=16M",
                ),
                Ok(KmsgRead::End) => return,
                Err(error) => {
                    self.note_blind_spot(format!("reading /dev/kmsg: {error}"), NO_LOG_REMEDY);
                    return;
                }
            }
        }
    }
}

/// Watches the host's kernel log during a run. All of its checks have the id `kernel/log`.
///
/// A bug report fails the check, and so does lockdep turning itself off. If a report may have been
/// missed, the check is could-not-run.
pub struct KernelLogWatch {
    reader: io::Result<Arc<DrainedFile<LogAnalysis>>>,
    /// Whether the verdict depends on the log. It does when brownout mounts the volume under test.
    is_required: bool,
    was_lockdep_running: bool,
    /// The status of the most severe check that [`Self::poll_alert`] has returned.
    last_alert: Option<Status>,
}

impl KernelLogWatch {
    /// Starts watching for new messages. If the log cannot be read, the check is could-not-run.
    pub fn follow() -> Self {
        Self::start(true)
    }

    /// Like [`Self::follow`], for a command that does not need root. If the log cannot be read, the
    /// check is skipped.
    pub fn follow_if_permitted() -> Self {
        Self::start(false)
    }

    fn start(is_required: bool) -> Self {
        let (reader, lockdep) = (start_reading(), LockdepState::read());
        let was_lockdep_running = matches!(lockdep, Ok(LockdepState::Running));
        let lockdep_problem = match lockdep {
            Ok(LockdepState::Running | LockdepState::Absent) => None,
            Ok(LockdepState::Stopped) => {
                Some("lockdep had turned itself off before the run".to_owned())
            }
            Err(error) => Some(format!("the state of lockdep cannot be read: {error}")),
        };
        if let (Ok(reader), Some(cause), true) = (&reader, lockdep_problem, is_required) {
            reader.catch_up().note_blind_spot(cause, REBOOT_REMEDY);
        }
        Self { reader, is_required, was_lockdep_running, last_alert: None }
    }

    /// Returns the most severe check so far, if it has not passed and is worse than the last alert.
    pub fn poll_alert(&mut self) -> Option<Check> {
        let analysis = self.reader.as_ref().ok()?.catch_up().clone();
        let check = analysis.into_checks().into_iter().next()?;
        let is_worse = match check.status {
            Status::Fail => self.last_alert != Some(Status::Fail),
            Status::CouldNotRun => self.last_alert.is_none(),
            _ => false,
        };
        if is_worse {
            self.last_alert = Some(check.status);
        }
        is_worse.then_some(check)
    }

    /// Stops watching, and returns the checks and the counts for the report. There is a check for
    /// each distinct bug report, most severe first, or else one check that summarises the log.
    pub fn finish(self) -> (Vec<Check>, Vec<(&'static str, u64)>) {
        let reader = match &self.reader {
            Ok(reader) => reader,
            Err(cause) => {
                let message = format!("the kernel's log was not watched: /dev/kmsg: {cause}");
                let check =
                    Check::new(KERNEL_LOG_CHECK_ID, Status::not_run(self.is_required), message);
                let remedy = if self.is_required { NO_LOG_REMEDY } else { "" };
                return (vec![check.note("next", remedy)], Vec::new());
            }
        };
        // Read lockdep's state first, so that the log already has any report that stopped lockdep.
        let lockdep = self.was_lockdep_running.then(LockdepState::read);
        let mut analysis = reader.catch_up().clone();
        match lockdep {
            None | Some(Ok(LockdepState::Running)) => {}
            Some(Ok(LockdepState::Stopped | LockdepState::Absent)) => {
                analysis.note_lockdep_stopped()
            }
            Some(Err(error)) => analysis.note_blind_spot(
                format!("the state of lockdep cannot be read: {error}"),
                "run the test again",
            ),
        }
        let warnings = analysis.warnings;
        let checks = analysis.into_checks();
        let bugs = checks.iter().filter(|check| check.status == Status::Fail).count();
        // The number of routine warnings is meaningful only for a volume that brownout made.
        let mut counts = Vec::new();
        if self.is_required {
            counts.push(("kernel_warnings_count", warnings));
        }
        counts.push(("kernel_bugs_count", bugs as u64));
        (checks, counts)
    }

    /// Stops watching, and reports the checks and counts to `run`.
    pub fn report(self, run: &Run) {
        let (checks, counts) = self.finish();
        for (name, value) in counts {
            run.count(name, value);
        }
        for check in checks {
            run.check_or_skip(check);
        }
    }
}
