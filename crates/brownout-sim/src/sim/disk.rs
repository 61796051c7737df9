//! All the state of one filesystem.

use std::io;
use std::panic::Location;

use brownout_model::{Change, Content, Durability, Point, Reading, Tree, TreePath};

use super::fault::Effect;
use super::handles::{HandleId, Handles};
use super::history::{Acks, Entry, History};
use super::injector::{Attempt, Injector};
use super::leash::Leash;
use super::projection::{Placed, Projection};
use super::{Purpose, Settings, walk};
use crate::Call;

/// The history is shortened when it has doubled, and has at least this many operations.
const LEAST_SHORTENED: u32 = 1024;

/// What a call is about.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Path(&'a [u8]),
    /// Where a rename or a link leads, and where from.
    Paths(&'a [u8], &'a [u8]),
    Handle(HandleId),
}

pub(super) struct Disk {
    pub(super) tree: Tree,
    pub(super) history: History,
    pub(super) acks: Acks,
    pub(super) settings: Settings,
    pub(super) handles: Handles,
    pub(super) injector: Injector,
    pub(super) reading: Reading,
    /// Who made the call in hand.
    pub(super) caller: &'static Location<'static>,
    /// For a step of a test, which needs its whole history.
    pub(super) purpose: Option<Purpose>,
    pub(super) leash: Option<Leash>,
    shorten_at: Point,
}

impl Disk {
    pub(super) fn new(tree: Tree, history: History, settings: Settings) -> Self {
        Self {
            tree,
            shorten_at: Point(history.now().0.saturating_mul(2).max(LEAST_SHORTENED)),
            history,
            acks: Acks::default(),
            settings,
            handles: Handles::default(),
            injector: Injector::default(),
            reading: Reading::default(),
            caller: Location::caller(),
            purpose: None,
            leash: None,
        }
    }

    /// One with its settings and acknowledgements.
    pub(super) fn successor(&self, tree: Tree, history: History) -> Self {
        Self { acks: self.acks.clone(), ..Self::new(tree, history, self.settings) }
    }

    /// Its successor, after a crash that left `durable`.
    pub(super) fn after(&self, durable: Placed) -> Self {
        self.successor(durable.tree.clone(), History::new(durable))
    }

    pub(super) fn acknowledge(&mut self, line: String) {
        let upto = self.acks.say(line);
        self.note("acknowledge", Change::Ack { upto });
    }

    /// Makes `change`, which the call has checked.
    pub(super) fn make(&mut self, call: &'static str, change: Change) -> io::Result<()> {
        self.tree.apply(&change).map_err(io::Error::other)?;
        self.note(call, change);
        Ok(())
    }

    /// Adds `change` to the history.
    pub(super) fn note(&mut self, call: &'static str, change: Change) {
        if let Some(leash) = &mut self.leash {
            leash.note_change(if let Change::Write { data, .. } = &change {
                data.len() as u64
            } else {
                0
            });
        }
        self.history.push(Entry { change, call, caller: self.caller });
        if self.history.now() >= self.shorten_at && self.purpose.is_none() {
            self.project();
        }
    }

    /// The history, for crashing. What can no longer be lost is then taken into its start.
    pub(super) fn project(&mut self) -> Projection {
        self.history.start.find_homes();
        let projection = Projection::new(&self.history);
        if self.purpose.is_none() {
            let (timeline, now) = (&projection.timeline, self.history.now());
            let at_risk = Durability::new(timeline, self.settings.rules()).pending(now);
            self.forget(at_risk.first().map_or(now, |loss| loss.op.before()));
        }
        projection
    }

    fn forget(&mut self, upto: Point) {
        let (mut shorter, entries) =
            (History::new(self.history.start.clone()), self.history.entries());
        for entry in &entries[..upto.index()] {
            if let Some(gone) =
                shorter.start.redo(&entry.change).filter(|&gone| !self.handles.has(gone))
            {
                shorter.start.tree.set_content(gone, Content::default());
                self.tree.set_content(gone, Content::default());
            }
        }
        entries[upto.index()..].iter().for_each(|&entry| shorter.push(entry.clone()));
        self.shorten_at = Point(shorter.now().0.saturating_mul(2).max(LEAST_SHORTENED));
        self.history = shorter;
    }

    /// What a fault does to the call in hand, which is named `name` and would move `len` bytes or make `len` names.
    pub(super) fn strike(
        &mut self,
        call: Call,
        name: &'static str,
        target: Target<'_>,
        len: usize,
    ) -> Option<Effect> {
        if self.injector.is_idle() {
            return None;
        }
        let (path, source) = match target {
            Target::Path(path) => (walk::plain(&self.tree, path), None),
            Target::Paths(to, from) => {
                (walk::plain(&self.tree, to), Some(walk::plain(&self.tree, from)))
            }
            Target::Handle(id) => (TreePath::new(self.handles.path(id)), None),
        };
        let by_name = !matches!(target, Target::Handle(_));
        let attempt = Attempt {
            call,
            name,
            path,
            source,
            by_name,
            len,
            caller: self.caller,
            point: self.history.now(),
        };
        let (effect, record) = self.injector.strike(attempt)?;
        self.leash.iter_mut().for_each(Leash::note_fault);
        record.into_iter().for_each(|change| self.note(name, change));
        Some(effect)
    }

    /// As [`Self::strike`], for a call that can only fail.
    pub(super) fn risk(
        &mut self,
        call: Call,
        name: &'static str,
        target: Target<'_>,
        len: usize,
    ) -> io::Result<()> {
        self.strike(call, name, target, len).and_then(Effect::error).map_or(Ok(()), Err)
    }
}
