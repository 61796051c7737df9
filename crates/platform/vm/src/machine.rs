//! One boot of a guest.

mod qemu;
mod vitals;

use std::collections::VecDeque;
use std::fs::File;
use std::path::Path;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use brownout_block::kernel::PlantedReport;
use brownout_sys::{Ending, interrupt};

use self::qemu::{Event, Qemu};
use self::vitals::{Limits, Stall, Vitals};
use crate::protocol::{Order, Told};
use crate::{Accel, Detector, Drive, Error, Guest, Report, parcel};

const TICK: Duration = Duration::from_millis(20);
/// The limit on silence while a guest boots, loads its modules and ends. One that is working has longer.
const OWN_LIMIT: Duration = Duration::from_secs(60);
/// With KVM a kernel's first line takes a fraction of a second. Nested KVM can open and then never run.
const KVM_PROOF: Duration = Duration::from_secs(5);
/// A sysrq has been answered when the console has been quiet for this long.
const QUIET: Duration = Duration::from_millis(600);
const MOST_ANSWER: Duration = Duration::from_secs(20);

/// What a machine's brownout has done.
#[derive(Debug)]
pub enum Heard {
    /// It printed this.
    Line(String),
    /// It ended.
    Ended(Ending),
    /// Nothing yet.
    Nothing,
    /// The kernel has died or hung, and the machine is off. Its reports say why.
    Down,
}

/// It must stay in the thread that booted it. Dropping it is pulling its plug.
pub struct Machine<'g> {
    guest: &'g Guest,
    qemu: Qemu,
    drive: Option<Drive>,
    vitals: Vitals,
    /// How long its brownout may be silent.
    limit: Duration,
    /// Whether it may be silent for longer while it works, and the first process is heard every second.
    counts_beats: bool,
    /// The case that was running at the last of those.
    last_case: Option<String>,
    /// Whether what its kernel reports counts yet.
    is_watched: bool,
    /// What came while we waited for something else.
    backlog: VecDeque<Heard>,
    marks: u64,
    is_running: bool,
    is_down: bool,
}

impl<'g> Machine<'g> {
    /// Boots with `accel`. None if that is KVM on trial, and it does not work.
    pub(crate) fn boot(
        guest: &'g Guest,
        accel: Accel,
        drive: Option<&Drive>,
        is_trial: bool,
    ) -> Result<Option<Self>, Error> {
        let started = Instant::now();
        let mut this = Self {
            guest,
            qemu: Qemu::start(guest, accel, drive)?,
            drive: drive.cloned(),
            vitals: Vitals::new(),
            limit: OWN_LIMIT,
            counts_beats: false,
            last_case: None,
            is_watched: false,
            backlog: VecDeque::new(),
            marks: 0,
            is_running: false,
            is_down: false,
        };
        let detectors = loop {
            let event = this.next();
            let is_mute = this.qemu.console().log.is_empty();
            let has_failed = this.is_down || matches!(event, Err(Error::Qemu(..)));
            if is_trial && is_mute && (has_failed || started.elapsed() > KVM_PROOF) {
                return Ok(None);
            }
            match event? {
                Some(Event::Told(Told::Ready(detectors))) => break detectors,
                _ if this.is_down => {
                    let has_hung = this.take_reports().iter().any(|report| report.kind == "hang");
                    let how =
                        if has_hung { "it hung" } else { "it stopped before brownout could start" };
                    return Err(Error::Unbootable(how, this.qemu.console().last_words()));
                }
                _ => {}
            }
        };
        this.verify_console()?;
        guest.note_detectors(&detectors)?;
        this.qemu.console().begin_test(detectors.running.contains(&Detector::Lockdep));
        this.is_watched = true;
        for path in &guest.initramfs.sparse {
            let (file, below) =
                (File::open(path).map_err(Error::file(path))?, path.strip_prefix("/"));
            parcel::pack(&file, below.unwrap_or(path), |part| {
                this.qemu.order(Order::Put(part));
                Ok::<(), Error>(())
            })?;
        }
        this.qemu.order(Order::Load(guest.options.before_load.clone(), guest.drivers.clone()));
        this.until(|event| matches!(event, Event::Told(Told::Done)).then_some(()))?;
        guest.note_boot(started.elapsed());
        Ok(Some(this))
    }

    /// Writes reports to the kernel's log, and requires them to be recognised on the console. The
    /// first boot of a run plants one for each pattern, and later boots only one.
    fn verify_console(&mut self) -> Result<(), Error> {
        let mut planted = PlantedReport::all();
        if self.guest.has_booted() {
            planted.truncate(1);
        }
        // What the kernel reported while it booted is no part of the test.
        self.take_reports();
        for line in planted.iter().flat_map(PlantedReport::lines) {
            self.qemu.order(Order::Log(line));
        }
        let seen = self.reports()?;
        let is_verified = !self.is_down && planted.iter().all(|report| report.is_among(&seen));
        if is_verified { Ok(()) } else { Err(Error::Deaf) }
    }

    /// The next event, if one comes soon.
    fn next(&mut self) -> Result<Option<Event>, Error> {
        if interrupt::requested() {
            return Err(Error::Interrupted);
        }
        if self.is_down {
            return Ok(None);
        }
        match self.qemu.events.recv_timeout(TICK) {
            Ok(Event::Closed) | Err(RecvTimeoutError::Disconnected) => {
                self.is_down = true;
                self.qemu.require_clean_exit()?;
                self.qemu.kill();
                let mut console = self.qemu.console();
                console.classifier.close();
                if !console.classifier.has_panicked {
                    let trace = console.last_words().lines().map(str::to_owned).collect();
                    let headline =
                        "the guest turned off or restarted, and did not say why".to_owned();
                    console.classifier.add(Report::new("reset", headline, trace, "unknown"));
                }
            }
            Ok(Event::Told(Told::Trouble(trouble))) => {
                // The kernel's reason may still be on its way.
                std::thread::sleep(QUIET);
                return Err(Error::Inside(trouble, self.qemu.console().last_words()));
            }
            Ok(Event::Told(Told::Beat)) if self.counts_beats => {
                // A command may work for any time, but not at one case.
                let case = self.case();
                if case.is_none() || case != self.last_case {
                    self.vitals.excuse_work();
                }
                self.last_case = case;
            }
            Ok(Event::Told(Told::Beat)) => self.examine()?,
            Ok(event) => {
                self.vitals = Vitals::new();
                return Ok(Some(event));
            }
            Err(RecvTimeoutError::Timeout) => self.examine()?,
        }
        Ok(None)
    }

    /// If it has hung, asks its kernel where, and turns it off.
    fn examine(&mut self) -> Result<(), Error> {
        let requests = self.drive.as_ref().map_or(0, Drive::requests);
        let limits = Limits::new(self.limit, self.guest.kernel.has_kasan);
        let (headline, fallback) = match self.vitals.judge(self.qemu.id(), requests, limits) {
            None => return Ok(()),
            Some(Stall::Starved) => return Err(Error::Starved),
            Some(Stall::Idle) => (
                format!("the guest used neither its processor nor its disk for {:?}", self.limit),
                "idle",
            ),
            Some(Stall::Busy) => {
                (format!("the guest was busy for {:?}, and finished nothing", limits.busy), "busy")
            }
        };
        let mut report =
            Report::new("hang", headline, self.ask_kernel(b'w', "Show Blocked State"), fallback);
        // A loop is somewhere else each time that it is looked at, so this names no place.
        if fallback == "busy" {
            report.trace.extend(self.ask_kernel(b'l', "Show backtrace of all active CPUs"));
        }
        self.pull_plug();
        self.qemu.console().classifier.add(report);
        Ok(())
    }

    /// What the kernel prints for a sysrq, after its `heading`.
    fn ask_kernel(&self, key: u8, heading: &str) -> Vec<String> {
        self.qemu.sysrq(key);
        let (started, mut answer) = (Instant::now(), None);
        loop {
            std::thread::sleep(QUIET);
            let now = self.qemu.console().after(heading);
            if answer.as_ref() == Some(&now) || started.elapsed() > MOST_ANSWER {
                return now;
            }
            answer = Some(now);
        }
    }

    /// Waits for the event that `pick` wants. None if the machine goes down first.
    fn until<T>(&mut self, mut pick: impl FnMut(Event) -> Option<T>) -> Result<Option<T>, Error> {
        self.vitals = Vitals::new();
        let counted = std::mem::take(&mut self.counts_beats);
        let mut picked = None;
        while picked.is_none() && !self.is_down {
            match self.next()? {
                Some(Event::Told(Told::Line(line))) => self.backlog.push_back(Heard::Line(line)),
                Some(Event::Told(Told::Ended(ending))) => {
                    self.is_running = false;
                    self.backlog.push_back(Heard::Ended(ending));
                }
                event => picked = event.and_then(&mut pick),
            }
        }
        self.counts_beats = counted;
        Ok(picked)
    }

    /// Runs brownout with `arguments`. It has hung if it prints nothing for `limit`.
    pub fn start(
        &mut self,
        arguments: Vec<String>,
        variables: Vec<(String, String)>,
        limit: Duration,
    ) {
        (self.limit, self.counts_beats) = (limit, false);
        (self.vitals, self.is_running) = (Vitals::new(), true);
        self.qemu.order(Order::Start(arguments, variables));
    }

    /// Lets its brownout work in silence for as long as it likes. It has hung only if it is idle, or the kernel has.
    pub(crate) fn allow_silence(&mut self) {
        self.counts_beats = true;
    }

    /// Has the first process become brownout with `arguments`, which must [`resume_init`](crate::resume_init) in the end.
    pub fn replace_init(&mut self, arguments: Vec<String>, limit: Duration) {
        (self.limit, self.counts_beats, self.vitals) = (limit, false, Vitals::new());
        self.qemu.order(Order::Become(arguments));
    }

    /// Sends its brownout a line.
    pub fn say(&mut self, line: &str) {
        self.vitals = Vitals::new();
        self.qemu.order(Order::Say(Some(line.to_owned())));
    }

    /// What its brownout does next, if that is soon.
    pub fn hear(&mut self) -> Result<Heard, Error> {
        if let Some(heard) = self.backlog.pop_front() {
            return Ok(heard);
        }
        Ok(match self.next()? {
            Some(Event::Told(Told::Line(line))) => Heard::Line(line),
            Some(Event::Told(Told::Ended(ending))) => {
                self.is_running = false;
                Heard::Ended(ending)
            }
            _ if self.is_down => Heard::Down,
            _ => Heard::Nothing,
        })
    }

    /// The reports that have been read to their ends, and not yet returned.
    pub fn take_reports(&mut self) -> Vec<Report> {
        self.qemu.console().classifier.reports()
    }

    /// As that, once all that the kernel has printed so far has been read.
    pub fn reports(&mut self) -> Result<Vec<Report>, Error> {
        self.marks += 1;
        let mark = self.marks;
        self.qemu.order(Order::Mark(mark));
        self.until(|event| matches!(event, Event::Mark(shown) if shown == mark).then_some(()))?;
        Ok(self.take_reports())
    }

    /// The last lines that the kernel printed between the last two calls of that.
    pub fn last_spell(&self) -> Vec<String> {
        self.qemu.console().last_spell()
    }

    /// The case that its brownout began last, if one is running or was when it went down.
    pub(crate) fn case(&self) -> Option<String> {
        self.qemu.console().classifier.case.clone()
    }

    /// Copies what has been written at or under `from` to `to`. Says whether the machine lasted.
    pub fn fetch(
        &mut self,
        from: &Path,
        to: &Path,
        wants: impl Fn(&Path) -> bool,
    ) -> Result<bool, Error> {
        self.qemu.order(Order::Fetch(from.to_owned()));
        let fetched = self.until(|event| match event {
            Event::Told(Told::Parcel(part)) if wants(&part.path) => part.unpack(to).err().map(Err),
            Event::Told(Told::Done) => Some(Ok(())),
            _ => None,
        })?;
        Ok(fetched.transpose().map_err(Error::file(to))?.is_some())
    }

    /// Whether its kernel has died or hung, or it has been turned off.
    pub fn is_down(&self) -> bool {
        self.is_down
    }

    /// Has its kernel panic at once.
    pub fn panic(&self) {
        self.qemu.sysrq(b'c');
    }

    /// Turns it off at once. Its drive keeps all that it was sent.
    pub fn pull_plug(&mut self) {
        self.is_down = true;
        self.qemu.kill();
        self.qemu.console().classifier.close();
    }

    /// Ends its brownout, removes the modules under test and looks for leaks. Returns all that is left to report.
    pub fn shut_down(mut self) -> Result<Vec<Report>, Error> {
        (self.limit, self.counts_beats, self.vitals) =
            (self.limit.min(OWN_LIMIT), false, Vitals::new());
        self.qemu.order(Order::Say(None));
        while self.is_running && !matches!(self.hear()?, Heard::Down) {}
        self.limit = OWN_LIMIT;
        self.qemu.order(Order::Unload(self.guest.removable.clone()));
        let unloaded = self.until(|event| {
            if let Event::Told(Told::Unloaded(found)) = event { Some(found) } else { None }
        })?;
        let (unloaded, mut reports) = (unloaded.unwrap_or_default(), self.reports()?);
        for (name, cause) in unloaded.stuck {
            reports.push(Report::new(
                "rmmod",
                format!("the module {name} cannot be removed: {cause}"),
                Vec::new(),
                &name,
            ));
        }
        let mut console = self.qemu.console();
        for line in unloaded.leaks.lines() {
            console.take(line);
        }
        console.classifier.close();
        reports.extend(console.classifier.reports());
        drop(console);
        Ok(reports)
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.pull_plug();
        self.guest.keep(&mut self.qemu.console(), self.is_watched);
    }
}
