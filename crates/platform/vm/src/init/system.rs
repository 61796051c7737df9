//! What the first process does to its kernel.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::time::{Duration, Instant};

use brownout_block::kernel::Lockdep;
use brownout_sys::if_present;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_remount};
use rustix::system::{delete_module, finit_module};

use crate::SCRATCH;
use crate::detector::{Detector, Detectors};
use crate::protocol::{Boot, Load, Unloaded};

const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";
const HUNG_TASKS: &str = "/proc/sys/kernel/hung_task_timeout_secs";
/// kmemleak reports nothing that is younger than 5 seconds.
const LEAK_AGE: Duration = Duration::from_secs(6);
const MOST_LEAK_BYTES: usize = 1 << 20;
/// How long a device may take to appear, or a module's last user to leave.
const PATIENCE: Duration = Duration::from_secs(10);

/// Tries `step` until it gives something, or patience ends.
fn soon<T>(mut step: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let started = Instant::now();
    loop {
        let found = step()?;
        if found.is_some() || started.elapsed() > PATIENCE {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn mount_new(kind: &str, dir: &str, options: &std::ffi::CStr) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    mount(kind, dir, kind, MountFlags::empty(), options)
        .map_err(|errno| io::Error::other(format!("cannot mount {kind}: {errno}")))
}

pub(super) fn prepare(boot: &Boot) -> io::Result<()> {
    [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev")]
        .into_iter()
        .try_for_each(|(kind, dir)| mount_new(kind, dir, c""))?;
    [SCRATCH, "/dev/shm"].into_iter().try_for_each(|dir| mount_new("tmpfs", dir, c"size=80%"))?;
    // A kernel may lack any of these, and only loses what they offer.
    let _ = mount_remount("/", MountFlags::empty(), c"size=80%");
    let _ = mount_new("debugfs", "/sys/kernel/debug", c"");
    let _ = mount_new("cgroup2", "/sys/fs/cgroup", c"");
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    // One under /dev/shm did not come with the initramfs.
    fs::create_dir_all(&boot.cwd)?;
    boot.helpers.iter().try_for_each(load)
}

pub(super) fn open_port() -> io::Result<File> {
    let open = || {
        for entry in fs::read_dir("/dev")? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(b"vport") {
                return File::options().read(true).write(true).open(entry.path()).map(Some);
            }
        }
        Ok(None)
    };
    soon(open)?.ok_or_else(|| io::Error::other("the kernel has no virtio console"))
}

pub(super) fn load(module: &Load) -> io::Result<()> {
    let parameters = CString::new(module.parameters.as_str())?;
    finit_module(File::open(module.path())?, &parameters, 0).map_err(|errno| {
        io::Error::other(format!("the module {} did not load: {errno}", module.name))
    })
}

/// SCSI disks appear some time after their driver has loaded.
pub(super) fn await_disks() -> io::Result<()> {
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
        Ok(is_complete.then_some(()))
    };
    soon(has_all).map(drop)
}

/// The detectors that the kernel shows under /proc and /sys.
pub(super) fn detectors() -> io::Result<Detectors> {
    let mut detectors = Detectors::default();
    // A timeout of zero turns the detector off, and only the user sets that.
    if if_present(fs::read_to_string(HUNG_TASKS))?.is_some_and(|timeout| timeout.trim() != "0") {
        detectors.running.push(Detector::HungTask);
    }
    if tell_kmemleak("scan=off")? {
        detectors.running.push(Detector::Kmemleak);
    } else if if_present(fs::metadata(KMEMLEAK))?.is_some() {
        detectors.stopped.push(Detector::Kmemleak);
    }
    match Lockdep::read()? {
        Lockdep::Running => detectors.running.push(Detector::Lockdep),
        Lockdep::Stopped => detectors.stopped.push(Detector::Lockdep),
        Lockdep::Absent => {}
    }
    Ok(detectors)
}

/// Whether kmemleak is there, and did as it was told.
fn tell_kmemleak(order: &str) -> io::Result<bool> {
    match if_present(File::options().write(true).open(KMEMLEAK))? {
        Some(mut file) => match io::Write::write_all(&mut file, order.as_bytes()) {
            // It is built in, and off.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
            done => done.map(|()| true),
        },
        None => Ok(false),
    }
}

/// Has the console show whole traces, and kmemleak forget what booting left.
pub(super) fn watch() -> io::Result<()> {
    fs::write("/proc/sys/kernel/printk", "7")?;
    new_leaks().map(drop)
}

/// What kmemleak finds that it has not found before.
fn new_leaks() -> io::Result<String> {
    // An object is reported once two scans have found it unchanged.
    if !tell_kmemleak("scan")? {
        return Ok(String::new());
    }
    std::thread::sleep(LEAK_AGE);
    tell_kmemleak("scan")?;
    let report = fs::read(KMEMLEAK)?;
    tell_kmemleak("clear")?;
    Ok(String::from_utf8_lossy(&report[..report.len().min(MOST_LEAK_BYTES)]).into_owned())
}

pub(super) fn unload(names: &[String]) -> io::Result<Unloaded> {
    // A module's functions have names only while it is loaded.
    let mut unloaded = Unloaded { leaks: new_leaks()?, ..Unloaded::default() };
    for name in names {
        let (text, mut last) = (CString::new(name.as_str())?, Ok(()));
        soon(|| {
            last = delete_module(&text, rustix::fs::OFlags::NONBLOCK.bits().cast_signed());
            Ok((last != Err(Errno::WOULDBLOCK)).then_some(()))
        })?;
        let cause = match last {
            // The kernel cannot remove modules, or a test has removed this one.
            Ok(()) | Err(Errno::NOSYS | Errno::NOENT) => continue,
            Err(Errno::WOULDBLOCK) => "it is still in use".to_owned(),
            Err(Errno::BUSY) => "it has no exit function, or has not finished starting".to_owned(),
            Err(errno) => errno.to_string(),
        };
        unloaded.stuck.push((name.clone(), cause));
    }
    unloaded.leaks += &new_leaks()?;
    Ok(unloaded)
}
