//! Turns the calls that a run made into faults, for each call site before any is repeated.
//!
//! The coverage floor requires one fault of each requested [`family`] at each call site, and each
//! requested kind once in each system call that it can strike.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use brownout_model::{Address, Fault, FaultKind, PathMatch, Sighting, Tree, TreePath, spread};
use xxhash_rust::xxh3::xxh3_64;

/// Each fault costs a whole run. A site is repeated until those runs have made about this many calls.
const CALLS_PER_SITE: usize = 20_000;
const REPEATS: [usize; 2] = [2, 64];
const MAX_SURPLUS: usize = 100_000;

pub(super) struct Planned {
    pub(super) fault: Fault,
    /// Equal for one kind of fault in one call, on like paths, from the same callers.
    pub(super) site: u64,
    /// How many of its site's faults come before it.
    pub(super) rank: usize,
    /// Whether it belongs to the coverage floor.
    pub(super) is_required: bool,
}

/// Which paths are the same from one run to the next.
pub(super) struct Stability<'a> {
    start: &'a Tree,
    paths: HashSet<&'a TreePath>,
    shapes: Arc<BTreeSet<String>>,
}

impl<'a> Stability<'a> {
    /// For two runs from `start`, which made the `first` and the `second` calls.
    pub(super) fn new(start: &'a Tree, first: &[Sighting], second: &'a [Sighting]) -> Self {
        let shapes = |seen: &[Sighting]| -> HashSet<Arc<str>> {
            seen.iter().filter_map(|seen| Some(Arc::clone(&seen.path.as_ref()?.1))).collect()
        };
        Self {
            start,
            paths: second.iter().filter_map(|seen| Some(&seen.path.as_ref()?.0)).collect(),
            shapes: Arc::new(
                shapes(first).intersection(&shapes(second)).map(ToString::to_string).collect(),
            ),
        }
    }

    /// The narrowest description of the path of `seen` that will hold in the next run.
    fn describe(&self, seen: &Sighting) -> PathMatch {
        match &seen.path {
            None => PathMatch::Memory,
            Some((path, _))
                if self.paths.contains(path) || self.start.lookup(path.as_bytes()).is_some() =>
            {
                PathMatch::Exact(path.clone())
            }
            Some((_, shape)) if self.shapes.contains(&**shape) => {
                PathMatch::Shaped(shape.to_string())
            }
            Some(_) => PathMatch::Unlike(Arc::clone(&self.shapes)),
        }
    }
}

/// Programs mishandle a sync most often, and an allocation least.
fn urgency(call: &str) -> u8 {
    match call {
        "fsync" | "fdatasync" | "msync" | "syncfs" => 0,
        "stat" | "access" | "open" | "readdir" | "read" | "readlink" => 2,
        "close" => 3,
        "allocate" => 4,
        _ => 1,
    }
}

/// The kind that stands for all those which programs handle as they do `kind`.
fn family(kind: FaultKind) -> FaultKind {
    match kind {
        FaultKind::Eacces | FaultKind::Enomem => FaultKind::Eio,
        FaultKind::Edquot => FaultKind::Enospc,
        other => other,
    }
}

/// The faults of `kinds` for those `sightings` that are `wanted`, in the order to try them. A
/// `surplus` of runs pays for more repeats than are usual.
pub(super) fn plan(
    sightings: &[Sighting],
    stability: &Stability<'_>,
    kinds: &[FaultKind],
    wanted: impl Fn(&Sighting) -> bool,
    surplus: usize,
) -> Vec<Planned> {
    let repeats = (CALLS_PER_SITE / sightings.len().max(1)).clamp(REPEATS[0], REPEATS[1]);
    // Each fault goes with its rank, its call's urgency, how many kinds that call has had, and its position.
    let mut planned: Vec<((usize, usize, u8, usize), Planned)> = Vec::new();
    let mut kinds_tried: HashMap<usize, usize> = HashMap::new();
    let (sequels, kinds) =
        (sequels(sightings), FaultKind::ALL.into_iter().filter(|kind| kinds.contains(kind)));
    let sites: Vec<(FaultKind, HashMap<u64, Calls>)> =
        kinds.map(|kind| (kind, sites(sightings, &sequels, stability, kind, &wanted))).collect();
    let repeats = repeats
        + surplus.min(MAX_SURPLUS)
            / sites.iter().map(|(_, sites)| sites.len()).sum::<usize>().max(1);
    for (kind, sites) in sites {
        for (site, calls) in sites {
            for (rank, (index, occurrence)) in
                spread(calls.len()).take(repeats).map(|nth| calls[nth]).enumerate()
            {
                let seen = &sightings[index];
                let address = Address {
                    process: seen.process.to_string(),
                    call: seen.call.to_owned(),
                    path: stability.describe(seen),
                    occurrence,
                };
                // One error is handled much like another, so every call gets one before any gets two.
                let earlier = match kind.is_error() {
                    true => *kinds_tried.entry(index).and_modify(|count| *count += 1).or_insert(0),
                    false => 0,
                };
                let fault = Fault { kind, address, lasting: false };
                planned.push((
                    (rank, earlier, urgency(seen.call), index),
                    Planned { fault, site, rank, is_required: false },
                ));
            }
        }
    }
    planned.sort_by_key(|(turn, planned)| (*turn, planned.fault.kind));
    let (mut families, mut calls) = (HashSet::new(), HashSet::new());
    for ((.., index), planned) in planned.iter_mut().filter(|(_, planned)| planned.rank == 0) {
        let kind = planned.fault.kind;
        planned.is_required =
            families.insert((*index, family(kind))) | calls.insert((sightings[*index].call, kind));
    }
    planned.sort_by_key(|(_, planned)| !planned.is_required);
    planned.into_iter().map(|(_, planned)| planned).collect()
}

/// A process, a call, and the shape of its path if that lasts.
type Likeness<'a> = (&'a str, &'a str, Option<&'a str>);
/// The positions of some calls, and the occurrence that each has in its address.
type Calls = Vec<(usize, u32)>;

/// For each sync, the next call that its process makes to change anything. An interpreter makes all its
/// syncs from one place, and this tells that of a commit from that of a compaction.
fn sequels(sightings: &[Sighting]) -> Vec<&'static str> {
    let mut next: HashMap<&str, &'static str> = HashMap::new();
    let mut sequels = vec![""; sightings.len()];
    for (seen, sequel) in sightings.iter().zip(&mut sequels).rev() {
        match urgency(seen.call) {
            0 => *sequel = next.get(&*seen.process).copied().unwrap_or("write"),
            1 => drop(next.insert(&seen.process, seen.call)),
            _ => {}
        }
    }
    sequels
}

/// The calls of each site of `kind`.
fn sites(
    sightings: &[Sighting],
    sequels: &[&str],
    stability: &Stability<'_>,
    kind: FaultKind,
    wanted: impl Fn(&Sighting) -> bool,
) -> HashMap<u64, Calls> {
    let mut by_path: HashMap<(&str, &str, Option<&TreePath>), u32> = HashMap::new();
    let mut by_shape: HashMap<Likeness<'_>, u32> = HashMap::new();
    let mut calls: HashMap<(Likeness<'_>, u64, &str), Calls> = HashMap::new();
    let next = |count: &mut u32| {
        *count += 1;
        *count
    };
    for (index, seen) in sightings.iter().enumerate().filter(|(_, seen)| seen.kinds.has(kind)) {
        let (path, shape) = seen.path.as_ref().map(|(path, shape)| (path, &**shape)).unzip();
        let shape = shape.filter(|shape| stability.shapes.contains(*shape));
        let exact = next(by_path.entry((&seen.process, seen.call, path)).or_default());
        let loose = next(by_shape.entry((&seen.process, seen.call, shape)).or_default());
        if wanted(seen) {
            let occurrence =
                if matches!(stability.describe(seen), PathMatch::Exact(_)) { exact } else { loose };
            calls
                .entry(((&seen.process, seen.call, shape), seen.callers, sequels[index]))
                .or_default()
                .push((index, occurrence));
        }
    }
    calls
        .into_iter()
        .map(|(site, calls)| (xxh3_64(format!("{kind:?}{site:?}").as_bytes()), calls))
        .collect()
}

#[cfg(test)]
mod tests {
    use brownout_model::{Attrs, Point, shape};

    use super::*;

    fn run(calls: &[(&'static str, &str)]) -> Vec<Sighting> {
        let sighting = |&(call, path): &(&'static str, &str)| {
            let path = TreePath::new(path.as_bytes());
            let path = Some((path.clone(), shape(&path).into()));
            Sighting {
                process: "app".into(),
                call,
                path,
                kinds: [FaultKind::Eio].into_iter().collect(),
                callers: 0,
                point: Point(0),
            }
        };
        calls.iter().map(sighting).collect()
    }

    /// Which call of a third run each planned fault strikes.
    fn struck(runs: [Vec<Sighting>; 3]) -> Vec<usize> {
        let tree = Tree::new(Attrs::default());
        let planned = plan(
            &runs[0],
            &Stability::new(&tree, &runs[0], &runs[1]),
            &[FaultKind::Eio],
            |_| true,
            0,
        );
        let strike = |planned: &Planned| {
            let mut fitting =
                (0..runs[2].len()).filter(|&index| planned.fault.fits(&runs[2][index]));
            fitting.nth(planned.fault.address.occurrence as usize - 1).unwrap()
        };
        planned.iter().map(strike).collect()
    }

    #[test]
    fn an_address_finds_its_call_again_though_names_are_numbered_or_random() {
        let runs =
            [("log.100", "kqzv"), ("log.200", "mwpa"), ("log.300", "ubrx")].map(|(log, random)| {
                run(&[
                    ("write", "log.1"),
                    ("write", log),
                    ("write", random),
                    ("write", "db"),
                    ("write", random),
                ])
            });
        let mut struck = struck(runs);
        struck.sort_unstable();
        assert_eq!(struck, [0, 1, 2, 3, 4]);
    }

    #[test]
    fn a_long_loop_is_struck_at_its_ends_and_a_rare_call_and_its_sync_come_before_the_repeats() {
        let mut calls = [("write", "log"), ("fsync", "log")].repeat(10_000);
        calls.insert(10_000, ("rename", "db"));
        assert_eq!(struck([(); 3].map(|()| run(&calls))), [1, 9_999, 0, 10_000, 20_000, 19_999]);
    }
}
