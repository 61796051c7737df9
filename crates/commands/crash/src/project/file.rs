//! Reads a project file. Every table is validated, whichever profile is being run.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::settings::{KEYS, ScenarioBuilder};
use super::{Profile, ProjectOptions};
use crate::options::is_scenario_name;
use crate::{CrashOptions, Error};

const VERSION: &str = "1";
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) type TomlKey<'a> = Spanned<DeString<'a>>;
pub(super) type TomlValue<'a> = Spanned<DeValue<'a>>;

/// An error in the project file: its byte range, and a description.
pub(super) struct ProjectError(pub(super) Range<usize>, pub(super) String);

/// The scenarios of a project file, each resolved to the options of one `crash` run.
pub(super) struct ProjectFile {
    pub(super) scenarios: Vec<CrashOptions>,
}

/// Returns the name in `valid` that is most similar to the misspelt name `given`.
pub(super) fn nearest<'a>(given: &str, valid: impl Iterator<Item = &'a str>) -> &'a str {
    let given: String = given.to_lowercase().replace('_', "-").chars().take(100).collect();
    let similarity = |key: &str| {
        strsim::normalized_damerau_levenshtein(&given, key) + strsim::jaro_winkler(&given, key)
    };
    valid.max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default()
}

pub(super) fn table<'a, 'b>(value: &'a TomlValue<'b>) -> Result<&'a DeTable<'b>, ProjectError> {
    value.get_ref().as_table().ok_or_else(|| {
        ProjectError(
            value.span(),
            format!("expected a table, found {}", value.get_ref().type_str()),
        )
    })
}

/// Returns the entries of `table` in file order. Fails if `valid` is given and lacks one of the
/// keys.
pub(super) fn entries<'a, 'b>(
    table: &'a DeTable<'b>,
    valid: Option<&[&str]>,
) -> Result<Vec<(&'a TomlKey<'b>, &'a TomlValue<'b>)>, ProjectError> {
    let mut entries: Vec<(&TomlKey<'_>, &TomlValue<'_>)> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let unknown = valid.and_then(|valid| {
        Some((valid, entries.iter().find(|(key, _)| !valid.contains(&&**key.get_ref()))?.0))
    });
    let Some((valid, key)) = unknown else { return Ok(entries) };
    let nearest = nearest(key.get_ref(), valid.iter().copied());
    Err(ProjectError(
        key.span(),
        format!("unknown key {:?}. Did you mean {nearest:?}?", key.get_ref()),
    ))
}

impl ProjectFile {
    pub(super) fn read(options: &ProjectOptions) -> Result<Self, Error> {
        let unusable = |cause: String| Error::Project { path: options.file.clone(), cause };
        let mut text = String::new();
        let read = File::open(&options.file)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
        read.map_err(|cause| {
            unusable(format!(
                "{cause}. Create the file as UTF-8 text, or pass another file with --config"
            ))
        })?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(unusable(
                "it is larger than 1 MiB. Move long commands into scripts".to_owned(),
            ));
        }
        // The TOML parser would keep carriage returns inside a multi-line command.
        let text = text.replace("\r\n", "\n");
        let file =
            std::path::absolute(&options.file).map_err(|cause| unusable(cause.to_string()))?;
        Self::parse(&text, file.parent().unwrap_or(&file), options).map_err(
            |ProjectError(span, cause)| {
                let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
                unusable(format!("line {line}: {cause}"))
            },
        )
    }

    fn parse(text: &str, base_dir: &Path, options: &ProjectOptions) -> Result<Self, ProjectError> {
        let top = DeTable::parse(text)
            .map_err(|error| {
                ProjectError(error.span().unwrap_or_default(), error.message().to_owned())
            })?
            .into_inner();
        if let Some(version) = top.get("version").filter(|version| {
            version.get_ref().as_integer().is_none_or(|number| number.as_str() != VERSION)
        }) {
            return Err(ProjectError(
                version.span(),
                format!(
                    "this brownout reads only `version = {VERSION}`. For a later version, use a newer brownout"
                ),
            ));
        }
        // The last four are for `brownout gate` and `brownout lint`.
        entries(&top, Some(&["version", "profile", "scenario", "gate", "lint", "root", "budget"]))?;
        if !top.contains_key("version") {
            return Err(ProjectError(
                0..0,
                format!("the `version` key is missing. Start the file with `version = {VERSION}`"),
            ));
        }
        let (empty, profile_names) = (DeTable::new(), Profile::ALL.map(Profile::name));
        let section = |name: &str| top.get(name).map_or(Ok(&empty), table);
        let profiles = section("profile")?;
        entries(profiles, Some(&profile_names))?;
        let mut scenarios = Vec::new();
        for (name, scenario) in entries(section("scenario")?, None)? {
            if !is_scenario_name(name.get_ref()) {
                return Err(ProjectError(
                    name.span(),
                    "a scenario's name must have 1 to 100 letters, digits, `-` or `_`".to_owned(),
                ));
            }
            let own = table(scenario)?;
            for profile in Profile::ALL {
                let mut builder = ScenarioBuilder::new(name.get_ref(), base_dir, profile, options);
                let for_profile = |tables: &DeTable<'_>, builder: &mut ScenarioBuilder| {
                    tables
                        .get(profile.name())
                        .map_or(Ok(()), |value| builder.apply(entries(table(value)?, Some(&KEYS))?))
                };
                for_profile(profiles, &mut builder)?;
                builder.apply(entries(own, Some(&[&KEYS[..], &profile_names].concat()))?)?;
                for_profile(own, &mut builder)?;
                let scenario = builder.finish(options).map_err(|cause| {
                    ProjectError(name.span(), format!("the scenario {:?} {cause}", name.get_ref()))
                })?;
                scenarios.extend((profile == options.profile).then_some(scenario));
            }
        }
        if scenarios.is_empty() {
            return Err(ProjectError(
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
    fn a_damaged_project_file_never_panics() {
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
            ProjectFile::read(&options).is_ok()
        });
    }
}
