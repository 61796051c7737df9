//! Where every thread reports: findings once each, pins, and what was skipped.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, OnceLock};

use brownout_base::{Check, Status, WarningKind};

use super::journal::{Journals, listing};
use super::outlet::Outlet;
use super::plots::Plots;
use crate::locked;
use crate::message::{Message, PowerCut, Question};
use crate::options::Plan;
use crate::quirks::Effects;

pub(super) struct Desk {
    pub(super) plan: Plan,
    pub(super) outlet: Outlet,
    pub(super) journals: Journals,
    pub(super) plots: Mutex<Plots>,
    /// Known once the target has said who it is.
    pub(super) effects: OnceLock<Effects>,
    pub(super) is_interrupted: AtomicBool,
    /// Set while a link is being tested after `--power-cycle`.
    pub(super) power_cut: Mutex<Option<PowerCut>>,
    /// Findings of every kind, and their repeats.
    pub(super) errors: AtomicU64,
    has_failed: AtomicBool,
    /// For each id that has been reported, whether it is a failure.
    findings: Mutex<BTreeMap<String, bool>>,
    pins: Mutex<BTreeMap<String, String>>,
    /// The reason for each id.
    skips: Mutex<BTreeMap<String, String>>,
}

impl Desk {
    pub(super) fn new(plan: Plan, answers: Receiver<bool>) -> Self {
        Self {
            plan,
            outlet: Outlet::new(answers),
            journals: Journals::new(),
            plots: Mutex::default(),
            effects: OnceLock::new(),
            is_interrupted: AtomicBool::new(false),
            power_cut: Mutex::default(),
            errors: AtomicU64::new(0),
            has_failed: AtomicBool::new(false),
            findings: Mutex::default(),
            pins: Mutex::default(),
            skips: Mutex::default(),
        }
    }

    pub(super) fn effects(&self) -> &Effects {
        self.effects.get_or_init(Effects::default)
    }

    pub(super) fn note(&self, label: &str, text: impl Display) {
        self.outlet.tell(&Message::Note(label.to_owned(), text.to_string()));
    }

    pub(super) fn count(&self, name: &str, value: u64) {
        self.outlet.tell(&Message::Count(name.to_owned(), value));
    }

    pub(super) fn check(&self, check: Check) {
        self.outlet.tell(&Message::Check(check));
    }

    pub(super) fn pass(&self, id: &str, message: impl Display) {
        self.check(Check::new(id, Status::Pass, message));
    }

    /// Puts the bytes at `place` on the map, for the finding `id`.
    pub(super) fn mark(&self, place: Range<u64>, id: &str) {
        locked(&self.plots).mark(place, id);
    }

    /// Sends the figures, before the last word.
    pub(super) fn draw(&self) {
        let map = if self.plan.promised.is_some() { "Broken promises" } else { "Bad sectors" };
        let figures = locked(&self.plots).figures(self.plan.range, map);
        figures.into_iter().for_each(|figure| self.outlet.tell(&Message::Figure(figure)));
    }

    /// Says whether the run did all that was asked, or why it could not run.
    pub(super) fn finish(&self, end: Result<bool, String>) {
        self.draw();
        self.outlet.tell(&Message::Finished(end));
    }

    /// Whether `-e` has ended the run.
    pub(super) fn must_stop(&self) -> bool {
        self.plan.load.stops_at_first && self.has_failed.load(Ordering::Relaxed)
    }

    pub(super) fn has_found(&self, id: &str) -> bool {
        locked(&self.findings).contains_key(id)
    }

    /// Reports a finding about the bytes at `place`, unless its id has been. Says whether it is a
    /// failure, which it is not if a quirk or an expectation excuses it.
    pub(super) fn find(&self, check: Check, place: Option<Range<u64>>) -> bool {
        place.iter().for_each(|place| self.mark(place.clone(), &check.id));
        self.find_with(check, || listing(&self.journals.last(), place))
    }

    /// The same, with the `operations` that led to it.
    pub(super) fn find_with(
        &self,
        mut check: Check,
        operations: impl FnOnce() -> Vec<String>,
    ) -> bool {
        self.errors.fetch_add(1, Ordering::Relaxed);
        let mut findings = locked(&self.findings);
        if let Some(&is_failure) = findings.get(&check.id) {
            return is_failure;
        }
        let id = check.id.clone();
        let name = id.split_once('/').map_or("", |(_, name)| name);
        // devsoak calls the comparison of data `payload`.
        let mut names = [name].into_iter().chain(id.starts_with("data/").then_some("payload"));
        if let Some(quirk) = names.find_map(|name| self.effects().warns(name)) {
            check = if id.starts_with("data/") {
                check.note("quirk", format!("{quirk} cannot excuse wrong data. Only --expect can"))
            } else {
                check.into_warning(WarningKind::AcceptedByUser).note("quirk", quirk)
            };
        }
        let is_failure = self.outlet.ask(Question::Finding(check.into(), operations()));
        self.has_failed.fetch_or(is_failure, Ordering::Relaxed);
        findings.insert(id.clone(), is_failure);
        is_failure
    }

    /// Notes an answer on which good devices differ. One that changes is a finding.
    pub(super) fn pin(&self, name: &str, answer: impl Display) {
        let answer = answer.to_string();
        let mut pins = locked(&self.pins);
        match pins.get(name).cloned() {
            Some(first) if first != answer => {
                drop(pins);
                let message = format!(
                    "an answer changed during the run: {name} was {first}, and is {answer}"
                );
                self.find(Check::new(format!("pin/{name}"), Status::Fail, message), None);
            }
            Some(_) => {}
            None => {
                if self.plan.is_verbose {
                    self.outlet.tell(&Message::Status(format!("pinned {name} = {answer}")));
                }
                pins.insert(name.to_owned(), answer);
            }
        }
    }

    pub(super) fn pins(&self) -> BTreeMap<String, String> {
        locked(&self.pins).clone()
    }

    pub(super) fn skip(&self, id: String, reason: impl Display) {
        locked(&self.skips).insert(id, reason.to_string());
    }

    /// Reports that the test `id`, which the user asked for with `option`, could not run.
    pub(super) fn cannot_run(&self, id: &str, option: &str, reason: &str) {
        let message = format!("{option} asks for {id}, which could not run: {reason}");
        let check = Check::new(id, Status::untried(true), message);
        self.check(check.note("next", format!("remove that cause, or leave {option} out")));
    }

    /// Reports each skip, and shows them by reason.
    pub(super) fn report_skips(&self) {
        let skips = std::mem::take(&mut *locked(&self.skips));
        let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (id, reason) in &skips {
            self.check(Check::new(id, Status::Skipped, reason).quietly());
            by_reason.entry(reason).or_default().push(id.strip_prefix("matrix/").unwrap_or(id));
        }
        self.count("tests_skipped_count", skips.len() as u64);
        let lines = by_reason.iter().map(|(reason, ids)| format!("\n{}: {reason}", ids.join(", ")));
        self.note("skipped", skips.len().to_string() + &lines.collect::<String>());
    }
}
