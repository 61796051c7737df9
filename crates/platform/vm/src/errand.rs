//! Runs a whole command in a guest: the same command line, whose run reports to ours.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Seed, Verdict};
use brownout_process::Output;
use brownout_report::{FELLED, Outputs, RESULTS, Relayed, Run, RunOptions};
use serde::de::IgnoredAny;

use crate::{Error, Guest, GuestOptions, Heard, Machine, Needs};

const SEED: &str = "BROWNOUT_RELAYED_SEED";
/// The command is given this long to report a hang itself.
const GRACE: Duration = Duration::from_secs(40);
const EVIDENCE: &str = "/.brownout/evidence";
/// Each new boot runs the earlier cases again.
const MOST_FELLED: usize = 10;

/// What a command needs in order to run in a guest.
#[derive(Debug)]
pub struct Errand {
    /// The guest.
    pub options: GuestOptions,
    /// What must be in it.
    pub needs: Needs,
    /// The files that the command writes, which are brought back.
    pub outputs: Vec<PathBuf>,
    /// The longest that the command itself waits for something.
    pub timeout: Duration,
}

/// The seed that the host chose, if this process is its errand.
pub fn relayed_seed() -> Option<Seed> {
    std::env::var(SEED).ok().filter(|_| brownout_sys::is_guest())?.parse().ok().map(Seed)
}

/// As [`Run::execute`]. With an `errand`, `instrument` is run by the brownout in the guest.
pub fn execute<E: Display>(
    options: RunOptions,
    errand: Option<Errand>,
    instrument: impl FnOnce(&Run) -> Result<(), E>,
) -> Verdict {
    let Some(mut errand) = errand else { return Run::execute(options, instrument) };
    if brownout_sys::is_guest() {
        // The host takes up interrupted evidence only once it has heard the terms.
        let evidence =
            options.evidence.as_ref().filter(|_| options.resume.is_none()).map(|_| EVIDENCE.into());
        let inner = RunOptions {
            evidence,
            outputs: Outputs::default(),
            sink: None,
            is_relayed: true,
            ..options
        };
        return Run::execute(inner, instrument);
    }
    errand.needs.files.extend(options.expect.iter().chain(&errand.outputs).cloned());
    errand.needs.files.extend(options.resume.iter().map(|dir| dir.join(RESULTS)));
    let seed = options.seed;
    Run::execute(options, |run| {
        let guest = Guest::prepare(&errand.options, errand.needs)?;
        let (felled, heard, earlier) = Default::default();
        let outputs = &errand.outputs;
        let mut relay =
            Relay { guest: &guest, run, outputs, evidence: None, felled, heard, earlier };
        let mut boots = std::iter::repeat_with(|| relay.attend(seed, errand.timeout + GRACE));
        let ended = boots.find_map(|boot| boot.map(|is_over| is_over.then_some(())).transpose());
        let ended = ended.unwrap_or(Ok(()));
        guest.sum_up(run).and(ended)
    })
}

struct Relay<'a> {
    guest: &'a Guest,
    run: &'a Run,
    outputs: &'a [PathBuf],
    /// The guest's directory, and ours.
    evidence: Option<(PathBuf, PathBuf)>,
    /// The cases in which a boot went down.
    felled: Vec<String>,
    /// The outcomes of the checks, and the labels of the notes, that this boot has reported.
    heard: BTreeSet<String>,
    /// Those that earlier boots did.
    earlier: BTreeSet<String>,
}

impl Relay<'_> {
    /// Runs the command in one boot. False if another can take it further.
    fn attend(&mut self, seed: Option<Seed>, limit: Duration) -> Result<bool, Error> {
        self.earlier.append(&mut self.heard);
        let mut machine = self.guest.boot(None)?;
        self.tell(&machine.reports()?, "loading the modules");
        let not_text = |word| io::Error::other(format!("the argument {word:?} is not UTF-8"));
        let arguments =
            std::env::args_os().skip(1).map(|word| word.into_string().map_err(not_text));
        let mut variables = vec![(FELLED.to_owned(), self.felled.join("\n"))];
        variables.extend(seed.map(|seed| (SEED.to_owned(), seed.0.to_string())));
        machine.start(arguments.collect::<Result<_, _>>()?, variables, limit);
        machine.allow_silence();
        let (mut said, mut has_finished) = (Output::default(), false);
        let ending = loop {
            let heard = machine.hear()?;
            self.tell(&machine.take_reports(), "the command ran");
            match heard {
                Heard::Line(line) => {
                    match Relayed::parse(&line).transpose().map_err(io::Error::from)? {
                        Some(Relayed::Finished) => has_finished = true,
                        Some(relayed) => self.take(relayed, &mut machine)?,
                        None => {
                            self.run.status(&line);
                            writeln!(said, "{line}")?;
                        }
                    }
                }
                Heard::Ended(ending) => break Some(ending),
                Heard::Down => break None,
                Heard::Nothing => {}
            }
        };
        self.fetch_evidence(&mut machine)?;
        for output in self.outputs {
            // The guest's first process is not in our working directory.
            machine.fetch(&std::path::absolute(output)?, output, |below| below == Path::new(""))?;
        }
        self.tell(&machine.reports()?, "the command ran");
        // Nothing can be done without the volume.
        let is_optional = |id: &String| !id.starts_with("volume/") && !self.felled.contains(id);
        let case = machine.case().filter(is_optional).filter(|_| ending.is_none());
        self.tell(&machine.shut_down()?, "removing the modules");
        if has_finished {
            return Ok(true);
        }
        if let Some(id) = case.filter(|_| self.felled.len() < MOST_FELLED) {
            self.run.status(&format!("the kernel went down in {id}: booting again without it"));
            self.run.count("cases_felled_count", 1);
            self.felled.push(id);
            return Ok(false);
        }
        self.run.leave_out("");
        match ending {
            Some(ending) => Err(Error::Unfinished(ending, said.text())),
            None if self.run.has_failed() => {
                self.run.note("unfinished", "the guest went down, and the rest was not run");
                Ok(true)
            }
            None => Err(Error::Fell),
        }
    }

    fn tell(&self, reports: &[crate::Report], doing: &str) {
        self.guest.tell(self.run, reports, doing);
    }

    /// Our run has its own events and manifest.
    fn fetch_evidence(&self, machine: &mut Machine<'_>) -> Result<(), Error> {
        let Some((theirs, ours)) = &self.evidence else { return Ok(()) };
        let is_ours =
            |path: &Path| ["events.jsonl", "manifest.json"].map(Path::new).contains(&path);
        machine.fetch(theirs, ours, |path| !is_ours(path)).map(drop)
    }

    fn take(&mut self, relayed: Relayed, machine: &mut Machine<'_>) -> Result<(), Error> {
        let (run, evidence) = (self.run, self.evidence.clone());
        let at_home = |text: &str| match &evidence {
            Some((theirs, ours)) => {
                text.replace(&*theirs.to_string_lossy(), &ours.to_string_lossy())
            }
            None => text.to_owned(),
        };
        let outcome = |check: &Check| format!("{} {:?}", check.id, check.status);
        match relayed {
            // We watch that kernel ourselves.
            Relayed::Check(check) if check.id == "kernel/log" => {}
            Relayed::Count(name, _) if name.starts_with("kernel_") => {}
            Relayed::Check(check) if self.earlier.contains(&outcome(&check)) => {}
            Relayed::Note(label, _) if self.earlier.contains(&label) => {}
            Relayed::Check(mut check) => {
                self.heard.insert(outcome(&check));
                for (label, text) in &mut check.detail.notes {
                    *text = at_home(text);
                    if label == "run again" {
                        *text = format!("{text} {}", self.guest.options.command_line());
                    }
                }
                // The guest may not last until the end.
                if check.status == brownout_base::Status::Fail && !check.quiet {
                    self.fetch_evidence(machine)?;
                }
                run.check(check);
            }
            Relayed::Note(label, text) => {
                run.note(&label, at_home(&text));
                self.heard.insert(label);
            }
            Relayed::Count(name, value) => run.count(&name, value),
            Relayed::Figure(figure) => run.figure(figure),
            Relayed::LeaveOut(prefix) => run.leave_out(&prefix),
            Relayed::LeaveOutId(id) => run.leave_out_id(&id),
            Relayed::Terms(mut terms) => {
                terms.insert("guest".to_owned(), self.guest.options.identity()?);
                run.begin_results(&terms, |_: IgnoredAny| {})?;
            }
            Relayed::Result(result) => run.keep_result(&result),
            Relayed::Evidence(theirs) => self.evidence = Some((theirs, run.evidence_dir()?)),
            Relayed::Finished => {}
        }
        Ok(())
    }
}
