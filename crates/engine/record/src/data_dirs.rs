//! The directories that a recording covers: the data directory, and any extra directories.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use brownout_dirtree::TreeLocation;
use brownout_model::{FileTree, Inode};

use crate::tracee::if_exists;

/// Where the recorded tree is. The two views differ if the tracees have a mount namespace.
#[derive(Clone, Debug)]
pub struct DataDirs {
    /// Our own paths to the directories, which are scratch space.
    pub real: TreeLocation,
    /// The paths at which the tracees see the directories.
    pub seen: TreeLocation,
}

impl DataDirs {
    /// One directory, which the tracees see at the same path as we do.
    pub fn single(dir: &Path) -> Self {
        Self { real: TreeLocation::new(dir), seen: TreeLocation::new(dir) }
    }
}

/// What the recorder knows of the places that the recorded directories are in.
pub(crate) struct TraceeDirs {
    /// The paths at which the tracees see the directories.
    pub(crate) seen: TreeLocation,
    /// The device that the data directory is on.
    pub(crate) device: u64,
    /// The root of each directory in use, and the device that it would be on without brownout.
    roots: Vec<(Inode, u64)>,
}

impl TraceeDirs {
    /// Describes `dirs`, which hold `tree`, for programs whose working directory is `cwd`.
    pub(crate) fn new(dirs: &DataDirs, tree: &FileTree, cwd: &Path) -> io::Result<Self> {
        let device = fs::metadata(&dirs.real.root)?.dev();
        let mut roots = Vec::new();
        if cwd == dirs.seen.root {
            roots.push((Inode::ROOT, device));
        }
        for (name, original) in &dirs.seen.extra_dirs {
            // The original of a stored recording's directory may be gone.
            for path in original.ancestors() {
                if let Some(metadata) = if_exists(fs::metadata(path))? {
                    roots.extend(tree.child(Inode::ROOT, name).map(|root| (root, metadata.dev())));
                    break;
                }
            }
        }
        Ok(Self { seen: dirs.seen.clone(), device, roots })
    }

    pub(crate) fn has_extra(&self) -> bool {
        !self.seen.extra_dirs.is_empty()
    }

    /// The roots of the directories that `syncfs` covers, given an outside file on `device`.
    pub(crate) fn roots_on(&self, device: u64) -> Vec<Inode> {
        self.roots.iter().filter(|(_, own)| *own == device).map(|(root, _)| *root).collect()
    }
}
