//! Prepares a guest once per run, boots it on demand, and summarises what its boots reported.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, pluralize};
use brownout_report::Run;

use crate::console::GuestConsole;
use crate::detector::{BugDetector, DetectorInfo};
use crate::initramfs::{Initramfs, own_libraries};
use crate::kernel::{self, KernelImage};
use crate::modules::ModuleResolver;
use crate::protocol::{InitConfig, ModuleSpec};
use crate::{Accel, Error, GuestDisk, GuestNeeds, GuestOptions, KernelReport, Vm, console, tool};

const TRANSPORT_MODULES: [&str; 2] = ["virtio_pci", "virtio_console"];
const MAX_LOG_LINES: usize = 200_000;

/// A kernel and an initramfs that are ready to boot. Any thread can boot it, any number of times.
pub struct PreparedGuest {
    pub(crate) options: GuestOptions,
    pub(crate) kernel: KernelImage,
    pub(crate) initramfs: Initramfs,
    /// The modules to load after the host starts watching the kernel for bugs.
    pub(crate) drivers: Vec<ModuleSpec>,
    /// The names of the modules under test, in the order in which they are unloaded.
    pub(crate) removable: Vec<String>,
    module_files: Vec<(String, PathBuf)>,
    /// SHA-256 lines for the kernel and each module under test. Different builds can share a
    /// release string.
    hashes: String,
    prepare_time: Duration,
    history: Mutex<BootHistory>,
}

/// What all the boots of one guest have shown so far.
#[derive(Default)]
struct BootHistory {
    accel: Option<Accel>,
    boot_times: Vec<Duration>,
    /// The detectors of the latest boot.
    running: Vec<BugDetector>,
    /// The detectors that turned off during any boot, before the test began.
    stopped: Vec<BugDetector>,
    signatures: BTreeSet<String>,
    /// The signature of each bug already reported to the run, and whether an expectation excused
    /// it.
    reported: BTreeSet<(String, bool)>,
    /// Bug reports that nobody had collected when their VM was dropped.
    unreported: Vec<KernelReport>,
    gap: Option<String>,
    log: VecDeque<String>,
}

/// The path of a marker file that records that KVM has failed since the host last booted.
fn kvm_failure_marker() -> Result<PathBuf, Error> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    let boot = fs::read_to_string(path).map_err(Error::file(path))?;
    Ok(kernel::cache_dir().join(format!("no-kvm-{}", boot.trim())))
}

impl PreparedGuest {
    /// Finds the kernel and modules, and builds the initramfs. This does not boot the guest.
    pub fn prepare(options: &GuestOptions, mut needs: GuestNeeds) -> Result<Self, Error> {
        let started = Instant::now();
        tool::qemu()?;
        let kernel = KernelImage::find(&options.kernel)?;
        let mut modules = ModuleResolver::new(&kernel)?;
        let user_modules: Vec<String> = options
            .modules
            .iter()
            .map(|given| modules.register(given))
            .collect::<Result<_, _>>()?;
        let tested: Vec<String> = user_modules
            .into_iter()
            .chain(needs.drivers.iter().map(|name| name.replace('-', "_")))
            .collect();
        let helpers =
            needs.helper_modules.iter().filter(|name| !tested.iter().any(|tested| tested == *name));
        TRANSPORT_MODULES.iter().chain(helpers).try_for_each(|name| modules.add(name))?;
        let early = modules.load_order.len();
        tested.iter().try_for_each(|name| modules.add(name))?;
        let chosen = modules.load_order;
        let mut helpers: Vec<ModuleSpec> =
            chosen.iter().map(|module| module.spec.clone()).collect();
        let drivers = helpers.split_off(early);
        let names = drivers.iter().rev().map(|load| load.name.clone());
        for path in &options.with {
            fs::symlink_metadata(path).map_err(Error::file(path))?;
        }
        needs.files.extend(options.with.iter().cloned());
        needs.commands.extend(options.before_load.clone());
        let boot = InitConfig {
            helper_modules: helpers,
            libraries: own_libraries()?,
            cwd: std::env::current_dir()?,
            path: tool::search_path(),
        };
        let removable: Vec<String> = names.filter(|name| tested.contains(name)).collect();
        let under_test = chosen.iter().filter(|module| removable.contains(&module.spec.name));
        let files = under_test.map(|module| (module.spec.name.as_str(), &module.path));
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
                .map(|module| (module.spec.name, module.path))
                .collect(),
            kernel,
            drivers,
            prepare_time: started.elapsed(),
            history: Mutex::default(),
        })
    }

    fn history(&self) -> MutexGuard<'_, BootHistory> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Boots the guest with `disk` attached, and loads its modules.
    pub fn boot(&self, disk: Option<&GuestDisk>) -> Result<Vm<'_>, Error> {
        let mut accel = self.history().accel.unwrap_or(self.options.accel);
        if accel == Accel::Auto {
            let marker = kvm_failure_marker()?;
            // brownout: allow(error-as-fact) if KVM is unusable for any reason, emulation is used
            if File::options().read(true).write(true).open("/dev/kvm").is_ok()
                && !kernel::path_exists(&marker)?
            {
                if let Some(vm) = Vm::boot(self, Accel::Kvm, disk, true)? {
                    self.history().accel = Some(Accel::Kvm);
                    return Ok(vm);
                }
                self.history().accel = Some(Accel::Tcg);
                // Blame KVM only if the guest does boot under emulation.
                let vm = self.boot(disk)?;
                // If the marker cannot be written, the next run merely tries KVM again.
                let _ =
                    fs::create_dir_all(kernel::cache_dir()).and_then(|()| fs::write(marker, ""));
                return Ok(vm);
            }
            accel = Accel::Tcg;
        }
        self.history().accel = Some(accel);
        Vm::boot(self, accel, disk, false)?.ok_or(Error::KernelDied)
    }

    pub(crate) fn note_boot(&self, took: Duration) {
        self.history().boot_times.push(took);
    }

    pub(crate) fn has_booted(&self) -> bool {
        !self.history().boot_times.is_empty()
    }

    /// Records the detectors of a boot. Fails if one that the user requires is not running.
    pub(crate) fn note_detectors(&self, detectors: &DetectorInfo) -> Result<(), Error> {
        let is_turned_off_by_user = |detector: &BugDetector| {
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
        let missing =
            self.options.required_detectors.iter().find(|detector| !self.has_detector(**detector));
        missing.map_or(Ok(()), |detector| Err(Error::NoDetector(detector.name())))
    }

    /// Saves the console log of a finished boot. If its test had begun, also saves its uncollected bug
    /// reports.
    pub(crate) fn save_console(&self, console: &mut GuestConsole) {
        let history = &mut *self.history();
        if console.is_watched {
            history.unreported.extend(console.classifier.take_reports());
            history.gap = history.gap.take().or(console.classifier.gap.take());
        }
        let log = &mut history.log;
        log.extend(["---- a boot ----".to_owned()].into_iter().chain(console.log.drain(..)));
        log.drain(..log.len().saturating_sub(MAX_LOG_LINES));
    }

    fn has_detector(&self, detector: BugDetector) -> bool {
        match detector.text_in_image() {
            Some(text) => self.kernel.contains_text(text),
            None => self.history().running.contains(&detector),
        }
    }

    /// Converts `report` into a failed check with the id `PREFIX/KIND/LOCATION`, and adds source
    /// locations to its trace.
    pub fn to_check(&self, prefix: &str, report: &KernelReport) -> Check {
        self.history().signatures.extend(report.is_from_kernel.then(|| report.signature()));
        let mut check = report.to_check(prefix);
        console::symbolize::annotate(&mut check.detail.excerpt, |module| match module {
            Some(name) => self
                .module_files
                .iter()
                .find(|(known, _)| known == name)
                .map(|(_, path)| path.as_path()),
            None => self.kernel.elf.as_deref(),
        });
        check
    }

    /// Reports each kernel bug in `reports` that has not been reported before. `activity` says what
    /// the guest was doing, and completes the phrase "while ...".
    pub fn report_bugs(&self, run: &Run, reports: &[KernelReport], activity: &str) {
        for report in reports.iter().filter(|report| report.is_from_kernel) {
            // An expectation can excuse one line of a function and not another, so that is in the
            // key.
            let key = (report.signature(), run.excuses(&report.to_check("kernel")));
            if self.history().reported.insert(key) {
                let case = report.case.as_ref().map(|id| format!("the case {id} ran"));
                run.check(
                    self.to_check("kernel", report)
                        .note("while", case.as_deref().unwrap_or(activity)),
                );
            }
        }
    }

    /// Reports the kernel, the boots and the state of the bug detectors. Every [`Vm`] of this guest
    /// must have been dropped.
    pub fn report_summary(&self, run: &Run) -> Result<(), Error> {
        let unreported = std::mem::take(&mut self.history().unreported);
        self.report_bugs(run, &unreported, "the guest was stopping");
        let stopped = self.history().stopped.clone();
        let is_lacking =
            |detector: &BugDetector| !self.has_detector(*detector) && !stopped.contains(detector);
        let lacking: Vec<&str> =
            BugDetector::ALL.into_iter().filter(is_lacking).map(BugDetector::name).collect();
        let history = self.history();
        if run.has_evidence() || !history.signatures.is_empty() {
            let path = run.evidence_dir()?.join("console.log");
            let text: String = history.log.iter().flat_map(|line| [line, "\n"]).collect();
            // Append, because a replay of several findings uses a separate guest for each.
            let file = File::options().create(true).append(true).open(&path);
            file.and_then(|mut file| std::io::Write::write_all(&mut file, text.as_bytes()))
                .map_err(Error::file(&path))?;
        }
        let Some(&first) = history.boot_times.first() else { return Ok(()) };
        let how = if history.accel == Some(Accel::Kvm) { "with KVM" } else { "under emulation" };
        let boots = pluralize(history.boot_times.len() as u64, "boot");
        run.note(
            "guest",
            format!(
                "Linux {} {how}: {boots}, the first ready in {:.1?}",
                self.kernel.release,
                self.prepare_time + first
            ),
        );
        run.note("sha256", &self.hashes);
        if !lacking.is_empty() {
            run.note(
                "unavailable",
                format!("this kernel lacks these bug detectors: {}", lacking.join(", ")),
            );
        }
        for name in lacking {
            let id = format!("kernel/{name}");
            run.mark_prefix_not_run(&id);
            run.check(
                Check::new(id, Status::Skipped, "this kernel does not have the detector")
                    .into_quiet(),
            );
        }
        for name in stopped.into_iter().map(BugDetector::name) {
            let message = format!("the kernel has {name}, but it turned off before the test began");
            let remedy = "find the cause in console.log, which --evidence keeps. Fix it, or build the \
                          kernel without the detector";
            let check = Check::new(format!("kernel/{name}"), Status::CouldNotRun, message);
            run.check(check.note("next", remedy));
        }
        run.count("guest_boots_count", history.boot_times.len() as u64);
        run.count("guest_ready_ns", (self.prepare_time + first).as_nanos() as u64);
        run.count("kernel_bugs_count", history.signatures.len() as u64);
        if let Some(line) = &history.gap {
            let message =
                format!("a kernel bug may have been missed, because the kernel logged: {line}");
            let remedy = "give --kernel-args log_buf_len=16M, or more --memory";
            run.check(Check::new("kernel/gap", Status::CouldNotRun, message).note("next", remedy));
        } else if history.signatures.is_empty() {
            let message =
                "the kernel reported no bug, and brownout detected a planted report of each kind";
            run.check(Check::new("kernel/log", Status::Pass, message));
        }
        Ok(())
    }
}
