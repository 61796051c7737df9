//! What a crash test does to a filesystem that its user cannot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use brownout_explore::Recording;
use brownout_model::{Mode, Reading, Tree};
use bytes::Bytes;

use super::disk::Disk;
use super::history::History;
use super::injector::Errand;
use super::leash::Leash;
use super::projection::Placed;
use super::{Settings, SimFs};

/// Which run of a test a filesystem is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Setup,
    Workload,
    /// A recovery, and the check that follows it.
    Recovery,
}

impl Purpose {
    fn name(self) -> &'static str {
        match self {
            Self::Setup => "set-up",
            Self::Workload => "workload",
            Self::Recovery => "recovery",
        }
    }
}

impl Disk {
    fn holding(tree: &Tree, acks: &Bytes, settings: Settings) -> Self {
        let mut disk = Self::new(tree.clone(), History::new(Placed::new(tree.clone())), settings);
        disk.acks.inherited = acks.clone();
        disk
    }
}

impl SimFs {
    /// One in which `tree` is durable, and `acks` were said.
    pub(crate) fn holding(tree: &Tree, acks: &Bytes, settings: Settings) -> Self {
        Self::of(Disk::holding(tree, acks, settings))
    }

    /// The same, for a run that has `limit` from when it `started`.
    pub(crate) fn for_run(
        (tree, acks): (&Tree, &Bytes),
        settings: Settings,
        purpose: Purpose,
        mode: Mode,
        (started, limit): (Instant, Duration),
    ) -> Self {
        let mut disk = Disk::holding(tree, acks, settings);
        disk.injector.errand = Errand::new(mode, purpose.name());
        (disk.purpose, disk.leash) = (Some(purpose), Some(Leash::new(started, limit)));
        Self::of(disk)
    }

    /// What a new process would find: the same files, still at risk, and no locks.
    pub(crate) fn restarted(&self, limit: Duration) -> Self {
        let disk = self.disk();
        let mut next = disk.successor(disk.tree.clone(), disk.history.clone());
        (next.purpose, next.leash) = (disk.purpose, Some(Leash::new(Instant::now(), limit)));
        Self::of(next)
    }

    /// Whether there is a clone of it, or an open file.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn acks_were_read(&self) -> bool {
        self.disk().acks.were_read
    }

    pub(crate) fn tree(&self) -> Tree {
        self.disk().tree.clone()
    }

    pub(crate) fn reading(&self) -> Reading {
        self.disk().reading
    }

    /// What its run has done, if that is too much.
    pub(crate) fn excess(&self) -> Option<String> {
        self.disk().leash.as_ref()?.excess.clone()
    }

    /// All that has been done so far. No call is struck or surveyed after this.
    pub(crate) fn recording(&self) -> Recording {
        let mut disk = self.disk();
        let (sightings, firing) = disk
            .injector
            .errand
            .take()
            .map(|errand| (errand.sightings, errand.firing))
            .unwrap_or_default();
        let trace = disk.history.trace(disk.purpose.map_or("", Purpose::name), &disk.acks);
        Recording { trace, sightings, firing }
    }
}
