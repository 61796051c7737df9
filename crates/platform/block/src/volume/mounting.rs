//! Mounts a volume with `mount(2)` or the description's command. On unmounting, waits until the
//! driver has released the disks.

use std::ffi::CString;
use std::time::Duration;

use brownout_process::{CapturedOutput, Reaper};
use brownout_sys::{FAST_POLL, IsolationConfig, ProcessExit, wait_until};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::Volume;
use crate::{
    CommandMount, Error, FsStep, ImageDisk, MountFailure, MountReadyCondition, VOLUME_LABEL, kernel,
};

/// How long to retry an unmount that fails with `EBUSY`. A child that is being spawned briefly
/// holds copies of our descriptors.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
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

/// How to mount a volume. The default is read-write, by device, with no subvolume.
#[derive(Clone, Copy, Debug, Default)]
pub struct MountRequest<'a> {
    /// Whether to mount read-only.
    pub is_read_only: bool,
    /// The subvolume to mount, or empty for the default.
    pub subvolume: &'a str,
    /// The subvolume of which `subvolume` is a snapshot, or empty.
    pub origin: &'a str,
    /// The label to find the volume by, instead of its device path.
    pub label: Option<&'a str>,
}

impl Volume {
    /// Whether the volume is mounted. It is not after a failed mount or unmount.
    pub fn is_mounted(&self) -> bool {
        self.is_mounted
    }

    /// Mounts the volume, read-write if the filesystem is writable.
    pub fn mount(&mut self) -> Result<(), Error> {
        self.mount_with(MountRequest::default())
    }

    /// Mounts the volume as `request` specifies.
    pub fn mount_with(&mut self, request: MountRequest<'_>) -> Result<(), Error> {
        let description = &self.description;
        let mode = if request.is_read_only || !description.is_writable() { "ro" } else { "rw" };
        let options = format!("{mode},{}", description.options).trim_end_matches(',').to_owned();
        let subvolumes = description.subvolumes.as_ref().filter(|_| !request.subvolume.is_empty());
        let subvolume = subvolumes.map(|commands| &commands.mount);
        let multi_device = self.multi_device().map(|commands| &commands.mount);
        let by_label = request.label.and(description.fs_type.as_deref()).map(|fs_type| {
            let mount = brownout_report::command_line(["mount", "-t", fs_type]);
            format!(r#"{mount} -o "$BROWNOUT_OPTIONS" "LABEL=$BROWNOUT_LABEL" "$BROWNOUT_DIR""#)
        });
        let script = subvolume.or(multi_device).or(description.mount.as_ref()).cloned();
        let mounted = match script.or(by_label) {
            Some(script) => self.mount_by_script(&script, &options, request),
            None => self.mount_directly(&options),
        };
        self.is_mounted = mounted.is_ok() || self.has_mount();
        if mounted.is_err() {
            self.force_unmount();
        }
        mounted
    }

    /// Builds an error from `cause` and the kernel's recent warnings about the first disk.
    fn step_error(&self, step: FsStep, cause: impl ToString) -> Error {
        let name = self.disks[0].device.path.file_name().unwrap_or_default().to_string_lossy();
        let quoted =
            if self.quotes_kernel_log { kernel::device_warnings(&name) } else { Vec::new() };
        Error::step_failed(step, [vec![cause.to_string()], quoted].concat().join("\n"))
    }

    fn mount_directly(&self, options: &str) -> Result<(), Error> {
        let fs_type = self.description.fs_type.as_deref().unwrap_or_default();
        let (mut flags, mut data) = (MountFlags::NODEV, Vec::new());
        for option in options.split(',') {
            match FLAGS.iter().find(|(name, _)| *name == option) {
                Some((_, flag)) => flags |= *flag,
                None => data.push(option),
            }
        }
        let data =
            CString::new(data.join(",")).map_err(|error| self.step_error(FsStep::Mount, error))?;
        match mount(&self.disks[0].device.path, &self.dir, fs_type, flags, data.as_c_str()) {
            Err(Errno::NODEV) => Err(Error::NoDriver(fs_type.to_owned())),
            Err(errno) => {
                Err(self.step_error(FsStep::Mount, format!("{errno}, with the options {options}")))
            }
            Ok(()) => Ok(()),
        }
    }

    /// Whether something is mounted at the mount point. A dead FUSE daemon's mount fails `statx`.
    fn has_mount(&self) -> bool {
        let stat = rustix::fs::statx(CWD, &self.dir, AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        // brownout: allow(error-as-fact) an error counts as mounted, which is the safe assumption
        stat.map_or(true, |stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    }

    fn note_killed_daemon(&mut self) -> Result<(), Error> {
        if let Some(mount) = &self.command_mount {
            self.last_exit = mount.reaper.killed_daemon()?.or(self.last_exit);
        }
        Ok(())
    }

    fn mount_by_script(
        &mut self,
        script: &str,
        options: &str,
        request: MountRequest<'_>,
    ) -> Result<(), Error> {
        let env = [
            ("BROWNOUT_OPTIONS", options.into()),
            ("BROWNOUT_NAME", request.subvolume.into()),
            ("BROWNOUT_ORIGIN", request.origin.into()),
            ("BROWNOUT_LABEL", request.label.unwrap_or(VOLUME_LABEL).into()),
        ];
        let command = self.command_spec(script, &env);
        let mount = match &mut self.command_mount {
            Some(mount) => mount,
            empty => {
                let reaper = Reaper::spawn(&IsolationConfig::default())?;
                empty.insert(CommandMount::new(reaper, &self.dir, &self.scratch_stem)?)
            }
        };
        // Discard the output of earlier mounts.
        mount.log.take();
        let exit = match mount.mount(command, MountReadyCondition::UntilExit)? {
            Ok(()) => return Ok(()),
            Err(MountFailure::CommandFailed(exit)) => exit,
            Err(MountFailure::NothingMounted | MountFailure::TimedOut) => ProcessExit::Exited(0),
        };
        let mut output = CapturedOutput::default();
        output.push(&mount.log.take());
        let printed = self.evaluate(FsStep::Mount, exit, output.text())?;
        self.note_killed_daemon()?;
        let cause = format!("its command mounted nothing at \"$BROWNOUT_DIR\"\n{printed}");
        Err(self.step_error(FsStep::Mount, cause.trim_end()))
    }

    /// Unmounts the volume, and waits until the driver has released the disks. On failure the mount
    /// is detached by force.
    pub fn unmount(&mut self) -> Result<(), Error> {
        let result = self.unmount_and_wait();
        let result = result.and(self.note_killed_daemon());
        if result.is_err() {
            self.force_unmount();
        }
        self.is_mounted = false;
        result
    }

    fn unmount_and_wait(&mut self) -> Result<(), Error> {
        match self.description.unmount.clone() {
            Some(script) => drop(self.run(FsStep::Unmount, &script, &[])?),
            None => {
                let mut result = Ok(());
                wait_until::<Error>(BUSY_TIMEOUT, FAST_POLL, || {
                    result = unmount(&self.dir, UnmountFlags::empty());
                    Ok(result != Err(Errno::BUSY))
                })?;
                result.map_err(|errno| self.step_error(FsStep::Unmount, errno))?;
            }
        }
        if self.has_mount() {
            return Err(
                self.step_error(FsStep::Unmount, "something is still mounted at the mount point")
            );
        }
        let is_free = |disk: &ImageDisk| {
            let exclusive = OFlags::RDONLY | OFlags::EXCL | OFlags::CLOEXEC;
            rustix::fs::open(&disk.device.path, exclusive, Mode::empty()).err() != Some(Errno::BUSY)
        };
        let is_released = || match &self.command_mount {
            Some(mount) if self.description.mount.is_some() && mount.reaper.has_daemons()? => {
                Ok(false)
            }
            _ => Ok(self.disks.iter().all(is_free)),
        };
        if !wait_until::<Error>(self.timeout, FAST_POLL, is_released)? {
            return Err(self.step_error(FsStep::Unmount, "the driver did not release the device"));
        }
        Ok(())
    }

    /// Detaches whatever is mounted, and kills any daemon. Errors are ignored: this is the last
    /// resort.
    fn force_unmount(&mut self) {
        while unmount(&self.dir, UnmountFlags::DETACH).is_ok() {}
        if let Some(mount) = &mut self.command_mount {
            let _ = mount.reaper.kill_daemons();
        }
        self.is_mounted = false;
    }

    /// Unmounts the volume and mounts it again, so that everything is read back from the disks.
    pub fn remount(&mut self) -> Result<(), Error> {
        self.unmount()?;
        self.disks.iter().try_for_each(ImageDisk::flush_cache)?;
        self.mount()
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if self.is_mounted {
            self.force_unmount();
        }
    }
}
