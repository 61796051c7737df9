//! Keeps the controls from damaging what the workload leaves untouched in an extra directory.
//!
//! Such a directory is the user's own, and may hold the check's script. A check that fails because
//! its script is damaged has not shown that it can detect damaged data.

use std::collections::HashSet;

use brownout_model::{Dentry, FileTree, Inode, Timeline};

/// The entries of the extra directories that are the same throughout a trace.
#[derive(Default)]
pub(super) struct UntouchedFiles(Vec<(Dentry, Inode)>);

impl UntouchedFiles {
    pub(super) fn new(timeline: &Timeline) -> Self {
        let start = &timeline.trace().start;
        if start.extra_dirs().is_empty() {
            return Self::default();
        }
        let (mut written, mut renamed) = (HashSet::new(), HashSet::new());
        for op in timeline.ops() {
            written.extend(timeline.change(op).written_inode());
            renamed.extend(timeline.change(op).dentries());
        }
        let mut entries = Vec::new();
        for (path, dentry, inode) in start.paths() {
            if path.is_in_extra_dir() && !written.contains(&inode) && !renamed.contains(&dentry) {
                entries.push((dentry, inode));
            }
        }
        Self(entries)
    }

    /// Undoes any damage to these files in `tree`, which derives from `start`.
    pub(super) fn restore(&self, tree: &mut FileTree, start: &FileTree) {
        for (dentry, inode) in &self.0 {
            if tree.entry(dentry).is_none() {
                tree.set_entry(dentry, Some(*inode));
            }
            if let Some(content) = start.content(*inode)
                && tree.content(*inode).is_some_and(|now| now.digest() != content.digest())
            {
                tree.set_content(*inode, content.clone());
            }
        }
    }
}
