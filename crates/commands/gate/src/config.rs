//! Parses and validates the parts of `brownout.toml` that `gate` and `lint` use, in format version
//! 1.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use brownout_base::ensure;
use brownout_report::{ConfigError, PositiveDuration, parse_toml, read_text};
use brownout_sys::AtPath;
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;

use crate::Error;
use crate::baseline::BaselineSpec;
use crate::builtin::{
    BuiltinGate, ChangelogGate, CitationsGate, FileListSyncGate, ProvenanceGate,
    UnimplementedClaimGate,
};
use crate::control::{ControlSpec, NegativeControlList};
use crate::evaluate::ExpectedCount;
use crate::matchers::{OutputPattern, PathGlobs, StringOrFullForm};
use crate::script::ScriptFailureScope;
use crate::tools::ToolSpec;

/// The configuration file that is read when `--config` is not given.
pub const DEFAULT_CONFIG: &str = "brownout.toml";
const MAX_GATES: usize = 10_000;

/// The gates and the lint settings in a `brownout.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GateConfig {
    #[serde(rename = "version")]
    _version: Option<u32>,
    /// The root of the tree to check, relative to this file's directory. `load` makes it absolute.
    #[serde(default)]
    pub(crate) root: PathBuf,
    pub(crate) budget: Option<PositiveDuration>,
    #[serde(default, rename = "gate")]
    pub(crate) gates: Vec<Spanned<GateSpec>>,
    #[serde(default)]
    pub(crate) lint: LintScope,
    /// The `scenario` and `profile` tables belong to `brownout run`, and are ignored here.
    #[serde(rename = "scenario")]
    _scenarios: Option<IgnoredAny>,
    #[serde(rename = "profile")]
    _profiles: Option<IgnoredAny>,
}

/// The `[lint]` table, which selects the files that the lint reads.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LintScope {
    pub(crate) include: Option<StringOrFullForm<PathGlobs>>,
    #[serde(default)]
    pub(crate) exclude: StringOrFullForm<PathGlobs>,
}

/// The group that a gate belongs to, by how long it takes to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum GateLane {
    /// Fast enough to run before every push.
    #[default]
    Quick,
    /// Too slow to run before every push.
    Heavy,
}

impl GateLane {
    /// Every lane.
    pub const ALL: [Self; 2] = [Self::Quick, Self::Heavy];

    /// The lane's name in the configuration and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Heavy => "heavy",
        }
    }
}

impl TryFrom<String> for GateLane {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        let lane = Self::ALL.into_iter().find(|lane| lane.name().eq_ignore_ascii_case(&text));
        lane.ok_or_else(|| format!("{text:?} is not a lane. Write \"quick\" or \"heavy\""))
    }
}

/// A `[[gate]]` table: a command or a built-in check, with the controls that show it can fail.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct GateSpec {
    pub(crate) name: String,
    /// The gate's shell script. It is empty for a built-in gate.
    #[serde(default)]
    pub(crate) run: String,
    control: Option<StringOrFullForm<NegativeControlList>>,
    #[serde(default)]
    pub(crate) lane: GateLane,
    /// Whether the gate must run while no other gate does.
    #[serde(default)]
    pub(crate) alone: bool,
    pub(crate) timeout: Option<PositiveDuration>,
    #[serde(default)]
    pub(crate) env: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) needs: Vec<StringOrFullForm<ToolSpec>>,
    pub(crate) files: Option<StringOrFullForm<PathGlobs>>,
    /// The minimum number of `files`, or of the items that a built-in gate checks.
    pub(crate) at_least: Option<NonZeroUsize>,
    pub(crate) count: Option<ExpectedCount>,
    #[serde(default)]
    pub(crate) must_say: Vec<OutputPattern>,
    #[serde(default)]
    pub(crate) must_not_say: Vec<OutputPattern>,
    pub(crate) baseline: Option<BaselineSpec>,
    inventory: Option<FileListSyncGate>,
    citations: Option<CitationsGate>,
    history: Option<ChangelogGate>,
    provenance: Option<ProvenanceGate>,
    absence: Option<UnimplementedClaimGate>,
}

impl GateSpec {
    pub(crate) fn builtins(&self) -> impl Iterator<Item = &dyn BuiltinGate> {
        fn erased<T: BuiltinGate>(builtin: &Option<T>) -> Option<&dyn BuiltinGate> {
            builtin.as_ref().map(|builtin| builtin as &dyn BuiltinGate)
        }
        let Self { inventory, citations, history, provenance, absence, .. } = self;
        [erased(inventory), erased(citations), erased(history), erased(provenance), erased(absence)]
            .into_iter()
            .flatten()
    }

    pub(crate) fn controls(&self) -> Vec<&ControlSpec> {
        self.control.iter().flat_map(|list| &list.0).map(|control| &control.0).collect()
    }

    /// Which failures in the gate's script count. A baseline's checker may exit with an error
    /// merely because it has findings.
    pub(crate) fn failure_policy(&self) -> ScriptFailureScope<'_> {
        match &self.baseline {
            Some(baseline) => {
                ScriptFailureScope::LastStatement { checker: baseline.checker.rsplit('/').next() }
            }
            None => ScriptFailureScope::AnyStatement,
        }
    }

    /// Whether the gate has a control that shows it can fail. A built-in gate always has.
    pub(crate) fn is_qualified(&self) -> bool {
        !self.controls().is_empty() || self.builtins().next().is_some()
    }

    /// Whether the gate's status depends on its output, and not only on its exit status.
    pub(crate) fn reads_output(&self) -> bool {
        self.count.is_some()
            || self.baseline.is_some()
            || !self.must_say.is_empty()
            || !self.must_not_say.is_empty()
            || self.controls().iter().any(|control| control.says.is_some())
    }

    fn validate(&self) -> Result<(), String> {
        let is_allowed =
            |character: char| character.is_alphanumeric() || " -_.:/+".contains(character);
        ensure!(
            self.name.starts_with(char::is_alphanumeric) && self.name.chars().all(is_allowed),
            "the name must start with a letter or a digit, and contain only letters, digits, spaces and -_.:/+"
        );
        let is_command = !self.run.trim().is_empty();
        ensure!(
            usize::from(is_command) + self.builtins().count() == 1,
            "a gate needs exactly one of run, inventory, citations, history, provenance and absence"
        );
        let has_command_keys = self.control.is_some()
            || self.files.is_some()
            || !self.needs.is_empty()
            || !self.env.is_empty();
        ensure!(
            is_command || !(has_command_keys || self.reads_output()),
            "a built-in gate has its own control and count. Its only other keys are name, lane, alone, timeout and at-least"
        );
        ensure!(
            !is_command || self.at_least.is_none() || self.files.is_some(),
            "at-least applies to the gate's `files`, and it has none. Add `files`, or use `count`"
        );
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(format!("{name:?} is not a valid name for an environment variable"));
        }
        self.needs.iter().try_for_each(|tool| tool.validate())?;
        self.controls().into_iter().try_for_each(ControlSpec::validate)?;
        self.builtins().try_for_each(BuiltinGate::validate)
    }
}

impl GateConfig {
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let mut config: Self = parse_toml(&read_text(path)?, path, false, Self::validate)?;
        let file = std::path::absolute(path).at(path)?;
        let root = file.with_file_name("").join(&config.root);
        config.root = root.canonicalize().at(&root)?;
        Ok(config)
    }

    fn validate(&self) -> Result<(), ConfigError> {
        let mut names = BTreeSet::new();
        for spanned in &self.gates {
            let gate = spanned.get_ref();
            let mut validate = || {
                let is_unique = names.insert(gate.name.to_lowercase());
                ensure!(is_unique, "another gate has the same name. Rename one of them");
                ensure!(
                    names.len() <= MAX_GATES,
                    "a configuration file may have at most {MAX_GATES} gates"
                );
                gate.validate()
            };
            let in_gate = |cause| format!("the gate {:?}: {cause}", gate.name);
            validate().map_err(in_gate).map_err(ConfigError::at(spanned))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loading_a_damaged_configuration_never_panics() {
        brownout_testkit::fuzz_file("brownout.toml", |path| GateConfig::load(path).is_ok());
    }
}
