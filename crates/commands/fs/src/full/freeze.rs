//! Freezes a volume and thaws it.
//!
//! A process that writes to a frozen volume cannot be killed, and a frozen volume outlives its
//! mount. So a child makes the write, and a guardian both freezes and thaws.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use brownout_base::Status;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Error;
use crate::engine::{Engine, doing, say};
use crate::error::During;
use crate::sample::Scribe;

/// The hidden command that is the guardian.
pub const GUARDIAN: &str = "__guardian";
/// The guardian thaws after this long, whatever happens.
const MOST_FROZEN: Duration = Duration::from_secs(30);
/// How long the write must stay blocked.
const WATCHED: Duration = Duration::from_millis(500);
const FROZEN: &str = "frozen";
const THAWED: &str = "thawed";
const WRITER: &str = "echo ready && echo written > \"$1\" && sync \"$1\"";

/// Freezes the volume at `dir` until stdin closes, as it does when brownout dies, or time is up.
///
/// # Errors
/// If the volume refuses either.
pub fn guard(dir: &Path) -> io::Result<()> {
    // A signal to brownout's group or session, or a polite one to this process, must leave it able to thaw.
    rustix::process::setsid()?;
    brownout_sys::interrupt::watch()?;
    let (volume, stdin) = (File::open(dir)?, io::stdin());
    brownout_sys::freeze(volume.as_fd())?;
    // Nothing from here on may keep it from thawing.
    let _ = writeln!(io::stdout(), "{FROZEN}");
    let _ = poll(
        &mut [PollFd::new(&stdin, PollFlags::IN)],
        Timespec::try_from(MOST_FROZEN).ok().as_ref(),
    );
    brownout_sys::thaw(volume.as_fd())?;
    writeln!(io::stdout(), "{THAWED}")
}

/// Starts `command`, and returns it with all that it prints.
fn start(mut command: Command) -> io::Result<(Child, impl Iterator<Item = String>)> {
    let (reader, writer) = io::pipe()?;
    let child = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    Ok((child, BufReader::new(reader).lines().map_while(Result::ok)))
}

pub(super) fn freeze(engine: &Engine, size: u64) -> Result<(), Error> {
    let mut volume = engine.volume(size, 1)?;
    volume.mount()?;
    let (mut scribe, late) = (Scribe::new(&volume.dir, engine.plan.seed), volume.dir.join("late"));
    (0..20)
        .try_for_each(|number| scribe.noise(&format!("unsynced/{number}"), 1 + number * 7000))
        .during("write")?;
    let manifest = scribe.manifest()?;

    doing("the volume is frozen", None);
    let mut command = brownout_sys::helper_command(GUARDIAN);
    command.arg(&volume.dir);
    let (mut guardian, mut words) = start(command)?;
    let mut expect = |word: &str, step: &'static str| match words.next() {
        Some(said) if said == word => Ok(()),
        Some(said) => Err(Error::step(step, said)),
        None => Err(io::Error::other("the guardian has died").into()),
    };
    expect(FROZEN, "freeze")?;
    let (since, frozen) = (Instant::now(), volume.disks[0].content()?);
    let mut command = Command::new("sh");
    command.args(["-c", WRITER, "sh"]).arg(&late);
    let (mut writer, mut said) = start(command)?;
    said.next();
    std::thread::sleep(WATCHED);
    let (has_ended, changed) =
        (writer.try_wait()?.is_some(), volume.disks[0].content()?.differences(&frozen));
    let is_in_time = since.elapsed() < MOST_FROZEN / 2;
    drop(guardian.stdin.take());
    expect(THAWED, "thaw")?;
    guardian.wait()?;

    doing("a write goes on after the thaw", None);
    let has_written =
        // brownout: allow(error-as-fact) a read that fails is a failure of the filesystem too
        writer.wait()?.success() && fs::read(&late).is_ok_and(|bytes| bytes == b"written\n");
    match changed.first() {
        _ if !is_in_time => return Err(Error::Empty("the guardian may have thawed the volume early. Use a smaller --size, or a quieter machine".to_owned())),
        _ if has_ended => return Err(Error::step("freeze", "a write to the frozen volume did not wait")),
        Some(span) => return Err(Error::step("freeze", format!("the disk changed at byte {} while the volume was frozen", span.start))),
        None if !has_written => return Err(Error::step("thaw", format!("the write that waited is lost\n{}", said.collect::<Vec<String>>().join("\n")))),
        None => volume.unmount().and_then(|()| volume.check())?,
    }
    volume.show(&frozen)?;
    manifest.verify(&volume.dir, "frozen image")?;
    volume.unmount()?;
    volume.check()?;
    say(
        "full/freeze",
        Status::Pass,
        "frozen, the disk holds all that was written and does not change. A write waits, and ends after the thaw",
    );
    Ok(())
}
