//! The result of each fuzzed image, and the totals of a run.

use std::collections::BTreeMap;
use std::time::Duration;

use brownout_base::{Check, Status, pluralize};
use brownout_report::Run;
use serde::{Deserialize, Serialize};

use crate::FsFuzzOptions;

/// How the driver or checker reacted to one corrupted image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum FuzzResult {
    /// The image was used without any error.
    Accepted,
    /// The image mounted, but a later system call failed.
    Errors,
    /// The mount failed cleanly, or the checker rejected the image.
    Refused,
    /// The image caused a crash, a hang, a failed unmount or a kernel bug report.
    Finding,
}

impl FuzzResult {
    const ALL: [Self; 4] = [Self::Accepted, Self::Errors, Self::Refused, Self::Finding];

    pub(super) fn name(self) -> &'static str {
        ["accepted", "errors", "refused", "finding"][self as usize]
    }
}

/// The results of all the images of a fuzzing run.
#[derive(Default)]
pub(crate) struct FuzzSummary {
    pub(super) by_index: BTreeMap<u64, FuzzResult>,
    /// The number of images that caused each finding, by the finding's signature.
    pub(super) signatures: BTreeMap<String, u64>,
}

impl FuzzSummary {
    pub(crate) fn add(&mut self, index: u64, result: FuzzResult, signatures: &[String]) {
        self.by_index.insert(index, result);
        for signature in signatures {
            *self.signatures.entry(signature.clone()).or_default() += 1;
        }
    }

    pub(crate) fn report(
        &self,
        task: &FsFuzzOptions,
        elapsed: Duration,
        is_complete: bool,
        run: &Run,
    ) {
        let count =
            |result| self.by_index.values().filter(|found| **found == result).count() as u64;
        let images = self.by_index.len() as u64;
        let [accepted, errors, refused, findings] = FuzzResult::ALL.map(count);
        run.count("images_count", images);
        run.count("images_accepted_count", accepted);
        run.count("images_with_errors_count", errors);
        run.count("images_refused_count", refused);
        run.count("images_with_findings_count", findings);
        run.count("fuzz_ns", elapsed.as_nanos() as u64);
        let breakdown = if task.checker {
            format!("{accepted} accepted, {refused} rejected")
        } else {
            format!("{accepted} read without error, {errors} gave errors, {refused} refused")
        };
        let summary = format!("{} in {elapsed:.1?}: {breakdown}", pluralize(images, "image"));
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
