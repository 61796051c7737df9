//! The stored result of one case. It does not depend on which other cases ran, so shards can be
//! merged.

use std::collections::{BTreeMap, BTreeSet};

use brownout_base::Check;
use serde::{Deserialize, Serialize};

use super::causes::DefectSignature;
use crate::feature::Feature;

/// One line of the `results.jsonl` of a `posix` run.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum StoredCaseLine<O = StoredCaseResult> {
    /// The result of a case, with its index in the plan.
    Case(u64, O),
    /// A hang or filesystem failure in a probe that belongs to another shard. Every shard runs
    /// every probe.
    #[serde(rename = "trouble")]
    Breakdown(u64, O),
    /// The run was resumed at this point, and runs its probes again.
    #[serde(rename = "again")]
    Resumed,
    /// The run ended. It holds the absent features, and the reason if the run stopped early.
    End(BTreeMap<Feature, String>, Option<String>),
}

/// The result of one `posix` case, as `results.jsonl` stores it.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StoredCaseResult {
    pub(super) calls: u64,
    pub(super) is_rechecked: bool,
    /// A bit mask of the features that the case used.
    needs: u64,
    /// `None` if the case simply passed.
    #[serde(rename = "story", default, skip_serializing_if = "Option::is_none")]
    pub(super) detail: Option<Box<StoredCaseDetail>>,
}

/// The details of a case that failed, was skipped or could not run.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StoredCaseDetail {
    /// Whether the case is a probe that ran only to detect its feature, and is not reported.
    pub(super) is_silent: bool,
    /// The check to report if the case has no defect of its own. `None` means a pass.
    pub(super) stop: Option<Check>,
    /// Whether the case stopped for no clear reason, which a defect in its setup would explain.
    pub(super) is_unexplained: bool,
    /// The missing feature that stopped the case and, if this case detected that, how it was
    /// rejected.
    pub(super) lacks: Option<(Feature, Option<String>)>,
    #[serde(rename = "leads")]
    pub(super) signatures: Vec<DefectSignature>,
    /// The check that reports the chosen defect.
    pub(super) failure: Option<Check>,
    /// Notes to add to the check if the terminal shows it.
    #[serde(rename = "if_shown")]
    pub(super) extra_notes: Vec<(String, String)>,
}

impl StoredCaseResult {
    pub(super) fn new(calls: u64, is_rechecked: bool, needs: &BTreeSet<Feature>) -> Self {
        let needs = needs.iter().map(|&feature| 1 << feature as u32).sum();
        Self { calls, is_rechecked, needs, detail: None }
    }

    pub(super) fn needs(&self) -> String {
        let needed =
            Feature::ALL.iter().filter(|(feature, _)| self.needs >> *feature as u32 & 1 == 1);
        needed.map(|(_, name)| *name).collect::<Vec<&str>>().join(", ")
    }

    /// Whether a resumed run may reuse this result: the case passed, or lacked a feature.
    pub(super) fn is_reusable(&self) -> bool {
        self.detail
            .as_ref()
            .is_none_or(|detail| detail.lacks.is_some() && detail.signatures.is_empty())
    }

    pub(super) fn has_defect(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.failure.is_some())
    }

    pub(super) fn is_silent(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.is_silent)
    }
}
