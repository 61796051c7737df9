//! One recording, from the starting snapshot to the proof.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::Receiver;
use std::{fs, io};

use brownout_dirtree::{Difference, Snapshot, difference};
use brownout_model::{Firing, Mode, Reading, Sighting, Trace};
use brownout_sys::Spool;

use crate::log::Log;
use crate::observer::{Observed, Observer, Switches};
use crate::{Outside, Program, RecordError, Session, Surroundings, calls};

/// Something that only grows, and that is read as each operation is recorded.
pub type Clock = Arc<dyn Fn() -> u64 + Send + Sync>;

/// What programs did.
#[derive(Debug)]
pub struct Recording {
    /// Their operations on the data directory, and their acknowledgements.
    pub trace: Trace,
    /// By operation, what the clock said, if there was one.
    pub stamps: Vec<u64>,
    /// What they changed elsewhere.
    pub outside: Outside,
    /// Whether one asked for io_uring, and was told that there is none.
    pub refused_ring: bool,
    /// Whether an acknowledgement came through a pipe and another process, which can delay it.
    pub relayed: bool,
    /// For [`Mode::First`].
    pub reading: Reading,
    /// For [`Mode::Survey`], in order.
    pub sightings: Vec<Sighting>,
    /// For [`Mode::Inject`], unless the call never came.
    pub firing: Option<Firing>,
}

/// A session that is being recorded.
pub struct Recorder {
    /// The programs, for the caller to direct.
    pub session: Session,
    observed: Receiver<Observed>,
    switches: Arc<Switches>,
    real: PathBuf,
    /// Files that have not changed since this time are taken to be as they were.
    since: i64,
}

impl Recorder {
    /// Prepares `programs`. We reach their data directory at `real`, which is scratch space and
    /// holds `start`. What they write is kept in `spool`.
    pub fn start(
        surroundings: Surroundings<'_>,
        programs: Vec<Program>,
        (real, start): (&Path, Snapshot),
        spool: Spool,
        mode: Mode,
        clock: Option<Clock>,
    ) -> Result<Self, RecordError> {
        let since = if matches!(mode, Mode::First) { 0 } else { brownout_dirtree::now() };
        let (device, dir, traps) =
            (fs::metadata(real)?.dev(), surroundings.dir.to_owned(), calls::traps(&mode));
        let switches = Arc::new(Switches::default());
        let theirs = Arc::clone(&switches);
        let observer = move |stdout| {
            Observer::new(Log::new(start, spool, clock), dir, device, stdout, mode, theirs)
        };
        let (session, observed) = Session::start(surroundings, programs, traps, observer)?;
        Ok(Self { session, observed, switches, real: real.to_owned(), since })
    }

    /// Injects no more faults.
    pub fn disarm(&self) {
        self.switches.disarmed.store(true, Ordering::SeqCst);
    }

    /// Ends the trace here and leaves the programs running. It can then have no proof.
    pub fn close(&self) {
        self.switches.closed.store(true, Ordering::SeqCst);
    }

    /// Kills what is left. Unless it was closed, the trace is proved to give the tree that is there.
    pub fn finish(self) -> Result<Recording, RecordError> {
        let acks = self.session.end()?;
        let Observed { mut recording, tree, acked } =
            self.observed.recv().map_err(io::Error::other)?;
        if !self.switches.closed.load(Ordering::SeqCst) {
            if acked != acks.len() {
                return Err(RecordError::Acks { written: acked, read: acks.len() });
            }
            if let Some(Difference { path, what }) = difference(&self.real, &tree, self.since)? {
                return Err(RecordError::Unproven { path, difference: what });
            }
        }
        recording.trace.acks = acks.into();
        Ok(recording)
    }
}
