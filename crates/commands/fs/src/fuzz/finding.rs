//! Shrinks a fuzzing finding to the mutations that it needs, and saves the files that reproduce it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use brownout_base::Check;
use brownout_block::{FsSpec, write_image};
use brownout_vm::{GuestOptions, KernelReport};
use serde::{Deserialize, Serialize};

use super::mutation::format_mutations;
use super::{ByteMutation, FuzzResult, Fuzzer};
use crate::agent::AgentResult;
use crate::agent_session::AgentSession;
use crate::{Error, FsPlan, FsTask, FuzzTask, WorkAssignment};

pub(crate) const SCHEMA: &str = "brownout.fs-fuzz/1";
pub(super) const SEED_IMAGE: &str = "seed.img";
/// The maximum number of distinct findings to shrink. Each reproduction costs a guest boot, and
/// each finding saves an image.
const MAX_SHRUNK_FINDINGS: usize = 20;

/// The replay data of a finding of `fs fuzz`.
#[derive(Serialize, Deserialize)]
struct StoredFuzzFinding {
    schema: String,
    filesystem: FsSpec,
    guest: Option<GuestOptions>,
    writes: bool,
    checker: bool,
    changes: Vec<ByteMutation>,
    seed: u64,
    index: u64,
}

/// Parses a finding's replay data into a plan. `dir` is the evidence, which has the seed image.
pub(crate) fn replay_plan(json: serde_json::Value, dir: &Path) -> serde_json::Result<FsPlan> {
    let StoredFuzzFinding {
        filesystem,
        guest,
        writes,
        checker,
        changes: mutations,
        seed,
        index,
        ..
    } = serde_json::from_value(json)?;
    let task = FuzzTask {
        images: 1,
        index: Some(index),
        writes,
        checker,
        from: Some(dir.join(SEED_IMAGE)),
        changes: Some(mutations),
    };
    Ok(FsPlan {
        filesystem,
        task: FsTask::Fuzz(task),
        seed,
        jobs: 1,
        guest,
        assignment: WorkAssignment::default(),
    })
}

impl Fuzzer<'_> {
    /// Tests the image with `mutations`, and returns its report if it has the signature of `known`.
    fn reproduce(
        &self,
        session: &mut AgentSession<'_>,
        mutations: &[ByteMutation],
        known: &KernelReport,
    ) -> Result<Option<KernelReport>, Error> {
        let AgentResult::Crashed(reports) =
            session.execute_on(&self.build_image(mutations)?, self.request)?
        else {
            return Ok(None);
        };
        Ok(reports.into_iter().find(|report| report.signature() == known.signature()))
    }

    /// Returns a minimal subset of `mutations` that still causes `report`, or `None` if the report
    /// does not recur.
    fn shrink(
        &self,
        session: &mut AgentSession<'_>,
        mutations: &[ByteMutation],
        report: &KernelReport,
    ) -> Result<Option<Vec<ByteMutation>>, Error> {
        // Try each mutation alone first: most findings need only one, and a miss costs no reboot.
        for mutation in mutations.chunks(1).filter(|_| mutations.len() > 1) {
            if self.reproduce(session, mutation, report)?.is_some() {
                return Ok(Some(mutation.to_vec()));
            }
        }
        let mut kept = mutations.to_vec();
        for mutation in mutations {
            let fewer: Vec<ByteMutation> =
                kept.iter().filter(|kept| *kept != mutation).copied().collect();
            if fewer.len() > 1 && self.reproduce(session, &fewer, report)?.is_some() {
                kept = fewer;
            }
        }
        if kept.len() < mutations.len() {
            return Ok(Some(kept));
        }
        session.shut_down()?;
        Ok(self.reproduce(session, &kept, report)?.map(|_| kept))
    }

    /// Shrinks and reports `report`, which image `index` was the first to cause.
    pub(super) fn report_finding(
        &self,
        session: &mut AgentSession<'_>,
        index: u64,
        mutations: &[ByteMutation],
        report: KernelReport,
    ) -> Result<(), Error> {
        let (context, plan) = (self.context, self.context.plan);
        let mut check = context
            .failed_check("fuzz", &report)
            .note("image", format!("{index}, with {}", format_mutations(mutations)));
        if context.run.excuses(&check)
            || self.state().summary.signatures.len() > MAX_SHRUNK_FINDINGS
        {
            context.run.check(check);
            return Ok(());
        }
        // Save the finding now, in case the run is killed while shrinking it.
        context.run.save_pending(check.clone());
        let shrunk = if self.task.changes.is_some() {
            Ok(Some(mutations.to_vec()))
        } else {
            self.shrink(session, mutations, &report)
        };
        let needed = match &shrunk {
            Ok(Some(needed)) => needed.as_slice(),
            _ => mutations,
        };
        check = match shrunk {
            Ok(Some(_)) => check.note("it needs", format_mutations(needed)),
            Ok(None) => check.note(
                "beware",
                "the finding did not recur when this image was tested alone, so it depends on timing or on earlier images",
            ),
            Err(_) => check,
        };
        let stored = StoredFuzzFinding {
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
        let kept = self.save_image(&format!("image-{index}-{name}.img"), needed);
        check = match kept {
            Ok(path) => Check { replay: serde_json::to_value(stored).ok(), ..check }
                .note("kept", path.display()),
            Err(error) => check.note("not kept", error),
        };
        context.run.check(check);
        shrunk.map(drop)
    }

    pub(super) fn save_seed(&self) -> Result<PathBuf, Error> {
        let dir = self.context.run.evidence_dir()?;
        if !std::mem::replace(&mut self.state().seed_is_saved, true) {
            let path = dir.join(SEED_IMAGE);
            File::create(&path)
                .and_then(|file| write_image(&self.mutator.seed, &file))
                .map_err(Error::file(&path))?;
        }
        Ok(dir)
    }

    /// Saves the seed image in the evidence, and the image with `mutations` as `name`.
    fn save_image(&self, name: &str, mutations: &[ByteMutation]) -> Result<PathBuf, Error> {
        let (path, image) = (self.save_seed()?.join(name), self.build_image(mutations)?);
        File::create(&path)
            .and_then(|file| write_image(&image, &file))
            .map_err(Error::file(&path))?;
        Ok(path)
    }

    /// Saves the seed image and `images.txt`, which has a line per image, if the run has evidence.
    pub(super) fn save_log(&self) -> Result<(), Error> {
        if !self.context.run.has_evidence() {
            return Ok(());
        }
        let path = self.save_seed()?.join("images.txt");
        let line = |(&index, result): (&u64, &FuzzResult)| {
            format!("{index} {} {}\n", result.name(), format_mutations(&self.mutations(index)))
        };
        let text: String = self.state().summary.by_index.iter().map(line).collect();
        fs::write(&path, text).map_err(Error::file(&path))
    }
}
