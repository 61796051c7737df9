//! The supervisor: starts the engine process, reports its messages, writes the run's files, and
//! runs the user's commands.

pub(crate) mod files;
mod user;

use brownout_base::{Check, Status};
use brownout_process::OldSubprocess;
use brownout_report::Run;
use brownout_sys::interrupt;

use self::user::UserCommands;
use crate::breadcrumbs::{self, BreadcrumbLog};
use crate::fingerprint::Fingerprint;
use crate::ledger::{Ledger, LedgerContents, LedgerWriter};
use crate::message::{EngineMessage, EngineQuestion, MediumChange, NO, PowerCutInfo, STOP, YES};
use crate::options::SoakPlan;
use crate::{Error, LbaRange, SoakMode, SoakOptions, quirks};

/// How many recent requests a finding shows. The evidence directory gets the full list.
const SHOWN_OPERATIONS: usize = 8;

/// How the work of one engine process ended.
enum EngineExit {
    Complete,
    /// A failure stopped the run before it had done all that was asked.
    StoppedEarly,
    /// `--power-cycle` has run, so a second engine must now verify the ledger.
    PowerCut(PowerCutInfo),
}

/// The main process's side of a soak run: the report, and the files that the run writes.
struct SoakSupervisor<'a> {
    options: &'a SoakOptions,
    run: &'a Run,
    range: LbaRange,
    breadcrumbs: Option<BreadcrumbLog>,
    ledger: Option<LedgerWriter>,
    saved_fingerprint: Option<Fingerprint>,
    commands: UserCommands,
}

/// Runs `brownout soak`, and reports its results to `run`.
///
/// # Errors
/// Returns an error if the run could not reach a verdict.
pub fn soak(options: &SoakOptions, run: &Run) -> Result<(), Error> {
    let (range, contents) = match &options.mode {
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
    let ledger = options.ledger.as_deref().filter(|_| contents.is_none());
    ledger.map_or(Ok(()), LedgerWriter::check_path)?;
    if let Some(path) = &options.save_fingerprint {
        files::require_file_type(path, "#", "fingerprint")?;
    }
    let (quirks, path) = quirks::load(&options.quirks, &options.forced_quirks)?;
    if let Some(path) = path {
        run.note("quirks", format!("{} in {}", quirks.len(), path.display()));
    }
    if options.has_memory_option {
        run.check(Check::new(
            "option/memory",
            Status::Skipped,
            "-m is ignored: it selects physical memory regions, which is possible only on an Amiga",
        ));
    }
    let mut supervisor = SoakSupervisor {
        options,
        run,
        range,
        breadcrumbs: options.breadcrumbs.as_deref().map(BreadcrumbLog::open).transpose()?,
        ledger: None,
        saved_fingerprint: options.fingerprint.as_deref().map(Fingerprint::load).transpose()?,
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
        keeps_ledger: ledger.is_some(),
        cycles_power: options.power_cycle.is_some(),
        ledger_to_verify: contents,
        power_cut: None,
    };
    let mut end = supervisor.run_engine(&plan)?;
    if let EngineExit::PowerCut(cut) = end {
        plan.power_cut = Some(cut);
        plan.target.reconnect =
            plan.target.reconnect.or(Some(crate::options::DEFAULT_BOOT_TIMEOUT));
        plan.ledger_to_verify = Some(supervisor.ledger_contents()?);
        end = supervisor.run_engine(&plan)?;
    }
    if matches!(end, EngineExit::StoppedEarly) {
        run.mark_prefix_not_run("");
        if !run.has_failed() {
            let message = "an expected failure ended the run early. Add a quirk that skips the command or test that causes it";
            run.check(Check::new("soak/incomplete", Status::CouldNotRun, message));
        }
    }
    supervisor
        .breadcrumbs
        .as_mut()
        .filter(|_| matches!(end, EngineExit::Complete))
        .map_or(Ok(()), BreadcrumbLog::finish)
}

impl SoakSupervisor<'_> {
    fn ledger_contents(&self) -> Result<LedgerContents, Error> {
        self.ledger.as_ref().map(|writer| writer.ledger.contents()).ok_or(Error::EmptyLedger)
    }

    fn sync_ledger(&mut self, force: bool) -> Result<(), Error> {
        self.ledger.as_mut().map_or(Ok(()), |ledger| ledger.sync(force))
    }

    fn run_engine(&mut self, plan: &SoakPlan) -> Result<EngineExit, Error> {
        let mut engine = OldSubprocess::spawn(crate::ENGINE_COMMAND, plan)?;
        let end = self.handle_messages(&mut engine);
        if engine.kill().is_none() {
            self.run.note(
                "stuck",
                format!(
                    "process {} cannot exit until the driver completes its request",
                    engine.id()
                ),
            );
        }
        self.sync_ledger(true).and(end)
    }

    fn handle_messages(
        &mut self,
        engine: &mut OldSubprocess<EngineMessage>,
    ) -> Result<EngineExit, Error> {
        let (run, mut is_soaking, mut is_stopping) = (self.run, false, false);
        loop {
            if interrupt::is_requested() && (!is_soaking || interrupt::is_repeated()) {
                return Err(Error::Interrupted);
            }
            if interrupt::is_requested() && !std::mem::replace(&mut is_stopping, true) {
                run.print_status("stopping after a final audit. Interrupt again to skip the audit");
                engine.send(STOP);
            }
            self.sync_ledger(false)?;
            let Some(message) = engine.receive()? else { continue };
            match message {
                EngineMessage::Check(check) => {
                    if check.status == Status::Skipped {
                        run.mark_id_not_run(&check.id);
                    }
                    run.check(check);
                }
                EngineMessage::Note(label, text) => run.note(&label, text),
                EngineMessage::Count(name, value) => run.count(&name, value),
                EngineMessage::Figure(figure) => run.figure(figure),
                EngineMessage::Status(line) => run.print_status(&line),
                EngineMessage::SoakStarted => is_soaking = true,
                EngineMessage::Identity(identity) => {
                    self.breadcrumbs.as_mut().map_or(Ok(()), |log| log.begin(&identity))?
                }
                EngineMessage::Survived(test) => {
                    self.breadcrumbs.as_mut().map_or(Ok(()), |log| log.log_survived(&test))?
                }
                EngineMessage::StartLedger(header) => {
                    let path = self.options.ledger.as_deref();
                    self.ledger =
                        path.map(|path| LedgerWriter::create(path, header)).transpose()?;
                }
                EngineMessage::Promised(promises) => {
                    self.ledger.as_mut().map_or(Ok(()), |ledger| ledger.record(&promises))?
                }
                EngineMessage::Fingerprint(fingerprint) => self.handle_fingerprint(&fingerprint)?,
                EngineMessage::Question(question) => {
                    let answer = self.answer(question)?;
                    engine.send(if answer { YES } else { NO });
                }
                EngineMessage::PowerCut(cut) => return Ok(EngineExit::PowerCut(cut)),
                EngineMessage::Finished(Ok(is_complete)) => {
                    return Ok(if is_complete {
                        EngineExit::Complete
                    } else {
                        EngineExit::StoppedEarly
                    });
                }
                EngineMessage::Finished(Err(cause)) => return Err(Error::FromEngine(cause)),
            }
        }
    }

    fn answer(&mut self, question: EngineQuestion) -> Result<bool, Error> {
        let (options, run) = (self.options, self.run);
        match question {
            EngineQuestion::Finding(check, operations) => {
                return Ok(self.report_finding(*check, &operations));
            }
            EngineQuestion::Confirm(warning) if options.is_confirmed => {
                run.note("destroying", warning)
            }
            EngineQuestion::Confirm(warning) => {
                user::confirm(run, &format!("This destroys {warning}"))?
            }
            EngineQuestion::RiskyCommand { tier, test, command } => {
                self.breadcrumbs.as_mut().map_or(Ok(()), |log| log.log_risk(&test, &command))?;
                run.log_to_sink(
                    &format!("tier {tier}, {test}: about to send the {command}"),
                    options.is_verbose,
                );
            }
            EngineQuestion::Barrier => {}
            EngineQuestion::ChangeMedium(change) => {
                let verb = if change == MediumChange::Eject { "eject" } else { "insert" };
                let Some(hook) = &options.medium_hook else {
                    run.print_status(&format!("{verb} the medium now"));
                    return Ok(false);
                };
                self.commands.run("-H", hook, Some(verb))?;
            }
            EngineQuestion::CutPower => {
                let command = options.power_cycle.as_deref().unwrap_or_default();
                self.commands.run("--power-cycle", command, None)?;
            }
        }
        Ok(true)
    }

    /// Reports a finding, with the `operations` that led to it. Returns whether it is a failure
    /// that no expectation excuses.
    fn report_finding(&self, mut check: Check, operations: &[String]) -> bool {
        let is_failure = check.status == Status::Fail && !self.run.excuses(&check);
        if is_failure && !operations.is_empty() {
            check.detail.excerpt.extend((!check.detail.excerpt.is_empty()).then(String::new));
            check.detail.excerpt.extend(operations.iter().take(SHOWN_OPERATIONS + 1).cloned());
            let saved = self.run.evidence_dir().map_err(Error::from).and_then(|dir| {
                let path = dir.join(check.id.replace('/', "-") + ".txt");
                files::replace_file(&path, &(operations.join("\n") + "\n")).map(|_| path)
            });
            let location =
                saved.map_or_else(|error| error.to_string(), |path| path.display().to_string());
            check =
                check.note("operations", format!("the last {}: {location}", operations.len() - 1));
            check = check.note("run again", user::sequential_command(self.options, self.range));
        }
        if is_failure && let Err(error) = self.run.evidence_dir() {
            check = check.note("evidence", error);
        }
        self.run.check(check);
        is_failure
    }

    fn handle_fingerprint(&self, fingerprint: &Fingerprint) -> Result<(), Error> {
        self.run.note("pinned", fingerprint.summary());
        if let Some(saved) = &self.saved_fingerprint {
            saved.compare(fingerprint, self.run);
        }
        if self.run.has_evidence() {
            files::replace_file(
                &self.run.evidence_dir()?.join("fingerprint.txt"),
                &fingerprint.to_text(),
            )?;
        }
        let path = self.options.save_fingerprint.as_deref();
        path.map_or(Ok(()), |path| files::replace_file(path, &fingerprint.to_text()).map(drop))
    }
}
