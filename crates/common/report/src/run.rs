//! One run of one command: where its events go, and how it ends.

mod sharing;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use brownout_base::{Check, Figure, Seed, Status, Verdict};

pub(crate) use self::sharing::IDLE;
use self::sharing::Sharing;
use crate::event::{Event, SCHEMA, Start};
use crate::evidence::{Writer, require_unfinished};
use crate::expectations::Expectations;
use crate::report::{Log, Report, unfinished};
use crate::reporter::{Outputs, Progress, Sink, terminal};
use crate::{Error, Relayed, Shard};

/// The check that holds the error with which an instrument broke off.
pub(crate) const ERROR: &str = "run/error";

/// What is common to every command.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// The subcommand.
    pub command: String,
    /// The whole command line.
    pub arguments: Vec<String>,
    /// The seed, if the command uses one.
    pub seed: Option<Seed>,
    /// The versions of what the run depends on.
    pub identities: BTreeMap<String, String>,
    /// Whether a warning fails the run.
    pub deny_warnings: bool,
    /// The reports to write.
    pub outputs: Outputs,
    /// Where to keep evidence.
    pub evidence: Option<PathBuf>,
    /// Its share of the job, if not all.
    pub shard: Option<Shard>,
    /// The evidence to go on from, if it holds an interrupted run.
    pub resume: Option<PathBuf>,
    /// A file of known failures.
    pub expect: Option<PathBuf>,
    /// A second place for all that is printed.
    pub sink: Option<Sink>,
    /// Whether another run reports for this one, which is in its guest.
    pub is_relayed: bool,
}

/// What an instrument reports to. Any of its threads may.
pub struct Run(Mutex<Stream>);

struct Stream {
    start: Start,
    log: Log,
    expectations: Expectations,
    outputs: Outputs,
    evidence: Option<Writer>,
    sharing: Sharing,
    /// The first failure to store an event or a result.
    trouble: Option<Error>,
    is_relayed: bool,
}

impl Run {
    /// Runs `instrument`, reports it, and returns its verdict. An error that it returns becomes a
    /// check that could not run.
    pub fn execute<E: Display>(
        options: RunOptions,
        instrument: impl FnOnce(&Self) -> Result<(), E>,
    ) -> Verdict {
        let RunOptions {
            command,
            arguments,
            seed,
            identities,
            deny_warnings,
            outputs,
            evidence,
            shard,
            resume,
            expect,
            sink,
            is_relayed,
        } = options;
        let opened = sink.as_ref().map_or(Ok(()), Sink::open);
        let start = Start {
            schema: SCHEMA.to_owned(),
            command,
            arguments,
            seed: seed.map(|seed| seed.0),
            deny_warnings,
            identities,
        };
        if !is_relayed {
            terminal::print(&Event::Started(start.clone()), None);
        }
        let expectations = Expectations::default();
        let run = Self(Mutex::new(Stream {
            start,
            log: Log::default(),
            sharing: Sharing::new(shard, shard.is_some() || evidence.is_some() || resume.is_some()),
            expectations,
            outputs,
            evidence: None,
            trouble: None,
            is_relayed,
        }));
        let prepared = run
            .stream()
            .prepare(expect.as_deref(), evidence.as_deref(), resume.as_deref())
            .and(opened);
        if let Err(cause) = prepared
            .map_err(|error| error.to_string())
            .and_then(|()| instrument(&run).map_err(|error| error.to_string()))
        {
            run.check(Check::new(ERROR, Status::CouldNotRun, cause));
        }
        run.stream().relay(|| Relayed::Finished);
        run.stream().finish()
    }

    fn stream(&self) -> MutexGuard<'_, Stream> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports `check`, as expected if the user's expectations say so. One that can be replayed gets the next number.
    pub fn check(&self, mut check: Check) {
        let stream = &mut *self.stream();
        check.status = check.status.enforced(check.warning_kind);
        let can_replay = check.replay.is_some() || check.origin.is_some();
        check.finding = can_replay.then_some(stream.log.findings + 1);
        stream.relay(|| Relayed::Check(check.clone()));
        stream.sharing.hear(&check, &stream.expectations);
        let check = stream.expectations.apply(check);
        stream.emit(Event::Check(check));
    }

    /// Reports something that is neither good nor bad.
    pub fn note(&self, label: &str, text: impl Display) {
        self.stream().relay(|| Relayed::Note(label.to_owned(), text.to_string()));
        self.stream().emit(Event::Note { label: label.to_owned(), text: text.to_string() });
    }

    /// Has the HTML page draw `figure`.
    pub fn figure(&self, figure: Figure) {
        let mut stream = self.stream();
        stream.relay(|| Relayed::Figure(figure.clone()));
        stream.emit(Event::Figure(figure));
    }

    /// Shows a line on stderr and in the sink. No report keeps it.
    pub fn status(&self, line: &str) {
        terminal::print_status(line, true);
    }

    /// Has the sink take a line before this returns. stderr gets it too if `is_shown`.
    pub fn announce(&self, line: &str, is_shown: bool) {
        terminal::print_status(line, is_shown);
    }

    /// In a guest, says that the case `id` begins, or with "" that none is running. False if it brought an earlier boot down.
    pub fn begin_case(&self, id: &str) -> bool {
        let is_relayed = self.stream().is_relayed;
        !is_relayed || crate::relay::begin_case(id)
    }

    /// Adds to a number of the report. `name` ends in `_count`, `_bytes` or `_ns`.
    pub fn count(&self, name: &str, value: u64) {
        self.stream().relay(|| Relayed::Count(name.to_owned(), value));
        self.stream().emit(Event::Count { name: name.to_owned(), value });
    }

    /// Says that no check whose id starts with `prefix` was tried, so that an expectation of one is not stale.
    pub fn leave_out(&self, prefix: &str) {
        self.stream().relay(|| Relayed::LeaveOut(prefix.to_owned()));
        self.stream().expectations.leave_out(prefix);
    }

    /// Says the same of the check `id` alone.
    pub fn leave_out_id(&self, id: &str) {
        self.stream().relay(|| Relayed::LeaveOutId(id.to_owned()));
        self.stream().expectations.leave_out_id(id);
    }

    /// Whether the user's expectations would excuse `check`.
    pub fn excuses(&self, check: &Check) -> bool {
        self.stream().expectations.excuses(check)
    }

    /// Whether the user has given expectations.
    pub fn has_expectations(&self) -> bool {
        self.stream().expectations.were_given()
    }

    /// Takes the expectations in `text`, which came from `path`, unless the user has given others.
    pub(crate) fn expect_unless_given(&self, text: &str, path: &Path) -> Result<(), Error> {
        let mut stream = self.stream();
        if !stream.expectations.were_given() {
            stream.expectations = Expectations::read(text, path)?;
        }
        Ok(())
    }

    /// Whether a check has failed, and was not expected to.
    pub fn has_failed(&self) -> bool {
        self.stream().log.has(Status::Fail)
    }

    pub(crate) fn has_figures(&self) -> bool {
        !self.stream().log.figures.is_empty()
    }

    /// Whether a check could not run.
    pub fn has_unjudged(&self) -> bool {
        self.stream().log.has(Status::CouldNotRun)
    }

    /// Starts a stage of `total` units. Drop it before reporting anything.
    pub fn progress(&self, what: &str, total: Option<u64>) -> Progress {
        Progress::new(what, total)
    }

    /// Whether this run has an evidence directory yet.
    pub fn has_evidence(&self) -> bool {
        self.stream().evidence.is_some()
    }

    /// The evidence directory, for the instrument to add files to. If the user named none, one is
    /// made, because a finding must be replayable.
    pub fn evidence_dir(&self) -> Result<PathBuf, Error> {
        self.stream().evidence_dir()
    }
}

impl Stream {
    fn relay(&self, what: impl FnOnce() -> Relayed) {
        if self.is_relayed {
            what().send();
        }
    }

    fn prepare(
        &mut self,
        expect: Option<&Path>,
        evidence: Option<&Path>,
        resume: Option<&Path>,
    ) -> Result<(), Error> {
        let absolute = |path: &Path| std::path::absolute(path).ok();
        let inside = (self.outputs.paths().filter_map(absolute))
            .find(|path| evidence.and_then(absolute).is_some_and(|dir| path.starts_with(dir)));
        if let Some(inside) = inside {
            self.outputs = Outputs::default();
            return Err(Error::ReportInEvidence(inside));
        }
        // First, so that a report that an earlier run left is never taken for this one's.
        let mut log = Log::default();
        log.push(&Event::Check(unfinished()));
        self.outputs.write(&Report { start: &self.start, log: &log, evidence: None })?;
        if let Some(path) = expect {
            self.expectations = Expectations::load(path)?;
        }
        let shown = match resume {
            Some(_) if self.is_relayed => Some(Vec::new()),
            Some(dir) => require_unfinished(dir, &self.start.command)?,
            None => None,
        };
        let is_resumed = shown.is_some();
        if let Some((dir, shown)) = resume.zip(shown) {
            self.sharing.resume(dir, shown)?;
        }
        match evidence {
            Some(dir) if self.is_relayed || !is_resumed => {
                self.keep(Writer::create(dir)?).map(drop)
            }
            Some(dir) if self.sharing.earlier.is_none() => {
                self.keep(Writer::reopen(dir)?).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn evidence_dir(&mut self) -> Result<PathBuf, Error> {
        match &self.evidence {
            Some(writer) => Ok(writer.dir().to_owned()),
            None => self.keep(Writer::create_unnamed(&self.start.command)?),
        }
    }

    fn keep(&mut self, mut writer: Writer) -> Result<PathBuf, Error> {
        writer.append(&Event::Started(self.start.clone()).line())?;
        writer.append_all(self.log.text())?;
        self.relay(|| Relayed::Evidence(writer.dir().to_owned()));
        Ok(self.evidence.insert(writer).dir().to_owned())
    }

    fn emit(&mut self, event: Event) {
        let line = self.log.push(&event);
        if let Some(writer) = self.evidence.as_mut().filter(|_| self.trouble.is_none()) {
            self.trouble = writer.append(line).err();
        }
        if !self.is_relayed {
            terminal::print(&event, self.evidence.as_ref().map(Writer::dir));
        }
    }

    fn finish(&mut self) -> Verdict {
        if self.is_relayed {
            return self.log.verdict(&self.start);
        }
        self.report_earlier();
        match self.sharing.shard {
            Some(shard) => self.finish_shard(shard),
            // A run that broke off cannot say that a failure has gone.
            None if self.log.has(Status::CouldNotRun) => {}
            None => self
                .expectations
                .stale()
                .into_iter()
                .for_each(|check| self.emit(Event::Check(check))),
        }
        let dir = self.evidence.as_ref().map(|writer| writer.dir().to_owned());
        if let Some(mut writer) = self.evidence.take() {
            let last = Event::Finished { verdict: self.log.verdict(&self.start) };
            match self
                .trouble
                .take()
                .map_or(Ok(()), Err)
                .and_then(|()| writer.append(&last.line()))
                .and_then(|()| writer.seal())
            {
                Ok(()) => terminal::print(
                    &Event::Note {
                        label: "evidence".to_owned(),
                        text: writer.dir().display().to_string(),
                    },
                    None,
                ),
                Err(error) => {
                    self.emit(Event::Check(Check::new("run/evidence", Status::CouldNotRun, error)))
                }
            }
        }
        conclude(&self.start, &mut self.log, &mut self.outputs, dir.as_deref())
    }
}

/// Writes the reports of a run whose events have all been printed, and prints its verdict.
pub(crate) fn conclude(
    start: &Start,
    log: &mut Log,
    outputs: &mut Outputs,
    evidence: Option<&Path>,
) -> Verdict {
    // Each failure takes one output off the list, so this ends.
    while let Err(error) = outputs.write(&Report { start, log, evidence }) {
        let check = Event::Check(Check::new("run/report", Status::CouldNotRun, error));
        terminal::print(&check, None);
        log.push(&check);
    }
    let verdict = log.verdict(start);
    terminal::print(&Event::Finished { verdict }, None);
    verdict
}
