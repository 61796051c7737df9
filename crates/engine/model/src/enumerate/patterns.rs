//! Tries the simple losses at every crash point, covering distinct kinds before repeats of a kind.
//!
//! Crash points are ranked within their [kind](super::kinds), and so are the pending changes at
//! each point. Round `n` takes the pairs whose ranks multiply to at most `2^n`. The first round
//! therefore sees every kind once, and each later round doubles the effort spent on repeats.

use std::ops::{ControlFlow, Range};

use super::kinds::{change_kind, follows_ack, group_by_kind, point_kinds, spread_order};
use super::simple::{AlsoLost, LossRule, TearPosition, partial_losses};
use super::{Flow, StateEnumerator, sample};
use crate::crash::losses_by_op;
use crate::units::CrashPoint;

/// Points between two stores are numerous and the floor has each kind of them, so they rank lower.
const RANKS_PER_STORE_POINT: usize = 8;

/// A family of simple losses that are tried together at a crash point.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LossPattern {
    Extremes,
    /// Only the last operation is kept. That one state tests its order against all earlier changes.
    Newest,
    ByClass,
    OneLost,
    OneKept,
    Torn,
    Random,
}

/// Whether a crash point follows an acknowledgement.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AckClass {
    AfterAck,
    Other,
}

/// The order of the patterns in each round. Patterns with only one or two states for each point
/// come first, so that a small budget still reaches every point.
const PATTERN_ORDER: [(LossPattern, AckClass); 13] = [
    (LossPattern::Extremes, AckClass::AfterAck),
    (LossPattern::ByClass, AckClass::AfterAck),
    (LossPattern::Newest, AckClass::Other),
    (LossPattern::Extremes, AckClass::Other),
    (LossPattern::OneLost, AckClass::AfterAck),
    (LossPattern::ByClass, AckClass::Other),
    (LossPattern::Torn, AckClass::AfterAck),
    (LossPattern::OneKept, AckClass::AfterAck),
    (LossPattern::OneLost, AckClass::Other),
    (LossPattern::Torn, AckClass::Other),
    (LossPattern::OneKept, AckClass::Other),
    (LossPattern::Random, AckClass::AfterAck),
    (LossPattern::Random, AckClass::Other),
];

impl StateEnumerator<'_> {
    pub(super) fn offer_patterns(&mut self) -> Flow {
        let timeline = self.durability.timeline();
        let kinds = point_kinds(self.durability);
        let classes =
            group_by_kind(self.scope.points(timeline).map(|point| (kinds[point.index()], point)));
        let spread = spread_order(classes.len()).map(|index| &classes[index]);
        let (after_acks, ordinary): (Vec<_>, Vec<_>) =
            spread.partition(|class| follows_ack(timeline, class[0]));
        let step = |class: &[CrashPoint]| match timeline.is_between_stores(class[0]) {
            true => RANKS_PER_STORE_POINT,
            false => 1,
        };
        let mut max_rank = 1;
        loop {
            let mut has_more = classes.iter().any(|class| class.len() * step(class) > max_rank);
            for (pattern, point_class) in PATTERN_ORDER {
                let group = if point_class == AckClass::AfterAck { &after_acks } else { &ordinary };
                for class in group {
                    for (&point, rank) in
                        class.iter().zip((step(class)..=max_rank).step_by(step(class)))
                    {
                        let ranks = max_rank / 2 / rank..max_rank / rank;
                        has_more |= self.offer_pattern(pattern, point, ranks)?;
                    }
                }
            }
            if !has_more {
                return Flow::Continue(());
            }
            max_rank *= 2;
        }
    }

    /// Offers the states of `pattern` at `point`, for the changes whose rank is in `ranks`. Returns
    /// whether any change has a higher rank.
    fn offer_pattern(
        &mut self,
        pattern: LossPattern,
        point: CrashPoint,
        ranks: Range<usize>,
    ) -> ControlFlow<(), bool> {
        use LossPattern::{OneKept, OneLost, Torn};
        let whole_point = !matches!(pattern, OneLost | OneKept | Torn);
        if whole_point && ranks.start > 0 {
            return ControlFlow::Continue(false);
        }
        let durability = self.durability;
        let timeline = durability.timeline();
        let pending = self.pending(point)?;
        let simple = |loss: LossRule| loss.losses(durability, point, &pending);
        let mut has_more = false;
        match pattern {
            LossPattern::Extremes => {
                self.offer(point, &[])?;
                self.offer(point, &pending)?;
            }
            LossPattern::Newest => {
                if let Some(op) = point.last_op()
                    && pending.iter().any(|loss| loss.op == op)
                {
                    self.offer(point, &simple(LossRule::AllBut(op)))?;
                }
            }
            LossPattern::ByClass => {
                for loss in [LossRule::Data, LossRule::Bytes, LossRule::Names] {
                    self.offer(point, &simple(loss))?;
                }
            }
            LossPattern::Random => {
                for _ in 0..pending.len().saturating_sub(1).min(2) {
                    let losses = sample::random_losses(timeline, &pending, &mut self.random);
                    self.offer(point, &losses)?;
                }
            }
            OneLost | OneKept | Torn => {
                let changes = losses_by_op(&pending);
                let kinds =
                    group_by_kind(changes.map(|parts| (change_kind(timeline, parts[0].op), parts)));
                has_more = kinds.iter().any(|kind| kind.len() > ranks.end);
                for &parts in
                    kinds.iter().flat_map(|kind| kind.iter().take(ranks.end).skip(ranks.start))
                {
                    let op = parts[0].op;
                    match pattern {
                        OneLost if timeline.is_store(op) => {
                            self.offer(point, &simple(LossRule::Only(op)))?;
                        }
                        OneLost => self.offer(point, parts)?,
                        OneKept => {
                            self.offer(point, &simple(LossRule::AllBut(op)))?;
                            // A write is invisible if its file's name is lost, so also keep all names.
                            if timeline.data(op).is_some() {
                                self.offer(point, &simple(LossRule::AllDataBut(op)))?;
                            }
                        }
                        _ => {
                            if TearPosition::Tail.loss(timeline, op).is_some() {
                                for others in [AlsoLost::None, AlsoLost::All] {
                                    let torn = LossRule::Torn(op, TearPosition::Tail, others);
                                    self.offer(point, &simple(torn))?;
                                }
                            }
                            for losses in partial_losses(timeline, parts) {
                                self.offer(point, &losses)?;
                            }
                        }
                    }
                }
            }
        }
        ControlFlow::Continue(has_more)
    }
}
