//! The catalogue of `posix` cases. A case only makes calls, and the model decides which results are
//! correct.

mod attrs;
pub(crate) mod control;
mod create;
mod data;
mod fallocate;
pub(crate) mod helpers;
mod limits;
mod listing;
mod locks;
mod mappings;
mod names;
mod pairs;
mod paths;
mod permissions;
mod probes;
mod special;
mod times;
mod usage;
mod xattrs;

use crate::feature::Feature;
use crate::session::{CaseResult, CaseSession};

/// The stage of a run that a case belongs to. The phases run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SuitePhase {
    /// The case detects whether the filesystem supports this feature.
    Probe(Feature),
    /// An ordinary case, which runs in parallel with others.
    Parallel,
    /// The case waits for the filesystem's clock to advance.
    Timed,
    /// The case runs with no other case, because it needs the whole filesystem or may break it.
    Exclusive,
}

/// The function that makes a case's calls.
pub(crate) type CaseBody = Box<dyn Fn(&mut CaseSession<'_>) -> CaseResult + Send + Sync>;

/// One test of `brownout posix`.
pub(crate) struct PosixCase {
    /// The check id, which keeps its meaning from release to release.
    pub(crate) id: String,
    /// The requirement that the case tests, in words for the report.
    pub(crate) rule: &'static str,
    pub(crate) phase: SuitePhase,
    /// Whether the case runs a second time, with the filesystem's state verified only at the end.
    pub(crate) runs_twice: bool,
    pub(crate) body: CaseBody,
}

/// Collects cases. A new case takes the current values of `rule`, `phase` and `is_costly`.
struct CaseList {
    cases: Vec<PosixCase>,
    rule: &'static str,
    phase: SuitePhase,
    /// Whether the cases are too slow to run twice.
    is_costly: bool,
}

impl CaseList {
    fn add(
        &mut self,
        id: impl Into<String>,
        body: impl Fn(&mut CaseSession<'_>) -> CaseResult + Send + Sync + 'static,
    ) {
        self.cases.push(PosixCase {
            id: id.into(),
            rule: self.rule,
            phase: self.phase,
            runs_twice: self.phase == SuitePhase::Parallel && !self.is_costly,
            body: Box::new(body),
        });
    }
}

/// Every case, in the order to run them.
pub(crate) fn all() -> Vec<PosixCase> {
    let mut list =
        CaseList { cases: Vec::new(), rule: "", phase: SuitePhase::Parallel, is_costly: false };
    let families = [
        probes::add,
        create::add,
        names::add,
        attrs::add,
        permissions::add,
        paths::add,
        data::add,
        fallocate::add,
        mappings::add,
        xattrs::add,
        locks::add,
        listing::add,
        pairs::add,
        times::add,
        usage::add,
        special::add,
        limits::add,
        special::add_forged_handle,
    ];
    for add in families {
        list.phase = SuitePhase::Parallel;
        add(&mut list);
    }
    list.cases.sort_by_key(|case| case.phase);
    list.cases
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    #[test]
    fn each_case_has_a_unique_id_and_a_rule() {
        let (cases, mut ids) = (super::all(), HashSet::new());
        for case in &cases {
            assert!(
                ids.insert(&case.id) && case.id.contains('/') && !case.rule.is_empty(),
                "{}",
                case.id
            );
        }
        assert!(cases.len() > 2000);
    }
}
