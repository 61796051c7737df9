//! Makes a scratch directory hold one tree after another, whatever is done to it in between.
//!
//! It remembers the last tree and hears from inotify what has been touched since, so the next costs
//! what differs. Whatever it is not sure of, it reads and compares. No link is followed: each
//! directory is known to be one before anything under it is touched, and nothing else is running.

mod files;
mod pass;
mod watch;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use brownout_model::{Node, Tree, TreePath};
use rangemap::RangeSet;

pub use self::files::remove;
use self::watch::{Touches, Watch};
use crate::{Identity, modified};

/// An audit is put off until this many times its cost has passed.
const AUDIT_SPACING: u32 = 30;

/// For each real file that was written, all the offsets that may have been.
pub type Written = HashMap<Identity, RangeSet<u64>>;

/// A scratch directory, and what it is known to hold.
pub struct Mirror {
    root: PathBuf,
    /// The time that files get when a tree leaves theirs to the clock.
    now: i64,
    held: Option<Tree>,
    /// There is none where inotify is not to be had, or has been seen to miss a change.
    watch: Option<Watch>,
    /// Whether a store through a mapping always changes a file's time here. On tmpfs it need not.
    times_tell: bool,
    written: Option<Written>,
    next_audit: Instant,
    /// How long the last tree spent on finding what had been written in files that were still there.
    pub search_time: Duration,
}

impl Mirror {
    /// One for `root`, which may hold anything.
    pub fn new(root: &Path) -> Self {
        let disk = rustix::fs::statfs(root).map(|disk| disk.f_type);
        Self {
            root: root.to_owned(),
            now: crate::now(),
            held: None,
            watch: Watch::new().ok(),
            times_tell: matches!(
                disk,
                Ok(libc::EXT4_SUPER_MAGIC | libc::XFS_SUPER_MAGIC | libc::BTRFS_SUPER_MAGIC)
            ),
            written: None,
            next_audit: Instant::now(),
            search_time: Duration::ZERO,
        }
    }

    /// The directory.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Says that since the last tree, files have been written only as `written` has it.
    pub fn note_written(&mut self, written: Written) {
        self.written = Some(written);
    }

    /// Makes the directory hold `tree`.
    pub fn lay_out(&mut self, tree: &Tree) -> io::Result<()> {
        let touches = self.watch.as_mut().map(Watch::drain).transpose()?.unwrap_or_default();
        let held = self
            .held
            .take()
            .filter(|held| self.watch.is_some() && self.passes_audit(held, &touches));
        self.search_time = Duration::ZERO;
        pass::run(self, held.as_ref(), tree, &touches)?;
        self.watch.as_mut().map(Watch::drain).transpose()?;
        (self.held, self.written) = (Some(tree.clone()), None);
        Ok(())
    }

    fn real(&self, path: &TreePath) -> PathBuf {
        // Joining nothing would add a `/`, which has a link followed.
        if path.as_bytes().is_empty() {
            self.root.clone()
        } else {
            self.root.join(OsStr::from_bytes(path.as_bytes()))
        }
    }

    fn time_of(&self, node: &Node) -> i64 {
        node.attrs.modified.filter(|_| !node.written).unwrap_or(self.now)
    }

    /// Whether the files that were not heard of are as they were left, if it is time to look.
    /// A write through a hard link from outside is not heard of.
    fn passes_audit(&mut self, held: &Tree, touches: &Touches) -> bool {
        let started = Instant::now();
        if started < self.next_audit {
            return true;
        }
        let links = held.hard_links();
        let passes = held.paths().iter().all(|(path, _, inode)| {
            let Some((node, content)) = held.node(*inode).zip(held.content(*inode)) else {
                return true;
            };
            let as_left = |found: fs::Metadata| {
                // Some filesystems keep whole seconds.
                found.size() == content.size()
                    && (modified(&found) == self.time_of(node)
                        || (found.mtime_nsec() == 0
                            && found.mtime() == self.time_of(node) / 1_000_000_000))
            };
            let names = links.get(inode).map_or(std::slice::from_ref(path), Vec::as_slice);
            // brownout: allow(error-as-fact) an ordinary user may be unable to look, which says nothing either way
            names.iter().any(|name| is_under(touches, name))
                || fs::symlink_metadata(self.real(path)).ok().is_none_or(as_left)
        });
        self.next_audit = Instant::now() + started.elapsed() * AUDIT_SPACING;
        self.watch.take_if(|_| !passes);
        passes
    }
}

/// `path`, then the directories above it.
fn lineage(path: &TreePath) -> impl Iterator<Item = TreePath> + use<> {
    std::iter::successors(Some(path.clone()), |path| path.name().map(|_| path.parent()))
}

/// Whether `path`, or a directory above it, has been touched.
fn is_under(touches: &Touches, path: &TreePath) -> bool {
    !touches.is_empty() && lineage(path).any(|path| touches.contains_key(&path))
}

#[cfg(test)]
mod tests;
