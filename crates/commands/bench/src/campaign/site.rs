//! Where a campaign runs: its scratch space, each arm's place, and the processes that run its commands.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use brownout_base::{Check, Status};
use brownout_block::{Disk, Dock, Filesystem, KernelLog, Volume};
use brownout_process::{Keeper, Scratch};
use brownout_sys::Isolation;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::plan::Plan;
use crate::family::Case;
use crate::meter::Marks;
use crate::{BenchOptions, Error};

/// What a volume has beside room for three times the largest size. Its image is sparse.
const SPARE_BYTES: u64 = 1 << 30;

/// Its parts go in this order.
pub(super) struct Site {
    /// It runs what is measured and the verifier, and ends all that either leaves running.
    pub(super) timer: Keeper,
    /// It runs all else, and keeps what a preparation leaves running.
    pub(super) steps: Keeper,
    pub(super) marks: Marks,
    /// Where a harness reports. The marks are beside it.
    pub(super) metrics: PathBuf,
    /// For each `on` of the family.
    places: BTreeMap<String, PathBuf>,
    _scratches: Vec<Scratch>,
    volumes: Vec<Volume>,
    /// Those of the volumes, by their places.
    images: BTreeMap<String, PathBuf>,
    log: Option<KernelLog>,
    /// About the volumes' checkers.
    warnings: Vec<Check>,
    _dock: Option<Dock>,
    root: Scratch,
}

impl Site {
    pub(super) fn open(options: &BenchOptions, plan: &Plan) -> Result<Self, Error> {
        let (family, parent) =
            (&plan.family, options.scratch.clone().unwrap_or_else(std::env::temp_dir));
        let root = Scratch::new(&parent).map_err(Error::at(&parent))?;
        let (mut dock, mut log, mut volumes, mut scratches, mut places) =
            (None, None, Vec::new(), Vec::new(), BTreeMap::new());
        let (mut images, mut warnings) = (BTreeMap::new(), Vec::new());
        let cases: Vec<Case<'_>> = plan.cases().collect();
        let named = cases
            .iter()
            .flat_map(|case| family.sides().iter().filter_map(|&side| family.place(case, side)));
        for on in named.collect::<BTreeSet<&String>>() {
            let path = plan.home.join(on);
            let found = brownout_sys::if_present(path.metadata()).map_err(Error::at(&path))?;
            if found.as_ref().is_some_and(fs::Metadata::is_dir) {
                let scratch = Scratch::new(&path).map_err(Error::at(&path))?;
                places.insert(on.clone(), scratch.path().to_owned());
                scratches.push(scratch);
                log.get_or_insert_with(KernelLog::follow_if_permitted);
                continue;
            }
            let filesystem = Filesystem::find(&if found.is_some() {
                path.to_string_lossy()
            } else {
                on.into()
            })?;
            let dock = match &mut dock {
                Some(dock) => dock,
                empty => empty.insert(Dock::enter(root.path(), |_| {})?),
            };
            // With a volume the watch is required, so it replaces one that a directory started.
            if volumes.is_empty() {
                log = Some(KernelLog::follow());
            }
            let largest = cases.iter().filter_map(|case| case.size).max().unwrap_or(0);
            let size = (3 * largest + SPARE_BYTES)
                .max(filesystem.describe()?.minimum_size)
                .next_multiple_of(1 << 20);
            let image = images.entry(on.clone()).or_insert_with(|| dock.path("image"));
            let mut volume =
                Volume::new(dock, &filesystem, vec![Disk::create(dock, image, size)?])?;
            volume.format()?;
            warnings.extend(volume.try_checker(dock)?);
            volume.mount()?;
            places.insert(on.clone(), volume.dir.clone());
            volumes.push(volume);
        }
        let line = root.path().join("line");
        fs::create_dir(&line).map_err(Error::at(&line))?;
        Ok(Self {
            timer: Keeper::start(&Isolation::default())?,
            steps: Keeper::start(&Isolation::default())?,
            marks: Marks::make(&line)?,
            metrics: line.join("metrics"),
            places,
            _scratches: scratches,
            volumes,
            images,
            log,
            warnings,
            _dock: dock,
            root,
        })
    }

    /// Where the directories of samples that are `on` something are made.
    pub(super) fn place(&self, on: Option<&String>) -> &Path {
        on.and_then(|on| self.places.get(on)).map_or(self.root.path(), PathBuf::as_path)
    }

    /// The file that holds the volume that samples are `on`, if that is one of ours.
    pub(super) fn image(&self, on: Option<&String>) -> Option<&Path> {
        self.images.get(on?).map(PathBuf::as_path)
    }

    /// The kind and the options of each place's filesystem.
    pub(super) fn facts(&self) -> Vec<(String, String)> {
        // brownout: allow(error-as-fact) a fact that is not known is left out
        let mounts = fs::read_to_string("/proc/thread-self/mountinfo").unwrap_or_default();
        let fact = |on: Option<&String>| {
            let id =
                // brownout: allow(error-as-fact) a fact that is not known is left out
                statx(CWD, self.place(on), AtFlags::empty(), StatxFlags::MNT_ID).ok()?.stx_mnt_id;
            let (_, about) = crate::host::field(&mounts, &format!("{id} "))?.split_once(" - ")?;
            let (kind, options) = about.split(' ').next().zip(about.rsplit(' ').next())?;
            Some((
                format!("filesystem of {}", on.map_or("the scratch space", String::as_str)),
                format!("{kind} {options}"),
            ))
        };
        self.places.keys().map(Some).chain([None]).filter_map(fact).collect()
    }

    /// Unmounts and checks the volumes that it made.
    pub(super) fn close(&mut self) -> Vec<Check> {
        let mut checks = std::mem::take(&mut self.warnings);
        for volume in &mut self.volumes {
            let (name, checked) =
                (volume.description.name.clone(), volume.unmount().and_then(|()| volume.check()));
            let id = format!("verification/volume/{name}");
            checks.push(match checked {
                Ok(()) if volume.description.has_checker() => Check::new(
                    id,
                    Status::Pass,
                    format!("{name} unmounts, and its checker accepts it"),
                ),
                Ok(()) => {
                    Check::new(id, Status::Pass, format!("{name} unmounts. It has no checker"))
                }
                Err(error @ brownout_block::Error::Step { .. }) => {
                    Check::new(id, Status::Fail, format!("{name}: {error}"))
                }
                Err(error) => Check::new(id, Status::CouldNotRun, format!("{name}: {error}")),
            });
        }
        checks.extend(self.log.take().into_iter().flat_map(|log| log.finish().0));
        checks
    }
}
