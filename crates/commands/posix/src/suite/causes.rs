//! What each defect comes down to. A thousand cases may fail for one cause, which is shown once.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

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

/// What a defect has in common with others.
#[derive(Serialize, Deserialize)]
pub(super) struct Lead {
    /// Its looks, if all that look so have one symptom.
    looks: Option<Looks>,
    pub(super) symptom: String,
    /// What it shares with other symptoms of its cause.
    theme: String,
    /// The family of the call that is to blame.
    call: Option<String>,
    is_in_setup: bool,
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

fn theme(entry: &Entry, symptom: &str, defect: &Defect) -> String {
    let (wrong, is_linked) = (&defect.mismatch, symptom.contains(Feature::HardLinks.name()));
    // What random sequences and pairs have in common is too little to go by.
    let is_particular = matches!(entry.item, Item::Sequence(_))
        || entry.id.starts_with("pair/")
        || matches!(entry.phase, Phase::Probe(_));
    match wrong.field.as_str() {
        field if is_linked && field != "result" => format!("{field} of a hard link"),
        field @ ("entry" | "dots") => field.to_owned(),
        field if defect.is_after_remount() && !matches!(field, "data" | "result") => {
            format!("{field} after a remount")
        }
        field if is_particular || field == "data" || defect.is_after_remount() => {
            symptom.to_owned()
        }
        "result" => format!("{}: {} for {}", entry.rule, wrong.got, wrong.expected),
        field => format!("{}: {field}", entry.rule),
    }
}

impl Causes {
    pub(super) fn knows(&self, defect: &Defect, me: &Credentials) -> bool {
        self.symptoms.contains_key(&looks(defect, me))
    }

    /// The case that has already shown `symptom`.
    fn lead(&self, symptom: &str) -> Option<&str> {
        self.leads.get(symptom).map(|(id, _)| id.as_str())
    }

    /// Gives `lead` the symptom of the first defect with its looks, which another shard may have had.
    pub(super) fn reconcile(&mut self, lead: &mut Lead) {
        let Some(looks) = &lead.looks else { return };
        match self.symptoms.get(looks).filter(|symptom| self.lead(symptom).is_some()) {
            Some(symptom) => lead.symptom.clone_from(symptom),
            None => drop(self.symptoms.insert(looks.clone(), lead.symptom.clone())),
        }
    }

    /// The case that has been reported for `lead`, if that is in a set-up and so no failure of its own case.
    pub(super) fn blocker(&self, lead: &Lead) -> Option<&str> {
        self.lead(&lead.symptom).filter(|_| lead.is_in_setup)
    }

    /// Which of one case's `leads` it is reported for. If for none, any case that fails as its set-up does.
    pub(super) fn choose(&self, leads: &[Lead]) -> Result<usize, Option<String>> {
        (leads.iter().rposition(|lead| self.lead(&lead.symptom).is_none()))
            .or_else(|| leads.iter().rposition(|lead| self.blocker(lead).is_none()))
            .ok_or_else(|| self.blocker(leads.last()?).map(str::to_owned))
    }

    /// Takes in that the case `id` fails so, and gives the cause.
    pub(super) fn enter(&mut self, id: &str, Lead { symptom, theme, call, .. }: &Lead) -> String {
        if let Some((_, cause)) = self.leads.get(symptom) {
            return cause.clone();
        }
        let cause = self.themes.entry(theme.clone()).or_insert_with(|| symptom.clone()).clone();
        self.calls.entry(cause.clone()).or_default().extend(call.clone());
        self.leads.insert(symptom.clone(), (id.to_owned(), cause.clone()));
        cause
    }
}

impl Suite<'_> {
    /// Shrinks `found`, unless one with its looks has been. The symptom is read off what is left.
    pub(super) fn diagnose(
        &mut self,
        entry: &Entry,
        found: Defect,
    ) -> Result<(Lead, Defect), Error> {
        let (me, is_in_setup) = (self.site.ground.me.clone(), found.is_in_setup);
        let looks = looks(&found, &me);
        let known = self.book.causes.symptoms.get(&looks).cloned();
        // The last call of a long sequence says little about what went wrong in it.
        let is_telling = matches!(entry.item, Item::Case(_)) || !found.mismatch.is_fatal;
        let is_old_news = is_telling
            && known.as_ref().is_some_and(|symptom| self.book.causes.lead(symptom).is_some());
        // What has wrecked filesystems is not done again, waiting for a clock is slow, and a worker cannot remount.
        let can_repeat = found.is_by_model
            && !matches!(entry.phase, Phase::Alone | Phase::Timed)
            && !found.is_after_remount();
        let mut shrunk = None;
        if can_repeat
            && !is_old_news
            && self.book.causes.shrinking < SHRINKING_BUDGET
            && self.halt.is_none()
        {
            let (started, request) =
                (Instant::now(), Request::Shrink(&self.site.ground, Box::new(found.clone())));
            let mut attempt = Attempt::new(self.site.premises.caretaker.ask::<Trial>(&request)?, 0);
            self.book.causes.shrinking += started.elapsed();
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
        self.book.causes.symptoms.insert(looks.clone(), symptom.clone());
        let defect = shrunk.unwrap_or(found);
        let lead = Lead {
            looks: is_telling.then_some(looks),
            theme: theme(entry, &symptom, &defect),
            symptom,
            call: defect.culprit().map(|call| family(call, &me)),
            is_in_setup,
        };
        Ok((lead, defect))
    }
}
