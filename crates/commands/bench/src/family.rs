//! The benchmark family file, in format version 1. A family fixes the commands, cases, sampling and
//! gates before anything is measured.

mod gate;
mod generate;
mod validate;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use brownout_base::{ensure, exact_size};
use brownout_report::{ByteSize, PositiveDuration, parse_toml};
use serde::{Deserialize, Serialize};
use toml::Spanned;

pub(crate) use self::gate::{GateBound, MetricGate, RegressionTolerance};
pub(crate) use self::generate::{builtin_family, quick_family};
use crate::Error;

pub(crate) type EnvVars = BTreeMap<String, String>;

/// A parsed family file: a set of related benchmark cases, with the commands that run them and the
/// bounds that they must meet.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct BenchFamily {
    #[serde(rename = "version")]
    _version: u32,
    pub(crate) id: Spanned<FamilyItemId>,
    /// The question that the family is meant to answer.
    pub(crate) claim: NonEmptyText,
    /// The one intended difference between the baseline and the candidate.
    pub(crate) treatment: NonEmptyText,
    /// The number of cases that the author expects. It must match the scenarios and their sizes.
    cases: Spanned<usize>,
    #[serde(default)]
    pub(crate) sources: Vec<Spanned<String>>,
    /// Commands that print the version or digest of an image or a tool, by name.
    #[serde(default)]
    pub(crate) identities: BTreeMap<FamilyItemId, NonEmptyText>,
    /// The names of environment variables whose values must be redacted.
    #[serde(default)]
    pub(crate) secrets: Vec<String>,
    pub(crate) contract: MeasuredOperationSpec,
    pub(crate) timing: Spanned<TimerBoundaries>,
    pub(crate) sampling: Spanned<SamplingOptions>,
    pub(crate) limits: StepTimeouts,
    pub(crate) steps: Spanned<StepCommands>,
    pub(crate) baseline: Option<Spanned<BenchArm>>,
    pub(crate) candidate: Spanned<BenchArm>,
    #[serde(default)]
    pub(crate) harness: HarnessMetricsSpec,
    pub(crate) memory: Option<Spanned<MemorySamplingOptions>>,
    /// Paths in a sample's directory whose disk usage is measured, by name.
    #[serde(default)]
    pub(crate) disk: BTreeMap<FamilyItemId, Spanned<String>>,
    #[serde(default)]
    pub(crate) fixtures: BTreeMap<FamilyItemId, FixtureSpec>,
    #[serde(rename = "scenario")]
    scenarios: Vec<Spanned<BenchScenario>>,
    #[serde(rename = "gate")]
    gates: Option<Vec<Spanned<MetricGate>>>,
}

/// The `[contract]` table: describes in words the measured operation, and when it counts as done.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MeasuredOperationSpec {
    pub(crate) operation: NonEmptyText,
    pub(crate) acknowledgement: NonEmptyText,
    /// Any other conditions that the author wants to fix in advance, such as the API that is used.
    #[serde(default)]
    pub(crate) details: BTreeMap<String, NonEmptyText>,
}

/// The `[timing]` table: describes where the timer starts and ends, and how it divides into phases.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TimerBoundaries {
    pub(crate) start: NonEmptyText,
    pub(crate) end: NonEmptyText,
    /// Maps the metric of a total time to the metrics of the phases that must add up to it.
    #[serde(default)]
    pub(crate) phases: BTreeMap<String, Vec<String>>,
    /// How far the sum of the phases may differ from their total.
    pub(crate) allowance: Option<PositiveDuration>,
}

/// The `[sampling]` table: how many pairs to take, and how to decide on a regression.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct SamplingOptions {
    pub(crate) pairs: u32,
    /// While a regression is neither shown nor ruled out, the number of pairs doubles, up to this
    /// limit.
    pub(crate) most_pairs: Option<u32>,
    #[serde(default)]
    pub(crate) warmup: u32,
    pub(crate) cache: PageCacheState,
    #[serde(default)]
    pub(crate) rule: RegressionRule,
    #[serde(default = "default_confidence")]
    pub(crate) confidence: f64,
    #[serde(default = "default_seeds")]
    pub(crate) seeds: Vec<u64>,
    /// The maximum number of invalid pairs that are rerun in one case.
    #[serde(default = "default_reruns")]
    pub(crate) reruns: u32,
    /// Whether to count each arm's work even when no gate needs it.
    #[serde(default)]
    work: bool,
}

fn default_confidence() -> f64 {
    99.9
}

fn default_seeds() -> Vec<u64> {
    vec![1]
}

fn default_reruns() -> u32 {
    2
}

/// Whether a sample's files are in the page cache when its command starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum PageCacheState {
    Warm,
    Cold,
}

/// How a regression gate decides whether the candidate is worse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum RegressionRule {
    /// Use the sign test's confidence interval for the median loss.
    #[default]
    Interval,
    /// Take exactly three pairs, and fail if the median loss exceeds the tolerance.
    ThreePair,
}

/// The `[limits]` table: the timeout of each step of a sample.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StepTimeouts {
    pub(crate) measure: PositiveDuration,
    #[serde(default = "default_timeout")]
    pub(crate) prepare: PositiveDuration,
    #[serde(default = "default_timeout")]
    pub(crate) verify: PositiveDuration,
    #[serde(default = "default_timeout")]
    pub(crate) cleanup: PositiveDuration,
}

fn default_timeout() -> PositiveDuration {
    PositiveDuration(Duration::from_secs(600))
}

/// The `[steps]` table: the untimed commands that run before and after each sample.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StepCommands {
    pub(crate) prepare: Option<NonEmptyText>,
    pub(crate) verify: Option<NonEmptyText>,
    /// The author's reason for having no `verify` command.
    pub(crate) unverified: Option<NonEmptyText>,
    pub(crate) cleanup: Option<NonEmptyText>,
}

/// The `[baseline]` or `[candidate]` table: one of the two things that a benchmark compares.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BenchArm {
    pub(crate) name: Option<NonEmptyText>,
    pub(crate) command: NonEmptyText,
    #[serde(default)]
    pub(crate) env: EnvVars,
    #[serde(default)]
    pub(crate) binaries: Vec<Spanned<String>>,
    /// The directory or described filesystem on which this arm's sample directories are created.
    pub(crate) on: Option<String>,
}

/// The `[harness]` table: the metrics that the benchmark's own commands report.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct HarnessMetricsSpec {
    pub(crate) metrics: Vec<Spanned<String>>,
    pub(crate) calls: BTreeMap<Spanned<String>, ExpectedCallCount>,
    /// Counters that must be 0, such as the uses of a fallback path.
    pub(crate) forbidden: Vec<Spanned<String>>,
    /// Derived rates. Each maps to the metric of its amount and the metric of its time.
    pub(crate) rates: BTreeMap<Spanned<String>, [String; 2]>,
}

/// The value that a call counter must have: an exact number, or the same in both arms.
#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a number, or \"equal\" to require the same count in both arms")]
pub(crate) enum ExpectedCallCount {
    Exactly(u64),
    Equal(EqualKeyword),
}

/// The literal string `"equal"` in `harness.calls`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum EqualKeyword {
    Equal,
}

/// The `[memory]` table: how to sample memory use while the command runs.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct MemorySamplingOptions {
    pub(crate) interval: PositiveDuration,
    /// A longer gap between two observations makes the sample invalid.
    pub(crate) most_gap: PositiveDuration,
    #[serde(default)]
    pub(crate) cgroup: bool,
    pub(crate) limit: Option<ByteSize>,
}

/// A `[fixtures.NAME]` table: a command that builds input data once, to be copied for each sample.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FixtureSpec {
    pub(crate) command: NonEmptyText,
    #[serde(default)]
    pub(crate) inputs: Vec<Spanned<String>>,
    #[serde(default)]
    pub(crate) seed: u64,
    #[serde(default)]
    pub(crate) synthetic: bool,
}

/// A `[[scenario]]` table: one workload, which gives a benchmark case for each of its sizes.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BenchScenario {
    pub(crate) id: FamilyItemId,
    pub(crate) title: Option<NonEmptyText>,
    #[serde(default)]
    pub(crate) sizes: Vec<ByteSize>,
    pub(crate) fixture: Option<FamilyItemId>,
    cache: Option<PageCacheState>,
    /// The directory or described filesystem for this scenario's samples, if no arm sets `on`.
    pub(crate) on: Option<String>,
    #[serde(default)]
    pub(crate) env: EnvVars,
}

/// One benchmark scenario at one size. Samples from different cases are never pooled.
#[derive(Clone, Debug)]
pub(crate) struct BenchCase<'a> {
    pub(crate) id: String,
    pub(crate) scenario: &'a BenchScenario,
    pub(crate) size: Option<u64>,
    pub(crate) cache: PageCacheState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ArmSide {
    Baseline,
    Candidate,
}

impl ArmSide {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            Self::Candidate => "candidate",
        }
    }
}

/// A short name that is safe to use as part of a check id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct FamilyItemId(pub(crate) String);

impl TryFrom<String> for FamilyItemId {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        ensure!(
            (1..=100).contains(&name.len()) && name.bytes().all(is_allowed),
            "a name must consist of 1 to 100 letters, digits, dashes, dots and underscores"
        );
        Ok(Self(name))
    }
}

/// A string from a TOML file that must not be empty or only whitespace.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct NonEmptyText(pub(crate) String);

impl TryFrom<String> for NonEmptyText {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        if text.trim().is_empty() { Err("this value must not be empty") } else { Ok(Self(text)) }
    }
}

impl BenchFamily {
    /// Parses and validates a family. If `family_dir` is given, the files that the family names
    /// must exist there.
    pub(crate) fn parse(text: &str, path: &Path, family_dir: Option<&Path>) -> Result<Self, Error> {
        let validate = |family: &Self| family.validate(family_dir);
        Ok(parse_toml(text, path, true, validate)?)
    }

    pub(crate) fn cases(&self) -> Vec<BenchCase<'_>> {
        let cache = self.sampling().cache;
        let mut cases = Vec::new();
        for scenario in self.scenarios.iter().map(Spanned::get_ref) {
            let (id, cache) = (&scenario.id.0, scenario.cache.unwrap_or(cache));
            if scenario.sizes.is_empty() {
                cases.push(BenchCase { id: id.clone(), scenario, size: None, cache });
            }
            for &ByteSize(size) in &scenario.sizes {
                let id = format!("{id}/{}", exact_size(size));
                cases.push(BenchCase { id, scenario, size: Some(size), cache });
            }
        }
        cases
    }

    pub(crate) fn sampling(&self) -> &SamplingOptions {
        self.sampling.get_ref()
    }

    pub(crate) fn steps(&self) -> &StepCommands {
        self.steps.get_ref()
    }

    pub(crate) fn memory(&self) -> Option<&MemorySamplingOptions> {
        self.memory.as_ref().map(Spanned::get_ref)
    }

    pub(crate) fn sides(&self) -> &'static [ArmSide] {
        if self.baseline.is_some() {
            &[ArmSide::Baseline, ArmSide::Candidate]
        } else {
            &[ArmSide::Candidate]
        }
    }

    pub(crate) fn arm(&self, side: ArmSide) -> &BenchArm {
        match (&self.baseline, side) {
            (Some(baseline), ArmSide::Baseline) => baseline.get_ref(),
            _ => self.candidate.get_ref(),
        }
    }

    pub(crate) fn arm_name(&self, side: ArmSide) -> &str {
        self.arm(side).name.as_ref().map_or(side.name(), |name| &name.0)
    }

    pub(crate) fn arm_names(&self) -> impl Iterator<Item = String> {
        self.sides().iter().map(|&side| self.arm_name(side).to_owned())
    }

    /// What a paired ratio is, for the reader of a report.
    pub(crate) fn ratio_definition(&self) -> String {
        let percent = self.sampling().confidence;
        format!(
            "the median of candidate / baseline over the pairs, with its {percent}% confidence interval"
        )
    }

    /// The `on` setting that applies to one arm of `case`. `None` means the scratch directory.
    pub(crate) fn location<'a>(
        &'a self,
        case: &BenchCase<'a>,
        side: ArmSide,
    ) -> Option<&'a String> {
        self.arm(side).on.as_ref().or(case.scenario.on.as_ref())
    }

    pub(crate) fn gates(&self) -> &[Spanned<MetricGate>] {
        self.gates.as_deref().unwrap_or_default()
    }

    pub(crate) fn gates_of(&self, scenario: &BenchScenario) -> impl Iterator<Item = &MetricGate> {
        self.gates().iter().map(Spanned::get_ref).filter(|gate| gate.applies_to(scenario))
    }

    /// Whether each arm needs an extra, untimed run that counts its opens, bytes and syncs.
    pub(crate) fn counts_work(&self) -> bool {
        self.sampling().work
            || self.gates().iter().any(|gate| crate::metrics::is_work(&gate.get_ref().metric))
    }

    /// The sources, binaries and fixture inputs that the family declares. They must not change
    /// during a run.
    pub(crate) fn declared_files(&self) -> impl Iterator<Item = &Spanned<String>> {
        let binaries = self.sides().iter().flat_map(|&side| &self.arm(side).binaries);
        let inputs = self.fixtures.values().flat_map(|fixture| &fixture.inputs);
        self.sources.iter().chain(binaries).chain(inputs)
    }

    /// Every environment variable that an arm or a scenario sets.
    pub(crate) fn env(&self) -> impl Iterator<Item = (&String, &String)> {
        let arms = self.sides().iter().flat_map(|&side| &self.arm(side).env);
        arms.chain(self.scenarios.iter().flat_map(|scenario| &scenario.get_ref().env))
    }

    /// Every shell command in the family.
    pub(crate) fn commands(&self) -> impl Iterator<Item = &str> {
        let StepCommands { prepare, verify, cleanup, .. } = self.steps();
        let arms = self.sides().iter().map(|&side| &self.arm(side).command);
        let steps = [prepare, verify, cleanup].into_iter().flatten();
        let fixtures = self.fixtures.values().map(|fixture| &fixture.command);
        let all = arms.chain(steps).chain(fixtures).chain(self.identities.values());
        all.map(|command| command.0.as_str())
    }
}

impl BenchCase<'_> {
    /// Whether `id` is the id of this case or of its scenario.
    pub(crate) fn has_id(&self, id: &str) -> bool {
        self.id == id || self.scenario.id.0 == id
    }
}

impl HarnessMetricsSpec {
    /// The names of all the metrics that the harness may report.
    pub(crate) fn metric_names(&self) -> impl Iterator<Item = &Spanned<String>> {
        self.metrics.iter().chain(self.calls.keys()).chain(&self.forbidden)
    }
}
