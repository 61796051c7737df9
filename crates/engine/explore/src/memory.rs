//! What lets several runs share one examination: side by side, or one after another.

use std::collections::BTreeMap;

use brownout_model::{Coverage, Crash};

use crate::Remark;
use crate::episode::ExhibitKey;
use crate::outcome::{Class, Judgement, Rejection};

/// What came of a state.
#[derive(Clone, Debug, Default)]
pub struct Ruling {
    /// The one that stands.
    pub judgement: Judgement,
    /// What the check said first, if it changed its mind.
    pub retracted: Option<Rejection>,
}

impl Ruling {
    pub(crate) fn is_hang(&self) -> bool {
        self.judgement.rejection.as_ref().is_some_and(Rejection::is_hang)
    }
}

/// All that shards have found of the first crashes, so that the states need not be listed again.
#[derive(Clone, Debug)]
pub struct Survey {
    /// What they covered between them.
    pub coverage: Coverage,
    /// Every crash whose state is rejected, in the order of the exploration.
    pub failures: Vec<Crash>,
    /// How many states have each class.
    pub classes: BTreeMap<Class, u64>,
    /// How many were refused, as is allowed, though something had been acknowledged.
    pub refused_late: u64,
}

/// Keeps rulings beyond one run.
pub trait Memory: Sync {
    /// How many shards share the first crashes, if this run is one. It then does no later stage.
    fn shards(&self) -> Option<u32>;

    /// Whether the `nth` state of those is this run's to judge.
    fn owns(&self, nth: u64) -> bool;

    /// Hears, for a shard, what all cover between them, the check on their floor, and whether
    /// later stages were asked for.
    fn note_whole(&self, coverage: Coverage, floor: Remark, has_later_stages: bool);

    /// Hears, for a shard, that the `nth` state is rejected, and which crash leaves it.
    fn note_failure(&self, nth: u64, crash: &Crash);

    /// What the shards have found, if this run merges them and has only their failures to explain.
    fn survey(&self) -> Option<&Survey>;

    /// What another run made of a state.
    fn recall(&self, key: ExhibitKey) -> Option<Ruling>;

    /// Takes what this one has.
    fn keep(&self, key: ExhibitKey, ruling: &Ruling);
}
