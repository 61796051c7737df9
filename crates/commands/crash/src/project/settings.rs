//! Converts the keys of a scenario or profile table into `crash` options.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;

use brownout_model::{FaultKind, PersistenceModel};
use brownout_report::{parse_choice, parse_nonzero_time};
use toml::de::DeValue;

use super::file::{ProjectError, TomlKey, TomlValue, entries, table};
use super::{Profile, ProjectOptions};
use crate::{
    ANY_REFUSAL, CheckOptions, CrashOptions, ExploreOptions, InjectItem, MAX_DEPTH, Role,
    RoleOptions, TraceSource,
};

pub(super) const KEYS: [&str; 23] = [
    "workload",
    "from",
    "setup",
    "recover",
    "serve",
    "ready",
    "check",
    "env",
    "allow-refusals",
    "roles",
    "generations",
    "model",
    "stale-garbage",
    "inject",
    "depth",
    "max-states",
    "max-time",
    "min-coverage",
    "phase-start",
    "phase-end",
    "only-paths",
    "timeout",
    "workload-timeout",
];

/// The default state budget of the quick and of the thorough profile. A default budget grows as
/// needed to reach the coverage floor.
const DEFAULT_STATES: [u64; 2] = [500, 20_000];

/// Builds one scenario's options by applying TOML tables in turn. Later tables override earlier
/// ones.
pub(super) struct ScenarioBuilder {
    options: CrashOptions,
    profile: Profile,
    serve: Option<OsString>,
    ready: Option<OsString>,
}

fn expected(what: &str, value: &TomlValue<'_>) -> ProjectError {
    ProjectError(value.span(), format!("expected {what}, found {}", value.get_ref().type_str()))
}

fn text<'a>(value: &'a TomlValue<'_>) -> Result<&'a str, ProjectError> {
    value.get_ref().as_str().ok_or_else(|| expected("a string", value))
}

/// Returns the items of an array, treating any other value as an array of one item.
fn list<'a, 'b>(value: &'a TomlValue<'b>) -> &'a [TomlValue<'b>] {
    value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array)
}

fn texts(value: &TomlValue<'_>) -> Result<Vec<String>, ProjectError> {
    list(value).iter().map(|item| text(item).map(str::to_owned)).collect()
}

fn number(value: &TomlValue<'_>, range: RangeInclusive<u64>) -> Result<u64, ProjectError> {
    let integer = value.get_ref().as_integer().ok_or_else(|| expected("a whole number", value))?;
    let number = u64::from_str_radix(integer.as_str(), integer.radix())
        .ok()
        .filter(|number| range.contains(number));
    number.ok_or_else(|| {
        ProjectError(
            value.span(),
            format!("the value must be from {} to {}", range.start(), range.end()),
        )
    })
}

impl ScenarioBuilder {
    pub(super) fn new(
        name: &str,
        base_dir: &Path,
        profile: Profile,
        given: &ProjectOptions,
    ) -> Self {
        // A correct program need not survive corrupt reads or lying syncs, so those are opt-in.
        let default_faults = FaultKind::ALL.into_iter().filter(|kind| {
            profile == Profile::Thorough && !kind.is_lying_sync() && *kind != FaultKind::CorruptRead
        });
        let options = CrashOptions {
            on: None,
            name: Some(name.to_owned()),
            base_dir: Some(base_dir.to_owned()),
            env: vec![("BROWNOUT_PROJECT".into(), base_dir.into())],
            source: TraceSource::Workload(Vec::new()),
            from: None,
            setup: None,
            workload_timeout: None,
            checking: CheckOptions { scratch: given.scratch.clone(), ..CheckOptions::default() },
            roles: RoleOptions::default(),
            model: None,
            stale_garbage: false,
            explore: ExploreOptions {
                inject: default_faults.collect(),
                ..ExploreOptions::default()
            },
            jobs: given.jobs,
            seed: given.seed,
        };
        Self { options, profile, serve: None, ready: None }
    }

    pub(super) fn apply(
        &mut self,
        entries: Vec<(&TomlKey<'_>, &TomlValue<'_>)>,
    ) -> Result<(), ProjectError> {
        let named = |key: &str, ProjectError(span, cause): ProjectError| {
            ProjectError(span, format!("{key}: {cause}"))
        };
        entries.into_iter().try_for_each(|(key, value)| {
            self.set(key.get_ref(), value).map_err(|error| named(key.get_ref(), error))
        })
    }

    fn set(&mut self, key: &str, value: &TomlValue<'_>) -> Result<(), ProjectError> {
        let error_here = |cause: String| ProjectError(value.span(), cause);
        let command = || text(value).map(|script| Some(OsString::from(script)));
        let flag = || value.get_ref().as_bool().ok_or_else(|| expected("true or false", value));
        let time = || {
            let given = value.get_ref().as_integer().map_or_else(
                || text(value).map(str::to_owned),
                |_| number(value, 1..=u32::MAX.into()).map(|seconds| seconds.to_string()),
            );
            parse_nonzero_time(&given?).map(Some).map_err(error_here)
        };
        let options = &mut self.options;
        match (key, value.get_ref()) {
            ("workload", DeValue::String(script)) => {
                options.source = TraceSource::Script(script.to_string().into())
            }
            ("workload", _) => {
                options.source =
                    TraceSource::Workload(texts(value)?.into_iter().map(Into::into).collect())
            }
            ("from", _) => {
                options.from = Some(options.base_dir.clone().unwrap_or_default().join(text(value)?))
            }
            ("setup", _) => options.setup = command()?,
            ("recover", _) => options.checking.recover = command()?,
            ("serve", _) => self.serve = command()?,
            ("ready", _) => self.ready = command()?,
            ("check", _) => options.checking.check = command()?,
            ("env", _) => {
                for (name, value) in entries(table(value)?, None)? {
                    let (variable, given) = (name.get_ref(), text(value)?);
                    if variable.is_empty() || variable.contains(['=', '\0']) || given.contains('\0')
                    {
                        return Err(ProjectError(
                            name.span(),
                            "invalid environment variable: the name must be non-empty without `=`, and NUL is not allowed".to_owned(),
                        ));
                    }
                    options.env.push((variable.to_string().into(), given.into()));
                }
            }
            ("allow-refusals", DeValue::Array(_)) => {
                options.checking.allowed_refusals = texts(value)?
            }
            ("allow-refusals", _) => {
                options.checking.allowed_refusals =
                    flag()?.then(|| ANY_REFUSAL.to_owned()).into_iter().collect()
            }
            ("roles", _) => {
                options.roles.roles.clear();
                for (name, globs) in entries(table(value)?, Some(&Role::ALL.map(Role::name)))? {
                    let role =
                        parse_choice(&Role::ALL, Role::name, name.get_ref()).map_err(error_here)?;
                    options.roles.roles.extend(texts(globs)?.into_iter().map(|glob| (role, glob)));
                }
            }
            ("generations", _) => {
                let group = |item: &TomlValue<'_>| {
                    item.get_ref().as_array().map_or_else(
                        || {
                            Err(expected(
                                "an array of globs for each generation, such as [[\"a\", \"b\"]]",
                                item,
                            ))
                        },
                        |_| texts(item),
                    )
                };
                options.roles.generations =
                    list(value).iter().map(group).collect::<Result<_, ProjectError>>()?;
            }
            ("model", _) => {
                options.model = Some(
                    parse_choice(&PersistenceModel::ALL, PersistenceModel::name, text(value)?)
                        .map_err(error_here)?,
                )
            }
            ("stale-garbage", _) => options.stale_garbage = flag()?,
            ("inject", _) => {
                let kinds = texts(value)?
                    .iter()
                    .flat_map(|kinds| kinds.split(','))
                    .map(InjectItem::parse)
                    .collect::<Result<Vec<_>, String>>();
                InjectItem::apply(&kinds.map_err(error_here)?, &mut options.explore);
            }
            ("depth", _) => {
                options.explore.depth = Some(number(value, 1..=MAX_DEPTH.into())? as u32)
            }
            ("max-states", _) => {
                options.explore.max_states = Some(number(value, 2..=u32::MAX.into())?)
            }
            ("max-time", _) => options.explore.max_time = time()?,
            ("min-coverage", _) => {
                options.explore.min_coverage = Some(number(value, 0..=100)? as u8)
            }
            ("phase-start", _) => options.explore.phase_start = Some(text(value)?.to_owned()),
            ("phase-end", _) => options.explore.phase_end = Some(text(value)?.to_owned()),
            ("only-paths", _) => options.explore.paths = texts(value)?,
            ("timeout", _) => options.checking.timeout = time()?,
            ("workload-timeout", _) => options.workload_timeout = time()?,
            // The remaining keys are the scenario's per-profile tables, which are applied later.
            _ => {}
        }
        Ok(())
    }

    /// Applies the command-line overrides in `given` and the profile's defaults. An error is a
    /// phrase that completes "the scenario NAME ...".
    pub(super) fn finish(self, given: &ProjectOptions) -> Result<CrashOptions, &'static str> {
        let Self { mut options, profile, serve, ready } = self;
        if matches!(&options.source, TraceSource::Workload(argv) if argv.is_empty()) {
            return Err("has no `workload`");
        } else if serve.is_some() != ready.is_some() {
            return Err("must have both `serve` and `ready`, or neither");
        }
        options.checking.server = serve.zip(ready);
        let (explore, thorough) = (&mut options.explore, profile == Profile::Thorough);
        if given.max_states.is_some() || given.max_time.is_some() {
            (explore.max_states, explore.max_time) = (given.max_states, given.max_time);
        }
        explore.default_states = Some(DEFAULT_STATES[usize::from(thorough)]);
        explore.min_coverage = given.min_coverage.or(explore.min_coverage);
        if thorough && (options.checking.recover.is_some() || options.checking.server.is_some()) {
            explore.depth.get_or_insert(2);
        }
        Ok(options)
    }
}
