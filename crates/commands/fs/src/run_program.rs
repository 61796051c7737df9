//! `fs run`: runs the user's test program, such as fsx, on a new volume.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use brownout_base::{Check, Status};
use brownout_process::{CommandSpec, Reaper};
use brownout_sys::{IsolationConfig, ProcessExit};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::Error;
use crate::engine::{FsEngine, begin_phase, failed_check, report_status, send_check};

const DEFAULT_VOLUME_BYTES: u64 = 1 << 30;
/// The exit status by which the user's program says that it could not run.
const COULD_NOT_RUN: i32 = 2;

/// An inotify watch on a new volume's root directory, where any use of the volume must start.
struct ChangeWatch(OwnedFd);

impl ChangeWatch {
    fn start(root: &Path) -> io::Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let changes = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::MOVE
            | WatchFlags::DELETE;
        inotify::add_watch(&events, root, changes)?;
        Ok(Self(events))
    }

    /// Whether the root or one of its entries has changed, or the volume has been unmounted.
    fn has_seen_change(self) -> io::Result<bool> {
        Ok(rustix::io::ioctl_fionread(&self.0)? > 0)
    }
}

pub(crate) fn run_program(engine: &FsEngine, argv: &[String]) -> Result<(), Error> {
    let name = argv.first().cloned().unwrap_or_default();
    let program = brownout_sys::find_program(name.as_ref(), &std::env::current_dir()?);
    let program = program.ok_or(Error::NoProgram(name.clone()))?;
    begin_phase("running the controls", None);
    let mut volume = engine.new_volume(engine.volume_size(DEFAULT_VOLUME_BYTES), 1)?;
    engine.mount_control(&mut volume)?;
    engine.finish_controls();
    volume.mount()?;
    begin_phase(format!("running {name}"), None);
    let variables: [(&str, &Path); 2] =
        [("BROWNOUT_DIR", &volume.dir), ("BROWNOUT_DEVICE", &volume.disks[0].device.path)];
    let seed = ("BROWNOUT_SEED".into(), engine.plan.seed.to_string().into());
    let spec = CommandSpec {
        argv: [program.into()].into_iter().chain(argv[1..].iter().map(Into::into)).collect(),
        cwd: volume.dir.clone().into(),
        env: variables
            .map(|(name, path)| (name.into(), path.into()))
            .into_iter()
            .chain([seed])
            .collect(),
        timeout: engine.plan.filesystem.limit,
        keep_daemons: false,
    };
    let watch = ChangeWatch::start(&volume.dir).map_err(Error::Watch)?;
    let result =
        Reaper::spawn(&IsolationConfig::default()).and_then(|mut reaper| reaper.run(&spec));
    let result = result.map_err(brownout_block::Error::from)?;
    let lines: Vec<&str> = result.output.lines().collect();
    let was_used = watch.has_seen_change().map_err(Error::Watch)?;
    let exit_check = |status: Status, message: String| {
        Check::new("program/ending", status, message)
            .note("it ended with", lines[lines.len().saturating_sub(3)..].join("\n"))
    };
    send_check(match result.exit {
        ProcessExit::Exited(126 | 127) => {
            return Err(Error::NoProgram(format!("{name}: {}", lines.last().unwrap_or(&""))));
        }
        exit @ ProcessExit::Exited(COULD_NOT_RUN) => exit_check(
            Status::CouldNotRun,
            format!("{name} {exit}, which means that it could not run"),
        ),
        exit if exit.is_success() && was_used => exit_check(Status::Pass, format!("{name} {exit}")),
        exit if exit.is_success() => exit_check(
            Status::CouldNotRun,
            format!(
                "{name} {exit} without changing the volume, so it tested nothing. Make it work in its current directory, or in \"$BROWNOUT_DIR\""
            ),
        ),
        exit => failed_check(
            "program/ending".to_owned(),
            &name,
            &format!("the program {exit}\n{}", lines[lines.len().saturating_sub(20)..].join("\n")),
        ),
    });
    begin_phase("unmounting", None);
    volume.unmount()?;
    volume.run_checker()?;
    let checked =
        if volume.description.has_checker() { " and passes the filesystem checker" } else { "" };
    report_status("program/volume", Status::Pass, format!("the volume unmounts{checked}"));
    Ok(())
}
