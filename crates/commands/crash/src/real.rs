//! `crash --on`: the workload runs on a real filesystem, whose crash images give the states.
//!
//! Each image is mounted, so that it recovers, and its files are read. They are then matched to the
//! crash of the trace that leaves the same files, which is what lets them be explained.

mod floor;
mod watchdog;

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use brownout_base::{Random, Status};
use brownout_block::{
    Cut, Disk, Dock, Filesystem, Studio, Tape, USUAL_LATENCY, Volume, write_image,
};
use brownout_dirtree::{Ownership, snapshot};
use brownout_explore::{RealState, floor_points};
use brownout_model::{
    Account, Change, Content, Durability, Model, OpId, Point, Rules, Timeline, Tree,
};
use brownout_process::KeeperError;
use brownout_record::Clock;
use brownout_report::Run;
use brownout_sys::interrupt;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

pub(crate) use self::watchdog::Watchdog;
use crate::site::Site;
use crate::voice::Voice;
use crate::{CrashOptions, Error, RealOptions};

const USUAL_SIZE: u64 = 1 << 30;
/// Most images differ only in what no file shows, so fewer are tried than states of a model.
const USUAL_IMAGES: usize = 500;
/// A store to a mapping, or another thread's call, can reach the disk this many operations before it is in the trace.
const LOOK_AHEAD: u32 = 16;
const DATA: &str = "data";

/// The volume that holds the data directory while the workload is recorded.
pub(crate) struct Stage {
    dock: Dock,
    filesystem: Filesystem,
    studio: Studio,
    binding: Binding,
    start: Content,
}

/// The data directory's path. Dropping it takes away what is mounted there.
struct Binding(PathBuf);

impl Drop for Binding {
    fn drop(&mut self) {
        // Nothing need be mounted there.
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// What was written to it.
pub(crate) struct Footage {
    dock: Dock,
    filesystem: Filesystem,
    pub(crate) name: String,
    pub(crate) model: Model,
    mounts_clones: bool,
    size: u64,
    tape: Tape,
    /// By operation, how many entries the log had.
    stamps: Vec<usize>,
    /// By state, an image that leaves it.
    cuts: Vec<Cut>,
    /// How many images the coverage floor has, and how many of them were mounted.
    pub(crate) floor_images: (u64, u64),
}

impl Stage {
    /// A new volume, which is not under the data directory yet.
    pub(crate) fn new(site: &Site, options: &RealOptions) -> Result<Self, Error> {
        let filesystem = Filesystem {
            options: options.mount_options.clone(),
            size: options.size,
            ..Filesystem::find(&options.filesystem)?
        };
        filesystem.require_size()?;
        let size = filesystem.size_for(&filesystem.describe()?, USUAL_SIZE);
        let dock = Dock::enter(site.root(), |_| {})?;
        let studio = Studio::open(&dock, &filesystem, size, USUAL_LATENCY)?;
        fs::create_dir(studio.volume.dir.join(DATA)).map_err(|cause| site.unusable(cause))?;
        Ok(Self {
            dock,
            filesystem,
            studio,
            binding: Binding(site.data().to_owned()),
            start: Content::default(),
        })
    }

    /// Where the data is on the volume.
    pub(crate) fn data(&self) -> PathBuf {
        self.studio.volume.dir.join(DATA)
    }

    /// Puts it under the data directory.
    pub(crate) fn bind(&self) -> Result<(), Error> {
        Ok(mount_bind(self.data(), &self.binding.0)
            .map_err(|cause| self.dock.unusable(cause.into()))?)
    }

    fn close(&mut self) -> Result<Content, Error> {
        drop(Binding(self.binding.0.clone()));
        Ok(self.studio.close()?)
    }

    /// Makes what is there durable, and returns the clock for what follows.
    pub(crate) fn begin(&mut self) -> Result<Clock, Error> {
        self.start = self.close()?;
        self.studio.begin(&self.start)?;
        self.bind()?;
        let recorder = self.studio.recorder.clone();
        Ok(Arc::new(move || recorder.position()))
    }

    /// Takes the volume away. `stamps` are the clock's.
    pub(crate) fn finish(mut self, timeline: &Timeline, stamps: &[u64]) -> Result<Footage, Error> {
        let stamp = |point: Point| point.last_op().map_or(0, |op| stamps[op.index()]);
        let is_sync =
            |&op: &OpId| matches!(timeline.change(op), Change::Sync { .. } | Change::SyncAll);
        // A sync that is part of a write is stamped with it.
        let syncs = timeline
            .ops()
            .filter(is_sync)
            .map(|op| (stamp(timeline.trace().ops[op.index()].began), stamp(op.after())));
        // The power can fail after the workload too: once another program's sync has committed the
        // journal, and while the rest is written back.
        File::create_new(self.studio.volume.dir.join("bystander"))
            .and_then(|file| file.sync_all())
            .map_err(|cause| self.dock.unusable(cause))?;
        let last = self.close()?;
        let tape = self.studio.tape(&self.start, syncs)?;
        if tape.image(&tape.whole()).digest() != last.digest()
            || last.digest() == self.start.digest()
        {
            return Err(Error::Unrecorded);
        }
        let (stamps, description) = (
            stamps.iter().map(|&stamp| tape.log.count_at(stamp)).collect(),
            &self.studio.volume.description,
        );
        Ok(Footage {
            name: description.name.clone(),
            model: description.model,
            mounts_clones: description.mounts_clones,
            size: last.size(),
            dock: self.dock,
            filesystem: self.filesystem,
            tape,
            stamps,
            cuts: Vec::new(),
            floor_images: (0, 0),
        })
    }
}

/// `tree` as a state at `point`.
fn identify(
    durability: &Durability<'_>,
    point: Point,
    tree: &Tree,
    is_in_floor: bool,
) -> RealState {
    let timeline = durability.timeline();
    let later = (point.0..=timeline.end().0.min(point.0 + LOOK_AHEAD))
        .map(Point)
        .take_while(|&later| timeline.acked_at(later) == timeline.acked_at(point));
    let crash = later.into_iter().find_map(|point| {
        if let Account::Allowed(crash) = durability.account_for(point, tree) {
            Some(crash)
        } else {
            None
        }
    });
    RealState { point, account: crash.ok_or_else(|| tree.clone()), is_in_floor }
}

impl Footage {
    fn recovered(&self, site: &Site, viewer: &mut Volume, cut: &Cut) -> Result<Tree, Error> {
        let blame = |error: brownout_block::Error| match error {
            brownout_block::Error::Step { .. } => Error::Unrecovered(error.to_string()),
            other => other.into(),
        };
        viewer.show(&self.tape.image(cut)).map_err(blame)?;
        let read = snapshot(&viewer.dir.join(DATA), Ownership::Ours, &mut site.spool());
        viewer.unmount().map_err(blame)?;
        Ok(read.map_err(|error| Error::Unrecovered(error.to_string()))?.tree)
    }

    /// The images to mount, with those of the floor first, and the size of the whole floor.
    fn choose_cuts(
        &self,
        timeline: &Timeline,
        rules: Rules,
        options: &CrashOptions,
    ) -> Result<(Vec<Cut>, usize), Error> {
        let exploring = &options.exploring;
        let points = floor_points(timeline, rules, exploring)?;
        let mut cuts = floor::cuts(&self.tape, &self.stamps, &points);
        let floor_size = cuts.len();
        let required =
            (floor_size * usize::from(exploring.min_coverage.unwrap_or(100))).div_ceil(100);
        let most = exploring.max_states.map_or(USUAL_IMAGES.max(required), |most| most as usize);
        let in_floor: HashSet<Cut> = cuts.iter().cloned().collect();
        let sample = self.tape.cuts(0, most, &mut Random::new(options.seed, "images"));
        cuts.extend(sample.into_iter().filter(|cut| !in_floor.contains(cut)));
        cuts.truncate(most);
        Ok((cuts, floor_size))
    }

    /// The distinct states that its images leave. The limit on time counts from `started`.
    pub(crate) fn states(
        &mut self,
        site: &Site,
        timeline: &Timeline,
        rules: Rules,
        (options, started): (&CrashOptions, Instant),
        (voice, beat): (Voice<'_>, &(dyn Fn() + Sync)),
    ) -> Result<Vec<RealState>, Error> {
        let (exploring, jobs) = (&options.exploring, options.jobs);
        let (cuts, floor_size) = self.choose_cuts(timeline, rules, options)?;
        // The checks need their share of the time too, and the images of the floor come before that.
        let has_time = |index: usize| {
            let limit = |time: Duration| if index < floor_size { time } else { time / 2 };
            exploring.max_time.is_none_or(|time| started.elapsed() < limit(time))
        };
        let mounted = AtomicUsize::new(0);
        let (durability, next, seen) = (
            Durability::new(timeline, rules),
            AtomicUsize::new(0),
            std::sync::Mutex::new(HashSet::new()),
        );
        let progress = voice.run.progress("mounting crash images", Some(cuts.len() as u64));
        let work =
            || -> Result<Vec<(usize, RealState)>, Error> {
                let (mut viewer, mut states) = (
                    Volume::new(
                        &self.dock,
                        &self.filesystem,
                        vec![Disk::in_memory(&self.dock, self.size)?],
                    )?,
                    Vec::new(),
                );
                while has_time(next.load(Ordering::Relaxed))
                    && let index = next.fetch_add(1, Ordering::Relaxed)
                    && let Some(cut) = cuts.get(index)
                {
                    if interrupt::requested() {
                        return Err(KeeperError::Interrupted.into());
                    }
                    let (tree, points) =
                        (self.recovered(site, &mut viewer, cut)?, cut.points(&self.stamps));
                    let is_new = |point: &Point| {
                        seen.lock().is_ok_and(|mut seen| {
                            seen.insert((
                                tree.digest(),
                                timeline.acked_at(*point),
                                timeline.epoch_at(*point),
                            ))
                        })
                    };
                    states.extend([*points.end(), *points.start()].into_iter().filter(is_new).map(
                        |point| (index, identify(&durability, point, &tree, index < floor_size)),
                    ));
                    mounted.fetch_add(1, Ordering::Relaxed);
                    progress.advance();
                    beat();
                }
                Ok(states)
            };
        let viewers = if self.mounts_clones { (jobs.get() * 4).min(cuts.len()).min(64) } else { 1 };
        let shares: Result<Vec<_>, Error> = std::thread::scope(|scope| {
            let work = || work().inspect_err(|_| next.store(cuts.len(), Ordering::Relaxed));
            let threads: Vec<_> = (0..viewers).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        });
        drop(progress);
        let mut found: Vec<(usize, RealState)> = shares?.into_iter().flatten().collect();
        found.sort_by_key(|(index, state)| (!state.is_in_floor, state.point, *index));
        let images = mounted.into_inner();
        self.floor_images = (floor_size as u64, images.min(floor_size) as u64);
        voice.count("images_mounted_count", images as u64);
        let order = if self.tape.reorders {
            ""
        } else {
            ". A sync did not flush the disk, so only writes in order are tried"
        };
        let message = format!(
            "{}'s {} writes and flushes give the disk's image, and {images} crash images of them mount{order}",
            self.name,
            self.tape.log.entries.len()
        );
        voice.say("recording/blocks", Status::Pass, message);
        self.cuts = found.iter().map(|(index, _)| cuts[*index].clone()).collect();
        Ok(found.into_iter().map(|(_, state)| state).collect())
    }

    /// Puts the image of a `state` in the evidence, and says where, and what it has lost.
    pub(crate) fn keep(&self, state: usize, run: &Run) -> String {
        let cut = &self.cuts[state];
        let write = |dir: &Path| {
            let path = dir.join(format!("{}-state-{}.img", self.name.replace('/', "-"), state + 1));
            let written =
                File::create(&path).and_then(|file| write_image(&self.tape.image(cut), &file));
            written.map_or_else(
                |cause| format!("it cannot be kept: {cause}"),
                |()| {
                    format!("{}, whose directory \"{DATA}\" shows it once mounted", path.display())
                },
            )
        };
        let kept = run
            .evidence_dir()
            .map_or_else(|error| format!("it cannot be kept: {error}"), |dir| write(&dir));
        format!("{kept}\nlost writes: {}", self.tape.losses(cut).join("\n"))
    }
}
