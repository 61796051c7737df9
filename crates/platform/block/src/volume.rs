//! Makes, mounts and checks a filesystem, as its description says.

mod mounting;

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_base::Check;
use brownout_model::Content;
use brownout_process::{Job, Keeper, Outcome};
use brownout_sys::{Ending, Isolation};

pub use self::mounting::Access;
use crate::{Description, Disk, Dock, Error, Filesystem, Hardware, LABEL, checker};

/// A filesystem's disks and its mount point. Dropping it unmounts it.
pub struct Volume {
    /// What it is.
    pub description: Description,
    /// One, or as many as the description's `devices` has.
    pub disks: Vec<Disk>,
    /// Where it is mounted.
    pub dir: PathBuf,
    /// How its last command ended, or its daemon if that was killed.
    pub last_ending: Option<Ending>,
    /// Whether a failure quotes the kernel's log, which takes long to read.
    pub quotes_kernel: bool,
    /// What the mount command, and its daemon, have printed.
    said: PathBuf,
    limit: Duration,
    is_mounted: bool,
    keeper: Keeper,
    /// It has what a mount command leaves running.
    daemon: Option<Keeper>,
}

impl Volume {
    /// Nothing is made or mounted yet.
    pub fn new(dock: &Dock, filesystem: &Filesystem, disks: Vec<Disk>) -> Result<Self, Error> {
        let description = filesystem.describe()?;
        if filesystem.hardware != Hardware::default() && !description.takes_damage() {
            return Err(Error::NeedsGuest);
        }
        let has_commands = description.mount.is_some()
            || description.subvolumes.is_some()
            || description.devices.is_some();
        Ok(Self {
            keeper: Keeper::start(&Isolation::default())?,
            daemon: has_commands.then(|| Keeper::start(&Isolation::default())).transpose()?,
            description,
            disks,
            dir: dock.make_dir("mount")?,
            said: dock.path("said"),
            limit: filesystem.limit,
            last_ending: None,
            quotes_kernel: true,
            is_mounted: false,
        })
    }

    /// A read-only filesystem that holds a copy of `tree`, in the new file `image`.
    pub fn pack(
        dock: &Dock,
        filesystem: &Filesystem,
        tree: &Path,
        image: &Path,
    ) -> Result<Self, Error> {
        let mut this = Self::new(dock, filesystem, Vec::new())?;
        this.pack_into(tree, image)?;
        this.disks.push(Disk::over(
            dock,
            File::options().read(true).write(true).open(image)?,
            false,
        )?);
        Ok(this)
    }

    /// Has its first disk, which is read-only to its driver, hold a copy of `tree`.
    pub fn pack_in_place(&mut self, dock: &Dock, tree: &Path) -> Result<(), Error> {
        let image = dock.path("image");
        self.pack_into(tree, &image)?;
        let mut device = File::options().write(true).open(&self.disks[0].device.path)?;
        Ok(std::io::copy(&mut File::open(image)?, &mut device).map(drop)?)
    }

    fn pack_into(&mut self, tree: &Path, image: &Path) -> Result<(), Error> {
        let script = self.description.pack.clone().unwrap_or_default();
        let env = [("BROWNOUT_DIR", tree.into()), ("BROWNOUT_DEVICE", image.into())];
        self.run("pack", &script, &env).map(drop)
    }

    /// The device nodes of its disks.
    fn devices(&self) -> Vec<String> {
        self.disks.iter().map(|disk| disk.device.path.display().to_string()).collect()
    }

    fn job(&self, script: &str, env: &[(&str, OsString)]) -> Job {
        let devices = self.devices();
        let usual = [
            ("BROWNOUT_DEVICE", devices.first().cloned().unwrap_or_default().into()),
            ("BROWNOUT_DEVICES", devices.join(" ").into()),
            ("BROWNOUT_DIR", self.dir.clone().into()),
            ("BROWNOUT_LABEL", LABEL.into()),
        ];
        Job {
            argv: ["sh", "-c", script].map(OsString::from).into(),
            cwd: ".".into(),
            env: usual
                .iter()
                .chain(env)
                .map(|(name, value)| (name.into(), value.clone()))
                .collect(),
            limit: self.limit,
            spare_descendants: false,
        }
    }

    fn judge(
        &mut self,
        step: &'static str,
        Outcome { ending, output, .. }: Outcome,
    ) -> Result<String, Error> {
        let said = output.trim().to_owned();
        self.last_ending = Some(ending);
        match ending {
            Ending::Exited(0) => Ok(output),
            Ending::Exited(126 | 127) => Err(Error::Missing {
                step,
                package: self
                    .description
                    .package
                    .clone()
                    .unwrap_or("it, or correct the command".to_owned()),
                said,
            }),
            _ => Err(Error::Step {
                step,
                said: format!("its command {ending}\n{said}").trim_end().to_owned(),
            }),
        }
    }

    /// Runs `script`, with the volume and `env` in its environment, and returns what it printed.
    pub fn run(
        &mut self,
        step: &'static str,
        script: &str,
        env: &[(&str, OsString)],
    ) -> Result<String, Error> {
        let outcome = self.keeper.run(&self.job(script, env))?;
        self.judge(step, outcome)
    }

    /// Makes an empty filesystem.
    pub fn format(&mut self) -> Result<(), Error> {
        let several = self
            .description
            .devices
            .as_ref()
            .filter(|_| self.disks.len() > 1)
            .map(|devices| devices.mkfs.clone());
        let script = several
            .or(self.description.mkfs.clone())
            .ok_or_else(|| Error::ReadOnly(self.description.name.clone()))?;
        self.run("mkfs", &script, &[])?;
        self.disks.iter().try_for_each(Disk::settle)
    }

    /// Mounts `image`, in the place of what its first disk held.
    pub fn show(&mut self, image: &Content) -> Result<(), Error> {
        self.disks[0].load(image)?;
        self.mount()
    }

    /// Requires the checker, if there is one, to accept the volume, which is not mounted.
    pub fn check(&mut self) -> Result<(), Error> {
        let Some(script) = self.description.check.clone() else { return Ok(()) };
        // Its messages must not be translated.
        let output = self.run("check", &script, &[("LC_ALL", "C".into())])?;
        match checker::reported_damage(&script, &output) {
            Some(line) => Err(Error::Step {
                step: "check",
                said: format!(
                    "its command exited with status 0, but reported damage: {}\n{}",
                    line.trim(),
                    output.trim()
                ),
            }),
            None => Ok(()),
        }
    }

    /// Requires the checker to accept the volume without changing it, and to reject a copy whose headers are destroyed.
    /// Returns a could-not-run check if it accepts a copy in which everything else is destroyed.
    pub fn try_checker(&mut self, dock: &Dock) -> Result<Option<Check>, Error> {
        if !self.description.has_checker() {
            return Ok(None);
        }
        let read = |disk: &Disk| disk.settle().and_then(|()| disk.content());
        let before: Vec<Content> = self.disks.iter().map(read).collect::<Result<_, _>>()?;
        self.check()?;
        for (disk, before) in self.disks.iter().zip(&before) {
            if read(disk)?.digest() != before.digest() {
                return Err(Error::CheckerWrites);
            }
        }
        let beheaded = before.iter().map(|image| self.description.beheaded(image)).collect();
        if self.accepts(dock, beheaded)? {
            return Err(Error::BlindChecker);
        }
        let gutted = before.iter().map(|image| self.description.gutted(image)).collect();
        let Some(gutted) = gutted else { return Ok(None) };
        Ok(self.accepts(dock, gutted)?.then(|| self.description.shallow_checker()))
    }

    /// Whether the checker accepts other disks, which hold `images`.
    fn accepts(&mut self, dock: &Dock, images: Vec<Content>) -> Result<bool, Error> {
        let copy = |image: &Content| {
            let copy = Disk::in_memory(dock, image.size())?;
            copy.load(image).map(|()| copy)
        };
        let copies = images.iter().map(copy).collect::<Result<_, Error>>()?;
        let originals = std::mem::replace(&mut self.disks, copies);
        let checked = self.check();
        self.disks = originals;
        match checked {
            Ok(()) => Ok(true),
            Err(Error::Step { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
