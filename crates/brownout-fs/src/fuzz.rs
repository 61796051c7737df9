//! `fs fuzz`: damaged copies of a small image. A driver may refuse one or give errors, and may not crash or hang.

mod finding;
mod mutation;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brownout_core::{Check, Progress, Status};
use brownout_model::{Content, counted};
use brownout_sys::{Isolation, Keeper};
use brownout_volume::{Filesystem, memory_file, read_image, shared_path, write_image};

pub(crate) use self::finding::{SCHEMA, stored_plan};
pub use self::mutation::Change;
use self::mutation::{Mutator, listed};
use crate::agent::{Job, Outcome};
use crate::site::{Site, Stage};
use crate::{Error, FuzzTask};

/// Another guest is worth its boot for this many images.
const IMAGES_FOR_A_SITE: u64 = 100;
/// After so many refusals in a row the seed is tried, in case that everything is being refused.
const MOST_REFUSALS: u32 = 8;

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
    /// By index, a word for how each image fared.
    fates: BTreeMap<u64, &'static str>,
    /// By signature, how many images showed it.
    signatures: BTreeMap<String, u64>,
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
            brownout_volume::Error::ReadOnly(description.name.clone()).into(),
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
    let fuzzer = Fuzzer {
        stage,
        task,
        job: if task.checker { Job::Check } else { Job::Visit { writes: task.writes } },
        mutator,
        progress: run.progress("images", Some(count)),
        next: first.into(),
        end: first + count,
        tally: Mutex::default(),
    };
    if description.repair.is_some() && !fuzzer.accepts(&mut site, &fuzzer.image(&[])?)? {
        return Err(Error::Repair("it left an undamaged image unreadable".to_owned()));
    }
    let (sites, started) =
        (count.div_ceil(IMAGES_FOR_A_SITE).min(stage.plan.jobs as u64), Instant::now());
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
    site.load(&stage.beheaded(&seed))?;
    // Some drivers look at some headers only in order to write.
    if site.control(Job::Visit { writes: stage.description.is_writable() })?.is_ok() {
        return Err(Error::Blind("an image whose headers are destroyed was mounted. Correct `headers` or `mount` in the description".to_owned()));
    }
    stage.run.check(Check::new(
        "control/refusal",
        Status::Pass,
        "with its headers destroyed, it is refused",
    ));
    Ok((seed, seen.pages))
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
        let job = brownout_sys::Job {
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
        let outcome = outcome.map_err(brownout_volume::Error::from)?;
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
        let mut indices = std::iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < self.end);
        let mut refusals = 0;
        let ended = indices.try_for_each(|index| {
            refusals = if self.try_image(&mut site, index)? { refusals + 1 } else { 0 };
            if refusals == MOST_REFUSALS {
                refusals = 0;
                self.doubt(&mut site)?;
            }
            Ok(())
        });
        self.next.store(self.end, Ordering::Relaxed);
        ended.and_then(|()| if refusals > 0 { self.doubt(&mut site) } else { Ok(()) })?;
        site.close()
    }

    /// Whether the undamaged `image` is still taken with no error.
    fn accepts(&self, site: &mut Site<'_>, image: &Content) -> Result<bool, Error> {
        site.load(image)?;
        Ok(site.control(self.job)?.is_ok_and(|seen| seen.error.is_none()))
    }

    /// If the seed is refused too, warns that the last refusals prove nothing, and starts afresh.
    fn doubt(&self, site: &mut Site<'_>) -> Result<(), Error> {
        if self.accepts(site, &self.mutator.seed)? {
            return Ok(());
        }
        if self.tally().told.insert(("wedged".to_owned(), false)) {
            let message =
                "after a damaged image the seed was refused too, so some images went untested";
            self.progress
                .aside(|| self.stage.run.check(Check::new("fuzz/wedged", Status::Warn, message)));
        }
        site.close()
    }

    /// Says whether it was refused.
    fn try_image(&self, site: &mut Site<'_>, index: u64) -> Result<bool, Error> {
        let changes = self.changes(index);
        let (fate, reports) = match site.try_on(&self.image(&changes)?, self.job)? {
            Outcome::Done(seen) => {
                (if seen.error.is_some() { "errors" } else { "accepted" }, Vec::new())
            }
            Outcome::Refused(..) => ("refused", Vec::new()),
            Outcome::Broke(reports) => ("finding", reports),
        };
        self.tally().fates.insert(index, fate);
        self.progress.advance();
        for report in reports {
            *self.tally().signatures.entry(report.signature()).or_default() += 1;
            let key = (report.signature(), self.stage.run.excuses(&report.failure("fuzz")));
            if self.tally().told.insert(key) {
                self.explain(site, index, &changes, report)?;
            }
        }
        Ok(fate == "refused")
    }

    fn sum_up(self, took: Duration, is_complete: bool) -> Result<(), Error> {
        self.progress.aside(|| {
            let (run, tally) = (self.stage.run, self.tally());
            let count =
                |fate: &str| tally.fates.values().filter(|found| **found == fate).count() as u64;
            let (images, [accepted, errors, refused, findings]) =
                (tally.fates.len() as u64, ["accepted", "errors", "refused", "finding"].map(count));
            for (name, value) in [
                ("images_count", images),
                ("images_accepted_count", accepted),
                ("images_with_errors_count", errors),
                ("images_refused_count", refused),
                ("images_with_findings_count", findings),
                ("fuzz_ns", took.as_nanos() as u64),
            ] {
                run.count(name, value);
            }
            let fates = if self.task.checker {
                format!("{accepted} accepted, {refused} rejected")
            } else {
                format!("{accepted} read with no error, {errors} gave errors, {refused} refused")
            };
            let summary = format!("{} in {took:.1?}: {fates}", counted(images, "image"));
            if findings == 0 && is_complete {
                run.check(Check::new(
                    "fuzz/images",
                    Status::Pass,
                    format!("{summary}, and nothing crashed or hung"),
                ));
            } else {
                let groups = tally
                    .signatures
                    .iter()
                    .map(|(signature, count)| format!("\n{count:>5}  {signature}"));
                run.note(
                    "images",
                    format!("{summary}, {findings} had a finding{}", groups.collect::<String>()),
                );
            }
        });
        self.keep_log()
    }
}
