//! The interface through which shards, resumed runs and merges reuse each other's results.

use std::collections::BTreeMap;

use brownout_model::{Coverage, Crash};

use crate::Remark;
use crate::check_result::{CheckResult, RecoveryOutcome, Rejection};
use crate::execution::CheckInputKey;

/// The final result for one crash state. A rejected state is checked twice before this is settled.
#[derive(Clone, Debug, Default)]
pub struct ConfirmedResult {
    /// The result of the last check of the state.
    pub result: CheckResult,
    /// The rejection from the first check, if the second check accepted the same state.
    pub flaky_rejection: Option<Rejection>,
}

impl ConfirmedResult {
    pub(crate) fn is_hang(&self) -> bool {
        self.result.rejection.as_ref().is_some_and(Rejection::is_hang)
    }
}

/// The shards' combined results for the first stage, which crashes the workload. With these, a
/// merge need not enumerate the states again.
#[derive(Clone, Debug)]
pub struct ShardSummary {
    /// The states and crash points that the shards covered together.
    pub coverage: Coverage,
    /// Every crash whose state was rejected, in exploration order.
    pub failures: Vec<Crash>,
    /// The number of states with each recovery outcome.
    pub outcomes: BTreeMap<RecoveryOutcome, u64>,
    /// The number of states that ended in an allowed refusal although they had acknowledgements.
    pub refused_after_ack: u64,
}

/// Stores the results of checked states, so that other shards and later runs can reuse them.
pub trait VerdictStore: Sync {
    /// The number of shards, if this run is a shard. A shard runs only the first stage.
    fn shard_count(&self) -> Option<u32>;

    /// Whether this run should check the state at position `index` in exploration order.
    fn owns(&self, index: u64) -> bool;

    /// Records a shard's view of the whole job: the coverage of all shards together, the result of
    /// the coverage floor, and whether the user asked for stages after the first.
    fn record_coverage(&self, coverage: Coverage, floor: Remark, has_later_stages: bool);

    /// Records that a shard rejected the state at position `index`, which `crash` leaves.
    fn record_failure(&self, index: u64, crash: &Crash);

    /// The shards' results, if this run is a merge that only needs to explain their failures.
    fn shard_summary(&self) -> Option<&ShardSummary>;

    /// The result that another run stored for the state `key`.
    fn get(&self, key: CheckInputKey) -> Option<ConfirmedResult>;

    /// Stores this run's result for the state `key`.
    fn insert(&self, key: CheckInputKey, result: &ConfirmedResult);
}
