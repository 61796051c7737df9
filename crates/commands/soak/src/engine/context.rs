//! Reporting from the engine's threads: notes, findings (once per id), pins and skipped tests.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, OnceLock};

use brownout_base::{Check, Status, WarningKind};

use super::charts::ChartData;
use super::request_log::{RequestLogs, format_requests};
use super::supervisor_pipe::SupervisorPipe;
use crate::locked;
use crate::message::{EngineMessage, EngineQuestion, PowerCutInfo};
use crate::options::SoakPlan;
use crate::quirks::ActiveQuirks;

/// The state that all engine threads share from the start, before the target is opened: the plan,
/// the pipe to the supervisor, the request logs, and everything that has been reported.
pub(super) struct EngineContext {
    pub(super) plan: SoakPlan,
    pub(super) supervisor: SupervisorPipe,
    pub(super) logs: RequestLogs,
    pub(super) charts: Mutex<ChartData>,
    /// The quirks that apply. They are set once the target's identity is known.
    pub(super) quirks: OnceLock<ActiveQuirks>,
    pub(super) is_interrupted: AtomicBool,
    /// Set while a link is being tested after `--power-cycle`.
    pub(super) power_cut: Mutex<Option<PowerCutInfo>>,
    /// The number of findings so far, including warnings and repeats.
    pub(super) error_count: AtomicU64,
    has_failed: AtomicBool,
    /// For each id that has been reported, whether it is a failure.
    findings: Mutex<BTreeMap<String, bool>>,
    pins: Mutex<BTreeMap<String, String>>,
    /// Why each skipped test or command was skipped, by check id.
    skips: Mutex<BTreeMap<String, String>>,
}

impl EngineContext {
    pub(super) fn new(plan: SoakPlan, answers: Receiver<bool>) -> Self {
        Self {
            plan,
            supervisor: SupervisorPipe::new(answers),
            logs: RequestLogs::new(),
            charts: Mutex::default(),
            quirks: OnceLock::new(),
            is_interrupted: AtomicBool::new(false),
            power_cut: Mutex::default(),
            error_count: AtomicU64::new(0),
            has_failed: AtomicBool::new(false),
            findings: Mutex::default(),
            pins: Mutex::default(),
            skips: Mutex::default(),
        }
    }

    pub(super) fn quirks(&self) -> &ActiveQuirks {
        self.quirks.get_or_init(ActiveQuirks::default)
    }

    pub(super) fn note(&self, label: &str, text: impl Display) {
        self.supervisor.send(&EngineMessage::Note(label.to_owned(), text.to_string()));
    }

    pub(super) fn count(&self, name: &str, value: u64) {
        self.supervisor.send(&EngineMessage::Count(name.to_owned(), value));
    }

    pub(super) fn check(&self, check: Check) {
        self.supervisor.send(&EngineMessage::Check(check));
    }

    pub(super) fn pass(&self, id: &str, message: impl Display) {
        self.check(Check::new(id, Status::Pass, message));
    }

    /// Marks `bytes` on the HTML report's map of bad sectors, as the location of the finding `id`.
    pub(super) fn mark_bad(&self, bytes: Range<u64>, id: &str) {
        locked(&self.charts).mark(bytes, id);
    }

    /// Sends the charts and the map. This must come before the engine's last message.
    pub(super) fn send_figures(&self) {
        let map =
            if self.plan.ledger_to_verify.is_some() { "Broken promises" } else { "Bad sectors" };
        let figures = locked(&self.charts).figures(self.plan.range, map);
        figures.into_iter().for_each(|figure| self.supervisor.send(&EngineMessage::Figure(figure)));
    }

    /// Sends the engine's last message: whether the run did all that was asked, or why it could not
    /// run.
    pub(super) fn finish(&self, result: Result<bool, String>) {
        self.send_figures();
        self.supervisor.send(&EngineMessage::Finished(result));
    }

    /// Whether a failure has been found and `-e` asks the run to stop at the first.
    pub(super) fn must_stop(&self) -> bool {
        self.plan.load.stops_on_failure && self.has_failed.load(Ordering::Relaxed)
    }

    pub(super) fn has_reported(&self, id: &str) -> bool {
        locked(&self.findings).contains_key(id)
    }

    /// Reports a finding about the byte range `bytes`, unless its id was already reported. Returns
    /// whether it is a failure, which it is not if a quirk or an expectation excuses it.
    pub(super) fn report_finding(&self, check: Check, bytes: Option<Range<u64>>) -> bool {
        bytes.iter().for_each(|bytes| self.mark_bad(bytes.clone(), &check.id));
        self.report_finding_with(check, || format_requests(&self.logs.recent(), bytes))
    }

    /// Like `report_finding`, but the caller supplies the list of `operations` that led to it.
    pub(super) fn report_finding_with(
        &self,
        mut check: Check,
        operations: impl FnOnce() -> Vec<String>,
    ) -> bool {
        self.error_count.fetch_add(1, Ordering::Relaxed);
        let mut findings = locked(&self.findings);
        if let Some(&is_failure) = findings.get(&check.id) {
            return is_failure;
        }
        let id = check.id.clone();
        let name = id.split_once('/').map_or("", |(_, name)| name);
        // In devsoak's quirks, the test that compares data is called `payload`.
        let mut names = [name].into_iter().chain(id.starts_with("data/").then_some("payload"));
        if let Some(quirk) = names.find_map(|name| self.quirks().warns(name)) {
            check = if id.starts_with("data/") {
                check.note("quirk", format!("{quirk} cannot excuse wrong data. Only --expect can"))
            } else {
                check.into_warning(WarningKind::AcceptedByUser).note("quirk", quirk)
            };
        }
        let is_failure = self.supervisor.ask(EngineQuestion::Finding(check.into(), operations()));
        self.has_failed.fetch_or(is_failure, Ordering::Relaxed);
        findings.insert(id.clone(), is_failure);
        is_failure
    }

    /// Records the target's `answer` to a request on which correct devices differ. It is a finding
    /// if the answer for `name` changes during the run.
    pub(super) fn pin(&self, name: &str, answer: impl Display) {
        let answer = answer.to_string();
        let mut pins = locked(&self.pins);
        match pins.get(name).cloned() {
            Some(first) if first != answer => {
                drop(pins);
                let message = format!(
                    "the target's answer to the same request changed during the run: {name} was {first}, and is now {answer}"
                );
                self.report_finding(Check::new(format!("pin/{name}"), Status::Fail, message), None);
            }
            Some(_) => {}
            None => {
                if self.plan.is_verbose {
                    self.supervisor
                        .send(&EngineMessage::Status(format!("pinned {name} = {answer}")));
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
        let check = Check::new(id, Status::not_run(true), message);
        self.check(check.note("next", format!("fix that cause, or remove {option}")));
    }

    /// Reports each skipped test, and adds a note that groups them by reason.
    pub(super) fn report_skips(&self) {
        let skips = std::mem::take(&mut *locked(&self.skips));
        let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (id, reason) in &skips {
            self.check(Check::new(id, Status::Skipped, reason).into_quiet());
            by_reason.entry(reason).or_default().push(id.strip_prefix("matrix/").unwrap_or(id));
        }
        self.count("tests_skipped_count", skips.len() as u64);
        let lines = by_reason.iter().map(|(reason, ids)| format!("\n{}: {reason}", ids.join(", ")));
        self.note("skipped", skips.len().to_string() + &lines.collect::<String>());
    }
}
