//! Reads the `--capabilities` file, which declares filesystem features as promised or absent.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::Error;
use crate::feature::Feature;
use crate::session::KnownFeatures;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredCapabilities {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    promised: Vec<String>,
    /// The reason that each feature is absent, by feature name.
    #[serde(default)]
    absent: BTreeMap<String, String>,
}

pub(crate) fn load(path: &Path) -> Result<KnownFeatures, Error> {
    parse(&brownout_report::read_text(path)?, path)
}

fn parse(text: &str, path: &Path) -> Result<KnownFeatures, Error> {
    validate(brownout_report::parse_toml(text, path, true, |_| Ok(()))?)
        .map_err(|cause| Error::Capabilities { path: path.to_owned(), cause })
}

fn parse_feature(given: &str) -> Result<Feature, String> {
    let given = given.trim().to_lowercase();
    // `root` describes the user and not the filesystem, so it cannot be declared.
    let known = || Feature::ALL.into_iter().filter(|(feature, _)| *feature != Feature::Root);
    known().find(|(_, name)| *name == given).map(|(feature, _)| feature).ok_or_else(|| {
        let nearest = brownout_report::nearest_name(&given, known().map(|(_, name)| name));
        format!(
            "unknown feature {given:?}. Did you mean {nearest:?}? To list the features, run \
            `brownout posix --list --include 'feature/*'`"
        )
    })
}

fn validate(stored: StoredCapabilities) -> Result<KnownFeatures, String> {
    let promised =
        stored.promised.iter().map(|name| parse_feature(name)).collect::<Result<_, _>>()?;
    let mut features = KnownFeatures { promised, ..KnownFeatures::default() };
    for (name, reason) in stored.absent {
        let feature = parse_feature(&name)?;
        if reason.trim().is_empty() {
            return Err(format!(
                "feature {name:?} is declared absent with an empty reason. Say why the \
                filesystem lacks it"
            ));
        }
        if features.promised.contains(&feature) {
            return Err(format!(
                "feature {name:?} is declared both promised and absent. Remove one of the \
                declarations"
            ));
        }
        features.declared_absent.insert(feature);
        features.absent.insert(feature, format!("declared absent: {reason}"));
    }
    Ok(features)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn feature_names_ignore_case_and_mistakes_are_explained() {
        let parse = |text: &str| parse(text, "f".as_ref()).map_err(|error| error.to_string());
        let features =
            parse("version = 1\r\npromised = [\"Mmap\"]\r\n[absent]\r\nHard-Links = \"none\"\r\n")
                .unwrap();
        assert!(
            features.promised.contains(&Feature::Mmap)
                && features.absent[&Feature::HardLinks].ends_with("none")
        );
        let error = |text: &str| parse(&format!("version = 1\n{text}")).unwrap_err();
        assert!(error("promised = [\"hardlinks\"]").contains("\"hard-links\""));
        assert!(error("absent.mmap = \"\"").contains("empty reason"));
        assert!(error("promised = [\"mmap\"]\nabsent.mmap = \"x\"").contains("both"));
        assert!(parse("version = 2").unwrap_err().contains("newer"));
    }

    #[test]
    fn a_corrupt_file_does_not_cause_a_panic() {
        brownout_testkit::fuzz_file("capabilities.toml", |path| load(path).is_ok());
    }
}
