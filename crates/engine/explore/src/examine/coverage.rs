//! Keeps count of the coverage floor, and refuses a pass to a run that ends below it.
//!
//! The floor is the least that must be tried before a pass. Each stage has its own part:
//!
//! | Stage | Its floor |
//! |---|---|
//! | Crashes | The states of [`brownout_model::Floor`] |
//! | Faults | The faults that [`super::planner`] requires, each with the floor of the run that it strikes |
//! | Later crashes | The recovery from each state of the previous floor, at each new kind of crash point |
//! | Faults in recovery | The required faults of those recoveries, at each new site |

use std::time::Duration;

use crate::{Remark, Status, Wording, counted};

pub(super) const ID: &str = "coverage/floor";

/// One part of the floor, and how much of it has been tried.
pub(super) struct FloorPart {
    /// What it counts, in the plural, such as `crash states`.
    unit: String,
    /// How many there are.
    pub(super) required: u64,
    /// How many of them have been tried.
    pub(super) tried: u64,
    /// How many states of the budget one of them costs at most, if that is known.
    cost: Option<u64>,
}

/// What ended a run that is below its floor.
pub(super) enum Limit {
    /// `--max-states`, of which so many have been spent.
    States(u64),
    /// `--max-time`, in which a state took so long on average.
    Time(Duration),
    /// States were skipped, because of hangs or of very many failures.
    Failures,
}

/// The floor of a whole run.
pub(super) struct Floors {
    /// The percentage of each part that a pass needs.
    percent: u64,
    parts: Vec<FloorPart>,
}

impl Floors {
    pub(super) fn new(percent: Option<u8>) -> Self {
        Self { percent: percent.map_or(100, u64::from), parts: Vec::new() }
    }

    /// The part that counts `unit`, which starts empty.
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

    /// The check on the floor. A run that `has_failed` does not need to reach it.
    pub(super) fn check(&self, limit: &Limit, has_failed: bool, wording: &dyn Wording) -> Remark {
        let parts = || self.parts.iter().filter(|part| part.required > 0);
        let tried: Vec<String> = parts()
            .map(|part| match part.tried < part.required {
                true => format!("{} of {} {}", part.tried, part.required, part.unit),
                false => format!("all {} {}", part.required, part.unit),
            })
            .collect();
        let (tried, lowering) = (tried.join(", "), wording.setting("min-coverage"));
        if parts().all(|part| part.tried >= part.required) {
            return Remark::new(
                ID,
                Status::Pass,
                format!("the coverage floor is reached: {tried}"),
            );
        }
        if has_failed {
            let message = format!("the run has failed, and left the coverage floor at {tried}");
            return Remark::new(ID, Status::Skipped, message);
        }
        let is_enough = parts().all(|part| self.shortfall_of(part) == 0);
        if is_enough && parts().any(|part| part.tried > 0) {
            let message = format!(
                "{lowering} accepts this run, which is below the coverage floor: it tried {tried}"
            );
            return Remark::new(ID, Status::Warn(crate::WarningKind::AcceptedByUser), message);
        }
        let (cause, remedy) = self.advice(limit, wording);
        let message =
            format!("{cause} below the coverage floor, so this is no pass: it tried {tried}");
        Remark::new(ID, Status::CouldNotRun, message).note("needed", remedy).note(
            "or",
            format!("narrow the test to a phase or some paths, or accept less with {lowering}"),
        )
    }

    /// What ended the run, and what would let it reach the floor.
    fn advice(&self, limit: &Limit, wording: &dyn Wording) -> (String, String) {
        let short = || self.parts.iter().filter(|part| self.shortfall_of(part) > 0);
        let states: u64 =
            short().map(|part| self.shortfall_of(part) * part.cost.unwrap_or(1)).sum();
        // A later stage's floor grows with the states that the earlier stages reach.
        let is_exact = self.parts.len() == 1 && short().all(|part| part.cost == Some(1));
        let about = if is_exact { "" } else { "about " };
        let more = format!("{about}{}", counted(states.max(1), "more state"));
        match limit {
            Limit::States(spent) => {
                let setting = wording.setting("max-states");
                let total = spent + states.max(1);
                let remedy = format!("{more}. Raise {setting} to {about}{total}, or leave it out");
                (format!("{setting} ended the run"), remedy)
            }
            Limit::Time(per_state) => {
                let setting = wording.setting("max-time");
                let seconds = (per_state.as_secs_f64() * states as f64).ceil().max(1.0);
                let remedy =
                    format!("{more}, or about {seconds} s. Raise {setting}, or leave it out");
                (format!("{setting} ended the run"), remedy)
            }
            Limit::Failures => (
                "the run ended".to_owned(),
                format!("{more}, which were skipped because of the failures above. Fix those"),
            ),
        }
    }
}
