//! `brownout demo`: a real bug and its fix, through the real recorder.
//!
//! The program under test is this binary, playing the roles in [`ledger`]. Nothing else knows that:
//! it is recorded, crashed and checked like any other.

mod ledger;

use std::num::NonZeroUsize;
use std::time::Duration;

use brownout_core::{Check, Run, Status};
use brownout_model::{Budget, Rules, Seed};

pub use self::ledger::{DemoRole, play_demo_role};
use crate::capture::{capture, set_up};
use crate::command::{Command, Steps};
use crate::examine::{Plan, Voice, examine};
use crate::site::Site;
use crate::{DEFAULT_MAX_STATES, Error};

const LIMIT: Duration = Duration::from_secs(60);

/// Shows the bug being found and the fix passing. `role_command` is the hidden subcommand that
/// leads to [`play_demo_role`].
pub fn demo(role_command: &str, seed: Seed, jobs: NonZeroUsize, run: &Run) -> Result<(), Error> {
    let program = brownout_sys::own_program().map_err(Error::OwnProgram)?;
    let command = |role: DemoRole| {
        Command(vec![program.clone().into(), role_command.into(), role.name().into()])
    };
    let steps = Steps { recover: None, check: Some(command(DemoRole::Audit)) };
    let plan = Plan {
        steps: &steps,
        rules: Rules::default(),
        budget: Budget { states: DEFAULT_MAX_STATES, seed },
        jobs,
        timeout: None,
    };
    let test = |role: DemoRole, voice: Voice<'_>| {
        let site = Site::new(None)?;
        set_up(&site, &command(DemoRole::Open), LIMIT)?;
        examine(&site, &capture(&site, &command(role), LIMIT, voice)?.0, plan, voice)
    };

    run.note("bug", "a program saves a ledger the usual way: write a new file, fsync it, rename it into place, say \"saved\"");
    let voice = Voice { run, prefix: "demo/bug" };
    let Some(findings) = test(DemoRole::Save, voice)? else { return Ok(()) };
    if findings.is_empty() {
        voice.check(Check::new("found", Status::Fail, "the bug was not found. Do not rely on brownout on this machine, and please report this"));
    }
    for finding in findings {
        voice.check(Check { status: Status::Expected, finding: None, replay: None, ..finding });
    }

    run.note("fix", "the same program, with an fsync of the directory after the rename");
    let voice = Voice { run, prefix: "demo/fix" };
    for finding in test(DemoRole::SaveDurably, voice)?.unwrap_or_default() {
        voice.check(Check { finding: None, replay: None, ..finding });
    }
    run.note(
        "next",
        "test a program of your own: brownout crash --setup CMD --check CMD -- PROGRAM",
    );
    Ok(())
}
