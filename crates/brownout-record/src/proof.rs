//! The recorder's own check: the tree that the trace implies must be the tree that is there.

use std::collections::{BTreeMap, HashMap};

use brownout_model::{Content, Inode, Node, Span, Tree, TreePath};

use crate::RecordError;

/// The kernel clears the set-id bits when a file is written, with no call to show for it.
const COMPARED_MODE: u32 = 0o1777;

/// Names the first path at which `recorded` is not `real`. Times are not compared.
pub(crate) fn prove(recorded: &Tree, real: &Tree) -> Result<(), RecordError> {
    let index = |tree: &Tree| -> BTreeMap<TreePath, Inode> {
        tree.paths()
            .into_iter()
            .map(|(path, _, inode)| (path, inode))
            .chain([(TreePath::default(), Inode::ROOT)])
            .collect()
    };
    let fail = |path: &TreePath, difference: &str| {
        Err(RecordError::Unproven { path: path.clone(), difference: difference.to_owned() })
    };
    let (ours, theirs) = (index(recorded), index(real));
    if let Some(path) = theirs.keys().find(|path| !ours.contains_key(path)) {
        return fail(path, "exists, and no recorded call made it");
    }
    let (mut forward, mut backward) = (HashMap::new(), HashMap::new());
    for (path, &inode) in &ours {
        let Some((&twin, (node, other))) = theirs
            .get(path)
            .and_then(|twin| Some((twin, recorded.node(inode).zip(real.node(*twin))?)))
        else {
            return fail(path, "has gone, and no recorded call removed it");
        };
        if *forward.entry(inode).or_insert(twin) != twin
            || *backward.entry(twin).or_insert(inode) != inode
        {
            return fail(path, "does not have the hard links that were recorded");
        }
        let contents = recorded.content(inode).zip(real.content(twin));
        if let Some(difference) = differ(node, other)
            .or_else(|| contents.and_then(|(ours, theirs)| differ_in_bytes(ours, theirs)))
        {
            return fail(path, &difference);
        }
    }
    Ok(())
}

fn differ(recorded: &Node, real: &Node) -> Option<String> {
    let access = |node: &Node| {
        format!(
            "mode {:04o} and owner {}:{}",
            node.attrs.mode & COMPARED_MODE,
            node.attrs.uid,
            node.attrs.gid
        )
    };
    if recorded.kind() != real.kind() {
        Some(format!("is {:?}, where the trace has {:?}", real.kind(), recorded.kind()))
    } else if access(recorded) != access(real) {
        Some(format!("has {}, where the trace has {}", access(real), access(recorded)))
    } else {
        (recorded.attrs.extended != real.attrs.extended)
            .then(|| "does not have the extended attributes that were recorded".to_owned())
    }
}

fn differ_in_bytes(recorded: &Content, real: &Content) -> Option<String> {
    if recorded.size() != real.size() {
        return Some(format!("has {} bytes, where the trace has {}", real.size(), recorded.size()));
    }
    if recorded.digest() == real.digest() {
        return None;
    }
    let first_in = |span: Span| {
        recorded
            .read(span)
            .iter()
            .zip(real.read(span))
            .position(|(a, b)| *a != b)
            .map(|at| span.start + at as u64)
    };
    let first = |content: &Content| {
        content.stored().into_iter().flat_map(|run| run.chunks(1 << 20)).find_map(first_in)
    };
    Some(format!(
        "differs from the trace at byte {}",
        first(recorded).into_iter().chain(first(real)).min().unwrap_or(0)
    ))
}
