//! `--shard`, `--resume` and `merge`. The unit of work is a case or a random sequence.

use std::collections::BTreeMap;
use std::time::Duration;

use brownout_base::{Check, Seed, Status};
use brownout_block::Filesystem;
use brownout_report::{Derived, Run, Shards};
use serde::{Deserialize, Serialize};

use super::book::{Book, CUT_SHORT};
use super::outcome::{Line, Outcome};
use super::plan::Plan;
use super::summary::{ELAPSED, LABELS};
use crate::feature::Feature;
use crate::protocol::Ground;
use crate::{Error, Mix, PosixOptions, Selection};

/// All that decides the cases and their outcomes. Each machine may have the filesystem in another place.
#[derive(Serialize, Deserialize)]
struct Terms {
    filesystem: String,
    /// That of `--on`.
    description: Option<String>,
    is_mounted_by_us: bool,
    is_privileged: bool,
    selection: Selection,
    random: Option<(u64, Mix)>,
    promised: Vec<Feature>,
    declared_absent: Vec<Feature>,
}

/// Outcomes by their place in the plan.
#[derive(Default)]
pub(super) struct Outcomes {
    cases: BTreeMap<u64, Outcome>,
    /// By shard, as is the next.
    troubles: BTreeMap<usize, Vec<(u64, Outcome)>>,
    absent: BTreeMap<usize, BTreeMap<Feature, String>>,
    halt: Option<String>,
}

impl Outcomes {
    /// Begins the results of a run on `ground`, and returns those that it need not get again.
    pub(super) fn begin(options: &PosixOptions, ground: &Ground, run: &Run) -> Result<Self, Error> {
        let terms = Terms {
            filesystem: ground.kind.clone(),
            description: options
                .on
                .as_deref()
                .map(Filesystem::find)
                .transpose()?
                .map(|found| found.text),
            is_mounted_by_us: options.place.mounting.is_some(),
            is_privileged: ground.me.is_privileged,
            selection: options.selection.clone(),
            random: options.random,
            promised: ground.features.promised.iter().copied().collect(),
            declared_absent: ground.features.declared_absent.iter().copied().collect(),
        };
        let mut this = Self::default();
        run.begin_results(&terms, |line| this.add(0, line))?;
        if run.resumes().is_some() {
            run.keep_result(&<Line>::Again);
        }
        this.cases.retain(|_, outcome| outcome.is_settled());
        Ok(this)
    }

    fn add(&mut self, shard: usize, line: Line) {
        match line {
            Line::Case(place, outcome) => drop(self.cases.insert(place, outcome)),
            Line::Trouble(place, outcome) => {
                self.troubles.entry(shard).or_default().push((place, outcome))
            }
            Line::Again => drop(self.troubles.remove(&shard)),
            Line::End(absent, halt) => {
                self.absent.insert(shard, absent);
                self.halt = halt.or(self.halt.take());
            }
        }
    }

    pub(super) fn take(&mut self, place: u64) -> Option<Outcome> {
        self.cases.remove(&place)
    }
}

/// Reports what the run that `shards` stand for would have.
pub fn merge_posix(shards: &Shards, run: &Run) -> Result<(), Error> {
    let (terms, mut outcomes) = (shards.terms::<Terms>()?, Outcomes::default());
    shards.results(|shard, line| outcomes.add(shard, line))?;
    let mut troubles: Vec<(u64, Outcome)> =
        std::mem::take(&mut outcomes.troubles).into_values().flatten().collect();
    // The last for each place stands.
    troubles.sort_by_key(|(_, trouble)| trouble.has_defect());
    let mut troubles = BTreeMap::from_iter(troubles);
    shards.require_one_kernel(run);
    // Each case's check has its rule. That of the control stands on its own.
    let is_of_a_case = |check: &Check| {
        check.detail.notes.iter().any(|(label, _)| label == "rule")
            && !check.id.starts_with("control/")
    };
    let is_tallied = |name: &str| {
        ["cases_", "causes_", "calls_", "operations_", ELAPSED]
            .iter()
            .any(|start| name.starts_with(start))
            && name != "cases_felled_count"
    };
    let check = &|check: &Check| {
        check.id == CUT_SHORT || check.id.starts_with("selection/") || is_of_a_case(check)
    };
    shards.pass_on(Derived { check, notes: &LABELS, count: &is_tallied }, run)?;
    let plan = Plan::new(&terms.selection, terms.random, shards.seed().unwrap_or(Seed(0)), run)?;
    let (mut book, mut unreached) = (Book::new(run, None), Vec::new());
    for entry in plan.entries {
        let trouble = troubles.remove(&entry.place);
        // Another shard's trouble with it replaces a pass, and stands beside a failure.
        let own = outcomes.take(entry.place).filter(|own| trouble.is_none() || own.has_defect());
        match (own, trouble) {
            (None, None) => unreached.push(entry),
            (own, trouble) => own
                .into_iter()
                .chain(trouble)
                .try_for_each(|outcome| book.enter(&entry, outcome))?,
        }
    }
    book.give_up(
        unreached.into_iter(),
        outcomes.halt.as_deref().unwrap_or("no shard reached them"),
    );
    let absent: BTreeMap<Feature, String> =
        outcomes.absent.values().flatten().map(|(feature, why)| (*feature, why.clone())).collect();
    let is_disputed =
        |feature: &&Feature| outcomes.absent.values().any(|own| !own.contains_key(feature));
    let disputed: Vec<&str> =
        absent.keys().filter(is_disputed).map(|feature| feature.name()).collect();
    if !disputed.is_empty() {
        let message = format!(
            "only some shards found the filesystem to have {}, so they did not test the same. Give each one that is made alike",
            disputed.join(", ")
        );
        book.say(Check::new("shard/features", Status::CouldNotRun, message));
    }
    let elapsed = Duration::from_nanos(shards.count(ELAPSED));
    book.summarise(&absent, terms.random.is_some(), elapsed);
    Ok(())
}
