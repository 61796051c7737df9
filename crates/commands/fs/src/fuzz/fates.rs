//! How each image fared, and what that adds up to.

use std::collections::BTreeMap;
use std::time::Duration;

use brownout_base::{Check, Status, counted};
use brownout_report::Run;
use serde::{Deserialize, Serialize};

use crate::FuzzTask;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Fate {
    Accepted,
    Errors,
    Refused,
    Finding,
}

impl Fate {
    const ALL: [Self; 4] = [Self::Accepted, Self::Errors, Self::Refused, Self::Finding];

    pub(super) fn name(self) -> &'static str {
        ["accepted", "errors", "refused", "finding"][self as usize]
    }
}

#[derive(Default)]
pub(crate) struct Fates {
    pub(super) by_index: BTreeMap<u64, Fate>,
    /// By signature, how many images showed it.
    pub(super) signatures: BTreeMap<String, u64>,
}

impl Fates {
    pub(crate) fn add(&mut self, index: u64, fate: Fate, signatures: &[String]) {
        self.by_index.insert(index, fate);
        signatures.iter().for_each(|found| *self.signatures.entry(found.clone()).or_default() += 1);
    }

    pub(crate) fn sum_up(&self, task: &FuzzTask, took: Duration, is_complete: bool, run: &Run) {
        let count = |fate| self.by_index.values().filter(|found| **found == fate).count() as u64;
        let (images, [accepted, errors, refused, findings]) =
            (self.by_index.len() as u64, Fate::ALL.map(count));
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
        let fates = if task.checker {
            format!("{accepted} accepted, {refused} rejected")
        } else {
            format!("{accepted} read with no error, {errors} gave errors, {refused} refused")
        };
        let summary = format!("{} in {took:.1?}: {fates}", counted(images, "image"));
        if is_complete && images == 0 {
            run.report_idle_shard();
        } else if is_complete && findings == 0 {
            let message = format!("{summary}, and nothing crashed or hung");
            run.check(Check::new("fuzz/images", Status::Pass, message));
        } else {
            let line = |(signature, count): (&String, &u64)| format!("\n{count:>5}  {signature}");
            let groups: String = self.signatures.iter().map(line).collect();
            run.note("images", format!("{summary}, {findings} had a finding{groups}"));
        }
    }
}
