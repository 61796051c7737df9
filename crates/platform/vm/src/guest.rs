//! A kernel and an initramfs, and what all their boots in one run have shown.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, counted};
use brownout_report::Run;

use crate::console::Console;
use crate::detector::{Detector, Detectors};
use crate::initramfs::{Initramfs, own_libraries};
use crate::kernel::{self, Kernel};
use crate::modules::Modules;
use crate::protocol::{Boot, Load};
use crate::{Accel, Drive, Error, GuestOptions, Machine, Needs, Report, console, tool};

const TRANSPORT: [&str; 2] = ["virtio_pci", "virtio_console"];
const MOST_LOG_LINES: usize = 200_000;

/// What a run boots. Any of its threads may.
pub struct Guest {
    pub(crate) options: GuestOptions,
    pub(crate) kernel: Kernel,
    pub(crate) initramfs: Initramfs,
    /// The modules that are loaded while the kernel is watched.
    pub(crate) drivers: Vec<Load>,
    /// Those of them that are under test, in the order of their removal.
    pub(crate) removable: Vec<String>,
    module_files: Vec<(String, PathBuf)>,
    /// A line for the kernel and for each module under test. A release does not tell two builds apart.
    hashes: String,
    prepared: Duration,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    accel: Option<Accel>,
    boots: Vec<Duration>,
    /// The detectors of the latest boot.
    running: Vec<Detector>,
    /// The detectors that turned off during any boot, before the test began.
    stopped: Vec<Detector>,
    signatures: BTreeSet<String>,
    /// Those that have been reported, and whether they were expected.
    told: BTreeSet<(String, bool)>,
    /// What a machine had left to report when it was dropped.
    untold: Vec<Report>,
    gap: Option<String>,
    log: VecDeque<String>,
}

/// A file whose presence says that KVM has been tried since this machine booted, and does not work.
fn kvm_failure() -> Result<PathBuf, Error> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    let boot = fs::read_to_string(path).map_err(Error::file(path))?;
    Ok(kernel::cache().join(format!("no-kvm-{}", boot.trim())))
}

impl Guest {
    /// Finds all that it takes, and boots nothing.
    pub fn prepare(options: &GuestOptions, mut needs: Needs) -> Result<Self, Error> {
        let started = Instant::now();
        tool::qemu()?;
        let kernel = Kernel::find(&options.kernel)?;
        let mut modules = Modules::of(&kernel)?;
        let offered: Vec<String> =
            options.modules.iter().map(|given| modules.offer(given)).collect::<Result<_, _>>()?;
        let tested: Vec<String> = offered
            .into_iter()
            .chain(needs.drivers.iter().map(|name| name.replace('-', "_")))
            .collect();
        let helpers =
            needs.helpers.iter().filter(|name| !tested.iter().any(|tested| tested == *name));
        TRANSPORT.iter().chain(helpers).try_for_each(|name| modules.choose(name))?;
        let early = modules.chosen.len();
        tested.iter().try_for_each(|name| modules.choose(name))?;
        let chosen = modules.chosen;
        let mut helpers: Vec<Load> = chosen.iter().map(|module| module.load.clone()).collect();
        let drivers = helpers.split_off(early);
        let names = drivers.iter().rev().map(|load| load.name.clone());
        for path in &options.with {
            fs::symlink_metadata(path).map_err(Error::file(path))?;
        }
        needs.files.extend(options.with.iter().cloned());
        needs.commands.extend(options.before_load.clone());
        let boot = Boot {
            helpers,
            libraries: own_libraries()?,
            cwd: std::env::current_dir()?,
            path: tool::search_path(),
        };
        let removable: Vec<String> = names.filter(|name| tested.contains(name)).collect();
        let under_test = chosen.iter().filter(|module| removable.contains(&module.load.name));
        let files = under_test.map(|module| (module.load.name.as_str(), &module.path));
        let line = |(name, path): (&str, &PathBuf)| {
            let hash = brownout_report::sha256_of(path).map_err(Error::file(path))?;
            Ok(format!("{hash}  {name}"))
        };
        let lines = [("kernel", &kernel.image)].into_iter().chain(files).map(line);
        Ok(Self {
            hashes: lines.collect::<Result<Vec<String>, Error>>()?.join("\n"),
            initramfs: Initramfs::build(&boot, &needs, &chosen, options.memory_bytes / 3)?,
            options: options.clone(),
            removable,
            module_files: chosen
                .into_iter()
                .map(|module| (module.load.name, module.path))
                .collect(),
            kernel,
            drivers,
            prepared: started.elapsed(),
            history: Mutex::default(),
        })
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Boots it, with `drive` as its disk, and loads its modules.
    pub fn boot(&self, drive: Option<&Drive>) -> Result<Machine<'_>, Error> {
        let mut accel = self.history().accel.unwrap_or(self.options.accel);
        if accel == Accel::Auto {
            let failure = kvm_failure()?;
            // brownout: allow(error-as-fact) whatever keeps us from KVM, emulation does without it
            if File::options().read(true).write(true).open("/dev/kvm").is_ok()
                && !kernel::is_there(&failure)?
            {
                if let Some(machine) = Machine::boot(self, Accel::Kvm, drive, true)? {
                    self.history().accel = Some(Accel::Kvm);
                    return Ok(machine);
                }
                self.history().accel = Some(Accel::Tcg);
                // KVM is to blame only if emulation does better.
                let machine = self.boot(drive)?;
                // Without this note, the next run only tries again.
                let _ = fs::create_dir_all(kernel::cache()).and_then(|()| fs::write(failure, ""));
                return Ok(machine);
            }
            accel = Accel::Tcg;
        }
        self.history().accel = Some(accel);
        Machine::boot(self, accel, drive, false)?.ok_or(Error::Fell)
    }

    pub(crate) fn note_boot(&self, took: Duration) {
        self.history().boots.push(took);
    }

    pub(crate) fn has_booted(&self) -> bool {
        !self.history().boots.is_empty()
    }

    /// Records the detectors of a boot. Fails if one that the user requires is not running.
    pub(crate) fn note_detectors(&self, detectors: &Detectors) -> Result<(), Error> {
        let is_turned_off_by_user = |detector: &Detector| {
            let argument = format!("{}=off", detector.name());
            self.options.kernel_args.split_whitespace().any(|word| word == argument)
        };
        let mut history = self.history();
        history.running.clone_from(&detectors.running);
        for detector in &detectors.stopped {
            if !is_turned_off_by_user(detector) && !history.stopped.contains(detector) {
                history.stopped.push(*detector);
            }
        }
        drop(history);
        let missing = self.options.required_detectors.iter().find(|detector| !self.has(**detector));
        missing.map_or(Ok(()), |detector| Err(Error::NoDetector(detector.name())))
    }

    /// Keeps the log of a boot that has ended, and if that `was_watched` all that nobody has taken from it.
    pub(crate) fn keep(&self, console: &mut Console, was_watched: bool) {
        let history = &mut *self.history();
        if was_watched {
            history.untold.extend(console.classifier.reports());
            history.gap = history.gap.take().or(console.classifier.gap.take());
        }
        let log = &mut history.log;
        log.extend(["---- a boot ----".to_owned()].into_iter().chain(console.log.drain(..)));
        log.drain(..log.len().saturating_sub(MOST_LOG_LINES));
    }

    fn has(&self, detector: Detector) -> bool {
        match detector.text_in_image() {
            Some(text) => self.kernel.can_say(text),
            None => self.history().running.contains(&detector),
        }
    }

    /// The failure `PREFIX/KIND/PLACE` for `report`, with source lines in its trace.
    pub fn failure(&self, prefix: &str, report: &Report) -> Check {
        self.history().signatures.extend(report.is_kernels.then(|| report.signature()));
        let mut check = report.failure(prefix);
        console::lines::annotate(&mut check.detail.excerpt, |module| match module {
            Some(name) => self
                .module_files
                .iter()
                .find(|(known, _)| known == name)
                .map(|(_, path)| path.as_path()),
            None => self.kernel.elf.as_deref(),
        });
        check
    }

    /// Reports each of the kernel's `reports` that is the first of its kind and place. They came while the guest was `doing` that.
    pub fn tell(&self, run: &Run, reports: &[Report], doing: &str) {
        for report in reports.iter().filter(|report| report.is_kernels) {
            // An expectation may excuse one line of a function, and not another.
            let key = (report.signature(), run.excuses(&report.failure("kernel")));
            if self.history().told.insert(key) {
                let case = report.case.as_ref().map(|id| format!("the case {id} ran"));
                run.check(
                    self.failure("kernel", report).note("while", case.as_deref().unwrap_or(doing)),
                );
            }
        }
    }

    /// Reports what was booted and how it was watched. Its machines must have been dropped.
    pub fn sum_up(&self, run: &Run) -> Result<(), Error> {
        let untold = std::mem::take(&mut self.history().untold);
        self.tell(run, &untold, "the guest was last heard");
        let stopped = self.history().stopped.clone();
        let is_lacking = |detector: &Detector| !self.has(*detector) && !stopped.contains(detector);
        let lacking: Vec<&str> =
            Detector::ALL.into_iter().filter(is_lacking).map(Detector::name).collect();
        let history = self.history();
        if run.has_evidence() || !history.signatures.is_empty() {
            let path = run.evidence_dir()?.join("console.log");
            let text: String = history.log.iter().flat_map(|line| [line, "\n"]).collect();
            // A replay of several findings has a guest for each.
            let file = File::options().create(true).append(true).open(&path);
            file.and_then(|mut file| std::io::Write::write_all(&mut file, text.as_bytes()))
                .map_err(Error::file(&path))?;
        }
        let Some(&first) = history.boots.first() else { return Ok(()) };
        let how = if history.accel == Some(Accel::Kvm) { "with KVM" } else { "under emulation" };
        let boots = counted(history.boots.len() as u64, "boot");
        run.note(
            "guest",
            format!(
                "Linux {} {how}: {boots}, the first ready in {:.1?}",
                self.kernel.release,
                self.prepared + first
            ),
        );
        run.note("sha256", &self.hashes);
        if !lacking.is_empty() {
            run.note(
                "unavailable",
                format!("this kernel has no detector of {}", lacking.join(", ")),
            );
        }
        for name in lacking {
            let id = format!("kernel/{name}");
            run.leave_out(&id);
            run.check(
                Check::new(id, Status::Skipped, "this kernel does not have the detector").quietly(),
            );
        }
        for name in stopped.into_iter().map(Detector::name) {
            let message = format!("the kernel has {name}, but it turned off before the test began");
            let remedy = "see why in console.log, which --evidence keeps. Fix that, or build the \
                          kernel without the detector";
            let check = Check::new(format!("kernel/{name}"), Status::CouldNotRun, message);
            run.check(check.note("next", remedy));
        }
        run.count("guest_boots_count", history.boots.len() as u64);
        run.count("guest_ready_ns", (self.prepared + first).as_nanos() as u64);
        run.count("kernel_bugs_count", history.signatures.len() as u64);
        if let Some(line) = &history.gap {
            let message = format!("a bug may have gone unreported, as the kernel said: {line}");
            let remedy = "give --kernel-args log_buf_len=16M, or more --memory";
            run.check(Check::new("kernel/gap", Status::CouldNotRun, message).note("next", remedy));
        } else if history.signatures.is_empty() {
            let message =
                "the kernel reported no bug, and a planted report of each kind was noticed";
            run.check(Check::new("kernel/log", Status::Pass, message));
        }
        Ok(())
    }
}
