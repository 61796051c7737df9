//! Lets a child process do all the work of a [`Run`], on this machine or in a guest.
//!
//! The parent starts brownout with its own command line and [`PARENT_VARIABLE`]. In the child,
//! [`Run::execute`] then prints and stores nothing: it forwards every event and saved result to the
//! parent, whose run applies the expectations and writes the reports.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{fs, io};

use brownout_base::{Check, Event, Seed, Verdict};
use brownout_process::{ParentConnection, Subprocess, Transport};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Run, RunOptions, RunState};
use crate::event::StoredEvent;
use crate::expectations::Expectations;
use crate::{Error, results};

/// The environment variable that makes a brownout process a child run. Its value is the parent's
/// process id, so that it has no effect on the child's own descendants.
pub const PARENT_VARIABLE: &str = "BROWNOUT_PARENT_RUN";

/// The connection to the parent and the parent's settings, if this process is a child run.
static PARENT: OnceLock<(ParentRun, InheritedConfig)> = OnceLock::new();

/// The settings that a child run cannot get from the command line.
#[derive(Serialize, Deserialize)]
struct InheritedConfig {
    seed: Option<u64>,
    /// The text of the `--expect` file, which may have been a pipe.
    expectations: Option<String>,
}

/// The only message from a parent to its child run: the path of the evidence directory, or the
/// reason that there is none.
type EvidenceDirReply = Result<OsString, String>;

/// A child run's handle to its parent.
pub(super) type ParentRun = ParentConnection<EvidenceDirReply, RunMessage>;

/// The parent's handle to a child run, whose connection is a `T`.
pub type ChildRun<T> = Subprocess<EvidenceDirReply, RunMessage, T>;

/// What a child run sends to its parent, apart from events.
#[derive(Debug, Serialize, Deserialize)]
pub enum RunMessage {
    /// The child has called `Run::begin_results` with this configuration.
    JobConfig(Map<String, Value>),
    /// The child has called [`Run::save_result`] with this result.
    Result(Value),
    /// The child is waiting for the path of the directory in which to write its evidence files.
    NeedsEvidenceDir,
    /// The child no longer uses a filesystem that could hang it.
    Unmounted,
    /// The command has returned.
    Finished,
}

/// Connects to the parent if this process is a child run, and returns whether it is.
pub fn connect_to_parent() -> io::Result<bool> {
    let parent_id = std::os::unix::process::parent_id().to_string();
    if std::env::var_os(PARENT_VARIABLE).is_none_or(|id| id != *parent_id) {
        return Ok(false);
    }
    let connection = ParentConnection::connect()?;
    PARENT.get_or_init(|| connection).0.start_heartbeat()?;
    Ok(true)
}

/// The parent's seed, if this process is a child run.
pub fn inherited_seed() -> Option<Seed> {
    PARENT.get()?.1.seed.map(Seed)
}

pub(super) fn parent_run() -> Option<ParentRun> {
    PARENT.get().map(|(parent, _)| *parent)
}

impl Run {
    /// Connects to the child run that has just been started behind `transport`.
    pub fn connect_child<T: Transport>(&self, transport: T) -> Result<ChildRun<T>, T::Error> {
        let state = self.state();
        let expectations = state.expectations.text().map(str::to_owned);
        let config = InheritedConfig { seed: state.header.seed, expectations };
        drop(state);
        Subprocess::connect(transport, &config)
    }

    /// Whether this run is a child run, which forwards its events to a parent.
    pub fn is_child(&self) -> bool {
        parent_run().is_some()
    }

    /// Sends [`RunMessage::Unmounted`], if this is a child run.
    pub fn report_unmounted(&self) {
        if let Some(parent) = parent_run() {
            parent.send(&RunMessage::Unmounted);
        }
    }

    /// Starts the results file for a child run that has sent [`RunMessage::JobConfig`].
    pub fn begin_child_results(&self, config: &Map<String, Value>) -> Result<(), Error> {
        self.begin_results(config, |_: IgnoredAny| {})
    }

    /// The child's side of [`Run::execute`].
    pub(super) fn execute_as_child<E: Display>(
        &self,
        parent: ParentRun,
        options: &RunOptions,
        body: impl FnOnce(&Self) -> Result<(), E>,
    ) -> Verdict {
        let prepared = self.state().prepare_child(parent, options);
        self.call_body(prepared, body);
        parent.send(&RunMessage::Finished);
        let state = self.state();
        state.log.verdict(&state.header)
    }
}

impl RunState {
    fn prepare_child(&mut self, parent: ParentRun, options: &RunOptions) -> Result<(), Error> {
        if let Some(text) = PARENT.get().and_then(|(_, config)| config.expectations.as_ref()) {
            self.expectations = Expectations::parse(text, "--expect".as_ref())?;
        }
        if let Some(dir) = &options.resume {
            self.sharding.resume(dir, Vec::new(), &[])?;
        }
        // The parent opens resumed evidence only after it has compared the job's configuration.
        if options.evidence.is_some() && self.sharding.resumed.is_none() {
            self.child_evidence_dir(parent)?;
        }
        Ok(())
    }

    /// Sends `event` to the parent. A check is also logged here, for [`Run::has_could_not_run`] and
    /// similar questions.
    pub(super) fn forward(&mut self, parent: ParentRun, event: Event) {
        if let Event::Check(check) = &event {
            let status = check.status.effective(check.warning_kind);
            let check = self.expectations.apply(Check { status, ..Check::clone(check) });
            self.log.push(&StoredEvent::Check(check));
        }
        parent.reporter().report(event);
    }

    /// Returns the evidence directory, and asks the parent for it on the first call.
    pub(super) fn child_evidence_dir(&mut self, parent: ParentRun) -> Result<PathBuf, Error> {
        if let Some(dir) = &self.parent_evidence {
            return Ok(dir.clone());
        }
        parent.send(&RunMessage::NeedsEvidenceDir);
        let dir = parent.receive().and_then(|reply| match reply {
            Some(reply) => reply.map(PathBuf::from).map_err(io::Error::other),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        });
        let dir = dir.map_err(Error::writing("the evidence directory".as_ref()))?;
        fs::create_dir_all(&dir).map_err(Error::writing(&dir))?;
        Ok(self.parent_evidence.insert(dir).clone())
    }

    /// The child's side of [`Run::begin_results`]. The parent compares `config` with the resumed
    /// run's, because it may know settings that the child does not.
    pub(super) fn forward_job_config<R: DeserializeOwned>(
        &mut self,
        parent: ParentRun,
        config: Map<String, Value>,
        visit: impl FnMut(R),
    ) -> Result<(), Error> {
        parent.send(&RunMessage::JobConfig(config));
        if let Some((dir, _)) = self.sharding.resumed.clone() {
            // The parent answers this only if the configuration matched.
            self.child_evidence_dir(parent)?;
            results::read(&dir, visit)?;
        }
        Ok(())
    }
}
