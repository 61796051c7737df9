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
use crate::Error;
use crate::call::FsCall;
use crate::cases::SuitePhase;
use crate::defect::{CaseDefect, call_group};
use crate::feature::Feature;
use crate::mismatch::{Mismatch, ResultField};
use crate::protocol::{PosixRequest, WorkerTestUnit};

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

fn key(defect: &CaseDefect) -> DefectKey {
    (defect.symptom(), defect.features())
}

/// The symptom of a shrunk defect. Every feature that its steps still use is relevant.
fn symptom(shrunk: &CaseDefect) -> String {
    let own = [shrunk.culprit(), shrunk.last_step().map(|step| &step.call)]
        .map(|call| call.and_then(FsCall::required_feature));
    let mut context = shrunk.features();
    context.retain(|feature| CONTEXT_FEATURES.contains(feature) && !own.contains(&Some(*feature)));
    let names: Vec<&str> = context.into_iter().map(Feature::name).collect();
    let separator = if names.is_empty() { "" } else { ", with " };
    shrunk.symptom() + separator + &names.join(" and ")
}

fn theme(case: &PlannedCase, symptom: &str, defect: &CaseDefect) -> String {
    use ResultField::{Data, DotEntries, Errno, ExtraEntry};
    let Mismatch { field, expected, got, .. } = &defect.mismatch;
    let is_linked = symptom.contains(Feature::HardLinks.name());
    // Sequences, pairs and probes each share one very general rule, so do not group them by rule.
    let has_general_rule = matches!(case.item, WorkerTestUnit::Sequence(_))
        || case.id.starts_with("pair/")
        || case.is_probe();
    let is_after_remount = defect.is_after_remount();
    match field {
        _ if is_linked && *field != Errno => format!("{field} of a hard link"),
        ExtraEntry | DotEntries => field.to_string(),
        _ if is_after_remount && !matches!(field, Data | Errno) => {
            format!("{field} after a remount")
        }
        _ if has_general_rule || *field == Data || is_after_remount => symptom.to_owned(),
        Errno => format!("{}: {got} for {expected}", case.rule),
        _ => format!("{}: {field}", case.rule),
    }
}

impl CauseIndex {
    pub(super) fn knows(&self, defect: &CaseDefect) -> bool {
        self.symptoms.contains_key(&key(defect))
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

    /// Chooses which of one case's defects to report, and prefers a new symptom.
    pub(super) fn choose(&self, signatures: &[DefectSignature]) -> Option<usize> {
        let new = signatures.iter().rposition(|defect| self.first_case(&defect.symptom).is_none());
        new.or_else(|| signatures.iter().rposition(|defect| self.blocker(defect).is_none()))
    }

    /// Records that the case `id` has this defect, and returns the defect's cause.
    pub(super) fn record(&mut self, id: &str, signature: &DefectSignature) -> String {
        let DefectSignature { symptom, theme, call, .. } = signature;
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
        case: &PlannedCase,
        found: CaseDefect,
    ) -> Result<(DefectSignature, CaseDefect), Error> {
        let causes = &self.reporter.causes;
        let is_in_setup = found.is_in_setup;
        let key = key(&found);
        let known = causes.symptoms.get(&key).cloned();
        // The last call of a long random sequence says little about what went wrong.
        let is_key_reliable =
            matches!(case.item, WorkerTestUnit::Case(_)) || !found.mismatch.is_fatal;
        let is_reported = is_key_reliable
            && known.as_ref().is_some_and(|symptom| causes.first_case(symptom).is_some());
        // Do not replay a case that may break the filesystem, that waits for the clock (too slow),
        // or that needs a remount (a worker cannot remount).
        let can_repeat = found.is_from_model
            && !matches!(case.phase, SuitePhase::Exclusive | SuitePhase::Timed)
            && !found.is_after_remount();
        let mut shrunk = None;
        let has_budget = causes.shrink_time < SHRINK_BUDGET && self.stop_reason.is_none();
        if can_repeat && !is_reported && has_budget {
            let started = Instant::now();
            let request = PosixRequest::Shrink(self.fs.env.clone(), Box::new(found.clone()));
            shrunk = self.run_alone(case, request)?.result.defects.pop();
            self.reporter.causes.shrink_time += started.elapsed();
        }
        let symptom = shrunk.as_ref().map(symptom).or(known).unwrap_or_else(|| key.0.clone());
        self.reporter.causes.symptoms.insert(key.clone(), symptom.clone());
        let defect = shrunk.unwrap_or(found);
        let signature = DefectSignature {
            key: is_key_reliable.then_some(key),
            theme: theme(case, &symptom, &defect),
            symptom,
            call: defect.culprit().map(call_group),
            is_in_setup,
        };
        Ok((signature, defect))
    }
}
