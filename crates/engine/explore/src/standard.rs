//! What brownout itself requires of a state: the built-in rule, and what the files' roles imply.

mod at_exit;
mod history;
mod roles;
mod rule;
mod versions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brownout_model::{Content, Durability, Point, Timeline, Tree, TreePath};

pub(crate) use self::at_exit::not_durable_at_exit;
use self::history::History;
pub(crate) use self::history::changed;
pub(crate) use self::roles::Casting;
use self::rule::Rule;
pub(crate) use self::rule::Verdict;
use self::versions::Versions;
use crate::{Error, Judgement, Rejection, Roles, Terms};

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
    /// The whole versions of files, if any file has a role.
    versions: Option<Arc<Versions>>,
    /// The built-in rule, if it stands in for a check.
    pub(crate) rule: Option<Arc<Rule>>,
    history: History,
    /// The shapes of the files that come out differently each time that the workload runs.
    pub varying: BTreeSet<String>,
}

impl Standard {
    /// What `roles` require of the states of `timeline`. It refuses a glob that matches nothing,
    /// and a file with two roles.
    pub fn new(timeline: &Timeline, roles: &Roles) -> Result<Self, Error> {
        let casting = Casting::new(roles, timeline)?;
        Ok(Self {
            versions: (!casting.is_empty()).then(|| Arc::new(Versions::new(timeline))),
            rule: None,
            history: History::new(timeline, &casting),
            casting: Arc::new(casting),
            varying: BTreeSet::new(),
        })
    }

    /// Adds the built-in rule. `timeline` must have [epochs](Timeline::with_epochs).
    pub(crate) fn add_rule(&mut self, timeline: &Timeline, terms: &Terms<'_>) {
        let durability = Durability::new(timeline, terms.rules);
        let rule = Rule::new(&durability, terms, |path| self.casting.is_expendable(path));
        self.rule = Some(Arc::new(rule));
    }

    /// Whether any file has a role or belongs to a generation.
    pub fn has_roles(&self) -> bool {
        self.versions.is_some()
    }

    /// Whether the roles need to see `path`.
    pub fn concerns(&self, path: &TreePath) -> bool {
        self.casting.is_guarded(path)
    }

    /// Says what a recovery makes of authorities when it has nothing to go on.
    pub(crate) fn learn_defaults(&mut self, made: Files) {
        self.history.defaults.extend(made);
    }

    /// The standard for a run with a fault, in which the files of some shapes are `varying`.
    pub fn for_rerun(&self, timeline: &Timeline, varying: &BTreeSet<String>) -> Self {
        Self {
            history: self.history.with_rerun(timeline, &self.casting, varying),
            rule: self.rule.as_ref().map(|rule| Arc::new(rule.for_rerun())),
            varying: varying.clone(),
            ..self.clone()
        }
    }

    /// How the files break their roles, if they do. They were `crashed` and are now `recovered`.
    pub fn objection(&self, crashed: &Files, recovered: &Files, acks: &[u8]) -> Option<Rejection> {
        let versions = self.versions.as_ref()?;
        let (path, said) =
            self.history.objection(&self.casting, versions, crashed, recovered, acks)?;
        Some(Rejection { path: Some(path), ..Rejection::by("roles", said) })
    }

    /// What the built-in rule says of `recovered`, after a crash in `epoch`. With a check, nothing.
    pub fn apply_rule(&self, recovered: &Tree, epoch: Point) -> Judgement {
        match self.rule.as_ref().map(|rule| rule.judge(recovered, epoch)) {
            None | Some(Verdict::Intact) => Judgement::default(),
            Some(Verdict::Doubt(doubt)) => Judgement { doubt: Some(doubt), ..Judgement::default() },
            Some(Verdict::Loss(said)) => Rejection::by("rule", said).into(),
        }
    }
}
