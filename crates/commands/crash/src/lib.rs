//! `brownout crash`: record, enumerate, check, explain. Internal to brownout: there is no stable API.

mod capture;
mod command;
mod crash;
mod crew;
mod demo;
mod doctor;
mod error;
mod figures;
mod options;
mod project;
mod real;
mod replay;
mod scenario;
mod sharing;
mod site;
mod stdin;
mod stored;
mod voice;
mod worker;

pub use brownout_explore::{Exploring, MOST_DEPTH, Role, Roles};
pub use brownout_model::{FaultKind, Model};
pub use crash::crash;
pub use demo::{DemoRole, demo, play_demo_role};
pub use doctor::doctor;
pub use error::Error;
pub use options::{
    ANY_REFUSAL, CheckOptions, CrashOptions, FaultChoice, RealOptions, ReplayOptions, Subject,
    parse_role,
};
pub use project::{Profile, ProjectOptions, run_project};
pub use replay::replay;
pub use sharing::merge;
