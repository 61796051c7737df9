//! Reading a directory. An entry that is there all along comes exactly once, and any other may or may not.

use std::collections::{BTreeMap, BTreeSet};

use libc::{EACCES, ENOENT, ENOTDIR};

use super::Model;
use super::judge::Judge;
use super::node::{Id, READ};
use super::resolve::Follow;
use crate::answer::{Entry, Reply, is_dots};
use crate::call::{Fd, Listing};

/// A pass over a directory.
#[derive(Clone, Default)]
pub(super) struct Reading {
    /// Its entries when the pass began.
    before: BTreeMap<String, Id>,
    seen: BTreeSet<String>,
}

impl Model {
    pub(super) fn start_reading(&self, dir: Id) -> Reading {
        Reading { before: self[dir].entries.clone(), seen: BTreeSet::new() }
    }

    /// Takes in `entries`, after which the pass may be over.
    fn take_entries(
        &mut self,
        judge: &mut Judge<'_>,
        dir: Id,
        reading: &mut Reading,
        entries: &[Entry],
        is_over: bool,
    ) -> Option<()> {
        for Entry { name, .. } in entries {
            let is_stable = is_dots(name)
                || reading
                    .before
                    .get(name)
                    .is_some_and(|id| self[dir].entries.get(name) == Some(id));
            if !reading.seen.insert(name.clone()) && is_stable {
                return judge.fatal("entries", "each entry once", format_args!("{name:?} twice"));
            }
            let is_known = is_dots(name)
                || reading.before.contains_key(name)
                || self[dir].entries.contains_key(name);
            if !is_known && !self[dir].muted.contains(&"entry") {
                self[dir].muted.push("entry");
                judge.slight("entry", "only what was made", format_args!("{name:?}"));
            }
        }
        let dots = [".", ".."].map(|name| reading.seen.contains(name));
        if is_over && dots[0] != dots[1] && !self[dir].muted.contains(&"dots") {
            self[dir].muted.push("dots");
            judge.slight("dots", "both \".\" and \"..\", or neither", "one");
        }
        let stable =
            || reading.before.iter().filter(|(name, id)| self[dir].entries.get(*name) == Some(id));
        let mut missing = stable().filter(|(name, _)| is_over && !reading.seen.contains(*name));
        let Some((first, _)) = missing.next() else { return Some(()) };
        let (all, lacking) = (stable().count(), 1 + missing.count());
        judge.fatal(
            "entries",
            format_args!("{all} entries"),
            format_args!("{}, without {first:.40?}", all - lacking),
        )
    }

    pub(super) fn names(&mut self, judge: &mut Judge<'_>, path: &str) -> Option<()> {
        let dir = judge.given(self.lookup(path, Follow::Always))?;
        judge.must(!self[dir].is_dir(), &[ENOTDIR]);
        judge.must(!self.may(dir, READ), &[EACCES]);
        let Reply::Entries(entries, _) = judge.settle()? else { return None };
        self.take_entries(judge, dir, &mut self.start_reading(dir), entries, true)
    }

    pub(super) fn list(&mut self, judge: &mut Judge<'_>, fd: Fd, how: Listing) -> Option<()> {
        let file = self.files[fd.0].as_mut()?;
        let (dir, mut reading) = (file.node, std::mem::take(&mut file.reading));
        judge.may(self[dir].links == 0, &[ENOENT]);
        let Reply::Entries(entries, is_over) = judge.settle()? else { return None };
        let named = |name: &str| match name {
            "." => Some(dir),
            ".." => Some(self[dir].parent).filter(|_| dir != super::ROOT),
            _ => self[dir].entries.get(name).copied(),
        };
        let known = || entries.iter().filter_map(|entry| Some((entry, &self[named(&entry.name)?])));
        // A type may be left unknown.
        if let Some((entry, node)) =
            known().find(|(entry, node)| entry.kind.is_some_and(|kind| kind != node.kind))
        {
            judge.slight("d_type", node.kind.name(), entry.kind.map_or("", |kind| kind.name()));
        }
        if let Some((entry, _)) =
            known().find(|(entry, node)| node.ino.is_some_and(|ino| ino != entry.ino))
        {
            judge.slight(
                "d_ino",
                "the number that stat gives",
                format_args!("{} for {:.40?}", entry.ino, entry.name),
            );
        }
        self.take_entries(judge, dir, &mut reading, entries, *is_over)?;
        entries
            .iter()
            .filter(|_| how == Listing::Removing)
            .for_each(|entry| self.detach(dir, &entry.name));
        self.files[fd.0].as_mut().map(|file| file.reading = reading)
    }
}
