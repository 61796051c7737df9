//! A workload: its steps, and the trace that they make.

use std::fmt;

use brownout_model::{Change, Origin, OriginId, Point, Timeline, Trace, Tree};
use serde::{Deserialize, Serialize};

use super::step::{Defaults, Step, Verb};
use crate::Error;

const MOST_STEPS: usize = 10_000;
/// What every workload finds in its directory.
const START: &str = "create f\nwrite f 0 10000\nmkdir a\ncreate a/f\nwrite a/f 0 16384\nmkdir b";
/// The start's bytes differ from those of every step.
pub(super) const START_KEY: u64 = 1 << 32;

/// The operations of a workload. As text there is one a line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Steps(pub(super) Vec<Step>);

impl fmt::Display for Steps {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|step| writeln!(out, "{step}"))
    }
}

impl From<Steps> for String {
    fn from(steps: Steps) -> Self {
        steps.to_string()
    }
}

impl TryFrom<String> for Steps {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default()).zip(1..);
        let (mut steps, mut tree) = (Vec::new(), Ground::imagined().start);
        for (text, line) in lines.filter(|(text, _)| !text.trim().is_empty()) {
            let refuse = |cause: String| Error::Workload { line, cause };
            let step = Step::parse(text).map_err(refuse)?;
            if steps.len() == MOST_STEPS {
                return Err(refuse(format!("there are at most {MOST_STEPS} operations")));
            }
            apply(&step, &mut tree, &Defaults::default(), 0).ok_or_else(|| {
                refuse(format!("`{step}` would fail, or do nothing, on the files that exist there"))
            })?;
            steps.push(step);
        }
        if steps.is_empty() {
            Err(Error::Empty("the workload has no operation".to_owned()))
        } else {
            Ok(Self(steps))
        }
    }
}

impl Steps {
    pub(super) fn start() -> Self {
        Self(START.lines().flat_map(Step::parse).collect())
    }

    /// For an id: its first few verbs.
    pub(super) fn signature(&self) -> String {
        let mut verbs: Vec<&str> = self.0.iter().map(|step| step.verb.name()).collect();
        verbs.dedup();
        verbs.truncate(6);
        verbs.join("-")
    }

    pub(super) fn verbs(&self) -> impl Iterator<Item = Verb> {
        self.0.iter().map(|step| step.verb)
    }
}

/// Does to `tree` what `step` would, and returns that.
pub(super) fn apply(
    step: &Step,
    tree: &mut Tree,
    defaults: &Defaults,
    key: u64,
) -> Option<Vec<Change>> {
    let changes = step.changes(tree, defaults, key)?;
    changes.iter().all(|change| tree.apply(change).is_ok()).then_some(changes)
}

/// What workloads start from.
#[derive(Clone)]
pub(super) struct Ground {
    pub(super) start: Tree,
    pub(super) defaults: Defaults,
}

/// A workload's trace.
pub(super) struct Script {
    pub(super) timeline: Timeline,
    /// By step, the point after it.
    pub(super) ends: Vec<Point>,
}

impl Ground {
    /// The start's names and bytes, with no filesystem's attributes.
    pub(super) fn imagined() -> Self {
        Self::new(Defaults::default())
    }

    pub(super) fn new(defaults: Defaults) -> Self {
        let mut start = Tree::new(defaults.dir.clone());
        Steps::start()
            .0
            .iter()
            .zip(START_KEY..)
            .for_each(|(step, key)| drop(apply(step, &mut start, &defaults, key)));
        Self { start, defaults }
    }

    /// That of `steps`, unless one would fail. Without `syncs` they promise nothing.
    pub(super) fn script(&self, steps: &[Step], syncs: bool) -> Option<Script> {
        let (mut tree, mut trace, mut ends) =
            (self.start.clone(), Trace::new(self.start.clone()), Vec::new());
        trace.origins.push(Origin::default());
        for (step, key) in steps.iter().zip(0..) {
            for change in apply(step, &mut tree, &self.defaults, key)? {
                let is_void = !syncs && matches!(change, Change::Sync { .. } | Change::SyncAll);
                trace.push(if is_void { Change::Ack { upto: 0 } } else { change }, OriginId(0));
            }
            ends.push(trace.end());
        }
        Some(Script { timeline: Timeline::new(trace).ok()?, ends })
    }
}

impl Script {
    /// The point after so many steps.
    pub(super) fn after(&self, steps: usize) -> Point {
        steps
            .checked_sub(1)
            .and_then(|last| self.ends.get(last).or(self.ends.last()))
            .copied()
            .unwrap_or(Point(0))
    }

    /// Whether the step `index` promises anything.
    pub(super) fn syncs(&self, index: usize) -> bool {
        self.ends[index].last_op().is_some_and(|op| {
            matches!(self.timeline.change(op), Change::Sync { .. } | Change::SyncAll)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_workload_panics() {
        brownout_testkit::fuzz(&brownout_testkit::sample("workload.txt"), |text| {
            Steps::try_from(text.to_owned()).is_ok_and(|steps| {
                !steps.signature().is_empty() && Ground::imagined().script(&steps.0, true).is_some()
            })
        });
    }
}
