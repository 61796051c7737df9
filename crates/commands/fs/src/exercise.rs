//! `fs run`: the user's own exerciser, on a fresh volume.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use brownout_base::{Check, Status};
use brownout_process::{Job, Keeper};
use brownout_sys::{Ending, Isolation};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::Error;
use crate::engine::{Engine, check, doing, failure, say};

const USUAL_BYTES: u64 = 1 << 30;
/// The exit status with which an exerciser says that it could not run.
const COULD_NOT_RUN: i32 = 2;

/// Watches the root directory of a new volume. Any use of the volume starts with a change there.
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

    /// Whether the root or an entry of it has changed, or the volume has been unmounted.
    fn has_seen_change(self) -> io::Result<bool> {
        Ok(rustix::io::ioctl_fionread(&self.0)? > 0)
    }
}

pub(crate) fn exercise(engine: &Engine, words: &[String]) -> Result<(), Error> {
    let name = words.first().cloned().unwrap_or_default();
    let program = brownout_sys::find_program(name.as_ref(), &std::env::current_dir()?);
    let program = program.ok_or(Error::NoProgram(name.clone()))?;
    doing("trying the controls", None);
    let mut volume = engine.volume(engine.size(USUAL_BYTES), 1)?;
    engine.try_out(&mut volume)?;
    engine.trust();
    volume.mount()?;
    doing(format!("running {name}"), None);
    let variables: [(&str, &Path); 2] =
        [("BROWNOUT_DIR", &volume.dir), ("BROWNOUT_DEVICE", &volume.disks[0].device.path)];
    let seed = ("BROWNOUT_SEED".into(), engine.plan.seed.to_string().into());
    let job = Job {
        argv: [program.into()].into_iter().chain(words[1..].iter().map(Into::into)).collect(),
        cwd: volume.dir.clone().into(),
        env: variables
            .map(|(name, path)| (name.into(), path.into()))
            .into_iter()
            .chain([seed])
            .collect(),
        limit: engine.plan.filesystem.limit,
        spare_descendants: false,
    };
    let watch = ChangeWatch::start(&volume.dir).map_err(Error::Watch)?;
    let outcome = Keeper::start(&Isolation::default()).and_then(|mut keeper| keeper.run(&job));
    let outcome = outcome.map_err(brownout_block::Error::from)?;
    let lines: Vec<&str> = outcome.output.lines().collect();
    let was_used = watch.has_seen_change().map_err(Error::Watch)?;
    let ended = |status: Status, message: String| {
        Check::new("program/ending", status, message)
            .note("it ended with", lines[lines.len().saturating_sub(3)..].join("\n"))
    };
    check(match outcome.ending {
        Ending::Exited(126 | 127) => {
            return Err(Error::NoProgram(format!("{name}: {}", lines.last().unwrap_or(&""))));
        }
        ending @ Ending::Exited(COULD_NOT_RUN) => ended(
            Status::CouldNotRun,
            format!("{name} {ending}, which means that it could not run"),
        ),
        ending if ending.is_success() && was_used => {
            ended(Status::Pass, format!("{name} {ending}"))
        }
        ending if ending.is_success() => ended(
            Status::CouldNotRun,
            format!(
                "{name} {ending} without changing the volume, so it tested nothing. Have it work in its current directory, or in \"$BROWNOUT_DIR\""
            ),
        ),
        ending => failure(
            "program/ending".to_owned(),
            &name,
            &format!("it {ending}\n{}", lines[lines.len().saturating_sub(20)..].join("\n")),
        ),
    });
    doing("unmounting", None);
    volume.unmount()?;
    volume.check()?;
    let checked = if volume.description.has_checker() { ", and checks clean" } else { "" };
    say("program/volume", Status::Pass, format!("the volume unmounts{checked}"));
    Ok(())
}
