//! The supervisor: validates the options, prepares the guest, and runs the subcommand.

mod evidence;
mod repeats;
mod task;

use std::time::Duration;

use brownout_base::{Check, WarningKind};
use brownout_block::KernelLogWatch;
use brownout_report::Run;
use brownout_vm::PreparedGuest;

pub(crate) use self::evidence::blocked_stacks;
pub(crate) use self::repeats::RepeatCheckCollector;
use crate::context::FsContext;
use crate::needs::guest_needs;
use crate::{Error, FsOptions, FsPlan, FsTask, Result, WorkAssignment, boot, fuzz, matrix};

/// Runs the `fs` subcommand that `options` describe, and reports to `run`.
///
/// # Errors
/// If the run stops before it has a verdict.
pub fn run_fs(options: &FsOptions, run: &Run) -> Result<()> {
    let FsOptions { plan, repeat, scratch } = options;
    if matches!(plan.task, FsTask::Crash(_) | FsTask::Log(_) | FsTask::Errors(_)) {
        run.count("states_checked_count", 0);
    }
    let description = plan.filesystem.description()?;
    let name = description.name.clone();
    if !matches!(plan.task, FsTask::Log(_)) {
        plan.filesystem.validate_size()?;
    }
    if description.untried {
        let text = format!("the description of {name} has never been tested, so suspect it first");
        run.note("untried", text);
    }
    for entry in description.obsolete_capabilities() {
        let message = format!(
            "`{entry}` in the description's `lacks` no longer excuses anything. Remove it, and list known failures with --expect"
        );
        run.check(Check::warning(format!("description/{entry}"), WarningKind::StaleEntry, message));
    }
    if let FsTask::Crash(task) | FsTask::Errors(task) = &plan.task
        && task.workload.is_none()
        && task.length.is_none()
    {
        // A random sample can miss a known failure, so no expectation is reported as stale.
        run.mark_prefix_not_run("crash/");
        run.mark_prefix_not_run("errors/");
    }
    match plan.task {
        FsTask::Fuzz(_) | FsTask::Boot if *repeat > 1 => {
            return Err(Error::RepeatUnsupported(plan.task.name()));
        }
        FsTask::Matrix(_) | FsTask::Boot if plan.guest.is_none() => {
            return Err(Error::NeedsKernel("this command"));
        }
        _ if plan.guest.is_none() && !brownout_sys::is_root() => {
            return Err(brownout_block::Error::NotRoot.into());
        }
        _ => {}
    }
    let plan = &FsPlan { assignment: WorkAssignment::load(options, run)?, ..plan.clone() };
    let guest = match &plan.guest {
        Some(options) => Some(PreparedGuest::prepare(options, guest_needs(plan)?)?),
        None => None,
    };
    // `fs matrix` repeats each of its cells, and not the whole run.
    let is_repeated = *repeat > 1 && !matches!(plan.task, FsTask::Matrix(_));
    let context = FsContext {
        plan,
        description,
        guest: guest.as_ref(),
        scratch_parent: &scratch.clone().unwrap_or_else(std::env::temp_dir),
        run,
        repeats: RepeatCheckCollector::new(is_repeated).into(),
        findings: Default::default(),
    };
    let result = match &plan.task {
        FsTask::Fuzz(task) => fuzz::fuzz(&context, task),
        FsTask::Matrix(task) => matrix::matrix(&context, task, *repeat),
        FsTask::Boot => boot::boot(&context),
        _ => run_repeats(&context, *repeat),
    };
    if matches!(plan.task, FsTask::Crash(_) | FsTask::Errors(_))
        && run.has_failed()
        && context.description.known_defects().is_some()
    {
        let text =
            format!("`brownout fs describe {name} --known-defects` prints a file for --expect");
        run.note("known defects", text);
    }
    let Some(guest) = &guest else { return result };
    result.and(guest.report_summary(run).map_err(Error::from))
}

/// Runs the task `repeat` times, each in a new engine. With a guest, each run gets a new boot.
fn run_repeats(context: &FsContext<'_>, repeat: u32) -> Result<()> {
    let mut kernel_log = context.guest.is_none().then(KernelLogWatch::follow);
    let mut result = Ok(());
    for round in 0..repeat {
        let mut plan = context.plan.clone();
        plan.seed = plan.seed.wrapping_add(round.into());
        // The runs that are still to come share what is left of `--max-time` equally.
        if let Some(max_time) = plan.task.max_time() {
            let remaining = max_time.saturating_sub(context.repeats.lock().time_spent());
            if round > 0 && remaining == Duration::ZERO {
                context.repeats.lock().skip_runs(context.run, repeat - round);
                break;
            }
            plan.task.set_max_time(Some(remaining / (repeat - round)));
        }
        // Forget the earlier runs' findings, so that the failure rate counts each run that has one.
        context.findings.lock().clear();
        if let Some(guest) = context.guest {
            guest.forget_reported_bugs();
        }
        tracing::debug!(task = plan.task.name(), seed = plan.seed, "starting a run");
        let scratch = brownout_block::create_scratch(context.scratch_parent)?;
        result = task::supervise(context, &plan, scratch, kernel_log.as_mut());
        if result.as_ref().is_err_and(Error::is_interrupted) {
            break;
        }
        result = context.repeats.lock().end_run(context.run, plan.seed, result);
    }
    context.repeats.lock().report(context.run);
    if let Some(log) = kernel_log {
        log.report(context.run);
    }
    result
}
