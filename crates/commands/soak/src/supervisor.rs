//! Starts the engine, reports what it says, and does for it all that is not the target's business.

pub(crate) mod files;
mod user;

use brownout_base::{Check, Status};
use brownout_process::Delegate;
use brownout_report::Run;
use brownout_sys::interrupt;

use self::user::Commands;
use crate::crumbs::{self, Crumbs};
use crate::fingerprint::Fingerprint;
use crate::ledger::{Ledger, LedgerWriter, Promised};
use crate::message::{Change, Message, NO, PowerCut, Question, STOP, YES};
use crate::options::Plan;
use crate::{Error, Mode, Sectors, SoakOptions, quirks};

/// How many of the last operations a finding shows. The evidence has them all.
const SHOWN_OPERATIONS: usize = 8;

/// How one engine's work ended.
enum End {
    Complete,
    Early,
    PowerCut(PowerCut),
}

struct Supervisor<'a> {
    options: &'a SoakOptions,
    run: &'a Run,
    range: Sectors,
    crumbs: Option<Crumbs>,
    ledger: Option<LedgerWriter>,
    earlier: Option<Fingerprint>,
    commands: Commands,
}

/// Does what `options` ask.
///
/// # Errors
/// Why the run came to no verdict.
pub fn soak(options: &SoakOptions, run: &Run) -> Result<(), Error> {
    let (range, promised) = match &options.mode {
        Mode::Resume(path) => return crumbs::resume(path, run),
        Mode::Soak(range) => (*range, None),
        Mode::Verify(path, range) => {
            let promised = Ledger::load(path)?.promised();
            if range.is_some_and(|range| range != promised.heading.range) {
                return Err(Error::OtherTarget(promised.heading.range.to_string()));
            }
            (promised.heading.range, Some(promised))
        }
    };
    let ledger = options.ledger.as_deref().filter(|_| promised.is_none());
    ledger.map_or(Ok(()), LedgerWriter::check_path)?;
    if let Some(path) = &options.save_fingerprint {
        files::require_ours(path, "#", "fingerprint")?;
    }
    let (quirks, path) = quirks::load(&options.quirks, &options.forced)?;
    if let Some(path) = path {
        run.note("quirks", format!("{} in {}", quirks.len(), path.display()));
    }
    if options.names_memory {
        run.check(Check::new(
            "option/memory",
            Status::Skipped,
            "-m names memory by its address, which only an Amiga can",
        ));
    }
    let mut supervisor = Supervisor {
        options,
        run,
        range,
        crumbs: options.crumbs.as_deref().map(Crumbs::open).transpose()?,
        ledger: None,
        earlier: options.fingerprint.as_deref().map(Fingerprint::load).transpose()?,
        commands: Commands::default(),
    };
    let mut plan = Plan {
        reach: options.reach.clone(),
        range,
        load: options.load.clone(),
        probes: options.probes.clone(),
        quirks,
        forced: options.forced.clone(),
        is_verbose: options.is_verbose,
        keeps_ledger: ledger.is_some(),
        cycles_power: options.power_cycle.is_some(),
        promised,
        power_cut: None,
    };
    let mut end = supervisor.attend(&plan)?;
    if let End::PowerCut(cut) = end {
        plan.power_cut = Some(cut);
        plan.reach.reconnect = plan.reach.reconnect.or(Some(crate::options::BOOT_TIME));
        plan.promised = Some(supervisor.promised()?);
        end = supervisor.attend(&plan)?;
    }
    if matches!(end, End::Early) {
        run.leave_out("");
        if !run.has_failed() {
            let message =
                "an expected failure ended the run early. Have a quirk skip what causes it";
            run.check(Check::new("soak/incomplete", Status::CouldNotRun, message));
        }
    }
    supervisor
        .crumbs
        .as_mut()
        .filter(|_| matches!(end, End::Complete))
        .map_or(Ok(()), Crumbs::finish)
}

impl Supervisor<'_> {
    fn promised(&self) -> Result<Promised, Error> {
        self.ledger.as_ref().map(|writer| writer.ledger.promised()).ok_or(Error::NothingPromised)
    }

    fn sync_ledger(&mut self, is_urgent: bool) -> Result<(), Error> {
        self.ledger.as_mut().map_or(Ok(()), |ledger| ledger.sync(is_urgent))
    }

    fn attend(&mut self, plan: &Plan) -> Result<End, Error> {
        let mut engine = Delegate::start(crate::ENGINE, plan)?;
        let end = self.listen(&mut engine);
        if engine.end().is_none() {
            self.run.note(
                "stuck",
                format!("process {} cannot end until the driver lets its request go", engine.id()),
            );
        }
        self.sync_ledger(true).and(end)
    }

    fn listen(&mut self, engine: &mut Delegate<Message>) -> Result<End, Error> {
        let (run, mut is_soaking, mut is_stopping) = (self.run, false, false);
        loop {
            if interrupt::requested() && (!is_soaking || interrupt::is_repeated()) {
                return Err(Error::Interrupted);
            }
            if interrupt::requested() && !std::mem::replace(&mut is_stopping, true) {
                run.status("stopping, with a final audit. Interrupt again to do without");
                engine.say(STOP);
            }
            self.sync_ledger(false)?;
            let Some(message) = engine.hear()? else { continue };
            match message {
                Message::Check(check) => {
                    if check.status == Status::Skipped {
                        run.leave_out_id(&check.id);
                    }
                    run.check(check);
                }
                Message::Note(label, text) => run.note(&label, text),
                Message::Count(name, value) => run.count(&name, value),
                Message::Figure(figure) => run.figure(figure),
                Message::Status(line) => run.status(&line),
                Message::Soaking => is_soaking = true,
                Message::Identity(identity) => {
                    self.crumbs.as_mut().map_or(Ok(()), |crumbs| crumbs.begin(&identity))?
                }
                Message::Survived(test) => {
                    self.crumbs.as_mut().map_or(Ok(()), |crumbs| crumbs.survived(&test))?
                }
                Message::Ledger(heading) => {
                    let path = self.options.ledger.as_deref();
                    self.ledger =
                        path.map(|path| LedgerWriter::create(path, heading)).transpose()?;
                }
                Message::Promised(promises) => {
                    self.ledger.as_mut().map_or(Ok(()), |ledger| ledger.record(&promises))?
                }
                Message::Fingerprint(fingerprint) => self.file_fingerprint(&fingerprint)?,
                Message::Question(question) => {
                    let answer = self.answer(question)?;
                    engine.say(if answer { YES } else { NO });
                }
                Message::PowerCut(cut) => return Ok(End::PowerCut(cut)),
                Message::Finished(Ok(is_complete)) => {
                    return Ok(if is_complete { End::Complete } else { End::Early });
                }
                Message::Finished(Err(cause)) => return Err(Error::Relayed(cause)),
            }
        }
    }

    fn answer(&mut self, question: Question) -> Result<bool, Error> {
        let (options, run) = (self.options, self.run);
        match question {
            Question::Finding(check, operations) => return Ok(self.report(*check, &operations)),
            Question::Confirm(warning) if options.is_confirmed => run.note("destroying", warning),
            Question::Confirm(warning) => user::confirm(run, &format!("This destroys {warning}"))?,
            Question::Risk { tier, test, command } => {
                self.crumbs.as_mut().map_or(Ok(()), |crumbs| crumbs.risk(&test, &command))?;
                run.announce(
                    &format!("tier {tier}, {test}: about to send the {command}"),
                    options.is_verbose,
                );
            }
            Question::Heard => {}
            Question::Medium(change) => {
                let verb = if change == Change::Eject { "eject" } else { "insert" };
                let Some(hook) = &options.hook else {
                    run.status(&format!("{verb} the medium now"));
                    return Ok(false);
                };
                self.commands.run("-H", hook, Some(verb))?;
            }
            Question::CutPower => {
                let command = options.power_cycle.as_deref().unwrap_or_default();
                self.commands.run("--power-cycle", command, None)?;
            }
        }
        Ok(true)
    }

    /// Says whether `check` is a failure that nobody expected.
    fn report(&self, mut check: Check, operations: &[String]) -> bool {
        let is_failure = check.status == Status::Fail && !self.run.excuses(&check);
        if is_failure && !operations.is_empty() {
            check.detail.excerpt.extend((!check.detail.excerpt.is_empty()).then(String::new));
            check.detail.excerpt.extend(operations.iter().take(SHOWN_OPERATIONS + 1).cloned());
            let kept = self.run.evidence_dir().map_err(Error::from).and_then(|dir| {
                let path = dir.join(check.id.replace('/', "-") + ".txt");
                files::replace(&path, &(operations.join("\n") + "\n")).map(|_| path)
            });
            let place =
                kept.map_or_else(|error| error.to_string(), |path| path.display().to_string());
            check = check.note("operations", format!("the last {}: {place}", operations.len() - 1));
            check = check.note("run again", user::sequential_command(self.options, self.range));
        }
        if is_failure && let Err(error) = self.run.evidence_dir() {
            check = check.note("evidence", error);
        }
        self.run.check(check);
        is_failure
    }

    fn file_fingerprint(&self, fingerprint: &Fingerprint) -> Result<(), Error> {
        self.run.note("pinned", fingerprint.summary());
        if let Some(earlier) = &self.earlier {
            earlier.compare(fingerprint, self.run);
        }
        if self.run.has_evidence() {
            files::replace(&self.run.evidence_dir()?.join("fingerprint.txt"), &fingerprint.text())?;
        }
        let path = self.options.save_fingerprint.as_deref();
        path.map_or(Ok(()), |path| files::replace(path, &fingerprint.text()).map(drop))
    }
}
