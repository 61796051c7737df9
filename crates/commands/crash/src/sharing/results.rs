//! Rulings, to and from the lines of `results.jsonl`.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};

use brownout_base::Check;
use brownout_explore::{
    Class, Ending, ExhibitKey, Judgement, Manner, Memory, Rejection, Remark, Ruling, Survey,
};
use brownout_model::{Coverage, Crash, Point, TreePath};
use brownout_report::{Run, Shard};
use serde::{Deserialize, Serialize};

use crate::stored::StoredLosses;
use crate::voice::check_of;

/// Shards keep the crashes that fail until they hold this many losses in all. Past that the merge lists the states.
const MOST_LOSSES_KEPT: usize = 500_000;
const STEPS: [&str; 7] = ["check", "recovery", "server", "workload", "rule", "roles", "outcome"];
const MANNERS: [Manner; 4] = [Manner::Objected, Manner::Exited, Manner::Aborted, Manner::Hung];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Line {
    /// The key of a state in hex, and its ruling unless that is a plain pass.
    State(String, Option<Box<Stored>>),
    /// The place of a state that is rejected, and the point and the losses of a crash that leaves it.
    Failure(u64, u32, StoredLosses),
    Whole(Whole),
}

/// What a shard knows of the job as a whole.
#[derive(Serialize, Deserialize)]
pub(crate) struct Whole {
    #[serde(with = "StoredCoverage")]
    pub(super) coverage: Coverage,
    /// The check on the coverage floor, which holds once every shard has checked its states. If it
    /// is absent, the merge lists the floor and checks what the shards have not.
    pub(super) floor: Option<Box<Check>>,
    pub(super) has_later_stages: bool,
    pub(super) allows_refusals: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Coverage")]
struct StoredCoverage {
    states: u64,
    sampled: u64,
    points: u64,
    points_visited: u64,
    points_exhausted: u64,
    patterns_complete: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stored {
    /// The one that it was read from.
    #[serde(skip)]
    shard: usize,
    class: Option<StoredClass>,
    rejection: Option<Box<StoredRejection>>,
    retracted: Option<Box<StoredRejection>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    doubt: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredClass {
    Committed,
    RolledBack,
    Refused(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredRejection {
    step: String,
    /// The place of its manner in [`MANNERS`], and its words.
    ending: Option<(usize, String)>,
    said: String,
    path: Option<Vec<u8>>,
}

impl Stored {
    fn new(Ruling { judgement, retracted }: &Ruling) -> Self {
        let place = |manner: Manner| MANNERS.iter().position(|known| *known == manner).unwrap_or(0);
        let stored = |Rejection { step, ending, said, path }: &Rejection| {
            Box::new(StoredRejection {
                step: (*step).to_owned(),
                ending: ending.as_ref().map(|ending| (place(ending.manner), ending.words.clone())),
                said: said.clone(),
                path: path.as_ref().map(|path| path.as_bytes().to_vec()),
            })
        };
        Self {
            shard: 0,
            class: judgement.class.clone().map(|class| match class {
                Class::Committed => StoredClass::Committed,
                Class::RolledBack => StoredClass::RolledBack,
                Class::Refused(kind) => StoredClass::Refused(kind),
            }),
            rejection: judgement.rejection.as_ref().map(stored),
            retracted: retracted.as_ref().map(stored),
            doubt: judgement.doubt.clone(),
        }
    }

    fn restored(self) -> Ruling {
        let restored = |stored: Box<StoredRejection>| Rejection {
            step: STEPS.into_iter().find(|step| *step == stored.step).unwrap_or(STEPS[0]),
            ending: (stored.ending)
                .map(|(place, words)| Ending { manner: MANNERS[place % MANNERS.len()], words }),
            said: stored.said,
            path: stored.path.map(|path| TreePath::new(&path)),
        };
        let class = self.class.map(|class| match class {
            StoredClass::Committed => Class::Committed,
            StoredClass::RolledBack => Class::RolledBack,
            StoredClass::Refused(kind) => Class::Refused(kind),
        });
        Ruling {
            judgement: Judgement {
                class,
                rejection: self.rejection.map(restored),
                doubt: self.doubt,
            },
            retracted: self.retracted.map(restored),
        }
    }

    fn has_failed(&self) -> bool {
        self.rejection.is_some() || self.retracted.is_some()
    }
}

/// The rulings of other runs, and the way to keep those of this one.
pub(crate) struct Results<'a> {
    run: &'a Run,
    shard: Option<Shard>,
    known: HashMap<ExhibitKey, Option<Box<Stored>>>,
    /// By shard. One that was resumed has several, and the last counts.
    pub(super) wholes: BTreeMap<usize, Whole>,
    pub(super) failures: BTreeMap<u64, Crash>,
    losses_kept: AtomicUsize,
    pub(super) survey: Option<Survey>,
    pub(crate) allows_refusals: bool,
}

impl<'a> Results<'a> {
    pub(super) fn new(run: &'a Run) -> Self {
        let (known, wholes, failures, losses_kept, survey) = Default::default();
        Self {
            run,
            shard: run.shard(),
            known,
            wholes,
            failures,
            losses_kept,
            survey,
            allows_refusals: false,
        }
    }

    pub(super) fn take(&mut self, shard: usize, line: Line) {
        match line {
            Line::Whole(whole) => drop(self.wholes.insert(shard, whole)),
            Line::Failure(nth, point, lost) => {
                self.failures.insert(nth, Crash { point: Point(point), lost: lost.read() });
            }
            Line::State(key, stored) => {
                let half = |text: &str| u128::from_str_radix(text, 16).ok();
                let key = key.split_once('-').and_then(|(tree, acks)| half(tree).zip(half(acks)));
                let Some(known) = key.map(|key| self.known.entry(key).or_default()) else { return };
                // A shard that resumes judges its failures again. Another's pass does not undo one.
                if !known.as_ref().is_some_and(|known| known.has_failed() && known.shard != shard) {
                    *known = stored.map(|stored| Box::new(Stored { shard, ..*stored }));
                }
            }
        }
    }

    /// Has them judged again, since what interrupted a run may have made its last checks fail.
    pub(super) fn forget_failures(&mut self) {
        self.known.retain(|_, stored| !stored.as_ref().is_some_and(|stored| stored.has_failed()));
    }

    pub(super) fn hangs(&self) -> usize {
        let endings = self
            .known
            .values()
            .flatten()
            .filter_map(|stored| stored.rejection.as_ref()?.ending.as_ref());
        endings.filter(|(place, _)| MANNERS.get(*place) == Some(&Manner::Hung)).count()
    }

    /// How many states have each class.
    pub(super) fn classes(&self) -> BTreeMap<Class, u64> {
        let mut classes = BTreeMap::new();
        for stored in self.known.values().flatten() {
            let class = stored.clone().restored().judgement.class;
            class.into_iter().for_each(|class| *classes.entry(class).or_default() += 1);
        }
        classes
    }
}

impl Memory for Results<'_> {
    fn shards(&self) -> Option<u32> {
        self.shard.map(Shard::count)
    }

    fn owns(&self, nth: u64) -> bool {
        self.shard.is_none_or(|shard| shard.owns(nth))
    }

    fn note_whole(&self, coverage: Coverage, floor: Remark, has_later_stages: bool) {
        let allows_refusals = self.allows_refusals;
        let floor = Some(Box::new(check_of(floor)));
        self.run.keep_result(&Line::Whole(Whole {
            coverage,
            floor,
            has_later_stages,
            allows_refusals,
        }));
        if self.shard.is_some_and(|shard| !(0..coverage.states).any(|nth| shard.owns(nth))) {
            self.run.report_idle_shard();
        }
    }

    fn note_failure(&self, nth: u64, Crash { point, lost }: &Crash) {
        let Some(shards) = self.shards() else { return };
        let held = 1 + lost.len();
        let kept = self.losses_kept.fetch_add(held, Ordering::Relaxed) + held;
        if kept <= MOST_LOSSES_KEPT / shards as usize {
            self.run.keep_result(&Line::Failure(nth, point.0, StoredLosses::new(lost)));
        }
    }

    fn survey(&self) -> Option<&Survey> {
        self.survey.as_ref()
    }

    fn recall(&self, key: ExhibitKey) -> Option<Ruling> {
        Some(self.known.get(&key)?.clone().map(|stored| stored.restored()).unwrap_or_default())
    }

    fn keep(&self, (tree, acks): ExhibitKey, ruling: &Ruling) {
        let stored = Some(Stored::new(ruling)).filter(|stored| *stored != Stored::default());
        self.run.keep_result(&Line::State(format!("{tree:x}-{acks:x}"), stored.map(Box::new)));
    }
}
