//! The configuration of `gate` and `lint`, format 1.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brownout_report::{Flaw, parse_toml, read_text};
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::Spanned;

use crate::Error;
use crate::baseline::Baseline;
use crate::builtin::{Absence, Builtin, Citations, History, Inventory, Provenance};
use crate::control::{Control, Controls};
use crate::judge::Count;
use crate::matchers::{Globs, Pattern, Short};
use crate::script::Strictness;
use crate::tools::Tool;

/// The file that is read if none is named.
pub const DEFAULT_CONFIG: &str = "brownout.toml";
const MOST_GATES: usize = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {
    #[serde(rename = "version")]
    _version: Option<u32>,
    /// The tree, from the file's directory. Once it is loaded it is absolute.
    #[serde(default)]
    pub(crate) root: PathBuf,
    pub(crate) budget: Option<Time>,
    #[serde(default, rename = "gate")]
    pub(crate) gates: Vec<Spanned<Gate>>,
    #[serde(default)]
    pub(crate) lint: Scope,
    /// These two are for `brownout run`.
    #[serde(rename = "scenario")]
    _scenarios: Option<IgnoredAny>,
    #[serde(rename = "profile")]
    _profiles: Option<IgnoredAny>,
}

/// Which files the lint reads.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scope {
    pub(crate) include: Option<Short<Globs>>,
    #[serde(default)]
    pub(crate) exclude: Short<Globs>,
}

/// How much a gate costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Lane {
    /// Little enough for every push.
    #[default]
    Quick,
    /// More.
    Heavy,
}

impl Lane {
    /// All of them.
    pub const ALL: [Self; 2] = [Self::Quick, Self::Heavy];

    /// As users write it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Heavy => "heavy",
        }
    }
}

impl TryFrom<String> for Lane {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        let lane = Self::ALL.into_iter().find(|lane| lane.name().eq_ignore_ascii_case(&text));
        lane.ok_or_else(|| format!("{text:?} is no lane. Write \"quick\" or \"heavy\""))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Time(pub(crate) Duration);

impl TryFrom<String> for Time {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        brownout_report::parse_duration(&text).map(Self)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Gate {
    pub(crate) name: String,
    /// Empty for a built-in gate.
    #[serde(default)]
    pub(crate) run: String,
    control: Option<Controls>,
    #[serde(default)]
    pub(crate) lane: Lane,
    /// Whether no other gate may run beside it.
    #[serde(default)]
    pub(crate) alone: bool,
    pub(crate) timeout: Option<Time>,
    #[serde(default)]
    pub(crate) env: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) needs: Vec<Short<Tool>>,
    pub(crate) files: Option<Short<Globs>>,
    /// The smallest population that it may have.
    pub(crate) at_least: Option<NonZeroUsize>,
    pub(crate) count: Option<Count>,
    #[serde(default)]
    pub(crate) must_say: Vec<Pattern>,
    #[serde(default)]
    pub(crate) must_not_say: Vec<Pattern>,
    pub(crate) baseline: Option<Baseline>,
    inventory: Option<Inventory>,
    citations: Option<Citations>,
    history: Option<History>,
    provenance: Option<Provenance>,
    absence: Option<Absence>,
}

impl Gate {
    pub(crate) fn builtins(&self) -> impl Iterator<Item = &dyn Builtin> {
        fn erased<T: Builtin>(builtin: &Option<T>) -> Option<&dyn Builtin> {
            builtin.as_ref().map(|builtin| builtin as &dyn Builtin)
        }
        let Self { inventory, citations, history, provenance, absence, .. } = self;
        [erased(inventory), erased(citations), erased(history), erased(provenance), erased(absence)]
            .into_iter()
            .flatten()
    }

    pub(crate) fn controls(&self) -> &[Control] {
        self.control.as_ref().map_or(&[], |controls| &controls.0)
    }

    /// How its command's failures are judged. A baseline's checker may fail for its findings.
    pub(crate) fn strictness(&self) -> Strictness<'_> {
        match &self.baseline {
            Some(baseline) => {
                Strictness::LastStatement { checker: baseline.checker.rsplit('/').next() }
            }
            None => Strictness::AnyStatement,
        }
    }

    pub(crate) fn is_qualified(&self) -> bool {
        !self.controls().is_empty() || self.builtins().next().is_some()
    }

    /// Whether its verdict depends on what it prints.
    pub(crate) fn reads_output(&self) -> bool {
        self.count.is_some()
            || self.baseline.is_some()
            || !self.must_say.is_empty()
            || !self.must_not_say.is_empty()
            || self.controls().iter().any(|control| control.says.is_some())
    }

    fn check(&self) -> Result<(), String> {
        let is_plain = |letter: char| letter.is_alphanumeric() || " -_.:/+".contains(letter);
        if !self.name.starts_with(char::is_alphanumeric) || !self.name.chars().all(is_plain) {
            return Err(
                "a name starts with a letter or a digit, and has only those, spaces and -_.:/+"
                    .to_owned(),
            );
        }
        let is_command = !self.run.trim().is_empty();
        if usize::from(is_command) + self.builtins().count() != 1 {
            return Err(
                "give it exactly one of run, inventory, citations, history, provenance and absence"
                    .to_owned(),
            );
        }
        let has_more = self.control.is_some()
            || self.files.is_some()
            || !self.needs.is_empty()
            || !self.env.is_empty();
        if !is_command && (has_more || self.reads_output()) {
            return Err("a built-in gate has its own control and count. Beside it give only name, lane, alone, timeout and at-least".to_owned());
        }
        if is_command && self.at_least.is_some() && self.files.is_none() {
            return Err("at-least counts the gate's files. Give it files, or use count".to_owned());
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(format!("{name:?} cannot name a variable"));
        }
        self.needs.iter().try_for_each(|tool| tool.check())?;
        self.controls().iter().try_for_each(Control::check)?;
        self.builtins().try_for_each(Builtin::check)
    }
}

impl Config {
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let mut config: Self = parse_toml(&read_text(path)?, path, false, Self::check)?;
        let file = std::path::absolute(path).map_err(Error::at(path))?;
        let root = file.with_file_name("").join(&config.root);
        config.root = root.canonicalize().map_err(Error::at(&root))?;
        Ok(config)
    }

    fn check(&self) -> Result<(), Flaw> {
        let mut names = BTreeSet::new();
        for at in &self.gates {
            let gate = at.get_ref();
            let checked = match names.insert(gate.name.to_lowercase()) {
                false => Err("another gate has that name. Rename one".to_owned()),
                true if names.len() > MOST_GATES => {
                    Err(format!("a file has at most {MOST_GATES} gates"))
                }
                true => gate.check(),
            };
            checked.map_err(|cause| {
                Flaw(at.span().start, format!("the gate {:?}: {cause}", gate.name))
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_file_of_gates_panics() {
        brownout_testkit::fuzz_file("brownout.toml", |path| Config::load(path).is_ok());
    }
}
