//! `fs boot`: boots a guest with the volume as its root filesystem.

mod init;

use brownout_base::{Check, Status};
use brownout_block::VOLUME_LABEL;
use brownout_process::{PollResult, Transport};
use brownout_vm::Vm;

pub(crate) use self::init::verify_mapped_file;
pub use self::init::{BOOT_INIT_COMMAND, serve_boot_init};
use self::init::{BootConfig, BootMessage, BootStep};
use crate::Error;
use crate::agent::{AgentRequest, AgentResult};
use crate::agent_session::{AgentSession, FsContext};
use crate::engine::failed_check;
use crate::rerun::{self, RerunTask};

const DEFAULT_VOLUME_BYTES: u64 = 256 << 20;
const WRONG_LABEL: &str = "ELSEWHERE";

/// How far one boot from the volume got.
struct BootResult<'a> {
    reached: Vec<BootStep>,
    /// The error that stopped the boot.
    error: Option<String>,
    /// The machine, unless it crashed or hung.
    machine: Option<Vm<'a>>,
}

pub(crate) fn boot(context: &FsContext<'_>) -> Result<(), Error> {
    let (description, run) = (&context.description, context.run);
    let fail = |check: Check| rerun::report(context, check, RerunTask::Boot);
    if description.userspace || !description.is_labelled() {
        return Err(Error::NotBootable(description.name.clone()));
    }
    let mut session = AgentSession::new(
        context,
        vec![context.plan.filesystem.clone()],
        &context.blank_image(DEFAULT_VOLUME_BYTES),
    )?;
    let drive = session.drive().ok_or(Error::NeedsKernel("fs boot"))?.clone();
    session.require(AgentRequest::InstallRoot)?;
    let installed = session.content()?;
    session.checker_control(&installed)?;
    session.shut_down()?;

    session.load(&installed)?;
    let control = boot_from_label(context, &session, WRONG_LABEL)?;
    let Some(machine) = control.machine.filter(|_| control.reached.is_empty()) else {
        let problem = if control.reached.is_empty() {
            "the guest crashed or hung"
        } else {
            "the volume was mounted anyway. Make the description's `mount` use \"$BROWNOUT_LABEL\""
        };
        return Err(Error::ControlFailed(format!(
            "when booting with a wrong volume label, {problem}"
        )));
    };
    drop(machine);
    let output = control.error.unwrap_or_default();
    let message = "a boot with a wrong volume label does not reach the init process on the volume";
    run.check(
        Check::new("control/label", Status::Pass, message)
            .note("it said", output.lines().last().unwrap_or_default()),
    );

    session.load(&installed)?;
    let BootResult { reached, error, machine } = boot_from_label(context, &session, VOLUME_LABEL)?;
    drop(machine);
    reached.iter().for_each(|milestone| {
        run.check(Check::new(milestone.id(), Status::Pass, milestone.description()))
    });
    if let Some(missed) = BootStep::ALL.get(reached.len()) {
        run.mark_prefix_not_run("boot/");
        let output = error.unwrap_or("the guest crashed or hung".to_owned());
        fail(failed_check(
            missed.id().to_owned(),
            &format!("the boot stopped at the step \"{}\"", missed.description()),
            &output,
        ));
        return Ok(());
    }
    // Cut the power now. The root is read-only, so everything written must already be durable.
    let trace = drive.trace(description.atomic_unit);
    session.load(&trace.image(&trace.minimal_crash(trace.log.entries.len())))?;
    for request in [AgentRequest::VerifyRoot, AgentRequest::RunChecker] {
        match session.execute(request)? {
            AgentResult::Done(_) => continue,
            AgentResult::Failed(step, output) => fail(failed_check(
                "boot/afterwards".to_owned(),
                &format!("after a power cut, the {step} failed"),
                &output,
            )),
            AgentResult::Crashed(reports) => reports
                .iter()
                .for_each(|report| fail(context.failed_check("boot/afterwards", report))),
        }
        return session.shut_down();
    }
    let checked = if description.has_checker() { " and passes the filesystem checker" } else { "" };
    run.check(Check::new(
        "boot/afterwards",
        Status::Pass,
        format!("after a power cut, the volume holds the data that was written{checked}"),
    ));
    session.shut_down()
}

/// Boots a guest whose root is the volume labelled `label`, and follows its progress.
fn boot_from_label<'a>(
    context: &FsContext<'_>,
    session: &AgentSession<'a>,
    label: &str,
) -> Result<BootResult<'a>, Error> {
    let (plan, mut machine) = (context.plan, session.boot()?.ok_or(Error::NeedsKernel("fs boot"))?);
    let config = BootConfig {
        filesystem: Some(plan.filesystem.clone()),
        label: label.to_owned(),
        key: plan.seed,
    };
    let config = serde_json::to_string(&config).map_err(std::io::Error::from)?;
    machine.replace_init(vec![BOOT_INIT_COMMAND.to_owned(), config], plan.filesystem.limit);
    let (mut reached, mut error, mut is_up) = (Vec::new(), None, true);
    while is_up && error.is_none() && reached.len() < BootStep::ALL.len() {
        match machine.poll_line()? {
            PollResult::Line(line) => {
                match serde_json::from_str(&line).map_err(std::io::Error::from)? {
                    BootMessage::Reached(milestone) => reached.push(milestone),
                    BootMessage::Failed(output) => error = Some(output),
                    BootMessage::CouldNotRun(cause) => return Err(Error::FromChild(cause)),
                }
            }
            PollResult::Stopped(_) => is_up = false,
            PollResult::Idle => {}
        }
    }
    context.report_kernel(&machine.wait_for_reports()?, "booting from the volume");
    Ok(BootResult { reached, error, machine: is_up.then_some(machine) })
}
