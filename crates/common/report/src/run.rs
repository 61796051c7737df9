//! [`Run`], which receives a command's results, routes them to the reporters and decides the
//! verdict.

mod sharding;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use brownout_base::{Check, Figure, Seed, Status, Verdict};

pub(crate) use self::sharding::IDLE_CHECK_ID;
use self::sharding::ShardingState;
use crate::event::{Event, RunHeader, SCHEMA};
use crate::event_log::{EventLog, RunReport, unfinished_check};
use crate::evidence::{EvidenceWriter, load_interrupted_run};
use crate::expectations::Expectations;
use crate::reporter::{LogSink, Progress, ReportPaths, terminal};
use crate::{Error, RelayMessage, Shard};

/// The id of the could-not-run check that reports an error returned by a command.
pub(crate) const ERROR_CHECK_ID: &str = "run/error";

/// The options that every command shares.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// The subcommand.
    pub command: String,
    /// The whole command line.
    pub arguments: Vec<String>,
    /// The seed, if the command uses one.
    pub seed: Option<Seed>,
    /// The versions of brownout and of the system that it runs on, by name.
    pub identities: BTreeMap<String, String>,
    /// Whether a warning fails the run.
    pub deny_warnings: bool,
    /// The reports to write.
    pub outputs: ReportPaths,
    /// Where to keep evidence.
    pub evidence: Option<PathBuf>,
    /// The shard of the job to run, or `None` for the whole job.
    pub shard: Option<Shard>,
    /// An evidence directory to resume, if it holds an interrupted run.
    pub resume: Option<PathBuf>,
    /// A file of known failures.
    pub expect: Option<PathBuf>,
    /// A second destination for everything that is printed.
    pub sink: Option<LogSink>,
    /// Whether this run is inside a VM guest, and relays its events to a run on the host.
    pub is_relayed: bool,
}

/// The handle through which a command reports its results. Any thread may use it.
pub struct Run(Mutex<RunState>);

/// The mutable state behind a [`Run`].
struct RunState {
    header: RunHeader,
    log: EventLog,
    expectations: Expectations,
    outputs: ReportPaths,
    evidence: Option<EvidenceWriter>,
    sharding: ShardingState,
    /// The first error in storing an event or a result. Nothing more is stored after it.
    storage_error: Option<Error>,
    is_relayed: bool,
}

impl Run {
    /// Calls `body` with a new run, writes the reports, and returns the verdict. An error from
    /// `body` is reported as a could-not-run check.
    pub fn execute<E: Display>(
        options: RunOptions,
        body: impl FnOnce(&Self) -> Result<(), E>,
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
        let opened = sink.as_ref().map_or(Ok(()), LogSink::open);
        let header = RunHeader {
            schema: SCHEMA.to_owned(),
            command,
            arguments,
            seed: seed.map(|seed| seed.0),
            deny_warnings,
            identities,
        };
        if !is_relayed {
            terminal::print(&Event::Started(header.clone()), None);
        }
        let expectations = Expectations::default();
        let run = Self(Mutex::new(RunState {
            header,
            log: EventLog::default(),
            sharding: ShardingState::new(
                shard,
                shard.is_some() || evidence.is_some() || resume.is_some(),
            ),
            expectations,
            outputs,
            evidence: None,
            storage_error: None,
            is_relayed,
        }));
        let prepared = run
            .state()
            .prepare(expect.as_deref(), evidence.as_deref(), resume.as_deref())
            .and(opened);
        if let Err(cause) = prepared
            .map_err(|error| error.to_string())
            .and_then(|()| body(&run).map_err(|error| error.to_string()))
        {
            run.check(Check::new(ERROR_CHECK_ID, Status::CouldNotRun, cause));
        }
        run.state().relay(|| RelayMessage::Finished);
        run.state().finish()
    }

    fn state(&self) -> MutexGuard<'_, RunState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports `check`, after applying the user's expectations. A check that can be replayed gets
    /// the next finding number.
    pub fn check(&self, mut check: Check) {
        let state = &mut *self.state();
        check.status = check.status.effective(check.warning_kind);
        let can_replay = check.replay.is_some() || check.origin.is_some();
        check.finding = can_replay.then_some(state.log.findings + 1);
        state.relay(|| RelayMessage::Check(check.clone()));
        state.sharding.drop_repeated(&check, &state.expectations);
        let check = state.expectations.apply(check);
        state.emit(Event::Check(check));
    }

    /// Reports information that does not affect the verdict.
    pub fn note(&self, label: &str, text: impl Display) {
        self.state().relay(|| RelayMessage::Note(label.to_owned(), text.to_string()));
        self.state().emit(Event::Note { label: label.to_owned(), text: text.to_string() });
    }

    /// Adds `figure` to the HTML report.
    pub fn figure(&self, figure: Figure) {
        let mut state = self.state();
        state.relay(|| RelayMessage::Figure(figure.clone()));
        state.emit(Event::Figure(figure));
    }

    /// Prints a status line on stderr and to the log sink. The line appears in no report.
    pub fn print_status(&self, line: &str) {
        terminal::print_status(line, true);
    }

    /// Writes a line to the log sink and flushes it. Also prints the line on stderr if `is_shown`.
    pub fn log_to_sink(&self, line: &str, is_shown: bool) {
        terminal::print_status(line, is_shown);
    }

    /// In a guest, logs that test case `id` is starting, or with "" that no case is running.
    /// Returns false if the case crashed an earlier boot and must be skipped.
    pub fn begin_case(&self, id: &str) -> bool {
        let is_relayed = self.state().is_relayed;
        !is_relayed || crate::relay::begin_case(id)
    }

    /// Adds `value` to the report's count called `name`, which ends in `_count`, `_bytes` or `_ns`.
    pub fn count(&self, name: &str, value: u64) {
        self.state().relay(|| RelayMessage::Count(name.to_owned(), value));
        self.state().emit(Event::Count { name: name.to_owned(), value });
    }

    /// Records that no check whose id starts with `prefix` was run, so that expectations for those
    /// checks are not reported as stale.
    pub fn mark_prefix_not_run(&self, prefix: &str) {
        self.state().relay(|| RelayMessage::PrefixNotRun(prefix.to_owned()));
        self.state().expectations.mark_prefix_not_run(prefix);
    }

    /// Records that the check `id` was not run, so that an expectation for it is not stale.
    pub fn mark_id_not_run(&self, id: &str) {
        self.state().relay(|| RelayMessage::IdNotRun(id.to_owned()));
        self.state().expectations.mark_id_not_run(id);
    }

    /// Whether the user's expectations would excuse `check`.
    pub fn excuses(&self, check: &Check) -> bool {
        self.state().expectations.excuses(check)
    }

    /// Whether the user has given expectations.
    pub fn has_expectations(&self) -> bool {
        self.state().expectations.were_given()
    }

    /// Loads the expectations in `text`, read from `path`, unless the user passed `--expect`.
    pub(crate) fn set_default_expectations(&self, text: &str, path: &Path) -> Result<(), Error> {
        let mut state = self.state();
        if !state.expectations.were_given() {
            state.expectations = Expectations::parse(text, path)?;
        }
        Ok(())
    }

    /// Whether any check has failed without being excused by an expectation.
    pub fn has_failed(&self) -> bool {
        self.state().log.has(Status::Fail)
    }

    pub(crate) fn has_figures(&self) -> bool {
        !self.state().log.figures.is_empty()
    }

    /// Whether any check has been reported as could-not-run.
    pub fn has_could_not_run(&self) -> bool {
        self.state().log.has(Status::CouldNotRun)
    }

    /// Starts a progress bar for `total` units of work. Drop or suspend it before reporting
    /// anything.
    pub fn progress(&self, title: &str, total: Option<u64>) -> Progress {
        Progress::new(title, total)
    }

    /// Whether this run has an evidence directory yet.
    pub fn has_evidence(&self) -> bool {
        self.state().evidence.is_some()
    }

    /// Returns the evidence directory, to which the command may add files. If the user gave no
    /// `--evidence`, this creates one, because every finding must be replayable.
    pub fn evidence_dir(&self) -> Result<PathBuf, Error> {
        self.state().evidence_dir()
    }
}

impl RunState {
    fn relay(&self, message: impl FnOnce() -> RelayMessage) {
        if self.is_relayed {
            message().send();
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
            self.outputs = ReportPaths::default();
            return Err(Error::ReportInEvidence(inside));
        }
        // Overwrite the report files first, so that an older report is never mistaken for this
        // run's.
        let mut log = EventLog::default();
        log.push(&Event::Check(unfinished_check()));
        self.outputs.write(&RunReport { header: &self.header, log: &log, evidence: None })?;
        if let Some(path) = expect {
            self.expectations = Expectations::load(path)?;
        }
        let earlier_checks = match resume {
            Some(_) if self.is_relayed => Some(Vec::new()),
            Some(dir) => load_interrupted_run(dir, &self.header.command)?,
            None => None,
        };
        let is_resumed = earlier_checks.is_some();
        if let Some((dir, earlier_checks)) = resume.zip(earlier_checks) {
            self.sharding.resume(dir, earlier_checks)?;
        }
        match evidence {
            Some(dir) if self.is_relayed || !is_resumed => {
                self.attach_evidence(EvidenceWriter::create(dir)?).map(drop)
            }
            Some(dir) if self.sharding.resumed.is_none() => {
                self.attach_evidence(EvidenceWriter::reopen(dir)?).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn evidence_dir(&mut self) -> Result<PathBuf, Error> {
        match &self.evidence {
            Some(writer) => Ok(writer.dir().to_owned()),
            None => self.attach_evidence(EvidenceWriter::create_default(&self.header.command)?),
        }
    }

    /// Writes the events so far to `writer`, and keeps it for later events. Returns its directory.
    fn attach_evidence(&mut self, mut writer: EvidenceWriter) -> Result<PathBuf, Error> {
        writer.append(&Event::Started(self.header.clone()).to_json_line())?;
        writer.append_all(self.log.json_lines())?;
        self.relay(|| RelayMessage::EvidenceDir(writer.dir().to_owned()));
        Ok(self.evidence.insert(writer).dir().to_owned())
    }

    fn emit(&mut self, event: Event) {
        let line = self.log.push(&event);
        if let Some(writer) = self.evidence.as_mut().filter(|_| self.storage_error.is_none()) {
            self.storage_error = writer.append(line).err();
        }
        if !self.is_relayed {
            terminal::print(&event, self.evidence.as_ref().map(EvidenceWriter::dir));
        }
    }

    fn finish(&mut self) -> Verdict {
        if self.is_relayed {
            return self.log.verdict(&self.header);
        }
        self.report_carried_over();
        match self.sharding.shard {
            Some(shard) => self.finish_shard(shard),
            // An incomplete run cannot show that an expected failure no longer happens.
            None if self.log.has(Status::CouldNotRun) => {}
            None => self
                .expectations
                .stale_warnings()
                .into_iter()
                .for_each(|check| self.emit(Event::Check(check))),
        }
        let dir = self.evidence.as_ref().map(|writer| writer.dir().to_owned());
        if let Some(mut writer) = self.evidence.take() {
            let last = Event::Finished { verdict: self.log.verdict(&self.header) };
            match self
                .storage_error
                .take()
                .map_or(Ok(()), Err)
                .and_then(|()| writer.append(&last.to_json_line()))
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
        write_reports_and_verdict(&self.header, &mut self.log, &mut self.outputs, dir.as_deref())
    }
}

/// Writes the reports of a run whose events have all been printed, and prints its verdict.
pub(crate) fn write_reports_and_verdict(
    header: &RunHeader,
    log: &mut EventLog,
    outputs: &mut ReportPaths,
    evidence: Option<&Path>,
) -> Verdict {
    // Each failed write removes one path from `outputs`, so this loop terminates.
    while let Err(error) = outputs.write(&RunReport { header, log, evidence }) {
        let check = Event::Check(Check::new("run/report", Status::CouldNotRun, error));
        terminal::print(&check, None);
        log.push(&check);
    }
    let verdict = log.verdict(header);
    terminal::print(&Event::Finished { verdict }, None);
    verdict
}
