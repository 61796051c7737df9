//! What an examination needs from whatever runs the user's steps.

use std::collections::BTreeSet;
use std::time::Duration;

use brownout_model::{Fault, Firing, Mode, Sighting, Trace, Tree};

use crate::{Error, Exhibit, Files, Judgement, Rejection};

/// One or more workers, which can all work at once.
pub type Crew<'a> = Vec<Box<dyn Worker + 'a>>;

/// Which steps have a say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Procedure {
    /// Recovery must succeed, and then the check and the roles.
    Full,
    /// Recovery runs, and only the check decides.
    CheckDecides,
    /// Only the check runs.
    CheckAlone,
}

/// What one run did.
pub struct Recording {
    /// Its operations and acknowledgements.
    pub trace: Trace,
    /// For [`Mode::Survey`], in order.
    pub sightings: Vec<Sighting>,
    /// For [`Mode::Inject`], unless the call never came.
    pub firing: Option<Firing>,
}

/// A run of the workload.
pub struct Performance<R = Recording> {
    /// What it did.
    pub recording: R,
    /// How it or its server failed, if one did.
    pub failure: Option<Rejection>,
    /// Whether processes had to be killed afterwards.
    pub lingered: bool,
    /// How long it took.
    pub elapsed: Duration,
}

/// A recovery into which a fault was injected.
pub struct Trial {
    /// That of the recovery, and of the one that followed if it failed.
    pub recording: Recording,
    /// Whether it reported the fault.
    pub reported: bool,
    /// What came of it in the end.
    pub judgement: Judgement,
}

/// What a recovery and a check read, besides the state's files.
#[derive(Default)]
pub struct Inputs {
    /// Whether they looked at the acknowledgements.
    pub reads_acks: bool,
    /// The files that they read which the workload changed outside the data directory.
    pub outside_files: BTreeSet<String>,
    /// Whether the check accepted the state.
    pub accepts: bool,
}

/// Runs the workload, the recovery and the check. Each step may take as long as `limit`.
pub trait Worker: Send {
    /// Judges one state.
    fn examine(
        &mut self,
        exhibit: &Exhibit,
        procedure: Procedure,
        limit: Duration,
    ) -> Result<Judgement, Error>;

    /// As [`Self::examine`] in full, with nothing watching the steps.
    fn examine_plainly(&mut self, exhibit: &Exhibit, limit: Duration) -> Result<Judgement, Error> {
        self.examine(exhibit, Procedure::Full, limit)
    }

    /// Stops watching the steps for good. Says whether it did watch them, which they may object to.
    fn stop_watching(&mut self) -> bool {
        false
    }

    /// Runs the recovery and the check on `exhibit`, to see what they read. Their verdict is ignored.
    fn watch_inputs(&mut self, exhibit: &Exhibit, limit: Duration) -> Result<Inputs, Error>;

    /// How long the slowest step of the last state took.
    fn slowest_step(&self) -> Duration;

    /// The files with roles that recovering from `exhibit` leaves.
    fn recovered_files(&mut self, exhibit: &Exhibit, limit: Duration) -> Result<Files, Error>;

    /// Records the workload again, from `start`.
    fn rerun(&mut self, start: &Tree, mode: Mode, limit: Duration) -> Result<Performance, Error>;

    /// Records a recovery from `exhibit`, which is known to succeed.
    fn record_recovery(
        &mut self,
        exhibit: &Exhibit,
        mode: Mode,
        limit: Duration,
    ) -> Result<Recording, Error>;

    /// Recovers from `exhibit` with `fault`. If that reports success the state is checked at once,
    /// and if not, after another recovery with no fault.
    fn recover_with_fault(
        &mut self,
        exhibit: &Exhibit,
        fault: &Fault,
        limit: Duration,
    ) -> Result<Trial, Error>;
}
