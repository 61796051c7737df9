//! Damaged copies of a tree, for trying out a check.

use brownout_base::{Random, Seed};
use brownout_model::{Content, Inode, Span, Tree};

/// Garbage is written in pieces of this size, which all share one buffer.
const GARBAGE_BYTES: u64 = 1 << 16;
/// The most files that are damaged one at a time.
const MOST_SINGLED_OUT: usize = 8;

/// `tree` with nothing in it.
pub(crate) fn emptied(tree: &Tree) -> Tree {
    Tree::new(tree.node(Inode::ROOT).map(|root| (*root.attrs).clone()).unwrap_or_default())
}

/// `tree` with garbage for every stored byte, and in every empty file.
pub(crate) fn garbled(tree: &Tree) -> Tree {
    let garbage = bytes::Bytes::from(Random::new(Seed(0), "control").bytes(GARBAGE_BYTES as usize));
    let mut damaged = tree.clone();
    for (_, _, inode) in tree.paths() {
        let Some(content) = tree.content(inode) else { continue };
        let mut wrecked = Content::default();
        let head = Span::at(0, content.size().clamp(1, GARBAGE_BYTES));
        for piece in
            [head].into_iter().chain(content.stored()).flat_map(|run| run.chunks(GARBAGE_BYTES))
        {
            wrecked.write(piece.start, &garbage.slice(..piece.len() as usize));
        }
        wrecked.set_size(content.size().max(1));
        damaged.set_content(inode, wrecked);
    }
    damaged
}

/// `tree` with zeros in every file, as a crash leaves one whose size arrived without its bytes.
pub(crate) fn zeroed(tree: &Tree) -> Tree {
    let mut damaged = tree.clone();
    for (_, _, inode) in tree.paths() {
        if let Some(content) = tree.content(inode) {
            let mut zeros = Content::default();
            zeros.set_size(content.size());
            damaged.set_content(inode, zeros);
        }
    }
    damaged
}

/// `tree` with one file emptied, or with one wrong bit, each with its description.
pub(crate) fn slightly_damaged(tree: &Tree) -> Vec<(String, Tree)> {
    let files = tree
        .paths()
        .into_iter()
        .filter_map(|(path, _, inode)| Some((path, inode, tree.content(inode)?)));
    let mut damaged = Vec::new();
    for (path, inode, content) in
        files.filter(|(.., content)| content.size() > 0).take(MOST_SINGLED_OUT)
    {
        let flipped = [0, content.size() / 2, content.size() - 1].map(|at| {
            let (mut wrong, mut byte) = (content.clone(), content.read(Span::at(at, 1)));
            byte[0] ^= 4;
            wrong.write(at, &byte.into());
            (format!("a wrong bit in {path}"), wrong)
        });
        for (damage, content) in
            flipped.into_iter().chain([(format!("{path} emptied"), Content::default())])
        {
            let mut tree = tree.clone();
            tree.set_content(inode, content);
            damaged.push((damage, tree));
        }
    }
    damaged
}
