//! Mounts a volume, by the kernel's call or the description's command, and sees that it has let go of its disks.

use std::ffi::CString;
use std::fs;
use std::time::{Duration, Instant};

use brownout_process::{Job, Output};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::Volume;
use crate::{Error, LABEL, kernel};

const LOOK_EVERY: Duration = Duration::from_millis(2);
/// A child that is being started holds a copy of each of our descriptors for a moment.
const BUSY_FOR: Duration = Duration::from_secs(5);
/// The options that `mount(8)` turns into flags.
const FLAGS: [(&str, MountFlags); 9] = [
    ("ro", MountFlags::RDONLY),
    ("rw", MountFlags::empty()),
    ("defaults", MountFlags::empty()),
    ("nodev", MountFlags::NODEV),
    ("nosuid", MountFlags::NOSUID),
    ("noexec", MountFlags::NOEXEC),
    ("noatime", MountFlags::NOATIME),
    ("nodiratime", MountFlags::NODIRATIME),
    ("relatime", MountFlags::RELATIME),
];

/// How a volume is mounted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access<'a> {
    /// Whether nothing may be written.
    pub is_read_only: bool,
    /// The subvolume, or none.
    pub name: &'a str,
    /// The subvolume that it is a snapshot of, or none.
    pub origin: &'a str,
    /// The label to find it by, or none for its device.
    pub label: Option<&'a str>,
}

/// Whether `holds` comes true within `limit`.
fn wait(limit: Duration, mut holds: impl FnMut() -> Result<bool, Error>) -> Result<bool, Error> {
    let started = Instant::now();
    while !holds()? {
        if started.elapsed() > limit {
            return Ok(false);
        }
        std::thread::sleep(LOOK_EVERY);
    }
    Ok(true)
}

impl Volume {
    /// Mounts it for writing.
    pub fn mount(&mut self) -> Result<(), Error> {
        self.mount_as(Access::default())
    }

    /// Mounts it as `access` says.
    pub fn mount_as(&mut self, access: Access<'_>) -> Result<(), Error> {
        let description = &self.description;
        let mode = if access.is_read_only || !description.is_writable() { "ro" } else { "rw" };
        let options = format!("{mode},{}", description.options).trim_end_matches(',').to_owned();
        let named = description
            .subvolumes
            .as_ref()
            .filter(|_| !access.name.is_empty())
            .map(|subvolumes| &subvolumes.mount);
        let several = description
            .devices
            .as_ref()
            .filter(|_| self.disks.len() > 1)
            .map(|devices| &devices.mount);
        let by_label = access.label.and(description.kind.as_deref()).map(|kind| {
            let mount = brownout_report::command_line(["mount", "-t", kind]);
            format!(r#"{mount} -o "$BROWNOUT_OPTIONS" "LABEL=$BROWNOUT_LABEL" "$BROWNOUT_DIR""#)
        });
        let mounted = match named.or(several).or(description.mount.as_ref()).cloned().or(by_label) {
            Some(script) => self.mount_by(&script, &options, access),
            None => self.mount_directly(&options),
        };
        self.is_mounted = mounted.is_ok() || self.shows_mount();
        if mounted.is_err() {
            self.abandon();
        }
        mounted
    }

    /// `trouble`, and what the kernel has just said of the first disk.
    fn failure(&self, step: &'static str, trouble: impl ToString) -> Error {
        let name = self.disks[0].device.path.file_name().unwrap_or_default().to_string_lossy();
        let quoted = if self.quotes_kernel { kernel::complaints(&name) } else { Vec::new() };
        Error::Step { step, said: [vec![trouble.to_string()], quoted].concat().join("\n") }
    }

    fn mount_directly(&self, options: &str) -> Result<(), Error> {
        let (kind, mut flags, mut data) =
            (self.description.kind.as_deref().unwrap_or_default(), MountFlags::NODEV, Vec::new());
        for option in options.split(',') {
            match FLAGS.iter().find(|(name, _)| *name == option) {
                Some((_, flag)) => flags |= *flag,
                None => data.push(option),
            }
        }
        let data = CString::new(data.join(",")).map_err(|error| self.failure("mount", error))?;
        match mount(&self.disks[0].device.path, &self.dir, kind, flags, data.as_c_str()) {
            Err(Errno::NODEV) => Err(Error::NoDriver(kind.to_owned())),
            mounted => mounted.map_err(|errno| {
                self.failure("mount", format!("{errno}, with the options {options}"))
            }),
        }
    }

    /// A FUSE daemon that has died leaves a mount that cannot be looked at.
    fn shows_mount(&self) -> bool {
        let found =
            rustix::fs::statx(CWD, &self.dir, AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        // brownout: allow(error-as-fact) an error counts as mounted, which is the careful answer
        found.map_or(true, |found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    }

    fn has_daemon(&self) -> Result<bool, Error> {
        Ok(self.daemon.as_ref().map_or(Ok(false), |daemon| daemon.has_spared())?)
    }

    fn note_killed_daemon(&mut self) -> Result<(), Error> {
        let killed = self.daemon.as_ref().map_or(Ok(None), |daemon| daemon.spared_killed())?;
        self.last_ending = killed.or(self.last_ending);
        Ok(())
    }

    fn mount_by(&mut self, script: &str, options: &str, access: Access<'_>) -> Result<(), Error> {
        let env = [
            ("BROWNOUT_OPTIONS", options.into()),
            ("BROWNOUT_NAME", access.name.into()),
            ("BROWNOUT_ORIGIN", access.origin.into()),
            ("BROWNOUT_LABEL", access.label.unwrap_or(LABEL).into()),
            ("BROWNOUT_SAID", self.said.clone().into()),
        ];
        // Nobody reads a pipe while the volume is in use, and a daemon would fill it.
        let job = Job {
            spare_descendants: true,
            ..self.job(&format!("exec >\"$BROWNOUT_SAID\" 2>&1; {script}"), &env)
        };
        let mut outcome = self.daemon.as_mut().unwrap_or(&mut self.keeper).run(&job)?;
        if outcome.ending.is_success() {
            wait(self.limit, || Ok(self.shows_mount() || !self.has_daemon()?))?;
            if self.shows_mount() {
                return Ok(());
            }
        }
        let mut output = Output::default();
        // A script with a mistake in it never gets as far as making the file.
        if let Some(mut said) = brownout_sys::if_present(fs::File::open(&self.said))? {
            std::io::copy(&mut said, &mut output)?;
        }
        outcome.output += &output.text();
        let said = self.judge("mount", outcome)?;
        self.note_killed_daemon()?;
        Err(self.failure(
            "mount",
            format!("its command mounted nothing at \"$BROWNOUT_DIR\"\n{said}").trim_end(),
        ))
    }

    /// Unmounts it, and waits until its driver has left the disks. If that fails it is removed by force.
    pub fn unmount(&mut self) -> Result<(), Error> {
        let left = self.leave();
        let left = left.and(self.note_killed_daemon());
        if left.is_err() {
            self.abandon();
        }
        self.is_mounted = false;
        left
    }

    fn leave(&mut self) -> Result<(), Error> {
        match self.description.unmount.clone() {
            Some(script) => drop(self.run("unmount", &script, &[])?),
            None => {
                let mut done = Ok(());
                wait(BUSY_FOR, || {
                    done = unmount(&self.dir, UnmountFlags::empty());
                    Ok(done != Err(Errno::BUSY))
                })?;
                done.map_err(|errno| self.failure("unmount", errno))?;
            }
        }
        if self.shows_mount() {
            return Err(self.failure("unmount", "something is still mounted there"));
        }
        let is_free = |disk: &crate::Disk| {
            rustix::fs::open(
                &disk.device.path,
                OFlags::RDONLY | OFlags::EXCL | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .err()
                != Some(Errno::BUSY)
        };
        let has_script = self.description.mount.is_some();
        if !wait(self.limit, || {
            Ok(!(has_script && self.has_daemon()?) && self.disks.iter().all(is_free))
        })? {
            return Err(self.failure("unmount", "the driver does not let go of the device"));
        }
        Ok(())
    }

    /// Ends any daemon, and detaches whatever is mounted. There is nothing to be done if that fails.
    fn abandon(&mut self) {
        while unmount(&self.dir, UnmountFlags::DETACH).is_ok() {}
        self.daemon.iter_mut().for_each(|daemon| drop(daemon.clear()));
        self.is_mounted = false;
    }

    /// Unmounts it and mounts it again, so that all is read from the disks.
    pub fn remount(&mut self) -> Result<(), Error> {
        self.unmount()?;
        self.disks.iter().try_for_each(crate::Disk::settle)?;
        self.mount()
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if self.is_mounted {
            self.abandon();
        }
    }
}
