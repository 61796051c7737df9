//! `brownout crash`: record, enumerate, check, explain. Internal to brownout: there is no stable API.

mod capture;
mod checking;
mod command;
mod controls;
mod crash;
mod demo;
mod doctor;
mod episode;
mod error;
mod examine;
mod findings;
mod globs;
mod options;
mod outcome;
mod project;
mod receipt;
mod replay;
mod scenario;
mod site;
mod standard;
mod stdin;
mod stored;
mod voice;
mod worker;

pub use brownout_model::Model;
pub use brownout_record::FaultKind;
pub use crash::crash;
pub use demo::{DemoRole, demo, play_demo_role};
pub use doctor::doctor;
pub use error::Error;
pub use options::{
    CheckOptions, CrashOptions, Exploring, MOST_DEPTH, ReplayOptions, Role, Roles, Subject,
    parse_duration, parse_faults, parse_role,
};
pub use project::{Profile, ProjectOptions, run_project};
pub use replay::replay;
