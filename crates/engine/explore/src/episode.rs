//! How a state came about: the runs, faults and crashes that led to it.

use std::collections::HashSet;
use std::sync::Arc;

use brownout_model::{
    Crash, Durability, Fault, FaultKind, Point, Rules, State, StateKey, Timeline, Tree, TreePath,
};
use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::Role;
use crate::outcome::Class;
use crate::standard::Standard;

/// Wrecks are kept for the next stage until the runs that they hold on to weigh this many bytes.
const MOST_WEIGHT: u64 = 96 << 20;

/// One recorded run of the workload or of a recovery.
pub struct Episode {
    /// What it did.
    pub timeline: Arc<Timeline>,
    /// The fault that it was given.
    pub fault: Option<Fault>,
    /// For a recovery, what it recovers from.
    pub after: Option<Arc<Wreck>>,
    /// What brownout requires of its states.
    pub standard: Arc<Standard>,
}

/// A crash of an episode.
pub struct Wreck {
    /// The run that was crashed.
    pub episode: Arc<Episode>,
    /// When, and what was lost.
    pub crash: Crash,
    /// What that left.
    pub exhibit: Exhibit,
    /// What comes of recovering from it, if nothing disturbs that.
    pub class: Option<Class>,
}

/// What shows a finding.
pub enum Witness {
    /// The state that this leaves is rejected.
    Crash(Arc<Wreck>),
    /// It is rejected once its caches have gone.
    Bereft(Arc<Wreck>),
    /// A recovery from it goes wrong under this fault.
    Recovery(Arc<Wreck>, Fault),
    /// The workload does not end under this one.
    Hang(Fault),
}

impl Witness {
    /// The kind of the last lying sync that led to it.
    pub(crate) fn lie(&self) -> Option<FaultKind> {
        match self {
            Self::Crash(wreck) | Self::Recovery(wreck, _) => wreck.episode.lie(),
            Self::Bereft(_) | Self::Hang(_) => None,
        }
    }
}

/// What a check is shown, and what brownout requires of it.
#[derive(Clone)]
pub struct Exhibit {
    /// The files.
    pub tree: Tree,
    /// All that had been acknowledged.
    pub acks: Bytes,
    /// The [epoch](Timeline::with_epochs) in which the workload was crashed.
    pub epoch: Point,
    /// What brownout requires of them.
    pub standard: Arc<Standard>,
}

/// Equal for exhibits that no check can tell apart.
pub type ExhibitKey = (u128, u128);

impl Exhibit {
    pub(crate) fn key(&self) -> ExhibitKey {
        key_of(self.tree.digest(), &self.acks, self.epoch)
    }
}

fn key_of(tree: u128, acks: &[u8], epoch: Point) -> ExhibitKey {
    (tree, xxh3_128_with_seed(acks, epoch.0.into()))
}

impl Episode {
    /// A run of the workload.
    pub fn workload(
        timeline: Arc<Timeline>,
        fault: Option<Fault>,
        standard: Arc<Standard>,
    ) -> Self {
        Self { timeline, fault, after: None, standard }
    }

    /// The recovery from `wreck` that `timeline` records.
    pub fn recovery(timeline: Timeline, fault: Option<Fault>, wreck: &Arc<Wreck>) -> Arc<Self> {
        let standard = Arc::clone(&wreck.exhibit.standard);
        Arc::new(Self {
            timeline: Arc::new(timeline),
            fault,
            after: Some(Arc::clone(wreck)),
            standard,
        })
    }

    /// Whether a sync has lied, in it or before it.
    pub fn was_lied_to(&self) -> bool {
        self.lie().is_some()
    }

    /// The kind of the last lying sync, in it or before it.
    pub(crate) fn lie(&self) -> Option<FaultKind> {
        let own = self.fault.as_ref().map(|fault| fault.kind).filter(|kind| kind.lies());
        own.or_else(|| self.after.as_ref()?.episode.lie())
    }

    /// What a check is told once it has acknowledged `acked` bytes. After a lie no promise can be kept.
    pub(crate) fn acks(&self, acked: usize) -> Bytes {
        match &self.after {
            _ if self.was_lied_to() => Bytes::new(),
            Some(wreck) => wreck.exhibit.acks.clone(),
            None => self.timeline.trace().acks.slice(..acked),
        }
    }

    /// The epoch of the workload's crash, for a state of this run in its own `epoch`.
    fn epoch(&self, epoch: Point) -> Point {
        self.after.as_ref().map_or(epoch, |wreck| wreck.exhibit.epoch)
    }

    /// The key of what a check is shown for `state`.
    pub(crate) fn key_of(&self, state: StateKey) -> ExhibitKey {
        key_of(state.tree, &self.acks(state.acked), self.epoch(state.epoch))
    }

    pub(crate) fn exhibit(&self, state: &State) -> Exhibit {
        Exhibit {
            tree: state.tree.clone(),
            acks: self.acks(state.acked),
            epoch: self.epoch(state.epoch),
            standard: Arc::clone(&self.standard),
        }
    }

    /// The class that its states must have, unless they are refused.
    pub(crate) fn class(&self) -> Option<&Class> {
        self.after.as_ref()?.class.as_ref()
    }

    /// About how much memory it keeps.
    fn weight(&self) -> u64 {
        let written = self.timeline.ops().map(|op| match self.timeline.change(op) {
            brownout_model::Change::Write { data, .. } => data.len() as u64,
            _ => 0,
        });
        written.sum::<u64>().min(8 << 20) + 1000 * u64::from(self.timeline.end().0)
    }
}

impl Wreck {
    /// What `crash` leaves of `episode`, whose durability is given.
    pub fn new(episode: &Arc<Episode>, durability: &Durability<'_>, crash: Crash) -> Self {
        let exhibit = episode.exhibit(&durability.state(&crash));
        Self { episode: Arc::clone(episode), crash, exhibit, class: None }
    }

    /// Its state with no derived cache, and the paths that have gone.
    pub fn without_caches(&self) -> (Exhibit, Vec<TreePath>) {
        let (tree, gone) = self
            .exhibit
            .standard
            .casting
            .without(&self.exhibit.tree, |role| role == Role::DerivedCache);
        (Exhibit { tree, ..self.exhibit.clone() }, gone)
    }

    /// It and the crashes before it, the first first.
    pub fn lineage(&self) -> Vec<&Self> {
        let mut lineage: Vec<&Self> =
            std::iter::successors(Some(self), |wreck| wreck.episode.after.as_deref()).collect();
        lineage.reverse();
        lineage
    }
}

/// Accepted states whose recoveries are yet to be disturbed.
#[derive(Default)]
pub(crate) struct Wreckage {
    /// By episode, in order of yield.
    piles: Vec<Vec<Arc<Wreck>>>,
    seen: HashSet<ExhibitKey>,
    weight: u64,
}

impl Wreckage {
    /// Keeps up to `most` new states from the crashes of `episode` that were `accepted`.
    pub(crate) fn add(
        &mut self,
        episode: &Arc<Episode>,
        rules: Rules,
        accepted: Vec<Crash>,
        most: usize,
        class: impl Fn(ExhibitKey) -> Option<Class>,
    ) {
        if most == 0 || self.weight > MOST_WEIGHT {
            return;
        }
        let durability = Durability::new(&episode.timeline, rules);
        let before = episode.after.as_ref().map(|wreck| wreck.exhibit.key());
        let wrecks = accepted.into_iter().take(most.saturating_mul(8)).filter_map(|crash| {
            let wreck = Wreck::new(episode, &durability, crash);
            let key = wreck.exhibit.key();
            // A crash that undoes a whole recovery leads back to where the last round began.
            (Some(key) != before && self.seen.insert(key))
                .then(|| Arc::new(Wreck { class: class(key), ..wreck }))
        });
        let pile: Vec<Arc<Wreck>> = wrecks.take(most).collect();
        if !pile.is_empty() {
            // The first is the unfaulted run's, which is kept anyway.
            self.weight += if self.piles.is_empty() { 0 } else { episode.weight() };
            self.piles.push(pile);
        }
    }

    /// All of them: the first pile's take turns with the others', and those with one another.
    pub(crate) fn into_order(self) -> Vec<Arc<Wreck>> {
        let others = self.piles.len().saturating_sub(1);
        let mut all: Vec<(usize, Arc<Wreck>)> = Vec::new();
        for (number, pile) in self.piles.into_iter().enumerate() {
            let turn = |rank: usize| if number == 0 { rank } else { rank * others + number - 1 };
            all.extend(pile.into_iter().enumerate().map(|(rank, wreck)| (turn(rank), wreck)));
        }
        all.sort_by_key(|(turn, _)| *turn);
        all.into_iter().map(|(_, wreck)| wreck).collect()
    }
}
