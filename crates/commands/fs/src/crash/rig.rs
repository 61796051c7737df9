//! One worker's volumes: one that records workloads, and one that crash images are mounted on.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use brownout_block::{Cut, Disk, Studio, Tape, Volume};
use brownout_dirtree::{Ownership, SnapshotError, snapshot};
use brownout_model::{Attrs, Content, Tree};
use brownout_sys::Spool;

use super::judge::{Flaw, Judge, Ruling};
use super::step::{Defaults, Step, Verb};
use super::totals::Cost;
use super::workload::{Ground, START_KEY, Script, Steps};
use crate::Error;
use crate::engine::{Engine, advance, is_stopping};
use crate::error::During;
use crate::stuff::stuff;

/// Where workloads run. The root may hold what is the filesystem's own.
const WORK: &str = "work";

pub(super) struct Rig<'a> {
    pub(super) engine: &'a Engine,
    pub(super) studio: Studio,
    pub(super) viewer: Volume,
    /// The image that workloads start from, and what that holds.
    pub(super) base: Content,
    pub(super) ground: Ground,
    /// The states since this was last taken.
    pub(super) cost: Cost,
}

/// A workload's run.
pub(super) struct Take {
    pub(super) tape: Tape,
    /// How many entries the log had before the first step, and when each step had ended.
    pub(super) first: usize,
    pub(super) stamps: Vec<usize>,
    /// What the step after those failed with, if one did.
    pub(super) failure: Option<String>,
}

impl Take {
    /// The index of the step that was running when the log's entry `index` was issued. It is the
    /// number of steps if all had ended.
    pub(super) fn step_at(&self, index: usize) -> usize {
        self.stamps.partition_point(|&stamp| stamp <= index)
    }
}

/// How many steps may have ended when the power failed at `cut`. `stamps` is that of a [`Take`].
pub(super) fn steps_ended(cut: &Cut, stamps: &[usize]) -> RangeInclusive<usize> {
    let points = cut.points(stamps);
    points.start().index()..=points.end().index()
}

/// A failure of the filesystem as a flaw. Other errors stay errors.
pub(super) fn flaw_of(error: Error) -> Result<Flaw, Error> {
    error.into_step().map(|(kind, said)| Flaw { kind, said, after: None })
}

pub(super) fn read_tree(engine: &Engine, dir: &Path) -> Result<Tree, Error> {
    match snapshot(dir, Ownership::Ours, &mut Spool::new(engine.dock.dir())) {
        Ok(snapshot) => Ok(snapshot.tree),
        Err(SnapshotError::Spool { cause, .. }) => Err(engine.dock.unusable(cause).into()),
        Err(SnapshotError::Read { path, cause }) => Err(Error::step(
            "read",
            format!("./{}: {cause}", path.strip_prefix(dir).unwrap_or(&path).display()),
        )),
        Err(other) => Err(Error::step("read", other)),
    }
}

/// Makes a file in `dir`, and syncs both.
pub(super) fn write_and_sync(dir: &Path, name: &str) -> std::io::Result<()> {
    let mut file = File::create(dir.join(name))?;
    file.write_all(&stuff(u64::MAX, 0, 5000))?;
    file.sync_all()
}

/// Mounts `image` and has `look` judge it. Then it must take a write, unmount and satisfy the checker.
pub(super) fn visit(
    viewer: &mut Volume,
    image: &Content,
    look: impl FnOnce(&mut Volume) -> Result<Option<Flaw>, Error>,
) -> Result<Option<Flaw>, Error> {
    let visited = viewer.show(image).map_err(Error::from).and_then(|()| {
        let looked = look(viewer).and_then(|flaw| match flaw {
            None => write_and_sync(&viewer.dir, "brownout-probe").during("write").map(|()| None),
            flaw => Ok(flaw),
        });
        let left = viewer.unmount();
        match looked? {
            None => Ok(left.and_then(|()| viewer.check()).map(|()| None)?),
            flaw => Ok(flaw),
        }
    });
    advance(0);
    visited.or_else(|error| flaw_of(error).map(Some))
}

impl<'a> Rig<'a> {
    pub(super) fn new(engine: &'a Engine, latency: Duration) -> Result<Self, Error> {
        let (dock, filesystem, size) = (&engine.dock, &engine.plan.filesystem, engine.size(0));
        let mut studio = Studio::open(dock, filesystem, size, latency)?;
        let work = studio.volume.dir.join(WORK);
        fs::create_dir(&work).during("first write")?;
        Steps::start()
            .0
            .iter()
            .zip(START_KEY..)
            .try_for_each(|(step, key)| step.perform(&work, key))
            .during("first write")?;
        let made = read_tree(engine, &work)?;
        let attrs = |path: &[u8]| {
            made.lookup(path)
                .and_then(|inode| made.node(inode))
                .map(|node| Attrs { modified: None, ..(*node.attrs).clone() })
        };
        let ground = Ground::new(Defaults {
            file: attrs(b"f").unwrap_or_default(),
            dir: attrs(b"a").unwrap_or_default(),
        });
        let base = studio.close()?;
        let viewer = Volume::new(dock, filesystem, vec![Disk::in_memory(dock, size)?])?;
        advance(0);
        Ok(Self { engine, studio, viewer, base, ground, cost: Cost::default() })
    }

    /// Runs `steps` on the base until one fails, and leaves the volume mounted. The disk fails from position `fault` on.
    pub(super) fn perform(
        &mut self,
        steps: &[Step],
        script: &Script,
        fault: Option<u64>,
    ) -> Result<Take, Error> {
        self.studio.begin(&self.base)?;
        let (recorder, work) = (self.studio.recorder.clone(), self.studio.volume.dir.join(WORK));
        let (mut positions, mut failure) = (vec![recorder.position()], None);
        recorder.fail_from(fault)?;
        for (step, key) in steps.iter().zip(0..) {
            if fault.is_none() && is_stopping() {
                self.studio.volume.unmount()?;
                return Err(Error::Stopped);
            }
            let done = step.perform(&work, key);
            if fault.is_none()
                && done.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::StorageFull)
            {
                return Err(Error::TooSmall(format!("`{step}` found no space")));
            }
            let done = done.during("workload").and_then(|()| match step.verb {
                Verb::Remount => Ok(self.studio.volume.remount()?),
                _ => Ok(()),
            });
            if let Err(error) = done {
                failure = Some(format!("`{step}` gave {}", error.into_step()?.1));
                break;
            }
            positions.push(recorder.position());
            advance(0);
        }
        let syncs = positions
            .windows(2)
            .zip(0..)
            .filter(|(_, index)| script.syncs(*index))
            .map(|(pair, _)| (pair[0], pair[1]));
        let tape = self.studio.tape(&self.base, syncs)?;
        let mut counts = positions.iter().map(|&position| tape.log.count_at(position));
        Ok(Take { first: counts.next().unwrap_or(0), stamps: counts.collect(), tape, failure })
    }

    /// Records `steps`, none of which may fail.
    pub(super) fn record(&mut self, steps: &[Step], script: &Script) -> Result<Take, Error> {
        let take = self.perform(steps, script, None)?;
        let left = self.studio.volume.unmount();
        take.failure.as_ref().map_or(Ok(()), |failure| Err(Error::step("workload", failure)))?;
        Ok(left.map(|()| take)?)
    }

    /// Records the recovery of `image`, and its unmounting.
    pub(super) fn recover(&mut self, image: &Content, reorders: bool) -> Result<Tape, Error> {
        self.studio.begin(image)?;
        self.studio.volume.unmount()?;
        let mut tape = self.studio.tape(image, [])?;
        tape.reorders &= reorders;
        Ok(tape)
    }

    /// Puts `image` through all that a state must bear. If it `empties`, all in it must be removable too.
    pub(super) fn examine(
        &mut self,
        image: &Content,
        judge: &Judge<'_>,
        ended: RangeInclusive<usize>,
        empties: bool,
    ) -> Result<Option<Flaw>, Error> {
        let (engine, undecided) = (self.engine, &mut self.cost.undecided);
        let flaw = visit(&mut self.viewer, image, |viewer| {
            Ok(match judge.rule(ended, &read_tree(engine, &viewer.dir.join(WORK))?) {
                Ruling::Flawed(flaw) => Some(flaw),
                ruling => {
                    *undecided += u64::from(matches!(ruling, Ruling::Undecided));
                    None
                }
            })
        })?;
        if flaw.is_some() || !empties {
            return Ok(flaw);
        }
        // On an image of its own, as removing damage would hide it from the checker.
        visit(&mut self.viewer, image, |viewer| {
            fs::remove_dir_all(viewer.dir.join(WORK)).during("removal").map(|()| None)
        })
    }
}
