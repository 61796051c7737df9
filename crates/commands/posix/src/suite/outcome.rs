//! How one case went, in terms that do not depend on which others ran. It is what a shard stores.

use std::collections::{BTreeMap, BTreeSet};

use brownout_base::Check;
use serde::{Deserialize, Serialize};

use super::causes::Lead;
use crate::feature::Feature;

/// A line of `results.jsonl`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Line<O = Outcome> {
    /// By its place in the plan.
    Case(u64, O),
    /// Every shard runs the probes. This is one of another shard's, with which this one had trouble.
    Trouble(u64, O),
    /// The run was resumed, and its probes are tried again.
    Again,
    /// The features that turned out to be absent, and why no more could be run.
    End(BTreeMap<Feature, String>, Option<String>),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) calls: u64,
    pub(super) is_rechecked: bool,
    /// A bit for each feature that it used.
    needs: u64,
    /// None for a plain pass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) story: Option<Box<Story>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Story {
    /// The case was run only for what it tells others.
    pub(super) is_silent: bool,
    /// What it comes to if it has no defect of its own, unless that is a pass.
    pub(super) stop: Option<Check>,
    /// Whether a defect in its set-up would explain that.
    pub(super) is_unexplained: bool,
    /// The feature for want of which it stopped, and how that was refused if it was just now.
    pub(super) lacks: Option<(Feature, Option<String>)>,
    pub(super) leads: Vec<Lead>,
    /// What shows one of those.
    pub(super) failure: Option<Check>,
    /// The notes that it has if it is shown.
    pub(super) if_shown: Vec<(String, String)>,
}

impl Outcome {
    pub(super) fn new(calls: u64, is_rechecked: bool, needs: &BTreeSet<Feature>) -> Self {
        let needs = needs.iter().map(|&feature| 1 << feature as u32).sum();
        Self { calls, is_rechecked, needs, story: None }
    }

    pub(super) fn needs(&self) -> String {
        let needed =
            Feature::ALL.iter().filter(|(feature, _)| self.needs >> *feature as u32 & 1 == 1);
        needed.map(|(_, name)| *name).collect::<Vec<&str>>().join(", ")
    }

    /// Whether a run that resumes may take its word for it.
    pub(super) fn is_settled(&self) -> bool {
        self.story.as_ref().is_none_or(|story| story.lacks.is_some() && story.leads.is_empty())
    }

    pub(super) fn has_defect(&self) -> bool {
        self.story.as_ref().is_some_and(|story| story.failure.is_some())
    }

    pub(super) fn is_silent(&self) -> bool {
        self.story.as_ref().is_some_and(|story| story.is_silent)
    }
}
