//! The cases. Each says what to do, and the model says what may come of that.

mod attrs;
pub(crate) mod control;
mod create;
mod data;
mod kit;
mod limits;
mod listing;
mod locks;
mod mappings;
mod names;
mod pairs;
mod paths;
mod permissions;
mod probes;
mod room;
mod space;
mod special;
mod times;
mod xattrs;

use crate::feature::Feature;
use crate::session::{Flow, Session};

/// When a case runs. They run in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// It finds out whether the filesystem has this feature.
    Probe(Feature),
    Usual,
    /// It waits for the filesystem's clock.
    Timed,
    /// It needs the filesystem to itself, or is of a kind that has wrecked one.
    Alone,
}

pub(crate) type Body = Box<dyn Fn(&mut Session<'_>) -> Flow + Send + Sync>;

pub(crate) struct Case {
    /// It keeps its meaning from release to release.
    pub(crate) id: String,
    pub(crate) rule: &'static str,
    pub(crate) phase: Phase,
    /// Whether it is run a second time, looking at the state only at the end.
    pub(crate) is_run_twice: bool,
    pub(crate) body: Body,
}

/// Gathers cases. Each has the rule, the phase and the cost that were last set.
struct Catalogue {
    cases: Vec<Case>,
    rule: &'static str,
    phase: Phase,
    is_costly: bool,
}

impl Catalogue {
    fn add(
        &mut self,
        id: impl Into<String>,
        body: impl Fn(&mut Session<'_>) -> Flow + Send + Sync + 'static,
    ) {
        self.cases.push(Case {
            id: id.into(),
            rule: self.rule,
            phase: self.phase,
            is_run_twice: self.phase == Phase::Usual && !self.is_costly,
            body: Box::new(body),
        });
    }
}

/// Every case, in the order to run them.
pub(crate) fn all() -> Vec<Case> {
    let mut catalogue =
        Catalogue { cases: Vec::new(), rule: "", phase: Phase::Usual, is_costly: false };
    let families = [
        probes::add,
        create::add,
        names::add,
        attrs::add,
        permissions::add,
        paths::add,
        data::add,
        space::add,
        mappings::add,
        xattrs::add,
        locks::add,
        listing::add,
        pairs::add,
        times::add,
        room::add,
        special::add,
        limits::add,
        special::add_forgery,
    ];
    for add in families {
        catalogue.phase = Phase::Usual;
        add(&mut catalogue);
    }
    catalogue.cases.sort_by_key(|case| case.phase);
    catalogue.cases
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    #[test]
    fn each_case_has_an_id_of_its_own_and_a_rule() {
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
