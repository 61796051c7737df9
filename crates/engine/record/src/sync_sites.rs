//! Tracks which call sites of syncs have had a useful hold, over all recordings of a workload.
//!
//! The time for holds in one recording is bounded, so a site may get a short hold or none. A later
//! [`Schedule`](crate::Schedule) keeps time for exactly those sites.

use std::collections::{BTreeSet, HashMap};

/// A place in the program that syncs while another task can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SyncSite {
    /// A hash of the callers and of the file's path shape. It is the same in every recording.
    pub(crate) hash: u64,
    /// Whether the program that acknowledges was running.
    pub(crate) has_client: bool,
}

/// What the recordings so far have done with one [`SyncSite`]. A later variant overrides an
/// earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SiteStatus {
    /// The site has had no useful hold.
    Missed,
    /// The site got no useful hold even in a recording that kept time for the missed sites.
    MissedRepeatedly,
    Held,
}

/// The call sites of the syncs in one or more recordings, and which of them had a useful hold.
#[derive(Clone, Debug, Default)]
pub struct SyncSiteCoverage {
    sites: HashMap<SyncSite, SiteStatus>,
    /// The file and the program of each site, by its hash.
    pub(crate) labels: HashMap<u64, String>,
}

impl SyncSiteCoverage {
    pub(crate) fn status(&self, site: SyncSite) -> Option<SiteStatus> {
        self.sites.get(&site).copied()
    }

    /// Raises the status of `site` to at least `status`.
    pub(crate) fn mark(&mut self, site: SyncSite, status: SiteStatus) {
        let known = self.sites.entry(site).or_insert(status);
        *known = status.max(*known);
    }

    /// Adds the sites of a `later` recording.
    pub fn merge(&mut self, later: Self) {
        for (site, status) in later.sites {
            self.mark(site, status);
        }
        self.labels.extend(later.labels);
    }

    fn missed(&self) -> impl Iterator<Item = &SyncSite> {
        self.sites.iter().filter(|(_, status)| **status != SiteStatus::Held).map(|(site, _)| site)
    }

    /// How many sites have had no useful hold.
    pub fn missed_count(&self) -> usize {
        self.missed().count()
    }

    /// The files and programs of the sites that have had no useful hold.
    pub fn missed_labels(&self) -> BTreeSet<&str> {
        self.missed().filter_map(|site| self.labels.get(&site.hash)).map(String::as_str).collect()
    }

    /// Whether a site with no useful hold has recurred, so that another recording could hold it.
    pub fn has_recurring_miss(&self) -> bool {
        self.sites.values().any(|&status| status == SiteStatus::MissedRepeatedly)
    }
}
