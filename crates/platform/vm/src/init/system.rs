//! The system administration that the guest's init does: mounts, modules and bug detectors.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::time::Duration;

use brownout_block::kernel::LockdepState;
use brownout_sys::{FAST_POLL, if_present, wait_until};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::system::{delete_module, finit_module};

use crate::GUEST_SCRATCH;
use crate::detector::{BugDetector, BugDetectorStates};
use crate::protocol::{InitConfig, ModuleSpec, UnloadResult};

const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";
const HUNG_TASK_TIMEOUT: &str = "/proc/sys/kernel/hung_task_timeout_secs";
/// kmemleak reports nothing that is younger than 5 seconds.
const MIN_LEAK_AGE: Duration = Duration::from_secs(6);
const MAX_LEAK_BYTES: usize = 1 << 20;
/// How long to wait for a device to appear, or for a module to stop being in use.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);

fn mount_new(fs_type: &str, dir: &str, options: &std::ffi::CStr) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    mount(fs_type, dir, fs_type, MountFlags::empty(), options)
        .map_err(|errno| io::Error::other(format!("cannot mount {fs_type}: {errno}")))
}

pub(super) fn prepare(config: &InitConfig) -> io::Result<()> {
    mount_new("proc", "/proc", c"")?;
    mount_new("sysfs", "/sys", c"")?;
    mount_new("devtmpfs", "/dev", c"")?;
    mount_new("tmpfs", GUEST_SCRATCH, c"size=80%")?;
    mount_new("tmpfs", "/dev/shm", c"size=80%")?;
    // These are optional: a kernel without them still runs the tests.
    let _ = mount_remount("/", MountFlags::empty(), c"size=80%");
    let _ = mount_new("debugfs", "/sys/kernel/debug", c"");
    let _ = mount_new("cgroup2", "/sys/fs/cgroup", c"");
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    // A working directory under /dev/shm is not in the initramfs, so create it.
    fs::create_dir_all(&config.cwd)?;
    config.helper_modules.iter().try_for_each(load)
}

pub(super) fn open_port() -> io::Result<File> {
    let mut port = None;
    wait_until::<io::Error>(RETRY_TIMEOUT, FAST_POLL, || {
        for entry in fs::read_dir("/dev")? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(b"vport") {
                port = Some(File::options().read(true).write(true).open(entry.path())?);
                break;
            }
        }
        Ok(port.is_some())
    })?;
    port.ok_or_else(|| io::Error::other("the kernel has no virtio console"))
}

pub(super) fn load(module: &ModuleSpec) -> io::Result<()> {
    let parameters = CString::new(module.parameters.as_str())?;
    finit_module(File::open(module.path())?, &parameters, 0).map_err(|errno| {
        io::Error::other(format!("the module {} did not load: {errno}", module.name))
    })
}

/// Waits for any SCSI disks, which appear some time after their driver has loaded.
pub(super) fn wait_for_disks() -> io::Result<()> {
    let count =
        |dir: &str| Ok::<_, io::Error>(if_present(fs::read_dir(dir))?.map_or(0, Iterator::count));
    let has_all = || {
        let mut is_complete = count("/sys/class/scsi_host")? == 0;
        for disk in if_present(fs::read_dir("/sys/class/scsi_disk"))?.into_iter().flatten() {
            is_complete = count(&format!("{}/device/block", disk?.path().display()))? > 0;
            if !is_complete {
                break;
            }
        }
        Ok(is_complete)
    };
    wait_until::<io::Error>(RETRY_TIMEOUT, FAST_POLL, has_all).map(drop)
}

/// Probes the bug detectors that the kernel shows under /proc and /sys.
pub(super) fn detectors() -> io::Result<BugDetectorStates> {
    let mut detectors = BugDetectorStates::default();
    // A timeout of zero turns the detector off, and only the user sets that.
    let timeout = if_present(fs::read_to_string(HUNG_TASK_TIMEOUT))?;
    if timeout.is_some_and(|timeout| timeout.trim() != "0") {
        detectors.running.push(BugDetector::HungTask);
    }
    if write_kmemleak("scan=off")? {
        detectors.running.push(BugDetector::Kmemleak);
    } else if if_present(fs::metadata(KMEMLEAK))?.is_some() {
        detectors.stopped.push(BugDetector::Kmemleak);
    }
    match LockdepState::read()? {
        LockdepState::Running => detectors.running.push(BugDetector::Lockdep),
        LockdepState::Stopped => detectors.stopped.push(BugDetector::Lockdep),
        LockdepState::Absent => {}
    }
    Ok(detectors)
}

/// Writes `command` to kmemleak's control file. Returns false if kmemleak is absent or disabled.
fn write_kmemleak(command: &str) -> io::Result<bool> {
    let Some(mut file) = if_present(File::options().write(true).open(KMEMLEAK))? else {
        return Ok(false);
    };
    match io::Write::write_all(&mut file, command.as_bytes()) {
        // kmemleak is built in, but disabled.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
        result => result.map(|()| true),
    }
}

/// Raises the console log level to show whole traces, and clears the leaks from booting.
pub(super) fn begin_watching() -> io::Result<()> {
    fs::write("/proc/sys/kernel/printk", "7")?;
    new_leaks().map(drop)
}

/// Scans for memory leaks, and returns kmemleak's report of those that are new.
fn new_leaks() -> io::Result<String> {
    // An object is reported once two scans have found it unchanged.
    if !write_kmemleak("scan")? {
        return Ok(String::new());
    }
    std::thread::sleep(MIN_LEAK_AGE);
    write_kmemleak("scan")?;
    let report = fs::read(KMEMLEAK)?;
    write_kmemleak("clear")?;
    Ok(String::from_utf8_lossy(&report[..report.len().min(MAX_LEAK_BYTES)]).into_owned())
}

pub(super) fn unload(names: &[String]) -> io::Result<UnloadResult> {
    // Scan first: a module's functions have names in a trace only while it is loaded.
    let mut unloaded = UnloadResult { leaks: new_leaks()?, ..UnloadResult::default() };
    for name in names {
        let (text, mut last) = (CString::new(name.as_str())?, Ok(()));
        wait_until::<io::Error>(RETRY_TIMEOUT, FAST_POLL, || {
            last = delete_module(&text, rustix::fs::OFlags::NONBLOCK.bits().cast_signed());
            Ok(last != Err(Errno::WOULDBLOCK))
        })?;
        let cause = match last {
            // The kernel has no support for unloading modules, or a test already unloaded this
            // module.
            Ok(()) | Err(Errno::NOSYS | Errno::NOENT) => continue,
            Err(Errno::WOULDBLOCK) => "it is still in use".to_owned(),
            Err(Errno::BUSY) => {
                "it has no exit function, or has not finished initialising".to_owned()
            }
            Err(errno) => errno.to_string(),
        };
        unloaded.stuck.push((name.clone(), cause));
    }
    unloaded.leaks += &new_leaks()?;
    Ok(unloaded)
}
