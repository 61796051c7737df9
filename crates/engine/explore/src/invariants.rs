//! The invariants that brownout itself verifies in a crash state, in addition to the user's check:
//! the built-in rule, and the guarantees of file roles and generations.

mod at_exit;
mod history;
mod roles;
mod rule;
mod versions;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use brownout_model::{CrashPoint, DurabilityPoints, FileContent, FileTree, Timeline, TreePath};

pub(crate) use self::at_exit::not_durable_at_exit;
use self::history::ContentHistory;
pub(crate) use self::history::changed_shapes;
pub(crate) use self::roles::RoleMap;
pub(crate) use self::rule::RuleResult;
use self::rule::{BuiltInRule, RuleSettings};
use crate::{
    CheckConfig, CheckResult, CrashTestStep, FileRoleOptions, ReadRule, Rejection, Result,
    RunVariation,
};

/// The content digests of regular files, by path.
pub type FileDigests = BTreeMap<TreePath, u128>;

/// The digests of the regular files in `tree` whose paths are `wanted`.
pub(crate) fn file_digests(tree: &FileTree, wanted: impl Fn(&TreePath) -> bool) -> FileDigests {
    let files = tree.files().filter(|(path, ..)| wanted(path));
    files.map(|(path, _, content)| (path, content.digest())).collect()
}

/// Every path that an operation of `timeline` names.
pub(crate) fn touched_paths(timeline: &Timeline) -> impl Iterator<Item = &TreePath> {
    timeline.ops().flat_map(|op| timeline.paths(op))
}

/// The paths that exist at the start or at the end of `timeline`.
fn permanent_paths(timeline: &Timeline) -> BTreeSet<TreePath> {
    let entries = [timeline.trace().start.paths(), timeline.final_tree().paths()];
    entries.into_iter().flatten().map(|(path, ..)| path).collect()
}

fn empty_digest() -> u128 {
    FileContent::default().digest()
}

/// What brownout itself requires of a crash state: that files keep the guarantees of their roles
/// and, if the user gave no check, that the built-in rule holds.
#[derive(Clone)]
pub struct Invariants {
    pub(crate) roles: Arc<RoleMap>,
    /// The built-in rule. `None` if the user gave a check.
    pub(crate) rule: Option<Arc<BuiltInRule>>,
    /// What the read command must print. `None` without `--read`.
    pub read: Option<ReadRule>,
    /// With `--read` and a fault, what differs between runs of the workload.
    pub variation: RunVariation,
    history: ContentHistory,
    /// The path shapes of the files whose contents differ between runs of the workload.
    pub varying_shapes: BTreeSet<String>,
    /// The later schedule that these invariants were derived from, counting from 1. It is 0 for the
    /// first recording, and if there is nothing to verify.
    schedule: u32,
}

impl Invariants {
    /// The invariants that `roles` imply for the crash states of `timeline`. Fails if a glob
    /// matches no file, or if a file has two roles.
    pub fn new(timeline: &Timeline, roles: &FileRoleOptions) -> Result<Self> {
        let roles = Arc::new(RoleMap::new(roles, timeline)?);
        let history = ContentHistory::new(timeline, &roles);
        Ok(Self {
            roles,
            rule: None,
            read: None,
            variation: RunVariation::default(),
            history,
            varying_shapes: BTreeSet::new(),
            schedule: 0,
        })
    }

    /// Adds the built-in rule. `timeline` must have [epochs](Timeline::with_epochs).
    pub(crate) fn add_rule(&mut self, timeline: &Timeline, config: &CheckConfig<'_>) {
        let CheckConfig { rules, has_recovery, writes_outside, .. } = *config;
        self.rule =
            Some(self.new_rule(timeline, RuleSettings { rules, has_recovery, writes_outside }));
    }

    fn new_rule(&self, timeline: &Timeline, settings: RuleSettings) -> Arc<BuiltInRule> {
        let durability = DurabilityPoints::new(timeline, settings.rules);
        Arc::new(BuiltInRule::new(&durability, settings, |path| self.roles.is_expendable(path)))
    }

    /// Whether the built-in rule applies, so that timelines need [epochs](Timeline::with_epochs).
    pub fn has_rule(&self) -> bool {
        self.rule.is_some()
    }

    /// The invariants for `timeline`, which is later schedule `number` of the same workload.
    pub fn for_schedule(&self, timeline: &Timeline, number: u32) -> Self {
        let mut history = ContentHistory::new(timeline, &self.roles);
        history.defaults.clone_from(&self.history.defaults);
        Self {
            roles: Arc::clone(&self.roles),
            rule: self.rule.as_ref().map(|rule| self.new_rule(timeline, rule.settings)),
            read: self.read.clone(),
            variation: RunVariation::default(),
            history,
            varying_shapes: BTreeSet::new(),
            schedule: if self.has_rule() || self.has_roles() { number } else { 0 },
        }
    }

    /// The digest of a `tree`, changed so that a result is not reused under other invariants.
    pub(crate) fn salted(&self, tree: u128) -> u128 {
        tree ^ u128::from(self.schedule) ^ self.read.as_ref().map_or(0, |rule| rule.salt)
    }

    /// Whether any file has a role or belongs to a generation.
    pub fn has_roles(&self) -> bool {
        !self.roles.is_empty()
    }

    /// Whether a role or a generation places a requirement on `path`.
    pub fn is_guarded(&self, path: &TreePath) -> bool {
        self.roles.is_guarded(path)
    }

    /// The digests of the files in `tree` on which a role or a generation places a requirement.
    pub fn guarded_files(&self, tree: &FileTree) -> FileDigests {
        if !self.has_roles() {
            return FileDigests::new();
        }
        file_digests(tree, |path| self.is_guarded(path))
    }

    /// Records the default contents that the recovery creates for missing authority files.
    pub(crate) fn add_defaults(&mut self, defaults: FileDigests) {
        self.history.defaults.extend(defaults);
    }

    /// The invariants for a rerun of the workload with a fault. `varying` has the path shapes of
    /// the files whose contents differ between runs.
    pub fn for_rerun(
        &self,
        timeline: &Timeline,
        varying: &BTreeSet<String>,
        variation: RunVariation,
    ) -> Self {
        Self {
            roles: Arc::clone(&self.roles),
            history: self.history.with_rerun(timeline, varying),
            rule: self.rule.as_ref().map(|rule| Arc::new(rule.for_rerun())),
            read: self.read.clone(),
            variation,
            varying_shapes: varying.clone(),
            schedule: self.schedule,
        }
    }

    /// Rejects a state whose files violate their roles or generations. `crashed` has the files
    /// before recovery, and `recovered` has them after it.
    pub fn check_roles(
        &self,
        crashed: &FileDigests,
        recovered: &FileDigests,
        acks: &[u8],
    ) -> Option<Rejection> {
        let (path, reason) = self.history.find_violation(crashed, recovered, acks)?;
        Some(Rejection { path: Some(path), ..Rejection::new(CrashTestStep::Roles, reason) })
    }

    /// Applies the built-in rule to `recovered`, after a crash in `epoch`. Accepts every state if
    /// the user gave a check.
    pub fn apply_rule(&self, recovered: &FileTree, epoch: CrashPoint) -> CheckResult {
        match self.rule.as_ref().map(|rule| rule.evaluate(recovered, epoch)) {
            None | Some(RuleResult::Intact) => CheckResult::default(),
            Some(RuleResult::Undecidable(reason)) => {
                CheckResult { undecidable: Some(reason), ..CheckResult::default() }
            }
            Some(RuleResult::Loss(reason)) => Rejection::new(CrashTestStep::Rule, reason).into(),
        }
    }
}
