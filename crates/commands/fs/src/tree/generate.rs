//! `fs tree --files`: creates many files that each contain their own path. It rewrites some during
//! a snapshot, then counts, reads and deletes them all.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, io};

use brownout_base::{ThreadPool, join};
use brownout_block::{FsStep, MountRequest, Volume};
use parking_lot::Mutex;

use super::{ProblemList, timed_phase};
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::full::{free_bytes, wait_for_space};
use crate::volumes::{WORK_DIR, sync_volume, unmount_and_check};
use crate::walk::sorted_names;
use crate::{Error, Result};

const FILES_PER_DIR: u64 = 1000;
/// The volume size per file. ext4 allocates one inode per 16 KiB. The sparse image uses less.
const VOLUME_BYTES_PER_FILE: u64 = 24 << 10;
const SCRATCH_BYTES_PER_FILE: u64 = 6 << 10;
/// One file in this many is deleted and written again, which is called churn.
const CHURN_EVERY: u64 = 10;
const SNAPSHOT_NAME: &str = "CHURN";

/// Creates, rewrites and verifies a tree of numbered files.
struct TreeGenerator<'a> {
    engine: &'a FsEngine,
    files: u64,
    /// The top directory of the tree.
    work: PathBuf,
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

    fn path(&self, number: u64) -> PathBuf {
        self.work.join(file_path(number))
    }

    /// Runs `work` for each directory, in parallel. An error is a failure of `step`.
    fn each_dir(&self, step: FsStep, work: impl Fn(u64) -> io::Result<()> + Sync) -> Result<()> {
        let dirs: Vec<u64> = (0..self.dirs()).collect();
        ThreadPool::new(&mut vec![(); self.engine.plan.jobs]).try_map(&dirs, |(), &dir| {
            work(dir).map_err(|cause| match cause.kind() {
                io::ErrorKind::StorageFull => {
                    Error::VolumeTooSmall(format!("in directory {dir} of {}", dirs.len()))
                }
                _ => Error::step(step, format!("in directory {dir}: {cause}")),
            })
        })?;
        Ok(())
    }

    fn create(&self) -> Result<()> {
        fs::create_dir(&self.work).during(FsStep::Creation)?;
        self.each_dir(FsStep::Creation, |dir| {
            fs::create_dir(self.work.join(dir.to_string()))?;
            for number in self.numbers(dir) {
                fs::write(self.path(number), file_content(number, false))?;
                self.engine.advance();
            }
            Ok(())
        })
    }

    /// Deletes and rewrites every tenth file. Runs the `snapshot` command, if any, half way
    /// through.
    fn churn(&self, volume: &mut Volume, snapshot: Option<&str>) -> Result<()> {
        let (halfway, reached) = std::sync::mpsc::channel();
        let middle = self.files / 2 / CHURN_EVERY * CHURN_EVERY;
        let rewrite_dir = move |dir| {
            for number in self.numbers(dir).filter(|&number| is_rewritten(number)) {
                if number == middle {
                    // The receiver outlives this thread.
                    let _ = halfway.send(());
                }
                self.engine.advance();
                fs::remove_file(self.path(number))?;
                fs::write(self.path(number), file_content(number, true))?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let rewrite = move || self.each_dir(FsStep::Churn, rewrite_dir);
            let churning = std::thread::Builder::new().spawn_scoped(scope, rewrite)?;
            let mut snapshot_result = Ok(());
            if let Some(script) = snapshot
                && reached.recv().is_ok()
            {
                let env = [("BROWNOUT_NAME", SNAPSHOT_NAME.into())];
                snapshot_result = volume.run(FsStep::Snapshot, script, &env).map(drop);
            }
            join(churning)?;
            Ok(snapshot_result?)
        })
    }

    /// Lists every directory, and verifies that each file appears once and nothing else does. In a
    /// snapshot, a churned file may be missing. Returns the number of files found.
    fn verify_listing(&self, is_snapshot: bool) -> Result<u64> {
        let found = AtomicU64::new(0);
        let problems = Mutex::new(ProblemList::default());
        let dirs = sorted_names(&self.work).during(FsStep::Count)?.len() as u64;
        if dirs != self.dirs() {
            problems.lock().add(format!("there are {dirs} directories, not {}", self.dirs()));
        }
        self.each_dir(FsStep::Count, |dir| {
            let mut missing: BTreeSet<u64> = self.numbers(dir).collect();
            for entry in fs::read_dir(self.work.join(dir.to_string()))? {
                let entry = entry?;
                let name = entry.file_name();
                let number = name.to_str().and_then(|name| name.parse().ok());
                if !number.is_some_and(|number| missing.remove(&number))
                    || !entry.metadata()?.is_file()
                {
                    let name = name.display();
                    problems
                        .lock()
                        .add(format!("{dir}/{name} is listed twice, or was never created"));
                }
                found.fetch_add(1, Ordering::Relaxed);
                self.engine.advance();
            }
            for number in missing.into_iter().filter(|&it| !(is_snapshot && is_rewritten(it))) {
                problems.lock().add(format!("{} is missing", file_path(number)));
            }
            Ok(())
        })?;
        let found = found.into_inner();
        let headline =
            |_| format!("the listings are wrong, with {found} entries for {} files", self.files);
        problems.into_inner().into_result(FsStep::Count, headline)?;
        Ok(found)
    }

    /// Describes what is wrong with file `number`, if anything. A snapshot may have caught a
    /// churned file at any stage of its rewrite.
    fn file_problem(&self, number: u64, is_snapshot: bool) -> Option<String> {
        let may_be_partial = is_snapshot && is_rewritten(number);
        let is_old = |bytes: &[u8]| bytes == file_content(number, false).as_bytes();
        match fs::read(self.path(number)) {
            Ok(bytes) if bytes == file_content(number, is_rewritten(number)).as_bytes() => None,
            Ok(bytes) if may_be_partial && (bytes.is_empty() || is_old(&bytes)) => None,
            Err(cause) if may_be_partial && cause.kind() == io::ErrorKind::NotFound => None,
            Ok(bytes) => {
                let start = bytes[..bytes.len().min(40)].escape_ascii();
                Some(format!("{} holds \"{start}\"", file_path(number)))
            }
            Err(cause) => Some(format!("{}: {cause}", file_path(number))),
        }
    }

    /// Reads every file, and verifies that each contains its own path. The step's name is fixed by
    /// the released id `tree/spot-check`.
    fn read_all(&self, is_snapshot: bool) -> Result<()> {
        let problems = Mutex::new(ProblemList::default());
        self.each_dir(FsStep::SpotCheck, |dir| {
            for number in self.numbers(dir) {
                self.engine.advance();
                if let Some(problem) = self.file_problem(number, is_snapshot) {
                    problems.lock().add(problem);
                }
            }
            Ok(())
        })?;
        let headline = |wrong| format!("{wrong} of {} files are wrong", self.files);
        problems.into_inner().into_result(FsStep::SpotCheck, headline)
    }

    fn delete(&self) -> Result<()> {
        self.each_dir(FsStep::Deletion, |dir| {
            for number in self.numbers(dir) {
                fs::remove_file(self.path(number))?;
                self.engine.advance();
            }
            fs::remove_dir(self.work.join(dir.to_string()))
        })?;
        fs::remove_dir(&self.work).during(FsStep::Deletion)
    }
}

/// The control: in a tree of three files, a changed file and a missing file must be detected.
fn run_control(engine: &FsEngine, volume: &mut Volume) -> Result<()> {
    let tree = TreeGenerator { engine, files: 3, work: volume.dir.join(WORK_DIR) };
    tree.create()?;
    tree.churn(volume, None)?;
    tree.verify_listing(false)?;
    tree.read_all(false)?;
    fs::write(tree.path(1), file_content(2, false)).during(FsStep::Write)?;
    let sees_change = tree.read_all(false).is_err();
    fs::remove_file(tree.path(2)).during(FsStep::Write)?;
    if !sees_change || tree.verify_listing(false).is_ok() {
        return Err(Error::control_failed(
            "a deliberately changed or deleted file was not detected",
        ));
    }
    fs::remove_dir_all(&tree.work).during(FsStep::Write)?;
    engine.pass("control/tree", "a deliberately changed file and a deleted file are detected");
    Ok(())
}

pub(super) fn test_generated(engine: &FsEngine, files: u64) -> Result<()> {
    engine.require_scratch_space(files * SCRATCH_BYTES_PER_FILE)?;
    engine.begin_controls();
    let min_bytes = engine.description.minimum_size + files * VOLUME_BYTES_PER_FILE;
    let mut volume = engine.mount_control(engine.new_volume(min_bytes)?)?;
    volume.mount()?;
    run_control(engine, &mut volume)?;
    engine.finish_controls();

    let tree = TreeGenerator { engine, files, work: volume.dir.join(WORK_DIR) };
    let empty = free_bytes(&volume.dir)?;
    let snapshot =
        engine.description.subvolumes.as_ref().and_then(|commands| commands.snapshot.as_deref());
    timed_phase(engine, "create", files, || tree.create())?;
    timed_phase(engine, "sync", 0, || sync_volume(&tree.work).during(FsStep::Sync))?;
    timed_phase(engine, "churn", files.div_ceil(CHURN_EVERY), || {
        tree.churn(&mut volume, snapshot)
    })?;
    timed_phase(engine, "unmount", 0, || Ok(volume.unmount()?))?;
    timed_phase(engine, "check", 0, || Ok(volume.run_checker()?))?;
    timed_phase(engine, "mount", 0, || {
        volume.disks[0].flush_cache()?;
        Ok(volume.mount()?)
    })?;
    let found = timed_phase(engine, "count", files, || tree.verify_listing(false))?;
    engine.count("files_count", found);
    timed_phase(engine, "spot-check", files, || tree.read_all(false))?;
    let message =
        format!("all {found} files are there after a remount, and each holds its own path");
    engine.pass("tree/files", message);

    let used = empty.saturating_sub(free_bytes(&tree.work)?);
    timed_phase(engine, "delete", files, || tree.delete())?;
    // A snapshot keeps the space in use, so there is nothing to wait for.
    let timeout = Duration::from_secs(if snapshot.is_some() { 0 } else { 5 });
    let free = wait_for_space(&mut volume, empty - used / 10, timeout)?;
    let (used, left) = (used >> 20, empty.saturating_sub(free) >> 20);
    let kept = if snapshot.is_some() { ", including the snapshot" } else { "" };
    let text = format!("the tree used {used} MiB. After its deletion, {left} MiB are in use{kept}");
    engine.note("space", text);
    unmount_and_check(&mut volume)?;
    engine.pass("tree/delete", "every file is deleted, and the volume unmounts cleanly");
    if snapshot.is_none() {
        engine.skip("tree/snapshot", "snapshots are not tested: the description has no command");
        return Ok(());
    }
    engine.run_part("tree/snapshot", || {
        let request = MountRequest { subvolume: SNAPSHOT_NAME, ..MountRequest::default() };
        volume.mount_with(MountRequest { is_read_only: true, ..request })?;
        let found = timed_phase(engine, "snapshot", files, || tree.verify_listing(true))?;
        tree.read_all(true)?;
        volume.unmount()?;
        let message = format!("a snapshot taken during the rewrite has {found} correct files");
        engine.pass("tree/snapshot", message);
        Ok(())
    })
}
