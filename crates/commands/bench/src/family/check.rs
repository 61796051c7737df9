//! What must hold between the parts of a family, before anything runs.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use toml::Spanned;

use super::{Cache, Env, Family, Flaw, Rule};
use crate::units::Unit;
use crate::{meter, stats};

pub(crate) const MOST_PAIRS: u32 = 100_000;
const MOST_CASES: usize = 1000;

fn require<T>(holds: bool, at: &Spanned<T>, cause: impl Into<String>) -> Result<(), Flaw> {
    if holds { Ok(()) } else { Err(Flaw(at.span().start, cause.into())) }
}

fn check_env<T>(env: &Env, at: &Spanned<T>) -> Result<(), Flaw> {
    env.iter().try_for_each(|(name, value)| {
        let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let is_free = is_name && !name.starts_with("BROWNOUT_") && !value.contains('\0');
        require(is_free, at, format!("env cannot set {name:?}. Use letters, digits and _, and do not start with BROWNOUT_"))
    })
}

impl Family {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        let is_few = self.secrets.len() <= 100
            && self.secrets.iter().all(|name| (1..=100).contains(&name.len()));
        require(is_few, &self.id, "secrets has at most 100 names, each of 1 to 100 letters")?;
        require(
            self.gates.is_some(),
            &self.id,
            "there is no gate. Add a [[gate]], or write `gate = []` to judge nothing",
        )?;
        self.check_sampling()?;
        self.check_scenarios()?;
        let known = self.check_metrics()?;
        self.check_gates(&known)?;
        let steps = self.steps();
        require(
            steps.verify.is_some() != steps.unverified.is_some(),
            &self.steps,
            "give either verify, a command that checks a sample's result, or unverified, the reason why there is none",
        )?;
        for arm in self.baseline.iter().chain([&self.candidate]) {
            check_env(&arm.get_ref().env, arm)?;
        }
        for path in self.disk.values() {
            let is_inside = Path::new(path.get_ref())
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            require(is_inside, path, "this must be a path inside the sample's directory")?;
        }
        self.memory.iter().try_for_each(|at| {
            let memory = at.get_ref();
            require(
                memory.most_gap.0 > memory.interval.0,
                at,
                "most-gap must be longer than interval",
            )?;
            require(memory.cgroup || memory.limit.is_none(), at, "limit needs cgroup = true")
        })
    }

    pub(super) fn check_files(&self, home: &Path) -> Result<(), Flaw> {
        self.files().try_for_each(|file| match home.join(file.get_ref()).metadata() {
            Ok(_) => Ok(()),
            Err(cause) => require(
                false,
                file,
                format!(
                    "{:?}: {cause}. Build it first. A path is from the family's directory",
                    file.get_ref()
                ),
            ),
        })
    }

    /// The fewest pairs that its rule can judge.
    pub(crate) fn fewest_pairs(&self) -> u32 {
        let compares = self.gates().iter().any(|gate| {
            let gate = gate.get_ref();
            matches!(gate.bound, super::Bound::Regression(_)) && !meter::is_work(&gate.metric)
        });
        match self.sampling().rule {
            Rule::ThreePair => 3,
            Rule::Interval if compares => stats::fewest(self.sampling().confidence),
            Rule::Interval => 1,
        }
    }

    fn check_sampling(&self) -> Result<(), Flaw> {
        let (at, sampling) = (&self.sampling, self.sampling());
        let (pairs, most) = (sampling.pairs, sampling.most_pairs.unwrap_or(sampling.pairs));
        require(
            (90.0..=99.999).contains(&sampling.confidence),
            at,
            "confidence is a percentage from 90 to 99.999",
        )?;
        require(
            sampling.rule == Rule::Interval || (pairs, most) == (3, 3),
            at,
            "the three-pair rule needs pairs = 3, and no most-pairs",
        )?;
        let fewest = self.fewest_pairs();
        require(
            pairs >= fewest,
            at,
            format!(
                "pairs must be at least {fewest}, or no regression could be shown. Raise it, lower confidence, or choose rule = \"three-pair\""
            ),
        )?;
        require(most >= pairs, at, "most-pairs must be at least pairs")?;
        require(
            most.max(sampling.warmup).max(sampling.reruns) <= MOST_PAIRS,
            at,
            format!("pairs, warmup and reruns may be at most {MOST_PAIRS}"),
        )?;
        let seeds = sampling.seeds.len();
        require(
            seeds > 0 && (pairs as usize).is_multiple_of(seeds),
            at,
            "pairs must be a multiple of the number of seeds, so that each is used alike",
        )
    }

    fn check_scenarios(&self) -> Result<(), Flaw> {
        let mut ids = BTreeSet::new();
        for at in &self.scenarios {
            let scenario = at.get_ref();
            require(
                ids.insert(&scenario.id),
                at,
                format!("two scenarios have the id {:?}. Rename one", scenario.id.0),
            )?;
            let sizes: BTreeSet<u64> = scenario.sizes.iter().map(|size| size.0).collect();
            require(sizes.len() == scenario.sizes.len(), at, "a size is there twice. Remove one")?;
            if let Some(name) = &scenario.fixture {
                require(
                    self.fixtures.contains_key(name),
                    at,
                    format!("there is no [fixtures.{}]. Add it", name.0),
                )?;
            }
            let has_input = scenario.fixture.is_some() || self.steps().prepare.is_some();
            require(
                has_input || scenario.cache.unwrap_or(self.sampling().cache) == Cache::Warm,
                at,
                "only a sample's directory can be proved cold, and this one's is empty. Give it a fixture, or a prepare step",
            )?;
            let has_place = self.sides().iter().any(|&side| self.arm(side).on.is_some());
            require(
                scenario.on.is_none() || !has_place,
                at,
                "an arm has `on` too. Give it in one or the other",
            )?;
            check_env(&scenario.env, at)?;
        }
        let cases = self.cases().len();
        require(
            (1..=MOST_CASES).contains(&cases),
            &self.cases,
            format!("a family has 1 to {MOST_CASES} cases"),
        )?;
        require(
            cases == *self.cases.get_ref(),
            &self.cases,
            format!("the scenarios and their sizes make {cases} cases. Correct one or the other"),
        )
    }

    /// Returns all that a gate may name.
    fn check_metrics(&self) -> Result<BTreeSet<String>, Flaw> {
        let mut known: BTreeSet<String> = meter::metrics(self).collect();
        for at in self.harness.names() {
            let name = at.get_ref();
            let is_word = name
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
            require(
                is_word && Unit::of(name).is_some_and(|unit| !unit.is_rate()),
                at,
                format!(
                    "{name:?} must be in lower case, and end in _ns, _bytes or _count. Rates go in [harness.rates]"
                ),
            )?;
            require(
                !meter::is_reserved(name),
                at,
                format!("{name:?} starts as brownout's own metrics do. Rename it"),
            )?;
            require(
                known.insert(name.clone()),
                at,
                format!("{name:?} is declared twice. Remove one"),
            )?;
        }
        let is = |name: &str, unit: Unit| {
            known.contains(name) && Unit::of(name) == Some(unit) && !meter::is_work(name)
        };
        for (at, [amount, time]) in &self.harness.rates {
            let basis = match Unit::of(at.get_ref()) {
                Some(Unit::ByteRate) => is(amount, Unit::Bytes),
                Some(Unit::Rate) => is(amount, Unit::Count),
                _ => false,
            };
            require(
                basis && is(time, Unit::Time) && !meter::is_reserved(at.get_ref()),
                at,
                "write a rate as X_bytes_per_second = [\"Y_bytes\", \"Z_ns\"] or X_per_second = [\"Y_count\", \"Z_ns\"], of declared metrics",
            )?;
        }
        let timing = self.timing.get_ref();
        for name in timing.phases.iter().flat_map(|(whole, parts)| parts.iter().chain([whole])) {
            require(
                is(name, Unit::Time),
                &self.timing,
                format!("the phase {name:?} is no declared time. Add it to the harness's metrics"),
            )?;
            require(
                timing.allowance.is_some(),
                &self.timing,
                "phases need an allowance: how far their sum may be from the whole",
            )?;
        }
        known.extend(self.harness.rates.keys().map(|name| name.get_ref().clone()));
        Ok(known)
    }

    fn check_gates(&self, known: &BTreeSet<String>) -> Result<(), Flaw> {
        let mut seen = BTreeSet::new();
        for at in self.gates() {
            let gate = at.get_ref();
            let names: Vec<&str> = known.iter().map(String::as_str).collect();
            require(
                known.contains(&gate.metric),
                at,
                format!("nothing measures {:?}. The metrics are {}", gate.metric, names.join(", ")),
            )?;
            require(
                self.baseline.is_some() || !gate.bound.needs_baseline(),
                at,
                "this gate compares two arms. Add a [baseline]",
            )?;
            for id in &gate.scenarios {
                let exists = self.scenarios.iter().any(|scenario| scenario.get_ref().id == *id);
                require(exists, at, format!("there is no scenario {:?}", id.0))?;
            }
            for scenario in self
                .scenarios
                .iter()
                .map(Spanned::get_ref)
                .filter(|scenario| gate.applies_to(scenario))
            {
                let id = &scenario.id.0;
                require(
                    scenario.sizes.len() > 1 || !gate.bound.is_across_sizes(),
                    at,
                    format!(
                        "this gate compares sizes, and {id:?} has fewer than two. Add some, or list the gate's scenarios"
                    ),
                )?;
                require(
                    seen.insert((id, &gate.metric, &gate.key)),
                    at,
                    format!("{id:?} has this gate twice. Remove one"),
                )?;
            }
        }
        Ok(())
    }
}
