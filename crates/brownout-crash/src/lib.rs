//! `brownout crash`: record, enumerate, check, explain. Internal to brownout: there is no stable API.

mod capture;
mod checking;
mod command;
mod controls;
mod crash;
mod demo;
mod doctor;
mod error;
mod examine;
mod findings;
mod layout;
mod options;
mod replay;
mod rule;
mod site;
mod stored;

pub use brownout_model::Model;
pub use crash::crash;
pub use demo::{DemoRole, demo, play_demo_role};
pub use doctor::doctor;
pub use error::Error;
pub use options::{CheckOptions, CrashOptions, DEFAULT_MAX_STATES, ReplayOptions, Subject};
pub use replay::replay;
