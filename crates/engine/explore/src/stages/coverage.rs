//! Tracks progress towards the coverage floor, and denies a pass to a run that ends below it.
//!
//! The floor is the minimum that must be tried before a run may pass. Each stage has its own part:
//!
//! | Stage | Its floor |
//! |---|---|
//! | Crashes | The states of [`brownout_model::CoverageFloor`] |
//! | Faults | The faults that [`super::planner`] requires, each followed by a few crashes of its run |
//! | Later crashes | The recovery from each state of the previous floor, at each new kind of crash point |
//! | Faults in recovery | The required faults of those recoveries, at each new site |

use std::time::Duration;

use crate::{Remark, Status, UserAdvice, pluralize};

pub(super) const FLOOR_CHECK_ID: &str = "coverage/floor";

/// One stage's part of the coverage floor, and how much of it has been tried.
pub(super) struct FloorPart {
    /// What this part counts, in the plural, such as `crash states`.
    unit: String,
    /// How many units the floor requires.
    pub(super) required: u64,
    /// How many of the required units have been tried.
    pub(super) tried: u64,
    /// The maximum number of states that trying one unit costs, if that is known.
    cost: Option<u64>,
}

/// Why a run ended before it reached the coverage floor.
pub(super) enum StopReason {
    /// `--max-states` ran out, after this many states.
    States(u64),
    /// `--max-time` expired. One state took this long on average.
    Time(Duration),
    /// States were skipped, because of hangs or of very many failures.
    Failures,
}

/// A whole run's progress towards each part of the coverage floor.
pub(super) struct FloorProgress {
    /// The percentage of each part that a pass needs.
    percent: u64,
    parts: Vec<FloorPart>,
}

impl FloorProgress {
    pub(super) fn new(percent: Option<u8>) -> Self {
        Self { percent: percent.map_or(100, u64::from), parts: Vec::new() }
    }

    /// The part that counts `unit`, which is created empty on first use.
    pub(super) fn part(&mut self, unit: &str, cost: Option<u64>) -> &mut FloorPart {
        let known = self.parts.iter().position(|part| part.unit == unit);
        let index = known.unwrap_or(self.parts.len());
        if known.is_none() {
            self.parts.push(FloorPart { unit: unit.to_owned(), required: 0, tried: 0, cost });
        }
        &mut self.parts[index]
    }

    fn shortfall_of(&self, part: &FloorPart) -> u64 {
        (part.required * self.percent).div_ceil(100).saturating_sub(part.tried)
    }

    /// How many more of `unit` a pass needs.
    pub(super) fn shortfall(&self, unit: &str) -> u64 {
        let part = self.parts.iter().find(|part| part.unit == unit);
        part.map_or(0, |part| self.shortfall_of(part))
    }

    /// The report's result for the coverage floor. A run that `has_failed` need not reach the
    /// floor.
    pub(super) fn check(
        &self,
        reason: &StopReason,
        has_failed: bool,
        advice: &dyn UserAdvice,
    ) -> Remark {
        let parts = || self.parts.iter().filter(|part| part.required > 0);
        let tried: Vec<String> = parts()
            .map(|part| match part.tried < part.required {
                true => format!("{} of {} {}", part.tried, part.required, part.unit),
                false => format!("all {} {}", part.required, part.unit),
            })
            .collect();
        let (tried, min_coverage) = (tried.join(", "), advice.setting_name("min-coverage"));
        if parts().all(|part| part.tried >= part.required) {
            return Remark::new(
                FLOOR_CHECK_ID,
                Status::Pass,
                format!("the coverage floor is reached: {tried}"),
            );
        }
        if has_failed {
            let message =
                format!("the run failed before it reached the coverage floor: it tried {tried}");
            return Remark::new(FLOOR_CHECK_ID, Status::Skipped, message);
        }
        let is_enough = parts().all(|part| self.shortfall_of(part) == 0);
        if is_enough && parts().any(|part| part.tried > 0) {
            let message = format!(
                "{min_coverage} accepts this run, which is below the coverage floor: it tried {tried}"
            );
            return Remark::new(
                FLOOR_CHECK_ID,
                Status::Warn(crate::WarningKind::AcceptedByUser),
                message,
            );
        }
        let (cause, remedy) = self.advice(reason, advice);
        let message =
            format!("{cause} below the coverage floor, so it cannot pass: it tried {tried}");
        Remark::new(FLOOR_CHECK_ID, Status::CouldNotRun, message).note("needed", remedy).note(
            "or",
            format!("narrow the test to a phase or some paths, or accept less with {min_coverage}"),
        )
    }

    /// Text for why the run ended, and for what would let it reach the floor.
    fn advice(&self, reason: &StopReason, advice: &dyn UserAdvice) -> (String, String) {
        let short = || self.parts.iter().filter(|part| self.shortfall_of(part) > 0);
        let states: u64 =
            short().map(|part| self.shortfall_of(part) * part.cost.unwrap_or(1)).sum();
        // A later stage's floor grows with the states that the earlier stages reach.
        let is_exact = self.parts.len() == 1 && short().all(|part| part.cost == Some(1));
        let about = if is_exact { "" } else { "about " };
        let more = format!("{about}{}", pluralize(states.max(1), "more state"));
        match reason {
            StopReason::States(spent) => {
                let setting = advice.setting_name("max-states");
                let total = spent + states.max(1);
                let remedy = format!("{more}. Raise {setting} to {about}{total}, or remove it");
                (format!("{setting} ended the run"), remedy)
            }
            StopReason::Time(per_state) => {
                let setting = advice.setting_name("max-time");
                let seconds = (per_state.as_secs_f64() * states as f64).ceil().max(1.0);
                let remedy = format!("{more}, or about {seconds} s. Raise {setting}, or remove it");
                (format!("{setting} ended the run"), remedy)
            }
            StopReason::Failures => (
                "the run ended".to_owned(),
                format!("{more}, which were skipped because of the failures above. Fix those"),
            ),
        }
    }
}
