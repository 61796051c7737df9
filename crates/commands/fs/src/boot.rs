//! `fs boot`: boots a guest with the volume as its root filesystem.

mod init;

use std::io;

use brownout_base::{Check, Status};
use brownout_block::VOLUME_LABEL;
use brownout_process::{PollResult, Transport};
use brownout_vm::GuestDisk;

pub(crate) use self::init::verify_mapped_file;
pub use self::init::{BOOT_INIT_COMMAND, serve_boot_init};
use self::init::{BOOT_STEPS, BootConfig, BootMessage};
use crate::checks::{and_passes_checker, failed_check};
use crate::context::FsContext;
use crate::disk_session::DiskSession;
use crate::protocol::{DiskAction, DiskResult};
use crate::replay::RerunTask;
use crate::{Error, Result};

const DEFAULT_VOLUME_BYTES: u64 = 256 << 20;
const WRONG_LABEL: &str = "ELSEWHERE";
const AFTERWARDS: &str = "boot/afterwards";
const GUEST_DOWN: &str = "the guest crashed or hung";

/// How far one boot from the volume got.
struct VolumeBootResult {
    /// How many of [`BOOT_STEPS`] succeeded.
    steps_done: usize,
    /// The error of the next step. There is none if the guest went down instead.
    error: Option<String>,
}

pub(crate) fn boot(context: &FsContext<'_>) -> Result<()> {
    let FsContext { description, plan, run, .. } = context;
    let fail = |check: Check| RerunTask::Boot.report(check, plan, run);
    if description.userspace || !description.is_labelled() {
        return Err(Error::NotBootable(description.name.clone()));
    }
    let blank = context.blank_image(DEFAULT_VOLUME_BYTES);
    let mut session = DiskSession::new(context, vec![plan.filesystem.clone()], &blank)?;
    let drive = session.drive().ok_or(Error::NeedsKernel("fs boot"))?.clone();
    session.require(DiskAction::InstallRoot)?;
    let installed = session.content()?;
    session.checker_control(&installed)?;
    session.shut_down()?;

    drive.load(&installed);
    run.check(wrong_label_control(context, &drive)?);

    drive.load(&installed);
    let VolumeBootResult { steps_done, error } = boot_from_label(context, &drive, VOLUME_LABEL)?;
    for (id, step) in &BOOT_STEPS[..steps_done] {
        run.simple_check(*id, Status::Pass, step);
    }
    if let Some((id, step)) = BOOT_STEPS.get(steps_done) {
        run.mark_prefix_not_run("boot/");
        let headline = format!("the boot stopped at the step \"{step}\"");
        fail(failed_check(*id, &headline, error.as_deref().unwrap_or(GUEST_DOWN)));
        return Ok(());
    }
    // Cut the power now. The root is read-only, so everything written must already be durable.
    let trace = drive.trace(description.atomic_unit);
    drive.load(&trace.image(&trace.minimal_crash(trace.log.entries.len())));
    for request in [DiskAction::VerifyRoot, DiskAction::RunChecker] {
        match session.execute(request)? {
            DiskResult::Done(_) => continue,
            DiskResult::Failed(step, output) => {
                let headline = format!("after a power cut, the {step} failed");
                fail(failed_check(AFTERWARDS, &headline, &output));
            }
            DiskResult::Crashed(reports) => {
                for report in reports {
                    fail(context.crash_check(AFTERWARDS, &report));
                }
            }
        }
        return session.shut_down();
    }
    let checked = and_passes_checker(description);
    let message = format!("after a power cut, the volume holds the data that was written{checked}");
    run.simple_check(AFTERWARDS, Status::Pass, message);
    session.shut_down()
}

/// The control: a boot with a label that the volume does not have must fail cleanly at the mount.
fn wrong_label_control(context: &FsContext<'_>, drive: &GuestDisk) -> Result<Check> {
    let problem = match boot_from_label(context, drive, WRONG_LABEL)? {
        VolumeBootResult { steps_done: 0, error: Some(error) } => {
            let message =
                "a boot with a wrong volume label does not reach the init process on the volume";
            let last_line = error.lines().last().unwrap_or_default();
            return Ok(
                Check::new("control/label", Status::Pass, message).note("it said", last_line)
            );
        }
        VolumeBootResult { steps_done: 0, error: None } => GUEST_DOWN,
        _ => "the volume was mounted. Make the description's `mount` use \"$BROWNOUT_LABEL\"",
    };
    Err(Error::ControlFailed(format!("when booting with a wrong volume label, {problem}")))
}

/// Boots a guest whose root is the volume labelled `label`, and follows its progress.
fn boot_from_label(
    context: &FsContext<'_>,
    drive: &GuestDisk,
    label: &str,
) -> Result<VolumeBootResult> {
    let filesystem = &context.plan.filesystem;
    let mut vm = context.boot(Some(drive))?.ok_or(Error::NeedsKernel("fs boot"))?;
    let root = Some((filesystem.clone(), label.to_owned()));
    let config = serde_json::to_string(&BootConfig { root, key: context.plan.seed });
    let arguments = vec![BOOT_INIT_COMMAND.to_owned(), config.map_err(io::Error::from)?];
    vm.replace_init(arguments, filesystem.limit);
    let mut result = VolumeBootResult { steps_done: 0, error: None };
    while result.error.is_none() && result.steps_done < BOOT_STEPS.len() {
        match vm.poll_line()? {
            PollResult::Line(line) => match serde_json::from_str(&line).map_err(io::Error::from)? {
                BootMessage::StepDone => result.steps_done += 1,
                BootMessage::Failed(error) => result.error = Some(error),
                BootMessage::CouldNotRun(cause) => return Err(Error::FromChild(cause)),
            },
            PollResult::Stopped(_) => break,
            PollResult::Idle => {}
        }
    }
    context.report_kernel(&vm.wait_for_reports()?, "booting from the volume");
    Ok(result)
}
