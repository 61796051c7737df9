//! What the user asks for, and the part of that which the engine is told.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use crate::ledger::Promised;
use crate::message::PowerCut;
use crate::quirks::Quirk;
use crate::{Address, Cache, Dialect, Sectors};

/// How long a target may take to come back after the power has, unless `--reconnect` says.
pub(crate) const BOOT_TIME: Duration = Duration::from_secs(60);

/// What a run is for.
#[derive(Clone, Debug)]
pub enum Mode {
    /// Destroy these sectors.
    Soak(Sectors),
    /// Require what this ledger was promised. Any range must be the ledger's.
    Verify(PathBuf, Option<Sectors>),
    /// Name the suspect in these breadcrumbs.
    Resume(PathBuf),
}

/// How the target is reached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reach {
    /// Where it is.
    pub address: Address,
    /// What reports call it.
    pub name: String,
    /// For a file or a device. The default is direct, where that is possible.
    pub cache: Option<Cache>,
    /// Those that may be used. Empty for all.
    pub dialects: Vec<Dialect>,
    /// Whether a target that somebody else holds may be used.
    pub allows_busy: bool,
    /// How long to try for a new connection when one is lost.
    pub reconnect: Option<Duration>,
    /// When a request has hung.
    pub watchdog: Duration,
}

/// The traffic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    /// What decides every random choice.
    pub seed: u64,
    /// How long it lasts.
    pub time: Duration,
    /// How many random requests end it sooner.
    pub operations: Option<u64>,
    /// How many workers there are.
    pub workers: usize,
    /// Whether the user chose `workers`. If not, a target may accept fewer connections.
    pub is_worker_count_given: bool,
    /// How many requests each keeps in flight.
    pub depth: usize,
    /// How many sectors share a lock.
    pub stripe: u64,
    /// How often the whole range is read.
    pub audit_every: Option<Duration>,
    /// The target's largest transfer, if the user says so.
    pub most_transfer_bytes: Option<u32>,
    /// Whether the first failure ends the run.
    pub stops_at_first: bool,
}

/// The tests beside the traffic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probes {
    /// `-B`.
    pub boundaries: bool,
    /// `-R`.
    pub removable: bool,
    /// `-X`.
    pub scsi: bool,
    /// `-Z`.
    pub risky: bool,
    /// Whether to write past the device's end even if the range is only part of the device.
    pub write_past_end: bool,
    /// Globs of the matrix tests to run. Empty for all.
    pub include: Vec<String>,
    /// Globs of those to leave out.
    pub exclude: Vec<String>,
}

/// Where the quirks are.
#[derive(Clone, Debug)]
pub enum QuirkSource {
    /// Nowhere.
    Ignored,
    /// In one of the usual places, if anywhere.
    Usual,
    /// In this file.
    File(PathBuf),
}

/// All that `brownout soak` is told.
#[derive(Clone, Debug)]
pub struct SoakOptions {
    /// What to do.
    pub mode: Mode,
    /// To what.
    pub reach: Reach,
    /// With what traffic.
    pub load: Load,
    /// And what tests.
    pub probes: Probes,
    /// The file of known behaviours.
    pub quirks: QuirkSource,
    /// Ids of quirks that apply whatever their status.
    pub forced: Vec<String>,
    /// Whether the user has already said yes.
    pub is_confirmed: bool,
    /// Whether to show each test and each pin as it comes.
    pub is_verbose: bool,
    /// Whether the user named memory regions, which only an Amiga has.
    pub names_memory: bool,
    /// What ejects and inserts the medium.
    pub hook: Option<OsString>,
    /// Where to note each risky command before it is sent.
    pub crumbs: Option<PathBuf>,
    /// Where to keep the promises. `-` is stdout.
    pub ledger: Option<PathBuf>,
    /// What cuts the power, and restores it.
    pub power_cycle: Option<OsString>,
    /// A fingerprint to compare with.
    pub fingerprint: Option<PathBuf>,
    /// Where to save this run's.
    pub save_fingerprint: Option<PathBuf>,
}

/// What the engine is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) reach: Reach,
    pub(crate) range: Sectors,
    pub(crate) load: Load,
    pub(crate) probes: Probes,
    pub(crate) quirks: Vec<Quirk>,
    pub(crate) forced: Vec<String>,
    pub(crate) is_verbose: bool,
    pub(crate) keeps_ledger: bool,
    pub(crate) cycles_power: bool,
    /// With these, the run verifies them and writes nothing.
    pub(crate) promised: Option<Promised>,
    /// When the promises are verified after `--power-cycle`, what is known about that cut.
    pub(crate) power_cut: Option<PowerCut>,
}

impl Plan {
    pub(crate) fn allows(&self, dialect: Dialect) -> bool {
        self.reach.dialects.is_empty() || self.reach.dialects.contains(&dialect)
    }

    /// A hash of every setting that decides which answers a run pins. Two runs with the same
    /// hash pin the same names, unless the target has changed.
    pub(crate) fn pin_settings(&self) -> String {
        let Self { reach, range, load, probes, .. } = self;
        let settings = serde_json::json!([
            env!("CARGO_PKG_VERSION"),
            reach.cache,
            reach.dialects,
            reach.reconnect.is_some(),
            range,
            [load.workers, load.depth],
            load.most_transfer_bytes,
            probes,
            self.quirks,
            self.forced,
            self.keeps_ledger,
        ]);
        hex::encode(&Md5::digest(settings.to_string())[..8])
    }

    /// Whether one request is in flight at a time, so that no clock may decide what comes next.
    pub(crate) fn is_sequential(&self) -> bool {
        self.load.workers * self.load.depth == 1
    }
}
