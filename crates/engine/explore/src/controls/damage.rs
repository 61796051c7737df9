//! Makes damaged copies of a file tree, which the controls use to show that a check can fail.

use brownout_base::{Rng, Seed};
use brownout_model::{ByteSpan, FileContent, FileTree, Inode};

/// Garbage is written in chunks of this size, which all share one buffer.
const GARBAGE_BYTES: u64 = 1 << 16;
/// The maximum number of files that [`slightly_damaged`] damages, one at a time.
const MAX_DAMAGED_FILES: usize = 8;

/// A copy of `tree` in which the data directory and each extra directory is empty.
pub(crate) fn emptied(tree: &FileTree) -> FileTree {
    if !tree.extra_dirs().is_empty() {
        let mut damaged = tree.clone();
        for (_, dentry, _) in tree.paths() {
            if !dentry.name.is_extra_dir() {
                damaged.set_entry(&dentry, None);
            }
        }
        return damaged;
    }
    FileTree::new(tree.node(Inode::ROOT).map(|root| (*root.attrs).clone()).unwrap_or_default())
}

/// A copy of `tree` in which every stored byte is garbage. Empty files get one byte of garbage.
pub(crate) fn garbled(tree: &FileTree) -> FileTree {
    let garbage = bytes::Bytes::from(Rng::new(Seed(0), "control").bytes(GARBAGE_BYTES as usize));
    let mut damaged = tree.clone();
    for (_, inode, content) in tree.files() {
        let mut garbled = FileContent::default();
        let head = ByteSpan::at(0, content.size().clamp(1, GARBAGE_BYTES));
        let runs = [head].into_iter().chain(content.nonzero_runs());
        for piece in runs.flat_map(|run| run.chunks(GARBAGE_BYTES)) {
            garbled.write(piece.start, &garbage.slice(..piece.len() as usize));
        }
        garbled.set_size(content.size().max(1));
        damaged.set_content(inode, garbled);
    }
    damaged
}

/// A copy of `tree` in which every file is all zeros, as when a crash keeps a file's size but loses
/// its data.
pub(crate) fn zeroed(tree: &FileTree) -> FileTree {
    let mut damaged = tree.clone();
    for (_, inode, content) in tree.files() {
        let mut zeros = FileContent::default();
        zeros.set_size(content.size());
        damaged.set_content(inode, zeros);
    }
    damaged
}

/// Copies of `tree` that each have one file emptied or one bit flipped, with descriptions.
pub(crate) fn slightly_damaged(tree: &FileTree) -> Vec<(String, FileTree)> {
    let files = tree.files().filter(|(.., content)| content.size() > 0);
    let mut damaged = Vec::new();
    for (path, inode, content) in files.take(MAX_DAMAGED_FILES) {
        let mut add = |damage: String, content: FileContent| {
            let mut tree = tree.clone();
            tree.set_content(inode, content);
            damaged.push((damage, tree));
        };
        for at in [0, content.size() / 2, content.size() - 1] {
            let (mut wrong, mut byte) = (content.clone(), content.read(ByteSpan::at(at, 1)));
            byte[0] ^= 4;
            wrong.write(at, &byte.into());
            add(format!("a flipped bit in {path}"), wrong);
        }
        add(format!("{path} emptied"), FileContent::default());
    }
    damaged
}
