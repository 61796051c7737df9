//! What each defect comes down to. A thousand cases may fail for one cause, which is shown once.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::Suite;
use super::crew::Attempt;
use super::plan::Entry;
use crate::Error;
use crate::call::Call;
use crate::cases::Phase;
use crate::defect::{Defect, family};
use crate::feature::Feature;
use crate::identity::Credentials;
use crate::protocol::{Item, Request, Trial};

/// After this much of a run has gone on shrinking, defects are shown as they were found.
const SHRINKING_BUDGET: Duration = Duration::from_secs(90);
/// These change what a file is, or who is asking. Another call that cannot be left out mostly stands for any that changes bytes.
const CIRCUMSTANCES: [Feature; 5] =
    [Feature::HardLinks, Feature::Tmpfile, Feature::Direct, Feature::Acls, Feature::OtherUsers];

/// How a defect seems before it is shrunk.
type Looks = (String, BTreeSet<Feature>);

#[derive(Default)]
pub(super) struct Causes {
    /// The symptom that a defect with these looks turned out to have.
    symptoms: HashMap<Looks, String>,
    /// For each symptom, the case that showed it first, and its cause.
    leads: HashMap<String, (String, String)>,
    /// Symptoms that differ only in their call are taken to have one cause, which is named after the first.
    themes: HashMap<String, String>,
    /// For each cause, the calls that have shown it.
    pub(super) calls: HashMap<String, BTreeSet<String>>,
    shrinking: Duration,
}

pub(super) struct Diagnosis {
    pub(super) symptom: String,
    pub(super) is_in_setup: bool,
    /// In its fewest steps, if it was shrunk just now.
    pub(super) defect: Defect,
}

fn looks(defect: &Defect, me: &Credentials) -> Looks {
    (defect.symptom(me), defect.features())
}

/// The symptom of a defect that has been shrunk, so that every feature in it matters.
fn symptom(shrunk: &Defect, me: &Credentials) -> String {
    let own = [shrunk.culprit(), shrunk.last().map(|step| &step.call)]
        .map(|call| call.and_then(Call::needs));
    let with = shrunk
        .features()
        .into_iter()
        .filter(|feature| CIRCUMSTANCES.contains(feature) && !own.contains(&Some(*feature)));
    match with.map(Feature::name).collect::<Vec<&str>>().join(" and ") {
        with if with.is_empty() => shrunk.symptom(me),
        with => format!("{}, with {with}", shrunk.symptom(me)),
    }
}

impl Causes {
    pub(super) fn knows(&self, defect: &Defect, me: &Credentials) -> bool {
        self.symptoms.contains_key(&looks(defect, me))
    }

    /// The case that has already shown `symptom`.
    pub(super) fn lead(&self, symptom: &str) -> Option<&str> {
        self.leads.get(symptom).map(|(id, _)| id.as_str())
    }

    /// Takes in that `entry` fails so, and gives the cause.
    pub(super) fn enter(
        &mut self,
        entry: &Entry,
        Diagnosis { symptom, defect, .. }: &Diagnosis,
        me: &Credentials,
    ) -> String {
        if let Some((_, cause)) = self.leads.get(symptom) {
            return cause.clone();
        }
        let (wrong, is_linked) = (&defect.mismatch, symptom.contains(Feature::HardLinks.name()));
        // What random sequences and pairs have in common is too little to go by.
        let is_particular = matches!(entry.item, Item::Sequence(_))
            || entry.id.starts_with("pair/")
            || matches!(entry.phase, Phase::Probe(_));
        let theme = match wrong.field.as_str() {
            field if is_linked && field != "result" => format!("{field} of a hard link"),
            field @ ("entry" | "dots") => field.to_owned(),
            field if defect.is_after_remount() && !matches!(field, "data" | "result") => {
                format!("{field} after a remount")
            }
            field if is_particular || field == "data" || defect.is_after_remount() => {
                symptom.clone()
            }
            "result" => format!("{}: {} for {}", entry.rule, wrong.got, wrong.expected),
            field => format!("{}: {field}", entry.rule),
        };
        let cause = self.themes.entry(theme).or_insert_with(|| symptom.clone()).clone();
        self.calls
            .entry(cause.clone())
            .or_default()
            .extend(defect.culprit().map(|call| family(call, me)));
        self.leads.insert(symptom.clone(), (entry.id.clone(), cause.clone()));
        cause
    }
}

impl Suite<'_> {
    /// Shrinks `found`, unless one with its looks has been. The symptom is read off what is left.
    pub(super) fn diagnose(&mut self, entry: &Entry, found: Defect) -> Result<Diagnosis, Error> {
        let (me, is_in_setup) = (self.site.ground.me.clone(), found.is_in_setup);
        let looks = looks(&found, &me);
        let known = self.causes.symptoms.get(&looks).cloned();
        // The last call of a long sequence says little about what went wrong in it.
        let is_telling = matches!(entry.item, Item::Case(_)) || !found.mismatch.is_fatal;
        let is_old_news =
            is_telling && known.as_ref().is_some_and(|symptom| self.causes.lead(symptom).is_some());
        // What has wrecked filesystems is not done again, waiting for a clock is slow, and a worker cannot remount.
        let can_repeat = found.is_by_model
            && !matches!(entry.phase, Phase::Alone | Phase::Timed)
            && !found.is_after_remount();
        let mut shrunk = None;
        if can_repeat
            && !is_old_news
            && self.causes.shrinking < SHRINKING_BUDGET
            && self.halt.is_none()
        {
            let (started, request) =
                (Instant::now(), Request::Shrink(&self.site.ground, Box::new(found.clone())));
            let mut attempt = Attempt::new(self.site.premises.caretaker.ask::<Trial>(&request)?, 0);
            self.causes.shrinking += started.elapsed();
            if attempt.trouble().is_some() {
                self.recover(&entry.id, &mut attempt)?;
            }
            shrunk = attempt.trial.defects.pop();
        }
        let symptom = shrunk
            .as_ref()
            .map(|shrunk| symptom(shrunk, &me))
            .or(known)
            .unwrap_or_else(|| looks.0.clone());
        self.causes.symptoms.insert(looks, symptom.clone());
        Ok(Diagnosis { symptom, is_in_setup, defect: shrunk.unwrap_or(found) })
    }
}
