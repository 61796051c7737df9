//! What shows a finding, as its check stores it. Its version is that of the trace beside it.

use std::collections::BTreeSet;
use std::sync::Arc;

use brownout_base::Check;
use brownout_explore::{Episode, Standard, Witness, Wreck};
use brownout_model::{
    Address, Durability, Fault, FaultKind, Loss, OpId, Part, PathMatch, Point, Rules, Span,
    Timeline, TreePath,
};
use brownout_report::{Evidence, one_of};
use serde::{Deserialize, Serialize};

use super::format::Text;
use super::read::load_rerun;
use crate::options::is_scenario_name;
use crate::{Error, MOST_DEPTH};

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredWitness {
    /// Its scenario's name, in a project.
    pub(crate) scenario: Option<String>,
    /// That of the workload, and then those of its recoveries.
    crashes: Vec<StoredCrash>,
    /// What follows them.
    then: Then,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Then {
    Check,
    CheckWithoutCaches,
    /// A run with this fault: of the recovery, or of the workload if there was no crash.
    Fault(StoredFault),
}

#[derive(Serialize, Deserialize)]
struct StoredCrash {
    /// The `N` of the `rerun-N` that is crashed, unless it is the first recording.
    rerun: Option<u32>,
    /// The fault that that run had.
    fault: Option<StoredFault>,
    /// The shapes of the files that come out differently each time that the workload runs.
    varying: BTreeSet<String>,
    /// How many operations had happened.
    point: u32,
    lost: StoredLosses,
}

/// Each operation's index from 0, and what of it was lost.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredLosses(Vec<(u32, StoredPart)>);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredPart {
    Whole,
    OldName,
    Bytes(u64, u64),
    Size(u64),
    SizeAlone(u64),
}

#[derive(Serialize, Deserialize)]
struct StoredFault {
    kind: String,
    process: String,
    call: String,
    path: StoredPath,
    occurrence: u32,
    lasting: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredPath {
    Memory,
    Exact(Text),
    Shaped(String),
    Unlike(BTreeSet<String>),
}

impl StoredFault {
    fn new(fault: &Fault) -> Self {
        let Address { process, call, path, occurrence } = fault.address.clone();
        let path = match path {
            PathMatch::Memory => StoredPath::Memory,
            PathMatch::Exact(path) => StoredPath::Exact(Text::new(path.as_bytes())),
            PathMatch::Shaped(shape) => StoredPath::Shaped(shape),
            PathMatch::Unlike(shapes) => StoredPath::Unlike(Arc::unwrap_or_clone(shapes)),
        };
        Self {
            kind: fault.kind.name().to_owned(),
            process,
            call,
            path,
            occurrence,
            lasting: fault.lasting,
        }
    }

    fn read(&self) -> Result<Fault, String> {
        let path = match &self.path {
            StoredPath::Memory => PathMatch::Memory,
            StoredPath::Exact(path) => PathMatch::Exact(TreePath::new(&path.clone().into_bytes())),
            StoredPath::Shaped(shape) => PathMatch::Shaped(shape.clone()),
            StoredPath::Unlike(shapes) => PathMatch::Unlike(Arc::new(shapes.clone())),
        };
        let address = Address {
            process: self.process.clone(),
            call: self.call.clone(),
            path,
            occurrence: self.occurrence,
        };
        Ok(Fault {
            kind: one_of(&FaultKind::ALL, FaultKind::name, &self.kind)?,
            address,
            lasting: self.lasting,
        })
    }
}

impl StoredLosses {
    pub(crate) fn new(lost: &[Loss]) -> Self {
        let part = |part: Part| match part {
            Part::Whole => StoredPart::Whole,
            Part::OldName => StoredPart::OldName,
            Part::Bytes(span) => StoredPart::Bytes(span.start, span.end),
            Part::Size(size) => StoredPart::Size(size),
            Part::SizeAlone(end) => StoredPart::SizeAlone(end),
        };
        Self(lost.iter().map(|loss| (loss.op.0, part(loss.part))).collect())
    }

    pub(crate) fn read(&self) -> Vec<Loss> {
        let part = |part: StoredPart| match part {
            StoredPart::Whole => Part::Whole,
            StoredPart::OldName => Part::OldName,
            StoredPart::Bytes(start, end) => Part::Bytes(Span { start, end }),
            StoredPart::Size(size) => Part::Size(size),
            StoredPart::SizeAlone(end) => Part::SizeAlone(end),
        };
        self.0.iter().map(|&(op, lost)| Loss { op: OpId(op), part: part(lost) }).collect()
    }
}

impl StoredCrash {
    fn new(wreck: &Wreck, rerun: Option<u32>) -> Self {
        Self {
            rerun,
            fault: wreck.episode.fault.as_ref().map(StoredFault::new),
            varying: wreck.episode.standard.varying.clone(),
            point: wreck.crash.point.0,
            lost: StoredLosses::new(&wreck.crash.lost),
        }
    }

    fn of(&self, episode: &Arc<Episode>, rules: Rules) -> Wreck {
        let durability = Durability::new(&episode.timeline, rules);
        Wreck::new(episode, &durability, durability.crash(Point(self.point), &self.lost.read()))
    }
}

fn damaged(evidence: &Evidence, cause: String) -> Error {
    brownout_report::Error::Damaged { dir: evidence.dir().to_owned(), cause }.into()
}

impl StoredWitness {
    /// `number` stores a run, and says as which rerun.
    pub(super) fn new(
        scenario: Option<&str>,
        witness: &Witness,
        mut number: impl FnMut(&Episode) -> Result<Option<u32>, Error>,
    ) -> Result<Self, Error> {
        let (lineage, then) = match witness {
            Witness::Crash(wreck) => (wreck.lineage(), Then::Check),
            Witness::Bereft(wreck) => (wreck.lineage(), Then::CheckWithoutCaches),
            Witness::Recovery(wreck, fault) => {
                (wreck.lineage(), Then::Fault(StoredFault::new(fault)))
            }
            Witness::Hang(fault) => (Vec::new(), Then::Fault(StoredFault::new(fault))),
        };
        let crashes =
            lineage.into_iter().map(|wreck| Ok(StoredCrash::new(wreck, number(&wreck.episode)?)));
        Ok(Self {
            scenario: scenario.map(str::to_owned),
            crashes: crashes.collect::<Result<_, Error>>()?,
            then,
        })
    }

    pub(crate) fn read(check: &Check, evidence: &Evidence) -> Result<Self, Error> {
        let stored: Self = serde_json::from_value(check.replay.clone().unwrap_or_default())
            .map_err(|error| damaged(evidence, format!("{}: {error}", check.id)))?;
        let sound = stored.crashes.len() <= MOST_DEPTH as usize
            && stored.scenario.as_deref().is_none_or(is_scenario_name);
        if sound {
            Ok(stored)
        } else {
            Err(damaged(evidence, format!("{} is none that brownout writes", check.id)))
        }
    }

    /// Whether replaying it injects a fault.
    pub(crate) fn injects(&self) -> bool {
        matches!(self.then, Then::Fault(_))
    }

    /// `first` is its scenario's first recording, and `standard` that of its states.
    pub(crate) fn rebuild(
        &self,
        evidence: &Evidence,
        first: &Arc<Timeline>,
        standard: &Arc<Standard>,
        rules: Rules,
    ) -> Result<Witness, Error> {
        let read = |fault: &StoredFault| fault.read().map_err(|cause| damaged(evidence, cause));
        let mut last: Option<Arc<Wreck>> = None;
        for crash in &self.crashes {
            let start = last.as_ref().map_or(&first.trace().start, |wreck| &wreck.exhibit.tree);
            let timeline = crash
                .rerun
                .map(|number| load_rerun(evidence, self.scenario.as_deref(), number, start))
                .transpose()?;
            let fault = crash.fault.as_ref().map(read).transpose()?;
            let episode = match (&last, timeline) {
                (Some(wreck), Some(timeline)) => Episode::recovery(timeline, fault, wreck),
                (Some(_), None) => {
                    return Err(damaged(evidence, "a crashed recovery has no trace".to_owned()));
                }
                (None, timeline) => {
                    let timeline = timeline.map_or_else(|| Arc::clone(first), Arc::new);
                    let standard = if fault.is_some() {
                        Arc::new(standard.for_rerun(&timeline, &crash.varying))
                    } else {
                        Arc::clone(standard)
                    };
                    Arc::new(Episode::workload(timeline, fault, standard))
                }
            };
            last = Some(Arc::new(crash.of(&episode, rules)));
        }
        match (last, &self.then) {
            (Some(wreck), Then::Check) => Ok(Witness::Crash(wreck)),
            (Some(wreck), Then::CheckWithoutCaches) => Ok(Witness::Bereft(wreck)),
            (Some(wreck), Then::Fault(fault)) => Ok(Witness::Recovery(wreck, read(fault)?)),
            (None, Then::Fault(fault)) => Ok(Witness::Hang(read(fault)?)),
            (None, _) => Err(damaged(evidence, "a finding has no crash".to_owned())),
        }
    }
}
