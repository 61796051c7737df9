//! Saves, loads and compares fingerprints. Fingerprint files from devsoak can be loaded too.

use std::collections::BTreeMap;
use std::path::Path;

use brownout_base::{Check, Status, WarningKind, pluralize};
use brownout_report::Run;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::supervisor::files::require_file_type;
use crate::target::TargetIdentity;

const FORMAT_PREFIX: &str = "brownout.fingerprint/";
const FORMAT: &str = "brownout.fingerprint/1";
/// The pin for the sector size. It is compared like any pin, but has its own line in the file.
pub(crate) const SECTOR_SIZE_PIN: &str = "sector-size";

/// A target's answers to the requests on which correct devices differ, for comparison between runs.
///
/// Each named answer is a *pin*, such as the error for a read past the end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceFingerprint {
    pub(crate) identity: TargetIdentity,
    pub(crate) dialects: Vec<String>,
    pub(crate) pins: BTreeMap<String, String>,
    /// A hash of the run's settings. Files from release 0.1 and from devsoak have none.
    pub(crate) settings_hash: Option<String>,
}

impl DeviceFingerprint {
    pub(crate) fn to_text(&self) -> String {
        let TargetIdentity { name, version, revision, id } = &self.identity;
        let sector_bytes = self.pins.get(SECTOR_SIZE_PIN).map_or("", String::as_str);
        let mut lines = vec![
            format!("# {FORMAT}"),
            format!("driver {name} version {version}.{revision}"),
            format!("idstring: {id}"),
            format!("geometry: sector size {sector_bytes}"),
            format!("dialects: {}", self.dialects.join(" ")),
        ];
        if let Some(hash) = &self.settings_hash {
            lines.push(format!("settings: {hash}"));
        }
        let pins = self.pins.iter().filter(|(name, _)| *name != SECTOR_SIZE_PIN);
        lines.extend(pins.map(|(name, answer)| format!("pin {name} = {answer}")));
        lines.iter().map(|line| line.trim_end().to_owned() + "\n").collect()
    }

    /// Lists the pins by answer. A pin's dialect is shown only where the dialects disagree.
    pub(crate) fn summary(&self) -> String {
        let stem = |name: &str| name.split('.').next().unwrap_or(name).to_owned();
        let mut by_answer: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (name, answer) in &self.pins {
            let mut siblings = self.pins.iter().filter(|(other, _)| stem(other) == stem(name));
            let is_shared = siblings.all(|(_, theirs)| theirs == answer);
            let names = by_answer.entry(answer).or_default();
            names.push(if is_shared { stem(name) } else { name.clone() });
            names.dedup();
        }
        let lines =
            by_answer.iter().map(|(answer, names)| format!("{answer}: {}", names.join(", ")));
        lines.collect::<Vec<String>>().join("\n")
    }

    /// Refuses `path` if it holds anything other than a fingerprint, which a run would overwrite.
    pub(crate) fn check_path(path: &Path) -> Result<(), Error> {
        require_file_type(path, "#", "fingerprint")?;
        // devsoak's fingerprints start with a comment of their own, as scripts do.
        if require_file_type(path, &format!("# {FORMAT_PREFIX}"), "fingerprint").is_err() {
            Self::load(path)?;
        }
        Ok(())
    }

    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let mut saved = Self::default();
        for (index, line) in brownout_report::read_text(path)?.lines().enumerate() {
            let syntax_error = |cause: &str| Error::syntax(path, index, cause);
            let words: Vec<&str> = line.split_whitespace().collect();
            let Some((keyword, rest)) = words.split_first() else { continue };
            match (keyword.to_ascii_lowercase().as_str(), rest) {
                ("#", [format]) if format.starts_with(FORMAT_PREFIX) && *format != FORMAT => {
                    let cause = "this fingerprint's format is too new. Upgrade brownout";
                    return Err(syntax_error(cause));
                }
                ("driver", [name, _, release, ..]) => {
                    saved.identity = TargetIdentity::new(name, release, "")
                }
                ("idstring:", _) => saved.identity.id = rest.join(" "),
                ("settings:", [hash]) => saved.settings_hash = Some(hash.to_ascii_lowercase()),
                ("geometry:", [_, _, bytes, ..]) => {
                    saved.pins.insert(SECTOR_SIZE_PIN.to_owned(), (*bytes).to_owned());
                }
                ("dialects:", _) => {
                    saved.dialects = rest.iter().map(|name| name.to_ascii_lowercase()).collect()
                }
                ("pin", _) => {
                    let pin = rest.join(" ");
                    let Some((name, answer)) = pin.split_once('=') else {
                        return Err(syntax_error("write a pin as `pin NAME = ANSWER`"));
                    };
                    let (name, answer) = (name.trim().to_ascii_lowercase(), answer.trim());
                    if saved.pins.insert(name, answer.to_owned()).is_some_and(|old| old != answer) {
                        return Err(syntax_error(
                            "this pin has a different answer on an earlier line. Remove one of the two",
                        ));
                    }
                }
                _ => {}
            }
        }
        if saved.pins.keys().all(|name| name == SECTOR_SIZE_PIN) {
            return Err(Error::WrongFileType { path: path.to_owned(), kind: "fingerprint" });
        }
        Ok(saved)
    }

    /// The names of this fingerprint's pins and dialects that `other` lacks.
    fn names_not_in<'a>(&'a self, other: &Self) -> Vec<&'a str> {
        let pins = self.pins.keys().filter(|name| !other.pins.contains_key(*name));
        let dialects = self.dialects.iter().filter(|name| !other.dialects.contains(name));
        pins.chain(dialects).map(String::as_str).collect()
    }

    /// Reports each way in which the `current` fingerprint differs from this saved one.
    pub(crate) fn compare(&self, current: &Self, run: &Run) {
        let TargetIdentity { name: driver, version, revision, .. } = &self.identity;
        let title = format!("the fingerprint of {driver} {version}.{revision}");
        let fail = |name: &str, message: String| {
            run.check(Check::new(format!("fingerprint/{name}"), Status::Fail, message));
        };
        let mut matched = 0;
        for (name, before) in &self.pins {
            match current.pins.get(name) {
                Some(answer) if answer.eq_ignore_ascii_case(before) => matched += 1,
                Some(answer) => {
                    fail(name, format!("{name} is now {answer}, but was {before} in {title}"))
                }
                None => {}
            }
        }
        let (mut untried, mut new) = (self.names_not_in(current), current.names_not_in(self));
        // With the same settings, only a change in the target adds or removes a pin or a dialect.
        if self.settings_hash.is_some() && self.settings_hash == current.settings_hash {
            for name in untried.drain(..) {
                fail(name, format!("{name} is in {title}, but the target no longer has it"));
            }
            for name in new.drain(..) {
                fail(name, format!("the target now has {name}, which is not in {title}"));
            }
        }
        let mut summary = format!("{} matched {title}", pluralize(matched, "answer"));
        for (names, what) in [(&untried, "not tried"), (&new, "new")] {
            if !names.is_empty() {
                summary += &format!(", and {} {what}", names.len());
            }
        }
        let check = Check::new("fingerprint/coverage", Status::Pass, summary)
            .note("not tried", untried.join(" "))
            .note("new", new.join(" "));
        run.check(match (untried.is_empty(), new.is_empty()) {
            (true, true) => check,
            (false, _) => Check { status: Status::not_run(true), ..check }
                .note("next", "use the same kind of target and the same options as the run that saved the fingerprint"),
            (true, false) => check
                .into_warning(WarningKind::StaleEntry)
                .note("next", "save a new fingerprint with these options"),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_fingerprint_panics() {
        brownout_testkit::fuzz_file("soak/fingerprint.txt", |path| {
            DeviceFingerprint::load(path).is_ok()
        });
    }
}
