//! What a run is to try, in order.

use brownout_base::Seed;
use brownout_report::Run;

use crate::cases::{Case, Phase};
use crate::protocol::Item;
use crate::random::sequences;
use crate::worker::CASES;
use crate::{Error, Mix, Selection};

const RANDOM_RULE: &str =
    "every call of a random sequence gives what POSIX and the Linux manual pages allow";

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) id: String,
    /// In the plan of the whole job.
    pub(super) place: u64,
    pub(super) rule: &'static str,
    pub(super) phase: Phase,
    pub(super) item: Item,
    /// Every probe runs, since others need what it finds. One that was not asked for is reported only if it wrecks the filesystem.
    pub(super) is_selected: bool,
}

impl Entry {
    pub(super) fn is_probe(&self) -> bool {
        matches!(self.phase, Phase::Probe(_))
    }
}

pub(super) struct Plan {
    pub(super) len: u64,
    /// They are made as they are needed, since there may be millions of sequences.
    pub(super) entries: Box<dyn Iterator<Item = Entry>>,
}

impl Plan {
    pub(super) fn new(
        selection: &Selection,
        random: Option<(u64, Mix)>,
        seed: Seed,
        run: &Run,
    ) -> Result<Self, Error> {
        let filter = selection.filter()?;
        let mut cases = Vec::new();
        for (index, Case { id, rule, phase, .. }) in CASES.iter().enumerate() {
            let is_selected = random.is_none() && filter.omits(id).is_none();
            if !is_selected {
                run.leave_out_id(id);
            }
            if is_selected || matches!(phase, Phase::Probe(_)) {
                cases.push(Entry {
                    id: id.clone(),
                    place: cases.len() as u64,
                    rule,
                    phase: *phase,
                    item: Item::Case(index),
                    is_selected,
                });
            }
        }
        // Which sequences fail depends on the seed.
        run.leave_out("random/");
        let (operations, mix) = random.unwrap_or((0, Mix::All));
        let random = move |filter: crate::selection::Filter| {
            sequences(seed, mix, operations)
                .filter(move |sequence| filter.omits(&sequence.id()).is_none())
        };
        let count = random(selection.filter()?).count();
        if count == 0 && !cases.iter().any(|case| case.is_selected) {
            let all = if operations > 0 {
                "the sequences, which have ids such as random/data-2".to_owned()
            } else {
                format!("the {} cases that --list shows", CASES.len())
            };
            return Err(Error::NothingSelected(all));
        }
        if operations == 0 {
            selection.warn_of_idle(
                &CASES.iter().map(|case| case.id.as_str()).collect::<Vec<&str>>(),
                run,
            );
        }
        let random = random(filter).zip(cases.len() as u64..).map(|(sequence, place)| Entry {
            id: sequence.id(),
            place,
            rule: RANDOM_RULE,
            phase: Phase::Usual,
            item: Item::Sequence(sequence),
            is_selected: true,
        });
        Ok(Self {
            len: (cases.len() + count) as u64,
            entries: Box::new(cases.into_iter().chain(random)),
        })
    }
}

/// A line for each selected case: its id, a tab, and its rule.
pub fn list_cases(selection: &Selection) -> Result<String, Error> {
    let filter = selection.filter()?;
    Ok(CASES
        .iter()
        .filter(|case| filter.omits(&case.id).is_none())
        .map(|case| format!("{}\t{}\n", case.id, case.rule))
        .collect())
}
