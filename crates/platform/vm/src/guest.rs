//! Prepares a guest once per run, boots it on demand, and summarises what its boots reported.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_base::{Check, Status, pluralize};
use brownout_block::kernel::KERNEL_LOG_CHECK_ID;
use brownout_report::{Run, sha256_of};
use brownout_sys::AtPath;
use parking_lot::Mutex;

use crate::console::GuestConsole;
use crate::detector::{BugDetector, BugDetectorStates};
use crate::initramfs::{Initramfs, own_libraries};
use crate::kernel::{self, KernelImage};
use crate::modules::{KernelModule, ModuleResolver};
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
    module_files: HashMap<String, PathBuf>,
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
    let path = Path::new(brownout_sys::BOOT_ID_FILE);
    let boot = fs::read_to_string(path).at(path)?;
    Ok(kernel::cache_dir().join(format!("no-kvm-{}", boot.trim())))
}

impl PreparedGuest {
    /// Finds the kernel and modules, and builds the initramfs. This does not boot the guest.
    pub fn prepare(options: &GuestOptions, mut needs: GuestNeeds) -> Result<Self, Error> {
        let started = Instant::now();
        tool::qemu()?;
        let kernel = KernelImage::find(&options.kernel)?;
        let mut modules = ModuleResolver::new(&kernel)?;
        let mut tested = Vec::new();
        for given in &options.modules {
            tested.push(modules.register(given)?);
        }
        tested.extend(needs.drivers.iter().map(|name| name.replace('-', "_")));
        let helpers =
            needs.helper_modules.iter().filter(|name| !tested.iter().any(|tested| tested == *name));
        for name in TRANSPORT_MODULES.iter().chain(helpers) {
            modules.add(name)?;
        }
        let helper_count = modules.load_order.len();
        for name in &tested {
            modules.add(name)?;
        }
        let modules = modules.load_order;
        let (helpers, drivers) = modules.split_at(helper_count);
        for path in &options.with {
            fs::symlink_metadata(path).at(path)?;
        }
        needs.files.extend(options.with.iter().cloned());
        needs.commands.extend(options.before_load.clone());
        let specs = |modules: &[KernelModule]| modules.iter().map(|it| it.spec.clone()).collect();
        let config = InitConfig {
            helper_modules: specs(helpers),
            libraries: own_libraries()?,
            cwd: std::env::current_dir()?,
            path: tool::search_path(),
        };
        let hash = |path: &Path| sha256_of(path).at(path);
        let mut hashes = format!("{}  kernel", hash(&kernel.image)?);
        let mut removable = Vec::new();
        for module in drivers.iter().filter(|module| tested.contains(&module.spec.name)) {
            hashes += &format!("\n{}  {}", hash(&module.path)?, module.spec.name);
            removable.insert(0, module.spec.name.clone());
        }
        Ok(Self {
            initramfs: Initramfs::build(&config, &needs, &modules, options.memory_bytes / 3)?,
            options: options.clone(),
            drivers: specs(drivers),
            module_files: modules.into_iter().map(|it| (it.spec.name, it.path)).collect(),
            hashes,
            removable,
            kernel,
            prepare_time: started.elapsed(),
            history: Mutex::default(),
        })
    }

    /// Boots the guest with `disk` attached, and loads its modules.
    pub fn boot(&self, disk: Option<&GuestDisk>) -> Result<Vm<'_>, Error> {
        let mut accel = self.history.lock().accel.unwrap_or(self.options.accel);
        if accel == Accel::Auto {
            let marker = kvm_failure_marker()?;
            // brownout: allow(error-as-fact) if KVM is unusable for any reason, emulation is used
            if File::options().read(true).write(true).open("/dev/kvm").is_ok()
                && !kernel::path_exists(&marker)?
            {
                if let Some(vm) = Vm::boot(self, Accel::Kvm, disk, true)? {
                    self.history.lock().accel = Some(Accel::Kvm);
                    return Ok(vm);
                }
                self.history.lock().accel = Some(Accel::Tcg);
                // Blame KVM only if the guest does boot under emulation.
                let vm = self.boot(disk)?;
                // If the marker cannot be written, the next run merely tries KVM again.
                let _ =
                    fs::create_dir_all(kernel::cache_dir()).and_then(|()| fs::write(marker, ""));
                return Ok(vm);
            }
            accel = Accel::Tcg;
        }
        self.history.lock().accel = Some(accel);
        Vm::boot(self, accel, disk, false)?.ok_or(Error::KernelDied)
    }

    pub(crate) fn note_boot(&self, took: Duration) {
        tracing::debug!(?took, "the guest has booted");
        self.history.lock().boot_times.push(took);
    }

    pub(crate) fn has_booted(&self) -> bool {
        !self.history.lock().boot_times.is_empty()
    }

    /// Records the detectors of a boot. Fails if one that the user requires is not running.
    pub(crate) fn note_detectors(&self, detectors: &BugDetectorStates) -> Result<(), Error> {
        let is_turned_off_by_user = |detector: &BugDetector| {
            let argument = format!("{}=off", detector.name());
            self.options.kernel_args.split_whitespace().any(|word| word == argument)
        };
        let mut history = self.history.lock();
        history.running.clone_from(&detectors.running);
        for detector in &detectors.stopped {
            if !is_turned_off_by_user(detector) && !history.stopped.contains(detector) {
                history.stopped.push(*detector);
            }
        }
        drop(history);
        match self.options.required_detectors.iter().find(|wanted| !self.has_detector(**wanted)) {
            Some(missing) => Err(Error::NoDetector(missing.name())),
            None => Ok(()),
        }
    }

    /// Saves the console log of a finished boot. If its test had begun, also saves its uncollected
    /// bug reports.
    pub(crate) fn save_console(&self, console: &mut GuestConsole) {
        let history = &mut *self.history.lock();
        if console.is_watched {
            history.unreported.extend(console.classifier.take_reports());
            history.gap = history.gap.take().or(console.classifier.gap.take());
        }
        let log = &mut history.log;
        log.push_back("---- a boot ----".to_owned());
        log.append(&mut console.log);
        log.drain(..log.len().saturating_sub(MAX_LOG_LINES));
    }

    fn has_detector(&self, detector: BugDetector) -> bool {
        match detector.text_in_image() {
            Some(text) => self.kernel.contains_text(text),
            None => self.history.lock().running.contains(&detector),
        }
    }

    /// Converts `report` into a failed check with the id `PREFIX/KIND/LOCATION`, and adds source
    /// locations to its trace.
    pub fn to_check(&self, prefix: &str, report: &KernelReport) -> Check {
        if report.is_from_kernel {
            self.history.lock().signatures.insert(report.signature());
        }
        let mut check = report.to_check(prefix);
        console::symbolize::annotate(&mut check.detail.excerpt, |module| match module {
            Some(name) => self.module_files.get(name).map(PathBuf::as_path),
            None => self.kernel.elf.as_deref(),
        });
        check
    }

    /// Reports each kernel bug in `reports` that has not been reported before. `activity` says what
    /// the guest was doing, and completes the phrase "while ...".
    pub fn report_bugs(&self, run: &Run, reports: &[KernelReport], activity: &str) {
        for check in self.new_bugs(run, reports, activity) {
            run.check(check);
        }
    }

    /// Returns the checks that [`Self::report_bugs`] reports, for a caller that reports them
    /// itself.
    pub fn new_bugs(&self, run: &Run, reports: &[KernelReport], activity: &str) -> Vec<Check> {
        let mut checks = Vec::new();
        for report in reports.iter().filter(|report| report.is_from_kernel) {
            // An expectation can excuse one line of a function and not another, so that is in the
            // key.
            let key = (report.signature(), run.excuses(&report.to_check("kernel")));
            if self.history.lock().reported.insert(key) {
                let case = report.case.as_ref().map(|id| format!("the case {id} ran"));
                let activity = case.as_deref().unwrap_or(activity);
                checks.push(self.to_check("kernel", report).note("while", activity));
            }
        }
        checks
    }

    /// Makes every bug count as new again, for the next of several repeated runs.
    pub fn forget_reported_bugs(&self) {
        self.history.lock().reported.clear();
    }

    /// Reports the kernel, the boots and the state of the bug detectors. Every [`Vm`] of this guest
    /// must have been dropped.
    pub fn report_summary(&self, run: &Run) -> Result<(), Error> {
        let unreported = std::mem::take(&mut self.history.lock().unreported);
        self.report_bugs(run, &unreported, "the guest was stopping");
        let stopped = self.history.lock().stopped.clone();
        let is_lacking =
            |detector: &BugDetector| !self.has_detector(*detector) && !stopped.contains(detector);
        let lacking: Vec<&str> =
            BugDetector::ALL.into_iter().filter(is_lacking).map(BugDetector::name).collect();
        let history = self.history.lock();
        if run.has_evidence() || !history.signatures.is_empty() {
            let path = run.evidence_dir()?.join("console.log");
            let text: String = history.log.iter().flat_map(|line| [line, "\n"]).collect();
            // Append, because a replay of several findings uses a separate guest for each.
            let file = File::options().create(true).append(true).open(&path);
            file.and_then(|mut file| file.write_all(text.as_bytes())).at(&path)?;
        }
        let Some(&first) = history.boot_times.first() else { return Ok(()) };
        let how = if history.accel == Some(Accel::Kvm) { "with KVM" } else { "under emulation" };
        let boots = pluralize(history.boot_times.len() as u64, "boot");
        let (release, ready) = (&self.kernel.release, self.prepare_time + first);
        let text = format!("Linux {release} {how}: {boots}, the first ready in {ready:.1?}");
        run.note("guest", text);
        run.note("sha256", &self.hashes);
        if !lacking.is_empty() {
            let names = lacking.join(", ");
            run.note("unavailable", format!("this kernel lacks these bug detectors: {names}"));
        }
        for name in lacking {
            let id = format!("kernel/{name}");
            run.mark_prefix_not_run(&id);
            let check = Check::new(id, Status::Skipped, "this kernel does not have the detector");
            run.check(check.into_quiet());
        }
        for name in stopped.into_iter().map(BugDetector::name) {
            let message = format!("the kernel has {name}, but it turned off before the test began");
            let remedy = "find the cause in console.log, which --evidence keeps. Fix it, or build the \
                          kernel without the detector";
            let check = Check::new(format!("kernel/{name}"), Status::CouldNotRun, message);
            run.check(check.note("next", remedy));
        }
        run.count("guest_boots_count", history.boot_times.len() as u64);
        run.count("guest_ready_ns", ready.as_nanos() as u64);
        run.count("kernel_bugs_count", history.signatures.len() as u64);
        if let Some(line) = &history.gap {
            let message =
                format!("a kernel bug may have been missed, because the kernel logged: {line}");
            let remedy = "give --kernel-args log_buf_len=16M, or more --memory";
            run.check(Check::new("kernel/gap", Status::CouldNotRun, message).note("next", remedy));
        } else if history.signatures.is_empty() {
            let message =
                "the kernel reported no bug, and brownout detected a planted report of each kind";
            run.simple_check(KERNEL_LOG_CHECK_ID, Status::Pass, message);
        }
        Ok(())
    }
}
