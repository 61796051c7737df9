//! `brownout demo`: a real bug and its fix, through the real recorder.
//!
//! The program under test is this binary, playing the roles in [`ledger`]. Nothing else knows that:
//! it is recorded, crashed and checked like any other.

mod ledger;

use std::num::NonZeroUsize;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::{Check, Seed, Status};
use brownout_explore::{Plan, examine};
use brownout_report::Run;

pub use self::ledger::{DemoRole, play_demo_role};
use crate::capture::{Captured, capture, set_up};
use crate::command::{Command, Steps};
use crate::scenario::Scenario;
use crate::site::Site;
use crate::voice::{Voice, finding_of};
use crate::{Error, Exploring, crew};

const LIMIT: Duration = Duration::from_secs(60);

/// Shows the bug being found and the fix passing. `role_command` is the hidden subcommand that
/// leads to [`play_demo_role`].
pub fn demo(role_command: &str, seed: Seed, jobs: NonZeroUsize, run: &Run) -> Result<(), Error> {
    let program = brownout_sys::own_program().map_err(Error::OwnProgram)?;
    let command = |role: DemoRole| {
        Command(vec![program.clone().into(), role_command.into(), role.name().into()])
    };
    let plan = Plan {
        exploring: &Exploring::default(),
        started: Instant::now(),
        seed,
        workload_timeout: None,
        real: None,
        memory: None,
    };
    // Reports findings with `status`. Says how many there were, unless the controls did not hold.
    let test = |role: DemoRole, voice: Voice<'_>, status: Status| -> Result<Option<u32>, Error> {
        let (site, steps) =
            (Site::new(None)?, Steps { check: Some(command(DemoRole::Audit)), ..Steps::default() });
        let scenario = Scenario {
            workload: command(role),
            data: site.data().to_owned(),
            steps,
            ..Scenario::default()
        };
        set_up(&site, &scenario, &command(DemoRole::Open), LIMIT)?;
        let Captured { timeline, reading, .. } =
            capture(&site, &scenario, Stdio::null(), LIMIT, None, voice)?;
        let mut findings = 0;
        let (scenario, timeline) = (Scenario { reading, ..scenario }, Arc::new(timeline));
        let held = examine(
            &timeline,
            crew::terms(&scenario, None),
            plan,
            |records| Ok(crew::hire(&site, &scenario, &timeline, jobs, records, run)?),
            brownout_explore::Voice(&voice),
            &mut |finding, witness| {
                findings += 1;
                voice.check(Check { status, ..finding_of(finding, witness) });
            },
        )?;
        Ok(held.then_some(findings))
    };

    run.note("bug", "a program saves a ledger the usual way: write a new file, fsync it, rename it into place, say \"saved\"");
    let voice = Voice { run, prefix: "demo/bug" };
    let Some(findings) = test(DemoRole::Save, voice, Status::Expected)? else { return Ok(()) };
    if findings == 0 {
        voice.check(Check::new("found", Status::Fail, "the bug was not found. Do not rely on brownout on this machine, and please report this"));
    }

    run.note("fix", "the same program, with an fsync of the directory after the rename");
    test(DemoRole::SaveDurably, Voice { run, prefix: "demo/fix" }, Status::Fail)?;
    run.note(
        "next",
        "test a program of your own: brownout crash --setup CMD --check CMD -- PROGRAM",
    );
    Ok(())
}
