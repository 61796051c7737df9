//! A kernel and an initramfs, and what all their boots in one run have shown.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brownout_core::{Check, Run, Status};
use brownout_model::counted;

use crate::console::Console;
use crate::initramfs::{Initramfs, own_libraries};
use crate::kernel::{self, Kernel};
use crate::modules::Modules;
use crate::protocol::{Boot, Load};
use crate::{Accel, Drive, Error, GuestOptions, Machine, Needs, Report, console, tool};

const TRANSPORT: [&str; 2] = ["virtio_pci", "virtio_console"];
/// Those that a kernel may be built without, and for two of them words that only a kernel with it can print.
const DETECTORS: [(&str, Option<&str>); 5] = [
    ("hung-task", None),
    ("lockdep", None),
    ("kasan", Some(kernel::KASAN)),
    ("ubsan", Some("UBSAN: %s in %s:%d:%d")),
    ("kmemleak", None),
];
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
    detectors: Vec<String>,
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
            let hash = brownout_core::sha256_of(path).map_err(Error::file(path))?;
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

    pub(crate) fn note_boot(&self, took: Duration, detectors: Vec<String>) {
        let mut history = self.history();
        history.boots.push(took);
        history.detectors = detectors;
    }

    /// Keeps the log of a boot that has ended, and if that `was_watched` all that nobody has taken from it.
    pub(crate) fn keep(&self, console: &mut Console, was_watched: bool) {
        let history = &mut *self.history();
        if was_watched {
            history.untold.extend(console.reports());
            history.gap = history.gap.take().or(console.gap.take());
        }
        let log = &mut history.log;
        log.extend(["---- a boot ----".to_owned()].into_iter().chain(console.log.drain(..)));
        log.drain(..log.len().saturating_sub(MOST_LOG_LINES));
    }

    pub(crate) fn has(&self, detector: &str) -> bool {
        let words =
            DETECTORS.iter().find(|(name, _)| *name == detector).and_then(|(_, words)| *words);
        words.map_or_else(
            || self.history().detectors.iter().any(|name| name == detector),
            |words| self.kernel.can_say(words),
        )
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
        let lacking: Vec<&str> =
            DETECTORS.iter().map(|(name, _)| *name).filter(|name| !self.has(name)).collect();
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
        run.count("guest_boots_count", history.boots.len() as u64);
        run.count("guest_ready_ns", (self.prepared + first).as_nanos() as u64);
        run.count("kernel_bugs_count", history.signatures.len() as u64);
        if let Some(line) = &history.gap {
            let message = format!("a bug may have gone unreported, as the kernel said: {line}");
            let remedy = "give --kernel-args log_buf_len=16M, or more --memory";
            run.check(Check::new("kernel/gap", Status::Warn, message).note("next", remedy));
        } else if history.signatures.is_empty() {
            let message = "the kernel reported no bug, and a planted report was noticed";
            run.check(Check::new("kernel/log", Status::Pass, message));
        }
        Ok(())
    }
}
