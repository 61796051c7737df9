//! Models directory listings. An entry that exists throughout a listing must appear exactly once.
//! An entry that is added or removed meanwhile may or may not appear.

use std::collections::{BTreeMap, BTreeSet};

use libc::{ENOENT, ENOTDIR};

use super::node::{NodeId, READ};
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FdSlot, ListMode};
use crate::call_result::{CallOutput, ListedEntry, is_dot_entry};
use crate::mismatch::Mismatch;
use crate::mismatch::ResultField::{DotEntries, Entries, ExtraEntry};

/// The progress of one pass through a directory's entries.
#[derive(Clone, Default)]
pub(super) struct ListingState {
    /// The directory's entries when the pass began.
    before: BTreeMap<String, NodeId>,
    seen: BTreeSet<String>,
}

impl Verifier<'_> {
    pub(super) fn start_listing(&self, dir: NodeId) -> ListingState {
        ListingState { before: self[dir].entries.clone(), seen: BTreeSet::new() }
    }

    /// Verifies a batch of `entries`. If `is_over`, also verifies that the pass missed no entry.
    fn verify_entries(
        &mut self,
        dir: NodeId,
        listing: &mut ListingState,
        entries: &[ListedEntry],
        is_over: bool,
    ) -> Option<()> {
        for ListedEntry { name, .. } in entries {
            let before = listing.before.get(name);
            let now = self[dir].entries.get(name);
            let is_stable = is_dot_entry(name) || (before.is_some() && before == now);
            if !listing.seen.insert(name.clone()) && is_stable {
                return self.fatal(Entries, "each entry once", format_args!("{name:?} twice"));
            }
            if !is_dot_entry(name) && before.is_none() && now.is_none() {
                let expected = "only the names that were created";
                self.report_once(dir, Mismatch::new(ExtraEntry, expected, format!("{name:?}")));
            }
        }
        let dots = [".", ".."].map(|name| listing.seen.contains(name));
        if is_over && dots[0] != dots[1] {
            let expected = "both \".\" and \"..\", or neither";
            self.report_once(dir, Mismatch::new(DotEntries, expected, "only one of them"));
        }
        let stable =
            || listing.before.iter().filter(|(name, id)| self[dir].entries.get(*name) == Some(id));
        let mut missing = stable().filter(|(name, _)| is_over && !listing.seen.contains(*name));
        let Some((first, _)) = missing.next() else { return Some(()) };
        let all = stable().count();
        let got = format!("{}, without {first:.40?}", all - 1 - missing.count());
        self.fatal(Entries, format!("{all} entries"), got)
    }

    pub(super) fn list_dir(&mut self, path: &str) -> Option<()> {
        let dir = self.ok_or_failed(self.lookup(path, FollowLink::Always))?;
        self.must_fail(!self[dir].is_dir(), &[ENOTDIR]);
        self.require_permission(dir, READ);
        let CallOutput::Entries(entries, _) = self.succeeded()? else { return None };
        self.verify_entries(dir, &mut self.start_listing(dir), entries, true)
    }

    pub(super) fn list(&mut self, fd: FdSlot, mode: ListMode) -> Option<()> {
        let file = self.files[fd.0].as_mut()?;
        let (dir, mut listing) = (file.node, std::mem::take(&mut file.listing));
        self.may_fail(self[dir].links == 0, &[ENOENT]);
        let CallOutput::Entries(entries, is_over) = self.succeeded()? else { return None };
        let named = |name: &str| match name {
            "." => Some(dir),
            ".." => Some(self[dir].parent).filter(|_| dir != super::ROOT),
            _ => self[dir].entries.get(name).copied(),
        };
        let known = || entries.iter().filter_map(|entry| Some((entry, &self[named(&entry.name)?])));
        // DT_UNKNOWN is always allowed.
        let mut kinds = known().filter_map(|(entry, node)| Some((node.kind, entry.kind?)));
        if let Some((expected, got)) = kinds.find(|(expected, got)| expected != got) {
            self.nonfatal(Mismatch::new("d_type", expected.name(), got.name()));
        }
        let mut wrong =
            known().filter(|(entry, node)| node.ino.is_some_and(|ino| ino != entry.ino));
        if let Some((entry, _)) = wrong.next() {
            let got = format!("{} for {:.40?}", entry.ino, entry.name);
            self.nonfatal(Mismatch::new("d_ino", "the inode number that stat returns", got));
        }
        self.verify_entries(dir, &mut listing, entries, *is_over)?;
        if mode == ListMode::Removing {
            for entry in entries {
                self.remove_entry(dir, &entry.name);
            }
        }
        self.files[fd.0].as_mut()?.listing = listing;
        Some(())
    }
}
