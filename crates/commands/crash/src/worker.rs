//! One place to run the user's commands: a tree, and a keeper with namespaces around it.

mod judging;
mod outcome;
mod recovery;
mod serving;
mod workload;

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brownout_dirtree::{Mirror, Snapshot, identify, remove};
use brownout_explore::{Class, Exhibit, Rejection};
use brownout_model::{Mode, Tree};
use brownout_process::{Job, Keeper, KeeperError};
use brownout_record::{Clock, Program, Recorder, Session, Surroundings};
use brownout_sys::{Bind, Ending, Isolation, interrupt};

pub(crate) use self::outcome::rejection;
pub(crate) use self::workload::GRACE;
use crate::Error;
use crate::command::Command;
use crate::scenario::Scenario;
use crate::site::Site;

const MOST_OUTCOME_BYTES: u64 = 4096;

pub(crate) struct Worker<'a> {
    site: &'a Site,
    scenario: &'a Scenario,
    keeper: Keeper,
    /// The tree that its commands see as the data directory.
    mirror: Mirror,
    room: PathBuf,
    /// Whether the file for an outcome is there and empty.
    outcome_is_blank: bool,
    /// Whether commands run under a tracer that notes where they write. None if they must not.
    pub(crate) notes_writes: Option<bool>,
    /// What stamps the operations that it records.
    pub(crate) clock: Option<Clock>,
    /// About how long the server takes to be ready.
    start_time: Duration,
    /// Of the last state.
    pub(crate) slowest_step: Duration,
}

/// A program of a session, for a command that is not left to the keeper.
type Part<'a> = Option<(&'a Session, usize)>;

impl<'a> Worker<'a> {
    /// A worker with a tree of its own, which its commands see at the data directory's path, and
    /// with a network of its own if there is a server.
    pub(crate) fn isolated(
        site: &'a Site,
        scenario: &'a Scenario,
        number: usize,
    ) -> Result<Self, Error> {
        let (room, tree) = site.room(number)?;
        let bind = Some(Bind { source: tree.clone().into(), target: site.data().into() });
        let keeper = Keeper::start(&Isolation {
            bind,
            network: scenario.port.is_some(),
            ..Isolation::default()
        })?;
        Ok(Self::new(site, scenario, keeper, room, &tree))
    }

    /// The one worker that can use the data directory itself. Says too whether a server would
    /// have to share the machine's network.
    pub(crate) fn in_place(site: &'a Site, scenario: &'a Scenario) -> Result<(Self, bool), Error> {
        let (keeper, shares) = match Keeper::start(&Isolation {
            bind: None,
            network: scenario.port.is_some(),
            ..Isolation::default()
        }) {
            Err(KeeperError::Refused(_)) => (Keeper::start(&Isolation::default())?, true),
            keeper => (keeper?, false),
        };
        Ok((Self::new(site, scenario, keeper, site.room(0)?.0, site.data()), shares))
    }

    fn new(
        site: &'a Site,
        scenario: &'a Scenario,
        keeper: Keeper,
        room: PathBuf,
        tree: &Path,
    ) -> Self {
        Self {
            site,
            scenario,
            keeper,
            mirror: Mirror::new(tree),
            room,
            outcome_is_blank: false,
            notes_writes: None,
            clock: None,
            start_time: Duration::ZERO,
            slowest_step: Duration::ZERO,
        }
    }

    fn lay_out(&mut self, tree: &Tree) -> Result<(), Error> {
        if interrupt::requested() {
            return Err(KeeperError::Interrupted.into());
        }
        self.mirror.lay_out(tree).map_err(|cause| self.site.unusable(cause))
    }

    /// Makes the file `name` in its room anew. The last command may have left anything there.
    fn renew(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let write = |path: &Path| -> io::Result<()> {
            remove(path)?;
            let mut file = File::create_new(path)?;
            file.set_permissions(Permissions::from_mode(0o666)).and_then(|()| file.write_all(bytes))
        };
        write(&self.room.join(name)).map_err(|cause| self.site.unusable(cause))
    }

    fn stage(&mut self, exhibit: &Exhibit) -> Result<(), Error> {
        self.slowest_step = Duration::ZERO;
        self.lay_out(&exhibit.tree)?;
        self.renew("acks", &exhibit.acks)?;
        self.forget_outcome()
    }

    fn forget_outcome(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.outcome_is_blank) { Ok(()) } else { self.renew("outcome", b"") }
    }

    /// What has been written to `$BROWNOUT_OUTCOME`.
    fn outcome(&mut self) -> Result<Option<Class>, Error> {
        let (mut bytes, flags) = (Vec::new(), libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = File::options().read(true).custom_flags(flags).open(self.room.join("outcome"));
        match file.and_then(|file| file.take(MOST_OUTCOME_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.outcome_is_blank = false,
            read => self.outcome_is_blank = read.map_err(|cause| self.site.unusable(cause))? == 0,
        }
        outcome::class_in(&String::from_utf8_lossy(&bytes))
    }

    /// What a recovery or a check has added to its environment.
    fn judging_env(&self) -> Vec<(OsString, OsString)> {
        let files = [("BROWNOUT_ACKS", "acks"), ("BROWNOUT_OUTCOME", "outcome")];
        let files = files.map(|(variable, name)| (variable.into(), self.room.join(name).into()));
        [self.scenario.environment(), files.into()].concat()
    }

    fn surroundings<'b>(&'b self, env: &'b [(OsString, OsString)]) -> Surroundings<'b> {
        Surroundings { dir: self.site.data(), env, namespaces: Some(self.keeper.namespaces()) }
    }

    /// The snapshot of its tree, which was just made to be `tree`.
    fn identify(&self, tree: &Tree) -> Result<Snapshot, Error> {
        Ok(identify(self.mirror.root(), tree.clone())?)
    }

    fn recorder(
        &self,
        programs: Vec<Program>,
        env: &[(OsString, OsString)],
        start: Snapshot,
        mode: Mode,
    ) -> Result<Recorder, Error> {
        Ok(Recorder::start(
            self.surroundings(env),
            programs,
            (self.mirror.root(), start),
            self.site.spool(),
            mode,
            self.clock.clone(),
        )?)
    }

    /// Has the keeper run `command`. What it leaves running is ended, unless that is to be `spared`.
    pub(crate) fn run(
        &mut self,
        command: &Command,
        env: Vec<(OsString, OsString)>,
        limit: Duration,
        spared: bool,
    ) -> Result<(Ending, String), Error> {
        let job = Job {
            argv: command.0.clone(),
            cwd: self.site.data().into(),
            env,
            limit,
            spare_descendants: spared,
        };
        Ok(self.keeper.run(&job).map(|outcome| (outcome.ending, outcome.output))?)
    }

    /// Runs the recovery or the check, and says how it failed if it did.
    fn step(
        &mut self,
        step: &'static str,
        command: &Command,
        part: Part<'_>,
        limit: Duration,
    ) -> Result<Option<Rejection>, Error> {
        let started = Instant::now();
        self.outcome_is_blank = false;
        let (ending, said) = match part {
            // A server that recovery starts may be what the check talks to.
            None => self.run(
                command,
                self.judging_env(),
                limit,
                step == "recovery" && self.scenario.steps.check.is_some(),
            )?,
            Some((session, program)) => {
                session.begin(program);
                (
                    session.wait(program, limit)?.unwrap_or(Ending::TimedOut(limit)),
                    session.output(program),
                )
            }
        };
        self.slowest_step = self.slowest_step.max(started.elapsed());
        if ending.is_success() { Ok(None) } else { self.failure(step, ending, said).map(Some) }
    }

    fn failure(
        &self,
        step: &'static str,
        ending: Ending,
        said: String,
    ) -> Result<Rejection, Error> {
        self.site.require_room().map(|()| rejection(step, ending, said))
    }
}
