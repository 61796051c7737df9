//! A target's pinned answers, as a file that a later run can be held to. devsoak's files read too.

use std::collections::BTreeMap;
use std::path::Path;

use brownout_base::{Check, Status, WarningKind, counted};
use brownout_report::Run;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::target::Identity;

const FAMILY: &str = "brownout.fingerprint/";
const FORMAT: &str = "brownout.fingerprint/1";
/// It has a line of its own, and is compared as a pin is.
pub(crate) const SECTOR_PIN: &str = "sector-size";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub(crate) identity: Identity,
    pub(crate) dialects: Vec<String>,
    pub(crate) pins: BTreeMap<String, String>,
    /// A hash of the settings of its run. Files from release 0.1 and from devsoak have none.
    pub(crate) settings: Option<String>,
}

impl Fingerprint {
    pub(crate) fn text(&self) -> String {
        let Identity { name, version, revision, id } = &self.identity;
        let sector_bytes = self.pins.get(SECTOR_PIN).map_or("", String::as_str);
        let head = [
            format!("# {FORMAT}"),
            format!("driver {name} version {version}.{revision}"),
            format!("idstring: {id}"),
            format!("geometry: sector size {sector_bytes}"),
            format!("dialects: {}", self.dialects.join(" ")),
        ];
        let pins = self.pins.iter().filter(|(name, _)| *name != SECTOR_PIN);
        let pins = pins.map(|(name, answer)| format!("pin {name} = {answer}"));
        let settings = self.settings.iter().map(|hash| format!("settings: {hash}"));
        head.into_iter()
            .chain(settings)
            .chain(pins)
            .map(|line| line.trim_end().to_owned() + "\n")
            .collect()
    }

    /// A line for each answer, with the pins that have it. A dialect is named only where dialects differ.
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

    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        let mut found = Self::default();
        for (index, line) in brownout_report::read_text(path)?.lines().enumerate() {
            let wrong = |cause: &str| Error::Syntax {
                path: path.to_owned(),
                line: index + 1,
                cause: cause.to_owned(),
            };
            let words: Vec<&str> = line.split_whitespace().collect();
            let Some((keyword, rest)) = words.split_first() else { continue };
            match (keyword.to_ascii_lowercase().as_str(), rest) {
                ("#", [format]) if format.starts_with(FAMILY) && *format != FORMAT => {
                    return Err(wrong("its format is newer. Use a newer brownout"));
                }
                ("driver", [name, _, release, ..]) => {
                    found.identity = Identity::new(name, release, "")
                }
                ("idstring:", _) => found.identity.id = rest.join(" "),
                ("settings:", [hash]) => found.settings = Some(hash.to_ascii_lowercase()),
                ("geometry:", [_, _, bytes, ..]) => {
                    drop(found.pins.insert(SECTOR_PIN.to_owned(), (*bytes).to_owned()))
                }
                ("dialects:", _) => {
                    found.dialects = rest.iter().map(|name| name.to_ascii_lowercase()).collect()
                }
                ("pin", _) => {
                    let pin = rest.join(" ");
                    let (name, answer) = pin
                        .split_once('=')
                        .ok_or_else(|| wrong("write a pin as `pin NAME = ANSWER`"))?;
                    let earlier = found
                        .pins
                        .insert(name.trim().to_ascii_lowercase(), answer.trim().to_owned());
                    if earlier.is_some_and(|earlier| earlier != answer.trim()) {
                        return Err(wrong("that pin has another answer further up. Keep one"));
                    }
                }
                _ => {}
            }
        }
        if found.pins.keys().all(|name| name == SECTOR_PIN) {
            return Err(Error::OtherFile { path: path.to_owned(), kind: "fingerprint" });
        }
        Ok(found)
    }

    /// The names of its pins and dialects that `other` lacks.
    fn names_not_in<'a>(&'a self, other: &Self) -> Vec<&'a str> {
        let pins = self.pins.keys().filter(|name| !other.pins.contains_key(*name));
        let dialects = self.dialects.iter().filter(|name| !other.dialects.contains(name));
        pins.chain(dialects).map(String::as_str).collect()
    }

    /// Reports each way in which `now` differs from this one.
    pub(crate) fn compare(&self, now: &Self, run: &Run) {
        let Identity { name: driver, version, revision, .. } = &self.identity;
        let title = format!("the fingerprint of {driver} {version}.{revision}");
        let fail = |name: &str, message: String| {
            run.check(Check::new(format!("fingerprint/{name}"), Status::Fail, message));
        };
        let mut same = 0;
        for (name, before) in &self.pins {
            match now.pins.get(name) {
                Some(answer) if answer.eq_ignore_ascii_case(before) => same += 1,
                Some(answer) => {
                    fail(name, format!("{name} is {answer}, and was {before} in {title}"))
                }
                None => {}
            }
        }
        let (mut untried, mut new) = (self.names_not_in(now), now.names_not_in(self));
        // With the same settings, only a change in the target adds or removes a pin or a dialect.
        if self.settings.is_some() && self.settings == now.settings {
            for name in untried.drain(..) {
                fail(name, format!("{name} is in {title}, and the target no longer has it"));
            }
            for name in new.drain(..) {
                fail(name, format!("the target now has {name}, which is not in {title}"));
            }
        }
        let mut summary = format!("{} as in {title}", counted(same, "answer"));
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
            (false, _) => Check { status: Status::untried(true), ..check }
                .note("next", "use the kind of target and the options of the run that saved it"),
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
        brownout_testkit::fuzz_file("soak/fingerprint.txt", |path| Fingerprint::load(path).is_ok());
    }
}
