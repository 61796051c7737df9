//! Sets up and tears down a campaign's scratch directories, volumes and command-running processes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status};
use brownout_block::{FsSpec, ImageDisk, KernelLogWatch, MountSandbox, Volume};
use brownout_process::{Reaper, ScratchDir};
use brownout_sys::{AtPath, IsolationConfig};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::plan::CampaignPlan;
use crate::Error;
use crate::family::BenchCase;
use crate::metrics::PhaseMarkers;

/// Space that a volume gets on top of three times the largest case size. Its image file is sparse.
const SPARE_BYTES: u64 = 1 << 30;

/// A campaign's scratch directories, volumes and reapers. The fields are dropped in this order, so
/// processes end before volumes are unmounted and directories are removed.
pub(super) struct BenchWorkspace {
    /// Runs the measured command and the verifier, and kills any process that they leave running.
    pub(super) timed_reaper: Reaper,
    /// Runs all other commands. Processes that `prepare` leaves running survive until the clean-up.
    pub(super) step_reaper: Reaper,
    pub(super) markers: PhaseMarkers,
    /// The file `$BROWNOUT_METRICS`, to which the benchmark's harness appends its metrics.
    pub(super) metrics_file: PathBuf,
    /// The parent of the sample directories, for each value of `on` in the family.
    sample_parents: BTreeMap<String, PathBuf>,
    _scratch_dirs: Vec<ScratchDir>,
    volumes: Vec<Volume>,
    /// The image file of each volume, by its value of `on`.
    images: BTreeMap<String, PathBuf>,
    kernel_log: Option<KernelLogWatch>,
    /// Warnings from trying out each volume's filesystem checker.
    warnings: Vec<Check>,
    _sandbox: Option<MountSandbox>,
    root: ScratchDir,
}

impl BenchWorkspace {
    pub(super) fn open(plan: &CampaignPlan<'_>) -> Result<Self, Error> {
        let family = &plan.family;
        let parent = plan.options.scratch.clone().unwrap_or_else(std::env::temp_dir);
        let root = ScratchDir::new(&parent).at(&parent)?;
        let mut sandbox = None;
        let mut kernel_log = None;
        let mut volumes = Vec::new();
        let mut scratch_dirs = Vec::new();
        let mut sample_parents = BTreeMap::new();
        let (mut images, mut warnings) = (BTreeMap::new(), Vec::new());
        let cases: Vec<BenchCase<'_>> = plan.cases().collect();
        let targets = cases
            .iter()
            .flat_map(|case| family.sides().iter().filter_map(|&side| family.location(case, side)));
        for on in targets.collect::<BTreeSet<&String>>() {
            let path = plan.family_dir.join(on);
            let metadata = brownout_sys::if_present(path.metadata()).at(&path)?;
            if metadata.as_ref().is_some_and(fs::Metadata::is_dir) {
                let scratch = ScratchDir::new(&path).at(&path)?;
                sample_parents.insert(on.clone(), scratch.path().to_owned());
                scratch_dirs.push(scratch);
                kernel_log.get_or_insert_with(KernelLogWatch::follow_if_permitted);
                continue;
            }
            let filesystem =
                FsSpec::find(&if metadata.is_some() { path.to_string_lossy() } else { on.into() })?;
            let sandbox = match &mut sandbox {
                Some(sandbox) => sandbox,
                empty => empty.insert(MountSandbox::enter(root.path(), |_| {})?),
            };
            // A volume requires the kernel log to be watched, so replace the optional watch that a
            // directory may have started.
            if volumes.is_empty() {
                kernel_log = Some(KernelLogWatch::follow());
            }
            let largest = cases.iter().filter_map(|case| case.size).max().unwrap_or(0);
            let size = (3 * largest + SPARE_BYTES)
                .max(filesystem.description()?.minimum_size)
                .next_multiple_of(1 << 20);
            let image = images.entry(on.clone()).or_insert_with(|| sandbox.unique_path("image"));
            let mut volume =
                Volume::new(sandbox, &filesystem, vec![ImageDisk::create(sandbox, image, size)?])?;
            volume.format()?;
            warnings.extend(volume.verify_checker(sandbox)?);
            volume.mount()?;
            sample_parents.insert(on.clone(), volume.dir.clone());
            volumes.push(volume);
        }
        let protocol_dir = root.path().join("line");
        fs::create_dir(&protocol_dir).at(&protocol_dir)?;
        Ok(Self {
            timed_reaper: Reaper::spawn(&IsolationConfig::default())?,
            step_reaper: Reaper::spawn(&IsolationConfig::default())?,
            markers: PhaseMarkers::create(&protocol_dir)?,
            metrics_file: protocol_dir.join("metrics"),
            sample_parents,
            _scratch_dirs: scratch_dirs,
            volumes,
            images,
            kernel_log,
            warnings,
            _sandbox: sandbox,
            root,
        })
    }

    /// The directory in which sample directories are created, for a given value of `on`.
    pub(super) fn sample_parent(&self, on: Option<&String>) -> &Path {
        on.and_then(|on| self.sample_parents.get(on)).map_or(self.root.path(), PathBuf::as_path)
    }

    /// The image file of the volume that `on` names, if brownout created that volume.
    pub(super) fn image(&self, on: Option<&String>) -> Option<&Path> {
        self.images.get(on?).map(PathBuf::as_path)
    }

    /// The filesystem type and mount options under each parent of sample directories.
    pub(super) fn filesystem_facts(&self) -> Vec<(String, String)> {
        // Mount details that cannot be read are left out of the evidence.
        let mounts = brownout_sys::mount_table().unwrap_or_default();
        let fact = |on: Option<&String>| {
            let id =
                // brownout: allow(error-as-fact) unknown mount details are left out of the evidence
                statx(CWD, self.sample_parent(on), AtFlags::empty(), StatxFlags::MNT_ID).ok()?.stx_mnt_id;
            let mount = mounts.iter().find(|mount| mount.id == id)?;
            Some((
                format!("filesystem of {}", on.map_or("the scratch space", String::as_str)),
                format!("{} {}", mount.fs_type, mount.options),
            ))
        };
        self.sample_parents.keys().map(Some).chain([None]).filter_map(fact).collect()
    }

    /// Unmounts the volumes, runs their filesystem checkers, and returns the resulting checks.
    pub(super) fn close(&mut self) -> Vec<Check> {
        let mut checks = std::mem::take(&mut self.warnings);
        for volume in &mut self.volumes {
            let name = volume.description.name.clone();
            let (status, message) = match volume.unmount().and_then(|()| volume.run_checker()) {
                Ok(()) if volume.description.has_checker() => {
                    (Status::Pass, "unmounts, and its checker accepts it".to_owned())
                }
                Ok(()) => (Status::Pass, "unmounts. It has no checker".to_owned()),
                Err(error @ brownout_block::Error::StepFailed { .. }) => {
                    (Status::Fail, format!("failed: {error}"))
                }
                Err(error) => (Status::CouldNotRun, format!("cannot be checked: {error}")),
            };
            let id = format!("verification/volume/{name}");
            checks.push(Check::new(id, status, format!("the {name} volume {message}")));
        }
        if let Some(kernel_log) = self.kernel_log.take() {
            checks.extend(kernel_log.finish().0);
        }
        checks
    }
}
