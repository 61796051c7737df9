//! Reporting from the engine's threads: notes, findings (once per id), pins and skipped tests.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use brownout_base::{Check, Reporter, Status, WarningKind};
use parking_lot::Mutex;

use super::charts::ChartData;
use super::classify::DATA_PREFIX;
use super::request_log::{RequestLogs, format_requests};
use super::supervisor_pipe::SupervisorPipe;
use crate::message::{
    EngineExit, EngineMessage, EngineRequest, PowerCutObservations, SupervisorMessage,
};
use crate::options::SoakPlan;
use crate::quirks::ActiveQuirks;
use crate::target::{self, BlockTarget, LinkPurpose, OpenError, TargetLink};

const OPEN_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A failing check, to which notes can be added before it is reported as a finding.
pub(super) fn failure(id: &str, message: impl Display) -> Check {
    Check::new(id, Status::Fail, message)
}

/// The state that all engine threads share from the start, before the target is opened: the plan,
/// the request logs, and everything that has been reported. It derefs to the engine's `Reporter`.
pub(super) struct EngineContext {
    pub(super) plan: SoakPlan,
    pub(super) target: Box<dyn BlockTarget>,
    pub(super) supervisor: Arc<SupervisorPipe>,
    reporter: Reporter,
    pub(super) logs: RequestLogs,
    pub(super) charts: Mutex<ChartData>,
    /// The quirks that apply. They are set once the target's identity is known.
    pub(super) quirks: OnceLock<ActiveQuirks>,
    is_interrupted: AtomicBool,
    /// Set while a link is being tested after `--power-cycle`.
    pub(super) power_cut: Mutex<Option<PowerCutObservations>>,
    /// The number of findings so far, including warnings and repeats.
    error_count: AtomicU64,
    has_failed: AtomicBool,
    /// For each id that has been reported, whether it is a failure.
    findings: Mutex<BTreeMap<String, bool>>,
    pins: Mutex<BTreeMap<String, String>>,
    /// Why each skipped test or command was skipped, by check id.
    skips: Mutex<BTreeMap<String, String>>,
}

impl Deref for EngineContext {
    type Target = Reporter;

    fn deref(&self) -> &Reporter {
        &self.reporter
    }
}

impl EngineContext {
    pub(super) fn new(plan: SoakPlan, supervisor: SupervisorPipe) -> Self {
        let supervisor = Arc::new(supervisor);
        Self {
            target: target::from_plan(&plan),
            plan,
            reporter: Reporter::new(supervisor.clone()),
            supervisor,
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

    pub(super) fn interrupt(&self) {
        self.is_interrupted.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    pub(super) fn error_count(&self) -> u64 {
        self.error_count.load(Ordering::Relaxed)
    }

    /// Opens a link under the watchdog, retrying for up to `timeout`.
    pub(super) fn open_link(
        &self,
        purpose: LinkPurpose,
        depth: usize,
        timeout: Duration,
    ) -> Result<Box<dyn TargetLink>, OpenError> {
        let started = Instant::now();
        loop {
            let link = self.logs.watch("opening the target", || self.target.open(purpose, depth));
            tracing::debug!(?purpose, depth, error = ?link.as_ref().err(), "opened a link");
            if link.is_ok() || started.elapsed() >= timeout {
                return link;
            }
            std::thread::sleep(OPEN_RETRY_INTERVAL);
        }
    }

    /// Marks `bytes` on the HTML report's map of bad sectors, as the location of the finding `id`.
    pub(super) fn mark_bad(&self, bytes: Range<u64>, id: &str) {
        self.charts.lock().mark(bytes, id);
    }

    /// Sends the charts and the map. This must come before the engine's last message.
    pub(super) fn send_figures(&self) {
        let map =
            if self.plan.ledger_to_verify.is_some() { "Broken promises" } else { "Bad sectors" };
        let figures = self.charts.lock().figures(self.plan.range, map);
        for figure in figures {
            self.figure(figure);
        }
    }

    /// Sends the figures, and the engine's last message.
    pub(super) fn finish(&self, exit: EngineExit) {
        self.send_figures();
        self.supervisor.send(&EngineMessage::Finished(exit));
    }

    /// Whether a failure has been found and `-e` asks the run to stop at the first.
    pub(super) fn must_stop(&self) -> bool {
        self.plan.load.stops_on_failure && self.has_failed.load(Ordering::Relaxed)
    }

    pub(super) fn has_reported(&self, id: &str) -> bool {
        self.findings.lock().contains_key(id)
    }

    /// Reports a finding that has no notes and concerns no particular sectors.
    pub(super) fn fail(&self, id: &str, message: impl Display) {
        self.report_finding(failure(id, message), None);
    }

    /// Reports a finding about the byte range `bytes`, unless its id was already reported. Returns
    /// whether it is a failure, which it is not if a quirk or an expectation excuses it.
    pub(super) fn report_finding(&self, check: Check, bytes: Option<Range<u64>>) -> bool {
        if let Some(bytes) = &bytes {
            self.mark_bad(bytes.clone(), &check.id);
        }
        self.report_finding_with(check, || format_requests(&self.logs.recent(), bytes))
    }

    /// Like `report_finding`, but the caller supplies the list of `operations` that led to it.
    pub(super) fn report_finding_with(
        &self,
        mut check: Check,
        operations: impl FnOnce() -> Vec<String>,
    ) -> bool {
        self.error_count.fetch_add(1, Ordering::Relaxed);
        let mut findings = self.findings.lock();
        if let Some(&is_failure) = findings.get(&check.id) {
            return is_failure;
        }
        let id = check.id.clone();
        let name = id.split_once('/').map_or("", |(_, name)| name);
        let quirks = self.quirks();
        if id.starts_with(DATA_PREFIX) {
            // In devsoak's quirks, the test that compares data is called `payload`.
            if let Some(quirk) = quirks.warns(name).or(quirks.warns("payload")) {
                let text = format!("{quirk} cannot excuse wrong data. Only --expect can");
                check = check.note("quirk", text);
            }
        } else if let Some(quirk) = quirks.warns(name) {
            check = check.into_warning(WarningKind::AcceptedByUser).note("quirk", quirk);
        }
        let reply = self.supervisor.call(EngineRequest::Report(check.into(), operations()));
        let is_failure = reply == SupervisorMessage::ReportedFailure;
        self.has_failed.fetch_or(is_failure, Ordering::Relaxed);
        findings.insert(id, is_failure);
        is_failure
    }

    /// Records the target's `answer` to a request on which correct devices differ. It is a finding
    /// if the answer for `name` changes during the run.
    pub(super) fn pin(&self, name: &str, answer: impl Display) {
        let answer = answer.to_string();
        let pin_answer = || {
            if self.plan.is_verbose {
                self.print_status(&format!("pinned {name} = {answer}"));
            }
            answer.clone()
        };
        let first = self.pins.lock().entry(name.to_owned()).or_insert_with(pin_answer).clone();
        if first != answer {
            let message = format!(
                "the target's answer to the same request changed during the run: {name} was {first}, and is now {answer}"
            );
            self.fail(&format!("pin/{name}"), message);
        }
    }

    pub(super) fn pins(&self) -> BTreeMap<String, String> {
        self.pins.lock().clone()
    }

    pub(super) fn skip(&self, id: &str, reason: impl Display) {
        self.skips.lock().insert(id.to_owned(), reason.to_string());
    }

    /// Reports that the test `id`, which the user asked for with `option`, could not run.
    pub(super) fn cannot_run(&self, id: &str, option: &str, reason: &str) {
        let message = format!("{option} asks for {id}, which could not run: {reason}");
        let check = Check::new(id, Status::not_run(true), message);
        self.check(check.note("next", format!("fix that cause, or remove {option}")));
    }

    /// Reports each skipped test, and adds a note that groups them by reason.
    pub(super) fn report_skips(&self) {
        let skips = std::mem::take(&mut *self.skips.lock());
        let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (id, reason) in &skips {
            self.check_or_skip(Check::new(id, Status::Skipped, reason).into_quiet());
            by_reason.entry(reason).or_default().push(id.strip_prefix("matrix/").unwrap_or(id));
        }
        self.count("tests_skipped_count", skips.len() as u64);
        let lines = by_reason.iter().map(|(reason, ids)| format!("\n{}: {reason}", ids.join(", ")));
        self.note("skipped", skips.len().to_string() + &lines.collect::<String>());
    }
}
