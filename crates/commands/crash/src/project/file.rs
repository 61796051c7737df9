//! Reads a project file. Every table in it is checked, whichever profile is run.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::settings::{Draft, KEYS};
use super::{Profile, ProjectOptions};
use crate::options::is_scenario_name;
use crate::{CrashOptions, Error};

const VERSION: &str = "1";
const MOST_BYTES: u64 = 1 << 20;

pub(super) type Key<'a> = Spanned<DeString<'a>>;
pub(super) type Value<'a> = Spanned<DeValue<'a>>;

/// What is wrong, and at which bytes of the file.
pub(super) struct Flaw(pub(super) Range<usize>, pub(super) String);

pub(super) struct Project {
    pub(super) scenarios: Vec<CrashOptions>,
}

/// The one of `valid` that is most like `given`.
pub(super) fn nearest<'a>(given: &str, valid: impl Iterator<Item = &'a str>) -> &'a str {
    let given: String = given.to_lowercase().replace('_', "-").chars().take(100).collect();
    let likeness = |key: &str| {
        strsim::normalized_damerau_levenshtein(&given, key) + strsim::jaro_winkler(&given, key)
    };
    valid.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

pub(super) fn table<'a, 'b>(value: &'a Value<'b>) -> Result<&'a DeTable<'b>, Flaw> {
    value.get_ref().as_table().ok_or_else(|| {
        Flaw(value.span(), format!("expected a table, found {}", value.get_ref().type_str()))
    })
}

/// The entries of `table` in the order of the file, once each key is seen to be one of the `valid`.
pub(super) fn entries<'a, 'b>(
    table: &'a DeTable<'b>,
    valid: Option<&[&str]>,
) -> Result<Vec<(&'a Key<'b>, &'a Value<'b>)>, Flaw> {
    let mut entries: Vec<(&Key<'_>, &Value<'_>)> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let unknown = valid.and_then(|valid| {
        Some((valid, entries.iter().find(|(key, _)| !valid.contains(&&**key.get_ref()))?.0))
    });
    let Some((valid, key)) = unknown else { return Ok(entries) };
    let nearest = nearest(key.get_ref(), valid.iter().copied());
    Err(Flaw(
        key.span(),
        format!("the key {:?} is unknown. The nearest valid key is {nearest:?}", key.get_ref()),
    ))
}

impl Project {
    pub(super) fn read(options: &ProjectOptions) -> Result<Self, Error> {
        let unusable = |cause: String| Error::Project { path: options.file.clone(), cause };
        let mut text = String::new();
        let read = File::open(&options.file)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text));
        read.map_err(|cause| {
            unusable(format!("{cause}. Write one in UTF-8, or name another with --config"))
        })?;
        if text.len() as u64 > MOST_BYTES {
            return Err(unusable(
                "it is larger than 1 MiB. Move long commands into scripts".to_owned(),
            ));
        }
        // TOML would keep a carriage return within a command of several lines.
        let text = text.replace("\r\n", "\n");
        let file =
            std::path::absolute(&options.file).map_err(|cause| unusable(cause.to_string()))?;
        Self::parse(&text, file.parent().unwrap_or(&file), options).map_err(|Flaw(span, cause)| {
            let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
            unusable(format!("line {line}: {cause}"))
        })
    }

    fn parse(text: &str, home: &Path, options: &ProjectOptions) -> Result<Self, Flaw> {
        let top = DeTable::parse(text)
            .map_err(|error| Flaw(error.span().unwrap_or_default(), error.message().to_owned()))?
            .into_inner();
        if let Some(version) = top.get("version").filter(|version| {
            version.get_ref().as_integer().is_none_or(|number| number.as_str() != VERSION)
        }) {
            return Err(Flaw(
                version.span(),
                format!(
                    "this brownout reads only `version = {VERSION}`. For a later one, use a newer brownout"
                ),
            ));
        }
        // The last four are for `brownout gate` and `brownout lint`.
        entries(&top, Some(&["version", "profile", "scenario", "gate", "lint", "root", "budget"]))?;
        if !top.contains_key("version") {
            return Err(Flaw(
                0..0,
                format!("there is no version. Start the file with `version = {VERSION}`"),
            ));
        }
        let (empty, profile_names) = (DeTable::new(), Profile::ALL.map(Profile::name));
        let section = |name: &str| top.get(name).map_or(Ok(&empty), table);
        let profiles = section("profile")?;
        entries(profiles, Some(&profile_names))?;
        let mut scenarios = Vec::new();
        for (name, scenario) in entries(section("scenario")?, None)? {
            if !is_scenario_name(name.get_ref()) {
                return Err(Flaw(
                    name.span(),
                    "a scenario's name is up to 100 letters, digits, `-` and `_`".to_owned(),
                ));
            }
            let own = table(scenario)?;
            for profile in Profile::ALL {
                let mut draft = Draft::new(name.get_ref(), home, profile, options);
                let for_profile = |tables: &DeTable<'_>, draft: &mut Draft| {
                    tables
                        .get(profile.name())
                        .map_or(Ok(()), |value| draft.apply(entries(table(value)?, Some(&KEYS))?))
                };
                for_profile(profiles, &mut draft)?;
                draft.apply(entries(own, Some(&[&KEYS[..], &profile_names].concat()))?)?;
                for_profile(own, &mut draft)?;
                let scenario = draft.finish(options).map_err(|cause| {
                    Flaw(name.span(), format!("the scenario {:?} {cause}", name.get_ref()))
                })?;
                scenarios.extend((profile == options.profile).then_some(scenario));
            }
        }
        if scenarios.is_empty() {
            return Err(Flaw(
                0..0,
                "there is no scenario. Add a table such as [scenario.save] with a `workload`"
                    .to_owned(),
            ));
        }
        Ok(Self { scenarios })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_project_panics() {
        brownout_testkit::fuzz_file("brownout.toml", |path| {
            let options = ProjectOptions {
                file: path.to_owned(),
                names: Vec::new(),
                profile: Profile::ALL[0],
                max_states: None,
                max_time: None,
                min_coverage: None,
                scratch: None,
                jobs: std::num::NonZeroUsize::MIN,
                seed: brownout_base::Seed(1),
            };
            Project::read(&options).is_ok()
        });
    }
}
