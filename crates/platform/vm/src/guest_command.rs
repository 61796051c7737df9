//! Runs a whole brownout command in a guest, and relays its events to the host's run.
//!
//! The guest gets the same command line as the host. If a test case kills the guest's kernel, the
//! guest is booted again and skips that case.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Check, Seed, Verdict};
use brownout_process::CapturedOutput;
use brownout_report::{
    CRASHED_CASES_VAR, RESULTS_FILE, RelayMessage, ReportPaths, Run, RunOptions,
};
use serde::de::IgnoredAny;

use crate::{Error, GuestNeeds, GuestOptions, PollResult, PreparedGuest, Vm};

const SEED_VARIABLE: &str = "BROWNOUT_RELAYED_SEED";
/// Extra time beyond the command's own timeout, so that the command can report a hang first.
const GRACE_PERIOD: Duration = Duration::from_secs(40);
const GUEST_EVIDENCE: &str = "/.brownout/evidence";
/// The maximum number of reboots after a case kills the kernel. Each one repeats the earlier cases.
const MAX_FATAL_CASES: usize = 10;

/// A request to run the current brownout command inside a guest.
#[derive(Debug)]
pub struct GuestCommand {
    /// The guest to boot.
    pub options: GuestOptions,
    /// The programs, files and modules that the command needs in the guest.
    pub needs: GuestNeeds,
    /// The files that the command writes, which are copied back to the host.
    pub outputs: Vec<PathBuf>,
    /// The longest timeout that the command itself uses.
    pub timeout: Duration,
}

/// The seed that the host chose, if this process is running a [`GuestCommand`] inside a guest.
pub fn relayed_seed() -> Option<Seed> {
    std::env::var(SEED_VARIABLE).ok().filter(|_| brownout_sys::is_guest())?.parse().ok().map(Seed)
}

/// Like [`Run::execute`]. With a `guest_command`, the host boots a guest, and the brownout inside
/// it calls `command`.
pub fn execute<E: Display>(
    options: RunOptions,
    guest_command: Option<GuestCommand>,
    command: impl FnOnce(&Run) -> Result<(), E>,
) -> Verdict {
    let Some(mut guest_command) = guest_command else { return Run::execute(options, command) };
    if brownout_sys::is_guest() {
        // When resuming, the host opens the evidence only after the guest has sent the run's
        // settings.
        let evidence = options
            .evidence
            .as_ref()
            .filter(|_| options.resume.is_none())
            .map(|_| GUEST_EVIDENCE.into());
        let inner = RunOptions {
            evidence,
            outputs: ReportPaths::default(),
            sink: None,
            is_relayed: true,
            ..options
        };
        return Run::execute(inner, command);
    }
    guest_command.needs.files.extend(options.expect.iter().chain(&guest_command.outputs).cloned());
    guest_command.needs.files.extend(options.resume.iter().map(|dir| dir.join(RESULTS_FILE)));
    let seed = options.seed;
    Run::execute(options, |run| {
        let guest = PreparedGuest::prepare(&guest_command.options, guest_command.needs)?;
        let (fatal_cases, reported_now, reported_earlier) = Default::default();
        let outputs = &guest_command.outputs;
        let mut relay = EventRelay {
            guest: &guest,
            run,
            outputs,
            evidence: None,
            fatal_cases,
            reported_now,
            reported_earlier,
        };
        let mut boots = std::iter::repeat_with(|| {
            relay.run_one_boot(seed, guest_command.timeout + GRACE_PERIOD)
        });
        let result = boots.find_map(|boot| boot.map(|is_over| is_over.then_some(())).transpose());
        let result = result.unwrap_or(Ok(()));
        guest.report_summary(run).and(result)
    })
}

struct EventRelay<'a> {
    guest: &'a PreparedGuest,
    run: &'a Run,
    outputs: &'a [PathBuf],
    /// The evidence directories in the guest and on the host.
    evidence: Option<(PathBuf, PathBuf)>,
    /// The ids of the cases during which the guest's kernel died.
    fatal_cases: Vec<String>,
    /// The checks (id and status) and note labels that this boot has reported.
    reported_now: BTreeSet<String>,
    /// The checks and note labels that earlier boots reported, which are not repeated.
    reported_earlier: BTreeSet<String>,
}

impl EventRelay<'_> {
    /// Boots the guest, and runs the command in it. Returns false if another boot is needed to
    /// finish.
    fn run_one_boot(&mut self, seed: Option<Seed>, timeout: Duration) -> Result<bool, Error> {
        self.reported_earlier.append(&mut self.reported_now);
        let mut vm = self.guest.boot(None)?;
        self.report_bugs(&vm.wait_for_reports()?, "loading the modules");
        let not_text = |word| io::Error::other(format!("the argument {word:?} is not UTF-8"));
        let arguments =
            std::env::args_os().skip(1).map(|word| word.into_string().map_err(not_text));
        let mut variables = vec![(CRASHED_CASES_VAR.to_owned(), self.fatal_cases.join("\n"))];
        variables.extend(seed.map(|seed| (SEED_VARIABLE.to_owned(), seed.0.to_string())));
        vm.spawn_brownout(arguments.collect::<Result<_, _>>()?, variables, timeout);
        vm.allow_silence();
        let (mut printed, mut has_finished) = (CapturedOutput::default(), false);
        let exit = loop {
            let polled = vm.receive()?;
            self.report_bugs(&vm.take_reports(), "the command ran");
            match polled {
                PollResult::Line(line) => {
                    match RelayMessage::parse(&line).transpose().map_err(io::Error::from)? {
                        Some(RelayMessage::Finished) => has_finished = true,
                        Some(relayed) => self.forward(relayed, &mut vm)?,
                        None => {
                            self.run.print_status(&line);
                            writeln!(printed, "{line}")?;
                        }
                    }
                }
                PollResult::Exited(exit) => break Some(exit),
                PollResult::Down => break None,
                PollResult::Pending => {}
            }
        };
        self.fetch_evidence(&mut vm)?;
        for output in self.outputs {
            // The path must be absolute, because the guest's init has a different working
            // directory.
            vm.fetch(&std::path::absolute(output)?, output, |below| below == Path::new(""))?;
        }
        self.report_bugs(&vm.wait_for_reports()?, "the command ran");
        // The cases that set up the volume cannot be skipped, because all other cases need it.
        let is_skippable =
            |id: &String| !id.starts_with("volume/") && !self.fatal_cases.contains(id);
        let case = vm.current_case().filter(is_skippable).filter(|_| exit.is_none());
        self.report_bugs(&vm.shut_down()?, "removing the modules");
        if has_finished {
            return Ok(true);
        }
        if let Some(id) = case.filter(|_| self.fatal_cases.len() < MAX_FATAL_CASES) {
            self.run.print_status(&format!(
                "the guest kernel died during {id}: rebooting, and skipping that case"
            ));
            self.run.count("cases_felled_count", 1);
            self.fatal_cases.push(id);
            return Ok(false);
        }
        self.run.mark_prefix_not_run("");
        match exit {
            Some(exit) => Err(Error::Unfinished(exit, printed.text())),
            None if self.run.has_failed() => {
                self.run.note(
                    "unfinished",
                    "the guest kernel died, so the remaining tests did not run",
                );
                Ok(true)
            }
            None => Err(Error::KernelDied),
        }
    }

    fn report_bugs(&self, reports: &[crate::KernelReport], activity: &str) {
        self.guest.report_bugs(self.run, reports, activity);
    }

    /// Copies the guest's evidence to the host, except the events and manifest, which the host
    /// writes.
    fn fetch_evidence(&self, vm: &mut Vm<'_>) -> Result<(), Error> {
        let Some((guest_dir, host_dir)) = &self.evidence else { return Ok(()) };
        let is_written_by_host =
            |path: &Path| ["events.jsonl", "manifest.json"].map(Path::new).contains(&path);
        vm.fetch(guest_dir, host_dir, |path| !is_written_by_host(path)).map(drop)
    }

    fn forward(&mut self, relayed: RelayMessage, vm: &mut Vm<'_>) -> Result<(), Error> {
        let (run, evidence) = (self.run, self.evidence.clone());
        let to_host_paths = |text: &str| match &evidence {
            Some((guest_dir, host_dir)) => {
                text.replace(&*guest_dir.to_string_lossy(), &host_dir.to_string_lossy())
            }
            None => text.to_owned(),
        };
        let check_key = |check: &Check| format!("{} {:?}", check.id, check.status);
        match relayed {
            // The host watches the guest's kernel through the console, and reports on it itself.
            RelayMessage::Check(check) if check.id == "kernel/log" => {}
            RelayMessage::Count(name, _) if name.starts_with("kernel_") => {}
            RelayMessage::Check(check) if self.reported_earlier.contains(&check_key(&check)) => {}
            RelayMessage::Note(label, _) if self.reported_earlier.contains(&label) => {}
            RelayMessage::Check(mut check) => {
                self.reported_now.insert(check_key(&check));
                for (label, text) in &mut check.detail.notes {
                    *text = to_host_paths(text);
                    if label == "run again" {
                        *text = format!("{text} {}", self.guest.options.command_line());
                    }
                }
                // Fetch the evidence of a failure now, in case the guest dies later.
                if check.status == brownout_base::Status::Fail && !check.quiet {
                    self.fetch_evidence(vm)?;
                }
                run.check(check);
            }
            RelayMessage::Note(label, text) => {
                run.note(&label, to_host_paths(&text));
                self.reported_now.insert(label);
            }
            RelayMessage::Count(name, value) => run.count(&name, value),
            RelayMessage::Figure(figure) => run.figure(figure),
            RelayMessage::PrefixNotRun(prefix) => run.mark_prefix_not_run(&prefix),
            RelayMessage::IdNotRun(id) => run.mark_id_not_run(&id),
            RelayMessage::JobConfig(mut settings) => {
                settings.insert("guest".to_owned(), self.guest.options.identity()?);
                run.begin_results(&settings, |_: IgnoredAny| {})?;
            }
            RelayMessage::Result(result) => run.save_result(&result),
            RelayMessage::EvidenceDir(guest_dir) => {
                self.evidence = Some((guest_dir, run.evidence_dir()?))
            }
            RelayMessage::Finished => {}
        }
        Ok(())
    }
}
