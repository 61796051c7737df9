//! Creates the engine's volumes, and runs the controls that every subcommand shares.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use brownout_block::{FsSpec, FsStep, ImageDisk, Volume, read_image};
use brownout_model::FileContent;
use brownout_process::heartbeat;
use brownout_sys::AtPath;

use crate::checks::{CHECKER_CONTROL, checker_control_result};
use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::{Error, Result};

/// The directory on a volume that tests work in. The root may have entries such as `lost+found`.
pub(crate) const WORK_DIR: &str = "work";

/// Calls `syncfs` on the filesystem that contains `dir`.
pub(crate) fn sync_volume(dir: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(dir)?)?)
}

/// Reads the user's image file at `path`.
pub(crate) fn load_image(path: &Path) -> Result<FileContent> {
    Ok(File::open(path).and_then(|file| read_image(&file)).at(path)?)
}

/// Unmounts `volume` and runs the filesystem checker on it.
pub(crate) fn unmount_and_check(volume: &mut Volume) -> Result<()> {
    volume.unmount()?;
    Ok(volume.run_checker()?)
}

impl FsEngine {
    /// The volume size for a test that needs `min_bytes`, unless the user gave `--size`.
    pub(crate) fn volume_size(&self, min_bytes: u64) -> u64 {
        self.plan.filesystem.size_for(&self.description, min_bytes)
    }

    /// Blames `cause` on the scratch directory, and not on the filesystem under test.
    pub(crate) fn scratch_error(&self, cause: io::Error) -> Error {
        self.sandbox.scratch_error(cause).into()
    }

    /// Fails unless the scratch directory has `bytes` free, plus a margin.
    pub(crate) fn require_scratch_space(&self, bytes: u64) -> Result<()> {
        let space = brownout_sys::free_space(self.sandbox.dir());
        let free = space.map_err(|cause| self.scratch_error(cause))?.bytes >> 20;
        let needed = (bytes >> 20) + 64;
        if free < needed { Err(Error::NoScratchSpace { needed, free }) } else { Ok(()) }
    }

    /// Creates a formatted, unmounted volume for a test that needs `min_bytes`.
    pub(crate) fn new_volume(&self, min_bytes: u64) -> Result<Volume> {
        self.format_volume(vec![self.new_disk(min_bytes)?])
    }

    pub(crate) fn new_disk(&self, min_bytes: u64) -> Result<ImageDisk> {
        let path = self.sandbox.unique_path("image");
        Ok(ImageDisk::create(&self.sandbox, &path, self.volume_size(min_bytes))?)
    }

    pub(crate) fn format_volume(&self, disks: Vec<ImageDisk>) -> Result<Volume> {
        let mut volume = Volume::new(&self.sandbox, &self.plan.filesystem, disks)?;
        volume.format()?;
        heartbeat();
        Ok(volume)
    }

    /// Builds an image of the read-only `filesystem` from the directory `tree`.
    pub(crate) fn pack(&self, filesystem: &FsSpec, tree: &Path) -> Result<Volume> {
        Ok(Volume::pack(&self.sandbox, filesystem, tree, &self.sandbox.unique_path("image"))?)
    }

    /// Finds another filesystem by name, and gives it the timeout of the filesystem under test.
    pub(crate) fn find_filesystem(&self, name: &str) -> Result<FsSpec> {
        Ok(FsSpec { limit: self.plan.filesystem.limit, ..FsSpec::find(name)? })
    }

    /// The control for a read-only filesystem: an image of one file must pass the checker's control
    /// and mount.
    pub(crate) fn packing_control(&self) -> Result<()> {
        let tree = self.sandbox.make_dir("tree")?;
        fs::write(tree.join("probe"), "probe").map_err(|cause| self.scratch_error(cause))?;
        let mut volume = self.pack(&self.plan.filesystem, &tree)?;
        self.checker_control(&mut volume, CHECKER_CONTROL)?;
        volume.mount()?;
        Ok(volume.unmount()?)
    }

    /// The control for a writable filesystem: the empty `volume` must mount, accept a file,
    /// unmount, and pass the checker's control.
    pub(crate) fn mount_control(&self, mut volume: Volume) -> Result<Volume> {
        volume.mount()?;
        let probe = volume.dir.join("probe");
        fs::write(&probe, "probe").during(FsStep::FirstWrite)?;
        fs::remove_file(&probe).during(FsStep::FirstWrite)?;
        volume.unmount()?;
        self.checker_control(&mut volume, CHECKER_CONTROL)?;
        Ok(volume)
    }

    /// The checker's control: it must accept `volume`, and reject a copy with damaged headers.
    pub(crate) fn checker_control(&self, volume: &mut Volume, id: &str) -> Result<()> {
        if let Some(shallow) = volume.verify_checker(&self.sandbox)? {
            self.check(shallow);
        }
        self.check(checker_control_result(id, &volume.description, volume.disks.len()));
        Ok(())
    }
}
