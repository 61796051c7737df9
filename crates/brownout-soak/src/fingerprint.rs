//! A target's pinned answers, as a file that a later run can be held to. devsoak's files read too.

use std::collections::BTreeMap;
use std::path::Path;

use brownout_core::{Check, Run, Status};
use brownout_model::counted;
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
        head.into_iter().chain(pins).map(|line| line.trim_end().to_owned() + "\n").collect()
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
        for (index, line) in brownout_core::read_text(path)?.lines().enumerate() {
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

    /// Reports each way in which `now` differs from this one.
    pub(crate) fn compare(&self, now: &Self, run: &Run) {
        let title = |Identity { name, version, revision, .. }: &Identity| {
            format!("{name} {version}.{revision}")
        };
        let (mut same, mut untried) = (0, Vec::new());
        for (name, before) in &self.pins {
            match now.pins.get(name) {
                Some(answer) if answer.eq_ignore_ascii_case(before) => same += 1,
                Some(answer) => run.check(Check::new(
                    format!("fingerprint/{name}"),
                    Status::Fail,
                    format!(
                        "{name} is {answer}, and was {before} in the fingerprint of {}",
                        title(&self.identity)
                    ),
                )),
                None => untried.push(name.as_str()),
            }
        }
        let gone = self.dialects.iter().filter(|&name| !now.dialects.contains(name));
        untried.extend(gone.map(String::as_str));
        let summary = format!(
            "{} as in the fingerprint of {}",
            counted(same, "answer"),
            title(&self.identity)
        );
        run.check(match untried.as_slice() {
            [] => Check::new("fingerprint/coverage", Status::Pass, summary),
            _ => Check::new(
                "fingerprint/coverage",
                Status::Warn,
                format!("{summary}, and {} not tried", untried.len()),
            )
            .note("not tried", untried.join(" "))
            .note("remedy", "use the options of the run that saved it"),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damaged_fingerprint_panics() {
        brownout_mangle::fuzz_file("soak/fingerprint.txt", |path| Fingerprint::load(path).is_ok());
    }
}
