//! The stages of a crash test, and the words of its findings. Internal to brownout: there is no stable API.
//!
//! [`examine`] takes one recorded run through the controls, crashes, faults and crashed recoveries.
//! It runs nothing itself. A [`Worker`] does that, with processes for `brownout crash` and with
//! closures for `brownout-sim`, and a [`Listener`] hears what comes of it.

mod checking;
mod controls;
mod damage;
mod episode;
mod error;
mod examine;
mod findings;
mod globs;
mod inputs;
mod memory;
mod outcome;
mod receipt;
mod standard;
mod terms;
mod voice;
mod worker;

pub use checking::{Checker, hang_limit};
pub use controls::hold_controls;
pub use episode::{Episode, Exhibit, ExhibitKey, Witness, Wreck};
pub use error::Error;
pub use examine::{
    CONFIRMATIONS, Plan, REFUSED_LATE, Real, RealState, all_pass, examine, floor_points, perform,
    try_fault,
};
pub use findings::fault_clause;
pub use globs::Globs;
pub use memory::{Memory, Ruling, Survey};
pub use outcome::{Class, Ending, Judgement, Manner, Rejection, outcomes};
pub use standard::{Files, Standard, files_of};
pub use terms::{DEFAULT_WORKLOAD_LIMIT, Exploring, MOST_DEPTH, Role, Roles, Terms, Wording};
pub use voice::{Listener, Progress, Remark, Status, Voice, WarningKind, counted, some_of};
pub use worker::{Crew, Inputs, Performance, Procedure, Recording, Trial, Worker};
