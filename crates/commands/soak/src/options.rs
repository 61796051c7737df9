//! The user's options for a run, and the plan that the supervisor makes of them for the engine.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use crate::ledger::LedgerContents;
use crate::message::PowerCutObservations;
use crate::quirks::Quirk;
use crate::{CacheMode, IoDialect, LbaRange, TargetAddress};

/// How long a target may take to come back after `--power-cycle`, unless `--reconnect` is given.
pub(crate) const DEFAULT_BOOT_TIMEOUT: Duration = Duration::from_secs(60);

/// Which of its three jobs `brownout soak` was asked to do.
#[derive(Clone, Debug)]
pub enum SoakMode {
    /// Overwrite and test this range of sectors.
    Soak(LbaRange),
    /// `--verify-only`: check the target against this ledger. Any range must be the ledger's.
    Verify(PathBuf, Option<LbaRange>),
    /// `--name-suspect`: read this breadcrumb file, and name the command that preceded a crash.
    NameSuspect(PathBuf),
}

/// Which target to test, and how to connect to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetOptions {
    /// The target's path or URI, parsed.
    pub address: TargetAddress,
    /// The target's name in reports, with any CHAP secret removed.
    pub name: String,
    /// Whether local I/O uses the page cache. `None` means `O_DIRECT` if it is supported.
    pub cache: Option<CacheMode>,
    /// The dialects that `--dialect` allows. An empty list allows all.
    pub dialects: Vec<IoDialect>,
    /// Whether to use a target that is mounted or locked by another program.
    pub allows_busy: bool,
    /// How long to try to reconnect after a connection is lost. With `None`, the loss is a failure.
    pub reconnect: Option<Duration>,
    /// How long a request may go without a reply before it is reported as a hang.
    pub request_timeout: Duration,
}

/// The amount and duration of the random I/O in the soak phase.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadOptions {
    /// The seed of every random choice.
    pub seed: u64,
    /// How long the soak phase lasts.
    pub duration: Duration,
    /// Ends the soak phase after this many random requests, if that comes before `time`.
    pub operations: Option<u64>,
    /// The number of workers (`-w`).
    pub workers: usize,
    /// Whether the user gave `-w`. If not, a limit on connections is only a warning.
    pub is_worker_count_given: bool,
    /// The number of requests that each worker keeps in flight (`-q`).
    pub depth: usize,
    /// The number of consecutive sectors that share one lock (`-S`).
    pub stripe_sectors: u64,
    /// The time between periodic reads of the whole range (`-A`). `None` turns them off.
    pub audit_interval: Option<Duration>,
    /// The target's maximum transfer size, if the user gave it with `-M`.
    pub max_transfer_bytes: Option<u32>,
    /// Whether the first failure ends the run.
    pub stops_on_failure: bool,
}

/// Which edge-case tests run in addition to the random I/O.
///
/// The field names are hashed into saved fingerprints, so renaming a field makes those out of date.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EdgeCaseTestOptions {
    /// Test transfers across the 4 GiB and 2 TiB boundaries (`-B`).
    pub boundaries: bool,
    /// Test ejecting and inserting the medium (`-R`).
    pub removable: bool,
    /// Compare the replies to SCSI commands with the results of plain I/O (`-X`).
    pub scsi: bool,
    /// Send commands that the target does not advertise (`-Z`).
    pub risky: bool,
    /// Whether to write past the device's end even if the range is only part of the device.
    pub write_past_end: bool,
    /// Globs that select the matrix tests to run. An empty list selects all.
    pub include: Vec<String>,
    /// Globs that select the matrix tests to leave out.
    pub exclude: Vec<String>,
}

/// Where to read the quirks file from.
#[derive(Clone, Debug)]
pub enum QuirkSource {
    /// Read no quirks file (`-K`).
    Ignored,
    /// Look for a file with a default name in the working directory, then beside the program.
    Search,
    /// Read this file (`-Q`).
    File(PathBuf),
}

/// The options of `brownout soak`.
#[derive(Clone, Debug)]
pub struct SoakOptions {
    /// Whether to soak, verify a ledger, or read breadcrumbs.
    pub mode: SoakMode,
    /// The target, and how to connect to it.
    pub target: TargetOptions,
    /// The amount and duration of the random I/O.
    pub load: LoadOptions,
    /// The edge-case tests to run.
    pub tests: EdgeCaseTestOptions,
    /// Where to find the file that lists known misbehaviour of particular targets.
    pub quirks: QuirkSource,
    /// The ids of quirks to apply even if they are not confirmed (`-k`).
    pub forced_quirks: Vec<String>,
    /// Whether to skip the confirmation prompt (`-y`).
    pub is_confirmed: bool,
    /// Whether to show each matrix test and each pin as it happens.
    pub is_verbose: bool,
    /// Whether devsoak's `-m` was given, which selects Amiga memory and is reported as skipped.
    pub has_memory_option: bool,
    /// The shell command that ejects and inserts the medium (`-H`).
    pub medium_hook: Option<OsString>,
    /// The file in which each risky command is logged before it is sent (`-P`).
    pub breadcrumbs: Option<PathBuf>,
    /// The file that records which writes the target has promised are durable. `-` means stdout.
    pub ledger: Option<PathBuf>,
    /// The shell command that cuts the target's power and restores it.
    pub power_cycle: Option<OsString>,
    /// A saved fingerprint to compare this run's with.
    pub fingerprint: Option<PathBuf>,
    /// Where to save this run's fingerprint.
    pub save_fingerprint: Option<PathBuf>,
}

/// The settings that the supervisor sends to the engine process when it starts it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SoakPlan {
    pub(crate) target: TargetOptions,
    pub(crate) range: LbaRange,
    pub(crate) load: LoadOptions,
    pub(crate) tests: EdgeCaseTestOptions,
    pub(crate) quirks: Vec<Quirk>,
    pub(crate) forced_quirks: Vec<String>,
    pub(crate) is_verbose: bool,
    pub(crate) keeps_ledger: bool,
    pub(crate) cycles_power: bool,
    pub(crate) has_medium_hook: bool,
    /// If set, the engine only verifies this ledger against the target, and writes nothing.
    pub(crate) ledger_to_verify: Option<LedgerContents>,
    /// What was observed during `--power-cycle`, if the ledger is being verified after it.
    pub(crate) power_cut: Option<PowerCutObservations>,
}

impl SoakPlan {
    pub(crate) fn allows(&self, dialect: IoDialect) -> bool {
        self.target.dialects.is_empty() || self.target.dialects.contains(&dialect)
    }

    /// A hash of every setting that decides which answers a run pins. Two runs with the same
    /// hash pin the same names, unless the target has changed.
    pub(crate) fn settings_hash(&self) -> String {
        let Self { target, range, load, tests, .. } = self;
        let settings = serde_json::json!([
            env!("CARGO_PKG_VERSION"),
            target.cache,
            target.dialects,
            target.reconnect.is_some(),
            range,
            [load.workers, load.depth],
            load.max_transfer_bytes,
            tests,
            self.quirks,
            self.forced_quirks,
            self.keeps_ledger,
        ]);
        hex::encode(&Md5::digest(settings.to_string())[..8])
    }

    /// Whether only one request is in flight at a time. Such a run must repeat exactly from its
    /// seed, so its scheduling must not depend on the clock.
    pub(crate) fn is_sequential(&self) -> bool {
        self.load.workers * self.load.depth == 1
    }
}
