//! `fs run`: runs the user's test program, such as fsx, on a new volume.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use brownout_base::{Check, Status};
use brownout_process::{CommandResult, CommandSpec, Reaper};
use brownout_sys::{IsolationConfig, ProcessExit};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::checks::{and_passes_checker, failed_check};
use crate::engine::FsEngine;
use crate::volumes::unmount_and_check;
use crate::{Error, Result};

const DEFAULT_VOLUME_BYTES: u64 = 1 << 30;
/// The exit status by which the user's program says that it could not run.
const COULD_NOT_RUN: i32 = 2;

/// Starts an inotify watch on a new volume's root directory, where any use of the volume must
/// start. It gets an event if the root or one of its entries changes, or the volume is unmounted.
fn watch_changes(root: &Path) -> io::Result<OwnedFd> {
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let names = WatchFlags::CREATE | WatchFlags::MOVE | WatchFlags::DELETE;
    inotify::add_watch(&events, root, names | WatchFlags::MODIFY | WatchFlags::ATTRIB)?;
    Ok(events)
}

/// Runs one of the user's commands, and kills any process that it leaves behind.
pub(crate) fn run_command(spec: &CommandSpec) -> Result<CommandResult, brownout_block::Error> {
    Ok(Reaper::spawn(&IsolationConfig::default())?.run(spec)?)
}

pub(crate) fn run_program(engine: &FsEngine, argv: &[String]) -> Result<()> {
    let name = argv.first().cloned().unwrap_or_default();
    let program = brownout_sys::find_program(name.as_ref(), &std::env::current_dir()?);
    let program = program.ok_or(Error::NoProgram(name.clone()))?;
    engine.begin_controls();
    let mut volume = engine.mount_control(engine.new_volume(DEFAULT_VOLUME_BYTES)?)?;
    engine.finish_controls();
    volume.mount()?;
    engine.begin_phase(format!("running {name}"), None);
    let watch = watch_changes(&volume.dir).map_err(Error::Watch)?;
    let CommandResult { exit, output, .. } = run_command(&CommandSpec {
        argv: [program.into()].into_iter().chain(argv[1..].iter().map(Into::into)).collect(),
        cwd: volume.dir.clone().into(),
        env: vec![
            ("BROWNOUT_DIR".into(), volume.dir.clone().into()),
            ("BROWNOUT_DEVICE".into(), volume.disks[0].device.path.clone().into()),
            ("BROWNOUT_SEED".into(), engine.plan.seed.to_string().into()),
        ],
        timeout: engine.plan.filesystem.limit,
        keep_daemons: false,
    })?;
    let was_used =
        rustix::io::ioctl_fionread(&watch).map_err(|errno| Error::Watch(errno.into()))? > 0;
    drop(watch);
    let lines: Vec<&str> = output.lines().collect();
    let tail = |count: usize| lines[lines.len().saturating_sub(count)..].join("\n");
    let exit_check = |status: Status, remark: &str| {
        Check::new("program/ending", status, format!("{name} {exit}{remark}"))
            .note("it ended with", tail(3))
    };
    let unused = " without changing the volume, so it tested nothing. Make it work in its current directory, or in \"$BROWNOUT_DIR\"";
    engine.check(match exit {
        ProcessExit::Exited(126 | 127) => {
            return Err(Error::NoProgram(format!("{name}: {}", tail(1))));
        }
        ProcessExit::Exited(COULD_NOT_RUN) => {
            exit_check(Status::CouldNotRun, ", which means that it could not run")
        }
        _ if exit.is_success() && was_used => exit_check(Status::Pass, ""),
        _ if exit.is_success() => exit_check(Status::CouldNotRun, unused),
        _ => failed_check("program/ending", &name, &format!("the program {exit}\n{}", tail(20))),
    });
    engine.begin_phase("unmounting", None);
    unmount_and_check(&mut volume)?;
    let checked = and_passes_checker(&volume.description);
    engine.pass("program/volume", format!("the volume unmounts{checked}"));
    Ok(())
}
