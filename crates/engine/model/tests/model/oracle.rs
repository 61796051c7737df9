//! Test helpers that diagnose a script against a predicate. The explorer's tests use them too.

use std::collections::HashSet;

use brownout_base::Seed;
use brownout_model::*;

use super::script::*;

/// An oracle that applies `accepts` to a state's tree, as text, and its acknowledgement count.
pub(crate) struct PredicateOracle<F> {
    pub(crate) accepts: F,
    pub(crate) evaluated: HashSet<StateKey>,
}

impl<F: Fn(&str, usize) -> bool> Oracle for PredicateOracle<F> {
    type Rejection = String;
    type Error = std::convert::Infallible;

    fn evaluate(
        &mut self,
        states: &[&(StateKey, State)],
        _: DiagnosePhase,
    ) -> Result<Vec<Option<String>>, Self::Error> {
        assert!(
            states.iter().all(|(key, state)| *key == state.key() && self.evaluated.insert(*key)),
            "a state was evaluated twice"
        );
        Ok(states
            .iter()
            .map(|(_, state)| {
                Some(format_tree(&state.tree)).filter(|tree| !(self.accepts)(tree, state.acked / 5))
            })
            .collect())
    }
}

/// Whether `f` holds one complete version that is no older than the last acknowledged one.
pub(crate) fn is_saved(tree: &str, acks: usize) -> bool {
    ["f=o600", "f=a600", "f=b600", "f=c600"]
        .iter()
        .skip(acks)
        .any(|version| tree.split(' ').any(|entry| entry == *version))
}

/// A script that runs `steps` three times, with `X` replaced by `a`, `b` and `c`.
pub(crate) fn three_saves(steps: &str) -> String {
    format!(
        "create f; write f 0 o 600 | {}",
        ["a", "b", "c"].map(|letter| steps.replace('X', letter)).join(";")
    )
}

pub(crate) fn findings(
    script: &str,
    model: PersistenceModel,
    accepts: impl Fn(&str, usize) -> bool,
) -> Vec<Finding<String>> {
    let timeline = Timeline::new(trace(script)).unwrap();
    let mut oracle = PredicateOracle { accepts, evaluated: HashSet::new() };
    let diagnosis = diagnose(
        &timeline,
        &DiagnoseOptions::new(model.into(), StateBudget { states: 2000, seed: Seed(1) }),
        &mut oracle,
    );
    assert!(
        diagnosis.findings.iter().map(|finding| finding.states).sum::<u64>() >= diagnosis.rejected
    );
    diagnosis.findings
}
