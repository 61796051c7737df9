//! Plans which faults to inject, from the calls that a run made. Every call site gets a fault
//! before any site gets a second.
//!
//! The coverage floor requires one fault of each requested [`family`] at each call site, and each
//! requested kind once in each system call to which it applies. Each [`Variant`] counts separately.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::mem::discriminant;
use std::sync::Arc;

use brownout_model::{
    ByteSpan, CallSelector, Fault, FaultForm, FaultKind, FaultSite, FileTree, PAGE_BYTES,
    PathMatch, Transfer, TreePath, aimed_bits, spread_order,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{CheckInputKey, CrashState, findings};

/// Each fault costs a whole run, so a site is repeated only until its runs total about this many
/// calls.
const CALLS_PER_SITE: usize = 20_000;
/// The minimum and maximum number of faults for one site, under the default budget.
const MIN_REPEATS: usize = 2;
const MAX_REPEATS: usize = 64;
/// The maximum number of further runs that a larger budget can pay for.
const MAX_SURPLUS: usize = 100_000;
/// The minimum number of aimed bits that are flipped at one site of a corrupt read.
const MIN_AIMED_BITS: usize = 4;

/// A group of [`FaultForm`]s that has its own sites.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Variant {
    Plain,
    /// The disk fills in the middle of a write.
    MidWrite,
    /// A corrupt read flips a different bit each time, starting with the header of its data.
    AimedBit,
}

impl Variant {
    fn of(kind: FaultKind) -> &'static [Self] {
        match kind {
            FaultKind::CorruptRead => &[Self::Plain, Self::AimedBit],
            _ if kind.is_full_disk() => &[Self::Plain, Self::MidWrite],
            _ => &[Self::Plain],
        }
    }

    fn applies_to(self, site: &FaultSite) -> bool {
        self != Self::MidWrite || matches!(site.transfer, Transfer::PartialWrite(_))
    }

    /// Which of a site's `calls` to inject, in order, if it can afford about `repeats` faults.
    fn choose_calls(self, calls: usize, repeats: usize) -> Vec<usize> {
        let mut chosen: Vec<usize> = spread_order(calls).take(repeats).collect();
        if self == Self::AimedBit {
            chosen = chosen.into_iter().cycle().take((repeats / 2).max(MIN_AIMED_BITS)).collect();
        }
        chosen
    }

    /// The form of the fault with this `rank` at `site`, in a run that starts from the tree `start`.
    /// Returns `None` if the call has no further form.
    fn form(self, rank: usize, site: &FaultSite, start: &FileTree) -> Option<FaultForm> {
        match (self, site.transfer) {
            (Self::Plain, _) => Some(FaultForm::Plain),
            (Self::MidWrite, _) => Some(FaultForm::MidWrite),
            (Self::AimedBit, Transfer::Read(span)) => {
                let span = ByteSpan::at(span.start, span.len().min(PAGE_BYTES));
                let content = start.content_at(&site.path.as_ref()?.0);
                let mut bytes = content.map(|content| content.read(span)).unwrap_or_default();
                // Bytes that the run itself wrote are unknown, and are assumed to be in use.
                bytes.resize(span.len() as usize, u8::MAX);
                aimed_bits(&bytes).get(rank).copied().map(FaultForm::Bit)
            }
            (Self::AimedBit, _) => None,
        }
    }
}

/// A fault to inject into one run of the workload or of a recovery.
#[derive(Clone)]
pub(super) struct PlannedFault {
    pub(super) fault: Fault,
    /// Equal for faults of one kind, in one system call, on similar paths, from the same callers.
    pub(super) site_id: u64,
    /// How many faults of the same site come before this one.
    pub(super) rank: usize,
    /// Whether the coverage floor requires this fault.
    pub(super) is_required: bool,
    /// The crash state that the recovery starts from. `None` for a fault in the workload.
    pub(super) state: Option<Arc<CrashState>>,
}

impl PlannedFault {
    /// Whether this is the first fault for its site, rather than a repeat.
    pub(super) fn is_first_at_site(&self) -> bool {
        self.rank == 0
    }

    pub(super) fn key(&self) -> (Fault, Option<CheckInputKey>) {
        (self.fault.clone(), self.state.as_ref().map(|state| state.input.key()))
    }

    /// The id that a finding caused by this fault would have.
    pub(super) fn finding_id(&self) -> String {
        let after_lie = self.state.as_ref().is_some_and(|state| state.execution.has_lying_sync());
        findings::fault_id(&self.fault, self.state.is_some(), after_lie)
    }
}

/// The paths, and the path shapes, that stay the same from one run of a program to the next.
pub(super) struct StablePaths<'a> {
    start: &'a FileTree,
    paths: HashSet<&'a TreePath>,
    shapes: Arc<BTreeSet<String>>,
}

impl<'a> StablePaths<'a> {
    /// Compares the calls of a `first` and a `second` run, both of which began from `start`.
    pub(super) fn new(start: &'a FileTree, first: &[FaultSite], second: &'a [FaultSite]) -> Self {
        let shapes = |sites: &[FaultSite]| -> HashSet<Arc<str>> {
            sites.iter().filter_map(|site| Some(Arc::clone(&site.path.as_ref()?.1))).collect()
        };
        let paths = second.iter().filter_map(|site| Some(&site.path.as_ref()?.0)).collect();
        let shapes = shapes(first).intersection(&shapes(second)).map(ToString::to_string).collect();
        Self { start, paths, shapes: Arc::new(shapes) }
    }

    /// The narrowest pattern for the path of `site` that will also match in the next run.
    fn pattern_for(&self, site: &FaultSite) -> PathMatch {
        let Some((path, shape)) = &site.path else { return PathMatch::Memory };
        if self.paths.contains(path) || self.start.lookup(path.as_bytes()).is_some() {
            PathMatch::Exact(path.clone())
        } else if self.shapes.contains(&**shape) {
            PathMatch::Shape(shape.to_string())
        } else {
            PathMatch::OtherShape(Arc::clone(&self.shapes))
        }
    }
}

/// Counts one more use of `key`, and returns the number of earlier uses.
pub(super) fn next_count<K: Hash + Eq>(counts: &mut HashMap<K, usize>, key: K) -> usize {
    *counts.entry(key).and_modify(|count| *count += 1).or_insert(0)
}

/// The order in which to inject faults into `call`, lowest first. Programs mishandle a failed sync
/// most often, and a failed allocation least.
fn priority(call: &str) -> u8 {
    match call {
        "fsync" | "fdatasync" | "msync" | "syncfs" => 0,
        "stat" | "access" | "open" | "readdir" | "read" | "readlink" => 2,
        "close" => 3,
        "allocate" => 4,
        _ => 1,
    }
}

/// The representative of the errors that programs usually handle in the same way as `kind`.
fn family(kind: FaultKind) -> FaultKind {
    match kind {
        FaultKind::Eacces | FaultKind::Enomem => FaultKind::Eio,
        FaultKind::Edquot => FaultKind::Enospc,
        other => other,
    }
}

/// Plans faults of `kinds` for the `wanted` calls in `fault_sites`, in the order in which to try
/// them. A `surplus` of runs in the budget allows more repeats at each site.
pub(super) fn plan_faults(
    fault_sites: &[FaultSite],
    stable: &StablePaths<'_>,
    kinds: &[FaultKind],
    wanted: impl Fn(&FaultSite) -> bool,
    surplus: usize,
) -> Vec<PlannedFault> {
    let next_calls = calls_after_syncs(fault_sites);
    let mut sites: Vec<(FaultKind, Variant, u64, SiteCalls)> = Vec::new();
    for kind in FaultKind::ALL.into_iter().filter(|kind| kinds.contains(kind)) {
        for &variant in Variant::of(kind) {
            let groups = group_by_site(fault_sites, &next_calls, stable, kind, variant, &wanted);
            sites.extend(groups.into_iter().map(|(id, calls)| (kind, variant, id, calls)));
        }
    }
    let usual = (CALLS_PER_SITE / fault_sites.len().max(1)).clamp(MIN_REPEATS, MAX_REPEATS);
    let repeats = usual + surplus.min(MAX_SURPLUS) / sites.len().max(1);
    // The sort key is the fault's rank, the number of errors already planned for its call, the
    // call's priority, and the call's position.
    let mut planned: Vec<((usize, usize, u8, usize), PlannedFault)> = Vec::new();
    let mut errors = HashMap::new();
    for (kind, variant, site_id, calls) in sites {
        for (rank, nth) in variant.choose_calls(calls.len(), repeats).into_iter().enumerate() {
            let (index, occurrence) = calls[nth];
            let site = &fault_sites[index];
            let Some(form) = variant.form(rank, site, stable.start) else { continue };
            let selector = CallSelector {
                process: site.process.to_string(),
                call: site.call.to_owned(),
                path: stable.pattern_for(site),
                occurrence,
            };
            // Programs handle most errors alike, so every call gets one before any gets two.
            let earlier = if kind.is_error() { next_count(&mut errors, index) } else { 0 };
            let fault = Fault { kind, form, selector, persistent: false };
            let turn = (rank, earlier, priority(site.call), index);
            let fault = PlannedFault { fault, site_id, rank, is_required: false, state: None };
            planned.push((turn, fault));
        }
    }
    planned.sort_by_key(|(turn, planned)| (*turn, planned.fault.kind));
    let (mut families, mut calls) = (HashSet::new(), HashSet::new());
    for ((.., index), planned) in planned.iter_mut().filter(|(_, planned)| planned.rank == 0) {
        let (kind, variant) = (planned.fault.kind, discriminant(&planned.fault.form));
        planned.is_required = families.insert((*index, family(kind), variant))
            | calls.insert((fault_sites[*index].call, kind, variant));
    }
    planned.sort_by_key(|(_, planned)| !planned.is_required);
    planned.into_iter().map(|(_, planned)| planned).collect()
}

/// For each call of one site: its position in the run, and its occurrence number for a selector.
type SiteCalls = Vec<(usize, u32)>;

/// For each sync, the name of the next modifying call that its process makes. An interpreter makes
/// all its syncs from one call site, so this tells a commit's sync from a compaction's.
fn calls_after_syncs(fault_sites: &[FaultSite]) -> Vec<&'static str> {
    let mut next: HashMap<&str, &'static str> = HashMap::new();
    let mut next_calls = vec![""; fault_sites.len()];
    for (site, next_call) in fault_sites.iter().zip(&mut next_calls).rev() {
        match priority(site.call) {
            0 => *next_call = next.get(&*site.process).copied().unwrap_or("write"),
            1 => drop(next.insert(&site.process, site.call)),
            _ => {}
        }
    }
    next_calls
}

/// Groups the `wanted` calls to which this `variant` of `kind` applies by their site id.
fn group_by_site(
    fault_sites: &[FaultSite],
    next_calls: &[&str],
    stable: &StablePaths<'_>,
    kind: FaultKind,
    variant: Variant,
    wanted: impl Fn(&FaultSite) -> bool,
) -> HashMap<u64, SiteCalls> {
    let (mut by_path, mut by_shape) = (HashMap::new(), HashMap::new());
    let mut calls: HashMap<u64, SiteCalls> = HashMap::new();
    let mut site_ids = HashMap::new();
    let applies = |site: &FaultSite| site.kinds.contains(kind) && variant.applies_to(site);
    for (index, site) in fault_sites.iter().enumerate().filter(|(_, site)| applies(site)) {
        let (path, shape) = site.path.as_ref().map(|(path, shape)| (path, &**shape)).unzip();
        let similar =
            (&*site.process, site.call, shape.filter(|shape| stable.shapes.contains(*shape)));
        let exact = next_count(&mut by_path, (&*site.process, site.call, path));
        let loose = next_count(&mut by_shape, similar);
        if wanted(site) {
            let earlier =
                if matches!(stable.pattern_for(site), PathMatch::Exact(_)) { exact } else { loose };
            let key = (similar, site.callers, next_calls[index]);
            let hash = || xxh3_64(format!("{kind:?}{variant:?}{key:?}").as_bytes());
            let site_id = *site_ids.entry(key).or_insert_with(hash);
            calls.entry(site_id).or_default().push((index, earlier as u32 + 1));
        }
    }
    calls
}

#[cfg(test)]
mod tests {
    use brownout_model::{Attrs, CrashPoint, path_shape};

    use super::*;

    fn fault_sites_of(calls: &[(&'static str, &str)]) -> Vec<FaultSite> {
        let to_site = |&(call, path): &(&'static str, &str)| {
            let path = TreePath::new(path.as_bytes());
            let path = Some((path.clone(), path_shape(&path).into()));
            FaultSite {
                process: "app".into(),
                call,
                path,
                kinds: [FaultKind::Eio].into_iter().collect(),
                transfer: Transfer::None,
                callers: 0,
                point: CrashPoint(0),
            }
        };
        calls.iter().map(to_site).collect()
    }

    /// Plans faults from the first two runs, and returns the call that each hits in the third run.
    fn hit_calls(runs: [Vec<FaultSite>; 3]) -> Vec<usize> {
        let tree = FileTree::new(Attrs::default());
        let planned = plan_faults(
            &runs[0],
            &StablePaths::new(&tree, &runs[0], &runs[1]),
            &[FaultKind::Eio],
            |_| true,
            0,
        );
        let hit_call = |planned: &PlannedFault| {
            let mut matching =
                (0..runs[2].len()).filter(|&index| planned.fault.matches(&runs[2][index]));
            matching.nth(planned.fault.selector.occurrence as usize - 1).unwrap()
        };
        planned.iter().map(hit_call).collect()
    }

    #[test]
    fn a_selector_finds_its_call_again_when_names_are_numbered_or_random() {
        let runs =
            [("log.100", "kqzv"), ("log.200", "mwpa"), ("log.300", "ubrx")].map(|(log, random)| {
                fault_sites_of(&[
                    ("write", "log.1"),
                    ("write", log),
                    ("write", random),
                    ("write", "db"),
                    ("write", random),
                ])
            });
        let mut hits = hit_calls(runs);
        hits.sort_unstable();
        assert_eq!(hits, [0, 1, 2, 3, 4]);
    }

    #[test]
    fn a_long_loop_gets_faults_at_both_ends_and_rare_calls_come_before_repeats() {
        let mut calls = [("write", "log"), ("fsync", "log")].repeat(10_000);
        calls.insert(10_000, ("rename", "db"));
        assert_eq!(
            hit_calls([(); 3].map(|()| fault_sites_of(&calls))),
            [1, 9_999, 0, 10_000, 20_000, 19_999]
        );
    }
}
