//! The model, tested through its interface.
#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod diagnosis;
mod exploring;
mod floor;
mod focusing;
mod losses;
mod measured;
mod posix;
mod properties;
mod receipts;
mod script;
