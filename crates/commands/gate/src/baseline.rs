//! Baselines: a checker's known findings, which may shrink but must not grow. This module also
//! reads and writes the baseline file, in format version 1.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use brownout_base::{abbreviated_lines, pluralize};
use brownout_report::{parse_toml, read_bytes};
use brownout_sys::{AtPath, ProcessExit};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::if_present;
use crate::matchers::OutputPattern;
use crate::shell::ShellOutput;

const MAX_FILE_MIB: u64 = 128;
const MAX_SHOWN: usize = 20;

/// A gate's `baseline` table: where the known findings are stored, and how to recognise a finding.
#[derive(Deserialize)]
#[serde(try_from = "RawBaseline")]
pub(crate) struct BaselineSpec {
    pub(crate) file: PathBuf,
    /// The tool that prints the findings.
    pub(crate) checker: String,
    pattern: OutputPattern,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawBaseline {
    file: PathBuf,
    checker: String,
    pattern: String,
    sample: String,
}

impl TryFrom<RawBaseline> for BaselineSpec {
    type Error = String;
    fn try_from(
        RawBaseline { file, checker, pattern, sample }: RawBaseline,
    ) -> Result<Self, String> {
        Ok(Self { file, checker, pattern: OutputPattern::new(&pattern, sample)? })
    }
}

/// The number of times that each of a checker's findings occurs.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FindingCounts(BTreeMap<String, u64>);

/// The contents of a baseline file.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct StoredBaseline {
    version: u32,
    pub(crate) checker_sha256: String,
    pub(crate) findings: FindingCounts,
}

impl BaselineSpec {
    /// Extracts the findings from a checker's output. A finding is identified by the text of the
    /// pattern's groups, so that a pattern can leave out line numbers.
    pub(crate) fn findings(&self, output: &ShellOutput) -> Result<FindingCounts, Error> {
        let (text, mut findings) = (output.text(), FindingCounts::default());
        for found in self.pattern.regex.captures_iter(&text) {
            let groups = found.iter().skip(usize::from(found.len() > 1)).flatten();
            let parts: Vec<&str> = groups.map(|group| group.as_str()).collect();
            *findings.0.entry(parts.join(" ")).or_default() += 1;
        }
        // A checker may exit with an error because of its findings, but one that crashed has not
        // listed them all.
        match output.exit {
            ProcessExit::Exited(0) => Ok(findings),
            ProcessExit::Exited(..128) if !findings.0.is_empty() => Ok(findings),
            ending => Err(Error::NoFindingsMatched(ending)),
        }
    }

    /// Whether `output` has a line that is not part of a finding, such as an error message.
    pub(crate) fn has_other_output(&self, output: &ShellOutput) -> bool {
        let text = output.text();
        let mut findings =
            self.pattern.regex.find_iter(&text).map(|found| found.range()).peekable();
        let mut end = 0;
        text.split_inclusive('\n').any(|line| {
            let start = end;
            end += line.len();
            while findings.next_if(|finding| finding.end <= start).is_some() {}
            !line.trim().is_empty() && findings.peek().is_none_or(|finding| finding.start >= end)
        })
    }

    pub(crate) fn read(&self, root: &Path) -> Result<StoredBaseline, Error> {
        let path = root.join(&self.file);
        if_present(&path, path.metadata())?.ok_or_else(|| Error::NoBaseline(self.file.clone()))?;
        let bytes = read_bytes(&path, MAX_FILE_MIB)?;
        let mut stored: StoredBaseline =
            parse_toml(&String::from_utf8_lossy(&bytes), &path, true, |_| Ok(()))?;
        stored.checker_sha256.make_ascii_lowercase();
        Ok(stored)
    }

    pub(crate) fn write(
        &self,
        root: &Path,
        checker_sha256: String,
        findings: FindingCounts,
    ) -> Result<(), Error> {
        let path = root.join(&self.file);
        let stored = StoredBaseline { version: 1, checker_sha256, findings };
        let write = || {
            std::fs::create_dir_all(brownout_sys::parent_dir(&path))?;
            let text = toml::to_string(&stored).map_err(std::io::Error::other)?;
            brownout_sys::replace_file(&path, 0o666, text.as_bytes()).map(drop)
        };
        Ok(write().at(&path)?)
    }
}

impl FindingCounts {
    pub(crate) fn total(&self) -> u64 {
        self.0.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Describes the findings that occur more often than in `recorded`, if there are any.
    pub(crate) fn growth_from(&self, recorded: &Self) -> Option<String> {
        let (mut more, mut lines) = (0_u64, Vec::new());
        for (finding, &count) in &self.0 {
            let allowed = recorded.0.get(finding).copied().unwrap_or(0);
            if count > allowed {
                more = more.saturating_add(count - allowed);
                lines.push(format!("{finding}: {count} now, {allowed} in the baseline"));
            }
        }
        let list = abbreviated_lines(lines, MAX_SHOWN).join("\n");
        (more > 0)
            .then(|| format!("has {} beyond its baseline\n{list}", pluralize(more, "finding")))
    }

    /// Describes findings that do not exceed `recorded`, and says if the baseline could be
    /// tightened.
    pub(crate) fn summary(&self, recorded: &Self) -> String {
        let all = pluralize(self.total(), "known finding");
        match recorded.total().saturating_sub(self.total()) {
            0 => all,
            gone => format!(
                "{all} ({gone} fewer than the baseline; --record-baseline would tighten it)"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_a_damaged_baseline_never_panics() {
        brownout_testkit::fuzz_file("baseline.toml", |path| {
            let pattern = OutputPattern::new("a", "a".to_owned()).unwrap();
            let baseline = BaselineSpec { file: path.to_owned(), checker: String::new(), pattern };
            baseline.read("".as_ref()).is_ok_and(|StoredBaseline { findings, .. }| {
                let none = FindingCounts::default();
                findings.growth_from(&none).is_some() && none.summary(&findings).contains("fewer")
            })
        });
    }
}
