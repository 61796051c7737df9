//! Groups defects by cause. A thousand cases may fail for one cause, which the report shows once.
//!
//! A defect's *symptom* describes it without the details of its case, as in `rmdir returns EBUSY
//! instead of ENOTEMPTY`. Symptoms that differ only in their call have the same *theme*, and count
//! as one *cause*.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::SuiteRunner;
use super::plan::PlannedCase;
use super::workers::CaseAttempt;
use crate::Error;
use crate::call::FsCall;
use crate::cases::CasePhase;
use crate::defect::{CaseDefect, call_group};
use crate::feature::Feature;
use crate::identity::Credentials;
use crate::protocol::{ItemResult, PosixRequest, TestItem};

/// The total time that a run may spend on shrinking. Later defects are reported unshrunk.
const SHRINK_BUDGET: Duration = Duration::from_secs(90);
/// The features that a symptom mentions if the shrunk steps need them, because they change the kind
/// of file or the caller. Other remaining calls usually just stand for any write.
const CONTEXT_FEATURES: [Feature; 5] =
    [Feature::HardLinks, Feature::Tmpfile, Feature::Direct, Feature::Acls, Feature::OtherUsers];

/// A defect's symptom and the features that its steps use, before shrinking.
type DefectKey = (String, BTreeSet<Feature>);

/// The symptoms and causes that a run has found so far.
#[derive(Default)]
pub(super) struct CauseIndex {
    /// The symptom that each kind of unshrunk defect had after shrinking.
    symptoms: HashMap<DefectKey, String>,
    /// For each symptom, the id of the first case that showed it, and its cause.
    first_cases: HashMap<String, (String, String)>,
    /// The cause of each theme, which is named after the theme's first symptom.
    themes: HashMap<String, String>,
    /// For each cause, the calls that have shown it.
    pub(super) calls: HashMap<String, BTreeSet<String>>,
    shrink_time: Duration,
}

/// The properties of a defect that decide which other defects share its cause.
#[derive(Serialize, Deserialize)]
pub(super) struct DefectSignature {
    /// The defect's key, if all defects with that key have the same symptom.
    #[serde(rename = "looks")]
    key: Option<DefectKey>,
    pub(super) symptom: String,
    /// What this symptom has in common with the other symptoms of its cause.
    theme: String,
    /// The call that is to blame, as `call_group` names it.
    call: Option<String>,
    is_in_setup: bool,
}

fn key(defect: &CaseDefect, invoker: &Credentials) -> DefectKey {
    (defect.symptom(invoker), defect.features())
}

/// The symptom of a shrunk defect. Every feature that its steps still use is relevant.
fn symptom(shrunk: &CaseDefect, invoker: &Credentials) -> String {
    let own = [shrunk.culprit(), shrunk.last_step().map(|step| &step.call)]
        .map(|call| call.and_then(FsCall::required_feature));
    let with = shrunk
        .features()
        .into_iter()
        .filter(|feature| CONTEXT_FEATURES.contains(feature) && !own.contains(&Some(*feature)));
    match with.map(Feature::name).collect::<Vec<&str>>().join(" and ") {
        with if with.is_empty() => shrunk.symptom(invoker),
        with => format!("{}, with {with}", shrunk.symptom(invoker)),
    }
}

fn theme(entry: &PlannedCase, symptom: &str, defect: &CaseDefect) -> String {
    let (mismatch, is_linked) = (&defect.mismatch, symptom.contains(Feature::HardLinks.name()));
    // Sequences, pairs and probes each share one very general rule, so do not group them by rule.
    let has_general_rule = matches!(entry.item, TestItem::Sequence(_))
        || entry.id.starts_with("pair/")
        || matches!(entry.phase, CasePhase::Probe(_));
    match mismatch.field.as_str() {
        field if is_linked && field != "result" => format!("{field} of a hard link"),
        field @ ("entry" | "dots") => field.to_owned(),
        field if defect.is_after_remount() && !matches!(field, "data" | "result") => {
            format!("{field} after a remount")
        }
        field if has_general_rule || field == "data" || defect.is_after_remount() => {
            symptom.to_owned()
        }
        "result" => format!("{}: {} for {}", entry.rule, mismatch.got, mismatch.expected),
        field => format!("{}: {field}", entry.rule),
    }
}

impl CauseIndex {
    pub(super) fn knows(&self, defect: &CaseDefect, invoker: &Credentials) -> bool {
        self.symptoms.contains_key(&key(defect, invoker))
    }

    /// The id of the first case that showed `symptom`.
    fn first_case(&self, symptom: &str) -> Option<&str> {
        self.first_cases.get(symptom).map(|(id, _)| id.as_str())
    }

    /// Gives `signature` the symptom of the first defect with the same key, which another shard may
    /// have found.
    pub(super) fn reconcile(&mut self, signature: &mut DefectSignature) {
        let Some(key) = &signature.key else { return };
        match self.symptoms.get(key).filter(|symptom| self.first_case(symptom).is_some()) {
            Some(symptom) => signature.symptom.clone_from(symptom),
            None => drop(self.symptoms.insert(key.clone(), signature.symptom.clone())),
        }
    }

    /// If this defect occurred during setup and another case has already been reported for it, the
    /// id of that case.
    pub(super) fn blocker(&self, signature: &DefectSignature) -> Option<&str> {
        self.first_case(&signature.symptom).filter(|_| signature.is_in_setup)
    }

    /// Chooses which of one case's defects to report, and prefers a new symptom. If there is none
    /// to report, the error names any case that already explains the failed setup.
    pub(super) fn choose(&self, signatures: &[DefectSignature]) -> Result<usize, Option<String>> {
        (signatures.iter().rposition(|signature| self.first_case(&signature.symptom).is_none()))
            .or_else(|| signatures.iter().rposition(|signature| self.blocker(signature).is_none()))
            .ok_or_else(|| self.blocker(signatures.last()?).map(str::to_owned))
    }

    /// Records that the case `id` has this defect, and returns the defect's cause.
    pub(super) fn record(
        &mut self,
        id: &str,
        DefectSignature { symptom, theme, call, .. }: &DefectSignature,
    ) -> String {
        if let Some((_, cause)) = self.first_cases.get(symptom) {
            return cause.clone();
        }
        let cause = self.themes.entry(theme.clone()).or_insert_with(|| symptom.clone()).clone();
        self.calls.entry(cause.clone()).or_default().extend(call.clone());
        self.first_cases.insert(symptom.clone(), (id.to_owned(), cause.clone()));
        cause
    }
}

impl SuiteRunner<'_> {
    /// Shrinks `found`, unless a defect with the same key was already shrunk, and derives the
    /// symptom from the remaining steps.
    pub(super) fn diagnose(
        &mut self,
        entry: &PlannedCase,
        found: CaseDefect,
    ) -> Result<(DefectSignature, CaseDefect), Error> {
        let (invoker, is_in_setup) = (self.fs.env.invoker.clone(), found.is_in_setup);
        let looks = key(&found, &invoker);
        let known = self.reporter.causes.symptoms.get(&looks).cloned();
        // The last call of a long random sequence says little about what went wrong.
        let is_key_reliable = matches!(entry.item, TestItem::Case(_)) || !found.mismatch.is_fatal;
        let is_reported = is_key_reliable
            && known
                .as_ref()
                .is_some_and(|symptom| self.reporter.causes.first_case(symptom).is_some());
        // Do not replay a case that may break the filesystem, that waits for the clock (too slow),
        // or that needs a remount (a worker cannot remount).
        let can_repeat = found.is_from_model
            && !matches!(entry.phase, CasePhase::Exclusive | CasePhase::Timed)
            && !found.is_after_remount();
        let mut shrunk = None;
        if can_repeat
            && !is_reported
            && self.reporter.causes.shrink_time < SHRINK_BUDGET
            && self.stop_reason.is_none()
        {
            let (started, request) =
                (Instant::now(), PosixRequest::Shrink(&self.fs.env, Box::new(found.clone())));
            let mut attempt =
                CaseAttempt::new(self.fs.workspace.main_worker.request::<ItemResult>(&request)?, 0);
            self.reporter.causes.shrink_time += started.elapsed();
            if attempt.breakdown_time().is_some() {
                self.recover(&entry.id, &mut attempt)?;
            }
            shrunk = attempt.result.defects.pop();
        }
        let symptom = shrunk
            .as_ref()
            .map(|shrunk| symptom(shrunk, &invoker))
            .or(known)
            .unwrap_or_else(|| looks.0.clone());
        self.reporter.causes.symptoms.insert(looks.clone(), symptom.clone());
        let defect = shrunk.unwrap_or(found);
        let signature = DefectSignature {
            key: is_key_reliable.then_some(looks),
            theme: theme(entry, &symptom, &defect),
            symptom,
            call: defect.culprit().map(|call| call_group(call, &invoker)),
            is_in_setup,
        };
        Ok((signature, defect))
    }
}
