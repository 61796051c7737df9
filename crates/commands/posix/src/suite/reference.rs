//! Replays defects on reference filesystems. A reference is a known-good filesystem, which shows
//! whether a failure is the fault of the filesystem under test, and whether its reproducer is
//! valid.

use std::path::PathBuf;
use std::time::Duration;

use brownout_base::Check;

use super::plan::PlannedCase;
use crate::defect::CaseDefect;
use crate::mismatch::ResultField::*;
use crate::protocol::{FileRetentionPolicy, PosixRequest, TestSandboxConfig, WorkerTestUnit};
use crate::reproducer::LastCallResult;
use crate::session::CaseStop;
use crate::workspace::PosixWorkspace;
use crate::{Error, FsLocation, PosixOptions};

const KNOWN_GOOD: [&str; 4] = ["tmpfs", "ext4", "xfs", "btrfs"];
/// The time limit for a call on a reference. `--timeout` applies only to the filesystem under test.
const REFERENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// The reference filesystems of a run, which are opened as they are needed.
pub(super) struct ReferenceSet {
    /// Candidate directories that have not been opened yet, with the preferred directory last.
    untried: Vec<PathBuf>,
    open: Vec<ReferenceFs>,
}

/// A known-good filesystem with a sandbox on it.
struct ReferenceFs {
    env: TestSandboxConfig,
    workspace: PosixWorkspace,
}

/// The result of replaying a defect on a reference filesystem.
pub(super) struct ReferenceResult {
    /// The reference's type and location, such as `tmpfs at /dev/shm`.
    pub(super) name: String,
    /// Whether the reference fails in the same way as the filesystem under test.
    pub(super) shares_defect: bool,
    last_call: Option<LastCallResult>,
}

impl ReferenceFs {
    fn open(dir: PathBuf) -> Result<Self, Error> {
        let location = FsLocation { dir, sandbox: None, mount: None, keep: false };
        let mut workspace = PosixWorkspace::new(&location, REFERENCE_TIMEOUT)?;
        match workspace.create_sandbox() {
            Ok(env) => Ok(Self { env, workspace }),
            Err(error) => workspace.remove_sandboxes().and(Err(error)),
        }
    }

    /// Returns `None` if the replay says nothing about `defect`, because the reference lacks a
    /// feature or space, or fails differently.
    fn replay(
        &mut self,
        item: WorkerTestUnit,
        defect: &CaseDefect,
        tested: &TestSandboxConfig,
    ) -> Result<Option<ReferenceResult>, Error> {
        let mut env = self.env.clone();
        // Treat the same features as absent, so that the case makes the same calls.
        env.features.absent.clone_from(&tested.features.absent);
        // If the defect is in a probe, its feature is absent only because of the defect.
        for feature in defect.steps.iter().filter_map(|step| step.call.required_feature()) {
            env.features.absent.remove(&feature);
        }
        let request = PosixRequest::Run(env, item, FileRetentionPolicy::default());
        let result = self.workspace.main_worker.run(request)?;
        let shares_defect = result.defects.iter().any(|found| found.is_similar(defect));
        let is_usable = !result.is_disrupted()
            && matches!(result.stop, None | Some(CaseStop::FatalMismatch))
            && (shares_defect || result.defects.is_empty());
        let name = format!("{} at {}", self.env.fs_type, self.workspace.location.dir.display());
        let last_call = result.last_result;
        Ok(is_usable.then_some(ReferenceResult { name, shares_defect, last_call }))
    }
}

impl Drop for ReferenceFs {
    fn drop(&mut self) {
        // The run is over, so an error cannot be reported.
        let _ = self.workspace.remove_sandboxes();
    }
}

impl ReferenceSet {
    pub(super) fn new(options: &PosixOptions) -> Result<Self, Error> {
        let (untried, open) = match options.reference.clone().map(ReferenceFs::open) {
            None => (vec![std::env::temp_dir(), "/dev/shm".into()], Vec::new()),
            Some(Err(Error::UnusableDir { dir, cause })) => {
                return Err(Error::Reference { dir, cause });
            }
            Some(opened) => (Vec::new(), vec![opened?]),
        };
        Ok(Self { untried, open })
    }

    fn open_another(&mut self, tested_type: &str) -> Result<bool, Error> {
        // A filesystem of the type under test would share its defects.
        let is_suitable = |fs_type: &str| KNOWN_GOOD.contains(&fs_type) && fs_type != tested_type;
        while let Some(dir) = self.untried.pop() {
            match ReferenceFs::open(dir) {
                Ok(found) if is_suitable(&found.env.fs_type) => {
                    self.open.push(found);
                    return Ok(true);
                }
                Ok(_) | Err(Error::UnusableDir { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Replays `defect` on each reference in turn, and returns the first usable result.
    pub(super) fn replay(
        &mut self,
        case: &PlannedCase,
        defect: &CaseDefect,
        tested: &TestSandboxConfig,
    ) -> Result<Option<ReferenceResult>, Error> {
        // Rerun the whole case if its own code found the defect, because the steps alone would not.
        let item = if defect.is_from_model {
            WorkerTestUnit::Replay(defect.steps.clone())
        } else {
            case.item.clone()
        };
        let mut index = 0;
        while index < self.open.len() || self.open_another(&tested.fs_type)? {
            if let Some(result) = self.open[index].replay(item.clone(), defect, tested)? {
                return Ok(Some(result));
            }
            index += 1;
        }
        Ok(None)
    }
}

impl ReferenceResult {
    /// Whether `defect` is only a consequence of a wrong mode or owner among the `earlier` defects.
    /// If so, the call that showed `defect` has the same result on the reference filesystem.
    pub(super) fn is_side_effect(&self, defect: &CaseDefect, earlier: &[CaseDefect]) -> bool {
        !self.shares_defect
            && self.last_call.as_ref().is_some_and(|last_call| last_call.has_result_of(defect))
            && earlier.iter().any(|defect| matches!(defect.mismatch.field, Mode | Owner | Group))
    }
}

/// Adds the reference's result to `check`, and removes a reproducer that fails there too.
pub(super) fn with_reference(
    mut check: Check,
    defect: &CaseDefect,
    reference: Option<&ReferenceResult>,
) -> Check {
    let Some(ReferenceResult { name, shares_defect, last_call }) = reference else {
        let text = "no reference filesystem could replay the calls, so the reproducer is \
            unverified. Choose a known-good filesystem with --reference";
        return check.note("reference", text);
    };
    if *shares_defect {
        check.detail.program = None;
        return check;
    }
    let is_in_summary = !matches!(
        defect.mismatch.field,
        Precondition | Data | XattrValue | ExtraEntry | DotEntries | Other(_)
    );
    match last_call.as_ref().filter(|_| defect.is_from_model) {
        Some(last_call) if !last_call.is_expected_by(defect) => {
            check.detail.program = None;
            let text = format!(
                "these calls do not return the expected result on {name} either. The expectation \
                 is based on a mode or owner that this filesystem reported, which differs from \
                 what was set. Look for an ignored chmod, chown or creation mode"
            );
            check.note("no reproducer", text)
        }
        Some(last_call) if is_in_summary => {
            check.note("reference", format!("{name} returns {}", last_call.summary))
        }
        _ => check.note("reference", format!("{name} returns the expected result")),
    }
}
