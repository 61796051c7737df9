//! Models directory listings. An entry that exists throughout a listing must appear exactly once.
//! An entry that is added or removed meanwhile may or may not appear.

use std::collections::{BTreeMap, BTreeSet};

use libc::{EACCES, ENOENT, ENOTDIR};

use super::PosixModel;
use super::node::{NodeId, READ};
use super::resolve::FollowLink;
use super::verifier::Verifier;
use crate::call::{FdSlot, ListMode};
use crate::call_result::{CallOutput, ListedEntry, is_dot_entry};
use crate::mismatch::ResultField::{DotEntries, Entries, ExtraEntry};

/// The progress of one pass through a directory's entries.
#[derive(Clone, Default)]
pub(super) struct ListingState {
    /// The directory's entries when the pass began.
    before: BTreeMap<String, NodeId>,
    seen: BTreeSet<String>,
}

impl PosixModel {
    pub(super) fn start_listing(&self, dir: NodeId) -> ListingState {
        ListingState { before: self[dir].entries.clone(), seen: BTreeSet::new() }
    }

    /// Verifies a batch of `entries`. If `is_over`, also verifies that the pass missed no entry.
    fn verify_entries(
        &mut self,
        verify: &mut Verifier<'_>,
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
                return verify.fatal(Entries, "each entry once", format_args!("{name:?} twice"));
            }
            let is_known = is_dot_entry(name) || before.is_some() || now.is_some();
            if !is_known && self[dir].is_first_report(&ExtraEntry) {
                verify.nonfatal(
                    ExtraEntry,
                    "only the names that were created",
                    format!("{name:?}"),
                );
            }
        }
        let dots = [".", ".."].map(|name| listing.seen.contains(name));
        if is_over && dots[0] != dots[1] && self[dir].is_first_report(&DotEntries) {
            verify.nonfatal(DotEntries, "both \".\" and \"..\", or neither", "only one of them");
        }
        let stable =
            || listing.before.iter().filter(|(name, id)| self[dir].entries.get(*name) == Some(id));
        let mut missing = stable().filter(|(name, _)| is_over && !listing.seen.contains(*name));
        let Some((first, _)) = missing.next() else { return Some(()) };
        let all = stable().count();
        let got = format!("{}, without {first:.40?}", all - 1 - missing.count());
        verify.fatal(Entries, format!("{all} entries"), got)
    }

    pub(super) fn list_dir(&mut self, verify: &mut Verifier<'_>, path: &str) -> Option<()> {
        let dir = verify.ok_or_failed(self.lookup(path, FollowLink::Always))?;
        verify.must_fail(!self[dir].is_dir(), &[ENOTDIR]);
        verify.must_fail(!self.permits(dir, READ), &[EACCES]);
        let CallOutput::Entries(entries, _) = verify.succeeded()? else { return None };
        self.verify_entries(verify, dir, &mut self.start_listing(dir), entries, true)
    }

    pub(super) fn list(
        &mut self,
        verify: &mut Verifier<'_>,
        fd: FdSlot,
        mode: ListMode,
    ) -> Option<()> {
        let file = self.files[fd.0].as_mut()?;
        let (dir, mut listing) = (file.node, std::mem::take(&mut file.listing));
        verify.may_fail(self[dir].links == 0, &[ENOENT]);
        let CallOutput::Entries(entries, is_over) = verify.succeeded()? else { return None };
        let named = |name: &str| match name {
            "." => Some(dir),
            ".." => Some(self[dir].parent).filter(|_| dir != super::ROOT),
            _ => self[dir].entries.get(name).copied(),
        };
        let known = || entries.iter().filter_map(|entry| Some((entry, &self[named(&entry.name)?])));
        // DT_UNKNOWN is always allowed.
        if let Some((entry, node)) =
            known().find(|(entry, node)| entry.kind.is_some_and(|kind| kind != node.kind))
        {
            verify.nonfatal("d_type", node.kind.name(), entry.kind.map_or("", |kind| kind.name()));
        }
        if let Some((entry, _)) =
            known().find(|(entry, node)| node.ino.is_some_and(|ino| ino != entry.ino))
        {
            let got = format!("{} for {:.40?}", entry.ino, entry.name);
            verify.nonfatal("d_ino", "the inode number that stat returns", got);
        }
        self.verify_entries(verify, dir, &mut listing, entries, *is_over)?;
        if mode == ListMode::Removing {
            for entry in entries {
                self.remove_entry(dir, &entry.name);
            }
        }
        self.files[fd.0].as_mut()?.listing = listing;
        Some(())
    }
}
