//! `fs tree --files`: creates many files that each contain their own path. It rewrites some during
//! a snapshot, then counts, reads and deletes them all.

use std::path::Path;
use std::sync::PoisonError;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, io};

use brownout_base::Status;
use brownout_block::{MountRequest, Volume};

use super::timed_phase;
use crate::Error;
use crate::engine::{
    FsEngine, begin_phase, count, heartbeat, in_parallel, note, report_status, sync_volume,
};
use crate::error::StepContext;
use crate::full::{free_bytes, wait_for_space};

const FILES_PER_DIR: u64 = 1000;
/// The volume size per file. ext4 allocates one inode per 16 KiB. The sparse image uses less.
const VOLUME_BYTES_PER_FILE: u64 = 24 << 10;
const SCRATCH_BYTES_PER_FILE: u64 = 6 << 10;
/// One file in this many is deleted and written again, which is called churn.
const CHURN_EVERY: u64 = 10;
const MAX_LISTED: usize = 100;
/// The step that reads every file. Its name is fixed by the released id `tree/spot-check`.
const READ_STEP: &str = "spot check";
const WORK_DIR: &str = "work";
const SNAPSHOT_NAME: &str = "CHURN";

/// Creates, rewrites and verifies a tree of numbered files.
struct TreeGenerator<'a> {
    engine: &'a FsEngine,
    files: u64,
}

fn file_path(number: u64) -> String {
    format!("{}/{number}", number / FILES_PER_DIR)
}

fn file_content(number: u64, is_churned: bool) -> String {
    format!("{}{}\n", file_path(number), if is_churned { ", again" } else { "" })
}

fn is_rewritten(number: u64) -> bool {
    number.is_multiple_of(CHURN_EVERY)
}

impl TreeGenerator<'_> {
    fn dirs(&self) -> u64 {
        self.files.div_ceil(FILES_PER_DIR)
    }

    fn numbers(&self, dir: u64) -> std::ops::Range<u64> {
        dir * FILES_PER_DIR..self.files.min((dir + 1) * FILES_PER_DIR)
    }

    /// Runs `work` for each directory, in parallel. An error is a failure of `step`.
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
                    Err(Error::VolumeTooSmall(format!("in directory {dir} of {}", self.dirs())))
                }
                done => {
                    done.map_err(|cause| Error::step(step, format!("in directory {dir}: {cause}")))
                }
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
                fs::write(work.join(file_path(number)), file_content(number, false))
                    .inspect(|()| heartbeat(1))
            })
        })
    }

    /// Deletes and rewrites every tenth file. Runs the `snapshot` command, if any, half way
    /// through.
    fn churn(&self, volume: &mut Volume, snapshot: Option<&str>) -> Result<(), Error> {
        let (work, (halfway, reached)) = (volume.dir.join(WORK_DIR), std::sync::mpsc::channel());
        let middle = self.files / 2 / CHURN_EVERY * CHURN_EVERY;
        std::thread::scope(|scope| {
            let churning = std::thread::Builder::new().spawn_scoped(scope, move || {
                self.each_dir("churn", |dir| {
                    self.numbers(dir).filter(|&number| is_rewritten(number)).try_for_each(
                        |number| {
                            (number == middle).then(|| halfway.send(()));
                            heartbeat(1);
                            fs::remove_file(work.join(file_path(number))).and_then(|()| {
                                fs::write(work.join(file_path(number)), file_content(number, true))
                            })
                        },
                    )
                })
            })?;
            let taken = snapshot.filter(|_| reached.recv().is_ok()).map(|script| {
                volume.run("snapshot", script, &[("BROWNOUT_NAME", SNAPSHOT_NAME.into())])
            });
            churning.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(taken.transpose().map(drop)?)
        })
    }

    /// Lists every directory, and verifies that each file appears once and nothing else does. In a
    /// snapshot, a churned file may be missing. Returns the number of files found.
    fn verify_listing(&self, work: &Path, is_snapshot: bool) -> Result<u64, Error> {
        let (found, wrong) = (AtomicU64::new(0), std::sync::Mutex::new(Vec::new()));
        let add_problem = |what: String| {
            drop(wrong.lock().map(|mut wrong| (wrong.len() < MAX_LISTED).then(|| wrong.push(what))))
        };
        let dirs = fs::read_dir(work)
            .and_then(|mut entries| entries.try_fold(0, |count, entry| entry.map(|_| count + 1)))
            .during("count")?;
        if dirs != self.dirs() {
            add_problem(format!("there are {dirs} directories, not {}", self.dirs()));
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
                    add_problem(format!(
                        "{dir}/{} is listed twice, or was never created",
                        entry.file_name().display()
                    ));
                }
                found.fetch_add(1, Ordering::Relaxed);
                heartbeat(1);
            }
            let missing = numbers
                .zip(seen)
                .filter(|&(number, is_seen)| !(is_seen || is_snapshot && is_rewritten(number)));
            missing
                .for_each(|(number, _)| add_problem(format!("{} is missing", file_path(number))));
            Ok(())
        })?;
        let (found, wrong) = (found.into_inner(), wrong.into_inner().unwrap_or_default());
        if wrong.is_empty() {
            Ok(found)
        } else {
            Err(Error::step(
                "count",
                format!(
                    "the directory listings are wrong: they have {found} entries for {} files\n{}",
                    self.files,
                    wrong.join("\n")
                ),
            ))
        }
    }

    /// Describes what is wrong with file `number`, if anything. A snapshot may have caught a
    /// churned file at any stage of its rewrite.
    fn file_problem(work: &Path, number: u64, is_snapshot: bool) -> Option<String> {
        let may_be_partial = is_snapshot && is_rewritten(number);
        heartbeat(1);
        match fs::read(work.join(file_path(number))) {
            Ok(bytes) if bytes == file_content(number, is_rewritten(number)).as_bytes() => None,
            Ok(bytes)
                if may_be_partial
                    && (bytes.is_empty() || bytes == file_content(number, false).as_bytes()) =>
            {
                None
            }
            Err(cause) if may_be_partial && cause.kind() == io::ErrorKind::NotFound => None,
            Ok(bytes) => Some(format!(
                "{} holds \"{}\"",
                file_path(number),
                bytes[..bytes.len().min(40)].escape_ascii()
            )),
            Err(cause) => Some(format!("{}: {cause}", file_path(number))),
        }
    }

    /// Reads every file, and verifies that each contains its own path.
    fn read_all(&self, work: &Path, is_snapshot: bool) -> Result<(), Error> {
        let (wrong, listed) = (AtomicU64::new(0), std::sync::Mutex::new(Vec::new()));
        self.each_dir(READ_STEP, |dir| {
            for problem in
                self.numbers(dir).filter_map(|number| Self::file_problem(work, number, is_snapshot))
            {
                if wrong.fetch_add(1, Ordering::Relaxed) < MAX_LISTED as u64 {
                    listed.lock().unwrap_or_else(PoisonError::into_inner).push(problem);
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

    /// The control: in a tree of three files, a changed file and a missing file must be detected.
    fn run_controls(engine: &FsEngine, volume: &mut Volume) -> Result<(), Error> {
        let (small, work) = (TreeGenerator { engine, files: 3 }, volume.dir.join(WORK_DIR));
        volume.mount()?;
        small.create(&work)?;
        small.churn(volume, None)?;
        small.verify_listing(&work, false).and_then(|_| small.read_all(&work, false))?;
        fs::write(work.join(file_path(1)), file_content(2, false)).during("write")?;
        let sees_change = small.read_all(&work, false).is_err();
        fs::remove_file(work.join(file_path(2))).during("write")?;
        if !sees_change || small.verify_listing(&work, false).is_ok() {
            return Err(Error::ControlFailed(
                "a deliberately changed or deleted file was not detected".to_owned(),
            ));
        }
        fs::remove_dir_all(&work).during("write")?;
        report_status(
            "control/tree",
            Status::Pass,
            "a deliberately changed file and a deleted file are detected",
        );
        Ok(())
    }
}

pub(super) fn test_generated(engine: &FsEngine, files: u64) -> Result<(), Error> {
    engine.require_scratch_space(files * SCRATCH_BYTES_PER_FILE)?;
    begin_phase("running the controls", None);
    let mut volume = engine.new_volume(
        engine.volume_size(engine.description.minimum_size + files * VOLUME_BYTES_PER_FILE),
        1,
    )?;
    engine.mount_control(&mut volume)?;
    TreeGenerator::run_controls(engine, &mut volume)?;
    engine.finish_controls();

    let (tree, work, empty) =
        (TreeGenerator { engine, files }, volume.dir.join(WORK_DIR), free_bytes(&volume.dir)?);
    let snapshot =
        engine.description.subvolumes.as_ref().and_then(|commands| commands.snapshot.as_deref());
    timed_phase("create", files, || tree.create(&work))?;
    timed_phase("sync", 0, || sync_volume(&work).during("sync"))?;
    timed_phase("churn", files.div_ceil(CHURN_EVERY), || tree.churn(&mut volume, snapshot))?;
    timed_phase("unmount", 0, || Ok(volume.unmount()?))?;
    timed_phase("check", 0, || Ok(volume.run_checker()?))?;
    timed_phase("mount", 0, || Ok(volume.disks[0].flush_cache().and_then(|()| volume.mount())?))?;
    let found = timed_phase("count", files, || tree.verify_listing(&work, false))?;
    count("files_count", found);
    timed_phase("spot-check", files, || tree.read_all(&work, false))?;
    report_status(
        "tree/files",
        Status::Pass,
        format!("all {found} files are there after a remount, and each holds its own path"),
    );

    let used = empty.saturating_sub(free_bytes(&work)?);
    timed_phase("delete", files, || {
        tree.each_dir("deletion", |dir| {
            tree.numbers(dir).try_for_each(|number| {
                fs::remove_file(work.join(file_path(number))).inspect(|()| heartbeat(1))
            })?;
            fs::remove_dir(work.join(dir.to_string()))
        })?;
        fs::remove_dir(&work).during("deletion")
    })?;
    let free = wait_for_space(
        &mut volume,
        empty - used / 10,
        Duration::from_secs(if snapshot.is_some() { 0 } else { 5 }),
    )?;
    let kept = if snapshot.is_some() { ", including the snapshot" } else { "" };
    note(
        "space",
        format!(
            "the tree used {} MiB. After its deletion, {} MiB are still in use{kept}",
            used >> 20,
            empty.saturating_sub(free) >> 20
        ),
    );
    volume.unmount()?;
    volume.run_checker()?;
    report_status(
        "tree/delete",
        Status::Pass,
        "every file is deleted, and the volume unmounts cleanly",
    );
    if snapshot.is_none() {
        report_status(
            "tree/snapshot",
            Status::Skipped,
            "snapshots are not tested, because the description has no snapshot command",
        );
        return Ok(());
    }
    engine.run_part("tree/snapshot", || {
        volume.mount_with(MountRequest { is_read_only: true, subvolume: SNAPSHOT_NAME, origin: "", label: None })?;
        let found = timed_phase("snapshot", files, || tree.verify_listing(&work, true))?;
        tree.read_all(&work, true)?;
        volume.unmount()?;
        report_status("tree/snapshot", Status::Pass, format!("a snapshot taken while files were being rewritten still has {found} files, and each holds its own path"));
        Ok(())
    })
}
