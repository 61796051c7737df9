//! The verdict rule for the *coverage floor*, the least that a run must try before it may pass.
//!
//! Each command decides what is in its floor, and words its own messages.

use crate::{Check, Status, WarningKind};

/// The id of the check that says whether a run reached its coverage floor.
pub const FLOOR_CHECK: &str = "coverage/floor";

/// A run's progress towards one part of its coverage floor.
#[derive(Clone, Copy, Debug, Default)]
pub struct FloorTally {
    /// The number of units, such as states or faults, in this part.
    pub required: u64,
    /// How many of them have been tried.
    pub tried: u64,
}

impl FloorTally {
    /// How many more units a pass needs, if `--min-coverage` is `percent`.
    pub fn shortfall(self, percent: u8) -> u64 {
        self.required.saturating_mul(percent.into()).div_ceil(100).saturating_sub(self.tried)
    }
}

/// Whether a run tried enough to pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloorResult {
    /// The whole floor was tried.
    Reached,
    /// The run is below the floor, but `--min-coverage` accepts it.
    Accepted,
    /// The run is below `--min-coverage`, so it cannot pass.
    Missed,
}

impl FloorResult {
    /// The result for a floor of these `parts`. `--min-coverage` is `percent`, and applies to each.
    pub fn new(parts: &[FloorTally], percent: u8) -> Self {
        if parts.iter().all(|part| part.tried >= part.required) {
            Self::Reached
        } else if parts.iter().all(|part| part.shortfall(percent) == 0) {
            Self::Accepted
        } else {
            Self::Missed
        }
    }

    /// The check that reports this result.
    pub fn check(self, message: String) -> Check {
        match self {
            Self::Reached => Check::new(FLOOR_CHECK, Status::Pass, message),
            Self::Accepted => Check::warning(FLOOR_CHECK, WarningKind::AcceptedByUser, message),
            Self::Missed => Check::new(FLOOR_CHECK, Status::CouldNotRun, message),
        }
    }
}
