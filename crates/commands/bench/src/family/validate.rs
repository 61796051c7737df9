//! Validates that the tables of a family file are consistent with each other.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use brownout_base::MetricUnit;
use toml::Spanned;

use super::{BenchFamily, ConfigError, EnvVars, PageCacheState, RegressionRule};
use crate::{metrics, stats};

pub(crate) const MAX_PAIRS: u32 = 100_000;
const MAX_CASES: usize = 1000;

/// Unless `$condition` holds, returns a formatted error that points at the TOML value `$at`.
macro_rules! require {
    ($condition:expr, $at:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(ConfigError($at.span().start, format!($($message)+)));
        }
    };
}

fn check_env<T>(env: &EnvVars, at: &Spanned<T>) -> Result<(), ConfigError> {
    for (name, value) in env {
        let is_name = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        require!(
            is_name && !name.starts_with("BROWNOUT_") && !value.contains('\0'),
            at,
            "env cannot set {name:?}. Use letters, digits and _, and do not start with BROWNOUT_"
        );
    }
    Ok(())
}

impl BenchFamily {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let secrets_fit = self.secrets.len() <= 100
            && self.secrets.iter().all(|name| (1..=100).contains(&name.len()));
        require!(
            secrets_fit,
            self.id,
            "secrets may list at most 100 names, each of 1 to 100 characters"
        );
        require!(
            self.gates.is_some(),
            self.id,
            "the family has no gate. Add a [[gate]], or write `gate = []` to measure without any bound"
        );
        self.check_sampling()?;
        self.check_scenarios()?;
        let known = self.check_metrics()?;
        self.check_gates(&known)?;
        let steps = self.steps();
        require!(
            steps.verify.is_some() != steps.unverified.is_some(),
            self.steps,
            "[steps] needs exactly one of verify (a command that checks each sample's result) and unverified (the reason for having no such command)"
        );
        for arm in self.baseline.iter().chain([&self.candidate]) {
            check_env(&arm.get_ref().env, arm)?;
        }
        for path in self.disk.values() {
            let is_inside = Path::new(path.get_ref())
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            require!(is_inside, path, "this must be a path inside the sample's directory");
        }
        if let Some(at) = &self.memory {
            let memory = at.get_ref();
            require!(
                memory.most_gap.0 > memory.interval.0,
                at,
                "most-gap must be longer than interval"
            );
            require!(memory.cgroup || memory.limit.is_none(), at, "limit needs cgroup = true");
        }
        Ok(())
    }

    pub(super) fn check_files(&self, family_dir: &Path) -> Result<(), ConfigError> {
        for file in self.declared_files() {
            if let Err(cause) = family_dir.join(file.get_ref()).metadata() {
                let remedy = "Create the file first. Paths are relative to the family's directory";
                return Err(ConfigError(
                    file.span().start,
                    format!("{:?}: {cause}. {remedy}", file.get_ref()),
                ));
            }
        }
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

    fn check_sampling(&self) -> Result<(), ConfigError> {
        let (at, sampling) = (&self.sampling, self.sampling());
        let (pairs, max_pairs) = (sampling.pairs, sampling.most_pairs.unwrap_or(sampling.pairs));
        require!(
            (90.0..=99.999).contains(&sampling.confidence),
            at,
            "confidence must be a percentage from 90 to 99.999"
        );
        require!(
            sampling.rule == RegressionRule::Interval || (pairs, max_pairs) == (3, 3),
            at,
            "the three-pair rule needs pairs = 3, and no most-pairs"
        );
        let min_pairs = self.min_pairs();
        require!(
            pairs >= min_pairs,
            at,
            "pairs must be at least {min_pairs}, or no regression could be shown. Raise it, lower confidence, or choose rule = \"three-pair\""
        );
        require!(max_pairs >= pairs, at, "most-pairs must be at least pairs");
        require!(
            max_pairs.max(sampling.warmup).max(sampling.reruns) <= MAX_PAIRS,
            at,
            "pairs, warmup and reruns may be at most {MAX_PAIRS}"
        );
        let seeds = sampling.seeds.len();
        require!(
            seeds > 0 && (pairs as usize).is_multiple_of(seeds),
            at,
            "pairs must be a multiple of the number of seeds, so that every seed is used equally often"
        );
        Ok(())
    }

    fn check_scenarios(&self) -> Result<(), ConfigError> {
        let mut ids = BTreeSet::new();
        for at in &self.scenarios {
            let scenario = at.get_ref();
            require!(
                ids.insert(&scenario.id),
                at,
                "two scenarios have the id {:?}. Rename one of them",
                scenario.id.0
            );
            let sizes: BTreeSet<u64> = scenario.sizes.iter().map(|size| size.0).collect();
            require!(
                sizes.len() == scenario.sizes.len(),
                at,
                "this scenario lists the same size twice. Remove the duplicate"
            );
            if let Some(name) = &scenario.fixture {
                require!(
                    self.fixtures.contains_key(name),
                    at,
                    "this scenario uses [fixtures.{}], which is missing. Add that table",
                    name.0
                );
            }
            let has_input = scenario.fixture.is_some() || self.steps().prepare.is_some();
            require!(
                has_input
                    || scenario.cache.unwrap_or(self.sampling().cache) == PageCacheState::Warm,
                at,
                "cache = \"cold\" applies to the files in a sample's directory, but this scenario puts none there. Add a fixture or a prepare step"
            );
            let arm_sets_on = self.sides().iter().any(|&side| self.arm(side).on.is_some());
            require!(
                scenario.on.is_none() || !arm_sets_on,
                at,
                "`on` is set in both this scenario and an arm. Keep only one of them"
            );
            check_env(&scenario.env, at)?;
        }
        let cases = self.cases().len();
        require!(
            (1..=MAX_CASES).contains(&cases),
            self.cases,
            "a family must have 1 to {MAX_CASES} cases"
        );
        require!(
            cases == *self.cases.get_ref(),
            self.cases,
            "the scenarios and their sizes make {cases} cases, which differs from `cases`. Correct one or the other"
        );
        Ok(())
    }

    /// Validates the declared metrics, and returns the name of every metric that a gate may use.
    fn check_metrics(&self) -> Result<BTreeSet<String>, ConfigError> {
        let mut known: BTreeSet<String> = metrics::metric_names(self).into_iter().collect();
        for at in self.harness.metric_names() {
            let name = at.get_ref();
            let is_snake_case = name
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
            require!(
                is_snake_case && MetricUnit::of_metric(name).is_some_and(|unit| !unit.is_rate()),
                at,
                "{name:?} must be in lower case, and end in _ns, _bytes or _count. Rates go in [harness.rates]"
            );
            require!(
                !metrics::is_reserved(name),
                at,
                "{name:?} starts with a prefix that is reserved for brownout's own metrics. Rename it"
            );
            require!(
                known.insert(name.clone()),
                at,
                "{name:?} is declared twice. Remove the duplicate"
            );
        }
        let has_unit = |name: &str, unit: MetricUnit| {
            known.contains(name)
                && MetricUnit::of_metric(name) == Some(unit)
                && !metrics::is_work(name)
        };
        for (at, [amount, time]) in &self.harness.rates {
            let has_amount = match MetricUnit::of_metric(at.get_ref()) {
                Some(MetricUnit::BytesPerSecond) => has_unit(amount, MetricUnit::Bytes),
                Some(MetricUnit::PerSecond) => has_unit(amount, MetricUnit::Count),
                _ => false,
            };
            require!(
                has_amount
                    && has_unit(time, MetricUnit::Nanoseconds)
                    && !metrics::is_reserved(at.get_ref()),
                at,
                "write a rate as X_bytes_per_second = [\"Y_bytes\", \"Z_ns\"] or X_per_second = [\"Y_count\", \"Z_ns\"], where Y and Z are declared metrics"
            );
        }
        let timing = self.timing.get_ref();
        for name in timing.phases.iter().flat_map(|(whole, parts)| parts.iter().chain([whole])) {
            require!(
                has_unit(name, MetricUnit::Nanoseconds),
                self.timing,
                "the phase {name:?} is not a declared time metric. Add it to harness.metrics"
            );
            require!(
                timing.allowance.is_some(),
                self.timing,
                "phases need an allowance: how far their sum may differ from the total time"
            );
        }
        known.extend(self.harness.rates.keys().map(|name| name.get_ref().clone()));
        Ok(known)
    }

    fn check_gates(&self, known: &BTreeSet<String>) -> Result<(), ConfigError> {
        let mut seen = BTreeSet::new();
        for at in self.gates() {
            let gate = at.get_ref();

            require!(
                known.contains(&gate.metric),
                at,
                "unknown metric {:?}. The available metrics are {}",
                gate.metric,
                Vec::from_iter(known.iter().cloned()).join(", ")
            );
            require!(
                self.baseline.is_some() || !gate.bound.needs_baseline(),
                at,
                "this gate compares two arms. Add a [baseline]"
            );
            for id in &gate.scenarios {
                let exists = self.scenarios.iter().any(|scenario| scenario.get_ref().id == *id);
                require!(
                    exists,
                    at,
                    "this gate names the scenario {:?}, which does not exist",
                    id.0
                );
            }
            let scenarios = self.scenarios.iter().map(Spanned::get_ref);
            for scenario in scenarios.filter(|scenario| gate.applies_to(scenario)) {
                let id = &scenario.id.0;
                require!(
                    scenario.sizes.len() > 1 || !gate.bound.is_across_sizes(),
                    at,
                    "this gate compares sizes, but the scenario {id:?} has fewer than two. Add sizes, or limit the gate with `scenarios`"
                );
                require!(
                    seen.insert((id, &gate.metric, &gate.key)),
                    at,
                    "this gate applies twice to the scenario {id:?}. Remove the duplicate"
                );
            }
        }
        Ok(())
    }
}
