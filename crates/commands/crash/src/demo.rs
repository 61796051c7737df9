//! `brownout demo`: finds a real bug with the real recorder, then shows that its fix passes.
//!
//! The program under test is the brownout binary itself, running the code in [`ledger`]. It gets no
//! special treatment: it is recorded, crashed and checked like any other program.

mod ledger;

use std::num::NonZeroUsize;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_base::{Check, Seed, Status};
use brownout_explore::{ExploreConfig, explore};
use brownout_report::Run;

pub use self::ledger::{DemoStep, run_demo_step};
use crate::command::{CheckCommands, UserCommand};
use crate::recording::{FirstRecording, record_workload, run_setup};
use crate::reporter::{ScenarioReporter, finding_check};
use crate::scenario::Scenario;
use crate::workspace::CrashWorkspace;
use crate::{Error, ExploreOptions, pool};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Tests the buggy and the fixed version of the demo program. `step_command` is the hidden
/// subcommand that calls [`run_demo_step`].
pub fn demo(step_command: &str, seed: Seed, jobs: NonZeroUsize, run: &Run) -> Result<(), Error> {
    let program = brownout_sys::current_exe().map_err(Error::OwnProgram)?;
    let command = |step: DemoStep| {
        UserCommand(vec![program.clone().into(), step_command.into(), step.name().into()])
    };
    let config = ExploreConfig {
        options: &ExploreOptions::default(),
        started: Instant::now(),
        seed,
        workload_timeout: None,
        real_crashes: None,
        store: None,
    };
    // Reports findings with `status`, and returns their number, or `None` if a control failed.
    let test = |step: DemoStep,
                reporter: ScenarioReporter<'_>,
                status: Status|
     -> Result<Option<u32>, Error> {
        let (workspace, steps) = (
            CrashWorkspace::new(None)?,
            CheckCommands { check: Some(command(DemoStep::Check)), ..CheckCommands::default() },
        );
        let scenario = Scenario {
            workload: command(step),
            data_dir: workspace.data_dir().to_owned(),
            commands: steps,
            ..Scenario::default()
        };
        run_setup(&workspace, &scenario, &command(DemoStep::Setup), TIMEOUT)?;
        let FirstRecording { timeline, read_counts: reading, .. } =
            record_workload(&workspace, &scenario, Stdio::null(), TIMEOUT, None, reporter)?;
        let mut findings = 0;
        let (scenario, timeline) =
            (Scenario { read_counts: reading, ..scenario }, Arc::new(timeline));
        let controls_passed = explore(
            &timeline,
            pool::check_config(&scenario, None),
            config,
            |records| {
                Ok(pool::spawn_runners(&workspace, &scenario, &timeline, jobs, records, run)?)
            },
            brownout_explore::ReporterRef(&reporter),
            &mut |finding, reproducer| {
                findings += 1;
                reporter.check(Check { status, ..finding_check(finding, reproducer) });
            },
        )?;
        Ok(controls_passed.then_some(findings))
    };

    run.note("bug", "a program saves a ledger the usual way: write a new file, fsync it, rename it into place, print \"saved\"");
    let reporter = ScenarioReporter { run, prefix: "demo/bug" };
    let Some(findings) = test(DemoStep::Save, reporter, Status::Expected)? else { return Ok(()) };
    if findings == 0 {
        reporter.check(Check::new("found", Status::Fail, "brownout did not find the demo's planted bug. Do not rely on brownout on this machine, and please report this"));
    }

    run.note("fix", "the same program, with an fsync of the directory after the rename");
    test(DemoStep::SaveDurably, ScenarioReporter { run, prefix: "demo/fix" }, Status::Fail)?;
    run.note(
        "next",
        "test a program of your own: brownout crash --setup CMD --check CMD -- PROGRAM",
    );
    Ok(())
}
