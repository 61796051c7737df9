//! What lets several runs share one examination: side by side, or one after another.

use crate::episode::ExhibitKey;
use crate::outcome::{Judgement, Rejection};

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

/// Keeps rulings beyond one run.
pub trait Memory: Sync {
    /// How many shards share the first crashes, if this run is one. It then does no later stage.
    fn shards(&self) -> Option<u32>;

    /// Whether the `nth` state of those is this run's to judge.
    fn owns(&self, nth: u64) -> bool;

    /// Hears, for a shard, how many states all have between them, and whether later stages were asked for.
    fn note_whole(&self, states: u64, has_later_stages: bool);

    /// What another run made of a state.
    fn recall(&self, key: ExhibitKey) -> Option<Ruling>;

    /// Takes what this one has.
    fn keep(&self, key: ExhibitKey, ruling: &Ruling);
}
