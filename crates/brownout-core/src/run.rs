//! One run of one command: where its events go, and how it ends.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use brownout_model::Seed;

use crate::event::{Check, Event, SCHEMA, Start};
use crate::evidence::Writer;
use crate::expectations::Expectations;
use crate::report::{Report, verdict_of};
use crate::reporter::{Outputs, Progress, Sink, terminal};
use crate::{Error, Relayed, Status, Verdict};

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
    /// All but the first.
    events: Vec<Event>,
    expectations: Expectations,
    outputs: Outputs,
    evidence: Option<Writer>,
    /// The first failure to store an event.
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
            events: Vec::new(),
            expectations,
            outputs,
            evidence: None,
            trouble: None,
            is_relayed,
        }));
        let prepared = run.stream().prepare(expect.as_deref(), evidence.as_deref()).and(opened);
        if let Err(cause) = prepared
            .map_err(|error| error.to_string())
            .and_then(|()| instrument(&run).map_err(|error| error.to_string()))
        {
            run.check(Check::new("run/error", Status::CouldNotRun, cause));
        }
        run.stream().relay(|| Relayed::Finished);
        run.stream().finish()
    }

    fn stream(&self) -> MutexGuard<'_, Stream> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports `check`, as expected if the user's expectations say so.
    pub fn check(&self, check: Check) {
        let mut stream = self.stream();
        stream.relay(|| Relayed::Check(check.clone()));
        let check = stream.expectations.apply(check);
        stream.emit(Event::Check(check));
    }

    /// Reports something that is neither good nor bad.
    pub fn note(&self, label: &str, text: impl Display) {
        self.stream().relay(|| Relayed::Note(label.to_owned(), text.to_string()));
        self.stream().emit(Event::Note { label: label.to_owned(), text: text.to_string() });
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

    /// Whether a check has failed, and was not expected to.
    pub fn has_failed(&self) -> bool {
        self.stream()
            .events
            .iter()
            .any(|event| matches!(event, Event::Check(check) if check.status == Status::Fail))
    }

    /// The number for the next check that can be replayed.
    pub fn next_finding(&self) -> u32 {
        let replayable =
            |event: &&Event| matches!(event, Event::Check(check) if check.finding.is_some());
        self.stream().events.iter().filter(replayable).count() as u32 + 1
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
        let mut stream = self.stream();
        if let Some(writer) = &stream.evidence {
            return Ok(writer.dir().to_owned());
        }
        let writer = Writer::create_unnamed(&stream.start.command)?;
        stream.keep(writer)
    }
}

impl Stream {
    fn relay(&self, what: impl FnOnce() -> Relayed) {
        if self.is_relayed {
            what().send();
        }
    }

    fn prepare(&mut self, expect: Option<&Path>, evidence: Option<&Path>) -> Result<(), Error> {
        let outputs = self.outputs.json.iter().chain(&self.outputs.junit);
        let absolute = |path: &Path| std::path::absolute(path).ok();
        if let Some(inside) = outputs
            .filter_map(|path| absolute(path))
            .find(|path| evidence.and_then(absolute).is_some_and(|dir| path.starts_with(dir)))
        {
            self.outputs = Outputs::default();
            return Err(Error::ReportInEvidence(inside));
        }
        // First, so that a report that an earlier run left is never taken for this one's.
        self.outputs.write(&Report::new(&self.start, &[], None))?;
        if let Some(path) = expect {
            self.expectations = Expectations::load(path)?;
        }
        if let Some(dir) = evidence {
            self.keep(Writer::create(dir)?)?;
        }
        Ok(())
    }

    fn keep(&mut self, mut writer: Writer) -> Result<PathBuf, Error> {
        [&Event::Started(self.start.clone())]
            .into_iter()
            .chain(&self.events)
            .try_for_each(|event| writer.append(event))?;
        self.relay(|| Relayed::Evidence(writer.dir().to_owned()));
        Ok(self.evidence.insert(writer).dir().to_owned())
    }

    fn emit(&mut self, event: Event) {
        if let Some(writer) = self.evidence.as_mut().filter(|_| self.trouble.is_none()) {
            self.trouble = writer.append(&event).err();
        }
        if !self.is_relayed {
            terminal::print(&event, self.evidence.as_ref().map(Writer::dir));
        }
        self.events.push(event);
    }

    fn finish(&mut self) -> Verdict {
        if self.is_relayed {
            return verdict_of(&self.start, &self.events);
        }
        // A run that broke off cannot say that a failure has gone.
        if !self.events.iter().any(
            |event| matches!(event, Event::Check(check) if check.status == Status::CouldNotRun),
        ) {
            self.expectations.stale().into_iter().for_each(|check| self.emit(Event::Check(check)));
        }
        let dir = self.evidence.as_ref().map(|writer| writer.dir().to_owned());
        if let Some(mut writer) = self.evidence.take() {
            let last = Event::Finished { verdict: verdict_of(&self.start, &self.events) };
            match self
                .trouble
                .take()
                .map_or(Ok(()), Err)
                .and_then(|()| writer.append(&last))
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
        conclude(&self.start, &mut self.events, &mut self.outputs, dir.as_deref())
    }
}

/// Writes the reports of a run whose `events` have all been printed, and prints its verdict.
pub(crate) fn conclude(
    start: &Start,
    events: &mut Vec<Event>,
    outputs: &mut Outputs,
    evidence: Option<&Path>,
) -> Verdict {
    // Each failure takes one output off the list, so this ends.
    loop {
        let verdict = verdict_of(start, events);
        events.push(Event::Finished { verdict });
        let Err(error) = outputs.write(&Report::new(start, events, evidence)) else {
            terminal::print(&Event::Finished { verdict }, None);
            return verdict;
        };
        let check = Event::Check(Check::new("run/report", Status::CouldNotRun, error));
        terminal::print(&check, None);
        events.pop();
        events.push(check);
    }
}
