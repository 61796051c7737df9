//! What brownout itself requires of a state: the built-in rule, and what the files' roles imply.

mod history;
mod roles;
mod rule;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brownout_model::{Content, Timeline, Tree, TreePath};

use self::history::History;
pub(crate) use self::history::changed;
pub(crate) use self::roles::Casting;
use self::rule::Rule;
pub(crate) use self::rule::not_durable_at_exit;
use crate::{Error, Rejection, Roles};

/// Regular files, each with the digest of its contents.
pub type Files = BTreeMap<TreePath, u128>;

/// The `wanted` files of `tree`.
pub fn files_of(tree: &Tree, wanted: impl Fn(&TreePath) -> bool) -> Files {
    let paths = tree.paths().into_iter().filter(|(path, ..)| wanted(path));
    paths.filter_map(|(path, _, inode)| Some((path, tree.content(inode)?.digest()))).collect()
}

fn empty_digest() -> u128 {
    Content::default().digest()
}

/// What brownout itself requires of a state.
#[derive(Clone)]
pub struct Standard {
    pub(crate) casting: Arc<Casting>,
    /// The whole versions of files. There are none if nothing needs them.
    rule: Option<Arc<Rule>>,
    /// Whether the built-in rule stands in for a check.
    applies_rule: bool,
    history: History,
    /// The shapes of the files that come out differently each time that the workload runs.
    pub varying: BTreeSet<String>,
}

impl Standard {
    /// That for the states of `timeline`. It refuses a glob that matches nothing, and a file with two roles.
    pub fn new(timeline: &Timeline, roles: &Roles, has_check: bool) -> Result<Self, Error> {
        let casting = Casting::new(roles, timeline)?;
        Ok(Self {
            rule: (!has_check || !casting.is_empty()).then(|| Arc::new(Rule::new(timeline))),
            applies_rule: !has_check,
            history: History::new(timeline, &casting),
            casting: Arc::new(casting),
            varying: BTreeSet::new(),
        })
    }

    /// Whether it asks anything at all.
    pub fn is_empty(&self) -> bool {
        self.rule.is_none()
    }

    /// Whether it needs to see `path`.
    pub fn concerns(&self, path: &TreePath) -> bool {
        self.applies_rule || self.casting.is_guarded(path)
    }

    /// Says what a recovery makes of authorities when it has nothing to go on.
    pub(crate) fn learn_defaults(&mut self, made: Files) {
        self.history.defaults.extend(made);
    }

    /// The standard for a run with a fault, in which the files of some shapes are `varying`.
    pub fn for_rerun(&self, timeline: &Timeline, varying: &BTreeSet<String>) -> Self {
        Self {
            history: self.history.with_rerun(timeline, &self.casting, varying),
            varying: varying.clone(),
            ..self.clone()
        }
    }

    /// What is wrong with the files, which were `crashed` and are now `recovered`.
    pub fn objection(&self, crashed: &Files, recovered: &Files, acks: &[u8]) -> Option<Rejection> {
        let rule = self.rule.as_ref()?;
        let by_rule = || {
            rule.objection(recovered, |path| !self.casting.is_expendable(path))
                .filter(|_| self.applies_rule)
        };
        (self
            .history
            .objection(&self.casting, rule, crashed, recovered, acks)
            .map(|(path, said)| Rejection { path: Some(path), ..Rejection::by("roles", said) }))
        .or_else(|| by_rule().map(|said| Rejection::by("rule", said)))
    }
}
