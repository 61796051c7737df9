//! Recognises a failure that looks like a wrong order of changes, and is a lost acknowledgement.
//!
//! Shrinking blames the last operation before the crash. That misleads if the operation left no
//! data on the disk: the state is then bad only because of what was acknowledged earlier.

use std::collections::HashSet;

use super::evaluator::StateEvaluator;
use super::{Oracle, RootCause};
use crate::crash::{Crash, State};
use crate::tree::FileTree;
use crate::units::{CrashPoint, OpId};

impl<O: Oracle> StateEvaluator<'_, O> {
    /// The first acknowledgement that the state of `crash` breaks, if its `cause` blames another
    /// change although that change, or every write, is lost.
    pub(super) fn broken_ack(
        &mut self,
        crash: &Crash,
        cause: RootCause,
    ) -> Result<Option<OpId>, O::Error> {
        let (durability, timeline) = (self.durability, self.durability.timeline());
        let RootCause::NotDurable { loss, trigger } = cause else { return Ok(None) };
        if timeline.is_ack(trigger)
            || timeline.acked_at(crash.point) == 0
            || timeline.last_restart().is_some()
        {
            return Ok(None);
        }
        let state = durability.state(crash);
        let before_trigger = durability.state(&durability.crash(trigger.before(), &crash.lost));
        let earliest = if has_only_data_of(&state.tree, &timeline.trace().start) {
            CrashPoint(0)
        } else if before_trigger.tree.digest() == state.tree.digest() {
            loss.op.before()
        } else {
            return Ok(None);
        };
        let mut fails_with_acks_of = |point: CrashPoint| {
            let (tree, acked) = (state.tree.clone(), timeline.acked_at(point));
            Ok(self.rejection_of(State { tree, acked, epoch: state.epoch })?.is_some())
        };
        if fails_with_acks_of(earliest)? {
            return Ok(None);
        }
        Ok(earliest.bisect(crash.point, fails_with_acks_of)?.last_op())
    }

    /// Makes the [broken acknowledgement](Self::broken_ack) the trigger of `cause`, if it follows
    /// the lost change. The proposed sync then comes before that acknowledgement.
    pub(super) fn blame_broken_ack(
        &mut self,
        crash: Crash,
        cause: RootCause,
    ) -> Result<(Crash, RootCause), O::Error> {
        match (cause, self.broken_ack(&crash, cause)?) {
            (RootCause::NotDurable { loss, .. }, Some(ack)) if loss.op < ack => {
                let at_ack = self.durability.crash(ack.after(), &crash.lost);
                let crash = if self.rejection(&at_ack)?.is_some() { at_ack } else { crash };
                Ok((crash, RootCause::NotDurable { loss, trigger: ack }))
            }
            _ => Ok((crash, cause)),
        }
    }
}

/// Whether each file of `tree` is empty, holds only zeros, or equals a file of `start`.
fn has_only_data_of(tree: &FileTree, start: &FileTree) -> bool {
    let old: HashSet<u128> = start.files().map(|(.., content)| content.digest()).collect();
    tree.files()
        .all(|(.., content)| old.contains(&content.digest()) || content.nonzero_runs().is_empty())
}
