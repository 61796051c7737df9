//! Lists the cases or random sequences of a run, in order.

use brownout_base::Seed;
use brownout_report::Run;

use crate::cases::{PosixCase, SuitePhase};
use crate::protocol::WorkerTestUnit;
use crate::random::sequences;
use crate::worker::CASES;
use crate::{Error, IdSelection, RandomMix};

const RANDOM_RULE: &str =
    "every call in a random sequence returns a result that POSIX and the Linux manual pages allow";

/// A case or random sequence that a run will execute.
#[derive(Clone)]
pub(super) struct PlannedCase {
    pub(super) id: String,
    /// The position in the plan of the whole run, which is the same in every shard.
    pub(super) index: u64,
    pub(super) rule: &'static str,
    pub(super) phase: SuitePhase,
    pub(super) item: WorkerTestUnit,
    /// False for a probe that the user did not select. It still runs, because other cases need its
    /// result, but is reported only if it breaks the filesystem or a random run depends on it.
    pub(super) is_selected: bool,
}

impl PlannedCase {
    pub(super) fn is_probe(&self) -> bool {
        matches!(self.phase, SuitePhase::Probe(_))
    }
}

/// Every case or random sequence of a run, in order.
pub(super) struct CasePlan {
    pub(super) len: u64,
    /// The entries are generated lazily, because there may be millions of sequences.
    pub(super) entries: Box<dyn Iterator<Item = PlannedCase>>,
}

impl CasePlan {
    pub(super) fn new(
        selection: &IdSelection,
        random: Option<(u64, RandomMix)>,
        seed: Seed,
        run: &Run,
    ) -> Result<Self, Error> {
        let filter = selection.filter()?;
        let mut cases = Vec::new();
        for (index, PosixCase { id, rule, phase, .. }) in CASES.iter().enumerate() {
            let is_selected = random.is_none() && filter.skip_reason(id).is_none();
            if !is_selected {
                run.mark_id_not_run(id);
            }
            if is_selected || matches!(phase, SuitePhase::Probe(_)) {
                cases.push(PlannedCase {
                    id: id.clone(),
                    index: cases.len() as u64,
                    rule,
                    phase: *phase,
                    item: WorkerTestUnit::Case(index),
                    is_selected,
                });
            }
        }
        // Which sequences fail depends on the seed, so expectations of them are never stale.
        run.mark_prefix_not_run("random/");
        let (operations, mix) = random.unwrap_or((0, RandomMix::All));
        let random = move |filter: crate::selection::IdFilter| {
            sequences(seed, mix, operations)
                .filter(move |sequence| filter.skip_reason(&sequence.id()).is_none())
        };
        let count = random(selection.filter()?).count();
        if count == 0 && !cases.iter().any(|case| case.is_selected) {
            let all = if operations > 0 {
                "the random sequences, which have ids such as random/data-2".to_owned()
            } else {
                format!("the {} cases that --list shows", CASES.len())
            };
            return Err(Error::NothingSelected(all));
        }
        if operations == 0 {
            let ids: Vec<&str> = CASES.iter().map(|case| &*case.id).collect();
            selection.warn_unmatched(&ids, run);
        }
        let random =
            random(filter).zip(cases.len() as u64..).map(|(sequence, index)| PlannedCase {
                id: sequence.id(),
                index,
                rule: RANDOM_RULE,
                phase: SuitePhase::Parallel,
                item: WorkerTestUnit::Sequence(sequence),
                is_selected: true,
            });
        let len = (cases.len() + count) as u64;
        Ok(Self { len, entries: Box::new(cases.into_iter().chain(random)) })
    }
}

/// A line for each selected case: its id, a tab, and its rule.
pub fn list_cases(selection: &IdSelection) -> Result<String, Error> {
    let filter = selection.filter()?;
    let selected = CASES.iter().filter(|case| filter.skip_reason(&case.id).is_none());
    Ok(selected.map(|case| format!("{}\t{}\n", case.id, case.rule)).collect())
}
