//! Derives the root cause of a shrunk crash, and the id of its finding.

use super::evaluator::StateEvaluator;
use super::{Oracle, RootCause};
use crate::crash::Crash;
use crate::durability::{AddedSync, CrashRules, DurabilityPoints, PersistenceModel};
use crate::similarity::{SimilarityHash, path_in_id, stable_path, verb};
use crate::timeline::Timeline;
use crate::units::{CrashPoint, OpId};

/// The end of a rejected range of points is searched linearly this far, and then by bisection.
const LINEAR_SEARCH_POINTS: u32 = 16;

impl<O: Oracle> StateEvaluator<'_, O> {
    /// The root cause of `crash`, which must already be shrunk.
    pub(super) fn root_cause(&mut self, crash: &Crash) -> Result<RootCause, O::Error> {
        // Shrinking showed that the same losses pass one point earlier, so the last operation is what
        // exposes the problem.
        let Some(trigger) = crash.point.last_op() else { return Ok(RootCause::BadStart) };
        Ok(match crash.lost.first() {
            None => RootCause::NotAtomic {
                first: trigger,
                last: self.next_accepted(crash.point)?.and_then(CrashPoint::last_op),
            },
            Some(loss) if loss.op == trigger => RootCause::Torn(trigger),
            Some(&loss) => RootCause::NotDurable { loss, trigger },
        })
    }

    /// Finds a point after `rejected` at which the state, with nothing lost, becomes acceptable again.
    pub(super) fn next_accepted(
        &mut self,
        rejected: CrashPoint,
    ) -> Result<Option<CrashPoint>, O::Error> {
        let timeline = self.durability.timeline();
        let mut end = timeline.end();
        let mut passes = |point| Ok(self.rejection(&Crash { point, lost: Vec::new() })?.is_none());
        // Bisecting the whole trace could find the end of a later series of stores.
        let store = rejected.last_op().filter(|&op| timeline.is_store(op));
        if let Some(end_of_stores) = store.map(|store| timeline.end_of_writes(store))
            && passes(end_of_stores)?
        {
            end = end_of_stores;
        } else if !passes(end)? {
            return Ok(None);
        }
        let linear_end = end.0.min(rejected.0 + LINEAR_SEARCH_POINTS);
        for point in (rejected.0 + 1..=linear_end).map(CrashPoint) {
            if passes(point)? {
                return Ok(Some(point));
            }
        }
        CrashPoint(linear_end).bisect(end, passes).map(Some)
    }

    /// The models under which `crash` still leaves a rejected state.
    pub(super) fn possible_on(&mut self, crash: &Crash) -> Result<Vec<PersistenceModel>, O::Error> {
        let base = self.durability;
        let mut models = Vec::new();
        for model in PersistenceModel::ALL {
            let other =
                DurabilityPoints::new(base.timeline(), CrashRules { model, ..base.rules() });
            if self.rejection(&other.crash(crash.point, &crash.lost))?.is_some() {
                models.push(model);
            }
        }
        Ok(models)
    }
}

/// The sync that makes the lost change of `cause` durable, if it is running during the trigger.
pub(super) fn running_sync(durability: &DurabilityPoints<'_>, cause: RootCause) -> Option<OpId> {
    let RootCause::NotDurable { loss, trigger } = cause else { return None };
    let (timeline, durable) = (durability.timeline(), durability.durable_from(loss.op));
    // Waiting for a sync does not help if the program is killed first.
    if timeline.restart_between(loss.op, trigger.after()).is_some() {
        return None;
    }
    let sync = durable.last_op().filter(|_| durable <= timeline.end())?;
    timeline.is_running_sync(sync, trigger.after()).then_some(sync)
}

/// A key that is equal for causes that one change to the program would remove.
pub(super) fn grouping_key(
    timeline: &Timeline,
    cause: RootCause,
    sync: Option<&AddedSync>,
) -> SimilarityHash {
    let (kind, op) = match cause {
        RootCause::BadStart => (0, None),
        RootCause::TooManyCauses | RootCause::StoppedEarly => (1, None),
        RootCause::NotAtomic { first, .. } => (2, Some(first)),
        RootCause::Torn(op) => (3, Some(op)),
        RootCause::NotDurable { loss, .. } => {
            let of_directory = sync.is_some_and(|sync| timeline.is_dir(sync.inode));
            // Every sync at a restart has the same place, so the lost change tells them apart.
            match sync.map(|sync| sync.after) {
                Some(after) if timeline.is_restart(after) => (6, Some(loss.op)),
                after => (4 + u64::from(of_directory), Some(after.unwrap_or(loss.op))),
            }
        }
    };
    op.map_or(SimilarityHash(kind), |op| timeline.info(op).line_key.combine(SimilarityHash(kind)))
}

/// The id of a finding. It contains nothing that differs between two recordings of one program.
pub(super) fn finding_id(timeline: &Timeline, cause: RootCause) -> String {
    let id_for = |kind: &str, op: OpId| {
        let change = timeline.change(op);
        let path = stable_path(change, timeline.info(op), |inode| timeline.last_path(inode));
        if timeline.is_ack(op) {
            "early-acknowledgement".to_owned()
        } else {
            format!("{kind}-{}/{}", verb(change), path_in_id(path))
        }
    };
    match cause {
        RootCause::BadStart => "starting-state".to_owned(),
        RootCause::TooManyCauses | RootCause::StoppedEarly => {
            brownout_base::Check::UNEXPLAINED_ID.to_owned()
        }
        RootCause::NotDurable { loss, .. } => id_for("lost", loss.op),
        RootCause::NotAtomic { first, .. } => id_for("gap-after", first),
        RootCause::Torn(op) => id_for("torn", op),
    }
}
