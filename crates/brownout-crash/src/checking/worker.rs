//! Judges one state at a time: lays it out, recovers it, checks it.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use brownout_model::State;
use brownout_record::{Ownership, snapshot};
use brownout_sys::{Bind, Ending, Job, Keeper, KeeperError, interrupt};
use bytes::Bytes;

use crate::Error;
use crate::capture::environment;
use crate::command::{Command, Steps};
use crate::layout::{lay_out, remove};
use crate::rule::Rule;
use crate::site::Site;

/// What all workers share.
pub(super) struct Bench<'a> {
    pub(super) site: &'a Site,
    pub(super) acks: &'a Bytes,
    pub(super) steps: &'a Steps,
    pub(super) rule: Option<Rule>,
    pub(super) limit: Duration,
    pub(super) now: i64,
}

/// Which steps have a say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Procedure {
    /// Recovery must succeed, and then the check.
    Full,
    /// Recovery runs, and only the check decides.
    CheckDecides,
    /// Only the check runs.
    CheckAlone,
}

/// Why a state is not acceptable.
#[derive(Clone, Debug)]
pub(crate) struct Rejection {
    /// `recovery`, `check` or `rule`.
    pub(crate) step: &'static str,
    /// How the step ended, if it was a command.
    pub(crate) ending: Option<Ending>,
    pub(crate) said: String,
}

impl Rejection {
    pub(crate) fn is_hang(&self) -> bool {
        matches!(self.ending, Some(Ending::TimedOut(_)))
    }

    /// Adds its words to `check`.
    pub(crate) fn annotate(&self, check: brownout_core::Check) -> brownout_core::Check {
        // A check's plain refusal needs no comment, unless it gave no reason.
        let remarkable = |ending: &Ending| {
            self.step != "check"
                || self.said.is_empty()
                || !matches!(ending, Ending::Exited(1..126))
        };
        let ending = self.ending.filter(remarkable).map(|ending| ending.to_string());
        check
            .note(self.step, ending.unwrap_or_default())
            .note(&format!("{} said", self.step), &self.said)
    }
}

pub(super) struct Worker {
    keeper: Keeper,
    /// Where we write the tree that its commands see as the data directory.
    tree: PathBuf,
    acks: PathBuf,
    /// Of the last state.
    pub(super) slowest_step: Duration,
}

impl Worker {
    /// A worker with a tree of its own, which its commands see at the data directory's path.
    pub(super) fn isolated(site: &Site, number: usize) -> Result<Self, Error> {
        let (room, tree) = site.room(number)?;
        let keeper =
            Keeper::start(Some(&Bind { source: tree.clone(), target: site.data().to_owned() }))?;
        Ok(Self { keeper, tree, acks: room.join("acks"), slowest_step: Duration::ZERO })
    }

    /// The one worker that can use the data directory itself.
    pub(super) fn in_place(site: &Site) -> Result<Self, Error> {
        let acks = site.room(0)?.0.join("acks");
        Ok(Self {
            keeper: Keeper::start(None)?,
            tree: site.data().to_owned(),
            acks,
            slowest_step: Duration::ZERO,
        })
    }

    pub(super) fn examine(
        &mut self,
        bench: &Bench<'_>,
        state: &State,
        procedure: Procedure,
        limit: Duration,
    ) -> Result<Option<Rejection>, Error> {
        if interrupt::requested() {
            return Err(KeeperError::Interrupted.into());
        }
        self.slowest_step = Duration::ZERO;
        let recover = bench.steps.recover.as_ref().filter(|_| procedure != Procedure::CheckAlone);
        if recover.is_some() || bench.steps.check.is_some() {
            self.stage(bench, state).map_err(|cause| bench.site.unusable(cause))?;
        }
        if let Some(recover) = recover {
            let failure = self.run(bench, "recovery", recover, limit)?;
            if failure.is_some() && procedure == Procedure::Full {
                return Ok(failure);
            }
        }
        if let Some(check) = &bench.steps.check {
            return self.run(bench, "check", check, limit);
        }
        let recovered = recover.map(|_| snapshot(&self.tree, Ownership::Ours)).transpose()?;
        let objection = bench
            .rule
            .as_ref()
            .and_then(|rule| rule.objection(recovered.as_ref().unwrap_or(&state.tree)));
        Ok(objection.map(|said| Rejection { step: "rule", ending: None, said }))
    }

    fn stage(&self, bench: &Bench<'_>, state: &State) -> std::io::Result<()> {
        lay_out(&self.tree, &state.tree, bench.now)?;
        // The last check may have left anything at this name.
        remove(&self.acks)?;
        File::create_new(&self.acks)?.write_all(&bench.acks[..state.acked])
    }

    fn run(
        &mut self,
        bench: &Bench<'_>,
        step: &'static str,
        command: &Command,
        limit: Duration,
    ) -> Result<Option<Rejection>, Error> {
        let mut env = environment(bench.site);
        env.push(("BROWNOUT_ACKS".into(), self.acks.clone().into()));
        // A server that recovery starts may be what the check talks to.
        let spare_descendants = step == "recovery" && bench.steps.check.is_some();
        let outcome = self.keeper.run(&Job {
            argv: command.0.clone(),
            cwd: bench.site.data().into(),
            env,
            limit,
            spare_descendants,
        })?;
        self.slowest_step = self.slowest_step.max(outcome.elapsed);
        if outcome.ending.is_success() {
            return Ok(None);
        }
        bench.site.require_room()?;
        Ok(Some(Rejection { step, ending: Some(outcome.ending), said: outcome.output }))
    }
}
