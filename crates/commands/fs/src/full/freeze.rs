//! Tests freezing and thawing a volume.
//!
//! A process that writes to a frozen volume cannot be killed, and a volume stays frozen after its
//! mount is gone. So a child process makes the blocked write, and a separate *thaw guard* process
//! freezes the volume and thaws it even if brownout dies.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use brownout_block::FsStep;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::engine::FsEngine;
use crate::error::FsErrorContext;
use crate::sample::TestFileWriter;
use crate::volumes::unmount_and_check;
use crate::{Error, Result};

/// The hidden subcommand that starts the thaw guard process.
pub const THAW_GUARD_COMMAND: &str = "__guardian";
/// The thaw guard thaws the volume after this long, whatever else happens.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a write to the frozen volume must stay blocked.
const MIN_BLOCKED_TIME: Duration = Duration::from_millis(500);
const FROZEN: &str = "frozen";
const THAWED: &str = "thawed";
const WRITER_SCRIPT: &str = "echo ready && echo written > \"$1\" && sync \"$1\"";

/// The main function of the thaw guard. It freezes the volume at `dir`, and thaws it after a
/// timeout or when stdin closes, as it does when brownout dies.
///
/// # Errors
/// If the volume cannot be frozen or thawed.
pub fn serve_thaw_guard(dir: &Path) -> io::Result<()> {
    // Survive signals to brownout's process group or session, and catchable signals to this
    // process, so that the volume is always thawed.
    rustix::process::setsid()?;
    brownout_sys::interrupt::install_handlers()?;
    let (volume, stdin) = (File::open(dir)?, io::stdin());
    brownout_sys::freeze(volume.as_fd())?;
    // Ignore errors from here on: nothing may prevent the thaw.
    let _ = writeln!(io::stdout(), "{FROZEN}");
    let _ = poll(
        &mut [PollFd::new(&stdin, PollFlags::IN)],
        Timespec::try_from(FREEZE_TIMEOUT).ok().as_ref(),
    );
    brownout_sys::thaw(volume.as_fd())?;
    writeln!(io::stdout(), "{THAWED}")
}

/// Spawns `command`, and returns the child and the lines of its stdout and stderr.
fn spawn_with_output(mut command: Command) -> io::Result<(Child, impl Iterator<Item = String>)> {
    let (reader, writer) = io::pipe()?;
    let child = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    Ok((child, BufReader::new(reader).lines().map_while(Result::ok)))
}

pub(super) fn test_freeze(engine: &FsEngine, size: u64) -> Result<()> {
    let mut volume = engine.new_volume(size)?;
    volume.mount()?;
    let mut files = TestFileWriter::new(&volume.dir, engine.plan.seed);
    for number in 0..20 {
        files
            .write_random(&format!("unsynced/{number}"), 1 + number * 7000)
            .during(FsStep::Write)?;
    }
    let blocked_file = volume.dir.join("late");
    let manifest = files.manifest()?;

    engine.begin_phase("the volume is frozen", None);
    let mut command = brownout_sys::helper_command(THAW_GUARD_COMMAND);
    command.arg(&volume.dir);
    let (mut thaw_guard, mut guard_lines) = spawn_with_output(command)?;
    let mut expect = |expected: &str, step: FsStep| match guard_lines.next() {
        Some(output) if output == expected => Ok(()),
        Some(output) => Err(Error::step(step, output)),
        None => Err(io::Error::other("the process that thaws the volume has died").into()),
    };
    expect(FROZEN, FsStep::Freeze)?;
    let (since, frozen) = (Instant::now(), volume.disks[0].content()?);
    let mut command = Command::new("sh");
    command.args(["-c", WRITER_SCRIPT, "sh"]).arg(&blocked_file);
    let (mut writer, mut output) = spawn_with_output(command)?;
    output.next();
    std::thread::sleep(MIN_BLOCKED_TIME);
    let has_ended = writer.try_wait()?.is_some();
    let changed = volume.disks[0].content()?.differences(&frozen);
    let is_in_time = since.elapsed() < FREEZE_TIMEOUT / 2;
    drop(thaw_guard.stdin.take());
    expect(THAWED, FsStep::Thaw)?;
    thaw_guard.wait()?;

    engine.begin_phase("waiting for the blocked write to finish after the thaw", None);
    let has_written =
        // brownout: allow(error-as-fact) a read that fails is a failure of the filesystem too
        writer.wait()?.success() && fs::read(&blocked_file).is_ok_and(|bytes| bytes == b"written\n");
    if !is_in_time {
        return Err(Error::nothing_to_test(
            "the freeze test was so slow that the safety timeout may have thawed the volume early. Use a smaller --size, or a quieter machine",
        ));
    } else if has_ended {
        return Err(Error::step(FsStep::Freeze, "a write to the frozen volume did not block"));
    } else if let Some(span) = changed.first() {
        let message = format!("the frozen disk changed at byte {}", span.start);
        return Err(Error::step(FsStep::Freeze, message));
    } else if !has_written {
        let output = output.collect::<Vec<String>>().join("\n");
        return Err(Error::step(FsStep::Thaw, format!("the blocked write is lost\n{output}")));
    }
    unmount_and_check(&mut volume)?;
    volume.mount_image(&frozen)?;
    manifest.verify(&volume.dir, FsStep::FrozenImage)?;
    unmount_and_check(&mut volume)?;
    let message = "while the volume is frozen, the disk holds all written data and does not change, and a write blocks until the thaw";
    engine.pass("full/freeze", message);
    Ok(())
}
