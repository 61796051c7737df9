//! Opens reference filesystems, and replays defects on them. A reference is a known-good
//! filesystem, which shows whether a failure is really the fault of the filesystem under test.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::defect::CaseDefect;
use crate::protocol::{ItemResult, KeepFiles, PosixRequest, TestEnv, TestItem};
use crate::session::CaseStop;
use crate::workspace::PosixWorkspace;
use crate::{Error, FsLocation, PosixOptions};

const KNOWN_GOOD: [&str; 4] = ["tmpfs", "ext4", "xfs", "btrfs"];
/// The time limit for a call on a reference. `--timeout` is meant only for the filesystem under
/// test.
const REFERENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// The reference filesystems of a run, which are opened as they are needed.
pub(super) struct ReferenceSet {
    /// The type of the filesystem under test. A reference of the same type would share its defects.
    tested_type: String,
    /// Candidate directories that have not been opened yet, with the preferred directory last.
    untried: Vec<PathBuf>,
    open: Vec<ReferenceFs>,
}

/// A known-good filesystem with a sandbox on it.
struct ReferenceFs {
    env: TestEnv,
    workspace: PosixWorkspace,
}

/// The result of replaying a defect on a reference filesystem.
pub(super) struct ReferenceResult {
    /// The reference's type and location, such as `tmpfs at /dev/shm`.
    pub(super) name: String,
    pub(super) result: ItemResult,
}

impl ReferenceResult {
    /// Whether the reference fails in the same way as the filesystem under test.
    pub(super) fn shares_defect(&self) -> bool {
        !self.result.defects.is_empty()
    }
}

impl ReferenceFs {
    fn open(dir: &Path) -> Result<Self, Error> {
        let mut workspace = PosixWorkspace::new(
            &FsLocation { dir: dir.to_owned(), sandbox: None, mount: None, keep: false },
            REFERENCE_TIMEOUT,
        )?;
        match workspace.create_sandbox() {
            Ok(env) => Ok(Self { env, workspace }),
            Err(error) => workspace.remove_sandboxes().and(Err(error)),
        }
    }
}

impl Drop for ReferenceFs {
    fn drop(&mut self) {
        // The run is over, so an error cannot be reported.
        let _ = self.workspace.remove_sandboxes();
    }
}

impl ReferenceSet {
    pub(super) fn new(options: &PosixOptions, tested: &str) -> Result<Self, Error> {
        let open = |dir: &PathBuf| {
            ReferenceFs::open(dir).map_err(|error| match error {
                Error::UnusableDir { dir, cause } => Error::Reference { dir, cause },
                other => other,
            })
        };
        let untried = if options.reference.is_some() {
            Vec::new()
        } else {
            vec![std::env::temp_dir(), "/dev/shm".into()]
        };
        Ok(Self {
            tested_type: tested.to_owned(),
            untried,
            open: options.reference.iter().map(open).collect::<Result<_, _>>()?,
        })
    }

    fn open_another(&mut self) -> Result<bool, Error> {
        while let Some(dir) = self.untried.pop() {
            match ReferenceFs::open(&dir) {
                Ok(found)
                    if KNOWN_GOOD.contains(&found.env.fs_type.as_str())
                        && found.env.fs_type != self.tested_type =>
                {
                    self.open.push(found);
                    return Ok(true);
                }
                Ok(_) | Err(Error::UnusableDir { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Runs `item` on the reference at `index`. Returns `None` if that says nothing about `defect`,
    /// because the reference lacks a feature or space, or fails differently.
    fn replay_on(
        &mut self,
        index: usize,
        item: &TestItem,
        defect: &CaseDefect,
        tested: &TestEnv,
    ) -> Result<Option<ReferenceResult>, Error> {
        let ReferenceFs { env, workspace } = &mut self.open[index];
        // Treat the same features as absent, so that the case makes the same calls.
        env.features.absent.clone_from(&tested.features.absent);
        // If the defect is in a probe, its feature is absent only because of the defect.
        for feature in defect.steps.iter().filter_map(|step| step.call.required_feature()) {
            env.features.absent.remove(&feature);
        }
        let result = workspace
            .main_worker
            .request::<ItemResult>(&PosixRequest::Run(env, item.clone(), KeepFiles::default()))?
            .ok();
        let has_run = |result: &ItemResult| {
            result.health_error.is_none()
                && matches!(result.stop, None | Some(CaseStop::FatalMismatch))
                && (result.defects.is_empty()
                    || result.defects.iter().any(|found| found.is_similar(defect, &tested.invoker)))
        };
        Ok(result.filter(has_run).map(|result| ReferenceResult {
            name: format!("{} at {}", env.fs_type, workspace.location.dir.display()),
            result,
        }))
    }

    /// Runs `item` on each reference in turn, and returns the first usable result.
    pub(super) fn replay(
        &mut self,
        item: &TestItem,
        defect: &CaseDefect,
        tested: &TestEnv,
    ) -> Result<Option<ReferenceResult>, Error> {
        let mut index = 0;
        while index < self.open.len() || self.open_another()? {
            if let Some(result) = self.replay_on(index, item, defect, tested)? {
                return Ok(Some(result));
            }
            index += 1;
        }
        Ok(None)
    }
}
