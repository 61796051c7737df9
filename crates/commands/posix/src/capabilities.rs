//! The file in which an author declares features as promised or absent.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::Error;
use crate::feature::Feature;
use crate::session::Features;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    promised: Vec<String>,
    /// Each with the reason.
    #[serde(default)]
    absent: BTreeMap<String, String>,
}

pub(crate) fn load(path: &Path) -> Result<Features, Error> {
    parse(&brownout_report::read_text(path)?, path)
}

fn parse(text: &str, path: &Path) -> Result<Features, Error> {
    features(brownout_report::parse_toml(text, path, true, |_| Ok(()))?)
        .map_err(|cause| Error::Capabilities { path: path.to_owned(), cause })
}

fn feature(given: &str) -> Result<Feature, String> {
    let given = given.trim().to_lowercase();
    // Being root is no property of a filesystem.
    let known = || Feature::ALL.into_iter().filter(|(feature, _)| *feature != Feature::Root);
    known().find(|(_, name)| *name == given).map(|(feature, _)| feature).ok_or_else(|| {
        let nearest = known().min_by_key(|(_, name)| strsim::levenshtein(name, &given)).map_or("", |(_, name)| name);
        format!("{given:?} is no feature. Did you mean {nearest:?}? `brownout posix --list --include 'feature/*'` shows them")
    })
}

fn features(stored: Stored) -> Result<Features, String> {
    let promised = stored.promised.iter().map(|name| feature(name)).collect::<Result<_, _>>()?;
    let mut features = Features { promised, ..Features::default() };
    for (name, reason) in stored.absent {
        let feature = feature(&name)?;
        if reason.trim().is_empty() {
            return Err(format!("{name:?} is absent with an empty reason. Say why it is"));
        }
        if features.promised.contains(&feature) {
            return Err(format!("{name:?} is both promised and absent. Keep one"));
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
    fn names_are_read_in_any_case_and_slips_are_named() {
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
    fn no_damaged_file_panics() {
        brownout_testkit::fuzz_file("capabilities.toml", |path| load(path).is_ok());
    }
}
