//! Shrinks a fuzzing finding to the mutations that it needs, and saves the files that reproduce it.

use std::fs;
use std::sync::atomic::Ordering;

use brownout_base::{RemovalOrder, RetestResult, ddmin};
use brownout_sys::AtPath;
use brownout_vm::KernelReport;

use super::mutation::format_mutations;
use super::{ByteMutation, FuzzResult, Fuzzer};
use crate::disk_session::DiskSession;
use crate::protocol::DiskResult;
use crate::replay::StoredTest;
use crate::{Error, FsFuzzOptions, Result};

pub(crate) const SEED_IMAGE: &str = "seed.img";
/// The maximum number of distinct findings to shrink. Each reproduction costs a guest boot, and
/// each finding saves an image.
const MAX_SHRUNK_FINDINGS: usize = 20;

impl Fuzzer<'_> {
    /// Whether the image with `mutations` causes a report with the signature of `known`.
    fn reproduces(
        &self,
        session: &mut DiskSession<'_>,
        mutations: &[ByteMutation],
        known: &KernelReport,
    ) -> Result<bool> {
        let result = session.test_image(&self.build_image(mutations)?, self.request)?;
        let DiskResult::Crashed(reports) = result else { return Ok(false) };
        Ok(reports.iter().any(|report| report.signature() == known.signature()))
    }

    /// Returns a minimal subset of `mutations` that still causes `report`, or `None` if the report
    /// does not recur.
    fn shrink(
        &self,
        session: &mut DiskSession<'_>,
        mutations: &[ByteMutation],
        report: &KernelReport,
    ) -> Result<Option<Vec<ByteMutation>>> {
        // Try each mutation alone first: most findings need only one, and a miss costs no reboot.
        for mutation in mutations.chunks(1).filter(|_| mutations.len() > 1) {
            if self.reproduces(session, mutation, report)? {
                return Ok(Some(mutation.to_vec()));
            }
        }
        let needed = ddmin(mutations.to_vec(), RemovalOrder::FirstToLast, |fewer| {
            let fails = fewer.len() > 1 && self.reproduces(session, &fewer, report)?;
            Ok::<_, Error>(if fails {
                RetestResult::StillFails(fewer)
            } else {
                RetestResult::NotReproduced
            })
        })?;
        if needed.len() < mutations.len() {
            return Ok(Some(needed));
        }
        session.shut_down()?;
        Ok(self.reproduces(session, &needed, report)?.then_some(needed))
    }

    /// Shrinks and reports `report`, which image `index` was the first to cause.
    pub(super) fn report_finding(
        &self,
        session: &mut DiskSession<'_>,
        index: u64,
        report: &KernelReport,
    ) -> Result<()> {
        let (run, plan) = (self.context.run, self.context.plan);
        let mut check =
            self.context.crash_check("fuzz", report).note("image", self.describe_image(index));
        if run.excuses(&check) || self.summary.lock().signatures.len() > MAX_SHRUNK_FINDINGS {
            run.check(check);
            return Ok(());
        }
        // Save the finding now, in case the run is killed while shrinking it.
        run.save_pending(check.clone());
        let mut changes = self.mutations(index);
        let shrunk = match self.task.changes {
            Some(_) => Ok(Some(changes.clone())),
            None => self.shrink(session, &changes, report),
        };
        if let Ok(Some(needed)) = &shrunk {
            changes.clone_from(needed);
            check = check.note("it needs", format_mutations(needed));
        } else if shrunk.is_ok() {
            let text = "the finding did not recur when this image was tested alone, so it depends on timing or on earlier images";
            check = check.note("beware", text);
        }
        let name = report.signature().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        let name = format!("image-{index}-{name}.img");
        let save_image = |()| self.context.save_image(&name, &self.build_image(&changes)?);
        let saved = self.save_seed().and_then(save_image);
        let FsFuzzOptions { writes, checker, .. } = *self.task;
        let stored = StoredTest::Fuzz { writes, checker, changes, index };
        run.check(match saved {
            Ok(path) => stored.attach(check, plan).note("kept", path.display()),
            Err(error) => check.note("not kept", error),
        });
        shrunk.map(drop)
    }

    /// Saves the seed image in the evidence, once per run.
    pub(super) fn save_seed(&self) -> Result<()> {
        if !self.seed_is_saved.swap(true, Ordering::Relaxed) {
            self.context.save_image(SEED_IMAGE, &self.mutator.seed)?;
        }
        Ok(())
    }

    /// Saves the seed image and `images.txt`, which has a line per image, if the run has evidence.
    pub(super) fn save_log(&self) -> Result<()> {
        if !self.context.run.has_evidence() {
            return Ok(());
        }
        self.save_seed()?;
        let path = self.context.run.evidence_dir()?.join("images.txt");
        let line = |(&index, result): (&u64, &FuzzResult)| {
            format!("{index} {} {}\n", result.name(), format_mutations(&self.mutations(index)))
        };
        let text: String = self.summary.lock().by_index.iter().map(line).collect();
        Ok(fs::write(&path, text).at(&path)?)
    }
}
