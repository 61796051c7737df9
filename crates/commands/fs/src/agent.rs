//! Does one job after another on a disk whose bytes its supervisor owns, and may change between them.

mod seed;
mod survey;
mod writer;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Child;
use std::sync::mpsc::channel;

use brownout_block::{Access, Disk, Dock, Filesystem, Volume};
use brownout_sys::Ending;
use brownout_vm::Report;
use serde::{Deserialize, Serialize};

pub(crate) use self::seed::is_filling;
pub use self::writer::{WRITER, write_for_ever};
use crate::Error;
use crate::error::During;

/// The hidden command that is the agent.
pub const AGENT: &str = "__agent";

/// The first line that it reads.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Brief {
    /// The one under test, and any second implementation.
    pub(crate) filesystems: Vec<Filesystem>,
    /// A guest's disk, or on the host an image.
    pub(crate) disk: PathBuf,
    pub(crate) size: u64,
    pub(crate) scratch: PathBuf,
    pub(crate) seed: u64,
}

/// Each later line.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Job {
    Format,
    /// Make a filesystem with a little of everything in it.
    Populate,
    /// Mount, read all, perhaps write, and unmount.
    Visit {
        writes: bool,
    },
    Check,
    /// Mount, and start the writer. It is answered with `Acknowledged`, again and again.
    Write,
    /// Kill the writer, and unmount.
    Kill,
    /// Have this implementation mount, read all, find what was acknowledged, write more, and find all again after a remount.
    Recover {
        by: usize,
        acknowledged: u64,
    },
    /// Make a filesystem that can be the root.
    Install,
    /// Find what the first process of that root wrote.
    Inspect,
}

impl Job {
    /// Which of the implementations does it.
    pub(crate) fn by(self) -> usize {
        if let Self::Recover { by, .. } = self { by } else { 0 }
    }
}

/// What a volume was found to hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub(crate) names: u64,
    pub(crate) bytes: u64,
    /// The first call that failed.
    pub(crate) error: Option<String>,
    /// Whether a userspace driver went away while it was mounted.
    pub(crate) is_orphaned: bool,
    /// The offsets of the disk's pages that were read.
    pub(crate) pages: Vec<u64>,
}

/// How a job ended.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done(Seen),
    /// This step failed in an orderly way, and said this.
    Refused(String, String),
    /// Something crashed or hung. There is at least one.
    Broke(Vec<Report>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Outcome(Outcome),
    /// The writer has been promised this many files.
    Acknowledged(u64),
    /// No job can be done, for this reason.
    Unable(String),
}

fn reply(reply: &Reply) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(reply)?)
}

struct Agent {
    brief: Brief,
    volumes: Vec<Volume>,
    writer: Option<Child>,
    dock: Dock,
}

/// Is the agent, until its input ends.
///
/// # Errors
/// If its input is not its supervisor's.
pub fn serve_agent() -> io::Result<()> {
    let brief: Brief =
        serde_json::from_str(&io::stdin().lines().next().unwrap_or(Ok(String::new()))?)?;
    let (mut agent, (sender, jobs)) = (Agent::new(brief), channel());
    // A job may hang in a daemon of ours, which must end when we are dismissed.
    std::thread::Builder::new().spawn(move || {
        let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        brownout_process::Keeper::dismiss_all();
        std::process::exit(0);
    })?;
    for line in jobs {
        let job: Job = serde_json::from_str(&line)?;
        let done = agent.as_mut().map_err(|error| error.to_string());
        match done.and_then(|agent| agent.attempt(job).map_err(|error| error.to_string())) {
            Ok(Outcome::Done(_)) if matches!(job, Job::Write) => {}
            Ok(outcome) => reply(&Reply::Outcome(outcome))?,
            Err(cause) => reply(&Reply::Unable(cause))?,
        }
    }
    Ok(())
}

impl Agent {
    fn new(brief: Brief) -> Result<Self, Error> {
        let dock = Dock::enter(&brief.scratch, |_| {})?;
        let volume = |filesystem: &Filesystem| {
            let disk = if brief.disk == std::path::Path::new(brownout_vm::DISK) {
                Disk::of_guest(&brief.disk, brief.size)?
            } else {
                Disk::over(&dock, File::options().read(true).write(true).open(&brief.disk)?, false)?
            };
            let mut volume = Volume::new(&dock, filesystem, vec![disk])?;
            volume.quotes_kernel = false;
            Ok(volume)
        };
        let volumes = brief.filesystems.iter().map(volume).collect::<Result<_, Error>>()?;
        Ok(Self { brief, volumes, writer: None, dock })
    }

    fn attempt(&mut self, job: Job) -> Result<Outcome, Error> {
        let by = job.by();
        self.volumes[by].last_ending = None;
        if !matches!(job, Job::Kill) {
            self.volumes[by].disks[0].settle()?;
        }
        let done = self.work(job, by).map(Ok).or_else(|error| error.into_step().map(Err))?;
        let volume = &self.volumes[by];
        let ending = volume.last_ending.filter(|ending| ending.is_abnormal());
        let who = if matches!(job, Job::Check) { "checker" } else { "driver" };
        let broke = |kind: &str, place: &str, headline: String, said: &str| {
            Outcome::Broke(vec![Report::of_process(
                kind,
                place,
                headline,
                said.lines().map(str::to_owned).collect(),
            )])
        };
        let outcome = match (done, ending) {
            (done, Some(ending)) => {
                let said = done.err().map(|(_, said)| said).unwrap_or_default();
                broke(who, &ending.name(), format!("the {who} {ending}"), &said)
            }
            (Ok(Seen { is_orphaned: true, error, .. }), _) => broke(
                who,
                "exit",
                "the driver went away while it was mounted".to_owned(),
                &error.unwrap_or_default(),
            ),
            (Err(("unmount", said)), _) => {
                broke("unmount", "failed", "the unmount failed".to_owned(), &said)
            }
            (Err((step, said)), _) => Outcome::Refused(step.to_owned(), said),
            (Ok(seen), _) => Outcome::Done(seen),
        };
        if matches!(job, Job::Write) || matches!(outcome, Outcome::Broke(_)) {
            return Ok(outcome);
        }
        let disk = &volume.disks[0];
        let outcome = match outcome {
            // A guest's drive knows this better.
            Outcome::Done(seen) if !brownout_sys::is_guest() => {
                Outcome::Done(Seen { pages: disk.device.cached_pages(disk.size)?, ..seen })
            }
            other => other,
        };
        Ok(disk.settle().map(|()| outcome)?)
    }

    /// Mounts a volume for `work`, and unmounts it however that ends.
    fn mounted(
        volume: &mut Volume,
        writes: bool,
        work: impl FnOnce(&Volume) -> Result<Seen, Error>,
    ) -> Result<Seen, Error> {
        volume.mount_as(Access { is_read_only: !writes, ..Access::default() })?;
        let seen = work(volume);
        volume.unmount()?;
        seen
    }

    fn work(&mut self, job: Job, by: usize) -> Result<Seen, Error> {
        let (volume, key) = (&mut self.volumes[by], self.brief.seed);
        match job {
            Job::Format => volume.format()?,
            Job::Populate if !volume.description.is_writable() => {
                let tree = self.dock.make_dir("tree")?;
                let seen = seed::populate(&tree, &volume.description).during("write")?;
                return Ok(volume.pack_in_place(&self.dock, &tree).map(|()| seen)?);
            }
            Job::Populate => {
                volume.format()?;
                let populate = |volume: &Volume| {
                    seed::populate(&volume.dir, &volume.description).during("write")
                };
                return Self::mounted(volume, true, populate);
            }
            Job::Visit { writes } => {
                return Self::mounted(volume, writes, |volume| {
                    Ok(survey::survey(&volume.dir, writes))
                });
            }
            Job::Check => volume.check()?,
            Job::Write => {
                volume.mount()?;
                let mut command = brownout_sys::helper_command(WRITER);
                command.arg(&volume.dir).arg(key.to_string()).stdin(std::process::Stdio::null());
                self.writer = Some(command.spawn()?);
            }
            Job::Kill => {
                let mut writer =
                    self.writer.take().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
                let ending = Ending::from(writer.kill().and_then(|()| writer.wait())?);
                volume.unmount()?;
                if ending != Ending::Signalled(9) {
                    return Err(Error::step("writer", format!("it {ending} before it was killed")));
                }
            }
            Job::Recover { acknowledged, .. } => {
                Self::mounted(volume, true, |volume| {
                    writer::recover(&volume.dir, key, acknowledged)
                })?;
                volume.disks[0].settle()?;
                return Self::mounted(volume, false, |volume| {
                    writer::confirm(&volume.dir, key, acknowledged)
                });
            }
            Job::Install => {
                volume.format()?;
                let install = |volume: &Volume| {
                    brownout_vm::install_self(&volume.dir).during("write").map(|()| Seen::default())
                };
                return Self::mounted(volume, true, install);
            }
            Job::Inspect => {
                let inspect = |volume: &Volume| {
                    crate::boot::read_back(&volume.dir, key)
                        .during("read")
                        .map(|()| Seen::default())
                };
                return Self::mounted(volume, false, inspect);
            }
        }
        Ok(Seen::default())
    }
}
