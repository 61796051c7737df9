//! Controls one boot of a guest: sends requests to its init, and detects when it dies or hangs.

mod hang_detector;
mod qemu;

use std::collections::VecDeque;
use std::fs::File;
use std::path::Path;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use brownout_block::kernel::{BugKind, PlantedReport};
use brownout_process::{ChildStopReason, LOG_VARIABLE, PollResult, SubprocessError, Transport};
use brownout_sys::{AtPath, interrupt};

use self::hang_detector::{HangDetector, HangKind, HangLimits};
use self::qemu::VmEvent::Response;
use self::qemu::{QemuProcess, VmEvent};
use crate::protocol::{GuestRequest, GuestResponse};
use crate::{Accel, BugDetector, Error, GuestDisk, KernelReport, PreparedGuest, transfer};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a guest may be silent while it boots, loads modules or shuts down. A busy guest gets
/// longer.
const INIT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for the first console line under KVM, which normally takes under a second.
/// Nested KVM can open successfully and then never run.
const KVM_PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A sysrq's output is complete when the console has been quiet for this long.
const CONSOLE_SETTLE_TIME: Duration = Duration::from_millis(600);
const SYSRQ_TIMEOUT: Duration = Duration::from_secs(20);

/// What a [`Vm`] is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum VmState {
    /// Only init is running.
    Ready,
    /// Init has spawned a brownout, which has not exited yet.
    RunningCommand,
    /// The kernel has died or hung, or QEMU has been killed.
    Down,
}

/// What shows that a busy guest is making progress.
#[derive(Default)]
enum ProgressSign {
    /// Only a message or a line of output.
    #[default]
    Output,
    /// Init's heartbeats too, unless the test case is the same as at the last heartbeat.
    Heartbeats { last_case: Option<String> },
}

/// A running QEMU guest, which is also the [`Transport`] to the brownout that runs inside it.
///
/// A `Vm` must stay on the thread that booted it, and dropping it kills QEMU.
pub struct Vm<'g> {
    guest: &'g PreparedGuest,
    qemu: QemuProcess,
    disk: Option<GuestDisk>,
    hang_detector: HangDetector,
    /// How long the guest may be silent before it counts as hung.
    timeout: Duration,
    progress_sign: ProgressSign,
    /// Output and exits that arrived while waiting for a different event.
    backlog: VecDeque<PollResult>,
    marks: u64,
    state: VmState,
}

impl<'g> Vm<'g> {
    /// Boots the guest with `accel`. Returns `None` if `is_kvm_probe` is set and KVM does not work.
    pub(crate) fn boot(
        guest: &'g PreparedGuest,
        accel: Accel,
        disk: Option<&GuestDisk>,
        is_kvm_probe: bool,
    ) -> Result<Option<Self>, Error> {
        let started = Instant::now();
        let mut this = Self {
            guest,
            qemu: QemuProcess::spawn(guest, accel, disk)?,
            disk: disk.cloned(),
            hang_detector: HangDetector::default(),
            timeout: INIT_TIMEOUT,
            progress_sign: ProgressSign::Output,
            backlog: VecDeque::new(),
            marks: 0,
            state: VmState::Ready,
        };
        let detectors = loop {
            let event = this.poll_event();
            let is_console_empty = this.qemu.console().log.is_empty();
            let has_failed = this.is_down() || matches!(event, Err(Error::Qemu(..)));
            let is_overdue = started.elapsed() > KVM_PROBE_TIMEOUT;
            if is_kvm_probe && is_console_empty && (has_failed || is_overdue) {
                return Ok(None);
            }
            match event? {
                Some(Response(GuestResponse::Ready(detectors))) => break detectors,
                _ if this.is_down() => {
                    let has_hung =
                        this.take_reports().iter().any(|report| report.kind == BugKind::Hang);
                    let how =
                        if has_hung { "it hung" } else { "it stopped before brownout could start" };
                    return Err(Error::Unbootable(how, this.qemu.console().tail()));
                }
                _ => {}
            }
        };
        this.verify_console()?;
        guest.note_detectors(&detectors)?;
        this.qemu.console().begin_test(detectors.running.contains(&BugDetector::Lockdep));

        for path in &guest.initramfs.sparse {
            let file = File::open(path).at(path)?;
            transfer::send_file(&file, path.strip_prefix("/").unwrap_or(path), |chunk| {
                this.qemu.send(GuestRequest::PutChunk(chunk));
                Ok::<(), Error>(())
            })?;
        }
        let script = guest.options.before_load.clone();
        this.qemu.send(GuestRequest::LoadModules(script, guest.drivers.clone()));
        this.wait_for(|event| matches!(event, Response(GuestResponse::Done)).then_some(()))?;
        guest.note_boot(started.elapsed());
        Ok(Some(this))
    }

    /// Verifies that fake bug reports written to the kernel's log are recognised on the console.
    /// The first boot of a run plants one for each pattern, and later boots plant only one.
    fn verify_console(&mut self) -> Result<(), Error> {
        let mut planted = PlantedReport::all();
        if self.guest.has_booted() {
            planted.truncate(1);
        }
        // Discard the reports from booting, which are not part of the test.
        self.take_reports();
        for line in planted.iter().flat_map(PlantedReport::lines) {
            self.qemu.send(GuestRequest::Log(line));
        }
        let seen = self.wait_for_reports()?;
        let is_verified = !self.is_down() && planted.iter().all(|report| report.is_among(&seen));
        if is_verified { Ok(()) } else { Err(Error::ConsoleUnverified) }
    }

    /// Waits briefly for the next event, and checks for death or a hang meanwhile.
    fn poll_event(&mut self) -> Result<Option<VmEvent>, Error> {
        if interrupt::is_requested() {
            return Err(SubprocessError::Interrupted.into());
        }
        if self.is_down() {
            return Ok(None);
        }
        match self.qemu.events.recv_timeout(POLL_INTERVAL) {
            Ok(VmEvent::Closed) | Err(RecvTimeoutError::Disconnected) => {
                self.state = VmState::Down;
                self.qemu.require_clean_exit()?;
                self.qemu.kill();
                let mut console = self.qemu.console();
                console.classifier.end_report();
                if !console.classifier.has_panicked {
                    let trace = console.tail().lines().map(str::to_owned).collect();
                    let headline = "the guest turned off or restarted, with no panic message";
                    let report = KernelReport::new(BugKind::Reset, headline, trace, "unknown");
                    console.classifier.add(report);
                }
            }
            Ok(Response(GuestResponse::Failed(message))) => {
                // Wait, because the kernel's explanation may not have reached the console yet.
                std::thread::sleep(CONSOLE_SETTLE_TIME);
                return Err(Error::InGuest(message, self.qemu.console().tail()));
            }
            Ok(Response(GuestResponse::Heartbeat)) => self.on_heartbeat()?,
            Ok(event) => {
                self.hang_detector = HangDetector::default();
                return Ok(Some(event));
            }
            Err(RecvTimeoutError::Timeout) => self.check_for_hang()?,
        }
        Ok(None)
    }

    fn on_heartbeat(&mut self) -> Result<(), Error> {
        let case = self.current_case();
        let ProgressSign::Heartbeats { last_case } = &mut self.progress_sign else {
            return self.check_for_hang();
        };
        // A command may be busy for any length of time, but not within a single test case.
        if case.is_none() || case != *last_case {
            self.hang_detector.note_progress();
        }
        *last_case = case;
        Ok(())
    }

    /// If the guest has hung, collects stack traces with sysrq, kills it, and records a report.
    fn check_for_hang(&mut self) -> Result<(), Error> {
        let requests = self.disk.as_ref().map_or(0, GuestDisk::requests);
        let limits = HangLimits::new(self.timeout, self.guest.kernel.has_kasan);
        let Some(kind) = self.hang_detector.poll(self.qemu.id(), requests, limits) else {
            return Ok(());
        };
        let HangLimits { idle, busy } = limits;
        let (symptom, location) = match kind {
            HangKind::HostOverloaded => return Err(Error::HostOverloaded),
            HangKind::Idle => (format!("used neither its CPU nor its disk for {idle:?}"), "idle"),
            HangKind::Busy => (format!("was busy for {busy:?} and made no progress"), "busy"),
        };
        let headline = format!("the guest hung: it {symptom}");
        let blocked_tasks = self.run_sysrq(b'w', "Show Blocked State");
        let mut report = KernelReport::new(BugKind::Hang, &headline, blocked_tasks, location);
        // A busy loop is sampled at a different function each time, so this trace sets no location.
        if kind == HangKind::Busy {
            report.trace.extend(self.run_sysrq(b'l', "Show backtrace of all active CPUs"));
        }
        self.kill();
        self.qemu.console().classifier.add(report);
        Ok(())
    }

    /// Sends the sysrq `key`, and returns the console lines that follow `heading`.
    fn run_sysrq(&self, key: u8, heading: &str) -> Vec<String> {
        self.qemu.sysrq(key);
        let (started, mut answer) = (Instant::now(), None);
        loop {
            std::thread::sleep(CONSOLE_SETTLE_TIME);
            let now = self.qemu.console().lines_after(heading);
            if answer.as_ref() == Some(&now) || started.elapsed() > SYSRQ_TIMEOUT {
                return now;
            }
            answer = Some(now);
        }
    }

    /// Waits for the first event that `pick` accepts. Returns `None` if the VM goes down first.
    fn wait_for<T>(
        &mut self,
        mut pick: impl FnMut(VmEvent) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.hang_detector = HangDetector::default();
        let progress_sign = std::mem::take(&mut self.progress_sign);
        let mut picked = None;
        while picked.is_none() && !self.is_down() {
            picked = self.poll_and_queue_output()?.and_then(&mut pick);
        }
        self.progress_sign = progress_sign;
        Ok(picked)
    }

    /// Like [`Self::poll_event`], but puts the command's output and exit in the backlog.
    fn poll_and_queue_output(&mut self) -> Result<Option<VmEvent>, Error> {
        match self.poll_event()? {
            Some(Response(GuestResponse::Line(line))) => {
                self.backlog.push_back(PollResult::Line(line))
            }
            Some(Response(GuestResponse::Exited(exit))) => {
                self.state = VmState::Ready;
                self.backlog.push_back(PollResult::Stopped(ChildStopReason::Exited(exit)));
            }
            event => return Ok(event),
        }
        Ok(None)
    }

    /// Starts to count silence afresh, with `timeout` as the limit.
    fn restart_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        self.progress_sign = ProgressSign::Output;
        self.hang_detector = HangDetector::default();
    }

    /// Spawns brownout in the guest with `arguments`. It counts as hung if it is idle and silent
    /// for `timeout`.
    pub fn spawn_brownout(
        &mut self,
        arguments: Vec<String>,
        mut variables: Vec<(String, String)>,
        timeout: Duration,
    ) {
        if let Ok(level) = std::env::var(LOG_VARIABLE) {
            variables.push((LOG_VARIABLE.to_owned(), level));
        }
        tracing::debug!(?arguments, "starting brownout in the guest");
        self.restart_timeout(timeout);
        if !self.is_down() {
            self.state = VmState::RunningCommand;
        }
        self.qemu.send(GuestRequest::Spawn(arguments, variables));
    }

    /// Lets the guest's brownout work silently for any length of time. It counts as hung only if it
    /// is idle, is stuck in one test case, or init's heartbeats stop.
    pub(crate) fn allow_silence(&mut self) {
        self.progress_sign = ProgressSign::Heartbeats { last_case: None };
    }

    /// Makes init execute brownout with `arguments`. That command must end by calling
    /// [`resume_init`](crate::resume_init).
    pub fn replace_init(&mut self, arguments: Vec<String>, timeout: Duration) {
        self.restart_timeout(timeout);
        self.qemu.send(GuestRequest::Exec(arguments));
    }

    /// Removes and returns the kernel bug reports that have been read completely so far.
    pub fn take_reports(&mut self) -> Vec<KernelReport> {
        self.qemu.console().classifier.take_reports()
    }

    /// Like [`Self::take_reports`], but first waits until everything that the kernel has logged has
    /// reached the host.
    pub fn wait_for_reports(&mut self) -> Result<Vec<KernelReport>, Error> {
        self.marks += 1;
        let mark = self.marks;
        self.qemu.send(GuestRequest::Mark(mark));
        self.wait_for(|event| matches!(event, VmEvent::Mark(seen) if seen == mark).then_some(()))?;
        Ok(self.take_reports())
    }

    /// The kernel's last few lines between the last two calls of [`Self::wait_for_reports`].
    pub fn lines_between_marks(&self) -> Vec<String> {
        self.qemu.console().lines_between_marks()
    }

    /// The id of the test case that is running, or that was running when the VM went down.
    pub(crate) fn current_case(&self) -> Option<String> {
        self.qemu.console().classifier.case.clone()
    }

    /// Copies the changed files at or under the guest's path `from` to the host's path `to`, if
    /// `wants` accepts their relative paths. Returns false if the VM went down first.
    pub fn fetch(
        &mut self,
        from: &Path,
        to: &Path,
        wants: impl Fn(&Path) -> bool,
    ) -> Result<bool, Error> {
        self.qemu.send(GuestRequest::Fetch(from.to_owned()));
        let fetched = self.wait_for(|event| match event {
            Response(GuestResponse::Chunk(chunk)) if wants(&chunk.path) => {
                chunk.write_under(to).err().map(Err)
            }
            Response(GuestResponse::Done) => Some(Ok(())),
            _ => None,
        })?;
        Ok(fetched.transpose().at(to)?.is_some())
    }

    /// Whether the kernel has died or hung, or the VM has been killed.
    pub fn is_down(&self) -> bool {
        self.state == VmState::Down
    }

    /// Text in the headline of the kernel's report of a panic that sysrq-c caused.
    pub const SYSRQ_PANIC: &'static str = "sysrq triggered crash";

    /// Makes the guest's kernel panic immediately, with sysrq-c.
    pub fn panic(&self) {
        self.qemu.sysrq(b'c');
    }

    /// Kills QEMU immediately. The disk keeps every write that it has received.
    pub fn kill(&mut self) {
        self.state = VmState::Down;
        self.qemu.kill();
        self.qemu.console().classifier.end_report();
    }

    /// Stops the guest's brownout, unloads the modules under test, and scans for leaks. Returns the
    /// remaining bug reports.
    pub fn shut_down(mut self) -> Result<Vec<KernelReport>, Error> {
        self.restart_timeout(self.timeout.min(INIT_TIMEOUT));
        self.qemu.send(GuestRequest::Stdin(None));
        while self.state == VmState::RunningCommand {
            self.poll_and_queue_output()?;
        }
        self.timeout = INIT_TIMEOUT;
        self.qemu.send(GuestRequest::UnloadModules(self.guest.removable.clone()));
        let unloaded = self.wait_for(|event| match event {
            Response(GuestResponse::Unloaded(result)) => Some(result),
            _ => None,
        })?;
        let unloaded = unloaded.unwrap_or_default();
        let mut reports = self.wait_for_reports()?;
        for (name, cause) in unloaded.stuck {
            let headline = format!("the module {name} cannot be removed: {cause}");
            reports.push(KernelReport::new(BugKind::Rmmod, &headline, Vec::new(), &name));
        }
        let mut console = self.qemu.console();
        for line in unloaded.leaks.lines() {
            console.push_line(line);
        }
        console.classifier.end_report();
        reports.extend(console.classifier.take_reports());
        drop(console);
        Ok(reports)
    }
}

impl Transport for Vm<'_> {
    type Error = Error;

    fn send_line(&mut self, line: &str) {
        self.hang_detector = HangDetector::default();
        self.qemu.send(GuestRequest::Stdin(Some(line.to_owned())));
    }

    fn poll_line(&mut self) -> Result<PollResult, Error> {
        if self.backlog.is_empty() {
            self.poll_and_queue_output()?;
        }
        Ok(match self.backlog.pop_front() {
            Some(polled) => polled,
            None if self.is_down() => PollResult::Stopped(ChildStopReason::GuestDown),
            None => PollResult::Idle,
        })
    }
}

impl Drop for Vm<'_> {
    fn drop(&mut self) {
        self.kill();
        self.guest.save_console(&mut self.qemu.console());
    }
}
