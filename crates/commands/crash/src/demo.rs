//! `brownout demo`: finds a real bug with the real recorder, then shows that its fix passes.
//!
//! The program under test is the brownout binary itself, running the code in [`ledger`]. It gets no
//! special treatment: it is recorded, crashed and checked like any other program.

mod ledger;

use std::num::NonZeroUsize;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use brownout_base::{Event, EventSink, Reporter, Seed, Status};
use brownout_explore::{Checker, ExploreConfig, explore};
use brownout_report::Run;

pub use self::ledger::{DemoStep, run_demo_step};
use crate::command::{CheckCommands, UserCommand};
use crate::recording::{record_workload, run_setup};
use crate::runner::CommandRunner;
use crate::scenario::Scenario;
use crate::workspace::CrashWorkspace;
use crate::{Error, ExploreOptions, Result, next_command};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Reports each failure as expected, since the demo's bug is planted.
struct ExpectedFailureReporter {
    reporter: Reporter,
    is_found: AtomicBool,
}

impl EventSink for ExpectedFailureReporter {
    fn accept(&self, mut event: Event) {
        if let Event::Check(check) = &mut event
            && check.status == Status::Fail
        {
            check.status = Status::Expected;
            self.is_found.store(true, Ordering::Relaxed);
        }
        self.reporter.report(event);
    }
}

/// Tests the buggy and the fixed version of the demo program. `step_command` is the hidden
/// subcommand that calls [`run_demo_step`].
pub fn demo(step_command: &str, seed: Seed, jobs: NonZeroUsize, run: &Run) -> Result<()> {
    test_both_versions(step_command, seed, jobs, run).or_else(|error| {
        let next = next_command::after_machine_error(&error);
        next_command::report_error(error, next, None, run)
    })
}

fn test_both_versions(step_command: &str, seed: Seed, jobs: NonZeroUsize, run: &Run) -> Result<()> {
    let program = std::env::current_exe().map_err(Error::OwnProgram)?;
    let command = |step: DemoStep| {
        UserCommand(vec![program.clone().into(), step_command.into(), step.name().into()])
    };
    // Returns whether the controls passed.
    let test = |step: DemoStep, reporter: &Reporter| -> Result<bool> {
        let workspace = CrashWorkspace::new(None)?;
        let check = Some(command(DemoStep::Check));
        let mut scenario = Scenario {
            workload: command(step),
            data_dir: workspace.data_dir().to_owned(),
            commands: CheckCommands { check, ..CheckCommands::default() },
            ..Scenario::default()
        };
        run_setup(&workspace, &scenario, &command(DemoStep::Setup), TIMEOUT)?;
        let (timeline, ..) =
            record_workload(&workspace, &mut scenario, Stdio::null(), TIMEOUT, None, reporter)?;
        let options = ExploreOptions::default();
        let mut runners = CommandRunner::pool(&workspace, &scenario, &timeline, jobs, false, run)?;
        let checker = Checker::new(&mut runners, scenario.check_config(None), reporter);
        Ok(explore(&Arc::new(timeline), checker, ExploreConfig::new(&options, seed))?)
    };

    let text = "a program saves a ledger the usual way: write a new file, fsync it, rename it into \
                place, print \"saved\"";
    run.note("bug", text);
    let bug = Arc::new(ExpectedFailureReporter {
        reporter: run.with_id_prefix("demo/bug"),
        is_found: false.into(),
    });
    if !test(DemoStep::Save, &Reporter::new(bug.clone()))? {
        return Ok(());
    }
    if !bug.is_found.load(Ordering::Relaxed) {
        let message = "brownout did not find the demo's planted bug. Do not rely on brownout on \
                       this machine, and please report this";
        bug.reporter.simple_check("found", Status::Fail, message);
    }

    run.note("fix", "the same program, with an fsync of the directory after the rename");
    test(DemoStep::SaveDurably, &run.with_id_prefix("demo/fix"))?;
    run.note("next", "to test a program of your own, run `brownout init` in its project");
    Ok(())
}
