//! The supervisor: starts the engine process, reports its messages, writes the run's files, and
//! runs the user's commands.

pub(crate) mod files;
mod user;

use std::io;
use std::path::PathBuf;

use brownout_base::{Check, Status};
use brownout_process::{Received, Subprocess};
use brownout_report::Run;
use brownout_sys::interrupt;

use self::files::replace_file;
use self::user::UserCommands;
use crate::breadcrumbs::{self, BreadcrumbLog};
use crate::fingerprint::DeviceFingerprint;
use crate::ledger::{Ledger, LedgerWriter};
use crate::message::{EngineExit, EngineMessage, EngineRequest, MediumChange, SupervisorMessage};
use crate::options::{DEFAULT_BOOT_TIMEOUT, SoakPlan};
use crate::{ENGINE_COMMAND, Error, LbaRange, SoakMode, SoakOptions, quirks};

/// How many recent requests a finding shows. The evidence directory gets the full list.
const SHOWN_OPERATIONS: usize = 8;

/// The supervisor's handle to the engine.
type EngineProcess = Subprocess<SupervisorMessage, EngineMessage>;

/// The main process's side of a soak run: the report, and the files that the run writes.
struct SoakSupervisor<'a> {
    options: &'a SoakOptions,
    run: &'a Run,
    range: LbaRange,
    breadcrumbs: BreadcrumbLog,
    ledger: Option<LedgerWriter>,
    saved_fingerprint: Option<DeviceFingerprint>,
    commands: UserCommands,
}

/// Runs `brownout soak`, and reports its results to `run`.
///
/// # Errors
/// Returns an error if the run could not reach a verdict.
pub fn soak(options: &SoakOptions, run: &Run) -> Result<(), Error> {
    let (range, ledger_to_verify) = match &options.mode {
        SoakMode::NameSuspect(path) => return breadcrumbs::report_suspect(path, run),
        SoakMode::Soak(range) => (*range, None),
        SoakMode::Verify(path, range) => {
            let contents = Ledger::load(path)?.contents();
            if range.is_some_and(|range| range != contents.header.range) {
                return Err(Error::LedgerMismatch(contents.header.range.to_string()));
            }
            (contents.header.range, Some(contents))
        }
    };
    let new_ledger = options.ledger.as_deref().filter(|_| ledger_to_verify.is_none());
    if let Some(path) = new_ledger {
        LedgerWriter::check_path(path)?;
    }
    if let Some(path) = &options.save_fingerprint {
        DeviceFingerprint::check_path(path)?;
    }
    let (quirks, path) = quirks::load(&options.quirks, &options.forced_quirks)?;
    if let Some(path) = path {
        run.note("quirks", format!("{} in {}", quirks.len(), path.display()));
    }
    if options.has_memory_option {
        let message =
            "-m is ignored: it selects physical memory regions, which is possible only on an Amiga";
        run.simple_check("option/memory", Status::Skipped, message);
    }
    let fingerprint = options.fingerprint.as_deref();
    let mut supervisor = SoakSupervisor {
        options,
        run,
        range,
        breadcrumbs: BreadcrumbLog::open(options.breadcrumbs.as_deref())?,
        ledger: None,
        saved_fingerprint: fingerprint.map(DeviceFingerprint::load).transpose()?,
        commands: UserCommands::default(),
    };
    let mut plan = SoakPlan {
        target: options.target.clone(),
        range,
        load: options.load.clone(),
        tests: options.tests.clone(),
        quirks,
        forced_quirks: options.forced_quirks.clone(),
        is_verbose: options.is_verbose,
        keeps_ledger: new_ledger.is_some(),
        cycles_power: options.power_cycle.is_some(),
        has_medium_hook: options.medium_hook.is_some(),
        ledger_to_verify,
        power_cut: None,
    };
    loop {
        match supervisor.run_engine(&plan)? {
            EngineExit::Complete => return supervisor.breadcrumbs.finish(),
            EngineExit::Error(cause) => return Err(Error::FromEngine(cause)),
            EngineExit::StoppedEarly => break,
            EngineExit::PowerCut(cut) => {
                let writer = supervisor.ledger.as_ref().ok_or(Error::EmptyLedger)?;
                plan.ledger_to_verify = Some(writer.ledger.contents());
                plan.power_cut = Some(cut);
                plan.target.reconnect.get_or_insert(DEFAULT_BOOT_TIMEOUT);
            }
        }
    }
    run.mark_prefix_not_run("");
    if !run.has_failed() {
        let message = "an expected failure ended the run early. Add a quirk that skips the command or test that causes it";
        run.simple_check("soak/incomplete", Status::CouldNotRun, message);
    }
    Ok(())
}

impl SoakSupervisor<'_> {
    fn run_engine(&mut self, plan: &SoakPlan) -> Result<EngineExit, Error> {
        // The engine has its own watchdog, which can name the request that hangs.
        let mut engine = EngineProcess::spawn(ENGINE_COMMAND, plan, None)?;
        engine.transport.ignores_interrupts = true;
        let exit = self.handle_messages(&mut engine);
        if engine.transport.kill().is_none() {
            let pid = engine.transport.id();
            let text = format!("process {pid} cannot exit until the driver completes its request");
            self.run.note("stuck", text);
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.sync(true)?;
        }
        exit
    }

    fn handle_messages(&mut self, engine: &mut EngineProcess) -> Result<EngineExit, Error> {
        let mut is_soaking = false;
        let mut is_stopping = false;
        loop {
            if interrupt::is_requested() && (!is_soaking || interrupt::is_repeated()) {
                return Err(Error::Interrupted);
            }
            if interrupt::is_requested() && !is_stopping {
                is_stopping = true;
                let status = "stopping after a final audit. Interrupt again to skip the audit";
                self.run.print_status(status);
                engine.send(&SupervisorMessage::Stop)?;
            }
            if let Some(ledger) = &mut self.ledger {
                ledger.sync(false)?;
            }
            let message = match engine.receive()? {
                Received::Response(message) => message,
                Received::Event(event) => {
                    self.run.report(event);
                    continue;
                }
                Received::Output(_) | Received::Idle => continue,
                Received::Stopped(_) => {
                    let cause = format!("it stopped unexpectedly {}", engine.output());
                    return Err(io::Error::other(cause.trim_end()).into());
                }
            };
            match message {
                EngineMessage::SoakStarted => is_soaking = true,
                EngineMessage::Identity(identity) => self.breadcrumbs.begin(&identity)?,
                EngineMessage::Survived(test) => self.breadcrumbs.log_survived(&test)?,
                EngineMessage::Promised(promises) => {
                    self.ledger.as_mut().ok_or(Error::EmptyLedger)?.record(&promises)?;
                }
                EngineMessage::Fingerprint(fingerprint) => self.handle_fingerprint(&fingerprint)?,
                EngineMessage::Request(request) => engine.send(&self.handle_request(request)?)?,
                EngineMessage::Finished(exit) => return Ok(exit),
            }
        }
    }

    fn handle_request(&mut self, request: EngineRequest) -> Result<SupervisorMessage, Error> {
        let Self { options, run, .. } = *self;
        match request {
            EngineRequest::Report(check, operations) => {
                if check.status == Status::Fail && !run.excuses(&check) {
                    run.check(self.with_evidence(*check, &operations));
                    return Ok(SupervisorMessage::ReportedFailure);
                }
                run.check(*check);
            }
            EngineRequest::Confirm(text) if options.is_confirmed => run.note("destroying", text),
            EngineRequest::Confirm(text) => user::confirm(run, &format!("This destroys {text}"))?,
            EngineRequest::LogRisk { tier, test, command } => {
                self.breadcrumbs.log_risk(&test, &command)?;
                let line = format!("tier {tier}, {test}: about to send the {command}");
                run.log_to_sink(&line, options.is_verbose);
            }
            EngineRequest::StartLedger(header) => {
                let path = options.ledger.as_deref();
                self.ledger = path.map(|path| LedgerWriter::create(path, header)).transpose()?;
            }
            EngineRequest::Barrier => {}
            EngineRequest::ChangeMedium(change) => {
                let verb = if change == MediumChange::Eject { "eject" } else { "insert" };
                match &options.medium_hook {
                    Some(hook) => self.commands.run("-H", hook, Some(verb))?,
                    None => run.print_status(&format!("{verb} the medium now")),
                }
            }
            EngineRequest::CutPower => {
                let command = options.power_cycle.as_deref().unwrap_or_default();
                self.commands.run("--power-cycle", command, None)?;
            }
        }
        Ok(SupervisorMessage::Done)
    }

    /// Saves the `operations` that led to a failure in the evidence, and adds the first few to it.
    fn with_evidence(&self, mut check: Check, operations: &[String]) -> Check {
        if !operations.is_empty() {
            if !check.detail.excerpt.is_empty() {
                check.detail.excerpt.push(String::new());
            }
            check.detail.excerpt.extend(operations.iter().take(SHOWN_OPERATIONS + 1).cloned());
            let name = check.id.replace('/', "-") + ".txt";
            let location = match self.save_evidence(&name, &(operations.join("\n") + "\n")) {
                Ok(path) => path.display().to_string(),
                Err(error) => error.to_string(),
            };
            check = check
                .note("operations", format!("the last {}: {location}", operations.len() - 1))
                .note("run again", user::sequential_command(self.options, self.range));
        }
        match self.run.evidence_dir() {
            Ok(_) => check,
            Err(error) => check.note("evidence", error),
        }
    }

    fn save_evidence(&self, name: &str, text: &str) -> Result<PathBuf, Error> {
        let path = self.run.evidence_dir()?.join(name);
        replace_file(&path, text).map(|_| path)
    }

    fn handle_fingerprint(&self, fingerprint: &DeviceFingerprint) -> Result<(), Error> {
        self.run.note("pinned", fingerprint.summary());
        if let Some(saved) = &self.saved_fingerprint {
            saved.compare(fingerprint, self.run);
        }
        if self.run.has_evidence() {
            self.save_evidence("fingerprint.txt", &fingerprint.to_text())?;
        }
        if let Some(path) = &self.options.save_fingerprint {
            replace_file(path, &fingerprint.to_text())?;
        }
        Ok(())
    }
}
