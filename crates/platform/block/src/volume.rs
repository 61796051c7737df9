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
use crate::description::MultiDeviceCommands;
use crate::{
    CommandMount, DiskFaults, Error, FsDescription, FsSpec, FsStep, ImageDisk, MountSandbox,
    VOLUME_LABEL, checker,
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
        spec: &FsSpec,
        disks: Vec<ImageDisk>,
    ) -> Result<Self, Error> {
        let description = spec.description()?;
        if spec.hardware != DiskFaults::default() && !description.may_mount_damaged() {
            return Err(Error::NeedsGuest);
        }

        Ok(Self {
            reaper: Reaper::spawn(&IsolationConfig::default())?,
            command_mount: None,
            description,
            disks,
            dir: sandbox.make_dir("mount")?,
            scratch_stem: sandbox.unique_path("daemon"),
            timeout: spec.limit,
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
        let image = File::options().read(true).write(true).open(image)?;
        this.disks.push(ImageDisk::from_file(sandbox, image, false)?);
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
        self.run(FsStep::Pack, &script, &env).map(drop)
    }

    /// The commands for a filesystem that spans several devices, if this volume has several.
    fn multi_device(&self) -> Option<&MultiDeviceCommands> {
        self.description.devices.as_ref().filter(|_| self.disks.len() > 1)
    }

    fn command_spec(&self, script: &str, env: &[(&str, OsString)]) -> CommandSpec {
        let path = |disk: &ImageDisk| disk.device.path.display().to_string();
        let devices: Vec<String> = self.disks.iter().map(path).collect();
        let base_env = [
            ("BROWNOUT_DEVICE", devices.first().cloned().unwrap_or_default().into()),
            ("BROWNOUT_DEVICES", devices.join(" ").into()),
            ("BROWNOUT_DIR", self.dir.clone().into()),
            ("BROWNOUT_LABEL", VOLUME_LABEL.into()),
        ];
        let env = base_env.iter().chain(env).map(|(name, value)| (name.into(), value.clone()));
        CommandSpec {
            argv: ["sh", "-c", script].map(OsString::from).into(),
            cwd: ".".into(),
            env: env.collect(),
            timeout: self.timeout,
            keep_daemons: false,
        }
    }

    /// Records how the command for `step` ended, and returns its `output` if it succeeded.
    fn evaluate(
        &mut self,
        step: FsStep,
        exit: ProcessExit,
        output: String,
    ) -> Result<String, Error> {
        self.last_exit = Some(exit);
        if exit.is_success() {
            return Ok(output);
        }
        let output = output.trim().to_owned();
        if let ProcessExit::Exited(126 | 127) = exit {
            let unknown = "the program, or correct the command";
            let package = self.description.package.as_deref().unwrap_or(unknown).to_owned();
            return Err(Error::MissingProgram { step, package, output });
        }
        Err(Error::step_failed(step, format!("its command {exit}\n{output}").trim_end()))
    }

    /// Runs the shell `script` with the volume's `BROWNOUT_*` variables and `env`, and returns its
    /// output. `step` names the script in errors.
    pub fn run(
        &mut self,
        step: FsStep,
        script: &str,
        env: &[(&str, OsString)],
    ) -> Result<String, Error> {
        let result = self.reaper.run(&self.command_spec(script, env))?;
        self.evaluate(step, result.exit, result.output)
    }

    /// Formats the disks with an empty filesystem.
    pub fn format(&mut self) -> Result<(), Error> {
        let multi_device = self.multi_device().map(|devices| devices.mkfs.clone());
        let Some(script) = multi_device.or(self.description.mkfs.clone()) else {
            return Err(Error::ReadOnly(self.description.name.clone()));
        };
        self.run(FsStep::Mkfs, &script, &[])?;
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
        let output = self.run(FsStep::Check, &script, &[("LC_ALL", "C".into())])?;
        let Some(line) = checker::reported_damage(&script, &output) else { return Ok(()) };
        let problem = "its command exited with status 0, but reported damage";
        let detail = format!("{problem}: {}\n{}", line.trim(), output.trim());
        Err(Error::step_failed(FsStep::Check, detail))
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
        description.verify_checker_rejects(&before, |_, images| {
            let mut copies = Vec::new();
            for image in images {
                let copy = ImageDisk::in_memory(sandbox, image.size())?;
                copy.load(&image)?;
                copies.push(copy);
            }
            self.checker_accepts(copies)
        })
    }

    /// Whether the checker accepts `disks` in place of the volume's own.
    fn checker_accepts(&mut self, disks: Vec<ImageDisk>) -> Result<bool, Error> {
        let originals = std::mem::replace(&mut self.disks, disks);
        let checked = self.run_checker();
        self.disks = originals;
        match checked {
            Ok(()) => Ok(true),
            Err(Error::StepFailed { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
