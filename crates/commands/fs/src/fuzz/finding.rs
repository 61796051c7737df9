//! Shrinks an image's finding to the changes that it needs, and keeps what reproduces it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use brownout_base::Check;
use brownout_block::{Filesystem, write_image};
use brownout_vm::{GuestOptions, Report};
use serde::{Deserialize, Serialize};

use super::mutation::listed;
use super::{Change, Fate, Fuzzer};
use crate::agent::Outcome;
use crate::site::Site;
use crate::{Error, FuzzTask, Plan, Share, Task};

pub(crate) const SCHEMA: &str = "brownout.fs-fuzz/1";
pub(super) const SEED_IMAGE: &str = "seed.img";
/// Each try that fails costs a boot, and each finding keeps an image.
const MOST_EXPLAINED: usize = 20;

/// What a finding keeps in order to be replayed.
#[derive(Serialize, Deserialize)]
struct Stored {
    schema: String,
    filesystem: Filesystem,
    guest: Option<GuestOptions>,
    writes: bool,
    checker: bool,
    changes: Vec<Change>,
    seed: u64,
    index: u64,
}

/// The plan that replays the finding `json` of the evidence in `dir`.
pub(crate) fn stored_plan(json: serde_json::Value, dir: &Path) -> serde_json::Result<Plan> {
    let Stored { filesystem, guest, writes, checker, changes, seed, index, .. } =
        serde_json::from_value(json)?;
    let task = FuzzTask {
        images: 1,
        index: Some(index),
        writes,
        checker,
        from: Some(dir.join(SEED_IMAGE)),
        changes: Some(changes),
    };
    Ok(Plan { filesystem, task: Task::Fuzz(task), seed, jobs: 1, guest, share: Share::default() })
}

impl Fuzzer<'_> {
    /// The report like `known` that `changes` give, if they do.
    fn again(
        &self,
        site: &mut Site<'_>,
        changes: &[Change],
        known: &Report,
    ) -> Result<Option<Report>, Error> {
        let Outcome::Broke(reports) = site.try_on(&self.image(changes)?, self.job)? else {
            return Ok(None);
        };
        Ok(reports.into_iter().find(|report| report.signature() == known.signature()))
    }

    /// The changes of which none can be spared. None if they give no such `report` on their own.
    fn shrink(
        &self,
        site: &mut Site<'_>,
        changes: &[Change],
        report: &Report,
    ) -> Result<Option<Vec<Change>>, Error> {
        // Most findings need one change, and a try that finds nothing costs no boot.
        for change in changes.chunks(1).filter(|_| changes.len() > 1) {
            if self.again(site, change, report)?.is_some() {
                return Ok(Some(change.to_vec()));
            }
        }
        let mut kept = changes.to_vec();
        for change in changes {
            let fewer: Vec<Change> = kept.iter().filter(|kept| *kept != change).copied().collect();
            if fewer.len() > 1 && self.again(site, &fewer, report)?.is_some() {
                kept = fewer;
            }
        }
        if kept.len() < changes.len() {
            return Ok(Some(kept));
        }
        site.close()?;
        Ok(self.again(site, &kept, report)?.map(|_| kept))
    }

    /// Reports the first `report` of its signature, which image `index` gave.
    pub(super) fn explain(
        &self,
        site: &mut Site<'_>,
        index: u64,
        changes: &[Change],
        report: Report,
    ) -> Result<(), Error> {
        let (stage, plan) = (self.stage, self.stage.plan);
        let mut check = stage
            .failure("fuzz", &report)
            .note("image", format!("{index}, with {}", listed(changes)));
        if stage.run.excuses(&check) || self.tally().fates.signatures.len() > MOST_EXPLAINED {
            self.progress.aside(|| stage.run.check(check));
            return Ok(());
        }
        // A run that cannot go on has still found this.
        stage.run.keep_ahead(check.clone());
        let shrunk = if self.task.changes.is_some() {
            Ok(Some(changes.to_vec()))
        } else {
            self.shrink(site, changes, &report)
        };
        let needed = match &shrunk {
            Ok(Some(needed)) => needed.as_slice(),
            _ => changes,
        };
        check = match shrunk {
            Ok(Some(_)) => check.note("it needs", listed(needed)),
            Ok(None) => check.note(
                "beware",
                "tried again on its own it did not recur, so timing or earlier images had a part",
            ),
            Err(_) => check,
        };
        let stored = Stored {
            schema: SCHEMA.to_owned(),
            filesystem: plan.filesystem.clone(),
            guest: plan.guest.clone(),
            writes: self.task.writes,
            checker: self.task.checker,
            changes: needed.to_vec(),
            seed: plan.seed,
            index,
        };
        let name = report.signature().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        let kept = self.keep(&format!("image-{index}-{name}.img"), needed);
        check = match kept {
            Ok(path) => Check { replay: serde_json::to_value(stored).ok(), ..check }
                .note("kept", path.display()),
            Err(error) => check.note("not kept", error),
        };
        self.progress.aside(|| stage.run.check(check));
        shrunk.map(drop)
    }

    pub(super) fn keep_seed(&self) -> Result<PathBuf, Error> {
        let dir = self.stage.run.evidence_dir()?;
        if !std::mem::replace(&mut self.tally().has_kept_seed, true) {
            let path = dir.join(SEED_IMAGE);
            File::create(&path)
                .and_then(|file| write_image(&self.mutator.seed, &file))
                .map_err(Error::file(&path))?;
        }
        Ok(dir)
    }

    /// Puts the seed in the evidence, and as `name` the image with `changes`.
    fn keep(&self, name: &str, changes: &[Change]) -> Result<PathBuf, Error> {
        let (path, image) = (self.keep_seed()?.join(name), self.image(changes)?);
        File::create(&path)
            .and_then(|file| write_image(&image, &file))
            .map_err(Error::file(&path))?;
        Ok(path)
    }

    /// If there is evidence, puts the seed there, and a line for each image.
    pub(super) fn keep_log(&self) -> Result<(), Error> {
        if !self.stage.run.has_evidence() {
            return Ok(());
        }
        let path = self.keep_seed()?.join("images.txt");
        let line = |(&index, fate): (&u64, &Fate)| {
            format!("{index} {} {}\n", fate.name(), listed(&self.changes(index)))
        };
        let text: String = self.tally().fates.by_index.iter().map(line).collect();
        fs::write(&path, text).map_err(Error::file(&path))
    }
}
