//! A family file, format 1: all that is frozen before anything is measured.

mod check;
mod gate;
mod written;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

pub(crate) use brownout_report::Flaw;
use brownout_report::{parse_size, parse_time};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;

pub(crate) use self::gate::{Bound, Gate, Tolerance};
pub(crate) use self::written::{quick, storage};
use crate::Error;
use crate::units::exact_size;

pub(crate) type Env = BTreeMap<String, String>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Family {
    #[serde(rename = "version")]
    _version: u32,
    pub(crate) id: Spanned<Name>,
    pub(crate) claim: Words,
    pub(crate) treatment: Words,
    /// How many the scenarios and their sizes make.
    cases: Spanned<usize>,
    #[serde(default)]
    pub(crate) sources: Vec<Spanned<String>>,
    /// Commands that print what identifies an image or a tool.
    #[serde(default)]
    pub(crate) identities: BTreeMap<Name, Words>,
    #[serde(default)]
    pub(crate) secrets: Vec<String>,
    pub(crate) contract: Contract,
    pub(crate) timing: Spanned<Timing>,
    pub(crate) sampling: Spanned<Sampling>,
    pub(crate) limits: Limits,
    pub(crate) steps: Spanned<Steps>,
    pub(crate) baseline: Option<Spanned<Arm>>,
    pub(crate) candidate: Spanned<Arm>,
    #[serde(default)]
    pub(crate) harness: Harness,
    pub(crate) memory: Option<Spanned<Memory>>,
    /// Parts of a sample's directory whose space is measured.
    #[serde(default)]
    pub(crate) disk: BTreeMap<Name, Spanned<String>>,
    #[serde(default)]
    pub(crate) fixtures: BTreeMap<Name, Fixture>,
    #[serde(rename = "scenario")]
    scenarios: Vec<Spanned<Scenario>>,
    #[serde(rename = "gate")]
    gates: Option<Vec<Spanned<Gate>>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Contract {
    pub(crate) operation: Words,
    pub(crate) acknowledgement: Words,
    /// Anything else that the author wants frozen, such as a surface or a route.
    #[serde(default)]
    pub(crate) details: BTreeMap<String, Words>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Timing {
    pub(crate) start: Words,
    pub(crate) end: Words,
    /// Each lifecycle, and the phases that must add up to it.
    #[serde(default)]
    pub(crate) phases: BTreeMap<String, Vec<String>>,
    pub(crate) allowance: Option<Time>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Sampling {
    pub(crate) pairs: u32,
    /// While a regression is neither shown nor ruled out, the pairs double up to this many.
    pub(crate) most_pairs: Option<u32>,
    #[serde(default)]
    pub(crate) warmup: u32,
    pub(crate) cache: Cache,
    #[serde(default)]
    pub(crate) rule: Rule,
    #[serde(default = "usual_confidence")]
    pub(crate) confidence: f64,
    #[serde(default = "usual_seeds")]
    pub(crate) seeds: Vec<u64>,
    /// How many invalid pairs of a case are run again.
    #[serde(default = "usual_reruns")]
    pub(crate) reruns: u32,
    #[serde(default)]
    work: bool,
}

fn usual_confidence() -> f64 {
    99.9
}

fn usual_seeds() -> Vec<u64> {
    vec![1]
}

fn usual_reruns() -> u32 {
    2
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Cache {
    Warm,
    Cold,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Rule {
    #[default]
    Interval,
    ThreePair,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Limits {
    pub(crate) measure: Time,
    prepare: Option<Time>,
    verify: Option<Time>,
    cleanup: Option<Time>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Steps {
    pub(crate) prepare: Option<Words>,
    pub(crate) verify: Option<Words>,
    /// Why there is no verifier.
    pub(crate) unverified: Option<Words>,
    pub(crate) cleanup: Option<Words>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Arm {
    pub(crate) name: Option<Words>,
    pub(crate) command: Words,
    #[serde(default)]
    pub(crate) env: Env,
    #[serde(default)]
    pub(crate) binaries: Vec<Spanned<String>>,
    /// A directory or a described filesystem, for its samples' directories.
    pub(crate) on: Option<String>,
}

/// What the commands report.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Harness {
    pub(crate) metrics: Vec<Spanned<String>>,
    pub(crate) calls: BTreeMap<Spanned<String>, Calls>,
    pub(crate) forbidden: Vec<Spanned<String>>,
    /// Each with its numerator and its time.
    pub(crate) rates: BTreeMap<Spanned<String>, [String; 2]>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a number, or \"equal\" for any that both arms share")]
pub(crate) enum Calls {
    Exactly(u64),
    Equal(Equal),
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Equal {
    Equal,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Memory {
    pub(crate) interval: Time,
    pub(crate) most_gap: Time,
    #[serde(default)]
    pub(crate) cgroup: bool,
    pub(crate) limit: Option<Size>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fixture {
    pub(crate) command: Words,
    #[serde(default)]
    pub(crate) inputs: Vec<Spanned<String>>,
    #[serde(default)]
    pub(crate) seed: u64,
    #[serde(default)]
    pub(crate) synthetic: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scenario {
    pub(crate) id: Name,
    pub(crate) title: Option<Words>,
    #[serde(default)]
    sizes: Vec<Size>,
    pub(crate) fixture: Option<Name>,
    cache: Option<Cache>,
    /// As an arm's.
    pub(crate) on: Option<String>,
    #[serde(default)]
    pub(crate) env: Env,
}

/// A scenario at one size. Samples of two are never pooled.
#[derive(Clone, Debug)]
pub(crate) struct Case<'a> {
    pub(crate) id: String,
    pub(crate) scenario: &'a Scenario,
    pub(crate) size: Option<u64>,
    pub(crate) cache: Cache,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Side {
    Baseline,
    Candidate,
}

impl Side {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            Self::Candidate => "candidate",
        }
    }
}

/// Something that can be part of an id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Name(pub(crate) String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if (1..=100).contains(&name.len()) && name.bytes().all(fits) {
            Ok(Self(name))
        } else {
            Err("a name has 1 to 100 letters, digits, dashes, dots and underscores".to_owned())
        }
    }
}

/// Text that is not blank. A file's line endings are no part of it.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Words(pub(crate) String);

impl TryFrom<String> for Words {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        if text.trim().is_empty() { Err("this may not be empty") } else { Ok(Self(text)) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Time(pub(crate) Duration);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match parse_time(&String::deserialize(from)?).map_err(D::Error::custom)? {
            Duration::ZERO => Err(D::Error::custom("it must be more than zero")),
            time => Ok(Self(time)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size(pub(crate) u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = match toml::Value::deserialize(from)? {
            toml::Value::String(text) => text,
            other => other.to_string(),
        };
        parse_size(&text).map(Self).map_err(D::Error::custom)
    }
}

/// Reads a TOML file of format 1, which must say that it is.
pub(crate) fn parse_toml<T: DeserializeOwned>(
    text: &str,
    path: &Path,
    check: impl FnOnce(&T) -> Result<(), Flaw>,
) -> Result<T, Error> {
    Ok(brownout_report::parse_toml(text, path, true, check)?)
}

impl Family {
    /// The files that it names must be there, if it has a `home`.
    pub(crate) fn parse(text: &str, path: &Path, home: Option<&Path>) -> Result<Self, Error> {
        parse_toml(text, path, |family: &Self| {
            family.check().and_then(|()| home.map_or(Ok(()), |home| family.check_files(home)))
        })
    }

    pub(crate) fn cases(&self) -> Vec<Case<'_>> {
        let cache = self.sampling().cache;
        let mut cases = Vec::new();
        for scenario in self.scenarios.iter().map(Spanned::get_ref) {
            let (id, cache) = (&scenario.id.0, scenario.cache.unwrap_or(cache));
            let sized = |&Size(size): &Size| Case {
                id: format!("{id}/{}", exact_size(size)),
                scenario,
                size: Some(size),
                cache,
            };
            cases.extend(scenario.sizes.iter().map(sized));
            cases.extend(scenario.sizes.is_empty().then(|| Case {
                id: id.clone(),
                scenario,
                size: None,
                cache,
            }));
        }
        cases
    }

    pub(crate) fn sampling(&self) -> &Sampling {
        self.sampling.get_ref()
    }

    pub(crate) fn steps(&self) -> &Steps {
        self.steps.get_ref()
    }

    pub(crate) fn memory(&self) -> Option<&Memory> {
        self.memory.as_ref().map(Spanned::get_ref)
    }

    pub(crate) fn sides(&self) -> &'static [Side] {
        if self.baseline.is_some() {
            &[Side::Baseline, Side::Candidate]
        } else {
            &[Side::Candidate]
        }
    }

    pub(crate) fn arm(&self, side: Side) -> &Arm {
        self.baseline
            .as_ref()
            .filter(|_| side == Side::Baseline)
            .unwrap_or(&self.candidate)
            .get_ref()
    }

    pub(crate) fn arm_name(&self, side: Side) -> &str {
        self.arm(side).name.as_ref().map_or(side.word(), |name| &name.0)
    }

    /// Where the samples of an arm are, unless that is the scratch space.
    pub(crate) fn place<'a>(&'a self, case: &Case<'a>, side: Side) -> Option<&'a String> {
        self.arm(side).on.as_ref().or(case.scenario.on.as_ref())
    }

    pub(crate) fn gates(&self) -> &[Spanned<Gate>] {
        self.gates.as_deref().unwrap_or_default()
    }

    pub(crate) fn gates_of(&self, scenario: &Scenario) -> impl Iterator<Item = &Gate> {
        self.gates().iter().map(Spanned::get_ref).filter(|gate| gate.applies_to(scenario))
    }

    /// Whether each arm has an untimed run that counts its work.
    pub(crate) fn counts_work(&self) -> bool {
        self.sampling().work
            || self.gates().iter().any(|gate| crate::meter::is_work(&gate.get_ref().metric))
    }

    /// The files that it declares, which must not change while it runs.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Spanned<String>> {
        let binaries = self.sides().iter().flat_map(|&side| &self.arm(side).binaries);
        self.sources
            .iter()
            .chain(binaries)
            .chain(self.fixtures.values().flat_map(|fixture| &fixture.inputs))
    }

    /// All that it adds to any command's environment.
    pub(crate) fn env(&self) -> impl Iterator<Item = (&String, &String)> {
        let arms = self.sides().iter().flat_map(|&side| &self.arm(side).env);
        arms.chain(self.scenarios.iter().flat_map(|scenario| &scenario.get_ref().env))
    }

    /// All that it runs.
    pub(crate) fn commands(&self) -> impl Iterator<Item = &str> {
        let Steps { prepare, verify, cleanup, .. } = self.steps();
        let arms = self.sides().iter().map(|&side| &self.arm(side).command);
        let steps = [prepare, verify, cleanup].into_iter().flatten();
        let fixtures = self.fixtures.values().map(|fixture| &fixture.command);
        arms.chain(steps)
            .chain(fixtures)
            .chain(self.identities.values())
            .map(|command| command.0.as_str())
    }
}

impl Scenario {
    pub(crate) fn has_size(&self, size: u64) -> bool {
        self.sizes.contains(&Size(size))
    }
}

impl Limits {
    const USUAL: Duration = Duration::from_secs(600);

    pub(crate) fn prepare(&self) -> Duration {
        self.prepare.map_or(Self::USUAL, |time| time.0)
    }

    pub(crate) fn verify(&self) -> Duration {
        self.verify.map_or(Self::USUAL, |time| time.0)
    }

    pub(crate) fn cleanup(&self) -> Duration {
        self.cleanup.map_or(Self::USUAL, |time| time.0)
    }
}

impl Harness {
    /// The names that a command may report.
    pub(crate) fn names(&self) -> impl Iterator<Item = &Spanned<String>> {
        self.metrics.iter().chain(self.calls.keys()).chain(&self.forbidden)
    }
}
