//! Formats, mounts and checks a filesystem by running the commands in its description.

mod mounting;

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::Check;
use brownout_model::FileContent;
use brownout_process::{CommandSpec, Reaper};
use brownout_sys::{IsolationConfig, ProcessExit};

pub use self::mounting::MountRequest;
use crate::{
    CommandMount, DiskFaults, Error, FsDescription, FsSpec, ImageDisk, MountSandbox, VOLUME_LABEL,
    checker,
};

/// A filesystem on its disks, with a mount point. Dropping the volume unmounts it.
pub struct Volume {
    /// The description of the volume's filesystem.
    pub description: FsDescription,
    /// The volume's disks: one, or the number in the description's `devices` table.
    pub disks: Vec<ImageDisk>,
    /// The mount point.
    pub dir: PathBuf,
    /// How the last command ended, or how the FUSE daemon ended if a signal killed it.
    pub last_exit: Option<ProcessExit>,
    /// Whether mount and unmount errors quote the kernel's log, which is slow to read.
    pub quotes_kernel_log: bool,
    /// The start of the paths of the scratch files of `command_mount`.
    scratch_stem: PathBuf,
    timeout: Duration,
    is_mounted: bool,
    reaper: Reaper,
    /// Runs mount commands and owns their daemon. It is created for the first such command.
    command_mount: Option<CommandMount>,
}

impl Volume {
    /// Creates a volume on `disks`, without formatting or mounting it.
    pub fn new(
        sandbox: &MountSandbox,
        filesystem: &FsSpec,
        disks: Vec<ImageDisk>,
    ) -> Result<Self, Error> {
        let description = filesystem.description()?;
        if filesystem.hardware != DiskFaults::default() && !description.may_mount_damaged() {
            return Err(Error::NeedsGuest);
        }

        Ok(Self {
            reaper: Reaper::spawn(&IsolationConfig::default())?,
            command_mount: None,
            description,
            disks,
            dir: sandbox.make_dir("mount")?,
            scratch_stem: sandbox.unique_path("daemon"),
            timeout: filesystem.limit,
            last_exit: None,
            quotes_kernel_log: true,
            is_mounted: false,
        })
    }

    /// Builds a read-only filesystem that contains a copy of `tree`, in the new file `image`.
    pub fn pack(
        sandbox: &MountSandbox,
        filesystem: &FsSpec,
        tree: &Path,
        image: &Path,
    ) -> Result<Self, Error> {
        let mut this = Self::new(sandbox, filesystem, Vec::new())?;
        this.pack_into(tree, image)?;
        this.disks.push(ImageDisk::from_file(
            sandbox,
            File::options().read(true).write(true).open(image)?,
            false,
        )?);
        Ok(this)
    }

    /// Builds a read-only filesystem that contains a copy of `tree`, on the volume's first disk.
    pub fn pack_in_place(&mut self, sandbox: &MountSandbox, tree: &Path) -> Result<(), Error> {
        let image = sandbox.unique_path("image");
        self.pack_into(tree, &image)?;
        let mut device = File::options().write(true).open(&self.disks[0].device.path)?;
        Ok(std::io::copy(&mut File::open(image)?, &mut device).map(drop)?)
    }

    fn pack_into(&mut self, tree: &Path, image: &Path) -> Result<(), Error> {
        let script = self.description.pack.clone().unwrap_or_default();
        let env = [("BROWNOUT_DIR", tree.into()), ("BROWNOUT_DEVICE", image.into())];
        self.run("pack", &script, &env).map(drop)
    }

    /// The device paths of the volume's disks.
    fn devices(&self) -> Vec<String> {
        self.disks.iter().map(|disk| disk.device.path.display().to_string()).collect()
    }

    fn command_spec(&self, script: &str, env: &[(&str, OsString)]) -> CommandSpec {
        let devices = self.devices();
        let base_env = [
            ("BROWNOUT_DEVICE", devices.first().cloned().unwrap_or_default().into()),
            ("BROWNOUT_DEVICES", devices.join(" ").into()),
            ("BROWNOUT_DIR", self.dir.clone().into()),
            ("BROWNOUT_LABEL", VOLUME_LABEL.into()),
        ];
        CommandSpec {
            argv: ["sh", "-c", script].map(OsString::from).into(),
            cwd: ".".into(),
            env: base_env
                .iter()
                .chain(env)
                .map(|(name, value)| (name.into(), value.clone()))
                .collect(),
            timeout: self.timeout,
            keep_daemons: false,
        }
    }

    fn evaluate(
        &mut self,
        step: &'static str,
        exit: ProcessExit,
        output: String,
    ) -> Result<String, Error> {
        let trimmed = output.trim().to_owned();
        self.last_exit = Some(exit);
        match exit {
            ProcessExit::Exited(0) => Ok(output),
            ProcessExit::Exited(126 | 127) => Err(Error::MissingProgram {
                step,
                package: self
                    .description
                    .package
                    .clone()
                    .unwrap_or("the program, or correct the command".to_owned()),
                output: trimmed,
            }),
            _ => Err(Error::StepFailed {
                step,
                detail: format!("its command {exit}\n{trimmed}").trim_end().to_owned(),
            }),
        }
    }

    /// Runs the shell `script` with the volume's `BROWNOUT_*` variables and `env`, and returns its
    /// output. `step` names the script in errors.
    pub fn run(
        &mut self,
        step: &'static str,
        script: &str,
        env: &[(&str, OsString)],
    ) -> Result<String, Error> {
        let result = self.reaper.run(&self.command_spec(script, env))?;
        self.evaluate(step, result.exit, result.output)
    }

    /// Formats the disks with an empty filesystem.
    pub fn format(&mut self) -> Result<(), Error> {
        let multi_device = self
            .description
            .devices
            .as_ref()
            .filter(|_| self.disks.len() > 1)
            .map(|devices| devices.mkfs.clone());
        let script = multi_device
            .or(self.description.mkfs.clone())
            .ok_or_else(|| Error::ReadOnly(self.description.name.clone()))?;
        self.run("mkfs", &script, &[])?;
        self.disks.iter().try_for_each(ImageDisk::flush_cache)
    }

    /// Replaces the contents of the first disk with `image`, and mounts it.
    pub fn mount_image(&mut self, image: &FileContent) -> Result<(), Error> {
        self.disks[0].load(image)?;
        self.mount()
    }

    /// Runs the description's checker, if any, on the unmounted volume. Fails if it finds damage.
    pub fn run_checker(&mut self) -> Result<(), Error> {
        let Some(script) = self.description.check.clone() else { return Ok(()) };
        // The output is matched against English phrases, so turn translation off.
        let output = self.run("check", &script, &[("LC_ALL", "C".into())])?;
        match checker::reported_damage(&script, &output) {
            Some(line) => Err(Error::StepFailed {
                step: "check",
                detail: format!(
                    "its command exited with status 0, but reported damage: {}\n{}",
                    line.trim(),
                    output.trim()
                ),
            }),
            None => Ok(()),
        }
    }

    /// Tests the checker itself. It must accept this volume without changing it, and must reject a
    /// copy with corrupt headers.
    ///
    /// Returns a could-not-run check if the checker accepts a copy that has only its headers left.
    pub fn verify_checker(&mut self, sandbox: &MountSandbox) -> Result<Option<Check>, Error> {
        if !self.description.has_checker() {
            return Ok(None);
        }
        let read = |disk: &ImageDisk| disk.flush_cache().and_then(|()| disk.content());
        let before: Vec<FileContent> = self.disks.iter().map(read).collect::<Result<_, _>>()?;
        self.run_checker()?;
        for (disk, before) in self.disks.iter().zip(&before) {
            if read(disk)?.digest() != before.digest() {
                return Err(Error::CheckerWrites);
            }
        }
        let description = self.description.clone();
        description
            .verify_checker_rejects(&before, |_, images| self.checker_accepts(sandbox, images))
    }

    /// Whether the checker accepts temporary disks that hold `images`.
    fn checker_accepts(
        &mut self,
        sandbox: &MountSandbox,
        images: Vec<FileContent>,
    ) -> Result<bool, Error> {
        let copy = |image: &FileContent| {
            let copy = ImageDisk::in_memory(sandbox, image.size())?;
            copy.load(image).map(|()| copy)
        };
        let copies = images.iter().map(copy).collect::<Result<_, Error>>()?;
        let originals = std::mem::replace(&mut self.disks, copies);
        let checked = self.run_checker();
        self.disks = originals;
        match checked {
            Ok(()) => Ok(true),
            Err(Error::StepFailed { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
