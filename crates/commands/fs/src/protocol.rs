//! The messages between the supervisor and the engine process. Checks, notes, counts and progress
//! travel as ordinary events, and are not listed here.

use std::path::PathBuf;

use brownout_base::Check;
use brownout_block::{FsSpec, FsStep};
use brownout_sys::LoopDeviceId;
use brownout_vm::KernelReport;
use serde::{Deserialize, Serialize};

use crate::FsPlan;
use crate::sharding::StoredUnitResult;

/// The job of an engine process, which is the first message that it receives.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineStartupConfig {
    /// Run the plan's whole task, on volumes in the `scratch` directory.
    Task { plan: Box<FsPlan>, scratch: PathBuf },
    /// Execute one [`DiskAction`] at a time.
    Disk(DiskEngineConfig),
    /// Be the writer that `fs matrix` interrupts: write files under `root` until killed.
    Writer { root: PathBuf, key: u64 },
}

/// The settings of an engine that works on a disk which the supervisor owns.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DiskEngineConfig {
    /// The filesystem under test, followed by its second implementation if there is one.
    pub(crate) filesystems: Vec<FsSpec>,
    /// The disk device in a guest, or an image file on the host.
    pub(crate) disk: PathBuf,
    pub(crate) size: u64,
    pub(crate) scratch: PathBuf,
    pub(crate) seed: u64,
}

/// A message from the supervisor to the engine.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum FsRequest {
    /// Finish the task early, because the limit of findings is reached.
    StopTask,
    Disk(DiskAction),
}

/// One action on the supervisor's disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum DiskAction {
    Format,
    /// Create the fuzzer's seed filesystem, which has a few files of each kind.
    CreateSeed,
    /// Mount the volume, read everything, modify some files if `writes` is set, and unmount.
    Scan {
        writes: bool,
    },
    RunChecker,
    /// Mount the volume and start the writer, which sends `Acknowledged` after each batch of files.
    StartWriter,
    /// Kill the writer and unmount the volume.
    KillWriter,
    /// Mount with the driver at this index of `DiskEngineConfig::filesystems`, read everything,
    /// verify the acknowledged files, write one more file, and verify them all again after a
    /// remount.
    Recover {
        driver: usize,
        acknowledged: u64,
    },
    /// Create a bootable root filesystem with brownout as its init process.
    InstallRoot,
    /// Verify the file that the init process wrote to the root filesystem.
    VerifyRoot,
}

impl DiskAction {
    /// The index, in `DiskEngineConfig::filesystems`, of the driver that executes this request.
    pub(crate) fn driver(self) -> usize {
        if let Self::Recover { driver, .. } = self { driver } else { 0 }
    }

    /// What to call the program that crashes or hangs during this request.
    pub(crate) fn role(self) -> &'static str {
        if self == Self::RunChecker { "checker" } else { "driver" }
    }
}

/// A message from the engine to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FsResponse {
    /// The controls have passed, so later failures are blamed on the filesystem.
    ControlsPassed,
    /// The engine attached a loop device, which must be gone when the run ends.
    LoopAttached(LoopDeviceId),
    /// A failure in the work unit with this number, before shrinking. The supervisor reports it
    /// only if the run ends before `ShrinkDone` arrives.
    Unshrunk(u64, Check),
    /// A failed check, and a directory of files to copy into the evidence.
    Finding(Check, PathBuf),
    /// The failure in the work unit with this number has been reported, or is a duplicate.
    ShrinkDone(u64),
    /// A line to append to `results.jsonl`.
    SaveResult(StoredUnitResult),
    /// This shard had no work to do.
    IdleShard,
    TaskDone,
    /// The writer has synced this many batches, each of which makes one file durable.
    Acknowledged(u64),
    DiskDone(DiskResult),
    /// The engine cannot continue, for a reason that is not the filesystem's fault.
    CouldNotRun(String),
}

/// The result of one [`DiskAction`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum DiskResult {
    Done(VolumeScanResult),
    /// A step, such as the mount, failed cleanly. Holds the step and its error message.
    Failed(FsStep, String),
    /// The driver, the checker or the kernel crashed or hung. There is at least one report.
    Crashed(Vec<KernelReport>),
}

impl DiskResult {
    /// The result for a userspace process that crashed or hung. `trace` is its output or stacks.
    pub(crate) fn process_crash(kind: &str, how: &str, headline: String, trace: &str) -> Self {
        let trace = trace.lines().map(str::to_owned).collect();
        Self::Crashed(vec![KernelReport::of_process(kind, how, headline, trace)])
    }
}

/// What the engine found when it read a whole volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct VolumeScanResult {
    pub(crate) names: u64,
    pub(crate) bytes: u64,
    /// The path and error of the first system call that failed.
    pub(crate) first_error: Option<String>,
    /// Whether a userspace driver exited while the volume was mounted.
    pub(crate) driver_exited: bool,
    /// The byte offsets of the disk pages that the driver read.
    pub(crate) pages_read: Vec<u64>,
}
