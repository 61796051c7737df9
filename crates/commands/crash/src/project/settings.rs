//! The keys of a scenario or a profile, and the options that they set.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;

use brownout_model::{FaultKind, Model};
use brownout_report::{one_of, parse_duration};
use toml::de::DeValue;

use super::file::{Flaw, Key, Value, entries, table};
use super::{Profile, ProjectOptions};
use crate::{
    ANY_REFUSAL, CheckOptions, CrashOptions, Exploring, FaultChoice, MOST_DEPTH, Role, Roles,
    Subject,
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

/// The states that a scenario gets in the quick profile and in the thorough one, unless the file sets
/// a limit. They stretch to reach the coverage floor.
const STATES: [u64; 2] = [500, 20_000];

/// A scenario to which tables are being applied. Each overrides those before it.
pub(super) struct Draft {
    options: CrashOptions,
    profile: Profile,
    serve: Option<OsString>,
    ready: Option<OsString>,
}

fn expected(what: &str, value: &Value<'_>) -> Flaw {
    Flaw(value.span(), format!("expected {what}, found {}", value.get_ref().type_str()))
}

fn text<'a>(value: &'a Value<'_>) -> Result<&'a str, Flaw> {
    value.get_ref().as_str().ok_or_else(|| expected("a string", value))
}

/// An array, or one thing that stands for an array of it.
fn list<'a, 'b>(value: &'a Value<'b>) -> &'a [Value<'b>] {
    value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array)
}

fn texts(value: &Value<'_>) -> Result<Vec<String>, Flaw> {
    list(value).iter().map(|item| text(item).map(str::to_owned)).collect()
}

fn number(value: &Value<'_>, range: RangeInclusive<u64>) -> Result<u64, Flaw> {
    let integer = value.get_ref().as_integer().ok_or_else(|| expected("a whole number", value))?;
    let number = u64::from_str_radix(integer.as_str(), integer.radix())
        .ok()
        .filter(|number| range.contains(number));
    number.ok_or_else(|| {
        Flaw(value.span(), format!("it must be from {} to {}", range.start(), range.end()))
    })
}

impl Draft {
    pub(super) fn new(name: &str, home: &Path, profile: Profile, given: &ProjectOptions) -> Self {
        // A program need not survive a corrupt read or a lie, so a file must ask for those.
        let honest = FaultKind::ALL.into_iter().filter(|kind| {
            profile == Profile::Thorough && !kind.lies() && *kind != FaultKind::CorruptRead
        });
        let options = CrashOptions {
            on: None,
            name: Some(name.to_owned()),
            home: Some(home.to_owned()),
            env: vec![("BROWNOUT_PROJECT".into(), home.into())],
            subject: Subject::Workload(Vec::new()),
            from: None,
            setup: None,
            workload_timeout: None,
            checking: CheckOptions { scratch: given.scratch.clone(), ..CheckOptions::default() },
            roles: Roles::default(),
            model: None,
            stale_garbage: false,
            exploring: Exploring { inject: honest.collect(), ..Exploring::default() },
            jobs: given.jobs,
            seed: given.seed,
        };
        Self { options, profile, serve: None, ready: None }
    }

    pub(super) fn apply(&mut self, entries: Vec<(&Key<'_>, &Value<'_>)>) -> Result<(), Flaw> {
        let named = |key: &str, Flaw(span, cause): Flaw| Flaw(span, format!("{key}: {cause}"));
        entries.into_iter().try_for_each(|(key, value)| {
            self.set(key.get_ref(), value).map_err(|flaw| named(key.get_ref(), flaw))
        })
    }

    fn set(&mut self, key: &str, value: &Value<'_>) -> Result<(), Flaw> {
        let here = |cause: String| Flaw(value.span(), cause);
        let command = || text(value).map(|script| Some(OsString::from(script)));
        let flag = || value.get_ref().as_bool().ok_or_else(|| expected("true or false", value));
        let time = || {
            let given = value.get_ref().as_integer().map_or_else(
                || text(value).map(str::to_owned),
                |_| number(value, 1..=u32::MAX.into()).map(|seconds| seconds.to_string()),
            );
            parse_duration(&given?).map(Some).map_err(here)
        };
        let options = &mut self.options;
        match (key, value.get_ref()) {
            ("workload", DeValue::String(script)) => {
                options.subject = Subject::Script(script.to_string().into())
            }
            ("workload", _) => {
                options.subject =
                    Subject::Workload(texts(value)?.into_iter().map(Into::into).collect())
            }
            ("from", _) => {
                options.from = Some(options.home.clone().unwrap_or_default().join(text(value)?))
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
                        return Err(Flaw(
                            name.span(),
                            "no variable can have that name or value".to_owned(),
                        ));
                    }
                    options.env.push((variable.to_string().into(), given.into()));
                }
            }
            ("allow-refusals", DeValue::Array(_)) => options.checking.refusals = texts(value)?,
            ("allow-refusals", _) => {
                options.checking.refusals =
                    flag()?.then(|| ANY_REFUSAL.to_owned()).into_iter().collect()
            }
            ("roles", _) => {
                options.roles.roles.clear();
                for (name, globs) in entries(table(value)?, Some(&Role::ALL.map(Role::name)))? {
                    let role = one_of(&Role::ALL, Role::name, name.get_ref()).map_err(here)?;
                    options.roles.roles.extend(texts(globs)?.into_iter().map(|glob| (role, glob)));
                }
            }
            ("generations", _) => {
                let group = |item: &Value<'_>| {
                    item.get_ref().as_array().map_or_else(
                        || {
                            Err(expected(
                                "an array of globs for each, as in [[\"a\", \"b\"]]",
                                item,
                            ))
                        },
                        |_| texts(item),
                    )
                };
                options.roles.generations =
                    list(value).iter().map(group).collect::<Result<_, Flaw>>()?;
            }
            ("model", _) => {
                options.model = Some(one_of(&Model::ALL, Model::name, text(value)?).map_err(here)?)
            }
            ("stale-garbage", _) => options.stale_garbage = flag()?,
            ("inject", _) => {
                let kinds = texts(value)?
                    .iter()
                    .flat_map(|kinds| kinds.split(','))
                    .map(FaultChoice::parse)
                    .collect::<Result<Vec<_>, String>>();
                FaultChoice::apply(&kinds.map_err(here)?, &mut options.exploring);
            }
            ("depth", _) => {
                options.exploring.depth = Some(number(value, 1..=MOST_DEPTH.into())? as u32)
            }
            ("max-states", _) => {
                options.exploring.max_states = Some(number(value, 2..=u32::MAX.into())?)
            }
            ("max-time", _) => options.exploring.max_time = time()?,
            ("min-coverage", _) => {
                options.exploring.min_coverage = Some(number(value, 0..=100)? as u8)
            }
            ("phase-start", _) => options.exploring.phase_start = Some(text(value)?.to_owned()),
            ("phase-end", _) => options.exploring.phase_end = Some(text(value)?.to_owned()),
            ("only-paths", _) => options.exploring.paths = texts(value)?,
            ("timeout", _) => options.checking.timeout = time()?,
            ("workload-timeout", _) => options.workload_timeout = time()?,
            // A scenario's tables for the profiles are applied after it.
            _ => {}
        }
        Ok(())
    }

    /// The scenario, with what the command line has `given` and the profile's defaults. An error ends a sentence about it.
    pub(super) fn finish(self, given: &ProjectOptions) -> Result<CrashOptions, &'static str> {
        let Self { mut options, profile, serve, ready } = self;
        if matches!(&options.subject, Subject::Workload(argv) if argv.is_empty()) {
            return Err("has no `workload`");
        } else if serve.is_some() != ready.is_some() {
            return Err("must have both `serve` and `ready`, or neither");
        }
        options.checking.server = serve.zip(ready);
        let (exploring, thorough) = (&mut options.exploring, profile == Profile::Thorough);
        if given.max_states.is_some() || given.max_time.is_some() {
            (exploring.max_states, exploring.max_time) = (given.max_states, given.max_time);
        }
        exploring.default_states = Some(STATES[usize::from(thorough)]);
        exploring.min_coverage = given.min_coverage.or(exploring.min_coverage);
        if thorough && (options.checking.recover.is_some() || options.checking.server.is_some()) {
            exploring.depth.get_or_insert(2);
        }
        Ok(options)
    }
}
