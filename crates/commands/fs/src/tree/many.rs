//! Files that each hold their own path: made, churned through a snapshot, counted, read and deleted.

use std::path::Path;
use std::sync::PoisonError;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, io};

use brownout_base::Status;
use brownout_block::{Access, Volume};

use super::phase;
use crate::Error;
use crate::engine::{Engine, advance, count, doing, in_parallel, note, say, sync_volume};
use crate::error::During;
use crate::full::{await_space, free_bytes};

const FILES_PER_DIR: u64 = 1000;
/// A volume has this much for each file, as ext4 gives an inode to every 16 KiB. The image takes less.
const ROOM_PER_FILE: u64 = 24 << 10;
const SCRATCH_PER_FILE: u64 = 6 << 10;
/// One file in so many is deleted and written again.
const CHURN_EVERY: u64 = 10;
const MOST_LISTED: usize = 100;
/// The step that reads every file. Its name is in the released id `tree/spot-check`.
const READ_STEP: &str = "spot check";
const WORK: &str = "work";
const SNAPSHOT: &str = "CHURN";

struct Forest<'a> {
    engine: &'a Engine,
    files: u64,
}

fn name(number: u64) -> String {
    format!("{}/{number}", number / FILES_PER_DIR)
}

fn content(number: u64, is_churned: bool) -> String {
    format!("{}{}\n", name(number), if is_churned { ", again" } else { "" })
}

fn churns(number: u64) -> bool {
    number.is_multiple_of(CHURN_EVERY)
}

impl Forest<'_> {
    fn dirs(&self) -> u64 {
        self.files.div_ceil(FILES_PER_DIR)
    }

    fn numbers(&self, dir: u64) -> std::ops::Range<u64> {
        dir * FILES_PER_DIR..self.files.min((dir + 1) * FILES_PER_DIR)
    }

    /// Has the writers do `work` for each directory.
    fn each_dir(
        &self,
        step: &'static str,
        work: impl Fn(u64) -> io::Result<()> + Sync,
    ) -> Result<(), Error> {
        let next = AtomicU64::new(0);
        in_parallel(self.engine.plan.jobs, |_| {
            let mut dirs = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
                .take_while(|&dir| dir < self.dirs());
            dirs.try_for_each(|dir| match work(dir) {
                Err(cause) if cause.kind() == io::ErrorKind::StorageFull => {
                    Err(Error::TooSmall(format!("in directory {dir} of {}", self.dirs())))
                }
                done => done
                    .map_err(|cause| Error::step(step, format!("in the directory {dir}: {cause}"))),
            })
            .inspect_err(|_| next.store(self.dirs(), Ordering::Relaxed))
        })
        .map(drop)
    }

    fn create(&self, work: &Path) -> Result<(), Error> {
        fs::create_dir(work).during("creation")?;
        self.each_dir("creation", |dir| {
            fs::create_dir(work.join(dir.to_string()))?;
            self.numbers(dir).try_for_each(|number| {
                fs::write(work.join(name(number)), content(number, false)).inspect(|()| advance(1))
            })
        })
    }

    /// Half way through, the snapshot is taken, if there is a command for that.
    fn churn(&self, volume: &mut Volume, snapshot: Option<&str>) -> Result<(), Error> {
        let (work, (halfway, reached)) = (volume.dir.join(WORK), std::sync::mpsc::channel());
        let middle = self.files / 2 / CHURN_EVERY * CHURN_EVERY;
        std::thread::scope(|scope| {
            let churning = std::thread::Builder::new().spawn_scoped(scope, move || {
                self.each_dir("churn", |dir| {
                    self.numbers(dir).filter(|&number| churns(number)).try_for_each(|number| {
                        (number == middle).then(|| halfway.send(()));
                        advance(1);
                        fs::remove_file(work.join(name(number))).and_then(|()| {
                            fs::write(work.join(name(number)), content(number, true))
                        })
                    })
                })
            })?;
            let taken = snapshot.filter(|_| reached.recv().is_ok()).map(|script| {
                volume.run("snapshot", script, &[("BROWNOUT_NAME", SNAPSHOT.into())])
            });
            churning.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(taken.transpose().map(drop)?)
        })
    }

    /// Lists all, and requires each file once and nothing else. In a snapshot one that churned may be absent.
    fn census(&self, work: &Path, is_snapshot: bool) -> Result<u64, Error> {
        let (found, wrong) = (AtomicU64::new(0), std::sync::Mutex::new(Vec::new()));
        let complain = |what: String| {
            drop(
                wrong.lock().map(|mut wrong| (wrong.len() < MOST_LISTED).then(|| wrong.push(what))),
            )
        };
        let dirs = fs::read_dir(work)
            .and_then(|mut entries| entries.try_fold(0, |count, entry| entry.map(|_| count + 1)))
            .during("count")?;
        if dirs != self.dirs() {
            complain(format!("there are {dirs} directories, not {}", self.dirs()));
        }
        self.each_dir("count", |dir| {
            let (numbers, mut seen) = (self.numbers(dir), [false; FILES_PER_DIR as usize]);
            for entry in fs::read_dir(work.join(dir.to_string()))? {
                let entry = entry?;
                let number = entry
                    .file_name()
                    .to_str()
                    .and_then(|name| name.parse().ok())
                    .filter(|number| numbers.contains(number));
                if number.is_none_or(|number: u64| {
                    std::mem::replace(&mut seen[(number - numbers.start) as usize], true)
                }) || !entry.metadata()?.is_file()
                {
                    complain(format!(
                        "{dir}/{} is listed twice, or was never made",
                        entry.file_name().display()
                    ));
                }
                found.fetch_add(1, Ordering::Relaxed);
                advance(1);
            }
            let missing = numbers
                .zip(seen)
                .filter(|&(number, is_seen)| !(is_seen || is_snapshot && churns(number)));
            missing.for_each(|(number, _)| complain(format!("{} is missing", name(number))));
            Ok(())
        })?;
        let (found, wrong) = (found.into_inner(), wrong.into_inner().unwrap_or_default());
        if wrong.is_empty() {
            Ok(found)
        } else {
            Err(Error::step(
                "count",
                format!(
                    "{found} names are listed for {} files, and not each once\n{}",
                    self.files,
                    wrong.join("\n")
                ),
            ))
        }
    }

    /// What is wrong with the file `number`, if anything is. A snapshot may have caught it at any stage of its churn.
    fn flaw(work: &Path, number: u64, is_snapshot: bool) -> Option<String> {
        let is_loose = is_snapshot && churns(number);
        advance(1);
        match fs::read(work.join(name(number))) {
            Ok(bytes) if bytes == content(number, churns(number)).as_bytes() => None,
            Ok(bytes)
                if is_loose && (bytes.is_empty() || bytes == content(number, false).as_bytes()) =>
            {
                None
            }
            Err(cause) if is_loose && cause.kind() == io::ErrorKind::NotFound => None,
            Ok(bytes) => Some(format!(
                "{} holds \"{}\"",
                name(number),
                bytes[..bytes.len().min(40)].escape_ascii()
            )),
            Err(cause) => Some(format!("{}: {cause}", name(number))),
        }
    }

    /// Reads every file, and requires each to hold its own path.
    fn read_all(&self, work: &Path, is_snapshot: bool) -> Result<(), Error> {
        let (wrong, listed) = (AtomicU64::new(0), std::sync::Mutex::new(Vec::new()));
        self.each_dir(READ_STEP, |dir| {
            for flaw in self.numbers(dir).filter_map(|number| Self::flaw(work, number, is_snapshot))
            {
                if wrong.fetch_add(1, Ordering::Relaxed) < MOST_LISTED as u64 {
                    listed.lock().unwrap_or_else(PoisonError::into_inner).push(flaw);
                }
            }
            Ok(())
        })?;
        let listed = listed.into_inner().unwrap_or_else(PoisonError::into_inner).join("\n");
        match wrong.into_inner() {
            0 => Ok(()),
            wrong => Err(Error::step(
                READ_STEP,
                format!("{wrong} of {} files are wrong\n{listed}", self.files),
            )),
        }
    }

    /// In a tree of three files, a changed one and a missing one must be noticed.
    fn hold_controls(engine: &Engine, volume: &mut Volume) -> Result<(), Error> {
        let (small, work) = (Forest { engine, files: 3 }, volume.dir.join(WORK));
        volume.mount()?;
        small.create(&work)?;
        small.churn(volume, None)?;
        small.census(&work, false).and_then(|_| small.read_all(&work, false))?;
        fs::write(work.join(name(1)), content(2, false)).during("write")?;
        let sees_change = small.read_all(&work, false).is_err();
        fs::remove_file(work.join(name(2))).during("write")?;
        if !sees_change || small.census(&work, false).is_ok() {
            return Err(Error::Blind("a changed or a missing file is not noticed".to_owned()));
        }
        fs::remove_dir_all(&work).during("write")?;
        say("control/tree", Status::Pass, "a changed file and a missing one are noticed");
        Ok(())
    }
}

pub(super) fn many(engine: &Engine, files: u64) -> Result<(), Error> {
    engine.require_room(files * SCRATCH_PER_FILE)?;
    doing("trying the controls", None);
    let mut volume =
        engine.volume(engine.size(engine.description.minimum_size + files * ROOM_PER_FILE), 1)?;
    engine.try_out(&mut volume)?;
    Forest::hold_controls(engine, &mut volume)?;
    engine.trust();

    let (forest, work, empty) =
        (Forest { engine, files }, volume.dir.join(WORK), free_bytes(&volume.dir)?);
    let snapshot =
        engine.description.subvolumes.as_ref().and_then(|commands| commands.snapshot.as_deref());
    phase("create", files, || forest.create(&work))?;
    phase("sync", 0, || sync_volume(&work).during("sync"))?;
    phase("churn", files.div_ceil(CHURN_EVERY), || forest.churn(&mut volume, snapshot))?;
    phase("unmount", 0, || Ok(volume.unmount()?))?;
    phase("check", 0, || Ok(volume.check()?))?;
    phase("mount", 0, || Ok(volume.disks[0].settle().and_then(|()| volume.mount())?))?;
    let found = phase("count", files, || forest.census(&work, false))?;
    count("files_count", found);
    phase("spot-check", files, || forest.read_all(&work, false))?;
    say(
        "tree/files",
        Status::Pass,
        format!("all {found} files are there after a remount, and each holds its own path"),
    );

    let used = empty.saturating_sub(free_bytes(&work)?);
    phase("delete", files, || {
        forest.each_dir("deletion", |dir| {
            forest.numbers(dir).try_for_each(|number| {
                fs::remove_file(work.join(name(number))).inspect(|()| advance(1))
            })?;
            fs::remove_dir(work.join(dir.to_string()))
        })?;
        fs::remove_dir(&work).during("deletion")
    })?;
    let free = await_space(
        &mut volume,
        empty - used / 10,
        Duration::from_secs(if snapshot.is_some() { 0 } else { 5 }),
    )?;
    let kept = if snapshot.is_some() { ", with the snapshot" } else { "" };
    note(
        "space",
        format!(
            "the tree took {} MiB. After its deletion {} are in use{kept}",
            used >> 20,
            empty.saturating_sub(free) >> 20
        ),
    );
    volume.unmount()?;
    volume.check()?;
    say("tree/delete", Status::Pass, "all is deleted, and the volume unmounts clean");
    if snapshot.is_none() {
        say("tree/snapshot", Status::Skipped, "the description has no snapshots");
        return Ok(());
    }
    engine.attempt("tree/snapshot", || {
        volume.mount_as(Access { is_read_only: true, name: SNAPSHOT, origin: "", label: None })?;
        let found = phase("snapshot", files, || forest.census(&work, true))?;
        forest.read_all(&work, true)?;
        volume.unmount()?;
        say("tree/snapshot", Status::Pass, format!("a snapshot from the middle of the churn still has {found} files, and each holds its own path"));
        Ok(())
    })
}
