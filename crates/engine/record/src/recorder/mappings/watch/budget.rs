//! Limits how many stores are watched, and spreads that number over call sites and over the run.
//!
//! An *interval* is the time between two syncs or acknowledgements. The limits count faults, not
//! seconds, so a program gives the same trace on a slow machine.

use std::collections::{HashMap, HashSet};

use brownout_model::RecorderFaultMode;

/// The limit for the first recording of a workload.
const MAX_FAULTS: u32 = 3072;
/// The limit for a recovery or a run with a fault, of which there can be thousands.
const MAX_RERUN_FAULTS: u32 = 512;
const MAX_INTERVAL_FAULTS: u32 = 1024;
/// How many stores of one call site are watched in an interval.
const MAX_SITE_STORES: u32 = 256;
/// The same limit once the interval has had that many faults, because one loop can have many call
/// sites. It also holds for a call site that has exceeded its limit in an earlier interval.
const MAX_BUSY_SITE_STORES: u32 = 16;

/// What to do about a store that has faulted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StoreAllowance {
    /// Run and log the store on its own.
    Watch,
    /// The call site has had its share, and has faulted this many times since.
    SiteSpent(u32),
    /// Watch nothing more in this interval.
    IntervalSpent,
}

/// What remains of the limits on watched stores.
pub(super) struct StoreBudget {
    total: u32,
    left: u32,
    interval_faults: u32,
    /// How often each call site has faulted in this interval.
    site_faults: HashMap<u64, u32>,
    /// How many of those faults were over the call site's limit.
    excess_faults: HashMap<u64, u32>,
    known_sites: HashSet<u64>,
    busy_sites: HashSet<u64>,
    /// How many intervals were skipped after the last watched one, and how many of them remain.
    gap: u32,
    intervals_to_skip: u32,
}

impl StoreBudget {
    pub(super) fn new(mode: &RecorderFaultMode) -> Self {
        let total = match mode {
            RecorderFaultMode::Baseline => MAX_FAULTS,
            _ => MAX_RERUN_FAULTS,
        };
        // A run that only lists its calls is never crashed.
        let left =
            if matches!(mode, RecorderFaultMode::ListFaultSites | RecorderFaultMode::ListReads) {
                0
            } else {
                total
            };
        Self {
            total,
            left,
            interval_faults: 0,
            site_faults: HashMap::new(),
            excess_faults: HashMap::new(),
            known_sites: HashSet::new(),
            busy_sites: HashSet::new(),
            gap: 0,
            intervals_to_skip: 0,
        }
    }

    /// Whether nothing more will be watched in this recording.
    pub(super) fn is_spent(&self) -> bool {
        self.left == 0
    }

    /// Whether more stores can be watched in this interval.
    pub(super) fn is_available(&self) -> bool {
        self.left > 0 && self.intervals_to_skip == 0 && self.interval_faults < MAX_INTERVAL_FAULTS
    }

    /// Charges for other work that takes about as long as this many faults.
    pub(super) fn charge(&mut self, faults: u32) {
        self.left = self.left.saturating_sub(faults);
    }

    /// Charges for a fault at the call site whose stack has the hash `site`.
    pub(super) fn charge_fault(&mut self, site: u64) -> StoreAllowance {
        if !self.is_available() {
            return StoreAllowance::IntervalSpent;
        }
        self.charge(1);
        self.interval_faults += 1;
        let is_busy = self.interval_faults > MAX_SITE_STORES || self.busy_sites.contains(&site);
        let share = if is_busy { MAX_BUSY_SITE_STORES } else { MAX_SITE_STORES };
        let faults = self.site_faults.entry(site).or_default();
        *faults += 1;
        if *faults <= share {
            return StoreAllowance::Watch;
        }
        let excess = self.excess_faults.entry(site).or_default();
        *excess += 1;
        StoreAllowance::SiteSpent(*excess)
    }

    /// Starts the next interval. Once half of the budget is spent, intervals that only repeat known
    /// call sites are watched ever more rarely, so that the rest lasts into a long run.
    pub(super) fn end_interval(&mut self) {
        if self.interval_faults == 0 {
            self.intervals_to_skip = self.intervals_to_skip.saturating_sub(1);
            return;
        }
        let mut has_new_site = false;
        for (site, _) in self.site_faults.drain() {
            has_new_site |= self.known_sites.insert(site);
        }
        self.busy_sites.extend(self.excess_faults.drain().map(|(site, _)| site));
        self.gap = match has_new_site || self.left > self.total / 2 {
            true => 0,
            false => self.gap.saturating_add(self.gap / 2 + 1),
        };
        (self.intervals_to_skip, self.interval_faults) = (self.gap, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_call_site_leaves_room_for_the_others() {
        let mut budget = StoreBudget::new(&RecorderFaultMode::Baseline);
        for share in [MAX_SITE_STORES, MAX_BUSY_SITE_STORES] {
            assert!((0..share).all(|_| budget.charge_fault(1) == StoreAllowance::Watch));
            assert_eq!(budget.charge_fault(1), StoreAllowance::SiteSpent(1));
            assert_eq!(budget.charge_fault(2), StoreAllowance::Watch);
            budget.end_interval();
        }
    }

    #[test]
    fn the_budget_lasts_into_a_long_run() {
        let mut budget = StoreBudget::new(&RecorderFaultMode::Baseline);
        let mut watched = Vec::new();
        for interval in 0..10_000 {
            if (0..40).all(|site| budget.charge_fault(site) == StoreAllowance::Watch) {
                watched.push(interval);
            }
            budget.end_interval();
        }
        assert!(watched.starts_with(&[0, 1, 2]) && watched.last() > Some(&5000), "{watched:?}");
        assert!(watched.len() * 40 <= MAX_FAULTS as usize);
    }
}
