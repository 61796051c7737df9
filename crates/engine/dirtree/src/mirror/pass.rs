//! One pass over the names at which a directory may not be the tree that it should hold.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;
use std::{fs, io};

use brownout_model::{Body, Content, Inode, Name, Node, Span, Tree, TreePath};
use rustix::fs::CWD;

use super::files::{c_path, fill, remove, reuse_or_make, set_attrs, set_time};
use super::watch::{Touch, Touches};
use super::{Mirror, is_under, lineage};
use crate::{Identity, modified};

struct Pass<'a> {
    mirror: &'a mut Mirror,
    held: &'a Tree,
    wanted: &'a Tree,
    touches: &'a Touches,
    /// By directory, the names that lead to something that was touched.
    leads: HashMap<TreePath, BTreeSet<Name>>,
    /// The paths that had another name for the same file, each with all of them.
    held_links: HashMap<&'a TreePath, &'a [TreePath]>,
    /// Each path, what it should be, and what it was last made to be if that can be relied on.
    queue: Vec<(TreePath, Inode, Option<Inode>)>,
}

pub(super) fn run(
    mirror: &mut Mirror,
    held: Option<&Tree>,
    wanted: &Tree,
    touches: &Touches,
) -> io::Result<()> {
    let (held_links, wanted_links) =
        (held.map(Tree::hard_links).unwrap_or_default(), wanted.hard_links());
    let mut leads: HashMap<TreePath, BTreeSet<Name>> = HashMap::new();
    for path in touches.keys().flat_map(lineage) {
        leads.entry(path.parent()).or_default().extend(path.name());
    }
    let mut pass = Pass {
        mirror,
        held: held.unwrap_or(wanted),
        wanted,
        touches,
        leads,
        held_links: held_links
            .values()
            .flat_map(|paths| paths.iter().map(|path| (path, paths.as_slice())))
            .collect(),
        queue: vec![(TreePath::default(), Inode::ROOT, held.map(|_| Inode::ROOT))],
    };
    let mut first_names = HashMap::new();
    let mut directories = Vec::new();
    while let Some((path, inode, was)) = pass.queue.pop() {
        let Some(node) = wanted.node(inode) else { continue };
        let touch = touches.get(&path).copied();
        if let Body::Dir(_) = node.body {
            let was = was.filter(|&was| touch.is_none() && pass.held.is_dir(was));
            let mode = pass.enter(&path, inode, node, was)?;
            let settled =
                was.and_then(|was| pass.held.node(was)).is_some_and(|was| was.attrs == node.attrs);
            directories.extend((!settled || mode != node.attrs.mode).then_some((path, node)));
            continue;
        }
        let old =
            was.and_then(|was| pass.held.node(was)).filter(|_| touch != Some(Touch::Replaced));
        match wanted_links.get(&inode) {
            None => {
                pass.file(&path, node, old.filter(|_| !pass.held_links.contains_key(&path)), touch)?
            }
            Some(names) if old.is_some_and(|old| pass.are_in_place(names, &path, old, node)) => {}
            Some(_) => {
                let real = pass.mirror.real(&path);
                remove(&real)?;
                match first_names.insert(inode, real.clone()) {
                    Some(first) => fs::hard_link(first, real)?,
                    None => pass.file(&path, node, None, None)?,
                }
            }
        }
    }
    // A directory may lock us out, so its mode is set after all under it.
    directories.into_iter().rev().try_for_each(|(path, node)| {
        let real = pass.mirror.real(&path);
        set_attrs(&real, &fs::symlink_metadata(&real)?, node)
    })
}

impl Pass<'_> {
    /// Opens up a directory, removes what should not be in it, and queues what may need work.
    /// Returns the mode that it now has.
    fn enter(
        &mut self,
        path: &TreePath,
        inode: Inode,
        node: &Node,
        was: Option<Inode>,
    ) -> io::Result<u32> {
        let real = self.mirror.real(path);
        if was.is_none() {
            reuse_or_make(&real, &node.body)?;
        }
        let (_, mode) = brownout_process::open_own_dir(CWD, &c_path(&real)?)?;
        let mut names: BTreeSet<Name> = self.leads.remove(path).unwrap_or_default();
        match was {
            Some(was) => names
                .extend(self.wanted.names_to_compare(inode, self.held, was).into_iter().cloned()),
            None => {
                self.mirror.watch.take_if(|watch| watch.add(&real, path).is_err());
                names.extend(self.wanted.names(inode).cloned());
                for entry in fs::read_dir(&real)? {
                    names.extend(Name::new(entry?.file_name().as_bytes()));
                }
            }
        }
        for name in names {
            let (path, had) = (path.join(&name), was.and_then(|was| self.held.child(was, &name)));
            match self.wanted.child(inode, &name) {
                Some(child) => self.queue.push((path, child, had)),
                None => remove(&self.mirror.real(&path))?,
            }
        }
        Ok(mode)
    }

    fn is_same(&self, old: &Node, new: &Node) -> bool {
        let body = match (&old.body, &new.body) {
            (Body::File(ours), Body::File(theirs)) => {
                ours.digest() == theirs.digest()
                    && self.mirror.time_of(old) == self.mirror.time_of(new)
            }
            _ => old.kind() == new.kind(),
        };
        body && old.attrs == new.attrs
    }

    /// Whether `names`, of which `path` is one, are all still the one file that they should be.
    fn are_in_place(&self, names: &[TreePath], path: &TreePath, old: &Node, new: &Node) -> bool {
        self.held_links.get(path) == Some(&names)
            && self.is_same(old, new)
            && !names.iter().any(|name| is_under(self.touches, name))
    }

    /// Makes `path`, which was `old` before `touch`, into `node`, which is no directory.
    fn file(
        &mut self,
        path: &TreePath,
        node: &Node,
        old: Option<&Node>,
        touch: Option<Touch>,
    ) -> io::Result<()> {
        let same = old.is_some_and(|old| self.is_same(old, node));
        if same && touch.is_none() {
            return Ok(());
        }
        let real = self.mirror.real(path);
        let (found, reused) = reuse_or_make(&real, &node.body)?;
        let Body::File(content) = &node.body else { return set_attrs(&real, &found, node) };
        let old = old.filter(|_| reused);
        let untouched = old.is_some_and(|old| {
            touch.is_none_or(|touch| {
                touch == Touch::Opened
                    && self.mirror.times_tell
                    && modified(&found) == self.mirror.time_of(old)
            })
        });
        if same && untouched {
            return Ok(());
        }
        let only = match old.map(|old| &old.body) {
            Some(Body::File(old)) if untouched => Some(content.differences(old)),
            Some(Body::File(old)) => {
                self.written(&found, old).map(|spans| [spans, content.differences(old)].concat())
            }
            _ => None,
        };
        let (started, searches) = (Instant::now(), only.is_none() && old.is_some());
        let changed = fill(&real, &found, content, only)?;
        if searches {
            self.mirror.search_time += started.elapsed();
        }
        self.finish(&real, if changed { fs::symlink_metadata(&real)? } else { found }, node)
    }

    fn finish(&self, real: &Path, found: fs::Metadata, node: &Node) -> io::Result<()> {
        set_attrs(real, &found, node)?;
        set_time(real, &found, self.mirror.time_of(node))
    }

    /// Where a file that held `old` was written, if that is known and is not all over it.
    fn written(&self, found: &fs::Metadata, old: &Content) -> Option<Vec<Span>> {
        let ranges = self
            .mirror
            .written
            .as_ref()?
            .get(&Identity::from(found))
            .into_iter()
            .flat_map(|ranges| ranges.iter());
        let whole = Span::at(0, old.size().max(found.len()));
        let spans: Vec<Span> =
            ranges.filter_map(|range| Span::from(range.clone()).overlap(whole)).collect();
        (spans.iter().map(|span| span.len()).sum::<u64>() <= whole.len() / 2).then_some(spans)
    }
}
