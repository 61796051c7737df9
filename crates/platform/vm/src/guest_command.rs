//! Runs a whole brownout command in a guest, as a child of the host's run.
//!
//! The guest gets the same command line as the host. If a test case kills the guest's kernel, the
//! guest is booted again and skips that case.

use std::collections::HashSet;
use std::fmt::Display;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::{Event, Status, Verdict};
use brownout_block::kernel::{FATAL_CASES_VARIABLE, KERNEL_LOG_CHECK_ID};
use brownout_process::{ChildStopReason, Received};
use brownout_report::{ChildRun, PARENT_VARIABLE, RESULTS_FILE, Run, RunMessage, RunOptions};

use crate::{Error, GuestNeeds, GuestOptions, PreparedGuest, Vm};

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

/// Like [`Run::execute`]. With a `guest_command`, the host boots a guest, and the brownout inside
/// it calls `command`.
pub fn execute<E: Display>(
    options: RunOptions,
    guest_command: Option<GuestCommand>,
    command: impl FnOnce(&Run) -> Result<(), E>,
) -> Verdict {
    let Some(GuestCommand { options: guest_options, mut needs, outputs, timeout }) =
        guest_command.filter(|_| !brownout_sys::is_guest())
    else {
        return Run::execute(options, command);
    };
    needs.files.extend(outputs.iter().cloned());
    if let Some(dir) = &options.resume {
        needs.files.push(dir.join(RESULTS_FILE));
    }
    Run::execute(options, |run| {
        let guest = PreparedGuest::prepare(&guest_options, needs)?;
        let mut relay = EventRelay {
            guest: &guest,
            run,
            outputs,
            timeout: timeout + GRACE_PERIOD,
            evidence: None,
            fatal_cases: Vec::new(),
            reported_now: HashSet::new(),
            reported_earlier: HashSet::new(),
        };
        let result = relay.run_to_end();
        guest.report_summary(run).and(result)
    })
}

/// Identifies a check or a note, so that a later boot does not report it again.
#[derive(PartialEq, Eq, Hash)]
enum EventDedupKey {
    Check(String, Status),
    Note(String),
}

/// Passes what the command reports in a guest to the host's run, across all of the guest's boots.
struct EventRelay<'a> {
    guest: &'a PreparedGuest,
    run: &'a Run,
    outputs: Vec<PathBuf>,
    timeout: Duration,
    /// The host's evidence directory, once the guest has asked for its own.
    evidence: Option<PathBuf>,
    /// The ids of the cases during which the guest's kernel died.
    fatal_cases: Vec<String>,
    reported_now: HashSet<EventDedupKey>,
    reported_earlier: HashSet<EventDedupKey>,
}

impl<'a> EventRelay<'a> {
    fn run_to_end(&mut self) -> Result<(), Error> {
        while self.run_one_boot()?.is_continue() {
            self.reported_earlier.extend(self.reported_now.drain());
        }
        Ok(())
    }

    /// Boots the guest, and starts the host's command line in it.
    fn start_command(&self) -> Result<ChildRun<Vm<'a>>, Error> {
        let mut vm = self.guest.boot(None)?;
        self.guest.report_bugs(self.run, &vm.wait_for_reports()?, "loading the modules");
        let not_text = |word| io::Error::other(format!("the argument {word:?} is not UTF-8"));
        let arguments =
            std::env::args_os().skip(1).map(|word| word.into_string().map_err(not_text));
        let variables = vec![
            (FATAL_CASES_VARIABLE.to_owned(), self.fatal_cases.join("\n")),
            (PARENT_VARIABLE.to_owned(), "1".to_owned()),
        ];
        vm.spawn_brownout(arguments.collect::<Result<_, _>>()?, variables, self.timeout);
        vm.allow_silence();
        self.run.connect_child(vm)
    }

    /// Runs the command in one boot. Returns `Continue` if another boot is needed to finish.
    fn run_one_boot(&mut self) -> Result<ControlFlow<()>, Error> {
        let (guest, run) = (self.guest, self.run);
        let mut child = self.start_command()?;
        let mut has_finished = false;
        let stop = loop {
            let received = child.receive()?;
            guest.report_bugs(run, &child.transport.take_reports(), "the command ran");
            match received {
                Received::Event(event) => self.forward(event, &mut child.transport)?,
                Received::Response(RunMessage::JobConfig(mut config)) => {
                    config.insert("guest".to_owned(), guest.options.identity()?);
                    run.begin_child_results(&config)?;
                }
                Received::Response(RunMessage::Result(result)) => run.save_result(&result),
                Received::Response(RunMessage::NeedsEvidenceDir) => {
                    self.evidence = Some(run.evidence_dir()?);
                    child.send(&Ok(GUEST_EVIDENCE.into()))?;
                }
                Received::Response(RunMessage::Unmounted) => {}
                Received::Response(RunMessage::Finished) => has_finished = true,
                Received::Output(line) => run.print_status(&line),
                Received::Idle => {}
                Received::Stopped(stop) => break stop,
            }
        };
        let printed = child.output();
        let mut vm = child.transport;
        self.fetch_evidence(&mut vm)?;
        for output in &self.outputs {
            // The path must be absolute, because the guest's init has another working directory.
            vm.fetch(&std::path::absolute(output)?, output, |below| below == Path::new(""))?;
        }
        guest.report_bugs(run, &vm.wait_for_reports()?, "the command ran");
        let last_case = vm.current_case();
        guest.report_bugs(run, &vm.shut_down()?, "removing the modules");
        if has_finished {
            return Ok(ControlFlow::Break(()));
        }
        if stop == ChildStopReason::GuestDown
            && let Some(id) = last_case.filter(|id| self.can_skip(id))
        {
            run.print_status(&format!(
                "the guest kernel died during {id}: rebooting, and skipping that case"
            ));
            run.count("cases_felled_count", 1);
            self.fatal_cases.push(id);
            return Ok(ControlFlow::Continue(()));
        }
        run.mark_prefix_not_run("");
        if let ChildStopReason::Exited(exit) = stop {
            return Err(Error::Unfinished(exit, printed));
        }
        if !run.has_failed() {
            return Err(Error::KernelDied);
        }
        run.note("unfinished", "the guest kernel died, so the remaining tests did not run");
        Ok(ControlFlow::Break(()))
    }

    /// Whether the next boot can skip the case `id`. Every other case needs the `volume/` cases.
    fn can_skip(&self, id: &String) -> bool {
        !id.starts_with("volume/")
            && !self.fatal_cases.contains(id)
            && self.fatal_cases.len() < MAX_FATAL_CASES
    }

    /// Copies the guest's evidence to the host. The guest may not replace the host's own files.
    fn fetch_evidence(&self, vm: &mut Vm<'_>) -> Result<(), Error> {
        let Some(host_dir) = &self.evidence else { return Ok(()) };
        let host_files = ["events.jsonl", "manifest.json"].map(Path::new);
        vm.fetch(GUEST_EVIDENCE.as_ref(), host_dir, |path| !host_files.contains(&path)).map(drop)
    }

    /// Replaces the guest's evidence directory in `text` with the host's.
    fn use_host_paths(&self, text: &mut String) {
        if let Some(host_dir) = &self.evidence {
            *text = text.replace(GUEST_EVIDENCE, &host_dir.to_string_lossy());
        }
    }

    /// Records that this boot has reported `key`. Returns false if an earlier boot did so too.
    fn is_new(&mut self, key: EventDedupKey) -> bool {
        let is_new = !self.reported_earlier.contains(&key);
        self.reported_now.insert(key);
        is_new
    }

    fn forward(&mut self, mut event: Event, vm: &mut Vm<'_>) -> Result<(), Error> {
        match &mut event {
            // The host watches the guest's kernel through the console, and reports on it itself.
            Event::Check(check) if check.id == KERNEL_LOG_CHECK_ID => return Ok(()),
            Event::Count { name, .. } if name.starts_with("kernel_") => return Ok(()),
            Event::Check(check) => {
                if !self.is_new(EventDedupKey::Check(check.id.clone(), check.status)) {
                    return Ok(());
                }
                for (label, text) in &mut check.detail.notes {
                    self.use_host_paths(text);
                    if label == "run again" {
                        *text = format!("{text} {}", self.guest.options.command_line());
                    }
                }
                // Fetch the evidence of a failure now, in case the guest dies later.
                if check.status == Status::Fail && !check.quiet {
                    self.fetch_evidence(vm)?;
                }
            }
            Event::Note { label, text } => {
                if !self.is_new(EventDedupKey::Note(label.clone())) {
                    return Ok(());
                }
                self.use_host_paths(text);
            }
            _ => {}
        }
        self.run.report(event);
        Ok(())
    }
}
