//! Validates that the tables of a family file are consistent with each other.
//!
//! Each `check_` function checks one table or value. `validate` adds its place in the file.

use std::collections::BTreeSet;
use std::path::Path;

use brownout_base::{MetricUnit, ensure};
use brownout_report::ConfigError;
use brownout_sys::is_plain_relative;
use toml::Spanned;

use super::{
    BenchFamily, BenchScenario, EnvVars, MemorySamplingOptions, MetricGate, PageCacheState,
    RegressionRule,
};
use crate::{metrics, stats};

pub(crate) const MAX_PAIRS: u32 = 100_000;
const MAX_CASES: usize = 1000;

type MetricNames = BTreeSet<String>;

/// Calls `check` for each of `values`. An error points at the value that caused it.
fn each<'a, T: 'a>(
    values: impl IntoIterator<Item = &'a Spanned<T>>,
    mut check: impl FnMut(&'a T) -> Result<(), String>,
) -> Result<(), ConfigError> {
    values.into_iter().try_for_each(|value| check(value.get_ref()).map_err(ConfigError::at(value)))
}

fn check_env(env: &EnvVars) -> Result<(), String> {
    for (name, value) in env {
        let is_name = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        ensure!(
            is_name && !name.starts_with("BROWNOUT_") && !value.contains('\0'),
            "env cannot set {name:?}. Use letters, digits and _, and do not start with BROWNOUT_"
        );
    }
    Ok(())
}

fn check_disk_path(path: &Path) -> Result<(), String> {
    ensure!(is_plain_relative(path), "this must be a path inside the sample's directory");
    Ok(())
}

fn check_memory(memory: &MemorySamplingOptions) -> Result<(), String> {
    ensure!(memory.most_gap.0 > memory.interval.0, "most-gap must be longer than interval");
    ensure!(memory.cgroup || memory.limit.is_none(), "limit needs cgroup = true");
    Ok(())
}

fn check_file(family_dir: &Path, file: &str) -> Result<(), String> {
    let remedy = "Create the file first. Paths are relative to the family's directory";
    family_dir
        .join(file)
        .metadata()
        .map(drop)
        .map_err(|cause| format!("{file:?}: {cause}. {remedy}"))
}

/// Checks the name of a metric that the harness declares, and adds it to `known`.
fn check_metric(name: &str, known: &mut MetricNames) -> Result<(), String> {
    let is_snake_case = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    ensure!(
        is_snake_case && MetricUnit::of_metric(name).is_some_and(|unit| !unit.is_rate()),
        "{name:?} must be in lower case, and end in _ns, _bytes or _count. Rates go in [harness.rates]"
    );
    ensure!(
        !metrics::is_reserved(name),
        "{name:?} starts with a prefix that is reserved for brownout's own metrics. Rename it"
    );
    ensure!(known.insert(name.to_owned()), "{name:?} is declared twice. Remove the duplicate");
    Ok(())
}

/// Whether every measured sample has the metric `name`, in `unit`.
fn has_unit(known: &MetricNames, name: &str, unit: MetricUnit) -> bool {
    known.contains(name) && MetricUnit::of_metric(name) == Some(unit) && !metrics::is_work(name)
}

fn check_rate(name: &str, [amount, time]: &[String; 2], known: &MetricNames) -> Result<(), String> {
    let has_amount = match MetricUnit::of_metric(name) {
        Some(MetricUnit::BytesPerSecond) => has_unit(known, amount, MetricUnit::Bytes),
        Some(MetricUnit::PerSecond) => has_unit(known, amount, MetricUnit::Count),
        _ => false,
    };
    ensure!(
        has_amount && has_unit(known, time, MetricUnit::Nanoseconds) && !metrics::is_reserved(name),
        "write a rate as X_bytes_per_second = [\"Y_bytes\", \"Z_ns\"] or X_per_second = [\"Y_count\", \"Z_ns\"], where Y and Z are declared metrics"
    );
    Ok(())
}

impl BenchFamily {
    /// Checks the whole family. If `family_dir` is given, the declared files must exist there.
    pub(super) fn validate(&self, family_dir: Option<&Path>) -> Result<(), ConfigError> {
        self.check_top_level().map_err(ConfigError::at(&self.id))?;
        self.check_sampling().map_err(ConfigError::at(&self.sampling))?;
        let mut ids = BTreeSet::new();
        each(&self.scenarios, |scenario| self.check_scenario(scenario, ids.insert(&scenario.id)))?;
        self.check_case_count().map_err(ConfigError::at(&self.cases))?;
        let mut known = MetricNames::from_iter(metrics::metric_names(self));
        each(self.harness.metric_names(), |name| check_metric(name, &mut known))?;
        for (name, parts) in &self.harness.rates {
            check_rate(name.get_ref(), parts, &known).map_err(ConfigError::at(name))?;
        }
        self.check_phases(&known).map_err(ConfigError::at(&self.timing))?;
        known.extend(self.harness.rates.keys().map(|name| name.get_ref().clone()));
        let mut seen = BTreeSet::new();
        each(self.gates(), |gate| self.check_gate(gate, &known, &mut seen))?;
        self.check_steps().map_err(ConfigError::at(&self.steps))?;
        each(self.baseline.iter().chain([&self.candidate]), |arm| check_env(&arm.env))?;
        each(self.disk.values(), |path| check_disk_path(path.as_ref()))?;
        each(&self.memory, check_memory)?;
        let Some(family_dir) = family_dir else { return Ok(()) };
        each(self.declared_files(), |file| check_file(family_dir, file))
    }

    fn check_top_level(&self) -> Result<(), String> {
        let names_fit = self.secrets.iter().all(|name| (1..=100).contains(&name.len()));
        ensure!(
            self.secrets.len() <= 100 && names_fit,
            "secrets may list at most 100 names, each of 1 to 100 characters"
        );
        ensure!(
            self.gates.is_some(),
            "the family has no gate. Add a [[gate]], or write `gate = []` to measure without any bound"
        );
        Ok(())
    }

    fn check_steps(&self) -> Result<(), String> {
        ensure!(
            self.steps().verify.is_some() != self.steps().unverified.is_some(),
            "[steps] needs exactly one of verify (a command that checks each sample's result) and unverified (the reason for having no such command)"
        );
        Ok(())
    }

    /// The minimum number of pairs with which the family's regression rule can reach a result.
    pub(crate) fn min_pairs(&self) -> u32 {
        let compares =
            self.gates().iter().any(|gate| gate.get_ref().statistical_tolerance().is_some());
        match self.sampling().rule {
            RegressionRule::ThreePair => 3,
            RegressionRule::Interval if compares => {
                stats::min_sample_count(self.sampling().confidence)
            }
            RegressionRule::Interval => 1,
        }
    }

    fn check_sampling(&self) -> Result<(), String> {
        let sampling = self.sampling();
        let (pairs, max_pairs) = (sampling.pairs, sampling.most_pairs.unwrap_or(sampling.pairs));
        ensure!(
            (90.0..=99.999).contains(&sampling.confidence),
            "confidence must be a percentage from 90 to 99.999"
        );
        ensure!(
            sampling.rule == RegressionRule::Interval || (pairs, max_pairs) == (3, 3),
            "the three-pair rule needs pairs = 3, and no most-pairs"
        );
        let min_pairs = self.min_pairs();
        ensure!(
            pairs >= min_pairs,
            "pairs must be at least {min_pairs}, or no regression could be shown. Raise it, lower confidence, or choose rule = \"three-pair\""
        );
        ensure!(max_pairs >= pairs, "most-pairs must be at least pairs");
        ensure!(
            max_pairs.max(sampling.warmup).max(sampling.reruns) <= MAX_PAIRS,
            "pairs, warmup and reruns may be at most {MAX_PAIRS}"
        );
        let seeds = sampling.seeds.len();
        ensure!(
            seeds > 0 && (pairs as usize).is_multiple_of(seeds),
            "pairs must be a multiple of the number of seeds, so that every seed is used equally often"
        );
        Ok(())
    }

    fn check_scenario(&self, scenario: &BenchScenario, is_unique: bool) -> Result<(), String> {
        ensure!(is_unique, "two scenarios have the id {:?}. Rename one of them", scenario.id.0);
        let sizes: BTreeSet<u64> = scenario.sizes.iter().map(|size| size.0).collect();
        ensure!(
            sizes.len() == scenario.sizes.len(),
            "this scenario lists the same size twice. Remove the duplicate"
        );
        if let Some(name) = &scenario.fixture {
            ensure!(
                self.fixtures.contains_key(name),
                "this scenario uses [fixtures.{}], which is missing. Add that table",
                name.0
            );
        }
        let has_input = scenario.fixture.is_some() || self.steps().prepare.is_some();
        ensure!(
            has_input || scenario.cache.unwrap_or(self.sampling().cache) == PageCacheState::Warm,
            "cache = \"cold\" applies to the files in a sample's directory, but this scenario puts none there. Add a fixture or a prepare step"
        );
        let arm_sets_on = self.sides().iter().any(|&side| self.arm(side).on.is_some());
        ensure!(
            scenario.on.is_none() || !arm_sets_on,
            "`on` is set in both this scenario and an arm. Keep only one of them"
        );
        check_env(&scenario.env)
    }

    fn check_case_count(&self) -> Result<(), String> {
        let cases = self.cases().len();
        ensure!((1..=MAX_CASES).contains(&cases), "a family must have 1 to {MAX_CASES} cases");
        ensure!(
            cases == *self.cases.get_ref(),
            "the scenarios and their sizes make {cases} cases, which differs from `cases`. Correct one or the other"
        );
        Ok(())
    }

    fn check_phases(&self, known: &MetricNames) -> Result<(), String> {
        let timing = self.timing.get_ref();
        for name in timing.phases.iter().flat_map(|(whole, parts)| parts.iter().chain([whole])) {
            ensure!(
                has_unit(known, name, MetricUnit::Nanoseconds),
                "the phase {name:?} is not a declared time metric. Add it to harness.metrics"
            );
            ensure!(
                timing.allowance.is_some(),
                "phases need an allowance: how far their sum may differ from the total time"
            );
        }
        Ok(())
    }

    /// `seen` collects the scenario, metric and bound of each gate so far.
    fn check_gate<'a>(
        &'a self,
        gate: &'a MetricGate,
        known: &MetricNames,
        seen: &mut BTreeSet<[&'a String; 3]>,
    ) -> Result<(), String> {
        ensure!(
            known.contains(&gate.metric),
            "unknown metric {:?}. The available metrics are {}",
            gate.metric,
            Vec::from_iter(known.iter().cloned()).join(", ")
        );
        let has_arms = self.baseline.is_some() || !gate.bound.needs_baseline();
        ensure!(has_arms, "this gate compares two arms. Add a [baseline]");
        let scenarios = self.scenarios.iter().map(Spanned::get_ref);
        for id in &gate.scenarios {
            let exists = scenarios.clone().any(|scenario| scenario.id == *id);
            ensure!(exists, "this gate names the scenario {:?}, which does not exist", id.0);
        }
        for scenario in scenarios.filter(|scenario| gate.applies_to(scenario)) {
            let id = &scenario.id.0;
            ensure!(
                scenario.sizes.len() > 1 || !gate.bound.is_across_sizes(),
                "this gate compares sizes, but the scenario {id:?} has fewer than two. Add sizes, or limit the gate with `scenarios`"
            );
            let is_new = seen.insert([id, &gate.metric, &gate.key]);
            ensure!(is_new, "this gate applies twice to the scenario {id:?}. Remove the duplicate");
        }
        Ok(())
    }
}
