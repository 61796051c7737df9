//! `fs fuzz`: damaged copies of a small image. A driver may refuse one or give errors, and may not crash or hang.

mod fates;
mod finding;
mod isolation;
mod mutation;

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, counted};
use brownout_block::{Filesystem, memory_file, read_image, shared_path, write_image};
use brownout_model::Content;
use brownout_process::Keeper;
use brownout_report::Progress;
use brownout_sys::Isolation;
use brownout_vm::Report;

pub(crate) use self::fates::{Fate, Fates};
use self::finding::SEED_IMAGE;
pub(crate) use self::finding::{SCHEMA, stored_plan};
pub use self::mutation::Change;
use self::mutation::{Mutator, listed};
use crate::agent::{Job, Outcome};
use crate::sharing::Line;
use crate::site::{Site, Stage};
use crate::{Error, FuzzTask};

/// Another guest is worth its boot for this many images.
const IMAGES_FOR_A_SITE: u64 = 100;

struct Fuzzer<'a> {
    stage: &'a Stage<'a>,
    task: &'a FuzzTask,
    job: Job,
    mutator: Mutator,
    progress: Progress,
    next: AtomicU64,
    end: u64,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    fates: Fates,
    /// The signatures that have been reported, and whether they were expected.
    told: BTreeSet<(String, bool)>,
    has_kept_seed: bool,
}

/// What is mounted. An image can ask ext4 to panic on finding damage, and stopping at the first would hide the rest.
fn filesystem(stage: &Stage<'_>) -> Filesystem {
    let mut filesystem = stage.plan.filesystem.clone();
    if stage.description.is_ext() {
        filesystem.options.insert_str(0, "errors=continue,");
    }
    filesystem
}

pub(crate) fn fuzz(stage: &Stage<'_>, task: &FuzzTask) -> Result<(), Error> {
    let (description, run) = (&stage.description, stage.run);
    run.count("images_count", 0);
    let obstacles = [
        (
            stage.guest.is_none() && !task.checker && !description.userspace,
            Error::NeedsKernel("fs fuzz of a kernel's driver"),
        ),
        (
            task.checker && !description.has_checker(),
            Error::Empty("the description has no `check`".to_owned()),
        ),
        (
            task.writes && !description.is_writable(),
            brownout_block::Error::ReadOnly(description.name.clone()).into(),
        ),
        (
            description.headers.is_empty(),
            Error::Blind(
                "the description has no `headers`, so no image is sure to be refused. Add them"
                    .to_owned(),
            ),
        ),
    ];
    obstacles
        .into_iter()
        .find(|(is_there, _)| *is_there)
        .map_or(Ok(()), |(_, error)| Err(error))?;
    let share = &stage.plan.share;
    // A seed that is made again is not quite the one whose images have been tried.
    let kept = (!share.images.is_empty()).then(|| run.evidence_dir()).transpose()?;
    let from = kept.as_ref().map(|dir| dir.join(SEED_IMAGE)).or(task.from.clone());
    let task = &FuzzTask { from, ..task.clone() };
    let given = task
        .from
        .as_ref()
        .map(|path| File::open(path).and_then(|file| read_image(&file)).map_err(Error::file(path)));
    let mut image = given.transpose()?.unwrap_or_else(|| stage.blank(0));
    image.set_size(image.size().max(1).next_multiple_of(4096));
    let mut site = Site::new(stage, vec![filesystem(stage)], &image)?;
    let (seed, read) = hold_controls(stage, task, &mut site)?;
    let mutator = Mutator::new(seed, &read, stage.plan.seed);
    let (all, preferred) = (mutator.all.len() as u64, mutator.preferred.len());
    run.note(
        "seed image",
        format!(
            "{} not all zeros, with metadata that is read in {preferred}",
            counted(all, "page")
        ),
    );
    // A sample that misses a known bug does not show that it has gone.
    run.leave_out("fuzz/");
    let count = if task.index.is_some() || task.changes.is_some() { 1 } else { task.images };
    let first = task.index.unwrap_or(0);
    let own = (first..first + count).filter(|&index| share.wants(index)).count() as u64;
    let mut tally = Tally { has_kept_seed: kept.is_some(), ..Tally::default() };
    share.images.iter().for_each(|&(index, fate)| tally.fates.add(index, fate, &[]));
    let fuzzer = Fuzzer {
        stage,
        task,
        job: if task.checker { Job::Check } else { Job::Visit { writes: task.writes } },
        mutator,
        progress: run.progress("images", Some(own)),
        next: first.into(),
        end: first + count,
        tally: tally.into(),
    };
    if run.has_evidence() {
        fuzzer.keep_seed()?;
    }
    if description.repair.is_some() && !fuzzer.accepts(&mut site, &fuzzer.image(&[])?)? {
        return Err(Error::Repair("it left an undamaged image unreadable".to_owned()));
    }
    let (sites, started) =
        (own.div_ceil(IMAGES_FOR_A_SITE).min(stage.plan.jobs as u64), Instant::now());
    let ended = std::thread::scope(|scope| {
        let other =
            || fuzzer.work(Site::new(stage, vec![filesystem(stage)], &fuzzer.mutator.seed)?);
        let others: Vec<_> =
            (1..sites).map(|_| std::thread::Builder::new().spawn_scoped(scope, other)).collect();
        let joined =
            |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, Result<(), Error>>>| {
                thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
        let own = fuzzer.work(site);
        others.into_iter().map(joined).fold(own, Result::and)
    });
    let kept = fuzzer.sum_up(started.elapsed(), ended.is_ok());
    ended.and(kept)
}

/// Returns the seed, and the pages that are read of it.
fn hold_controls(
    stage: &Stage<'_>,
    task: &FuzzTask,
    site: &mut Site<'_>,
) -> Result<(Content, Vec<u64>), Error> {
    let meant =
        task.from.is_none().then(|| site.require(Job::Populate)).transpose()?.unwrap_or_default();
    let seed = site.content()?;
    if task.checker {
        let read = site.try_checker(&seed)?.unwrap_or_default().pages;
        return Ok((seed, read));
    }
    site.load(&seed)?;
    let seen = site.require(Job::Visit { writes: task.writes })?;
    let is_short = seen.names < meant.names.max(1) || seen.bytes < meant.bytes;
    let found = format!("{} and {} bytes", counted(seen.names, "name"), seen.bytes);
    if let Some(error) = seen.error.or(is_short.then(|| format!("it gives only {found}"))) {
        return Err(Error::Blind(format!("the seed image is undamaged, and yet {error}")));
    }
    let written = if task.writes { ", and takes each write" } else { "" };
    stage.run.check(Check::new(
        "control/seed",
        Status::Pass,
        format!("the seed image reads whole, with {found}{written}"),
    ));
    site.load(&stage.description.beheaded(&seed))?;
    // Some drivers look at some headers only in order to write.
    if site.control(Job::Visit { writes: stage.description.is_writable() })?.is_ok() {
        return Err(Error::Blind("an image whose headers are destroyed was mounted. Correct `headers` or `mount` in the description".to_owned()));
    }
    stage.run.check(Check::new(
        "control/refusal",
        Status::Pass,
        "with its headers destroyed, it is refused",
    ));
    stage.run.check(checksum_control(stage, site, &seed)?);
    Ok((seed, seen.pages))
}

/// Requires the driver to refuse `seed` once one bit of each header's checksum is wrong. A driver
/// that reads only the magic number refuses destroyed headers too.
fn checksum_control(
    stage: &Stage<'_>,
    site: &mut Site<'_>,
    seed: &Content,
) -> Result<Check, Error> {
    let id = "control/checksum";
    let Some(damaged) = stage.description.with_wrong_checksums(seed) else {
        let message = "no wrong checksum is tried: the description has no `checksums`, or the seed was made without them";
        return Ok(Check::new(id, Status::untried(false), message));
    };
    site.load(&damaged)?;
    if site.control(Job::Visit { writes: stage.description.is_writable() })?.is_ok() {
        return Err(Error::Blind("an image with a wrong checksum in each header was mounted. Make the driver verify them, or correct `checksums` in the description".to_owned()));
    }
    Ok(Check::new(
        id,
        Status::Pass,
        "with one bit of its headers' checksums changed, it is refused",
    ))
}

impl Fuzzer<'_> {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn changes(&self, index: u64) -> Vec<Change> {
        self.task.changes.clone().unwrap_or_else(|| self.mutator.changes(index))
    }

    /// The seed with `changes`, after the description's `repair`.
    fn image(&self, changes: &[Change]) -> Result<Content, Error> {
        let unfit = || Error::Replay("the seed image is not the one that was changed".to_owned());
        let image = self.mutator.apply(changes).ok_or_else(unfit)?;
        let Some(script) = &self.stage.description.repair else { return Ok(image) };
        let file = memory_file(0)?;
        write_image(&image, &file)?;
        let job = brownout_process::Job {
            argv: ["sh", "-c", script].map(Into::into).into(),
            cwd: ".".into(),
            env: vec![
                ("BROWNOUT_DEVICE".into(), shared_path(&file).into()),
                ("BROWNOUT_CHANGES".into(), listed(changes).into()),
            ],
            limit: self.stage.plan.filesystem.limit,
            spare_descendants: false,
        };
        let outcome = Keeper::start(&Isolation::default()).and_then(|mut keeper| keeper.run(&job));
        let outcome = outcome.map_err(brownout_block::Error::from)?;
        if !outcome.ending.is_success() {
            return Err(Error::Repair(format!(
                "with {} it {}: {}",
                listed(changes),
                outcome.ending,
                outcome.output
            )));
        }
        file.set_len(image.size())?;
        Ok(read_image(&file)?)
    }

    /// Tries images until there are no more. If it cannot, the other sites stop too.
    fn work(&self, mut site: Site<'_>) -> Result<(), Error> {
        let indices = std::iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < self.end)
            .filter(|&index| self.stage.plan.share.wants(index));
        let ended = self.try_images(&mut site, indices);
        self.next.store(self.end, Ordering::Relaxed);
        ended?;
        site.close()
    }

    /// Whether the undamaged `image` is still taken with no error.
    fn accepts(&self, site: &mut Site<'_>, image: &Content) -> Result<bool, Error> {
        site.load(image)?;
        Ok(site.control(self.job)?.is_ok_and(|seen| seen.error.is_none()))
    }

    fn try_image(&self, site: &mut Site<'_>, index: u64) -> Result<Fate, Error> {
        let changes = self.changes(index);
        let (fate, reports) = match site.try_on(&self.image(&changes)?, self.job)? {
            Outcome::Done(seen) if seen.error.is_some() => (Fate::Errors, Vec::new()),
            Outcome::Done(_) => (Fate::Accepted, Vec::new()),
            Outcome::Refused(..) => (Fate::Refused, Vec::new()),
            Outcome::Broke(reports) => (Fate::Finding, reports),
        };
        let signatures: Vec<String> = reports.iter().map(Report::signature).collect();
        self.tally().fates.add(index, fate, &signatures);
        self.stage.run.keep_result(&Line::Image(index, fate, signatures));
        for report in reports {
            let key = (report.signature(), self.stage.run.excuses(&report.failure("fuzz")));
            if self.tally().told.insert(key) {
                self.explain(site, index, &changes, report)?;
            }
        }
        Ok(fate)
    }

    fn sum_up(self, took: Duration, is_complete: bool) -> Result<(), Error> {
        let (task, run) = (self.task, self.stage.run);
        self.progress.aside(|| self.tally().fates.sum_up(task, took, is_complete, run));
        self.keep_log()
    }
}
